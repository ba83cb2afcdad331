"""`fastmcp`, with the same tools behind its BM25 search."""

from catalogue import entries
from fastmcp import FastMCP
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool

server = FastMCP("bench", dereference_schemas=False, transforms=[BM25SearchTransform()])
for entry in entries():
    server.add_tool(Tool(name=entry["name"], description=entry["description"], parameters=entry["inputSchema"]))


def create_app():
    return server.http_app(json_response=True)
