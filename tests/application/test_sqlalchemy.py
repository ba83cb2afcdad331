"""Litestar's SQLAlchemy plugin ends its session in a `before_send` hook, not in a generator."""

import pytest
from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig, SQLAlchemyInitPlugin
from litestar import Litestar
from pydantic import BaseModel
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from duplex_mcp import Client, Context, Server, ToolError
from duplex_mcp.litestar import MCPPlugin
from tests.support.serving import serving


class Sure(BaseModel):
    sure: bool


def borrowing_the_session(config):
    """As authentication does, to look the user up."""

    def middleware(app):
        async def borrow(scope, receive, send):
            config.provide_session(scope["litestar_app"].state, scope)
            await app(scope, receive, send)

        return borrow

    return middleware


@pytest.mark.parametrize("borrowed", [False, True])
async def test_a_transaction_ends_with_the_call_and_as_it_did(revision, tmp_path, borrowed):
    server = Server("orm")
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/db")
    config = SQLAlchemyAsyncConfig(engine_instance=engine, before_send_handler="autocommit")

    @server.tool
    async def write(word: str, db_session: AsyncSession, ctx: Context) -> None:
        await db_session.execute(text("INSERT INTO words VALUES (:word)"), {"word": f"{word} 1"})
        await ctx.elicit("Sure?", Sure)
        await db_session.execute(text("INSERT INTO words VALUES (:word)"), {"word": f"{word} 2"})
        if word == "bad":
            raise ToolError("no")

    app = Litestar(
        plugins=[SQLAlchemyInitPlugin(config), MCPPlugin(server)],
        middleware=[borrowing_the_session(config)] if borrowed else [],
        logging_config=None,
    )
    async with engine.begin() as connection:
        await connection.execute(text("CREATE TABLE words (word TEXT)"))
    async with serving(app) as url, Client(f"{url}/mcp", revision=revision, on_elicit=lambda _: {"sure": True}) as mcp:
        assert (await mcp.call_tool("write", {"word": "bad"})).content[0].text == "no"
        assert not (await mcp.call_tool("write", {"word": "good"})).is_error
        async with engine.connect() as connection:
            assert list(await connection.scalars(text("SELECT word FROM words"))) == ["good 1", "good 2"]
        assert engine.pool.checkedout() == 0
