"""What a running worker lends to handlers and extensions."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from duplex_mcp.backends.base import Backend, SessionRecord
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import INTERNAL_ERROR, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.channels.base import ClientChannel
from duplex_mcp.server.channels.session import PendingRequests
from duplex_mcp.server.runtime.admission import Storage
from duplex_mcp.server.runtime.call import Call, Calls
from duplex_mcp.server.runtime.exchange import Exchange
from duplex_mcp.server.runtime.messenger import Messenger
from duplex_mcp.server.runtime.observer import Observer
from duplex_mcp.server.runtime.revocations import Revocations
from duplex_mcp.server.runtime.sealing import Keyring
from duplex_mcp.server.runtime.threads import Spawner, Threads
from duplex_mcp.server.runtime.tracing import Tracing

current_services: ContextVar["Services"] = ContextVar("duplex_mcp_services")
"""Set while a worker enters lifespans, for a provider that runs in several workers of one process."""


class _LifespanTask:
    """A lifespan in a task of its own. Cancel scopes must end in the order in which one task entered them, so this
    is what lets it end before those that started later."""

    def __init__(self, lifespan: AbstractAsyncContextManager[object], on_abort: Callable[[], None]) -> None:
        self._lifespan = lifespan
        self._on_abort = on_abort

    async def __aenter__(self) -> object:
        loop = asyncio.get_running_loop()
        self._release: asyncio.Future[BaseException | None] = loop.create_future()
        entered: asyncio.Future[object] = loop.create_future()
        self._task = loop.create_task(self._hold(entered))
        either: list[asyncio.Future[Any]] = [entered, self._task]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._release.cancel()
            self._task.cancel()
            await asyncio.wait([self._task])
            raise
        if not entered.done():
            raise self._task.result() or asyncio.CancelledError
        return entered.result()

    async def _hold(self, entered: asyncio.Future[object]) -> BaseException | None:
        """Returns its failure, since a task that raises SystemExit stops the event loop."""
        try:
            async with self._lifespan as state:
                entered.set_result(state)
                if error := await asyncio.shield(self._release):
                    raise error
        except (Exception, SystemExit) as error:
            return error
        finally:
            del self._lifespan
            if entered.done() and not self._release.done():
                self._on_abort()
        return None

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_first = not self._release.done()
        if is_first:
            self._release.set_result(error if isinstance(error, Exception) else None)
        await asyncio.wait([self._task])
        if is_first and not self._task.cancelled() and (failure := self._task.result()) and failure is not error:
            raise failure


class Lifespans:
    """What each lifespan yielded. Owners are told apart by identity, since a provider need not be hashable."""

    def __init__(self, on_abort: Callable[[], None]) -> None:
        self._on_abort = on_abort
        self._states: dict[int, object] = {}
        self._tasks: dict[int, tuple[object, _LifespanTask]] = {}
        self._failed: dict[int, object] = {}  # each owner is kept, so that no other object gets its id
        self._changed = asyncio.Event()

    async def enter(self, owner: object, lifespan: AbstractAsyncContextManager[object], stack: AsyncExitStack) -> None:
        """The first one, that of the server being served, runs in the worker's task and lasts as long as it does."""
        task = _LifespanTask(lifespan, self._on_abort) if self._states else None
        self._states[id(owner)] = await stack.enter_async_context(task or lifespan)
        if task:
            self._tasks[id(owner)] = owner, task
        self._changed.set()

    def owners(self) -> list[object]:
        """Those whose lifespans can be ended early, in the order in which they started."""
        return [owner for owner, _ in self._tasks.values()]

    async def leave(self, owner: object) -> None:
        """End one lifespan while the worker goes on."""
        if found := self._tasks.pop(id(owner), None):
            del self._states[id(owner)]
            await found[1].__aexit__(None, None, None)

    def mark_failed(self, owner: object) -> None:
        self._failed[id(owner)] = owner
        self._changed.set()

    def has_started(self, owner: object) -> bool:
        return id(owner) in self._states

    def has_failed(self, owner: object) -> bool:
        return id(owner) in self._failed

    def state_of(self, owner: object) -> object:
        return self._states.get(id(owner))

    async def wait_for(self, owner: object) -> None:
        """Wait for a lifespan that was added while the server runs. The worker limits how long one takes to start."""
        while not self.has_started(owner):
            if self.has_failed(owner):
                raise MCPError(INTERNAL_ERROR, "This part of the server did not start. The server's log has the cause.")
            self._changed.clear()
            await self._changed.wait()


@dataclass(frozen=True, kw_only=True, slots=True)
class Services:
    """The parts of a worker that a `Context`, a `Session` or an extension works with."""

    limits: Limits
    client_request_timeout: float | None
    backend: Backend
    messenger: Messenger
    spawner: Spawner
    threads: Threads
    calls: Calls
    storage: Storage
    pending: PendingRequests
    keyring: Keyring
    revocations: Revocations
    lifespans: Lifespans
    tracing: Tracing
    observers: list[Observer] = field(default_factory=list)
    """An extension's lifespan adds to it."""
    extensions: Callable[[], Iterable[object]]
    """Those of every server in the tree, outermost first, though only one runs for each identifier."""
    running_extensions: Callable[[], Mapping[str, Any]]
    """The one that runs for each identifier."""
    providers: Callable[[], Iterable[object]]
    """Those that are included now, at any depth."""
    start_call: Callable[[Exchange, Callable[[Call], ClientChannel]], Call]
    """Runs a request that no transport brought, on the channel that the second argument opens."""
    request_own: Callable[[Any, str, JSONObject], Coroutine[Any, Any, JSONObject]]
    """Given a handler's context, a method and its params, serves that request as an inner call."""
    choose_channel: Callable[[Call, bool, bool], None]
    """Given a call, whether its feature is replayed and whether that is certain, moves it to the right channel."""
    check_access: Callable[[Exchange, JSONObject | None], Awaitable[None]]
    """Raises unless the caller of an exchange could make that request now. It also takes the call's `access`."""
    check_request: Callable[[JSONObject, SessionRecord, Caller], Awaitable[None]]
    """The same, for what `Call.guarded_request` gave and a later request's client and caller."""
