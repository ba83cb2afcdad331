"""Keeps a line for each running call in a file, from which it reaches the log if the process is killed."""

import glob
import hashlib
import logging
import os
import re
import secrets
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from duplex_mcp.extensions.audit.file import LineFile

logger = logging.getLogger("duplex_mcp")

SUFFIX = ".running-v1"
"""It holds the format's version, so a release leaves alone the files that it cannot read."""
CHECK_SECONDS = 1.0
MAX_IDLE_BYTES = 1024 * 1024

# A record is this mark and a line. It is erased with zeros, so one that is half written or erased never matches.
_MARK = b"\x1e"
_RECORD = re.compile(_MARK + rb"([^\0\x1e\n]+\n)")

if sys.platform == "win32":

    def _write_at(file: int, data: bytes, offset: int, /) -> int:
        os.lseek(file, offset, os.SEEK_SET)
        return os.write(file, data)

else:
    _write_at = os.pwrite  # a memory map is quicker, but a full disk or a truncated file would then kill the process


class RunningCalls:
    """One worker's file. The system drops its lock when the process dies, which tells others to take its lines."""

    def __init__(self, log: LineFile, server_name: str) -> None:
        self.log = log
        self._server_name = server_name
        self._file, self._path = -1, ""
        self._lock: BaseFileLock | None = None
        self._opened_for: LineFile | None = None
        self._check_at = 0.0
        self._has_failed = False
        self._records: dict[object, tuple[int, bytes]] = {}
        self._ended: list[object] = []
        self._free = defaultdict[int, list[int]](list)  # offsets, by the power of two that is their slot's size
        self._size = 0

    def is_ready(self) -> bool:
        """Whether the log can be written, and this worker has its file. It makes a new one if that was removed."""
        if not self.log.is_writable():
            return False
        if self._ended:
            self._erase_ended()
        if self._opened_for is not self.log or time.monotonic() > self._check_at:
            try:
                if not (self._opened_for is self.log and self._is_in_place()):
                    self._open()
                    self._recover()
            except OSError as error:
                return self._fail(error)
            self._check_at = time.monotonic() + CHECK_SECONDS
        return True

    def put(self, call: object, line: bytes) -> bool:
        """Keep a call's line, in the place of any earlier one. False if it cannot be written."""
        record, old = _MARK + line, self._records.get(call)
        power = len(record).bit_length()
        if free := self._free[power]:
            offset = free.pop()
        else:
            offset, self._size = self._size, self._size + (1 << power)
        self._records[call] = offset, record
        try:
            _write_whole(self._file, record, offset)
        except OSError as error:
            return self._fail(error)
        finally:
            if old:
                self._erase(*old)
        self._has_failed = False
        return True

    def end(self, call: object) -> None:
        """The log has been given the call's real line. While that only waits in memory, the record stays."""
        if call in self._records:
            self._ended.append(call)
            if not self.log.waiting:
                self._erase_ended()

    def close(self) -> None:
        """Hand the log what is still running. If it cannot be written, the file is left to the next process."""
        if not self.log.waiting:
            self._erase_ended()
            for call, (_, record) in list(self._records.items()):
                self.log.append(record.removeprefix(_MARK))
                self.end(call)
        self._leave(keep=bool(self._records))

    def _erase_ended(self) -> None:
        while self._ended:
            self._erase(*self._records.pop(self._ended.pop()))
        if self._size > MAX_IDLE_BYTES and not self._records:
            self._free.clear()
            self._size = 0
            with suppress(OSError):
                os.ftruncate(self._file, 0)

    def _erase(self, offset: int, record: bytes) -> None:
        self._free[len(record).bit_length()].append(offset)
        try:
            _write_at(self._file, bytes(len(record)), offset)
        except OSError:
            self._opened_for = None  # the next call makes a new file, without this record

    def _is_in_place(self) -> bool:
        return os.path.exists(self._path) and os.path.exists(f"{self._path}.lock")

    def _prefixes(self) -> Iterator[str]:
        """Where a worker's file may be: beside the log, or else in the folder for temporary files."""
        identity = [self.log.path]
        if self.log.path.startswith(("/dev/", "/proc/")):  # /dev/stderr is another log for each server
            identity += [self._server_name, os.getcwd()]
        else:
            folder, name = os.path.split(self.log.path)
            yield os.path.join(folder, f".{name}.")
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        yield os.path.join(tempfile.gettempdir(), f"duplex-mcp-audit-{digest}.")

    def _open(self) -> None:
        for prefix in self._prefixes():
            path = prefix + secrets.token_hex(8) + SUFFIX
            lock, file = _lock_of(path), None
            try:
                lock.acquire()  # first, or another process could take the new file for a dead one's
                file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
                for offset, record in self._records.values():
                    _write_whole(file, record, offset)
            except OSError as error:
                _release(path, lock, file, keep=False)
                problem = error
            else:
                self._leave(keep=False)
                self._file, self._path, self._lock, self._opened_for = file, path, lock, self.log
                return
        raise problem

    def _recover(self) -> None:
        """Append the lines that dead processes have left."""
        with suppress(FileNotFoundError):  # there may be no folder for temporary files
            for prefix in self._prefixes():
                for path in glob.glob(glob.escape(prefix) + "[0-9a-f]" * 16 + SUFFIX):
                    with suppress(OSError):  # its process is alive, or another has just taken it
                        if path != self._path and (sys.platform == "win32" or os.lstat(path).st_uid == os.geteuid()):
                            self._take_over(path)

    def _take_over(self, path: str) -> None:
        lock, is_taken = _lock_of(path), False
        lock.acquire()
        try:
            for line in _RECORD.findall(Path(path).read_bytes()):
                if not self.log.append(line):  # it waits in memory, so it needs a record here
                    self.put(call := object(), line)
                    self.end(call)
            is_taken = True
        finally:
            _release(path, lock, None, keep=not is_taken)

    def _leave(self, *, keep: bool) -> None:
        if self._lock:
            _release(self._path, self._lock, self._file, keep=keep)
            self._file, self._lock = -1, None

    def _fail(self, error: OSError) -> bool:
        if not self._has_failed:
            self._has_failed = True
            logger.error(
                "Calls are refused until a file can be written beside %s or in TMPDIR: %s", self.log.path, error
            )
        return False


def _lock_of(path: str) -> BaseFileLock:
    return FileLock(f"{path}.lock", blocking=False, mode=0o600, thread_local=False)


def _write_whole(file: int, record: bytes, offset: int) -> None:
    if _write_at(file, record, offset) < len(record):
        raise OSError("There is no room for a whole line")


def _release(path: str, lock: BaseFileLock, file: int | None, *, keep: bool) -> None:
    """The file goes while it is still locked, so that no other process reads it too."""
    if file is not None:
        with suppress(OSError):
            os.close(file)
    if not keep:
        with suppress(OSError):
            os.unlink(path)
    lock.release()
    if not os.path.exists(path):
        with suppress(OSError):
            os.unlink(lock.lock_file)
