"""Reads one stream. It holds no connection: it is woken, and then takes."""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from duplex_mcp.backends.base import Batch, Wake
from duplex_mcp.backends.redis.link import UnavailableError
from duplex_mcp.backends.redis.store import Store, escape


class RedisReader:
    __slots__ = ("_id", "_open", "_received", "_store", "_stream", "_turn", "_wake", "position", "session")

    def __init__(self, store: Store, open_readers: set["RedisReader"], session: str, stream: str, wake: Wake) -> None:
        self.session = session
        self.position = 0
        self._store = store
        self._open = open_readers
        self._stream = stream
        self._wake = wake
        self._id = secrets.token_hex(8).encode()
        self._turn = 0
        self._received = 0  # the last turn whose reply arrived

    async def attach(self, after: int | None) -> bool:
        self._store.wakers[self._id] = (asyncio.get_running_loop(), self._wake)  # mail may overtake the reply
        self._open.add(self)
        position = None
        try:
            position = await self._run("attach", "" if after is None else after)
        finally:
            if position is None:
                self._leave()
        self.position = position or 0
        return position is not None

    async def take(self) -> Batch:
        if self not in self._open:
            return Batch([], ended=True)
        self._turn = turn = self._turn + 1
        try:
            reply = await self._run("take", turn, self._received)
        except asyncio.CancelledError:
            self._wake()  # the next take gets what this one would have
            raise
        if reply is None:
            self._leave()
            return Batch([], ended=True)
        self._received = turn
        missed, ended, more = reply[:3]
        events = list(zip(reply[3::2], reply[4::2], strict=True))
        if events:
            self.position = events[-1][0]
        if more:
            self._wake()
        return Batch(events, missed, bool(ended))

    def put_back(self) -> None:
        self._received = self._turn - 1  # as if that reply had been lost

    async def close(self) -> None:
        if self in self._open:
            self._leave()
            with suppress(UnavailableError):  # a reader that is left behind holds nothing, and the next displaces it
                await self._run("detach", self._received)

    def end(self) -> None:
        """The backend is stopping."""
        self._store.wake([self._id])
        self._leave()

    def _leave(self) -> None:
        self._open.discard(self)
        self._store.wakers.pop(self._id, None)

    def _run(self, operation: str, *arguments: int | str) -> Coroutine[Any, Any, Any]:
        return self._store.run(operation, escape(self.session), escape(self._stream), self._id, *arguments)
