"""The client while our own HTTP server restarts, dies or changes."""

import asyncio
from contextlib import AsyncExitStack
from typing import Annotated

import pytest

from duplex_mcp import Client, ConnectionClosedError, Context, Header, Server
from duplex_mcp.client import Change
from tests.support.serving import file_serving, free_port, serving

every_transport = pytest.mark.parametrize(
    ("path", "revision"), [("/sse", None), ("/mcp", "2025-11-25"), ("/mcp", None)]
)

DOOMED = """
import asyncio
from duplex_mcp import Context, Server

server = Server("doomed")

@server.tool
async def wait(ctx: Context) -> None:
    await ctx.progress(1)
    await asyncio.Event().wait()
"""


def new_server():
    server = Server("notes")
    server.resource("note://one", name="one")(lambda: "first")

    @server.tool
    async def whisper(ctx: Context) -> None:
        await ctx.log("debug", "psst")

    return server


@every_transport
async def test_a_watch_and_the_level_survive_a_restart(path, revision):
    port, logs, second = free_port(), asyncio.Queue(), new_server()
    client = Client(f"http://127.0.0.1:{port}{path}", revision=revision, on_log=logs.put_nowait)
    async with AsyncExitStack() as stack:
        async with serving(new_server(), port=port):
            await stack.enter_async_context(client)
            await client.set_level("debug")
            changes = await stack.enter_async_context(client.watch(resources=["note://one"], tools=True))
        async with serving(second, port=port):
            assert {await anext(changes), await anext(changes)} == {Change("resource", "note://one"), Change("tools")}
            await second.notifier.resource_updated("note://one")
            assert await anext(changes) == Change("resource", "note://one")
            await client.call_tool("whisper")
            assert (await logs.get()).data == "psst"
            await stack.aclose()


@every_transport
async def test_a_killed_server_fails_the_pending_call(path, revision, tmp_path):
    (tmp_path / "doomed.py").write_text(DOOMED)
    with file_serving(tmp_path / "doomed.py") as process:
        async with Client(process.url + path, revision=revision, timeout=float("inf"), reconnect_timeout=999) as client:
            with pytest.raises(ConnectionClosedError):
                await client.call_tool("wait", on_progress=lambda step: process.kill())


async def test_a_released_connection_is_polled_for_the_result():
    server = Server("slow")

    @server.tool
    async def work(ctx: Context) -> str:
        await ctx.progress(1)
        await ctx.release_connection()
        await ctx.progress(2)
        return "done"

    steps = []
    async with serving(server) as url, Client(f"{url}/mcp", revision="2025-11-25") as client:
        assert (await client.call_tool("work", on_progress=steps.append)).content[0].text == "done"
    assert [step.progress for step in steps] == [1, 2]


async def test_a_tool_that_came_later_and_mirrors_a_header_runs_once():
    server, runs = Server("empty"), []
    async with serving(server) as url, Client(f"{url}/mcp") as client:

        @server.tool
        async def locate(region: Annotated[str, Header("Region")], ctx: Context) -> None:
            runs.append((region, ctx.headers["mcp-param-region"]))

        await client.call_tool("locate", {"region": "é"})
    assert runs == [("é", "=?base64?w6k=?=")]
