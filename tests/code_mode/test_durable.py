"""Programs that outlive their worker."""

import asyncio
import json
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from duplex_mcp.extensions.audit import Audit
from tests.code_mode.app import make
from tests.durable.helpers import command, running
from tests.durable.workers import Worker
from tests.support.waiting import eventually
from tests.support.wire import STATELESS, accept, wire


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/calls.db"


async def send(client, code, asked=None, word=None, **more):
    params = {"name": "run_code", "arguments": {"code": code}, **more}
    if asked:
        answers = dict.fromkeys(asked.get("inputRequests", ()), accept(value=word))
        params |= {"requestState": asked["requestState"], "inputResponses": answers}
    response = await client.request("tools/call", params)
    return response.get("result") or response["error"]


async def test_another_worker_passes_an_answer_on_and_after_a_kill_takes_over(url, redis, tmp_path):
    code = """
        import asyncio, random, time
        token, order = [random.random(), time.time()], []
        async def slowly(amount, seconds):
            order.append(await charge(amount=amount, seconds=seconds))
        await asyncio.gather(slowly(1, 0.1), slowly(2, 0))
        first = await ask(about="same")
        second, _ = await asyncio.gather(ask(about="same"), charge(amount=3, seconds=0.1))
        await charge(amount=order[0] * 10)
        [first, second, order, await ask(about=str(token))]
    """
    ledger, audit = tmp_path / "ledger", tmp_path / "audit.jsonl"
    environment = {"REDIS": redis.url, "AUDIT": str(audit)}
    one, two = (Worker(url, ledger, "tests/code_mode/app.py:from_environment", **environment) for _ in range(2))
    try:
        await asyncio.gather(one.start(), two.start())
        async with wire(one.url, STATELESS) as first, wire(two.url, STATELESS) as second:
            asked = await send(second, code, await send(first, code), "A")
            await one.stop()
            result = await send(second, code, await send(second, code, asked, "B"), "C")
    finally:
        await asyncio.gather(one.stop(), two.stop())
    assert result["structuredContent"]["result"] == ["A", "B", [2, 1], "C"]
    assert "call 4, of ask, waited for an answer" in result["content"][1]["text"]
    effects = Counter(ledger.read_text().splitlines())
    assert [effects[f"charge {amount}"] for amount in (1, 2, 3, 20)] == [1, 1, 1, 1]
    assert (effects["ask same"], effects["reserve same"]) == (3, 2)  # only the call that was asking began again
    async with running(make(url, [].append, Audit(audit))):
        lines = [json.loads(line) for line in audit.read_text().splitlines()]
    assert [line["outcome"] for line in lines if (line["event"], line["name"]) == ("call", "run_code")] == ["ok"]


async def test_what_becomes_of_each_unfinished_call_at_a_restart(url, tmp_path):
    code = """
        import asyncio, random, time
        async def tried(call):
            try:
                return await call
            except RuntimeError as error:
                return str(error)
        token = str([random.random(), time.time()])
        slow = [charge(amount=1, seconds=600), charge(amount=2, seconds=2.3)]
        await asyncio.gather(*map(tried, [order(), ask_once(about="x"), *slow, ask(about=token)]))
    """
    effects, audit = [], tmp_path / "audit.jsonl"

    def is_stored():
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as database:
            return database.execute("SELECT 1 FROM workflow_status WHERE workflow_uuid LIKE '%.1.timer'").fetchall()

    async with running(make(url, effects.append, Audit(audit))) as client:
        asked = await send(client, code)
        assert len(asked.get("inputRequests", ())) == 3, asked
        await eventually(is_stored)  # the fourth call ends while the program waits, in a round of its own
    async with running(make(url, effects.append, Audit(audit))) as client:
        ordered, not_idempotent, in_flight, finished, _ = (await send(client, code, asked, "A"))["structuredContent"][
            "result"
        ]
    assert (ordered, finished) == ("A", 2)
    assert "It was not run again" in not_idempotent
    assert "It was not run again" in in_flight
    repeated = [effect for effect, count in Counter(effects).items() if count > 1]
    assert sorted(each[:5] for each in repeated) == ["ask [", "ask o"]
    lines = [json.loads(line) for line in audit.read_text().splitlines()]
    assert sum(line["name"] == "charge" and line["outcome"] == "ok" for line in lines) == 2


async def test_a_cancelled_program_lists_its_calls(url):
    code = "await charge(amount=5)\nawait ask(about='a')"
    async with running(make(url, [].append)) as client:
        asked = await send(client, code)
        await command("cancel", asked["requestState"], "--database", url)
        error = await send(client, code, asked, "A")
    assert "cancelled by the operator" in error["message"]
    assert "1. charge(amount=5) -> 5" in error["message"]


FROZEN = """\
import asyncio, random, time
seen = [random.randrange(10**9), time.time(), await asyncio.gather(charge(amount=1), charge(amount=2))]
seen + [await ask(about="frozen")]
"""
HANDLE = {"duplex-mcp/durableHandle": "durable1." + "3" * 32}


async def test_a_program_stored_in_format_1_goes_on(url):
    sample, effects = json.loads((Path(__file__).parent / "format_1.json").read_text()), []
    async with running(make(url, [].append, task_timeout=2e9)) as client:
        asked = await send(client, FROZEN, _meta=HANDLE)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as database, database:
        inputs, where = {"positionalArgs": [sample["start"]], "namedArgs": {}}, "WHERE workflow_uuid LIKE '%.0'"
        database.execute(f"UPDATE workflow_input SET inputs = ? {where}", [json.dumps(inputs)])
        database.execute(f"UPDATE workflow_output SET output = ? {where}", [json.dumps(sample["end"])])
    async with running(make(url, effects.append, task_timeout=2e9)) as client:
        result = await send(client, FROZEN, {**asked, "inputRequests": sample["end"]["questions"]}, "A")
    assert result["structuredContent"]["result"] == [*sample["seen"], "A"]
    assert effects == ["ask frozen"]
