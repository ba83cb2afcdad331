"""A name that passes to someone else takes nothing along, and a user who keeps their id keeps everything."""

import hashlib
import json
from contextlib import AsyncExitStack

import pytest

from duplex_mcp import Client, Context, MCPError, Server
from duplex_mcp.auth import BearerAuth, NamedTokens
from duplex_mcp.backends.memory import MemoryBackend
from duplex_mcp.gateway import Proxy
from duplex_mcp.gateway.config.builder import build
from duplex_mcp.gateway.config.reader import read_gateway_file
from duplex_mcp.gateway.config.reload import apply_change
from duplex_mcp.gateway.login.store import user_key
from duplex_mcp.gateway.options import digest
from duplex_mcp.protocol.errors import UNAVAILABLE
from duplex_mcp.server.caller import owner_of
from duplex_mcp.server.server import state_of
from tests.durable.helpers import Target, begin, retry, task_when
from tests.gateway.gateways import BARE, SESSION, STATELESS, text
from tests.gateway.login.signing_in import KEYS, User, error_of, names
from tests.support.serving import serving
from tests.support.wire import WITH_TASKS, text_of, wire

OLD, NEW = "the-token-of-the-first-ann", "the-token-of-the-second-ann"
OLD_ID = "8c5a2b9e2e95aebf9055c7ecd467dcda"
WHY = "made with another token"
BOB = {"token": "the-token-of-bob"}


class Company:
    """A gateway that is built from a file, on one Redis. `change` puts other users in force, in one of two ways."""

    def __init__(self, upstream, redis_url, file, stack):
        self.upstream, self.redis_url, self.file, self.stack = upstream, redis_url, file, stack
        self.auth, self.key = {}, "tracker"

    async def change(self, way, **users):
        servers = {self.key: {"url": self.upstream, "login": True, "stateful": False}}
        auth = self.auth | {"users": users | {"bob": BOB}}
        self.file.write_text(json.dumps({"auth": auth, "secret_keys": KEYS, "mcpServers": servers}))
        config = read_gateway_file(self.file)
        if way == "reload":
            await apply_change(self.gateway, self.config, config)
        else:
            await self.stack.aclose()
            self.gateway = build(config)
            state_of(self.gateway.server).use_backend(self.redis_url)
            self.url = await self.stack.enter_async_context(serving(self.gateway.server)) + "/mcp"
        self.config = config

    async def account(self, token, signs_in_as=None):
        """The account that a token has at the upstream. Without `signs_in_as`, it must be signed in already."""
        async with User("", signs_in_as).client(self.url, SESSION, auth=token, is_asked=bool(signs_in_as)) as client:
            return await text(client, "tracker_whoami")


@pytest.fixture
async def company(upstream, redis_server, tmp_path):
    async with AsyncExitStack() as stack:
        yield Company(upstream, redis_server.url, tmp_path / "gateway.json", stack)


def accounts(issuer):
    """Those for which the upstream's authorization server still has a refresh token."""
    return {grant["account"] for grant in issuer.refresh_tokens.values()}


@pytest.mark.parametrize("way", ["restart", "reload"])
async def test_a_login_at_an_upstream_stays_with_its_id(company, issuer, way, caplog):
    if way == "restart":  # named tokens beside an identity provider's
        company.auth = {"jwt": {"issuer": "us", "secret": "a secret of thirty-two bytes or more", "audience": "a"}}
    await company.change("restart", ann={"token": OLD})
    assert await company.account(OLD, "first") == "first"

    unclear = [({"token": NEW}, "another token"), ({"token": OLD, "id": "ann-1"}, "the same token")]
    for ann, problem in unclear:
        caplog.clear()
        await company.change(way, ann=ann)
        with pytest.raises(MCPError, match=f"'ann' has {problem}.*`id`") as refusal:
            await company.account(ann["token"])
        assert refusal.value.data["status"] == 403 and f"give them the id '{OLD_ID}'" in caplog.text

    await company.change(way, ann={"token": NEW, "id": OLD_ID})
    assert await company.account(NEW) == "first"
    with pytest.raises(MCPError, match="401"):
        await company.account(OLD)

    await company.change(way, ann={"token": "a-third", "id": 2})
    assert accounts(issuer) == (set() if way == "reload" else {"first"})
    async with User("").client(company.url, STATELESS, auth="a-third", is_asked=False) as client:
        assert await names(client) == ["tracker_sign_in"]
        assert (WHY in await error_of(client, "tracker_whoami")) is (way == "restart")
    assert await company.account("a-third", "second") == "second"
    assert await company.gateway.sources["tracker"].sign_out("ann") == (1 if way == "reload" else 2)


@pytest.mark.parametrize("how", ["removed", "removed with the upstream", "replaced in two steps"])
async def test_a_reload_revokes_the_logins_of_a_user_who_has_left(company, issuer, how):
    await company.change("restart", ann={"token": OLD})
    assert [await company.account(OLD, "ann"), await company.account(BOB["token"], "bob")] == ["ann", "bob"]
    if how == "replaced in two steps":
        await company.change("reload", ann={"token": NEW})
        assert accounts(issuer) == {"ann", "bob"}
        await company.change("reload", ann={"token": NEW, "id": "ann-lee"})
    else:
        company.key = "tracker" if how == "removed" else "other"
        await company.change("reload")
    assert accounts(issuer) == {"bob"}
    company.key = "tracker"
    await company.change("restart", ann={"token": OLD})
    assert await company.gateway.sources["tracker"].sign_out("ann") == 0
    assert await company.account(BOB["token"]) == "bob"


@pytest.mark.parametrize("token", [NEW, OLD], ids=["a namesake", "the same user"])
async def test_gateways_on_one_redis_leave_each_others_users_alone(company, issuer, token, caplog):
    async with AsyncExitStack() as stack:
        other = Company(company.upstream, company.redis_url, company.file.with_name("other.json"), stack)
        await company.change("restart", ann={"token": OLD})
        await other.change("restart", ann={"token": token})
        assert await company.account(OLD, "first") == "first"
        theirs = await other.account(token, "second" if token == NEW else None)
        assert (theirs, await company.account(OLD)) == ("second" if token == NEW else "first", "first")

        await company.change("reload")
        assert (await other.account(token), accounts(issuer)) == (theirs, {theirs})
        assert ("other.json uses that login" in caplog.text) is (token == OLD)
        await other.change("reload")
        assert accounts(issuer) == set()


async def test_a_slip_or_a_rotation_that_is_rolled_back_costs_no_login(company, issuer):
    ann = {"token": OLD, "id": "ann-1"}
    await company.change("restart", ann=ann)
    assert await company.account(OLD, "ann") == "ann"
    for slip in (ann | {"id": "ann1"}, {"token": OLD}, {"token": NEW}, ann | {"token": NEW}):
        await company.change("reload", ann=slip)
        await company.change("reload", ann=ann)
        assert await company.account(OLD) == "ann"
    await company.change("reload")
    assert accounts(issuer) == set()


async def test_the_stored_gateways_of_version_1_are_read(company, issuer, caplog):
    await company.change("restart", ann={"token": OLD})
    await company.account(OLD, "ann")
    upstream = digest(json.dumps(["tracker", company.upstream, None]))
    key = f"gateway-login:1:{upstream}:gateways:{user_key(owner_of(NamedTokens({'ann': OLD}).find(OLD)))}"
    stored = b'{"https://other.example.com/mcp": 99999999999.0, "/gone.yaml": 1.0}'
    await state_of(company.gateway.server).backend.put(key, stored, ttl=60)
    await company.change("reload")
    assert accounts(issuer) == {"ann"} and "https://other.example.com/mcp uses that login" in caplog.text


async def test_a_store_and_an_upstreams_state_stay_with_their_id(serve):
    tokens = NamedTokens({"ann": "one-that-was-never-used"})
    server = Server("s", auth=BearerAuth(verifier=tokens))
    server.include(Proxy(BARE), prefix="up")

    @server.tool
    async def visits(ctx: Context) -> int:
        await ctx.store.set("visits", count := (await ctx.store.get("visits") or 0) + 1)
        return count

    async def counts(token, **ids):
        tokens.replace({"ann": token}, ids=ids)
        async with Client(await serve(server), auth=token, revision=STATELESS) as client:
            return [await text(client, "visits"), await text(client, "up_count")]

    assert [await counts(OLD), await counts(OLD)] == [["1", "1"], ["2", "2"]]
    with pytest.raises(MCPError, match="cannot know whether this is the same person"):
        await counts(NEW)
    assert await counts(NEW, ann="a slip") == ["1", "1"]
    assert (await counts(NEW, ann=OLD_ID), tokens.find(OLD)) == (["3", "3"], None)
    with pytest.raises(MCPError, match="another token or id"):  # the id was forgotten
        await counts(NEW)
    for ids, problem in (({"bob": "b"}, "'bob' has an id, but no token"), ({"ann": ""}, "The id of 'ann'")):
        with pytest.raises(ValueError, match=problem):
            tokens.replace({"ann": OLD}, ids=ids)
    assert tokens.find(NEW)


async def test_the_stored_ids_of_version_1_are_read(serve, caplog):
    server = Server("s", auth=BearerAuth(verifier=NamedTokens({"ann": NEW})))
    url, key = await serve(server), f"named-token:1:{hashlib.sha256(b'ann').hexdigest()}"
    await state_of(server).backend.put(key, b'["8c5a2b9e2e95aebf9055c7ecd467dcda", "ann-lee"]', ttl=60)
    with pytest.raises(MCPError, match="another token"):
        async with Client(url, auth=NEW) as client:
            await client.list_tools()
    assert "give them the id 'ann-lee'" in caplog.text


async def test_a_backend_that_cannot_keep_the_ids_shuts_nobody_out(serve):
    class Down(MemoryBackend):
        async def get(self, key):
            raise MCPError(UNAVAILABLE, "The backend is down")

    server = Server("s", auth=BearerAuth(verifier=NamedTokens({"ann": OLD})), backend=Down())
    server.tool(lambda: "pong", name="ping")
    async with Client(await serve(server), auth=OLD, revision=STATELESS) as client:
        assert await text(client, "ping") == "pong"


async def test_tasks_and_durable_calls_stay_with_their_id(tmp_path):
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
            tokens.replace({"ann": NEW}, ids={"ann": "someone else"})
            refused = [await retry(client, asked), await client.request("tasks/get", {"taskId": task["taskId"]})]
            assert [each["error"]["code"] for each in refused] == [-32602, -32602]
            tokens.replace({"ann": NEW}, ids={"ann": OLD_ID})
            await task_when(client, task, "input_required")
            assert text_of(await retry(client, asked)) == owner_of(tokens.find(NEW))


def test_the_owner_that_stored_records_name_does_not_change():
    assert owner_of(NamedTokens({"ann": OLD}).find(OLD)) == '["named-token", "ann", "8c5a2b9e2e95aebf9055c7ecd467dcda"]'
