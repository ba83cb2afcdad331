"""A plugin at run time: the worker that it keeps running, its open HTTP requests, and the clock that times them."""

import asyncio
import hashlib
import ipaddress
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from litestar.types import Scope

from duplex_mcp.litestar.auth import Users
from duplex_mcp.litestar.exchange import HTTPExchange
from duplex_mcp.litestar.shutdown import Interception, cut_stalled_connections, listening_addresses
from duplex_mcp.litestar.streamable import METHOD
from duplex_mcp.openapi.asgi import started_for_tools
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.server.runtime.call import shutting_down
from duplex_mcp.server.runtime.revocations import RIGHTS_CHANGED
from duplex_mcp.server.runtime.worker import Runner, Worker
from duplex_mcp_types.method_names import SUBSCRIPTIONS_LISTEN

if sys.platform != "win32":
    import fcntl


class Siblings:
    """Tells whether the ASGI host runs other workers of this server, which ASGI itself does not say.

    Workers have one parent and one port. Each holds a shared lock on a file that is named after those, so one that can
    make its lock exclusive is alone. The system drops the lock of a process that dies.
    """

    def __init__(self, server_name: str, address: tuple[str, int | None] | None) -> None:
        self._file: int | None = None
        if sys.platform == "win32" or not (place := _place_of(address)):
            return
        name = hashlib.sha256(ascii((os.getuid(), os.getppid(), place, server_name)).encode()).hexdigest()[:32]
        with suppress(OSError):  # with no folder to write in, other workers go unnoticed
            self._path = Path(tempfile.gettempdir(), f"duplex-mcp-{name}.lock")
            while self._file is None:
                self._file = _shared_lock(self._path)

    def exist(self) -> bool:
        if sys.platform == "win32" or self._file is None:
            return False
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        fcntl.lockf(self._file, fcntl.LOCK_SH)
        return False

    def leave(self) -> None:
        if sys.platform == "win32" or self._file is None:
            return
        file, self._file = self._file, None
        with suppress(OSError):  # the last one removes the file
            fcntl.lockf(file, fcntl.LOCK_UN)
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._path.unlink()
        os.close(file)


def _place_of(address: tuple[str, int | None] | None) -> str | None:
    """The port, or the path of a Unix socket. None for the made-up address of a client that calls in process."""
    host, port = address or ("", None)
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host if "/" in host or host.endswith(".sock") else None
    return str(port) if port else None


def _shared_lock(path: Path) -> int | None:
    """Open the file and take a shared lock on it. None if another worker removed the file meanwhile."""
    assert sys.platform != "win32"
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if os.fstat(file).st_uid != os.getuid():
            raise PermissionError(path)
        fcntl.lockf(file, fcntl.LOCK_SH)  # an exclusive lock lasts only from one system call to the next
        if os.fstat(file).st_nlink:
            return file
    except OSError:
        os.close(file)
        raise
    os.close(file)
    return None


FLUSH_SECONDS = 3.0  # at a shutdown, for clients to take their last messages


class Service:
    """What one plugin runs: the worker, and the clock for its HTTP exchanges."""

    def __init__(self, runner: Runner, around_run: Callable[[], AbstractContextManager[None]]) -> None:
        self._around_run = around_run
        self._runner = runner
        self.limits = runner.state.limits
        self.exchanges: set[HTTPExchange] = set()
        self._worker: Worker | None = None
        self._serving: Worker | None = None  # the worker, once a request has come
        self._run: asyncio.Task[None] | None = None
        self._closed = False
        self._siblings: Siblings | None = None
        self._interception: Interception | None = None
        self.users = Users()
        self.drain_delay = 0.0
        """Seconds for which it goes on serving after the signal, so that a balancer sees /readyz fail first."""
        self.before_drain: Callable[[Worker], Coroutine[object, object, None]] | None = None
        self.background: Callable[[Worker], Coroutine[object, object, None]] | None = None
        """Runs for as long as the worker does."""

    @property
    def running(self) -> Worker | None:
        return self._worker

    @property
    def is_stopping(self) -> bool:
        is_signalled = self._interception is not None and self._interception.signalled.is_set()
        return self._closed or is_signalled or (self._worker is not None and self._worker.calls.draining)

    async def worker(self, scope: Scope) -> Worker:
        if self._closed:
            raise shutting_down()
        return self._serving or await self._begin_serving(scope)

    async def _begin_serving(self, scope: Scope) -> Worker:
        self._serving = self._worker or await self._start()
        if not (self._siblings or (backend := self._serving.backend).shared):
            self._siblings = Siblings(backend.name, scope.get("server"))
            backend.has_siblings = self._siblings.exist
        if self._interception:
            self._interception.take_wakeups()
        return self._serving

    async def _tick(self) -> None:
        limits = self.limits
        step = min(limits.keep_alive_interval, limits.read_timeout, limits.write_timeout) / 4
        while True:
            await asyncio.sleep(step)
            for http in self.exchanges:
                http.tick(step)
            if self._siblings and self._siblings.exist():
                self._end_listen_streams()

    def _check_tokens(self, message: object) -> None:
        for http in self.exchanges:
            if http.credentials:
                http.credentials.check_soon()

    def _end_listen_streams(self) -> None:
        """End the subscriptions, which would miss the other workers' changes. A new one is refused, with the reason."""
        for http in self.exchanges:
            if http.header(METHOD) == SUBSCRIPTIONS_LISTEN:
                http.close()

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        self._closed = False
        try:
            if not started_for_tools.get():
                await self._start(has_lifespan=True)  # if this is cancelled, its task must be stopped too
            yield
        finally:
            await self.close()
            await self._stop()

    async def _start(self, *, has_lifespan: bool = False) -> Worker:
        """Start the worker. The first request does so if no lifespan ran, as under a Router or in another framework."""
        if self._run is None or self._run.done():
            self._ready: asyncio.Future[Worker] = asyncio.get_running_loop().create_future()
            self._run = asyncio.create_task(self._keep_running(has_lifespan))
        run, ready = self._run, self._ready
        either: list[asyncio.Future[Any]] = [ready, run]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            run.result()
        return ready.result()

    async def _keep_running(self, has_lifespan: bool) -> None:
        with self._around_run(), Interception.shared_with(self) as interception:
            self._interception = interception
            try:
                async with self._runner.running() as self._worker:
                    self._worker.spawner.spawn(self._tick())
                    self._worker.services.messenger.on(RIGHTS_CHANGED, self._check_tokens)
                    if self.background:
                        self._worker.spawner.spawn(self.background(self._worker))
                    self._ready.set_result(self._worker)
                    await interception.signalled.wait()
                    await asyncio.sleep(self.drain_delay)
                    if self.before_drain:
                        await self.before_drain(self._worker)
                    await self.close()
                    if has_lifespan:  # then the host's own shutdown ends this task, in order with the app's other hooks
                        await self._hand_over(interception)
                self._worker = None
                await self._hand_over(interception)
            finally:
                if self._siblings:
                    self._siblings.leave()
                self._worker, self._serving, self._siblings, self._closed = None, None, None, False
                self._interception = None

    async def _hand_over(self, interception: Interception) -> None:
        addresses = listening_addresses()  # the host is about to close them
        interception.hand_over(self)
        await cut_stalled_connections(addresses)

    async def _stop(self) -> None:
        if run := self._run:
            run.cancel()
            await asyncio.wait([run])
            if not run.cancelled():
                run.result()

    async def close(self, grace: float | None = None) -> None:
        """Drain the worker, then end every stream."""
        worker = self._worker
        if worker and not self._closed:
            await worker.drain(worker.limits.shutdown_grace if grace is None else grace)
        self._closed = True
        deadline = asyncio.get_running_loop().time() + FLUSH_SECONDS
        for http in self.exchanges:
            http.close()
        while self.exchanges and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.01)
        for http in self.exchanges:
            if http.seconds_left is not None:
                http.give_up()
        if worker and not worker.backend.shared:
            with suppress(MCPError):
                for peer in await worker.backend.list_sessions():
                    await worker.close_session(peer.id)
