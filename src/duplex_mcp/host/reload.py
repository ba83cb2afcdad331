"""What makes a process read its source again: SIGHUP, and under `--reload` a change to a file."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import click

from duplex_mcp.host.logs import notice
from duplex_mcp.host.source import LiveSource, ServerSource

TICK_SECONDS = 0.25


def on_hangup(action: Callable[[], object]) -> None:
    """Call `action` from the handler of SIGHUP. The closing of this process's terminal still stops it."""
    if sys.platform == "win32":
        return
    stops_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # as under nohup

    def handle(number: int, frame: object) -> None:
        if stops_with_terminal and not _has_terminal():
            signal.raise_signal(signal.SIGTERM)
        else:
            action()

    signal.signal(signal.SIGHUP, handle)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def reload_on_hangup(source: ServerSource) -> None:
    """For a process that serves with no parent. A thread reads the file, so that calls do not wait for that."""
    requests: SimpleQueue[None] = SimpleQueue()  # a signal handler may use it, and no other queue

    def serve_requests() -> None:
        while True:
            requests.get()
            if isinstance(source, LiveSource):
                reload(source, source.apply, "SIGHUP")
            else:
                notice("SIGHUP was ignored: Python code is loaded again only under --workers or --reload")

    on_hangup(lambda: requests.put(None))
    threading.Thread(target=serve_requests, name="duplex-mcp-reload", daemon=True).start()


def reload(source: LiveSource, deliver: Callable[[object], None], cause: str) -> None:
    """Read the source again, and have `deliver` put it in force. After a mistake, what was served before still is."""
    try:
        deliver(source.read_change())
    except click.ClickException as error:
        notice(f"{cause}: {source} was not reloaded: {error.message}")
    except Exception as error:
        notice(f"{cause}: {source} was not reloaded: {type(error).__name__}: {error}")
    else:
        notice(f"{cause}: reloaded {source}")


def changes_of(source: ServerSource) -> Iterator[list[str]]:
    """At each tick, the names of the watched files that have changed. The first tick begins the watch."""
    return _changed_files(source.files) if isinstance(source, LiveSource) else _changed_code(source.watched().resolve())


def ticks() -> Iterator[list[str]]:
    while True:
        yield []
        time.sleep(TICK_SECONDS)


def _changed_code(folder: Path) -> Iterator[list[str]]:
    import watchfiles

    for changes in watchfiles.watch(
        folder,
        watch_filter=watchfiles.PythonFilter(),
        rust_timeout=int(TICK_SECONDS * 1000),
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield sorted({os.path.relpath(path, folder) for _, path in changes})


def _changed_files(files: Callable[[], Sequence[Path]]) -> Iterator[list[str]]:
    """Polling sees a file that is replaced, or reached through a link that is replaced, as Kubernetes does it.

    A change counts once a tick has brought no more, since half of a file may lack its rules.
    """
    last, changed, looked = dict[Path, _Version](), set[str](), time.time_ns()
    for _ in ticks():
        since, looked = looked, time.time_ns()
        now = {path: _version_of(path) for path in files()}
        # A file that the last reload brought in may have changed since it was read.
        new = {path.name for path in now if (now[path] != last[path] if path in last else now[path].modified > since)}
        last, ready, changed = now, set() if new else changed, changed | new if new else set()
        yield sorted(ready)


class _Version(NamedTuple):
    inode: int = 0
    size: int = 0
    modified: int = 0


def _version_of(path: Path) -> _Version:
    try:
        stat = path.stat()
    except OSError:
        return _Version()
    return _Version(stat.st_ino, stat.st_size, stat.st_mtime_ns)
