"""One set of handlers, which test_every_client.py serves to every revision over every transport."""

import asyncio
from contextlib import asynccontextmanager
from typing import Literal

from pydantic import BaseModel

from duplex_mcp import Audio, Context, Image, MCPError, MissingCapabilityError, Server, ToolError
from duplex_mcp_types import Icon, ModelHint, ModelPreferences, ResourceLink, Tool, ToolAnnotations


@asynccontextmanager
async def lifespan(server):
    yield asyncio.Queue()


server = Server("handlers", version="1", title="Handlers", instructions="Be brief.", lifespan=lifespan)
ICONS = [Icon(src="https://example.com/icon.png")]


class Order(BaseModel):
    size: Literal["small", "large"]
    count: int = 1


@server.tool
async def next_note(ctx: Context) -> str:
    """The next thing that another handler noted, waiting if need be."""
    return await ctx.state.get()


@server.tool(title="Order", icons=ICONS, annotations=ToolAnnotations(read_only_hint=True), meta={"acme/shelf": 3})
def double(order: Order) -> Order:
    return Order(size=order.size, count=order.count * 2)


@server.tool
async def echo(text: str, ctx: Context) -> str:
    await ctx.log("info", text)
    return text


@server.tool
def media(sound: bool = False):
    link = ResourceLink(uri="app://greeting", name="greeting")
    return [Audio(b"RIFF", "audio/wav")] if sound else ["look", Image(b"\x89PNG", "image/png"), link]


@server.tool
async def fail(how: str):
    raise {"tool": ToolError("out of stock"), "rpc": MCPError(7, "seven", [7]), "bug": KeyError("hunter2")}[how]


@server.tool
async def chatter(ctx: Context) -> str:
    for step, level in enumerate(["debug", "info", "error"]):
        await ctx.log(level, {"step": step}, logger="chatter")
        await ctx.progress(step, total=2, message=level)
    return "done"


@server.tool
async def converse(ctx: Context) -> str:
    ctx.state.put_nowait("started")
    try:
        roots = await ctx.list_roots()
        await ctx.progress(1)
        preferences = ModelPreferences(hints=[ModelHint(name="small")], speed_priority=0.9)
        reply = await ctx.sample(roots[0].uri, max_tokens=5, system_prompt="Be kind.", model_preferences=preferences)
        await ctx.progress(2)
        return f"{reply.content.text} {len(await ctx.list_roots())}"
    finally:
        ctx.state.put_nowait("finished")


@server.tool
async def ask(ctx: Context) -> str:
    answer = await ctx.elicit("Which?", Order)
    return f"{answer.action} {answer.content!r}"


@server.tool
async def ask_url(ctx: Context) -> str:
    answer = await ctx.elicit_url("Sign in", "https://example.com/in", elicitation_id="e1")
    await ctx.session.elicitation_complete("e1")
    return answer.action


@server.tool
async def ask_with_tools(ctx: Context) -> str:
    return (await ctx.sample("Weather?", tools=[Tool(name="weather", input_schema={"type": "object"})])).content.text


@server.tool
async def ask_many(ctx: Context) -> str:
    async def twice(word):
        return (await ctx.sample((await ctx.sample(word)).content.text)).content.text

    return " ".join(await asyncio.gather(twice("a"), asyncio.wait_for(twice("b"), 30)))


@server.tool
async def ask_carefully(ctx: Context) -> str:
    try:
        await ctx.sample("Hello?")
    except MissingCapabilityError as error:
        return f"{ctx.supports('sampling')} {error.code}"
    return "answered"


@server.tool
async def ask_briefly(ctx: Context) -> str:
    try:
        return (await ctx.sample("Hello?", timeout=0.05)).model
    except MCPError as error:
        ctx.state.put_nowait(type(error).__name__)
        raise


@server.tool
async def hang(ctx: Context):
    try:
        ctx.state.put_nowait("hanging")
        await asyncio.Future()
    finally:
        ctx.state.put_nowait("released")


@server.tool
async def change(ctx: Context):
    await ctx.notifier.resource_updated("app://other")
    await ctx.notifier.resource_updated("app://greeting")
    server.tool(echo, name="passing")
    server.remove_tool("passing")


@server.resource("app://greeting", title="Greeting", icons=ICONS)
def greeting():
    return "hello"


@server.resource("app://echo/{word}")
async def sampled_resource(word: str, ctx: Context):
    return (await ctx.sample(word)).content.text


@server.prompt(title="Review", icons=ICONS)
async def review(code: str, ctx: Context):
    return (await ctx.sample(code)).content.text


@server.completion(ref="review")
def complete_code(value: str):
    return [value + "!"]


@server.method("acme/sum")
def add_up(numbers: list[int]):
    return {"sum": sum(numbers)}
