"""Greed: a well-behaved client beside a greedy one, on one worker with default limits and 1 GiB."""

import asyncio
import json
import re
import sys
import time
from pathlib import Path
from statistics import quantiles

from duplex_mcp import Client, MCPError
from tests.support.needs import ROOT
from tests.support.serving import CLI, process_serving
from tests.support.wire import SESSION, STATELESS

CAP_MIB = 1024  # on resident memory, as a container has it
# prlimit only stops a runaway. It also counts the 8 MiB that each thread reserves for its stack, and never touches.
RESERVED_BYTES = 3 << 30
CALLS = [("total", {"numbers": [1, 2]}, "3"), ("ask", {}, "accept"), ("block", {"seconds": 0}, "awake")]


async def behave(url, revision, until):
    """Make one call at a time, and return how long each took and how each that failed did."""
    latencies, failures = [], []
    async with Client(url, revision=revision, on_elicit=lambda request: {"word": "here"}) as client:
        while not until.done() or len(latencies) < len(CALLS):
            began = time.monotonic()
            tool, arguments, expected = CALLS[len(latencies) % len(CALLS)]
            try:
                if (text := (await client.call_tool(tool, arguments)).content[0].text) != expected:
                    failures.append(text)
            except MCPError as error:
                failures.append(error.message)
            latencies.append(time.monotonic() - began)
            await asyncio.sleep(0.01)
    return latencies, failures


async def on_both_eras(url, until):
    session, stateless = await asyncio.gather(behave(url, SESSION, until), behave(url, STATELESS, until))
    percentiles = quantiles(session[0] + stateless[0], n=100, method="inclusive")
    p50, p99 = (round(percentiles[index] * 1000, 1) for index in (49, 98))
    return {"calls": len(session[0] + stateless[0]), "lost": session[1] + stateless[1], "p50_ms": p50, "p99_ms": p99}


async def share_a_worker(*, seconds):
    command = ["prlimit", f"--data={RESERVED_BYTES}", *CLI, "run", "tests/soak/app.py", "--port", "{port}"]
    with process_serving(*command, env={"WORKER_LIMITS": "{}"}) as worker:
        url = worker.url + "/mcp"
        alone = await on_both_eras(url, asyncio.create_task(asyncio.sleep(seconds / 4)))
        greedy = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "tests.soak.greedy_client",
            url,
            str(seconds),
            cwd=ROOT,
            stdout=asyncio.subprocess.PIPE,
        )
        ending = asyncio.create_task(greedy.communicate())
        beside, (told, _) = await on_both_eras(url, ending), await ending
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1]) // 1024
    return {"alone": alone, "beside the greedy client": beside, "its statuses": json.loads(told), "peak_mib": peak}


def complaints(figures):
    lost = [why for name in ("alone", "beside the greedy client") for why in figures[name]["lost"]]
    too_large = [f"the worker grew to {figures['peak_mib']} MiB"] if figures["peak_mib"] > CAP_MIB else []
    return [f"a call was lost: {why}" for why in lost] + too_large
