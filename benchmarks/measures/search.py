"""Tool search: the CPU of a whole request, with the tools of servers/catalogue.py."""

from contextlib import AbstractAsyncContextManager
from itertools import count

import msgspec

from benchmarks.answers import expect
from benchmarks.caller import STATELESS, Caller
from benchmarks.measures.servers import server_cpu
from benchmarks.servers.catalogue import described
from benchmarks.trials import Sampler


def search_cpu(contender: str, tools: int) -> AbstractAsyncContextManager[Sampler]:
    numbers, wanted = count(), list(described(tools))

    async def search(caller: Caller) -> None:
        name, description = wanted[next(numbers) * 97 % tools]
        params = {"name": "search_tools", "arguments": {"query": description.partition(".")[0]}}
        found = msgspec.json.decode((await caller.request("tools/call", params))["content"][0]["text"])
        names = [tool["name"] for tool in (found["tools"] if isinstance(found, dict) else found)]
        expect(len(names) == 5 and name in names, f"five tools, with {name}", names)

    return server_cpu(contender, STATELESS, search, clients=2, variant="_search", BENCH_TOOLS=str(tools))
