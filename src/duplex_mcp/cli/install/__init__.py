"""`duplex-mcp install`."""

from duplex_mcp.cli.install.command import install

__all__ = ["install"]
