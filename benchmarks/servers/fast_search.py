"""`fastmcp`, with the same tools behind its BM25 search."""

from catalogue import entries
from fast import serve_with
from fastmcp import FastMCP
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool

server = FastMCP("bench", transforms=[BM25SearchTransform()])
for entry in entries():
    server.add_tool(Tool(name=entry["name"], description=entry["description"], parameters=entry["inputSchema"]))
