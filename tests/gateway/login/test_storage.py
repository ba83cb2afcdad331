"""Logins in Redis: sealed, shared by workers, and kept through restarts."""

import asyncio
import json
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from duplex_mcp import Client, MCPError, Principal, Server
from duplex_mcp.cli.logins import logins
from duplex_mcp.gateway import Proxy
from duplex_mcp.gateway.config.builder import build
from duplex_mcp.gateway.config.reader import read_gateway_file
from duplex_mcp.gateway.login.logins import Logins
from duplex_mcp.gateway.login.store import LoginStore, Registrations, follow_link, user_key
from duplex_mcp.server.caller import owner_of
from duplex_mcp.server.runtime.sealing import Keyring, checked_keys
from duplex_mcp.server.server import state_of
from tests.gateway.gateways import SESSION, STATELESS, text
from tests.gateway.login.signing_in import KEYS, TOKENS, User, error_of, gateway, names, tracker
from tests.support.serving import serving

SAMPLE = json.loads((Path(__file__).parent / "format_1.json").read_text())


async def test_workers_share_a_sign_in_and_refresh_once(serve, upstream, issuer, redis_server, era, monkeypatch):
    workers, ann = [gateway(upstream, backend=redis_server.url) for _ in range(2)], User("ann")
    async with ann.client(await serve(*workers), era) as client:
        assert await text(client, "tracker_whoami") == "ann-at-tracker"
    urls = [await serve(each) for each in workers]
    async with ann.client(urls[0], STATELESS) as first, ann.client(urls[1], STATELESS) as second:

        async def burst():
            return set(await asyncio.gather(*(text(each, "tracker_whoami") for each in [first, second] * 4)))

        await burst()
        issuer.access_tokens.clear()
        assert await burst() == {"ann-at-tracker"}
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3590)
        assert await burst() == {"ann-at-tracker"}
    assert (issuer.grant_types, len(ann.links)) == (["authorization_code", "refresh_token", "refresh_token"], 1)
    with redis_server.client() as redis:
        stored = [redis.get(key) for key in redis.scan_iter(_type="string")]
    assert stored and not any(b"secret-" in value or b"ann-at" in value for value in stored)


async def test_the_operator_ends_a_login_with_its_calls_on_every_worker(serve, stack, issuer, redis_server):
    (server, upstream), has_begun = await stack.enter_async_context(tracker(issuer)), asyncio.Event()

    @server.tool
    async def wait() -> None:
        has_begun.set()
        await asyncio.Event().wait()

    operators = Server("company", backend=redis_server.url, secret_keys=KEYS)
    operators.include(proxy := Proxy(upstream, name="tracker", login=True))
    await serve(operators)
    async with User("ann").client(await serve(gateway(upstream, backend=redis_server.url)), SESSION) as client:
        waiting = asyncio.create_task(error_of(client, "tracker_wait"))
        await has_begun.wait()
        assert (await proxy.sign_out("bob"), await proxy.sign_out("ann")) == (0, 1)
        await waiting
        assert (await names(client), issuer.access_tokens, issuer.refresh_tokens) == (["tracker_sign_in"], {}, {})


async def test_a_login_outlasts_a_restart_and_a_new_key_and_goes_to_no_other_url(upstream, redis_server):
    async def signs_in(url=upstream, **options):
        ann = User("ann")
        async with (
            serving(gateway(url, backend=redis_server.url, **options)) as origin,
            ann.client(f"{origin}/mcp", STATELESS) as client,
        ):
            assert await text(client, "tracker_whoami") == "ann-at-tracker"
        return bool(ann.links)

    newer = "another key, which is long enough too"
    assert await signs_in()
    assert not await signs_in(keys=[newer, *KEYS], timeout=5)
    assert await signs_in(url=f"{upstream}?other")
    assert await signs_in(keys=[newer])


async def test_a_shared_backend_needs_secret_keys(upstream, redis_server):
    with pytest.raises((ValueError, MCPError), match="secret_keys"):
        async with Client(gateway(upstream, backend=redis_server.url, keys=())):
            pass


async def test_the_records_of_version_1_are_read(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAMPLE["now"])
    backend = state_of(Server("company")).backend
    for key, value in SAMPLE["records"].items():
        await backend.put(key, value.encode(), ttl=60)
    options = Proxy(SAMPLE["url"], name="tracker", login=True)._options
    store = LoginStore(options, backend, Keyring(checked_keys(KEYS), backend))
    [user] = await store.users("ann")
    grant = (await store.login_of(user)).grant
    assert (grant.access_token, grant.refresh_token) == ("first-access", "first-refresh")
    assert await follow_link(backend, SAMPLE["link"]) == (store.id, user)
    assert (await Registrations(store).load(f"client {grant.issuer}"))["client_id"] == "ours"
    await Logins(options, store).confirm(owner_of(Principal("ann")), SAMPLE["code"])
    assert (await store.login_of(user)).grant.access_token == "second-access"


async def test_a_gateways_file_and_the_command_that_lists_and_revokes(upstream, issuer, redis_server, tmp_path):
    settings = {
        "auth": {"users": {name: {"token": token} for name, token in TOKENS.items()}},
        "secret_keys": KEYS,
        "mcpServers": {"tracker": {"url": upstream, "login": True}},
    }
    (file := tmp_path / "gateway.json").write_text(json.dumps(settings))
    server = build(read_gateway_file(file)).server
    state_of(server).use_backend(redis_server.url)

    async def command(*arguments):
        return await asyncio.to_thread(CliRunner().invoke, logins, [*arguments, "--backend", redis_server.url])

    async with serving(server) as origin, User("ann").client(f"{origin}/mcp", SESSION) as client:
        assert await text(client, "tracker_whoami") == "ann-at-tracker"
        [row] = json.loads((await command("list", str(file), "--json")).stdout)
        assert (row["subject"], row["upstream"], row["scopes"]) == ("ann", "tracker", ["read"])
        assert (await command("revoke", str(file), "ann", "--upstream", "other")).exit_code == 1
        assert "tracker: revoked there too" in (await command("revoke", str(file), "ann")).stdout
        assert (await names(client), issuer.refresh_tokens) == (["tracker_sign_in"], {})
        assert "no logins" in (await command("list", str(file))).stdout


async def test_a_lock_is_taken_over_from_a_worker_that_has_died(serve, upstream, redis_server):
    url = await serve(gateway(upstream, backend=redis_server.url))
    backend = state_of(Server("company", backend=redis_server.url)).backend
    options = Proxy(upstream, name="tracker", login=True)._options
    store = LoginStore(options, backend, Keyring(checked_keys(KEYS), backend), "w0123456789abcdef")
    async with store.lock(user_key(owner_of(Principal("ann")))), User("ann").client(url, STATELESS) as client:
        assert await text(client, "tracker_whoami") == "ann-at-tracker"
    await backend.stop()
