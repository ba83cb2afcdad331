"""A small HTTP client. A general one costs more per request than the fastest servers, and would leave them idle."""

import asyncio
import time
from collections import deque
from typing import Any

import httptools
import msgspec

from benchmarks.answers import BenchmarkError

HOST = "127.0.0.1"
JSON = dict[str, Any]


class Connection(asyncio.Protocol):
    """One keep-alive connection to /mcp, with one request at a time. Its reply is JSON or a stream of events."""

    def __init__(self, port: int) -> None:
        self._head = f" /mcp HTTP/1.1\r\nHost: {HOST}:{port}\r\nAccept: application/json, text/event-stream\r\n"
        self._parser = httptools.HttpResponseParser(self)
        self._changed = asyncio.Event()
        self._body = bytearray()
        self._events: deque[bytes] = deque()
        self._is_lost = False
        self._is_complete = False
        self._sent_at = 0.0
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.is_stream = False
        self.seconds = 0.0  # from the last request to the last byte of its reply

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return (await asyncio.get_running_loop().create_connection(lambda: cls(port), HOST, port))[1]

    @property
    def is_waiting(self) -> bool:
        return not (self._is_complete or self._is_lost)

    def close(self) -> None:
        self._transport.close()

    async def send(self, verb: str, headers: dict[str, str], message: JSON | None = None) -> None:
        """Send a request, and wait for the head of its reply, which must be a success."""
        body = msgspec.json.encode({"jsonrpc": "2.0", **message}) if message else b""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        head = f"{verb}{self._head}{lines}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.status, self.headers, self._is_complete = 0, {}, False
        self._body.clear()
        self._sent_at = time.perf_counter()
        self._transport.write(head.encode() + body)
        while not self.status:
            await self._change()
        if self.status >= 300:
            await self.finish()
            raise BenchmarkError(f"HTTP {self.status}: {self._body[:300].decode(errors='replace')}")

    async def receive(self) -> JSON:
        """The next JSON-RPC message of the reply."""
        while not self._events:
            if self._is_complete:
                raise BenchmarkError("the reply ended with no answer")
            await self._change()
        return msgspec.json.decode(self._events.popleft())

    async def finish(self) -> None:
        while not self._is_complete:
            await self._change()
        if self._events:
            raise BenchmarkError(f"a message too many: {self._events[0][:300]!r}")

    async def _change(self) -> None:
        if self._is_lost:
            raise BenchmarkError("the server closed the connection")
        self._changed.clear()
        await self._changed.wait()

    # Called by asyncio

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        self._changed.set()

    # Called by httptools

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self.is_stream = self.headers.get(b"content-type", b"").startswith(b"text/event-stream")

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk
        if self.is_stream and b"\n" in chunk:
            *lines, self._body = self._body.split(b"\n")  # every server here puts a message on one line
            self._events.extend(data for line in lines if line.startswith(b"data:") and (data := line[5:].strip()))

    def on_message_complete(self) -> None:
        self.seconds = time.perf_counter() - self._sent_at
        self._is_complete = True
        if self.status == 200 and self._body and not self.is_stream:
            self._events.append(bytes(self._body))
