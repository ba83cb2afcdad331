import asyncio
import json
import os
import signal
import socket
import subprocess
import sys

import aiohttp
import pytest

from duplex_mcp import Client, MCPError
from tests.cli.running import DEPLOY, WORKSHOP, cli, error_of, read_until, running
from tests.support.redis import RedisServer

HEAD = "from duplex_mcp import Server\nserver = Server('s')\n"
WARNS = """
import contextlib, logging
from duplex_mcp import Server

@contextlib.asynccontextmanager
async def lifespan(server):
    logging.getLogger("duplex_mcp").warning("low on ink")
    yield

server = Server("s", lifespan=lifespan)
"""


@pytest.fixture(scope="module")
def redis_url():
    with RedisServer() as redis:
        yield redis.url


async def start_slow_call(client, seconds):
    started = asyncio.Event()
    call = asyncio.create_task(client.call_tool("slow", {"seconds": seconds}, on_progress=lambda _: started.set()))
    await started.wait()
    return call


async def test_the_snippet_leads_to_the_server_and_the_log_has_tracebacks_only():
    with running(WORKSHOP, "--allow-origin", "https://app.example", "--root-path", "tools/") as process:
        url = json.loads(process.banner.splitlines()[-1])["mcpServers"]["workshop"]["url"]
        async with Client(url) as client:
            assert (await client.call_tool("crash")).is_error
        async with aiohttp.ClientSession() as http:
            sse = url.replace("/mcp", "/sse")
            assert sse in process.banner
            async with http.get(sse, headers={"Origin": "https://app.example"}) as response:
                assert "Server" not in response.headers
                await response.content.readuntil(b"data: /tools/message?")
            async with http.get(sse, headers={"Origin": "https://other.example"}) as response:
                assert response.status == 403
        process.terminate()
        output, log = process.communicate()
    assert "RuntimeError: the real cause" in log
    assert "POST" not in output + log


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl+C"])
async def test_a_signal_drains_and_exits_quietly(how, workers, request):
    options = ["--workers", "2", "--backend", request.getfixturevalue("redis_url")] if workers > 1 else []
    with running(WORKSHOP, *options) as process:
        async with Client(process.url, revision="2025-11-25") as client:
            call = await start_slow_call(client, 0.7)
            if how == "SIGTERM":
                process.terminate()
            else:
                os.killpg(process.pid, signal.SIGINT)
            assert (await call).content[0].text == "finished"
            _, log = await asyncio.to_thread(process.communicate)
    assert (process.returncode, log) == (0, "")


STOPPED_AT_START = """
import asyncio, contextlib, signal
from duplex_mcp import Server
from duplex_mcp.litestar import MCPPlugin
from litestar import Litestar

@contextlib.asynccontextmanager
async def database(app):
    try:
        yield
    finally:
        print("database closed")

@contextlib.asynccontextmanager
async def lifespan(server):
    try:
        signal.raise_signal(signal.SIGTERM)
        await asyncio.Event().wait()
        yield
    finally:
        await asyncio.sleep(0.01)
        print("server stopped")

app = Litestar(lifespan=[database], plugins=[MCPPlugin(Server("s", lifespan=lifespan))])
"""


def test_a_signal_during_the_start_undoes_it_in_order_and_quietly(tmp_path):
    (file := tmp_path / "slow.py").write_text(STOPPED_AT_START)
    done = cli("run", file, "--port", "0")
    assert (done.returncode, done.stdout, done.stderr) == (0, "server stopped\ndatabase closed\n", "")


STOPPED_AT_STDIO_START = """
import asyncio, contextlib, signal
from duplex_mcp import Server

@contextlib.asynccontextmanager
async def outer(server):
    try:
        yield
    finally:
        print("outer closed")

@contextlib.asynccontextmanager
async def inner(server):
    try:
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)
        await asyncio.Event().wait()
        yield
    finally:
        await asyncio.sleep(0.01)
        print("inner closed")

server = Server("s", lifespan=outer)
server.include(Server("inner", lifespan=inner))
"""


def test_sigterm_during_a_start_on_stdio_undoes_it_in_order(tmp_path):
    (file := tmp_path / "slow.py").write_text(STOPPED_AT_STDIO_START)
    done = cli("run", file, "--stdio")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "inner closed\nouter closed\n")


async def test_a_second_interrupt_does_not_wait():
    with running(WORKSHOP) as process:
        async with Client(process.url) as client:
            call = await start_slow_call(client, 100)
            for _ in range(2):
                process.send_signal(signal.SIGINT)
                await asyncio.sleep(0.2)  # two signals that are pending together count as one
            with pytest.raises(MCPError, match="shut down"):
                await asyncio.wait_for(call, 15)
        _, log = process.communicate()
    assert (process.returncode, log) == (0, "")


async def test_a_dead_worker_is_replaced_and_workers_end_with_their_parent(redis_url):
    with running(WORKSHOP, "--workers", "2", "--backend", redis_url) as process:
        async with Client(process.url) as client:
            victim = (await client.call_tool("pid")).structured_content["result"]
        os.kill(victim, signal.SIGKILL)
        read_until(process.stderr, f"Worker {victim} ended")
        async with Client(process.url) as client:
            assert (await client.call_tool("pid")).structured_content["result"] != victim
        process.kill()
        process.communicate(timeout=60)  # the pipes close once no worker holds them


async def test_reload_survives_a_broken_edit(tmp_path):
    async def tools():
        async with Client(process.url) as client:
            return [tool.name async for tool in client.iter_tools()]

    file = tmp_path / "app.py"
    file.write_text(HEAD + "@server.tool\ndef one(): ...")
    with running(file, "--reload") as process:
        assert await tools() == ["one"]
        file.write_text("def (")
        assert "SyntaxError" in read_until(process.stderr, "Waiting for a change")
        file.write_text(HEAD + "@server.tool\ndef two(): ...")
        assert await tools() == ["two"]
        process.terminate()
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (None, [], "No such file"),
        ("", [], "has no duplex_mcp.Server"),
        (HEAD + "other = Server('o')", [], "app.py:server, "),
        (HEAD + "@server.tool\ndef bad(*words): ...", [], "'bad'"),
        (HEAD + "class C: ...\n@server.tool\ndef bad(c: C): ...", [], "'bad'"),
        (HEAD, ["--workers", "2"], "add --backend redis://"),
        (HEAD, ["--backend", "postgres://db"], "--backend"),
        (HEAD, ["--allow-origin", "app.example"], "--allow-origin takes origins like"),
        (HEAD, ["--stdio"], "--port is for HTTP"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, source, options, cause):
    if source is not None:
        (tmp_path / "app.py").write_text(source)
    assert cause in error_of(cli("run", tmp_path / "app.py", "--port", "0", *options))


@pytest.mark.parametrize("options", [["--port", "0"], ["--port", "0", "--workers", "2"], ["--stdio"]])
def test_unreachable_redis(options):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        line = error_of(cli("run", DEPLOY, "--backend", url, *options))
    assert "Cannot use Redis" in line
    assert "hunter2" not in line


def test_a_warning_at_start_up_is_shown(tmp_path):
    (tmp_path / "app.py").write_text(WARNS)
    assert "low on ink" in cli("run", tmp_path / "app.py", "--stdio").stderr


def test_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"Port {port} is already in use" in error_of(cli("run", DEPLOY, "--port", port))


def test_an_exception_in_the_file_shows_its_own_frames(tmp_path):
    (tmp_path / "app.py").write_text("1 / 0")
    done = cli("run", tmp_path / "app.py", "--stdio")
    assert done.returncode == 1
    assert done.stderr.count('File "') == 1
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")


def test_stdio_prints_only_the_protocol_and_imports_little(tmp_path):
    (tmp_path / "app.py").write_text(HEAD + "chosen = Server('chosen')\nprint('noise')")
    params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params})
    command = [sys.executable, "-X", "importtime", "-m", "duplex_mcp", "run", "app.py:chosen", "--stdio"]
    done = subprocess.run(command, input=request, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert json.loads(done.stdout)["result"]["serverInfo"]["name"] == "chosen"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"litestar", "uvicorn", "aiohttp", "rich"}
