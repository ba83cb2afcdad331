"""The protocol's own methods. The router finds each by its `python_name` in the capability matrix."""

from collections.abc import Awaitable
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, cast

import duplex_mcp_types as types
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.projection import project
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server.context import Context, context_for
from duplex_mcp.server.features.base import cache_hints
from duplex_mcp.server.features.catalog import Catalog, check_uri_length
from duplex_mcp.server.features.decorated import completer_key, completion_of
from duplex_mcp.server.features.include import MountedFeature, Reference, Search
from duplex_mcp.server.runtime.access import note_access
from duplex_mcp.server.runtime.invocation import invoke
from duplex_mcp.server.runtime.services import Services
from duplex_mcp.server.runtime.sessions import SessionHooks
from duplex_mcp.server.runtime.subscriptions import Listeners, SessionWatches, UpdateFilter, Watch, watch_of
from duplex_mcp_types.matrix import REVISIONS

if TYPE_CHECKING:
    from duplex_mcp_types import wire


class Handlers:
    """One handler for each method that a client may send."""

    def __init__(
        self,
        info: JSONObject,
        instructions: str | None,
        catalog: Catalog,
        services: Services,
        hooks: SessionHooks,
        listeners: Listeners,
        updates: UpdateFilter,
    ) -> None:
        self._info = info
        self._instructions = instructions
        self._catalog = catalog
        self._backend = services.backend
        self._storage = services.storage
        self._tracing = services.tracing
        self._hooks = hooks
        self._listeners = listeners
        self._updates = updates
        self._watches = SessionWatches(services)

    # Introductions

    async def initialize(self, ctx: Context, params: types.InitializeRequestParams) -> JSONObject:
        peer = ctx._call.peer
        await self._storage.save_session(peer, ctx._call.exchange.caller)
        await self._hooks.began(peer)
        self._tracing.session_began(peer)
        introduction: wire.InitializeResult = {
            "protocolVersion": peer.revision,
            "serverInfo": cast("wire.Implementation", self._info),
            "capabilities": cast("wire.ServerCapabilities", self._catalog.capabilities),
        }
        if self._instructions:
            introduction["instructions"] = self._instructions
        result = cast(JSONObject, introduction)
        declared = introduction["capabilities"].get("extensions", {})
        if extensions := {
            key: each for key, each in declared.items() if self._catalog.running_extensions[key].in_sessions
        }:
            # Projected here, since the projection of a response would drop `extensions`.
            ctx._call.exchange.result_type = types.Result
            result = project(result, types.InitializeResult, peer.revision)
            projected = cast("wire.InitializeResult", result)
            projected["capabilities"] = {**projected["capabilities"], "extensions": extensions}
        return result

    async def discover(self, ctx: Context, params: object) -> "wire.DiscoverResult":
        capabilities = cast("wire.ServerCapabilities", self._catalog.capabilities)
        hints = cache_hints([self._catalog.settings.cache])
        result: wire.DiscoverResult = {
            "supportedVersions": [*reversed(REVISIONS)],
            "capabilities": capabilities,
            "ttlMs": hints["ttlMs"],
            "cacheScope": hints["cacheScope"],
        }
        if self._instructions:
            result["instructions"] = self._instructions
        return result

    async def initialized(self, ctx: Context, params: object) -> JSONObject:
        await self._hooks.ready(ctx.session)
        return {}

    async def roots_list_changed(self, ctx: Context, params: object) -> JSONObject:
        if self._catalog.providers():  # one may hold this session's roots, in any worker
            await self._backend.send(None, {"type": "roots", "session": ctx._call.peer.id})
        await self._hooks.roots_changed(ctx.session)
        return {}

    async def ping(self, ctx: Context, params: object) -> JSONObject:
        return {}

    async def set_level(self, ctx: Context, params: types.SetLevelRequestParams) -> JSONObject:
        session = ctx._call.peer.id
        await self._backend.set_log_level(session, params.level.value)
        await self._backend.send(None, {"type": "level", "session": session, "level": params.level.value})
        return {}

    # Lists

    async def list_tools(self, ctx: Context, params: types.PaginatedRequestParams) -> JSONObject:
        return await self._catalog.list_result("tool", ctx, params.cursor)

    async def list_prompts(self, ctx: Context, params: types.PaginatedRequestParams) -> JSONObject:
        return await self._catalog.list_result("prompt", ctx, params.cursor)

    async def list_resources(self, ctx: Context, params: types.PaginatedRequestParams) -> JSONObject:
        return await self._catalog.list_result("resource", ctx, params.cursor)

    async def list_resource_templates(self, ctx: Context, params: types.PaginatedRequestParams) -> JSONObject:
        return await self._catalog.list_result("template", ctx, params.cursor)

    # One feature

    def call_tool(self, ctx: Context, params: object) -> Awaitable[JSONObject]:
        return self._catalog.act_on(ctx, _invoke)

    get_prompt = read_resource = call_tool

    def complete(self, ctx: Context, params: object) -> Awaitable[JSONObject]:
        return self._catalog.act_on(ctx, _complete)

    def custom_method(self, ctx: Context, params: object) -> Awaitable[JSONObject]:
        return self._catalog.act_on(ctx, _call_method)

    # Subscriptions

    async def subscribe(self, ctx: Context, params: types.SubscribeRequestParams) -> JSONObject:
        watch: Watch | None = None

        async def note(feature: MountedFeature, ctx: Context) -> JSONObject:
            nonlocal watch
            await feature.check_guard(ctx)
            watch = watch_of(feature, ctx)
            return {}

        # This refuses a caller who lacks a scope or fails a guard. An unknown or hidden URI is accepted.
        await self._catalog.resolve(Search(note), ctx, Reference("resource", params.uri))
        await self._backend.subscribe(ctx._call.peer.id, normal_uri(params.uri))
        if watch:
            await self._watches.start(watch, ctx, params.uri)
        return {}

    async def unsubscribe(self, ctx: Context, params: types.UnsubscribeRequestParams) -> JSONObject:
        check_uri_length(params.uri, ctx)
        await self._backend.unsubscribe(ctx._call.peer.id, normal_uri(params.uri))
        await self._watches.stop(ctx._call.peer.id, params.uri)
        return {}

    async def listen(self, ctx: Context, params: types.SubscriptionsListenRequestParams) -> JSONObject:
        for uri in params.notifications.resource_subscriptions or ():
            check_uri_length(uri, ctx)
        call = ctx._call
        may_see = partial(self._updates.may_see, call.peer, call.exchange.caller)
        find_watch = partial(self._updates.watch_for, call.peer, call.exchange.caller)
        wanted = params.notifications.to_wire()
        return await self._listeners.listen(call, wanted, self._catalog.capabilities, may_see, find_watch)


def _invoke(feature: MountedFeature, ctx: Context) -> Awaitable[JSONObject]:
    note_access(feature, ctx)
    return invoke(feature, ctx)


def _complete(feature: MountedFeature, ctx: Context) -> Awaitable[JSONObject]:
    note_access(feature, ctx)
    return complete(feature, ctx)


async def complete(feature: MountedFeature, ctx: Context) -> JSONObject:
    result: wire.CompleteResult = {"completion": await _completion(feature, ctx)}
    return cast(JSONObject, result)


async def _completion(feature: MountedFeature, ctx: Context) -> "wire.Completion":
    """Ask the feature itself, then each server that offers it from the innermost out."""
    params: wire.CompleteRequestParams = ctx._params
    server = feature.original_mount.server
    reference = Reference.of(ctx.method, ctx._params)
    name, value = params["argument"]["name"], params["argument"]["value"]
    context: wire.CompletionContext = params.get("context") or {}
    arguments = context.get("arguments") or {}
    await ctx._services.lifespans.wait_for(server)
    await feature.check_guard(ctx)
    if (found := await feature.original.complete(context_for(ctx, server), name, value, arguments)) is not None:
        return completion_of(found)
    for level in reversed([feature, *feature.levels]):
        catalog, ref = cast(Catalog, level.mount.server), level.name if level.kind == "prompt" else reference.key
        for scope in product((ref, None), (name, None)):  # the most specific first
            if completer := catalog.completers.get(completer_key(*scope)):
                own = context_for(ctx, catalog)
                return await completer.complete(own, ref=ref, argument=name, value=value, arguments=arguments)
    return {"values": []}


async def _call_method(feature: MountedFeature, ctx: Context) -> JSONObject:
    note_access(feature, ctx)
    server, services = feature.original_mount.server, ctx._services
    await services.lifespans.wait_for(server)
    extension = services.running_extensions().get(feature.options["extension"])
    arguments = feature.original.validate({name: value for name, value in ctx._params.items() if name != "_meta"})
    ctx._call.begin_run()
    return cast(JSONObject, await feature.invoke(context_for(ctx, server, extension), arguments))
