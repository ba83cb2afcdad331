"""Runs the operations of lua/ within one namespace."""

import asyncio
import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from itertools import count
from typing import Any
from urllib.parse import quote, unquote

from redis.exceptions import NoScriptError

from duplex_mcp.backends.base import Wake
from duplex_mcp.backends.buffer import BATCH_BYTES, BATCH_EVENTS
from duplex_mcp.backends.redis.link import Address, Argument, Link
from duplex_mcp.limits import MIB, Limits

FORMAT_VERSION = 1
CHUNK = 250  # sessions in one run of the script, during which Redis serves nobody else
SWEEP_CHUNK = 50
MAILBOX_ENTRIES = 100_000
MAILBOX_BYTES = 256 * MIB
HEARTBEAT = 0.5
GAP = 1.5  # with no heartbeat from anyone for this long, Redis was away or there were no workers
DEATH = 4.0
RETENTION = 24 * 3600.0  # of the secret and the workers' keys, after the last heartbeat

REFUSED = b"refused"

_LUA = files(__package__) / "lua"
_SCRIPT = b"".join((_LUA / f"{part}.lua").read_bytes() for part in ("core", "streams", "sessions", "workers", "main"))
_SCRIPT_ID = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()


def escape(text: str) -> str:
    """Any text as one part of a key: it holds no separator, and no other text gives the same."""
    return quote(text, safe="", errors="surrogatepass")


def unescape(part: bytes) -> str:
    return unquote(part, errors="surrogatepass")


def digest(text: str) -> str:
    """Likewise, for text that may be long and need not be read back."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def milliseconds(seconds: float) -> int:
    return min(max(math.ceil(seconds * 1000), 1), 10**12)  # thirty years, which Lua still prints as an integer


class Store:
    def __init__(self, address: Address, namespace: str, limits: Limits) -> None:
        self.limits = limits
        self.prefix = f"duplex-mcp:{FORMAT_VERSION}:{escape(namespace)}:"
        self.wakers: dict[bytes, tuple[asyncio.AbstractEventLoop, Wake]] = {}  # by reader
        self._address = address
        self._links: dict[asyncio.AbstractEventLoop, Link] = {}
        self._tickets = count(1)
        self._free_slots: list[int] = []
        self.act_as("")

    def act_as(self, worker: str) -> None:
        limits = self.limits
        settings = {
            "prefix": self.prefix,
            "worker": escape(worker),
            "sessions": limits.sessions,
            "session_calls": limits.session_calls,
            "subscriptions": limits.subscriptions,
            "buffer_messages": limits.buffer_messages,
            "buffer_bytes": limits.buffer_bytes,
            "session_idle_timeout": milliseconds(limits.session_idle_timeout),
            "replay_timeout": milliseconds(limits.replay_timeout),
            "retention": milliseconds(RETENTION + 2 * limits.session_idle_timeout),
            "death": milliseconds(DEATH),
            "gap": milliseconds(GAP),
            "chunk": CHUNK,
            "sweep_chunk": SWEEP_CHUNK,
            "batch_events": BATCH_EVENTS,
            "batch_bytes": BATCH_BYTES,
            "mailbox_entries": MAILBOX_ENTRIES,
            "mailbox_bytes": MAILBOX_BYTES,
        }
        self._settings = json.dumps(settings, separators=(",", ":")).encode()

    @property
    def link(self) -> Link:
        """Connections belong to an event loop, and a job runner may have one for each job."""
        loop = asyncio.get_running_loop()
        link = self._links.get(loop)
        if link is None or link.closed:
            for other in list(self._links):
                if other.is_closed():
                    self._links.pop(other, None)
            link = self._links[loop] = Link(self._address)
        return link

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        if link := self._links.get(loop):
            await link.close()
            self._links.pop(loop, None)

    @contextmanager
    def once(self) -> Iterator[tuple[str, int, int]]:
        """Words to put before an operation, so that it has its effect once however often it is sent in this block."""
        ticket = next(self._tickets)
        slot = self._free_slots.pop() if self._free_slots else ticket
        try:
            yield "once", slot, ticket
        finally:
            self._free_slots.append(slot)

    async def run(self, operation: str, *arguments: Argument, reserved: bool = False) -> Any:
        """One round trip, unless Redis has yet to see the script."""
        link = self.link
        return await link.complete(self._run(link, (0, self._settings, operation, *arguments), reserved))

    async def _run(self, link: Link, arguments: tuple[Argument, ...], reserved: bool) -> Any:
        try:
            result, readers = await link.execute("EVALSHA", _SCRIPT_ID, *arguments, reserved=reserved)
        except NoScriptError:
            result, readers = await link.execute("EVAL", _SCRIPT, *arguments, reserved=reserved)
        self.wake(readers.split())
        return result

    def wake(self, readers: list[bytes]) -> None:
        running = asyncio.get_running_loop()
        for loop, wake in filter(None, map(self.wakers.get, readers)):
            if loop is running:
                wake()
            elif not loop.is_closed():
                loop.call_soon_threadsafe(wake)
