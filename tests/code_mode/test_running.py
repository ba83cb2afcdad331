"""Questions, failures and limits."""

import asyncio
import time

import psutil
import pytest

from duplex_mcp import Client, Context, Form, MCPError, Principal, Server, ToolError
from duplex_mcp.auth import BearerAuth
from duplex_mcp.extensions.code import CodeMode
from duplex_mcp.gateway import Proxy
from duplex_mcp_types import ElicitResult
from tests.code_mode.support import call, coding, fails_with, failure, value
from tests.support.calls import refusal
from tests.support.serving import serving
from tests.support.waiting import eventually
from tests.support.wire import SESSION, STATELESS, accept, wire


def with_tools(server, events):
    @server.tool
    async def ask(ctx: Context, about: str) -> str:
        events.append(f"asking {about}")
        return (await ctx.elicit(about, Form().string("word"), key="word")).content["word"]

    @server.tool
    async def relay(ctx: Context, about: str) -> str:
        return (await ctx.call_tool("ask", {"about": about})).content[0].text

    @server.tool
    async def charge(amount: int) -> int:
        events.append(f"charged {amount}")
        return amount

    @server.tool
    async def fail() -> None:
        await eventually(lambda: "hanging" in events)
        raise ToolError("out of stock")

    @server.tool
    async def hang() -> None:
        events.append("hanging")
        try:
            await asyncio.Future()
        finally:
            events.append("stopped")

    return server


def shout(question):
    return {"word": question.message.upper()} if "word" in question.requested_schema.properties else {}


@pytest.mark.parametrize("durable", [False, True])
async def test_tools_ask_under_gather_and_run_once(era, durable, tmp_path):
    events = []
    server = with_tools(coding(durable=f"sqlite:///{tmp_path}/calls.db" if durable else None), events)
    for prefix, revision in [("old", SESSION), ("new", STATELESS)]:
        upstream = Proxy(with_tools(Server(prefix), events), revision=revision, stateful=False)
        server.include(upstream, prefix=prefix, tools={"charge": {"confirm": True}})
    code = """
        import asyncio
        await charge(amount=1)
        calls = [ask(about="a"), ask(about="a"), relay(about="b"), old_ask(about="c"), old_ask(about="d")]
        words = await asyncio.gather(*calls, new_ask(about="e"), new_charge(amount=2))
        [*words, await ask(about=str(words[0]) + "f")]
    """
    async with serving(server) as url, Client(f"{url}/mcp", revision=era, on_elicit=shout) as client:
        assert await value(client, code) == ["A", "A", "B", "C", "D", "E", 2, "AF"]
    assert sorted(events) == [*(f"asking {each}" for each in ["Af", *"aabcde"]), "charged 1", "charged 2"]


async def test_a_confirmation_names_the_real_tool_and_can_be_refused():
    events, asked, server = [], [], coding()
    server.include(with_tools(Server("shop"), events), prefix="shop", tools={"charge": {"confirm": True}})

    def decline(question):
        asked.append(question.message)
        return ElicitResult(action="decline")

    async with Client(server, on_elicit=decline) as client:
        assert "did not confirm the call of 'shop_charge'" in await failure(client, "await shop_charge(amount=5)")
    assert "shop_charge" in asked[0]
    assert events == []


async def test_waiting_programs_hold_no_sandbox_and_no_time():
    server = with_tools(coding(sandboxes=1, programs_per_caller=4, program_timeout=1.5), [])
    async with serving(server) as url, wire(f"{url}/mcp", STATELESS) as client:

        async def run(code, **more):
            params = {"name": "run_code", "arguments": {"code": code}, **more}
            return (await client.request("tools/call", params))["result"]

        code = "import asyncio\nawait asyncio.gather(ask(about='a'), ask(about='b'))"
        waiting = [await run(code) for _ in range(3)]
        assert (await run("await charge(amount=1)"))["structuredContent"] == {"result": 1}
        waiting.append(await run(code))
        assert "programs_per_caller (4)" in (await run("1"))["content"][0]["text"]
        await asyncio.sleep(1.5)
        for asked in waiting:
            assert len(asked["inputRequests"]) == 2
            answers = dict.fromkeys(asked["inputRequests"], accept(word="yes"))
            result = await run(code, requestState=asked["requestState"], inputResponses=answers)
            assert result["structuredContent"] == {"result": ["yes", "yes"]}


async def test_a_failure_cancels_running_calls_and_lists_the_completed():
    events = []
    async with Client(with_tools(coding(), events)) as client:
        text = await failure(client, "import asyncio\nawait charge(amount=5)\nawait asyncio.gather(hang(), fail())")
    assert text.splitlines() == [
        "The program failed. RuntimeError: fail failed: out of stock",
        "line 3: await asyncio.gather(hang(), fail())",
        "",
        "These calls completed, so do not repeat them:",
        "1. charge(amount=5) -> 5",
        "These calls failed:",
        '3. fail() -> "out of stock"',
        "These calls had not finished, and are cancelled. They may have had an effect:",
        "2. hang()",
    ]
    assert events == ["charged 5", "hanging", "stopped"]


async def test_a_cancellation_stops_its_calls_and_is_reported():
    events, logs = [], []
    server = with_tools(coding(shutdown_grace=0.01), events)
    code = "await charge(amount=5)\nawait hang()"
    async with Client(server, revision=SESSION, on_log=logs.append) as client:
        running = asyncio.create_task(call(client, code))
        await eventually(lambda: "hanging" in events)
        running.cancel()
        await eventually(lambda: "stopped" in events and logs)
        assert "1. charge(amount=5) -> 5" in logs[0].data
    events.clear()
    async with asyncio.TaskGroup() as group, serving(server) as url:

        async def until_shutdown():
            async with Client(f"{url}/mcp", revision=STATELESS) as client:
                return await refusal(call(client, code))

        ended = group.create_task(until_shutdown())
        await eventually(lambda: "hanging" in events)
    assert isinstance(ended.result(), MCPError)
    assert "1. charge(amount=5) -> 5" in ended.result().message


async def test_limits():
    limits = {"program_bytes": 1000, "program_argument_bytes": 1000, "program_output_bytes": 1000}
    server = coding(program_cpu=0.15, program_timeout=1.5, program_memory_bytes=20_000_000, program_calls=5, **limits)
    async with Client(with_tools(server, [])) as client:
        cases = [
            ("while True: pass", "program_cpu"),
            ("import time\nwhile True:\n    for _ in range(10**6): pass\n    time.sleep(0.06)", "program_cpu"),
            ("'x' * 10**8", "program_memory_bytes"),
            ("def f(): f()\nf()", "RecursionError"),
            ("while True:\n    try: await charge(amount=1)\n    except Exception: pass", "program_calls", "5. charge"),
            ("await ask(about='x' * 1000)", "program_argument_bytes"),
            ("'x' * 1000", "program_output_bytes"),
            (
                "x = [1]\nfor _ in range(60): x = [x, x]  # type: ignore\n__check = lambda *_: x\nx",
                "program_output_bytes",
            ),
            ("await hang()", "program_timeout", "2. hang()"),
        ]
        await fails_with(client, [(f"await charge(amount=1)\n{code}", "1. charge", *parts) for code, *parts in cases])
        await fails_with(client, [("#" * 1001, "program_bytes")])
        assert await value(client, "1") == 1


async def test_a_crash_of_the_sandbox_costs_one_call():
    def kill_sandboxes():
        for child in set(psutil.Process().children()) - others:
            child.kill()

    events, others = [], set(psutil.Process().children())
    answer = asyncio.Event()

    async def answer_later(question):
        await answer.wait()
        return shout(question)

    async with Client(with_tools(coding(sandboxes=1), events), on_elicit=answer_later) as client:
        waiting = asyncio.create_task(value(client, "await ask(about='a')"))
        await eventually(lambda: events)
        busy = asyncio.create_task(failure(client, "await charge(amount=5)\nwhile True: pass"))
        await eventually(lambda: "charged 5" in events)
        await asyncio.sleep(0.2)
        kill_sandboxes()
        assert "sandbox crashed" in await busy
        assert "1. charge(amount=5)" in await busy
        answer.set()
        assert await waiting == "A"
        kill_sandboxes()  # the idle ones
        await asyncio.sleep(0.05)
        assert await value(client, "await charge(amount=1)") == 1


async def test_calls_keep_to_the_rate_limit_and_their_progress_only_grows():
    server, progress = coding(rate_limit=2, rate_burst=2), []

    @server.tool
    async def work(ctx: Context) -> float:
        await ctx.progress(1, total=1)
        return time.monotonic()

    async with serving(server) as url, wire(f"{url}/mcp", STATELESS) as client:
        params = {"name": "run_code", "arguments": {"code": "[await work() for _ in range(3)]"}}
        times = (await client.request("tools/call", params))["result"]["structuredContent"]["result"]
    assert times[-1] - times[0] > 0.9
    server = coding()
    server.tool(work)
    async with Client(server) as client:
        await call(client, "[await work() for _ in range(3)]", on_progress=progress.append)
    assert [each.progress for each in progress] == [1, 2, 3]


@pytest.mark.parametrize("durable", [False, True])
async def test_after_a_question_a_program_has_the_rights_of_the_answer(durable, tmp_path):
    async def verify(token):
        return Principal("ann", scopes=frozenset(scopes))

    scopes, wiped = {"admin"}, []
    auth = BearerAuth(resource="http://127.0.0.1/mcp", authorization_servers=["https://example.com"], verifier=verify)
    database = f"sqlite:///{tmp_path}/calls.db" if durable else None
    server = with_tools(Server("coder", auth=auth, durable=database, extensions=[CodeMode(durable=durable)]), [])
    server.tool(lambda: wiped.append(True), name="wipe", scopes=["admin"])

    def answer(question):
        scopes.clear()
        return shout(question)

    async with serving(server) as url:
        for revision in (SESSION, STATELESS):
            scopes.add("admin")
            options = {"revision": revision, "on_elicit": answer, "headers": {"Authorization": "Bearer token"}}
            async with Client(f"{url}/mcp", **options) as client:
                assert "needs the scopes 'admin'" in await failure(client, "await ask(about='a')\nawait wipe()")
    assert wiped == []
