"""Probes, metrics and logs of `duplex-mcp run` and `gateway`, in real processes."""

import asyncio
import json
import logging
import signal
import subprocess
import sys

from duplex_mcp import Client
from duplex_mcp.logs import JSONFormatter, TextFormatter
from tests.operations.test_monitoring import OPERATOR, fetch, series
from tests.support.redis import RedisServer
from tests.support.serving import CLI, file_serving, process_serving

FORGED = "x\n2026-01-01 00:00:00,000 ERROR duplex_mcp: forged\x1b[2J\u2028"

SERVER = """
import logging, os, sys
from duplex_mcp import Server

server = Server("noisy")

@server.tool
def say(text: str) -> int:
    logging.getLogger("app").info("said %s", text)
    if "--stdio" in sys.argv:
        print("from the child", file=sys.stderr, flush=True)
    return os.getpid()
"""

APPLICATION = (
    SERVER
    + """
from litestar import Litestar, get
from duplex_mcp.litestar import MCPPlugin

@get(["/readyz", "/metrics", "/links/{secret:str}"])
async def own() -> str:
    return "mine"

app = Litestar([own], plugins=[MCPPlugin(server)], allowed_hosts=["127.0.0.1", "127.0.0.1:" + os.environ["PORT"]])
"""
)


async def test_every_scrape_counts_all_workers_and_the_log_is_json(tmp_path):
    (file := tmp_path / "noisy.py").write_text(SERVER)
    options = ("--workers", "2", "--log-format", "json", "--log-level", "INFO", "--access-log", "--drain-delay", "1")
    env = {"DUPLEX_MCP_METRICS_TOKEN": OPERATOR}
    with (
        RedisServer() as redis,
        (log := tmp_path / "log").open("w") as out,
        file_serving(file, *options, "--backend", redis.url, env=env, stdout=out, stderr=out) as process,
    ):
        base = process.url
        async with asyncio.timeout(60):
            while len(workers := await series(base, "duplex_mcp_calls", "worker")) < 2:
                await asyncio.sleep(0.05)
        calls = dict.fromkeys(workers, 0)
        async with asyncio.timeout(60):
            while not all(calls.values()):
                async with Client(f"{base}/mcp?key=hunter2") as client:
                    calls[((await client.call_tool("say", {"text": FORGED})).content[0].text,)] += 1
        for _ in range(5):
            counts = await series(base, "mcp_server_operation_duration_seconds_count", "gen_ai_tool_name", "worker")
            assert {key[1:]: count for key, count in counts.items() if key[0] == "say"} == calls

        process.send_signal(signal.SIGTERM)
        async with asyncio.timeout(10):
            while (await fetch(f"{base}/readyz"))[0] != 503:
                pass
        async with Client(f"{base}/mcp") as client:  # new calls are still taken during the delay
            await client.call_tool("say", {"text": "late"})
        assert await asyncio.to_thread(process.wait) == 0

    assert "hunter2" not in log.read_text() and OPERATOR not in log.read_text()
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [each["message"] for each in records].count(f"said {FORGED}") == sum(calls.values())
    access = next(each for each in records if each.get("name") == "say")
    expected = {"client": "127.0.0.1", "method": "POST", "path": "/mcp", "status": 200, "mcp_method": "tools/call"}
    assert access.items() >= expected.items()


async def test_an_application_keeps_its_own_paths_and_gains_the_others(tmp_path, unused_tcp_port):
    (file := tmp_path / "site_app.py").write_text(APPLICATION)
    options = ("--access-log", "--log-format", "text", "--root-path", "/tools", "--drain-delay", "1")
    env = {"PORT": str(unused_tcp_port)}
    with file_serving(file, *options, port=unused_tcp_port, env=env, stderr=subprocess.PIPE, text=True) as process:
        base = process.url
        assert await fetch(f"{base}/healthz", Host="10.1.2.3:8000") == (200, {"status": "ok"})
        assert await fetch(f"{base}/readyz", Host="10.1.2.3:8000") == (200, {"status": "ok"})
        for path in ("/readyz", "/metrics", "/links/hunter2"):
            assert await fetch(base + path) == (200, "mine")
        assert (await fetch(f"{base}/a%0Astatus=200%20%1B"))[0] == 404
        process.send_signal(signal.SIGTERM)
        async with asyncio.timeout(10):
            while await fetch(f"{base}/readyz") != (503, {"status": "draining"}):
                pass
        log = (await asyncio.to_thread(process.communicate))[1]
    assert "hunter2" not in log and "/links/{secret}" in log
    assert r"path='/tools/a\nstatus=200 \x1b' status=404" in log


async def test_a_gateways_owner_reads_its_metrics_and_its_upstreams_lines_are_records(tmp_path):
    (file := tmp_path / "noisy.py").write_text(SERVER)
    entry = {"command": sys.executable, "args": [*CLI[1:], "run", "--stdio", str(file)]}
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"noisy": entry}}))
    command = (*CLI, "gateway", config, "--port", "{port}", "--log-format", "json", "--access-log")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with process_serving(*command, env={"DUPLEX_MCP_TOKEN": OPERATOR}, **pipes) as process:
        base = process.url
        async with Client(f"{base}/mcp", auth=OPERATOR) as client:
            await client.call_tool("noisy_say", {"text": "hi"})
        assert (await fetch(f"{base}/metrics"))[0] == (await fetch(f"{base}/status"))[0] == 401
        assert (await series(base, "mcp_server_operation_duration_seconds_count", "gen_ai_tool_name"))[
            "noisy_say",
        ] == 1
        assert await fetch(f"{base}/status", OPERATOR) == (200, {"upstreams": [{"name": "noisy", "status": "up"}]})
        process.terminate()
        log = (await asyncio.to_thread(process.communicate))[0]
    records = [json.loads(line) for line in log.splitlines()]
    assert OPERATOR not in log
    assert [each["message"] for each in records if each.get("upstream")] == ["noisy: from the child"]
    assert [each["user"] for each in records if each.get("name") == "noisy_say"] == ["owner"]


def test_a_message_or_an_exception_cannot_pass_for_another_record():
    error = ValueError(FORGED)
    record = logging.LogRecord("app", logging.ERROR, "", 0, "%s", (FORGED,), (ValueError, error, None))
    record.fields = {"level": "debug", "ratio": float("nan"), "size": 3}
    first, *rest = TextFormatter().format(record).splitlines()
    assert first.endswith("ERROR app: x") and all(line.startswith("  ") and line.isprintable() for line in rest)
    entry = json.loads(line := JSONFormatter().format(record))
    assert line.isprintable() and FORGED in entry["exception"]
    assert (entry["message"], entry["level"], entry["ratio"], entry["size"]) == (FORGED, "error", "nan", 3)
