"""Serving another MCP server's features as one's own, to clients of either era."""

from duplex_mcp.gateway.login.options import UpstreamLogin
from duplex_mcp.gateway.proxy import Proxy

__all__ = ["Proxy", "UpstreamLogin"]
