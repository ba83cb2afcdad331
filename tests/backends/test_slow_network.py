"""A worker has several connections to Redis, so one command can overtake another."""

import asyncio

import aiohttp

from duplex_mcp import Context, Server
from duplex_mcp.litestar import create_app
from tests.support.serving import serving
from tests.support.wire import HEADERS, HELLO, messages, request


async def test_a_result_does_not_overtake_a_log_that_another_task_is_sending(stack, redis_server):
    is_on_its_way, tasks, loop = asyncio.Event(), [], asyncio.get_running_loop()

    def seconds_for(command):
        if b"a slow log" not in command:
            return 0
        loop.call_soon_threadsafe(is_on_its_way.set)
        return 0.1

    server = Server("test", backend=await stack.enter_async_context(redis_server.over_slow_network(seconds_for)))

    @server.tool
    async def work(ctx: Context) -> str:
        tasks.append(asyncio.create_task(ctx.warning("a slow log")))
        await is_on_its_way.wait()
        return "done"

    url = await stack.enter_async_context(serving(create_app(server))) + "/mcp"
    http = await stack.enter_async_context(aiohttp.ClientSession())
    async with http.post(url, json=HELLO, headers=HEADERS) as hello:
        headers = HEADERS | {"Mcp-Session-Id": hello.headers["Mcp-Session-Id"]}
    async with http.post(url, json=request(2, "tools/call", {"name": "work"}), headers=headers) as response:
        seen = [each.get("params", {}).get("data") or each["id"] async for each in messages(response)]
    assert seen == ["a slow log", 2]
