"""What a started backend does in the background: heartbeats, reading its mailbox, and chores."""

import asyncio
import json
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from duplex_mcp.backends.base import Mail, closed_mail, rejoined_mail
from duplex_mcp.backends.outage import RETRY_PAUSE
from duplex_mcp.backends.redis.link import Argument, UnavailableError
from duplex_mcp.backends.redis.store import HEARTBEAT, REFUSED, Store, escape, unescape
from duplex_mcp.limits import MIB

logger = logging.getLogger("duplex_mcp")

MAIL_WAIT_MS = 5000
MAIL_BATCH = 256


class Worker:
    def __init__(self, store: Store, name: str, on_mail: Callable[[Mail], None], secret: bytes | None) -> None:
        self.secret = secret or secrets.token_bytes(32)  # offered to Redis, which keeps the first that it gets
        self._store = store
        self._name = name
        self._mailbox = f"{store.prefix}mailbox:{escape(name)}"
        self._on_mail = on_mail
        self._cursor = b"0-1"  # the last entry delivered
        self._received = 0  # the mailbox's running total of bytes at that entry
        self._untrimmed = 0
        self._failures = 0
        self._lost_mail = False  # and the others have yet to hear of it
        self._beating = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def join(self) -> None:
        await self._heartbeat()
        limits = self._store.limits
        self.repeat(self._beat, HEARTBEAT)
        self.repeat(self._read_mail, 0)
        self.repeat(lambda: self._exhaust("reap"), HEARTBEAT)
        self.repeat(lambda: self._exhaust("sweep"), min(limits.session_idle_timeout, limits.replay_timeout, 4) / 4)

    async def leave(self) -> None:
        async with self._beating:  # a heartbeat that came after leaving would join again
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(UnavailableError):  # then the others will take it for dead
            await self._exhaust("leave")

    def repeat(self, chore: Callable[[], Awaitable[None]], interval: float) -> None:
        self._tasks.append(asyncio.create_task(self._repeat(chore, interval)))

    async def _repeat(self, chore: Callable[[], Awaitable[None]], interval: float) -> None:
        pause = interval
        while True:
            await asyncio.sleep(pause)
            pause = RETRY_PAUSE
            try:
                await chore()
                pause = interval
            except UnavailableError:
                pass
            except Exception:
                logger.exception("A background task of the Redis backend failed")

    async def _exhaust(self, operation: str) -> None:
        while await self._store.run(operation):
            pass

    async def _heartbeat(self) -> bool:
        """It also trims the mailbox and agrees on the secret. True if Redis did not know this worker."""
        async with self._beating:
            self._untrimmed = 0
            joined, self.secret = await self._store.run(
                "heartbeat", self._cursor, self._received, self.secret, reserved=True
            )
        return bool(joined)

    async def _beat(self) -> None:
        rejoined, failures = await self._heartbeat(), self._store.link.failures
        if rejoined:
            self._lost_mail = True
            logger.warning("This worker has joined again: Redis lost its data, or the worker was taken for dead")
        if rejoined or failures != self._failures:  # wake-ups and takes may have been lost
            self._failures = failures
            self._store.wake(list(self._store.wakers))
        if self._lost_mail:
            answer = await self._store.run("send", json.dumps(rejoined_mail(self._name)), reserved=True)
            self._lost_mail = answer == REFUSED

    async def _read_mail(self) -> None:
        command: tuple[Argument, ...]
        command = ("XREAD", "COUNT", MAIL_BATCH, "BLOCK", MAIL_WAIT_MS, "STREAMS", self._mailbox, self._cursor)
        reply = await self._store.link.execute(*command, reserved=True)
        for cursor, (kind, body, _, posted) in reply[0][1] if reply else ():
            self._cursor, self._received = cursor, int(posted)
            self._untrimmed += len(body)
            try:
                if kind == b"wake":
                    self._store.wake(body.split())
                elif kind == b"closed":
                    for session in body.split():
                        self._on_mail(closed_mail(unescape(session)))
                else:
                    self._on_mail(json.loads(body))
            except Exception:
                logger.exception("Mail from another worker could not be handled")
        if self._untrimmed > MIB:
            await self._beat()
