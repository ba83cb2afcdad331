"""Users' code, as both type checkers must see it. Each `type: ignore` marks a mistake that they must catch."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, assert_type

from litestar import Litestar
from pydantic import BaseModel

from duplex_mcp import Client, Context, Depends, Form, LoggingLevel, Server, Session, current_context
from duplex_mcp.client import SyncClient
from duplex_mcp.litestar import MCPPlugin
from duplex_mcp_types import CallToolResult, CreateMessageResult, Root, TextContent, ToolAnnotations


class Pool:
    size: int = 1


class Target(BaseModel):
    confirm: bool


@asynccontextmanager
async def lifespan(server: Server) -> AsyncIterator[Pool]:
    yield Pool()


async def open_pool() -> AsyncIterator[Pool]:
    yield Pool()


async def pool_size(pool: Pool = Depends(open_pool), made: Pool = Depends(Pool)) -> int:
    assert_type(current_context(), Context)
    return pool.size


def takes(size: int = Depends(pool_size), wrong: str = Depends(pool_size)) -> None: ...  # type: ignore[assignment]


server = Server("typed", lifespan=lifespan)
app = Litestar(plugins=[MCPPlugin(server, allowed_origins=["https://example.com"])])


@server.tool
async def bare(count: int, ctx: Context[Pool]) -> str:
    assert_type(ctx.state, Pool)
    answer = await ctx.elicit("Sure?", Target)
    answer.content.confirm  # type: ignore[union-attr]  # noqa: B018
    if answer.action == "accept":
        assert_type(answer.content, Target)
    else:
        assert_type(answer.content, None)
    assert_type((await ctx.elicit("Which?", ["short", "long"])).content, str | None)
    assert_type((await ctx.elicit("Which?", {"s": "Short"})).content, str | None)
    assert_type((await ctx.elicit("How many?", int)).content, int | None)
    assert_type((await ctx.elicit("Sure?", bool)).content, bool | None)
    await ctx.elicit("Which?", [1, 2])  # type: ignore[type-var]
    await ctx.elicit("Name?", Form().string("name", title="Name"))
    assert_type(await ctx.sample("Hello", max_tokens=5), CreateMessageResult)
    assert_type(await ctx.list_roots(), list[Root])
    assert_type(await ctx.session.request("acme/x", None, Target), Target)
    assert_type(await ctx.session.request("acme/x", None, dict[str, int]), dict[str, int])
    assert_type(await ctx.once("size", lambda: ctx.state.size), int)
    await ctx.log("info", {"any": "data"})
    await ctx.log(LoggingLevel.ERROR, "text")
    await ctx.log("loud", "text")  # type: ignore[arg-type]
    return "done"


@server.tool(name="other", annotations=ToolAnnotations(read_only_hint=True))
def with_options(text: str) -> TextContent:
    return TextContent(text=text)


@server.resource("app://{id}", mime_type="text/plain")
def note(id: int) -> str:
    return str(id)


@server.on_session
async def greet(session: Session) -> None:
    await session.ping()


@server.use
async def passing(ctx: Context, call_next: Callable[[], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    return await call_next()


async def decorators_keep_signatures(ctx: Context[Pool]) -> None:
    assert_type(await bare(1, ctx), str)
    assert_type(with_options("a"), TextContent)
    note("one")  # type: ignore[arg-type]
    server.tool(titel="x")  # type: ignore[call-overload]


async def call() -> None:
    async with Client(server, on_elicit=lambda request: Target(confirm=True)) as client:
        assert_type(await client.call_tool("bare", {"count": 1}), CallToolResult)
        await client.read_resource(7)  # type: ignore[arg-type]


def call_without_await() -> None:
    with SyncClient(server, timeout=5) as client:
        assert_type(client.call_tool("bare", {"count": 1}), CallToolResult)
        assert_type(client.request("custom", {}, Target), Target)
        assert_type(next(client.iter_tools()).name, str)
        client.read_resource(7)  # type: ignore[arg-type]
    SyncClient(server, timeot=5)  # type: ignore[call-arg]
