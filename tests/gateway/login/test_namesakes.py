"""A name that passes to another token takes nothing along."""

import json
from contextlib import asynccontextmanager

import pytest

from duplex_mcp import Client, Context, Server
from duplex_mcp.auth import BearerAuth, NamedTokens
from duplex_mcp.gateway import Proxy
from duplex_mcp.gateway.config.builder import build
from duplex_mcp.gateway.config.reader import read_gateway_file
from duplex_mcp.gateway.config.reload import apply_change
from duplex_mcp.server.caller import owner_of
from duplex_mcp.server.server import state_of
from tests.durable.helpers import Target, begin, retry, task_when
from tests.gateway.gateways import BARE, SESSION, STATELESS, text
from tests.gateway.login.signing_in import KEYS, User, error_of, names
from tests.support.serving import serving
from tests.support.wire import WITH_TASKS, text_of, wire

OLD, NEW = "the-token-of-the-first-ann", "the-token-of-the-second-ann"
WHY = "made with another token"


@pytest.mark.parametrize("way", ["restart", "reload"])
async def test_a_login_at_an_upstream_stays_with_its_token(upstream, redis_server, tmp_path, way):
    def config(token):
        users = {"ann": {"token": token}}
        servers = {"tracker": {"url": upstream, "login": True}}
        file = tmp_path / "gateway.json"
        file.write_text(json.dumps({"auth": {"users": users}, "secret_keys": KEYS, "mcpServers": servers}))
        return read_gateway_file(file)

    @asynccontextmanager
    async def started(token):
        gateway = build(config(token))
        state_of(gateway.server).use_backend(redis_server.url)
        async with serving(gateway.server) as origin:
            yield gateway, f"{origin}/mcp"

    async def check_the_second(gateway, url):
        second = User("ann", "second")
        async with second.client(url, STATELESS, auth=NEW, is_asked=False) as client:
            assert await names(client) == ["tracker_sign_in"]
            assert WHY in await error_of(client, "tracker_whoami")
        async with second.client(url, SESSION, auth=NEW) as client:
            assert await text(client, "tracker_whoami") == "second"
        assert await gateway.sources["tracker"].sign_out("ann") == 1  # the first login is gone

    async with started(OLD) as (gateway, url):
        async with User("ann", "first").client(url, STATELESS, auth=OLD, is_asked=False) as client:
            assert WHY not in await error_of(client, "tracker_whoami")
        async with User("ann", "first").client(url, SESSION, auth=OLD) as client:
            assert await text(client, "tracker_whoami") == "first"
        if way == "reload":
            await apply_change(gateway, config(OLD), config(NEW))
            await check_the_second(gateway, url)
    if way == "restart":
        async with started(NEW) as (gateway, url):
            await check_the_second(gateway, url)


async def test_so_do_a_store_and_an_upstreams_state_unless_the_first_token_is_named(serve):
    tokens = NamedTokens({"ann": OLD})
    server = Server("s", auth=BearerAuth(verifier=tokens))
    server.include(Proxy(BARE), prefix="up")

    @server.tool
    async def visits(ctx: Context) -> int:
        await ctx.store.set("visits", count := (await ctx.store.get("visits") or 0) + 1)
        return count

    async def counts(token):
        async with Client(await serve(server), auth=token, revision=STATELESS) as client:
            return [await text(client, "visits"), await text(client, "up_count")]

    assert [await counts(OLD), await counts(OLD)] == [["1", "1"], ["2", "2"]]
    tokens.replace({"ann": NEW})
    assert await counts(NEW) == ["1", "1"]
    tokens.replace({"ann": NEW}, first_tokens={"ann": OLD})
    assert (await counts(NEW), tokens.find(OLD)) == (["3", "3"], None)
    for first_tokens, problem in (({"bob": OLD}, "'bob', who has no token"), ({"ann": ""}, "first token of 'ann'")):
        with pytest.raises(ValueError, match=problem):
            tokens.replace({"ann": OLD}, first_tokens=first_tokens)
    assert tokens.find(NEW)


async def test_so_do_tasks_and_durable_calls(tmp_path):
    tokens = NamedTokens({"ann": OLD})
    server = Server("s", auth=BearerAuth(verifier=tokens), durable=f"sqlite:///{tmp_path}/calls.db")

    async def ship(ctx: Context) -> str:
        await ctx.elicit("Where?", Target)
        return owner_of(ctx.principal)

    server.tool(ship, durable=True)
    server.tool(ship, name="as_task", task=True)
    headers = {token: {"Authorization": f"Bearer {token}"} for token in (OLD, NEW)}
    async with serving(server) as origin:
        async with wire(f"{origin}/mcp", STATELESS, headers=headers[OLD], capabilities=WITH_TASKS) as client:
            asked, task = await begin(client), await begin(client, "as_task")
        async with wire(f"{origin}/mcp", STATELESS, headers=headers[NEW], capabilities=WITH_TASKS) as client:
            tokens.replace({"ann": NEW})
            refused = [await retry(client, asked), await client.request("tasks/get", {"taskId": task["taskId"]})]
            assert [each["error"]["code"] for each in refused] == [-32602, -32602]
            tokens.replace({"ann": NEW}, first_tokens={"ann": OLD})
            await task_when(client, task, "input_required")
            assert text_of(await retry(client, asked)) == owner_of(tokens.find(NEW))


def test_the_owner_that_stored_records_name_does_not_change():
    assert owner_of(NamedTokens({"ann": OLD}).find(OLD)) == '["named-token", "ann", "8c5a2b9e2e95aebf9055c7ecd467dcda"]'
