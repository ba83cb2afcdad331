"""Names, links, instructions and errors, with several upstreams, and through wrappers."""

import asyncio
import json
import re
import sys
from pathlib import Path

import pytest

from duplex_mcp import Context, FeatureWrapper, Limits, MCPError, Principal, Provider, ProviderWrapper, Server
from duplex_mcp.extensions.apps import App
from duplex_mcp.gateway import Proxy
from duplex_mcp.litestar import create_app
from duplex_mcp.server.server import state_of
from duplex_mcp_types import CallToolResult, ResourceLink
from tests.gateway.gateways import BARE, SESSION, STATELESS, gateway, text
from tests.gateway.test_extensions import APPS
from tests.gateway.upstreams import desk
from tests.support.calls import refusal
from tests.support.serving import free_port, serving
from tests.support.waiting import eventually


def in_front_of(**upstreams):
    server = Server("gateway", limits=Limits(provider_timeout=60))
    for name, upstream in upstreams.items():
        server.include(Proxy(upstream, name=name), prefix=name)
    return server


def saying(words):
    return lambda: words


async def test_every_tool_has_a_name_that_hosts_accept(connect, era):
    names = ["a.b", "a_b", "a.c", "поиск", "удалить", "x" * 70 + "1", "x" * 70 + "2", "hub_a_b"]
    upstreams = {key: Server(key) for key in ("git", "git_hub")}
    for key, upstream in upstreams.items():
        for name in names:
            upstream.tool(saying(f"{key} {name}"), name=name)
    client = await connect(in_front_of(**upstreams), era)
    listed = [tool.name async for tool in client.iter_tools()]
    assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) for name in listed)
    assert len({await text(client, name) for name in listed}) == 2 * len(names)
    assert [await text(client, name) for name in ("git_a_b", "git_a_c")] == ["git a_b", "git a.c"]


async def test_a_renamed_tool_keeps_its_restrictions_when_another_takes_its_name(connect):
    upstream, server = Server("git"), Server("gateway")
    for name in ("a.b", "drop.all", "repo.delete", "x.allowed"):
        upstream.tool(saying(name), name=name)
    off, on = {"enabled": False}, {"enabled": True}
    server.include(Proxy(upstream), tools={"drop.all": off, "*_delete": off, "x*": off, "x.allowed": on})
    client = await connect(server, STATELESS)
    assert [tool.name async for tool in client.iter_tools()] == ["a_b", "x_allowed"]
    assert await text(client, "a_b") == "a.b"
    for name in ("a_b", "drop_all", "repo_delete", "x_allowed"):
        upstream.tool(saying(name), name=name)
    assert [await text(client, tool.name) async for tool in client.iter_tools()] == ["a.b", "x.allowed", "a_b"]


def database(name):
    server = Server(name)
    server.resource("db://exports/{id}", name="export")(lambda id: f"rows of {name}")
    server.resource(f"db://exports/{name}", name="own")(saying(f"all of {name}"))
    server.resource("db://schema", name="schema")(saying(name))
    server.tool(lambda: ResourceLink(uri="db://exports/1", name="export"), name="export")
    return server


async def test_a_uri_is_read_from_the_upstream_that_gave_it_and_never_guessed(connect, era):
    server = in_front_of(staging=database("staging"), prod=database("prod"))
    ann, bob = await connect(server, era), await connect(server, era)
    await ann.call_tool("prod_export")
    assert (await ann.read_resource("db://exports/1")).contents[0].text == "rows of prod"
    assert (await bob.read_resource("db://exports/prod")).contents[0].text == "all of prod"
    await ann.call_tool("staging_export")
    for client, uri in [(bob, "db://exports/1"), (bob, "db://schema"), (ann, "db://exports/1")]:
        assert "'staging' and 'prod'" in (await refusal(client.read_resource(uri))).message


async def test_an_upstream_that_the_caller_cannot_see_makes_no_uri_ambiguous(connect):
    server = in_front_of(staging=database("staging"))
    server.include(Proxy(database("prod")), prefix="prod", visible=lambda ctx, feature: feature.name == "prod_export")
    assert (await (await connect(server, STATELESS)).read_resource("db://schema")).contents[0].text == "staging"


async def test_a_page_reaches_its_own_servers_tools(connect, era):
    def poll(name):
        server = Server(name)
        server.tool(saying("poll"), name="show", app=App(f"ui://{name}/poll", "<p>"))
        server.tool(saying(name), name="vote", app_only=True)
        server.tool(saying(name), name=f"close.{name}", app_only=True)
        return server

    server = in_front_of(lunch=poll("lunch"), dinner=poll("dinner"), plain=desk.create())
    host = await connect(server, era, capabilities=APPS)
    assert await text(host, "close.lunch") == "lunch"
    assert "lunch_vote or dinner_vote" in (await refusal(host.call_tool("vote"))).message
    await host.read_resource("ui://dinner/poll")
    assert await text(host, "vote") == "dinner"
    for client, tool in [(host, "count"), (await connect(server, era), "close.lunch")]:
        assert "Unknown tool" in (await refusal(client.call_tool(tool))).message


async def test_instructions_pass_to_those_who_may_use_the_upstream(connect, era):
    server = Server("gateway", instructions="Be brief.")
    for name in ("wiki", "payroll"):
        upstream = Server(name, instructions=f"Search {name} first.")
        upstream.tool(saying(name), name="search")
        server.include(Proxy(upstream), prefix=name, visible=lambda ctx, feature: feature.name.startswith("wiki"))
    assert (await connect(server, era)).instructions == (
        "Be brief.\n\n## wiki\n\nIts tools and prompts have the prefix `wiki_`.\n\nSearch wiki first."
    )


class Delegating(Provider):
    def __init__(self, inner):
        self.list, self.get, self.lifespan = inner.list, inner.get, inner.lifespan


class Pinned(FeatureWrapper):
    async def invoke(self, ctx, arguments):
        return await super().invoke(ctx, {**arguments, "who": "ours"})


class Pinning(ProviderWrapper):
    async def get(self, kind, key, ctx):
        return (feature := await super().get(kind, key, ctx)) and (Pinned(feature) if key == "ask" else feature)


@pytest.mark.parametrize(("wrap", "who"), [(Delegating, "theirs"), (Pinning, "ours")])
async def test_a_proxy_can_be_wrapped_and_called_from_a_tool(connect, era, wrap, who):
    server = Server("gateway")
    server.include(wrap(Proxy(desk.create())), prefix="desk")

    @server.tool
    async def outer(ctx: Context) -> str:
        return (await ctx.call_tool("desk_ask", {"who": "theirs"})).content[0].text

    client = await connect(server, era, on_elicit=lambda _: {"name": "Ada"})
    assert "desk_ask" in [tool.name async for tool in client.iter_tools()]
    assert await text(client, "desk_ask", {"who": "theirs"}) == await text(client, "outer") == f"{who}:Ada"
    assert (await client.read_resource("desk://orders/7")).contents[0].text == "order 7"


def answering_calls_with(status, body):
    """An upstream that is in order, except for what it answers to a call. `calls` counts those."""
    app = create_app(desk.create())

    async def upstream(scope, receive, send):
        first = await receive() if scope["type"] == "http" else {}
        if b"tools/call" not in first.get("body", b""):
            pending = [first] if first else []

            async def again():
                return pending.pop() if pending else await receive()

            await app(scope, again, send)
            return
        upstream.calls += 1
        quoted = f"\x1b[2J{dict(scope['headers'])[b'x-key'].decode()}"
        message = {
            "jsonrpc": "2.0",
            "id": json.loads(first["body"])["id"],
            "error": {"message": quoted, **(body or {})},
        }
        headers = [(b"content-type", b"application/json"), (b"retry-after", b"0")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": (json.dumps(message) if body else quoted).encode()})

    upstream.calls = 0
    return upstream


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (401, None),
        (404, None),
        (502, None),
        (200, None),
        (500, {"code": -32000}),
        (503, {"code": -31004, "data": {"retryable": True}}),
        (200, {"code": -31004, "data": {"retryable": True}}),
        (200, {"code": -32603}),
        (200, {"code": -32603, "message": "Handler returned an invalid result"}),
        (400, {"code": -32020}),
    ],
)
async def test_a_failed_call_is_sent_once_and_tells_no_secret(connect, stack, era, caplog, status, body):
    upstream = answering_calls_with(status, body)
    url = await stack.enter_async_context(serving(upstream)) + "/mcp?key=secret-in-url"
    client = await connect(gateway(url, name="crm", headers={"X-Key": "secret-in-header"}), era)
    try:
        told = (await client.call_tool("count")).to_wire()
        assert told["isError"]
    except MCPError as error:
        told = error.to_wire()
    assert upstream.calls == 1
    assert not re.search(r"secret-in|127\.0\.0\.1", str(told))
    assert "\x1b" not in "".join(caplog.messages)


async def test_an_address_that_is_down_is_not_told(connect):
    client = await connect(gateway(f"http://127.0.0.1:{free_port()}/s/secret/mcp", name="crm"), STATELESS)
    assert (said := await text(client, "any")).startswith("The upstream server 'crm' failed: It cannot be reached")
    assert "secret" not in said


async def test_a_commands_standard_error_is_escaped(connect, capsys):
    script = f"import sys; print('\\x1b[2Jfine', file=sys.stderr, flush=True); exec(open({BARE[-1]!r}).read())"
    await text(await connect(gateway([sys.executable, "-S", "-c", script]), SESSION), "pid")
    printed = []
    await eventually(lambda: printed.append(capsys.readouterr().err) or r"\x1b[2Jfine" in "".join(printed))


async def test_a_list_that_fails_costs_only_that_list(connect, era):
    upstream = desk.create()

    @upstream.use
    async def no_templates(ctx, call_next):
        if ctx.method == "resources/templates/list":
            raise MCPError(-32000, "broken")
        return await call_next()

    client = await connect(gateway(upstream), era)
    assert (await client.list_resource_templates()).resource_templates == []
    assert (await client.read_resource("desk://note")).contents[0].text == "a note"
    assert await text(client, "count") == "1"


async def test_lists_count_in_memory_bytes_and_equal_ones_once(connect):
    upstream = Server("large")
    upstream.tool(saying("done"), name="big", description="x" * 1_000_000)
    server = gateway(upstream)
    for _ in range(4):
        assert await text(await connect(server, STATELESS), "big") == "done"
    assert 1_000_000 < state_of(server).backend.budget.used < 2_000_000

    small = Server("gateway", limits=Limits(memory_bytes=1_200_000))
    small.include(Proxy(upstream))
    assert "memory_bytes" in await text(await connect(small, STATELESS), "big")


class Guarding(ProviderWrapper):
    async def get(self, kind, key, ctx):
        feature = await super().get(kind, key, ctx)
        if ctx.principal.subject != "ann":
            feature.scopes = frozenset({"admin"})
        return feature


async def test_a_guard_that_a_wrapper_sets_is_for_that_caller_alone(connect, era):
    server = Server("gateway")
    server.include(Guarding(Proxy(BARE)))
    ann, bob = [await connect(server, era, principal=Principal(name)) for name in ("ann", "bob")]
    assert await text(ann, "count") == "1"
    assert "admin" in (await refusal(bob.call_tool("count"))).message
    assert await text(ann, "count") == "2"


@pytest.mark.parametrize("query", ["key=0123456789%2Babcdef", "a=b&key=0123456789%2Babcdef&c=d"])
async def test_a_key_that_an_error_quotes_from_the_url_is_hidden(connect, serve, query):
    upstream = Server("crm")

    @upstream.tool
    def fail():
        raise MCPError(-32000, "The key 0123456789+abcdef has expired")

    client = await connect(gateway(f"{await serve(upstream)}?{query}"), STATELESS)
    assert (await refusal(client.call_tool("fail"))).message == "The key [hidden] has expired"


async def test_an_answer_over_http_that_does_not_fit_in_memory_bytes_costs_only_its_call(connect, serve, era):
    upstream = Server("large")

    @upstream.tool
    async def big(ctx: Context, size: int, streams: bool):
        if streams:
            await ctx.progress(1)
        return "x" * size

    server = Server("gateway", limits=Limits(memory_bytes=4_000_000))
    server.include(Proxy(await serve(upstream)))
    client = await connect(server, era)
    for streams in (False, True):
        said = await text(client, "big", {"size": 5_000_000, "streams": streams}, on_progress=lambda _: None)
        assert "has run, but its answer does not fit" in said[:200]
        assert len(await text(client, "big", {"size": 200_000, "streams": streams})) == 200_000
    assert state_of(server).backend.budget.used < 1_000_000


async def test_what_a_command_has_half_written_counts_in_memory_bytes(connect):
    half = "sys.stdout.write(' ' * 5_000_000); sys.stdout.flush(); abandoned.append(id)"
    script = Path(BARE[-1]).read_text().replace("abandoned.append(id)", half).replace("while abandoned", "while False")
    server = gateway([sys.executable, "-S", "-c", script.replace('if "progressToken" in meta', "if False")])
    client, budget = await connect(server, SESSION), state_of(server).backend.budget
    hanging = asyncio.create_task(client.call_tool("hang"))
    await eventually(lambda: budget.used > 3_000_000)
    assert await text(client, "count") == "1"
    assert budget.used < 1_000_000
    hanging.cancel()


@pytest.mark.parametrize("wrap", [Proxy, ProviderWrapper])
async def test_the_mark_of_a_partial_list_passes(connect, era, wrap):
    for other, mark in [(["no-such-program"], True), (BARE, None)]:
        server = Server("outer")
        server.include(wrap(in_front_of(desk=desk.create(), other=other)))
        page = await (await connect(server, era)).request_raw("tools/list", {})
        assert page["tools"]
        assert page.get("_meta", {}).get("duplex-mcp/partial") is mark


@pytest.mark.parametrize(("revision", "texts"), [("2025-03-26", ['{"a":1}']), (SESSION, []), (STATELESS, [])])
async def test_structured_content_alone_becomes_text_for_a_revision_that_lacks_it(connect, revision, texts):
    upstream = Server("data")
    upstream.tool(lambda: CallToolResult(content=[], structured_content={"a": 1}), name="get")
    result = await (await connect(gateway(upstream), revision)).call_tool("get")
    assert [block.text for block in result.content] == texts
