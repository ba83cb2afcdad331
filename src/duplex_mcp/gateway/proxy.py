"""`Proxy`: another MCP server, as a provider."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from enum import IntEnum, auto
from functools import partial
from ssl import SSLContext
from types import MappingProxyType
from typing import Any

from duplex_mcp.client.auth import Auth
from duplex_mcp.client.client import Client
from duplex_mcp.client.targets import Target
from duplex_mcp.client.timing import MAX_TIMEOUT
from duplex_mcp.client.transports.stdio import Stderr
from duplex_mcp.extensions.apps import audiences_of, page_of, shows_apps
from duplex_mcp.extensions.skills.methods import ForwardsSkills, SkillForwarder, SkillsExtension
from duplex_mcp.extensions.tasks import Tasks
from duplex_mcp.gateway.calls import OWN_PARAMS, UpstreamRequest, end_to_end
from duplex_mcp.gateway.lists import Entry, unlisted
from duplex_mcp.gateway.login.options import SIGN_IN, UpstreamLogin, checked_login
from duplex_mcp.gateway.mounts import PAGE_READ, GatewayExtension, mounts_of
from duplex_mcp.gateway.options import Credential, ProxyOptions, UpstreamError, logger, need_in
from duplex_mcp.gateway.upstream import SignInFirst, Upstream
from duplex_mcp.limits import MIB
from duplex_mcp.logs import escape_controls
from duplex_mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.protocol.projection import project
from duplex_mcp.server.context import Context, call_of, params_of, services_of
from duplex_mcp.server.features.base import KEY_FIELDS, Feature, FeatureKind, Page, Provider
from duplex_mcp.server.features.catalog import Catalog, providers_in
from duplex_mcp.server.features.include import BareFeature, Lookup, Match, MountedPage, MountPath, Reference
from duplex_mcp.server.features.listing import invalid_cursor
from duplex_mcp.server.runtime.services import Services, current_services
from duplex_mcp.server.server import Server
from duplex_mcp.server.session import check_timeout
from duplex_mcp_types import CallToolResult, Completion
from duplex_mcp_types.method_names import COMPLETION_COMPLETE, PROMPTS_GET, RESOURCES_READ, TOOLS_CALL

MAX_PROCESSES = 128
MAX_SESSIONS = 1000
FEATURES_KEPT = 256

# Samples of what a function will return, so that the client can check now that the option suits the target.
_SAMPLES: dict[str, Any] = {"auth": "token", "headers": {"A": "b"}, "env": {"A": "b"}, "principal": Principal("user")}
_METHODS = {"tool": TOOLS_CALL, "prompt": PROMPTS_GET, "resource": RESOURCES_READ, "template": RESOURCES_READ}
_CHECKED_PARAMS = frozenset({"name", "arguments", "uri", "ref", "argument", "context", "_meta"})
_TOOL_OPTIONS = MappingProxyType({"task": "manual"})


class Proxy(Provider, ForwardsSkills):
    """Another MCP server's tools, prompts, resources and skills, for `server.include`, and for clients of either era.

    A caller's token and headers never go upstream. `auth`, `headers`, `env` and `principal` are the gateway's own, or
    are functions that take the caller's `Principal`, which is None for an anonymous caller.

    Args:
        target: A URL, a command as a list, or a `Server` to run in this process.
        name: What errors, logs and instructions call the upstream. By default, its host or its program.
        revision: The revision to speak to it. By default, the era of the client for which a connection is opened.
        stateful: Give each user, or else each session, its own connection. With False, all share a pool.
        share_roots: Whether a command is told the roots of a caller who has a principal or comes over HTTP.
        max_connections: The most processes or sessions in a worker. By default 128 for a command, otherwise 1000.
        timeout: Seconds for a call, without the time in which the client is being asked. Progress starts them again.
        max_timeout: The most seconds to which progress extends a call.
        start_timeout: Seconds for connecting, for a list, and for waiting until a shared connection is free.
        idle_timeout: Seconds after which an unused connection is closed, unless a live session has state on it.
        login: Each user signs in to the upstream with their own account. True, or an `UpstreamLogin` with settings.
        principal: Whom a `Server` sees as its caller. By default, the gateway's caller.

    The other options are those of `Client`.
    """

    simplifies_names = True

    def __init__(
        self,
        target: Target,
        *,
        name: str | None = None,
        revision: str | None = None,
        stateful: bool = True,
        share_roots: bool | Callable[[Principal | None], bool] = False,
        max_connections: int | None = None,
        timeout: float = 600.0,
        max_timeout: float = MAX_TIMEOUT,
        start_timeout: float = 60.0,
        idle_timeout: float = 3600.0,
        login: bool | UpstreamLogin = False,
        auth: Credential[Auth | str | None] = None,
        headers: Credential[Mapping[str, str] | None] = None,
        env: Credential[Mapping[str, str] | None] = None,
        principal: Credential[Principal | None] = None,
        tool_filter: Callable[[str], bool] | None = None,
        ssl: SSLContext | str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        inherit_env: bool = False,
        cwd: str | os.PathLike[str] | None = None,
        stderr: Stderr = None,
        reconnect_timeout: float = 3.0,
        max_message_bytes: int = 128 * MIB,
    ) -> None:
        is_command = isinstance(target, list | tuple)
        if max_connections is None:
            max_connections = MAX_PROCESSES if is_command else MAX_SESSIONS
        if not isinstance(max_connections, int) or max_connections < 1:
            raise ValueError(f"max_connections must be a positive integer, not {max_connections!r}")
        if not (isinstance(share_roots, bool) or callable(share_roots)):
            raise TypeError(f"share_roots takes a bool, or a function of the caller's Principal, not {share_roots!r}")
        own_login = checked_login(login, target, auth, headers)
        needs_login = any(callable(each) and not isinstance(each, Auth) for each in (auth, headers, principal))
        needs_login |= bool(own_login) or (isinstance(target, Server) and target.auth is not None)
        if isinstance(target, Server) and principal is None:
            principal = _same_principal
        if isinstance(target, list | tuple) and target and stderr is None:
            stderr = partial(_pass_on, name or os.path.basename(target[0]))
        options: dict[str, Any] = {
            "auth": auth,
            "headers": headers,
            "env": env,
            "principal": principal,
            "tool_filter": tool_filter,
            "ssl": ssl,
            "proxy": proxy,
            "inherit_env": inherit_env,
            "cwd": cwd,
            "stderr": stderr,
            "max_timeout": max_timeout,
            "reconnect_timeout": reconnect_timeout,
            "max_message_bytes": max_message_bytes,
        }
        functions = {
            key: options[key] for key in _SAMPLES if callable(options[key]) and not isinstance(options[key], Auth)
        }
        checked = Client(
            target, revision=revision, timeout=timeout, **options | {key: _SAMPLES[key] for key in functions}
        )
        self._options = ProxyOptions(
            target=target,
            name=name or checked._destination.name,
            revision=revision,
            stateful=stateful,
            share_roots=share_roots,
            max_connections=max_connections,
            timeout=timeout,
            start_timeout=check_timeout("start_timeout", start_timeout),
            idle_timeout=check_timeout("idle_timeout", idle_timeout),
            client_options=options,
            credential_functions=functions,
            login=own_login,
            is_url=isinstance(target, str),
            is_command=is_command,
            is_watched=not (is_command or needs_login) and max_connections > 1,
        )
        self._running: dict[int, Upstream] = {}  # by the id of a worker's services
        self.extensions = [Tasks(), SkillsExtension(), GatewayExtension()]
        if own_login:
            from duplex_mcp.gateway.login.dialog import SignInExtension

            self.extensions = [*self.extensions, SignInExtension()]

    def __repr__(self) -> str:
        return f"<Proxy of {self._options.name!r}>"

    @asynccontextmanager
    async def lifespan(self, on_change: Callable[[FeatureKind], None]) -> AsyncIterator[object]:
        services = current_services.get()
        if id(services) in self._running:  # it is included more than once
            yield self._running[id(services)]
            return
        upstream = self._running[id(services)] = Upstream(self._options, services, on_change)
        try:
            if upstream.logins:
                from duplex_mcp.gateway.login.dialog import own_tools

                await upstream.logins.store.claim_backend()
                upstream.own_tools = own_tools(upstream)
            await upstream.start()
            yield upstream
        finally:
            del self._running[id(services)]
            await upstream.close()

    async def sign_out(self, subject: str) -> int:
        """End a user's login at the upstream, on every worker, and revoke its tokens. Returns how many logins ended."""
        running = [each.logins for each in self._running.values() if each.logins]
        if not running:
            raise RuntimeError(f"{self!r} has no login, or is not running. For a script, see `duplex-mcp logins`.")
        return sum([len(await logins.withdraw_subject(subject)) for logins in running])

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Page:
        upstream = self._upstream(ctx)
        if cursor and not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 10):
            raise invalid_cursor(cursor)
        if await mounts_of(upstream, ctx).hide_all(ctx, kind):
            return Page([])
        offset = int(cursor or 0)
        own = await _own_tools_for(upstream, ctx) if upstream.logins and kind == "tool" and not cursor else []
        try:
            entries, more, is_partial = await upstream.page(
                ctx, kind, offset, bool(cursor or params_of(ctx).get("cursor"))
            )
        except UpstreamError as error:
            if not (own or need_in(error)):
                raise _named(error, upstream, ctx) from None
            entries, more, is_partial = [], False, not need_in(error)
            if is_partial:
                logger.warning("The list of tools lacks those of the upstream server %r: %s", self._options.name, error)
        if entries and call_of(ctx).lists_all_tools and not mounts_of(upstream, ctx).is_wrapped:
            features = _features_for(entries, upstream)
        else:
            features = [_ProxiedFeature(each, upstream) for each in entries]
        page = MountedPage(own + features, str(offset + len(entries)) if more else None)
        page.is_partial = is_partial
        return page

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        upstream = self._upstream(ctx)
        mounts = mounts_of(upstream, ctx)
        if mounts.have_rules and await mounts.hide_all(ctx, kind, key):
            return None
        if kind == "tool" and key in upstream.own_tools:
            upstream.downstream_of(ctx)  # which marks the feature as one that depends on the caller
            return upstream.own_tools[key]
        try:
            if KEY_FIELDS[kind] != "name":
                return await _find_uri(upstream, ctx, kind, key)
            entry = await upstream.find(ctx, kind, key, upstream.lists.patience)
        except UpstreamError as error:
            if need_in(error) and ctx.is_access_check:  # for an answer in a sign-in, rules have only the name
                return _Unlisted.named(kind, key)
            raise _named(error, upstream, ctx) from None
        if entry is None:
            return None
        # A wrapper may set a feature's guards for one caller, so it gets an object of its own.
        return _ProxiedFeature(entry, upstream) if mounts.is_wrapped else _feature_for(entry, upstream)

    def get_at_once(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        upstream = self._upstream(ctx)
        if KEY_FIELDS[kind] != "name" or mounts_of(upstream, ctx).is_wrapped:  # a wrapper's `get` must be asked
            return None
        entry = upstream.find_at_once(ctx, kind, key)
        return _feature_for(entry, upstream) if entry else None

    def _retire(self, services: Services) -> None:
        """Called when it has been taken out of a running server."""
        if upstream := self._running.get(id(services)):
            upstream.retire()

    def _skill_forwarder(self, ctx: Context) -> SkillForwarder:
        return _Skills(self._upstream(ctx))

    def _upstream(self, ctx: Context) -> Upstream:
        if (upstream := self._running.get(id(services_of(ctx)))) is None:
            raise MCPError(INTERNAL_ERROR, f"{self!r} is not running: a provider that wraps it must run its lifespan")
        return upstream


def options_in(catalog: Catalog) -> list[ProxyOptions]:
    """The options of each `Proxy` that a server includes, at any depth."""
    providers = (each for _, provider in catalog.providers() for each in providers_in(provider))
    return list({id(each): each._options for each in providers if isinstance(each, Proxy)}.values())


async def _own_tools_for(upstream: Upstream, ctx: Context) -> list[Feature]:
    """`sign_in` stays after a sign-in, since a client without forms needs it to gain a further scope."""
    assert upstream.logins
    is_signed_in = await upstream.logins.has_login(upstream.login_owner(upstream.downstream_of(ctx)))
    return [*upstream.own_tools.values()] if is_signed_in else [upstream.own_tools[SIGN_IN]]


def _named(error: UpstreamError, upstream: Upstream, ctx: Context) -> MCPError:
    """The error as it leaves the proxy."""
    if need := need_in(error):
        return SignInFirst(upstream, ctx, need)
    error.upstream = upstream.options.name
    return error


class _Unlisted(BareFeature):
    """Stands for a feature of which the upstream tells only after a sign-in. It is never run."""

    is_builtin = True


def _feature_for(entry: Entry, upstream: Upstream) -> Feature:
    key = entry.kind, entry.own_name
    if (feature := upstream.recent.get(key)) is None or feature.entry is not entry.data:
        if len(upstream.recent) >= FEATURES_KEPT:
            upstream.recent.clear()
        feature = upstream.recent[key] = _ProxiedFeature(entry, upstream)
        feature.is_constant = True
    return feature


def _features_for(entries: list[Entry], upstream: Upstream) -> list[Feature]:
    kept = upstream.pages.get(id(entries[0]))
    if kept is None or kept[0] != entries:
        kept = upstream.pages[id(entries[0])] = entries, [_ProxiedFeature(each, upstream) for each in entries]
        for feature in kept[1]:
            feature.is_constant = True
    return kept[1]


def _keep_as_text(result: JSONObject, revision: str) -> None:
    """A result with only structured content would reach a client empty, if its revision cannot carry that."""
    if "structuredContent" not in project(result, CallToolResult, revision):
        result["content"] = [{"type": "text", "text": dump(result["structuredContent"]).decode()}]


def _same_principal(principal: Principal | None) -> Principal | None:
    return principal


def _pass_on(name: str, line: str) -> None:
    """A line of a command's standard error. It is logged if its logger was given a level, as `run` does."""
    logger, text = logging.getLogger("duplex_mcp.upstream"), escape_controls(line.expandtabs())
    if logger.level:
        logger.info("%s: %s", name, text, extra={"fields": {"upstream": name}})
    else:
        print(text, file=sys.stderr)


class _ProxiedFeature(Feature):
    """One entry of an upstream's list. Using it sends a request there."""

    entry: JSONObject

    def __init__(self, entry: Entry, upstream: Upstream) -> None:
        self.kind, self.entry, self.name = entry.kind, entry.data, entry.data["name"]
        self._source, self._upstream, self.upstream_name = entry, upstream, entry.own_name
        if entry.kind != "tool":
            self.watch = upstream.watch
            return
        if entry.task_support:
            self.options = _TOOL_OPTIONS
        # A host without Apps would give its model the tools that only an app's page may call.
        if "_meta" in entry.data and "model" not in audiences_of(entry.data):
            self.visible = lambda ctx, _: shows_apps(ctx)

    def validate(self, arguments: JSONObject) -> JSONObject:
        """The upstream checks its own arguments, and may accept more than its schema says."""
        return arguments

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        if KEY_FIELDS[self.kind] == "name":
            params: JSONObject = {"name": self._source.own_name}
            if arguments or "arguments" in params_of(ctx):
                params["arguments"] = arguments
            link = page_of(self.entry) if "_meta" in self.entry else None
        else:
            params = {"uri": arguments["uri"]}
            link = PAGE_READ if arguments["uri"].startswith("ui://") else None
        result = await self._send(ctx, _METHODS[self.kind], params)
        if "structuredContent" in result and not result.get("content"):
            _keep_as_text(result, ctx.revision)
        if link:
            await self._upstream.links.note(self._upstream.downstream_of(ctx).owner, link)
        return result

    async def complete(self, ctx: Context, argument: str, value: str, arguments: JSONObject) -> Completion | None:
        if self.kind == "prompt":
            ref = {"type": "ref/prompt", "name": self._source.own_name}
        else:
            ref = {"type": "ref/resource", "uri": self.entry[KEY_FIELDS[self.kind]]}
        params: JSONObject = {"ref": ref, "argument": {"name": argument, "value": value}}
        params |= {"context": {"arguments": arguments}} if arguments else {}
        try:
            return Completion.from_wire((await self._send(ctx, COMPLETION_COMPLETE, params)).get("completion"))
        except MCPError as error:
            # The gateway declares completion for all its upstreams.
            if error.code == METHOD_NOT_FOUND or isinstance(error, SignInFirst):
                return None
            raise

    async def _send(self, ctx: Context, method: str, params: JSONObject) -> JSONObject:
        """The fields of the client's request that the gateway does not know go with it."""
        exchange, given = call_of(ctx).exchange, params_of(ctx)
        if exchange.method == method:
            for name in given:
                if name not in params and name not in OWN_PARAMS and name != "context":
                    # Go reads `Name` as `name`, so an upstream could run another tool than the one that was checked.
                    if name.casefold() in _CHECKED_PARAMS - {name}:
                        raise MCPError(
                            INVALID_PARAMS, f"{name!r} is not a field of {method}: write {name.casefold()!r}"
                        )
                    params[name] = given[name]
        meta = end_to_end(given.get("_meta") or {})
        request = UpstreamRequest(method, params, meta, exchange.progress_token is not None, self._source.task_support)
        try:
            return await self._upstream.call(ctx, request)
        except UpstreamError as error:
            raise _named(error, self._upstream, ctx) from None


# Which upstream a URI belongs to


class _Claim(IntEnum):
    """How surely a URI is an upstream's. The strongest claim wins, and a tie is refused."""

    TEMPLATE = auto()
    LISTED = auto()
    LINKED = auto()


_claims: ContextVar[list[tuple[Upstream, _Claim]] | None] = ContextVar("duplex_mcp_claims", default=None)
"""Set while the other upstreams are asked for a URI. It collects what they have, through any wrappers."""


async def _find_uri(upstream: Upstream, ctx: Context, kind: FeatureKind, uri: str) -> Feature | None:
    asked_by_other, owner = _claims.get(), upstream.downstream_of(ctx).owner
    is_linked = kind == "resource" and await upstream.links.has(owner, uri)
    # Both searches together must end within provider_timeout.
    patience = upstream.lists.patience / (1 if asked_by_other is None else 2)
    try:
        entry = await upstream.find(ctx, kind, uri, patience) or (unlisted(uri) if is_linked else None)
    except UpstreamError as error:
        if need_in(error) and not is_linked:  # each upstream is asked for each URI, which is no reason to sign in
            return None
        if not (is_linked and asked_by_other is not None):
            raise
        entry = unlisted(uri)  # an upstream that is down still owns its link
    if entry is None:
        return None
    # Anonymous stateless callers cannot be told apart, so a link may have been given to another of them.
    claim = _Claim.LINKED if is_linked and owner else _Claim.LISTED if entry.kind == kind else _Claim.TEMPLATE
    feature = _ProxiedFeature(entry, upstream)
    if asked_by_other is not None:
        asked_by_other.append((upstream, claim))
        return feature
    rivals = await _other_claims(upstream, ctx, Reference(kind, uri)) if len(upstream.siblings) > 1 else {}
    if max(rivals.values(), default=0) > claim:
        return None
    if tied := [rival for rival, other in rivals.items() if other == claim]:
        return _AmbiguousFeature(entry, [upstream, *tied])
    return feature


async def _other_claims(upstream: Upstream, ctx: Context, reference: Reference) -> dict[Upstream, _Claim]:
    """What the other upstreams have at a URI, as far as this caller may see it."""

    async def ask(path: MountPath) -> list[tuple[Upstream, _Claim]]:
        claims: list[tuple[Upstream, _Claim]] = []
        _claims.set(claims)
        lookup = Lookup()
        await lookup.among(path[-1].candidates(reference, Match.PROVIDED, path[:-1], False), ctx)
        return claims if lookup.found else []

    paths = [path for other in upstream.siblings if other is not upstream for path in mounts_of(other, ctx).paths]
    found = await asyncio.gather(*map(ask, paths))
    return {other: claim for claims in found for other, claim in claims if other is not upstream}


class _AmbiguousFeature(Feature):
    """A URI that several upstreams have, with nothing to say whose is meant."""

    def __init__(self, entry: Entry, upstreams: list[Upstream]) -> None:
        self.kind, self.entry, self.name = entry.kind, entry.data, entry.data["name"]
        self._names = " and ".join(repr(each.options.name) for each in upstreams)

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        problem = f"The upstream servers {self._names} each have the resource {arguments['uri']!r:.200}"
        raise MCPError(INVALID_PARAMS, f"{problem}, and the gateway cannot tell whose is meant")


class _Skills:
    """The `SkillForwarder` of one upstream."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    async def request(self, method: str, params: JSONObject, ctx: Context) -> JSONObject | None:
        if await mounts_of(self._upstream, ctx).hide_all(ctx, "resource"):
            return None
        try:
            return await self._upstream.skills(ctx, method, params)
        except UpstreamError as error:
            if need_in(error):
                return None
            raise _named(error, self._upstream, ctx) from None

    async def file(self, uri: str, ctx: Context) -> Feature:
        upstream = self._upstream
        await upstream.links.note(upstream.downstream_of(ctx).owner, uri)
        try:
            entry = await upstream.find(ctx, "resource", uri, upstream.lists.patience)
        except UpstreamError as error:
            raise _named(error, upstream, ctx) from None
        return _ProxiedFeature(entry or unlisted(uri), upstream)
