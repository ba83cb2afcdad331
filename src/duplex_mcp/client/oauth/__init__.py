"""OAuth for the client. The public names are in `duplex_mcp.oauth`."""
