"""The general test: a seeded script of concurrent calls gives the same through the gateway as on a private copy."""

import asyncio
import random
import sys

import pytest

from duplex_mcp import Client
from tests.gateway.gateways import SESSION, STATELESS, UPSTREAMS, gateway
from tests.support import needs
from tests.support.serving import process_serving

# Each owner's clients, by their eras.
OWNERS = {"ann": [SESSION], "bob": [STATELESS], "cy": [SESSION, STATELESS, SESSION]}
STEPS = 8


def script_of(owner, seed):
    """Steps of calls that are made together. Those of one step give the same in any order."""
    rng, steps, written = random.Random(f"{owner} {seed}"), [], []
    for step in range(STEPS):
        calls, removable = [], list(written)
        for number in range(rng.randint(2, 5)):
            client, note = rng.randrange(len(OWNERS[owner])), f"{owner}-{step}-{number}"
            tool = rng.choice(["add", "add", "dictate", "dictate", "remove"])
            if tool == "remove":  # a note that is not there makes an error, which must be the same too
                note = removable.pop(rng.randrange(len(removable))) if removable and rng.random() < 0.7 else note
                written = [each for each in written if each != note]
            elif tool == "add":
                written.append(note)
            calls.append((client, tool, {"topic" if tool == "dictate" else "text": note}))
        steps += [calls, [(client, "show", {}) for client in range(len(OWNERS[owner]))]]
    return steps


async def run(script, clients):
    async def one(client, tool, arguments):
        steps = []
        result = await clients[client].call_tool(tool, arguments, on_progress=lambda step: steps.append(step.progress))
        return [each.to_wire() for each in result.content], result.structured_content, bool(result.is_error), steps

    listed = [(tool.name, tool.input_schema) async for tool in clients[0].iter_tools()]
    return [listed, *[await asyncio.gather(*(one(*call) for call in calls)) for calls in script]]


def answering(owner, script, client=None):
    """The callback of one client, which must be asked only the questions of its own calls."""
    askers = {arguments["topic"]: asker for calls in script for asker, tool, arguments in calls if tool == "dictate"}

    def answer(request):
        is_its_own = request.message in askers and client in (None, askers[request.message])
        return {"text": f"{owner}:{request.message}" if is_its_own else "a question for another client"}

    return answer


@pytest.mark.parametrize("sdk", ["mcp1", "mcp1 over HTTP", "mcp", "fastmcp", "typescript"])
async def test_a_script_gives_the_same_as_on_a_private_copy(sdk, connect, stack, redis):
    options = {"env": needs.mcp1()} if sdk.startswith("mcp1") else {}
    target = [sys.executable, UPSTREAMS / "ledger.py", sdk.split()[0]]
    if sdk == "typescript":
        target = [needs.node(), needs.NODE_PEERS / "ledger.mjs"]
    elif sdk.endswith("HTTP"):
        target, options = stack.enter_context(process_serving(*target, "{port}", **options)).url + "/mcp", {}
    scripts = {owner: script_of(owner, sdk) for owner in OWNERS}

    async def alone(owner):
        eras = OWNERS[owner]
        revision = eras[0] if sdk in ("mcp", "fastmcp") else SESSION  # the others have no stateless era
        async with Client(target, revision=revision, on_elicit=answering(owner, scripts[owner]), **options) as client:
            return await run(scripts[owner], [client] * len(eras))

    async def clients_of(owner, workers):
        return [
            await connect(workers, era, user=owner, on_elicit=answering(owner, scripts[owner], number))
            for number, era in enumerate(OWNERS[owner])
        ]

    expected = await asyncio.gather(*map(alone, OWNERS))
    for owner, results in zip(OWNERS, expected, strict=True):  # the private copy did keep notes and answers
        assert f"{owner}:{owner}-" in results[-1][0][0][0]["text"]
    rng = random.Random(sdk)
    url = await stack.enter_async_context(redis.over_slow_network(lambda _: rng.choice([0] * 8 + [0.002, 0.01])))
    for workers in ([gateway(target, **options)], [gateway(target, backend=url, **options) for _ in range(2)]):
        clients = {owner: await clients_of(owner, workers) for owner in OWNERS}
        results = await asyncio.gather(*(run(scripts[owner], clients[owner]) for owner in OWNERS))
        for owner, steps, expected_steps in zip(OWNERS, results, expected, strict=True):
            for number, (step, expected_step) in enumerate(zip(steps, expected_steps, strict=True)):
                assert step == expected_step, f"{owner}'s step {number}, with {len(workers)} workers"
