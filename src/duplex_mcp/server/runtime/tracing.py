"""What the server tells OpenTelemetry."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from duplex_mcp import telemetry
from duplex_mcp.protocol.errors import METHOD_NOT_FOUND, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.exchange import Exchange, Outcome
from duplex_mcp.telemetry.tally import MAX_TEXT, NAME_LABELS, OTHER, Tally

if TYPE_CHECKING:
    from duplex_mcp.backends.base import SessionRecord
    from duplex_mcp.server.channels.base import Reachable
    from duplex_mcp.server.runtime.call import Call
    from duplex_mcp.telemetry.instruments import Attributes, Instruments, Operation
    from duplex_mcp_types import wire


class Tracing:
    """One worker's spans and metrics. `is_known_name` says whether the server has a tool or prompt of a name."""

    def __init__(self, is_known_name: Callable[[str], bool]) -> None:
        self._is_known_name = is_known_name
        self._sessions: dict[str, tuple[Instruments | None, float, dict[str, str]]] = {}
        self._waiting: Counter[object] = Counter()
        self.tally: Tally | None = None
        """Set while /metrics can be read."""

    @property
    def open_sessions(self) -> int:
        return len(self._sessions)

    async def counted(self, tally: Tally, call: Call, run: Awaitable[Outcome]) -> Outcome:
        exchange, began = call.exchange, time.perf_counter()
        outcome = await run
        # A name that a client made up would be a new series, so only one that led to a feature is kept.
        name = exchange.params["name"][:MAX_TEXT] if call.served_by and exchange.method in NAME_LABELS else ""
        tally.record(exchange.method, name, outcome, time.perf_counter() - began)
        return outcome

    async def call(self, otel: Instruments, exchange: Exchange, run: Awaitable[Outcome]) -> Outcome:
        """One span for a whole call, however many rounds or polls carry it."""
        with self._receiving(otel, exchange, exchange.method) as operation:
            outcome = await run
            sent = exchange.encode(outcome) if isinstance(outcome, MCPError) else None  # with its revision's code
            operation.note(sent if isinstance(sent, MCPError) else outcome)
        return outcome

    def refused(self, exchange: Exchange, error: MCPError) -> None:
        """A request for which no handler ran."""
        method = exchange.method if error.code != METHOD_NOT_FOUND and exchange.peer.revision else OTHER
        if self.tally:
            self.tally.record(method, "", error, 0)
        if otel := telemetry.active():
            with self._receiving(otel, exchange, method) as operation:
                operation.note(error)

    def _receiving(self, otel: Instruments, exchange: Exchange, method: str) -> Operation:
        params = exchange.params
        named: wire.BaseMetadata = params
        name: str | None = named.get("name")
        if not (isinstance(name, str) and self._is_known_name(name)):
            params = {**params, "name": None}  # a name that a client made up would be a new series of each metric
        operation = otel.receiving(method, params, _attributes(exchange.peer, exchange.caller))
        operation.identify(request=exchange.id, session=exchange.peer.id)
        return operation

    async def request(
        self, otel: Instruments, via: Reachable, method: str, params: JSONObject, *, key: str | None, timeout: float
    ) -> JSONObject:
        peer = via.peer
        labels = {"mcp.protocol.version": peer.revision}
        with otel.sending(method, params, labels) as operation:
            operation.identify(session=peer.id)
            self._waiting[via] += 1
            if self._waiting[via] == 1:
                otel.suspended.add(1, labels)
            try:
                # Anyone may be a client, and baggage is the server's own data.
                carrying = operation.carried_by(params, with_baggage=False)
                return await via.channel.request(method, carrying, key=key, timeout=timeout)
            finally:
                self._waiting[via] -= 1
                if not self._waiting[via]:
                    del self._waiting[via]
                    otel.suspended.add(-1, labels)

    def session_began(self, peer: SessionRecord) -> None:
        otel, labels = telemetry.active(), {"mcp.protocol.version": peer.revision}
        if otel or self.tally:
            self._sessions[peer.id] = otel, time.monotonic(), labels
        if otel:
            otel.sessions.add(1, labels)

    def session_ended(self, session: str, *, timed: bool = True) -> None:
        otel, began, labels = self._sessions.pop(session, (None, 0, {}))
        if otel:
            otel.sessions.add(-1, labels)
            if timed:
                otel.server_session.record(time.monotonic() - began, labels)

    def close(self, *, sessions_live_on: bool) -> None:
        for session in list(self._sessions):
            self.session_ended(session, timed=not sessions_live_on)


def _attributes(peer: SessionRecord, caller: Caller) -> Attributes:
    return {
        "mcp.protocol.version": peer.revision,
        "network.transport": "tcp" if caller.is_http else "pipe",
        "network.protocol.name": "http" if caller.is_http else None,
    }
