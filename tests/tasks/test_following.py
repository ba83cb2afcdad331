"""`Client.call_tool` on a tool that runs as a task."""

import asyncio
import time
from itertools import pairwise
from pathlib import Path

import pytest
from aiohttp import web

from duplex_mcp import Client, ConnectionClosedError, MCPError, MissingCapabilityError, RequestTimeoutError
from duplex_mcp_types.tasks import EXTENSION, CreateTaskResult, GetTaskResult
from tests.client.scripted import DONE, Scripted, answer
from tests.support.serving import CLI, free_port, serving
from tests.support.wire import SESSION, STATELESS
from tests.tasks.jobs import new_server


def echo(request):
    return {"name": request.message}


@pytest.fixture
def server():
    return new_server()


@pytest.fixture(params=["memory", "http"])
async def target(request, server, stack):
    return server if request.param == "memory" else await stack.enter_async_context(serving(server)) + "/mcp"


@pytest.mark.parametrize(
    ("options", "is_task"), [({}, True), ({"tasks": False}, False), ({"revision": SESSION}, False)]
)
async def test_one_body_gives_one_result(server, target, options, is_task):
    methods = set()

    @server.use
    async def note(ctx, call_next):
        methods.add(ctx.method)
        return await call_next()

    async with Client(target, on_elicit=echo, **options) as client:
        assert (await client.call_tool("greet")).content[0].text == "hello Who?"
        assert (await client.call_tool("pair")).content[0].text == "First? and Second?"
        assert (await client.call_tool("ask_first")).content[0].text == "First? and Second?"
    assert server.runs == ["greet"]
    assert ("tasks/get" in methods) == is_task


async def test_over_stdio():
    async with Client([*CLI, "run", Path(__file__).with_name("jobs.py"), "--stdio"], on_elicit=echo) as client:
        assert (await client.call_tool("pair")).content[0].text == "First? and Second?"


async def test_failures_look_like_those_of_a_call(target):
    async with Client(target) as client:
        assert (await client.call_tool("fail", {"how": "tool"})).is_error
        with pytest.raises(MCPError, match="out of ink") as raised:
            await client.call_tool("fail", {"how": "protocol"})
        assert (raised.value.code, raised.value.data) == (4711, {"colour": "red"})
        with pytest.raises(MissingCapabilityError, match="elicitation"):
            await client.call_tool("greet")
    async with Client(target, tasks=False) as client:
        with pytest.raises(MissingCapabilityError, match=EXTENSION):
            await client.call_tool("fail", {"how": "tool"})


async def test_a_task_outlasts_the_clients_timeout_and_reports_each_message_once(server):
    steps = []
    async with Client(server, timeout=0.4) as client:
        asyncio.get_running_loop().call_later(0.6, server.events["release"].set)
        assert (await client.call_tool("hold", on_progress=steps.append)).content[0].text == "released"
    assert [(step.progress, step.total, step.message) for step in steps] == [(1, None, "holding")]


async def test_a_slow_callback_is_asked_once_and_stops_the_clock(server):
    asked = []

    async def slowly(request):
        asked.append(request.message)
        await asyncio.sleep(0.7)
        return {"name": "Al"}

    async with Client(server, on_elicit=slowly) as client:
        assert (await client.call_tool("greet", timeout=0.6)).content[0].text == "hello Al"
    assert asked == ["Who?"]


async def test_a_callback_is_cancelled_when_the_task_stops_waiting(server):
    async def never(request):
        try:
            await asyncio.Event().wait()
        finally:
            server.events["gave up"].set()

    async with Client(server, on_elicit=never) as client:
        with pytest.raises(MCPError, match="did not answer elicitation/create"):
            await client.call_tool("greet", {"patience": 0.4})
        assert server.events["gave up"].is_set()


async def test_the_calls_own_timeout_cancels_the_task(server, target):
    async with Client(target) as client:
        with pytest.raises(RequestTimeoutError, match="tools/call"):
            await client.call_tool("hold", timeout=0.3)
    await asyncio.wait_for(server.events["cancelled"].wait(), 10)


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_leaving_cancels_the_task(server, target, how):
    following = asyncio.Event()
    async with Client(target) as client:
        call = asyncio.create_task(client.call_tool("hold", on_progress=lambda _: following.set()))
        await following.wait()
        if how == "cancel":
            call.cancel()
            await asyncio.wait_for(server.events["cancelled"].wait(), 10)
    with pytest.raises(asyncio.CancelledError if how == "cancel" else ConnectionClosedError):
        await call
    await asyncio.wait_for(server.events["cancelled"].wait(), 10)


async def test_a_failing_callback_cancels_the_task(server, target):
    async with Client(target, on_elicit=lambda _: 1 / 0) as client:
        with pytest.raises(MCPError, match="on_elicit") as raised:
            await client.call_tool("greet")
        assert isinstance(raised.value.__cause__, ZeroDivisionError)
        await asyncio.wait_for(server.events["cancelled"].wait(), 10)


async def test_a_handle_can_be_kept_for_another_client(server):
    by_hand = {"tasks": False, "capabilities": {"extensions": {EXTENSION: {}}}}
    async with serving(server) as url:
        async with Client(f"{url}/mcp", **by_hand) as client:
            task = await client.request("tools/call", {"name": "hold"}, CreateTaskResult)
        async with Client(f"{url}/mcp") as client:
            assert (await client.request("tasks/get", {"taskId": task.task_id}, GetTaskResult)).status == "working"


async def test_polling_rides_out_a_restart(redis, stack):
    port, following, first = free_port(), asyncio.Event(), new_server(backend=redis.url)
    await stack.enter_async_context(first.running())
    async with serving(first, port=port) as url:
        client = await stack.enter_async_context(Client(f"{url}/mcp", reconnect_timeout=0.01))
        call = asyncio.create_task(client.call_tool("hold", on_progress=lambda _: following.set()))
        await following.wait()
        first.events["release"].set()
    await asyncio.wait([call], timeout=0.4)
    assert not call.done()
    async with serving(new_server(backend=redis.url), port=port):
        assert (await call).content[0].text == "released"


def task(status, **fields):
    times = dict.fromkeys(["createdAt", "lastUpdatedAt"], "2026-01-01T00:00:00Z")
    state = {"taskId": "t", "status": status, "ttlMs": None, "pollIntervalMs": 0, **times, **fields}
    return lambda _, message: web.json_response(answer(message, state))


@pytest.fixture
async def scripted():
    scripted = Scripted()
    discovery = {"supportedVersions": [STATELESS], "capabilities": {"tools": {}}}
    scripted.script["server/discover"] = [lambda _, message: web.json_response(answer(message, discovery))]
    scripted.script["tools/call"] = [task("working", resultType="task")]
    await scripted.start()
    yield scripted
    await scripted.stop()


async def test_polls_keep_their_distance_and_name_the_task(scripted):
    times = []

    def timed(handler):
        return lambda *arguments: times.append(time.monotonic()) or handler(*arguments)

    polls = [task("working"), task("working", pollIntervalMs=200), task("completed", result=DONE)]
    scripted.script["tasks/get"] = [lambda *_: web.Response(status=429), *map(timed, polls)]
    async with Client(scripted.url) as client:
        assert (await client.call_tool("any")).content[0].text == "done"
    floor, asked = (after - before for before, after in pairwise(times))
    assert floor > 0.04 and asked > 0.19
    assert {request.headers["Mcp-Name"] for request, _ in scripted.requests("tasks/get")} == {"t"}
    assert not scripted.requests("tasks/cancel")


@pytest.mark.parametrize(
    ("poll", "problem"),
    [
        (task("cancelled", statusMessage="by the operator"), "cancelled on the server: by the operator"),
        (task("completed"), "completed task without a result"),
        (task("failed"), "failed task without an error"),
        (task("dozing"), "invalid tasks/get result: status"),
        (lambda *_: asyncio.Event().wait(), "did not answer tasks/get in 0.5 s"),
    ],
)
async def test_a_bad_end_is_named(scripted, poll, problem):
    scripted.script["tasks/get"] = [poll]
    async with Client(scripted.url, timeout=0.5) as client:
        with pytest.raises(MCPError, match=problem):
            await client.call_tool("any")
