"""An entry with `openapi`, whose failure does not stop the gateway's other entries."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from yarl import URL

from duplex_mcp import openapi
from duplex_mcp.gateway.mounts import GatewayExtension
from duplex_mcp.gateway.options import logger
from duplex_mcp.gateway.status import KnowsItsStatus
from duplex_mcp.net import Request, RequestError, Response, shown, shown_origin
from duplex_mcp.openapi.document import is_web
from duplex_mcp.openapi.responses import Transport
from duplex_mcp.protocol.errors import UNAVAILABLE, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.base import Feature, FeatureKind

START_SECONDS = 10.0
"""How long the start waits for a document. The tools of a slower one are added when it has been read."""
FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 60.0


class _WatchedAPI(openapi.OpenAPI):
    """An API has no request that is sure to be harmless, so its last call stands in for a ping."""

    last_call: Mapping[str, str] = {"status": "unknown"}

    async def _send(self, transport: Transport, ctx: Context, request: Request) -> Response:
        try:
            response = await super()._send(transport, ctx, request)
        except RequestError:
            self.last_call = {"status": "down", "error": "Its last call got no usable response"}
            raise
        if response.status in (502, 503, 504):
            self.last_call = {"status": "down", "error": f"It answered HTTP {response.status}"}
        else:
            self.last_call = {"status": "up"}
        return response


class OpenAPI(KnowsItsStatus):
    """While its document cannot be read, it is like a server that is down. It keeps trying, ever less often."""

    kinds = ("tool",)
    simplifies_names = openapi.OpenAPI.simplifies_names

    def __init__(self, key: str, document: str, options: Mapping[str, Any]) -> None:
        self._key = key
        self._document = document
        self._api = _WatchedAPI(document, **options)
        self.extensions = [GatewayExtension()]
        self.problem: str | None = None
        """Why the last try failed."""
        self.tried = asyncio.Event()
        """Set once the first try has ended."""

    def status(self) -> JSONObject:
        """`problem` is only for the log, since it may hold an address or a part of the document."""
        if self.is_ready:
            return {"name": self._key, **self._api.last_call}
        error = "Its document cannot be read" if self.tried.is_set() else "Its document is still being read"
        return {"name": self._key, "status": "down", "error": error}

    def keys(self, kind: FeatureKind) -> Sequence[str]:
        return [*self._api.keys(kind)]

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Sequence[Feature]:
        return await (await self._ready()).list(kind, ctx, cursor)

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        return await (await self._ready()).get(kind, key, ctx)

    async def _ready(self) -> openapi.OpenAPI:
        await self.tried.wait()
        if not self.is_ready:
            raise MCPError(UNAVAILABLE, f"The document of {self._key!r} cannot be read. The gateway's log says why.")
        return self._api

    @asynccontextmanager
    async def lifespan(self, on_change: Callable[[FeatureKind], None]) -> AsyncIterator[None]:
        has_started = False
        serving = asyncio.create_task(self._serve(lambda: on_change("tool") if has_started else None))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.tried.wait(), START_SECONDS)
            has_started = True
            yield
        finally:
            serving.cancel()
            await asyncio.wait([serving])

    async def _serve(self, on_read: Callable[[], None]) -> None:
        pause = FIRST_RETRY_SECONDS
        async with AsyncExitStack() as stack:
            while not self.is_ready:
                try:
                    await stack.enter_async_context(self._api.lifespan(lambda kind: None))
                except Exception as error:
                    if (problem := self._described(error)) != self.problem:
                        logger.warning("Left out until its document can be read: %s", problem)
                    self.problem = problem
                    self.tried.set()
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, LAST_RETRY_SECONDS)
                else:
                    self.is_ready, self.problem = True, None
            self.tried.set()
            on_read()
            await asyncio.Future()

    def _described(self, error: Exception) -> str:
        text = f"Server {self._key!r}: {error}"
        with suppress(ValueError):
            if is_web(self._document):
                return text.replace(shown(url := URL(self._document)), shown_origin(url))
        return text
