"""The client, for servers of both eras."""

from duplex_mcp.client.auth import Auth

__all__ = ["Auth"]
