"""A server as a provider: its own functions, and the servers and providers that it includes."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast
from weakref import WeakSet

from duplex_mcp.protocol.errors import MCPError, ToolError, limit_exceeded
from duplex_mcp.protocol.gate import declare, typed_request
from duplex_mcp.protocol.jsonrpc import META_PARTIAL, JSONObject
from duplex_mcp.protocol.names import MAX_NAME_LENGTH
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server.context import Context, context_for
from duplex_mcp.server.extension import CallNext, Extension, Middleware
from duplex_mcp.server.features.base import (
    KEY_FIELDS,
    KINDS,
    LIST_FIELDS,
    LIST_METHODS,
    Cache,
    FeatureKind,
    Provider,
    cache_hints,
)
from duplex_mcp.server.features.decorated import Completer
from duplex_mcp.server.features.dependencies import Dependencies, Overrides
from duplex_mcp.server.features.function import Function, Injector
from duplex_mcp.server.features.include import (
    MATCHES,
    NAMED_KINDS,
    Action,
    BareFeature,
    Candidate,
    IncludedProvider,
    Lookup,
    Match,
    Mount,
    MountedFeature,
    MountedPage,
    MountPath,
    Reference,
    Search,
    ServerSettings,
    Source,
    check_again,
    check_guard,
    exact_function,
    renamed,
    seen_through,
)
from duplex_mcp.server.features.listing import KeptTools, Listing, WholeListing, WholePage
from duplex_mcp.server.features.middleware import through_middleware
from duplex_mcp.server.features.paths import allows_alias, check_rules, inner_name, outer_name, rules_for
from duplex_mcp.server.features.registry import DecoratedFunctions, Registry
from duplex_mcp.server.features.tool_list import WholeResult
from duplex_mcp.server.features.translation import translated
from duplex_mcp.server.notifier import Notifier, Publisher
from duplex_mcp.server.runtime.exchange import CachedResult
from duplex_mcp.server.runtime.parsing import validated
from duplex_mcp_types.matrix import METHODS

if TYPE_CHECKING:
    from duplex_mcp_types import wire

PAGES_KEPT = 64
NAMES_KEPT = 1024

F = TypeVar("F", bound=Callable[..., Any])


class CatalogOwner(Publisher, Protocol):
    """The server that a catalog belongs to."""

    secret_keys: Sequence[bytes]

    def announce(self, kind: FeatureKind | None) -> None:
        """Learn that the list of a kind has changed, or with None that something else has."""


def _until_changed(method: F) -> F:
    """Keep a method's results until the catalog changes."""

    @wraps(method)
    def kept(catalog: Catalog, *arguments: object) -> object:
        memo, key = catalog.memo, (method, *arguments)
        if (result := memo.get(key)) is None:
            result = memo[key] = method(catalog, *arguments)
        return result

    return cast(F, kept)


class Catalog(Source):
    """One server's mounts, behind its middleware and its rule. Another server includes it as it would any provider."""

    is_server = True

    def __init__(self, settings: ServerSettings, owner: CatalogOwner) -> None:
        self.settings = settings
        self.owner = owner
        self.notifier = Notifier(lambda: [catalog.owner for catalog in self.with_includers()])
        self.decorated = DecoratedFunctions(self.changed)
        self.completers = Registry[Completer]("completion for", self.changed)
        self.own_mount = Mount(self, self.decorated, f"the server {settings.name!r}")
        self.wraps: tuple[Mount, ...] = (self.own_mount,)
        self.has_middleware = False
        """Whether it has middleware, or includes a server that has."""
        self.route_watchers: list[Callable[[], None]] = []
        """One for each application that serves it. They are called when the tree may have gained an HTTP route."""
        self.includers = WeakSet[Catalog]()
        self.memo: dict[object, Any] = {}
        """Whatever was worked out from the sources. A change replaces it, so a thread never writes to the new one."""
        self.kept_tools = KeptTools()
        self.dependency_overrides: dict[Callable[..., object], Callable[..., object]] = {}
        self._injector: Injector | None = None
        self._injector_factories: list[Callable[[Injector | None], Injector]] = []

    # One feature

    async def resolve(
        self, search: Search, ctx: Context, reference: Reference, path: MountPath = ()
    ) -> JSONObject | None:
        """Search this server's mounts, from inside its middleware. None if the caller can find no such feature."""
        if reference.kind in ("resource", "template"):
            check_uri_length(reference.key, ctx)
        if (
            result := await search.among(self.all_candidates(reference, path, search.runs_middleware), ctx)
        ) is not None:
            return result
        if search.failure:
            raise search.failure
        return None

    async def act_on(self, ctx: Context, action: Action) -> JSONObject:
        """Resolve the request in `ctx`. A feature that is hidden from its caller is an unknown one."""
        reference = Reference.of(ctx._call.exchange.method, ctx._params)
        if (result := await self.resolve(search := Search(action), ctx, reference)) is None:
            ctx._call.refusal = (search.hidden[0].withheld or "hidden") if search.hidden else "unknown"
            raise reference.unknown(ctx.method)
        return result

    def all_candidates(self, reference: Reference, path: MountPath, runs_middleware: bool) -> Iterable[Candidate]:
        """Those of this server's mounts, the best first. They are kept for functions' names and recent ones."""
        memo, key = (path[0].server if path else self).memo, (reference, path, runs_middleware)
        kept: Iterable[Candidate] | None = memo.get(key)
        if kept is None:
            kept = (each for match in MATCHES for each in self._of_mounts(reference, match, path, runs_middleware))
            if reference.kind in NAMED_KINDS and self.has_function(reference):
                kept = memo[key] = [*kept]
            elif reference.kind in NAMED_KINDS and len(reference.key) <= MAX_NAME_LENGTH:
                recent = memo.setdefault("provided names", deque())  # a client can ask for any number of those
                if len(recent) >= NAMES_KEPT:
                    memo.pop(recent.popleft(), None)
                recent.append(key)
                kept = memo[key] = [*kept]
        return kept

    def _of_mounts(
        self, reference: Reference, match: Match, path: MountPath, runs_middleware: bool
    ) -> Iterator[Candidate]:
        for mount in self.wraps:
            yield from mount.candidates(reference, match, path, runs_middleware)

    def functions_matching(self, reference: Reference) -> Iterator[MountedFeature]:
        """The decorated functions at any depth that could serve a request, the best first. Access is not checked."""
        return (each for each in self.all_candidates(reference, (), False) if isinstance(each, MountedFeature))

    def candidates(
        self, reference: Reference, match: Match, path: MountPath, runs_middleware: bool
    ) -> Iterable[Candidate]:
        """An included server's middleware sees only the requests for its own features, or with its own prefix."""
        if not (self.settings.middleware and runs_middleware):
            return self._of_mounts(reference, match, path, runs_middleware)
        if match is Match.ALIAS:
            may_serve = reference.kind in NAMED_KINDS and any(mount.prefix for mount in path)
        else:
            may_serve = any(self._of_mounts(reference, match, path, False))
        return [partial(self._serve, reference, match, path)] if may_serve else ()

    async def _serve(
        self, reference: Reference, match: Match, path: MountPath, search: Search, ctx: Context
    ) -> JSONObject | None:
        if path in search.entered:
            return None
        if match is Match.PROVIDED:
            lookup = Lookup(sees_all=True)
            if await lookup.among(self._of_mounts(reference, match, path, False), ctx) is None:
                search.failure = search.failure or lookup.failure
                return None
        search.entered += (path,)
        if reference.kind == "tool" and any(mount.tools for mount in path):
            return await self._enter_under_rules(search, ctx, reference, path)
        return await self.enter(search, ctx, reference, path)

    async def _enter_under_rules(
        self, search: Search, ctx: Context, reference: Reference, path: MountPath
    ) -> JSONObject | None:
        """Middleware sees this server's own arguments, and may answer by itself, so `tools` applies before it runs."""
        lookup, enter = Lookup(sees_all=True), partial(self.enter, search, reference=reference, path=path)
        await lookup.among(self.all_candidates(reference, path, False), ctx)
        feature = lookup.found or seen_through((*path, self.own_mount), BareFeature.named(*reference))
        if feature.withheld:
            search.hidden += (feature,)
            return None
        if not lookup.found and any(rules.needs_definition(name) for rules, name in rules_for(path, reference.key)):
            return None
        if isinstance(search, Lookup) or not (translations := feature.translations(ctx._owner, self)):
            return await enter(ctx)
        try:
            return await translated(translations, feature.name, ctx, enter)
        except ToolError:
            if await feature.admits(ctx):  # or an error in the arguments would give a hidden tool away
                raise
            search.hidden += (feature,)
            return None

    async def enter(
        self, search: Search, outer: Context, reference: Reference, path: MountPath = ()
    ) -> JSONObject | None:
        """Search through this server's middleware, which sees the server's own names and state."""
        method, params = outer.method, outer._params
        if reference.kind in NAMED_KINDS:
            params = renamed(method, params, reference.key)
        ctx, not_found = context_for(outer, self, params=params), reference.unknown(method)

        async def handler() -> JSONObject:
            if ctx._params is not params and method in METHODS:
                validated(METHODS[method].params, ctx._params)
            chosen = Reference.of(method, ctx._params)
            if chosen != reference and chosen.kind == "tool" and not allows_alias(path, reference.key, chosen.key):
                raise not_found
            if (result := await self.resolve(search, ctx, chosen, path)) is None:
                raise not_found
            return result

        await ctx._services.lifespans.wait_for(self)
        try:
            return await self.through_middleware(ctx, handler, path)
        except MCPError as error:
            if error is not_found or error is search.failure:  # another source may still have it
                return None
            raise

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> MountedFeature | None:
        """The feature that the caller may know of. Using it takes `enter`, which checks the rest."""
        reference, found = Reference(kind, key), list[MountedFeature | None]()

        async def look_up(ctx: Context, runs_middleware: bool) -> None:
            lookup = Lookup(runs_middleware=runs_middleware)
            await (self.enter if runs_middleware else self.resolve)(lookup, ctx, reference)
            found.append(lookup.found)

        await check_again(reference.context(ctx, {}), look_up, has_middleware=self.has_middleware)
        return found[-1]

    # Middleware

    def add_middleware(self, middleware: Middleware) -> None:
        self.settings.middleware.append(middleware)
        self._note_middleware()
        self.changed()

    def _note_middleware(self) -> None:
        for catalog in self.with_includers():
            catalog.has_middleware = True

    def through_middleware(self, ctx: Context, handler: CallNext, path: MountPath = ()) -> Awaitable[JSONObject]:
        """Run `handler` inside this server's middleware, which can never get a caller past the check of access."""
        check = partial(self._check_answer, ctx, ctx._params, path)
        return through_middleware(self.settings.middleware, ctx, handler, check)

    async def _check_answer(
        self, ctx: Context, requested: JSONObject, path: MountPath, result: JSONObject
    ) -> JSONObject:
        """Check a result that middleware gave by itself against the features that it stands for."""
        if kind := LIST_METHODS.get(ctx.method):
            if not isinstance(entries := result.get(LIST_FIELDS[kind]), list):
                return result
            shown = [
                each for each in entries if not await self._is_hidden(Reference(kind, each[KEY_FIELDS[kind]]), ctx)
            ]
            return {**result, LIST_FIELDS[kind]: shown}
        asked = Reference.of(ctx.method, requested)
        for reference in {asked, Reference.of(ctx.method, ctx._params)}:
            search = Search(check_guard, runs_middleware=False)
            if await self.resolve(search, ctx, reference, path) is None:
                bare = seen_through((*path, self.own_mount), BareFeature.named(*reference))
                if search.hidden or (path and not await bare.admits(ctx)):
                    raise asked.unknown(ctx.method)
        return result

    async def _is_hidden(self, reference: Reference, ctx: Context) -> bool:
        lookup = Lookup()
        return await self.resolve(lookup, ctx, reference) is None and bool(lookup.hidden)

    # Lists

    async def list_result(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> JSONObject:
        """One page, as a result. An encoded page is reused only for the very same entries."""
        if ctx._call.lists_all_tools:
            return self._whole_result(await WholeListing(self.wraps, ctx, self.kept_tools).whole())
        pages: dict[object, CachedResult] = self.memo.setdefault(("results", kind), {})
        if result := pages.get(cursor):
            return result
        is_fixed, cache = self.list_is_fixed(kind), self._list_cache(kind)
        page = await Listing(self.wraps, kind, ctx).page(cursor)
        key = cursor if is_fixed else (page.cursor, page.is_partial, *page.features)
        if (result := pages.get(key)) is None:
            result = CachedResult(_list_result(kind, page, Cache() if page.is_partial else cache))
            if all(feature.is_fixed for feature in page.features):
                if len(pages) >= PAGES_KEPT:
                    del pages[next(iter(pages))]
                pages[key] = result
        return result

    def _whole_result(self, page: WholePage) -> WholeResult:
        if page.result is None:
            cache = Cache() if page.is_partial else self._list_cache("tool")
            page.result = WholeResult(_list_result("tool", page, cache))
            page.result.tools = page.tools
        return page.result

    async def _page(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> MountedPage:
        if ctx._call.lists_all_tools and kind == "tool":
            return await WholeListing(self.wraps, ctx, self.kept_tools).whole()
        return await Listing(self.wraps, kind, ctx).page(cursor)

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> MountedPage:
        """One page, as this server's middleware leaves it."""
        if not self.settings.middleware:
            return await self._page(kind, context_for(ctx, self), cursor)
        params = {name: value for name, value in ctx._params.items() if name != "cursor"}
        ctx = context_for(ctx, self, params={**params, "cursor": cursor} if cursor else params)
        pages: list[MountedPage] = []

        async def handler() -> JSONObject:
            pages.append(page := await self._page(kind, ctx, ctx._params.get("cursor")))
            return self._whole_result(page) if isinstance(page, WholePage) else _list_result(kind, page, Cache())

        def feature_of(entry: JSONObject) -> MountedFeature:
            key = entry[KEY_FIELDS[kind]]
            if feature := listed.get(key) or exact_function(self.wraps, Reference(kind, key)):
                return feature if feature.entry == entry else feature.shown_as(entry)
            return self.own_mount.view(BareFeature(kind, entry))

        await ctx._services.lifespans.wait_for(self)
        result = await self.through_middleware(ctx, handler)
        if pages and isinstance(pages[-1], WholePage) and result is pages[-1].result:
            return pages[-1]
        listed = {feature.key: feature for page in pages for feature in page.features}
        page = MountedPage([feature_of(entry) for entry in result[LIST_FIELDS[kind]]], result.get("nextCursor"))
        page.is_partial = any(each.is_partial for each in pages)
        return page

    def list_varies(self) -> bool:
        return bool(self.settings.middleware) or self._sources_vary()

    @_until_changed
    def _sources_vary(self) -> bool:
        return any(mount.source.list_varies() for mount in self.wraps)

    @_until_changed
    def list_is_fixed(self, kind: FeatureKind) -> bool:
        return not self._sources_vary() and not any(feature.has_rules for feature in self.functions(kind))

    def list_timeout(self, provider_timeout: float) -> float | None:
        return 2 * provider_timeout if self.settings.middleware else None

    @_until_changed
    def _list_cache(self, kind: FeatureKind) -> Cache:
        """The most cautious hints of a list's entries."""
        caches = [feature.cache for feature in self.functions(kind)]
        caches += [path[-1].server.settings.cache for path, provider in self.providers() if kind in provider.kinds]
        caches = caches or [self.settings.cache]
        is_public = self.list_is_fixed(kind) and all(cache.scope == "public" for cache in caches)
        return Cache(ttl=min(cache.ttl for cache in caches), scope="public" if is_public else "private")

    # The tree of providers

    def lifespan(self, on_change: Callable[[FeatureKind], None]) -> AbstractAsyncContextManager[object]:
        return self.settings.lifespan()

    def with_includers(self) -> Sequence[Catalog]:
        """This catalog, and every one that includes it at any depth."""
        found = [self, *(above for includer in self.includers for above in includer.with_includers())]
        return [*dict.fromkeys(found)]

    @property
    def is_running(self) -> bool:
        return any(catalog.owner.services for catalog in self.with_includers())

    @property
    @_until_changed
    def tree(self) -> Sequence[Catalog]:
        """This catalog, and every one that it includes at any depth."""
        below = (each for mount in self.wraps for catalog in _servers_in(mount) for each in catalog.tree)
        return [*dict.fromkeys([self, *below])]

    @_until_changed
    def paths(self) -> Sequence[MountPath]:
        """The path to each server's functions and to each provider, at any depth, in the order of inclusion."""
        return [
            (mount, *below)
            for mount in self.wraps
            for below in (mount.source.paths() if isinstance(mount.source, Catalog) else [()])
        ]

    @_until_changed
    def providers(self) -> Sequence[tuple[MountPath, Provider]]:
        """The included providers at any depth, each with the path to it."""
        return [(path, each.provider) for path in self.paths() if isinstance(each := path[-1].source, IncludedProvider)]

    def functions(self, kind: FeatureKind) -> Iterator[MountedFeature]:
        """Every decorated function of a kind, at any depth."""
        for path in self.paths():
            if isinstance(source := path[-1].source, DecoratedFunctions):
                yield from (seen_through(path, feature) for feature in source.registries[kind])

    @_until_changed
    def has_functions(self, kind: FeatureKind) -> bool:
        return any(mount.source.has_functions(kind) for mount in self.wraps)

    def has_function(self, reference: Reference) -> bool:
        """Whether a decorated tool, prompt or custom method has this name. Nothing is built to find out."""
        kind, name = reference
        for path in self.paths():
            names = source.registries[kind] if isinstance(source := path[-1].source, DecoratedFunctions) else ()
            if (own := inner_name(path, kind, name)) is not None and own in names:
                return True
        return False

    def has_function_named(self, name: str) -> bool:
        return self.has_function(Reference("tool", name)) or self.has_function(Reference("prompt", name))

    def mount(self, mount: Mount) -> None:
        included = _servers_in(mount)
        if any(each in self.with_includers() for each in included):
            raise ValueError(f"{mount.label.capitalize()} cannot be included in itself, or in one that it includes")
        for catalog in included:
            catalog.includers.add(self)
            if catalog.has_middleware:
                self._note_middleware()
            for factory in self._injector_factories:
                catalog.add_injector(factory)
        self.wraps = (*self.wraps, mount)
        self._mount_changed(mount)

    def unmount(self, mount: Mount) -> None:
        self.wraps = tuple(kept for kept in self.wraps if kept is not mount)
        for catalog in {*_servers_in(mount)}.difference(*map(_servers_in, self.wraps)):
            catalog.includers.discard(self)
        self._mount_changed(mount)

    def _mount_changed(self, mount: Mount) -> None:
        self.changed()
        for kind in KINDS:
            if kind in mount.source.kinds:
                self.changed(kind)

    def changed(self, kind: FeatureKind | None = None) -> None:
        for catalog in self.with_includers():
            catalog.memo = {}
            for mount in catalog.wraps:
                mount.views = {}
            catalog.owner.announce(kind)

    # Building functions

    def add_injector(self, factory: Callable[[Injector | None], Injector]) -> None:
        """Give a host application's dependencies to every function in the tree. `factory` gets the earlier ones."""
        for catalog in self.tree:
            if factory not in catalog._injector_factories:
                catalog._injector_factories.append(factory)
                catalog._injector = factory(catalog._injector)
                for registry in catalog._registries():
                    registry.forget_builds()
                catalog.changed()

    def function(self, fn: Callable[..., Any], local_names: dict[str, Any]) -> Function:
        nullable = any(catalog.settings.nullable_arguments for catalog in self.with_includers())
        injector = Dependencies(self._injector, local_names, self.overrides_for)
        return Function(fn, injector, local_names, nullable_arguments=nullable)

    def overrides_for(self, ctx: Context) -> Overrides:
        """Its own, and those of the servers through which this call came. The outermost server's win."""
        return {
            old: new
            for catalog in self.with_includers()
            if catalog.dependency_overrides
            and any(root.owner.services is ctx._services for root in catalog.with_includers())
            for old, new in catalog.dependency_overrides.items()
        }

    def build(self) -> None:
        """Build and check every function now, so that a mistake in one stops the start-up and not a client's call."""
        for catalog in self.tree:
            for registry in catalog._registries():
                for _ in registry:
                    pass
        self.check_names(lambda source: source.is_fixed)

    def report_on_rules(self) -> None:
        """Log what does not fit in the rules for functions. Those for a provider's tools wait until it lists them."""
        for mount in (mount for catalog in self.tree for mount in catalog.wraps):
            if mount.tools and isinstance(source := mount.source, Catalog):
                for tool in source.functions("tool"):
                    mount.view(tool)
                if not source.settings.middleware and not any("tool" in each.kinds for _, each in source.providers()):
                    mount.tools.report_unmatched()

    def _registries(self) -> Sequence[Registry[Any]]:
        return [*self.decorated.registries.values(), self.completers]

    # Two sources with one name

    def check_names(self, is_ready: Callable[[Source], bool]) -> None:
        """Raise ValueError if two sources that are ready have one name or URI, or two servers one custom method."""
        holders: dict[tuple[str, str], Mount] = {}

        def claim(noun: str, key: str, mount: Mount) -> None:
            first = holders.setdefault((noun, key), mount)
            if _leaf_of(first) is not _leaf_of(mount):  # a source that is included twice repeats its own URIs
                raise _clash(noun, key, first, mount)

        for path in self.paths():
            for kind in KINDS if is_ready(path[-1].source) else ():
                for key in path[-1].source.keys(kind):
                    if kind != "tool" or check_rules(path, key):
                        claim(kind, _outer_key(path, kind, key), path[-1])
        for catalog in self.tree:
            for method in catalog.decorated.registries["method"].keys():  # noqa: SIM118 (it iterates over values)
                claim("method", method, catalog.own_mount)

    def check_new_name(self, kind: FeatureKind, key: str) -> None:
        """Raise ValueError if a running server that includes this one, or is it, has the name from another source."""
        for root in self.with_includers():
            paths = root.paths() if root.owner.services else []
            for outer in [_outer_key(path, kind, key) for path in paths if path[-1] is self.own_mount]:
                for other in paths:
                    own, source = inner_name(other, kind, outer), other[-1].source
                    if own is not None and source is not self.decorated and own in source.keys(kind):
                        raise _clash(kind, outer, other[-1], self.own_mount)

    # What clients are told

    @property
    def kinds(self) -> Collection[str]:  # type: ignore[override]
        return {kind for mount in self.wraps for kind in mount.source.kinds}

    @property
    @_until_changed
    def running_extensions(self) -> dict[str, Extension]:
        """Those of the whole tree. Where two have one identifier, the first stands for both."""
        extensions: dict[str, Extension] = {}
        for catalog in self.tree:
            extensions |= {key: each for key, each in catalog.settings.extensions.items() if key not in extensions}
        return extensions

    @property
    @_until_changed
    def capabilities(self) -> JSONObject:
        kinds = {*self.kinds}
        provider_completes = any({"prompt", "template"} & {*provider.kinds} for _, provider in self.providers())
        declared = {key: each.settings for key, each in self.running_extensions.items()}
        extensions = {key: dict(settings) for key, settings in declared.items() if settings is not None}
        offered: wire.ServerCapabilities = {"logging": {}}
        if "tool" in kinds:
            offered["tools"] = {"listChanged": True}
        if "prompt" in kinds:
            offered["prompts"] = {"listChanged": True}
        if kinds & {"resource", "template"}:
            offered["resources"] = {"listChanged": True, "subscribe": True}
        if provider_completes or any(catalog.completers.offered for catalog in self.tree):
            offered["completions"] = {}
        if extensions:
            offered["extensions"] = extensions
        capabilities = cast(JSONObject, offered)
        for name in METHODS:  # those that the application serves itself
            if (known := typed_request(name)) and known.capability and self.has_function(Reference("method", name)):
                declare(capabilities, known.capability)
        return capabilities


def catalog_of(ctx: Context) -> Catalog:
    """That of the server whose code a context is for. For an extension's route, it is the running server."""
    return cast(Catalog, ctx._owner)


def providers_in(provider: Provider) -> Iterator[Provider]:
    """A provider and all that it wraps, down to and including the first servers."""
    yield provider
    for inner in () if isinstance(provider, Catalog) else provider.wraps:
        yield from providers_in(inner)


def check_uri_length(uri: str, ctx: Context) -> None:
    if len(uri) > (limit := ctx._services.limits.uri_length):
        raise limit_exceeded("uri_length", limit)


def _servers_in(mount: Mount) -> list[Catalog]:
    return [provider for provider in providers_in(mount) if isinstance(provider, Catalog)]


def _leaf_of(mount: Mount) -> Provider:
    return mount.source.provider if isinstance(mount.source, IncludedProvider) else mount.source


def _outer_key(path: MountPath, kind: FeatureKind, key: str) -> str:
    return outer_name(path, kind, key) if kind in NAMED_KINDS else normal_uri(key)


def _clash(noun: str, key: str, first: Mount, second: Mount) -> ValueError:
    advice = "Include one with another prefix" if noun in NAMED_KINDS else "A prefix does not change it"
    return ValueError(f"Both {first.label} and {second.label} have the {noun} {key!r}. {advice}.")


def _list_result(kind: FeatureKind, page: MountedPage, cache: Cache) -> JSONObject:
    result = {LIST_FIELDS[kind]: [feature.entry for feature in page.features], **cache_hints([cache])}
    if page.is_partial:
        result["_meta"] = {META_PARTIAL: True}
    return result if page.cursor is None else {**result, "nextCursor": page.cursor}
