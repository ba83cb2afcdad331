"""The client for code that does not use `await`, and the thread that runs its event loop."""

import asyncio
import concurrent.futures
import inspect
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

from duplex_mcp.client.callbacks import resolve
from duplex_mcp.client.client import Client, ClientOptions, Params, RequestOptions
from duplex_mcp.client.targets import Target
from duplex_mcp.client.watch import Change
from duplex_mcp.protocol.errors import ConnectionClosedError
from duplex_mcp_types import Implementation, Result, ServerCapabilities

T = TypeVar("T")

SIGNAL_INTERVAL = 0.1
"""How often a waiting thread looks for Ctrl-C, which does not end a wait on Windows."""
CANCEL_TIMEOUT = 10.0
"""How long an interrupted caller waits for its work to clean up."""

_caller: ContextVar["_Caller | None"] = ContextVar("caller", default=None)

P = ParamSpec("P")


class _Caller:
    """A thread that waits for a result, and meanwhile runs its request's callbacks."""

    def __init__(self) -> None:
        self.jobs = queue.SimpleQueue[tuple[Callable[[], object], concurrent.futures.Future[object]] | None]()
        self.is_waiting = True
        self.finished = threading.Event()

    def finish(self) -> None:
        """It is called on the event loop, as `put` is, so that no job is queued after the end."""
        self.is_waiting = False
        self.jobs.put(None)
        self.finished.set()

    def serve(self) -> None:
        """Run callbacks until the work has finished."""
        task = _current_task()
        cancellations = task.cancelling() if task else 0
        while True:
            try:
                job = self.jobs.get(timeout=SIGNAL_INTERVAL)
            except queue.Empty:
                # Under asyncio.run, Ctrl-C cancels the main task and raises nothing.
                if task and task.cancelling() > cancellations:
                    raise asyncio.CancelledError from None
                continue
            if job is None:
                return
            callback, outcome = job
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(callback())
                except Exception as error:
                    outcome.set_exception(error)
                except BaseException:
                    outcome.set_exception(concurrent.futures.CancelledError())
                    raise

    def cancel_jobs(self) -> None:
        with suppress(queue.Empty):
            while job := self.jobs.get_nowait():
                job[1].cancel()


class Portal:
    """Runs coroutines for any thread, whether or not that thread has a running loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopped = asyncio.Event()
        self._is_open = True
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="duplex-mcp client", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel whatever still runs, and let the thread end."""
        with self._lock:
            self._is_open = False
            self._loop.call_soon_threadsafe(self._stopped.set)

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work()` in a copy of the caller's context. An interruption, such as Ctrl-C, cancels it."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("An async callback cannot use its SyncClient. Make the callback a plain function")
        caller = _Caller()
        tasks: list[asyncio.Task[T]] = []

        async def run() -> T:
            _caller.set(caller)
            return await work()

        def start() -> None:
            tasks.append(asyncio.create_task(run()))
            tasks[0].add_done_callback(lambda _: caller.finish())

        try:
            if not self._schedule(start):
                raise ConnectionClosedError("The client is closed")
            caller.serve()
        except BaseException:
            if self._schedule(lambda: [task.cancel() for task in tasks]):
                caller.finished.wait(CANCEL_TIMEOUT)
                caller.cancel_jobs()
            raise
        if tasks[0].cancelled():
            raise ConnectionClosedError("The client is closed")
        return tasks[0].result()

    @contextmanager
    def enter(self, manager: Callable[[], AbstractAsyncContextManager[T]]) -> Iterator[T]:
        """An async context manager as a blocking one. One task enters and leaves it, as a lifespan may need."""
        leaving = asyncio.Event()

        async def hold(entered: asyncio.Future[T]) -> None:
            async with manager() as value:
                entered.set_result(value)
                await leaving.wait()

        async def start() -> tuple[T, asyncio.Task[None]]:
            entered: asyncio.Future[T] = self._loop.create_future()
            holder = asyncio.create_task(hold(entered))
            either: list[asyncio.Future[Any]] = [entered, holder]
            try:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                holder.cancel()
                await asyncio.wait([holder])
                raise
            if holder.done():
                holder.result()
            return entered.result(), holder

        async def stop() -> None:
            leaving.set()
            await holder

        value, holder = self.call(start)
        try:
            yield value
        finally:
            if self._is_open:
                self.call(stop)

    def _schedule(self, callback: Callable[[], object]) -> bool:
        with self._lock:
            if self._is_open:
                self._loop.call_soon_threadsafe(callback)
            return self._is_open

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())


def _off_the_loop(callback: Callable[..., object]) -> Callable[..., object]:
    """Make a plain callback run in the thread that waits for its request, or else in a worker thread."""
    if inspect.iscoroutinefunction(callback) or inspect.iscoroutinefunction(type(callback).__call__):
        return callback

    async def run(*arguments: object) -> object:
        caller = _caller.get()
        if not (caller and caller.is_waiting):
            return await resolve(await asyncio.to_thread(callback, *arguments))
        outcome = concurrent.futures.Future[object]()
        caller.jobs.put((partial(callback, *arguments), outcome))
        return await resolve(await asyncio.wrap_future(outcome))

    return run


def _current_task() -> asyncio.Task[object] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _blocking(method: Callable[Concatenate[Client, P], Awaitable[T]]) -> "Callable[Concatenate[SyncClient, P], T]":
    @wraps(method)
    def call(self: "SyncClient", /, *args: P.args, **options: P.kwargs) -> T:
        return self._opened.call(partial(method, self._client, *args, **_with_blocking_callbacks(options)))

    return call


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncIterator[T]],
) -> "Callable[Concatenate[SyncClient, P], Iterator[T]]":
    @wraps(method)
    def iterate(self: "SyncClient", /, *args: P.args, **options: P.kwargs) -> Iterator[T]:
        return _items_of(method(self._client, *args, **options), self._opened)

    return iterate


class SyncClient:
    """A `Client` whose methods block, for scripts and notebooks. It is open inside `with`, or from `open` to `close`.

    It takes the options of `Client`, and may be used from several threads and inside a running event loop. A plain
    callback runs in the thread that made the request, so it may block. Ctrl-C cancels the request on the server.
    """

    def __init__(self, target: Target, **options: Unpack[ClientOptions]) -> None:
        self._client = Client(target, **_with_blocking_callbacks(options))
        self._stack = ExitStack()
        self._portal: Portal | None = None

    def open(self) -> Self:
        """Connect, for use across a notebook's cells."""
        if self._portal:
            raise RuntimeError("This client is already open")
        with ExitStack() as stack:
            portal = Portal()
            stack.callback(portal.close)
            stack.enter_context(portal.enter(lambda: self._client))
            self._stack, self._portal = stack.pop_all(), portal
        return self

    def close(self) -> None:
        """End the session, and a child process."""
        self._portal = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        """Whether it has been opened, and not closed. Its server may have gone all the same."""
        return self._portal is not None

    @property
    def revision(self) -> str:
        """The revision in use."""
        return self._client.revision

    @property
    def server_info(self) -> Implementation | None:
        """The server's name and version. A stateless server need not give them."""
        return self._client.server_info

    @property
    def server_capabilities(self) -> ServerCapabilities:
        """What the server has declared."""
        return self._client.server_capabilities

    @property
    def instructions(self) -> str | None:
        """The server's advice on how to use it."""
        return self._client.instructions

    call_tool = _blocking(Client.call_tool)
    complete = _blocking(Client.complete)
    discover = _blocking(Client.discover)
    get_prompt = _blocking(Client.get_prompt)
    get_skill = _blocking(Client.get_skill)
    list_prompts = _blocking(Client.list_prompts)
    list_resource_templates = _blocking(Client.list_resource_templates)
    list_resources = _blocking(Client.list_resources)
    list_skills = _blocking(Client.list_skills)
    list_tools = _blocking(Client.list_tools)
    notify = _blocking(Client.notify)
    ping = _blocking(Client.ping)
    progress = _blocking(Client.progress)
    read_resource = _blocking(Client.read_resource)
    read_skill = _blocking(Client.read_skill)
    read_skill_file = _blocking(Client.read_skill_file)
    request_raw = _blocking(Client.request_raw)
    roots_list_changed = _blocking(Client.roots_list_changed)
    set_level = _blocking(Client.set_level)
    subscribe = _blocking(Client.subscribe)
    unsubscribe = _blocking(Client.unsubscribe)

    iter_directory = _iterating(Client.iter_directory)
    iter_prompts = _iterating(Client.iter_prompts)
    iter_resource_templates = _iterating(Client.iter_resource_templates)
    iter_resources = _iterating(Client.iter_resources)
    iter_skills = _iterating(Client.iter_skills)
    iter_tools = _iterating(Client.iter_tools)

    @overload
    def request(self, method: str, params: Params = None, **options: Unpack[RequestOptions]) -> Result: ...

    @overload
    def request(self, method: str, params: Params, result: type[T], **options: Unpack[RequestOptions]) -> T: ...

    def request(self, method: str, params: Params = None, result: type[object] = Result, **options: Any) -> object:
        """Send any request, such as a server's custom method. `result` is a model, or any type that pydantic knows."""
        return self._opened.call(
            lambda: self._client.request(method, params, result, **_with_blocking_callbacks(options))
        )

    @contextmanager
    def watch(
        self, *, resources: Sequence[str] = (), tools: bool = False, prompts: bool = False, resource_list: bool = False
    ) -> Iterator[Iterator[Change]]:
        """Hear of changes to the resources at these URIs, and to the lists chosen, from when the block is entered."""
        portal = self._opened
        watch = partial(
            self._client.watch, resources=resources, tools=tools, prompts=prompts, resource_list=resource_list
        )
        with portal.enter(watch) as changes:
            yield _items_of(changes, portal)

    @property
    def _opened(self) -> Portal:
        if not self._portal:
            raise ConnectionClosedError("The client is not open: use it in `with`, or call `open`")
        return self._portal


def _items_of(source: AsyncIterator[T], portal: Portal) -> Iterator[T]:
    while (item := portal.call(lambda: anext(source, None))) is not None:
        yield item


def _with_blocking_callbacks(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _off_the_loop(value)
        if callable(value) and (name.startswith("on_") or name in ("roots", "stderr"))
        else value
        for name, value in options.items()
    }
