"""Streamable HTTP: one path, for both eras."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import cast

from duplex_mcp.backends.base import (
    RETRY_PAUSE,
    SESSION_STREAM,
    Backend,
    Batch,
    Event,
    Kind,
    Reader,
    SessionRecord,
    retry_while_unavailable,
)
from duplex_mcp.backends.budget import LARGE_BYTES
from duplex_mcp.backends.event_log import EventLog, is_full
from duplex_mcp.litestar.access_log import ACCESS_ENTRY, note_message
from duplex_mcp.litestar.auth import Credentials
from duplex_mcp.litestar.exchange import (
    RETRY_AFTER,
    SCOPE_CHALLENGE,
    Endpoint,
    Headers,
    HTTPError,
    HTTPExchange,
    status_of_response,
)
from duplex_mcp.protocol import headers, sse
from duplex_mcp.protocol.errors import FORBIDDEN, LIMIT_EXCEEDED, UNAVAILABLE, MCPError, error_from_wire
from duplex_mcp.protocol.gate import declared_revision, named_revision, unsupported_revision
from duplex_mcp.protocol.jsonrpc import JSONObject, Request, RequestId, encode_response, load
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.admission import RequestCharge
from duplex_mcp.server.runtime.call import shutting_down
from duplex_mcp.server.runtime.exchange import HeaderCheck, ResponseWriter, missed_notice
from duplex_mcp.server.runtime.parsing import Incoming, awaited_ids, read_incoming
from duplex_mcp.server.runtime.revocations import STOP_SECONDS, Revocations, login_ended
from duplex_mcp.server.runtime.worker import Worker
from duplex_mcp.server.runtime.writers import StreamWriter, join_responses, local_log
from duplex_mcp_types.matrix import REVISIONS, STATELESS_REVISIONS, find_method
from duplex_mcp_types.method_names import INITIALIZE, SUBSCRIPTIONS_LISTEN, TOOLS_CALL

_PROTOCOL_VERSION = headers.PROTOCOL_VERSION.lower().encode()
METHOD = headers.METHOD.lower().encode()
_NAME = headers.NAME.lower().encode()


def _check_mirrored_headers(http: HTTPExchange, request: Request, revision: str) -> None:
    if (sent := http.header(_PROTOCOL_VERSION)) != revision:
        raise headers.mismatch(
            f"the {headers.PROTOCOL_VERSION} header says {sent!r:.50} and the body says {revision!r:.50}"
        )
    if revision not in STATELESS_REVISIONS:
        return  # the dispatcher refuses it, with the revisions that we have
    if (sent := http.header(METHOD)) != request.method:
        raise headers.mismatch(
            f"the {headers.METHOD} header says {sent!r:.200} and the body says {request.method!r:.200}"
        )
    known = find_method(request.method, revision)
    name = request.params.get(known.name_param) if known and known.name_param else None
    if type(name) is not str:
        return
    headers.check_value(headers.NAME, http.header(_NAME), name)


def _parameter_check(http: HTTPExchange, request: Request) -> HeaderCheck | None:
    """The check of `Mcp-Param-*`. It runs once the tool is known to be visible, or its error would reveal the tool."""

    def check(name: str, mirrored: headers.ParameterHeaders) -> None:
        for header, path in mirrored.items() if name == request.params["name"] else ():
            value = headers.argument_at(request.params.get("arguments"), path)
            headers.check_value(header, http.header(header.lower().encode()), value)

    return check if request.method == TOOLS_CALL else None


logger = logging.getLogger("duplex_mcp")

_POLLING_SINCE = "2025-11-25"
_RETRY_MS = 500


@contextmanager
def ending_with_token(http: HTTPExchange) -> Iterator[None]:
    """Close the stream when its token expires or is refused. Its client opens it again, with a new token."""

    async def close_at_end(credentials: Credentials) -> None:
        try:
            await credentials.wait_for_end()
        except Exception:
            logger.exception("The token of an open stream could not be checked again")
        http.close()

    task = http.credentials and asyncio.create_task(close_at_end(http.credentials))
    try:
        yield
    finally:
        if task:
            task.cancel()


@contextmanager
def ending_with_login(http: HTTPExchange, revocations: Revocations) -> Iterator[None]:
    """Close the stream when the user logs out. A POST's stream needs none of this, as its call is cancelled then."""
    stop = revocations.watch(http.credentials.principal if http.credentials else None, http.revoke)
    try:
        yield
    finally:
        stop()


async def pump(
    http: HTTPExchange,
    reader: Reader,
    *,
    stream: str | None = None,
    tell_missed: bool = True,
    first: Batch | None = None,
) -> None:
    """Write events until the stream ends or either side leaves. With a `stream` name, each event gets an id."""
    name = stream.encode() if stream else None
    while first or not http.gone:
        closing = http.closing and first is None
        try:
            batch, first = first or await reader.take(), None
        except MCPError:  # the backend wakes us when it is back
            batch = Batch([])
        if http.gone or http.revoked:
            if batch.events:
                reader.put_back()
            if not http.gone:
                await http.write(b"", last=True)
            return
        frames = [sse.message_frame(missed_notice(batch.missed))] if batch.missed and tell_missed else []
        frames += (sse.numbered_frame(name, n, data) if name else sse.message_frame(data) for n, data in batch.events)
        if batch.ended or (closing and not is_full(batch)):
            await _write(http, frames, last=True)
            return
        if frames or http.needs_keep_alive:
            await _write(http, frames or [sse.KEEP_ALIVE])
        del batch, frames  # an idle stream must not keep its last messages
        if not http.closing:
            await http.wait()


async def _write(http: HTTPExchange, frames: list[bytes], *, last: bool = False) -> None:
    """Write frames, which count against the caller's share of the memory budget until they are sent."""
    data = b"".join(frames)
    frames.clear()
    http.charge.add(len(data))
    await http.write(data, last=last)
    http.charge.add(-len(data))


def _opening_frame(revision: str, stream: str, position: int) -> bytes:
    """Clients of older revisions try to parse an event without data, so they get a comment."""
    return sse.priming_frame(stream.encode(), position, _RETRY_MS) if revision >= _POLLING_SINCE else sse.KEEP_ALIVE


class Post(ResponseWriter, ABC):
    """The response to one POST."""

    __slots__ = ("_http", "done", "error_code", "may_repeat", "response")

    def __init__(self, http: HTTPExchange) -> None:
        self._http = http
        self.done = False
        self.response: bytes | None = None
        self.error_code: int | None = None
        self.may_repeat = True

    def forbid_repeat(self) -> None:
        self.may_repeat = False

    async def finish(self, response: bytes | None, error_code: int | None = None) -> None:
        self.done, self.response, self.error_code = True, response, error_code
        self._http.wake()

    @abstractmethod
    async def _has_stream(self, *, wanted: bool) -> bool: ...

    @abstractmethod
    async def _write_stream(self) -> None: ...

    async def serve(self, new_session: Headers = ()) -> None:
        """Write the response. `new_session` is the header with the session's id, sent if an `initialize` succeeds."""
        http = self._http
        if not self.done:
            await asyncio.sleep(0)  # most calls end in their first step, and need no watching for a disconnect
        while not http.gone:
            if await self._has_stream(wanted=http.needs_keep_alive and not self.done and not new_session):
                await self._write_stream()
                return
            if self.done:
                break
            await http.wait()
        if self.response is not None:
            if new_session and self.error_code in (LIMIT_EXCEEDED, UNAVAILABLE):  # a refusal, so safe to send again
                raise error_from_wire(load(self.response)["error"])
            # No stream has begun, so the refusal can still be an OAuth challenge.
            if self.error_code == FORBIDDEN and self.may_repeat and SCOPE_CHALLENGE in http.scope:
                await http.respond(403, self.response, cast(dict[str, Headers], http.scope)[SCOPE_CHALLENGE])
                return
            status = status_of_response(self.error_code)
            headers = new_session if self.error_code is None else [RETRY_AFTER] if status == 503 else ()
            await http.respond(status, self.response, headers)
        elif not http.gone:  # cancelled: an empty stream is the one response that carries no message
            await http.start_stream(sse.KEEP_ALIVE)
            await http.write(b"", last=True)


class StatelessPost(Post):
    """The response to a stateless request. Its stream stays in this process, as it cannot be resumed."""

    __slots__ = ("_backend", "_log", "wants_logs")

    def __init__(self, http: HTTPExchange, backend: Backend) -> None:
        super().__init__(http)
        self._backend = backend
        self._log: EventLog | None = None
        self.wants_logs = False

    async def send(self, event: Event) -> None:
        if not self.done and await self._has_stream(wanted=True) and self._log:
            self._log.append(event)
            self._http.wake()

    async def finish(self, response: bytes | None, error_code: int | None = None) -> None:
        if self.done:  # a retry is refused as soon as its user logs out, and its call may finish after that
            return
        if self._log:
            if response is not None:
                self._log.append(Event(Kind.RESPONSE, response))
            self._log.finish()
            response = None
        await super().finish(response, error_code)

    def close(self) -> None:
        """The HTTP request has ended, so nothing more will be read."""
        self.done = True
        if self._log:
            self._log.close()
            self._log = None

    async def _has_stream(self, *, wanted: bool) -> bool:
        if wanted and self._log is None and self._http.accepts_stream:
            self._log = local_log(self._backend)
        return self._log is not None

    async def _write_stream(self) -> None:
        if self._log and (reader := self._log.attach(None, self._http.wake)):
            await self._http.start_stream(sse.KEEP_ALIVE)
            await pump(self._http, reader, tell_missed=self.wants_logs)


class SessionPost(Post):
    """The response to a POST in a session. Its stream is in the backend, where the client can resume it."""

    __slots__ = ("_guarded", "_incoming", "_is_shared", "_opening", "_peer", "_stream", "_worker")

    def __init__(self, http: HTTPExchange, worker: Worker, peer: SessionRecord, incoming: Incoming) -> None:
        super().__init__(http)
        self._worker = worker
        self._peer = peer
        self._incoming = incoming
        self._opening: asyncio.Lock | None = None
        self._stream: StreamWriter | None = None
        self._guarded: tuple[Callable[[], JSONObject | None], ...] = ()
        self._is_shared = True

    def restrict_to(self, guarded_request: Callable[[], JSONObject | None]) -> None:
        if guarded_request not in self._guarded:
            self._guarded += (guarded_request,)
        self._is_shared = False

    async def _share_access(self, stream: str, ttl: float) -> None:
        """Store what a worker needs to check a caller who resumes the stream."""
        requests = [request for guarded in self._guarded if (request := guarded())]
        await self._worker.services.keyring.put_sealed(_access_key(self._peer.id, stream), requests, ttl=ttl)
        self._is_shared = True

    async def send(self, event: Event) -> None:
        await retry_while_unavailable(self._open, self._worker.limits)
        if self._stream:
            await self._stream.send(event)
        else:
            await self._worker.backend.append(self._peer.id, SESSION_STREAM, event)

    def stream_name(self) -> str:
        return self._stream.stream if self._stream else SESSION_STREAM

    async def finish(self, response: bytes | None, error_code: int | None = None) -> None:
        if self._opening:
            async with self._opening:  # a stream may be opening
                self.done = True
        if self._stream and self._guarded:
            limits, is_read = self._worker.limits, not (self._http.gone or self._http.closing)
            ttl = 2 * limits.replay_timeout if is_read else limits.task_timeout
            try:
                await retry_while_unavailable(partial(self._share_access, self._stream.stream, ttl), limits)
            except MCPError as error:
                if not self._is_shared:
                    response = join_responses(
                        [encode_response(id, error) for id in awaited_ids(self._incoming)], self._incoming
                    )
        self._guarded = ()  # each refers to a call, which refers back to this
        if self._stream:
            await self._stream.finish(response)
        else:
            await super().finish(response, error_code)

    async def release(self) -> None:
        if self._peer.revision >= _POLLING_SINCE:
            await retry_while_unavailable(self._open, self._worker.limits)
            self._http.close()

    async def shared_stream(self) -> tuple[str, str] | None:
        if self._worker.backend.shared and self._peer.resumable:
            await self._open()
            if self._stream:
                return self._stream.stream, self._stream.reservation
        return None

    async def _open(self) -> None:
        """A client that takes no stream, or left before it got one, is sent things on the session's stream."""
        self._opening = self._opening or asyncio.Lock()
        async with self._opening:
            if self._stream is None and not self.done and self._http.accepts_stream and not self._http.gone:
                stream = StreamWriter(self._worker.backend, self._peer.id, self._incoming)
                await stream.open()
                self._stream = stream
                self._http.wake()
            if self._stream and not self._is_shared and not self.done:
                await self._share_access(self._stream.stream, self._worker.limits.task_timeout)

    async def _has_stream(self, *, wanted: bool) -> bool:
        if wanted:
            with suppress(MCPError):  # the next tick tries again
                await self._open()
        return self._stream is not None

    async def _write_stream(self) -> None:
        assert self._stream
        http, stream = self._http, self._stream.stream
        # Attach before the client gets an event id. Otherwise it could resume first, and we would displace its reader.
        reader = await self._attach(stream)
        try:
            await self._write(_opening_frame(self._peer.revision, stream, 0))
            # A client of an older revision would not come back for the result.
            with ending_with_token(http) if self._peer.revision >= _POLLING_SINCE else nullcontext():
                await (pump(http, reader, stream=stream) if reader else http.write(b"", last=True))
        finally:
            if reader:
                await reader.close()

    async def _attach(self, stream: str) -> Reader | None:
        """Hold the connection through an outage: a client before 2025-11-25 has no id to resume from yet."""
        http = self._http
        while True:
            with suppress(MCPError):
                return await self._worker.backend.attach(self._peer.id, stream, 0, http.wake)
            if http.gone or http.closing:
                return None
            if http.needs_keep_alive:
                await self._write(sse.KEEP_ALIVE)
            await asyncio.sleep(RETRY_PAUSE)

    async def _write(self, frame: bytes) -> None:
        await (self._http.write(frame) if self._http.responding else self._http.start_stream(frame))


def _access_key(session: str, stream: str) -> str:
    return f"access:{session}:{stream}"


_SESSION_ID = headers.SESSION_ID.lower().encode()
_LAST_EVENT_ID = headers.LAST_EVENT_ID.lower().encode()


async def post(http: HTTPExchange, worker: Worker, caller: Caller) -> None:
    charge = worker.new_charge(caller.key())
    incoming = read_incoming(await http.read_body(charge), worker.limits)
    request = incoming if isinstance(incoming, Request) else None
    if ACCESS_ENTRY in http.scope:
        note_message(http.scope, incoming)
    declared = declared_revision(request.params) if request else None
    sessionless = http.header(_PROTOCOL_VERSION) in STATELESS_REVISIONS and http.header(_SESSION_ID) is None
    try:
        if request and declared is None and request.method == INITIALIZE:
            peer = SessionRecord(owner=caller.owner)
            writer = SessionPost(http, worker, peer, request)
            await worker.dispatcher.submit(request, peer, caller, writer, charge)
            await writer.serve([(_SESSION_ID, peer.id.encode())])
        elif request and (declared is not None or sessionless):
            await _post_stateless(http, worker, caller, request, declared)
        elif sessionless and not isinstance(incoming, list):
            await http.respond(202)  # over HTTP this era gives notifications no meaning
        else:
            await _post_in_session(http, worker, caller, incoming, charge)
    except MCPError as error:
        raise HTTPError.of(error, request.id if request else None) from None


async def _post_stateless(
    http: HTTPExchange, worker: Worker, caller: Caller, request: Request, declared: object
) -> None:
    declared = declared or named_revision(request.params)  # a session-era revision here contradicts the header
    if type(declared) is str:
        _check_mirrored_headers(http, request, declared)
    if request.method == SUBSCRIPTIONS_LISTEN:
        require_stream(http)
        worker.backend.require_whole(SUBSCRIPTIONS_LISTEN)
    writer = StatelessPost(http, worker.backend)
    check, exchange = _parameter_check(http, request), None
    try:
        exchange = await worker.dispatcher.submit_stateless(request, caller, writer, http.charge, check)
        writer.wants_logs = bool(exchange.peer.log_level)
        if request.method == SUBSCRIPTIONS_LISTEN:
            with ending_with_token(http):
                await writer.serve()
        elif "requestState" in request.params:
            await _serve_retry(writer, worker, caller, request)
        else:
            await writer.serve()
    finally:
        writer.close()
        if exchange:
            exchange.abandon()  # this does nothing if the call has responded


async def _serve_retry(writer: StatelessPost, worker: Worker, caller: Caller, request: Request) -> None:
    """Serve a retry, and refuse it if its login ends. The call may have begun under another login, and go on."""

    async def refuse() -> None:
        await asyncio.sleep(STOP_SECONDS)  # the call itself may be what logs the user out, and has a result to send
        error = login_ended()
        await writer.finish(encode_response(request.id, error), error.code)

    stop = worker.services.revocations.watch(caller.principal, lambda: worker.spawner.spawn(refuse()))
    try:
        await writer.serve()
    finally:
        stop()


async def _post_in_session(
    http: HTTPExchange, worker: Worker, caller: Caller, incoming: Incoming, charge: RequestCharge
) -> None:
    peer = await _session_of(http, worker, caller, incoming)
    charge.assign_to(caller.key(peer.id))
    writer = SessionPost(http, worker, peer, incoming)
    await worker.dispatcher.submit(incoming, peer, caller, writer, charge)
    await (writer.serve() if awaited_ids(incoming) else http.respond(202))


async def get(http: HTTPExchange, worker: Worker, caller: Caller) -> None:
    peer = await _session_of(http, worker, caller)
    require_stream(http)
    last_event_id = http.header(_LAST_EVENT_ID)
    place = sse.read_event_id(last_event_id) if last_event_id else (SESSION_STREAM, None)
    if place and place[0] == SESSION_STREAM and worker.calls.draining:
        raise shutting_down()
    if place and place[0] != SESSION_STREAM:
        for request in await worker.services.keyring.get_sealed(_access_key(peer.id, place[0])) or ():
            await worker.services.check_request(request, peer, caller)
    http.charge = worker.new_charge(caller.key(peer.id))
    http.watch()
    reader = await worker.backend.attach(peer.id, place[0], place[1], http.wake) if place else None
    if place is None or reader is None:
        raise HTTPError(400, f"{headers.LAST_EVENT_ID} {last_event_id!r:.100} is unknown, or too old to resume from")
    reader = worker.updates.reader_for(reader, peer, caller)
    try:
        stream, position, first = place[0], reader.position, await reader.take()
        if first.ended and not first.events:
            await http.respond(204)  # 204 tells an SSE client not to reconnect
            return
        # Each resume copies the events that it replays, so a large replay needs room in the memory budget.
        if sum(len(data) for _, data in first.events) > LARGE_BYTES and (refusal := http.charge.response_refusal()):
            reader.put_back()
            raise refusal
        await http.start_stream(_opening_frame(peer.revision, stream, position))
        pumping = pump(http, reader, stream=stream, first=first)
        del first  # a stream may last for days
        with ending_with_token(http), ending_with_login(http, worker.services.revocations):
            await pumping
    finally:
        await reader.close()


async def delete(http: HTTPExchange, worker: Worker, caller: Caller) -> None:
    await worker.close_session((await _session_of(http, worker, caller)).id)
    await http.respond(200)


ENDPOINTS: dict[str, Endpoint] = {"POST": post, "GET": get, "DELETE": delete}


async def _session_of(
    http: HTTPExchange, worker: Worker, caller: Caller, posted: Incoming | None = None
) -> SessionRecord:
    request_id = posted.id if isinstance(posted, Request) else None
    revision, session = http.header(_PROTOCOL_VERSION), http.header(_SESSION_ID)
    if revision is not None and revision not in REVISIONS:
        raise unsupported_revision(revision)
    if not session:
        if posted is None and revision in STATELESS_REVISIONS:
            raise HTTPError(405, f"Revision {revision} has only POST", headers=[(b"allow", b"POST")])
        raise HTTPError(400, f"The {headers.SESSION_ID} header is missing: send {INITIALIZE} first", id=request_id)
    peer = await worker.backend.get_session(session, touch=True)
    if peer is None or peer.owner != caller.owner or not peer.resumable:
        raise session_not_found(worker, f"send {INITIALIZE} for a new one", request_id)
    return peer


def session_not_found(worker: Worker, advice: str, request_id: RequestId | None = None) -> HTTPError:
    """A 404, on which a client opens a new session. If other workers share no backend with us, the error says that."""
    try:
        worker.backend.require_whole("A session")
    except MCPError as error:
        return HTTPError.of(error, request_id)
    cause = (
        "" if worker.backend.shared else ". It has ended, or is in another worker that shares no backend with this one"
    )
    return HTTPError(404, f"Session not found: {advice}{cause}", id=request_id)


def require_stream(http: HTTPExchange) -> None:
    if not http.accepts_stream:
        raise HTTPError(406, f"Accept must include {sse.MEDIA_TYPE}")
