"""duplex-mcp, with default settings."""

from workload import QUESTION, Addend, add, searches

from duplex_mcp import Context, Server

server = Server("bench")

for tool in (add, *searches()):
    server.tool(tool)


@server.tool
async def ask(a: int, ctx: Context) -> int:
    answer = await ctx.elicit(QUESTION, Addend)
    return a + answer.content.b if answer.action == "accept" else a
