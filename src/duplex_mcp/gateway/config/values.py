"""What a gateway's file says, with its variables replaced. Two values are equal if they would serve the same."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from duplex_mcp.gateway.config import models
from duplex_mcp.server.features.base import Provider

if TYPE_CHECKING:
    from duplex_mcp.contract import Contract


@dataclass(frozen=True, slots=True)
class Source:
    """Where an entry's features come from. While this stays equal, its provider can stay too."""

    kind: Literal["server", "openapi", "skills"]
    target: str | list[str] = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    """The provider's keyword arguments."""
    digest: str = ""
    """Of the OpenAPI document, if that is a file."""

    def make(self, key: str) -> Provider:
        """A new provider for the entry with this key. Nothing is started or fetched."""
        if self.kind == "openapi":
            from duplex_mcp.gateway.config.api import OpenAPI

            return OpenAPI(key, str(self.target), self.options)
        if self.kind == "skills":
            from duplex_mcp.extensions.skills import Skills

            return Skills(str(self.target), **self.options)
        from duplex_mcp.gateway.proxy import Proxy

        return Proxy(self.target, **self.options)


@dataclass(frozen=True, kw_only=True, slots=True)
class Entry:
    """A source, and the rules under which it is offered."""

    source: Source
    prefix: str
    allow: tuple[str, ...] | None
    """The groups and users who may use it. With None, everyone who enters may."""
    tools: Mapping[str, models.Tool]
    is_locked: bool
    """Whether the file's lock, if it has one, applies."""


@dataclass(frozen=True, kw_only=True, slots=True)
class GatewayConfig:
    """A whole file."""

    path: Path
    settings: models.Settings
    """The keys at the top. Their paths are absolute."""
    lock: "Contract | None" = field(repr=False)
    entries: Mapping[str, Entry]
    variables: frozenset[str] = field(compare=False)
    """The names of the environment variables that were looked up."""
    problems: Mapping[str, str]
    """Why each entry that cannot be used is left out, by its key."""
    disabled: tuple[str, ...]
    files: tuple[Path, ...] = field(compare=False)
    """This file, and the others whose content is part of this value."""

    @property
    def has_upstream_logins(self) -> bool:
        return any(entry.source.options.get("login") for entry in self.entries.values())


def gateway_id(path: Path, url: str | None) -> str:
    """What replicas have in common, and other gateways on the same Redis do not. Nobody's access depends on it."""
    return url or os.path.normpath(path)
