"""Whatever the envelope and headers hold, the answer is prompt, is JSON-RPC, and is no server error."""

import http.client
import json
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_mcp.protocol.headers import check_value, encode_value
from duplex_mcp_types.matrix import METHODS, REVISIONS
from tests.support.needs import ROOT
from tests.support.serving import file_serving
from tests.support.wire import HEADERS, INFO, META, STATELESS, request

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)

KEYS = ["name", "uri", "arguments", "cursor", "level", "ref", "argument", "requestId", "requestState", "inputResponses"]
KEYS += [
    "taskId",
    "protocolVersion",
    "capabilities",
    "clientInfo",
    "progressToken",
    "region",
    "code",
    "message",
    "_meta",
]
WORDS = ["test_custom_header", "test_simple_prompt", "test://static-text", "info", *REVISIONS]
keys = st.sampled_from(
    KEYS + [META + key for key in ("protocolVersion", "clientCapabilities", "clientInfo", "logLevel")]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(WORDS)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=6
)
objects = st.dictionaries(keys, values, max_size=4)
methods = st.sampled_from(
    [*sorted(METHODS.keys() - {"subscriptions/listen"}), "tasks/get", "tasks/update", "tools/call"]
)
requests = st.builds(request, st.integers() | st.text(max_size=3), methods, objects)
envelopes = st.fixed_dictionaries(
    {"jsonrpc": st.just("2.0") | values},
    optional={"id": scalars, "method": methods | values, "params": objects | values, "result": values, "error": values},
)
bodies = st.binary(max_size=20) | (requests | envelopes | st.lists(requests | envelopes, max_size=3)).map(json.dumps)
header_values = st.text(st.characters(min_codepoint=32, max_codepoint=255, exclude_characters="\x7f"), max_size=20)
header_names = [
    "Accept",
    "Content-Type",
    "Origin",
    "Last-Event-ID",
    "Mcp-Session-Id",
    "MCP-Protocol-Version",
    "Mcp-Name",
]
odd_headers = st.dictionaries(
    st.sampled_from([*header_names, "Mcp-Method", "Mcp-Param-Region"]),
    header_values | header_values.map("=?base64?{}?=".format) | st.sampled_from(WORDS),
    max_size=3,
)


@pytest.fixture(scope="module")
def send():
    with file_serving(ROOT / "tests" / "conformance" / "server.py") as process:

        def send(method, body, headers):
            connection = http.client.HTTPConnection(urlsplit(process.url).netloc, timeout=20)
            connection.request(method, "/mcp", body, HEADERS | headers)
            response = connection.getresponse()
            assert response.status < 500
            if response.headers.get_content_type() == "application/json":
                answer = json.load(response)
                for each in answer if isinstance(answer, list) else [answer]:
                    assert each["jsonrpc"] == "2.0" and each.get("error", {}).get("code") != -32603
            connection.close()
            return response

        yield send


@pytest.fixture(scope="module")
def session(send):
    hello = request(0, "initialize", {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": INFO})
    return {"Mcp-Session-Id": send("POST", json.dumps(hello), {}).headers["Mcp-Session-Id"]}


@seeded
@given(body=bodies)
def test_any_body_in_a_session(send, session, body):
    assert send("POST", body, session).status in (200, 202, 400, 404)


@seeded
@given(message=requests, meta=st.just({}) | objects, headers=st.just({}) | odd_headers)
def test_any_stateless_request(send, message, meta, headers):
    message["params"]["_meta"] = {META + "protocolVersion": STATELESS, META + "clientCapabilities": {}, **meta}
    name = message["params"].get("name") or message["params"].get("uri") or message["params"].get("taskId")
    mirrored = {"MCP-Protocol-Version": STATELESS, "Mcp-Method": message["method"], "Mcp-Name": encode_value(str(name))}
    assert send("POST", json.dumps(message), mirrored | headers).status in (200, 400, 403, 404, 415)


@seeded
@given(method=st.sampled_from(["GET", "POST"]), headers=odd_headers)
def test_any_headers_in_a_session(send, session, method, headers):
    response = send(method, json.dumps(request(1, "ping")), session | headers)
    assert response.status in (200, 400, 403, 404, 405, 406, 415)


@seeded
@given(value=st.text() | st.text().map("=?base64?{}?=".format) | st.integers() | st.booleans())
def test_any_value_survives_a_header(value):
    encoded = encode_value(value)
    assert encoded.isascii() and encoded.isprintable() and encoded == encoded.strip()
    check_value("Mcp-Name", encoded, value)
