"""Collecting the samples of the workers that share a port, since a scrape reaches only one of them.

Each listens on a Unix socket, in a private folder that is named after their parent. They do not use the backend:
replicas share that too, and would be counted once for each scrape, and metrics matter most while it is down.
"""

import asyncio
import hashlib
import json
import logging
import multiprocessing
import os
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from duplex_mcp.telemetry.tally import Sample

logger = logging.getLogger("duplex_mcp")

ANSWER_SECONDS = 3.0


class WorkerSamples:
    """The samples of every worker that serves what `name` stands for. Each has its process id as the label `worker`.

    They are not added up: a sum would fall when a worker is replaced, which Prometheus reads as a restart of all.
    """

    def __init__(self, name: str, read: Callable[[], list[Sample]]) -> None:
        self._name = name
        self._read = read
        self._socket: Path | None = None

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        """While this is entered, the other workers can ask for this one's samples."""
        listener = None
        if sys.platform != "win32" and (multiprocessing.parent_process() or "gunicorn.arbiter" in sys.modules):
            try:
                path = self._folder() / str(os.getpid())
                listener, self._socket = await asyncio.start_unix_server(self._answer, path), path
            except OSError as error:
                logger.warning("Each scrape of /metrics shows one worker only. Set TMPDIR to a short path: %s", error)
        try:
            yield
        finally:
            if listener and self._socket:
                listener.close()
                with suppress(OSError):  # the last worker removes the folder
                    self._socket.unlink(missing_ok=True)
                    self._socket.parent.rmdir()
            self._socket = None

    async def collect(self) -> list[Sample]:
        others = [each for each in self._socket.parent.glob("*") if each != self._socket] if self._socket else []
        answers = await asyncio.gather(*map(_ask, others))
        return [*self._own(), *(sample for answer in answers for sample in answer)]

    def _own(self) -> list[Sample]:
        return [each._replace(labels={**each.labels, "worker": str(os.getpid())}) for each in self._read()]

    def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(json.dumps(self._own()).encode())

    def _folder(self) -> Path:
        # Containers can share a temporary folder, and have the same process ids.
        digest = hashlib.sha256(ascii((os.getuid(), os.uname().nodename, os.getppid(), self._name)).encode())
        folder = Path(tempfile.gettempdir(), f"duplex-mcp-{digest.hexdigest()[:16]}")
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
            raise PermissionError(f"{folder} is not a private folder")
        return folder


async def _ask(path: Path) -> list[Sample]:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                return [Sample(*each) for each in json.loads(await reader.read())]
    except ConnectionRefusedError:  # that worker was killed
        path.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        logger.warning("The worker %s is missing from /metrics: %r", path.name, error)
    return []
