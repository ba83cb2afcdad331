"""Callbacks for notifications: run one at a time, in order, and apart from reading, so they may make calls."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from weakref import WeakSet

from duplex_mcp.client.background import Background, logger
from duplex_mcp.client.callbacks import resolve
from duplex_mcp.client.timing import Deadline, paused

MAX_BACKLOG = 10_000
"""Past this many, the client stops reading until the callbacks have caught up."""

_in_callback = ContextVar("in_callback", default=False)


class Notices:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._backlog: deque[tuple[Callable[[], object], Sequence[Deadline | None]]] = deque()
        self._concerned = WeakSet[Deadline]()
        self._worker: asyncio.Task[None] | None = None

    async def post(self, deliver: Callable[[], object], deadlines: Sequence[Deadline | None]) -> None:
        """Queue a callback, during which `deadlines` stand still."""
        self._backlog.append((deliver, deadlines))
        self._concerned.update(filter(None, deadlines))
        if not self._worker:
            self._worker = self._background.spawn(self._work())
        elif len(self._backlog) > MAX_BACKLOG:
            await self._catch_up()

    async def delivered(self, deadline: Deadline | None) -> None:
        """Wait for the callbacks that concern the request with this deadline."""
        if self._worker and deadline in self._concerned:
            await self._catch_up()

    async def _catch_up(self) -> None:
        """Wait for what is queued now. A call that a callback makes cannot wait for that callback."""
        if self._worker and not _in_callback.get():
            reached = asyncio.get_running_loop().create_future()
            self._backlog.append((lambda: reached.set_result(None), ()))
            await asyncio.wait([reached, self._worker], return_when=asyncio.FIRST_COMPLETED)

    async def _work(self) -> None:
        _in_callback.set(True)
        try:
            while self._backlog:
                deliver, deadlines = self._backlog.popleft()
                try:
                    with paused(deadlines):
                        await resolve(deliver())
                except Exception:
                    logger.exception("A callback for a notification failed")
        finally:
            self._worker = None
