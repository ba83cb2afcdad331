"""`duplex-mcp gateway`."""

import hashlib
import json
import os
import subprocess

import pytest

from duplex_mcp import Client, MCPError
from duplex_mcp.cli.gateway_token import own_gateway, stored_token
from tests.cli.running import cli, error_of
from tests.gateway.gateways import BARE, SESSION, ended, text
from tests.support.serving import CLI, free_port, process_serving

ENTRY = {"command": BARE[0], "args": BARE[1:]}


@pytest.fixture
def config(tmp_path):
    def write(**servers):
        (tmp_path / "mcp.json").write_text("// a comment\n" + json.dumps({"mcpServers": servers}))
        return tmp_path / "mcp.json"

    return write


async def test_on_stdio_the_tools_are_named_by_key(config, era):
    servers = {"one": ENTRY, "my two": ENTRY, "карты": ENTRY, "off": {**ENTRY, "disabled": True}, "bad": {}}
    file, errors = config(**servers, gone={"command": "no-such-program"}), []
    async with Client([*CLI, "gateway", file, "--stdio"], revision=era, stderr=errors.append) as client:
        tools = (await client.request_raw("tools/list"))["tools"]
        names = [tool["name"] for tool in tools if tool["name"].endswith("pid")]
        assert names == ["one_pid", "my_two_pid", "x" + hashlib.sha256("карты".encode()).hexdigest()[:8] + "_pid"]
        assert {tool["x-tool"] for tool in tools} == {1}
        pid = await text(client, "my_two_pid")
        assert "'gone' failed" in await text(client, "gone_pid")
    await ended(pid)
    left_out = [line.split("'")[1] for line in errors if line.startswith("Left out")]
    assert left_out == ["bad"]


async def test_over_http_no_child_outlives_a_killed_gateway(config):
    port = free_port()
    file = config(one=ENTRY, itself={"url": f"http://127.0.0.1:{port}/mcp"})
    command = [*CLI, "gateway", file, "--port", "{port}", "--max-connections", "2", "--no-auth"]
    with process_serving(*command, port=port, stdout=subprocess.DEVNULL) as process:
        async with Client(process.url + "/mcp", revision=SESSION, reconnect_timeout=0) as client:
            assert {tool.name.partition("_")[0] async for tool in client.iter_tools()} == {"one"}
            pid = await text(client, "one_stubborn")
            process.kill()
            await ended(pid)


async def test_a_file_that_starts_its_own_gateway_does_not_recur(config):
    command = [*CLI, "gateway", str(config()), "--stdio"]
    config(one=ENTRY, itself={"command": command[0], "args": command[1:]})
    errors = []
    async with Client(command, revision=SESSION, stderr=errors.append) as client:
        assert "'itself' failed" in await text(client, "itself_one_pid")
    assert any("starts a gateway for itself" in line for line in errors)


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.delenv("DUPLEX_MCP_TOKEN", raising=False)
    return tmp_path / "home"


def printed_entry(process):
    return json.loads(next(line for line in process.stdout if "mcpServers" in line))["mcpServers"]["gateway"]


async def test_a_token_is_required_kept_printed_and_found_by_the_client_commands(config, home):
    command = [*CLI, "gateway", config(one=ENTRY), "--port", "{port}"]
    with process_serving(*command, stdout=subprocess.PIPE, text=True) as process:
        entry, [file] = printed_entry(process), home.rglob("gateway-token")
        assert entry["headers"] == {"Authorization": f"Bearer {file.read_text().strip()}"}
        assert os.name != "posix" or file.stat().st_mode & 0o777 == 0o600
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            with pytest.raises(MCPError, match="401"):
                await Client(entry["url"], headers=headers).__aenter__()
        async with Client(entry["url"], headers=entry["headers"]) as client:
            assert await text(client, "one_count") == "1"
        assert cli("call", entry["url"].replace("127.0.0.1", "localhost"), "one_count").stdout.strip() == "2"
        assert own_gateway(f"http://127.0.0.1:{free_port()}/mcp") is None
    assert own_gateway(entry["url"]) is None  # another program may take the port
    assert f"Bearer {stored_token()}" == entry["headers"]["Authorization"]


def test_no_auth_is_refused_beyond_loopback(config):
    assert "only on a loopback" in error_of(cli("gateway", config(one=ENTRY), "--no-auth", "--host", "gateway.invalid"))


def test_a_file_that_cannot_be_used_is_one_line(config, tmp_path):
    assert "missing.json" in error_of(cli("gateway", tmp_path / "missing.json", "--port", "0"))
    assert "has no server that can be used" in error_of(cli("gateway", config(), "--stdio"))
