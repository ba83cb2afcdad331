"""How providers nest: a server is a provider of its mounts, and a mount gives a provider a prefix and rules.

For a request, the tree gives the candidates that may serve it, in order. Each offers its feature to a `Search`, which
checks the caller's access and then acts on the feature. That is the only place where access is decided.
"""

from __future__ import annotations

import asyncio
import copy
import inspect
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, cast

from duplex_mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, MCPError, ResourceNotFoundError, method_not_found
from duplex_mcp.protocol.headers import ParameterHeaders, parameter_headers
from duplex_mcp.protocol.jsonrpc import JSONObject, WireData, dump
from duplex_mcp.server.context import Context, as_current, context_for
from duplex_mcp.server.extension import ErrorHook, Extension, Middleware
from duplex_mcp.server.features.base import (
    ALWAYS_VISIBLE,
    KEY_FIELDS,
    Cache,
    Definition,
    Feature,
    FeatureKind,
    Page,
    Provider,
    Visible,
    with_defaults,
)
from duplex_mcp.server.features.options import name_set
from duplex_mcp.server.features.tool_list import ListedTool
from duplex_mcp.server.notifier import Notifier
from duplex_mcp.server.runtime.call import AccessCheck, CheckAborted
from duplex_mcp.server.session import SessionHook
from duplex_mcp_types import Model, method_names

if TYPE_CHECKING:
    from duplex_mcp.server.features.tool_rules import ChangedTool, ToolRules
    from duplex_mcp.server.features.translation import Translation
    from duplex_mcp_types import wire

logger = logging.getLogger("duplex_mcp")

VIEWS_KEPT = 256  # of one provider's constant features

IS_METHOD = "is_method"
"""An option of a custom method. It is guarded as a tool would be, but no rule of `include(tools=...)` is for it."""


@dataclass(kw_only=True, slots=True)
class ServerSettings:
    """The settings and hooks that a server keeps when another includes it."""

    name: str
    lifespan: Callable[[], AbstractAsyncContextManager[object]]
    cache: Cache
    visible: Visible | None
    mask_errors: bool
    nullable_arguments: bool
    auth: object
    """What guards it over HTTP. A server that includes it must have the same."""
    extensions: dict[str, Extension] = field(default_factory=dict)
    middleware: list[Middleware] = field(default_factory=list)
    error_hooks: list[ErrorHook] = field(default_factory=list)
    session_hooks: list[SessionHook] = field(default_factory=list)
    session_end_hooks: list[SessionHook] = field(default_factory=list)
    roots_hooks: list[SessionHook] = field(default_factory=list)


class MountingServer(Protocol):
    """What a mount knows of the server that it belongs to."""

    settings: ServerSettings
    notifier: Notifier
    memo: dict[object, Any]


# What a request asks for

_KIND_BY_METHOD: dict[str, FeatureKind] = {
    method_names.TOOLS_CALL: "tool",
    method_names.PROMPTS_GET: "prompt",
    method_names.RESOURCES_READ: "resource",
    method_names.RESOURCES_SUBSCRIBE: "resource",
}
_COMPLETE = method_names.COMPLETION_COMPLETE
NAMED_KINDS = ("tool", "prompt")
"""The kinds that a request asks for by name. Only names get a prefix: results link to URIs."""


class Reference(NamedTuple):
    """The feature or custom method that a request asks for, by its name, URI or URI template."""

    kind: FeatureKind | Literal["method"]
    key: str

    @classmethod
    def of(cls, method: str, params: WireData) -> Reference:
        """Read a request's validated params."""
        if kind := _KIND_BY_METHOD.get(method):
            return cls(kind, params[KEY_FIELDS[kind]])
        if method != _COMPLETE:
            return cls("method", method)
        completion: wire.CompleteRequestParams = params
        ref = completion["ref"]
        return cls("prompt", ref["name"]) if ref["type"] == "ref/prompt" else cls("template", ref["uri"])

    def context(self, ctx: Context, params: JSONObject) -> Context:
        """The context of a request for this feature, with these params. It is `ctx`'s own call, if that fits."""
        method = ctx.method
        changed: WireData = {**ctx._params, **params}
        if Reference.of(method, ctx._params).kind != self.kind:
            method = next((each for each, kind in _KIND_BY_METHOD.items() if kind == self.kind), None) or _COMPLETE
            ctx, changed = ctx._for_request(method, params), {**params}
        if method == _COMPLETE:
            prompt: wire.PromptReference = {"type": "ref/prompt", "name": self.key}
            template: wire.ResourceTemplateReference = {"type": "ref/resource", "uri": self.key}
            completion: wire.CompleteRequestParams = changed
            completion["ref"] = prompt if self.kind == "prompt" else template
        elif self.kind in NAMED_KINDS:
            named: wire.BaseMetadata = changed
            named["name"] = self.key
        else:
            read: wire.ReadResourceRequestParams = changed
            read["uri"] = self.key
        return context_for(ctx, ctx._owner, params=changed)

    def unknown(self, method: str) -> MCPError:
        """The error for a feature that does not exist, and so for one that is hidden."""
        kind, key = self
        if kind == "method":
            return method_not_found(key)
        if method == _COMPLETE:
            return MCPError(
                INVALID_PARAMS, f"Nothing to complete: there is no prompt or resource template {key!r:.200}"
            )
        if kind == "resource":
            return ResourceNotFoundError(key)
        return MCPError(INVALID_PARAMS, f"Unknown {kind}: {key:.200}")


def renamed(method: str, params: WireData, name: str) -> WireData:
    """The params of a request for a tool or prompt, with another name."""
    if method == _COMPLETE:
        completion: wire.CompleteRequestParams = params
        ref: wire.PromptReference = {**cast("wire.PromptReference", completion["ref"]), "name": name}
        changed: wire.CompleteRequestParams = {**completion, "ref": ref}
        return changed
    named: wire.BaseMetadata = params
    if named.get("name") != name:
        named = {**named, "name": name}
    return named


# Features as a server offers them


class MountedFeature(Feature):
    """A feature as one server offers it. `inner` is the same feature one `include` further in, if there is one."""

    cache: Cache
    entry: JSONObject
    withheld: str | None = None
    """Why a rule or a lock keeps it from everyone."""
    translation: Translation | None = None
    """How this server's name and arguments for a tool differ from those one `include` further in."""

    def __init__(self, feature: Feature, mount: Mount) -> None:
        self.mount = mount
        self.inner = inner = feature if isinstance(feature, MountedFeature) and mount.source.is_server else None
        feature = with_defaults(feature, Feature)
        self.original: Feature = inner.original if inner else feature
        self.original_mount: Mount = inner.original_mount if inner else mount
        self.is_fixed: bool = inner.is_fixed if inner else mount.source.is_fixed and type(feature) is not BareFeature
        """Whether it is a decorated function, which stays the same from request to request."""
        self.kind = feature.kind
        self.name = mount.prefix + feature.name if feature.kind in NAMED_KINDS else feature.name
        self.tags = mount.tags | name_set("tags", feature.tags)
        self.scopes = mount.scopes | name_set("scopes", feature.scopes)
        self.options = feature.options
        self.timeout = feature.timeout
        self.cache = feature.cache or mount.server.settings.cache
        self.guard = feature.guard
        entry = cast("wire.BaseMetadata", feature.entry or feature.definition.to_wire())
        self.confirm: bool = inner.confirm if inner else bool(feature.options.get("confirm"))
        """Whether the user must accept each call."""
        self.is_translated: bool = bool(inner and inner.is_translated)
        self.withheld = inner.withheld if inner else None
        tool_rules: Sequence[Visible] = ()
        if mount.tools and self.kind == "tool" and IS_METHOD not in self.options:
            changed = self._changed_by(mount.tools, feature, cast(JSONObject, entry))
            entry, tool_rules = cast("wire.BaseMetadata", changed.entry), changed.visible
            self.name, self.scopes = entry["name"], self.scopes | changed.scopes
            self.translation, self.withheld = changed.translation, changed.withheld or self.withheld
            self.confirm |= changed.confirm
            self.is_translated |= changed.translation is not None
        self.scope_list = sorted(self.scopes)
        if entry["name"] != self.name:
            entry = {**entry, "name": self.name}
        self.entry = cast(JSONObject, entry)
        self.key: str = self.entry[KEY_FIELDS[self.kind]]
        """Its name, URI or URI template: what a request asks for it by."""
        server_rule = None if ALWAYS_VISIBLE in self.options and not inner else mount.server.settings.visible
        own_rules = (server_rule, mount.visible, None if inner else feature.visible)
        self.rules: Sequence[Visible] = [_nobody] if self.withheld else [*filter(None, own_rules), *tool_rules]
        """The rules that this server applies. Those of the servers inside it are on `inner`."""
        self.has_rules: bool = bool(self.rules or (inner and inner.has_rules))
        # A tool that waits for the user's answer may be withdrawn meanwhile, so that answer is checked too.
        self.is_guarded = bool(self.has_rules or self.scopes or self.guard or self.confirm)

    def _changed_by(self, rules: ToolRules, feature: Feature, entry: JSONObject) -> ChangedTool:
        if isinstance(self.original, BareFeature) and self.original.is_only_a_name:
            return rules.apply_to_name(entry)
        is_constant = self.is_fixed or self.original.is_constant
        changed = rules.apply(entry, is_constant=is_constant, is_builtin=self.original.is_builtin)
        if not changed.withheld and rules.may_be_confused(entry["name"], self.original.upstream_name):
            return changed._replace(withheld="rule")
        return changed

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r} of {self.original_mount.label}>"

    @cached_property
    def definition(self) -> Definition:
        return super().definition

    @cached_property
    def size(self) -> int:
        """The bytes that its entry takes in a list."""
        return len(dump(self.entry)) + 1

    @cached_property
    def listed(self) -> ListedTool:
        return ListedTool.of(self.entry)

    @cached_property
    def headers(self) -> ParameterHeaders:
        """The HTTP headers in which a stateless client repeats a tool's arguments."""
        return parameter_headers(cast("wire.Tool", self.entry)["inputSchema"]) if self.kind == "tool" else {}

    @cached_property
    def levels(self) -> Sequence[MountedFeature]:
        """The feature as the included servers see it, from the outermost to the one that has the original."""
        return (self.inner, *self.inner.levels) if self.inner else ()

    @cached_property
    def servers(self) -> Sequence[MountingServer]:
        """The servers that offer it, outermost first."""
        return [level.mount.server for level in (self, *self.levels)]

    @cached_property
    def served_by(self) -> tuple[MountingServer, MountPath]:
        """The server that has the original, and the mounts that lead to it."""
        return self.original_mount.server, tuple(level.mount for level in (self, *self.levels))

    def translations(self, start: object, end: object = None) -> list[Translation]:
        """Those between two of the servers that offer it, or from one of them to the original."""
        if self.translation and not self.inner and self.mount.server is start:  # as in a gateway, on every call
            return [self.translation]
        levels = dropwhile(lambda level: level.mount.server is not start, (self, *self.levels))
        between = takewhile(lambda level: level.mount.server is not end, levels)
        return [level.translation for level in between if level.translation]

    @cached_property
    def extension_ids(self) -> Sequence[str]:
        """The identifiers of the extensions of those servers that wrap a call."""
        extensions = (each for server in self.servers for each in server.settings.extensions.items())
        return list(dict.fromkeys(key for key, each in extensions if each.wraps_calls_of(self)))

    @cached_property
    def origin(self) -> str:
        """What tells it from another source's feature that fits the same request."""
        return f"{self.key} of {self.original_mount.label}"

    def access_record(self, kind: str, key: str) -> JSONObject:
        """What a later step of a call is checked for, if its request reached this feature by that name or URI."""
        return {"scopes": self.scope_list, "feature": [kind, key], "origin": self.origin, "provided": not self.is_fixed}

    @cached_property
    def access_by_name(self) -> JSONObject:
        return self.access_record(self.kind, self.name)

    def shown_as(self, entry: JSONObject) -> MountedFeature:
        """The same feature with an entry that middleware has changed."""
        changed = copy.copy(self)
        for derived in ("definition", "size", "listed"):
            vars(changed).pop(derived, None)
        changed.entry, changed.key, changed.is_fixed = entry, entry[KEY_FIELDS[self.kind]], False
        return changed

    async def invoke(self, ctx: Context, arguments: JSONObject) -> Model | JSONObject:
        return await self.original.invoke(ctx, arguments)

    def apply_rules(self, ctx: Context, logged: set[int] | None = None, first: int = 0) -> bool | Awaitable[bool]:
        """Apply this server's rules, with its `ctx`. Only an async rule makes the verdict awaitable.

        A rule that fails hides the feature, and is logged unless it is in `logged`.
        """
        for rule in self.rules[first:] if first else self.rules:
            first += 1
            try:
                verdict = rule(ctx, self)
                if verdict is True:
                    continue
                if inspect.isawaitable(verdict):
                    return self._await_rule(verdict, ctx, logged, first)
                if not verdict:
                    return False
            except Exception:
                return self._hide(rule, logged)
        return True

    async def _await_rule(self, pending: Awaitable[bool], ctx: Context, logged: set[int] | None, rest: int) -> bool:
        try:
            verdict = bool(await pending) and self.apply_rules(ctx, logged, rest)
        except Exception:
            return self._hide(self.rules[rest - 1], logged)
        return verdict if isinstance(verdict, bool) else await verdict

    def _hide(self, failed_rule: Visible, logged: set[int] | None) -> bool:
        if logged is None or id(failed_rule) not in logged:
            logger.exception("A `visible` rule failed, so the %s %r is hidden", self.kind, self.name)
        if logged is not None:
            logged.add(id(failed_rule))
        return False

    async def is_visible(self, ctx: Context) -> bool:
        """Apply the rules of every server through which the feature is offered."""
        level: MountedFeature | None = self
        while level and level.has_rules:
            verdict = not level.rules or level.apply_rules(context_for(ctx, level.mount.server))
            if verdict is not True and not (verdict and await verdict):
                return False
            level = level.inner
        return True

    async def admits(self, ctx: Context) -> bool:
        """Whether the caller may know of the feature. Raises if the caller may, and lacks one of its scopes."""
        if self.has_rules and not await self.is_visible(ctx):
            return False
        if self.scopes:
            ctx._call.exchange.caller.require_scopes(self.scope_list)
        return True

    async def check_guard(self, ctx: Context) -> None:
        """Ask the feature's own guard, for a request that does not run the feature."""
        if self.guard:
            await self.guard(context_for(ctx, self.original_mount.server))


def _nobody(ctx: Context, feature: Feature) -> bool:
    return False


class BareFeature(Feature):
    """What a visibility rule is shown where no source has a feature, but middleware or an error would answer."""

    is_only_a_name = False

    def __init__(self, kind: FeatureKind, entry: JSONObject) -> None:
        self.kind, self.name, self.entry = kind, cast("wire.BaseMetadata", entry)["name"], entry

    @classmethod
    def named(cls, kind: FeatureKind | Literal["method"], key: str) -> Feature:
        """A custom method is shown as a tool of that name."""
        options, kind = ({IS_METHOD: True}, "tool") if kind == "method" else ({}, kind)
        schema = {"inputSchema": {"type": "object"}} if kind == "tool" else {}
        feature = cls(kind, {"name": key, KEY_FIELDS[kind]: key, **schema})
        feature.options, feature.is_only_a_name = options, True
        return feature


def seen_through(path: MountPath, feature: Feature) -> MountedFeature:
    """A feature of the source at the end of the path, as the server at its start offers it."""
    view = path[-1].view(feature)
    for mount in path[-2::-1]:
        view = mount.view(view)
    return view


def exact_function(mounts: Iterable[Mount], reference: Reference) -> MountedFeature | None:
    """The decorated function with exactly this name, URI or template, in any of these mounts."""
    found = (each for mount in mounts for each in mount.candidates(reference, Match.EXACT, (), False))
    return next((each for each in found if isinstance(each, MountedFeature)), None)


# The search for one feature

Action: TypeAlias = Callable[[MountedFeature, Context], Awaitable[JSONObject]]
"""What to do with the feature, once its caller has passed the check."""


Candidate: TypeAlias = "MountedFeature | Callable[[Search, Context], Awaitable[JSONObject | None]]"
"""A decorated function, or what must run to find a feature: a provider, or an included server's middleware."""


class Match(Enum):
    """How a source may fit a request. The whole tree is searched for each in turn, so no function waits for I/O."""

    EXACT = auto()
    TEMPLATE = auto()
    PROVIDED = auto()
    ALIAS = auto()  # the middleware of an included server may know a name that no source has


MATCHES = tuple(Match)


class Search:
    """One request's search for the first feature that fits and that its caller may know of."""

    __slots__ = ("action", "entered", "failure", "hidden", "runs_middleware")

    def __init__(self, action: Action, *, runs_middleware: bool = True) -> None:
        self.action = action
        self.runs_middleware = runs_middleware
        """Whether included servers' middleware runs on the way."""
        self.hidden: tuple[MountedFeature, ...] = ()
        self.failure: MCPError | None = None
        """The first failure of a provider that the caller may know of. It is raised if no other source serves."""
        self.entered: tuple[MountPath, ...] = ()
        """The servers whose middleware has run."""

    async def among(self, candidates: Iterable[Candidate], ctx: Context) -> JSONObject | None:
        """The result of the first candidate that gives one."""
        for each in candidates:
            result = await (self.offer(each, ctx) if isinstance(each, MountedFeature) else each(self, ctx))
            if result is not None:
                return result
        return None

    async def offer(self, feature: MountedFeature, ctx: Context) -> JSONObject | None:
        """Check the caller's access, and act. None if the feature is hidden, so that the search goes on."""
        if feature.is_guarded and not await feature.admits(ctx):
            self.hidden += (feature,)
            return None
        return await self.action(feature, ctx)


class Lookup(Search):
    """A search that acts on nothing. It finds the first visible feature, or with `sees_all` the first of any."""

    __slots__ = ("found", "sees_all")

    def __init__(self, *, runs_middleware: bool = False, sees_all: bool = False) -> None:
        super().__init__(check_guard, runs_middleware=runs_middleware)
        self.sees_all = sees_all
        self.found: MountedFeature | None = None

    async def offer(self, feature: MountedFeature, ctx: Context) -> JSONObject | None:
        if not self.sees_all and not await feature.is_visible(ctx):
            self.hidden += (feature,)
            return None
        self.found = feature
        return {}


async def check_guard(feature: MountedFeature, ctx: Context) -> JSONObject:
    """The action of a request that needs access to a feature, and does not run it."""
    await feature.check_guard(ctx)
    return {}


async def check_again(
    ctx: Context, check: Callable[[Context, bool], Awaitable[object]], *, has_middleware: bool, needs_it: bool = False
) -> None:
    """Run a check of access apart from any call. `check` takes a context, and whether it must run middleware.

    Middleware may count or charge for what passes through it, so it runs only if the check reads `ctx.values` or
    fails without it. `needs_it` says that it is known to set what the check reads.
    """
    exchange = ctx._call.exchange
    if has_middleware and not needs_it:
        with suppress(CheckAborted, Exception):
            checked = ctx._for_call(AccessCheck(exchange, has_values=False))
            await as_current(checked, check(checked, False))
            return
    call = AccessCheck(exchange)
    call.values = dict(ctx._call.values or {})
    try:
        checked = ctx._for_call(call)
        await as_current(checked, check(checked, has_middleware))
    except CheckAborted:
        raise MCPError(INTERNAL_ERROR, "A check of access cannot ask the client anything") from None


# Sources


class Source(Provider):
    """A provider that a search can pass through: a server, its functions, a mount, or an included provider."""

    is_server = False
    is_fixed = False
    """Whether its features are decorated functions."""

    def has_functions(self, kind: FeatureKind) -> bool:
        return False

    def list_varies(self) -> bool:
        """Whether it runs code of its own to list, which may be slow, fail, or depend on the caller."""
        return False

    def list_is_fixed(self, kind: FeatureKind) -> bool:
        """Whether every caller gets the same list from it."""
        return not self.list_varies()

    def list_timeout(self, provider_timeout: float) -> float | None:
        """Seconds that its list may take. None if it limits its own sources."""
        return None

    def candidates(
        self, reference: Reference, match: Match, path: MountPath, runs_middleware: bool
    ) -> Iterable[Candidate]:
        """What may serve a request, in order. It never waits. `path` leads from the running server to this source."""
        raise NotImplementedError


class Mount(Source):
    """One source of a server's features, with the prefix, tags, scopes and rules that `include` gave it."""

    def __init__(
        self,
        server: MountingServer,
        source: Source,
        label: str,
        *,
        prefix: str = "",
        visible: Visible | None = None,
        scopes: frozenset[str] = frozenset(),
        tags: frozenset[str] = frozenset(),
        tools: ToolRules | None = None,
    ) -> None:
        self.server = server
        self.source = source
        self.wraps = (source,)
        self.label = label
        """What errors and logs call the source."""
        self.prefix = prefix
        """With its underscore."""
        self.visible = visible
        self.scopes = scopes
        self.tags = tags
        self.tools = tools
        self.views: dict[int, MountedFeature] = {}
        """Those of decorated functions, by the id of what they show. The server drops them when anything changes."""

    def view(self, feature: Feature) -> MountedFeature:
        """The feature as the server offers it."""
        if (view := self.views.get(id(feature))) is None:
            view = MountedFeature(feature, self)
            if view.is_fixed:
                self.views[id(feature)] = view
            elif view.original is feature and feature.is_constant:
                if len(self.views) >= VIEWS_KEPT:
                    self.views = {}
                self.views[id(feature)] = view
        return view

    def candidates(
        self, reference: Reference, match: Match, path: MountPath, runs_middleware: bool
    ) -> Iterable[Candidate]:
        kind, key = reference
        if (own := self.inner_name(kind, key)) is None:
            return ()
        return self.source.candidates(Reference(kind, own), match, (*path, self), runs_middleware)

    def outer_name(self, kind: str, name: str) -> str:
        """What the server calls one of the source's features."""
        if kind not in NAMED_KINDS:
            return name
        return self.prefix + (self.tools.new_name(name) if self.tools and kind == "tool" else name)

    def inner_name(self, kind: str, name: str) -> str | None:
        """The reverse of `outer_name`. None if no feature of the source can have the name."""
        if kind not in NAMED_KINDS:
            return name
        if not name.startswith(self.prefix):
            return None
        name = name.removeprefix(self.prefix)
        return self.tools.own_name(name) if self.tools and kind == "tool" else name

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> MountedPage:
        """One of the source's pages, before this server's rules. A first page that is the same for all is kept."""
        memo, key = self.server.memo, ("page", self, kind, ctx._services.limits.page_size)
        page: MountedPage | None = None if cursor else memo.get(key)
        if page is None:
            listed = await self.source.list(kind, context_for(ctx, self.server), cursor)
            features, next_cursor = listed if isinstance(listed, Page) else (listed, None)
            views = [self.view(feature) for feature in features]
            page = MountedPage([view for view in views if not view.withheld], next_cursor)
            page.is_partial = isinstance(listed, MountedPage) and listed.is_partial
            if kind == "tool" and not (next_cursor or page.is_partial):
                self.note_last_page(views)
            if not cursor and self.source.list_is_fixed(kind):
                memo[key] = page
        return page

    def note_last_page(self, tools: Sequence[MountedFeature]) -> None:
        """A caller who is shown none of the source's own tools may only lack the right to see them."""
        if self.tools and not all(each.original.is_builtin for each in tools):
            self.tools.report_unmatched()


MountPath: TypeAlias = tuple[Mount, ...]
"""The mounts that lead from one server to a source inside it, outermost first."""


class MountedPage(Page):
    features: Sequence[MountedFeature]
    is_partial = False
    """Whether a source that was slow or failed is missing from it."""


class IncludedProvider(Source):
    """A provider that was included. Its slowness or failure costs only the requests that no other source serves."""

    def __init__(self, provider: Provider) -> None:
        self.provider = with_defaults(provider, Provider)
        self.wraps = (self.provider,)

    @property
    def kinds(self) -> Collection[str]:  # type: ignore[override]
        return self.provider.kinds

    def keys(self, kind: FeatureKind) -> Collection[str]:
        return self.provider.keys(kind)

    def list_varies(self) -> bool:
        return True

    def list_timeout(self, provider_timeout: float) -> float:
        return provider_timeout

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Page | Sequence[Feature]:
        await ctx._services.lifespans.wait_for(self.provider)
        return await self.provider.list(kind, ctx, cursor)

    def candidates(
        self, reference: Reference, match: Match, path: MountPath, runs_middleware: bool
    ) -> Iterable[Candidate]:
        kinds = self.provider.kinds
        if match is Match.PROVIDED and (
            reference.kind in kinds or (reference.kind == "resource" and "template" in kinds)
        ):
            yield partial(self._serve, reference, path)

    async def _serve(self, reference: Reference, path: MountPath, search: Search, ctx: Context) -> JSONObject | None:
        call = ctx._call
        had_seen_caller, call.has_seen_caller = call.has_seen_caller, False
        try:
            feature = self._get_at_once(reference, ctx, path[-1]) or await self._get(reference, ctx, path[-1])
            is_personal = call.has_seen_caller
        except MCPError as error:
            if search.failure is None and await seen_through(path, BareFeature.named(*reference)).admits(ctx):
                search.failure = error
            return None
        finally:
            call.has_seen_caller |= had_seen_caller
        if feature is None:
            return None
        offered = seen_through(path, feature)
        # A provider that asks who the caller is may be hiding its features from others.
        offered.is_guarded |= is_personal
        return await search.offer(offered, ctx)

    def _get_at_once(self, reference: Reference, ctx: Context, mount: Mount) -> Feature | None:
        """This saves the timer that `_get` needs."""
        kind, key = reference
        if kind == "method" or not ctx._services.lifespans.has_started(self.provider):
            return None
        return self.provider.get_at_once(kind, key, context_for(ctx, mount.server))

    async def _get(self, reference: Reference, ctx: Context, mount: Mount) -> Feature | None:
        (kind, key), services = reference, ctx._services
        assert kind != "method"
        try:
            async with asyncio.timeout(services.limits.provider_timeout) as deadline:
                await services.lifespans.wait_for(self.provider)
                return await self.provider.get(kind, key, context_for(ctx, mount.server))
        except MCPError:
            raise
        except Exception:
            if deadline.expired():
                problem = f"took longer than the limit provider_timeout ({services.limits.provider_timeout})"
                logger.warning("Looking for the %s %.200r, %s %s", kind, key, mount.label, problem)
            else:
                problem = "failed. The server's log has the cause."
                logger.exception("Looking for the %s %.200r, %s failed", kind, key, mount.label)
            raise MCPError(INTERNAL_ERROR, f"Looking for the {kind} {key!r:.200}, {mount.label} {problem}") from None
