"""The threads in which functions that are not async run.

Not a ThreadPoolExecutor: Python waits for those threads at exit, so one stuck function would hold the process for
ever. And a thread that only waits for its client, or whose call was cancelled, must not count against `Limits.threads`,
or a few such threads would leave none for other calls. Each of those two kinds has a limit of its own.
"""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import UNAVAILABLE, MCPError
from duplex_mcp.server.runtime.admission import NO_CHARGE, Charge, Quota
from duplex_mcp.server.runtime.call import current_call

logger = logging.getLogger("duplex_mcp")

T = TypeVar("T")


class Spawner:
    """Starts background tasks, logs their failures, and cancels them when the worker stops."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task failed: %s", error, exc_info=None if isinstance(error, MCPError) else error)

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def on_loop(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Awaitable[T]:
        """Do the work on the worker's event loop, whichever loop awaits it."""
        if self.is_own_thread():
            return work()
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(), self.loop))

    async def cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)


_wait_refusal: contextvars.ContextVar[MCPError | None] = contextvars.ContextVar("duplex_mcp_wait", default=None)


@dataclass(eq=False, slots=True)
class _Job:
    fn: Callable[[], Any]
    result: asyncio.Future[Any]
    charge: Charge
    is_counted: bool = True
    started: bool = False
    ended: bool = False
    set_aside_in: Quota | None = None  # what it counts against, when that is not the limit on running threads


class Threads:
    """A pool of daemon threads, in which callers take turns. Everything but `wait_for` is called on the event loop."""

    def __init__(self, limits: Limits) -> None:
        self._limit = limits.threads
        self._spare = int(round(limits.threads * (1 - limits.caller_share), 6))  # for callers with none running
        self._waiting = Quota("waiting_threads", limits.waiting_threads, limits.caller_share)
        # One fewer, so that `threads=1` never runs a function beside a cancelled one.
        self._cancelled = Quota("threads", limits.threads - 1, limits.caller_share, by_connection=False)
        self._loop = asyncio.get_running_loop()
        self._busy = 0
        self._running = Counter[str]()  # by caller
        self._queues: OrderedDict[str, OrderedDict[_Job, None]] = OrderedDict()  # by caller, in the order of turns
        # All threads share one inbox, so one that is awake takes the next job, and the others sleep on.
        self._inbox = SimpleQueue[_Job | None]()
        self._idle = 0  # threads beyond those that the jobs under way need
        self._ended = deque[tuple[_Job, object, BaseException | None]]()
        self._is_collecting = False
        self._closed = False
        self._local = threading.local()

    async def call(self, fn: Callable[[], Any]) -> Any:
        """Await a function that is async, and run any other in a thread."""
        return await (fn() if inspect.iscoroutinefunction(fn) else self.run(fn))

    async def run(self, fn: Callable[[], Any], *, outlast_cancel: bool = False) -> Any:
        """A function cannot be interrupted. With `outlast_cancel`, a cancellation is raised only once it has ended."""
        call, result = current_call.get(), self._loop.create_future()
        charge = call.exchange.charge if call else NO_CHARGE
        job = _Job(partial(contextvars.copy_context().run, fn), result, charge)
        if self._queues or self._busy >= self._limit or not self._idle:
            self._queues.setdefault(charge.key.id, OrderedDict())[job] = None
            self._start_queued()
        else:
            self._start(job)
        try:
            value = await (asyncio.shield(result) if outlast_cancel else result)
        except asyncio.CancelledError:
            self._cancel(job)
            await asyncio.wait([result])
            raise
        return await value if inspect.isawaitable(value) else value

    def start(self, fn: Callable[[], T]) -> asyncio.Future[T]:
        """Start a function at once, in an empty context. No limit counts it, so its caller must have its own."""
        result: asyncio.Future[T] = self._loop.create_future()
        self._start(_Job(partial(contextvars.Context().run, fn), result, NO_CHARGE, is_counted=False))
        return result

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """From any other thread: run a coroutine on the event loop."""
        if job := getattr(self._local, "job", None):
            coroutine = self._while_waiting(job, coroutine)
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None  # which `except Exception` lets through, as in async code

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle -= 1
            self._inbox.put(None)

    async def _while_waiting(self, job: _Job, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a thread's coroutine. If `waiting_threads` is full, the thread counts as running, and may not ask."""
        try:
            self._set_aside(job, self._waiting)
        except MCPError as refusal:
            _wait_refusal.set(MCPError(refusal.code, refusal.message, refusal.data))
        try:
            return await coroutine
        finally:
            if job.set_aside_in is self._waiting:
                self._waiting.give_back(job.charge.key)
                job.set_aside_in = None
                self._count(job, 1)
                if job.result.cancelled():
                    self._cancel(job)

    def _cancel(self, job: _Job) -> None:
        if not job.started:
            self._dequeue(job)
            job.result.cancel()
        elif not job.ended:
            with suppress(MCPError):  # it then counts as running, against its own caller
                self._set_aside(job, self._cancelled)

    def _set_aside(self, job: _Job, quota: Quota) -> None:
        if job.set_aside_in is None:
            quota.take(job.charge.key)
            job.set_aside_in = quota
            self._count(job, -1)
            self._start_queued()

    def _count(self, job: _Job, change: int) -> None:
        if not job.is_counted:
            return
        caller = job.charge.key.id
        self._busy += change
        if running := self._running.pop(caller, 0) + change:
            self._running[caller] = running

    def _dequeue(self, job: _Job) -> None:
        queue = self._queues[job.charge.key.id]
        del queue[job]
        if queue:
            self._queues.move_to_end(job.charge.key.id)
        else:
            del self._queues[job.charge.key.id]

    def _next_job(self) -> _Job | None:
        """A caller with nothing running goes first. The search is short, since few callers can have a thread."""
        if not self._queues or self._busy >= self._limit + self._spare:
            return None
        queue = next((queue for caller, queue in self._queues.items() if caller not in self._running), None)
        if queue is None and self._busy < self._limit:
            queue = next(iter(self._queues.values()))
        return next(iter(queue)) if queue else None

    def _start_queued(self) -> None:
        while job := self._next_job():
            if self._busy and not self._ensure_idle_thread():
                return  # the system allows no more threads, so the job waits for one that is running
            self._dequeue(job)
            self._start(job)

    def _start(self, job: _Job) -> None:
        job.started = True
        if not job.result.cancelled() and not self._ensure_idle_thread():
            job.result.set_exception(MCPError(UNAVAILABLE, "The system lets this server start no more threads"))
        if job.result.done():
            job.ended = True
            return
        self._count(job, 1)
        job.charge.retain()  # the thread keeps the arguments, even if the call ends first
        self._idle -= 1
        self._inbox.put(job)

    def _ensure_idle_thread(self) -> bool:
        if not self._idle:
            with suppress(RuntimeError):  # a limit on the process's threads, or on the memory for their stacks
                threading.Thread(target=self._work, name="duplex-mcp", daemon=True).start()
                self._idle += 1
        return self._idle > 0

    def _work(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            while job := self._inbox.get():
                self._local.job = job
                self._ended.append((job, *_attempt(job.fn)))
                del job, self._local.job
                if not self._is_collecting:  # waking the loop is a system call, so jobs that end together share one
                    self._is_collecting = True
                    self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._is_collecting = False
        for _ in range(len(self._ended)):
            self._finish(*self._ended.popleft())

    def _finish(self, job: _Job, value: object, error: BaseException | None) -> None:
        if self._closed or self._idle >= self._limit:
            self._inbox.put(None)
        else:
            self._idle += 1
        job.ended = True
        job.charge.release()
        if job.set_aside_in:
            job.set_aside_in.give_back(job.charge.key)
        else:
            self._count(job, -1)
        self._start_queued()
        if isinstance(error, asyncio.CancelledError):
            job.result.cancel()
        elif error and not job.result.done():
            job.result.set_exception(error)
        elif not job.result.done():
            job.result.set_result(value)


def check_thread_may_wait() -> None:
    """Before a request to the client: raise if it comes from a thread for which `waiting_threads` had no room."""
    if refusal := _wait_refusal.get():
        raise refusal


def _attempt(fn: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return fn(), None
    except (StopIteration, GeneratorExit) as stop:  # a future cannot carry these to the coroutine that awaits it
        error = RuntimeError(f"The function raised {type(stop).__name__}")
        error.__cause__ = stop
        return None, error
    except BaseException as error:
        return None, error
