"""Serving over HTTP, in a Litestar application or in any ASGI host."""

from duplex_mcp.auth.bearer import BearerAuth
from duplex_mcp.auth.jwt import JWTVerifier
from duplex_mcp.litestar.access_log import AccessLog
from duplex_mcp.litestar.plugin import MCPPlugin, create_app

__all__ = ["AccessLog", "BearerAuth", "JWTVerifier", "MCPPlugin", "create_app"]
