"""A server that keeps notes, on `mcp` 1.x, `mcp` 2 or FastMCP: `python ledger.py SDK [PORT]`.

On stdio the notes are the process's, and over HTTP each session's.
"""

import asyncio
import os
import sys

from pydantic import BaseModel

os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"

sdk, *port = sys.argv[1:]
options = {}
if sdk == "fastmcp":
    from fastmcp import Context, FastMCP

    server, options = FastMCP("ledger"), {"show_banner": False, "log_level": "CRITICAL"}
    options |= {"port": int(port[0])} if port else {}
elif sdk == "mcp":
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("ledger", log_level="CRITICAL")
else:
    from mcp.server.fastmcp import Context, FastMCP

    server = FastMCP("ledger", log_level="CRITICAL", port=int(*port or [0]))

Outcome = str
if sdk != "mcp1":
    from mcp_types import InputRequiredResult

    Outcome = str | InputRequiredResult

ledgers = {}


def notes_of(ctx):
    return ledgers.setdefault(ctx.session if port else None, [])


class Note(BaseModel):
    text: str


@server.tool()
async def add(text: str, ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    await asyncio.sleep(0.01)
    notes_of(ctx).append(text)
    return f"added {text}"


@server.tool()
async def remove(text: str, ctx: Context) -> str:
    notes_of(ctx).remove(text)
    return f"removed {text}"


@server.tool()
async def dictate(topic: str, ctx: Context) -> Outcome:
    if sdk == "mcp1" or ctx.request_context.protocol_version < "2026":
        text = (await ctx.elicit(topic, Note)).data.text
    elif ctx.input_responses:
        text = ctx.input_responses["note"].content["text"]
    else:
        params = {"mode": "form", "message": topic, "requestedSchema": Note.model_json_schema()}
        return InputRequiredResult(input_requests={"note": {"method": "elicitation/create", "params": params}})
    notes_of(ctx).append(text)
    return f"took {text} on {topic}"


@server.tool()
async def show(ctx: Context) -> str:
    return " ".join(sorted(notes_of(ctx)))


server.run("streamable-http" if port else "stdio", **options)
