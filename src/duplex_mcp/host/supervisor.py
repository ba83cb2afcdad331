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
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection as PipeEnd
from multiprocessing.process import BaseProcess

import click

from duplex_mcp.host.logs import notice
from duplex_mcp.host.reload import changes_of, on_hangup, reload, ticks
from duplex_mcp.host.source import LiveSource, Ready, ServerSource, Site
from duplex_mcp.limits import Limits

APPLY_SECONDS = 60  # for a worker to take a changed file
KILL_AFTER_SECONDS = 2  # after the deadline at which a worker should have ended itself

_spawning = multiprocessing.get_context("spawn")


def supervise(site: Site, on_ready: Callable[[Ready], None]) -> None:
    """Run until KeyboardInterrupt, which SIGTERM raises too, and then wait for the workers to drain."""
    with site.listen() as listener:
        pool = _Pool(site, listener, on_ready)
        try:
            _keep_running(pool, site)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):  # a second Ctrl+C reaches the workers by itself
                signal.signal(number, signal.SIG_IGN)
            listener.close()
            pool.stop()


class _Pool:
    """The worker processes. Each has a pipe on which it reports and gets changes, and stops when that is closed."""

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

    def apply(self, source: LiveSource, change: object) -> None:
        """Put a change in force in every worker. One that cannot take it is stopped, and so replaced."""
        source.apply(change)
        for pipe in self._workers.values():
            with suppress(OSError):
                pipe.send(change)
        deadline = time.monotonic() + APPLY_SECONDS
        for worker, pipe in self._workers.items():
            with suppress(EOFError, OSError):
                if pipe.poll(max(deadline - time.monotonic(), 0)) and pipe.recv():
                    continue
            notice(f"Worker {worker.pid} did not take the change: stopping it")
            pipe.close()

    def renew(self) -> bool:
        """Start a new set of workers, and stop the old ones if all of the new ones came up."""
        old = list(self._workers)
        is_up = self.start()
        self.stop(old if is_up else [each for each in self._workers if each not in old])
        return is_up

    def stop(self, workers: list[BaseProcess] | None = None) -> None:
        workers = list(self._workers) if workers is None else workers
        for worker in workers:
            self._workers[worker].close()
        seconds = self._ready.seconds_to_exit if self._ready else Limits().exit_timeout
        deadline = time.monotonic() + seconds + KILL_AFTER_SECONDS
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
            if worker.is_alive():
                notice(f"Worker {worker.pid} did not exit in time: killing it")
                worker.kill()
                worker.join()
            del self._workers[worker]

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


def _keep_running(pool: _Pool, site: Site) -> None:
    source, hangups = site.source, list[str]()
    on_hangup(lambda: hangups.append("SIGHUP"))
    changes = changes_of(source) if site.reload else ticks()
    next(changes)  # the watch begins before the files are read
    restarts = site.reload and not isinstance(source, LiveSource)
    if not (is_up := pool.start()) and not restarts:
        raise SystemExit(1)
    while True:
        if not is_up:
            notice("Waiting for a change")
        while not (changed := next(changes)) and not hangups:
            if not restarts:  # code that is being edited may make each new worker fail
                pool.replace_dead()
        cause = f"{', '.join(changed)} changed" if changed else "SIGHUP"
        hangups.clear()
        if isinstance(source, LiveSource):
            reload(source, partial(pool.apply, source), cause)
        elif restarts:
            notice(f"{cause}: reloading")
            pool.stop()
            is_up = pool.start()
        elif pool.renew():
            notice(f"{cause}: started new workers")
        else:
            notice(f"{cause}: a new worker did not start, so the old ones go on")


def _work(site: Site, listener: socket.socket, parent: PipeEnd) -> None:
    on_hangup(lambda: None)  # the parent acts on it
    threading.Thread(target=_follow_parent, args=(parent, site.source), daemon=True).start()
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


def _follow_parent(parent: PipeEnd, source: ServerSource) -> None:
    """Apply each change that the parent sends, until it closes the pipe or dies. Windows has no SIGTERM to send."""
    with suppress(EOFError, OSError):
        while True:
            change = parent.recv()
            assert isinstance(source, LiveSource)
            try:
                source.apply(change)
            except Exception as error:
                notice(f"Worker {os.getpid()} cannot apply the change: {error}")
                parent.send(False)
            else:
                parent.send(True)
    signal.raise_signal(signal.SIGTERM)
