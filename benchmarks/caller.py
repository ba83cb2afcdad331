"""The load generator's side of MCP, on either era. Every request has a new id, and every sum new operands."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from itertools import count

from benchmarks.answers import check_question, check_text, check_tools, expect, result_of
from benchmarks.wire import JSON, Connection

STATELESS, SESSION = "2026-07-28", "2025-11-25"
_CLIENT = {"name": "bench", "version": "1"}
_CAPABILITIES = {"elicitation": {"form": {}}}
HANDSHAKE = {"protocolVersion": SESSION, "capabilities": _CAPABILITIES, "clientInfo": _CLIENT}
META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS,
    "io.modelcontextprotocol/clientCapabilities": _CAPABILITIES,
    "io.modelcontextprotocol/clientInfo": _CLIENT,
}

_numbers = count(1)


class Caller:
    """One client: a connection for its requests, and one for its answers to the server's."""

    def __init__(self, revision: str, connection: Connection, answering: Connection, token: str = "") -> None:
        self.revision = revision
        self.connection = connection
        self._answering = answering
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}
        self.headers = {**self._credentials, "MCP-Protocol-Version": revision}

    async def initialize(self) -> None:
        self.headers = self._credentials
        result = await self.request("initialize", HANDSHAKE)
        session = self.connection.headers.get(b"mcp-session-id", b"").decode()
        expect(session and result.get("protocolVersion") == SESSION, f"a session on {SESSION}", result)
        self.headers = {**self._credentials, "MCP-Protocol-Version": SESSION, "Mcp-Session-Id": session}
        await self._answering.send("POST", self.headers, {"method": "notifications/initialized"})
        await self._answering.finish()

    def prepare(self, method: str, params: JSON) -> tuple[dict[str, str], JSON]:
        """A request's headers and message."""
        headers = self.headers
        if self.revision == STATELESS:
            params = {**params, "_meta": META}
            name = params.get("name") or params.get("uri")
            headers = {**headers, "Mcp-Method": method} | ({"Mcp-Name": name} if name else {})
        return headers, {"id": next(_numbers), "method": method, "params": params}

    async def request(self, method: str, params: JSON, *, answer: JSON | None = None) -> JSON:
        """With `answer`, the server must ask one question on this request's stream."""
        headers, message = self.prepare(method, params)
        await self.connection.send("POST", headers, message)
        if answer:
            question = await self.connection.receive()
            check_question(question)
            await self._answering.send("POST", headers, {"id": question["id"], "result": answer})
            await self._answering.finish()
        result = result_of(await self.connection.receive(), message["id"])
        await self.connection.finish()
        return result

    async def call(self, tool: str, arguments: JSON, expected: str) -> None:
        check_text(await self.request("tools/call", {"name": tool, "arguments": arguments}), expected)

    async def add(self, tool: str = "add") -> None:
        a, b = next(_numbers), next(_numbers)
        await self.call(tool, {"a": a, "b": b}, str(a + b))

    async def increment(self) -> None:
        """`add`, as the gateway with rules offers it."""
        number = next(_numbers)
        await self.call("up_increment", {"number": number}, str(number + 1))

    async def add_by_query(self) -> None:
        """The Go server's `add` gives the row of its query."""
        a, b = next(_numbers), next(_numbers)
        await self.call("add", {"a": a, "b": b}, f'{{"sum":{a + b}}}')

    async def ask(self) -> None:
        a, b = next(_numbers), next(_numbers)
        params, answer = {"name": "ask", "arguments": {"a": a}}, {"action": "accept", "content": {"b": b}}
        if self.revision == SESSION:
            result = await self.request("tools/call", params, answer=answer)
        else:
            pause = await self.request("tools/call", params)
            expect(len(pause.get("inputRequests", ())) == 1, "one input request", pause)
            [(key, question)] = pause["inputRequests"].items()
            check_question(question)
            state = {"requestState": pause["requestState"]} if "requestState" in pause else {}
            result = await self.request("tools/call", {**params, **state, "inputResponses": {key: answer}})
        check_text(result, str(a + b))

    async def list_tools(self, names: list[str]) -> None:
        check_tools(await self.request("tools/list", {}), names)

    async def read(self) -> None:
        number = str(next(_numbers))
        result = await self.request("resources/read", {"uri": f"db://table0/{number}"})
        expect([part.get("text") for part in result.get("contents", ())] == [number], number, result)


@asynccontextmanager
async def calling(port: int, revision: str, token: str = "") -> AsyncIterator[Caller]:
    with closing(await Connection.open(port)) as connection, closing(await Connection.open(port)) as answering:
        caller = Caller(revision, connection, answering, token)
        if revision == SESSION:
            await caller.initialize()
        yield caller


@asynccontextmanager
async def listening(port: int, sessions: int) -> AsyncIterator[list[Connection]]:
    """Open this many sessions, each with its stream."""
    streams: list[Connection] = []
    numbers = iter(range(sessions))

    async def open_some() -> None:
        async with calling(port, SESSION) as caller:
            for _ in numbers:
                streams.append(stream := await Connection.open(port))
                await stream.send("GET", caller.headers)
                expect(stream.is_stream, "an event stream", stream.headers)
                await caller.initialize()

    try:
        await asyncio.gather(*(open_some() for _ in range(8)))
        yield streams
    finally:
        for stream in streams:
            stream.close()
