"""A server with durable programs. Its tools write a line for each effect."""

import asyncio
import os

from duplex_mcp import Context, Limits, Server
from duplex_mcp.extensions.audit import Audit
from duplex_mcp.extensions.code import CodeMode
from duplex_mcp_types import ToolAnnotations


def make(url, note, *others, backend=None, **limits):
    extensions = [CodeMode(durable=True), *others]
    server = Server("coder", extensions=extensions, durable=url, backend=backend, limits=Limits(**limits))

    @server.tool
    async def charge(amount: int, seconds: float = 0) -> int:
        note(f"charge {amount}")
        await asyncio.sleep(seconds)
        return amount

    @server.tool
    async def ask(ctx: Context, about: str) -> str:
        note(f"ask {about}")
        await ctx.once("reserve", lambda: note(f"reserve {about}"))
        return (await ctx.elicit("Which word?", str)).content

    @server.tool
    async def order(ctx: Context) -> str:
        await ctx.call_tool("charge", {"amount": 7})
        return (await ctx.call_tool("ask", {"about": "order"})).content[0].text

    server.tool(ask, name="ask_once", annotations=ToolAnnotations(idempotent_hint=False))
    return server


def write(line):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{line}\n")


def from_environment():
    return make(
        os.environ["DATABASE"], write, Audit(os.environ["AUDIT"]), backend=os.environ["REDIS"], worker_timeout=1
    )
