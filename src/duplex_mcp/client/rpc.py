"""JSON-RPC over a transport: calls that wait for an answer, and what the server sends of its own accord."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from duplex_mcp import telemetry, traffic
from duplex_mcp.client.callbacks import MAX_QUESTIONS, MAX_SERVER_REQUESTS, CallbackError, Callbacks, Scope
from duplex_mcp.client.parsing import (
    NotUTF8Error,
    Upstream,
    changed_values,
    id_in_unreadable,
    may_be_an_answer,
    parse,
    read,
    starts_with_outcome,
)
from duplex_mcp.client.timing import Background, Deadline, Pacer, backoff, logger, paused
from duplex_mcp.client.tracing import Tracing
from duplex_mcp.client.transports.base import OutgoingCall, SessionLostError, Transport, closed_by, is_transient
from duplex_mcp.extension_types.durable import is_handle
from duplex_mcp.limits import MIB
from duplex_mcp.protocol.errors import (
    LIMIT_EXCEEDED,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    ConnectionClosedError,
    MCPError,
    as_remote,
)
from duplex_mcp.protocol.json_limits import held_size
from duplex_mcp.protocol.jsonrpc import (
    META_CALL_TOKEN,
    UNKNOWN_CALL,
    EnvelopeError,
    JSONObject,
    Notification,
    Request,
    RequestId,
    Response,
    WireData,
    encode_notification,
    encode_response,
    read_message,
)
from duplex_mcp_types import LoggingMessageNotificationParams, ProgressNotificationParams
from duplex_mcp_types.matrix import META_SUBSCRIPTION_ID, METHODS, REVISIONS, STATELESS_REVISIONS
from duplex_mcp_types.method_names import (
    INITIALIZE,
    NOTIFICATIONS_CANCELLED,
    NOTIFICATIONS_MESSAGE,
    NOTIFICATIONS_PROGRESS,
    PING,
    SERVER_DISCOVER,
)
from duplex_mcp_types.methods import LogCallback

if TYPE_CHECKING:
    from duplex_mcp_types import wire

MAX_SERVER_REQUEST_BYTES = 256 * MIB

WARNINGS_PER_MINUTE = 100
ECHO_GRACE = 1.0
"""How long a call waits for its real answer after a line of other output that quotes one."""

CANCEL_GRACE = 1.0
"""How long to wait for a cancellation to reach the server."""


@dataclass(frozen=True, slots=True)
class Message:
    """A JSON-RPC message that the client sent or received. `data` is a copy of it, as decoded JSON."""

    direction: Literal["sent", "received"]
    data: dict[str, Any]


MessageCallback: TypeAlias = Callable[[Message], object]
DisconnectCallback: TypeAlias = Callable[[ConnectionClosedError], object]


class Hooks:
    """Runs `on_message` and `on_disconnect`, in the context in which the client was opened."""

    def __init__(
        self,
        scope: Scope,
        upstream: Upstream,
        on_message: MessageCallback | None,
        on_disconnect: DisconnectCallback | None,
    ) -> None:
        self.on_message = on_message
        self.sees_messages = bool(on_message or traffic.observer)
        self.is_connected = False
        """False until the handshake is over, and from a loss until the server is heard from again."""
        self.is_open = False
        self._scope = scope
        self._upstream = upstream
        self._on_disconnect = on_disconnect

    async def message(self, direction: Literal["sent", "received"], data: bytes) -> None:
        if traffic.observer:
            traffic.observer.message(self._upstream.name, data, is_sent=direction == "sent")
        if not self.on_message:
            return
        with suppress(MCPError):
            parsed = parse(data)
            items = parsed if type(parsed) is list else [parsed]
            size, pacer = held_size(data), Pacer()
            for item in items:
                await pacer.step()
                if type(item) is dict:
                    deliver = partial(self.on_message, Message(direction, item))
                    await self._scope.post(deliver, size // len(items)).wait_for_room(is_shared=True)
        await asyncio.sleep(0)  # lets the callback see a message before the client acts on it

    def disconnected(self, cause: MCPError) -> None:
        was_connected, self.is_connected = self.is_connected, False
        if self.is_open and was_connected and self._on_disconnect:
            error = closed_by(cause)
            error.upstream = self._upstream.name
            self._scope.post(partial(self._on_disconnect, error))


class PendingCalls:
    """The requests in flight, by id and by progress token."""

    def __init__(self) -> None:
        self.running: dict[int, OutgoingCall] = {}
        """The user's calls that run a tool, prompt, resource or custom method, and so may send logs or questions."""
        self.being_cancelled = 0
        """How many such calls were given up on a shared channel, and may still have messages on their way."""
        self._by_id: dict[object, OutgoingCall] = {}
        self._by_progress_token: dict[object, OutgoingCall] = {}
        self._last_id = 0

    def __iter__(self) -> Iterator[OutgoingCall]:
        return iter(self._by_id.values())

    def add(self, call: OutgoingCall) -> None:
        self._by_id[call.id] = call
        if call.id > self._last_id:
            self._last_id = call.id
        if call.scope:
            if not call.repeatable:
                self.running[call.id] = call
            if (token := _progress_token(call)) is not None:
                self._by_progress_token[token] = call

    def remove(self, call: OutgoingCall) -> None:
        del self._by_id[call.id]
        if call.scope:
            self.running.pop(call.id, None)
            self._by_progress_token.pop(_progress_token(call), None)

    def with_id(self, id: object) -> OutgoingCall | None:
        return self._by_id.get(_key(id))

    def with_progress_token(self, token: object) -> OutgoingCall | None:
        return self._by_progress_token.get(_key(token))

    def only(self) -> OutgoingCall | None:
        """The pending call, if there is just one."""
        return next(iter(self)) if len(self._by_id) == 1 and not self.being_cancelled else None

    def answered_by(self, id: object, stream_of: OutgoingCall | None) -> OutgoingCall | None:
        """The call with this id. An id that was never sent counts for the call on whose stream the answer came."""
        key = id if type(id) is int else _key(id)
        if type(key) is int and 0 < key <= self._last_id:
            return self._by_id.get(key)
        return self._by_id.get(key) or stream_of

    def cause_of(self, params: WireData, stream_of: OutgoingCall | None, *, may_infer: bool) -> OutgoingCall | None:
        """The call that a server's request or notification belongs to, if that is known.

        It is the call on whose stream it came, or the one named by a token that the server echoes, which is removed
        from `params`. Failing those, with `may_infer`, it is the running call if there is only one.
        """
        given: wire.NotificationParams = params
        meta: WireData = given.get("_meta")
        if isinstance(meta, dict) and META_CALL_TOKEN in meta:
            if meta[META_CALL_TOKEN] == UNKNOWN_CALL:  # it stays, for a gateway to read
                return None
            token = meta.pop(META_CALL_TOKEN)
            if not meta:
                del given["_meta"]
            return stream_of or self.with_id(token)
        if stream_of or not may_infer or self.being_cancelled:
            return stream_of
        return next(iter(self.running.values())) if len(self.running) == 1 else self.only()


def _progress_token(call: OutgoingCall) -> object:
    params: wire.RequestParams = call.params
    meta: wire.RequestMetaObject = params.get("_meta") or {}
    token: wire.ProgressToken | None = meta.get("progressToken")
    return _key(token)


def _key(id: object) -> object:
    """Some servers echo the id 3 as "3" or as 3.0."""
    if type(id) is str:
        return int(id) if len(id) < 20 and id.removeprefix("-").isdecimal() else id
    return int(id) if type(id) is int or (type(id) is float and id.is_integer()) else None


class _Answering(NamedTuple):
    task: asyncio.Task[None]
    stream_of: OutgoingCall | None
    size: int


class Responder:
    """Runs a callback for each of the server's requests, in a task of its own, and sends its outcome."""

    def __init__(self, send: Callable[[bytes], Awaitable[None]], background: Background, timeout: float) -> None:
        self._send = send
        self._background = background
        self._timeout = timeout
        self._answering: dict[RequestId, _Answering] = {}
        self._bytes = 0

    async def start(
        self,
        request: Request,
        revision: str,
        scope: Scope,
        *,
        calls: Sequence[OutgoingCall],
        stream_of: OutgoingCall | None,
        size: int,
    ) -> None:
        """`calls` are those that may be waiting for the answer. Their timeouts stop meanwhile."""
        if len(self._answering) >= MAX_SERVER_REQUESTS or self._bytes > MAX_SERVER_REQUEST_BYTES:
            limit = f"{MAX_SERVER_REQUESTS} requests, or {MAX_SERVER_REQUEST_BYTES} bytes of them"
            await self.respond(request.id, MCPError(LIMIT_EXCEEDED, f"The client is already answering {limit}"))
        elif calls and all(call.questions >= MAX_QUESTIONS for call in calls):
            reason = f"The client answers at most {MAX_QUESTIONS} questions for one call"
            await self.respond(request.id, MCPError(LIMIT_EXCEEDED, reason))
        elif request.id not in self._answering:
            for call in calls:
                call.questions += 1
            task = self._background.spawn(self._answer(request, revision, scope, calls), scope.context)
            self._answering[request.id] = _Answering(task, stream_of, size)
            self._bytes += size

    async def respond(self, id: RequestId, outcome: JSONObject | MCPError) -> None:
        try:
            async with Deadline(self._timeout, "the client's reply"):
                await self._deliver(id, encode_response(id, outcome))
        except MCPError as error:
            logger.warning("The reply to request %.100r did not reach the server: %s", id, error)

    async def _deliver(self, id: RequestId, response: bytes) -> None:
        """The answer to a durable call's question is sent until it arrives, since the call outlives a restart."""
        waits = backoff()
        while True:
            try:
                return await self._send(response)
            except MCPError as error:
                if not (is_handle(id) and is_transient(error)):
                    raise
            await asyncio.sleep(next(waits))

    def cancel(self, id: object) -> bool:
        """Stop answering this request. False if it is not being answered."""
        answering = self._forget(id) if isinstance(id, str | int) else None
        if answering:
            answering.task.cancel()
        return answering is not None

    def cancel_all(self, stream_of: OutgoingCall | None = None) -> None:
        """Stop answering: every request, or those that came on one call's stream."""
        for id, answering in list(self._answering.items()):
            if stream_of in (None, answering.stream_of):
                self.cancel(id)

    def _forget(self, id: RequestId) -> _Answering | None:
        if answering := self._answering.pop(id, None):
            self._bytes -= answering.size
        return answering

    async def _answer(self, request: Request, revision: str, scope: Scope, calls: Sequence[OutgoingCall]) -> None:
        outcome: JSONObject | MCPError
        try:
            with paused([call.deadline for call in calls]):
                if scope.deadline and request.method != PING:
                    await scope.drain()
                outcome = await scope.callbacks.answer(request.method, request.params, revision)
            for call in calls:
                if call.scope:
                    call.scope.note_answer(request.params, outcome)
        except CallbackError as error:
            logger.error("%s", error.masked, exc_info=error.__cause__)
            outcome = MCPError(error.code, error.masked)
            for call in calls:
                call.callback_failure = error
        except MCPError as error:
            outcome = error
            if error.code == METHOD_NOT_FOUND and len(calls) > 1:
                logger.warning(
                    "Refused %.100s: any of several calls may have caused it, so it needs the client's callback",
                    request.method,
                )
        await self.respond(request.id, outcome)
        self._forget(request.id)


NotificationCallback: TypeAlias = Callable[[str, Any], object]
"""Takes a method and its params as JSON: an object, or the array that a custom notification may have."""


class ChangeListener(Protocol):
    """Something that holds the server's lists or resources, and must hear when they change."""

    def notified(self, method: str, params: JSONObject) -> None:
        """A list or a resource has changed."""

    def missed(self) -> None:
        """Anything may have changed, since there was no connection for a time."""


class Inbound:
    """The router of the server's messages."""

    def __init__(
        self, pending: PendingCalls, responder: Responder, scope: Scope, on_notification: NotificationCallback | None
    ) -> None:
        self.listeners: list[ChangeListener] = []
        self._pending = pending
        self._responder = responder
        self._scope = scope
        self._on_notification = on_notification
        self._warnings = 0
        self._warnings_since = time.monotonic()

    def handle_response(self, item: object, stream_of: OutgoingCall | None) -> Request | Notification | None:
        """Complete the call that `item` answers. If it is no answer, return the message that it is."""
        if type(item) is dict and type(id := item.get("id")) is float and id.is_integer():
            item["id"] = int(id)
        try:
            message = read_message(item)
        except EnvelopeError as error:
            if type(item) is not dict or "method" in item:
                raise
            is_outcome = "result" in item or "error" in item
            if not (call := self._pending.answered_by(error.id, stream_of if is_outcome else None)):
                raise
            call.complete(MCPError(error.code, f"The server's answer is malformed. {error}"))
            return None
        if not isinstance(message, Response):
            return message
        outcome = message.outcome
        call = self._pending.answered_by(message.id, stream_of)
        if isinstance(outcome, MCPError):
            outcome = as_remote(outcome)
            if message.id is None and not call:
                # Any other error without an id may be a reply to a notification.
                call = self._pending.only() if outcome.code == PARSE_ERROR else None
                self._warn("The server reported an error without an id: %.500s", outcome)
        if call:
            call.complete(outcome)
            if call.stop_reading and call is not stream_of:
                call.stop_reading()
        return None

    async def handle_request(self, message: Request, revision: str, stream_of: OutgoingCall | None, size: int) -> None:
        cause = self._pending.cause_of(message.params, stream_of, may_infer=message.method != PING)
        calls = [] if message.method == PING else [cause] if cause else list(self._pending)
        if cause is None:  # it must outlast the call whose stream it came on
            stream_of = None
        await self._responder.start(
            message, revision, self._scope_of(cause), calls=calls, stream_of=stream_of, size=size
        )

    async def handle_invalid(self, item: object, error: MCPError, size: int) -> None:
        """Deal with JSON that is no valid message."""
        match item:
            case {"method": str(method), "params": list(params), **rest} if "id" not in rest and self._on_notification:
                # JSON-RPC allows an array, though MCP's own methods have none.
                await self._scope.post(partial(self._on_notification, method, params), size).wait_for_room(
                    is_shared=True
                )
            case {"jsonrpc": "2.0", "method": _, "id": str(id) | int(id)}:
                await self._responder.respond(id, error)
            case _:
                self._warn("Ignored a message from the server: %s", error)

    async def refuse_changed(self, item: object, error: MCPError, stream_of: OutgoingCall | None) -> bool:
        """Fail a result or a request whose text had to be changed. A log or an error is still delivered: False."""
        match item:
            case {"method": _, "id": str(id) | int(id)}:
                await self._responder.respond(id, error)
            case {"result": dict(result), "id": answered}:
                if call := self._pending.answered_by(answered, stream_of):
                    reason = f"The server's answer cannot be read. {error}"
                    call.complete(MCPError(PARSE_ERROR, reason, {"result": result}))
            case _:
                return False
        return True

    def handle_unreadable(self, data: bytes, error: MCPError, stream_of: OutgoingCall | None) -> None:
        """Fail the call that these bytes were meant to answer. Other output, such as a stray print, is skipped."""
        self._warn("The server sent something that is not JSON: %r", data[:200])
        failure = MCPError(PARSE_ERROR, f"The server's answer cannot be read. {error}")
        id = id_in_unreadable(data)
        if not may_be_an_answer(data):
            if call := self._pending.with_id(id):
                call.fail_later(failure, ECHO_GRACE)
        elif (call := self._pending.answered_by(id, stream_of)) or (
            id is None and starts_with_outcome(data) and (call := self._pending.only())
        ):
            call.complete(failure)

    async def handle_notification(
        self, message: Notification, stream_of: OutgoingCall | None, size: int, *, may_infer: bool
    ) -> None:
        """Queue its callback. `may_infer` is false if calls have their own streams, which then say whose it is."""
        method = message.method
        params: WireData = message.params
        if method == NOTIFICATIONS_CANCELLED:
            cancellation: wire.CancelledNotificationParams = params
            request_id: wire.RequestId | None = cancellation.get("requestId")
            self._cancelled(request_id)
            return
        is_change = method in METHODS and METHODS[method].listen_filter is not None
        cause = self._pending.cause_of(params, stream_of, may_infer=may_infer and not is_change)
        if method == NOTIFICATIONS_PROGRESS:
            progress: wire.ProgressNotificationParams = params
            token: wire.ProgressToken | None = progress.get("progressToken")
            cause = self._pending.with_progress_token(token)
            if cause and cause.scope and cause.scope.deadline:
                cause.scope.deadline.extend()
                sent: wire.RequestParams = cause.params
                if not cause.scope.on_progress and sent["_meta"]["progressToken"] == cause.id:
                    return  # progress was requested only to extend the timeout
        elif is_change:
            for listener in self.listeners:
                listener.notified(method, params)
        given: wire.NotificationParams = params
        meta: wire.NotificationMetaObject | None = given.get("_meta")
        if isinstance(meta, dict):
            subscription = self._pending.with_id(meta.get(META_SUBSCRIPTION_ID))
            if subscription and subscription.on_subscribed:
                subscription.on_subscribed(method, params)
                cause = None
        scope = self._scope_of(cause)
        if deliver := self._callback_for(method, params, scope):
            is_shared = stream_of is None or scope is not stream_of.scope
            await scope.post(deliver, size).wait_for_room(is_shared=is_shared)

    def _warn(self, message: str, detail: object) -> None:
        """Log a fault of the server's. A flood of them must not fill the disk."""
        if (now := time.monotonic()) - self._warnings_since > 60:
            self._warnings, self._warnings_since = 0, now
        self._warnings += 1
        if self._warnings <= WARNINGS_PER_MINUTE:
            logger.warning(message, detail)
        elif self._warnings == WARNINGS_PER_MINUTE + 1:
            logger.warning("The server's further faulty messages are not logged for up to a minute")

    def _scope_of(self, call: OutgoingCall | None) -> Scope:
        return call.scope if call and call.scope else self._scope

    def _callback_for(self, method: str, params: JSONObject, scope: Scope) -> Callable[[], object] | None:
        if method == NOTIFICATIONS_PROGRESS and scope.on_progress:
            return partial(scope.on_progress, read(ProgressNotificationParams.from_wire, params, method))
        if method == NOTIFICATIONS_MESSAGE and scope.on_log:
            return partial(scope.on_log, read(LoggingMessageNotificationParams.from_wire, params, method))
        if deliver := scope.callbacks.for_notification(method, params):
            return deliver
        return partial(self._on_notification, method, params) if self._on_notification else None

    def _cancelled(self, id: object) -> None:
        if not self._responder.cancel(id) and (call := self._pending.with_id(id)) and call.on_subscribed:
            call.complete({})


class RPC:
    """The JSON-RPC layer of one connection. It is its transport's `Inbox`."""

    transport: Transport
    on_session_lost: Callable[[], None]

    def __init__(
        self,
        callbacks: Callbacks,
        tracing: Tracing,
        upstream: Upstream,
        *,
        on_log: LogCallback | None,
        on_notification: NotificationCallback | None,
        on_message: MessageCallback | None,
        on_disconnect: DisconnectCallback | None,
        timeout: float,
    ) -> None:
        self.tracing = tracing
        self.timeout = timeout
        self.revision: str = REVISIONS[-1]
        self.ended: asyncio.Future[MCPError] = asyncio.get_running_loop().create_future()
        self.background = Background()
        self.scope = Scope(self.background, callbacks, on_log)
        hooks_scope = Scope(self.background, callbacks, None)
        # These callbacks belong to no request that could fail, so a lost notification ends the connection.
        self.scope.on_overflow = hooks_scope.on_overflow = partial(self.disconnected, for_good=True)
        self.hooks = Hooks(hooks_scope, upstream, on_message, on_disconnect)
        self.responder = Responder(partial(self.send, repeatable=True), self.background, timeout)
        self.pending_cancellations: dict[object, OutgoingCall] = {}
        """A `tasks/cancel` for each task that is being followed, to send if the client closes first."""
        self._pending = PendingCalls()
        self._inbound = Inbound(self._pending, self.responder, self.scope, on_notification)
        self.listeners = self._inbound.listeners
        self._cancellations = Background()
        self._pacer = Pacer()

    def run(self, call: OutgoingCall) -> Awaitable[JSONObject | MCPError]:
        """The server's result or error. A failure on the client's side, such as a lost connection, is raised."""
        if otel := telemetry.active():
            return self.tracing.call(otel, self.revision, self.transport.session_id, call, self._run)
        return self._run(call)

    async def _run(self, call: OutgoingCall) -> JSONObject | MCPError:
        if self._pending.being_cancelled and call.scope:
            await self._cancellations.wait(CANCEL_GRACE)
        if self.hooks.sees_messages and not self.ended.done():
            await self.hooks.message("sent", call.encode())
        self.check_open()
        self._pending.add(call)
        try:
            await self.transport.request(call)
        except BaseException as error:
            if call.outcome is None and not isinstance(error, SessionLostError):
                self._abandon(call, tell_server=not isinstance(error, MCPError))
            raise
        finally:
            self._pending.remove(call)
        outcome, failure = call.outcome, call.callback_failure
        assert outcome is not None
        if isinstance(outcome, ConnectionClosedError):
            raise outcome
        if failure and isinstance(outcome, MCPError) and failure.masked in outcome.message:
            raise failure
        return outcome

    async def send(self, data: bytes, *, repeatable: bool = False, headers: Mapping[str, str] | None = None) -> None:
        """Send a message that gets no answer."""
        if self.hooks.sees_messages:
            await self.hooks.message("sent", data)
        await self.transport.send(data, repeatable=repeatable, headers=headers)

    def check_open(self) -> None:
        if self.ended.done():
            raise closed_by(self.ended.result())

    async def replace_transport(self, transport: Transport) -> None:
        await self.transport.close()
        self.transport = transport
        self.ended = asyncio.get_running_loop().create_future()

    async def close(self) -> None:
        self.hooks.is_open = False
        self.tracing.session_ended()
        for call in self._pending:
            self._abandon(call, tell_server=True)
        for owner in list(self.pending_cancellations):
            self.send_cancellation(owner)
        self.disconnected(ConnectionClosedError("The client is closed"), for_good=True)
        try:
            await self._cancellations.close(CANCEL_GRACE)
            await self.background.close()
        finally:
            await self.transport.close()

    def send_cancellation(self, owner: object) -> None:
        if (call := self.pending_cancellations.pop(owner, None)) and not self.ended.done():
            self._cancellations.spawn(self._send_quietly(call.encode(), call.headers))

    async def receive(self, data: bytes, call: OutgoingCall | None = None) -> None:
        self.hooks.is_connected = True
        await self._pacer.step()
        if self.hooks.sees_messages and not self.ended.done():
            await self.hooks.message("received", data)
        not_utf8 = None
        mended: list[bytes] = []
        try:
            parsed = parse(data, mended.append)
        except NotUTF8Error as error:
            parsed, not_utf8 = error.mended, error
        except MCPError as error:
            self._inbound.handle_unreadable(data, error, call)
            return
        items = parsed if type(parsed) is list else (parsed,)
        changes = changed_values(data, items) if mended else None
        size = 0  # each item's share of the message, measured only if one has to be queued
        for index, item in enumerate(items):
            if index:
                await self._pacer.step()
            changed = changes[index] if changes else not_utf8
            if changed and await self._inbound.refuse_changed(item, changed, call):
                continue
            try:
                if (message := self._inbound.handle_response(item, call)) and not self.ended.done():
                    size = size or held_size(data) // len(items)
                    await self._dispatch(message, call, size)
            except MCPError as error:
                if not self.ended.done():
                    size = size or held_size(data) // len(items)
                    await self._inbound.handle_invalid(item, error, size)

    async def _dispatch(self, message: Request | Notification, stream_of: OutgoingCall | None, size: int) -> None:
        if isinstance(message, Request):
            if stream_of and message.method == PING and is_handle(message.id):
                stream_of.is_durable = True
            await self._inbound.handle_request(message, self.revision, stream_of, size)
        else:
            await self._inbound.handle_notification(
                message, stream_of, size, may_infer=not self.transport.has_request_streams
            )

    def disconnected(self, error: MCPError, *, for_good: bool = False) -> None:
        if for_good and not self.ended.done():
            self.ended.set_result(error)
        self.hooks.disconnected(error)
        for call in self._pending:
            call.complete(closed_by(error))
        self.responder.cancel_all()

    def unreachable(self, error: MCPError) -> None:
        self.hooks.disconnected(error)

    def missed(self) -> None:
        for listener in self.listeners:
            listener.missed()

    def session_lost(self) -> None:
        self.on_session_lost()

    def _abandon(self, call: OutgoingCall, *, tell_server: bool) -> None:
        self.responder.cancel_all(stream_of=call)
        # A stateless HTTP request is cancelled by closing its stream, and a handshake may not be cancelled.
        if not tell_server or call.headers or call.method in (INITIALIZE, SERVER_DISCOVER) or call.id < 0:
            return
        notification = encode_notification(NOTIFICATIONS_CANCELLED, {"requestId": call.id})
        if call.id in self._pending.running and not self.transport.has_request_streams:
            self._pending.being_cancelled += 1
            self._cancellations.spawn(self._cancel_on_shared_channel(call, notification))
        else:
            self._cancellations.spawn(self._send_quietly(notification))

    async def _cancel_on_shared_channel(self, call: OutgoingCall, notification: bytes) -> None:
        """Cancel, then ping. Until the ping returns, a message from the cancelled call may still arrive."""
        if self.revision in STATELESS_REVISIONS:
            sent: wire.RequestParams = call.params
            params: wire.RequestParams = {"_meta": sent["_meta"]}
            ping = OutgoingCall(-call.id, SERVER_DISCOVER, params, None, repeatable=True)
        else:
            ping = OutgoingCall(-call.id, PING, {}, None, repeatable=True)
        try:
            await self._send_quietly(notification)
            with suppress(MCPError):
                async with Deadline(CANCEL_GRACE, PING):
                    await self._run(ping)
        finally:
            self._pending.being_cancelled -= 1

    async def _send_quietly(self, message: bytes, headers: Mapping[str, str] | None = None) -> None:
        with suppress(MCPError):
            async with Deadline(self.timeout, "a cancellation"):
                await self.send(message, repeatable=True, headers=headers)
