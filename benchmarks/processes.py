"""Starting the contenders, and reading what they use."""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from benchmarks.answers import BenchmarkError
from benchmarks.wire import HOST

ROOT = Path(__file__).parents[1]
SERVERS = ROOT / "benchmarks" / "servers"
OURS, FLOOR = "duplex-mcp", "floor"
PEERS = ("mcp", "fastmcp", "litestar-mcp")
CONTENDERS = (OURS, *PEERS, FLOOR)

_MODULES = dict(zip(CONTENDERS, ("ours", "official", "fast", "lite", "floor"), strict=True))
_RUN = (str(Path(sys.executable).with_name("duplex-mcp")), "run")
_ENVIRONMENT = {
    "PYTHONDONTWRITEBYTECODE": "",  # so that the warm-up leaves bytecode for everyone
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_TELEMETRY_MODE": "off",
    "FASTMCP_LOG_LEVEL": "WARNING",
    "NO_PROXY": HOST,
    "no_proxy": HOST,
}


@dataclass(frozen=True)
class Service:
    """A process that listens on loopback."""

    process: psutil.Process
    port: int

    def cpu_seconds(self) -> float:
        """User and system time, with its children's, ended or not. A process's clock is finer than /proc's ticks."""
        family = [self.process, *self.process.children(recursive=True)]
        running = sum(time.clock_gettime(~member.pid << 3 | 2) for member in family)  # clock_getcpuclockid(pid)
        times = self.process.cpu_times()
        return running + times.children_user + times.children_system

    def resident_bytes(self) -> int:
        return self.process.memory_info().rss


@asynccontextmanager
async def spawned(*command: str, stdout: int = PIPE, **environment: str) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=PIPE,
        stdout=stdout,
        cwd=ROOT,
        env=os.environ | _ENVIRONMENT | environment,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


@asynccontextmanager
async def _service(*command: str, **environment: str) -> AsyncIterator[Service]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    async with spawned(*command, "--port", str(port), stdout=DEVNULL, **environment) as process:
        while not _is_listening(port):
            if process.returncode is not None:
                raise BenchmarkError(f"{' '.join(command)} exited with status {process.returncode}")
            await asyncio.sleep(0.02)
        yield Service(psutil.Process(process.pid), port)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def serve_ours(*options: str, file: str = "ours.py", **environment: str) -> AbstractAsyncContextManager[Service]:
    return _service(*_RUN, str(SERVERS / file), *options, **environment)


def serve(contender: str, *, variant: str = "", **environment: str) -> AbstractAsyncContextManager[Service]:
    if contender == OURS:
        return serve_ours(file=f"ours{variant}.py", **environment)
    module = f"{_MODULES[contender]}{variant}"
    return _service(sys.executable, str(SERVERS / "peer.py"), module, "--host", HOST, **environment)


def serve_under_uvicorn() -> AbstractAsyncContextManager[Service]:
    """Our server under uvicorn's own command, with none of the settings of `duplex-mcp run` but a quiet log."""
    quiet = ("--no-access-log", "--log-level", "warning")
    return _service(sys.executable, "-m", "uvicorn", "--app-dir", str(SERVERS), "ours_uvicorn:app", *quiet)


def serve_go() -> AbstractAsyncContextManager[Service]:
    if not shutil.which("toolbox-server"):
        raise BenchmarkError("toolbox-server is not on PATH: uv tool install toolbox-server==1.15.0")
    options = ("--disable-version-check", "--disable-reload", "--log-level", "ERROR", "--address", HOST)
    return _service("toolbox-server", "--config", str(SERVERS / "toolbox.yaml"), *options)


def serve_rust_gateway(upstream: str) -> AbstractAsyncContextManager[Service]:
    if not (python := os.environ.get("KURD_PYTHON")):
        raise BenchmarkError("KURD_PYTHON must name the Python of an environment that has kurd==0.7.0")
    return _service(python, str(SERVERS / "rust_gateway.py"), BENCH_UPSTREAM=upstream)


@asynccontextmanager
async def serve_gateway_command(upstream: str, token: str) -> AsyncIterator[Service]:
    """`duplex-mcp gateway` with its defaults, and one upstream under the key `up`."""
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "mcp.json")).write_text(json.dumps({"mcpServers": {"up": {"url": upstream}}}))
        async with _service(sys.executable, "-m", "duplex_mcp", "gateway", str(config), DUPLEX_MCP_TOKEN=token) as each:
            yield each


def serve_redis() -> AbstractAsyncContextManager[Service]:
    if not shutil.which("redis-server"):
        raise BenchmarkError("redis-server is not on PATH")
    return _service("redis-server", "--bind", HOST, "--save", "")


def stdio_command(contender: str) -> tuple[str, ...]:
    if contender == OURS:
        return (*_RUN, str(SERVERS / "ours.py"), "--stdio")
    return sys.executable, str(SERVERS / ("floor_stdio.py" if contender == FLOOR else f"{_MODULES[contender]}.py"))
