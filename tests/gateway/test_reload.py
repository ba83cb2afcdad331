"""A changed file, applied to a gateway that goes on serving."""

import asyncio
import json
import os
import pty
import signal
import sys
from contextlib import AsyncExitStack, contextmanager

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from duplex_mcp import Client, Context, MCPError, Server
from duplex_mcp.client import Change
from tests.gateway.gateways import BARE, SESSION, STATELESS, ended, text
from tests.operations.test_monitoring import OPERATOR, fetch
from tests.support.needs import ROOT
from tests.support.serving import CLI, process_serving, serving
from tests.support.waiting import eventually

ENTRY = {"command": BARE[0], "args": BARE[1:]}
USERS = {name: {"token": f"{name}-0123456789abcdef0123456789", "groups": ["data"]} for name in ("ann", "bob", "cy")}
CRM = ROOT / "examples" / "gateway" / "crm.yaml"
LOST = "entry in the gateway's file has changed"


class Running:
    """The command, its file and its log."""

    def __init__(self, folder, servers, **keys):
        self.file, self.log = folder / "gateway.json", folder / "log"
        self.document = {"auth": {"users": dict(USERS)}, "mcpServers": servers, **keys}
        self.servers, self.users = servers, self.document["auth"]["users"]
        self.file.write_text(json.dumps(self.document))

    @contextmanager
    def serving(self, *options):
        command = [*CLI, "gateway", self.file, "--port", "{port}", *options]
        self.is_watched = "--reload" in options
        with self.log.open("w") as log, process_serving(*command, stdout=log, stderr=log) as self.process:
            try:
                yield self
            finally:
                self.process.terminate()
                self.process.wait()
        assert "Traceback" not in self.log.read_text()

    def client(self, user, revision=STATELESS, **options):
        return Client(self.process.url + "/mcp", auth=USERS[user]["token"], revision=revision, **options)

    async def reload(self, content=None):
        """Save the file, and return what the gateway says of it."""

        def reports():
            return [line for line in self.log.read_text().splitlines() if "reloaded" in line]

        before = len(reports())
        self.file.write_text(content or json.dumps(self.document))
        if not self.is_watched:
            self.process.send_signal(signal.SIGHUP)
        await eventually(lambda: len(reports()) > before)
        return reports()[-1]


class Waiting:
    """A call that waits for its user's answer."""

    def __init__(self):
        self.asked, self.answer = asyncio.Event(), asyncio.Event()

    async def on_elicit(self, request):
        self.asked.set()
        await self.answer.wait()
        return {}

    async def begin(self, client, tool):
        self.call = asyncio.create_task(text(client, tool, {"who": "you"}))
        await self.asked.wait()


async def prefixes(client):
    return {tool.name.partition("_")[0] async for tool in client.iter_tools()}


@pytest.mark.parametrize("workers", [1, 2])
async def test_only_what_has_changed_is_disturbed(tmp_path, redis, workers):
    gateway = Running(tmp_path, {"kept": ENTRY, "changed": ENTRY, "removed": ENTRY})
    with gateway.serving(*(["--workers", "2", "--backend", redis.url] if workers == 2 else [])):
        waiting = Waiting()
        async with (
            gateway.client("ann", SESSION, on_elicit=waiting.on_elicit) as ann,
            gateway.client("bob") as bob,
            ann.watch(tools=True) as anns_changes,
            bob.watch(tools=True) as bobs_changes,
        ):
            for client in (ann, bob):
                assert [await text(client, f"{key}_count") for key in gateway.servers] == ["1", "1", "1"]
            old = [await text(ann, "changed_pid"), await text(bob, "changed_pid"), await text(bob, "removed_pid")]
            await waiting.begin(ann, "changed_ask")

            gateway.servers |= {"changed": {**ENTRY, "env": {"A": "b"}}, "added": ENTRY}
            gateway.servers["kept"] = {**ENTRY, "allow": ["data"], "tools": {"pid": {"name": "process"}}}
            del gateway.servers["removed"]
            assert await gateway.reload() == "SIGHUP: reloaded gateway.json"

            waiting.answer.set()
            assert await waiting.call == "accept"
            for client, changes in ((ann, anns_changes), (bob, bobs_changes)):
                assert await anext(changes) == Change("tools")
                assert await prefixes(client) == {"kept", "changed", "added"}
                assert await text(client, "kept_count") == "2"
                assert (await text(client, "kept_process")).isdigit()
                assert LOST in await text(client, "changed_count")
                assert await text(client, "changed_count") == "1"
                assert await text(client, "added_count") == "1"
            for pid in old:
                await ended(pid)

            gateway.servers["removed"] = ENTRY
            await gateway.reload()
            assert LOST in await text(bob, "removed_count")
            assert [await text(bob, f"{key}_count") for key in gateway.servers] == ["3", "2", "2", "1"]

            if workers == 2:  # a worker that starts now serves the last good file
                assert "was not reloaded" in await gateway.reload("{")
                for child in psutil.Process(gateway.process.pid).children():
                    if "spawn_main" in " ".join(child.cmdline()):
                        child.kill()
                await eventually(lambda: gateway.log.read_text().count("starting another") == 2)
                async with gateway.client("cy") as cy:
                    assert await prefixes(cy) == set(gateway.servers)


@pytest.mark.parametrize("way", ["group", "allow", "tool", "entry", "user", "token"])
async def test_withdrawn_rights_end_a_running_call(ruled, way):
    gateway, era = ruled, SESSION if way in ("group", "tool", "user") else STATELESS
    gateway.users.update(USERS)
    gateway.servers["one"] = {**ENTRY, "allow": ["data"]} if way == "group" else ENTRY
    await gateway.reload()
    anns, bobs = Waiting(), Waiting()
    async with AsyncExitStack() as stack:
        ann = await stack.enter_async_context(gateway.client("ann", era, on_elicit=anns.on_elicit))
        bob = await stack.enter_async_context(gateway.client("bob", era, on_elicit=bobs.on_elicit))
        await text(ann, "one_pid")  # this may be told of state that an earlier test lost
        await anns.begin(ann, "one_ask")
        await bobs.begin(bob, "other_ask")
        stopped = gateway.log.read_text().count("was stopped")
        match way:
            case "group":
                gateway.users["ann"] = {**USERS["ann"], "groups": []}
            case "allow":
                gateway.servers["one"] = {**ENTRY, "allow": ["bob"]}
            case "tool":
                gateway.servers["one"] = {**ENTRY, "tools": {"ask": {"enabled": False}}}
            case "entry":
                del gateway.servers["one"]
            case "user":
                del gateway.users["ann"]
            case "token":
                gateway.users["ann"] = {"token": "another-0123456789abcdef0123456789"}
        await gateway.reload()
        assert gateway.log.read_text().count("was stopped") == stopped + 1
        anns.answer.set()
        bobs.answer.set()
        with pytest.raises(MCPError):
            await anns.call
        with pytest.raises(MCPError):
            await text(ann, "one_ask", {"who": "you"})
        assert await bobs.call == "accept"


@pytest.fixture(scope="module")
def ruled(tmp_path_factory):
    with Running(tmp_path_factory.mktemp("ruled"), {"one": ENTRY, "other": ENTRY}).serving() as gateway:
        yield gateway


@pytest.mark.parametrize("way", ["direct", "call_tool", "run_code"])
async def test_a_confirmation_does_not_outlive_what_it_was_for(ruled, way, era):
    def entry(tenant, other="a", **keys):
        rules = {"pid": {"confirm": True, "arguments": {"tenant": {"value": tenant}}}}
        return {
            **ENTRY,
            "stateful": False,
            **keys,
            "tools": rules | {"count": {"arguments": {"tenant": {"value": other}}}},
        }

    async def outcome(change):
        waiting = Waiting()
        async with ruled.client("cy", era, on_elicit=waiting.on_elicit) as cy:
            call = asyncio.create_task(text(cy, *request))
            await waiting.asked.wait()
            ruled.servers["asks"] = change
            await ruled.reload()
            waiting.answer.set()
            try:
                return await call
            except MCPError as error:
                return error.message

    request = {
        "direct": ("asks_pid", {}),
        "call_tool": ("call_tool", {"name": "asks_pid", "arguments": {}}),
        "run_code": ("run_code", {"code": "await asks_pid()"}),
    }[way]
    ruled.servers["asks"] = entry("ours")
    ruled.document |= {"search": way == "call_tool", "code": way == "run_code"}
    await ruled.reload()
    try:
        assert "not run" not in await outcome(entry("ours", other="b"))
        assert "before it was confirmed, so it was not run" in await outcome(entry("theirs"))
        assert "before it was confirmed, so it was not run" in await outcome(entry("theirs", env={"A": "b"}))
    finally:
        del ruled.servers["asks"], ruled.document["search"], ruled.document["code"]


async def test_a_document_that_cannot_be_read_costs_only_its_own_tools(tmp_path):
    is_up, secret = False, "the-secret-in-the-path"

    async def document(request):
        return web.FileResponse(CRM) if is_up and "crm" in request.path else web.Response(status=503, text=request.path)

    (tmp_path / "invalid.json").write_text("{}")
    async with RawTestServer(document) as site:
        remote = {"openapi": str(site.make_url(f"/{secret}/crm.yaml")), "base_url": str(site.make_url("/"))}
        url = str(site.make_url(f"/{secret}/mcp"))  # the key in a server's URL stays out of the log too
        down = {"url": url, "reconnect_timeout": 0}
        servers = {"one": ENTRY, "down": down, "login": {**down, "login": True}}
        gateway = Running(tmp_path, {**servers, "invalid": {"openapi": "invalid.json"}, "remote": remote})
        async with AsyncExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, gateway.serving())  # it asks this loop for the document
            ann = await stack.enter_async_context(gateway.client("ann"))
            changes = await stack.enter_async_context(ann.watch(tools=True))
            assert await prefixes(ann) == {"one", "login"}
            with pytest.raises(MCPError, match="cannot begin"):
                await ann.call_tool("login_sign_in")
            with pytest.raises(MCPError, match="The document of 'remote' cannot be read"):
                await ann.call_tool("remote_get_customer", {"id": 1})
            is_up = True
            await anext(changes)
            assert await prefixes(ann) == {"one", "login", "remote"}

            gateway.servers["remote"] = {**remote, "prefix": "crm"}
            assert await gateway.reload() == "SIGHUP: reloaded gateway.json"
            gateway.servers["again"] = {**remote, "openapi": str(CRM), "prefix": "crm"}
            assert "was not reloaded: Both" in await gateway.reload()
    log = gateway.log.read_text()
    assert [log.count(f"can be read: Server '{key}'") > 0 for key in ("invalid", "remote")] == [True, True]
    assert secret not in log


async def test_a_rule_in_the_file_may_name_an_operation_as_its_document_does(tmp_path):
    paths = {f"/{name}": {"get": {"operationId": f"pets.{name}", "responses": {}}} for name in ("list", "wipe")}
    (tmp_path / "pets.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    entry = {"openapi": "pets.json", "base_url": "http://127.0.0.1:9", "tools": {"pets.wipe": {"allow": ["ann"]}}}
    gateway = Running(tmp_path, {"api": entry})
    with gateway.serving():
        for user, expected in {"ann": ["api_pets_list", "api_pets_wipe"], "bob": ["api_pets_list"]}.items():
            async with gateway.client(user) as client:
                assert [tool.name async for tool in client.iter_tools()] == expected


async def test_the_status_has_the_openapi_entries_that_a_caller_may_use(tmp_path):
    code, secret = 200, "the-secret-in-the-path"

    async def api(request):
        if code is None:
            request.transport.abort()
        return web.json_response({"path": request.path}, status=code or 200)

    async def statuses(token):
        status, body = await fetch(f"{gateway.process.url}/status", token)
        assert status == 200
        return {each.pop("name"): ": ".join(each.values()) for each in body["upstreams"]}

    async with RawTestServer(api) as site:
        crm = {"openapi": str(CRM), "base_url": str(site.make_url(f"/{secret}"))}
        unread = {**crm, "openapi": str(site.make_url(f"/{secret}/api.json"))}
        by_tool = {"tools": {"*": {"allow": ["ann"]}}}
        servers = {"crm": crm, "anns": {**crm, "allow": ["ann"]}, "by_tool": crm | by_tool, "unread": unread}
        servers |= {"anns_unread": {**unread, "allow": ["ann"]}, "unread_by_tool": unread | by_tool}
        gateway = Running(tmp_path, servers, metrics={"token": OPERATOR})
        async with AsyncExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, gateway.serving())  # it asks this loop for the document
            every = {key: "down: Its document cannot be read" if "unread" in key else "unknown" for key in servers}
            assert await statuses(OPERATOR) == await statuses(USERS["ann"]["token"]) == every
            assert await statuses(USERS["bob"]["token"]) == {key: every[key] for key in ("crm", "unread")}

            bob = await stack.enter_async_context(gateway.client("bob"))
            outcomes = {
                503: "down: It answered HTTP 503",
                None: "down: Its last call got no usable response",
                404: "up",
            }
            for code in outcomes:
                await bob.call_tool("crm_get_customer", {"id": 1})
                assert (await statuses(OPERATOR))["crm"] == outcomes[code]

            gateway.document["mcpServers"] = {"crm": crm, "new": crm}
            assert await gateway.reload() == "SIGHUP: reloaded gateway.json"
            await bob.call_tool("new_get_customer", {"id": 1})
            assert await statuses(OPERATOR) == await statuses(USERS["bob"]["token"]) == {"crm": "up", "new": "up"}


async def test_the_log_level_changes_with_the_file(ruled):
    async with ruled.client("cy") as cy:
        for level, count in (("error", 0), ("warning", 1)):
            ruled.document["log"] = {"level": level}
            ruled.servers["other"] = {**ENTRY, "tools": {f"absent_{level}": {"confirm": True}}}
            assert await ruled.reload() == "SIGHUP: reloaded gateway.json"
            await prefixes(cy)
            assert ruled.log.read_text().count(f"'absent_{level}' matches no tool") == count


async def test_a_mistake_leaves_the_last_good_file_serving(tmp_path):
    (tmp_path / "api.json").write_text("{}")
    (tmp_path / "token").write_text(USERS["ann"]["token"])
    gateway = Running(tmp_path, {"one": ENTRY})
    gateway.users["ann"] = {"token": "${file:token}"}
    mistakes = [
        ('{"mcpServers": {', "gateway.json"),
        ({"mcpServers": {"one": {**ENTRY, "alow": []}}}, "alow"),
        ({"mcpServers": {"one": {}, "two": ENTRY}}, "'one'"),
        ({"mcpServers": {"one": ENTRY, "api": {"openapi": "api.json"}}}, "api.json"),
        ({"url": "https://example.com/mcp"}, "`url` needs a restart"),
        (json.dumps({"mcpServers": {"one": ENTRY}}), "`auth` needs a restart"),
    ]
    with gateway.serving("--reload"):
        async with gateway.client("ann") as ann:
            for count, (mistake, cause) in enumerate(mistakes, 1):
                report = await gateway.reload(
                    mistake if type(mistake) is str else json.dumps(gateway.document | mistake)
                )
                assert "was not reloaded" in report and cause in report.partition("was not reloaded")[2]
                assert await text(ann, "one_count") == str(count)
            await gateway.reload()
            (tmp_path / "token").write_text(USERS["ann"]["token"] + "2")
            await eventually(lambda: "token changed: reloaded" in gateway.log.read_text())
            with pytest.raises(MCPError, match="401"):
                await text(ann, "one_count")


async def test_a_subscription_follows_an_entry_that_is_changed(tmp_path, era):
    upstream = Server("upstream")

    @upstream.resource("app://news")
    def news() -> str:
        return "none"

    @upstream.tool
    async def header(ctx: Context) -> str:
        await upstream.notifier.resource_updated("app://news")
        return ctx.headers["x-key"]

    async with serving(upstream) as base:
        gateway = Running(tmp_path, {"up": {"url": base + "/mcp", "headers": {"X-Key": "old"}}})
        with gateway.serving():
            async with gateway.client("ann", era) as ann, ann.watch(resources=["app://news"]) as changes:
                gateway.servers["up"]["headers"]["X-Key"] = "new"
                await gateway.reload()
                assert await anext(changes) == Change("resource", "app://news")  # it may have missed one
                assert await text(ann, "up_header") == "new"
                assert await anext(changes) == Change("resource", "app://news")


async def test_search_and_the_audit_log_come_and_go(ruled):
    async def names():
        return {tool.name async for tool in cy.iter_tools()}

    logs = [ruled.file.with_name(name) for name in ("first.jsonl", "second.jsonl")]
    async with ruled.client("cy") as cy:
        ruled.document |= {"search": True, "audit": logs[0].name}
        await ruled.reload()
        assert await names() == {"search_tools", "call_tool"}
        assert await text(cy, "call_tool", {"name": "other_count", "arguments": {}}) == "1"
        ruled.document |= {"search": False, "audit": logs[1].name}
        await ruled.reload()
        assert "other_count" in await names() and "call_tool" not in await names()
        assert await text(cy, "other_count") == "2"
        del ruled.document["audit"]
        await ruled.reload()
        assert await text(cy, "other_count") == "3"
    assert [each.read_text().count('"other_count"') for each in logs] == [1, 1]


async def test_on_stdio(tmp_path):
    file, said = tmp_path / "mcp.json", []
    file.write_text(json.dumps({"mcpServers": {"one": ENTRY}}))
    async with (
        Client([*CLI, "gateway", file, "--stdio"], stderr=said.append) as client,
        client.watch(tools=True) as changes,
    ):
        process = psutil.Process(int(await text(client, "one_pid")))
        file.write_text(json.dumps({"mcpServers": {"one": ENTRY, "two": ENTRY}}))
        gateway = next(each for each in process.parents() if "gateway" in each.cmdline())
        # The system may give a signal to any thread. On Linux, a thread's id chooses one that is not the loop's.
        os.kill(gateway.threads()[1].id if sys.platform == "linux" else gateway.pid, signal.SIGHUP)
        await anext(changes)
        assert await prefixes(client) == {"one", "two"}
        assert await text(client, "one_pid") == str(process.pid)


def test_closing_its_terminal_still_stops_it(tmp_path):
    gateway, (ours, theirs) = Running(tmp_path, {"one": ENTRY}), pty.openpty()
    # Under nohup the gateway would inherit an ignored SIGHUP, and rightly outlive its terminal.
    setup = "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); os.login_tty(0)"
    in_terminal = [sys.executable, "-c", f"{setup}; os.execv(sys.argv[1], sys.argv[1:])"]
    with process_serving(*in_terminal, *CLI, "gateway", gateway.file, "--port", "{port}", stdin=theirs) as process:
        os.close(theirs)
        os.close(ours)
        assert process.wait() != -signal.SIGHUP


async def test_run_takes_new_code_in_new_workers(tmp_path, redis):
    file, log = tmp_path / "app.py", tmp_path / "log"
    code = "from duplex_mcp import Server\nserver = Server('s')\n@server.tool\ndef which() -> str:\n    return %r\n"
    file.write_text(code % "old")
    command = [*CLI, "run", file, "--port", "{port}", "--workers", "2", "--backend", redis.url]
    with log.open("w") as errors, process_serving(*command, stderr=errors, stdout=errors) as process:
        await eventually(lambda: "Serving" in log.read_text())
        async with Client(process.url + "/mcp") as client:
            for content, report, result in [("(", "old ones go on", "old"), (code % "newer", "new workers", "newer")]:
                file.write_text(content)
                process.send_signal(signal.SIGHUP)
                await eventually(lambda report=report: report in log.read_text())
                assert await text(client, "which") == result
        process.terminate()
        process.wait()
