"""A FastMCP server: `python fastmcp_peer.py PORT`."""

import os
import sys

os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"

from fastmcp import Context, FastMCP

server = FastMCP("peer")


@server.tool
async def add(a: int, b: int, ctx: Context) -> int:
    await ctx.report_progress(1, 2)
    return a + b


@server.tool
async def greet(ctx: Context) -> str:
    return f"Hello {(await ctx.elicit('Who?', str)).data}"


server.resource("note://one", name="note")(lambda: "first")


@server.prompt
def review(code: str) -> str:
    return f"Review {code}"


server.run("http", host="127.0.0.1", port=int(sys.argv[1]), show_banner=False, log_level="ERROR")
