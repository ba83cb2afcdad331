"""Workers that die or stall, and a Redis that goes away."""

import asyncio
import concurrent.futures
import json
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from duplex_mcp.backends.base import (
    SESSION_STREAM,
    Batch,
    closed_message,
    lost_message,
    missed_message,
    rejoined_message,
)
from duplex_mcp.backends.redis import script
from duplex_mcp.protocol.errors import UNAVAILABLE, MCPError
from tests.backends.harness import Listener, broadcast, event, new_session, receive, texts
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture
async def doomed(workers):
    program = Path(__file__).with_name("doomed_worker.py")
    process = await asyncio.create_subprocess_exec(
        sys.executable, program, workers.url, workers.name, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await process.stdout.readline() == b"ready\n"
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def recovery(*backends):
    async def serving():
        try:
            return all([await backend.is_alive(backend.worker_id) for backend in backends])
        except MCPError:
            return False

    await eventually(serving)


@pytest.mark.parametrize("all_down", [False, True])
async def test_a_killed_workers_reservations_are_completed_and_its_sessions_removed(workers, doomed, stored, all_down):
    survivor = None if all_down else await workers.worker()
    doomed.kill()
    await doomed.wait()
    if all_down:
        await asyncio.sleep(2)
        survivor = await workers.worker()
    listeners = [await Listener.attach(survivor, "lasting", stream) for stream in ("1", "120", SESSION_STREAM, "2")]
    assert await listeners[0].first() == Batch([(1, b"lost 1")], ended=True)
    assert await listeners[1].first() == Batch([(1, b"lost 120")], ended=True)
    assert await listeners[2].first() == Batch([(1, b"lost")])
    assert texts(await listeners[3].take()) == ["done"]
    assert not await survivor.is_alive("doomed")

    async def cleared():
        stored.zadd(f"duplex-mcp:1:{workers.name}:absent", {"doomed": 0}, xx=True)  # as if replay_timeout had passed
        return not stored.keys("*doomed*") and await survivor.get_session("tied") is None

    await eventually(cleared)


async def messages_until_back(doomed):
    messages = []
    async with asyncio.timeout(PATIENCE):
        while (message := json.loads(await doomed.stdout.readline())) != rejoined_message("doomed"):
            messages.append(message)
    return messages


async def test_a_stalled_worker_rejoins(workers, doomed):
    survivor = await workers.worker()
    listener = await Listener.attach(survivor, "lasting", "120")
    doomed.send_signal(signal.SIGSTOP)
    await survivor.send("doomed", {"number": 1})
    assert texts(await listener.next()) == ["lost 120"]
    await survivor.send("doomed", {"number": 2})
    await survivor.send(None, {"number": 3})
    while await receive(survivor) != [closed_message("tied")]:
        pass
    doomed.send_signal(signal.SIGCONT)
    messages = await messages_until_back(doomed)
    assert [message["number"] for message in messages if "number" in message] == [1, 2, 3]
    assert lost_message("lasting", b"lost 120") in messages
    assert closed_message("tied") in messages
    assert missed_message() not in messages
    assert await survivor.is_alive("doomed")
    while await receive(survivor) != [rejoined_message("doomed")]:
        pass


async def test_a_stalled_worker_whose_mailbox_overflowed_is_told(workers, doomed, monkeypatch):
    monkeypatch.setattr(script, "MAILBOX_ENTRIES", 200)
    survivor = await workers.worker()
    listener = await Listener.attach(survivor, "lasting", "1")
    doomed.send_signal(signal.SIGSTOP)
    await listener.next()
    for number in range(200):
        await survivor.send("doomed", {"number": number})
    doomed.send_signal(signal.SIGCONT)
    assert missed_message() in await messages_until_back(doomed)


async def test_a_worker_that_stops_leaves_its_fallback_errors(workers):
    a, b = await workers.pair()
    session = await new_session(a)
    await a.reserve(session, "1", "call", b"lost")
    listener = await Listener.attach(b, session, "1")
    await a.stop()
    assert await listener.next() == Batch([(1, b"lost")], ended=True)


async def test_a_disowned_reservation_outlives_its_worker(workers):
    a, b = await workers.pair()
    session = await new_session(a)
    await a.reserve(session, "1", "call", b"lost")
    await a.disown(session, "1", "call")
    await a.stop()
    await b.complete(session, "1", "call", b"done")
    assert await (await Listener.attach(b, session, "1")).first() == Batch([(1, b"done")], ended=True)


@pytest.mark.parametrize("frozen", [False, True])
async def test_an_outage_refuses_quickly_and_loses_nothing(workers, redis_server, frozen):
    a, b = await workers.pair()
    session, tied = await new_session(a), await new_session(b, resumable=False)
    for stream in "12":
        await a.reserve(session, stream, "call", b"lost")
    lasting, call = await Listener.attach(b, session), await Listener.attach(b, session, "1")
    await a.append(session, SESSION_STREAM, event("before"))
    await lasting.woken.wait()

    redis_server.pause() if frozen else redis_server.stop(keep_data=True)
    operations = [lasting.take(), a.complete(session, "1", "call", b"done"), a.get("key"), a.send("nobody", {})]
    operations += [a.publish(broadcast("x", uri="app://none")), *(a.get_session(session) for _ in range(50))]
    assert {error.code for error in await asyncio.gather(*operations, return_exceptions=True)} == {UNAVAILABLE}
    with pytest.raises(MCPError):
        await asyncio.wait_for(a.get_session(session), 1)
    await asyncio.sleep(a.limits.worker_timeout + 0.5 - 2 * frozen)
    redis_server.resume() if frozen else redis_server.start()

    assert await lasting.next() == Batch([(1, b"before")])
    assert await call.next() == Batch([(1, b"done")], ended=True)
    await recovery(a, b)
    await asyncio.sleep(1)  # time for a wrong reaping
    assert await a.get_session(tied)
    assert await (await Listener.attach(b, session, "2")).take() == Batch([])


async def test_redis_coming_back_empty_ends_readers_and_the_secret_is_agreed_again(workers, redis_server):
    a, b = await workers.pair()
    listener = await Listener.attach(a, await new_session(a))
    await a.send(b.worker_id, {"number": 1})
    await receive(b)
    redis_server.restart()
    newcomer = await workers.worker()
    assert (await listener.next()).ended
    await recovery(a, b)

    async def agreed():
        return await a.secret() == await b.secret() == await newcomer.secret()

    await eventually(agreed)
    await a.send(b.worker_id, {"number": 2})
    while await receive(b) != [{"number": 2}]:  # past the news of their return
        pass


async def test_cut_connections_lose_double_and_reorder_nothing(workers, stored):
    a, b = await workers.pair()
    session = await new_session(a)
    reading = await Listener.attach(b, session)
    for number in range(100):
        await a.send(b.worker_id, {"number": number})
        await a.append(session, SESSION_STREAM, event(number))
        if number % 20 == 10:
            stored.client_kill_filter(_type="normal", skipme=True)
            await asyncio.sleep(0.05)
    assert await reading.collect(100) == [str(number) for number in range(100)]
    await a.send(b.worker_id, {"number": 100})
    assert await receive(b, 101) == [{"number": number} for number in range(101)]


@pytest.mark.parametrize("reconnects", [False, True])
async def test_a_cancelled_take_loses_nothing(workers, reconnects):
    a = await workers.worker(buffer_messages=1)
    session = await new_session(a)
    for number in (1, 2):
        await a.append(session, SESSION_STREAM, event(number))
    listener = await Listener.attach(a, session)
    taking = asyncio.create_task(listener.take())
    await asyncio.sleep(0)
    taking.cancel()
    await a.get_session(session)
    if reconnects:
        await listener.reader.close()
        listener = await Listener.attach(a, session)
    assert await listener.take() == Batch([(2, b"2")], missed=1)


async def test_a_reservation_that_was_not_awaited_holds_no_room(workers):
    a = await workers.worker(session_calls=1)
    session = await new_session(a)
    reserving = asyncio.create_task(a.reserve(session, "1", "call", b"lost"))
    await asyncio.sleep(0)
    reserving.cancel()
    await eventually(lambda: Listener.attach(a, session, "1"))
    assert await (await Listener.attach(a, session, "1")).first() == Batch([], ended=True)
    await a.reserve(session, "2", "call", b"lost")


async def test_a_slow_event_loop_and_a_queue_are_no_outage(workers):
    a = await workers.worker()
    session = await new_session(a)
    queue = asyncio.gather(*(a.get_session(session) for _ in range(3000)))
    for pause in (0, 0, 0, 3, 0.6):
        await asyncio.sleep(0)
        time.sleep(pause)
    assert all(await queue)


async def test_two_workers_on_one_loop_do_not_keep_each_other_stalled_in_an_outage(workers, redis_server, caplog):
    backends = await workers.pair(worker_timeout=0.5)
    redis_server.stop(keep_data=True)
    time.sleep(0.6)
    for _ in range(10):
        await asyncio.sleep(0.1)  # in each of these, both would wait for Redis again
    assert 2 <= caplog.text.count("may have missed messages") < 10
    redis_server.start()
    await recovery(*backends)


async def test_a_blocked_event_loop_keeps_its_worker_alive_until_stall_timeout(workers):
    def blocked_worker():
        async def main():
            busy = await workers.worker(worker_timeout=1, stall_timeout=3)
            started.set_result(busy.worker_id)
            release.wait(30)
            await busy.stop()

        asyncio.run(main())

    started, release = concurrent.futures.Future(), threading.Event()
    watcher = await workers.worker(worker_timeout=1)
    thread = asyncio.create_task(asyncio.to_thread(blocked_worker))
    try:
        busy = await asyncio.wrap_future(started)
        await asyncio.sleep(2)  # twice the time after which a silent worker is dead
        assert await watcher.is_alive(busy)

        async def dead():
            return not await watcher.is_alive(busy)

        await eventually(dead)
    finally:
        release.set()
        await thread
