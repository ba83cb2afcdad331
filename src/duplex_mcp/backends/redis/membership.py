"""What a started backend does in the background: heartbeats, reading its mailbox, and clean-up."""

import asyncio
import json
import logging
import math
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from redis.exceptions import RedisError

from duplex_mcp.backends.base import (
    RETRY_PAUSE,
    WorkerMessage,
    closed_message,
    lost_message,
    missed_message,
    rejoined_message,
)
from duplex_mcp.backends.redis.pool import OUTAGE_AFTER, Argument, UnavailableError, exchange_blocking
from duplex_mcp.backends.redis.script import Script, escape, milliseconds, unescape
from duplex_mcp.limits import MIB

logger = logging.getLogger("duplex_mcp")


class KeepAliveThread:
    """A thread that sends heartbeats while the event loop is blocked.

    It stops after `limits.stall_timeout`, so that the worker's calls do not hang.
    """

    def __init__(self, script: Script) -> None:
        self.loop_ran_at = time.monotonic()
        self._script = script
        self._connection = script.address.blocking_connection(script.limits.worker_timeout)
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="duplex-mcp keep-alive", daemon=True).start()

    def stop(self) -> None:
        """A heartbeat that is under way is harmless: it cannot bring back a worker that has left."""
        self._stopped.set()

    def _run(self) -> None:
        interval, limit = self._script.heartbeat_interval, self._script.limits.stall_timeout
        delay, has_warned = 0.0, False
        while not self._stopped.is_set():
            began, cpu_before = time.monotonic(), time.process_time()
            stalled_for = began - self.loop_ran_at
            if stalled_for <= limit:
                # Threads that compete for the GIL delay this one too, so it asks for more time the later it runs.
                self._send(min(4 * delay, limit) if stalled_for > 1.2 * interval else None)
            elif not has_warned:
                logger.error("The event loop has not run for %s s (stall_timeout): this worker counts as dead", limit)
            has_warned = stalled_for > limit
            self._stopped.wait(interval)
            delay = max(0.0, time.monotonic() - began - interval)
            if time.process_time() - cpu_before < delay / 20:
                delay = 0.0  # the process was paused, not busy: extra time would only put off noticing its death
        self._connection.disconnect()  # type: ignore[no-untyped-call]

    def _send(self, extra_time: float | None) -> None:
        """Send a heartbeat. With None, only keep the connection open: a busy process takes seconds to make one."""
        with suppress(RedisError, OSError):  # the event loop reports outages, and the next command reconnects
            if extra_time is None:
                exchange_blocking(self._connection, "PING")
            else:
                self._script.run_blocking(self._connection, "keep_alive", milliseconds(extra_time))


MAILBOX_WAIT_MS = 5000
MAILBOX_BATCH = 256


class Membership:
    """A worker's time as a member of its namespace, from `join` to `leave`."""

    def __init__(
        self, script: Script, name: str, on_message: Callable[[WorkerMessage], None], secret: bytes | None
    ) -> None:
        self.secret = secret or secrets.token_bytes(32)  # offered to Redis, which keeps the first that it gets
        self._script = script
        self._name = name
        self._mailbox = f"{script.prefix}mailbox:{escape(name)}"
        self._on_message = on_message
        self._cursor = b"0-1"  # the last entry delivered
        self._received = 0  # the mailbox's running total of bytes at that entry
        self._untrimmed = 0
        self._failures = 0
        self.woke_at = -math.inf
        self._reached_at = -math.inf  # when Redis last answered a heartbeat
        self._gave_up_at = -math.inf  # when it last stopped waiting for Redis after a stall
        self._stall_check: asyncio.TimerHandle | None = None
        self._catch_up_connection = script.address.blocking_connection(OUTAGE_AFTER)
        self._policy = b"noeviction"
        self._is_full = False
        self._keep_alive: KeepAliveThread | None = None
        self._heartbeat_lock = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def join(self) -> None:
        await self._join_unless_other_release()
        await self._heartbeat()
        await self._run_until_done("index_owners")
        self._check_for_stall(time.monotonic())
        limits = self._script.limits
        self._keep_alive = KeepAliveThread(self._script)
        self.repeat(self._heartbeat_and_recover, self._script.heartbeat_interval)
        self.repeat(self._read_mailbox, 0)
        self.repeat(lambda: self._run_until_done("reap"), self._script.heartbeat_interval)
        self.repeat(
            lambda: self._run_until_done("sweep"), min(limits.session_idle_timeout, limits.replay_timeout, 4) / 4
        )

    async def _join_unless_other_release(self) -> None:
        """A worker of another release may have just been killed, so wait until it sends a heartbeat or times out."""
        scores: dict[bytes, bytes] = {}
        while other := await self._script.run("join", self._cursor):
            worker, score = other
            if scores.setdefault(worker, score) != score:
                raise UnavailableError(
                    "a worker of another release of duplex-mcp is running on it, and the two cannot work together. "
                    "Stop all of those workers first: sessions and stored data are kept"
                )
            await asyncio.sleep(RETRY_PAUSE)

    async def leave(self) -> None:
        if self._stall_check:
            self._stall_check.cancel()
        self._catch_up_connection.disconnect()  # type: ignore[no-untyped-call]
        if self._keep_alive:
            self._keep_alive.stop()
        async with self._heartbeat_lock:  # a heartbeat that came after leaving would join again
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(UnavailableError):  # then the others will take it for dead
            await self._run_until_done("leave")

    def repeat(self, job: Callable[[], Awaitable[None]], interval: float) -> None:
        self._tasks.append(asyncio.create_task(self._repeat(job, interval)))

    async def _repeat(self, job: Callable[[], Awaitable[None]], interval: float) -> None:
        pause = interval
        while True:
            await asyncio.sleep(pause)
            pause = RETRY_PAUSE
            try:
                await job()
                pause = interval
            except UnavailableError:
                pass
            except Exception:
                logger.exception("A background task of the Redis backend failed")

    async def _run_until_done(self, operation: str) -> None:
        while await self._script.run(operation):
            pass

    async def _heartbeat(self) -> None:
        """Send a heartbeat, trim the mailbox and agree on the secret."""
        if self._keep_alive:
            self._keep_alive.loop_ran_at = time.monotonic()
        async with self._heartbeat_lock:
            self._untrimmed = 0
            self.secret, policy, is_full = await self._script.run(
                "heartbeat", self._cursor, self._received, self.secret, reserved=True
            )
        self._reached_at = time.monotonic()
        self._warn_about_memory(policy, bool(is_full))

    def _warn_about_memory(self, policy: bytes, is_full: bool) -> None:
        address = self._script.address
        if policy != self._policy and policy == b"unknown":
            logger.warning("Redis at %s does not allow INFO, so this server cannot keep it from filling up", address)
        elif policy not in (self._policy, b"noeviction"):
            logger.warning(
                "Redis at %s has maxmemory-policy %s: when it is full it may evict sessions and running calls. "
                "Set the policy to noeviction.",
                address,
                policy.decode(),
            )
        if is_full and not self._is_full:
            logger.warning(
                "Redis at %s is nearly full: new sessions are refused, and notifications may be dropped", address
            )
        self._policy, self._is_full = policy, is_full

    async def _heartbeat_and_recover(self) -> None:
        await self._heartbeat()
        if self._script.pool.failures != self._failures:  # a reply that was lost may have carried wake-ups
            self._failures = self._script.pool.failures
            self._script.wake(list(self._script.wakers))

    def _check_for_stall(self, last_check: float) -> None:
        """After a stall, read the mailbox before any handler goes on.

        The event loop runs all overdue timers before the tasks that they wake. So this must be a timer's callback and
        must block: if it awaited, a call that was cancelled during the stall could have its effect first.
        """
        interval = self._script.heartbeat_interval
        try:
            if time.monotonic() - last_check > 2 * interval:
                self._recover_from_stall(last_check)
        finally:
            loop = asyncio.get_running_loop()
            self._stall_check = loop.call_later(interval / 2, self._check_for_stall, time.monotonic())

    def _recover_from_stall(self, began: float) -> None:
        """If Redis may have been there during the stall, wait for it: it may hold cancellations from that time."""
        woke, timeout = time.monotonic(), self._script.limits.worker_timeout
        was_reachable = began - self._reached_at < timeout / 2
        was_long = woke - began > timeout  # long enough for its calls to have been reported lost
        # It waits once in an outage. To another backend on this event loop, the wait is a stall too.
        while self._gave_up_at <= self._reached_at:
            if self._catch_up():
                return
            if not (was_reachable or was_long) or time.monotonic() - woke > timeout:
                self._gave_up_at = time.monotonic()
            else:
                time.sleep(RETRY_PAUSE)
        if was_long:
            self._handle(b"missed", b"")

    def _catch_up(self) -> bool:
        """Deliver all that is in the mailbox. False if Redis cannot be reached."""
        while True:
            arguments = (self._cursor, self._received, self.secret, MAILBOX_BATCH)
            try:
                entries = self._script.run_blocking(self._catch_up_connection, "catch_up", *arguments)
            except (RedisError, OSError):
                return False
            self.woke_at = self._reached_at = time.monotonic()
            self._deliver(entries)
            if len(entries) < MAILBOX_BATCH:
                return True

    async def _read_mailbox(self) -> None:
        command: tuple[Argument, ...]
        command = ("XREAD", "COUNT", MAILBOX_BATCH, "BLOCK", MAILBOX_WAIT_MS, "STREAMS", self._mailbox, self._cursor)
        if reply := await self._script.pool.execute(*command, reserved=True):
            self._deliver(reply[0][1])
        if self._untrimmed > MIB:
            await self._heartbeat_and_recover()

    def _deliver(self, entries: list[Any]) -> None:
        for cursor, (kind, body, _, posted) in entries:
            if _sort_key(cursor) <= _sort_key(self._cursor):
                continue  # `_catch_up` delivered it while this read was under way
            self._cursor, self._received = cursor, int(posted)
            self._untrimmed += len(body)
            try:
                self._handle(kind, body)
            except Exception:
                logger.exception("A message from another worker could not be handled")

    def _handle(self, kind: bytes, body: bytes) -> None:
        match kind:
            case b"mail":
                self._on_message(json.loads(body))
            case b"wake":
                self._script.wake(body.split())
            case b"closed":
                for session in body.split():
                    self._on_message(closed_message(unescape(session)))
            case b"lost":
                session, _, fallback = body.partition(b" ")
                self._on_message(lost_message(unescape(session), fallback))
            case b"missed":
                logger.warning("This worker may have missed messages, so it ends the calls that they could cancel")
                self._on_message(missed_message())
            case b"rejoined":
                if unescape(body) == self._name:
                    logger.warning("This worker has joined again: Redis lost its data, or it was taken for dead")
                    self._script.wake(list(self._script.wakers))  # no wake-ups are sent to an absent worker
                self._on_message(rejoined_message(unescape(body)))


def _sort_key(entry_id: bytes) -> list[int]:
    return [int(part) for part in entry_id.split(b"-")]
