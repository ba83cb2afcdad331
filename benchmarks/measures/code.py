"""Code mode: the CPU of a program of ten calls, in the server and in its sandbox's processes."""

from contextlib import AbstractAsyncContextManager
from random import Random

from benchmarks.answers import check_text
from benchmarks.caller import STATELESS, Caller
from benchmarks.measures.servers import server_cpu
from benchmarks.processes import OURS
from benchmarks.servers.catalogue import described
from benchmarks.trials import Sampler

TOOLS = 1241
CALLS = 10


def program_cpu(contender: str) -> AbstractAsyncContextManager[Sampler]:
    """Each program calls ten other tools, so that nothing which was kept of an earlier program fits it."""
    random, names = Random(1), [name for name, _ in described(TOOLS)]

    async def run(caller: Caller) -> None:
        chosen = random.sample(names, CALLS)
        if contender == OURS:
            tool, calls = "run_code", [f'{name}(id="{number}")' for number, name in enumerate(chosen)]
        else:
            tool, calls = (
                "execute",
                [f'call_tool("{name}", {{"id": "{number}"}})' for number, name in enumerate(chosen)],
            )
        code = "\n".join(["text = ''", *(f"text += await {call}" for call in calls), "text"])
        result = await caller.request("tools/call", {"name": tool, "arguments": {"code": code}})
        check_text(result, "".join(f"{name} {number};" for number, name in enumerate(chosen)))

    return server_cpu(contender, STATELESS, run, clients=2, variant="_code", BENCH_TOOLS=str(TOOLS))
