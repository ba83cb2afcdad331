"""Worker processes of app.py, and what their ledger says."""

import asyncio
import os
import signal
import subprocess
from collections import defaultdict
from contextlib import contextmanager, suppress

from tests.durable.helpers import Target
from tests.support.needs import ROOT
from tests.support.serving import CLI, free_port


class Worker:
    """One port, and the process that serves it now."""

    def __init__(self, database, ledger, app="tests/durable/app.py", **environment):
        self._app = app
        self._environment = {**os.environ, "DATABASE": database, "LEDGER": str(ledger), **environment}
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}/mcp"
        self.process = None

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        command = [*CLI, "run", self._app, "--port", str(self._port)]
        self.process = subprocess.Popen(command, cwd=ROOT, env=self._environment, stdout=subprocess.DEVNULL)
        request = b"GET /mcp HTTP/1.0\r\n\r\n"
        async with asyncio.timeout(90):
            while True:
                assert self.process.poll() is None
                with suppress(OSError):
                    reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
                    writer.write(request)
                    answered = await reader.read(1)
                    writer.close()
                    if answered:
                        return
                await asyncio.sleep(0.05)

    async def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        await asyncio.to_thread(self.process.wait)

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    async def restart(self, how=signal.SIGKILL):
        await self.stop(how)
        await self.start()


def lines_of(ledger, order=None):
    lines = [line.split() for line in ledger.read_text().splitlines()]
    return [line for line in lines if order in (None, line[0])]


def check_effects(ledger):
    """No finished effect began again, and a repeat of one in flight had the same key. Returns how many repeated."""
    kept, keys = set(), defaultdict(list)
    for order, name, event, key, _ in lines_of(ledger):
        if event == "kept":
            kept.add((order, name))
        elif event == "began":
            assert (order, name) not in kept, f"{name} of {order} ran again after it had finished"
            keys[order, name].append(key)
    assert all(len(set(each)) == 1 for each in keys.values())
    return sum(len(each) - 1 for each in keys.values())


def expected(order):
    return f"build-{order} sign-{order} Where pack-{order} Which ship-{order}"


class Person:
    """Answers each question with its first word, after `think(message)`."""

    def __init__(self, think=None):
        self.asked = []
        self._think = think

    async def answer(self, params):
        self.asked.append(params.message)
        if self._think:
            await self._think(params.message)
        return Target(place=params.message.split()[0])
