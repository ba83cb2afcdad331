"""Numbered notifications, through random disconnects and rolling restarts."""

import asyncio
import itertools
import json
import random
from collections import Counter
from contextlib import AsyncExitStack, aclosing

from duplex_mcp import Server
from tests.soak.site import site
from tests.support.wire import events, text_of, wire

LOGS_PER_CALL = 10
CUT_CHANCE = 0.03  # after each message


def faults(numbers, expected):
    return {
        "lost": len(set(range(expected)) - set(numbers)),
        "doubled": len(numbers) - len(set(numbers)),
        "out of order": sum(later < earlier for earlier, later in itertools.pairwise(numbers)),
    }


class Patient:
    """A client that resumes its streams. Only a 502 or 503 is tried again: any other failure fails the soak."""

    def __init__(self, client, chance, figures):
        self._client = client
        self._chance = chance
        self._figures = figures
        self.numbers = []

    async def _insist(self, send):
        while (response := await send()).status in (502, 503):
            self._figures[f"status {response.status}"] += 1
            response.release()
            await asyncio.sleep(0.05)
        assert response.status == 200, (response.status, await response.text())
        return response

    async def _follow(self, open_stream):
        response, place = await self._insist(open_stream), None
        while True:
            async with response, aclosing(events(response)) as stream:
                async for event in stream:
                    place = event.get("id", place)
                    if event.get("data"):
                        yield json.loads(event["data"])
                    if self._chance.random() < CUT_CHANCE and place:
                        self._figures["streams cut by clients"] += 1
                        response.close()
                        break
                else:
                    self._figures["streams ended by workers"] += 1
            await asyncio.sleep(self._chance.random() * 0.3)
            response = await self._insist(lambda place=place: self._client.get(place))

    async def listen(self):
        async with aclosing(self._follow(self._client.get)) as stream:
            async for message in stream:
                if message["method"] == "soak/end":
                    return
                self.numbers.append(message["params"]["number"])

    async def call_until(self, done, pause):
        while not done.is_set():
            await asyncio.sleep(self._chance.random() * pause)
            call = self._client.message("tools/call", {"name": "count", "arguments": {"to": LOGS_PER_CALL}})
            numbers = []
            async with aclosing(self._follow(lambda call=call: self._client.post(call))) as stream:
                while "method" in (message := await anext(stream)):
                    numbers.append(message["params"]["data"])
            assert text_of(message) == "counted"
            self._figures.update({"calls": 1, "logs of calls": len(numbers), **faults(numbers, LOGS_PER_CALL)})


async def deliver(*, seed, clients, each, restarts):
    figures, done = Counter(), asyncio.Event()
    with site() as (url, fleet, redis):
        notifier = Server("soak", backend=redis.url).notifier

        async def restart(worker):
            worker.terminate()
            await worker.exited()
            await asyncio.to_thread(worker.start)
            figures["restarts"] += 1

        async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            wires = [await stack.enter_async_context(wire(url + "/mcp", listen=False)) for _ in range(clients)]
            patients = [Patient(one, random.Random(f"{seed} {index}"), figures) for index, one in enumerate(wires)]
            for patient in patients:
                tasks.create_task(patient.listen())
                tasks.create_task(patient.call_until(done, pause=clients / 20))
            for turn in range(restarts):
                numbers = range(each * turn // restarts, each * (turn + 1) // restarts)
                for number in numbers:
                    if number == numbers[len(numbers) // 4]:
                        restarting = tasks.create_task(restart(fleet.workers[turn % 3]))
                    await notifier.broadcast("soak/number", {"number": number})
                    await asyncio.sleep(0.05)
                await restarting
            await notifier.broadcast("soak/end")
            done.set()
    for patient in patients:
        figures.update({"notifications": len(patient.numbers), **faults(patient.numbers, each)})
    return dict(figures)


def complaints(figures):
    return [f"{figures[fault]} {fault}" for fault in faults([], 0) if figures[fault]]
