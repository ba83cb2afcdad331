"""Resources, prompts, completion, lists, and the hooks around them."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from pydantic import BaseModel

from duplex_mcp import Cache, Context, Image, Limits, LoggingLevel, MCPError, Server, ToolError
from duplex_mcp_types import PromptMessage, TextContent
from tests.support.serving import serving
from tests.support.wire import STATELESS, text_of, wire


async def read(client, uri):
    response = await client.request("resources/read", {"uri": uri})
    return response["result"]["contents"][0] if "result" in response else response["error"]["code"]


async def test_resource_contents(server, connect):
    server.resource("app://text")(lambda: "é")
    server.resource("app://bytes", mime_type="image/png")(lambda: b"\x00\xff")
    server.resource("app://data")(lambda: {"a": [1]})
    server.resource("app://none")(lambda: None)
    client = await connect(server)
    assert await read(client, "app://text") == {"uri": "app://text", "mimeType": "text/plain", "text": "é"}
    assert await read(client, "app://bytes") == {"uri": "app://bytes", "mimeType": "image/png", "blob": "AP8="}
    assert await read(client, "app://data") == {
        "uri": "app://data",
        "mimeType": "application/json",
        "text": '{"a":[1]}',
    }
    assert await read(client, "app://none") == -32002


async def test_templates(server, connect):
    @server.resource("app://users/{id}{?fields,limit}")
    def user(id: int, fields: str = "all", limit: int = 1):
        return f"{id + 1} {fields} {limit}"

    server.resource("file:///{+path}")(lambda path: path)
    server.resource("app://a.b/{name}.json")(lambda name: name)
    server.resource("app://users/0")(lambda: "fixed wins")
    client = await connect(server)
    for uri, text in [
        ("app://users/1", "2 all 1"),
        ("app://users/1?limit=5&fields=a%20b+c", "2 a b+c 5"),
        ("app://users/0", "fixed wins"),
        ("file:///docs/caf%C3%A9..txt", "docs/café..txt"),
        ("app://a.b/x.y.json", "x.y"),
    ]:
        assert (await read(client, uri))["text"] == text
    for uri in ("app://users/1/more", "app://aXb/x.json", "file:///a/../b", "file:///%2e%2e%2fb", "file:///a%00"):
        assert await read(client, uri) == -32002
    assert await read(client, "app://users/abc") == -32602
    with pytest.raises(TypeError, match=r"no parameter for \{id\}"):
        server.resource("app://orphans/{id}")(lambda: "")


async def test_prompts(server, connect):
    @server.prompt
    def teach(topic: str, level: int = 1):
        """Teach something.

        Args:
            topic: The subject.
        """
        answer = PromptMessage(role="assistant", content=TextContent(text="Gladly"))
        return [f"{topic} {level + 1}", answer, {"role": "user", "content": "Go on"}, Image(b"x", "image/png")]

    client = await connect(server)
    assert (await client.request("prompts/list"))["result"]["prompts"][0]["arguments"] == [
        {"name": "topic", "description": "The subject.", "required": True},
        {"name": "level", "required": False},
    ]
    response = await client.request("prompts/get", {"name": "teach", "arguments": {"topic": "maths", "level": "2"}})
    shown = [(message["role"], message["content"].get("text")) for message in response["result"]["messages"]]
    assert shown == [("user", "maths 3"), ("assistant", "Gladly"), ("user", "Go on"), ("user", None)]
    error = (await client.request("prompts/get", {"name": "teach"}))["error"]
    assert error["code"] == -32602 and "topic" in error["message"]


async def test_the_most_specific_completion_wins(server, connect):
    server.prompt(lambda city, street: "", name="go")
    server.completion(lambda ref, argument: [f"{ref} {argument}"])
    server.completion(ref="go", argument="street")(
        lambda value, arguments: (f"{arguments['city']} {value}{n}" for n in range(150))
    )
    client = await connect(server)

    async def complete(name, prompt="go"):
        params = {"argument": {"name": name, "value": "H"}, "context": {"arguments": {"city": "Rome"}}}
        return await client.request("completion/complete", {"ref": {"type": "ref/prompt", "name": prompt}, **params})

    assert (await complete("city"))["result"]["completion"]["values"] == ["go city"]
    streets = (await complete("street"))["result"]["completion"]
    assert (streets["values"][0], len(streets["values"]), streets["total"], streets["hasMore"]) == (
        "Rome H0",
        100,
        150,
        True,
    )
    assert (await complete("city", "stay"))["error"]["code"] == -32602


async def test_pages_survive_changes_between_them(connect, era):
    server = Server("test", limits=Limits(page_size=2))
    for name in "abcde":
        server.tool(lambda: None, name=name)
    client = await connect(server, era)
    names, params = [], {}
    while params is not None:
        page = (await client.request("tools/list", params))["result"]
        names += [tool["name"] for tool in page["tools"]]
        server.remove_tool(page["tools"][0]["name"])
        params = {"cursor": page["nextCursor"]} if "nextCursor" in page else None
    assert names == list("abcde")
    assert (await client.request("tools/list", {"cursor": "nonsense"}))["error"]["code"] == -32602


async def test_capabilities_follow_what_is_registered(server, connect):
    server.tool(lambda: None, name="only")
    client = await connect(server)
    assert client.introduction["capabilities"] == {"logging": {}, "tools": {"listChanged": True}}
    assert (await client.request("prompts/list"))["error"]["code"] == -32601


async def test_changes_at_run_time_are_announced(server, connect, era):
    server.prompt(lambda: "", name="first")
    server.resource("app://first")(lambda: "")
    client = await connect(server, era)
    await client.watch()
    await client.request("prompts/list")
    await asyncio.to_thread(server.prompt, lambda: "", name="second")
    await client.until("notifications/prompts/list_changed")
    assert len((await client.request("prompts/list"))["result"]["prompts"]) == 2
    server.remove_resource("app://first")
    await client.until("notifications/resources/list_changed")
    assert (await client.request("resources/list"))["result"]["resources"] == []


async def test_cache_hints_are_set_per_feature(connect):
    server = Server("test", cache=Cache(ttl=60, scope="public"))
    server.resource("app://shared")(lambda: "")
    server.resource("app://mine", cache=Cache(ttl=1.5))(lambda: "")
    server.tool(lambda: None, name="tool")
    client = await connect(server, STATELESS)
    for method, params, hints in [
        ("resources/read", {"uri": "app://shared"}, (60_000, "public")),
        ("resources/read", {"uri": "app://mine"}, (1500, "private")),
        ("resources/list", {}, (1500, "private")),
        ("tools/list", {}, (60_000, "public")),
    ]:
        result = (await client.request(method, params))["result"]
        assert (result["ttlMs"], result["cacheScope"]) == hints


async def test_the_lifespan_wraps_the_run():
    steps = []

    @asynccontextmanager
    async def lifespan(server):
        steps.append(f"open {server.name}")
        yield "the pool"
        steps.append("close")

    server = Server("test", lifespan=lifespan)

    @server.tool
    def use(ctx: Context[str]):
        return ctx.state

    for _ in range(2):
        async with serving(server) as url, wire(url + "/mcp") as client:
            assert text_of(await client.call("use")) == "the pool"
    assert steps == ["open test", "close"] * 2


async def test_middleware_nests_and_may_change_both_directions(server, connect, era):
    server.tool(lambda text: text, name="echo")

    @server.use
    async def outer(ctx, call_next):
        if ctx.params.get("name") == "secret":
            raise MCPError(403, "no")
        result = await call_next()
        if ctx.method == "tools/list":
            result["tools"][0]["name"] += "!"
        return result

    @server.use
    async def inner(ctx, call_next):
        if ctx.method == "tools/call":
            ctx.params["arguments"]["text"] += "?"
        return await call_next()

    client = await connect(server, era)
    assert text_of(await client.call("echo", {"text": "a"})) == "a?"
    assert (await client.call("secret"))["error"]["code"] == 403
    for _ in range(2):
        assert (await client.request("tools/list"))["result"]["tools"][0]["name"] == "echo!"


async def test_session_hooks(server, connect):
    seen = asyncio.Queue()

    @server.on_session
    def broken(session):
        raise RuntimeError("harms no other hook")

    @server.on_session
    @server.on_roots_changed
    async def note_roots(session):
        seen.put_nowait((session.client_info.name, (await session.list_roots()).roots[0].uri))

    client = await connect(server, listen=False)
    client.answers["roots/list"] = {"roots": [{"uri": "file:///a"}]}
    client.spawn(client.read(await client.get()))
    assert await seen.get() == ("wire", "file:///a")
    await client.notify("notifications/initialized")
    client.answers["roots/list"] = {"roots": [{"uri": "file:///b"}]}
    await client.notify("notifications/roots/list_changed")
    assert await seen.get() == ("wire", "file:///b")
    assert len(client.params_of("roots/list")) == 2


async def test_sessions_can_be_found_asked_and_closed(server, connect):
    class Clipboard(BaseModel):
        text: str

    client = await connect(server)
    await client.request("logging/setLevel", {"level": "error"})
    client.answers = {"ping": {}, "acme/clipboard": lambda params: {"text": params["which"]}}
    [session] = await server.sessions.list()
    assert session.id == client.headers["Mcp-Session-Id"] == (await server.sessions.get(session.id)).id
    assert session.logging_level is LoggingLevel.ERROR and session.capabilities.roots.list_changed
    await session.ping()
    assert await session.request("acme/clipboard", {"which": "main"}, Clipboard) == Clipboard(text="main")

    unanswered = asyncio.ensure_future(session.list_roots())
    await client.until("roots/list")
    assert await server.sessions.close(session.id)
    with pytest.raises(MCPError, match="session has ended") as raised:
        await unanswered
    assert type(raised.value).__name__ == "ConnectionClosedError"
    assert await server.sessions.get(session.id) is None and not await server.sessions.close(session.id)
    assert (await client.post(client.message("ping"))).status == 404


async def test_custom_notifications_reach_their_method(server, connect):
    seen = asyncio.Queue()
    server.method("acme/note")(lambda text: text)

    @server.method("acme/poke")
    async def poke(times: int):
        seen.put_nowait(times)

    client = await connect(server)
    await client.notify("acme/unknown")
    await client.notify("acme/poke", {"times": 2})
    assert await seen.get() == 2
    assert (await client.request("acme/note", {"text": "a"}))["result"] == {"result": "a"}
    assert (await client.request("acme/poke"))["error"]["code"] == -32602
    with pytest.raises(ValueError, match="belongs to the protocol"):
        server.method("tools/list")


async def test_a_uri_is_the_same_when_percent_encoded(server, connect, era):
    server.resource("app://café/my notes")(lambda: "notes")
    server.resource("app://städte/{name}")(lambda name: name)
    client = await connect(server, era)
    for uri, text in [("app://caf%c3%a9/my%20notes", "notes"), ("app://st%C3%A4dte/K%C3%B6ln", "Köln")]:
        assert (await read(client, uri))["text"] == text
    await client.watch("app://caf%C3%A9/my%20notes")
    await server.notifier.resource_updated("app://café/my notes")
    assert len(await client.until("notifications/resources/updated")) == 1


async def test_a_tool_error_keeps_its_text_anywhere(server, connect):
    server.tool(lambda: None, name="tool")
    server.prompt(lambda: "", name="prompt")
    client = await connect(server)

    @server.use
    async def refuse(ctx, call_next):
        raise ToolError("Too many requests")

    assert text_of(await client.call("tool")) == "Too many requests"
    assert (await client.request("prompts/get", {"name": "prompt"}))["error"]["message"] == "Too many requests"


async def test_a_blank_optional_argument_is_absent(server, connect):
    @server.prompt
    def count(to: int = 3):
        return str(to)

    response = await (await connect(server)).request("prompts/get", {"name": "count", "arguments": {"to": ""}})
    assert response["result"]["messages"][0]["content"]["text"] == "3"
