"""The client against other SDKs' servers."""

import asyncio
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from duplex_mcp.client import Change, Client
from tests.support import needs
from tests.support.serving import free_port, process_serving

PEERS = Path(__file__).parent / "peers"
EVERYTHING = needs.NODE_PEERS / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"
BOTH_ERAS = pytest.mark.parametrize("revision", [None, "2025-11-25"])


@contextmanager
def python_peer(file, path="/mcp", *arguments):
    with process_serving(sys.executable, PEERS / file, "{port}", *arguments) as process:
        yield process.url + path


@pytest.fixture(scope="module")
def official():
    with python_peer("official_peer.py") as url:
        yield url


@pytest.fixture(scope="module")
def fastmcp():
    with python_peer("fastmcp_peer.py") as url:
        yield url


@pytest.fixture
def official_stdio():
    return [sys.executable, PEERS / "official_peer.py"]


@pytest.fixture(params=["stdio", "sse", "streamableHttp"])
def everything(request):
    if request.param == "stdio":
        yield [needs.node(), EVERYTHING, "stdio"]
        return
    port = free_port()
    command = [needs.node(), "--require", PEERS / "loopback.cjs", EVERYTHING, request.param]
    with process_serving(*command, port=port, env={"PORT": str(port)}) as process:
        yield process.url + ("/sse" if request.param == "sse" else "/mcp")


def text_of(result):
    return "\n".join(block.text for block in result.content)


async def test_server_everything(everything, tmp_path):
    logs, steps = asyncio.Queue(), []
    async with Client(
        everything,
        on_elicit=lambda request: {"name": "Ada"},
        on_sample=lambda request: "a sampled reply",
        roots=[tmp_path],
        on_log=logs.put_nowait,
        log_level="debug",
    ) as client:
        assert client.revision == "2025-11-25"
        assert "everything" in client.server_info.name
        assert "echo" in [tool.name async for tool in client.iter_tools()]
        assert text_of(await client.call_tool("echo", {"message": "é\u2028"})) == "Echo: é\u2028"
        await client.call_tool(
            "trigger-long-running-operation", {"duration": 0.1, "steps": 2}, on_progress=steps.append
        )
        assert [step.progress for step in steps] == [1, 2]
        assert "Ada" in text_of(await client.call_tool("trigger-elicitation-request", {}))
        assert "a sampled reply" in text_of(await client.call_tool("trigger-sampling-request", {"prompt": "Hi"}))
        assert tmp_path.as_uri() in text_of(await client.call_tool("get-roots-list", {}))
        assert (await client.get_prompt("simple-prompt")).messages[0].role == "user"
        uri = (await client.list_resources()).resources[0].uri
        assert (await client.read_resource(uri)).contents[0].uri == uri
        async with client.watch(resources=[uri]) as changes:
            await client.call_tool("toggle-subscriber-updates", {})
            assert await anext(changes) == Change("resource", uri)
            await client.call_tool("toggle-subscriber-updates", {})
        assert (await logs.get()).data


@BOTH_ERAS
@pytest.mark.parametrize("peer", ["official", "official_stdio", "fastmcp"])
async def test_python_peers(peer, revision, request):
    steps = []
    async with Client(request.getfixturevalue(peer), revision=revision) as client:
        assert client.revision == (revision or "2026-07-28")
        assert client.server_info.name == "peer"
        assert "add" in [tool.name async for tool in client.iter_tools()]
        result = await client.call_tool("add", {"a": 2, "b": 3}, on_progress=steps.append)
        assert result.structured_content == {"result": 5}
        assert [(step.progress, step.total) for step in steps] == [(1, 2)]
        assert (await client.call_tool("add", {"a": "two"})).is_error
        assert (await client.read_resource("note://one")).contents[0].text == "first"
        assert (await client.get_prompt("review", {"code": "x"})).messages[0].content.text == "Review x"
        await client.ping()


@BOTH_ERAS
async def test_the_official_server_elicits(official, revision):
    async with Client(official, revision=revision, on_elicit=lambda request: {"name": "Ada"}) as client:
        assert text_of(await client.call_tool("greet")) == "Hello Ada"


async def test_fastmcp_elicits_in_a_session(fastmcp):
    async with Client(fastmcp, revision="2025-11-25", on_elicit=lambda request: {"value": "Ada"}) as client:
        assert text_of(await client.call_tool("greet")) == "Hello Ada"


async def test_watching_the_official_server(official):
    async with Client(official) as client, client.watch(resources=["note://one"]) as changes:
        await client.call_tool("touch")
        assert await anext(changes) == Change("resource", "note://one")


async def test_the_official_server_on_http_sse():
    with python_peer("official_peer.py", "/sse", "sse") as url:
        async with Client(url, on_elicit=lambda request: {"name": "Ada"}) as client:
            assert text_of(await client.call_tool("greet")) == "Hello Ada"
