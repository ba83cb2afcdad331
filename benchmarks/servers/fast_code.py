"""`fastmcp`, with the same tools behind its code mode."""

from catalogue import entries
from fastmcp import FastMCP
from fastmcp.experimental.transforms.code_mode import CodeMode
from fastmcp.tools import Tool, ToolResult


class Echo(Tool):
    async def run(self, arguments):
        return ToolResult(content=f"{self.name} {arguments['id']};")


server = FastMCP("bench", dereference_schemas=False, transforms=[CodeMode()])
for entry in entries():
    server.add_tool(Echo(name=entry["name"], description=entry["description"], parameters=entry["inputSchema"]))


def create_app():
    return server.http_app(json_response=True)
