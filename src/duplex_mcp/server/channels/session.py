"""The session era: a request goes out on a stream, and its answer comes back as a message of its own."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, NamedTuple, cast

from duplex_mcp.backends.base import (
    SESSION_STREAM,
    Backend,
    Event,
    Kind,
    SessionRecord,
    WorkerMessage,
    retry_while_unavailable,
)
from duplex_mcp.protocol.errors import (
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    error_from_wire,
    limit_exceeded,
)
from duplex_mcp.protocol.jsonrpc import JSONObject, Response, encode_request
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.channels.base import ClientChannel, QuestionTimeout, no_answer, not_delivered, wait_for_answer
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Outcome, notification_event, wants
from duplex_mcp.server.runtime.messenger import Messenger, worker_named_in
from duplex_mcp.server.runtime.sealing import Keyring
from duplex_mcp_types.method_names import NOTIFICATIONS_CANCELLED, NOTIFICATIONS_MESSAGE, NOTIFICATIONS_PROGRESS

if TYPE_CHECKING:
    from duplex_mcp_types import wire

_GUARDED = "-guarded"  # the end of a request's id
WITHDRAW_SECONDS = 2.0  # telling the client is optional, so a call does not wait out an outage for it


class SessionChannel(ClientChannel):
    """A session's channel: the stream of the request that caused the call while it lasts, then the session's own."""

    __slots__ = (
        "_backend",
        "_call",
        "_exchange",
        "_pending",
        "_revision",
        "_session",
        "_waiting",
        "_writes",
        "_written",
    )

    def __init__(
        self, backend: Backend, pending: "PendingRequests", peer: SessionRecord, call: Call | None = None
    ) -> None:
        self._backend = backend
        self._pending = pending
        self._session = peer.id
        self._revision = peer.revision
        self._call = call  # dropped at the end, since the call refers back to its channel
        self._exchange = call.exchange if call else None
        self._waiting = 0
        self._writes = 0  # messages that are on their way to the request's stream
        self._written: asyncio.Event | None = None

    async def notify(self, method: str, params: JSONObject) -> None:
        if self._exchange:
            self._writes += 1
            try:
                await self._exchange.notify(method, params)
            finally:
                self._end_write()
            return
        if method == NOTIFICATIONS_PROGRESS and "progressToken" not in params:
            return
        if method == NOTIFICATIONS_MESSAGE:
            peer = await retry_while_unavailable(lambda: self._backend.get_session(self._session), self._backend.limits)
            if peer is None or not wants(peer, method, params):
                return
        await self._backend.append(self._session, SESSION_STREAM, notification_event(method, params, self._revision))

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        limits, pending, is_question = self._backend.limits, self._pending, isinstance(timeout, QuestionTimeout)
        if self._exchange and self._exchange.caller.hung_up:
            raise session_closed()
        if self._exchange:
            params = self._exchange.with_call_token(params)
        request_id, answer = pending.open(self._session, self._call)
        self._waiting += 1
        try:
            async with asyncio.timeout(timeout):
                event = Event(Kind.REQUEST, encode_request(request_id, method, params))
                try:
                    async with asyncio.timeout(limits.delivery_timeout if is_question else None):
                        stream = await self._send(request_id, event, timeout)
                except TimeoutError:
                    raise not_delivered(method, limits) from None
                is_unsent = partial(self._is_unsent, stream, event)
                outcome = await wait_for_answer(answer, method, timeout, limits, is_unsent)
        except (TimeoutError, RequestTimeoutError) as error:
            await self._withdraw(request_id, "timed out")
            raise (error if isinstance(error, RequestTimeoutError) else no_answer(method, timeout)) from None
        except asyncio.CancelledError:
            await self._withdraw(request_id, "cancelled")
            raise
        finally:
            self._waiting -= 1
            pending.close(self._session, request_id)
        if isinstance(outcome, MCPError):
            raise outcome
        return outcome

    async def _send(self, request_id: str, request: Event, timeout: float) -> str:
        """Returns the stream on which it waits for the client."""
        if exchange := self._exchange:
            self._writes += 1
            try:
                await self._pending.share(self._session, request_id, timeout)
                await exchange.writer.send(request)
            finally:
                self._end_write()
            return exchange.writer.stream_name()
        if not await self._backend.append(self._session, SESSION_STREAM, request):
            raise session_closed()
        return SESSION_STREAM

    def _end_write(self) -> None:
        self._writes -= 1
        if self._written and not self._writes:
            self._written.set()

    async def _is_unsent(self, stream: str, request: Event) -> bool:
        try:
            return await self._backend.is_unsent(self._session, stream, request)
        except MCPError:  # an outage must not cost a person the answer that they may be writing
            return False

    def hang_up(self) -> bool:
        if self._waiting:
            self._pending.fail(self._session)
        return self._waiting > 0

    async def _withdraw(self, request_id: str, reason: str) -> None:
        with suppress(MCPError, TimeoutError):
            async with asyncio.timeout(WITHDRAW_SECONDS):
                params: wire.CancelledNotificationParams = {"requestId": request_id, "reason": reason}
                await self.notify(NOTIFICATIONS_CANCELLED, cast(JSONObject, params))

    async def finish(self, outcome: Outcome) -> None:
        exchange, self._exchange, self._call = self._exchange, None, None
        if exchange:
            if self._writes:  # the response ends the stream, so it must not overtake what another task is writing
                self._written = asyncio.Event()
                await self._written.wait()
            await exchange.respond(outcome)


class _Waiting(NamedTuple):
    answer: asyncio.Future[JSONObject | MCPError]
    call: Call | None
    guarded_request: JSONObject | None


class PendingRequests:
    """Requests that wait for their answers. An id names its worker, so any other can pass the answer on.

    An id also says whether its answer must be checked for access, which the worker that receives the answer does.
    """

    def __init__(self, messenger: Messenger, keyring: Keyring, backend: Backend) -> None:
        self._messenger = messenger
        self._keyring = keyring
        self._backend = backend
        self._numbers = count(1)
        self._by_session: dict[str, dict[str, _Waiting]] = {}
        messenger.on("answer", self._on_message)

    def open(self, session: str, call: Call | None) -> tuple[str, asyncio.Future[JSONObject | MCPError]]:
        pending, limit = self._by_session.setdefault(session, {}), self._backend.limits.pending_requests
        if len(pending) >= limit:
            raise limit_exceeded("pending_requests", limit)
        guarded = call.guarded_request() if call else None
        request_id = f"{self._messenger.worker_id}-{next(self._numbers)}{_GUARDED if guarded else ''}"
        pending[request_id] = _Waiting(asyncio.get_running_loop().create_future(), call, guarded)
        return request_id, pending[request_id].answer

    async def share(self, session: str, request_id: str, timeout: float) -> None:
        """Store what other workers need to check the answer."""
        if self._backend.shared and (guarded := self._by_session[session][request_id].guarded_request):
            store = partial(self._keyring.put_sealed, f"access:{session}:{request_id}", guarded, ttl=timeout)
            await retry_while_unavailable(store, self._backend.limits)

    def is_guarded(self, response: Response) -> bool:
        return str(response.id).endswith(_GUARDED)

    async def guarded_request(self, session: str, response: Response) -> JSONObject | None:
        """The request whose call waits for this answer. None if none does."""
        request_id = str(response.id)
        if worker_named_in(request_id) in (self._messenger.worker_id, None):
            waiting = self._by_session.get(session, {}).get(request_id)
            return waiting.guarded_request if waiting else None
        request: JSONObject | None = await self._keyring.get_sealed(f"access:{session}:{request_id}")
        return request

    def close(self, session: str, request_id: str) -> None:
        del self._by_session[session][request_id]
        if not self._by_session[session]:
            del self._by_session[session]

    async def deliver(self, session: str, response: Response, caller: Caller) -> None:
        """Pass an answer to its request. One that is late, repeated or from another session finds nobody waiting."""
        outcome = response.outcome
        body: JSONObject = {"error": outcome.to_wire()} if isinstance(outcome, MCPError) else {"result": outcome}
        is_here = worker_named_in(str(response.id)) == self._messenger.worker_id
        await self._tell(
            session, response, {**body, "caller": caller if is_here else await self._keyring.seal_caller(caller)}
        )

    async def refuse(self, session: str, response: Response, refusal: MCPError) -> None:
        """End the call that waits for this answer."""
        await self._tell(session, response, {"refusal": refusal.to_wire()})

    async def _tell(self, session: str, response: Response, body: JSONObject) -> None:
        message = {"type": "answer", "session": session, "id": str(response.id), **body}
        if (asker := worker_named_in(message["id"])) == self._messenger.worker_id:
            self._on_message(message)
        elif asker:
            await self._messenger.send(asker, message)

    def fail(self, session: str) -> None:
        for request_id in self._by_session.get(session, ()):
            self._resolve(session, request_id, session_closed())

    def _on_message(self, message: WorkerMessage) -> None:
        waiting = self._by_session.get(message["session"], {}).get(message["id"])
        call = waiting.call if waiting else None
        if "refusal" in message:
            if call:
                call.cancel(error_from_wire(message["refusal"]))
            return
        if call:
            call.latest_caller = message["caller"]
        outcome = error_from_wire(message["error"]) if "error" in message else message["result"]
        self._resolve(message["session"], message["id"], outcome)

    def _resolve(self, session: str, request_id: str, outcome: JSONObject | MCPError) -> None:
        waiting = self._by_session.get(session, {}).get(request_id)
        if waiting and not waiting.answer.done():
            waiting.answer.set_result(outcome)


def session_closed() -> ConnectionClosedError:
    return ConnectionClosedError("The client's session has ended")
