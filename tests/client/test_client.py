"""The client against our own server: in memory at every revision, and on each HTTP transport."""

import asyncio
import io
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from pydantic import BaseModel

from duplex_mcp import (
    ConnectionClosedError,
    Context,
    Limits,
    MCPError,
    MissingCapabilityError,
    RequestTimeoutError,
    Server,
)
from duplex_mcp.client import Change, Client
from duplex_mcp_types import ElicitResult
from duplex_mcp_types.matrix import REVISIONS
from tests.support.serving import serving

ON_HTTP = [("/sse", REVISIONS[-2]), ("/mcp", REVISIONS[-2]), ("/mcp", REVISIONS[-1])]
every_revision = pytest.mark.parametrize(("path", "revision"), [(None, each) for each in REVISIONS] + ON_HTTP)
both_eras = pytest.mark.parametrize(("path", "revision"), [(None, each) for each in REVISIONS[-2:]] + ON_HTTP)


class Order(BaseModel):
    dish: str
    count: int = 2


@pytest.fixture
def waiting():
    return asyncio.Queue()


@pytest.fixture
def server(waiting):
    server = Server("kitchen", version="1.2", instructions="Be brief.", limits=Limits(page_size=2))

    @server.tool
    async def cook(ctx: Context) -> str:
        await ctx.log("debug", "heating")
        await ctx.progress(1, total=2)
        roots = await ctx.list_roots()
        await ctx.log("warning", "hot")
        await ctx.progress(2, total=2)
        return roots[0].uri

    @server.tool
    async def order(ctx: Context) -> str:
        answer = await ctx.elicit("What?", Order)
        return f"{answer.content.count} {answer.content.dish}" if answer.action == "accept" else answer.action

    @server.tool
    async def taste(ctx: Context) -> str:
        replies = await asyncio.gather(ctx.sample("soup"), ctx.sample("stew"))
        return " ".join(reply.content.text for reply in replies)

    @server.tool
    async def pay(ctx: Context) -> str:
        return str(await ctx.elicit_url("Pay here", "https://example.com/pay"))

    @server.tool
    async def wait() -> None:
        try:
            waiting.put_nowait("started")
            await asyncio.Event().wait()
        finally:
            waiting.put_nowait("ended")

    @server.method("kitchen/double")
    async def double(dish: str, count: int) -> Order:
        return Order(dish=dish, count=2 * count)

    server.resource("menu://today", name="today")(lambda: "soup")
    server.resource("menu://day/{day}", name="day")(lambda day: day)
    server.prompt(lambda: "Suggest a dish", name="suggest")
    return server


@pytest.fixture
async def target(server, path):
    if path is None:
        yield server
        return
    async with serving(server) as url:
        yield url + path


async def text(client, tool, **options):
    return (await client.call_tool(tool, **options)).content[0].text


@every_revision
async def test_what_the_server_offers(target, revision):
    async with Client(target, revision=revision) as client:
        assert (client.revision, client.server_info.version, client.instructions) == (revision, "1.2", "Be brief.")
        assert client.server_capabilities.tools is not None
        assert {tool.name async for tool in client.iter_tools()} == {"cook", "order", "taste", "pay", "wait"}
        assert [prompt.name async for prompt in client.iter_prompts()] == ["suggest"]
        assert [resource.uri async for resource in client.iter_resources()] == ["menu://today"]
        assert [template.name async for template in client.iter_resource_templates()] == ["day"]
        assert (await client.read_resource("menu://day/mañana")).contents[0].text == "mañana"
        assert await client.request("kitchen/double", Order(dish="pie"), Order) == Order(dish="pie", count=4)
        assert await client.request("kitchen/double", {"dish": "pie", "count": 2}, dict) == {"dish": "pie", "count": 4}
        await client.ping()


@every_revision
async def test_progress_logs_and_roots_arrive_before_the_result(target, revision, tmp_path):
    heard = []

    async def on_log(entry):
        await asyncio.sleep(0.01)
        heard.append(entry.data)

    async with Client(target, revision=revision, on_log=on_log, roots=lambda: [tmp_path]) as client:
        assert await text(client, "cook", on_progress=lambda step: heard.append(step.progress)) == tmp_path.as_uri()
        assert heard == [1, "hot", 2]
        await client.set_level("debug")
        await client.roots_list_changed()
        await text(client, "cook")
        assert heard[3:] == ["heating", "hot"]


@every_revision
async def test_requests_that_are_pending_together_are_answered_together(target, revision):
    both = asyncio.Barrier(2)

    async def on_sample(request):
        await both.wait()
        return request.messages[0].content.text.upper()

    async with Client(target, revision=revision, on_sample=on_sample) as client:
        assert await text(client, "taste") == "SOUP STEW"


@pytest.mark.parametrize("revision", REVISIONS[2:])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"dish": "pie"}, "2 pie"),
        (Order(dish="pie", count=1), "1 pie"),
        (ElicitResult(action="decline"), "decline"),
        ({"action": "decline"}, "decline"),
        ({"action": "accept", "content": {"dish": "pie"}}, "2 pie"),
    ],
)
async def test_ways_to_answer_an_elicitation(server, revision, answer, expected):
    async with Client(server, revision=revision, on_elicit=lambda request: answer) as client:
        assert await text(client, "order") == expected


async def test_a_form_may_have_a_field_named_action(server):
    class Step(BaseModel):
        action: str

    @server.tool
    async def step(ctx: Context) -> str:
        return (await ctx.elicit("Next?", Step)).content.action

    async with Client(server, on_elicit=lambda request: {"action": "cancel"}) as client:
        assert await text(client, "step") == "cancel"


async def test_a_root_may_start_at_home(server):
    async with Client(server, roots=["~/work"]) as client:
        assert await text(client, "cook") == (Path.home() / "work").resolve().as_uri()


@both_eras
async def test_callbacks_decide_the_capabilities(target, revision):
    async with Client(target, revision=revision, on_elicit=lambda request: {}) as client:
        for tool, capability in (("taste", "sampling"), ("cook", "roots"), ("pay", "elicitation.url")):
            with pytest.raises(MissingCapabilityError, match=capability):
                await client.call_tool(tool)
    asked = []
    accept = lambda request: asked.append(request.url) or {}  # noqa: E731
    async with Client(target, revision=revision, on_elicit=accept, url_elicitation=True) as client:
        assert "accept" in await text(client, "pay")
    assert asked == ["https://example.com/pay"]


@both_eras
@pytest.mark.parametrize(
    ("on_elicit", "words"), [(lambda request: 1 / 0, "ZeroDivisionError"), (lambda request: None, "must return")]
)
async def test_a_failing_callback_is_the_calls_error(target, revision, on_elicit, words):
    async with Client(target, revision=revision, on_elicit=on_elicit) as client:
        with pytest.raises(MCPError, match=f"on_elicit callback failed: .*{words}") as caught:
            await client.call_tool("order")
        assert caught.value.__cause__
        await client.ping()


@both_eras
async def test_a_failing_listener_is_logged(target, revision, caplog):
    async with Client(target, revision=revision, roots=["file:///a"], on_log=lambda entry: 1 / 0) as client:
        assert await text(client, "cook") == "file:///a"
    assert "ZeroDivisionError" in caplog.text


@both_eras
async def test_callbacks_may_make_calls_and_their_time_is_not_counted(target, revision):
    read = []

    async def slowly(*_):
        await asyncio.sleep(1.6)
        read.append((await client.read_resource("menu://today")).contents[0].text)
        return ["file:///a"]

    async with Client(target, revision=revision, roots=slowly, on_log=slowly) as client:
        await client.list_tools()
        assert await text(client, "cook", timeout=1.5) == "file:///a"
    assert read == ["soup", "soup"]


@every_revision
async def test_timeouts_and_cancellation_reach_the_server(target, revision, waiting):
    async with Client(target, revision=revision) as client:
        call = asyncio.create_task(client.call_tool("wait"))
        assert await waiting.get() == "started"
        call.cancel()
        assert await waiting.get() == "ended"
        with pytest.raises(RequestTimeoutError):
            await client.call_tool("wait", timeout=0.5)
        assert [await waiting.get(), await waiting.get()] == ["started", "ended"]


@both_eras
async def test_a_cancelled_call_cancels_its_callback(target, revision, waiting):
    async def on_elicit(request):
        try:
            waiting.put_nowait("asked")
            await asyncio.Event().wait()
        finally:
            waiting.put_nowait("dismissed")

    async with Client(target, revision=revision, on_elicit=on_elicit) as client:
        call = asyncio.create_task(client.call_tool("order"))
        assert await waiting.get() == "asked"
        call.cancel()
        assert await asyncio.wait_for(waiting.get(), 10) == "dismissed"


@every_revision
async def test_watches(server, target, revision):
    async with Client(target, revision=revision) as client:
        async with client.watch(resources=["menu://today"], tools=True) as changes:
            async with client.watch(resources=["menu://today"], prompts=True) as inner:
                await server.notifier.resource_updated("menu://other")
                await server.notifier.prompt_list_changed()
                assert await anext(inner) == Change("prompts")
            await server.notifier.resource_updated("menu://today")
            assert await anext(changes) == Change("resource", "menu://today")
            server.remove_tool("pay")
            assert await anext(changes) == Change("tools")
        assert [change async for change in changes] == []


@pytest.mark.parametrize("params", [{"dish": "pie"}, ["pie"]])
async def test_custom_broadcasts(server, params):
    heard = asyncio.Queue()
    async with Client(server, revision="2025-11-25", on_notification=lambda *notice: heard.put_nowait(notice)):
        await server.notifier.broadcast("kitchen/special", params)
        assert await heard.get() == ("kitchen/special", params)


@pytest.mark.parametrize("revision", REVISIONS[-2:])
async def test_closing_ends_the_lifespan_and_leaves_no_task(revision):
    events = []

    @asynccontextmanager
    async def lifespan(server):
        events.append("start")
        yield
        events.append("stop")

    before = asyncio.all_tasks()
    client = Client(Server("empty", lifespan=lifespan), revision=revision)
    for _ in range(2):
        with pytest.raises(ConnectionClosedError):
            await client.ping()
        async with client:
            await client.ping()
    assert events == ["start", "stop"] * 2
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("python server.py", {}, "A command is a list"),
        ([], {}, "must be a URL"),
        (["server"], {"auth": "secret"}, "for a URL"),
        (["server"], {"revision": "2025"}, "choose from 2024-11-05"),
        (["server"], {"roots": "/home"}, "takes a list"),
        (["server"], {"sampling_tools": True}, "needs on_sample"),
        (["server"], {"log_level": "loud"}, "loud"),
        (["server"], {"timeout": None}, "number of seconds"),
        (["server"], {"stderr": subprocess.PIPE}, "stderr takes a function"),
        (["server"], {"stderr": io.StringIO()}, "stderr takes a function"),
        (["server"], {"stderr": True}, "stderr takes a function"),
        (["server"], {"env": {"PORT": 80}}, "PORT.* must be a str, not int"),
        ("http://127.0.0.1/mcp", {"stderr": print}, "for a command"),
        ("http://127.0.0.1/mcp", {"headers": {"X-Key": None}}, "X-Key.* must be a str"),
        ("http://127.0.0.1/mcp", {"auth": ("user", "secret")}, "auth takes a token"),
        ("http://127.0.0.1/mcp", {"auth": "two\nlines"}, "on one line"),
        ("http://user:secret@127.0.0.1/mcp", {"auth": "token"}, "URL with a user name"),
        ("http://user:secret@127.0.0.1/mcp", {"headers": {"Authorization": "Bearer t"}}, "URL with a user name"),
    ],
)
def test_mistakes_are_named(target, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Client(target, **options)
