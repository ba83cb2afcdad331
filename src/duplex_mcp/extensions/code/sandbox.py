"""The processes of pydantic-monty: those that check types, and those that run programs."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic_monty import (
    AsyncMonty,
    AsyncMontySession,
    AsyncSnapshot,
    MontyCrashedError,
    MontyTypingError,
    OSPolicy,
    ResourceLimits,
)

from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import limit_exceeded
from duplex_mcp.server.runtime.admission import Charge

T = TypeVar("T")

CHECKS_PER_SESSION = 500
CHECK_SECONDS = 20.0
PATIENCE_SECONDS = 0.05
"""How long a program that waits keeps its process. Most tools answer sooner, which saves a snapshot."""
TURN_SECONDS = 1.0
"""After this long, a program gives up its process at its next wait, however short that is."""
CLOSE_SECONDS = 0.02

# Every checked text starts with a mistake, so none runs, and the session keeps nothing of it for the next.
_NEVER_RUNS = '_: int = ""\n'
_ASK_THE_HOST: OSPolicy = {"datetime": "call_host", "sleep": "call_host", "random_start": "call_host"}


@dataclass(slots=True)
class _Share:
    """What one caller uses."""

    processes: asyncio.Semaphore
    programs: int = 0


@dataclass(slots=True)
class _Checker:
    """A session that is kept between checks. A new one takes twenty times as long, to read the builtins' types."""

    session: AsyncMontySession
    checks: int = 0


class Sandboxes:
    """One worker's processes, and each caller's share of them."""

    def __init__(self, pool: AsyncMonty, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self._processes = asyncio.Semaphore(limits.sandboxes)
        self._shares: dict[str, _Share] = {}
        self._programs = 0
        self._checkers: list[_Checker] = []

    @classmethod
    @asynccontextmanager
    async def open(cls, limits: Limits) -> AsyncIterator["Sandboxes"]:
        clock: Literal["cpu", "wall"] = "cpu" if sys.platform == "linux" else "wall"
        pool = AsyncMonty(
            min_processes=0,
            max_processes=2 * limits.sandboxes,  # as many again may be idle checkers
            execution_clock=clock,
            request_timeout=limits.program_timeout + CHECK_SECONDS,
        )
        try:
            async with pool:
                sandboxes = cls(pool, limits)
                try:
                    yield sandboxes
                finally:
                    while sandboxes._checkers:
                        await sandboxes._checkers.pop().session.__aexit__(None, None, None)
        finally:
            # The pool's thread aborts the process if it is still inside the interpreter when that exits.
            await asyncio.sleep(CLOSE_SECONDS)

    @contextmanager
    def admit(self, caller: str, *, has_begun: bool) -> Iterator[None]:
        """Count a program. One that began in an earlier process is never refused."""
        limits = self.limits
        share = self._shares.get(caller) or _Share(asyncio.Semaphore(max(1, limits.sandboxes // 2)))
        if share.programs >= limits.programs_per_caller and not has_begun:
            raise limit_exceeded("programs_per_caller", limits.programs_per_caller)
        if self._programs >= limits.programs and not has_begun:
            raise limit_exceeded("programs", limits.programs)
        self._shares[caller] = share
        share.programs += 1
        self._programs += 1
        try:
            yield
        finally:
            share.programs -= 1
            self._programs -= 1
            if not share.programs:
                del self._shares[caller]

    @asynccontextmanager
    async def turn(self, caller: str) -> AsyncIterator[None]:
        """The right to use one process. A caller gets at most half of them."""
        async with self._shares[caller].processes, self._processes:
            yield

    async def check(self, caller: str, stubs: str, code: str) -> tuple[str, int]:
        """The type checker's report, and the line in it at which the program starts."""
        before = _NEVER_RUNS + stubs
        async with self.turn(caller):
            while True:
                checker = self._checkers.pop() if self._checkers else await self._new_checker()
                try:
                    return await self._report(checker, before + code), before.count("\n") + 1
                except MontyCrashedError:
                    if checker.checks == 1:  # an older one may have died while it was idle
                        raise

    async def _new_checker(self) -> _Checker:
        limits: ResourceLimits = {"max_suspensions": sys.maxsize}  # it asks the host about each unknown import
        session = self.pool.checkout(type_check=True, type_check_format="concise", limits=limits)
        return _Checker(await session.__aenter__())

    async def _report(self, checker: _Checker, text: str) -> str:
        checker.checks += 1
        is_kept = False
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                await checker.session.feed_run(text)
        except MontyTypingError as error:
            is_kept = checker.checks < CHECKS_PER_SESSION
            return error.display()
        finally:
            if is_kept:
                self._checkers.append(checker)
            else:
                await checker.session.__aexit__(None, None, None)
        raise RuntimeError("The type checker passed a text that starts with a mistake")


class Run:
    """One program in the sandbox. While it waits, it is only a snapshot in this process's memory."""

    step: AsyncSnapshot
    """Where the program is. It changes during `wait_for`."""

    def __init__(
        self, sandboxes: Sandboxes, caller: str, charge: Charge, on_print: Callable[[str, str], None], steps: int
    ) -> None:
        self._sandboxes = sandboxes
        self._caller = caller
        self._charge = charge
        self._on_print = on_print
        self._limits: ResourceLimits = {
            "max_feed_duration_secs": sandboxes.limits.program_cpu,
            "max_memory": sandboxes.limits.program_memory_bytes,
            "max_suspensions": steps + 1,
        }
        self._held = AsyncExitStack()
        self._turn_ends = 0.0

    async def start(self, prelude: str, code: str) -> None:
        await self._check_out()
        await self._session.feed_run(prelude)
        self.step = await self._session.feed_start(code, print_callback=self._on_print)

    async def _check_out(self) -> None:
        await self._held.enter_async_context(self._sandboxes.turn(self._caller))
        session = self._sandboxes.pool.checkout(limits=self._limits, os_policy=_ASK_THE_HOST)
        self._session = await self._held.enter_async_context(session)
        self._turn_ends = time.monotonic() + TURN_SECONDS

    async def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Await something, and give up the process meanwhile unless that is quick."""
        task = asyncio.create_task(work)
        try:
            if time.monotonic() < self._turn_ends:
                await asyncio.wait([task], timeout=PATIENCE_SECONDS)
            if not task.done():
                await self._park_until(task)
            return task.result()
        finally:
            task.cancel()

    async def _park_until(self, task: asyncio.Task[Any]) -> None:
        snapshot = await self._session.dump()
        await self.close()
        if refusal := self._charge.refusal(len(snapshot)):
            raise refusal
        self._charge.add(len(snapshot))
        try:
            await task
            await self._check_out()
            self.step = await self._session.load_snapshot(snapshot, print_callback=self._on_print)
        finally:
            self._charge.add(-len(snapshot))

    async def variable(self, name: str) -> object:
        """The value of a global, once the program has ended."""
        return await self._session.feed_run(name)

    async def close(self) -> None:
        await self._held.aclose()
