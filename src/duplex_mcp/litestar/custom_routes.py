"""Serving the routes of `@server.route`, of extensions and of providers, beside a plugin's MCP paths."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from litestar import MediaType, Request, Response, Router
from litestar._asgi.routing_trie.mapping import add_route_to_trie
from litestar.datastructures import FormMultiDict
from litestar.exceptions import ClientException, HTTPException, SerializationException
from litestar.handlers import ASGIRouteHandler
from litestar.response.streaming import ASGIStreamingResponse
from litestar.routes import ASGIRoute
from litestar.types import Empty
from litestar.utils import join_paths
from litestar.utils.scope.state import ScopeState

from duplex_mcp.litestar.auth import IdentifiedCaller
from duplex_mcp.litestar.exchange import Endpoint, HTTPError, HTTPExchange
from duplex_mcp.litestar.routes import Origins
from duplex_mcp.net import is_loopback, zone_of
from duplex_mcp.protocol.errors import FORBIDDEN, MCPError, ToolError
from duplex_mcp.protocol.values import to_json_data
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.features.catalog import Catalog
from duplex_mcp.server.features.routes import MountedRoute, routes_of, shape_of
from duplex_mcp.server.features.uri_template import leaves_folder
from duplex_mcp.server.http_route import run_handler
from duplex_mcp.server.runtime.worker import Worker


class CustomRoutes:
    """Keeps one application's routes in step with a server's, which may change while it runs.

    Args:
        beside: The handler of the MCP path. The routes get the prefix, guards and middleware of its routers.
        make_handler: Given a path, its endpoints and `public`, makes a handler that checks the caller as that one does.
        is_guarded: Whether anything in the application can refuse a caller.
    """

    def __init__(
        self,
        catalog: Catalog,
        beside: ASGIRouteHandler,
        prefix: str,
        make_handler: Callable[..., ASGIRouteHandler],
        origins: Origins,
        *,
        is_guarded: bool,
    ) -> None:
        self._catalog = catalog
        self._beside = beside
        self._prefix = prefix
        self._make_handler = make_handler
        self._origins = origins
        self._is_guarded = is_guarded
        self._endpoints: dict[str, dict[str, Endpoint]] = {}
        self._is_public: dict[str, bool] = {}

    def update(self) -> None:
        """Add what is new. Litestar cannot remove a path, so one whose route has gone answers 404."""
        app = self._beside.app
        for path, methods in routes_of(self._catalog).items():
            public = next(iter(methods.values())).route.public
            if path not in self._endpoints:
                full_path = join_paths([self._prefix, path])
                if shape_of(join_paths([app.path, full_path])) in (shape_of(each.path) for each in app.routes):
                    raise ValueError(f"The server has a route at {full_path}, where the application already has one")
                self._endpoints[path], self._is_public[path] = {}, public
                self._register(self._make_handler(full_path, self._endpoints[path], public=public))
            elif self._is_public[path] != public:
                raise ValueError(f"Whether the route {path} is public cannot change until the server restarts")
            served = sorted({*methods, "HEAD"} if "GET" in methods else methods)
            self._endpoints[path].update(dict.fromkeys(served, partial(self._serve, path)))

    def _register(self, handler: ASGIRouteHandler) -> None:
        """Not `app.register`: it would drop the routers' guards, and cannot be called while the app is being built."""
        app, router = self._beside.app, self._beside.app.asgi_router
        [route] = Router.register(app, handler)
        assert isinstance(route, ASGIRoute)
        route.route_handler.owner = self._beside.owner  # Litestar has copied the handler
        route.route_handler.on_registration(app)
        node = add_route_to_trie(app, router._mount_routes, router._plain_routes, router.root_route_map_node, route)
        # Litestar looks a path's parameters up by method, and for an ASGI handler has stored them under "asgi".
        parameters = node.path_parameters["asgi"]
        node.path_parameters = defaultdict(lambda: parameters, node.path_parameters)
        router.handle_routing.cache_clear()

    async def _serve(self, path: str, http: HTTPExchange, worker: Worker, caller: Caller) -> None:
        scope: Any = http.scope
        methods = routes_of(self._catalog).get(path, {})
        mounted = methods.get(scope["method"]) or (methods.get("GET") if scope["method"] == "HEAD" else None)
        if mounted is None or mounted.route.public != self._is_public[path]:
            raise HTTPError(404, "Not found")
        if mounted.route.public:
            self._check_site(http)
        else:
            await self._check_caller(mounted, http, worker, caller)
        scope["path_params"] = _inside_folder(scope["path_params"])
        await worker.services.lifespans.wait_for(mounted.owner)
        # Read here, the body has the size limit, the deadline and the memory budget of an MCP request.
        state = ScopeState.from_scope(scope)
        state.body = await http.read_body(worker.new_charge(caller.key()), must_be_json=False)
        try:
            request = Request[Any, Any, Any](scope, http.receive, http.send)
            with mounted.context(caller, worker.services, request) as ctx, _as_http_errors():
                async with AsyncExitStack() as dependencies:
                    values = await dependencies.enter_async_context(run_handler(mounted.route, ctx))
                    respond = await _response(values["result"], request)
                    # A commit that fails must fail the request. Only a stream still needs what they opened.
                    if hasattr(respond, "body") and not isinstance(respond, ASGIStreamingResponse):
                        await dependencies.aclose()
                    await respond(scope, http.receive, http.send)
        finally:
            if state.form is not Empty:  # which closes uploaded files
                await FormMultiDict.from_form_data(state.form).close()

    async def _check_caller(self, mounted: MountedRoute, http: HTTPExchange, worker: Worker, caller: Caller) -> None:
        if not (http.credentials and http.credentials.challenge):  # a page has no way to a bearer token
            self._check_host(http)
        if isinstance(caller, IdentifiedCaller):
            if caller.principal is None:
                raise HTTPError(403, MCPError(FORBIDDEN, "This route is not public, and the caller is anonymous"))
            if http.scope.get("user") is None:
                http.scope["user"] = caller.principal
            if http.scope.get("auth") is None:
                http.scope["auth"] = caller.principal
        worker.calls.check_rate(caller.key())
        if not await mounted.admits(caller, worker.services):
            raise HTTPError(404, "Not found")

    def _check_host(self, http: HTTPExchange) -> None:
        """Refuse a page whose own name was pointed at this machine. Its GET has no Origin, so only Host shows it.

        That matters where being able to reach the server may be all that a caller needs.
        """
        is_local = is_loopback((http.scope.get("server") or [""])[0])
        if self._beside.app.allowed_hosts or (self._is_guarded and not is_local):
            return
        host = urlsplit(f"//{http.header(b'host') or ''}").hostname or ""
        # Only a name with a dot can be a stranger's, and an address cannot be pointed elsewhere.
        if "." in host and not (is_loopback(host) or zone_of(host) or self._origins.allows_host(host)):
            problem = f"Host {host!r:.200} is not allowed: add its origin to allowed_origins, or make the route public"
            raise HTTPError(403, problem)

    def _check_site(self, http: HTTPExchange) -> None:
        """Refuse a form that another site's page posts, which the browser would send with this site's cookies."""
        origin, site = http.header(b"origin"), http.header(b"sec-fetch-site")
        if origin is None or http.scope.get("method") in ("GET", "HEAD"):
            return
        # Browsers send Sec-Fetch-Site only to https and loopback.
        if not (site == "same-origin" if site else origin.partition("://")[2] == http.header(b"host")):
            self._origins.check(origin)


def _inside_folder(parameters: dict[str, Any]) -> dict[str, Any]:
    """The path's parameters, each safe in `folder / value`. Litestar starts one of the type `path` with a slash."""
    values = {name: value.removeprefix("/") if isinstance(value, str) else value for name, value in parameters.items()}
    if any(map(leaves_folder, values.values())):
        raise HTTPError(400, "A part of the path may not start with a drive letter, or hold a NUL or a .. segment")
    return values


@contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except ToolError as error:  # the way in which a dependency refuses a caller
        raise HTTPException(str(error), status_code=403) from error
    except SerializationException as error:
        raise ClientException(f"The body cannot be read: {error}") from error
    except getattr(sys.modules.get("starlette.exceptions"), "HTTPException", ()) as error:  # it may not be installed
        raised: Any = error
        raise HTTPException(str(raised.detail), status_code=raised.status_code, headers=raised.headers) from error


async def _response(value: Any, request: Request[Any, Any, Any]) -> Any:
    """An ASGI application for what a handler returned."""
    while inspect.isawaitable(value):
        value = await value
    match value:  # Flask's way to give a status, which would be sent as a JSON array in a 200
        case tuple([str() | bytes() | dict() | list(), int(status), *rest]) if 100 <= status < 600 and len(rest) < 2:
            raise TypeError(f"A route gives a status with Response(body, status_code={status}), not with a tuple")
    if value is None:
        value = Response(b"", status_code=204)
    elif isinstance(value, str | bytes):
        value = Response(value, media_type=MediaType.TEXT if isinstance(value, str) else "application/octet-stream")
    elif not (isinstance(value, Response) or callable(value)):
        value = Response(to_json_data(value, "the route's result"), media_type=MediaType.JSON)
    return value.to_asgi_response(None, request) if isinstance(value, Response) else value
