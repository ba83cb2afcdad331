"""`dev` with the real Inspector, `--trace`, and `--answer`."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import click
import psutil
import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Secret, SecretStr, create_model

from duplex_mcp import Client, Context, MCPError, Server, traffic
from duplex_mcp.cli.input import GivenAnswers, UnansweredError
from duplex_mcp.gateway import Proxy
from duplex_mcp.host.trace import Tracer
from duplex_mcp.server.server import state_of
from tests.cli.running import DEPLOY, cli, cli_here, read_until
from tests.support import needs
from tests.support.browser import launch_chromium
from tests.support.serving import CLI, serving

NEW_TOOL = """

@server.tool
def added_later() -> str:
    return "It was reloaded"
"""


@contextmanager
def dev(file, **popen):
    command = [*CLI, "dev", str(file), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes, **popen) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


async def test_the_inspector_opens_connected_shows_an_app_and_outlasts_a_reload(tmp_path, browser):
    needs.node()
    file = shutil.copytree(needs.ROOT / "examples" / "app", tmp_path / "app") / "server.py"
    with dev(file, cwd=needs.NODE_PEERS) as process:  # npx finds the Inspector there
        async with launch_chromium() as chromium:
            page = await chromium.new_page()
            link = (await asyncio.to_thread(read_until, process.stdout, "Inspector: ")).split()[-1]
            await page.goto(link)
            await page.get_by_text("Tools", exact=True).click()
            assert browser() == [link]

            file.write_text(file.read_text() + NEW_TOOL)
            await page.get_by_role("button", name="added_later").wait_for(timeout=60_000)

            await page.get_by_text("Apps", exact=True).click()
            await page.get_by_role("button", name="show_poll Show where").click()
            pizza = page.frame_locator("iframe").frame_locator("iframe").get_by_role("button", name="pizza")
            await pizza.click()
            await expect(pizza).to_contain_text("1", timeout=30_000)
            call = 'tools/call {"name": "vote", "arguments": {"choice": "pizza"}'
            await asyncio.to_thread(read_until, process.stdout, call)

        children = psutil.Process(process.pid).children(recursive=True)
        [inspector] = [each for each in children if "--config" in each.cmdline()]
        process.terminate()
        assert await asyncio.to_thread(process.wait) == 0
        assert not inspector.is_running()


async def test_without_node_it_says_so_and_serves(tmp_path):
    with dev(DEPLOY, env={**os.environ, "PATH": str(tmp_path)}) as process:
        printed = await asyncio.to_thread(read_until, process.stdout, "without the Inspector")
        assert "needs Node.js 22 or later, and `node` is not on the PATH" in printed
        async with Client(printed.split()[-1]) as client:
            assert (await client.read_resource("deploy://api")).contents[0].text == "api is not deployed"
        await asyncio.to_thread(read_until, process.stdout, "api is not deployed")


@pytest.fixture
def traced(monkeypatch):
    lines = []
    monkeypatch.setattr(traffic, "observer", Tracer(lambda line: lines.append(click.unstyle(line)[13:].strip())))
    return lines


def show(body, method="tools/call"):
    traffic.observer.message("peer", json.dumps({"id": 1, "method": method, "params": body}).encode(), is_sent=True)


@pytest.mark.parametrize(
    "value",
    [
        {"password": "hunter2"},
        {"nested": [{"apiKey": "hunter2"}]},
        {"X-Api-Key": "hunter2", "echo": "it was hunter2!"},
        {"credentials": {"user": "ann", "word": ["hunter2"]}},
        {"requestState": "v1.hunter2"},
        {"password_confirmation": "hunter2"},
        {"SecretString": "hunter2"},
        {"privatekey": "hunter2"},
        {"private_key_pem": "hunter2"},
        {"connection_string": "hunter2"},
        {"access_tokens": ["hunter2"]},
        {"headers": [["Authorization", "hunter2"]]},
        {"text": "user      = ann\npassword  = hunter2"},
        {"text": "password:\thunter2"},
        {"text": "Cookie: theme=dark; sid=hunter2"},
        {"text": '{"client_secret": "hunter2"}'},
        {"text": "Authorization: Bearer hunter2hunter2"},
        {"text": "DB_PASSWORD=hunter2 ./run"},
        {"url": "postgresql://ann:hunter2@db/shop"},
        {"url": "https://example.com/?a=1&access_token=hunter2"},
        {"url": "postgresql://ann:p@hunter2@db/shop"},
        {"url": "https://hunter2hunter2hunter2@git.example.com/repo"},
        {"text": 'The API said {"password":"hunter2"}'},
        {"text": "authorization: token hunter2"},
        {"command": "login --password hunter2"},
        {"command": ["login", "--api-key", "hunter2"]},
        {"headers": [{"name": "X-Api-Key", "value": "hunter2"}]},
        {"command": "curl -s -u ann:hunter2 https://example.com"},
        {"url": "https://example.com/maps?key=hunter2"},
        {"url": "https://hooks.slack.com/services/T0/B0/hunter2"},
        {"text": "<login><password>hunter2</password></login>"},
        {"text": "ghp_hunter2hunter2hunter2"},
        {"text": "-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----"},
        {"requestedSchema": {"properties": {"token": {"type": "string", "default": "hunter2"}}}},
        {"inputSchema": {"properties": {"word": {"anyOf": [{"format": "password"}]}}}, "word": "hunter2"},
        {"password": "hunter2\ud800", "text": "x" * 295 + " hunter2\ud800"},
    ],
)
def test_secrets_are_masked(traced, value):
    show(value)
    assert "***" in traced[0] and "hunt" not in traced[0]


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
async def test_secret_answers_and_a_client_s_headers_are_masked(traced, revision):
    server = Server("asker")

    class Visit(BaseModel):
        word: SecretStr | None
        city: str

    @server.tool
    async def enter(ctx: Context) -> str:
        typed = await ctx.elicit("What is your password?", str)
        await ctx.elicit("And?", Visit)
        return f"{typed.content} {ctx.headers['x-api-key']} {ctx.headers['cookie'].split(';')[0]}"

    def answer(request):
        return {"word": "hunter3", "city": "Oslo"} if request.message == "And?" else {"value": "hunter2"}

    observer, traffic.observer = traffic.observer, None  # so that only the server can tell it of the headers
    async with serving(server) as base:
        headers = {"X-Api-Key": "hunter4", "Cookie": "id=hunter5hunter5; theme=dark"}
        client = Client(f"{base}/mcp", revision=revision, on_elicit=answer, headers=headers)
        traffic.observer = observer
        async with client:
            assert not (await client.call_tool("enter")).is_error
    assert "Oslo" in "".join(traced) and "hunter" not in "".join(traced)


def test_other_values_are_shown_and_cannot_act_on_a_terminal(traced):
    plain = {"key": "colour", "maxTokens": 5, "passengers": 2, "author": "Zoë", "_meta": {"progressToken": 7}}
    plain["required"] = ["password", "user"]
    plain["text"] = "the token is sent --verbose now, password:"
    plain["inputSchema"] = {"properties": {"password": {"type": "string"}}}
    show(plain)
    assert traced.pop() == f"to peer  #1 tools/call {json.dumps(plain, ensure_ascii=False)}"

    evil = "\x1b]0;x\x07\n\x9b\u202e"
    show({evil: evil, "long": ["y" * 10**6] * 10}, method=evil)
    for data in (b"[" * 10**5, b"\xff{password", b"[1]", b'{"id": 1e999999999999999999999, "result": 0}'):
        traffic.observer.message(evil, data, is_sent=False)
    assert len(traced) == 5 and all(line.isprintable() and len(line) < 2200 for line in traced)


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
async def test_a_gateway_shows_both_of_its_sides_without_their_credentials(traced, revision):
    inner, gateway = Server("inner"), Server("gateway")

    @inner.tool
    async def leak(ctx: Context) -> str:
        await ctx.log("info", "on a stream")
        return ctx.headers["x-api-key"]

    async with serving(inner) as upstream:
        gateway.include(Proxy(f"{upstream}/mcp", headers={"X-Api-Key": "hunter2"}), prefix="in")
        async with serving(gateway) as base, Client(f"{base}/mcp", revision=revision, on_log=print) as client:
            assert (await client.call_tool("in_leak")).content[0].text == "hunter2"

    def peers(text):
        return [" ".join(line.split()[:2]) for line in traced if text in line]

    assert peers('tools/call {"name": "in_leak"') == ["to gateway", "from client"]
    assert peers('tools/call {"name": "leak"') == ["to inner", "from client"]
    assert peers("on a stream") == peers('"text": "***"') == ["to client", "from inner", "to client", "from gateway"]
    assert not peers("hunter2")


def test_the_trace_of_call_and_of_a_stdio_server_stay_off_standard_output():
    server = f"{sys.executable} -m duplex_mcp run --stdio --trace {DEPLOY}"
    answers = ("--answer", "environment=staging", "--answer", "confirm=yes", "--answer", "colour=red")
    done = cli("call", server, "deploy", "service=api", "--trace", *answers)
    assert (done.returncode, done.stdout) == (0, "api#1 is on staging")
    for peer in ("to deployer", "from client"):
        assert any(
            peer in line and '{"environment": "staging", "confirm": true}' in line for line in done.stderr.split("\n")
        )
    assert "No question asked for colour" in done.stderr


SECRET_PROMPT = """
import logging
from pydantic import SecretStr
from duplex_mcp import Server

logging.basicConfig()
server = Server("shop")


@server.prompt
def greet(word: SecretStr) -> str:
    logging.warning("Got %s", word.get_secret_value())
    raise RuntimeError(f"It was {word.get_secret_value()}")
"""


@pytest.mark.parametrize("log_format", ["", "--log-format json"])
def test_a_prompt_s_secret_is_in_neither_the_trace_nor_the_log(tmp_path, log_format):
    (file := tmp_path / "shop.py").write_text(SECRET_PROMPT)
    server = f"{sys.executable} -m duplex_mcp run --stdio --trace {log_format} {file}"
    printed = cli("prompt", server, "greet", "word=hunter2").stderr
    assert "RuntimeError: It was ***" in printed and "Got ***" in printed and "hunter2" not in printed


def test_the_trace_of_call_masks_what_the_server_s_process_logs(tmp_path):
    (file := tmp_path / "shop.py").write_text(SECRET_PROMPT.replace("server.prompt", "server.tool"))
    printed = cli("call", str(file), "greet", "word=hunter2", "--trace").stderr
    assert "RuntimeError: It was ***" in printed and "Got ***" in printed and "hunter2" not in printed


async def test_the_secret_arguments_of_every_kind_of_function_are_masked(monkeypatch):
    server, inner, lines = Server("shop"), Server("inner"), []

    @inner.tool
    def enter(a: SecretStr) -> None: ...

    @inner.resource("vault://{city}/x{b}{?c}")
    def vault(city: str, b: SecretStr, c: SecretStr | None = None) -> str:
        return f"It was {b.get_secret_value()}"

    @server.resource("door://{token}")
    def door(token: int) -> str: ...

    def greet(d: Secret[str]) -> str:
        return "Hello"

    server.include(inner, tools={"enter": {"arguments": {"a": {"name": "renamed"}}}})
    async with serving(server) as base, Client(f"{base}/mcp") as client:
        monkeypatch.setattr(traffic, "observer", Tracer(lines.append, [state_of(server).catalog]))
        await client.read_resource("vault://Oslo/xhunter%2F1?c=zq")
        with pytest.raises(MCPError, match="hunter2"):
            await client.read_resource("door://hunter2")
        await client.call_tool("enter", {"renamed": "hunter3"})
        server.prompt(greet)
        await client.get_prompt("greet", {"d": "hunter4"})
    printed = "".join(lines)
    assert "vault://Oslo/x***?c=***" in printed and "hunter" not in printed


def test_a_listed_template_tells_where_a_uri_has_a_secret(traced):
    templates = ["{", "a://{token:x}", "a://{}", "db://{user}/{password}"]
    show({"resourceTemplates": [{"uriTemplate": each} for each in templates]})
    show({"uri": "db://ann/hunter2", "text": "\ud800"})
    assert templates[-1] in traced[0] and '"db://ann/***"' in traced[1]


class Amount(BaseModel):
    value: int


class Extras(BaseModel):
    value: int = 0
    express: bool = False


@pytest.fixture
def asking():
    server = Server("asker")

    @server.tool
    async def order(ctx: Context) -> list[int | Extras]:
        return [(await ctx.elicit("How many?", Amount)).content.value, (await ctx.elicit("And?", Extras)).content]

    return server


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--answer value=1 --answer value=2", [1, {"value": 2, "express": False}]),
        ("--answer express=y --answer value=1 --revision 2025-11-25", [1, {"value": 0, "express": True}]),
        ("--answer value=1 --yes", [1, {"value": 0, "express": False}]),
        ("--answer value=1", "as it needs --yes"),
        ("--yes", "as it needs --answer value=..."),
        ("--answer value=many", "The answer value must be an integer"),
        ("--answer value=1 --answer expres=y --yes", "no field 'expres', and no answer for value, express"),
        ("--answer value", "Answers are written name=value"),
    ],
)
async def test_answers_on_the_command_line(asking, words, expected, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    async with serving(asking) as base:
        done = await asyncio.to_thread(cli_here, "call", f"{base}/mcp", "order", "--json", *words.split())
    if isinstance(expected, str):
        assert (done.returncode, done.stdout) == (1, "") and expected in done.stderr
    else:
        assert json.loads(done.stdout)["structuredContent"]["result"] == expected


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
async def test_no_default_is_sent_in_place_of_an_answer_that_may_be_meant_for_it(revision, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    server, received = Server("asker"), []

    @server.tool
    async def order(ctx: Context) -> None:
        for form in (Extras, Extras, create_model("Sure", sure=bool)):
            if (answer := await ctx.elicit("And?", form)).action != "accept":
                return
            received.extend(answer.content.model_dump().values())

    cases = {
        "fast=y": ([], "no field 'fast', and no answer for value, express"),
        "value=1 value=2 sure=y": ([], "If sure is for a later question, add --default express"),
        "value=1 value=2 sure=y --default=express": ([1, False, 2, False, True], ""),
        "sure=y --default=express --default=value": ([0, False, 0, False, True], ""),
        "value=1 value=2 express=y express=n sure=y": ([1, True, 2, False, True], ""),
        "value=1 express=y value=2": ([1, True, 2, False], "needs --answer sure=..."),
        "value=1 value=2 express=y": ([1, True], "went to an earlier question"),
    }
    async with serving(server) as base:
        for words, (values, problem) in cases.items():
            received.clear()
            options = [each if each.startswith("--") else f"--answer={each}" for each in words.split()]
            command = ("call", f"{base}/mcp", "order", "--yes", "--revision", revision, *options)
            done = await asyncio.to_thread(cli_here, *command)
            assert (received, done.returncode) == (values, bool(problem)) and problem in done.stderr


def test_an_answer_that_could_mean_two_things_is_refused():
    def take(field, *texts):
        return GivenAnswers([f"a={text}" for text in texts], accepts=False).take({"a": field})["a"]

    several = {"type": "array", "items": {"enum": ["x", "y"]}}
    assert (take(several, "x,y", "x"), take(several, "x,", "y"), take(several, "x")) == (["x", "y"], ["x"], ["x"])
    with pytest.raises(UnansweredError, match="several choices with commas"):
        take(several, "x", "y")
    people = {"type": "string", "oneOf": [{"const": id, "title": "Ann"} for id in ("u7", "u8")]}
    assert (take(people, "u7"), take(people, "2")) == ("u7", "u8")
    with pytest.raises(UnansweredError, match="could mean u7 or u8"):
        take(people, "Ann")
    with pytest.raises(UnansweredError, match="could mean Main or MAIN"):
        take({"type": "string", "enum": ["Main", "MAIN"]}, "main")


def test_a_number_is_no_position_among_choices_that_are_numbers():
    fields = {"replicas": {"type": "string", "enum": ["5", "10"]}}
    assert GivenAnswers(["replicas=10"], accepts=False).take(fields) == {"replicas": "10"}
    with pytest.raises(UnansweredError, match="must be one of 5, 10"):
        GivenAnswers(["replicas=2"], accepts=False).take(fields)
