"""The plugin that adds a server's routes to a Litestar application."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

from litestar import Litestar, Router
from litestar.config.app import AppConfig
from litestar.plugins import InitPlugin
from litestar.types import Guard
from typing_extensions import TypedDict

from duplex_mcp.litestar import http_sse, streamable
from duplex_mcp.litestar.origins import Origins
from duplex_mcp.litestar.routes import route
from duplex_mcp.litestar.service import Service
from duplex_mcp.server.server import Server, core_of

DEFAULT_PATH = "/mcp"
DEFAULT_SSE_PATH = "/sse"
DEFAULT_MESSAGE_PATH = "/message"


class MCPPlugin(InitPlugin):
    """Serves Streamable HTTP at `path`, and the older HTTP+SSE at `sse_path` and `message_path`.

    Args:
        allowed_origins: The web origins, besides loopback, whose pages may call. "*" allows all.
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
        guards: Sequence[Guard] = (),
    ) -> None:
        path, sse_path, message_path = _checked_paths(path=path, sse_path=sse_path, message_path=message_path)
        self._service = Service(core_of(server))
        add = partial(route, service=self._service, origins=Origins(allowed_origins))
        listen = partial(http_sse.listen, sse_path=sse_path.rstrip("/"), message_path=message_path)
        routes = [
            add(path, {"POST": streamable.post, "GET": streamable.get, "DELETE": streamable.delete}),
            add(sse_path, {"GET": listen}),
            add(message_path, {"POST": http_sse.post}),
        ]
        self.router = Router("/", route_handlers=routes, guards=list(guards))
        """The routes, to place under a Router of your own in place of adding the plugin."""

    def on_app_init(self, app_config: AppConfig) -> AppConfig:
        app_config.route_handlers.append(self.router)
        app_config.lifespan.append(self._service.lifespan)
        return app_config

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
    guards: Sequence[Guard]


def create_app(server: Server, **options: Unpack[_PluginOptions]) -> Litestar:
    """An ASGI application that serves only this server. The options are those of MCPPlugin."""
    return Litestar(plugins=[MCPPlugin(server, **options)], openapi_config=None, logging_config=None)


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
