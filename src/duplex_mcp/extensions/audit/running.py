"""Keeps a line for each running call in a file, from which it reaches the log if the process is killed."""

import glob
import hashlib
import logging
import os
import re
import secrets
import stat
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from duplex_mcp.extensions.audit.file import LineFile

logger = logging.getLogger("duplex_mcp")

SUFFIX = ".running-v1"
"""It holds the format's version, so a release leaves alone the files that it cannot read."""
CHECK_SECONDS = 1.0
MAX_IDLE_BYTES = 1024 * 1024

# A record is a key for its call, the log's size, a mark and a line. It is erased with zeros, so one that is half
# written or erased never matches.
_MARK = b"\x1e"
_RECORD = re.compile(rb"(?:(\d{1,20}) (\d{1,20}))?\x1e([^\0\x1e\n]+\n)")
_ENDED_CALL = re.compile(rb'.*?"event":"(?:call|refusal|paused)".*?,"call":"(\w+)"')
_OPEN_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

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
        self.problem: str | None = None
        """Why calls cannot be kept, and the way out."""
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
                self._opened_for = None
                return self._fail(error)
            self._check_at = time.monotonic() + CHECK_SECONDS
        return True

    def put(self, call: object, line: bytes) -> bool:
        """Keep a call's line, in the place of any earlier one. False if it cannot be written."""
        record, old = b"%d %d\x1e%s" % (id(call), self.log.size, line), self._records.get(call)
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
        self.problem = None
        return True

    def end(self, call: object) -> None:
        """The log has been given the call's real line. While that only waits in memory, the record stays."""
        if call in self._records:
            self._ended.append(call)
            if not self.log.waiting:
                self._erase_ended()

    def close(self) -> None:
        """Hand the log what is still running. If it cannot be written, the file is left to the next process."""
        if self._opened_for is self.log:
            with suppress(OSError):  # another worker may have died since this one started
                self._recover()
        if not self.log.waiting:
            self._erase_ended()
            for call, (_, record) in list(self._records.items()):
                self.log.append(record.partition(_MARK)[2])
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
        is_there = os.path.exists(self._path) and os.path.exists(f"{self._path}.lock")
        return is_there and self._path.startswith(self._prefix())

    def _prefix(self) -> str:
        """The start of each worker's path. For a log in a file that is beside the file, so both survive together."""
        real = os.path.realpath(self.log.path)
        folder, name = os.path.split(real)
        if os.path.isfile(real) or (not real.startswith(("/dev/", "/proc/")) and os.access(folder, os.W_OK)):
            return os.path.join(folder, f".{name}.")
        identity = [self.log.path, self._server_name, os.getcwd()]  # /dev/stderr is another log for each server
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        return os.path.join(tempfile.gettempdir(), f"duplex-mcp-audit-{digest}.")

    def _open(self) -> None:
        if _is_mounted_alone(self.log.path):
            raise OSError("The log is mounted alone, so a file beside it would be lost: mount its folder instead")
        path = self._prefix() + secrets.token_hex(8) + SUFFIX
        lock, file = self._lock_of(path), None
        try:
            lock.acquire()  # first, or another process could take the new file for a dead one's
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _OPEN_FLAGS, 0o600)
            self._share(path)
            self._share(lock.lock_file)
            for offset, record in self._records.values():
                _write_whole(file, record, offset)
        except OSError as error:
            _release(path, lock, file, keep=False)
            raise OSError(f"{error}. Put the log, or for a pipe TMPDIR, in a folder where files can be made") from None
        self._leave(keep=False)
        self._file, self._path, self._lock, self._opened_for = file, path, lock, self.log

    def _mode(self) -> int:
        """Whoever may write the log may recover its calls, since the next worker can be another user's."""
        writers = os.stat(self.log.path).st_mode & 0o022 if os.path.isfile(self.log.path) else 0
        return 0o600 if writers and _is_in_public_folder(self._prefix()) else 0o600 | writers | writers << 1

    def _lock_of(self, path: str) -> BaseFileLock:
        return FileLock(f"{path}.lock", blocking=False, mode=self._mode(), thread_local=False)

    def _share(self, path: str) -> None:
        """Give a file the log's group and owner, as far as this user may."""
        if sys.platform != "win32" and os.path.isfile(self.log.path) and not _is_in_public_folder(path):
            log, mode = os.stat(self.log.path), self._mode()
            with open(path, "rb", opener=_open_no_link) as file, suppress(OSError):
                os.fchmod(file.fileno(), mode if mode & stat.S_IWOTH else 0o600)  # its group is not yet the log's
                os.fchown(file.fileno(), -1, log.st_gid)
                os.fchmod(file.fileno(), mode)
                os.fchown(file.fileno(), log.st_uid, -1)

    def _recover(self) -> None:
        """Append the lines that dead processes have left."""
        for path in glob.glob(glob.escape(self._prefix()) + "[0-9a-f]" * 16 + SUFFIX):
            try:
                if path == self._path:
                    continue
                if sys.platform == "win32" or not _is_in_public_folder(path) or os.lstat(path).st_uid == os.geteuid():
                    self._take_over(path)
                elif os.path.isfile(self.log.path):  # for a pipe, it belongs to another user's server
                    raise PermissionError("any user could have forged it in that folder")
            except (Timeout, FileNotFoundError):  # its process is alive, or another has just taken it
                pass
            except OSError as error:
                way_out = "Start once as its owner, or give it and its lock file to this user"
                raise OSError(f"{path} may hold calls, and cannot be taken over ({error}). {way_out}") from None

    def _take_over(self, path: str) -> None:
        lock = self._lock_of(path)
        lock.acquire()
        try:
            with open(path, "rb", opener=_open_no_link) as file:
                records = _RECORD.findall(file.read())
            # A process that was killed while it replaced a record has left two with one key.
            by_call = {key or line: (int(size or 0), line) for key, size, line in records}
            for line in _not_in_log(self.log.path, list(by_call.values())):
                if not self.log.append(line):  # it waits in memory, so it needs a record here
                    self.put(call := object(), line)
                    self.end(call)
            os.unlink(path)
        finally:
            _release(path, lock, None, keep=True)

    def _leave(self, *, keep: bool) -> None:
        if self._lock:
            _release(self._path, self._lock, self._file, keep=keep)
            self._file, self._lock = -1, None

    def _fail(self, error: OSError) -> bool:
        if self.problem is None:
            self.problem = f"The running calls of the audit log {self.log.path} cannot be kept. {error}"
            logger.error("Calls are refused for now. %s", self.problem)
        return False


def _not_in_log(log: str, records: list[tuple[int, bytes]]) -> list[bytes]:
    """The lines whose calls have got none since the log had that size. A kill can come just after one is written."""

    def call_in(line: bytes) -> bytes | None:
        return found[1] if (found := _ENDED_CALL.match(line)) else None

    last_line_at = {call_in(line): -1 for _, line in records}
    if records and os.path.isfile(log):
        with suppress(OSError), open(log, "rb") as file:
            end = file.seek(0, os.SEEK_END)
            records = [(size if size <= end else 0, line) for size, line in records]  # a shorter log was rotated
            offset = file.seek(min(size for size, _ in records))
            for line in file:
                if (call := call_in(line)) and call in last_line_at:
                    last_line_at[call] = offset
                offset += len(line)
    return [line for size, line in records if last_line_at[call_in(line)] < size]


def _is_in_public_folder(path: str) -> bool:
    """In a folder such as /tmp, users who can neither write nor replace the log can still make a file beside it."""
    return bool(os.stat(os.path.dirname(path)).st_mode & stat.S_ISVTX)


def _is_mounted_alone(log: str) -> bool:
    """Whether it is a file that is a mount of its own. `os.path.ismount` misses one from the same file system."""
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), os.fsencode(os.path.realpath(log)))
    with suppress(OSError):
        return os.path.isfile(log) and b" %s " % escaped in Path("/proc/self/mounts").read_bytes()
    return False


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | _OPEN_FLAGS)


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
