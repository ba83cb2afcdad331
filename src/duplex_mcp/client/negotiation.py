"""Finding a server's era, revision and transport: `server/discover`, then `initialize`, then HTTP+SSE."""

from collections.abc import Sequence

from duplex_mcp.client.connection import Connection
from duplex_mcp.client.targets import Route
from duplex_mcp.client.timing import Deadline
from duplex_mcp.client.transports.base import Transport
from duplex_mcp.protocol.errors import (
    HEADER_MISMATCH,
    MISSING_CAPABILITY,
    UNSUPPORTED_REVISION,
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
)
from duplex_mcp_types.matrix import REVISIONS, SESSION_REVISIONS, STATELESS_REVISIONS

PROBE_TIMEOUT = 5.0
"""How long a child process may stay silent on `server/discover` before `initialize` is tried."""
MAX_OFFERS = 4


async def negotiate(connection: Connection, route: Route, pinned: str | None) -> None:
    await connection.exchange.transport.open()
    acceptable = [pinned] if pinned else REVISIONS
    revision = acceptable[-1]
    initialize = _initialize
    for offers_left in reversed(range(MAX_OFFERS)):
        try:
            if revision in SESSION_REVISIONS:
                await initialize(connection, route, revision)
                return
            if await _discover(connection, route, revision, may_fall_back=not pinned):
                return
            revision, initialize = SESSION_REVISIONS[-1], _initialize_after_probe
        except MCPError as error:
            shared = _shared(error, acceptable)
            if not shared or not offers_left:
                raise
            revision = shared[-1]
    raise MCPError(UNSUPPORTED_REVISION, "The server refuses each revision that it says it supports")


async def _discover(connection: Connection, route: Route, revision: str, *, may_fall_back: bool) -> bool:
    """False for a server of the session era, which may answer with any error, stay silent, or hang up."""
    exchange = connection.exchange
    may_be_silent = may_fall_back and route.restart is not None
    seconds = min(PROBE_TIMEOUT, exchange.timeout) if may_be_silent else exchange.timeout
    connection.use_revision(revision)
    try:
        async with Deadline(seconds, "server/discover"):
            outcome = await exchange.run(connection.new_call("server/discover", {}))
    except RequestTimeoutError:
        if not may_be_silent:
            raise
        return False
    except ConnectionClosedError:
        if not may_fall_back:
            raise
        return False
    if isinstance(outcome, MCPError):
        if not may_fall_back or outcome.code in (UNSUPPORTED_REVISION, HEADER_MISMATCH, MISSING_CAPABILITY):
            raise outcome
        return False
    supported = outcome.get("supportedVersions")
    if may_fall_back and not isinstance(supported, list):
        return False
    if isinstance(supported, list) and revision not in supported:
        reason = f"The server supports {supported!r:.200}, not {revision}"
        raise MCPError(UNSUPPORTED_REVISION, reason, {"supported": supported})
    connection.adopt_discovery(outcome)
    return True


async def _initialize_after_probe(connection: Connection, route: Route, revision: str) -> None:
    """A child that `server/discover` crashed may exit at once, or only when it reads its next line."""
    try:
        await _initialize(connection, route, revision)
    except ConnectionClosedError:
        if not route.restart:
            raise
        await _switch(connection, route.restart())
        await _initialize(connection, route, revision)


async def _initialize(connection: Connection, route: Route, revision: str) -> None:
    async with Deadline(connection.exchange.timeout, "initialize"):
        call = connection.initialize_call(revision)
        outcome = await connection.exchange.run(call)
        if isinstance(outcome, MCPError):
            if not route.fallback or call.status not in (400, 404, 405) or _shared(outcome, STATELESS_REVISIONS):
                raise outcome
            try:
                await _switch(connection, route.fallback())
            except ConnectionClosedError as error:
                raise outcome from error
            outcome = await connection.run(connection.initialize_call(revision))
        await connection.start_session(outcome)


async def _switch(connection: Connection, transport: Transport) -> None:
    await connection.exchange.replace_transport(transport)
    await transport.open()


def _shared(error: MCPError, acceptable: Sequence[str]) -> list[str]:
    """Of these revisions, those that a server's refusal names as supported."""
    supported = error.data.get("supported") if isinstance(error.data, dict) else None
    return [revision for revision in acceptable if isinstance(supported, list) and revision in supported]
