"""duplex-mcp, for the rows that compare it with itself at two sizes."""

from duplex_mcp import Context, Server

server = Server("bench")


@server.tool
async def announce(number: int, ctx: Context) -> int:
    await ctx.notifier.broadcast("bench/tick", {"number": number})
    return number


@server.tool
async def repeat(text: str, times: int) -> str:
    return text * times
