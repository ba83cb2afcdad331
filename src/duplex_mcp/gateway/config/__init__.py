"""The file that `duplex-mcp gateway` reads: its models, its reader, and the server that is built from it."""
