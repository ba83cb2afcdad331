"""Gateways side by side, each in front of the same duplex-mcp server."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.answers import BenchmarkError
from benchmarks.caller import STATELESS, Caller
from benchmarks.load import CLIENTS, apply_load
from benchmarks.measures.clients import client_cpu
from benchmarks.measures.scaling import LINE
from benchmarks.measures.servers import server_cpu
from benchmarks.processes import OURS, serve, serve_gateway_command, serve_ours, serve_rust_gateway
from benchmarks.trials import Figures, Sampler
from benchmarks.wire import HOST

TOKEN = "the-benchmarks-gateway"


@asynccontextmanager
async def gateway_cpu(contender: str, revision: str) -> AsyncIterator[Sampler]:
    async def sample(seconds: float) -> Figures:
        load = await apply_load([gateway], revision, Caller.add, seconds, warm=True)
        return {"µs": load.microseconds_per_call()} | load.latency()

    async with (
        serve_ours() as upstream,
        serve(contender, variant="_gateway", BENCH_UPSTREAM=f"http://{HOST}:{upstream.port}/mcp") as gateway,
    ):
        yield sample


@asynccontextmanager
async def ruled_gateway_cpu(revision: str) -> AsyncIterator[Sampler]:
    async def sample(seconds: float) -> Figures:
        log.write_bytes(b"")
        load = await apply_load([gateway], revision, Caller.increment, seconds, warm=True)
        if b'"name":"up_increment"' not in log.read_bytes():
            raise BenchmarkError("The audit log lacks the calls")
        return {"µs": load.microseconds_per_call()} | load.latency()

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "audit.jsonl")
        async with serve_ours() as upstream:
            url = f"http://{HOST}:{upstream.port}/mcp"
            async with serve(OURS, variant="_ruled_gateway", BENCH_UPSTREAM=url, BENCH_AUDIT=str(log)) as gateway:
                yield sample


@asynccontextmanager
async def command_cpu(is_rust: bool, mebibytes: int = 0) -> AsyncIterator[Sampler]:
    """A stateless call through `duplex-mcp gateway` or the gateway in Rust: a sum, or a text of this size."""
    prefix, times = "up." if is_rust else "up_", mebibytes * 2**20 // len(LINE)
    text = LINE * times

    async def action(caller: Caller) -> None:
        if times:
            await caller.call(f"{prefix}repeat", {"text": LINE, "times": times}, text)
        else:
            await caller.add(f"{prefix}add")

    async def sample(seconds: float) -> Figures:
        clients = 1 if times else CLIENTS
        load = await apply_load([gateway], STATELESS, action, seconds, clients, warm=True, tokens=[TOKEN] * clients)
        return {"ms": load.microseconds_per_call() / 1e3} if times else {"µs": load.microseconds_per_call()}

    async with serve_ours(file="scaling.py" if times else "ours.py") as upstream:
        url = f"http://{HOST}:{upstream.port}/mcp"
        async with serve_rust_gateway(url) if is_rust else serve_gateway_command(url, TOKEN) as gateway:
            yield sample


@asynccontextmanager
async def server_and_client_cpu(revision: str) -> AsyncIterator[Sampler]:
    """The sum of our figures in the rows `call` and `client`."""

    async def sample(seconds: float) -> Figures:
        return {"µs": (await server(seconds))["µs"] + (await client(seconds))["µs"]}

    async with server_cpu(OURS, revision, Caller.add) as server, client_cpu(OURS, revision) as client:
        yield sample
