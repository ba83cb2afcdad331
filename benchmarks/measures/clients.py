"""Clients side by side. Each runs this module in a process of its own, and calls the same server."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from benchmarks.answers import expect, result_of
from benchmarks.caller import STATELESS, calling
from benchmarks.processes import FLOOR, OURS, serve_ours, spawned
from benchmarks.trials import Figures, Sampler
from benchmarks.wire import HOST

Add = Callable[[dict[str, int]], Awaitable[str]]


@asynccontextmanager
async def client_cpu(contender: str, revision: str) -> AsyncIterator[Sampler]:
    async def sample(seconds: float) -> Figures:
        process.stdin.write(b"%f\n" % seconds)
        line = await process.stdout.readline()
        expect(line, "a figure", "a client that failed")
        return {"µs": float(line)}

    async with (
        serve_ours() as server,
        spawned(sys.executable, "-m", __name__, contender, str(server.port), revision) as process,
    ):
        yield sample


def _url(port: int) -> str:
    return f"http://{HOST}:{port}/mcp"


def _text_from(call_tool: Callable[..., Awaitable]) -> Add:
    async def add(arguments: dict[str, int]) -> str:
        return (await call_tool("add", arguments)).content[0].text

    return add


@asynccontextmanager
async def _ours(port: int, revision: str) -> AsyncIterator[Add]:
    from duplex_mcp import Client

    async with Client(_url(port), revision=revision) as client:
        yield _text_from(client.call_tool)


@asynccontextmanager
async def _official(port: int, revision: str) -> AsyncIterator[Add]:
    from mcp import Client

    mode = revision if revision == STATELESS else "legacy"
    async with Client(_url(port), mode=mode, validate_tool_results=False) as client:
        yield _text_from(client.call_tool)


@asynccontextmanager
async def _fast(port: int, revision: str) -> AsyncIterator[Add]:
    from fastmcp import Client

    async with Client(_url(port), mode=revision if revision == STATELESS else "legacy") as client:
        yield _text_from(client.call_tool_mcp)  # call_tool would also turn the result into Python types


@asynccontextmanager
async def _lite(port: int, _: str) -> AsyncIterator[Add]:
    from litestar_mcp.mcp.client import MCPStreamableHTTPClient

    async def add(arguments: dict[str, int]) -> str:
        return (await client.request("tools/call", {"name": "add", "arguments": arguments}))["content"][0]["text"]

    async with MCPStreamableHTTPClient(_url(port)) as client:
        yield add


@asynccontextmanager
async def _floor(port: int, revision: str) -> AsyncIterator[Add]:
    import aiohttp
    from pydantic_core import from_json, to_json
    from yarl import URL

    async def add(arguments: dict[str, int]) -> str:
        headers, message = caller.prepare("tools/call", {"name": "add", "arguments": arguments})
        async with http.post(url, data=to_json({"jsonrpc": "2.0", **message}), headers=headers) as reply:
            return result_of(from_json(await reply.read()), message["id"])["content"][0]["text"]

    url, no_timer = URL(_url(port)), aiohttp.ClientTimeout()
    media = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    async with calling(port, revision) as caller, aiohttp.ClientSession(headers=media, timeout=no_timer) as http:
        yield add


async def _sample_on_demand(contender: str, port: int, revision: str) -> None:
    """For each duration on standard input, call for that long, and print the CPU time per call."""
    connect = {OURS: _ours, "mcp": _official, "fastmcp": _fast, "litestar-mcp": _lite, FLOOR: _floor}[contender]
    async with connect(port, revision) as add:
        while line := await asyncio.to_thread(sys.stdin.readline):
            calls, before, deadline = 0, time.process_time(), time.perf_counter() + float(line)
            while time.perf_counter() < deadline:
                calls += 1
                text = await add({"a": calls, "b": 1000})
                expect(text == str(calls + 1000), "the sum", text)
            print((time.process_time() - before) / calls * 1e6, flush=True)


if __name__ == "__main__":
    asyncio.run(_sample_on_demand(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
