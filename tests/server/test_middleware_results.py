"""What middleware may return in place of wire data."""

import pytest

from duplex_mcp import Client, Image, MCPError, Principal, Server
from duplex_mcp.gateway import Proxy
from duplex_mcp_types import CallToolResult, ListToolsResult, TextContent
from tests.support.calls import first_text


@pytest.fixture
def answering(server):
    """Makes the inner of two middlewares return a value. The outer one still gets wire data."""
    given = []

    @server.use
    async def outer(ctx, call_next):
        result = await call_next()
        assert isinstance(result, dict)
        return result

    @server.use
    async def inner(ctx, call_next):
        return given.pop() if given else await call_next()

    @server.tool
    def count() -> int: ...

    server.tool(lambda: None, name="plain")
    server.tool(lambda: None, name="guarded", scopes=["admin"])
    server.prompt(lambda: "real", name="prompt")
    server.resource("a://b")(lambda: "real")
    return given.append


async def test_values_become_results(server, answering, era):
    async with Client(server, revision=era, principal=Principal("ann")) as client:
        await client.list_tools()
        for tool, value, text, structured in [
            ("plain", "cached", "cached", None),
            ("plain", {"total": 3}, '{"total":3}', {"total": 3}),
            ("plain", {"content": "a page"}, '{"content":"a page"}', {"content": "a page"}),
            ("plain", {"content": [{"type": "text", "text": "wire"}]}, "wire", None),
            ("plain", ["see", Image(b"", "image/png")], "see", None),
            ("count", 3, "3", {"result": 3}),
            ("count", CallToolResult(content=[TextContent(text="no")], is_error=True), "no", None),
        ]:
            answering(value)
            result = await client.call_tool(tool)
            assert (first_text(result), result.structured_content) == (text, structured)
        answering("mine")
        assert (await client.get_prompt("prompt")).messages[0].content.text == "mine"
        answering("mine")
        assert (await client.read_resource("a://b")).contents[0].text == "mine"
        answering(ListToolsResult(tools=[]))
        assert (await client.list_tools()).tools == []


async def test_a_value_passes_the_check_of_access_and_must_fit(server, answering, caplog):
    async with Client(server, principal=Principal("ann")) as client:
        for tool, value, problem in [
            ("guarded", "cached", "needs the scopes"),
            ("count", "cached", "does not fit the tool's return type"),
            ("plain", None, "must return the result"),
        ]:
            answering(value)
            with pytest.raises(MCPError) as raised:
                await client.call_tool(tool)
            assert problem in raised.value.message + caplog.text


async def test_a_value_fits_a_proxied_tool_s_output_schema(server, answering, era, caplog):
    upstream = Server("upstream")

    @upstream.tool
    def sizes() -> list[int]: ...

    @upstream.tool
    def totals() -> dict[str, int]: ...

    server.include(Proxy(upstream), prefix="up")
    async with Client(server, revision=era) as client:
        await client.list_tools()
        for tool, value, structured in [("up_sizes", [1], {"result": [1]}), ("up_totals", {"a": 1}, {"a": 1})]:
            answering(value)
            assert (await client.call_tool(tool)).structured_content == structured
        answering("cached")
        with pytest.raises(MCPError):
            await client.call_tool("up_sizes")
        assert "does not fit the tool's return type" in caplog.text


async def test_a_resource_keeps_its_media_type_and_may_be_a_dict(server, answering):
    server.resource("a://page", mime_type="text/html")(lambda: "real")
    async with Client(server) as client:
        answering("<p>")
        assert (await client.read_resource("a://page")).contents[0].mime_type == "text/html"
        answering({"total": 3})
        assert (await client.read_resource("a://b")).contents[0].text == '{"total":3}'
        answering({"role": "assistant", "content": "mine"})
        assert (await client.get_prompt("prompt")).messages[0].role == "assistant"
