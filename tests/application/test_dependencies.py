import asyncio
import itertools
import json
import threading
from typing import Annotated, Any

import pytest
from litestar import Litestar, Request, Router
from litestar.datastructures import State
from litestar.di import NamedDependency, Provide
from litestar.exceptions import PermissionDeniedException
from litestar.params import FromQuery, HeaderParameter
from litestar.types import Scope
from pydantic import BaseModel

from duplex_mcp import Client, Context, MCPError, Notifier, Server, ToolError
from duplex_mcp.litestar import MCPPlugin, create_app
from tests.support.serving import serving
from tests.support.wire import accept, text_of, wire

pytestmark = pytest.mark.filterwarnings("error::litestar.exceptions.LitestarWarning")


class Sure(BaseModel):
    sure: bool


class Repository:
    def __init__(self, number: NamedDependency[int]) -> None:
        self.number = number


def app_of(server, **dependencies):
    return Litestar(plugins=[MCPPlugin(server)], dependencies=dependencies, logging_config=None)


async def test_every_kind_of_provider_serves_tools_resources_and_prompts(revision):
    server, numbers, cached = Server("di"), itertools.count(1), itertools.count(100)

    async def number() -> int:
        return next(numbers)

    def plain(number: NamedDependency[int]):
        yield f"generator {number}"

    @server.tool
    def tool(word: str, number: int, repository: Repository, plain: str, once: int, notifier: Notifier) -> str:
        return f"{word} {number} {repository.number} {plain} {once} {notifier is server.notifier}"

    @server.resource("app://{word}")
    async def resource(word: str, repository: Repository) -> str:
        return f"{word} {repository.number}"

    @server.prompt
    async def prompt(word: str, plain: str) -> str:
        return f"{word} {plain}"

    app = app_of(
        server,
        number=number,
        plain=Provide(plain),
        repository=Provide(Repository, sync_to_thread=True),
        once=Provide(lambda: next(cached), use_cache=True, sync_to_thread=False),
    )
    async with serving(app) as url, wire(f"{url}/mcp", revision) as client:
        (listed,) = (await client.request("tools/list"))["result"]["tools"]
        assert list(listed["inputSchema"]["properties"]) == ["word"]
        (listed,) = (await client.request("prompts/list"))["result"]["prompts"]
        assert [argument["name"] for argument in listed["arguments"]] == ["word"]
        assert text_of(await client.call("tool", {"word": "a"})) == "a 1 1 generator 1 100 True"
        assert text_of(await client.call("tool", {"word": "b"})) == "b 2 2 generator 2 100 True"
        assert (await client.call("tool", {"word": "c", "number": 7}))["result"]["isError"]
        assert (await client.request("resources/read", {"uri": "app://d"}))["result"]["contents"][0]["text"] == "d 3"
        got = await client.request("prompts/get", {"name": "prompt", "arguments": {"word": "e"}})
        assert got["result"]["messages"][0]["content"]["text"] == "e generator 4"


async def test_providers_read_the_request_under_routers(revision):
    server = Server("di")

    async def facts(
        request: Request,
        state: State,
        scope: Scope,
        headers: dict[str, str],
        cookies: dict[str, str],
        level: Annotated[int, HeaderParameter(name="X-Level", le=5)],
        tags: FromQuery[list[int]],
        page: FromQuery[int] = 1,
    ) -> list[Any]:
        return [request.url.path, state.city, scope["method"], headers["x-level"], cookies, level, tags, page]

    async def outer() -> str:
        return "app"

    async def inner() -> str:
        return "router"

    @server.tool
    async def tell(facts: list[Any], layer: str) -> str:
        return json.dumps([*facts, layer])

    router = Router("/acme", route_handlers=[MCPPlugin(server).router], dependencies={"facts": facts, "layer": inner})
    app = Litestar([router], dependencies={"layer": outer}, state=State({"city": "Oslo"}), logging_config=None)
    headers = {"X-Level": "3", "Cookie": "a=b"}
    async with serving(app) as url, wire(f"{url}/acme/mcp?tags=1&tags=2", revision, headers=headers) as client:
        told = json.loads(text_of(await client.call("tell")))
        assert told == ["/acme/mcp", "Oslo", "POST", "3", {"a": "b"}, 3, [1, 2], 1, "router"]
        client.headers["X-Level"] = "6"
        assert "'X-Level' is invalid: Expected `int` <= 5" in text_of(await client.call("tell"))
        del client.headers["X-Level"]
        assert "lacks the header parameter 'X-Level'" in text_of(await client.call("tell"))


@pytest.mark.parametrize(
    ("ending", "seen"),
    [("answer", "fine"), ("error", "ToolError"), ("timeout", "RequestTimeoutError"), ("cancel", "CancelledError")],
)
async def test_a_generator_lives_as_long_as_the_call_and_sees_its_end(revision, ending, seen):
    server, log, closed, working = Server("di"), [], asyncio.Event(), asyncio.Event()

    async def pool():
        try:
            yield
            log.append("pool fine")
        except BaseException as error:
            log.append(f"pool {type(error).__name__}")
            raise
        finally:
            closed.set()

    def db(pool: NamedDependency[None]):
        log.append("open")
        try:
            yield
            log.append("db fine")
        except BaseException as error:  # not raised again, and still not hidden
            log.append(f"db {type(error).__name__}")

    @server.tool
    async def work(db: None, ctx: Context) -> str:
        if ending == "cancel":
            working.set()
            await asyncio.Future()
        await ctx.elicit("Sure?", Sure, timeout=0.05 if ending == "timeout" else None)
        log.append("resumed")
        if ending == "error":
            raise ToolError("no")
        return "done"

    async with serving(app_of(server, pool=pool, db=db)) as url, wire(f"{url}/mcp", revision) as client:
        if ending in ("answer", "error"):
            client.answers["elicitation/create"] = accept(sure=True)
            assert text_of(await client.call("work")) == ("done" if ending == "answer" else "no")
            assert log.pop(1) == "resumed"
        else:
            pending = await client.begin("tools/call", {"name": "work"})
            if ending == "cancel":
                await working.wait()
                await client.cancel(pending)
        await closed.wait()
    assert log == ["open", f"db {seen}", f"pool {seen}"]


async def test_a_cancelled_tool_keeps_its_dependencies_until_its_thread_ends(revision):
    server, log, loop = Server("di"), [], asyncio.get_running_loop()
    working, closed, may_end = asyncio.Event(), asyncio.Event(), threading.Event()

    async def db():
        try:
            yield asyncio.current_task()
        finally:
            log.append("closed")
            closed.set()

    @server.tool
    def work(db: asyncio.Task) -> None:
        log.append(db)
        loop.call_soon_threadsafe(working.set)
        may_end.wait(60)
        log.append("ended")

    async with serving(app_of(server, db=db)) as url, wire(f"{url}/mcp", revision) as client:
        pending = await client.begin("tools/call", {"name": "work"})
        await working.wait()
        await client.cancel(pending)
        call = log.pop()
        while not call.cancelling():
            await client.request("tools/list")
        await client.request("tools/list")  # time for a generator to close, if it were going to
        may_end.set()
        await closed.wait()
    assert log == ["ended", "closed"]


async def test_a_marked_parameter_is_never_the_clients_to_give():
    server = Server("di")

    @server.tool
    async def with_default(level: NamedDependency[int] = 3) -> int:
        return level

    async with serving(app_of(server)) as url, wire(f"{url}/mcp") as client:
        assert text_of(await client.call("with_default")) == "3"
        assert (await client.call("with_default", {"level": 9}))["result"]["isError"]

    @(server := Server("di")).tool
    async def whoami(user: NamedDependency[str]) -> str:
        return user

    with pytest.RaisesGroup(pytest.RaisesExc(MCPError, match="whoami needs the dependency 'user'")):
        async with app_of(server).lifespan():
            pass


async def test_the_type_of_a_dependency_need_not_exist_at_run_time():
    server = Server("di")

    @server.tool
    async def tell(city: "OnlyForTypeCheckers", times: "int") -> str:  # noqa: F821
        return city * times

    app_of(server, city=Provide(lambda: "Oslo", sync_to_thread=False))
    async with Client(server) as client:
        assert (await client.call_tool("tell", {"times": 2})).content[0].text == "OsloOslo"


async def test_a_provider_that_refuses_is_heard():
    server = Server("di")

    async def admin() -> str:
        raise PermissionDeniedException("Admins only")

    server.tool(lambda admin: admin, name="tool")
    server.resource("app://secret")(lambda admin: admin)
    async with serving(app_of(server, admin=admin)) as url, wire(f"{url}/mcp") as client:
        assert text_of(await client.call("tool")) == "Admins only"
        assert (await client.request("resources/read", {"uri": "app://secret"}))["error"]["message"] == "Admins only"


async def test_without_http_only_providers_that_need_a_request_fail():
    server = Server("di")

    async def city() -> str:
        return "Oslo"

    async def address(request: Request) -> str:
        return request.url.path

    server.tool(lambda city: city, name="city")
    server.tool(lambda address: address, name="address")
    app_of(server, city=city, address=address)
    async with Client(server) as client:
        assert (await client.call_tool("city")).content[0].text == "Oslo"
        with pytest.raises(MCPError, match="'address' takes 'request' from an HTTP request"):
            await client.call_tool("address")


async def test_a_dependency_does_not_become_an_argument_in_another_application():
    server = Server("di")

    async def user() -> str:
        return "ada"

    server.tool(lambda user: user, name="whoami")
    app_of(server, user=user)
    async with serving(create_app(server)) as url, wire(f"{url}/mcp") as client:
        assert (await client.call("whoami", {"user": "root"}))["result"]["isError"]
        assert "no dependency 'user'" in (await client.call("whoami"))["error"]["message"]
