"""A file of lines that several processes append to, that may be rotated, and that may run out of room."""

import errno
import logging
import os
import stat
import sys
import time
from collections import deque
from contextlib import suppress

if sys.platform != "win32":
    import resource

logger = logging.getLogger("duplex_mcp")

RESERVE_BYTES = 1024 * 1024
"""The room that the disk must have for a call to begin, so that the lines of all running calls still fit."""
LINE_BYTES = 1024  # more than a line without arguments takes
PLENTY_BYTES = 1024 * RESERVE_BYTES
FRESH_SECONDS = 0.05
"""For this long, the file is taken to be where it was, and a disk with plenty of room to have some left."""
MAX_WAITING = 10_000

_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class LineFile:
    """Each line is one write to a file in append mode, which the system never mixes with another process's.

    A line that cannot be written waits in memory, and `is_writable` is False until it has been.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.waiting = deque[bytes]()
        self.size = 0
        """Its size when it was last checked, so every later line comes after that offset."""
        self._file: int | None = None
        self._identity: tuple[int, int, int] | None = None
        self._is_regular = False
        self._seen_at = self._roomy_at = -FRESH_SECONDS
        self._has_failed = False

    def is_writable(self) -> bool:
        """Whether a line could be written now, as far as that can be told without writing one."""
        try:
            file, self.size = self._current()
            if self.waiting:
                self._flush(file)
            self._check_room(file, self.size)
        except OSError as error:
            self._fail(error)
            return False
        if self._has_failed:
            self._has_failed = False
            logger.warning("The audit log %s can be written again", self.path)
        return True

    def append(self, line: bytes) -> bool:
        """False if the line has to wait."""
        self.waiting.append(line)
        try:
            is_fresh = time.monotonic() - self._seen_at < FRESH_SECONDS
            self._flush(self._file if self._file is not None and is_fresh else self._current()[0])
        except OSError as error:
            self._fail(error)
        return not self.waiting

    def _current(self) -> tuple[int, int]:
        """The open file and its size. It is opened again if it was moved or removed, or its mode has changed."""
        self._seen_at = time.monotonic()
        try:
            found = os.stat(self.path)
            if self._file is not None and (found.st_dev, found.st_ino, found.st_mode) == self._identity:
                return self._file, found.st_size
        except FileNotFoundError:
            pass
        self._close_file()
        self._file = os.open(self.path, _FLAGS, 0o600)
        found = os.fstat(self._file)
        self._identity, self._is_regular = (found.st_dev, found.st_ino, found.st_mode), stat.S_ISREG(found.st_mode)
        self._roomy_at = -FRESH_SECONDS
        return self._file, found.st_size

    def _check_room(self, file: int, size: int) -> None:
        if not self._is_regular:
            os.write(file, b"")  # a device that takes nothing refuses even this
        elif sys.platform != "win32":
            if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size + LINE_BYTES:
                raise OSError(errno.EFBIG, "It has reached the largest size that this process may write")
            if self._seen_at - self._roomy_at >= FRESH_SECONDS:
                disk = os.fstatvfs(file)
                free = disk.f_bavail * disk.f_frsize if disk.f_blocks else PLENTY_BYTES  # some do not say
                if free < RESERVE_BYTES:
                    raise OSError(errno.ENOSPC, f"Its disk has fewer than {RESERVE_BYTES} bytes free")
                if free >= PLENTY_BYTES:
                    self._roomy_at = self._seen_at

    def _flush(self, file: int) -> None:
        waiting = self.waiting
        while waiting:
            written = os.write(file, waiting[0])
            if written == len(waiting[0]):
                waiting.popleft()
            elif self._is_regular and (end := os.lseek(file, 0, os.SEEK_CUR)) == os.fstat(file).st_size:
                os.ftruncate(file, end - written)  # or half a line would spoil the next one too
                raise OSError(errno.ENOSPC, "There is no room for a whole line")
            elif self._is_regular:  # another process has written since, onto the end of the half line
                raise OSError(errno.ENOSPC, "There was no room for a whole line")
            else:
                waiting[0] = waiting[0][written:]

    def _fail(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            logger.error("Calls are refused until the audit log %s can be written: %s", self.path, error.strerror)

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                os.close(file)

    def close(self) -> None:
        if self.waiting:
            self.is_writable()
        self._close_file()
