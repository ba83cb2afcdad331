import copy
import json

import pytest

import duplex_mcp_types as types
from duplex_mcp.protocol.errors import INTERNAL_ERROR, MCPError
from duplex_mcp.protocol.projection import project
from duplex_mcp_types import tasks
from duplex_mcp_types.matrix import META_SERVER_INFO, METHODS, REVISIONS
from tests.support import upstream
from tests.support.needs import upstream_schemas

TEXT = {"type": "text", "text": "hi"}
ICONS = [{"src": "app://icon"}]
ANNOTATED = {"annotations": {"priority": 1, "lastModified": "2025-01-01"}, "_meta": {"mine": 1}}
NAMED = {"name": "a", "title": "A", "description": "About a", "icons": ICONS, "_meta": {"mine": 1}}
LINK = {"type": "resource_link", "uri": "app://a", **NAMED, **ANNOTATED}
INFO = {"name": "a", "title": "A", "version": "1", "description": "", "icons": ICONS, "websiteUrl": "app://a"}
RESULT = {"resultType": "complete", "_meta": {META_SERVER_INFO: INFO, "mine": 1}}
CACHED = {**RESULT, "ttlMs": 5, "cacheScope": "public"}
SCHEMA = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "properties": {}}
TOOL = {**NAMED, "inputSchema": SCHEMA, "outputSchema": SCHEMA, "annotations": {}, "execution": {}}
CONTENTS = {"uri": "app://a", "text": "", "_meta": {}}
OFFERS = {"completions": {}, "extensions": {"a/b": {}}, "tasks": {"list": {}}, "tools": {"listChanged": True}}
TITLED = {"type": "string", "oneOf": [{"const": "a", "title": "A"}], "default": "a"}
FORM = {"message": "?", "mode": "form", "requestedSchema": {**SCHEMA, "properties": {"a": TITLED}}}
URL = {"message": "?", "mode": "url", "url": "app://a", "elicitationId": "1"}
ELICIT = METHODS["elicitation/create"].params

# Each has fields of every revision at once.
RESULTS = {
    "initialize": {"protocolVersion": "x", "serverInfo": INFO, "capabilities": OFFERS},
    "server/discover": {"supportedVersions": [], "capabilities": OFFERS},
    "ping": RESULT,
    "tools/list": {"tools": [TOOL, {**TOOL, "outputSchema": {"type": "array"}}], **CACHED},
    "tools/call": {
        "content": [TEXT | ANNOTATED, LINK, {"type": "resource", "resource": CONTENTS}],
        "structuredContent": [1],
        **RESULT,
    },
    "resources/list": {"resources": [{"uri": "app://a", **NAMED, **ANNOTATED}]},
    "resources/templates/list": {"resourceTemplates": [{"uriTemplate": "app://{a}", **NAMED}], **CACHED},
    "resources/read": {"contents": [CONTENTS, {"uri": "app://b", "blob": "", "_meta": {}}], **CACHED},
    "prompts/list": {"prompts": [{**NAMED, "arguments": [{"name": "a", "title": "A"}]}]},
    "prompts/get": {"messages": [{"role": "user", "content": LINK}]},
    "completion/complete": {"completion": {"values": ["a"] * 150}},
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_fit_each_revision(name):
    method, before = METHODS[name], copy.deepcopy(RESULTS[name])
    for revision in method.from_client:
        result = project(RESULTS[name], method.result, revision)
        upstream.check_message({"jsonrpc": "2.0", "id": 1, "result": result}, revision, sender="server", answers=name)
        assert project(result, method.result, revision) == result
    assert RESULTS[name] == before


def test_upstream_examples_fit_each_revision_or_are_refused():
    fitted, refused = 0, set()
    for path in sorted(upstream_schemas().glob("2026-07-28/examples/*/*.json")):
        name, data = path.parent.name, json.loads(path.read_bytes())
        if name in ("InputRequests", "InputResponses"):
            continue
        if path.name != "read-resource-result-response.json":  # It lacks the ttlMs that its own revision requires.
            assert project(data, getattr(types, name), "2026-07-28") == data, path
        for revision in REVISIONS[:-1]:
            if name not in upstream.definitions(revision):
                continue
            try:
                projected = project(data, getattr(types, name), revision)
            except MCPError as error:
                refused.add(error.message.split(" carry ")[1].split(" in ")[0])
                continue
            if "method" in data:
                message = {"jsonrpc": "2.0", **({"id": 1} if name.endswith("Request") else {}), **projected}
                is_clients = revision in METHODS[data["method"]].from_client
                upstream.check_message(message, revision, sender="client" if is_clients else "server")
            else:
                upstream.check_value(projected, revision, name)
            fitted += 1
    assert fitted > 200
    assert refused == {"ElicitRequestURLParams without elicitationId", "a list of 2 items"}


@pytest.mark.parametrize(
    ("data", "shape", "revision", "expected"),
    [
        (
            {"tools": []},
            types.ListToolsResult,
            "2026-07-28",
            {"tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"},
        ),
        ({"tools": [], **CACHED}, types.ListToolsResult, "2026-07-28", {"tools": [], **CACHED}),
        ({**RESULT, "x-vendor": 1}, types.EmptyResult, "2025-11-25", {"_meta": {"mine": 1}, "x-vendor": 1}),
        ({}, types.InputRequiredResult, "2026-07-28", {"resultType": "input_required"}),
        ({"ttlMs": None}, tasks.CreateTaskResult, "2026-07-28", {"ttlMs": None, "resultType": "task"}),
        (
            {"content": [LINK]},
            types.CallToolResult,
            "2025-03-26",
            {"content": [{"type": "text", "text": "A: app://a\nAbout a", "annotations": {"priority": 1}}]},
        ),
        ({"structuredContent": None}, types.CallToolResult, "2025-11-25", {}),
        ({"structuredContent": {"ttlMs": 1}}, types.CallToolResult, "2025-06-18", {"structuredContent": {"ttlMs": 1}}),
        ({"outputSchema": {"type": "array"}}, types.Tool, "2025-11-25", {}),
        ({"outputSchema": {"type": "array"}}, types.Tool, "2026-07-28", {"outputSchema": {"type": "array"}}),
        ({"content": [TEXT]}, types.SamplingMessage, "2025-06-18", {"content": TEXT}),
        ({"content": [TEXT]}, types.SamplingMessage, "2025-11-25", {"content": [TEXT]}),
        (
            FORM,
            ELICIT,
            "2025-06-18",
            {
                "message": "?",
                "requestedSchema": {
                    "type": "object",
                    "properties": {"a": {"type": "string", "enum": ["a"], "enumNames": ["A"]}},
                },
            },
        ),
        (FORM, ELICIT, "2025-11-25", FORM),
        (URL, ELICIT, "2026-07-28", {"message": "?", "mode": "url", "url": "app://a"}),
        ({"elicitation": {"form": {}}}, types.ClientCapabilities, "2025-06-18", {"elicitation": {}}),
        ({"roots": {"listChanged": True}}, types.ClientCapabilities, "2026-07-28", {"roots": {}}),
        (
            {"values": ["a"] * 101},
            types.Completion,
            "2026-07-28",
            {"values": ["a"] * 100, "total": 101, "hasMore": True},
        ),
    ],
)
def test_what_a_revision_gets(data, shape, revision, expected):
    projected = project(data, shape, revision)
    assert projected == expected
    assert projected is not data


@pytest.mark.parametrize(
    ("data", "shape", "revision", "variant"),
    [
        ({"content": [{"type": "audio"}]}, types.CallToolResult, "2024-11-05", "AudioContent"),
        ({"content": [{"type": "tool_use"}]}, types.SamplingMessage, "2025-06-18", "ToolUseContent"),
        ({"content": [TEXT, TEXT]}, types.SamplingMessage, "2025-06-18", "a list of 2 items"),
        ({"content": {"a": ["x"]}}, types.ElicitResult, "2025-06-18", "a list"),
        (
            {"properties": {"a": {"type": "array", "items": {"anyOf": []}}}},
            types.RequestedSchema,
            "2025-06-18",
            "TitledMultiSelectEnumSchema",
        ),
        (URL, ELICIT, "2025-06-18", "ElicitRequestURLParams"),
        (FORM, ELICIT, "2025-03-26", "ElicitRequestParams"),
        ({}, types.InputRequiredResult, "2025-11-25", "InputRequiredResult"),
    ],
)
def test_what_a_revision_cannot_carry(data, shape, revision, variant):
    with pytest.raises(MCPError, match=f"{revision} cannot carry {variant}") as raised:
        project(data, shape, revision)
    assert raised.value.code == INTERNAL_ERROR


def test_a_subclass_is_projected_as_its_base_and_a_namesake_is_not():
    class Richer(types.Result):
        pass

    class Result(types.Model):
        pass

    assert project({"resultType": "complete"}, Richer, "2025-11-25") == {}
    assert project({"resultType": "complete"}, Result, "2025-11-25") == {"resultType": "complete"}


def test_an_extension_request_carries_the_meta_of_its_revision():
    meta = types.RequestMetaObject(protocol_version="2026-07-28", client_capabilities={}, progress_token=1)
    params = project({"taskId": "1", "_meta": meta.to_wire()}, tasks.METHODS["tasks/get"].params, "2026-07-28")
    request = {"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": params}
    upstream.check_message(request, "2026-07-28", sender="client")
    with pytest.raises(AssertionError, match="required"):
        upstream.check_message({**request, "params": {"taskId": "1"}}, "2026-07-28", sender="client")


def test_input_requests_are_projected_inside_their_result():
    asked = {"inputRequests": {"a": {"method": "elicitation/create", "params": URL}}}
    task = {"taskId": "1", "status": "input_required", "createdAt": "a", "lastUpdatedAt": "a", "ttlMs": None}
    for data, shape, method in (
        (asked, types.InputRequiredResult, "tools/call"),
        (asked | task, tasks.GetTaskResult, "tasks/get"),
    ):
        response = {"jsonrpc": "2.0", "id": 1, "result": project(data, shape, "2026-07-28")}
        upstream.check_message(response, "2026-07-28", sender="server", answers=method)
        response["result"] |= asked
        with pytest.raises(AssertionError, match="elicitationId"):
            upstream.check_message(response, "2026-07-28", sender="server", answers=method)


@pytest.mark.parametrize(
    ("message", "revision", "answers", "fault"),
    [
        ({"id": 1, "result": {"content": [], "resultType": "complete"}}, "2025-11-25", "tools/call", "resultType"),
        ({"id": 1, "result": {"content": []}}, "2026-07-28", "tools/call", "resultType"),
        ({"id": 1, "result": {"content": [TEXT | ANNOTATED]}}, "2025-03-26", "tools/call", "lastModified"),
        ({"id": 1, "result": {"_meta": {META_SERVER_INFO: INFO}}}, "2025-11-25", "ping", "serverInfo"),
        ({"id": 1, "result": {"tools": [TOOL]}}, "2025-06-18", "tools/list", "icons"),
        ({"id": 1, "method": "elicitation/create", "params": FORM}, "2025-06-18", None, "mode.*oneOf"),
        ({"id": 1, "method": "elicitation/create", "params": FORM}, "2025-03-26", None, "has no method"),
        ({"id": 1, "method": "elicitation/create", "params": FORM}, "2026-07-28", None, "sends no request"),
        ({"id": 1, "error": {"code": -32021, "message": ""}}, "2026-07-28", None, "data"),
    ],
)
def test_the_upstream_check_sees_faults(message, revision, answers, fault):
    with pytest.raises(AssertionError, match=fault):
        upstream.check_message({"jsonrpc": "2.0", **message}, revision, sender="server", answers=answers)
