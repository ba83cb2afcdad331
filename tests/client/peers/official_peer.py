"""A server on the official SDK: `python official_peer.py [PORT [sse]]`."""

import sys
from typing import Annotated

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.resolve import Elicit, Resolve
from pydantic import BaseModel

server = MCPServer("peer", log_level="ERROR")


class Name(BaseModel):
    name: str


def ask_name() -> Elicit[Name]:
    return Elicit("Who?", Name)


@server.tool()
async def add(a: int, b: int, ctx: Context) -> int:
    await ctx.report_progress(1, 2)
    return a + b


@server.tool()
async def greet(who: Annotated[Name, Resolve(ask_name)]) -> str:
    return f"Hello {who.name}"


@server.tool()
async def touch(ctx: Context) -> None:
    await ctx.notify_resource_updated("note://one")


@server.resource("note://one")
def note() -> str:
    return "first"


@server.prompt()
def review(code: str) -> str:
    return f"Review {code}"


if len(sys.argv) == 1:
    server.run()
else:
    server.run("sse" if "sse" in sys.argv else "streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
