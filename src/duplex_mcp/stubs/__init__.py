"""What the clients that `duplex-mcp stubs` writes are built on."""

from duplex_mcp.stubs.base import OMITTED, Omitted, ToolClient

__all__ = ["OMITTED", "Omitted", "ToolClient"]
