"""One process that serves HTTP under uvicorn. It either serves or exits."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from functools import partial
from typing import Any

import click
import uvicorn
from litestar import Litestar
from litestar.types import ASGIApp
from uvicorn.lifespan.on import LifespanOn, LifespanSendMessage

from duplex_mcp.host.applications import Application
from duplex_mcp.host.connections import LimitedHTTPProtocol
from duplex_mcp.host.reloading import across_reloads
from duplex_mcp.host.source import BACKLOG, Endpoint, Ready, Site, prepare, starting_up
from duplex_mcp.limits import Limits
from duplex_mcp.litestar import create_app
from duplex_mcp.litestar.access_log import AccessLog
from duplex_mcp.litestar.monitoring import Monitored
from duplex_mcp.litestar.shutdown import SIGNALS, Interception
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.server.runtime.worker import Worker
from duplex_mcp.server.server import Server, runner_of, state_of

logger = logging.getLogger("duplex_mcp")

METRICS_TOKEN = "DUPLEX_MCP_METRICS_TOKEN"
IDLE_CONNECTION_SECONDS = 75  # clients and proxies close theirs sooner, so we never close one as a POST arrives
LAST_REQUESTS_SECONDS = 3  # the least that the application's own routes get, after the MCP calls have drained


class _Lifespan(LifespanOn):
    """uvicorn's lifespan, whose start can be cancelled.

    uvicorn would leave its task behind. The closing event loop would then cancel that, along with every other task and
    in no order, and the application would report this as its failure, with a traceback.
    """

    _task: asyncio.Task[Any] | None = None

    async def main(self) -> None:
        self._task = asyncio.current_task()
        await super().main()

    async def startup(self) -> None:
        try:
            await super().startup()
        except asyncio.CancelledError:
            if self._task and not self.startup_event.is_set():
                self._task.cancel()
                await self.startup_event.wait()
            await self.shutdown()  # it may have started all the same
            raise

    async def send(self, message: LifespanSendMessage) -> None:
        if not isinstance(sys.exception(), asyncio.CancelledError) or not (self._task and self._task.cancelling()):
            await super().send(message)


class HTTPServer(uvicorn.Server):
    """uvicorn's server, with limits on clients, a drain before it stops, and a deadline for its exit.

    `is_users_application` is false where `run` made the application itself, for a Server that had none.
    """

    def __init__(
        self,
        app: ASGIApp,
        servers: Sequence[Server],
        limits: Limits,
        site: Site,
        *,
        is_users_application: bool,
        drain_delay: float,
    ) -> None:
        configure: Callable[..., uvicorn.Config] = partial(
            uvicorn.Config,
            app,
            interface="asgi3",
            root_path=site.root_path,
            workers=2 if site.is_supervised else 1,  # on Windows, this picks an event loop that can share a socket
            ws="auto" if is_users_application else "none",
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            server_header=False,
            date_header=False,
            access_log=False,  # it would show session ids
            log_config=None,
            log_level="warning",
        )
        # The lifespan is run here, not by uvicorn, which would skip its end after a second Ctrl+C.
        super().__init__(configure(lifespan="off", http=self._new_protocol))
        self._lifespan = _Lifespan(configure(lifespan="auto"))
        self._servers = servers
        self._limits = limits
        self._drain_delay = drain_delay
        self.seconds_to_exit = drain_delay + limits.shutdown_grace + limits.exit_timeout
        self._is_users_application = is_users_application
        self._workers: list[Worker] = []
        self._stopping_since: float | None = None
        self._has_failed = False

    def run_until_stopped(self, listen: Callable[[], socket.socket], on_ready: Callable[[int], None]) -> None:
        """`on_ready` gets the port."""
        for number in SIGNALS:
            signal.signal(number, self.handle_exit)
        with asyncio.Runner(loop_factory=self.config.get_loop_factory()) as runner:
            self._loop = runner.get_loop()
            self._main = self._loop.create_task(self._run(listen, on_ready))
            while not self._main.done():
                try:
                    self._loop.run_until_complete(asyncio.wait([self._main]))
                except (SystemExit, KeyboardInterrupt) as error:
                    # asyncio stops the loop for these two. The task that raised has ended, and the rest can go on.
                    if not self._main.done():
                        logger.error("A task raised %r, which does not stop the server", error)
            self._begin_stopping()
        with suppress(asyncio.CancelledError):  # by a signal during the start
            self._main.result()
        if self._has_failed:
            raise SystemExit(1)

    async def _run(self, listen: Callable[[], socket.socket], on_ready: Callable[[int], None]) -> None:
        async with AsyncExitStack() as stack:
            interception = stack.enter_context(Interception.shared_with(self))
            interception.on_signal = self._on_signal
            interception.hand_over(self)  # the plugins drain, and then `handle_exit` is called
            # The user's application starts first, since a Server's lifespan may need what it sets up. Our own starts
            # last, since it would report a Server's failure to start as a long traceback.
            parts = [self._application_running(), self._servers_running()]
            for part in parts if self._is_users_application else reversed(parts):
                await stack.enter_async_context(part)
            listener = listen()
            self._on_ready = partial(on_ready, listener.getsockname()[1])
            stack.callback(asyncio.create_task(self._watch()).cancel)
            await self.serve([listener])
            self._begin_stopping()
            await asyncio.gather(*(worker.drain(0) for worker in self._workers if self.force_exit))

    @asynccontextmanager
    async def _application_running(self) -> AsyncIterator[None]:
        await self._lifespan.startup()
        if self._lifespan.should_exit:
            raise click.ClickException("The application failed to start")  # it has logged why
        self._has_lifespan = not self._lifespan.shutdown_event.is_set()
        try:
            yield
        finally:
            await self._lifespan.shutdown()

    @asynccontextmanager
    async def _servers_running(self) -> AsyncIterator[None]:
        """Without this, a mounted server would not start, or fail to, until its first request."""
        async with AsyncExitStack() as stack:
            self._workers = [await stack.enter_async_context(runner_of(each).running()) for each in self._servers]
            yield

    async def _watch(self) -> None:
        step = min(self._limits.read_timeout / 8, self._limits.write_timeout / 8, 1)
        while True:
            await asyncio.sleep(step)
            for connection in list(self.server_state.connections):
                if isinstance(connection, LimitedHTTPProtocol):
                    connection.tick(step)
            if self._stopping_since is None and self._cannot_serve():
                logger.error("The server or its application has stopped, so this process exits")
                self._has_failed = True
                self._begin_stopping()
                signal.raise_signal(signal.SIGTERM)

    def _cannot_serve(self) -> bool:
        has_lifespan_ended = self._has_lifespan and self._lifespan.shutdown_event.is_set()
        return has_lifespan_ended or any(worker.calls.draining or worker.life.done() for worker in self._workers)

    def _on_signal(self) -> None:
        self._begin_stopping()
        if not self.started:
            self._loop.call_soon_threadsafe(self._main.cancel)

    def _begin_stopping(self) -> None:
        if self._stopping_since is None:
            self._stopping_since = self._loop.time()
            # faulthandler's timer is a thread in C, so it ends even a process whose event loop is blocked.
            faulthandler.dump_traceback_later(self.seconds_to_exit, exit=True, file=2)

    def _new_protocol(self, **options: Any) -> LimitedHTTPProtocol:
        return LimitedHTTPProtocol(self._limits, **options | {"app_state": self._lifespan.state})

    # What uvicorn calls

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # `run_until_stopped` has installed the signal handlers

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        spent = self._loop.time() - (self._stopping_since or self._loop.time()) - self._drain_delay
        self.config.timeout_graceful_shutdown = max(round(self._limits.shutdown_grace - spent), LAST_REQUESTS_SECONDS)
        await super().shutdown(sockets)


_PROCESS_LIMITS = (
    "read_timeout",
    "write_timeout",
    "shutdown_grace",
    "header_bytes",
    "pipelined_requests",
    "exit_timeout",
)


def serve(site: Site, listen: Callable[[], socket.socket], on_ready: Callable[[Ready], None]) -> None:
    """Serve until a signal has drained the server."""
    site.logs.begin()
    with starting_up():
        chosen = site.source.for_http()
        with _as_one_line():
            app = Application.of(create_app(chosen)) if isinstance(chosen, Server) else chosen
            prepare(app.servers, site.backend, site.logs)
            for exposure in app.mounts:
                exposure.origins.allow(site.allowed_origins)
            asgi = _operated(app, site)
            for server in app.servers:
                state_of(server).catalog.build()
    if site.workers > 1 and not all(state_of(server).backend.shared for server in app.servers):
        raise click.ClickException(
            f"--workers {site.workers} needs a backend that the workers share: add --backend redis://127.0.0.1:6379"
        )
    limits = _widest([state_of(server).limits for server in app.servers])
    endpoints = [
        Endpoint(each.server.name, prefix + each.prefix + each.path, prefix + each.prefix + each.sse_path)
        for each, prefix in app.mounts.items()
    ]
    drain_delay = max(each.monitor.service.drain_delay for each in app.mounts)
    host = HTTPServer(asgi, app.servers, limits, site, is_users_application=app is chosen, drain_delay=drain_delay)
    try:
        host.run_until_stopped(listen, lambda port: on_ready(Ready(port, endpoints, host.seconds_to_exit)))
    except MCPError as error:
        raise click.ClickException(error.message) from None


def _operated(app: Application, site: Site) -> ASGIApp:
    """The application with its probes, metrics and access log."""
    monitors = {each.monitor: prefix + each.prefix + each.path for each, prefix in app.mounts.items()}
    token = os.environ.pop(METRICS_TOKEN, None)  # no child process needs it
    for monitor in monitors:
        monitor.service.drain_delay = site.drain_delay or monitor.service.drain_delay
        monitor.token_sources.append(site.source.metrics_tokens)
        if token:
            monitor.accept(token, METRICS_TOKEN)
    is_plain = type(app.asgi) is Litestar and len(monitors) == 1 and all(each.is_served for each in monitors)
    asgi: ASGIApp = app.asgi if is_plain else Monitored(app.asgi, monitors)
    if site.is_dev:
        asgi = across_reloads(asgi, [each.service for each in monitors])
    return AccessLog(asgi) if site.access_log else asgi


def _widest(limits: list[Limits]) -> Limits:
    """The largest value of each limit, since a connection may be for any of the application's servers."""
    return replace(limits[0], **{name: max(getattr(each, name) for each in limits) for name in _PROCESS_LIMITS})


@contextmanager
def _as_one_line() -> Iterator[None]:
    """Report a mistake in the server's configuration as one line, with no traceback."""
    try:
        yield
    except (ImportError, MCPError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise click.ClickException(cause.replace("allowed_origins", "--allow-origin")) from None
