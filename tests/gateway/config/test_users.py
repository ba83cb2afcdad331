"""Who enters a gateway that was built from a file, and what each may use."""

import json
import shlex
from pathlib import Path

import aiohttp
import click
import jwt as pyjwt
import pytest

from duplex_mcp import Client, Context, MCPError, Principal, Server
from duplex_mcp.auth import BearerAuth, Groups, NamedTokens
from duplex_mcp.cli.gateway import GatewaySource
from duplex_mcp.gateway.config.builder import build
from duplex_mcp.server.server import state_of
from tests.application.issuer import RESOURCE, issuing
from tests.cli.running import cli_here, error_of
from tests.gateway.gateways import BARE, text
from tests.login import providers
from tests.login.harness import App
from tests.support.serving import CLI, serving

USERS = {
    "ann": {"token": "anns", "groups": ["data"]},
    "bob": {"token": "bobs", "groups": ["data"]},
    "eve": {"token": "eves"},
}


@pytest.fixture
async def upstream(stack):
    server = Server("upstream")
    server.tool(lambda: "wiped", name="wipe")

    @server.tool
    def echo(ctx: Context, key: object = None) -> str:
        return json.dumps([ctx.headers.get("authorization"), key])

    return await stack.enter_async_context(serving(server)) + "/mcp"


@pytest.fixture
def start(read, upstream, stack):
    """Gives the gateway and its URL. It has `db` for these names, with `wipe` only for ann, and `wiki` for all."""

    async def start(auth, allow=("data",), **top):
        guarded = {"url": upstream, "allow": allow, "tools": {"wipe": {"allow": ["ann"]}}}
        wiki = {"url": upstream, "tools": {"wipe": {"enabled": False}}}
        gateway = build(read({"auth": auth, "mcpServers": {"db": guarded, "wiki": wiki}, **top}))
        return gateway, await stack.enter_async_context(serving(gateway.server)) + "/mcp"

    return start


ALL, DATA, ANYONE = {"db_echo", "db_wipe", "wiki_echo"}, {"db_echo", "wiki_echo"}, {"wiki_echo"}


async def usable(url, token, era=None):
    """The tools that a token lists, which must be those that it can call. None if it may not enter."""
    try:
        async with Client(url, auth=token, revision=era) as client:
            listed = {tool.name async for tool in client.iter_tools()}
            for name in ALL - listed:
                with pytest.raises(MCPError, match="Unknown tool"):
                    await client.call_tool(name)
            assert not any([(await client.call_tool(name)).is_error for name in listed])
            return listed
    except MCPError as error:
        assert error.data["status"] == 401
        return None


async def test_named_users_get_what_their_groups_allow(start, era):
    _, url = await start({"users": USERS})
    tokens = {"anns": ALL, "bobs": DATA, "eves": ANYONE, "ann": None, None: None}
    assert {token: await usable(url, token, era) for token in tokens} == tokens
    async with Client(url, auth="anns", revision=era) as client:
        assert await text(client, "db_echo") == "[null, null]"  # her token stays here


async def test_new_users_and_groups_apply_to_an_open_session(start, read):
    gateway, url = await start({"users": USERS})
    async with Client(url, auth="bobs", revision="2025-11-25") as bob:
        await bob.call_tool("db_echo")
        changed = {"bob": {"token": "bobs"}, "eve": {"token": "new", "groups": ["data"]}}
        gateway.users.replace(read({"auth": {"users": changed}, "mcpServers": {}}).settings.auth)
        with pytest.raises(MCPError, match="Unknown tool"):
            await bob.call_tool("db_echo")
    assert [await usable(url, token) for token in ("anns", "eves", "new")] == [None, None, DATA]


async def test_jwts_get_groups_from_a_claim_and_from_the_file(start):
    async with issuing() as issuer:
        jwt = {"issuer": issuer.site.origin, "jwks_url": f"{issuer.site.origin}/keys", "algorithms": "ES256"}
        users = {"ann": {"subject": 1815, "groups": "data"}, "cy": {"email": "Cy@example.com"}, "bob": USERS["bob"]}
        auth = {"jwt": jwt | {"groups_claim": "realm.roles", "admit": "staff", "scopes": "read"}, "users": users}
        _, url = await start(auth, ["data", "cy"], url=RESOURCE)

        def token(subject, *roles, **claims):
            return issuer.token(subject, realm={"roles": roles}, **claims)

        cases = [
            (token("1815"), ALL),
            ("bobs", DATA),
            (token("x", "staff", "data"), DATA),
            (token("x", email="cy@example.com", email_verified=True), DATA),
            (token("x", email="cy@example.com"), None),
            (token("x", "data"), None),
            (token("data", "staff", "ann", "*"), ANYONE),  # a subject is no group, and a group no user
            (token("bob"), None),
            (token("ann"), None),
            (issuer.token("x", realm={"roles": "staff data"}), None),
        ]
        assert [await usable(url, each) for each, _ in cases] == [expected for _, expected in cases]


async def test_jwts_with_a_fixed_key_need_no_url(start):
    secret, claims = "a secret of thirty-two bytes or more", {"iss": "us", "sub": "x", "exp": 2**32, "groups": ["data"]}
    jwt = {"issuer": "us", "secret": secret, "audience": "gateway", "groups_claim": "groups"}
    _, url = await start({"jwt": jwt})
    tokens = [pyjwt.encode(claims | {"aud": audience}, secret) for audience in ("gateway", "other")]
    assert [await usable(url, token) for token in tokens] == [DATA, None]


async def test_a_login_admits_only_the_files_users_and_groups_and_ends_with_them(start, read):
    async with providers.OpenID() as provider, aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as http:
        login = {"issuer": provider.origin, "token_endpoint_auth_method": "client_secret_post", **providers.CREDENTIALS}
        auth = {
            "login": login | {"groups_claim": "groups", "admit": ["data"]},
            "users": {"ann": {}, "eve": USERS["eve"]},
        }
        gateway, url = await start(auth, ["data", "ann"], url=RESOURCE)
        app = App(http, [url.removesuffix("/mcp")], gateway.server.auth)
        await app.register()
        assert (await app.response(scope=None))["error"] == "access_denied"
        provider.userinfo = {"groups": ["data"]}
        member = (await app.sign_in(scope=None))["access_token"]
        provider.subject, provider.userinfo = "ann", {}
        ann = (await app.sign_in(scope=None))["access_token"]
        assert [await usable(url, token) for token in (member, ann, "eves")] == [DATA, ALL, ANYONE]

        gateway.users.replace(read({"auth": auth | {"users": {}}, "url": RESOURCE, "mcpServers": {}}).settings.auth)
        assert [await usable(url, token) for token in (member, ann, "eves")] == [DATA, None, None]


async def test_the_gateways_credentials_and_a_fixed_value_arrive_as_written(read, upstream, monkeypatch):
    monkeypatch.setenv("KEY", "k")
    rule = '{echo: {arguments: {key: {value: {a: ["${KEY}", 0.1, null, "010"]}}}}}'
    config = read(f'mcpServers: {{db: {{url: "{upstream}", auth: "${{KEY}}", prefix: "", tools: {rule}}}}}')
    async with Client(build(config).server) as client:
        assert json.loads(await text(client, "echo")) == ["Bearer k", {"a": ["k", 0.1, None, "010"]}]


async def test_any_server_can_have_named_tokens_and_groups():
    groups = Groups({"ann": ["data"], "bob": []})
    server = Server("s", auth=BearerAuth(verifier=NamedTokens({"ann": "anns", "bob": "bobs"})))
    server.tool(lambda: "", name="db_echo", visible=groups.allow("data"))
    server.tool(lambda: "", name="wiki_echo", visible=groups.allow("*"))
    async with serving(server) as url, aiohttp.ClientSession() as http:
        assert [await usable(url + "/mcp", token) for token in ("anns", "bobs", "other")] == [DATA, ANYONE, None]
        assert (await http.post(url + "/mcp", json={})).headers["WWW-Authenticate"] == "Bearer"
        assert (await http.get(url + "/.well-known/oauth-protected-resource")).status == 404
    async with Client(server) as anonymous:
        assert (await anonymous.list_tools()).tools == []
    assert Groups(claim="g").of(Principal("a", claims={"g": ["a", 7, True, {}]})) == {"a", "7"}


def test_a_lock_is_not_written_while_an_upstream_is_down(write, tmp_path):
    path = write({"mcpServers": {"one": {"command": BARE}, "gone": {"command": "no-such-program"}}})
    assert "partial" in error_of(cli_here("lock", path, "-o", tmp_path / "mcp.lock.json"))
    assert not (tmp_path / "mcp.lock.json").exists()


def test_a_server_with_login_is_locked_as_a_user_or_not_at_all(write):
    tracker = {"url": "http://127.0.0.1:1/mcp", "login": True}
    assert "Add --login" in error_of(cli_here("lock", write({"mcpServers": {"tracker": tracker}})))
    document = {"search": True, "mcpServers": {"one": {"command": BARE}, "tracker": tracker | {"lock": False}}}
    assert {tool["name"][:4] for tool in json.loads(cli_here("lock", write(document)).stdout)["tools"]} == {"one_"}


def test_the_lock_of_the_command_on_stdio_is_that_of_the_file(write):
    entry = {"command": BARE, "allow": "data", "tools": {"pid": {"name": "process"}}}
    path = write({"auth": {"users": {"ann": {"token": "${UNSET}"}}}, "lock": "none.json", "mcpServers": {"one": entry}})
    locks = [cli_here("lock", target) for target in (path, shlex.join([*CLI, "gateway", str(path), "--stdio"]))]
    assert "one_process" in locks[0].stdout and locks[0].stdout == locks[1].stdout
    assert "No changes" in cli_here("diff", write(locks[0].stdout, "mcp.lock.json"), path).stderr


async def test_a_stored_key_stands_in_for_secret_keys_but_not_for_two_machines(write, upstream, redis, monkeypatch):
    path = write({"mcpServers": {"tracker": {"url": upstream, "login": True}}})

    async def start():
        source = GatewaySource(path=path, port=None, options={}, has_backend=True)
        server = source.build(source.read()).server
        state_of(server).use_backend(redis.url)
        assert not state_of(server).secret_keys  # which would seal the gateway's own logins and request state anew
        async with server.running():
            return await state_of(server).backend.get("gateway-key:1")

    # A key, and its record as the first release that had one wrote it.
    folder = Path(click.get_app_dir("duplex-mcp"))
    folder.mkdir(parents=True)
    (folder / "gateway-key").touch(mode=0o600)
    (folder / "gateway-key").write_text("a-key-of-sixteen-bytes\n")
    assert await start() == await start() == b"cbd347ecd70ed7a6a9611f2c5ecd13d6925d708e903a649affd076a94fe0d3bc"
    for name in ("HOME", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(path.with_name("another machine")))
    with pytest.raises(MCPError, match="give the file `secret_keys`"):
        await start()


def test_metrics_and_logs_follow_the_file_and_no_users_token_reads_metrics(write):
    top = {"auth": {"users": USERS}, "metrics": {"token": "scraper"}, "log": {"format": "json"}, "drain_delay": 2}
    path = write({**top, "limits": {"rate_limit": 5}, "mcpServers": {"one": {"command": BARE}}})
    for chosen, expected in (("owners", ["owners", "scraper"]), ("anns", ["scraper"])):
        source = GatewaySource(path=path, port=None, options={}, chosen_token=chosen)
        source.config = source.read()
        [server] = source.for_http().servers
        assert source.metrics_tokens() == expected
    assert (source.defaults(), state_of(server).limits.rate_limit) == ({"log_format": "json", "drain_delay": 2}, 5)


async def test_search_and_code_reach_only_what_the_caller_may_use(read, upstream):
    entries = {"db": {"url": upstream, "allow": "ann"}}
    config = read({"auth": {"users": USERS}, "search": True, "mcpServers": entries}, settings={"code": True})
    async with serving(build(config).server) as url:
        for token, is_allowed in (("anns", True), ("bobs", False)):
            async with Client(url + "/mcp", auth=token) as client:
                assert {tool.name async for tool in client.iter_tools()} == {"search_tools", "call_tool", "run_code"}
                assert ("db_wipe" in await text(client, "search_tools", {"query": "wipe"})) is is_allowed
                assert ("wiped" in await text(client, "run_code", {"code": "await db_wipe()"})) is is_allowed
