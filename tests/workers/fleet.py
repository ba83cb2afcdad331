"""Worker processes on loopback ports, and clients that move between them."""

import asyncio
import json
import os
import secrets
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from tests.support.serving import CLI, free_port, process_serving
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import SESSION, SESSION_REVISIONS, STATELESS, text_of

# With its default of 5 s, uvicorn may close an idle connection just as a client sends on it.
UVICORN = [sys.executable, "-m", "uvicorn", "--timeout-keep-alive", "75"]

HOSTS = {
    "run": [*CLI, "run", "tests/workers/app.py:server"],
    "uvicorn": [*UVICORN, "tests.workers.app:plugged"],
    "uvicorn-router": [*UVICORN, "tests.workers.app:routed"],
    "granian": [sys.executable, "-m", "granian", "--interface", "asgi", "tests.workers.app:plugged"],
    "granian-router": [sys.executable, "-m", "granian", "--interface", "asgi", "tests.workers.app:routed"],
}

# Path and revision
WAYS = [("/mcp", STATELESS), ("/mcp", SESSION), ("/sse", "2025-06-18")]
SESSION_WAYS = WAYS[1:]
EVERY_WAY = [("/mcp", STATELESS), *((path, revision) for path in ("/mcp", "/sse") for revision in SESSION_REVISIONS)]


class Worker:
    """It keeps its port across restarts."""

    def __init__(self, name, command, folder, env):
        self.name = name
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [*command, "--port", self.port]
        self._env = {**env, "WORKER_NAME": name}
        self._log = folder / f"{name}.log"
        self._stack = ExitStack()

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        self.kill()
        log = self._stack.enter_context(self._log.open("a"))
        output = {"stdout": log, "stderr": log, "start_new_session": True}
        try:
            serving = process_serving(*self._command, port=self.port, env=self._env, **output)
            self.process = self._stack.enter_context(serving)
        except AssertionError as error:
            error.add_note(self.log)
            raise
        self._stack.callback(self._kill_group)

    def _kill_group(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def kill(self):
        self._stack.close()

    def terminate(self):
        self.process.terminate()

    async def exited(self):
        await eventually(lambda: self.process.poll() is not None)
        assert self.process.returncode in (0, -signal.SIGTERM, -signal.SIGINT), self.log


class Fleet:
    def __init__(self, folder, backend, commands, **limits):
        self.folder = folder
        env = {"WORKER_FOLDER": str(folder), "WORKER_BACKEND": backend or "", "WORKER_LIMITS": json.dumps(limits)}
        self.workers = [Worker(chr(ord("A") + index), command, folder, env) for index, command in enumerate(commands)]

    def __iter__(self):
        return iter(self.workers)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for worker in self:
            worker.kill()

    def start(self):
        with ThreadPoolExecutor() as threads:
            list(threads.map(Worker.start, self))

    def job(self):
        return Job(self.folder)


class Job:
    """A call of a tool in app.py that stops at a gate."""

    def __init__(self, folder):
        self.name = secrets.token_hex(4)
        self._folder = folder

    def params(self, tool="work", **arguments):
        return {"name": tool, "arguments": {"job": self.name, **arguments}}

    async def begin(self, client, tool="work", **arguments):
        self.response = await client.begin(
            "tools/call", self.params(tool, **arguments) | {"_meta": {"progressToken": "p"}}
        )
        await self.reached("begun")
        return self

    def open(self):
        (self._folder / f"{self.name}.open").touch()

    async def reached(self, stage):
        """The names of the workers on which it did."""
        file = self._folder / f"{self.name}.{stage}"
        await eventually(lambda: file.exists() and file.read_text())
        return file.read_text()

    def effect_time(self):
        """When `delayed` had its effect, by the monotonic clock. None if it had none."""
        file = self._folder / f"{self.name}.effect"
        return float(file.read_text()) if file.exists() else None

    async def outcome(self):
        return await asyncio.wait_for(self.response, PATIENCE)

    async def finish(self):
        self.open()
        return text_of(await self.outcome())


class Question:
    """A call of `ask`, in either era, that waits for its answer."""

    def __init__(self, client, job=None):
        self.client = client
        self.params = job.params("ask") if job else {"name": "ask"}

    async def begin(self):
        client, asked = self.client, len(self.client.params_of("elicitation/create"))
        self.response = await client.begin("tools/call", self.params)
        if client.revision == STATELESS:
            result = (await self.response)["result"]
            self.state, [(self.key, request)] = result["requestState"], result["inputRequests"].items()
        else:
            await client.until("elicitation/create", asked + 1)
            request = [message for message in client.seen if message["method"] == "elicitation/create"][asked]
            self.key = request["id"]
        self.text = request["params"]["message"]
        return self

    def retry(self, word="yes"):
        return {**self.params, "requestState": self.state, "inputResponses": {self.key: _accept(word)}}

    async def answer(self, word="yes"):
        """The call's response."""
        if self.client.revision == STATELESS:
            self.response = await self.client.begin("tools/call", self.retry(word))
        else:
            await self.client.send({"jsonrpc": "2.0", "id": self.key, "result": _accept(word)})
        return await asyncio.wait_for(self.response, PATIENCE)


def _accept(word):
    return {"action": "accept", "content": {"word": word}}


def on(worker, client):
    """The client, with its next requests going to that worker."""
    client.url = f"{worker.url}/{client.url.split('/', 3)[3]}"
    return client


async def start_task(client, params):
    return (await client.request("tools/call", params))["result"]["taskId"]


async def until_task(client, task, *statuses):
    async with asyncio.timeout(PATIENCE):
        while (state := (await client.request("tasks/get", {"taskId": task}))["result"])["status"] not in statuses:
            await asyncio.sleep(0.05)
    return state


async def answer_task(client, task, state, word="yes"):
    answers = {key: _accept(word) for key in state["inputRequests"]}
    assert "result" in await client.request("tasks/update", {"taskId": task, "inputResponses": answers})


def session_of(client):
    return client.headers.get("Mcp-Session-Id") or client.url.rpartition("=")[2]


def logs_of(client):
    return [params["data"] for params in client.params_of("notifications/message")]


async def status_of(client, method="tools/call", params=None):
    """Post a request, by default the plainest call, and return the HTTP status. A 503 must say when to return."""
    async with await client.post(client.message(method, params or {"name": "where"})) as response:
        assert response.status != 503 or response.headers["Retry-After"] == "1"
        return response.status


async def until_status(client, status):
    async with asyncio.timeout(PATIENCE):
        while await status_of(client) != status:
            await asyncio.sleep(0.02)
