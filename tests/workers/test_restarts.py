"""Workers that leave, or are killed, while others or their successors go on."""

import asyncio

import aiohttp
import pytest

from tests.support.wire import INFO, SESSION, STATELESS, events, messages, request, text_of
from tests.workers.fleet import HOSTS, PATIENCE, WAYS, Fleet, Question, logs_of, on, status_of, until_status

CALL_LOST = -31005


@pytest.fixture
def grace():
    """No test outlasts it, however slow the machine. Those about its end set their own."""
    return 100


@pytest.fixture
def fleet(redis_server, tmp_path, grace):
    with Fleet(tmp_path, redis_server.url, [HOSTS["uvicorn"]] * 2, shutdown_grace=grace) as fleet:
        yield fleet
    assert not [worker.log for worker in fleet if "Traceback" in worker.log]


async def begin_and_leave(client, job):
    """Start a call, and cut its stream after the first log. Returns the id to resume from."""
    async with await client.post(client.message("tools/call", job.params())) as response:
        return await anext(event["id"] async for event in events(response) if event.get("data"))


async def resume(client, last_event_id):
    async with asyncio.timeout(PATIENCE):
        return [message async for message in messages(await client.get(last_event_id))]


async def test_sessions_and_their_buffers_outlive_every_worker(fleet, connect):
    a, b = fleet
    client, job = await connect(a, listen=False), fleet.job()
    await client.watch("app://notes/kept")
    await client.request("logging/setLevel", {"level": "error"})
    await client.call("announce", {"uri": "app://notes/kept"})
    place = await begin_and_leave(client, job)
    a.terminate()
    await until_status(client, 503)
    job.open()  # so the draining worker finishes a call whose stream was cut
    b.kill()
    await a.exited()

    await asyncio.to_thread(fleet.start)
    *logs, response = await resume(on(b, client), place)
    assert ([log["params"]["data"] for log in logs], text_of(response)) == (["error"], "A")
    await client.call("announce", {"uri": "app://notes/kept"})
    client.spawn(client.read(await on(a, client).get()))
    await client.until("notifications/tools/list_changed", 2)
    expected = ["acme/news", "notifications/resources/updated", "notifications/tools/list_changed"]
    assert [message["method"] for message in client.seen] == expected * 2


async def test_a_draining_worker_keeps_what_crosses_it(fleet, connect):
    a, b = fleet
    stateless, session, pipe = [await connect(a, *way) for way in WAYS]
    here = [await Question(client).begin() for client in (stateless, session)]
    elsewhere = await fleet.job().begin(on(b, pipe))
    last = await fleet.job().begin(await connect(a))

    a.terminate()
    await until_status(stateless, 503)
    for question in here:  # its own calls get their answers through B
        on(b, question.client)
        assert text_of(await question.answer()) == f"A {question.text} yes"
    await until_status(pipe, 503)  # an HTTP+SSE stream takes no new calls on B, and waits for those that it has
    assert await last.finish() == "A"
    assert await elsewhere.finish() == "B"
    await a.exited()


@pytest.mark.parametrize("grace", [0.5])
async def test_what_crosses_a_worker_at_the_end_of_its_grace_is_told(fleet, connect):
    a, b = fleet
    stateless, pipe = await connect(b, revision=STATELESS), await connect(a, "/sse")
    endless, relayed_job = await fleet.job().begin(on(b, pipe)), fleet.job()
    relayed = await Question(stateless, relayed_job).begin()
    through_a = await on(a, stateless).begin("tools/call", relayed.retry())
    await relayed_job.reached("begun")

    a.terminate()
    assert (await endless.outcome())["error"]["code"] == CALL_LOST
    assert await endless.reached("cancelled") == "B"
    assert (await asyncio.wait_for(through_a, PATIENCE))["error"]["data"] == {"retryable": True}
    await a.exited()
    relayed_job.open()  # a call that it only relayed goes on
    on(b, stateless)
    assert text_of(await relayed.answer()) == f"B {relayed.text} yes"
    assert await relayed_job.reached("done") == "B"


@pytest.mark.parametrize("grace", [1])
async def test_retries_that_land_as_their_holder_leaves_succeed_or_fail_clearly(fleet, connect):
    a, b = fleet
    client = await connect(a, revision=STATELESS)
    first, *questions, last = [await Question(client).begin() for _ in range(30)]
    on(b, client)
    assert text_of(await first.answer()) == f"A {first.text} yes"
    a.terminate()
    retries = []
    for question in questions:  # from the start of the grace period until past its end
        retries.append(await client.begin("tools/call", question.retry()))
        await asyncio.sleep(0.07)
    for question, response in zip(questions, await asyncio.wait_for(asyncio.gather(*retries), PATIENCE), strict=True):
        if "error" in response:
            assert response["error"]["code"] == CALL_LOST
        else:
            assert text_of(response) == f"A {question.text} yes"
    await a.exited()
    assert (await last.answer())["error"]["code"] == CALL_LOST


async def test_after_kill_9_each_call_ends_in_a_clear_error(fleet, connect):
    a, b = fleet
    stateless, session, pipe = [await connect(b, *way) for way in WAYS]
    doomed_pipe = await connect(a, "/sse")
    orphan = await fleet.job().begin(on(b, doomed_pipe))
    on_pipe = await fleet.job().begin(on(a, pipe))
    place = await begin_and_leave(on(a, session), fleet.job())
    direct = await fleet.job().begin(session, quiet=True)
    relayed_job = fleet.job()
    suspended, relayed = await Question(on(a, stateless)).begin(), await Question(stateless, relayed_job).begin()
    under_way = await on(b, stateless).begin("tools/call", relayed.retry())
    await relayed_job.reached("begun")

    a.kill()
    with pytest.raises(aiohttp.ClientError):  # it had sent nothing, so the broken connection is its error
        await direct.outcome()
    ends = asyncio.gather(suspended.answer(), under_way, on_pipe.outcome(), resume(on(b, session), place))
    *responses, [resumed] = await asyncio.wait_for(ends, PATIENCE)
    assert [response["error"]["code"] for response in (*responses, resumed)] == [CALL_LOST] * 4
    assert await orphan.reached("cancelled") == "B"  # its session had its stream on A
    assert await status_of(doomed_pipe) == 404
    assert text_of(await session.call("where")) == text_of(await on(b, pipe).call("where")) == "B"


async def test_a_30_second_outage_of_redis(fleet, redis_server, connect):
    a, b = fleet
    stateless, session, pipe = clients = [await connect(a, *way) for way in WAYS]
    await session.watch("app://notes/after")
    questions = [await Question(client).begin() for client in clients]
    jobs = [await fleet.job().begin(on(b, client)) for client in (session, pipe)]
    newcomer = await connect(b, "/mcp", "2025-03-26")
    jobs.append(await fleet.job().begin(newcomer, quiet=True))  # it has yet to open its stream
    relayed_job = fleet.job()
    relayed = await Question(on(a, stateless), relayed_job).begin()
    under_way = await on(b, stateless).begin("tools/call", relayed.retry())
    await relayed_job.reached("begun")
    await asyncio.gather(*(client.until("notifications/message") for client in clients))

    redis_server.stop(keep_data=True)
    for job in (*jobs, relayed_job):
        job.open()
    initialize = request(1, "initialize", {"protocolVersion": SESSION, "capabilities": {}, "clientInfo": INFO})
    for _ in range(10):
        assert [await status_of(client) for client in clients] == [200, 503, 503]
        assert await status_of(stateless, "tools/call", questions[0].retry()) == 503
        for refused in (
            session.get(),
            session.http.get(b.url + "/sse"),
            session.post(initialize, Mcp_Session_Id=None),
        ):
            async with await refused as response:
                assert (response.status, response.headers["Retry-After"]) == (503, "1")
                assert (await response.json())["error"]["data"] == {"retryable": True}
        await asyncio.sleep(3)
    redis_server.start()

    assert [text_of(await job.outcome()) for job in jobs] == ["B"] * 3
    assert text_of(await asyncio.wait_for(under_way, PATIENCE)) == f"A {relayed.text} yes"
    assert [logs_of(client)[1:] for client in clients] == [["error"]] * 3
    assert logs_of(newcomer) == ["error"]
    for question in questions:
        assert text_of(await question.answer()) == f"A {question.text} yes"
    await stateless.call("announce", {"uri": "app://notes/after"})
    assert await session.until("notifications/resources/updated") == [{"uri": "app://notes/after"}]
