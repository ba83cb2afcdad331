"""Whose tools a search sees, and when."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from duplex_mcp import Client, Context, FeatureWrapper, Page, Principal, ProviderWrapper, Server
from duplex_mcp.contract import Contract
from duplex_mcp.gateway import Proxy
from tests.search.support import Catalogue, Listed, found, listed, search, searching
from tests.support.calls import refusal, text

ANN, BOB = Principal("ann"), Principal("bob")
WORDS = "ledger salary invoice report export merger vault audit payment budget".split()  # noqa: SIM905


def generated(prefix, count, words):
    choose = random.Random(prefix).choices
    return [Listed(f"{prefix}_{choose(words)[0]}_{n}", " ".join(choose(words, k=1 + n % 9))) for n in range(count)]


OPEN, SECRET = generated("open", 40, WORDS[:8]), generated("secret", 70, WORDS[4:])


def may_see(ctx, name):
    return ctx.principal == ANN or not name.startswith("secret")


def rule(ctx, feature):
    return may_see(ctx, feature.name)


async def async_rule(ctx, feature):
    return rule(ctx, feature)


async def filtering(ctx, call_next):
    if ctx.method == "tools/call" and not may_see(ctx, ctx.params["name"]):
        ctx.params["name"] = "absent"
    result = await call_next()
    if ctx.method == "tools/list":
        result["tools"] = [tool for tool in result["tools"] if may_see(ctx, tool["name"])]
    return result


class ForEachUser(Catalogue):
    async def list(self, kind, ctx, cursor):
        start, tools = int(cursor or 0), [tool for tool in self.tools.values() if rule(ctx, tool)]
        return Page(tools[start : start + 25], str(start + 25) if tools[start + 25 :] else None)

    async def get(self, kind, key, ctx):
        return self.tools.get(key) if may_see(ctx, key) else None


class WrappingAnew(ProviderWrapper):
    async def list(self, kind, ctx, cursor):
        page = await super().list(kind, ctx, cursor)
        return Page([FeatureWrapper(tool) for tool in page.features], page.cursor)


def guarded(how, embeddings):
    server = searching(embeddings=embeddings, always=[SECRET[0].name], visible=rule if how == "server rule" else None)
    inner, both = Server("inner"), [*SECRET, *OPEN]
    inner.include(Catalogue(both))
    match how:
        case "server rule":
            server.include(Catalogue(both))
        case "async rule":
            server.include(inner, visible=async_rule)
        case "provider":
            server.include(ForEachUser(both))
        case "wrapper":
            server.include(WrappingAnew(ForEachUser(both)))
        case "middleware":
            server.include(inner)
            server.use(filtering)
        case "included middleware":
            inner.use(filtering)
            server.include(inner)
        case "proxy rule":
            server.include(Proxy(inner), visible=rule)
        case "upstream's rule":
            upstream = Server("upstream", visible=rule)
            upstream.include(inner)
            server.include(Proxy(upstream))
    return server


async def observed(client):
    queries = [*WORDS, "merger audit of a vault", "money", "secret", SECRET[0].name]
    return [(await client.list_tools()).tools, *[await search(client, query, limit=20) for query in queries]]


@pytest.mark.parametrize(
    ("how", "embeddings"),
    [
        *((how, False) for how in ("async rule", "wrapper", "middleware", "included middleware", "proxy rule")),
        *((how, True) for how in ("server rule", "provider", "upstream's rule")),
    ],
)
async def test_hidden_tools_change_nothing(how, embeddings):
    async with Client(searching(*OPEN, embeddings=embeddings)) as client:
        expected = await observed(client)
    server = guarded(how, embeddings)
    async with Client(server, principal=ANN) as ann, Client(server, principal=BOB) as bob:
        for _ in range(2):
            assert SECRET[0].name in await listed(ann)
            assert (await found(ann, "budget"))[0].startswith("secret")
            assert await observed(bob) == expected
        names = [SECRET[0].name, "secret_absent"]
        errors = [await refusal(bob.call_tool("call_tool", {"name": name})) for name in names]
        assert (
            len({(error.code, error.message.replace(name, "")) for error, name in zip(errors, names, strict=True)}) == 1
        )


async def test_a_rule_is_asked_for_each_search_and_never_hides_the_two_tools():
    allowed = {"salary"}
    async with Client(searching(Listed("salary"), visible=lambda ctx, tool: tool.name in allowed)) as client:
        assert await found(client, "salary") == ["salary"]
        allowed.clear()
        assert await found(client, "salary") == []
        assert [*await listed(client)] == ["search_tools", "call_tool"]


async def test_a_definition_that_is_changed_for_one_user_is_not_shown_to_another():
    class Personal(Catalogue):
        async def list(self, kind, ctx, cursor):
            self.tools["inbox"].model.description = f"Mail of {ctx.principal.subject}"
            return await super().list(kind, ctx, cursor)

    server = searching()
    server.include(Personal([Listed("inbox")]))
    async with Client(server, principal=ANN) as ann, Client(server, principal=BOB) as bob:
        descriptions = [(await search(client, "inbox"))[0]["description"] for client in (ann, bob, ann)]
    assert descriptions == ["Mail of ann", "Mail of bob", "Mail of ann"]


async def test_a_source_that_fails_is_noted_only_for_those_who_may_see_it():
    class Broken(Catalogue):
        async def list(self, kind, ctx, cursor):
            raise ConnectionError

    server = searching(Listed("salary"))
    server.include(Broken([]), visible=lambda ctx: ctx.principal == ANN)
    for principal, keys in (ANN, ["tools", "note"]), (BOB, ["tools"]):
        async with Client(server, principal=principal) as client:
            result = (await client.call_tool("search_tools", {"query": "salary"})).structured_content
        assert [*result] == keys
        assert result["tools"][0]["name"] == "salary"


async def test_the_index_follows_every_change(era):
    class Announcing(Catalogue):
        @asynccontextmanager
        async def lifespan(self, on_change):
            self.on_change = on_change
            yield

    server, provider, upstream = searching(), Announcing([Listed("tool", "apple")]), Server("upstream")
    upstream.tool(lambda: "", name="upstream_tool")
    server.include(provider)
    server.include(Proxy(upstream))
    async with Client(server, revision=era) as client:
        assert await found(client, "apple") == ["tool"]
        provider.tools["tool"].model.description = "banana"
        provider.on_change("tool")
        assert await found(client, "apple") == []
        provider.tools["tool"].model.description = "cherry"
        await server.notifier.tool_list_changed()
        assert await found(client, "cherry") == ["tool"]
        provider.tools["tool"] = Listed("tool", "date")
        assert await found(client, "date") == ["tool"]

        server.tool(lambda: "", name="elder")
        server.include(Catalogue([Listed("fig")]), prefix="late")
        assert sorted(await found(client, "elder fig")) == ["elder", "late_fig"]
        server.remove_tool("elder")
        assert await found(client, "elder") == []
        assert "There are 3" in (await listed(client))["search_tools"].description

        upstream.tool(lambda: "", name="grape")
        async with asyncio.timeout(10):
            while not await found(client, "grape"):
                await asyncio.sleep(0.01)


async def test_a_search_reads_no_definition_and_asks_no_upstream_again():
    reads = []

    class Counted(Listed):
        @property
        def definition(self):
            reads.append(self.name)
            return self.model

    async def counting(ctx, call_next):
        reads.append(ctx.method)
        return await call_next()

    async def passing(ctx, call_next):
        return await call_next()

    server, upstream, inner = searching(), Server("upstream"), Server("inner")
    upstream.tool(lambda: "", name="report")
    upstream.use(counting)
    inner.include(Catalogue([Counted("report_2")]))
    inner.use(passing)
    server.include(Proxy(upstream), prefix="up", visible=rule, tools={"report": {"name": "new_report"}})
    server.include(inner, tools={"report_2": {"description": "Second"}})
    server.use(passing)
    async with Client(server, principal=ANN) as client:
        assert len(await found(client, "report")) == 2
        reads.clear()
        assert len(await found(client, "reports")) == 2
    assert reads == []


async def test_other_calls_are_served_while_an_index_is_built():
    server = searching(*generated("tool", 3000, WORDS))
    server.tool(lambda: "pong", name="ping")
    async with Client(server) as client:
        first, answers = asyncio.create_task(found(client, "ledger")), 0
        while not first.done():
            answers += await text(client, "ping") == "pong"
        assert len(first.result()) == 5
    assert answers > 3


async def test_handlers_and_including_servers_see_every_tool():
    inner, outer = searching(Listed("salary")), Server("outer")

    @inner.tool
    async def names(ctx: Context) -> str:
        return " ".join(tool.name for tool in (await ctx.list_tools()).tools)

    outer.include(inner, prefix="hr")
    async with Client(inner) as client:
        assert await text(client, "names") == "names search_tools call_tool salary"
    async with Client(outer) as client:
        assert [*await listed(client)] == ["hr_names", "hr_salary"]
        assert "Unknown tool" in (await refusal(client.call_tool("call_tool", {"name": "hr_salary"}))).message


async def test_tools_are_found_as_include_has_changed_them():
    schema = {"type": "object", "properties": {"tenant": {"type": "string"}, "sql": {"type": "string"}}}
    tools = [Listed("db_query", schema=schema), Listed("db_wipe")]
    server = searching(always=["db_wipe"])
    rules = {"db_query": {"name": "db_ask", "arguments": {"tenant": {"value": "ours"}}}, "*wipe": {"enabled": False}}
    server.include(Catalogue(tools), tools=rules)
    server.include(Catalogue(tools), prefix="locked", lock=Contract(definitions={"tool": {}}))
    async with Client(server) as client:
        [tool] = await search(client, "db")
        assert (tool["name"], [*tool["inputSchema"]["properties"]]) == ("db_ask", ["sql"])
        assert await found(client, "tenant") == await found(client, "wipe query") == []
        assert "There is 1, for: db, ask." in (await listed(client))["search_tools"].description
        assert "db_wipe" not in await listed(client)


async def test_features_that_are_made_for_each_list_show_each_change():
    state = {"description": "Send a letter", "schema": {"type": "object", "properties": {"urgent": {"default": 1}}}}

    class Fresh(Catalogue):
        async def list(self, kind, ctx, cursor):
            return [Listed("post", **state)]

    server = searching()
    server.include(Fresh([]), visible=lambda ctx, tool: "secret" not in tool.tags)
    async with Client(server) as client:
        assert await found(client, "letter") == await found(client, "letter") == ["post"]
        state["schema"]["properties"]["urgent"]["default"] = True
        assert (await search(client, "letter"))[0]["inputSchema"]["properties"]["urgent"]["default"] is True
        for hiding in ({"tags": {"secret"}}, {"visible": lambda ctx, tool: False}):
            state |= hiding
            assert await found(client, "letter") == []
            del state[next(iter(hiding))]
            assert await found(client, "letter") == ["post"]
