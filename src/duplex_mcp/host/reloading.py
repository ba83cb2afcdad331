"""Under `dev`, keeping a stateless client's lists current while one process follows another."""

from collections.abc import Sequence
from typing import Any

from litestar.types import ASGIApp, Receive, Send

from duplex_mcp.litestar.service import Service
from duplex_mcp.litestar.streamable import METHOD
from duplex_mcp.server.features.base import KINDS
from duplex_mcp.server.runtime.call import shutting_down
from duplex_mcp.server.runtime.worker import Worker
from duplex_mcp_types.method_names import SUBSCRIPTIONS_LISTEN

GRACE_SECONDS = 1.0
"""What running calls get at a reload. A question that was left open in the Inspector would use all of it."""


def across_reloads(app: ASGIApp, services: Sequence[Service]) -> ASGIApp:
    """The application, in which each new listen stream is told that the lists have changed."""
    for service in services:
        service.before_drain = _hurry

    async def serve(scope: Any, receive: Receive, send: Send) -> None:
        if (METHOD, SUBSCRIPTIONS_LISTEN.encode()) not in scope.get("headers", ()):
            await app(scope, receive, send)
            return
        has_begun = False

        async def pass_on(message: Any) -> None:
            nonlocal has_begun
            await send(message)
            if message.get("more_body") and not has_begun:
                has_begun = True
                for worker in filter(None, (service.running for service in services)):
                    for kind in KINDS:
                        worker.announce(kind)

        await app(scope, receive, pass_on)

    return serve


async def _hurry(worker: Worker) -> None:
    for call in worker.calls:
        if call.exchange.method == SUBSCRIPTIONS_LISTEN:  # after a result, the Inspector would not listen again
            call.cancel(shutting_down())
    await worker.drain(GRACE_SECONDS)
