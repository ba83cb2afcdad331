"""The plugin that adds a server's routes to a Litestar application."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Never, Unpack
from weakref import WeakSet

from litestar import Litestar, Router
from litestar.config.app import AppConfig
from litestar.di import Provide
from litestar.exceptions import HTTPException
from litestar.handlers import ASGIRouteHandler
from litestar.plugins import InitPlugin
from litestar.types import Guard, Scope
from litestar.utils import join_paths
from typing_extensions import TypedDict

from duplex_mcp.auth.bearer import BearerAuth
from duplex_mcp.auth.login.login import Login
from duplex_mcp.litestar import sse, streamable
from duplex_mcp.litestar.auth import (
    Challenge,
    Identify,
    metadata_url,
    publish_metadata,
)
from duplex_mcp.litestar.custom_routes import CustomRoutes
from duplex_mcp.litestar.dependencies import Dependencies
from duplex_mcp.litestar.login import add_login_routes
from duplex_mcp.litestar.monitoring import Monitor, Monitored, or_status
from duplex_mcp.litestar.route_tools import add_route_tools
from duplex_mcp.litestar.routes import CORSWithMCP, Origins, RouteTable, route
from duplex_mcp.litestar.service import Service
from duplex_mcp.openapi.asgi import marked_running
from duplex_mcp.server.notifier import Notifier
from duplex_mcp.server.server import Server, runner_of, state_of


@dataclass(eq=False)
class Exposure:
    """Where one plugin serves its server. The plugin's routes keep it alive."""

    server: Server
    origins: Origins
    path: str
    sse_path: str
    monitor: Monitor
    guarded: bool  # by auth, `identify`, guards or middleware
    prefix: str = ""

    def __post_init__(self) -> None:
        EXPOSURES.add(self)


EXPOSURES = WeakSet[Exposure]()


logger = logging.getLogger("duplex_mcp")

DEFAULT_PATH = "/mcp"
"""Where Streamable HTTP is served."""
DEFAULT_SSE_PATH = "/sse"
"""Where an HTTP+SSE client opens its stream."""
DEFAULT_MESSAGE_PATH = "/message"
"""Where an HTTP+SSE client posts its messages."""


class MCPPlugin(InitPlugin):
    """Serves Streamable HTTP at `path`, and the older HTTP+SSE at `sse_path` and `message_path`.

    Args:
        allowed_origins: The web origins, besides loopback, whose pages may call. "*" allows all.
        identify: For an application that authenticates by itself: gives a connection's Principal, or None.
            Without it, sessions belong to the user that the application's middleware found.
        guards: Litestar guards for these routes, on top of the application's.
    """

    def __init__(
        self,
        server: Server,
        *,
        path: str = DEFAULT_PATH,
        sse_path: str = DEFAULT_SSE_PATH,
        message_path: str = DEFAULT_MESSAGE_PATH,
        allowed_origins: Iterable[str] = (),
        identify: Identify | None = None,
        guards: Sequence[Guard] = (),
        **unknown: Never,
    ) -> None:
        if "auth" in unknown:
            raise TypeError("auth belongs to the server, so that no way of serving leaves it off: use Server(auth=...)")
        if unknown:
            raise TypeError(f"There is no option {min(unknown)!r}")
        auth = server.auth
        if auth is not None and not isinstance(auth, BearerAuth):
            raise TypeError("auth takes a BearerAuth. A function of the connection goes in the plugin's `identify`.")
        if auth and identify:
            raise ValueError("Give auth or identify, not both: with auth, the token names the principal")
        path, sse_path, message_path = _checked_paths(path=path, sse_path=sse_path, message_path=message_path)
        self._server = server
        self._auth = auth
        self._entry_paths = [path, sse_path]
        self._service = Service(runner_of(server), self._hosted)
        origins = Origins(allowed_origins)
        monitor = Monitor(self._service, server.name, path)
        self._exposure = Exposure(server, origins, path, sse_path, monitor, guarded=bool(auth or identify or guards))
        challenge = Challenge(auth, metadata_url(auth.resource, self._entry_paths)) if auth else None
        add = partial(route, service=self._service, origins=origins, challenge=challenge, identify=identify)
        self._make_handler = add
        listen = partial(sse.listen, sse_path=sse_path.rstrip("/"), message_path=message_path)
        get = or_status(streamable.ENDPOINTS["GET"], None if auth else origins.check)
        routes = [
            add(path, {**streamable.ENDPOINTS, "GET": get}, on_joining=self._join),
            add(sse_path, {"GET": listen}),
            add(message_path, {"POST": sse.post}),
        ]
        self.router = Router("/", route_handlers=routes, guards=list(guards))
        """The routes, to place under a Router of your own in place of adding the plugin."""

    def on_app_init(self, app_config: AppConfig) -> AppConfig:
        async def notifier() -> Notifier:
            return self._server.notifier

        app_config.dependencies.setdefault("notifier", Provide(notifier))
        app_config.route_handlers.append(self.router)
        app_config.lifespan.append(self._service.lifespan)
        return app_config

    @contextmanager
    def _hosted(self) -> Iterator[None]:
        """Entered while the server runs in the application."""
        add_route_tools(self._server, self._app)
        RouteTable.install(self._app)
        with marked_running(self._app, {}):
            yield

    def _join(self, handler: ASGIRouteHandler) -> None:
        prefix = join_paths(layer.path for layer in handler.ownership_layers[1:] if isinstance(layer, Router))
        if "{" in prefix:  # Litestar would answer each request with a bare 500
            raise ValueError(f"MCP routes cannot be under a path parameter, as in {prefix!r}: use a header or a query")
        self._exposure.prefix = prefix.rstrip("/")
        self._exposure.guarded |= bool(
            handler.resolve_middleware() or handler.resolve_guards() or handler.app.allowed_hosts
        )
        app = self._app = handler.app
        catalog = state_of(self._server).catalog
        catalog.add_injector(partial(Dependencies, handler))
        if app.cors_config:
            app.cors_config = CORSWithMCP(app.cors_config, catalog, bearer=self._auth is not None)
        if self._auth and self._auth.resource:
            publish_metadata(self._auth, app, prefix, self._entry_paths)
        if isinstance(self._auth, Login):
            add_login_routes(self._auth, state_of(self._server), app, prefix, self._entry_paths)
        exposure = self._exposure
        routes = CustomRoutes(
            catalog, handler, prefix, self._make_handler, exposure.origins, is_guarded=exposure.guarded
        )
        routes.update()
        catalog.route_watchers.append(routes.update)

    async def close_gracefully(self, *, grace: float | None = None) -> None:
        """Refuse new work with 503, let running calls finish, end every stream, and remove this worker's sessions.

        SIGTERM does this by itself. `grace` replaces `Limits.shutdown_grace`. Sessions in Redis live on.
        """
        await self._service.close(grace)


class _PluginOptions(TypedDict, total=False):
    path: str
    sse_path: str
    message_path: str
    allowed_origins: Iterable[str]
    identify: Identify | None
    guards: Sequence[Guard]


def create_app(
    server: Server, *, metrics_token: str | None = None, drain_delay: float = 0, **options: Unpack[_PluginOptions]
) -> Litestar:
    """An ASGI application that serves only this server, and answers /healthz, /readyz, /status and /metrics.

    Args:
        metrics_token: The bearer token that may read /metrics, and every upstream's /status. Without it, nobody may.
        drain_delay: Seconds for which it goes on serving after SIGTERM, while /readyz fails.

    The other options are those of MCPPlugin.
    """
    if not isinstance(drain_delay, int | float) or not 0 <= drain_delay < math.inf:
        raise ValueError(f"drain_delay must be 0 or more seconds, not {drain_delay!r}")
    plugin = MCPPlugin(server, **options)
    monitor = plugin._exposure.monitor
    monitor.service.drain_delay, monitor.is_served = drain_delay, True
    if metrics_token is not None:
        monitor.accept(metrics_token, "metrics_token")
    app = Litestar(plugins=[plugin], openapi_config=None, logging_config=None, after_exception=[_log_failure])
    app.asgi_handler = Monitored(app.asgi_handler, {monitor: plugin._exposure.path})
    return app


async def _log_failure(error: Exception, scope: Scope) -> None:
    """Litestar logs nothing unless it may configure logging, which is the host's to do."""
    if not isinstance(error, HTTPException) or error.status_code >= 500:
        logger.error("A request for %r failed", scope["path"], exc_info=error)


def _checked_paths(**paths: str) -> list[str]:
    settings: dict[str, str] = {}
    for setting, path in paths.items():
        if not path.strip() or any(character in path for character in "?#{}"):
            raise ValueError(f'{setting} must be a plain path, like "{DEFAULT_PATH}", not {path!r}')
        normal = "/" + "/".join(filter(None, path.strip().split("/")))
        if normal in settings:
            raise ValueError(f"{setting} and {settings[normal]} are both {normal!r}")
        settings[normal] = setting
    return list(settings)
