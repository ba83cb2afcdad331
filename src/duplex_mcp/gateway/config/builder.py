"""The server that a gateway's file describes."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from duplex_mcp.extensions.audit import Audit
from duplex_mcp.gateway.config import models
from duplex_mcp.gateway.config.values import Entry, GatewayConfig
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import INTERNAL_ERROR, MCPError
from duplex_mcp.server.extension import Extension
from duplex_mcp.server.features.base import Provider
from duplex_mcp.server.server import Server, state_of

if TYPE_CHECKING:
    from duplex_mcp.gateway.config.users import Users

EXTENSION_KEYS = ("search", "code")

_KEY_RECORD = "gateway-key:1"
_KEY_RECORD_SECONDS = 90 * 86_400  # as long as a login at an upstream lasts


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
    audit: Audit
    """It is there even with no `audit`, so that a reload can switch it on with no call unrecorded."""


def build(config: GatewayConfig, *, limits: Limits | None = None) -> Gateway:
    settings, users, auth = config.settings, None, None
    if settings.auth:
        from duplex_mcp.gateway.config.users import Users, make_auth

        users = Users(settings.auth)
        auth = make_auth(settings.auth, settings.url, users)
    extensions = {key: extension for key in EXTENSION_KEYS if (extension := extension_for(key, settings))}
    audit = Audit(**audit_options(settings))
    server = Server(
        "gateway",
        version=metadata.version("duplex-mcp"),
        auth=auth,
        lifespan=partial(_claim_backend, settings.secret_keys[0]) if config.has_stored_key else None,
        limits=limits or Limits(**dict[str, Any](settings.limits)),
        secret_keys=settings.secret_keys,
        extensions=[audit, *extensions.values()],
    )
    sources = {key: entry.source.make() for key, entry in config.entries.items()}
    for key, entry in config.entries.items():
        try:
            server.include(sources[key], **include_options(entry, config, users))
        except ValueError as error:
            raise ValueError(f"Server {key!r}: {error}") from None
    return Gateway(server, users, sources, extensions, audit)


@asynccontextmanager
async def _claim_backend(key: str, server: Server) -> AsyncIterator[None]:
    """Refuse to start with another stored key than the backend's logins have. Each gateway would end the other's."""
    backend, mark = state_of(server).backend, hashlib.sha256(f"{_KEY_RECORD} {key}".encode()).hexdigest().encode()
    await backend.add(_KEY_RECORD, mark, ttl=_KEY_RECORD_SECONDS)
    if not await backend.replace(_KEY_RECORD, mark, mark, ttl=_KEY_RECORD_SECONDS):
        raise MCPError(
            INTERNAL_ERROR,
            "This Redis holds users' logins under another gateway's key: give the file `secret_keys`. "
            "To keep those logins, add the key from that gateway's file gateway-key.",
        )
    yield


def audit_options(settings: models.Settings) -> dict[str, Any]:
    return settings.audit.given() if settings.audit else {"path": None}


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

        return ToolSearch(**settings.search.given())
    if key == "code" and settings.code:
        from duplex_mcp.extensions.code import CodeMode

        return CodeMode()
    return None
