"""Where a user's browser finds the sign-in pages."""

import asyncio
from contextlib import AsyncExitStack

from aiohttp import web
from yarl import URL

from duplex_mcp.gateway.login.logins import Logins
from duplex_mcp.gateway.login.pages import LINK_PATH, Pages, callback_path
from duplex_mcp.net import is_loopback
from duplex_mcp.protocol.errors import INTERNAL_ERROR, MCPError
from duplex_mcp.server.context import Context, call_of, services_of
from duplex_mcp.server.server import state_of


class Addresses:
    """A gateway that is served over HTTP has the pages beside its endpoint. One on a pipe listens for them itself."""

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._origins: dict[int, str] = {}  # by the port that was asked for
        self._stack = AsyncExitStack()
        self._starting = asyncio.Lock()

    async def redirect_uri(self, ctx: Context, logins: Logins) -> str:
        caller, gateway_url = call_of(ctx).exchange.caller, logins.settings.gateway_url
        if caller.is_http or caller.owner:
            return _base_url(ctx, gateway_url) + callback_path(logins)
        url = URL(gateway_url or "")
        return await self._listen((url.explicit_port or 0) if is_loopback(url.raw_host) else 0) + callback_path(logins)

    async def close(self) -> None:
        await self._stack.aclose()

    async def _listen(self, port: int) -> str:
        async with self._starting:
            if port not in self._origins:
                runner = web.ServerRunner(web.Server(self._serve, access_log=None), shutdown_timeout=1)
                await runner.setup()
                self._stack.push_async_callback(runner.cleanup)
                try:
                    await web.TCPSite(runner, "127.0.0.1", port).start()
                except OSError as error:
                    raise MCPError(INTERNAL_ERROR, f"Cannot listen for a sign-in: {error.strerror}") from None
                self._origins[port] = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return self._origins[port]

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET" or not request.path.startswith(LINK_PATH):
            return web.Response(status=404)
        status, html, headers = await self._pages.reply(request.path, request.query, request.cookies)
        body = html.encode(errors="replace")
        return web.Response(status=status, body=body, content_type="text/html", charset="utf-8", headers=headers)


def _base_url(ctx: Context, gateway_url: str | None) -> str:
    """The public URL under which the server's routes are."""
    from duplex_mcp.litestar.auth import resource_route, scope_of
    from duplex_mcp.litestar.plugin import DEFAULT_PATH, EXPOSURES

    exposures = [each for each in list(EXPOSURES) if state_of(each.server).services is services_of(ctx)]
    paths = [path for each in exposures for path in (each.path, each.sse_path) if path != "/"] or [DEFAULT_PATH]
    resources = (each.server.auth.resource for each in exposures if each.server.auth)
    if url := gateway_url or next(filter(None, resources), None):
        return url.rstrip("/").removesuffix(resource_route(url, paths))
    # A caller chooses the Host header, and must not be able to have a victim's browser sent to a site of their own.
    scope, host = scope_of(ctx), call_of(ctx).exchange.caller.headers.get("host", "")
    if scope is None or not _is_loopback_address(host):
        raise MCPError(
            INTERNAL_ERROR,
            "The gateway does not know its public address, which a sign-in needs. Whoever runs it must set `url` in "
            "its file, or in Python `gateway_url` in UpstreamLogin.",
        )
    url = f"{scope['scheme']}://{host}{scope['raw_path'].decode('latin-1').partition('?')[0]}".rstrip("/")
    route = resource_route(url, paths)
    if route or any(each.path == "/" for each in exposures):
        return url.removesuffix(route)
    return url.rpartition("/")[0]  # the path to which an HTTP+SSE client posts


def _is_loopback_address(host: str) -> bool:
    try:
        url = URL(f"http://{host}")
        return is_loopback(url.raw_host) and url == url.origin()
    except ValueError:
        return False
