"""The server that a gateway's file describes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any

from duplex_mcp.extensions.audit import Audit
from duplex_mcp.gateway.config import models
from duplex_mcp.gateway.config.values import Entry, GatewayConfig, gateway_id
from duplex_mcp.limits import Limits
from duplex_mcp.server.extension import Extension
from duplex_mcp.server.features.base import Provider
from duplex_mcp.server.features.catalog import providers_in
from duplex_mcp.server.features.include import Mount
from duplex_mcp.server.server import Server, state_of

if TYPE_CHECKING:
    from duplex_mcp.gateway.config.users import Users

EXTENSION_KEYS = ("search", "code")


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

    def mounts_of(self, source: Provider) -> list[Mount]:
        mounts = state_of(self.server).catalog.wraps
        return [mount for mount in mounts if any(each is source for each in providers_in(mount))]

    async def unread_documents(self) -> dict[str, str]:
        """While it runs: why each OpenAPI document that cannot be read is left out, by its entry's key."""
        from duplex_mcp.gateway.config.api import OpenAPI

        apis = {key: each for key, each in self.sources.items() if isinstance(each, OpenAPI)}
        await asyncio.gather(*(each.tried.wait() for each in apis.values()))
        return {key: each.problem for key, each in apis.items() if each.problem}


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
        limits=limits or Limits(**dict[str, Any](settings.limits)),
        secret_keys=settings.secret_keys,
        extensions=[audit, *extensions.values()],
    )
    if users:
        users.tokens.remember_ids_in(state_of(server), gateway=gateway_id(config.path, settings.url))
    sources = {key: entry.source.make(key) for key, entry in config.entries.items()}
    for key, entry in config.entries.items():
        try:
            server.include(sources[key], **include_options(entry, config, users))
        except ValueError as error:
            raise ValueError(f"Server {key!r}: {error}") from None
    return Gateway(server, users, sources, extensions, audit)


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
