"""A worker that wakes from a stall first learns what was decided in its absence."""

import asyncio
import os
import signal

import pytest

from duplex_mcp.protocol.errors import CALL_LOST
from tests.support.waiting import eventually
from tests.support.wire import STATELESS, WITH_TASKS, text_of
from tests.workers.fleet import HOSTS, Fleet, Question, answer_task, on, session_of, start_task, until_task

DELAY = 0.5  # of an effect, which is overdue by the time that its worker wakes


@pytest.fixture(scope="module")
def stored(redis):
    with redis.client() as client:
        yield client


@pytest.fixture(scope="module")
def fleet(redis, tmp_path_factory):
    """A stalls, and B takes the decisions."""
    with Fleet(tmp_path_factory.mktemp("fleet"), redis.url, [HOSTS["run"]] * 2, worker_timeout=2) as fleet:
        yield fleet
    assert not [worker.log for worker in fleet if "Traceback" in worker.log]


@pytest.fixture(autouse=True)
async def awake(fleet, stored):
    yield
    wake(fleet)
    await eventually(lambda: stored.zcard("duplex-mcp:1:fleet:workers") == 2)


def wake(fleet):
    fleet.workers[0].process.send_signal(signal.SIGCONT)


async def freeze(fleet, job):
    job.open()
    await asyncio.to_thread(os.waitid, os.P_PID, fleet.workers[0].process.pid, os.WSTOPPED)


async def taken_for_dead(stored):
    await eventually(lambda: stored.zcard("duplex-mcp:1:fleet:absent"))


async def ends_without_effect(fleet, *jobs):
    await asyncio.sleep(2 * DELAY)
    wake(fleet)
    for job in jobs:
        await job.reached("cancelled")
        assert job.effect_time() is None


@pytest.mark.parametrize("decision", ["cancelled", "failed"])
async def test_a_task_that_was_cancelled_or_reported_lost_has_no_effect(fleet, connect, decision):
    a, b = fleet
    client, job = await connect(a, revision=STATELESS, capabilities=WITH_TASKS), fleet.job()
    task = await start_task(client, job.params("delayed", seconds=DELAY, freeze=True))
    await freeze(fleet, job)
    if decision == "cancelled":
        await on(b, client).request("tasks/cancel", {"taskId": task})
    else:
        await until_task(on(b, client), task, "failed")
    await ends_without_effect(fleet, job)
    await until_task(client, task, decision)


@pytest.mark.parametrize("stall", ["began before an outage", "began in one"])
async def test_a_task_that_was_reported_lost_has_no_effect_though_redis_is_away_as_it_wakes(
    fleet, redis, stored, connect, stall
):
    a, b = fleet
    client, job = await connect(a, revision=STATELESS, capabilities=WITH_TASKS), fleet.job()
    task = await start_task(client, job.params("delayed", seconds=DELAY, freeze=True))
    if stall == "began in one":
        redis.stop(keep_data=True)
        await asyncio.sleep(4 * DELAY)  # the length of the outage
        await freeze(fleet, job)
        redis.start()
        await taken_for_dead(stored)
    else:
        await freeze(fleet, job)
    await until_task(on(b, client), task, "failed")
    redis.stop(keep_data=True)
    try:
        await ends_without_effect(fleet, job)
    finally:
        redis.start()


@pytest.mark.parametrize("decision", ["cancelled", "closed", "lost"])
async def test_a_sessions_call_that_was_ended_has_no_effect(fleet, connect, decision):
    a, b = fleet
    client = await connect(b, "/sse")
    job = await fleet.job().begin(on(a, client), "delayed", seconds=DELAY, freeze=True)
    await freeze(fleet, job)
    if decision == "cancelled":
        await on(b, client).cancel(job.response)
    elif decision == "closed":
        await (await connect(b)).call("close", {"session": session_of(client)})
    else:
        assert (await job.outcome())["error"]["code"] == CALL_LOST
    await ends_without_effect(fleet, job)


async def test_a_request_that_was_cancelled_before_it_was_read_never_runs(fleet, connect):
    a, b = fleet
    client, job = await connect(a), fleet.job()
    await freeze(fleet, await fleet.job().begin(client, "delayed", seconds=DELAY, freeze=True))
    request = client.message("tools/call", job.params("delayed", seconds=0))
    posting = asyncio.create_task(client.post(request))
    await asyncio.sleep(2 * DELAY)
    await on(b, client).notify("notifications/cancelled", {"requestId": request["id"]})
    wake(fleet)
    async with await posting as response:
        assert b"which opens a stream" not in await asyncio.wait_for(response.read(), 20)
    assert job.effect_time() is None


@pytest.mark.parametrize("retry", ["before the verdict", "after it"])
async def test_a_suspended_call_that_was_reported_lost_has_no_effect(fleet, stored, connect, retry):
    a, b = fleet
    client, job = await connect(a, revision=STATELESS), fleet.job()
    question = Question(client)
    question.params = job.params("delayed", seconds=0, asks=True)
    await question.begin()
    a.process.send_signal(signal.SIGSTOP)
    if retry == "after it":
        await taken_for_dead(stored)
    on(b, client)
    assert (await question.answer())["error"]["code"] == CALL_LOST
    await ends_without_effect(fleet, job)


@pytest.mark.parametrize("mailbox", ["kept", "dropped"])
async def test_answers_and_changes_arrive_or_else_their_loss_is_told(fleet, stored, connect, mailbox):
    a, b = fleet
    client, session = await connect(a, revision=STATELESS, capabilities=WITH_TASKS), await connect(a)
    task = await start_task(client, {"name": "ask_as_task"})
    state = await until_task(client, task, "input_required")
    for listener in (client, session):
        await listener.watch("app://notes/a")
    a.process.send_signal(signal.SIGSTOP)
    await on(b, client).call("announce", {"uri": "app://notes/other"})  # this one ends the read that was under way
    await answer_task(client, task, state)
    await taken_for_dead(stored)
    await client.call("announce", {"uri": "app://notes/a"})
    if mailbox == "dropped":
        [worker] = stored.zrange("duplex-mcp:1:fleet:absent", 0, -1)
        stored.zadd("duplex-mcp:1:fleet:absent", {worker: 0})
        await eventually(lambda: not stored.exists("duplex-mcp:1:fleet:absent"))
    wake(fleet)
    for listener in (client, session):
        assert (await listener.until("notifications/resources/updated"))[0]["uri"] == "app://notes/a"
    if mailbox == "kept":
        assert text_of(await until_task(client, task, "completed")).endswith(" yes")
    else:
        assert (await until_task(client, task, "failed"))["error"]["code"] == CALL_LOST
