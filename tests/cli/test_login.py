import asyncio
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.cli.running import cli, error_of
from tests.support.authorization_server import AuthorizationServer, ProtectedResource
from tests.support.providers import Entra


@pytest.fixture
async def resource(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("DUPLEX_MCP_TOKEN", raising=False)
    async with AuthorizationServer() as issuer, ProtectedResource(issuer) as resource:
        yield resource


def read(resource, *options, env=None):
    return asyncio.to_thread(cli, "call", resource.url, "read", *options, env=env)


async def test_a_401_says_what_to_do(resource):
    line = error_of(await read(resource, "--token", "expired-secret"))
    assert all(word in line for word in ("401", "--token", "--login"))
    assert "expired-secret" not in line


async def test_three_ways_to_give_a_token(resource):
    resource.issuer.access_tokens["good"] = {"resource": resource.url}
    assert (await read(resource, env={"DUPLEX_MCP_TOKEN": "good\n"})).stdout == "read"
    for options in (["--token", "good"], ["--header", "Authorization: Bearer good"]):
        assert (await read(resource, *options, env={"DUPLEX_MCP_TOKEN": "stale"})).stdout == "read"


async def test_one_login_serves_later_commands(resource, browser, tmp_path):
    for _ in range(2):
        done = await read(resource, "--login")
        assert done.stdout == "read", done.stderr
        assert "secret-" not in done.stderr
    assert len(browser()) == 1
    [tokens] = tmp_path.glob("**/duplex-mcp/tokens.json")
    assert tokens.stat().st_mode & 0o077 == 0


async def test_a_gateways_server_with_login_is_locked_with_ones_own_account(resource, browser, tmp_path):
    (file := tmp_path / "gateway.yaml").write_text(f"mcpServers: {{tracker: {{url: '{resource.url}', login: true}}}}")
    done = await asyncio.to_thread(cli, "lock", file, "--login")
    assert '"tracker_read"' in done.stdout and "sign_in" not in done.stdout, done.stderr
    assert len(browser()) == 1


async def test_a_client_id_and_scopes_reach_the_authorization_server(resource, browser):
    resource.issuer.clients["mine"] = {}
    done = await read(resource, "--login", "--client-id", "mine", "--scope", "a b", "--scope", "c")
    assert done.stdout == "read", done.stderr
    query = parse_qs(urlsplit(browser()[0]).query)
    assert (query["client_id"], query["scope"]) == (["mine"], ["a b c"])


async def test_a_refused_login_names_the_reason(resource, browser):
    resource.issuer.response_changes = {"code": None, "error": "access_denied"}
    done = await read(resource, "--login")
    assert done.returncode == 1
    assert "Error: The login was refused: 'access_denied'" in done.stderr


async def test_an_error_at_entra_names_the_flag_that_helps(resource, browser):
    async with Entra() as resource.issuer:
        resource.issuer.protect(resource)
        flags = ["--login", "--client-id", "app", "--login-param", "login_hint=a=b"]
        for needed in ("--allow-tenant-alias", "--assume-pkce", "--no-resource"):
            assert needed in (await read(resource, *flags)).stderr
            flags.append(needed)
        done = await read(resource, *flags)
    assert done.stdout == "read", done.stderr
    assert parse_qs(urlsplit(browser()[-1]).query)["login_hint"] == ["a=b"]


async def test_a_client_secret_and_dpop(resource, browser):
    resource.issuer.clients["mine"] = {"client_secret": "s"}
    flags = ["--login", "--client-id", "mine", "--dpop", "--issuer", resource.issuer.origin]
    done = await read(resource, *flags, env={"DUPLEX_MCP_CLIENT_SECRET": "s"})
    assert done.stdout == "read", done.stderr
    assert all(grant["jkt"] for grant in resource.issuer.access_tokens.values())
