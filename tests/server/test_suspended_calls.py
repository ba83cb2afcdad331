import asyncio
import gc
import weakref
from contextlib import asynccontextmanager

import pytest

from duplex_mcp import ConnectionClosedError, Context, Limits, RequestTimeoutError, Server
from tests.support.serving import serving
from tests.support.wire import STATELESS, said, text_of, wire

SAMPLE, PROGRESS = "sampling/createMessage", "notifications/progress"


@pytest.fixture
def steps():
    return asyncio.Queue()


@pytest.fixture
def gate():
    gate = asyncio.Event()
    gate.set()
    return gate


@pytest.fixture
def server(steps, gate):
    server = Server("test", limits=Limits(suspended_calls=2), secret_keys=["a key of enough length"])

    @asynccontextmanager
    async def held():
        steps.put_nowait("open")
        try:
            yield
        finally:
            steps.put_nowait("close")

    @server.tool
    async def ask(ctx: Context, times: int = 1, timeout: float = 30):
        words = []
        async with held():
            for turn in range(times):
                words.append((await ctx.sample("?", key="word", timeout=timeout)).content.text)
                steps.put_nowait(words[-1])
                await ctx.progress(turn)
                await gate.wait()
        return " ".join(words)

    return server


@pytest.fixture
async def client(server, connect):
    return await connect(server, STATELESS)


async def first_round(client, name="ask", **arguments):
    params = {"name": name, "arguments": arguments}
    result = (await client.request("tools/call", params))["result"]
    assert result["resultType"] == "input_required"
    return {**params, "requestState": result["requestState"]}


def answering(retry, word, **more):
    return {**retry, "inputResponses": {"word": said(word)}, **more}


def drained(steps):
    return [steps.get_nowait() for _ in range(steps.qsize())]


async def test_a_loop_inside_async_with_runs_once(client, steps):
    words = iter("abc")
    client.answers[SAMPLE] = lambda params: said(next(words))
    assert text_of(await client.call("ask", {"times": 3})) == "a b c"
    assert drained(steps) == ["open", "a", "b", "c", "close"]


async def test_progress_goes_to_the_current_round_under_its_token(client):
    retry = await first_round(client, times=2)
    second = await client.request("tools/call", answering(retry, "a", _meta={"progressToken": "two"}))
    retry["requestState"] = second["result"]["requestState"]
    await client.request("tools/call", answering(retry, "b", _meta={"progressToken": 3}))
    assert [each["progressToken"] for each in client.params_of(PROGRESS)] == ["two", 3]


async def test_a_repeated_retry_does_no_work_twice(client, steps, gate):
    retry = await first_round(client, times=2)
    gate.clear()
    original = await client.begin("tools/call", answering(retry, "a"))
    assert [await steps.get(), await steps.get()] == ["open", "a"]
    repeat = await client.begin("tools/call", answering(retry, "different"))
    gate.set()
    second = (await original)["result"]
    assert (await repeat)["result"] == second

    last = answering(retry, "b", requestState=second["requestState"])
    assert [text_of(await client.request("tools/call", last)) for _ in range(2)] == ["a b", "a b"]
    assert (await client.request("tools/call", answering(retry, "a")))["result"] == second
    assert drained(steps) == ["b", "close"]


async def test_a_missing_or_malformed_answer_loses_nothing(client, steps):
    retry = await first_round(client)
    again = (await client.request("tools/call", {**retry, "inputResponses": {"other": 1}}))["result"]
    assert list(again["inputRequests"]) == ["word"]
    retry["requestState"] = again["requestState"]
    for malformed in ({"word": 12345}, {"word": {"action": "accept"}}, "text"):
        assert (await client.request("tools/call", {**retry, "inputResponses": malformed}))["error"]["code"] == -32602
    assert text_of(await client.request("tools/call", answering(retry, "a"))) == "a"
    assert drained(steps) == ["open", "a", "close"]


async def test_an_answer_that_comes_unasked_is_used_once(client):
    assert text_of(await client.request("tools/call", answering({"name": "ask"}, "early"))) == "early"
    twice = await client.request("tools/call", answering({"name": "ask", "arguments": {"times": 2}}, "early"))
    assert twice["result"]["resultType"] == "input_required"


async def test_state_opens_only_for_its_own_call(server, client, steps):
    server.tool(lambda times=1: "other", name="other")
    retry = answering(await first_round(client, times=1), "a")
    state = retry["requestState"]
    flipped = state[:40] + ("A" if state[40] != "A" else "B") + state[41:]
    for change in (
        *({"requestState": bad} for bad in (flipped, state + "=", state[:-1], state[3:], "v1.", "é", "")),
        {"arguments": {"times": 2}},
        {"name": "other"},
    ):
        error = (await client.request("tools/call", retry | change))["error"]
        assert error["code"] == -32602 and "requestState is not valid" in error["message"]
    assert text_of(await client.request("tools/call", retry)) == "a"
    assert drained(steps) == ["open", "a", "close"]


async def test_a_client_that_never_returns_frees_everything(server, client):
    class Held:
        pass

    errors, held = asyncio.Queue(), []

    @server.tool
    async def wait(ctx: Context):
        local = Held()
        held.append(weakref.ref(local))
        for _ in range(2):
            try:
                await ctx.sample("?", timeout=0.05)
            except (RequestTimeoutError, ConnectionClosedError) as error:
                errors.put_nowait(type(error))

    for _ in range(3):  # more than the cap
        retry = await first_round(client, "wait")
        assert [await errors.get(), await errors.get()] == [RequestTimeoutError, ConnectionClosedError]
    late = (await client.request("tools/call", retry))["error"]
    assert "expired" in late["message"] or "gone" in late["message"]
    gc.collect()
    assert [each() for each in held] == [None] * 3


async def test_a_call_that_ends_in_an_error_is_freed_without_the_cycle_collector(server, connect, era, stack):
    freed, client = asyncio.Event(), await connect(server, era)

    class Held:
        def __del__(self):
            freed.set()

    @server.tool
    async def wait(ctx: Context):
        _held = Held()
        await ctx.sample("?", timeout=0.05)

    gc.disable()
    stack.callback(gc.enable)
    await client.request("tools/call", {"name": "wait"})
    await asyncio.wait_for(freed.wait(), 10)


async def test_a_handler_that_stops_waiting_still_delivers(server, client, steps):
    @server.tool
    async def impatient(ctx: Context):
        try:
            await asyncio.wait_for(ctx.sample("?"), 0.05)
        except TimeoutError:
            await ctx.log("info", "gave up")
            steps.put_nowait("done")
        return "the default"

    retry = await first_round(client, "impatient")
    await steps.get()
    assert text_of(await client.request("tools/call", retry)) == "the default"
    assert client.params_of("notifications/message")[0]["data"] == "gave up"


async def test_the_cap_refuses_clearly(client):
    retries = [await first_round(client) for _ in range(2)]
    assert "suspended_calls (2)" in (await client.request("tools/call", {"name": "ask"}))["error"]["message"]
    await client.request("tools/call", answering(retries[0], "a"))
    await first_round(client)


async def test_closing_a_later_round_cancels_the_call(client, steps, gate):
    retry = answering(await first_round(client), "a")
    gate.clear()
    pending = await client.begin("tools/call", retry)
    assert [await steps.get(), await steps.get()] == ["open", "a"]
    await client.cancel(pending)
    assert await steps.get() == "close"
    assert "not run again" in (await client.request("tools/call", retry))["error"]["message"]


async def test_after_a_restart_the_call_is_not_run_again(server, steps):
    async with serving(server) as url, wire(url + "/mcp", STATELESS) as client:
        retry = answering(await first_round(client), "a")
    async with serving(server) as url, wire(url + "/mcp", STATELESS) as client:
        assert "not run again" in (await client.request("tools/call", retry))["error"]["message"]
    assert drained(steps) == ["open", "close"]


async def test_a_late_answer_does_not_pass_for_the_next_question(server, client, steps):
    @server.tool
    async def twice(ctx: Context):
        try:
            await asyncio.wait_for(ctx.sample("Deploy to dev?", key="word"), 0.05)
        except TimeoutError:
            steps.put_nowait("gave up")
        return (await ctx.sample("Delete prod?", key="word")).content

    retry = await first_round(client, "twice")
    await steps.get()
    shown = (await client.request("tools/call", answering(retry, "yes")))["result"]
    assert "Delete prod?" in str(shown["inputRequests"])
    assert (
        text_of(await client.request("tools/call", answering(retry, "no", requestState=shown["requestState"]))) == "no"
    )


async def test_a_round_lasts_as_long_as_its_most_patient_ask(server, client):
    @server.tool
    async def both(ctx: Context):
        return len(await asyncio.gather(ctx.sample("?", key="word"), ctx.list_roots(key="roots", timeout=1e-6)))

    answers = {"word": said("a"), "roots": {"roots": []}}
    assert (
        text_of(await client.request("tools/call", {**await first_round(client, "both"), "inputResponses": answers}))
        == "2"
    )


async def test_a_retry_that_drops_a_capability_is_not_asked_again(client):
    retry = await first_round(client)
    client.capabilities = {}
    assert (await client.request("tools/call", retry))["error"]["code"] == -32021
