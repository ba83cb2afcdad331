"""Durable calls: their cost beside DBOS alone, and the cost of those that wait."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from itertools import count
from tempfile import TemporaryDirectory

from benchmarks.answers import check_question, check_text, expect
from benchmarks.caller import STATELESS, Caller, calling
from benchmarks.load import apply_load
from benchmarks.processes import SERVERS, Service, serve_ours, spawned
from benchmarks.trials import Figures, Sampler
from benchmarks.wire import JSON

DATABASES = ("SQLite", "Postgres")
IDLE_SECONDS = 10  # twice the period of a worker's count of waiting calls


@contextmanager
def _database(kind: str) -> Iterator[str]:
    if kind == "SQLite":
        with TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/calls.db"
    else:
        from tests.support.postgres import PostgresServer  # only these rows need the `test` extra

        with PostgresServer() as server:
            yield server.new_database()


def _worker(url: str) -> AbstractAsyncContextManager[Service]:
    return serve_ours(file="ours_durable.py", BENCH_DATABASE=url)


@asynccontextmanager
async def bare_workflow_cpu(database: str, style: str) -> AsyncIterator[Sampler]:
    """`style` is "async", for steps like the tool's, or "sync", for plain functions in one thread."""

    async def sample(seconds: float) -> Figures:
        process.stdin.write(f"{seconds}\n".encode())
        line = await process.stdout.readline()
        expect(line, "a figure", "the end of the output")
        return {"CPU, ms": float(line) * 1e3}

    with _database(database) as url:
        async with spawned(sys.executable, str(SERVERS / "bare_dbos.py"), style, BENCH_DATABASE=url) as process:
            yield sample


@asynccontextmanager
async def durable_call_cpu(database: str) -> AsyncIterator[Sampler]:
    async def sample(seconds: float) -> Figures:
        load = await apply_load([server], STATELESS, Caller.add, seconds, clients=1)
        return {"CPU, ms": load.microseconds_per_call() / 1e3}

    with _database(database) as url:
        async with _worker(url) as server:
            yield sample


class _WaitingCalls:
    """Calls that have asked their question, oldest first."""

    def __init__(self) -> None:
        self._numbers = count()
        self._retries: deque[JSON] = deque()

    async def add(self, port: int, calls: int) -> None:
        async with calling(port, STATELESS) as caller:
            for _ in range(calls):
                params = {"name": "ask", "arguments": {"a": next(self._numbers)}}
                pause = await caller.request("tools/call", params)
                expect(len(pause.get("inputRequests", ())) == 1, "one input request", pause)
                [(key, question)] = pause["inputRequests"].items()
                check_question(question)
                answers = {key: {"action": "accept", "content": {"b": 1}}}
                self._retries.append({**params, "requestState": pause["requestState"], "inputResponses": answers})

    async def finish_oldest(self, port: int) -> None:
        retry = self._retries.popleft()
        async with calling(port, STATELESS) as caller:
            check_text(await caller.request("tools/call", retry), str(retry["arguments"]["a"] + 1))


@asynccontextmanager
async def waiting_calls(database: str, calls: int) -> AsyncIterator[Sampler]:
    """Each sample kills the worker and starts another. The memory is that of the first, which began all the calls."""

    async def sample(_: float) -> Figures:
        nonlocal server
        await worker.aclose()
        killed = time.perf_counter()
        server = await worker.enter_async_context(_worker(url))
        await waiting.finish_oldest(server.port)
        takeover = time.perf_counter() - killed
        await waiting.add(server.port, 1)
        before, start = server.cpu_seconds(), time.perf_counter()
        await asyncio.sleep(IDLE_SECONDS)
        cores = (server.cpu_seconds() - before) / (time.perf_counter() - start)
        return {"idle CPU, cores": cores, "memory, MiB": memory / 2**20, "takeover, s": takeover}

    waiting = _WaitingCalls()
    with _database(database) as url:
        async with AsyncExitStack() as worker:
            server = await worker.enter_async_context(_worker(url))
            await waiting.add(server.port, calls)
            memory = server.resident_bytes()
            yield sample
