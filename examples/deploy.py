"""A tool that logs, reports progress, lists roots, samples and elicits, for clients of every revision.

duplex-mcp run examples/deploy.py
"""

import asyncio
from itertools import count
from typing import Literal

from pydantic import BaseModel

from duplex_mcp import Context, Server
from duplex_mcp_types import TextContent

server = Server("deployer", version="1.0.0")

build_numbers = count(1)
deployments: dict[str, str] = {}


class Target(BaseModel):
    environment: Literal["dev", "staging", "prod"]
    confirm: bool


async def make_build(service: str) -> str:
    await asyncio.sleep(0.1)  # stands for slow work that must not happen twice
    return f"{service}#{next(build_numbers)}"


@server.tool
async def deploy(service: str, ctx: Context) -> str:
    """Build a service, ask where it goes, and ship it.

    Args:
        service: The name of the service.
    """
    roots = await ctx.list_roots() if ctx.supports("roots") else []
    await ctx.log("info", f"Building {service} from {roots[0].uri if roots else 'the main branch'}")
    build = await make_build(service)
    await ctx.progress(1, total=2, message="built")

    answer = await ctx.elicit(f"Where should {build} go?", Target, timeout=300)
    if answer.action != "accept" or not answer.content.confirm:
        return "cancelled"
    deployments[service] = f"{build} is on {answer.content.environment}"
    await ctx.notifier.resource_updated(f"deploy://{service}")
    await ctx.progress(2, total=2, message="shipped")

    if ctx.supports("sampling"):
        note = await ctx.sample(f"Announce in one line: {deployments[service]}", max_tokens=60)
        if isinstance(note.content, TextContent):
            await ctx.log("notice", note.content.text)
    return deployments[service]


@server.resource("deploy://{service}")
def status(service: str) -> str:
    """Where a service is deployed."""
    return deployments.get(service, f"{service} is not deployed")
