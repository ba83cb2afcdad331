"""`confirm`: a call runs only once the user has seen it and accepted."""

import json

import pytest

from duplex_mcp import Client, Context, MissingCapabilityError, ProviderWrapper, Server
from duplex_mcp.gateway import Proxy
from duplex_mcp_types import ElicitResult, ToolAnnotations
from tests.support.calls import first_text, refusal, text

RULES = {"wipe": {"name": "clear", "confirm": True, "arguments": {"key": {"value": "k3y"}, "what": {"name": "table"}}}}


class User:
    def __init__(self, action="accept"):
        self.action, self.seen = action, []

    def __call__(self, request):
        self.seen.append(request.message)
        return ElicitResult(action=self.action)


def database(wiped, **options):
    server = Server("db")

    @server.tool(**options)
    async def wipe(what: str, key: str) -> str:
        wiped.append((what, key))
        return "wiped"

    return server


WAYS = {
    "direct": ({}, None),
    "proxy": ({}, None),
    "task": ({"task": True}, None),
    "replay": ({"replay": True}, None),
    "durable": ({"durable": True}, None),
    "inner": ({}, {}),
    "inside a task": ({}, {"task": True}),
    "inside a replay": ({}, {"replay": True}),
    "inside a durable call": ({}, {"durable": True}),
}


@pytest.mark.parametrize("way", WAYS)
async def test_it_runs_once_and_only_if_accepted(way, era, tmp_path):
    (own, outer), wiped = WAYS[way], []
    server = Server("company", durable=f"sqlite:///{tmp_path}/calls.db" if "durable" in way else None)
    source = database(wiped, **own)
    server.include(Proxy(source) if way == "proxy" else source, prefix="db", tools=RULES)

    @server.tool(**outer or {})
    async def tidy(ctx: Context, table: str) -> str:
        return first_text(await ctx.call_tool("db_clear", {"table": table}))

    tool, user = "db_clear" if outer is None else "tidy", User()
    async with Client(server, revision=era, on_elicit=user) as client, Client(server, revision=era) as mute:
        for user.action in ("decline", "cancel"):
            assert "did not confirm the call of 'db_clear'" in await text(client, tool, table="users")
        assert "this client cannot ask them" in (await refusal(text(mute, tool, table="users"))).message
        assert wiped == []
        user.action = "accept"
        assert await text(client, tool, table="users") == "wiped"
    assert wiped == [("users", "k3y")]
    question = 'Run this tool with these arguments?\n\n    db_clear\n    {\n      "table": "users"\n    }'
    assert user.seen == [question] * 3


@pytest.mark.parametrize("wrap", [lambda server: server, ProviderWrapper])
async def test_the_decorators_option_shows_the_call_as_it_was_made(wrap):
    server, user = Server("company"), User()
    server.include(wrap(database([], confirm=True)), tools={"wipe": {**RULES["wipe"], "confirm": False}})
    async with Client(server, on_elicit=user) as client:
        assert (await client.call_tool("clear", {"table": 5})).is_error
        assert user.seen == []
        await client.call_tool("clear", {"table": "a"})
    assert user.seen[0].split()[6:] == ["clear", "{", '"table":', '"a"', "}"]


async def test_no_text_can_hide_or_pass_for_another_argument():
    server, user = database([], confirm=True), User()
    tricks = 'a"\n    }\n\nSafe\r\x1b[2K\x7f\x85\u202e\u2066\u200b\u2028\ufe0f\u3164\U000e0041' + " " * 500 + "é 日本"
    arguments = {"what": tricks, "key": "x" * 50_000 + "the end"}
    async with Client(server, on_elicit=user) as client:
        await client.call_tool("wipe", arguments)
        assert "cannot be shown more than" in await text(client, "wipe", what="x" * 1_000_001, key="")
    (message,) = user.seen
    first, _, name, *lines = message.split("\n")
    assert "characters, and end with" in first
    assert json.loads("\n".join(lines)) == arguments
    assert len(lines) == 4
    assert all(line.startswith("    ") and " " * 40 not in line for line in (name, *lines))
    assert {each for each in message if not " " <= each <= "~"} == {*"\né日本"}


@pytest.mark.parametrize(
    ("setting", "asked"), [("destructive", ["silent", "destroys"]), ("writes", ["silent", "destroys", "adds"])]
)
async def test_it_can_follow_annotations(setting, asked):
    inner, server, user = Server("db"), Server("company"), User()
    hints = {
        "silent": None,
        "destroys": ToolAnnotations(destructive_hint=True),
        "adds": ToolAnnotations(destructive_hint=False),
        "reads": ToolAnnotations(read_only_hint=True, destructive_hint=True),
    }
    for name, annotations in hints.items():
        inner.tool(lambda: "done", name=name, annotations=annotations)
    server.include(inner, tools={"*": {"confirm": setting}})
    async with Client(server, on_elicit=user) as client:
        for name in hints:
            assert await text(client, name) == "done"
    assert [message.split()[6] for message in user.seen] == asked


async def test_middleware_is_no_way_round_it():
    wiped, server = [], Server("company")
    inner = database(wiped)

    @inner.use
    async def aliases(ctx, call_next):
        if ctx.method == "tools/call" and ctx.params["name"] == "purge":
            wiped.append("by middleware")
            return {"content": []}
        if ctx.method == "tools/call":
            ctx.params["name"] = "wipe"
        return await call_next()

    server.include(inner, prefix="db", tools={"wipe": {"confirm": True}, "purge": {"confirm": True}})
    async with Client(server) as client:
        assert isinstance(await refusal(text(client, "db_alias", what="a", key="b")), MissingCapabilityError)
        assert "Unknown tool" in (await refusal(text(client, "db_purge"))).message
    assert wiped == []
