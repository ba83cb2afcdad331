"""Keeping a subscription open upstream, across restarts, for as long as a client wants it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from duplex_mcp.client.timing import backoff
from duplex_mcp.gateway.connection import UpstreamConnection
from duplex_mcp.gateway.downstream import Downstream
from duplex_mcp.gateway.options import Account, logger
from duplex_mcp.gateway.pool import MAX_DELAY, Pool
from duplex_mcp.protocol.errors import FORBIDDEN, INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND, MCPError
from duplex_mcp.server.features.base import OnUpdate

_FINAL = (METHOD_NOT_FOUND, INVALID_PARAMS, RESOURCE_NOT_FOUND, FORBIDDEN)


async def subscribe(pool: Pool, downstream: Downstream, account: Account, uri: str, on_update: OnUpdate) -> None:
    """Pass on a resource's updates until its connection ends. The first call of `on_update` says that it has begun."""
    connection = await pool.connection_of(downstream, account)
    connection.users += 1
    connection.subscriptions += 1
    try:
        async with connection.client.watch(resources=[uri]) as changes:
            await on_update(uri)
            async for change in changes:
                await on_update(change.uri or uri)
    finally:
        connection.subscriptions -= 1
        pool.release(connection)


async def keep_subscribed(
    subscribe: Callable[[OnUpdate], Awaitable[object]], on_update: OnUpdate, tried: asyncio.Event
) -> None:
    """Subscribe again whenever the subscription ends. The client is told, since it may have missed a change."""
    waits = backoff(MAX_DELAY)

    async def updated(uri: str) -> None:
        if tried.is_set():
            await on_update(uri)
        tried.set()

    while True:
        try:
            await subscribe(updated)
        except MCPError as error:
            logger.debug("A subscription ended: %s", error)
            if error.code in _FINAL:
                return
        finally:
            tried.set()
        await asyncio.sleep(next(waits))


async def keep_watching_lists(pool: Pool, tried: asyncio.Event) -> None:
    """Hold a connection of the gateway's own, to hear of changes while no caller has one."""
    waits = backoff(MAX_DELAY)
    while True:
        connection: UpstreamConnection | None = None
        with suppress(MCPError):
            connection = pool.watcher()
            connection.users += 1
            connection.subscriptions += 1
            await pool.wait_until_open(connection)
            connection.announces_changes, waits = True, backoff(MAX_DELAY)
            pool.succeeded(connection)
            if tried.is_set():
                connection.missed()
        tried.set()
        if connection:
            await asyncio.wait([connection.closing])
        await asyncio.sleep(next(waits))
