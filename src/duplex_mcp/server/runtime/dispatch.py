"""From a message to a running call, for every transport and both eras."""

import asyncio
import copy
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, cast

from duplex_mcp import telemetry
from duplex_mcp.backends.base import SESSION_STREAM, SessionRecord
from duplex_mcp.protocol.errors import INVALID_REQUEST, UNAVAILABLE, MCPError, method_not_found
from duplex_mcp.protocol.gate import supports, typed_request
from duplex_mcp.protocol.jsonrpc import (
    EnvelopeError,
    JSONObject,
    Message,
    Notification,
    Request,
    Response,
    copy_json,
    encode_response,
)
from duplex_mcp.protocol.projection import project
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.channels.base import ClientChannel
from duplex_mcp.server.channels.replay import ReplayChannel
from duplex_mcp.server.channels.session import SessionChannel
from duplex_mcp.server.channels.suspended import StatelessChannel, Suspensions, call_gone
from duplex_mcp.server.context import Context, as_current, context_for, running_context
from duplex_mcp.server.extension import Extension, Middleware, Route
from duplex_mcp.server.features.catalog import Catalog, catalog_of
from duplex_mcp.server.features.include import (
    NAMED_KINDS,
    BareFeature,
    MountedFeature,
    MountPath,
    Reference,
    renamed,
    seen_through,
)
from duplex_mcp.server.features.middleware import run_layer
from duplex_mcp.server.features.paths import as_called, inner_name, outer_name
from duplex_mcp.server.features.tool_list import WHOLE_LIST
from duplex_mcp.server.runtime.admission import NO_CHARGE, REQUEST_BYTES, Charge
from duplex_mcp.server.runtime.call import AccessCheck, Call, CheckAborted, inner_call
from duplex_mcp.server.runtime.exchange import Exchange, HeaderCheck, Outcome, ResponseWriter
from duplex_mcp.server.runtime.handlers import Handlers
from duplex_mcp.server.runtime.invocation import outcome_of
from duplex_mcp.server.runtime.parsing import (
    Incoming,
    awaited_ids,
    cancelled_id,
    initialize_peer,
    stateless_peer,
    validated,
)
from duplex_mcp.server.runtime.relay import OutgoingRelays
from duplex_mcp.server.runtime.services import Services
from duplex_mcp.server.runtime.sessions import SessionCalls
from duplex_mcp.server.runtime.writers import BatchWriter, StreamWriter
from duplex_mcp_types import Implementation
from duplex_mcp_types.matrix import BATCH_REVISIONS, METHODS, REVISIONS, STATELESS_REVISIONS
from duplex_mcp_types.method_names import (
    INITIALIZE,
    NOTIFICATIONS_CANCELLED,
    PING,
    PROMPTS_GET,
    RESOURCES_READ,
    SERVER_DISCOVER,
    SUBSCRIPTIONS_LISTEN,
    TOOLS_CALL,
    TOOLS_LIST,
)

if TYPE_CHECKING:
    from duplex_mcp_types import wire

_FEATURE_REQUESTS = frozenset({TOOLS_CALL, PROMPTS_GET, RESOURCES_READ})  # their handlers read the params as data
_PINGS = (PING, SERVER_DISCOVER)  # the stateless era has no ping, and clients use the second in its place


class Router:
    """The routes of the protocol's methods, of extensions, and of custom methods."""

    def __init__(self, catalog: Catalog, handlers: Handlers) -> None:
        self._catalog = catalog
        self._handlers = handlers
        self.custom = Route(handlers.custom_method)
        self._extensions: dict[str, Extension] | None = None
        self._routes: dict[tuple[str, str, bool], Route] = {}

    def find(self, method: str, revision: str, *, is_request: bool) -> Route:
        """The route for a message. `revision` is empty before `initialize`."""
        memo, key = self._catalog.memo, (revision, method, is_request)
        route: Route | None = memo.get(key)
        if route:
            return route
        if (extensions := self._catalog.running_extensions) != self._extensions:
            self._routes, self._extensions = self._build(extensions), extensions
        route = self._routes.get(key)
        if route is None and not revision:
            raise MCPError(INVALID_REQUEST, f"Send initialize before {method:.200}")
        if route is None and self._catalog.has_function(Reference("method", method)):
            if not (known := typed_request(method)):
                return self.custom
            if is_request and revision in known.from_client:
                return Route.of(known, self.custom.handler)
        if route is None or (route.capability and not supports(self._catalog.capabilities, route.capability)):
            raise method_not_found(method)
        memo[key] = route
        return route

    def extension_named_in(self, name: object) -> Extension | None:
        """The extension that made a `requestState`, or the id of a request to a client."""
        extensions = self._catalog.running_extensions.values() if isinstance(name, str) else ()
        return next((each for each in extensions if each.prefix and str(name).startswith(each.prefix)), None)

    def resumed_by(self, extension: Extension, route: Route) -> Route:
        resume = route._replace(handler=lambda ctx, _: extension.resume(ctx))
        return route._replace(handler=partial(self._handle, extension, resume), resumes_call=True, urgent=True)

    async def pass_answer(self, extension: Extension, ctx: Context, response: Response) -> None:
        await extension.take_answer(await self._context_of(extension, ctx), response)

    def _build(self, extensions: dict[str, Extension]) -> dict[tuple[str, str, bool], Route]:
        own = {
            name: Route.of(method, getattr(self._handlers, method.python_name), urgent=name in _PINGS)
            for name, method in METHODS.items()
            if hasattr(self._handlers, method.python_name)
        }
        added: dict[str, Route] = {}
        for extension in extensions.values():
            for name, route in extension.methods().items():
                if isinstance(route, Route):
                    handle = self._handle if route.checks_access else self._handle_if_admitted
                    added[name] = route._replace(handler=partial(handle, extension, route))
        for extension in extensions.values():
            for name, middleware in extension.middleware().items():
                table = own if name in own else added
                if wrapped := table.get(name):  # its extension may be absent
                    table[name] = wrapped._replace(handler=partial(self._wrap, extension, middleware, wrapped))
        for extension in self._catalog.settings.extensions.values():
            for name, rewrite in extension.rewrites().items():
                if own[name].rewrite:
                    raise ValueError(f"Two extensions rewrite {name}")
                own[name] = own[name]._replace(rewrite=rewrite)
        routes = {
            (revision, name, route.is_request): route
            for name, route in (*added.items(), *own.items())
            for revision in route.revisions
        }
        routes["", PING, True] = Route(self._handlers.ping, urgent=True)  # allowed before `initialize`
        return routes

    async def _context_of(self, extension: Extension, ctx: Context) -> Context:
        await ctx._services.lifespans.wait_for(extension)
        return context_for(ctx, self._catalog, extension)

    async def _handle(self, extension: Extension, route: Route, ctx: Context, params: object) -> JSONObject:
        return await route.handler(await self._context_of(extension, ctx), params)

    async def _handle_if_admitted(self, extension: Extension, route: Route, ctx: Context, params: object) -> JSONObject:
        for path in self._catalog.paths():
            if path[-1].source.is_fixed and extension.identifier in path[-1].server.settings.extensions:
                as_tool = seen_through(path, BareFeature.named("method", ctx.method))
                if await as_tool.admits(ctx):
                    ctx._call.checked = {"scopes": as_tool.scope_list} if as_tool.scopes else None
                    return await self._handle(extension, route, ctx, params)
        raise method_not_found(ctx.method)

    async def _wrap(
        self, extension: Extension, middleware: Middleware, route: Route, ctx: Context, params: object
    ) -> JSONObject:
        if not ctx._services.lifespans.has_started(extension):
            await ctx._services.lifespans.wait_for(extension)
        return await run_layer(
            middleware, context_for(ctx, self._catalog, extension), partial(route.handler, ctx, params)
        )


logger = logging.getLogger("duplex_mcp")


class Dispatcher:
    """Takes the messages that transports have parsed, and starts or resumes their calls."""

    def __init__(
        self,
        info: JSONObject,
        catalog: Catalog,
        router: Router,
        services: Services,
        sessions: SessionCalls,
        suspensions: Suspensions,
        relays: OutgoingRelays,
    ) -> None:
        self._catalog = catalog
        self._router = router
        self._services = services
        self._calls = services.calls
        self._sessions = sessions
        self._suspensions = suspensions
        self._relays = relays
        self._stateless_channel = partial(StatelessChannel, suspensions.suspend)
        self._server_info: dict[str, JSONObject] = {
            revision: project(info, Implementation, revision) for revision in STATELESS_REVISIONS
        }

    # The session era

    async def submit(
        self, incoming: Incoming, peer: SessionRecord, caller: Caller, writer: ResponseWriter, charge: Charge
    ) -> None:
        """Take a message or batch of the session era. Raises, with `writer` unused, if none of it was taken."""
        if not isinstance(incoming, list):
            await self._submit_one(incoming, peer, caller, writer, charge)
            return
        if peer.revision not in BATCH_REVISIONS:
            raise EnvelopeError(f"batches exist only in revision {' and '.join(BATCH_REVISIONS)}")
        writer = BatchWriter(writer, incoming)
        charge.add(len(incoming) * REQUEST_BYTES)
        for member in incoming:
            try:
                if isinstance(member, EnvelopeError):
                    raise member
                await self._submit_one(member, peer, caller, writer, charge)
            except MCPError as error:
                if isinstance(member, Request | EnvelopeError):
                    await writer.finish(encode_response(member.id, error))

    async def submit_on_session_stream(
        self, incoming: Incoming, peer: SessionRecord, caller: Caller, charge: Charge
    ) -> None:
        """Like `submit`, for a transport on which all messages to the client share the session's stream."""
        if not awaited_ids(incoming):
            await self.submit(incoming, peer, caller, ResponseWriter(), charge)
            return
        if not peer.revision:
            peer = copy.copy(peer)  # `initialize` counts only once its handler has saved it
        writer = StreamWriter(self._services.backend, peer.id, incoming, SESSION_STREAM)
        await writer.open()
        try:
            await self.submit(incoming, peer, caller, writer, charge)
        except MCPError:
            await writer.finish(None)
            raise

    async def _submit_one(
        self, message: Message, peer: SessionRecord, caller: Caller, writer: ResponseWriter, charge: Charge
    ) -> None:
        if isinstance(message, Response):
            await self._take_response(message, peer, caller)
        elif isinstance(message, Notification):
            await self._take_notification(message, peer, caller, charge)
        elif self._sessions.was_cancelled(peer.id, message.id):
            await writer.finish(None)
        else:
            exchange = Exchange(message.id, message.method, message.params, peer, caller, writer, charge)
            self._calls.check_open()
            try:
                if message.method == INITIALIZE:
                    initialize_peer(peer, message.params)
                route, params = self._route(exchange)
            except MCPError as error:
                self._services.tracing.refused(exchange, error)
                self._note_refusal(exchange, error)
                await exchange.respond(error)
                return
            open_channel = partial(SessionChannel, self._services.backend, self._services.pending, peer)
            try:
                if self._catalog.has_middleware or not peer.resumable:
                    self._check_early(exchange)
                self._start(exchange, open_channel, route, params)
            except MCPError as error:
                self._note_refusal(exchange, error)
                raise

    async def _take_response(self, response: Response, peer: SessionRecord, caller: Caller) -> None:
        if extension := self._router.extension_named_in(response.id):
            check = AccessCheck(Exchange(None, "", {}, peer, caller, ResponseWriter()))
            passing = self._router.pass_answer(extension, Context(check, self._services, self._catalog, {}), response)
        elif self._services.pending.is_guarded(response):
            passing = self._check_answer(response, peer, caller)
        else:
            await self._services.pending.deliver(peer.id, response, caller)
            return
        if caller.is_http:  # its status tells the client whether to send the answer again
            await passing
        else:
            self._services.spawner.spawn(passing)

    async def _check_answer(self, response: Response, peer: SessionRecord, caller: Caller) -> None:
        """An answer from a caller who has lost access ends the call, whose handler must not go on without it."""
        pending = self._services.pending
        if (request := await pending.guarded_request(peer.id, response)) is None:
            return
        try:
            await self._services.check_request(request, peer, caller)
        except MCPError as refusal:
            if refusal.code != UNAVAILABLE or not caller.is_http:  # otherwise the client sends it again
                await pending.refuse(peer.id, response, refusal)
            if caller.is_http:
                raise
        else:
            await pending.deliver(peer.id, response, caller)

    async def _take_notification(
        self, notification: Notification, peer: SessionRecord, caller: Caller, charge: Charge
    ) -> None:
        if notification.method == NOTIFICATIONS_CANCELLED:
            if (request_id := cancelled_id(notification)) is not None:
                await self._sessions.cancel(peer.id, request_id)
            return
        exchange = Exchange(None, notification.method, notification.params, peer, caller, ResponseWriter(), charge)
        try:
            route, params = self._route(exchange)
        except MCPError as error:
            logger.debug("A notification was ignored: %s", error)
            return
        self._calls.check_open()
        channel = SessionChannel(self._services.backend, self._services.pending, peer)
        self._start(exchange, lambda _: channel, route, params, background=route is not self._router.custom)

    # The stateless era

    async def submit_stateless(
        self,
        request: Request,
        caller: Caller,
        writer: ResponseWriter,
        charge: Charge = NO_CHARGE,
        check_headers: HeaderCheck | None = None,
    ) -> Exchange:
        """Take a request that describes its own client. Raises, with `writer` unused, if it was not taken."""
        services = self._services
        peer = stateless_peer(request.params)
        exchange = Exchange(request.id, request.method, request.params, peer, caller, writer, charge)
        exchange.server_info, exchange.check_headers = self._server_info[exchange.peer.revision], check_headers
        try:
            route, params = self._route(exchange)
        except MCPError as error:
            services.tracing.refused(exchange, error)
            self._note_refusal(exchange, error)
            raise
        try:
            await self._take_stateless(exchange, route, params)
        except MCPError as error:
            self._note_refusal(exchange, error)
            raise
        return exchange

    async def _take_stateless(self, exchange: Exchange, route: Route, params: object) -> None:
        feature = self._check_early(exchange) if self._catalog.has_middleware else None
        history: JSONObject = {}
        given: wire.InputResponseRequestParams = exchange.params
        sealed: str | None = given.get("requestState") if route.takes_input else None
        if sealed is not None and (extension := self._router.extension_named_in(sealed)):
            route, feature = self._router.resumed_by(extension, route), None
        elif sealed is not None:
            state = (await self._services.keyring.sealer()).open(sealed, exchange)
            if "history" not in state:
                await self._resume(exchange, state)
                return
            history = state["history"]
        if not route.while_draining:
            self._calls.check_open()
        open_channel: Callable[[Call], ClientChannel] = self._stateless_channel
        if history or (feature and feature.options.get("replay")):  # its middleware may ask, before it is resolved
            open_channel = partial(ReplayChannel, history, self._services)
        call = self._start(exchange, open_channel, route, params, background=exchange.method == SUBSCRIPTIONS_LISTEN)
        exchange.on_abandon = lambda _: call.cancel()

    async def _resume(self, retry: Exchange, state: JSONObject) -> None:
        if "access" in state and not retry.caller.is_relayed:
            await self._services.check_access(retry, state["access"])
        if state["worker"] == self._suspensions.worker_id:
            await self._suspensions.resume(retry, state["call"], state["round"])
        else:
            caller = await self._services.keyring.seal_caller(retry.caller)
            await self._relays.forward(retry, state["worker"], state["call"], caller, if_lost=call_gone())

    def choose_channel(self, call: Call, replays: bool, is_sure: bool) -> None:
        """Middleware may have renamed the request, so only the resolved feature says whether the call is replayed."""
        if replays and type(call.channel) is StatelessChannel:
            call.switch_channel(ReplayChannel({}, self._services, call))
        elif is_sure and not replays and type(call.channel) is ReplayChannel:
            call.switch_channel(self._stateless_channel(call))

    # Both eras

    def start_call(self, exchange: Exchange, open_channel: Callable[[Call], ClientChannel]) -> Call:
        """Run a request that an extension brings, through middleware and every check."""
        route, params = self._route(exchange)
        return self._start(exchange, open_channel, route._replace(urgent=True), params)  # it was admitted long ago

    async def request_own(self, outer: Context, method: str, params: JSONObject) -> JSONObject:
        """Serve a handler's request to its own server, in the same way as a client's."""
        own, path = self._own_names(outer)
        if own and "name" in params and own.has_function(reference := Reference.of(method, params)):
            params = renamed(method, params, outer_name(path, *reference))
            if method == TOOLS_CALL:
                params["arguments"] = as_called(path, reference.key, params["arguments"], with_fixed=True)[1]
        first = outer._call.outermost
        call = inner_call(outer._call, method, params, await self._present_caller(first), self._services.limits)
        call.lists_all_tools = params is WHOLE_LIST
        route, checked = self._route(call.exchange)
        first.exchange.writer.forbid_repeat()
        outer._call.inner += (call,)
        outcome: Outcome = None
        try:
            for observer in self._services.observers:
                observer.began(call, resumes=False)
            ctx = Context(call, self._services, self._catalog, call.exchange.params)
            run = as_current(ctx, self._handle(ctx, route, checked))
            if tally := self._services.tracing.tally:
                run = self._services.tracing.counted(tally, call, run)
            otel = telemetry.active()
            outcome = await (self._services.tracing.call(otel, call.exchange, run) if otel else run)
        except MCPError as refusal:
            outcome = refusal
        finally:
            call.report(outcome)
            outer._call.end_inner(call)
            if call.checked and not first.over:
                first.exchange.writer.restrict_to(first.guarded_request)
        if isinstance(outcome, MCPError):
            raise outcome
        if call.lists_all_tools and outcome:
            return outcome
        result: JSONObject = copy_json(project(outcome or {}, route.result, REVISIONS[-1]))
        if own and method == TOOLS_LIST:
            page = cast("wire.ListToolsResult", result)
            page["tools"] = [tool for each in page["tools"] if (tool := _as_known_inside(each, own, path))]
        return result

    def _own_names(self, ctx: Context) -> tuple[Catalog | None, MountPath]:
        """The included server whose code this is, and the mounts that lead to it. It knows its own names."""
        if (server := catalog_of(ctx)) is self._catalog:
            return None, ()
        if (served_by := ctx._call.served_by) and served_by[0] is server:
            return server, served_by[1]
        path = next((path for path in self._catalog.paths() if path[-1] is server.own_mount), ())  # for its middleware
        return server, path

    async def _present_caller(self, call: Call) -> Caller:
        first, latest = call.exchange.caller, call.latest_caller
        return await self._services.keyring.open_caller(latest, first) if isinstance(latest, str) else latest or first

    def _route(self, exchange: Exchange) -> tuple[Route, object]:
        route = self._router.find(exchange.method, exchange.peer.revision, is_request=exchange.id is not None)
        if route.rewrite and (rewritten := route.rewrite(exchange.params)) is not None:
            exchange.params, exchange.is_rewritten = rewritten, True
        params = validated(route.params, exchange.params, as_model=exchange.method not in _FEATURE_REQUESTS)
        exchange.result_type = route.result
        given: wire.RequestParams = exchange.params
        meta: wire.RequestMetaObject | None = given.get("_meta")
        if meta:
            exchange.progress_token = meta.get("progressToken")
        return route, params

    def _note_refusal(self, exchange: Exchange, error: MCPError) -> None:
        for observer in self._services.observers:
            observer.refused(exchange, error)

    def _check_early(self, exchange: Exchange) -> MountedFeature | None:
        """Refuse while an HTTP status can still say why, if that reveals no hidden feature. Returns the function.

        Middleware may start a stream, and HTTP+SSE has one from the start. The check that counts comes later.
        """
        reference = Reference.of(exchange.method, exchange.params)
        if reference.kind not in NAMED_KINDS and len(reference.key) > self._services.limits.uri_length:
            return None
        feature = next(iter(self._catalog.all_candidates(reference, (), False)), None)
        if not isinstance(feature, MountedFeature):
            return None
        if not feature.has_rules:
            if exchange.check_headers:
                exchange.check_headers(feature.name, feature.headers)
                exchange.check_headers = None
            if feature.scopes:
                exchange.caller.require_scopes(feature.scope_list)
        return feature

    def _start(
        self,
        exchange: Exchange,
        open_channel: Callable[[Call], ClientChannel],
        route: Route,
        params: object,
        *,
        background: bool = False,
    ) -> Call:
        services, call = self._services, Call(exchange, open_channel)
        self._calls.add(call, background=background, urgent=route.urgent)
        for observer in services.observers:
            try:
                observer.began(call, resumes=route.resumes_call)
            except MCPError as refusal:
                call.cancel(refusal.with_traceback(None))
        ctx = Context(call, services, self._catalog, exchange.params)
        run = call.run(partial(self._handle, ctx, route, params), self._calls.remove)
        if tally := services.tracing.tally:
            run = services.tracing.counted(tally, call, run)
        otel = telemetry.active()
        services.spawner.spawn(services.tracing.call(otel, exchange, run) if otel else run)
        return call

    async def _handle(self, ctx: Context, route: Route, params: object) -> Outcome:
        call = ctx._call
        running_context.set(ctx)
        try:
            if self._catalog.has_middleware and not route.resumes_call:
                call.checked = {} if route.takes_input else None  # middleware may ask before the feature is resolved
                if self._catalog.settings.middleware:
                    return await self._catalog.through_middleware(ctx, partial(_after_middleware, ctx, route, params))
            return await route.handler(ctx, params)
        except GeneratorExit:  # a coroutine that is being closed must not await
            raise
        except BaseException as raised:
            if call.outer and isinstance(raised, asyncio.CancelledError | CheckAborted):
                raise
            if call.over and isinstance(raised, asyncio.CancelledError):
                return None
            outcome = await (call.outcome_of(raised) if call.outcome_of else outcome_of(raised, ctx, [self._catalog]))
        if isinstance(outcome, MCPError):
            if ctx.request_id is None:  # no response will tell anyone
                logger.warning("The handler of %s ended with: %s", ctx.method, outcome)
            # Drop the traceback: it refers back to this call, which would then wait for the cycle collector.
            outcome.__traceback__ = outcome.__context__ = outcome.__cause__ = None
        return outcome


def _after_middleware(ctx: Context, route: Route, params: object) -> Awaitable[JSONObject]:
    if ctx._params is not ctx._call.exchange.params:
        params = validated(route.params, ctx._params)
    return route.handler(ctx, params)


def _as_known_inside(tool: "wire.Tool", server: Catalog, path: MountPath) -> "wire.Tool | None":
    """A listed tool under the name by which an included server calls it. None if one of its own has that name."""
    own_name = inner_name(path, "tool", tool["name"])
    if own_name is not None and server.has_function(Reference("tool", own_name)):
        return {**tool, "name": own_name}
    return None if server.has_function(Reference("tool", tool["name"])) else tool
