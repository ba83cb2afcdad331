"""A whole application, behind Litestar's own logins, with a plugin that has no options."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

from duplex_mcp import Client
from tests.application.issuer import bearer
from tests.support.serving import serving
from tests.support.wire import wire

pytestmark = pytest.mark.filterwarnings("error::litestar.exceptions.LitestarWarning", "error:::litestar")


@pytest.fixture(params=["", "from __future__ import annotations\n"], ids=["evaluated", "postponed"])
def shop(request, monkeypatch):
    module = ModuleType("shop")
    monkeypatch.setitem(sys.modules, "shop", module)
    exec(request.param + Path(__file__).with_name("shop.py").read_text(), vars(module))
    return module


@pytest.mark.parametrize("login", ["jwt", "session"])
async def test_two_users(shop, login, http, revision):
    async def log_in(name):
        response = await http.get(f"{url}/login/{name}")
        if login == "jwt":
            return bearer(await response.text())
        return {"Cookie": f"session={response.cookies['session'].value}"}

    async with serving(shop.build(login)) as url:
        ada, bob = await log_in("ada"), await log_in("bob")
        async with Client(f"{url}/mcp", revision=revision, headers=ada, on_elicit=lambda _: {"sure": True}) as client:
            listed = {tool.name: set(tool.input_schema["properties"]) async for tool in client.iter_tools()}
            assert listed == {"pay": {"tip"}, "add_item": {"name"}, "find_items": {"name", "size"}}
            assert (await client.call_tool("pay")).content[0].text == "ada at Oslo: accept"
            added = await client.call_tool("add_item", {"name": "tea"})
            assert added.structured_content == {"name": "tea", "owner": "ada"}
        async with Client(f"{url}/mcp", revision=revision, headers=bob) as client:
            assert (await client.call_tool("add_item", {"name": "tea"})).content[0].text == "403 Forbidden: Only Ada"
            found = await client.call_tool("find_items", {"name": "tea", "size": 1})
            assert found.structured_content == {"result": [{"name": "tea", "owner": "bob"}]}
        async with wire(f"{url}/mcp", headers=ada) as hers:
            assert (await hers.post(hers.message("ping"), **bob)).status == 404
            assert (await hers.post(hers.message("ping"), **await log_in("ada"))).status == 200
