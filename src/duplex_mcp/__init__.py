"""A typed SDK for the Model Context Protocol in which the server talks back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duplex_mcp.client import Client

from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import (
    ConnectionClosedError,
    MCPError,
    MissingCapabilityError,
    RequestTimeoutError,
    ResourceNotFoundError,
    ToolError,
)
from duplex_mcp.server.caller import Principal
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.content import Audio, Image
from duplex_mcp.server.features.options import Cache, Header
from duplex_mcp.server.forms import Accepted, Declined, Form
from duplex_mcp.server.notifier import Notifier
from duplex_mcp.server.server import Server
from duplex_mcp.server.session import Session
from duplex_mcp_types import LoggingLevel

__all__ = [
    "Accepted",
    "Audio",
    "Cache",
    "Client",
    "ConnectionClosedError",
    "Context",
    "Declined",
    "Form",
    "Header",
    "Image",
    "Limits",
    "LoggingLevel",
    "MCPError",
    "MissingCapabilityError",
    "Notifier",
    "Principal",
    "RequestTimeoutError",
    "ResourceNotFoundError",
    "Server",
    "Session",
    "ToolError",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "Client":  # late, so that a server starts sooner
            return import_module("duplex_mcp.client").Client
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
