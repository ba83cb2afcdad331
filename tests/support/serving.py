"""Real servers on loopback ports: in this event loop, or as a process."""

import asyncio
import itertools
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn

from duplex_mcp import Server
from duplex_mcp.litestar import MCPPlugin, create_app
from tests.support.needs import ROOT

CLI = [sys.executable, "-m", "duplex_mcp"]

# Below the ports that the system hands out, and each of pytest's workers has its own.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(12_000 + _WORKER, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
_turns = itertools.count(secrets.randbelow(len(_PORTS)))


class _Uvicorn(uvicorn.Server):
    def __init__(self, config):
        super().__init__(config)
        self.ready = asyncio.Event()

    async def startup(self, sockets=None):
        try:
            await super().startup(sockets)
        except SystemExit:  # uvicorn's way to report a failed lifespan
            self.should_exit = True
        self.ready.set()

    async def main_loop(self):
        await self.stop.wait()


@asynccontextmanager
async def serving(app, *, port=0, **config):
    """Serve a Server or an ASGI app under uvicorn, and yield its base URL (with no path)."""
    app = create_app(app) if isinstance(app, Server) else app
    host = _Uvicorn(uvicorn.Config(app, port=port, log_config=None, timeout_graceful_shutdown=1, **config))
    host.stop = asyncio.Event()
    task = asyncio.create_task(host.serve())
    await host.ready.wait()
    assert host.started, "the application did not start"
    try:
        yield f"http://127.0.0.1:{host.servers[0].sockets[0].getsockname()[1]}"
    finally:
        for plugin in getattr(app, "plugins", ()):
            if isinstance(plugin, MCPPlugin):
                await plugin.close_gracefully(grace=0)
        host.stop.set()
        await task


def free_port():
    """A port that nothing else takes while its server starts, or is down."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", _PORTS[next(_turns) % len(_PORTS)])) as probe:
            return probe.getsockname()[1]


@contextmanager
def process_serving(*command, port=None, env=None, **popen):
    """Run a command, with "{port}" filled in, until it listens. Yield the process, whose `url` is its base URL."""
    port = port or free_port()
    argv = [str(part).replace("{port}", str(port)) for part in command]
    with subprocess.Popen(argv, cwd=ROOT, env={**os.environ, **(env or {})}, **popen) as process:
        try:
            deadline = time.monotonic() + 60
            while not _listens(port):
                assert process.poll() is None, f"{argv} ended with {process.returncode}"
                assert time.monotonic() < deadline, f"{argv} did not listen"
                time.sleep(0.02)
            process.url = f"http://127.0.0.1:{port}"
            yield process
        finally:
            process.kill()


def file_serving(file, *options, **popen):
    """`duplex-mcp run FILE`, as process_serving."""
    return process_serving(*CLI, "run", file, "--port", "{port}", *options, **popen)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
