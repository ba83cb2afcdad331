"""A tool that is listed under a simplified name keeps its rules, or is left out, when another takes that name."""

import pytest

from duplex_mcp import MCPError, Principal, Server
from duplex_mcp.gateway import Proxy
from duplex_mcp.openapi import OpenAPI
from tests.gateway.gateways import STATELESS, text

OFF, ON = {"enabled": False}, {"enabled": True}
FIXED = {"arguments": {"path": {"value": "fixed"}}}
RESTRICTIONS = {"enabled": OFF, "confirm": {"confirm": True}, "arguments": FIXED, "scopes": {"scopes": ["admin"]}}


def add(upstream, name):
    def tool(path: str = "free") -> str:
        return f"{name} {path}"

    upstream.tool(tool, name=name)


def having(*names):
    upstream = Server("git")
    for name in names:
        add(upstream, name)
    return upstream


def including(source, **options):
    server = Server("gateway")
    server.include(source, **options)
    return server


async def names_by_title(client):
    return {tool.title: tool.name async for tool in client.iter_tools()}


async def answers(client):
    """What the listed tools say to a caller who has no scopes and confirms nothing."""
    found = set()
    for name in [tool.name async for tool in client.iter_tools()]:
        try:
            found.add(await text(client, name))
        except MCPError:
            continue
    return found


@pytest.mark.parametrize("room", [11, 10, 9, 0, -1])
@pytest.mark.parametrize("prefix", [None, "git"])
@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("restriction", RESTRICTIONS)
async def test_a_name_of_any_length_keeps_its_restrictions(connect, restriction, is_exact, prefix, room):
    start = f"{prefix}_" if prefix else ""
    dotted = "a." + "b" * (64 - len(start) - room - 3) + "z"
    upstream = having(dotted)
    unruled = await connect(including(Proxy(upstream), prefix=prefix), STATELESS)
    listed = (await names_by_title(unruled))[dotted].removeprefix(start)
    rules = {listed if is_exact else "*" + listed[-4:]: RESTRICTIONS[restriction]}
    server = including(Proxy(upstream), prefix=prefix, tools=rules)
    client = await connect(server, STATELESS, principal=Principal("ann"))
    assert f"{dotted} free" not in await answers(client)
    add(upstream, dotted.replace(".", "_"))
    found = await answers(client)
    assert f"{dotted} free" not in found
    assert (f"{dotted} fixed" in found) == (restriction == "arguments" and not 0 <= room < 11)


async def test_a_tool_with_no_room_for_the_suffix_is_left_out_with_the_way_out(connect, caplog):
    dotted, plain = "a." + "b" * 50, "a_" + "b" * 50
    upstream = having(dotted, plain)
    assert await answers(await connect(including(Proxy(upstream), prefix="git"), STATELESS)) == {f"{plain} free"}
    assert f"Left out the tool {dotted!r}" in caplog.text
    assert "shorter prefix" in caplog.text
    assert len(await answers(await connect(including(Proxy(upstream)), STATELESS))) == 2


@pytest.mark.parametrize(
    "rules",
    [
        {"*": OFF, "a_b_*": ON},
        {"a_*": ON, "*_b": OFF},
        {"*": {"confirm": True}, "a_b_*": {"confirm": False}},
        {"*": FIXED, "a_b_*": {"arguments": {"path": {"description": "Any path"}}}},
    ],
)
async def test_the_suffix_gains_a_tool_nothing_from_a_pattern(connect, rules):
    upstream = having("a.b")
    client = await connect(including(Proxy(upstream), tools=rules), STATELESS)
    assert "a.b free" not in await answers(client)
    add(upstream, "a_b")
    assert "a.b free" not in await answers(client)


async def test_a_pattern_can_disable_only_the_tool_with_the_suffix(connect):
    server = including(Proxy(having("a.b", "a_b")), tools={"*": ON, "a_b_*": OFF})
    assert await answers(await connect(server, STATELESS)) == {"a_b free"}


async def test_a_suffix_that_looks_like_another_prefix_loses_no_rule(connect):
    server = including(Proxy(having("a.b", "a_b")), prefix="git", tools={"a_b": OFF})
    server.include(Proxy(having("other")), prefix="git_a_b")
    assert await answers(await connect(server, STATELESS)) == {"other free"}


async def test_a_second_gateway_with_no_room_for_the_suffix_loses_no_rule(connect):
    dotted, plain = "a." + "b" * 50, "a_" + "b" * 50
    server = including(Proxy(including(Proxy(having(dotted, plain)))), prefix="git", tools={plain: OFF})
    assert await answers(await connect(server, STATELESS)) == set()


@pytest.mark.parametrize(("key", "name"), [("a_b", "a_b_old"), ("*", "*_old")])
async def test_a_rule_further_out_holds_for_a_tool_that_was_renamed(connect, caplog, key, name):
    upstream, rename = having("a.b", "a_b"), {key: {"name": name}}
    server = including(including(Proxy(upstream), tools=rename), tools={"a_b_old": OFF})
    assert await answers(await connect(server, STATELESS)) == set()
    suffixed = (await names_by_title(await connect(including(Proxy(upstream)), STATELESS)))["a.b"]
    assert f"Give {suffixed!r} a rule of its own" in caplog.text
    server = including(Proxy(upstream), tools={**rename, suffixed: {"name": "dotted"}})
    assert await text(await connect(server, STATELESS), "dotted") == "a.b free"


@pytest.mark.parametrize("own_name", ["drop_" + "x" * 70, "删除", "löschen"])
@pytest.mark.parametrize("prefix", [None, "git"])
@pytest.mark.parametrize("restriction", RESTRICTIONS)
async def test_a_rule_may_name_a_tool_with_a_digest_as_its_upstream_does(connect, restriction, prefix, own_name):
    upstream = having(own_name, "查询")
    server = including(Proxy(upstream), prefix=prefix, tools={own_name: RESTRICTIONS[restriction]})
    found = await answers(await connect(server, STATELESS, principal=Principal("ann")))
    assert "查询 free" in found
    assert f"{own_name} free" not in found
    assert (f"{own_name} fixed" in found) == (restriction == "arguments")


async def test_a_tool_with_a_digest_is_renamed_only_by_its_listed_name(connect, caplog):
    upstream = having(long := "x" * 70)
    client = await connect(including(Proxy(upstream), tools={long: {"name": "short"}}), STATELESS)
    assert await answers(client) == set()
    listed = caplog.text.split("is listed as '")[1].split("'")[0]
    client = await connect(including(Proxy(upstream), tools={listed: {"name": "short"}}), STATELESS)
    assert await text(client, "short") == f"{long} free"


@pytest.mark.parametrize("rule", ["admin_drop", "admin.drop", "*_drop"])
async def test_a_tool_keeps_its_rules_beside_an_upstream_whose_prefix_it_resembles(connect, rule):
    server = including(Proxy(having("admin.drop", "admin.show")), prefix="db", tools={rule: OFF})
    server.include(Proxy(having("other")), prefix="db_admin")
    assert await answers(await connect(server, STATELESS)) == {"admin.show free", "other free"}


async def test_a_rule_in_another_script_enables_no_other_tool(connect):
    server = including(Proxy(having("café", "caf_")), tools={"*": OFF, "café": ON})
    assert await answers(await connect(server, STATELESS)) == {"café free"}


def test_two_rules_that_differ_may_not_be_for_one_name():
    with pytest.raises(ValueError, match=r"'a_b' and 'a\.b' differ"):
        including(Proxy(having("a.b", "a_b")), tools={"a_b": OFF, "a.b": ON})


@pytest.mark.parametrize("rules", [{"*": OFF, "a.b": ON}, {"a.b": {"name": "dotted"}}])
@pytest.mark.parametrize("names", [["a.b", "a_b"], ["a_b"], ["a:b"]])
async def test_a_rule_for_one_tool_does_not_permit_another_that_has_its_name(connect, caplog, rules, names):
    client = await connect(including(Proxy(having(*names)), tools=rules), STATELESS)
    assert await answers(client) == ({"a.b free"} if "a.b" in names and "*" in rules else set())
    assert "A rule for this tool must call it 'a_b'" in caplog.text
    for name in ("a_b", "dotted"):
        with pytest.raises(MCPError, match="Unknown tool"):
            await client.call_tool(name)


@pytest.mark.parametrize(
    "rules",
    [
        {"*": {"confirm": True}, "a.b": {"confirm": False}},
        {"*": FIXED, "a.b": {"arguments": {"path": {"value": "other"}}}},
        {"*": FIXED, "a.b": {"arguments": {"path": {"description": "Any path"}}}},
        {"a.b": {"description": "Only reads"}},
    ],
)
async def test_a_rule_for_one_tool_lifts_nothing_from_another_that_has_its_name(connect, rules):
    client = await connect(including(Proxy(having("a_b", "c")), tools=rules), STATELESS)
    assert [tool.name async for tool in client.iter_tools()] == ["c"]
    client = await connect(including(Proxy(having("a.b", "c")), tools=rules), STATELESS)
    assert [tool.name async for tool in client.iter_tools()] == ["a_b", "c"]


def api(*identifiers):
    operations = ({"operationId": each, "summary": each, "responses": {}} for each in identifiers)
    paths = {f"/{number}": {"get": operation} for number, operation in enumerate(operations)}
    return OpenAPI({"openapi": "3.1.0", "paths": paths}, base_url="http://127.0.0.1:9")


LONG = "wipe_" + "x" * 60


@pytest.mark.parametrize(
    ("identifiers", "rules", "listed"),
    [
        (["pets.list", "pets.wipe"], {"pets.wipe": OFF}, ["pets_list"]),
        (["pets.list", "pets.wipe"], {"*": OFF, "pets.list": {**ON, "name": "ls"}}, ["ls"]),
        (["a.b", "a_b"], {"a_b": {"confirm": True}}, ["a_b"]),
        (["a_b", "a.b"], {"*": OFF, "a.b": ON}, []),
        (["wipe", "wipe", "show"], {"wipe": OFF}, ["show"]),
        ([LONG, "show"], {LONG: OFF}, ["show"]),
        ([LONG + "_all", "show"], {"*_all": OFF}, ["show"]),
    ],
)
async def test_a_rule_that_has_an_operations_id_never_misses_it(connect, identifiers, rules, listed):
    client = await connect(including(api(*identifiers), tools=rules), STATELESS)
    assert [tool.name async for tool in client.iter_tools()] == listed


async def test_an_operation_that_a_rule_would_miss_is_offered_once_it_has_its_own(connect, caplog):
    client = await connect(including(api("wipe", "wipe"), tools={"wipe": OFF}), STATELESS)
    assert [tool async for tool in client.iter_tools()] == []
    name = caplog.text.split("must call it '")[1].split("'")[0]
    with pytest.raises(MCPError, match="Unknown tool"):
        await client.call_tool(name)
    client = await connect(including(api("wipe", "wipe"), tools={"wipe": OFF, name: ON}), STATELESS)
    assert [tool.name async for tool in client.iter_tools()] == [name]


@pytest.mark.parametrize("restriction", RESTRICTIONS)
@pytest.mark.parametrize(("name", "pattern"), [("x" * 70 + "_wipe", "*_wipe"), ("lösche.alles", "lösche.*")])
async def test_a_pattern_restricts_a_tool_that_is_listed_with_a_digest(connect, caplog, restriction, name, pattern):
    rules = {pattern: RESTRICTIONS[restriction]}
    client = await connect(including(Proxy(having(name, "show")), tools=rules), STATELESS)
    assert await answers(client) == {"show free"}
    listed = caplog.text.split("must call it '")[1].split("'")[0]
    client = await connect(including(Proxy(having(name)), tools=rules | {listed: FIXED}), STATELESS)
    assert await answers(client) == {f"{name} fixed"}


async def test_a_pattern_that_restricts_nothing_withholds_no_tool(connect):
    client = await connect(including(Proxy(having("lösche.alles")), tools={"lösche.*": ON}), STATELESS)
    assert await answers(client) == {"lösche.alles free"}
