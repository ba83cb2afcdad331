import asyncio

import pytest
from pydantic import BaseModel

from duplex_mcp import Client, Context, Limits, Server
from tests.support.redis import RedisServer
from tests.support.serving import serving
from tests.support.wire import SESSION, wire


class Empty(BaseModel):
    pass


@pytest.fixture(params=["memory", "redis"])
def backend(request):
    if request.param == "memory":
        yield None
    else:
        with RedisServer() as redis:
            yield redis.url


async def test_durations_and_suspended_calls(otel, era):
    server, seen = Server("metered"), []

    @server.tool
    async def ask(ctx: Context) -> None:
        await asyncio.gather(ctx.elicit("a", Empty), ctx.elicit("b", Empty))

    def answer(_):
        seen.append(otel.total("duplex_mcp.suspended_calls"))
        return {}

    async with Client(server, revision=era, on_elicit=answer) as client:
        for _ in range(3):
            await client.call_tool("ask")
    assert (seen, otel.total("duplex_mcp.suspended_calls")) == ([1] * 6, 0)
    for side in ("client", "server"):
        points = otel.points(f"mcp.{side}.operation.duration")
        by_method = {point.attributes["mcp.method.name"]: point for point in points}
        assert len(by_method) == len(points)
        assert (by_method["tools/call"].count, by_method["elicitation/create"].count) == (3, 6)
        assert by_method["tools/call"].attributes["gen_ai.tool.name"] == "ask"
        assert by_method["tools/call"].explicit_bounds[::13] == (0.01, 300)


async def test_sessions(otel, backend):
    async with serving(Server("metered", backend=backend)) as url:
        async with Client(f"{url}/mcp", revision=SESSION), Client(f"{url}/sse"), Client(f"{url}/mcp"):
            assert otel.total("duplex_mcp.sessions") == 2
        async with asyncio.timeout(10):
            while otel.total("duplex_mcp.sessions"):
                await asyncio.sleep(0.01)
    for side in ("client", "server"):
        assert sum(point.count for point in otel.points(f"mcp.{side}.session.duration")) == 2


async def test_dropped_messages_are_those_that_the_client_missed(otel, backend):
    server = Server("metered", backend=backend, limits=Limits(buffer_messages=10))
    async with serving(server) as url, wire(f"{url}/mcp", SESSION, listen=False) as client:
        [session] = await server.sessions.list()
        await asyncio.gather(*(session.notify("news", {"number": number}) for number in range(50)))
        client.spawn(client.read(await client.get()))
        [notice] = await client.until("notifications/message")
        assert otel.total("duplex_mcp.dropped_messages") == notice["data"]["missed"] >= 40
