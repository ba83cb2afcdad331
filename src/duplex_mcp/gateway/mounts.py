"""An upstream's place in the running server: its prefixes and rules, its instructions, and its pages' tools."""

import asyncio
import inspect
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import suppress
from typing import NoReturn, cast

from duplex_mcp.extensions.apps import shows_apps
from duplex_mcp.gateway.lists import Naming
from duplex_mcp.gateway.status import KnowsItsStatus, samples_of, status_for_operator, status_of
from duplex_mcp.gateway.upstream import Upstream, Upstreams
from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.names import MAX_NAME_LENGTH, MAX_PREFIX_LENGTH
from duplex_mcp.server.context import Context, call_of, context_for, params_of, services_of
from duplex_mcp.server.extension import CallNext, Extension, Middleware, Route
from duplex_mcp.server.features.base import KINDS, Feature, FeatureKind, Visible
from duplex_mcp.server.features.catalog import NAMES_KEPT, Catalog, catalog_of, providers_in
from duplex_mcp.server.features.include import (
    NAMED_KINDS,
    BareFeature,
    Lookup,
    MountingServer,
    MountPath,
    Reference,
    seen_through,
)
from duplex_mcp.server.features.paths import outer_name
from duplex_mcp.server.runtime.services import Services
from duplex_mcp.server.status import STATUS_METHOD
from duplex_mcp.telemetry.tally import Sample
from duplex_mcp_types.method_names import INITIALIZE, SERVER_DISCOVER, TOOLS_CALL

PAGE_READ = "duplex-mcp:page-read"
"""Noted like a link when an owner has read one of an upstream's pages."""

# Clients give up on `server/discover` after 5 s on a pipe and 10 s over HTTP, and then take the server for an old one.
DISCOVER_WAIT_ON_PIPE = 3.0
DISCOVER_WAIT_OVER_HTTP = 7.0
LOCKED_LIST_SECONDS = 30.0
"""Under a lock, a call is not checked against an older list than this: an upstream need not announce its changes."""
RULES_WAIT = 0.5
"""How much longer a handshake waits for the rules, and the lists that they need, than for an upstream's start."""


class _NeedsTheList(BaseException):
    """Unwinds a rule that looks at what only the upstream can tell. It passes the rule's `except Exception`."""


class _UnknownFeature:
    """What a rule is shown before anything is started. It has only the attributes that are certain already."""

    def __init__(self, **known: object) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NeedsTheList


class Mounts:
    """The paths by which the running server includes one upstream."""

    def __init__(self, upstream: Upstream, root: Catalog) -> None:
        self.root, self.memo = root, root.memo
        state_of = upstream.services.lifespans.state_of
        # A wrapper either names what it wraps, or hands on what that one's lifespan yields.
        states = [(path, [state_of(each) for each in providers_in(provider)]) for path, provider in root.providers()]
        self.paths = [path for path, found in states if any(each is upstream for each in found)]
        self.is_wrapped = not (self.paths and all(_is_plain(path) for path in self.paths))
        """Whether other code handles its features, and so may hide or change them for each caller."""
        mounts = [mount for path in self.paths for mount in path]
        self.have_rules = any(
            mount.visible or mount.server.settings.visible or (mount.tools and mount.tools.has_visible)
            for mount in mounts
        )
        self._questions: dict[tuple[FeatureKind, str | None], list[list[_Question]]] = {}
        self.is_locked = any(mount.tools and mount.tools.lock for mount in mounts)
        own = {prefix_of(path) for path in self.paths}
        others = {prefix_of(path) for path, _ in states} - own
        reserved = sorted(other[len(each) :] for each in own if each for other in others if other.startswith(each))
        longest = min(max(map(len, own), default=0), MAX_PREFIX_LENGTH + 1)
        self.naming = Naming(MAX_NAME_LENGTH - longest, tuple(reserved))

    async def hide_all(self, ctx: Context, kind: FeatureKind, key: str | None = None) -> bool:
        """Whether the rules hide the features of a kind, or the one with this key, whatever the upstream has."""
        if not self.have_rules:
            return False
        if (by_path := self._questions.get((kind, key))) is None:
            by_path = [[*_questions_on(path, kind, key)] for path in self.paths]
            if len(self._questions) >= NAMES_KEPT:
                self._questions.clear()
            if len(key or "") <= MAX_NAME_LENGTH:
                self._questions[kind, key] = by_path
        for questions in by_path:
            if not await _any_hides(questions, ctx):
                return False
        return True

    async def show_any(self, ctx: Context) -> bool:
        """Whether the caller may use any of the upstream's features, as far as their first pages tell."""
        caller = call_of(ctx).exchange.caller
        held = caller.principal.scopes if caller.principal else frozenset() if caller.is_http else None
        for path in self.paths:
            if held is not None and not all(mount.scopes <= held for mount in path):
                continue
            if not self.have_rules:
                return True
            for kind in KINDS:
                with suppress(MCPError):
                    for feature in (await path[-1].list(kind, ctx, None)).features:
                        if await (seen_through(path[:-1], feature) if path[:-1] else feature).is_visible(ctx):
                            return True
        return False

    async def is_known_to(self, ctx: Context) -> bool:
        """Whether the caller sees one of the upstream's features, or would be told that it has failed."""
        for path in self.paths:
            for kind in KINDS:
                if await _is_known(path, kind, ctx):
                    return True
        return False


async def _is_known(path: MountPath, kind: FeatureKind, ctx: Context, *, can_list: bool = True) -> bool:
    offered = [seen_through(path, BareFeature.named(kind, ""))]
    if can_list:
        with suppress(MCPError):
            features = (await path[-1].list(kind, ctx, None)).features
            offered = [seen_through(path[:-1], each) if path[:-1] else each for each in features]
    for feature in offered:
        with suppress(MCPError):  # a missing scope
            if await feature.admits(ctx):
                return True
    return False


_Question = tuple[Visible, MountingServer, Feature]
"""A rule, the server whose rule it is, and what it can be shown."""


def _questions_on(path: MountPath, kind: FeatureKind, key: str | None) -> Iterator[_Question]:
    is_plain = _is_plain(path)
    for depth, mount in enumerate(path):
        known: dict[str, object] = {}
        rules = [mount.server.settings.visible, mount.visible]
        if is_plain:
            known["tags"] = frozenset[str]().union(*(each.tags for each in path[depth:]))
            if not any(each.tools for each in path[depth:]):  # a rule may add scopes to one tool
                known["scopes"] = frozenset[str]().union(*(each.scopes for each in path[depth:]))
            known |= {"kind": kind} if kind != "resource" or key is None else {}  # a template may serve a URI
            known |= {"name": outer_name(path[depth:], kind, key)} if key and kind in NAMED_KINDS else {}
            if mount.tools and kind == "tool":
                rules += mount.tools.visible_rules(key and outer_name(path[depth + 1 :], kind, key))
        yield from ((rule, mount.server, cast(Feature, _UnknownFeature(**known))) for rule in rules if rule)


async def _any_hides(questions: list[_Question], ctx: Context) -> bool:
    for rule, server, feature in questions:
        try:
            verdict = rule(context_for(ctx, server), feature)
            if verdict is not True and not (await verdict if inspect.isawaitable(verdict) else verdict):
                return True
        except (_NeedsTheList, Exception):  # a rule that fails is logged when it is applied to the real features
            continue
    return False


def _is_plain(path: MountPath) -> bool:
    """Whether the `Proxy` itself is included there. A wrapper or a subclass may change anything about a feature."""
    return type(path[-1].source.wraps[0]).__module__.startswith(__package__ or "")


def prefix_of(path: MountPath) -> str:
    return "".join(mount.prefix for mount in path)


def _root_of(ctx: Context) -> Catalog:
    return next(each for each in catalog_of(ctx).with_includers() if each.owner.services is services_of(ctx))


def mounts_of(upstream: Upstream, ctx: Context) -> Mounts:
    mounts = cast(Mounts | None, upstream.mounts)
    if mounts is None or mounts.memo is not mounts.root.memo:  # the server has changed since
        mounts = upstream.mounts = Mounts(upstream, _root_of(ctx))
        upstream.lists.naming = mounts.naming
        upstream.lists.max_age = LOCKED_LIST_SECONDS if mounts.is_locked else None
    return mounts


class GatewayExtension(Extension):
    """What needs all of a server's upstreams at once. Clients are not told of it."""

    identifier = "duplex-mcp/gateway"
    settings = None

    def middleware(self) -> Mapping[str, Middleware]:
        return {INITIALIZE: _add_instructions, SERVER_DISCOVER: _add_instructions, TOOLS_CALL: _call_tool}

    def methods(self) -> Mapping[str, Route]:
        return {STATUS_METHOD: Route(_status, checks_access=True)}

    async def all_statuses(self, services: Services) -> list[JSONObject]:
        pinged = await asyncio.gather(*map(status_for_operator, Upstreams.running_in(services)))
        return pinged + [each.status() for each in services.providers() if isinstance(each, KnowsItsStatus)]

    def upstream_samples(self, services: Services) -> list[Sample]:
        by_name = {each.options.name: each for each in Upstreams.running_in(services)}  # a series must not repeat
        return [sample for each in by_name.values() for sample in samples_of(each)]


async def _status(ctx: Context, params: object) -> JSONObject:
    async def status(upstream: Upstream) -> JSONObject | None:
        if not await mounts_of(upstream, ctx).is_known_to(ctx):
            return None
        return await status_of(upstream, upstream.downstream_of(ctx))

    found = await asyncio.gather(*map(status, Upstreams.running_in(services_of(ctx))))
    for path, source in _root_of(ctx).providers():
        if isinstance(source, KnowsItsStatus) and await _is_known(path, "tool", ctx, can_list=source.is_ready):
            found.append(source.status())
    return {"upstreams": [each for each in found if each]}


async def _add_instructions(ctx: Context, call_next: CallNext) -> JSONObject:
    result = await call_next()
    patience = services_of(ctx).limits.provider_timeout * 0.9
    if ctx.method == SERVER_DISCOVER:
        is_http = call_of(ctx).exchange.caller.is_http
        patience = min(patience, DISCOVER_WAIT_OVER_HTTP if is_http else DISCOVER_WAIT_ON_PIPE)

    async def section(upstream: Upstream) -> str | None:
        mounts = mounts_of(upstream, ctx)
        with suppress(MCPError, TimeoutError):
            async with asyncio.timeout(patience + RULES_WAIT):
                if all([await mounts.hide_all(ctx, kind) for kind in KINDS]):
                    return None
                if (text := await upstream.instructions(ctx, patience)) and await mounts.show_any(ctx):
                    prefix = prefix_of(mounts.paths[0])
                    note = f"Its tools and prompts have the prefix `{prefix}`.\n\n" if prefix else ""
                    return f"## {upstream.options.name}\n\n{note}{text}"
        return None

    upstreams = Upstreams.running_in(services_of(ctx))
    if not (sections := [each for each in await asyncio.gather(*map(section, upstreams)) if each]):
        return result
    private = {"cacheScope": "private"} if "cacheScope" in result else {}
    return {**result, **private, "instructions": "\n\n".join(filter(None, [result.get("instructions"), *sections]))}


def _call_tool(ctx: Context, call_next: CallNext) -> Awaitable[JSONObject]:
    call = call_of(ctx)
    may_be_page = "extensions" in call.peer.capabilities and not call.outer and shows_apps(ctx)
    return _reach_page_tools(ctx, call_next) if may_be_page and not call.exchange.is_rewritten else call_next()


async def _reach_page_tools(ctx: Context, call_next: CallNext) -> JSONObject:
    """An app's page calls its server's tools by the names that are written in it, which have no prefix."""
    try:
        return await call_next()
    except MCPError as error:
        reference = Reference("tool", params_of(ctx)["name"])
        if error.message != reference.unknown(TOOLS_CALL).message:
            raise
        # If a tool of this name exists, the error may be its own, and it has run.
        if await catalog_of(ctx).resolve(Lookup(), ctx, reference) is not None:
            raise
        if (name := await _page_tool(ctx, reference.key)) is None:
            raise
    return await services_of(ctx).request_own(ctx, TOOLS_CALL, {**params_of(ctx), "name": name})


async def _page_tool(ctx: Context, own_name: str) -> str | None:
    """The full name of the tool. Of several upstreams, only one whose page the caller has read can be meant."""

    async def full_name(upstream: Upstream) -> str | None:
        mounts = mounts_of(upstream, ctx)
        with suppress(MCPError):
            if not await mounts.hide_all(ctx, "tool") and (name := await upstream.page_tool(ctx, own_name)):
                for path in mounts.paths:
                    if (full := prefix_of(path) + name) != outer_name(path, "tool", name):
                        continue  # a rule has renamed it, and its old name leads nowhere
                    if await mounts.root.resolve(Lookup(), ctx, Reference("tool", full)) is not None:
                        return full
        return None

    upstreams = Upstreams.running_in(services_of(ctx))
    names = await asyncio.gather(*map(full_name, upstreams))
    found = {upstream: name for upstream, name in zip(upstreams, names, strict=True) if name}
    if len(found) > 1:
        owner = upstreams[0].downstream_of(ctx).owner
        read = [name for upstream, name in found.items() if owner and await upstream.links.has(owner, PAGE_READ)]
        if len(read) != 1:
            choices = " or ".join(read or found.values())
            raise MCPError(INVALID_PARAMS, f"Several upstream servers have the tool {own_name!r:.200}: call {choices}")
        return read[0]
    return next(iter(found.values()), None)
