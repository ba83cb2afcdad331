"""Servers and gateways that depart from the specification, and with which other clients work."""

import asyncio
import gzip
import json
import ssl
import sys

import pytest
from aiohttp import web

from duplex_mcp import MCPError, RemoteError
from duplex_mcp.client import Client, ClientGroup, InvalidEntriesError
from tests.client.scripted import DONE, Scripted, answer, returns, stream


def tool(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def body(make, content_type="application/json", **headers):
    def respond(request, message):
        data = make(json.dumps(answer(message)).encode())
        return web.Response(body=data, headers={"Content-Type": content_type, **headers})

    return respond


def envelope(**make):
    return lambda request, message: web.json_response(answer(message) | {k: f(message) for k, f in make.items()})


def refuses(status, text="", **headers):
    return lambda request, message: web.Response(status=status, text=text, headers=headers)


async def text_of(client):
    return (await client.call_tool("any", timeout=30)).content[0].text


async def names_of(client):
    return [each.name async for each in client.iter_tools()]


SSE = "text/event-stream"
ANSWERS = {
    "id as text": envelope(id=lambda message: str(message["id"])),
    "id as float": envelope(id=lambda message: float(message["id"])),
    "id rewritten by a gateway": envelope(id=lambda message: "gateway-7"),
    "null error beside the result": envelope(error=lambda message: None),
    "batch of one": body(lambda data: b"[%b]" % data),
    "BOM": body(lambda data: b"\xef\xbb\xbf" + data),
    "leading whitespace": body(lambda data: b"\r\n  " + data),
    "text/plain": body(bytes, "text/plain"),
    "text/plain after whitespace": body(lambda data: b"\n" + data, "text/plain"),
    "charset and capitals": body(bytes, "Application/JSON; charset=UTF-8"),
    "gzip": body(gzip.compress, **{"Content-Encoding": "gzip"}),
    "long header": body(bytes, **{"Content-Security-Policy": "x" * 20_000}),
    "NaN": body(lambda data: data.replace(b'"content"', b'"structuredContent": {"x": NaN}, "content"')),
    "events with CRLF and comments": body(
        lambda data: b": hi\r\n\r\nevent: ping\r\ndata: x\r\n\r\ndata:%b\r\n\r\n" % data, SSE
    ),
    "a keep-alive that is not JSON": body(lambda data: b"data: ping\n\ndata: %b\n\n" % data, SSE),
    "nulls for absent fields": returns({**DONE, "isError": None, "_meta": None, "structuredContent": None}),
    "a bad log first": lambda request, message: stream(
        request, {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "loud"}}, answer(message)
    ),
}


@pytest.mark.parametrize("case", ANSWERS)
async def test_answers_that_can_be_read(scripted, case):
    scripted.script["tools/call"] = [ANSWERS[case]]
    async with Client(scripted.url, on_log=print) as client:
        assert await text_of(client) == "done"
    assert len(scripted.requests("tools/call")) == 1


async def cut_off_on_an_open_stream(request, message):
    await stream(request, f"data: {json.dumps(answer(message))[:-5]}\n\n")
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "respond",
    [
        body(lambda data: data[:-5]),
        body(lambda data: b""),
        body(lambda data: b"<html>Sign in</html>", "text/html"),
        body(lambda data: b"data: %b" % data[:-5], SSE),
        cut_off_on_an_open_stream,
        returns(5),
        returns({"content": [*DONE["content"], {"type": "hologram"}]}),
        returns({**DONE, "_meta": ["lost"]}),
        body(lambda data: data.replace(b"done", b"d\xf6ne")),
        returns({"content": [{"type": "hologram"}]}),
        lambda request, message: web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": "broken"}),
        refuses(502),
        refuses(400, "Bad request"),
    ],
)
async def test_an_unreadable_answer_fails_its_call_at_once_and_is_not_repeated(scripted, respond):
    scripted.script["tools/call"] = [respond]
    async with Client(scripted.url) as client:
        with pytest.raises(MCPError) as raised:
            await text_of(client)
        assert "did not answer" not in raised.value.message
        assert len(scripted.requests("tools/call")) == 1
        assert await text_of(client) == "done"


STDIO = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = b'{"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}'
    if request["method"] == "tools/call":
        result = bytes.fromhex(request["params"]["name"])
    if "id" in request:
        sys.stdout.buffer.write(b'{"jsonrpc": "2.0", "id": "%d", "result": %b}\\n' % (request["id"], result))
        sys.stdout.flush()
"""


async def test_on_stdio_a_bad_byte_or_a_broken_answer_fails_only_its_call():
    async with Client([sys.executable, "-c", STDIO]) as client:
        results = [b'{"content": [', b'{"content": [{"type": "text", "text": "caf\xe9"}]}']
        calls = [client.call_tool(result.hex()) for result in results]
        broken, mended = await asyncio.gather(*calls, return_exceptions=True)
    assert "cannot be read" in broken.message
    assert "not UTF-8" in mended.message
    assert mended.data["result"]["content"][0]["text"] == "caf\ufffd"


@pytest.mark.parametrize("status", [200, 202, 400, 401, 403, 404, 405, 406, 422, 429, 500, 502, 503])
async def test_any_refusal_of_the_probe_leads_to_initialize(scripted, status):
    scripted.script["server/discover"] = [refuses(status, "no")]
    async with Client(scripted.url, auth="token") as client:
        assert await text_of(client) == "done"


@pytest.mark.parametrize("status", [400, 401, 410, 500])
async def test_a_session_that_is_lost_without_404_is_replaced(scripted, status):
    lost = refuses(status, "No valid session ID provided")
    async with Client(scripted.url) as client:
        scripted.script = {"tools/call": [lost], "ping": [lost]}
        with pytest.raises(RemoteError, match="session"):
            await text_of(client)
        assert len(scripted.requests("tools/call")) == 1
        assert await text_of(client) == "done"
    assert scripted.session == 2


async def test_invalid_entries_are_an_error_that_keeps_the_valid_ones(scripted):
    tools = [tool("null", inputSchema=None), tool("a"), 7, {"name": "bare"}, tool("b"), *[None] * 20]
    pages = [returns({"tools": tools, "ttlMs": "soon", "nextCursor": "2"}), returns({"tools": [tool("c")]})]
    scripted.script["tools/list"] = [pages[0], *pages, *pages]
    async with ClientGroup({"s": Client(scripted.url)}) as group:
        with pytest.raises(InvalidEntriesError, match=r"'null' \(inputSchema.*and 13 more") as raised:
            await group["s"].list_tools()
        assert [each.name for each in raised.value.valid.tools] == ["a", "b"]
        walk = group["s"].iter_tools()
        assert [(await anext(walk)).name for _ in range(3)] == ["a", "b", "c"]
        with pytest.raises(InvalidEntriesError):
            await anext(walk)
        assert [each.name for each in await group.list_tools()] == ["s_a", "s_b", "s_c"]
        assert isinstance(group.errors["s"], InvalidEntriesError)


async def test_a_flood_of_invalid_entries_is_refused(scripted):
    scripted.script["tools/list"] = [returns({"tools": [{}] * 200_000})]
    async with Client(scripted.url) as client:
        with pytest.raises(MCPError, match="more than 10000 invalid entries"):
            await client.list_tools()


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (returns({"tools": [tool("a")], "nextCursor": ""}), ["a"]),
        (refuses(400, "Invalid cursor"), ["a"]),
        (returns({"tools": None, "nextCursor": None}), ["a"]),
        (returns({"tools": [tool("b")], "nextCursor": ""}), ["a", "b"]),
    ],
)
async def test_an_empty_cursor(scripted, second, expected):
    scripted.script["tools/list"] = [returns({"tools": [tool("a")], "nextCursor": ""}), second]
    async with Client(scripted.url) as client:
        assert await names_of(client) == expected


async def test_a_load_balancers_cookie_is_sent_back(scripted):
    scripted.script["server/discover"] = [refuses(400, **{"Set-Cookie": "worker=a/b=; Path=/"})]
    async with Client(scripted.url) as client:
        await text_of(client)
    assert scripted.requests("tools/call")[0][0].headers["Cookie"] == "worker=a/b="


async def test_a_redirect_to_http_from_behind_a_tls_proxy_stays_on_https(ca_file):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(ca_file)
    await (server := Scripted()).start(context)
    server.script["tools/call"] = [refuses(307, Location=f"http://127.0.0.1:{server.port}/mcp/")]
    try:
        async with Client(server.url, ssl=ca_file) as client:
            assert await text_of(client) == "done"
    finally:
        await server.stop()
    assert server.requests("tools/call")[1][0].path == "/mcp/"


async def test_a_redirect_of_the_probe_alone_leads_to_initialize(scripted):
    scripted.script["server/discover"] = [refuses(302, Location="/login")]
    async with Client(scripted.url) as client:
        assert await text_of(client) == "done"


@pytest.mark.parametrize("status", [400, 404, 500])
async def test_a_refusal_of_initialized_does_not_stop_the_session(scripted, status):
    scripted.script["notifications/initialized"] = [refuses(status)]
    async with Client(scripted.url) as client:
        assert await text_of(client) == "done"
    assert len(scripted.requests("initialize")) == 1


@pytest.mark.parametrize(
    ("result", "texts"),
    [({}, []), ({"isError": True}, []), ({"toolResult": "hi"}, ["hi"]), ({"toolResult": [1]}, ["[1]"])],
)
async def test_a_result_without_content(scripted, result, texts):
    scripted.script["tools/call"] = [returns(result)]
    async with Client(scripted.url) as client:
        read = await client.call_tool("any")
    assert ([block.text for block in read.content], read.is_error) == (texts, result.get("isError"))


async def test_a_lone_surrogate_fails_a_result_and_costs_a_list_only_its_entry(scripted, caplog):
    cut = "cut \ud83d"
    scripted.script["tools/call"] = [
        returns({"content": [{"type": "text", "text": cut}]}),
        returns({"content": [], "structuredContent": {"description": cut, "ratio": float("nan")}}),
    ]
    scripted.script["tools/list"] = [returns({"tools": [tool("kept", description=cut), tool(cut)]})]
    async with Client(scripted.url) as client:
        assert [(each.name, each.description) for each in (await client.list_tools()).tools] == [("kept", "cut \ufffd")]
        assert "tools.1.name holds text that is not valid Unicode" in caplog.text
        for place in ("content.0.text", "structuredContent.description"):
            with pytest.raises(MCPError, match=f"result.{place} holds text that is not valid Unicode") as raised:
                await client.call_tool("kept")
            assert "cut \ufffd" in str(raised.value.data["result"])
        assert await text_of(client) == "done"
