"""One HTTP request at the ASGI level: its reads and writes, each with a deadline, and its refusal."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from litestar.types import Receive, Scope, Send

from duplex_mcp import traffic
from duplex_mcp.backends.budget import LARGE_BYTES
from duplex_mcp.limits import Limits
from duplex_mcp.protocol import errors, sse
from duplex_mcp.protocol.errors import MCPError, limit_exceeded
from duplex_mcp.protocol.jsonrpc import EnvelopeError, RequestId, encode_response
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.caller import Caller, missing_scopes
from duplex_mcp.server.runtime.admission import NO_CHARGE, RETRY_AFTER_KEY, Charge, RequestCharge
from duplex_mcp.server.runtime.worker import Worker

if TYPE_CHECKING:
    from duplex_mcp.litestar.auth import Credentials

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

RETRY_AFTER = (b"retry-after", b"1")

_STATUS_BY_CODE = {
    errors.METHOD_NOT_FOUND: 404,
    errors.UNAVAILABLE: 503,
    errors.CALL_LOST: 410,
    errors.FORBIDDEN: 403,
    errors.INTERNAL_ERROR: 500,
}
_STATUS_BY_LIMIT = {
    "body_bytes": 413,
    "nesting": 400,
    "extra_containers": 400,
    "metadata_values": 400,
    "batch_size": 400,
    "request_state_bytes": 400,
    "rate_limit": 429,
}
_STATUS_OF_RESPONSE = {errors.MISSING_CAPABILITY: 400, errors.HEADER_MISMATCH: 400, errors.UNAVAILABLE: 503}


class ScopeError(MCPError):
    """The caller lacks a scope. It becomes a 403 with these headers, or in a batch the error of one request."""

    def __init__(self, scopes: Sequence[str], headers: Headers, principal: Principal | None = None) -> None:
        error = missing_scopes(scopes)
        super().__init__(error.code, error.message, error.data)
        self.headers = headers
        self.principal = principal


class HTTPError(Exception):
    """A refusal of an HTTP request, whose call was not started."""

    def __init__(
        self, status: int, error: MCPError | str, *, id: RequestId | None = None, headers: Headers = ()
    ) -> None:
        super().__init__(error)
        self.status = status
        self.error = MCPError(errors.INVALID_REQUEST, error) if isinstance(error, str) else error
        self.id = id
        self.headers = [*headers, RETRY_AFTER] if status == 503 else headers

    @classmethod
    def of(cls, error: MCPError, id: RequestId | None = None) -> "HTTPError":
        data = error.data if isinstance(error.data, dict) else {}  # a user's middleware may have raised it
        if error.code == errors.LIMIT_EXCEEDED:
            status = _STATUS_BY_LIMIT.get(data.get("limit", ""), 503)
        else:
            status = _STATUS_BY_CODE.get(error.code, 400)
        if status in (429, 503):
            error = MCPError(error.code, error.message, {**data, "retryable": True})
        headers = error.headers if isinstance(error, ScopeError) else ()
        if status == 429:
            headers = [(b"retry-after", b"%d" % data.get(RETRY_AFTER_KEY, 1))]
        return cls(status, error, id=error.id if isinstance(error, EnvelopeError) else id, headers=headers)

    @property
    def body(self) -> bytes:
        return encode_response(self.id, self.error)


def status_of_response(error_code: int | None) -> int:
    """The HTTP status for a call that did start. Most errors get 200, as a client reads 404 as "no such session"."""
    return _STATUS_OF_RESPONSE.get(error_code, 200) if error_code else 200


logger = logging.getLogger("duplex_mcp")

CHUNK_BYTES = 256 * 1024  # so that the write deadline measures a slow client's progress, not a message's size
WATCH_AFTER = 0.01  # seconds. Most waits are shorter, and are spared the task that watches for a disconnect.

SCOPE_CHALLENGE = "duplex_mcp.scope_challenge"  # a key of the ASGI scope: the headers of a 403 for a missing scope

_JSON = (b"content-type", b"application/json")
_STREAM_HEADERS = (
    (b"content-type", sse.MEDIA_TYPE.encode()),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)


class HTTPExchange:
    """One HTTP request and its response. It has no timer of its own: one clock calls `tick` on all of them."""

    __slots__ = (
        "_headers",
        "_is_woken",
        "_receive",
        "_send",
        "_task",
        "_waiter",
        "_watcher",
        "charge",
        "closing",
        "credentials",
        "gone",
        "limits",
        "quiet_for",
        "responding",
        "revoked",
        "scope",
        "seconds_left",
        "stalled",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.scope = scope
        self.limits = limits
        self._receive = receive
        self._send: Callable[[Any], Any] = send
        self._headers = dict(scope["headers"])
        if len(self._headers) != len(scope["headers"]):  # type: ignore[arg-type]
            self._headers = _join_repeats(scope)
        self._task = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._is_woken = False
        self.seconds_left: float | None = None  # for the read or write under way, if any
        self.charge: Charge = NO_CHARGE
        self.quiet_for = 0.0
        self.responding = False
        self.stalled = False
        self.gone = False
        self.closing = False  # the server wants this stream to end
        self.revoked = False  # the stream must end without sending its queued messages
        self.credentials: Credentials | None = None

    def header(self, lowercase_name: bytes) -> str | None:
        value = self._headers.get(lowercase_name)
        return None if value is None else value.decode("latin-1").strip(" \t")

    @property
    def accepts_stream(self) -> bool:
        accept = self._headers.get(b"accept", b"*/*").lower()
        return b"text/event-stream" in accept or b"*/*" in accept or b"text/*" in accept

    async def read_body(self, charge: RequestCharge, *, must_be_json: bool = True) -> bytes:
        """Read the body, counting it in `charge`, which this exchange then holds until its end."""
        self.charge = charge
        media_type = self._headers.get(b"content-type", _JSON[1]) if must_be_json else _JSON[1]
        if media_type != _JSON[1] and media_type.partition(b";")[0].strip().lower() != _JSON[1]:
            raise HTTPError(415, "Content-Type must be application/json")
        declared, limit = self._headers.get(b"content-length", b""), self.limits.body_bytes
        size = int(declared) if declared.isdigit() and len(declared) < 20 else 0
        chunks: list[bytes] = []
        received = 0
        while size <= limit:
            if size > LARGE_BYTES:  # a small body is counted once it is whole
                charge.grow_to(size)
            if not chunks:
                self.seconds_left = self.limits.read_timeout
            message: Any = await self._receive()
            if message["type"] == "http.disconnect":
                self.gone = True
                raise HTTPError(400, "The request's body was cut short")
            chunks.append(message.get("body", b""))
            received += len(chunks[-1])
            if received > size:
                size = received
            if received <= limit and not message.get("more_body"):
                self.seconds_left = None
                body = b"".join(chunks)
                chunks.clear()
                charge.count_message(body, len(b"".join([*self._headers, *self._headers.values()])))
                if traffic.observer and must_be_json:
                    traffic.observer.note_settings(
                        (name.decode("latin-1"), value.decode("latin-1")) for name, value in self.scope["headers"]
                    )
                    traffic.observer.message(traffic.CLIENT, body, is_sent=False)
                return body
        raise HTTPError.of(limit_exceeded("body_bytes", limit))

    async def receive(self) -> Any:
        return await self._receive()

    async def send(self, message: Any) -> None:
        """ASGI's `send` with the write deadline, for a response that other code makes."""
        self.responding, self.seconds_left = True, self.limits.write_timeout
        await self._send(message)
        self.seconds_left = None

    async def respond(self, status: int, body: bytes = b"", headers: Headers = ()) -> None:
        all_headers = [*headers] if status == 204 else [(b"content-length", b"%d" % len(body)), *headers]
        if body:
            all_headers.append(_JSON)
        await self._begin(status, all_headers, body, last=True)

    async def refuse(self, reason: HTTPError | MCPError) -> None:
        error = reason if isinstance(reason, HTTPError) else HTTPError.of(reason)
        await self.respond(error.status, error.body, error.headers)

    async def start_stream(self, first_chunk: bytes) -> None:
        """Begin an SSE response. It needs a first chunk, as compression middleware holds the headers until then."""
        await self._begin(200, [*_STREAM_HEADERS], first_chunk, last=False)

    async def _begin(self, status: int, headers: Headers, data: bytes, *, last: bool) -> None:
        self.responding = True
        self.seconds_left = self.limits.write_timeout
        request = _uvicorn_request(self._receive)
        held = _HeldHead(request) if request else None
        try:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            await self.write(data, last=last)
        finally:
            if held:
                held.release()

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if traffic.observer:
            for message in _messages_in(data):
                traffic.observer.message(traffic.CLIENT, message, is_sent=True)
        start = 0
        while True:
            chunk, start = data[start : start + CHUNK_BYTES], start + CHUNK_BYTES
            self.seconds_left = self.limits.write_timeout
            await self._send({"type": "http.response.body", "body": chunk, "more_body": not last or start < len(data)})
            if start >= len(data):
                break
        self.seconds_left, self.quiet_for = None, 0.0

    # Waiting

    def wake(self) -> None:
        self._is_woken = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        """End the stream once its queued messages are sent."""
        self.closing = True
        self.wake()

    def revoke(self) -> None:
        self.revoked = True
        self.close()

    def watch(self) -> None:
        """From now on, a disconnect sets `gone`."""
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def wait(self) -> None:
        """Wait until `wake` is called, the client disconnects, or a keep-alive is due."""
        if not self._is_woken:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            soon = None if self._watcher else loop.call_later(WATCH_AFTER, self.watch)
            try:
                await self._waiter
            finally:
                if soon:
                    soon.cancel()
        self._is_woken = False

    @property
    def needs_keep_alive(self) -> bool:
        return self.quiet_for >= self.limits.keep_alive_interval

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.gone = True
        self.wake()

    def tick(self, seconds: float) -> None:
        self.quiet_for += seconds
        if self.seconds_left is None:
            if self.needs_keep_alive:
                self.wake()
        elif self.seconds_left > 0:
            self.seconds_left -= seconds
        else:
            self.give_up()

    def give_up(self) -> None:
        """Disconnect a client that has missed a read or write deadline."""
        if self._task and not self.stalled:
            logger.warning("A client at %s stopped reading or sending, and was disconnected", self.scope.get("client"))
            self.stalled = True
            self._task.cancel()
            if self.responding and (request := _uvicorn_request(self._receive)):
                request.transport.abort()  # ASGI has no message for this, and a close would wait for the client to read

    def end(self) -> None:
        self.charge.release()
        self.charge = NO_CHARGE
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None


Endpoint: TypeAlias = Callable[[HTTPExchange, Worker, Caller], Awaitable[None]]


def _messages_in(written: bytes) -> list[bytes]:
    """The JSON-RPC messages in a response's body, or in whole SSE frames."""
    return [each for line in written.split(b"\n") if (each := line.removeprefix(b"data: ")).startswith((b"{", b"["))]


def _uvicorn_request(receive: Receive) -> Any:
    """uvicorn's object for a request, which has its `transport`. None under another host, or some middleware."""
    request = getattr(receive, "__self__", None)
    return request if type(request).__name__ == "RequestResponseCycle" and hasattr(request, "transport") else None


class _HeldHead:
    """Stands in for a uvicorn request's transport, to send the response's head and first bytes in one system call."""

    __slots__ = ("_head", "_request", "_transport")

    def __init__(self, request: Any) -> None:
        self._request = request
        self._transport: asyncio.Transport = request.transport
        self._head = b""
        request.transport = self

    def write(self, data: bytes) -> None:
        if head := self._head:
            self._head, self._request.transport = b"", self._transport
            self._transport.write(head + data)
        else:
            self._head = data

    def release(self) -> None:
        """Put the transport back, and send a head that no body has followed."""
        self._request.transport = self._transport
        if self._head and not self._transport.is_closing():
            self.write(b"")

    def __getattr__(self, name: str) -> object:
        self.release()  # so that a close, or any other use, comes after the head
        return getattr(self._transport, name)


def _join_repeats(scope: Scope) -> dict[bytes, bytes]:
    """The headers, with repeats joined by commas.

    A request with two Mcp-Name headers then matches no body, so it cannot show a proxy one tool and call another.
    """
    headers: dict[bytes, bytes] = {}
    for name, value in scope["headers"]:
        headers[name] = headers[name] + b", " + value if headers.get(name, value) != value else value
    return headers
