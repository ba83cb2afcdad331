"""A login at an authorization server that others wrote: FastMCP's, which builds on the official SDK's."""

from fastmcp import FastMCP
from fastmcp.server.auth.auth import ClientRegistrationOptions
from fastmcp.server.auth.providers.in_memory import InMemoryOAuthProvider

from duplex_mcp.client import Client
from duplex_mcp.oauth import OAuth
from tests.support.serving import free_port, serving


async def test_login_and_refresh(browser):
    port = free_port()
    provider = InMemoryOAuthProvider(
        base_url=f"http://127.0.0.1:{port}",
        client_registration_options=ClientRegistrationOptions(enabled=True, valid_scopes=["read"]),
        required_scopes=["read"],
    )
    peer = FastMCP("peer", auth=provider)

    @peer.tool
    def greet() -> str:
        return "hello"

    async with (
        serving(peer.http_app(), port=port) as url,
        Client(f"{url}/mcp", auth=OAuth(open_browser=browser)) as client,
    ):
        [first] = provider.refresh_tokens
        provider.access_tokens.clear()
        assert (await client.call_tool("greet")).content[0].text == "hello"
    assert len(browser.visited) == 1
    assert first not in provider.refresh_tokens
