"""What every request passes through on its way to a transport: the Origin check, CORS, the method, and refusals."""

import asyncio
import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, cast
from urllib.parse import urlsplit

from litestar import Litestar
from litestar.config.cors import CORSConfig
from litestar.connection import ASGIConnection
from litestar.enums import ScopeType
from litestar.exceptions import HTTPException
from litestar.handlers import ASGIRouteHandler
from litestar.types import ASGIApp, Guard, Middleware, Receive, Scope, Send
from litestar.utils.scope.state import ScopeState

from duplex_mcp.litestar.access_log import ACCESS_ENTRY, note_caller
from duplex_mcp.litestar.auth import Challenge, HTTPCaller, Identify, caller_with_token, identified_caller
from duplex_mcp.litestar.exchange import Endpoint, Headers, HTTPError, HTTPExchange, ScopeError
from duplex_mcp.litestar.service import Service
from duplex_mcp.net import is_loopback
from duplex_mcp.protocol import headers
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.features.catalog import Catalog

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        self.allows_any = False
        self._allowed: dict[str, tuple[str, str, int | None] | None] = {}
        self.allow(allowed)

    def allow(self, allowed: Iterable[str]) -> None:
        allowed = [allowed] if isinstance(allowed, str) else list(allowed)
        self.allows_any |= "*" in allowed
        self._allowed |= {origin: _parts(origin) for origin in allowed if origin != "*"}
        for origin, parts in self._allowed.items():
            if parts is None:
                raise ValueError(
                    f'allowed_origins takes origins like "https://app.example.com", or "*", not {origin!r}'
                )

    def check(self, origin: str) -> None:
        parts = _parts(origin)
        if not (self.allows_any or (parts and (is_loopback(parts[1]) or parts in self._allowed.values()))):
            raise HTTPError(403, f"Origin {origin!r:.200} is not allowed: add it to allowed_origins")

    def allows_host(self, host: str) -> bool:
        return self.allows_any or any(parts and parts[1] == host for parts in self._allowed.values())


def _parts(origin: str) -> tuple[str, str, int | None] | None:
    try:
        url = urlsplit(origin.strip())
        if url.scheme and url.hostname and url.username is None and url.path in ("", "/"):
            return url.scheme, url.hostname, url.port or _DEFAULT_PORTS.get(url.scheme)
    except ValueError:
        pass
    return None


_SENT = (headers.SESSION_ID, headers.PROTOCOL_VERSION, headers.METHOD, headers.NAME, headers.LAST_EVENT_ID)
EXPOSED = (headers.SESSION_ID, headers.PROTOCOL_VERSION, "WWW-Authenticate", "Retry-After")


class CORSWithMCP(CORSConfig):
    """The allowed headers are worked out for each request, as a tool added at run time may bring an Mcp-Param-*."""

    def __init__(self, base: CORSConfig, catalog: Catalog, *, bearer: bool) -> None:
        for field in fields(CORSConfig):
            if field.name != "allow_headers":
                setattr(self, field.name, getattr(base, field.name))
        self.expose_headers = [*base.expose_headers, *EXPOSED]
        self._base = base
        self._catalog = catalog
        self._sent = (*_SENT, "Authorization") if bearer else _SENT

    @property
    def allow_headers(self) -> list[str]:  # type: ignore[override]
        if self._base.is_allow_all_headers:
            return self._base.allow_headers
        mirrored = (header for tool in self._catalog.functions("tool") for header in tool.headers)
        return [header.lower() for header in (*self._base.allow_headers, *self._sent, *mirrored)]

    @property
    def preflight_headers(self) -> dict[str, str]:
        if self._base.is_allow_all_headers:
            return self._base.preflight_headers
        key = "Access-Control-Allow-Headers"
        allowed = {*self._base.preflight_headers[key].split(", "), *self.allow_headers}
        return {**self._base.preflight_headers, key: ", ".join(sorted(allowed))}

    def is_origin_allowed(self, origin: str) -> bool:
        return self._base.is_origin_allowed(origin)


ADMITTED = "duplex_mcp.origin_admitted"  # a key of the scope
PREFLIGHT_SECONDS = 600


def _admit_pages(app: ASGIApp, *, origins: Origins, methods: Collection[str], service: Service) -> ASGIApp:
    async def admit(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != ScopeType.HTTP or b"origin" not in dict(scope["headers"]):
            return await app(scope, receive, send)
        http = HTTPExchange(scope, receive, send, service.limits)
        origin = http.header(b"origin") or ""
        try:
            origins.check(origin)
        except HTTPError as error:
            _note_refusal(service, scope, error.status, None)
            return await http.refuse(error)
        cast(dict[str, Any], scope)[ADMITTED] = True
        if scope["litestar_app"].cors_config:
            return await app(scope, receive, send)
        allowed = [_header("allow-origin", "*" if origins.allows_any else origin), (b"vary", b"Origin")]
        if scope["method"] == "OPTIONS":
            return await http.respond(204, headers=[*allowed, *_preflight(http, methods)])
        return await app(scope, receive, _adding([*allowed, _header("expose-headers", ", ".join(EXPOSED))], send))

    return admit


def _note_refusal(service: Service, scope: Scope, status: int, error: MCPError | None) -> None:
    if status in (401, 403) and service.running:
        user = (error.principal if isinstance(error, ScopeError) else None) or scope.get("auth")
        address = HTTPCaller(scope).address
        for observer in service.running.services.observers:
            observer.turned_away(status, error, address, user if isinstance(user, Principal) else None)


def _preflight(http: HTTPExchange, methods: Collection[str]) -> Headers:
    return [
        _header("allow-methods", ", ".join(methods)),
        _header("allow-headers", http.header(b"access-control-request-headers") or "*"),
        _header("max-age", str(PREFLIGHT_SECONDS)),
    ]


def _adding(headers: Headers, send: Send) -> Send:
    async def send_with_headers(message: Any) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *headers]
        await send(message)

    return send_with_headers


def _header(name: str, value: str) -> tuple[bytes, bytes]:
    return f"access-control-{name}".encode(), value.encode("latin-1")


class _MCPHandler(ASGIRouteHandler):
    """The handler of an MCP path, or of one of the server's own routes."""

    async def authorize_connection(self, connection: ASGIConnection[Any, Any, Any, Any]) -> None:
        """Litestar would run the guards here. The handler runs them, once it has checked the token."""


def route(
    path: str,
    endpoints: Mapping[str, Endpoint],
    service: Service,
    origins: Origins,
    challenge: Challenge | None,
    identify: Identify | None,
    on_joining: Callable[[ASGIRouteHandler], None] | None = None,
    *,
    public: bool = False,
) -> ASGIRouteHandler:
    """The handler of one path. A request passes the Origin check, middleware, the token check and guards, in order.

    A `public` path has none of those.
    It is made of closures, because Litestar deep-copies routers, and with them the object of a bound method.
    `on_joining` gets the copy that an application ends up with, whether by the plugin or under a Router.
    """
    if public:
        challenge = identify = None
    admit = partial(_admit_pages, origins=origins, methods=endpoints, service=service)

    class Handler(_MCPHandler):
        def on_registration(self, app: Litestar) -> None:
            super().on_registration(app)
            if app.csrf_config:  # MCP clients have no CSRF token, and the Origin check does its work
                self.opt[app.csrf_config.exclude_from_csrf_key] = True
            if on_joining:
                on_joining(self)

        if public:

            def resolve_guards(self) -> list[Guard]:
                return []

        def resolve_middleware(self) -> list[Middleware]:
            """Where middleware or a guard may refuse a request, the Origin check and CORS go around them.

            A preflight has no credentials, and a page can read a refusal only if it has the CORS headers. Elsewhere
            `mcp` does that check, and Litestar builds no middleware stack.
            """
            inner = [] if public else super().resolve_middleware()
            return [*inner, admit] if inner or self.resolve_guards() else []

    def not_allowed(method: str) -> HTTPError:
        allowed = ", ".join(endpoints)
        return HTTPError(405, f"{method} is not served here: use {allowed}", headers=[(b"allow", allowed.encode())])

    @Handler(path, copy_scope=False)
    async def mcp(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != ScopeType.HTTP:
            await send({"type": "websocket.close", "code": 1008, "reason": "MCP is served over HTTP"})
            return
        handler: Any = scope["route_handler"]
        http = HTTPExchange(scope, receive, send, service.limits)
        if http.header(b"origin") is not None and ADMITTED not in scope and not public:
            await admit(mcp.fn)(scope, receive, send)
            return
        service.exchanges.add(http)
        try:
            try:
                caller = await caller_with_token(http, challenge) if challenge else None
                if handler.resolve_guards():
                    await ASGIRouteHandler.authorize_connection(handler, ASGIConnection(scope, receive))
                if (endpoint := endpoints.get(scope["method"])) is None:
                    raise not_allowed(scope["method"])
                worker = await service.worker(scope)
                if caller is None:
                    caller = await identified_caller(http, identify) if identify else HTTPCaller(scope, service.users)
                if ACCESS_ENTRY in scope:
                    note_caller(scope, caller)
                await endpoint(http, worker, caller)
            except (HTTPError, MCPError) as raised:
                refusal = raised if isinstance(raised, HTTPError) else HTTPError.of(raised)
                if service.running and (tally := service.running.services.tracing.tally):
                    tally.refusals[refusal.status] += 1
                _note_refusal(service, scope, refusal.status, refusal.error)
                await http.refuse(refusal)
            except HTTPException as error:  # from a guard
                _note_refusal(service, scope, error.status_code, None)
                raise
        except asyncio.CancelledError:
            if not http.stalled or (task := asyncio.current_task()) is None or task.uncancel():
                raise
            if not http.responding:
                problem = f"The body took longer than the limit read_timeout ({http.limits.read_timeout})"
                await http.refuse(HTTPError(408, problem, headers=[(b"connection", b"close")]))
        except Exception:
            if http.responding:  # so that Litestar does not begin a second response
                ScopeState.from_scope(scope).response_started = True
            raise
        finally:
            http.end()
            service.exchanges.remove(http)

    return mcp


_IS_PLAIN_HOST = re.compile(rb"[a-zA-Z0-9.-]+(:[0-9]{1,5})?").fullmatch


class RouteTable:
    """Litestar's routing of the MCP paths, worked out once. Done anew for each request, it takes a tenth of a call.

    The application's middleware, guards and exception handlers apply as before. Litestar still routes other paths,
    other spellings of these, and any request with an unusual Host header, which it may have to refuse.
    """

    def __init__(self, app: Litestar, router: Any) -> None:
        self._router = router  # Litestar's exception middleware, with its router inside
        self._routes: dict[str, tuple[ASGIApp, _MCPHandler]] = {}
        for each in app.routes:
            if isinstance(handler := getattr(each, "route_handler", None), _MCPHandler) and not each.path_parameters:
                stack, found, *_ = app.asgi_router.handle_routing(each.path, "POST")
                if found is handler:
                    has_middleware = stack != each.handle
                    self._routes[each.path] = self._catching(stack, handler) if has_middleware else handler.fn, handler

    @classmethod
    def install(cls, app: Litestar) -> None:
        """Put a table before the application's router, inside its CORS middleware, unless one is there."""
        holder: Any = app
        name = "asgi_handler"
        while inner := getattr(getattr(holder, name), "app", None):
            if inner is app.asgi_router:
                setattr(holder, name, cls(app, getattr(holder, name)))
                return
            holder, name = getattr(holder, name), "app"

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if (known := self._routes.get(path)) is None or not _has_plain_host(scope):
            await self._router(scope, receive, send)
            return
        serve, handler = known
        scope.update(path=path, path_template=path, path_params={}, route_handler=handler)
        try:
            await serve(scope, receive, send)
        except Exception as error:
            if serve is not handler.fn:  # the exception handlers have had it
                raise
            await self._catching(partial(_fail, error), handler)(scope, receive, send)

    def _catching(self, app: ASGIApp, handler: _MCPHandler) -> ASGIApp:
        """`app` inside Litestar's exception middleware, with the exception handlers of this route."""
        middleware, handlers = copy.copy(self._router), handler.resolve_exception_handlers()
        middleware.app = app

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            ScopeState.from_scope(scope).exception_handlers = handlers
            await middleware(scope, receive, send)

        return serve


def _has_plain_host(scope: Scope) -> bool:
    for name, value in scope["headers"]:
        if name == b"host":
            return _IS_PLAIN_HOST(value) is not None
    return False


async def _fail(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    raise error
