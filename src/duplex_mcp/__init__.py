"""A typed SDK for the Model Context Protocol in which the server talks back."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Accepted",
    "ArgumentRule",
    "Audio",
    "Cache",
    "Client",
    "ConnectionClosedError",
    "Context",
    "Declined",
    "Depends",
    "Extension",
    "Feature",
    "FeatureKind",
    "FeatureWrapper",
    "Folder",
    "Form",
    "HTTPRoute",
    "Header",
    "Image",
    "Limits",
    "LoggingLevel",
    "MCPError",
    "MissingCapabilityError",
    "Notifier",
    "Page",
    "Principal",
    "Provider",
    "ProviderWrapper",
    "RemoteError",
    "RequestTimeoutError",
    "ResourceNotFoundError",
    "Server",
    "Session",
    "Store",
    "ToolError",
    "ToolRule",
    "current_context",
]

if TYPE_CHECKING:
    from duplex_mcp.client import Client
    from duplex_mcp.folder import Folder
    from duplex_mcp.limits import Limits
    from duplex_mcp.protocol.errors import (
        ConnectionClosedError,
        MCPError,
        MissingCapabilityError,
        RemoteError,
        RequestTimeoutError,
        ResourceNotFoundError,
        ToolError,
    )
    from duplex_mcp.protocol.principal import Principal
    from duplex_mcp.server.context import Context, current_context
    from duplex_mcp.server.extension import Extension
    from duplex_mcp.server.features.base import Cache, Feature, FeatureKind, Page, Provider
    from duplex_mcp.server.features.dependencies import Depends
    from duplex_mcp.server.features.options import Header
    from duplex_mcp.server.features.results import Audio, Image
    from duplex_mcp.server.features.tool_rules import ArgumentRule, ToolRule
    from duplex_mcp.server.forms import Accepted, Declined, Form
    from duplex_mcp.server.http_route import HTTPRoute
    from duplex_mcp.server.notifier import Notifier
    from duplex_mcp.server.server import Server
    from duplex_mcp.server.session import Session
    from duplex_mcp.server.store import Store
    from duplex_mcp.wrappers import FeatureWrapper, ProviderWrapper
    from duplex_mcp_types import LoggingLevel
else:
    # On first use: a server need not load the client, nor a client the server, and stdio hosts wait for every import.
    _HOMES = {
        "duplex_mcp.client": ["Client"],
        "duplex_mcp.folder": ["Folder"],
        "duplex_mcp.limits": ["Limits"],
        "duplex_mcp.protocol.errors": [name for name in __all__ if name.endswith("Error")],
        "duplex_mcp.protocol.principal": ["Principal"],
        "duplex_mcp.server.context": ["Context", "current_context"],
        "duplex_mcp.server.extension": ["Extension"],
        "duplex_mcp.server.features.base": ["Cache", "Feature", "FeatureKind", "Page", "Provider"],
        "duplex_mcp.server.features.dependencies": ["Depends"],
        "duplex_mcp.server.features.results": ["Audio", "Image"],
        "duplex_mcp.server.features.options": ["Header"],
        "duplex_mcp.server.features.tool_rules": ["ArgumentRule", "ToolRule"],
        "duplex_mcp.server.forms": ["Accepted", "Declined", "Form"],
        "duplex_mcp.server.http_route": ["HTTPRoute"],
        "duplex_mcp.server.notifier": ["Notifier"],
        "duplex_mcp.server.server": ["Server"],
        "duplex_mcp.server.session": ["Session"],
        "duplex_mcp.server.store": ["Store"],
        "duplex_mcp.wrappers": ["FeatureWrapper", "ProviderWrapper"],
        "duplex_mcp_types": ["LoggingLevel"],
    }

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(module), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
