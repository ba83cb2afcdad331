"""The stdio transport: one JSON-RPC message a line.

Threads do the reading and writing, not the event loop's pipes, so that files, terminals and Windows work too.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import BinaryIO

from duplex_mcp import traffic
from duplex_mcp.limits import MIB, Limits
from duplex_mcp.server.caller import STDIO_ID
from duplex_mcp.server.connection import Connection, connect
from duplex_mcp.server.runtime.threads import Threads
from duplex_mcp.server.server import Server, runner_of


@cache
def claim_streams() -> tuple[BinaryIO, int]:
    """Keep the real input and output for the protocol, and return them.

    From here on, whatever this process or a child of it prints goes to standard error, and what it reads is empty.
    Text that `print` has buffered so far is not flushed first, so that goes to standard error too.
    """
    source, sink = os.fdopen(os.dup(0), "rb"), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()
    sys.stdout = sys.stderr
    return source, sink


def serve_stdio(server: Server) -> None:
    with asyncio.Runner() as runner, _woken_by_signals(runner.get_loop()):
        serving = runner.get_loop().create_task(serve_stdio_async(server))

        async def wait() -> None:
            await serving  # Ctrl+C cancels this, and through it the server

        while not serving.done():
            try:
                runner.run(wait())
            except SystemExit as error:  # asyncio stops the loop for it, but only the task that raised it has ended
                if not serving.done():
                    logging.getLogger("duplex_mcp").error("A task raised %r, which does not stop the server", error)
            except KeyboardInterrupt:  # `run` makes SIGTERM raise it during the start
                if not serving.cancelling() and serving.cancel():  # or the closing loop would cancel tasks in no order
                    with suppress(asyncio.CancelledError):
                        runner.run(wait())
                raise
        serving.result()


@contextmanager
def _woken_by_signals(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Only the main thread runs a handler. If another thread got the signal, an idle loop would never notice it."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():  # Windows's loop does this
        yield
        return
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        loop.add_reader(reader, reader.recv, 4096)
        earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            loop.remove_reader(reader)


async def serve_stdio_async(server: Server) -> None:
    source, sink = claim_streams()
    loop, runner, ended = asyncio.get_running_loop(), runner_of(server), asyncio.Event()
    limits, output = runner.state.limits, _Output(sink, on_broken=ended.set)

    async def drain() -> None:
        await worker.drain(limits.shutdown_grace)
        ended.set()

    async with runner.running() as worker, connect(runner, output.send, local_id=STDIO_ID) as connection:
        with _on_sigterm(lambda: loop.call_soon_threadsafe(lambda: worker.spawner.spawn(drain()))):
            reading = (source, limits.body_bytes, connection, loop, ended.set)
            threading.Thread(target=_read_lines, args=reading, name="duplex-mcp-stdin", daemon=True).start()
            await ended.wait()
            await connection.finish()
    await output.flush(limits.write_timeout)


@contextmanager
def _on_sigterm(action: Callable[[], object]) -> Iterator[None]:
    """Handle SIGTERM inside the block.

    Not `loop.add_signal_handler`: through its pipe, terminating a forked child would reach this process.
    """

    def handle(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        action()

    def reset_in_child() -> None:
        # A handler in Python would not run while the child is in C code, or is just entering a system call.
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset_in_child)
    earlier = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


class _Output:
    """Messages that arrive during one write share the next."""

    def __init__(self, sink: int, on_broken: Callable[[], None]) -> None:
        self._sink = sink
        self._on_broken = on_broken
        self._thread = Threads(Limits(threads=1))
        self._waiting = bytearray()
        self._writer: asyncio.Task[None] | None = None

    async def send(self, message: bytes) -> None:
        if traffic.observer:
            traffic.observer.message(traffic.CLIENT, message, is_sent=True)
        self._waiting += message + b"\n"
        self._writer = self._writer or asyncio.create_task(self._write())
        if len(self._waiting) > MIB:
            await self.flush(None)

    async def flush(self, timeout: float | None) -> None:
        if self._writer:
            await asyncio.wait([self._writer], timeout=timeout)

    async def _write(self) -> None:
        try:
            while self._waiting:
                data, self._waiting = self._waiting, bytearray()
                await self._thread.run(partial(_write_all, self._sink, memoryview(data)))
        except OSError:
            self._on_broken()
        self._writer = None


def _write_all(sink: int, data: memoryview) -> None:
    while data:
        data = data[os.write(sink, data) :]


def _read_lines(
    source: BinaryIO, limit: int, connection: Connection, loop: asyncio.AbstractEventLoop, on_end: Callable[[], None]
) -> None:
    most = limit + len(b"x\r\n")
    with suppress(RuntimeError, CancelledError):  # the loop has stopped
        with suppress(OSError):
            while line := source.readline(most):
                part, tail = line, b""
                while len(part) == most and not part.endswith(b"\n"):  # too long: its two ends earn the refusal
                    part = source.readline(most)
                    tail = (tail + part)[-1000:]
                if message := (line + tail).strip():
                    if traffic.observer:
                        loop.call_soon_threadsafe(
                            partial(traffic.observer.message, traffic.CLIENT, message, is_sent=False)
                        )
                    asyncio.run_coroutine_threadsafe(connection.receive(message), loop).result()
        loop.call_soon_threadsafe(on_end)
