"""A return value is converted and checked while the call's dependencies are open."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing, contextmanager

import fastapi
import pytest
from litestar import Litestar
from litestar.di import Provide
from pydantic import BaseModel, SecretStr

from duplex_mcp import Client, Depends, Server
from duplex_mcp.fastapi import mount
from duplex_mcp.litestar import MCPPlugin
from duplex_mcp_types import PromptReference
from tests.support.calls import first_text, refusal, text
from tests.support.serving import serving


def transaction(endings, *, is_async=False):
    """A dependency that notes how it ended. It swallows an error, which must not hide it."""

    def plain():
        try:
            yield "db"
        except Exception:
            endings.append("rollback")
        else:
            endings.append("commit")

    async def on_loop():
        with contextmanager(plain)() as db:
            yield db

    return on_loop if is_async else plain


def database():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        yield db


def words(db):
    return (word for (word,) in db.execute("VALUES ('tea'), ('milk')"))


class Login(BaseModel):
    password: SecretStr


BAD_RESULTS = {
    "type": (int, "many", {}),
    "nan": (float, float("nan"), {}),
    "secret": (Login, Login(password="hidden"), {}),
    "not json": (object, {"lock": object()}, {}),
    "stated schema": (dict, {}, {"output_schema": {"type": "object", "required": ["id"]}}),
}


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("case", BAD_RESULTS)
async def test_a_bad_result_rolls_back_and_is_reported_as_without_dependencies(case, is_async):
    returns, value, options = BAD_RESULTS[case]
    endings, reports = [], []
    dependency = Depends(transaction(endings, is_async=is_async))

    def alone() -> returns:
        return value

    def in_thread(db=dependency) -> returns:
        return value

    async def on_loop(db=dependency) -> returns:
        return value

    for function in alone, in_thread, on_loop:
        server, hooked = Server("test", mask_errors=True), []
        server.on_error(lambda ctx, error, hooked=hooked: hooked.append(type(error)))
        server.tool(function, name="work", **options)
        async with Client(server) as client:
            result = await client.call_tool("work")
        assert result.is_error
        reports.append((first_text(result), hooked))
    assert reports[0] == reports[1] == reports[2]
    assert endings == ["rollback", "rollback"]


@pytest.mark.parametrize(
    ("register", "call"),
    [
        (lambda server: server.prompt(name="p"), lambda client: client.get_prompt("p")),
        (lambda server: server.resource("a://b"), lambda client: client.read_resource("a://b")),
        (lambda server: server.resource("a://{id}"), lambda client: client.read_resource("a://b")),
        (lambda server: server.method("shop/work"), lambda client: client.request("shop/work")),
    ],
    ids=["prompt", "resource", "template", "method"],
)
async def test_other_features_commit_only_a_result_that_can_be_sent(server, register, call):
    endings, values = [], [{"price": float("nan")}, {"price": 1}]
    dependency = Depends(transaction(endings))
    register(server)(lambda id="", db=dependency: values.pop(0))
    async with Client(server) as client:
        await refusal(call(client))
        await call(client)
    assert endings == ["rollback", "commit"]


async def test_a_lazy_result_is_read_while_its_dependency_is_open(server):
    @server.tool
    def listed(db=Depends(database)) -> Iterable[str]:
        return words(db)

    server.prompt(lambda word="", db=Depends(database): words(db), name="p")
    server.completion(lambda db=Depends(database): words(db))
    async with Client(server) as client:
        assert (await client.call_tool("listed")).structured_content == {"result": ["tea", "milk"]}
        assert [each.content.text for each in (await client.get_prompt("p")).messages] == ["tea", "milk"]
        completed = await client.complete(PromptReference(name="p"), {"name": "word", "value": ""})
        assert completed.completion.values == ["tea", "milk"]


async def test_what_a_dependency_does_as_it_closes_does_not_change_the_result(server):
    def basket():
        items = ["tea"]
        yield {"items": items}
        items.clear()

    server.tool(lambda held=Depends(basket): held, name="show")
    async with Client(server) as client:
        assert (await client.call_tool("show")).structured_content == {"items": ["tea"]}


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("host", ["litestar", "fastapi"])
async def test_an_application_s_dependency_sees_a_bad_result(server, host, is_async):
    endings = []
    provide = transaction(endings, is_async=is_async)
    marker = fastapi.Depends(provide) if host == "fastapi" else None

    @server.tool
    async def price(written: str, db=marker) -> float:
        return float(written)

    if host == "fastapi":
        mount(app := fastapi.FastAPI(), server)
    else:
        app = Litestar(plugins=[MCPPlugin(server)], dependencies={"db": Provide(provide)}, logging_config=None)
    async with serving(app) as url, Client(f"{url}/mcp") as client:
        assert "its result cannot be sent" in await text(client, "price", written="nan")
        assert await text(client, "price", written="1.5") == "1.5"
    assert endings == ["rollback", "commit"]
