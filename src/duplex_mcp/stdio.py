"""The stdio transport: one JSON-RPC message a line."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import BinaryIO

from duplex_mcp.server.connection import Connection
from duplex_mcp.server.server import Server, core_of


@cache
def claim_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keep the real input and output for the protocol, and return them.

    From here on, whatever this process or a child of it prints goes to standard error, and what it reads is empty.
    Text that `print` has buffered so far is not flushed first, so that goes to standard error too.
    """
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()
    sys.stdout = sys.stderr
    return source, sink


def serve_stdio(server: Server) -> None:
    asyncio.run(_serve(server, *claim_streams()))


async def _serve(server: Server, source: BinaryIO, sink: BinaryIO) -> None:
    # Threads, not the event loop's pipes: these also work on files, terminals and Windows.
    loop, core = asyncio.get_running_loop(), core_of(server)
    writer = ThreadPoolExecutor(1, thread_name_prefix="duplex-mcp-stdout")
    ended = asyncio.Event()

    async def send(message: bytes) -> None:
        try:
            await loop.run_in_executor(writer, _write_all, sink, message + b"\n")
        except OSError:
            ended.set()

    async def drain() -> None:
        await core.running_worker().drain(core.limits.shutdown_grace)
        ended.set()

    async with server.connect(send) as connection:
        with suppress(NotImplementedError, RuntimeError):  # on Windows, or off the main thread
            loop.add_signal_handler(signal.SIGTERM, lambda: core.running_worker().spawn(drain()))
        reading = (source, core.limits.body_bytes, connection, loop, ended.set)
        threading.Thread(target=_read_lines, args=reading, name="duplex-mcp-stdin", daemon=True).start()
        await ended.wait()
        await connection.finish()


def _read_lines(
    source: BinaryIO, limit: int, connection: Connection, loop: asyncio.AbstractEventLoop, on_end: Callable[[], None]
) -> None:
    with suppress(RuntimeError, CancelledError):  # the loop has stopped
        with suppress(OSError):
            while line := source.readline(limit + 3):
                rest = line
                while len(rest) == limit + 3 and not rest.endswith(b"\n"):  # too long: its start earns the refusal
                    rest = source.readline(limit + 3)
                if line := line.strip():
                    asyncio.run_coroutine_threadsafe(connection.receive(line), loop).result()
        loop.call_soon_threadsafe(on_end)


def _write_all(sink: BinaryIO, data: bytes) -> None:
    sink.write(data)
    sink.flush()
