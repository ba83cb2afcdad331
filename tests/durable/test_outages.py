"""A database that is down, locked or full refuses new durable calls, and loses nothing."""

import asyncio
import sqlite3
import sys
import threading
import time
import traceback
from contextlib import contextmanager

import pytest
from sqlalchemy import Engine, Pool, event

from duplex_mcp import Context, Limits, MCPError, Server
from duplex_mcp.extensions.durable import tables, workflows
from duplex_mcp.protocol.errors import CALL_LOST, UNAVAILABLE
from tests.durable.helpers import Target, begin, locked, query, retry, running, shipper
from tests.support.postgres import PostgresServer
from tests.support.waiting import eventually
from tests.support.wire import SESSION, text_of

LIMITS = Limits(durable_timeout=1.5, durable_lease=1)


@contextmanager
def full(_):
    """SQLite's own error for a full disk, on every write."""

    def refuse(cursor, statement, *_):
        if statement.lstrip().upper().startswith(("INSERT", "UPDATE")):
            raise sqlite3.OperationalError("database or disk is full")

    event.listen(Engine, "do_execute", refuse)
    try:
        yield
    finally:
        event.remove(Engine, "do_execute", refuse)


@contextmanager
def down(server):
    server.stop()
    yield
    server.start()


async def until_served(send):
    async with asyncio.timeout(60):
        while "error" in (response := await send()):
            assert response["error"]["data"] == {"retryable": True}
            await asyncio.sleep(0.1)
    return response


def rounds_in_threads():
    stacks = [traceback.walk_stack(frame) for frame in sys._current_frames().values()]
    return {frame for stack in stacks for frame, _ in stack if frame.f_code is workflows.start_round.__code__}


async def check_outage(url, outage):
    effects = []
    async with running(shipper(url, effects, limits=LIMITS)) as client:
        asked = (await until_served(lambda: client.request("tools/call", {"name": "ship"})))["result"]
        earlier = rounds_in_threads()
        with outage:
            async with await client.post(client.message("tools/call", {"name": "ship"})) as refused:
                assert (refused.status, (await refused.json())["error"]["data"]) == (503, {"retryable": True})
            assert text_of(await client.call("plain")) == "fine"
            assert (await retry(client, asked))["error"]["data"] == {"retryable": True}
            if url.startswith("postgres"):  # SQLite itself waits 30 s for a lock
                await eventually(lambda: rounds_in_threads() <= earlier)  # a refused call keeps no thread
        assert text_of(await until_served(lambda: retry(client, asked))) == "shop#1 to prod"
        await until_served(lambda: client.request("tools/call", {"name": "ship"}))
    assert effects == ["build", "ship", "build"]  # the refused call never ran


@pytest.mark.parametrize("outage", [locked, full])
async def test_sqlite(url, outage):
    await check_outage(url, outage(url))


async def test_postgres_down_at_the_start_and_later(url):
    sqlite_url = url
    with PostgresServer() as server:
        url = server.new_database()
        server.stop()
        async with running(shipper(url, [], limits=LIMITS)) as client:
            assert text_of(await client.call("plain")) == "fine"
            assert (await client.request("tools/call", {"name": "ship"}))["error"]["data"] == {"retryable": True}
        server.start()
        await check_outage(url, down(server))
    # DBOS is one for the process, and may still be retrying that Postgres. The next test needs it free.
    async with running(shipper(sqlite_url, [], limits=LIMITS)) as client:
        await until_served(lambda: client.request("tools/call", {"name": "ship"}))


@pytest.mark.parametrize("moment", ["effect", "end"])
async def test_a_disk_that_fills_in_mid_call_delays_it(url, moment):
    server, effects, outage = Server("shipper", durable=url, limits=LIMITS), [], full(url)

    def reach(here):
        effects.append(here)
        if here == moment and effects.count(here) == 1:
            outage.__enter__()
            loop.call_soon_threadsafe(loop.call_later, 0.7, outage.__exit__, None, None, None)

    @server.tool(durable=True)
    async def ship(ctx: Context) -> str:
        await ctx.once("build", lambda: reach("effect"))
        reach("end")
        return "shipped"

    loop = asyncio.get_running_loop()
    async with running(server) as client:
        assert text_of(await client.call("ship")) == "shipped"
    assert effects.count("effect") == 1


async def test_limits_are_named(url):
    limits = Limits(durable_running=1, durable_rounds=2, durable_bytes=10_000, durable_calls=1)
    release = asyncio.Event()

    def make():
        server = Server("shipper", durable=url, limits=limits)

        @server.tool(durable=True)
        async def ship(ctx: Context, note: str = "") -> None:
            await release.wait()
            for _ in range(2):
                await ctx.elicit("Where?", Target, timeout=600)

        return server

    async def refusal(**arguments):
        return (await client.request("tools/call", {"name": "ship", "arguments": arguments}))["error"]["data"]["limit"]

    async with running(make()) as client:
        assert await refusal(note="x" * 10_000) == "durable_bytes"
        first = asyncio.create_task(begin(client))
        await eventually(lambda: query(url, "SELECT 1 FROM workflow_status"))
        assert await refusal() == "durable_running"
        release.set()
        asked = await first
    async with running(make()) as client:
        assert await refusal() == "durable_calls"
        assert (await retry(client, asked))["error"]["data"]["limit"] == "durable_rounds"


async def test_a_call_whose_commit_has_begun_is_never_refused(url):
    effects, storing = [], threading.local()

    def note(connection, cursor, statement, *_):
        storing.is_first = getattr(storing, "is_first", False) or statement.startswith("INSERT INTO workflow_input")

    def stall(*_):
        if vars(storing).pop("is_first", False) and not effects:
            time.sleep(LIMITS.durable_timeout + 0.5)

    event.listen(Engine, "before_cursor_execute", note)
    event.listen(Pool, "checkin", stall)
    try:
        async with running(shipper(url, effects, limits=LIMITS)) as client:
            await until_served(lambda: client.request("tools/call", {"name": "ship"}))
    finally:
        event.remove(Engine, "before_cursor_execute", note)
        event.remove(Pool, "checkin", stall)
    assert effects == ["build"]
    assert query(url, "SELECT count(*) FROM workflow_status WHERE name = 'duplex_mcp.round'") == [(1,)]


async def test_a_call_that_has_run_never_fails_as_retryable(url):
    server = Server("shipper", durable=url)

    @server.tool(durable=True)
    async def ship() -> None:
        raise MCPError(UNAVAILABLE, "The warehouse is busy", {"retryable": True})

    async with running(server) as client:
        error = (await client.request("tools/call", {"name": "ship"}))["error"]
    assert error == {"code": CALL_LOST, "message": "The warehouse is busy", "data": {}}


async def test_a_busy_event_loop_does_not_stop_the_heartbeat(url):
    async with running(shipper(url, [], limits=LIMITS)) as client:
        await until_served(lambda: client.request("tools/call", {"name": "ship"}))
        beats, deadline = set(), time.monotonic() + 20
        while len(beats) < 4 and time.monotonic() < deadline:
            beats.add(tables.heartbeats()[workflows.worker_id])
            time.sleep(0.05)
    assert len(beats) == 4


async def test_a_cancellation_during_an_outage_is_stored_later(url):
    async with running(shipper(url, [], limits=LIMITS), SESSION) as client:
        pending = await client.begin("tools/call", {"name": "ship"})
        await client.until("elicitation/create")
        with full(url):
            await client.cancel(pending)
            await asyncio.sleep(LIMITS.durable_lease)
        await eventually(lambda: query(url, "SELECT 1 FROM workflow_output WHERE output LIKE '%cancelled%'"))


async def test_a_full_call_refuses_the_next_effect_before_it_runs_and_may_have_a_larger_result(url):
    server, effects = Server("shipper", durable=url, limits=Limits(durable_bytes=10_000)), []

    @server.tool(durable=True)
    async def ship(ctx: Context) -> str:
        parts = [await ctx.once(key, lambda: effects.append("ran") or "x" * 6000) for key in "ab"]
        with pytest.raises(MCPError, match="durable_bytes"):
            await ctx.once("c", lambda: effects.append("ran"))
        return "".join(parts)

    async with running(server) as client:
        assert text_of(await client.call("ship")) == "x" * 12_000
    assert len(effects) == 2
