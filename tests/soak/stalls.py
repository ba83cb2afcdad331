"""Answers, cancellations and changes, through stalls of workers and outages of Redis."""

import asyncio
import math
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

from duplex_mcp.protocol.errors import CALL_LOST, UNAVAILABLE
from tests.support.redis import RedisServer
from tests.support.wire import EVERYTHING, SESSION, STATELESS, WITH_TASKS, HTTPWire, text_of
from tests.workers.fleet import HOSTS, PATIENCE, Fleet, Question, answer_task, on, start_task, until_task

WORKER_TIMEOUT = 1.5
SHORTEST_FAULT, LONGEST_FAULT = 0.5, 3.5  # seconds, on both sides of that timeout
OUTAGE_SHARE = 0.1  # of the faults. An outage holds up every worker, so most faults are of one worker.
FAILURES = ("answers lost", "cancellations lost", "listeners behind", "effects after a call was ended")


class PersistentWire(HTTPWire):
    """Sends a request again after a 503."""

    async def _insist(self, send):
        async with asyncio.timeout(PATIENCE):
            while (response := await send()).status == 503:
                response.release()
                await asyncio.sleep(0.1)
        return response

    async def post(self, message, **headers):
        return await self._insist(lambda: HTTPWire.post(self, message, **headers))

    async def get(self, last_event_id=None):
        return await self._insist(lambda: HTTPWire.get(self, last_event_id))


class Trial:
    """One fault of one worker. Calls and listeners wait there, and their clients go on through a healthy worker."""

    def __init__(self, run, worker, chance):
        self._run, self._worker, self._chance = run, worker, chance
        self._figures = run.figures
        self._stack = AsyncExitStack()
        self._length = chance.uniform(SHORTEST_FAULT, LONGEST_FAULT)
        self._over = asyncio.Event()
        self._frozen = (math.inf, math.inf)

    async def run(self):
        fault = self._chance.choice([self._freeze, self._freeze, self._throttle, self._crowd])
        cases = [self._cancel_task, self._cancel_call, self._poll_task, self._answer_task, self._answer_call]
        cases += [self._answer_retry, lambda: self._listen(STATELESS), lambda: self._listen(SESSION)]
        moments = [self._chance.uniform(0, self._length) for _ in cases]
        async with self._stack:
            decisions = await asyncio.gather(*(case() for case in cases))
            async with asyncio.TaskGroup() as tasks:
                for decide, moment in zip(decisions, moments, strict=True):
                    tasks.create_task(self._at(moment, decide))
                await fault()
                self._over.set()

    async def _at(self, moment, decide):
        await asyncio.sleep(moment)
        await decide()

    async def _connect(self, revision, capabilities=EVERYTHING):
        client = PersistentWire(self._worker.url + "/mcp", revision, capabilities)
        self._stack.push_async_callback(client.close)
        await client.open()
        return client

    # Faults

    async def _freeze(self):
        self._figures["faults: SIGSTOP"] += 1
        began = time.monotonic()
        await self._pause(self._length)
        self._frozen = (began, time.monotonic())

    async def _throttle(self):
        """A twentieth of a core, as a container's CPU quota gives it."""
        self._figures["faults: CPU throttled"] += 1
        for _ in range(math.ceil(self._length / 0.2)):
            await self._pause(0.19)
            await asyncio.sleep(0.01)

    async def _crowd(self):
        self._figures["faults: threads hog the GIL"] += 1
        client = await self._connect(STATELESS)
        await asyncio.gather(*(client.call("crunch", {"seconds": self._length / 3}) for _ in range(8)))

    async def _pause(self, seconds):
        self._worker.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._worker.process.send_signal(signal.SIGCONT)

    # Each case begins something on the worker, and returns the function that decides it and checks the outcome.

    async def _delayed_task(self):
        client, job = await self._connect(STATELESS, WITH_TASKS), self._run.fleet.job()
        task = await start_task(client, job.params("delayed", seconds=self._length))
        return on(self._run.healthy, client), job, task

    async def _cancel_task(self):
        client, job, task = await self._delayed_task()

        async def decide():
            assert "result" in await client.request("tasks/cancel", {"taskId": task})
            await self._check_ended(job, "cancellations")

        return decide

    async def _poll_task(self):
        client, job, task = await self._delayed_task()

        async def decide():
            while not self._over.is_set():
                if (await client.request("tasks/get", {"taskId": task}))["result"]["status"] == "failed":
                    return await self._check_ended(job, "tasks reported lost")
                await asyncio.sleep(0.25)
            await client.request("tasks/cancel", {"taskId": task})
            return await self._check_ended(job, "cancellations")

        return decide

    async def _cancel_call(self):
        client = await self._connect(SESSION)
        job = await self._run.fleet.job().begin(client, "delayed", seconds=self._length)

        async def decide():
            await on(self._run.healthy, client).cancel(job.response)
            await self._check_ended(job, "cancellations")

        return decide

    async def _check_ended(self, job, what):
        decided_at = time.monotonic()
        self._figures[what] += 1
        await self._over.wait()
        if not await self._comes(job.reached("cancelled"), "cancellations lost"):
            return
        # A running worker may have its effect while the message is on its way. A frozen one has no such excuse.
        froze_at, woke_at = self._frozen
        if froze_at < decided_at < woke_at:
            self._figures["calls ended while their worker was frozen"] += 1
            if (job.effect_time() or 0) > decided_at:
                # A worker that cannot reach Redis goes on if its stall was short.
                is_excused = self._length <= WORKER_TIMEOUT and self._run.was_down(woke_at, job.effect_time())
                self._figures["effects on waking in an outage" if is_excused else "effects after a call was ended"] += 1

    async def _answer_task(self):
        client = await self._connect(STATELESS, WITH_TASKS)
        task = await start_task(client, {"name": "ask_as_task"})
        state = await until_task(client, task, "input_required")

        async def outcome():
            await self._over.wait()
            ending = await until_task(client, task, "completed", "failed")
            return {"error": ending["error"]} if "error" in ending else ending

        async def decide():
            await answer_task(on(self._run.healthy, client), task, state)
            await self._check_answered(outcome())

        return decide

    async def _answer_call(self):
        question = await Question(await self._connect(SESSION)).begin()
        on(self._run.healthy, question.client)
        return lambda: self._check_answered(question.answer())

    async def _answer_retry(self):
        question = await Question(await self._connect(STATELESS)).begin()
        on(self._run.healthy, question.client)

        async def outcome():
            while (response := await question.answer()).get("error", {}).get("code") == UNAVAILABLE:
                await asyncio.sleep(0.1)
            return response

        return lambda: self._check_answered(outcome())

    async def _check_answered(self, outcome):
        """The call returns the answer, unless its client is told that it was lost with its worker."""
        self._figures["answers"] += 1
        if response := await self._comes(outcome, "answers lost"):
            if response.get("error", {}).get("code") == CALL_LOST:
                self._figures["answered calls reported lost"] += 1
            else:
                assert text_of(response).endswith(" yes")

    async def _listen(self, revision):
        listener, announcer = await self._connect(revision), on(self._run.healthy, await self._connect(STATELESS))
        uri = f"app://notes/{self._run.fleet.job().name}"
        await listener.watch(uri)

        async def decide():
            while "error" in (response := await announcer.call("touch", {"uri": uri})):
                assert response["error"]["code"] == UNAVAILABLE
                await asyncio.sleep(0.1)
            self._figures["changes"] += 1
            await self._over.wait()
            await self._comes(listener.until("notifications/resources/updated"), "listeners behind")

        return decide

    async def _comes(self, waiting, failure):
        try:
            return await waiting
        except TimeoutError:
            self._figures[failure] += 1
            return None


class Run:
    def __init__(self, fleet, redis, seed):
        self.fleet, self._redis, self._seed = fleet, redis, seed
        self.healthy = fleet.workers[0]
        self.figures = Counter(dict.fromkeys(FAILURES, 0))
        self._outages = []

    def was_down(self, since, until):
        return any(began <= until and since <= ended for began, ended in self._outages)

    async def disturb(self, worker, numbers, outages):
        """Take the next fault, until there are none left. A fault's number and the seed decide all about it."""
        for number in numbers:
            chance = random.Random(f"{self._seed} {number}")
            await (self._outage(chance, outages[number]) if number in outages else Trial(self, worker, chance).run())

    async def _outage(self, chance, turn):
        async with turn:
            await asyncio.sleep(chance.uniform(0, 1))
            is_frozen, length = chance.random() < 0.5, chance.uniform(SHORTEST_FAULT, LONGEST_FAULT)
            self.figures["faults: Redis frozen" if is_frozen else "faults: Redis restarted"] += 1
            self._outages.append(period := [time.monotonic(), math.inf])
            await asyncio.to_thread(self._redis.pause if is_frozen else lambda: self._redis.stop(keep_data=True))
            await asyncio.sleep(length)
            await asyncio.to_thread(self._redis.resume if is_frozen else self._redis.start)
            period[1] = time.monotonic()


async def disturb(*, seed, faults, workers):
    """Faults overlap: each of `workers` has one at a time. One more worker has none, but for the outages."""
    chosen = random.Random(seed).sample(range(faults), round(faults * OUTAGE_SHARE))
    numbers, outages = iter(range(faults)), dict.fromkeys(chosen, asyncio.Lock())
    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        commands = [HOSTS["run"]] * (workers + 1)
        with Fleet(Path(folder), redis.url, commands, worker_timeout=WORKER_TIMEOUT) as fleet:
            run = Run(fleet, redis, seed)
            async with asyncio.TaskGroup() as tasks:
                for worker in fleet.workers[1:]:
                    tasks.create_task(run.disturb(worker, numbers, outages))
            assert not [worker.log for worker in fleet if "Traceback" in worker.log]
            run.figures["workers taken for dead"] = sum(worker.log.count("has joined again") for worker in fleet)
    return dict(run.figures)


def complaints(figures):
    return [f"{figures[failure]} {failure}" for failure in FAILURES if figures[failure]]
