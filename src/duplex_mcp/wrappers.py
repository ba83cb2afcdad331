"""Base classes for a provider that changes what another provider, or a server, offers."""

import copy
from collections.abc import Collection, Sequence

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.base import (
    LIST_METHODS,
    Definition,
    Feature,
    FeatureKind,
    Page,
    Provider,
    Suggestions,
    with_defaults,
)
from duplex_mcp.server.features.catalog import Catalog
from duplex_mcp.server.features.include import (
    NAMED_KINDS,
    Action,
    MountedFeature,
    MountedPage,
    Reference,
    Search,
)
from duplex_mcp.server.features.paths import allows_alias, outer_name
from duplex_mcp.server.runtime.handlers import complete
from duplex_mcp.server.runtime.invocation import WRAPS_SERVER, invoke
from duplex_mcp.server.server import Server, state_of
from duplex_mcp_types import Completion, Model

_LIST_METHOD_OF = {kind: method for method, kind in LIST_METHODS.items()}


class ProviderWrapper(Provider):
    """A provider that offers what `provider` does. Override `list` and `get` to hide, add or change features.

    The server that includes it runs the lifespan of the wrapped provider or server, and gains its extensions.
    """

    def __init__(self, provider: Provider | Server) -> None:
        self.provider = _ServerProvider(provider) if isinstance(provider, Server) else with_defaults(provider, Provider)
        self.wraps = (self.provider,)
        self.schemes, self.simplifies_names = self.provider.schemes, self.provider.simplifies_names

    @property
    def kinds(self) -> Collection[str]:  # type: ignore[override]
        return self.provider.kinds

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Page:
        """One page of the wrapped provider's list."""
        await ctx._services.lifespans.wait_for(self.provider)
        page = await self.provider.list(kind, ctx, cursor)
        return page if isinstance(page, Page) else Page(page)

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        """The wrapped provider's feature."""
        await ctx._services.lifespans.wait_for(self.provider)
        return await self.provider.get(kind, key, ctx)


class FeatureWrapper(Feature):
    """A feature that is and does what `feature` does, with all of its guards. Set or override what should differ."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature = with_defaults(feature, Feature)
        self.name, self.kind, self.tags, self.options = feature.name, feature.kind, feature.tags, feature.options
        self.scopes, self.visible, self.guard = feature.scopes, feature.visible, feature.guard
        self.timeout, self.cache, self.watch = feature.timeout, feature.cache, feature.watch
        self.is_builtin = feature.is_builtin
        self.upstream_name = feature.upstream_name

    @property
    def definition(self) -> Definition:
        return self.feature.definition

    def validate(self, arguments: JSONObject) -> JSONObject:
        return self.feature.validate(arguments)

    async def invoke(self, ctx: Context, arguments: JSONObject) -> Model | JSONObject:
        return await self.feature.invoke(ctx, arguments)

    async def complete(self, ctx: Context, argument: str, value: str, arguments: JSONObject) -> Suggestions:
        return await self.feature.complete(ctx, argument, value, arguments)


class _ServerProvider(Provider):
    """A server for other code to wrap. Its features apply its middleware and guards themselves, whatever that does."""

    def __init__(self, server: Server) -> None:
        self._catalog = state_of(server).catalog
        self.wraps = (self._catalog,)

    @property
    def kinds(self) -> Collection[str]:  # type: ignore[override]
        return self._catalog.kinds

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Page | Sequence[Feature]:
        method = _LIST_METHOD_OF[kind]
        page = await self._catalog.list(kind, ctx if ctx.method == method else ctx._for_request(method, {}), cursor)
        wrapped = MountedPage([_ServerFeature(self._catalog, feature) for feature in page.features], page.cursor)
        wrapped.is_partial = page.is_partial
        return wrapped

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        if (feature := await self._catalog.get(kind, key, ctx)) is None:
            return None
        ctx._call.has_seen_caller |= feature.is_guarded  # so that each later step of the call asks again
        return _ServerFeature(self._catalog, feature)


class _ServerFeature(Feature):
    def __init__(self, catalog: Catalog, feature: MountedFeature) -> None:
        self._catalog = catalog
        self._key = feature.key
        self.name, self.kind, self.entry, self.cache = feature.name, feature.kind, feature.entry, feature.cache
        self.tags, self.scopes, self.watch = feature.tags, feature.scopes, feature.original.watch
        self.options = {WRAPS_SERVER: True}
        self.guard = feature.check_guard if feature.guard else None

    def validate(self, arguments: JSONObject) -> JSONObject:
        """The server does this, after its middleware."""
        return arguments

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        if "uri" in arguments and self.kind in ("resource", "template"):
            reference, params = Reference("resource", arguments["uri"]), arguments
        else:
            reference, params = Reference(self.kind, self.name), {"arguments": arguments}
        return await self._enter(invoke, reference.context(ctx, params), reference)

    async def complete(self, ctx: Context, argument: str, value: str, arguments: JSONObject) -> Completion:
        reference = Reference("prompt" if self.kind == "prompt" else "template", self._key)
        params = {**ctx._params, "argument": {"name": argument, "value": value}, "context": {"arguments": arguments}}
        result = await self._enter(complete, reference.context(ctx, params), reference)
        return Completion.from_wire(result["completion"])

    async def _enter(self, action: Action, ctx: Context, reference: Reference) -> JSONObject:
        call, outside = ctx._call, ctx._call.served_by
        path = outside[1] if outside else ()

        async def act(feature: MountedFeature, ctx: Context) -> JSONObject:
            if feature.key != self._key:  # the server's middleware chose another, which those outside have not checked
                if reference.kind == "tool" and not allows_alias(path, self._key, feature.key):
                    raise Reference("tool", outer_name(path, *reference)).unknown(ctx.method)
                name = outer_name(path, feature.kind, feature.name)
                chosen = reference._replace(key=name) if reference.kind in NAMED_KINDS else None
                request = copy.copy(call.exchange)
                request.params = chosen.context(ctx, {})._params if chosen else ctx._params
                await ctx._services.check_access(request, {"provided": True})
            call.served_by = feature.served_by[0], path + feature.served_by[1]
            return await action(feature, ctx)

        search = Search(act)
        if (result := await self._catalog.enter(search, ctx, reference)) is None:
            raise search.failure or reference.unknown(ctx.method)
        return result
