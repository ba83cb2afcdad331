"""`Depends` and `current_context` on a plain server."""

from __future__ import annotations

import asyncio
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Annotated

import fastapi
import pytest
from litestar import Litestar
from litestar.di import Provide

from duplex_mcp import Client, Context, Depends, Limits, MCPError, Principal, Server, ToolError, current_context
from duplex_mcp.fastapi import mount
from duplex_mcp.litestar import MCPPlugin, create_app
from tests.support.calls import first_text, text
from tests.support.serving import serving
from tests.support.waiting import eventually
from tests.support.wire import SESSION, accept, text_of


def yes(request):
    return {"value": True}


@pytest.mark.parametrize("option", [None, "task", "replay", "durable"])
async def test_every_kind_of_dependency_in_every_kind_of_call(option, era, tmp_path):
    server = Server("test", durable=f"sqlite:///{tmp_path}/calls.db" if option == "durable" else None)
    events, variable = [], ContextVar("variable")

    def settings(region="eu"):
        assert threading.current_thread() is not threading.main_thread()
        return region

    async def pool(ctx: Context, region=Depends(settings)):
        assert current_context() is ctx
        events.append("open pool")
        try:
            yield f"pool in {region}"
        finally:
            events.append("close pool")

    def connection(pool: Annotated[str, Depends(pool)], /):
        token = variable.set("set")
        events.append("open connection")
        try:
            yield f"connection of {pool}"
        finally:
            variable.reset(token)
            events.append("close connection")

    @server.tool(**{option: True} if option else {})
    async def report(n: int, db: Annotated[str, Depends(connection)], same: str = Depends(pool)) -> str:
        answer = await current_context().elicit("Sure?", bool)
        events.append("answered")
        return f"{n} {db}, {same}, {answer.content}"

    async with Client(server, revision=era, on_elicit=yes) as client:
        [tool] = (await client.list_tools()).tools
        assert list(tool.input_schema["properties"]) == ["n"]
        assert await text(client, "report", n=1) == "1 connection of pool in eu, pool in eu, True"
        opening, closing = ["open pool", "open connection"], ["close connection", "close pool"]
        rounds = 2 if option == "durable" or (option == "replay" and era != SESSION) else 1
        assert events == [*(opening + closing) * (rounds - 1), *opening, "answered", *closing]
        assert (await client.call_tool("report", {"n": 1, "db": "mine"})).is_error


async def test_prompts_resources_completions_and_keywords(server):
    def secret():
        return "ours"

    server.prompt(lambda value=Depends(secret): value, name="prompt")
    server.resource("a://{id}")(lambda id, value=Depends(secret): f"{id} {value}")
    server.completion(lambda found=Depends(secret): [found])
    server.tool(lambda value=Depends(secret), **rest: f"{value} {rest}", name="any")
    async with Client(server) as client:
        assert not (await client.list_prompts()).prompts[0].arguments
        assert (await client.get_prompt("prompt")).messages[0].content.text == "ours"
        assert (await client.read_resource("a://1")).contents[0].text == "1 ours"
        assert await text(client, "any", value="theirs", other=1) == "ours {'other': 1}"


async def test_values_are_shared_in_one_call_and_only_generators_are_entered(server):
    numbers, events = iter(range(100)), []

    class SharedClient:
        def __await__(self):
            raise AssertionError

        async def __aenter__(self):
            raise AssertionError

    def count():
        return next(numbers)

    @asynccontextmanager
    async def decorated():
        yield "a"
        events.append("a")

    @contextmanager
    def returned():
        yield "b"
        events.append("b")

    @server.tool
    def use(
        first=Depends(count),
        second=Depends(count),
        fresh=Depends(count, use_cache=False),
        a=Depends(decorated),
        b=Depends(lambda: returned()),
        client=Depends(SharedClient),
        empty=Depends(dict),
    ) -> str:
        return f"{first} {second} {fresh} {a} {b} {type(client).__name__} {empty}"

    async with Client(server) as client:
        assert await text(client, "use") == "0 0 1 a b SharedClient {}"
        assert await text(client, "use") == "2 2 3 a b SharedClient {}"
    assert events == ["b", "a"] * 2


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_generator_sees_the_failure_and_cannot_hide_it(server, is_async):
    seen, started = [], asyncio.Event()

    def in_thread():
        try:
            yield
        except BaseException as error:
            seen.append(type(error))
        else:
            raise ToolError("The commit failed")

    async def on_loop():
        with contextmanager(in_thread)():
            yield

    @server.tool
    async def work(how: str, _=Depends(on_loop if is_async else in_thread)) -> str:
        if how == "fail":
            raise ToolError("Failed")
        if how == "wait":
            started.set()
            await asyncio.Event().wait()
        return "done"

    async with Client(server) as client:
        assert await text(client, "work", how="fail") == "Failed"
        assert await text(client, "work", how="well") == "The commit failed"
        waiting = asyncio.create_task(client.call_tool("work", {"how": "wait"}))
        await started.wait()
        waiting.cancel()
        await eventually(lambda: seen == [ToolError, asyncio.CancelledError])


async def test_what_a_thread_opens_after_a_cancellation_is_closed(server):
    opening, go_on, closed = threading.Event(), threading.Event(), threading.Event()

    def slow():
        opening.set()
        go_on.wait()
        try:
            yield
        finally:
            closed.set()

    server.tool(lambda _=Depends(slow): "done", name="work")
    async with Client(server) as client:
        waiting = asyncio.create_task(client.call_tool("work"))
        await eventually(opening.is_set)
        waiting.cancel()
        await client.list_tools()
        go_on.set()
        await eventually(closed.is_set)


async def test_calls_that_wait_for_a_lock_leave_a_thread_for_its_holder(era):
    server, lock = Server("test", limits=Limits(threads=2)), threading.Lock()

    def locked():
        with lock:
            yield

    def repository(_=Depends(locked)):
        return "done"

    @server.tool
    def work(ctx: Context, result=Depends(repository)) -> str:
        ctx.from_thread(ctx.elicit("Sure?", bool))
        return result

    async with Client(server, revision=era, on_elicit=yes) as client:
        assert await asyncio.gather(*(text(client, "work") for _ in range(10))) == ["done"] * 10


async def test_a_dependency_may_ask_the_user(server, era):
    async def confirmed(ctx: Context):
        return (await ctx.elicit("Sure?", bool)).content

    server.tool(lambda sure=Depends(confirmed): f"{sure}", name="work")
    async with Client(server, revision=era, on_elicit=yes) as client:
        assert await text(client, "work") == "True"


@pytest.mark.parametrize("yields", [True, False])
async def test_an_answer_is_checked_with_its_own_caller(server, connect, era, yields):
    def admin():
        if "admin" not in current_context().principal.scopes:
            raise ToolError("Admins only")

    def opened():
        yield admin()

    @server.tool
    async def wipe(ctx: Context, _=Depends(opened if yields else admin)) -> str:
        await ctx.elicit("Sure?", bool)
        wiped.append(True)
        return "wiped"

    scopes, wiped = {"admin"}, []
    client = await connect(create_app(server, identify=lambda _: Principal("ann", scopes=frozenset(scopes))), era)
    client.answers["elicitation/create"] = accept(value=True)
    assert text_of(await client.call("wipe")) == "wiped"
    url = client.url
    async with Client(url, revision=era, on_elicit=lambda request: scopes.clear() or {"value": True}) as client:
        with pytest.raises(MCPError, match="Admins only"):
            await client.call_tool("wipe")
    assert wiped == [True]


KINDS_OF_GUARD = ["async", "thread", "on a generator", "helper", "method", "given", "in state", "variable", "wrap"]


@pytest.mark.parametrize("kind", KINDS_OF_GUARD)
async def test_a_guard_that_did_not_ask_who_calls_is_checked_again(era, kind):
    @asynccontextmanager
    async def lifespan(server):
        yield policy

    server, banned, wiped = Server("guarded", lifespan=lifespan), [], []

    async def on_loop(ctx: Context):
        await asyncio.sleep(0)
        if banned and ctx.principal.subject in banned:
            raise ToolError("Banned")
        yield

    @contextmanager
    def in_thread():
        if banned:
            raise ToolError("Banned")
        yield

    def connection():
        yield

    def plain(_=Depends(connection)):
        if banned:
            raise ToolError("Banned")

    class Policy:
        def require(self):
            self._compare(banned)

        @staticmethod
        def _compare(names):
            if names:
                raise ToolError("Banned")

    policy, allowed = Policy(), ContextVar("allowed")

    def require():
        plain()

    def by_helper():
        yield require()

    def by_method():
        yield policy.require()

    def by_given(given=Depends(Policy)):
        yield given.require()

    def by_state(ctx: Context):
        yield ctx.state.require()

    async def by_variable():
        yield allowed.get().result()

    @wraps(connection)
    def wrapper():
        require()
        return connection()

    @server.use
    async def decide(ctx, call_next):
        allowed.set(decision := asyncio.Future())
        decision.set_exception(ToolError("Banned")) if banned and kind == "variable" else decision.set_result(1)
        return await call_next()

    guards = [on_loop, in_thread, plain, by_helper, by_method, by_given, by_state, by_variable, wrapper]
    guard = guards[KINDS_OF_GUARD.index(kind)]

    @server.tool
    async def wipe(ctx: Context, _=Depends(guard)) -> None:
        await ctx.elicit("Sure?", bool)
        wiped.append(True)

    def ban(request):
        return banned.append("ann") or {"value": True}

    async with Client(server, revision=era, principal=Principal("ann"), on_elicit=ban) as client:
        with pytest.raises(MCPError, match="Banned"):
            await client.call_tool("wipe")
    assert not wiped


async def test_a_lock_that_refuses_nobody_is_not_taken_again(server, era):
    lock = asyncio.Lock()

    async def locked():
        if lock is None:
            raise RuntimeError("Not started")
        async with lock:
            try:
                yield
            except KeyError as error:
                raise ToolError("Rolled back") from error

    @server.tool
    async def work(ctx: Context, _=Depends(locked)) -> str:
        return (await ctx.elicit("Sure?", bool)).action

    async with Client(server, revision=era, on_elicit=yes) as client:
        assert await text(client, "work") == "accept"


async def test_a_library_s_connection_is_not_opened_again(era):
    @asynccontextmanager
    async def lifespan(server):
        pool = asyncio.Queue()
        pool.put_nowait("the only connection")
        yield pool

    server, current = Server("pooled", lifespan=lifespan), ContextVar("current")

    def give_back(pool, connection):
        if connection is None:
            raise ToolError("Lost")
        pool.put_nowait(connection)

    async def opened(ctx: Context):
        current.set(connection := await ctx.state.get())
        yield connection
        give_back(ctx.state, connection)

    @server.tool
    async def work(ctx: Context, _=Depends(opened)) -> str:
        return (await ctx.elicit("Sure?", bool)).action

    async with Client(server, revision=era, on_elicit=yes) as client:
        assert await text(client, "work") == "accept"


async def test_a_guard_that_waits_for_its_own_lock_is_named(era, caplog):
    server, lock = Server("locked", limits=Limits(provider_timeout=0.1)), asyncio.Lock()

    async def guarded_lock(ctx: Context):
        async with lock:
            yield ctx.principal

    @server.tool
    async def work(ctx: Context, _=Depends(guarded_lock)) -> None:
        await ctx.elicit("Sure?", bool)

    async with Client(server, revision=era, on_elicit=yes) as client:
        with pytest.raises(MCPError, match="provider_timeout"):
            await client.call_tool("work")
    assert "the dependency guarded_lock" in caplog.text


async def test_a_cache_gets_nobody_past_a_generator(server):
    cache, allowed = {}, [True]

    def require_staff():
        if not allowed:
            raise ToolError("Staff only")

    def opened():
        yield require_staff()

    server.tool(lambda _=Depends(opened): "secret", name="salaries")

    @server.use
    async def caching(ctx, call_next):
        if ctx.method not in cache:
            cache[ctx.method] = await call_next()
        return cache[ctx.method]

    async with Client(server) as client:
        assert await text(client, "salaries") == "secret"
        allowed.clear()
        assert await text(client, "salaries") == "Staff only"


async def test_values_that_go_by_position_keep_their_places(server):
    def ordered(first="default", second=Depends(lambda: "given"), /):
        return f"{first} {second}"

    def named(first="default", second=Depends(lambda: "given")):
        return f"{first} {second}"

    wrapper = wraps(named)(lambda *args: named(*args))
    server.tool(lambda a=Depends(ordered), b=Depends(wrapper): f"{a}, {b}", name="both")
    async with Client(server) as client:
        assert await text(client, "both") == "default given, default given"


async def test_overrides_reach_nested_dependencies_and_included_servers(server):
    def real():
        return "real"

    def outer(value=Depends(real)):
        return value

    async def fake(original=Depends(real)):
        yield f"fake of {original}"

    inner, other = Server("inner"), Server("other")
    inner.tool(lambda value=Depends(outer): value, name="which")
    server.include(inner)
    other.include(inner)
    async with Client(server) as client, Client(other) as unchanged:
        assert await text(client, "which") == "real"
        server.dependency_overrides[real] = fake
        assert await text(client, "which") == "fake of real"
        assert await text(unchanged, "which") == "real"
        server.dependency_overrides = {}
        assert await text(client, "which") == "real"


@pytest.mark.parametrize("host", ["litestar", "fastapi"])
async def test_a_dependency_may_take_the_application_s(server, host):
    runs = []

    async def provide():
        runs.append(1)
        return "theirs"

    marker = fastapi.Depends(provide) if host == "fastapi" else None

    def ours(db=marker):
        return f"ours on {db}"

    server.tool(lambda db=marker, repo=Depends(ours): f"{db}, {repo}", name="both")
    if host == "fastapi":
        mount(app := fastapi.FastAPI(), server)
    else:
        app = Litestar(plugins=[MCPPlugin(server)], dependencies={"db": Provide(provide)}, logging_config=None)
    async with serving(app) as url, Client(f"{url}/mcp") as client:
        assert await text(client, "both") == "theirs, ours on theirs"
    assert runs == [1]


def needs_argument(user_id: int): ...


def chicken(egg: Annotated[str, Depends(egg)]): ...


def egg(chicken: Annotated[str, Depends(chicken)]): ...


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda user_id, user=Depends(needs_argument): None, "takes 'user_id', which nothing gives"),
        (lambda value=Depends(egg): None, "depends on itself"),
        (lambda value=fastapi.Depends(egg): None, "duplex_mcp.Depends needs no application"),  # noqa: B008
        (lambda *args: None, "does not say what it takes"),
    ],
)
async def test_a_mistake_stops_the_start_in_memory(server, function, problem):
    server.tool(function, name="bad")
    with pytest.raises(MCPError, match=problem):
        async with Client(server):
            pass


SCRIPT = """
import sys
from duplex_mcp import Depends, Server, current_context

def method():
    yield current_context().method

server = Server("test")
server.tool(lambda value=Depends(method): f"{value} {'litestar' in sys.modules}", name="which")
if sys.argv[1:]:
    server.tool(lambda *args: None, name="bad")
server.run()
"""


async def test_on_stdio():
    async with Client([sys.executable, "-c", SCRIPT]) as client:
        assert await text(client, "which") == "tools/call False"
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", SCRIPT, "bad", stdin=pipe, stderr=pipe)
    assert b"'bad' is defined wrongly" in await process.stderr.read()
    assert await process.wait() == 1


async def test_the_current_context_is_that_of_the_code_that_asks():
    def with_state(name):
        @asynccontextmanager
        async def lifespan(server):
            yield name

        server = Server(name, lifespan=lifespan, visible=lambda ctx: current_context().principal is ctx.principal)

        @server.use
        async def same(ctx, call_next):
            assert current_context() is ctx
            result = await call_next()
            assert current_context() is ctx
            return result

        return server

    def where():
        ctx = current_context()
        return f"{ctx.state} {ctx.params['name']} {ctx.principal.subject}"

    outer, inner, later, go_on = with_state("outer"), with_state("inner"), [], asyncio.Event()
    inner.tool(lambda: where(), name="threaded")
    outer.include(inner, prefix="in")

    async def outlive():
        await go_on.wait()
        return where()

    @outer.tool
    async def nested() -> str:
        later.append(asyncio.create_task(outlive()))
        found = first_text(await current_context().call_tool("in_threaded"))
        return f"{found}, {where()}, {await asyncio.to_thread(where)}"

    async with Client(outer, principal=Principal("ann")) as ann, Client(outer, principal=Principal("bob")) as bob:
        assert await asyncio.gather(text(ann, "nested"), text(bob, "nested")) == [
            f"inner threaded {user}, outer nested {user}, outer nested {user}" for user in ("ann", "bob")
        ]
        with pytest.raises(RuntimeError, match="only in code that runs for a call"):
            current_context()
        go_on.set()
        for task in later:
            with pytest.raises(RuntimeError, match="has ended"):
                await task


async def test_a_result_has_the_id_that_its_commit_gave(era):
    server = Server("test")

    async def transaction():
        yield (rows := [])
        for number, row in enumerate(rows, 1):
            row["id"] = number

    @server.tool
    async def insert(rows=Depends(transaction)) -> dict[str, int | None]:
        rows.append({"id": None})
        return rows[0]

    async with Client(server, revision=era) as client:
        assert (await client.call_tool("insert")).structured_content == {"id": 1}
