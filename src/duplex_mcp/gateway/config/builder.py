"""The server that a gateway's file describes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any

from duplex_mcp.gateway.config import models
from duplex_mcp.gateway.config.values import Entry, GatewayConfig
from duplex_mcp.limits import Limits
from duplex_mcp.server.extension import Extension
from duplex_mcp.server.features.base import Provider
from duplex_mcp.server.server import Server

if TYPE_CHECKING:
    from duplex_mcp.gateway.config.users import Users

EXTENSION_KEYS = ("audit", "search", "code")


@dataclass(frozen=True, slots=True)
class Gateway:
    """A server, and the parts of it that a changed file may replace."""

    server: Server
    users: Users | None
    """None if the file has no `auth`."""
    sources: dict[str, Provider]
    """By the key of their entry."""
    extensions: dict[str, Extension]
    """By their key in the file."""


def build(config: GatewayConfig, *, limits: Limits | None = None) -> Gateway:
    settings, users, auth = config.settings, None, None
    if settings.auth:
        from duplex_mcp.gateway.config.users import Users, make_auth

        users = Users(settings.auth)
        auth = make_auth(settings.auth, settings.url, users)
    extensions = {key: extension for key in EXTENSION_KEYS if (extension := extension_for(key, settings))}
    server = Server(
        "gateway",
        version=metadata.version("duplex-mcp"),
        auth=auth,
        limits=limits,
        secret_keys=settings.secret_keys,
        extensions=extensions.values(),
    )
    sources = {key: entry.source.make() for key, entry in config.entries.items()}
    for key, entry in config.entries.items():
        server.include(sources[key], **include_options(entry, config, users))
    return Gateway(server, users, sources, extensions)


def include_options(entry: Entry, config: GatewayConfig, users: Users | None) -> dict[str, Any]:
    """The keyword arguments of `include`. Its rules look a caller's groups up in `users` each time."""

    def visible(names: Iterable[str] | None) -> dict[str, Any]:
        if names is None:
            return {}
        assert users is not None  # the reader refuses `allow` without `auth`
        return {"visible": users.groups.allow(*names)}

    options = {"prefix": entry.prefix, **visible(entry.allow)}
    if entry.tools:
        options["tools"] = {
            pattern: tool.given(without=["allow"]) | visible(tool.allow) for pattern, tool in entry.tools.items()
        }
    if config.lock and entry.is_locked:
        options["lock"] = config.lock
    return options


def extension_for(key: str, settings: models.Settings) -> Extension | None:
    """The extension that one of `EXTENSION_KEYS` switches on, or None if it is off."""
    if key == "search" and settings.search:
        from duplex_mcp.extensions.search import ToolSearch

        return ToolSearch(always=settings.search.always)
    if getattr(settings, key):
        raise ValueError(f"{key} is not available")
    return None
