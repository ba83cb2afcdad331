"""Adding a server's routes and lifespan to a FastAPI application."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, Never

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from litestar.utils import join_paths
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duplex_mcp.fastapi.dependencies import APP_KEY, Dependencies, LifespanScope, run_app_dependencies
from duplex_mcp.litestar.auth import Identify
from duplex_mcp.litestar.plugin import DEFAULT_MESSAGE_PATH, DEFAULT_PATH, DEFAULT_SSE_PATH, create_app
from duplex_mcp.openapi.asgi import marked_running, started_for_tools
from duplex_mcp.server.features.routes import routes_of
from duplex_mcp.server.server import Server, state_of


def mount(
    api: FastAPI,
    server: Server,
    *,
    path: str = DEFAULT_PATH,
    sse_path: str = DEFAULT_SSE_PATH,
    message_path: str = DEFAULT_MESSAGE_PATH,
    allowed_origins: Iterable[str] = (),
    identify: Identify | None = None,
    **unknown: Never,
) -> None:
    """Serve Streamable HTTP at `path`, and HTTP+SSE at `sse_path`, with the application's `Depends` for tools.

    The server starts after the application's lifespan, and stops before it. The options are those of `MCPPlugin`.
    """
    if not isinstance(api, FastAPI) or not isinstance(server, Server):
        given = f"{type(api).__name__} and {type(server).__name__}"
        raise TypeError(f"mount takes a FastAPI application and a Server, not {given}")
    transport = create_app(
        server,
        path=path,
        sse_path=sse_path,
        message_path=message_path,
        allowed_origins=allowed_origins,
        identify=identify,
        **unknown,
    )
    # Clients try a POST to sse_path first, and need its refusal to fall back.
    methods = {path: ["GET", "POST", "DELETE"], sse_path: ["GET", "POST"], message_path: ["POST"]}
    mounted = _Mounted(api, server, transport, {join_paths([key.strip()]): each for key, each in methods.items()})
    state_of(server).catalog.add_injector(partial(Dependencies, mounted.shared))
    api.add_middleware(_Lifespan, mounted=mounted)
    api.router.routes[:0] = mounted.routes  # first, so that no catch-all route hides them
    mounted.add_custom_routes()
    state_of(server).catalog.route_watchers.append(mounted.add_custom_routes)


class _Mounted:
    """The Litestar application that carries MCP, as an endpoint of the FastAPI application.

    Args:
        methods: The HTTP methods of each MCP path. Other paths are the server's own routes, or those of `auth`.
    """

    def __init__(self, api: FastAPI, server: Server, transport: Any, methods: dict[str, list[str]]) -> None:
        self._api = api
        self._server = server
        self._transport = transport
        self._is_started = False
        self.shared = LifespanScope(api)
        self._custom: set[tuple[str, str]] = set()
        taken = {*methods, *routes_of(state_of(server).catalog)}
        public = {route.path_format: ["GET", "POST"] for route in transport.routes if route.path not in taken}
        methods = methods | {f"{path.rstrip('/')}/": each for path, each in methods.items()}
        self.routes = [*_routes(methods, _Guarded(api, self)), *_routes(public, self)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        # Where the host ran no lifespan for us, this request starts the server.
        with nullcontext() if self._is_started else marked_running(self._api, dict(state)):
            await self._transport({**scope, APP_KEY: self._api}, receive, send)  # a copy, as Litestar changes it

    def add_custom_routes(self) -> None:
        """Add those of the server's own routes that are new."""
        for path, methods in routes_of(state_of(self._server).catalog).items():
            if new := [method for method in methods if (path, method) not in self._custom]:
                endpoint = self if methods[new[0]].route.public else _Guarded(self._api, self)
                routes = _routes({path.replace(":str}", "}"): new}, endpoint)
                if self._is_started:
                    self._check_clashes(routes)
                self._custom.update((path, method) for method in new)
                self.routes += routes
                place = len(self._api.routes) if path.startswith("/{") else 0  # a catch-all must not hide the rest
                self._api.router.routes[place:place] = routes

    @asynccontextmanager
    async def lifespan(self, state: dict[str, Any]) -> AsyncIterator[None]:
        self._check_clashes(self.routes)
        async with AsyncExitStack() as stack:
            stack.enter_context(marked_running(self._api, state))
            state_of(self._server).catalog.build()  # which finds the functions' dependencies
            await self.shared.open(state, stack)
            try:
                await stack.enter_async_context(self._transport.lifespan())
            except ExceptionGroup as group:  # Litestar's task group wraps the one error
                raise group.exceptions[0] from group.exceptions[0].__cause__
            self._is_started = True
            stack.callback(setattr, self, "_is_started", False)
            yield

    def _check_clashes(self, routes: list[Route]) -> None:
        """Refuse to hide one of the application's routes. For a well-known document, that route is left to serve it."""
        ours: Mapping[str | None, Route] = {route.path: route for route in routes}
        for other in [*iter_route_contexts(self._api.routes)]:
            route = ours.get(other.path)
            if route is None or other.endpoint is route.endpoint:
                continue
            if not (shared := (route.methods or set()) & (other.methods or set()) - {"HEAD", "OPTIONS"}):
                continue
            if "/.well-known/" not in route.path:
                raise ValueError(
                    f"The application already has the route {min(shared)} {route.path}: "
                    "give mount another path, sse_path or message_path, or move the server's route"
                )
            if route in self._api.routes:
                self._api.routes.remove(route)
                self.routes.remove(route)


def _routes(methods: dict[str, list[str]], endpoint: ASGIApp) -> list[Route]:
    return [
        Route(path, endpoint, methods=[*each, "OPTIONS"], include_in_schema=False) for path, each in methods.items()
    ]


class _Guarded:
    """An endpoint behind the dependencies of `FastAPI(dependencies=...)`, which FastAPI gives only its own routes."""

    def __init__(self, api: FastAPI, endpoint: ASGIApp) -> None:
        self._api = api
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._api.router.dependencies and scope["method"] != "OPTIONS":
            receive = await run_app_dependencies(self._api, scope, receive)
        await self._endpoint(scope, receive, send)


class _Lifespan:
    """Middleware that runs the server inside the application's lifespan, however that is put together later."""

    def __init__(self, app: ASGIApp, mounted: _Mounted) -> None:
        self._app = app
        self._mounted = mounted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" or started_for_tools.get():
            await self._app(scope, receive, send)
            return
        stack = AsyncExitStack()

        async def start_then_send(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                await stack.enter_async_context(self._mounted.lifespan(scope.get("state", {})))
            await send(message)

        async def receive_then_stop() -> Message:
            try:
                return await receive()
            finally:
                await stack.aclose()  # it is still empty when the first message, startup, comes

        async with stack:
            await self._app(scope, receive_then_stop, start_then_send)
