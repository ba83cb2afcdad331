"""The same handlers, over every valid pair of revision and transport."""

import json

import pytest

from tests.server import handlers
from tests.support.serving import CLI
from tests.support.wire import EVERYTHING, SESSION, SESSION_REVISIONS, STATELESS, accept, said, text_of, wire

PAIRS = [
    *(("/mcp", revision) for revision in [*SESSION_REVISIONS[1:], STATELESS]),
    *(("/sse", revision) for revision in SESSION_REVISIONS),
    *(("stdio", revision) for revision in [*SESSION_REVISIONS, STATELESS]),
]
LOG, PROGRESS, SAMPLE, ELICIT = (
    "notifications/message",
    "notifications/progress",
    "sampling/createMessage",
    "elicitation/create",
)


def shout(params):
    return said(params["messages"][0]["content"]["text"] + "!")


@pytest.fixture(params=PAIRS, ids="-".join)
def open_client(request, connect, stack):
    transport, revision = request.param

    async def open_client(capabilities=EVERYTHING):
        if transport != "stdio":
            return await connect(handlers.server, revision, path=transport, capabilities=capabilities)
        command = [*CLI, "run", handlers.__file__, "--stdio"]
        return await stack.enter_async_context(wire(command, revision, capabilities=capabilities))

    return open_client


@pytest.fixture
async def client(open_client):
    return await open_client()


def missing_capability(client):
    return -32021 if client.revision == STATELESS else -32601


async def test_lists_hold_only_what_the_revision_has(client):
    if client.revision == STATELESS:
        introduction = (await client.request("server/discover"))["result"]
        assert STATELESS in introduction["supportedVersions"]
    else:
        introduction = client.introduction
        assert introduction["protocolVersion"] == client.revision
        assert (await client.request("ping"))["result"] == {}
    assert introduction["instructions"] == "Be brief."
    assert introduction["capabilities"]["resources"] == {"listChanged": True, "subscribe": True}

    tools = (await client.request("tools/list"))["result"]
    double = next(tool for tool in tools["tools"] if tool["name"] == "double")
    assert ("annotations" in double) == (client.revision >= "2025-03-26")
    assert ("outputSchema" in double) == ("title" in double) == (client.revision >= "2025-06-18")
    assert ("icons" in double) == (client.revision >= SESSION)
    assert tools.get("cacheScope") == ("private" if client.revision == STATELESS else None)
    assert (await client.request("prompts/list"))["result"]["prompts"][0]["arguments"] == [
        {"name": "code", "required": True}
    ]
    assert (await client.request("resources/list"))["result"]["resources"][0]["uri"] == "app://greeting"
    templates = (await client.request("resources/templates/list"))["result"]["resourceTemplates"]
    assert templates[0]["uriTemplate"] == "app://echo/{word}"


async def test_results(client):
    response = await client.call("double", {"order": {"size": "small", "count": 2}})
    assert json.loads(text_of(response)) == {"size": "small", "count": 4}
    assert ("structuredContent" in response["result"]) == (client.revision >= "2025-06-18")

    kinds = [block["type"] for block in (await client.call("media"))["result"]["content"]]
    assert kinds == ["text", "image", "resource_link" if client.revision >= "2025-06-18" else "text"]
    sound = await client.call("media", {"sound": True})
    if client.revision == "2024-11-05":
        assert "cannot carry AudioContent" in sound["error"]["message"]
    else:
        assert sound["result"]["content"] == [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}]

    awkward = 'a\nb\r\n\ndata: x\u2028\u2029\x85 é 🎉 "\\ \0'
    assert text_of(await client.call("echo", {"text": awkward})) == awkward
    assert (await client.until(LOG))[0]["data"] == awkward

    assert (await client.request("acme/sum", {"numbers": [1, 2]}))["result"]["sum"] == 3
    completion = {"ref": {"type": "ref/prompt", "name": "review"}, "argument": {"name": "code", "value": "x"}}
    assert (await client.request("completion/complete", completion))["result"]["completion"]["values"] == ["x!"]


async def test_errors(client):
    failed = await client.call("fail", {"how": "tool"})
    assert failed["result"]["isError"] and text_of(failed) == "out of stock"
    masked = await client.call("fail", {"how": "bug"})
    assert masked["result"]["isError"] and "hunter2" not in json.dumps(masked)
    assert (await client.call("fail", {"how": "rpc"}))["error"] == {"code": 7, "message": "seven", "data": [7]}
    assert (await client.call("nothing"))["error"]["code"] == -32602
    assert (await client.request("acme/nothing"))["error"]["code"] == -32601
    absent = (await client.request("resources/read", {"uri": "app://nothing"}))["error"]
    assert (absent["code"], absent["data"]) == (
        -32602 if client.revision == STATELESS else -32002,
        {"uri": "app://nothing"},
    )


async def test_logs_follow_the_level_and_progress_the_token(client):
    await client.call("chatter")
    assert [log["level"] for log in client.params_of(LOG)] == ["info", "error"]
    assert client.params_of(PROGRESS) == []

    client.seen.clear()
    client.log_level = "warning"
    if client.revision != STATELESS:
        await client.request("logging/setLevel", {"level": "warning"})
    await client.call("chatter", _meta={"progressToken": 0})
    assert client.params_of(LOG) == [{"level": "error", "data": {"step": 2}, "logger": "chatter"}]
    assert [(each["progressToken"], each["progress"]) for each in client.params_of(PROGRESS)] == [
        (0, 0),
        (0, 1),
        (0, 2),
    ]


async def test_a_conversation_runs_the_body_once(client):
    client.answers = {"roots/list": {"roots": [{"uri": "file:///work"}]}, SAMPLE: shout}
    assert text_of(await client.call("converse", _meta={"progressToken": "t"})) == "file:///work! 1"
    assert [message["method"] for message in client.seen] == ["roots/list", PROGRESS, SAMPLE, PROGRESS, "roots/list"]
    sampling = client.params_of(SAMPLE)[0]
    assert (sampling["systemPrompt"], sampling["modelPreferences"]["speedPriority"]) == ("Be kind.", 0.9)
    assert [text_of(await client.call("next_note")) for _ in range(2)] == ["started", "finished"]

    assert text_of(await client.call("ask_many")) == "a!! b!!"
    if client.revision == STATELESS:
        assert [len(each["inputRequests"]) for each in client.rounds[-2:]] == [2, 2]

    prompt = await client.complete("prompts/get", {"name": "review", "arguments": {"code": "x"}})
    assert prompt["result"]["messages"] == [{"role": "user", "content": {"type": "text", "text": "x!"}}]
    resource = await client.complete("resources/read", {"uri": "app://echo/y"})
    assert resource["result"]["contents"][0]["text"] == "y!"


async def test_elicitation_and_gated_features(client):
    client.answers = {ELICIT: accept(size="large"), SAMPLE: shout}
    form, url, tools = [await client.call(name) for name in ("ask", "ask_url", "ask_with_tools")]
    if client.revision < "2025-06-18":
        assert form["error"]["code"] == -32601 and "elicitation" in form["error"]["message"]
    else:
        assert text_of(form) == "accept Order(size='large', count=1)"
        client.answers[ELICIT] = {"action": "decline", "content": {"size": "large"}}
        assert text_of(await client.call("ask")) == "decline None"
        client.answers[ELICIT] = accept(size="huge")
        assert "size" in (await client.call("ask"))["error"]["message"]
    if client.revision < SESSION:
        assert "elicitation.url" in url["error"]["message"] and "sampling.tools" in tools["error"]["message"]
    else:
        assert (text_of(url), text_of(tools)) == ("accept", "Weather?!")


async def test_a_missing_capability_fails_at_once(open_client):
    client = await open_client({})
    error = (await client.call("ask_many"))["error"]
    assert (error["code"], error["data"]) == (missing_capability(client), {"requiredCapabilities": {"sampling": {}}})
    assert text_of(await client.call("ask_carefully")) == f"False {missing_capability(client)}"
    assert client.seen == []


async def test_nothing_hangs(client):
    silent = await client.request("tools/call", {"name": "ask_briefly"})
    assert text_of(await client.call("next_note")) == "RequestTimeoutError"
    if client.revision != STATELESS:
        assert "did not answer sampling/createMessage within 0.05 s" in silent["error"]["message"]
        assert (await client.until("notifications/cancelled"))[0]["requestId"] == client.seen[0]["id"]

    hanging = await client.begin("tools/call", {"name": "hang"})
    assert text_of(await client.call("next_note")) == "hanging"
    await client.cancel(hanging)
    assert text_of(await client.call("next_note")) == "released"
    await client.request("tools/list")
    assert not hanging.done()


async def test_changes_reach_those_who_watch(client):
    await client.watch("app://greeting")
    await client.call("change")
    await client.until("notifications/tools/list_changed")
    assert [update["uri"] for update in client.params_of("notifications/resources/updated")] == ["app://greeting"]
