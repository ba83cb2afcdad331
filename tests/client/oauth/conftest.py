import time

import pytest

from duplex_mcp.client import Client
from tests.support.authorization_server import AuthorizationServer, Browser, ProtectedResource


@pytest.fixture
async def issuer():
    async with AuthorizationServer() as server:
        yield server


@pytest.fixture
async def resource(issuer):
    async with ProtectedResource(issuer) as server:
        yield server


@pytest.fixture
def browser():
    return Browser()


@pytest.fixture
def use(resource):
    """Connect with these credentials, and call a tool."""

    async def use(auth, tool="read", **options):
        async with Client(resource.url, auth=auth, **options) as client:
            assert (await client.call_tool(tool)).content[0].text == tool

    return use


@pytest.fixture
def let_pass(monkeypatch):
    """Move the wall clock on by some seconds."""

    def let_pass(seconds):
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + seconds)

    return let_pass
