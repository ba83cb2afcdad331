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
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import click

from duplex_mcp.cli.site import Site

TICK_SECONDS = 0.25

_spawning = multiprocessing.get_context("spawn")


def supervise(site: Site) -> None:
    """Run until KeyboardInterrupt, which SIGTERM raises too, and then wait for the workers to drain."""
    with site.listen() as listener:
        pool = _Pool(site, listener)
        try:
            if site.reload:
                _reload_on_change(pool, site.file.path.resolve().parent)
            else:
                _keep_alive(pool)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):  # a second Ctrl+C reaches the workers by itself
                signal.signal(number, signal.SIG_IGN)
            listener.close()
            pool.stop()


class _Pool:
    def __init__(self, site: Site, listener: socket.socket) -> None:
        self._site = site
        self._listener = listener
        self._workers: list[BaseProcess] = []
        self._announced = False

    def start(self) -> bool:
        """False if a worker could not start. It has said why."""
        names = self._add(1)
        if names:
            names += self._add(self._site.workers - 1)
        if len(names) < self._site.workers:
            return False
        if not self._announced:
            self._site.announce(names[0], self._listener.getsockname()[1])
            self._announced = True
        return True

    def replace_dead(self) -> None:
        for worker in [worker for worker in self._workers if not worker.is_alive()]:
            click.echo(f"Worker {worker.pid} ended with status {worker.exitcode}: starting another", err=True)
            self._workers.remove(worker)
            self._add(1)

    def stop(self) -> None:
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers:
            worker.join()
        self._workers.clear()

    def _add(self, count: int) -> list[str]:
        """Start workers and wait for them. Each that comes up answers with the server's name."""
        names = []
        for pipe in [self._spawn() for _ in range(count)]:
            with pipe, suppress(EOFError):
                names.append(pipe.recv())
        return names

    def _spawn(self) -> Connection:
        ours, theirs = _spawning.Pipe(duplex=False)
        worker = _spawning.Process(target=_work, args=(self._site, self._listener, theirs))
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited: Ctrl+C in its imports is no traceback
        with theirs:
            worker.start()
        self._workers.append(worker)
        signal.signal(signal.SIGINT, handler)
        return ours


def _keep_alive(pool: _Pool) -> None:
    if not pool.start():
        raise SystemExit(1)
    while True:
        time.sleep(TICK_SECONDS)
        pool.replace_dead()


def _reload_on_change(pool: _Pool, folder: Path) -> None:
    changes = _changes_in(folder)
    next(changes)  # the watch begins before the file is read
    while True:
        if not pool.start():
            click.echo("Waiting for a change", err=True)
        changed = next(filter(None, changes))
        click.echo(f"{', '.join(changed)} changed: reloading", err=True)
        pool.stop()


def _changes_in(folder: Path) -> Iterator[list[str]]:
    """The Python files that changed, or none, at each tick."""
    import watchfiles

    for changes in watchfiles.watch(
        folder,
        watch_filter=watchfiles.PythonFilter(),
        rust_timeout=int(TICK_SECONDS * 1000),
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield sorted({os.path.relpath(path, folder) for _, path in changes})


def _work(site: Site, listener: socket.socket, parent: Connection) -> None:
    from duplex_mcp.cli.worker import serve

    sys.dont_write_bytecode |= site.reload  # cached bytecode misses a second edit within the same second
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        serve(site, lambda: listener, lambda name, port: parent.send(name))
    except click.ClickException as error:
        error.show()
        raise SystemExit(error.exit_code) from None


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
