"""Signed-in users on five real upstreams and two workers, while the gateway's file is reloaded"""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import psutil

from duplex_mcp import Client, MCPError
from duplex_mcp.oauth import OAuth
from tests.gateway.gateways import UPSTREAMS, text
from tests.login.harness import KEYS, allow
from tests.login.providers import CREDENTIALS, OpenID
from tests.support import needs
from tests.support.redis import RedisServer
from tests.support.serving import CLI, free_port, process_serving
from tests.support.waiting import eventually
from tests.support.wire import SESSION, STATELESS

ROUNDS_BETWEEN_RELOADS = 2


def entries(folder, stack):
    """Servers on the TypeScript SDK, `mcp` 1.x, `mcp` 2 and FastMCP. Two of them get a process for each user."""

    def reference(name, *arguments):
        script = needs.NODE_PEERS / "node_modules/@modelcontextprotocol" / name / "dist/index.js"
        return {"command": str(needs.node()), "args": [str(script), *arguments]}

    def over_http(sdk, **options):
        command = [sys.executable, UPSTREAMS / "ledger.py", sdk, "{port}"]
        return {"url": stack.enter_context(process_serving(*command, **options)).url + "/mcp"}

    return {
        "everything": reference("server-everything") | {"allow": ["staff"]},
        "files": reference("server-filesystem", str(folder)) | {"stateful": False, "max_connections": 4},
        "old": over_http("mcp1", env=needs.mcp1()),
        "new": {"command": sys.executable, "args": [str(UPSTREAMS / "ledger.py"), "mcp"]},
        "fast": over_http("fastmcp"),
    }


class User:
    """Keeps notes on two upstreams, some by answering a question, and checks what the other three return."""

    def __init__(self, name, figures, folder):
        self.name, self.figures, self.folder = name, figures, folder
        self.notes = {"old": [], "new": []}
        self.rounds = self.list_changes = 0

    def answer(self, request):
        self.figures["questions"] += 1
        return {"text": request.message}

    async def expect(self, tool, arguments, expected):
        self.figures["calls"] += 1
        try:
            result = await text(self.client, tool, arguments)
        except MCPError as error:
            result = repr(error)
        if result != expected:
            self.figures["wrong or failed calls"] += 1
            print(f"{self.name}, {tool}: {result}", file=sys.stderr)

    async def round(self):
        note = f"{self.name}-{self.rounds}"
        for key, notes in self.notes.items():
            await self.expect(f"{key}_add", {"text": note}, f"added {note}")
            await self.expect(f"{key}_dictate", {"topic": f"{note}?"}, f"took {note}? on {note}?")
            notes += [note, f"{note}?"]
            await self.expect(f"{key}_show", {}, " ".join(sorted(notes)))
        await self.expect("everything_echo", {"message": note}, f"Echo: {note}")
        await self.expect("files_read_text_file", {"path": str(self.folder / "page.txt")}, "A page")
        await self.expect("fast_add", {"text": note}, f"added {note}")
        self.rounds += 1

    async def work(self, stop):
        while not stop.is_set():
            await self.round()

    async def count_changes(self, changes):
        async for _ in changes:
            self.list_changes += 1


def memory_of(process):
    """In MiB, with shared pages divided among those that share them."""

    def total(processes):
        return round(sum(each.memory_full_info().pss for each in processes) / 2**20)

    parent = psutil.Process(process.pid)
    workers = [each for each in parent.children() if "spawn_main" in " ".join(each.cmdline())]
    upstreams = [each for worker in workers for each in worker.children(recursive=True)]
    return {
        "MiB of the parent": total([parent]),
        "MiB of each worker": [total([each]) for each in workers],
        "upstream processes": len(upstreams),
        "MiB of upstream processes": total(upstreams),
    }


async def work_through_reloads(*, users, reloads):
    figures = Counter({"wrong or failed calls": 0})
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        (folder / "page.txt").write_text("A page")
        provider, redis = await stack.enter_async_context(OpenID()), stack.enter_context(RedisServer())
        people, port = [User(f"user{number}", figures, folder) for number in range(users)], free_port()
        file, log, url = folder / "gateway.json", folder / "log", f"http://127.0.0.1:{port}/mcp"
        listed, servers = {each.name: {"groups": ["staff"]} for each in people}, entries(folder, stack)
        login = {"issuer": provider.origin, "token_endpoint_auth_method": "client_secret_post", **CREDENTIALS}
        document = {"url": url, "secret_keys": KEYS, "audit": "audit.jsonl", "mcpServers": servers}
        document["auth"] = {"login": login, "users": listed}
        file.write_text(json.dumps(document))
        command = [*CLI, "gateway", file, "--port", port, "--workers", "2", "--backend", redis.url]
        output = stack.enter_context(log.open("w"))
        process = stack.enter_context(process_serving(*command, port=port, stdout=output, stderr=subprocess.STDOUT))
        stack.callback(process.wait)
        stack.callback(process.terminate)
        await eventually(lambda: "Serving" in log.read_text())

        for user, era in zip(people, itertools.cycle([SESSION, STATELESS])):
            provider.subject = user.name
            client = Client(url, revision=era, auth=OAuth(open_browser=allow), on_elicit=user.answer)
            user.client = await stack.enter_async_context(client)
            await user.round()
            changes = await stack.enter_async_context(user.client.watch(tools=True))
            stack.callback(asyncio.create_task(user.count_changes(changes)).cancel)

        stop = asyncio.Event()
        async with asyncio.TaskGroup() as working:
            for user in people:
                working.create_task(user.work(stop))
            for number in range(1, reloads + 1):
                before = [(user.rounds, user.list_changes) for user in people]
                # A user comes, an entry comes or goes, one entry's rules change, and another's source does.
                listed[f"newcomer{number}"] = {"groups": ["staff"]}
                servers.pop("second", None) or servers.update(second=servers["fast"])
                servers["new"]["tools"] = {"remove": {"name": f"remove{number}"}}
                servers["files"]["timeout"] = 100 + number
                file.write_text(json.dumps(document))
                process.send_signal(signal.SIGHUP)
                await eventually(lambda number=number: log.read_text().count("SIGHUP: reloaded") == number)
                figures["reloads"] += 1
                for user, (rounds, list_changes) in zip(people, before, strict=True):
                    await eventually(lambda user=user, rounds=rounds: user.rounds >= rounds + ROUNDS_BETWEEN_RELOADS)
                    figures["users not told of a reload"] += user.list_changes == list_changes
            stop.set()
        lines = [json.loads(line) for line in (folder / "audit.jsonl").read_text().splitlines()]
        figures["calls in the audit log"] = sum(line["event"] == "call" for line in lines)
        return {**figures, "users": users, **memory_of(process)}


def complaints(figures):
    found = [
        f"{figures[name]} {name}" for name in ("wrong or failed calls", "users not told of a reload") if figures[name]
    ]
    return found + ([] if figures["calls in the audit log"] == figures["calls"] else ["the audit log differs"])
