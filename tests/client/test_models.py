"""Tools for a model, and a model for sampling: pydantic-ai, and the manual's loops for the vendors' own SDKs."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer
from pydantic_ai import Agent
from pydantic_ai import messages as ai
from pydantic_ai.models.function import FunctionModel

import duplex_mcp_types as types
from duplex_mcp import Client, Context, Form, MCPError, Server, ToolError
from duplex_mcp.client import ClientGroup, SyncClient, current_server_name
from duplex_mcp.pydantic_ai import ClientToolset, ModelSampler
from duplex_mcp_types.apps import EXTENSION as APPS
from tests.support.calls import refusal, text
from tests.support.needs import ROOT
from tests.support.serving import serving
from tests.test_docs import BLOCK

DATA = base64.b64encode(b"bytes").decode()
IMAGE = {"type": "image", "data": DATA, "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": DATA, "mimeType": "audio/wav"}
FOR_USER = {"type": "text", "text": "a secret", "annotations": {"audience": ["user"]}}


def said(words):
    return {"type": "text", "text": words}


def resource(**contents):
    return {"type": "resource", "resource": {"uri": "file:///a", **contents}}


def tools_server(**options):
    server = Server("tools", instructions="Be brief.", **options)

    @server.tool(name="give.back")
    def give_back(result: dict) -> types.CallToolResult:
        """Returns its argument."""
        return types.CallToolResult.from_wire(result)

    @server.tool
    async def ask(ctx: Context) -> str:
        await ctx.info("asking")
        return (await ctx.elicit("Who?", Form().string("who"))).content["who"]

    @server.tool
    async def wait() -> None:
        await asyncio.Event().wait()

    return server


async def returns(toolset, calls, **options):
    """What a model that makes these calls is given for each."""

    def model(messages, info):
        if len(messages) == 1:
            return ai.ModelResponse([ai.ToolCallPart(name, arguments) for name, arguments in calls])
        return ai.ModelResponse([ai.TextPart("done")])

    run = await Agent(FunctionModel(model), toolsets=[toolset]).run("Go", **options)
    return run.all_messages()[2].parts


def plain(content):
    if isinstance(content, list):
        return [plain(each) for each in content]
    return (content.media_type, content.data) if isinstance(content, ai.BinaryContent) else content


RESULTS = [
    ({"content": []}, ""),
    ({"content": [said("a"), IMAGE, AUDIO]}, ["a", ("image/png", b"bytes"), ("audio/wav", b"bytes")]),
    ({"content": [], "structuredContent": {"a": 1}}, '{"a":1}'),
    ({"content": [said('{"a": 1}')], "structuredContent": {"a": 1}}, '{"a": 1}'),
    ({"content": [said("b")], "structuredContent": {"result": "b"}}, "b"),
    ({"content": [said("Found one")], "structuredContent": {"a": 1}}, ["Found one", '{"a":1}']),
    ({"content": [resource(text="b")]}, "Resource file:///a:\nb"),
    (
        {"content": [resource(blob=DATA, mimeType="application/pdf")]},
        ["Resource file:///a:", ("application/pdf", b"bytes")],
    ),
    (
        {"content": [resource(blob=DATA)]},
        "[Left out: the resource file:///a, since a model cannot read application/octet-stream]",
    ),
    (
        {"content": [{"type": "resource_link", "uri": "a://b", "name": "c"}]},
        '{"name":"c","type":"resource_link","uri":"a://b"}',
    ),
    ({"content": [{**IMAGE, "data": DATA.rstrip("=")}]}, ("image/png", b"bytes")),
    ({"content": [{**IMAGE, "mimeType": "image/svg+xml"}]}, "bytes"),
    ({"content": [resource(blob=DATA, mimeType="application/json")]}, ["Resource file:///a:", "bytes"]),
    ({"content": [resource(blob="6Q==", mimeType="text/csv; charset=latin-1")]}, ["Resource file:///a:", "é"]),
    (
        {"content": [resource(blob="6Q==", mimeType="text/csv")]},
        "[Left out: the resource file:///a, since a model cannot read text/csv]",
    ),
    ({"content": [said("No"), IMAGE], "isError": True}, "No\n[Left out of this error: image/png]"),
    ({"content": [FOR_USER]}, "[Left out: text for the user only]"),
]


async def test_every_kind_of_result_reaches_the_model(era):
    client = Client(tools_server(), revision=era)
    parts = await returns(ClientToolset(client), [("give_back", {"result": result}) for result, _ in RESULTS])
    assert [plain(part.content) for part in parts] == [expected for _, expected in RESULTS]
    assert [part.outcome == "failed" for part in parts] == ["isError" in result for result, _ in RESULTS]
    assert parts[-1].metadata == {"user_content": [FOR_USER]}
    assert not client.is_open


async def test_a_models_numbers_arrive_with_all_their_digits(era):
    server, amount = Server("bank"), "12345678901234567890.12"
    written = f'{{"amount": {amount}}}'

    @server.tool
    def pay(amount: Decimal) -> str:
        return str(amount)

    @server.tool
    async def delegate(ctx: Context) -> str:
        call = (await ctx.sample("Pay", tools=[types.Tool(name="pay", input_schema={"type": "object"})])).content
        return (await ctx.call_tool(call.name, call.input)).content[0].text

    sampler = ModelSampler(FunctionModel(lambda *_: ai.ModelResponse([ai.ToolCallPart("pay", written)])))
    toolset = ClientToolset(Client(server, revision=era, on_sample=sampler))
    direct, sampled, nan = await returns(toolset, [("pay", written), ("delegate", ""), ("pay", '{"amount": NaN}')])
    assert (direct.content, sampled.content) == (amount, amount)
    assert nan.outcome == "failed" and "not called" in nan.content


async def test_a_model_is_shown_a_groups_tools_and_told_of_failures():
    server, seen = tools_server(), []
    server.tool(lambda: "", name="for_page", app_only=True)

    def model(messages, info):
        seen.append(info)
        return ai.ModelResponse([ai.TextPart("done")])

    apps = {"extensions": {APPS: {}}}
    async with ClientGroup({"a": Client(server, capabilities=apps), "down": Client(["no-such-program"])}) as group:
        toolset = ClientToolset(group, include_instructions=True, call_options=lambda ctx: {"timeout": ctx.deps})
        await Agent(FunctionModel(model), toolsets=[toolset]).run("Go")
        [wrong] = await returns(toolset, [("a_give_back", {})], deps=60)
        [slow] = await returns(toolset, [("a_wait", {})], deps=0.01)
        assert group.is_open
    assert [tool.name for tool in seen[0].function_tools] == ["a_give_back", "a_ask", "a_wait"]
    assert seen[0].function_tools[0].description == "Returns its argument."
    assert seen[0].function_tools[0].parameters_json_schema["required"] == ["result"]
    assert seen[0].instructions == "## a\n\nBe brief."
    assert (wrong.outcome, slow.outcome) == ("failed", "failed")
    assert "Invalid arguments" in wrong.content
    assert slow.content.endswith("The tool may have run.")


async def test_overlapping_runs_share_a_client_and_answer_their_own_questions(era):
    starts = []

    @asynccontextmanager
    async def lifespan(server):
        starts.append(server)
        yield

    client = Client(tools_server(lifespan=lifespan), revision=era, capabilities={"elicitation": {}})
    toolset = ClientToolset(client, call_options=lambda ctx: {"on_elicit": lambda question: {"who": ctx.deps}})
    runs = await asyncio.gather(*(returns(toolset, [("ask", {})], deps=name) for name in ("ann", "bob")))
    assert [part.content for [part] in runs] == ["ann", "bob"]
    assert (len(starts), client.is_open) == (1, False)
    assert (await returns(toolset, [("ask", {})], deps="eve"))[0].content == "eve"


async def test_a_client_that_cannot_start_fails_the_run():
    toolset = ClientToolset(Client(["no-such-program"]))
    for _ in range(2):
        with pytest.raises(MCPError, match="no-such-program"):
            await returns(toolset, [])


async def test_a_groups_callbacks_are_told_which_server_asks(era):
    heard, server = [], tools_server()

    def name(question):
        return {"who": str(current_server_name())}

    async def answer(question):
        return {"who": f"{await text(alone, 'ask')} {current_server_name()}"}

    def hear(kind):
        return lambda *message: heard.append((kind, current_server_name()))

    options = {"revision": era, "on_elicit": answer, "on_log": hear("log"), "on_message": hear("message")}
    async with (
        serving(server) as url,
        Client(server, on_elicit=name) as alone,
        ClientGroup({"near": Client(server, **options), "far": Client(f"{url}/mcp", **options)}) as group,
    ):
        answers = await asyncio.gather(text(group, "near_ask"), text(group, "far_ask"), text(group["far"], "ask"))
        assert answers == ["None near", "None far", "None far"]
        assert (await group.call_tool("near_ask", on_elicit=name)).content[0].text == "near"
        assert current_server_name() is None
    assert {*heard} == {(kind, name) for kind in ("log", "message") for name in ("near", "far")}


WEATHER = types.Tool.from_wire({"name": "get.weather", "inputSchema": {"type": "object"}})


def sampling_server():
    server = Server("sampling")

    @server.tool
    async def forecast(ctx: Context) -> str:
        options = {"tools": [WEATHER], "max_tokens": 9000, "system_prompt": "Be brief.", "temperature": 0}
        messages = [{"role": "user", "content": [said("Weather?"), IMAGE]}]
        first = await ctx.sample(messages, tool_choice=types.ToolChoice(mode="required"), **options)
        if first.stop_reason != "toolUse" or [call.name for call in first.content] != [WEATHER.name] * 2:
            raise ToolError(str(first))
        good, bad = ({"type": "tool_result", "toolUseId": call.id} for call in first.content)
        good |= {"content": [IMAGE], "structuredContent": first.content[0].input}
        bad |= {"content": [said("No such city")], "isError": True}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [good, bad]}]
        last = await ctx.sample(messages, **options)
        return f"{last.content.text} {last.stop_reason} {last.model}"

    return server


def forecasting(seen):
    def model(messages, info):
        seen.append((messages, info))
        if len(messages) == 1:
            calls = [ai.ToolCallPart("get_weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Oz")]
            return ai.ModelResponse([ai.ThinkingPart("private", signature="signed"), *calls])
        return ai.ModelResponse([ai.TextPart("Sun"), ai.TextPart("ny")], finish_reason="length")

    return FunctionModel(model, model_name="forecaster")


async def test_a_server_samples_with_tools(era):
    seen, traffic = [], []
    sampler = ModelSampler(forecasting(seen), max_tokens=100)
    async with Client(sampling_server(), revision=era, on_sample=sampler, on_message=traffic.append) as client:
        assert await text(client, "forecast") == "Sunny maxTokens forecaster"
    (_, info), ([question, calls, results], _) = seen
    assert info.model_settings == {"max_tokens": 100, "temperature": 0, "tool_choice": "required"}
    assert [plain(part.content) for part in question.parts] == ["Be brief.", "Weather?", [("image/png", b"bytes")]]
    assert calls.parts[0].signature == "signed"
    assert "private" not in str(traffic).replace("cacheScope': 'private", "")
    assert [(part.tool_name, part.outcome, plain(part.content)) for part in results.parts] == [
        ("get_weather", "success", [("image/png", b"bytes"), '{"city":"Oslo"}']),
        ("get_weather", "failed", "No such city"),
    ]


def test_a_sync_client_samples_with_tools():
    with SyncClient(sampling_server(), on_sample=ModelSampler(forecasting([]))) as client:
        assert client.call_tool("forecast").content[0].text == "Sunny maxTokens forecaster"


async def test_what_sampling_cannot_carry_is_refused():
    def sample(message, part):
        request = {"maxTokens": 9, "messages": [message], "tools": [WEATHER.to_wire()]}
        sampler = ModelSampler(FunctionModel(lambda *_: ai.ModelResponse([part])))
        return sampler(types.CreateMessageRequestParams.from_wire(request))

    hello, fine = {"role": "user", "content": said("Hello")}, ai.TextPart("Fine")
    orphan = {"type": "tool_result", "toolUseId": "1", "content": []}
    for message, part, problem in [
        ({"role": "assistant", "content": IMAGE}, fine, "takes no image"),
        ({"role": "user", "content": orphan}, fine, "has no tool_use"),
        ({"role": "user", "content": {**IMAGE, "data": "!"}}, fine, "not base64"),
        (hello, ai.FilePart(ai.BinaryContent(b"", media_type="video/mp4")), "cannot carry"),
        (hello, ai.ToolCallPart("other"), "does not offer"),
        (hello, ai.ToolCallPart("get_weather", '{"city": "Os'), "not a JSON object"),
    ]:
        assert problem in (await refusal(sample(message, part))).message
    drawn = await sample(hello, ai.FilePart(ai.BinaryContent(b"bytes", media_type="image/png")))
    assert drawn.content.to_wire() == IMAGE


# The vendors' SDKs, against a mock of their APIs. Each takes a second to import, so only its test does that.

CALLS = {
    "1": {"result": {"content": [said("a"), IMAGE, AUDIO], "structuredContent": {"b": 1}}},
    "2": {"result": {"content": [said("No")], "isError": True}},
}


@asynccontextmanager
async def vendor(calls=CALLS):
    """Yields its URL, and the requests that it gets. It asks for the calls, and then says "done"."""
    requests = []

    async def anthropic(request):
        requests.append(await request.json())
        uses = [{"type": "tool_use", "id": id, "name": "a_give_back", "input": each} for id, each in calls.items()]
        content, reason = (uses, "tool_use") if len(requests) == 1 else ([said("done")], "end_turn")
        return web.json_response({"type": "message", "role": "assistant", "content": content, "stop_reason": reason})

    async def openai(request):
        requests.append(await request.json())
        call = {"type": "function_call", "name": "a_give_back"}
        output = [{**call, "call_id": id, "arguments": json.dumps(each)} for id, each in calls.items()]
        answer = {"type": "output_text", "text": "done", "annotations": []}
        done = {"type": "message", "id": "m", "role": "assistant", "content": [answer]}
        reply = {"id": "r", "object": "response", "created_at": 1, "model": "model", "status": "completed"}
        return web.json_response({**reply, "output": output if len(requests) == 1 else [done]})

    app = web.Application()
    app.add_routes([web.post("/v1/messages", anthropic), web.post("/responses", openai)])
    async with MockServer(app, host="127.0.0.1") as mock:
        yield str(mock.make_url("")), requests


def from_the_manual(name):
    names = {}
    for block in BLOCK.findall((ROOT / "docs/hosts.md").read_text("utf-8")):
        if "run_tool(" in block:
            exec(block, names)
    return names[name]


async def test_the_manuals_loop_for_anthropic():
    from anthropic import AsyncAnthropic

    async with (
        vendor() as (url, requests),
        AsyncAnthropic(base_url=url, api_key="key") as llm,
        ClientGroup({"a": Client(tools_server())}) as group,
    ):
        assert await from_the_manual("ask_anthropic")(llm, "model", group, "Go") == "done"
    assert requests[0]["tools"][0]["input_schema"]["required"] == ["result"]
    _, calls, results = requests[1]["messages"]
    assert [call["id"] for call in calls["content"]] == ["1", "2"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    assert [(each["tool_use_id"], each["is_error"], each["content"]) for each in results["content"]] == [
        ("1", False, [said("a"), said("[Left out: binary audio]"), said('{"b": 1}'), image]),
        ("2", True, [said("No")]),
    ]


async def test_the_manuals_loop_for_openai():
    from openai import AsyncOpenAI

    async with (
        vendor() as (url, requests),
        AsyncOpenAI(base_url=url, api_key="key") as llm,
        ClientGroup({"a": Client(tools_server())}) as group,
    ):
        assert await from_the_manual("ask_openai")(llm, "model", group, "Go") == "done"
    assert requests[0]["tools"][0]["parameters"]["required"] == ["result"]
    *_, good, bad = requests[1]["input"]
    assert [item.get("call_id") for item in requests[1]["input"]] == [None, "1", "2", "1", "2"]
    assert [part.get("text") or part["image_url"] for part in good["output"] + bad["output"]] == [
        *("a", "[Left out: binary audio]", '{"b": 1}', f"data:image/png;base64,{DATA}", "Error: No"),
    ]


async def test_a_toolsets_image_and_error_reach_a_vendor():
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    calls = CALLS | {"1": {"result": {"content": [said("a"), IMAGE]}}}
    async with vendor(calls) as (url, requests), AsyncOpenAI(base_url=url, api_key="key") as llm:
        model = OpenAIResponsesModel("model", provider=OpenAIProvider(openai_client=llm))
        toolset = ClientToolset(ClientGroup({"a": Client(tools_server())}))
        assert (await Agent(model, toolsets=[toolset]).run("Go")).output == "done"
    good, bad = (json.dumps(item["output"]) for item in requests[1]["input"] if "output" in item)
    assert f"data:image/png;base64,{DATA}" in good
    assert "No" in bad
