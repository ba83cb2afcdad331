"""Cutting off a client that has stopped reading, for which ASGI has no message.

uvicorn closes such a connection only once its buffer is written, and until then does not shut down. Its objects are
reached through the bound methods that it hands out. Under another host they are absent, and nothing happens.
"""

import asyncio


def abort_connection(receive: object) -> None:
    if transport := getattr(getattr(receive, "__self__", None), "transport", None):
        transport.abort()


async def abort_lingering_connections(signal_handler: object, patience: float) -> None:
    """For ever: abort the connections that the host has closed, and whose clients take nothing for so long."""
    state = getattr(getattr(signal_handler, "__self__", None), "server_state", None)
    unwritten: dict[asyncio.Transport, int] = {}
    while True:
        await asyncio.sleep(patience / 2)
        transports = [connection.transport for connection in getattr(state, "connections", ())]
        before, unwritten = unwritten, {one: one.get_write_buffer_size() for one in transports if one.is_closing()}
        for transport, _ in before.items() & unwritten.items():
            transport.abort()
