"""The parent of `--workers` and `--reload`: it holds the port, and keeps the workers running.

It never imports the user's file. The first worker starts alone, so that a mistake is reported once.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection as PipeEnd
from multiprocessing.process import BaseProcess
from pathlib import Path

import click

from duplex_mcp.host.logs import notice
from duplex_mcp.host.source import Ready, ServerSource, Site
from duplex_mcp.limits import Limits

TICK_SECONDS = 0.25
KILL_AFTER_SECONDS = 2  # after the deadline at which a worker should have ended itself

_spawning = multiprocessing.get_context("spawn")


def supervise(site: Site, on_ready: Callable[[Ready], None]) -> None:
    """Run until KeyboardInterrupt, which SIGTERM raises too, and then wait for the workers to drain."""
    with site.listen() as listener:
        pool = _Pool(site, listener, on_ready)
        try:
            if site.reload:
                _reload_on_change(pool, site.source)
            else:
                _keep_alive(pool)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):  # a second Ctrl+C reaches the workers by itself
                signal.signal(number, signal.SIG_IGN)
            listener.close()
            pool.stop()


class _Pool:
    """The worker processes. Each reports on a pipe that it is ready, and stops when that pipe is closed."""

    def __init__(self, site: Site, listener: socket.socket, on_ready: Callable[[Ready], None]) -> None:
        self._site = site
        self._on_ready = on_ready
        self._listener = listener
        self._workers: dict[BaseProcess, PipeEnd] = {}
        self._ready: Ready | None = None

    def start(self) -> bool:
        """False if a worker could not start. That worker has printed the cause."""
        reports = self._add(1)
        if reports:
            reports += self._add(self._site.workers - 1)
        if len(reports) < self._site.workers:
            return False
        if self._ready is None or self._ready.endpoints != reports[0].endpoints:
            self._on_ready(reports[0])
        self._ready = reports[0]
        return True

    def replace_dead(self) -> None:
        for worker in [worker for worker in self._workers if not worker.is_alive()]:
            notice(f"Worker {worker.pid} ended with status {worker.exitcode}: starting another")
            self._workers.pop(worker).close()
            self._add(1)

    def stop(self) -> None:
        for pipe in self._workers.values():
            pipe.close()
        seconds = self._ready.seconds_to_exit if self._ready else Limits().exit_timeout
        deadline = time.monotonic() + seconds + KILL_AFTER_SECONDS
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))
            if worker.is_alive():
                notice(f"Worker {worker.pid} did not exit in time: killing it")
                worker.kill()
                worker.join()
        self._workers.clear()

    def _add(self, count: int) -> list[Ready]:
        """Start workers, and wait for the report of each that comes up."""
        reports = []
        for pipe in [self._spawn() for _ in range(count)]:
            with suppress(EOFError, ConnectionError):
                reports.append(pipe.recv())
        return reports

    def _spawn(self) -> PipeEnd:
        ours, theirs = _spawning.Pipe()
        worker = _spawning.Process(target=_work, args=(self._site, self._listener, theirs))
        # The worker inherits this, so that Ctrl+C during its imports prints no traceback.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        with theirs:
            worker.start()
        self._workers[worker] = ours
        signal.signal(signal.SIGINT, handler)
        return ours


def _keep_alive(pool: _Pool) -> None:
    if not pool.start():
        raise SystemExit(1)
    while True:
        time.sleep(TICK_SECONDS)
        pool.replace_dead()


def _reload_on_change(pool: _Pool, source: ServerSource) -> None:
    changes = _changes_in(source.watched().resolve())
    next(changes)  # the watch begins before the file is read
    while True:
        if not pool.start():
            notice("Waiting for a change")
        for changed in filter(None, changes):
            try:
                source.check_change()
            except click.ClickException as error:
                notice(f"{', '.join(changed)} was not reloaded: {error.message}")
            else:
                break
        notice(f"{', '.join(changed)} changed: reloading")
        pool.stop()


def _changes_in(watched: Path) -> Iterator[list[str]]:
    """The files that changed, or none, at each tick."""
    import watchfiles

    is_folder = watched.is_dir()
    folder = watched if is_folder else watched.parent  # an editor may replace the file, which would end a watch on it
    for changes in watchfiles.watch(
        folder,
        watch_filter=watchfiles.PythonFilter() if is_folder else lambda _, path: Path(path) == watched,
        recursive=is_folder,
        rust_timeout=int(TICK_SECONDS * 1000),
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield sorted({os.path.relpath(path, folder) for _, path in changes})


def _work(site: Site, listener: socket.socket, parent: PipeEnd) -> None:
    threading.Thread(target=_stop_when_closed, args=(parent,), daemon=True).start()
    from duplex_mcp.host.server import serve

    def report(ready: Ready) -> None:
        with suppress(ConnectionError):  # the parent has closed the pipe, to stop this worker
            parent.send(ready)

    sys.dont_write_bytecode |= site.reload  # cached bytecode misses a second edit within the same second
    try:
        serve(site, lambda: listener, report)
    except click.ClickException as error:
        error.show()
        raise SystemExit(error.exit_code) from None


def _stop_when_closed(parent: PipeEnd) -> None:
    """The parent closes the pipe to stop this worker, and so does its death. Windows has no SIGTERM to send."""
    with suppress(EOFError, OSError):
        parent.recv()
    signal.raise_signal(signal.SIGTERM)
