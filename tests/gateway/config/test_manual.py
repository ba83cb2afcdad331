"""The example, and the files and commands that the manual shows."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from duplex_mcp import Client
from duplex_mcp.gateway.config.builder import build
from duplex_mcp.gateway.config.reader import read_gateway_file
from tests.cli.running import cli_here
from tests.gateway.gateways import text
from tests.support.needs import ROOT
from tests.support.serving import CLI, process_serving, serving

EXAMPLE = ROOT / "examples" / "gateway"
SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs" / "gateway.schema.json").read_text()))


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("ANN_TOKEN", "BOB_TOKEN", "CRM_TOKEN", "JOB_TOKEN", "LOGIN_SECRET", "GATEWAY_KEY"):
        monkeypatch.setenv(name, f"the-value-of-{name}")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


async def test_the_example_gives_each_user_what_its_file_says(monkeypatch, tmp_path, stack):
    requests, questions = [], []

    async def crm(request):
        requests.append((request.method, request.path, request.headers["Authorization"]))
        return web.json_response({"name": "Ada"})

    def decline(request):
        questions.append(request.message)
        return {"action": "decline"}

    monkeypatch.setenv("CRM_URL", str((await stack.enter_async_context(RawTestServer(crm))).make_url("/")))
    monkeypatch.setenv("AUDIT_LOG", str(tmp_path / "audit.jsonl"))
    SCHEMA.validate(yaml.safe_load((EXAMPLE / "gateway.yaml").read_text()))
    url = await stack.enter_async_context(serving(build(read_gateway_file(EXAMPLE / "gateway.yaml")).server)) + "/mcp"
    # The lock was written in the stateless era, and must hold in a session too.
    async with Client(url, auth="the-value-of-BOB_TOKEN", revision="2025-06-18", on_elicit=decline) as bob:
        names = [tool.name async for tool in bob.iter_tools()]
        assert names == ["orders_find", "crm_get_customer", "crm_delete_customer"]
        assert (await bob.call_tool("orders_find", {"status": "open"})).structured_content == {"result": [1]}
        assert "Ada" in await text(bob, "crm_get_customer", {"id": 7})
        assert (await bob.call_tool("crm_delete_customer", {"id": 7})).is_error
        assert [skill.name async for skill in bob.iter_skills()] == ["order-questions"]
    assert (requests, len(questions)) == ([("GET", "/customers/7", "Bearer the-value-of-CRM_TOKEN")], 1)
    audit = (tmp_path / "audit.jsonl").read_text()
    assert "crm_delete_customer" in audit and "bob" in audit and "the-value-of" not in audit


def test_the_walk_from_nothing_to_a_deployed_gateway(tmp_path, monkeypatch, redis):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE / "orders.py", tmp_path)
    file, document, later = tmp_path / "gateway.yaml", {}, []
    for language, block in blocks("team-gateway.md"):
        if language == "yaml" and "login" not in block:
            document |= yaml.safe_load(block)
            file.write_text(yaml.safe_dump(document, sort_keys=False))
            SCHEMA.validate(document)
        elif language == "yaml":
            Path("login.yaml").write_text(yaml.safe_dump(document | yaml.safe_load(block)))
            assert "if their claim `groups` has staff" in cli_here("gateway", "login.yaml", "--check").stdout
        elif language == "ini":
            deployed = shlex.split(re.search("ExecStart=(.*)", block)[1].replace("redis://127.0.0.1:6379", redis.url))
        for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            if "http://" in command:
                later.append(command)
            elif command.startswith("duplex-mcp"):
                done = cli_here(*shlex.split(command)[1:])
                shown, output = (re.sub("id '[0-9a-f]{32}'", "id of a random token", x) for x in (done.stdout, output))
                assert (done.returncode, shown) == (0, output), done.stderr
            else:
                subprocess.run(command, shell=True, check=True)

    with process_serving(*CLI, "gateway", file, *deployed[3:], "--port", "{port}", stdout=subprocess.PIPE) as gateway:
        [call], token = later, Path("secrets/bob").read_text().strip()
        call = call.replace("http://127.0.0.1:8000", gateway.url).replace("$(cat secrets/bob)", token)
        assert "2" in cli_here(*shlex.split(call)[1:]).stdout
        gateway.terminate()
        assert token.encode() not in gateway.stdout.read()
    assert "orders_find" in Path("audit.jsonl").read_text()


def test_each_file_in_the_reference_passes_the_check(write, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    files = [block for language, block in blocks("gateway-file.md") if language == "yaml"]
    assert len(files) > 3
    for block in files:
        SCHEMA.validate(yaml.safe_load(block))
        done = cli_here("gateway", write(block), "--check")
        assert (done.returncode, done.stderr) == (0, "")
