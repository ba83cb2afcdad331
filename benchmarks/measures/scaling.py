"""duplex-mcp at two sizes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from statistics import median

from benchmarks.answers import expect
from benchmarks.caller import STATELESS, calling, listening
from benchmarks.processes import serve_ours
from benchmarks.trials import Figures, Sampler

DELIVERIES_PER_SECOND = 50_000  # a count, not a time, so that both sizes do the same work
LINE = 'A line of a long result, with "quotes" and digits: 0123456789'.ljust(63) + "\n"


@asynccontextmanager
async def broadcast_cpu(sessions: int) -> AsyncIterator[Sampler]:
    async def sample(seconds: float) -> Figures:
        broadcasts = max(1, round(seconds * DELIVERIES_PER_SECOND / sessions))
        async with calling(server.port, STATELESS) as caller:
            before = server.cpu_seconds()
            for number in range(broadcasts):
                await caller.call("announce", {"number": number}, str(number))
                tick = {"jsonrpc": "2.0", "method": "bench/tick", "params": {"number": number}}
                for stream in streams:  # all of them before the next broadcast, so that no two share a write
                    message = await stream.receive()
                    expect(message == tick, "this broadcast", message)
            return {"µs": (server.cpu_seconds() - before) / (broadcasts * sessions) * 1e6}

    async with serve_ours(file="scaling.py") as server, listening(server.port, sessions) as streams:
        yield sample


@asynccontextmanager
async def result_time(mebibytes: int, revision: str) -> AsyncIterator[Sampler]:
    times = mebibytes * 2**20 // len(LINE)
    text = LINE * times

    async def sample(seconds: float) -> Figures:
        taken: list[float] = []
        deadline = time.perf_counter() + seconds / 2
        async with calling(server.port, revision) as caller:
            while len(taken) < 3 or time.perf_counter() < deadline:
                await caller.call("repeat", {"text": LINE, "times": times}, text)
                taken.append(caller.connection.seconds)
        return {"ms": median(taken) * 1e3}

    async with serve_ours(file="scaling.py") as server:
        yield sample
