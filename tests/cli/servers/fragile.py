"""Servers with short limits, and tools that misbehave."""

import asyncio
import sys
import threading
import time
from contextlib import asynccontextmanager

from duplex_mcp import Context, Limits, Server

broken = asyncio.Event()
background = set()


async def fail_when_broken():
    await broken.wait()
    raise RuntimeError("the pool is gone")


@asynccontextmanager
async def lifespan(server):
    async with asyncio.TaskGroup() as group:
        watcher = group.create_task(fail_when_broken())
        yield
        watcher.cancel()


server = Server("fragile", lifespan=lifespan, limits=Limits(read_timeout=1, shutdown_grace=0.5, exit_timeout=3))
patient = Server("patient")


@server.tool
async def nap(seconds: float = 0, text: str = "") -> int:
    await asyncio.sleep(seconds)
    return len(text)


@server.tool
async def where(ctx: Context) -> str:
    return f"{ctx.request.url} in {type(ctx.request.app).__name__}"


@server.tool
async def exit_in_the_background() -> None:
    async def child():
        sys.exit(2)

    background.add(asyncio.create_task(child()))


@server.tool
async def break_the_lifespan() -> None:
    broken.set()


@server.tool
async def block_soon() -> None:
    def block():
        print("blocking", file=sys.stderr)
        time.sleep(600)

    asyncio.get_running_loop().call_later(0.5, block)


@patient.tool
def nap_in_a_thread() -> int:
    time.sleep(0.05)
    return threading.get_ident()
