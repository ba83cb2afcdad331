"""The audit log: what it holds, what it never holds, and what happens when it cannot be written."""

import asyncio
import json
import os
import resource
import stat
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import pytest
from pydantic import BaseModel, SecretStr

from duplex_mcp import Client, Context, Form, MCPError, Principal, Server, ToolError
from duplex_mcp.auth import BearerAuth
from duplex_mcp.contract import Contract
from duplex_mcp.extensions.audit import Audit
from duplex_mcp_types import ElicitResult
from duplex_mcp_types.tasks import EXTENSION, CreateTaskResult
from tests.support.calls import first_text, refusal, text
from tests.support.serving import serving
from tests.support.waiting import eventually

ANN = Principal("ann", issuer="https://id.example.com", client_id="editor", scopes=frozenset({"mcp"}))
TOKEN = "anns-own-credential"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def summary(path):
    return [" ".join(filter(None, map(line.get, ("event", "name", "outcome", "reason")))) for line in lines(path)]


def accept(request):
    return {}


def audited(path, ran=None, arguments=False, **options):
    server = Server("company", extensions=[Audit(path, arguments=arguments)], **options)
    server.tool(lambda: "done", name="admin", scopes="admin")
    server.tool(lambda: "done", name="hidden", visible=lambda ctx: False)

    @server.tool
    async def work(fail: bool = False) -> str:
        if fail:
            raise ToolError("It failed")
        if ran is not None:
            ran.append(True)
        return "done"

    @server.tool(confirm=True)
    async def wipe(table: str) -> str:
        return await work()

    @server.tool
    async def tidy(ctx: Context) -> str:
        return first_text(await ctx.call_tool("wipe", {"table": "users"}))

    return server


async def verify(token):
    return {TOKEN: ANN, "without-the-scope": Principal("bob")}.get(token)


AUTH = BearerAuth(
    resource="https://mcp.example.com/mcp", authorization_servers=[ANN.issuer], verifier=verify, scopes=["mcp"]
)


async def test_the_format_is_that_of_the_frozen_sample(log):
    async with serving(audited(log, arguments=True, auth=AUTH)) as url, aiohttp.ClientSession() as http:
        assert (await http.post(f"{url}/mcp", json={})).status == 401
        async with Client(f"{url}/mcp", auth=TOKEN, on_elicit=accept) as client:
            await client.call_tool("tidy")
            await refusal(client.call_tool("admin"))
    written, sample = lines(log), lines(Path(__file__).with_name("audit_format_1.jsonl"))
    varies = dict.fromkeys(("time", "duration_ms", "call", "parent"))
    assert [line.keys() for line in written] == [line.keys() for line in sample]
    assert [line | varies for line in written] == [line | varies for line in sample]
    assert written[1]["call"] == written[2]["call"] != written[2]["parent"] == written[3]["call"]
    assert abs((datetime.now(UTC) - datetime.fromisoformat(written[0]["time"])).total_seconds()) < 600
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


async def test_each_call_and_refusal_has_one_line(log, era):
    server, shop = audited(log), Server("shop")
    shop.tool(lambda: "ran", name="new")
    shop.tool(lambda: "ran", name="off")
    server.include(shop, tools={"off": {"enabled": False}}, lock=Contract(definitions={"tool": {}}))
    server.prompt(lambda: "hello", name="greet")
    server.resource("notes://a{?key}")(lambda key="": "text")
    server.method("acme/reindex")(lambda: None)

    @server.use
    async def gate(ctx, call_next):
        if ctx.params.get("name") == "gated":
            raise ToolError("No")
        return await call_next()

    async with Client(
        server, revision=era, principal=ANN, on_elicit=lambda _: ElicitResult(action="decline")
    ) as client:
        await client.list_tools()
        for name, arguments in [("work", {}), ("work", {"fail": True}), ("work", {"x": 1}), ("wipe", {"table": "t"})]:
            await client.call_tool(name, arguments)
        await client.call_tool("gated")
        for name in ("absent\n{}", "hidden", "admin", "new", "off"):
            await refusal(client.call_tool(name))
        await refusal(client.request_raw("tools/call", {"name": 5}))
        await client.get_prompt("greet")
        await client.read_resource("notes://a?key=s3cr3t")
        await client.request_raw("acme/reindex", {})
    assert summary(log) == [
        "call work ok",
        "call work error",
        "refusal work refused arguments",
        "confirmation wipe declined",
        "refusal wipe refused confirmation",
        "refusal gated refused other",
        "refusal absent\n{} refused unknown",
        "refusal hidden refused hidden",
        "refusal admin refused scope",
        "refusal new refused lock",
        "refusal off refused disabled",
        "refusal refused invalid",
        "call greet ok",
        "call notes://a ok",
        "call ok",
    ]
    assert all(line["user"] == "ann" and "arguments" not in line for line in lines(log))


async def test_http_refusals_are_recorded_and_strangers_cannot_fill_the_disk(log, monkeypatch):
    monkeypatch.setattr("duplex_mcp.extensions.audit.STRANGERS_PER_MINUTE", 2)
    async with serving(audited(log, auth=AUTH)) as url, aiohttp.ClientSession() as http:
        stranger, bob = {"Authorization": "Bearer a-wrong-token"}, {"Authorization": "Bearer without-the-scope"}
        for headers in ({"Origin": "https://elsewhere.example"}, *[stranger] * 6, bob):
            await http.post(f"{url}/mcp", json={}, headers=headers)
    first, *strangers, last = lines(log)
    assert (first["status"], first["reason"]) == (403, "forbidden")
    assert len(strangers) < 6 == len(strangers) + sum(line.get("skipped", 0) for line in lines(log))
    assert (last["user"], last["status"], last["reason"]) == ("bob", 403, "scope")
    assert "a-wrong-token" not in log.read_text()


@pytest.mark.parametrize("option", [None, "task", "replay", "durable"])
async def test_a_call_of_several_requests_has_one_line_and_so_has_each_inner_call(option, log, tmp_path):
    server = audited(log, durable=f"sqlite:///{tmp_path}/calls.db" if option == "durable" else None)

    @server.tool(**{option: True} if option else {})
    async def long(ctx: Context) -> str:
        await ctx.call_tool("work")
        await ctx.call_tool("wipe", {"table": "users"})
        await ctx.elicit("And now?", Form())
        return "done"

    async def think(request):
        await asyncio.sleep(0.03)
        return {}

    async with Client(server, on_elicit=think) as client:
        assert await text(client, "long") == "done"
    paused = ["paused long waiting"] if option in ("replay", "durable") else []
    assert summary(log) == ["call work ok", *paused, "confirmation wipe accepted", "call wipe ok", "call long ok"]
    assert {line.get("parent", line["call"]) for line in lines(log)} == {lines(log)[-1]["call"]}
    assert lines(log)[-1]["duration_ms"] >= 50


@pytest.mark.parametrize("options", [{}, {"task": True}, {"task": True, "durable": True}])
async def test_a_cancelled_call_has_its_line(options, log, tmp_path):
    server = audited(log, durable=f"sqlite:///{tmp_path}/calls.db" if "durable" in options else None)
    began = asyncio.Event()

    @server.tool(**options)
    async def wait(ctx: Context) -> None:
        began.set()
        await (ctx.elicit("Well?", Form()) if options else asyncio.Event().wait())

    async with Client(server, on_elicit=accept, tasks=False, capabilities={"extensions": {EXTENSION: {}}}) as client:
        call = asyncio.create_task(client.request("tools/call", {"name": "wait"}, CreateTaskResult))
        await began.wait()
        if options:
            task = {"taskId": (await call).task_id}

            async def is_asking():
                return (await client.request_raw("tasks/get", task))["status"] == "input_required"

            await eventually(is_asking)
            await client.request_raw("tasks/cancel", task)
        else:
            call.cancel()
        await eventually(lambda: "call wait cancelled" in summary(log))
    assert [line for line in summary(log) if "paused" not in line] == ["call wait cancelled"]


class Account(BaseModel):
    name: str
    combination: SecretStr


async def test_arguments_hold_no_credentials(log):
    server, bank = audited(log, arguments=True, auth=AUTH), Server("bank")

    @bank.tool
    def pay(accounts: list[Account], options: dict, note: str, tenant: str) -> str:
        options.clear()
        return "paid"

    @server.tool
    async def program(ctx: Context, code: str) -> str:
        return first_text(await ctx.call_tool("pay", json.loads(code)))

    server.include(bank, tools={"pay": {"arguments": {"tenant": {"value": "fixed-value"}}}})
    note = f"{TOKEN} https://me:hunter2@example.com/?api_key=abc123&page=2 Bearer 0123456789abcdefgh eyJa.eyJb.c"
    options = {"Password": "hunter3", "max_tokens": 5, "headers": {"X-Api-Key": "hunter4"}}
    arguments = {"accounts": [{"name": "main", "combination": "hunter5"}], "options": options, "note": note}
    async with serving(server) as url, Client(f"{url}/mcp", auth=TOKEN) as client:
        assert await text(client, "program", code=json.dumps(arguments)) == "paid"
        await client.call_tool("pay", {**arguments, "tenant": "fixed-value"})
        await refusal(client.call_tool("absent", arguments))
        await client.call_tool("pay", {**arguments, "note": "x" * 100_000})
    assert not [
        each for each in ("hunter", TOKEN, "abc123", "0123456789abc", "eyJ", "fixed-") if each in log.read_text()
    ]
    assert lines(log)[0]["arguments"] == {
        "accounts": [{"name": "main", "combination": "***"}],
        "options": {"Password": "***", "max_tokens": 5, "headers": {"X-Api-Key": "***"}},
        "note": "*** https://***@example.com/?api_key=***&page=2 Bearer *** ***",
    }
    assert lines(log)[-1]["arguments_bytes"] > 100_000


async def test_it_survives_rotation(log, tmp_path):
    rotated = tmp_path / "audit.1"
    async with Client(audited(log)) as client:
        for rotate in (lambda: log.rename(rotated), log.unlink, lambda: os.truncate(log, 0)):
            await client.call_tool("work")
            rotate()
            await client.call_tool("work")
            assert summary(log) == ["call work ok"]
            assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert summary(rotated) == ["call work ok"]


async def test_calls_are_refused_while_it_cannot_be_written(tmp_path, monkeypatch, caplog):
    log, ran = tmp_path / "logs" / "audit.jsonl", []

    async def check_refused():
        before = len(ran)
        assert "cannot write its audit log" in (await refusal(client.call_tool("work"))).message
        assert len(ran) == before

    async with Client(audited(log, ran)) as client:
        await check_refused()
        log.parent.mkdir()
        log.symlink_to("/dev/full")
        await check_refused()
        log.unlink()
        with monkeypatch.context() as patch:
            patch.setattr("duplex_mcp.extensions.audit.file.RESERVE_BYTES", 2**62)
            await check_refused()
        assert await text(client, "work") == "done"
    assert summary(log) == ["refusal work refused audit"] * 3 + ["call work ok"]
    assert caplog.text.count("Calls are refused until") == 1


async def test_a_full_device_refuses_the_very_first_call():
    async with Client(audited("/dev/full", ran := [])) as client:
        await refusal(client.call_tool("work"))
    assert ran == []


async def test_the_line_of_a_call_during_which_the_room_ran_out_is_kept_whole(log):
    server, limits = audited(log), resource.getrlimit(resource.RLIMIT_FSIZE)
    server.tool(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1])), name="fill")
    async with Client(server) as client:
        try:
            await client.call_tool("fill")
            with pytest.raises(MCPError):
                await client.call_tool("work")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await client.call_tool("work")
    assert summary(log) == ["call fill ok", "refusal work refused audit", "call work ok"]


async def test_it_can_be_switched_while_the_server_runs(log, tmp_path):
    server, other = Server("company", extensions=[audit := Audit(None)]), tmp_path / "other.jsonl"
    server.tool(lambda: "done", name="work")
    async with Client(server) as client:
        for path in (None, log, other, None):
            audit.switch(path)
            await client.call_tool("work")
    assert summary(log) == summary(other) == ["call work ok"]


WORKER = """
import asyncio, sys
from duplex_mcp import Client, Server
from duplex_mcp.extensions.audit import Audit

async def work(text: str) -> None: ...

async def main():
    server = Server("worker", extensions=[Audit(sys.argv[1], arguments=True)])
    server.tool(work)
    async with Client(server) as client:
        print(flush=True)
        input()
        for _ in range(100):
            await client.call_tool("work", {"text": "x" * 10_000})

asyncio.run(main())
"""


def test_workers_share_one_file(log):
    command = [sys.executable, "-c", WORKER, log]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.write(b"\n")
    for worker in workers:
        worker.communicate()
    assert summary(log) == ["call work ok"] * 200


KILLED = """
import asyncio, sys
from duplex_mcp import Client, Context, Principal, Server
from duplex_mcp.extensions.audit import Audit

async def serve(path):
    server, waiting = Server("company", extensions=[Audit(path, arguments=True)]), asyncio.Semaphore(0)
    server.tool(lambda: "done", name="work")

    async def wait(*_):
        waiting.release()
        await asyncio.Event().wait()

    @server.tool(task=True)
    async def pay(password: str, note: str) -> None:
        await wait()

    @server.tool(confirm=True)
    async def wipe() -> None: ...

    @server.tool
    async def program(ctx: Context, code: str) -> None:
        await ctx.call_tool("work")
        await ctx.call_tool("pay", {"password": code.split()[1], "note": "x" * 10_000})

    async with Client(server, principal=Principal("ann"), on_elicit=wait) as client:
        calls = [("program", {"code": "pay hunter2"}), ("wipe", {}), ("pay", {"password": "hunter3", "note": ""})]
        running = []
        for each in calls:
            running.append(asyncio.create_task(client.call_tool(*each)))
            await waiting.acquire()
        print(flush=True)
        await asyncio.Event().wait()

async def main():
    await asyncio.gather(*map(serve, sys.argv[1:]))

asyncio.run(main())
"""


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


async def start_and_stop(path):
    async with Client(audited(path)):
        pass


async def test_the_calls_of_a_killed_process_are_recorded_once(log, tmp_path, temporary):
    linked, link = tmp_path / "linked.jsonl", temporary / "link.jsonl"
    link.symlink_to(linked)
    reader, writer = os.pipe()
    paths = [log, link, f"/dev/fd/{writer}"]
    with subprocess.Popen([sys.executable, "-c", KILLED, *paths], stdout=subprocess.PIPE, pass_fds=[writer]) as process:
        try:
            for _ in paths:
                assert process.stdout.readline()
            for path in paths:
                await start_and_stop(path)
            assert summary(log) == summary(linked) == ["call work ok"]
            assert {stat.S_IMODE(each.stat().st_mode) for each in (*tmp_path.iterdir(), *temporary.iterdir())} == {
                0o600
            }
        finally:
            process.kill()
    log.rename(rotated := tmp_path / "audit.1")
    link.unlink()  # as in a new container, only the folder of the file itself is left
    for path in [log, linked, paths[2]] * 2:
        await start_and_stop(path)
    os.close(writer)
    with open(reader) as pipe:
        piped = [json.loads(line) for line in pipe]
    for work, *lost in (lines(rotated) + lines(log), lines(linked), piped):
        assert {(each["event"], each["user"], each["outcome"]) for each in lost} == {("call", "ann", "unknown")}
        task, inner, program, wipe = sorted(lost, key=lambda each: (each["name"], "parent" in each))
        assert (task["name"], task["arguments"]) == ("pay", {"password": "***", "note": ""})
        assert (program["arguments"], wipe["name"]) == ({"code": "pay ***"}, "wipe")
        assert work["parent"] == inner["parent"] == program["call"]
    assert {*tmp_path.iterdir(), *temporary.iterdir()} == {log, rotated, linked}


DYING = """
import asyncio, os, signal, sys
from duplex_mcp import Client, Context, Server
from duplex_mcp.extensions.audit import Audit

def write_and_die(file, data, write=os.write):
    written = write(file, data)
    if b'"outcome"' in data:
        os.kill(os.getpid(), signal.SIGKILL)
    return written

async def nest(ctx: Context, depth: int) -> None:
    if depth:
        await ctx.call_tool("nest", {"depth": depth - 1})

async def main():
    server = Server("company", extensions=[Audit(sys.argv[1])])
    server.tool(nest)
    async with Client(server) as client:
        await client.call_tool("nest", {"depth": 2})

os.write = write_and_die
for _ in range(2):  # the first dies just after a call's line, and the second after the first line that it recovers
    if not os.fork():
        asyncio.run(main())
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
"""


async def test_a_kill_just_after_a_line_is_written_does_not_double_it(log, tmp_path):
    subprocess.run([sys.executable, "-c", DYING, log], check=True)
    assert summary(log) == ["call nest ok", "call nest unknown"]
    await start_and_stop(log)
    assert summary(log) == ["call nest ok", "call nest unknown", "call nest unknown"]
    assert len({line["call"] for line in lines(log)}) == 3
    assert [*tmp_path.iterdir()] == [log]


async def test_whoever_may_write_the_log_may_take_over_its_running_calls(log, tmp_path):
    log.touch()
    log.chmod(0o664)
    if os.geteuid() == 0:
        os.chown(log, 4001, 4002)
    async with Client(audited(log)):
        found = [each.stat() for each in tmp_path.glob(".audit.jsonl.*")]
    expected = (log.stat().st_uid, log.stat().st_gid, 0o660)
    assert [(each.st_uid, each.st_gid, stat.S_IMODE(each.st_mode)) for each in found] == [expected] * 2


async def test_the_frozen_sample_of_running_calls_is_read(log, tmp_path):
    left = tmp_path / ".audit.jsonl.0123456789abcdef.running-v1"
    left.write_bytes(Path(__file__).with_name("audit_running_1.bin").read_bytes())
    await start_and_stop(log)
    assert summary(log) == ["call refund unknown", "call greet unknown"]
    assert [*tmp_path.iterdir()] == [log]


async def test_a_running_call_keeps_its_record_through_a_switch_and_a_removal(log, tmp_path, monkeypatch):
    monkeypatch.setattr("duplex_mcp.extensions.audit.running.CHECK_SECONDS", 0)
    server, other = Server("company", extensions=[audit := Audit(log)]), tmp_path / "other"
    server.tool(lambda: "done", name="work")

    @server.tool
    async def long(ctx: Context, switches: bool = True) -> None:
        if not switches:
            return
        audit.switch(other)
        for each in tmp_path.glob(".other.*"):
            each.unlink()
        await ctx.call_tool("work")
        (kept,) = tmp_path.glob("*.running-v1")
        assert json.loads(kept.read_bytes().partition(b"\x1e")[2].strip(b"\0"))["name"] == "long"
        audit.switch(None)

    async with Client(server) as client:
        await client.call_tool("long", {"switches": False})  # a tool's later calls begin with no id
        assert not (await client.call_tool("long")).is_error
    assert lines(other)[0]["parent"] == lines(other)[1]["call"]
    assert summary(other) == ["call work ok", "call long unknown"]
    assert {*tmp_path.iterdir()} == {log, other}


async def test_it_does_not_start_where_running_calls_would_be_lost(log, tmp_path):
    with pytest.raises(ValueError, match="in a folder where files can be made"):
        await start_and_stop(tmp_path / ("n" * 250))  # no file with a longer name can be made beside it
    (tmp_path / ".audit.jsonl.0123456789abcdef.running-v1").mkdir()  # not even root can read it
    with pytest.raises(ValueError, match="cannot be taken over"):
        await start_and_stop(log)


async def test_calls_are_refused_while_running_ones_cannot_be_kept(log, tmp_path):
    server, crowded = Server("company", extensions=[audit := Audit(None)]), tmp_path / ("n" * 250)
    server.tool(lambda: "done", name="work")
    async with Client(server) as client:
        audit.switch(crowded)
        await refusal(client.call_tool("work"))
        audit.switch(log)
        await client.call_tool("work")
    assert summary(crowded) + summary(log) == ["refusal work refused audit", "call work ok"]


async def test_the_file_of_running_calls_does_not_grow_with_their_number(log, tmp_path, monkeypatch):
    async with Client(audited(log, arguments=True)) as client:
        (kept,) = tmp_path.glob("*.running-v1")
        for _ in range(20):
            await client.call_tool("work")
        assert kept.stat().st_size <= 1024 and not any(kept.read_bytes())
        monkeypatch.setattr("duplex_mcp.extensions.audit.running.MAX_IDLE_BYTES", 100)
        await client.call_tool("work")
        assert kept.stat().st_size == 0
