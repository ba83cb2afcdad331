"""duplex-mcp beside the other Python SDKs. docs/performance.md gives the method."""
