"""Timeouts that stop while the user's own code runs, waits between attempts, and background work."""

import asyncio
import logging
import random
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from types import TracebackType
from typing import Self

from duplex_mcp.logs import escape_controls
from duplex_mcp.protocol.errors import MCPError, RequestTimeoutError

current_deadline: ContextVar["Deadline | None"] = ContextVar("current_deadline", default=None)

STEPS_PER_TURN = 50
MAX_TIMEOUT = 3600.0
"""The seconds to which progress may extend a request, by default."""


class Deadline:
    """`asyncio.timeout` that can be paused, and extended to `maximum` seconds. It raises RequestTimeoutError."""

    def __init__(self, seconds: float, method: str, *, maximum: float = 0.0) -> None:
        self._seconds = seconds
        self._maximum = maximum
        self._spare = maximum - seconds if maximum > seconds else 0.0  # what extensions may still add
        self._method = method
        self._timeout = asyncio.timeout(None if seconds == float("inf") else seconds)
        self._remaining: float | None = None
        self._pauses = 0
        self.refusal: MCPError | None = None  # the server's last request to retry later, for the timeout's message

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._outer = current_deadline.get()
        self._token = current_deadline.set(self)
        self._running = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._running = False
        current_deadline.reset(self._token)
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            cause = f". It last said: {self.refusal.message}" if self.refusal else ""
            late = f"The server did not answer {self._method} in {self._seconds:g} s{cause}"
            if self._maximum > self._seconds and not self._spare:
                late = f"The server did not finish {self._method} within max_timeout ({self._maximum:g} s){cause}"
            raise RequestTimeoutError(late) from None

    def extend(self) -> None:
        """Start the seconds again, as far as the maximum allows."""
        if self._spare and self._is_live():
            self.pause()
            assert self._remaining is not None
            added = min(self._seconds - self._remaining, self._spare)
            self._remaining += added
            self._spare -= added
            self.resume()

    def extend_to_maximum(self) -> None:
        """Add all the time that is left below the maximum."""
        if self._spare and self._is_live():
            self.pause()
            assert self._remaining is not None
            self._remaining += self._spare
            self._spare = 0.0
            self.resume()

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1 and self._is_live() and (when := self._timeout.when()) is not None:
            self._remaining = when - asyncio.get_running_loop().time()
            self._timeout.reschedule(None)
        if self._outer:
            self._outer.pause()

    def resume(self) -> None:
        self._pauses -= 1
        if self._pauses == 0 and self._is_live() and self._remaining is not None:
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._remaining)
        if self._outer:
            self._outer.resume()

    def _is_live(self) -> bool:
        return self._running and not self._timeout.expired()


class Pacer:
    """Gives the event loop a turn now and then, in a loop over input that has already arrived.

    Such a loop never waits, so a flood would hold up every other task, and the timeout that should end it.
    """

    def __init__(self) -> None:
        self._steps = 0

    async def step(self) -> None:
        self._steps += 1
        if self._steps % STEPS_PER_TURN == 0:
            await asyncio.sleep(0)


def check_timeout(seconds: float, option: str = "timeout") -> float:
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"{option} takes a positive number of seconds, or float('inf'), not {seconds!r}")
    return seconds


@contextmanager
def paused(deadlines: Iterable[Deadline | None] | None = None) -> Iterator[None]:
    """Stop these clocks for the block: by default, those that the current task runs under."""
    stopped = [deadline for deadline in ([current_deadline.get()] if deadlines is None else deadlines) if deadline]
    for deadline in stopped:
        deadline.pause()
    try:
        yield
    finally:
        for deadline in stopped:
            deadline.resume()


def backoff(longest: float = 1.0) -> Iterator[float]:
    """Growing waits, spread so that the clients of a restarted server do not all return together."""
    wait = 0.05
    while True:
        yield wait * random.uniform(0.5, 1)
        wait = min(wait * 2, longest)


def escape_record(record: logging.LogRecord) -> bool:
    """A filter for a logger whose messages quote a peer."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = escape_controls(message), None
    return True


logger = logging.getLogger("duplex_mcp.client")
logger.addFilter(escape_record)


class Background:
    """Tasks that end together. Unlike a TaskGroup, one that fails is logged and disturbs nothing else."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[object, object, None], context: Context | None = None) -> asyncio.Task[None]:
        """Start a task, in a copy of this context or the current one."""
        context = copy_context() if context is None else context.copy()
        context.run(current_deadline.set, None)
        task = asyncio.create_task(work, context=context)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def wait(self, seconds: float) -> None:
        """Until the tasks that run now have ended, or the time is up."""
        if self._running:
            await asyncio.wait(self._running, timeout=seconds)

    async def close(self, grace: float = 0) -> None:
        others = self._running - {asyncio.current_task()}
        if not others:
            return
        try:
            # Even with no grace, a task gets its first turn, so that its own clean-up runs.
            await asyncio.wait(others, timeout=grace)
        finally:
            for task in others:
                task.cancel()
        await asyncio.wait(others)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("The client's background work failed", exc_info=error)
