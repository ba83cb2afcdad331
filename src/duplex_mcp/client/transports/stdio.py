"""A server in a child process. Neither it nor anything that it starts outlives the client."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, TypeAlias, cast

from duplex_mcp import traffic
from duplex_mcp.client.callbacks import resolve
from duplex_mcp.client.timing import Background, Pacer, logger
from duplex_mcp.client.transports.base import Inbox, Transport, check_density, too_large
from duplex_mcp.protocol.errors import LIMIT_EXCEEDED, ConnectionClosedError, MCPError

# Where programs and the user's folders are, the locale, and how to reach the network.
_EVERYWHERE = """
    PATH HOME LANG LANGUAGE TZ TERM TMPDIR TEMP TMP
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS
"""
_POSIX = """
    LOGNAME SHELL USER XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_RUNTIME_DIR XDG_STATE_HOME
    LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES LC_MONETARY LC_NUMERIC LC_TIME
"""
_WINDOWS = """
    ALLUSERSPROFILE APPDATA COMMONPROGRAMFILES COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA NUMBER_OF_PROCESSORS OS PATHEXT
    PROCESSOR_ARCHITECTURE PROGRAMDATA PROGRAMFILES PROGRAMFILES(X86) PROGRAMW6432 PSMODULEPATH SYSTEMDRIVE SYSTEMROOT
    USERDOMAIN USERNAME USERPROFILE WINDIR
"""
_ESSENTIAL = frozenset((_EVERYWHERE + (_WINDOWS if sys.platform == "win32" else _POSIX)).split())

MAX_LINE_BYTES = 1024 * 1024
"""A longer line is passed on in parts."""

MAX_UNSENT_BYTES = 256 * 1024 * 1024
READ_AHEAD_BYTES = 1024 * 1024
EXIT_GRACE = 2.0
"""How long the child gets after the end of its input, and again after SIGTERM."""


def child_environment(env: Mapping[str, str] | None, *, inherit: bool) -> dict[str, str]:
    """`env` on top of this process's variables: all of them, or only those that any program needs."""
    inherited = {name: value for name, value in os.environ.items() if inherit or name in _ESSENTIAL}
    return {**inherited, **(env or {})}


Stderr: TypeAlias = Callable[[str], object] | IO[str] | IO[bytes] | int | None


def check_stderr(stderr: Stderr) -> None:
    if stderr is None or callable(stderr):
        return
    try:
        descriptor = stderr if isinstance(stderr, int) else stderr.fileno()
    except (AttributeError, OSError):
        descriptor = subprocess.PIPE
    if isinstance(stderr, bool) or descriptor in (subprocess.PIPE, subprocess.STDOUT):
        raise TypeError(f"stderr takes a function of each line, a real file or subprocess.DEVNULL, not {stderr!r}")


async def _relay_lines(source: asyncio.StreamReader, callback: Callable[[str], object]) -> None:
    pacer = Pacer()
    while line := await _read_line(source):
        await pacer.step()
        text = line.decode(errors="replace").rstrip("\r\n")
        try:
            await resolve(callback(traffic.observer.masked(text) if traffic.observer else text))
        except Exception:
            logger.exception("The stderr callback failed")


async def _read_line(source: asyncio.StreamReader) -> bytes:
    try:
        return await source.readuntil()
    except asyncio.IncompleteReadError as end:
        return end.partial
    except asyncio.LimitOverrunError:
        return await source.read(MAX_LINE_BYTES)


if sys.platform == "win32":
    from duplex_mcp.client.transports.windows import CREATION_FLAGS, command_to_run
    from duplex_mcp.client.transports.windows import Job as ProcessTree
else:
    from duplex_mcp.client.transports.posix import ProcessGroup as ProcessTree


class _Child(asyncio.SubprocessProtocol):
    """The child's output and exit. Unlike `Process.wait`, `exited` ignores a grandchild that holds the pipes."""

    def __init__(self) -> None:
        self.output = asyncio.StreamReader(limit=READ_AHEAD_BYTES)
        self.errors = asyncio.StreamReader(limit=MAX_LINE_BYTES)
        self.exited = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self.output if fd == 1 else self.errors).feed_data(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 0:
            (self.output if fd == 1 else self.errors).feed_eof()

    def process_exited(self) -> None:
        self.exited.set()


class StdioTransport(Transport):
    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        inbox: Inbox,
        *,
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
        stderr: Stderr,
        max_bytes: int,
    ) -> None:
        self._command = [os.fspath(word) for word in command]
        self._inbox = inbox
        self._env = env
        self._cwd = cwd
        self._stderr = stderr
        self._max_bytes = max_bytes
        self._background = Background()
        self._tree: ProcessTree | None = None

    async def open(self) -> None:
        try:
            process = await self._start()
        except (OSError, ValueError) as error:
            raise ConnectionClosedError(f"Cannot start {self._command[0]}: {error}") from None
        self._input = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
        self._child.output.set_transport(cast(asyncio.Transport, process.get_pipe_transport(1)))
        readers = [self._background.spawn(self._read())]
        if callable(self._stderr):
            self._child.errors.set_transport(cast(asyncio.Transport, process.get_pipe_transport(2)))
            readers.append(self._background.spawn(_relay_lines(self._child.errors, self._stderr)))
        self._background.spawn(self._supervise(process, readers))

    async def send(self, data: bytes, *, repeatable: bool = False, headers: Mapping[str, str] | None = None) -> None:
        if self._input.get_write_buffer_size() > MAX_UNSENT_BYTES:
            raise MCPError(LIMIT_EXCEEDED, f"The server has left more than {MAX_UNSENT_BYTES} bytes of input unread")
        if not self._input.is_closing():
            self._input.write(data + b"\n")

    async def close(self) -> None:
        try:
            await self._stop()
        finally:
            self._kill()
            await self._background.close(EXIT_GRACE)

    async def _start(self) -> asyncio.SubprocessTransport:
        if sys.platform == "win32":
            command, env = command_to_run(self._command, self._env, self._cwd)
            flags = CREATION_FLAGS
        else:
            command, env, flags = self._command, self._env, 0
        process, self._child = await asyncio.get_running_loop().subprocess_exec(
            _Child,
            *command,
            stderr=subprocess.PIPE if callable(self._stderr) else self._stderr,
            env=env,
            cwd=self._cwd,
            start_new_session=True,
            creationflags=flags,
        )
        try:
            if sys.platform == "win32":
                self._tree = ProcessTree(process.get_pid())
            else:
                self._tree = ProcessTree(process.get_pid(), EXIT_GRACE)
        except OSError:
            process.close()
            raise
        return process

    async def _read(self) -> None:
        pacer = Pacer()
        try:
            while line := await self._read_line():
                if line.isspace():
                    await pacer.step()
                else:
                    check_density(line, self._max_bytes)
                    await self._inbox.receive(line)
        except MCPError as error:
            self._disconnect(error)
        else:
            # An exit status makes a better message, and usually follows at once.
            if not await self._exits_within(EXIT_GRACE):
                self._disconnect(ConnectionClosedError(f"The server {self._command[0]} closed its output"))

    async def _read_line(self) -> bytes:
        """The next line, which may be longer than the reader's buffer. Empty at the end of the output."""
        output, parts, size, is_whole = self._child.output, [], 0, False
        counted = 0
        try:
            while not is_whole:
                try:
                    part, is_whole = await output.readuntil(), True
                except asyncio.IncompleteReadError as end:
                    part, is_whole = end.partial, True
                except asyncio.LimitOverrunError as overrun:
                    part = await output.readexactly(overrun.consumed)
                parts.append(part)
                size += len(part) - part.endswith(b"\n")
                if size > self._max_bytes:
                    raise too_large(self._max_bytes)
                if not is_whole and self.recount:
                    counted = self.recount(counted, size)
        finally:
            if counted and self.recount:
                self.recount(counted, 0)
        return b"".join(parts)

    def _disconnect(self, error: MCPError) -> None:
        self._inbox.disconnected(error, for_good=True)
        self._background.spawn(self._stop())

    async def _supervise(self, process: asyncio.SubprocessTransport, readers: list[asyncio.Task[None]]) -> None:
        try:
            await self._child.exited.wait()
            self._kill()
            await asyncio.wait(readers, timeout=0.5)
            status = cast(int, process.get_returncode())
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            error = ConnectionClosedError(f"The server {self._command[0]} {how}", {"returncode": status})
            self._inbox.disconnected(error, for_good=True)
        finally:
            self._kill()
            process.close()  # the readers finish what they hold, and end

    async def _stop(self) -> None:
        if tree := self._tree:
            self._input.close()
            if not await self._exits_within(EXIT_GRACE) and self._tree:
                tree.terminate()
                await self._exits_within(EXIT_GRACE)
            self._kill()

    async def _exits_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._child.exited.wait(), seconds)
        return self._child.exited.is_set()

    def _kill(self) -> None:
        """Kill the child and its descendants only once, since the system may then reuse its process id."""
        if tree := self._tree:
            self._tree = None
            tree.kill()
