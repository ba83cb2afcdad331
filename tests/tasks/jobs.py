"""A server of task tools, for this process and for `duplex-mcp run`."""

import asyncio
from collections import defaultdict

from pydantic import BaseModel

from duplex_mcp import Context, MCPError, Server, ToolError


class Name(BaseModel):
    name: str


def new_server(**options):
    server = Server("jobs", **options)
    events = server.events = defaultdict(asyncio.Event)
    server.runs = []

    @server.tool(task=True)
    async def greet(ctx: Context, patience: float = 30) -> str:
        server.runs.append("greet")
        try:
            return f"hello {(await ctx.elicit('Who?', Name, timeout=patience)).content.name}"
        except asyncio.CancelledError:
            events["cancelled"].set()
            raise

    @server.tool(task=True)
    async def pair(ctx: Context) -> str:
        answers = await asyncio.gather(ctx.elicit("First?", Name), ctx.elicit("Second?", Name))
        return " and ".join(answer.content.name for answer in answers)

    @server.tool(task=True)
    async def hold(ctx: Context) -> str:
        await ctx.progress(1, message="holding")
        events["started"].set()
        try:
            await events["release"].wait()
        except asyncio.CancelledError:
            events["cancelled"].set()
            raise
        return "released"

    @server.tool(task="manual")
    async def ask_first(ctx: Context) -> str:
        before = await ctx.elicit("First?", Name)
        await ctx.become_task()
        return f"{before.content.name} and {(await ctx.elicit('Second?', Name)).content.name}"

    @server.tool(task="required")
    async def fail(how: str) -> str:
        raise {"protocol": MCPError(4711, "out of ink", {"colour": "red"}), "tool": ToolError("no paper")}[how]

    return server


server = new_server()
