"""Reaching the session-era client of a durable call.

A question's request id holds the call's handle, so any worker can take the answer. On a shared backend the response is
reserved for no worker in particular, and the one that runs the last round completes it.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress

from duplex_mcp.backends.base import Backend, Event, Kind
from duplex_mcp.extensions.durable.origin import exchange_for, outcome_of
from duplex_mcp.extensions.durable.record import StoredCall
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, RequestId, dump, encode_request, load
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Exchange, ResponseWriter
from duplex_mcp.server.runtime.writers import store_response
from duplex_mcp_types import CallToolResult
from duplex_mcp_types.method_names import NOTIFICATIONS_CANCELLED, PING

PING_SECONDS = 2.0
_SEPARATOR = "/"


def read_request_id(id: RequestId | None) -> tuple[str, str]:
    """The handle, and the key of the question."""
    handle, _, key = str(id).partition(_SEPARATOR)
    return handle, key


async def announce(call: Call, handle: str) -> None:
    """Make sure that the client could resume the call's stream, before a call is stored that it might never find.

    To our client, the id of the first ping says that a restart is worth a wait. The answer to the second shows that it
    has an event id.
    """
    await call.exchange.writer.send(Event(Kind.REQUEST, encode_request(handle, PING, {})))
    with suppress(MCPError):
        await call.channel.request(PING, {}, key=None, timeout=PING_SECONDS)


async def ask(stored: StoredCall, exchange: Exchange, asked: Collection[str]) -> list[str]:
    """Send the open questions that are not among those `asked`, and withdraw expired ones. Returns the open ones."""
    questions = stored.open_questions(time.time())
    for key in asked:
        if key not in questions and key not in stored.answers:
            reason = "cancelled" if stored.ending and "cancelled" in stored.ending else "timed out"
            params = {"requestId": stored.handle + _SEPARATOR + key, "reason": reason}
            await exchange.notify(NOTIFICATIONS_CANCELLED, params)
    for key, question in questions.items():
        if key not in asked:
            request = encode_request(stored.handle + _SEPARATOR + key, question["method"], question["params"])
            await exchange.writer.send(Event(Kind.REQUEST, request))
    return list(questions)


class _StoredStreamWriter(ResponseWriter):
    def __init__(self, backend: Backend, request: JSONObject) -> None:
        self._backend = backend
        self._session = request["peer"]["id"]
        self._stream, self._reservation = request["stream"]

    async def send(self, event: Event) -> None:
        await self._backend.append(self._session, self._stream, event)

    async def finish(self, response: bytes | None, error_code: int | None = None) -> None:
        await self._backend.complete(self._session, self._stream, self._reservation, response)


class SharedSessions:
    """The durable calls of sessions that outlive a worker. The backend has a list of each session's."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def exchange_of(self, stored: StoredCall) -> Exchange:
        exchange = exchange_for(stored.request, writer=_StoredStreamWriter(self._backend, stored.request))
        exchange.result_type = CallToolResult
        return exchange

    async def add(self, stored: StoredCall) -> None:
        """List the call under its session, so that the death of this worker no longer ends the client's request."""
        session, request_id = stored.request["peer"]["id"], stored.request["id"]

        async def add() -> None:
            await self._backend.disown(session, *stored.request["stream"])
            await self._change(stored, lambda calls: calls | {stored.id: request_id})

        await store_response(add, self._backend.limits)

    async def has_lost(self, stored: StoredCall) -> bool:
        """Whether its first worker died before `add`, so that its client is told that it did not run."""
        return "stream" in stored.request and stored.id not in await self.calls_of(stored.request["peer"]["id"])

    async def note_cancellation(self, call_id: str) -> None:
        """Keep a cancellation in the backend too, since this worker may die before the database takes it."""
        with suppress(MCPError):
            await self._backend.put(_cancelled_key(call_id), b"1", ttl=self._backend.limits.task_timeout)

    async def was_cancelled(self, stored: StoredCall) -> bool:
        return "stream" in stored.request and await self._backend.get(_cancelled_key(stored.id)) is not None

    async def calls_of(self, session: str) -> dict[str, RequestId]:
        """Each call's id, and that of its request."""
        return dict(load(await self._backend.get(_calls_key(session)) or b"{}"))

    async def round_ended(self, stored: StoredCall) -> None:
        """Send the new questions or the response. This runs again if the worker dies before the end is stored."""
        backend, exchange, key = self._backend, self.exchange_of(stored), f"durable-asked:{stored.id}"
        asked = await ask(stored, exchange, load(await backend.get(key) or b"[]"))
        if stored.outcome is None or stored.ending is None:
            await backend.put(key, dump(asked), ttl=_time_left(stored))
            return
        await exchange.respond(None if stored.outcome == {"cancelled": "client"} else outcome_of(stored.ending))
        with suppress(MCPError):
            await self._change(stored, lambda calls: {id: each for id, each in calls.items() if id != stored.id})
            await backend.delete(key)
            await backend.delete(_cancelled_key(stored.id))

    async def _change(self, stored: StoredCall, change: Callable[[JSONObject], JSONObject]) -> None:
        backend, key = self._backend, _calls_key(stored.request["peer"]["id"])
        ttl = max(backend.limits.task_timeout, _time_left(stored))
        while True:
            old = await backend.get(key)
            new = dump(change(load(old or b"{}")))
            if await (backend.replace(key, old, new, ttl=ttl) if old else backend.add(key, new, ttl=ttl)):
                return


def _calls_key(session: str) -> str:
    return f"durable-calls:{session}"


def _cancelled_key(call_id: str) -> str:
    return f"durable-cancelled:{call_id}"


def _time_left(stored: StoredCall) -> float:
    return max(float(stored.request["deadline"]) - time.time(), 0) + 60
