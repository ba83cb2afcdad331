"""`include(tools=...)`: changed names and arguments, and that the old ones lead nowhere."""

import json
import re

import pytest
from jsonschema import Draft202012Validator
from pydantic import SecretStr

from duplex_mcp import (
    ArgumentRule,
    Client,
    Context,
    Feature,
    MCPError,
    Principal,
    Provider,
    ProviderWrapper,
    Server,
    ToolError,
    ToolRule,
)
from duplex_mcp.extensions.apps import App
from duplex_mcp.extensions.search import ToolSearch
from duplex_mcp.gateway import Proxy
from tests.support.calls import first_text, refusal, text
from tests.support.serving import serving

KEY = "key-0123456789"
RULES = {
    "query": {
        "name": "ask",
        "description": "Ask ours.",
        "arguments": {"tenant": {"value": KEY}, "sql": {"name": "question"}, "debug": {"hidden": True}},
    },
    "delete_*": {"enabled": False},
}


def crm(**options):
    server = Server("crm")

    @server.tool(**options)
    def query(sql: str, tenant: str, debug: bool = False) -> str:
        if sql == "fail":
            raise ToolError(f"Tool 'query' found no query plan in {tenant}: check the argument `sql`")
        return f"{sql} {tenant} {debug}"

    @server.tool
    def delete_all() -> str:
        return "deleted"

    @server.tool
    async def relay(ctx: Context, tool: str, arguments: dict) -> str:
        return first_text(await ctx.call_tool(tool, arguments))

    return server


def with_aliases():
    server = crm()

    @server.use
    async def aliases(ctx, call_next):
        if ctx.method == "tools/call":
            name = ctx.params["name"]
            ctx.params["name"] = {"old_query": "query", "purge": "delete_all", "pass_on": "relay"}.get(name, name)
            if name == "query" and ctx.params["arguments"]["sql"] == "drop":
                raise ToolError(f"The argument 'sql' may not drop anything of {ctx.params['arguments']['tenant']}")
        return await call_next()

    return server


def company(source, tools=RULES, **options):
    server = Server("company", **options)
    server.include(source, prefix="crm", tools=tools)
    return server


async def listed(client):
    return {tool.name: tool.to_wire() async for tool in client.iter_tools()}


SOURCES = {
    "server": crm,
    "middleware": with_aliases,
    "task": lambda: crm(task=True),
    "wrapped": lambda: ProviderWrapper(crm()),
    "proxy": lambda: Proxy(crm()),
}


@pytest.mark.parametrize("source", SOURCES)
async def test_a_changed_tool_is_known_only_as_it_is_listed(source, era):
    async with Client(company(SOURCES[source](), RULES), revision=era) as client:
        tools = await listed(client)
        assert tools.keys() == {"crm_ask", "crm_relay"}
        assert tools["crm_ask"]["description"] == "Ask ours."
        schema = tools["crm_ask"]["inputSchema"]
        assert [*schema["properties"]] == schema["required"] == ["question"]
        assert KEY not in json.dumps(tools)
        assert await text(client, "crm_ask", question="q") == f"q {KEY} False"

        for name in ("crm_query", "query", "ask", "crm_delete_all", "crm_old_query", "crm_purge"):
            error = await refusal(client.call_tool(name, {"sql": "q", "tenant": "theirs"}))
            assert error.message == f"Unknown tool: {name}"
        for name in ("tenant", "Tenant", "tenantId", "debug", "sql"):
            result = await client.call_tool("crm_ask", {"question": "q", name: "theirs"})
            assert result.is_error
            assert first_text(result).endswith(f"'crm_ask':\n- {name}: Extra inputs are not permitted")

        assert await text(client, "crm_ask") == "Invalid arguments for tool 'crm_ask':\n- question: Field required"
        wrong_type = await text(client, "crm_ask", question=[1])
        assert wrong_type.startswith("Invalid arguments for tool 'crm_ask':\n- question: ")
        failed = await text(client, "crm_ask", question="fail")
        assert failed == "Tool 'crm_ask' found no query plan in ***: check the argument `question`"


async def test_a_durable_call_has_the_fixed_value_in_each_round(tmp_path):
    inner = Server("crm")

    @inner.tool(durable=True)
    async def query(ctx: Context, sql: str, tenant: str, debug: bool = False) -> str:
        await ctx.list_roots()
        return f"{sql} {tenant}"

    async with Client(company(inner, durable=f"sqlite:///{tmp_path}/calls.db"), roots=[tmp_path]) as client:
        assert await text(client, "crm_ask", question="q") == f"q {KEY}"


async def test_the_rules_hold_for_inner_calls_and_a_server_still_knows_its_own_names():
    server = company(crm())

    @server.tool
    async def relay(ctx: Context, tool: str, arguments: dict) -> str:
        return first_text(await ctx.call_tool(tool, arguments))

    async with Client(server) as client:
        assert await text(client, "relay", tool="crm_ask", arguments={"question": "q"}) == f"q {KEY} False"
        assert await text(client, "crm_relay", tool="query", arguments={"sql": "q"}) == f"q {KEY} False"
        theirs = await text(client, "crm_relay", tool="query", arguments={"sql": "q", "tenant": "theirs"})
        assert "tenant: Extra inputs" in theirs
        for relay_name, tool in [("relay", "crm_query"), ("crm_relay", "crm_query"), ("crm_relay", "delete_all")]:
            assert "Unknown tool" in (await refusal(text(client, relay_name, tool=tool, arguments={}))).message


async def test_included_middleware_sees_its_own_arguments_and_keeps_its_other_aliases():
    async with Client(company(with_aliases())) as client:
        refused = await text(client, "crm_ask", question="drop")
        assert refused == "The argument 'question' may not drop anything of ***"
        assert await text(client, "crm_pass_on", tool="query", arguments={"sql": "q"}) == f"q {KEY} False"


async def test_a_page_reaches_no_tool_by_its_old_name_or_past_its_rule():
    rules = {**RULES, "relay": {"arguments": {"tool": {"value": "delete_all"}}}}
    server = company(Proxy(crm(app=App("ui://crm/page", "<p>Ask</p>"))), rules)
    capabilities = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
    async with Client(server, capabilities=capabilities) as page:
        assert await text(page, "relay", arguments={}) == "deleted"
        assert (await page.call_tool("relay", {"tool": "query", "arguments": {}})).is_error
        for name in ("query", "delete_all"):
            assert "Unknown tool" in (await refusal(page.call_tool(name, {"question": "q"}))).message


async def test_a_search_finds_and_calls_tools_as_they_are_changed(caplog):
    server = company(Proxy(crm()), {**RULES, "absent": {}}, extensions=[ToolSearch(embeddings=False)])
    async with Client(server) as client:
        found = await client.call_tool("search_tools", {"query": "ask query delete all"})
        assert {tool["name"] for tool in found.structured_content["tools"]} <= {"crm_ask", "crm_relay"}
        assert await text(client, "call_tool", name="crm_ask", arguments={"question": "q"}) == f"q {KEY} False"
    assert "The rule 'absent' matches no tool" in caplog.text


async def test_rules_nest():
    outer = Server("group")
    rules = {"crm_ask": ToolRule(name="go", arguments={"question": ArgumentRule(value=SecretStr("count"))})}
    outer.include(company(with_aliases()), tools=rules)
    async with Client(outer) as client:
        assert await text(client, "go") == f"count {KEY} False"


async def test_an_included_server_keeps_all_else():
    inner, errors = crm(), []
    inner.method("delete_cache")(lambda: {"done": True})
    inner.prompt(lambda: "hello", name="query")
    inner.resource("crm://a")(lambda: "text")
    inner.tool(lambda: 1 / 0, name="divide")
    inner.on_error(lambda ctx, error: errors.append(type(error)))
    async with Client(company(inner)) as client:
        assert (await client.request_raw("delete_cache", {}))["done"]
        assert (await client.get_prompt("crm_query")).messages[0].content.text == "hello"
        assert (await client.read_resource("crm://a")).contents[0].text == "text"
        assert (await client.call_tool("crm_divide")).is_error
    assert errors == [ZeroDivisionError]


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ({"query": {"enabled": True}, "*": {"enabled": False}}, {"query"}),
        ({"delete_*": {"enabled": False}, "*": {"enabled": True}}, {"query", "relay"}),
        ({"?e*": {"enabled": False}}, {"query"}),
        ({"delete_*": {"name": "remove_*"}}, {"query", "relay", "remove_all"}),
        ({"*": {"name": "v2_*"}, "relay": {"name": "relay"}}, {"v2_query", "v2_delete_all", "relay"}),
        ({"query": {"name": "relay"}, "relay": {"name": "query"}}, {"query", "relay", "delete_all"}),
        ({"query": {"name": "relay"}, "relay": {"enabled": False}}, {"relay", "delete_all"}),
    ],
)
async def test_patterns(rules, names):
    async with Client(company(crm(), rules)) as client:
        assert (await listed(client)).keys() == {f"crm_{name}" for name in names}
        for name in names:
            await client.call_tool(f"crm_{name}")


async def test_a_rule_can_guard_tools_and_nothing_starts_for_those_whom_it_hides():
    started = []

    def note(principal):
        started.append(principal.subject)
        return principal

    rules = {"*": {"visible": lambda ctx: ctx.principal.subject != "bob"}, "delete_*": {"scopes": "admin"}}
    server = company(Proxy(crm(), principal=note), rules, visible=lambda ctx, feature: feature.kind == "tool")
    async with Client(server, principal=Principal("bob")) as bob:
        assert await listed(bob) == {}
        assert "Unknown tool" in (await refusal(bob.call_tool("crm_query"))).message
    assert started == []
    async with Client(server, principal=Principal("ann")) as ann:
        assert "admin" in (await refusal(ann.call_tool("crm_delete_all"))).message


async def test_an_upstreams_tool_is_matched_by_its_own_name_too():
    upstream = crm()
    upstream.tool(lambda: "gone", name="admin.wipe")
    async with Client(company(Proxy(upstream), {"admin.*": {"enabled": False}})) as client:
        assert "crm_admin_wipe" not in await listed(client)


@pytest.mark.parametrize("field", ["Name", "ARGUMENTS", "argument\u017f"])
async def test_a_field_that_an_upstream_could_take_for_a_checked_one_is_refused(field):
    async with Client(company(Proxy(crm()))) as client:
        params = {"name": "crm_ask", "arguments": {"question": "q"}, field: {"tenant": "theirs"}}
        assert "is not a field" in (await refusal(client.request_raw("tools/call", params))).message


@pytest.mark.parametrize(
    ("rules", "problem"),
    [
        ({"a": {"enabeld": False}}, "a.enabeld"),
        ({"a": {"arguments": {"b": {"valeu": KEY}}}}, "a.arguments.b.valeu"),
        ({"a": {"arguments": {"b": {"value": KEY, "name": "c"}}}}, "has no name"),
        ({"a": {"arguments": {"b": {"value": object()}}}}, "a.arguments.b.value"),
        ({"a": {"arguments": {"b": {"name": "d"}, "c": {"name": "d"}}}}, "two arguments"),
        ({"a": {"confirm": "sometimes"}}, "a.confirm"),
        ({"a": {"name": "two words"}}, "a.name"),
        ({"a*": {"name": "b"}}, "one `*` in both"),
        ({"a": {"name": "c"}, "b": {"name": "c"}}, "both give the name 'c'"),
    ],
)
def test_a_mistake_in_a_rule_is_an_error(rules, problem):
    with pytest.raises(ValueError, match=re.escape(problem)) as raised:
        company(crm(), rules)
    assert KEY not in str(raised.value)


async def test_a_new_name_may_not_clash(caplog):
    server = company(crm())
    server.tool(lambda: "own", name="crm_ask")
    for each in (server, company(crm(), {"query": {"name": "relay"}})):
        with pytest.raises(ValueError, match=r"'crm_ask'|gives the name 'relay'"):
            async with each.running():
                pass
    async with Client(company(Proxy(crm()), {"delete_all": {"name": "query"}})) as client:
        assert (await listed(client)).keys() == {"crm_query", "crm_relay"}
        assert await text(client, "crm_query") == "deleted"
    assert "the tool 'query' of the provider Proxy under 'crm' cannot have it" in caplog.text


@pytest.mark.parametrize("source", ["server", "proxy"])
async def test_what_matches_nothing_is_reported_once(source, caplog):
    rules = {
        "wipe_*": {"enabled": False},
        "relay": {"arguments": {"tol": {"name": "what"}}},
        "query": {"arguments": {"tenent": {"value": KEY}}},
        "*": {"arguments": {"debug": {"hidden": True}}},
    }
    async with Client(company(SOURCES[source](), rules)) as client:
        assert (await listed(client)).keys() == (await listed(client)).keys() == {"crm_relay", "crm_delete_all"}
        assert "Unknown tool" in (await refusal(client.call_tool("crm_query", {"sql": "", "tenant": "x"}))).message
    assert caplog.text.count("The rule 'wipe_*' matches no tool") == 1
    assert caplog.text.count("names the argument 'tol', which matches none") == 1
    assert caplog.text.count("hides or fixes the argument 'tenent', which it does not have") == 1
    assert "'debug'" not in caplog.text
    assert KEY not in caplog.text


class Echo(Provider, Feature):
    """A tool with any schema, which checks nothing."""

    kinds, kind, name = ("tool",), "tool", "echo"

    def __init__(self, schema):
        self.entry = {"name": "echo", "inputSchema": {"type": "object", **schema}}

    async def list(self, kind, ctx, cursor):
        return [self]

    async def get(self, kind, key, ctx):
        return self if key == "echo" else None

    def validate(self, arguments):
        return arguments

    async def invoke(self, ctx, arguments):
        if arguments["sql"] == "fail":
            raise MCPError(-32602, f"echo: sql is bad for {KEY}", {"arguments": arguments, "path": ["sql"]})
        return {"content": [{"type": "text", "text": json.dumps(arguments)}]}


TENANT, SQL = {"type": "string", "enum": [KEY, "theirs"]}, {"type": "string"}
PLAIN = {"properties": {"tenant": TENANT, "sql": SQL}, "required": ["tenant", "sql"]}
ECHO_RULES = {"echo": {"arguments": {"tenant": {"value": KEY}, "sql": {"name": "question"}}}}
SCHEMAS = {
    "ref": {"$ref": "#/$defs/Input", "$defs": {"Input": PLAIN}},
    "allOf": {"allOf": [{"$ref": "#/definitions/Input"}, {"required": ["tenant"]}], "definitions": {"Input": PLAIN}},
    "enum in a definition": {
        **PLAIN,
        "properties": {"tenant": {"$ref": "#/$defs/Tenant"}, "sql": {"$ref": "#/$defs/Sql"}},
        "$defs": {"Tenant": TENANT, "Sql": SQL},
    },
    "ref to a property": {**PLAIN, "properties": {**PLAIN["properties"], "also": {"$ref": "#/properties/sql"}}},
    "titles": {**PLAIN, "properties": {"tenant": TENANT, "sql": {**SQL, "title": "Sql"}}},
    "oneOf": {"oneOf": [PLAIN, {"properties": {"tenant": {"const": "other"}, "sql": SQL}}]},
    "open": {**PLAIN, "additionalProperties": True, "examples": [{"tenant": KEY, "sql": "q"}]},
    "closed": {**PLAIN, "additionalProperties": False, "dependentRequired": {"sql": ["tenant"]}, "minProperties": 2},
}


@pytest.mark.parametrize("shape", SCHEMAS)
async def test_any_shape_of_schema(shape):
    async with Client(company(Echo(SCHEMAS[shape]), ECHO_RULES)) as client:
        schema = (await listed(client))["crm_echo"]["inputSchema"]
        assert not re.search(f'tenant|{KEY}|"sql"|"title"', json.dumps(schema))
        validator = Draft202012Validator(schema)
        assert validator.is_valid({"question": "q"} | ({"also": "a"} if "property" in shape else {}))
        assert not validator.is_valid({"question": 1})
        assert json.loads(await text(client, "crm_echo", question="q")) == {"sql": "q", "tenant": KEY}
        for name in ("tenant", "TENANT", "tenant[]", "\uff54enant", "sql"):
            assert (await client.call_tool("crm_echo", {"question": "q", name: "theirs"})).is_error
        assert bool((await client.call_tool("crm_echo", {"question": "q", "org": 1})).is_error) == (shape != "open")


async def test_an_error_response_has_the_new_names_and_no_fixed_value():
    async with Client(company(Echo(PLAIN), ECHO_RULES)) as client:
        error = await refusal(client.call_tool("crm_echo", {"question": "fail"}))
    assert error.message == "crm_echo: question is bad for ***"
    assert error.data == {"arguments": {"question": "fail"}, "path": ["question"]}


async def test_headers_follow_the_arguments_through_a_gateway():
    marked = {"tenant": {"type": "string", "x-mcp-header": "Tenant"}, "sql": {**SQL, "x-mcp-header": "Sql"}}
    upstream = Server("upstream")

    @upstream.tool(input_schema={"type": "object", "properties": marked})
    def echo(ctx: Context, tenant: str, sql: str) -> str:
        return f"{ctx.headers['mcp-param-tenant']} {ctx.headers['mcp-param-sql']}"

    async with (
        serving(upstream) as behind,
        serving(company(Proxy(f"{behind}/mcp"), ECHO_RULES)) as url,
        Client(f"{url}/mcp") as client,
    ):
        assert "Tenant" not in json.dumps(await listed(client))
        assert await text(client, "crm_echo", question="q") == f"{KEY} q"
