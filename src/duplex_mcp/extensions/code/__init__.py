"""Code mode: a model writes a short Python program that calls tools, and only its result comes back."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

try:
    import pydantic_monty  # noqa: F401
except ImportError as error:
    raise ImportError("CodeMode needs the extra: pip install 'duplex-mcp[code]'") from error

from duplex_mcp.extensions import extension_for
from duplex_mcp.extensions.code.functions import functions_of
from duplex_mcp.extensions.code.program import Program
from duplex_mcp.extensions.code.sandbox import Sandboxes
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context, services_of
from duplex_mcp.server.extension import Extension
from duplex_mcp.server.features.base import ALWAYS_VISIBLE, Feature, FeatureKind, Provider
from duplex_mcp.server.features.tool_list import ListedTool, ToolList
from duplex_mcp.server.runtime.services import Services

__all__ = ["CodeMode"]

RUN_CODE = "run_code"

DESCRIPTION = """\
Run a Python program that calls this server's tools. Only its last expression (JSON data) and what it prints come back.
Each tool is an async function with keyword arguments: `await get_user(id=7)`. It gives its structured content, else \
its text, and raises RuntimeError if it fails. `import asyncio` to use `asyncio.gather`.
In names, `-` and `.` become `_`, a leading `_` is dropped, and a keyword or builtin gains `_` (`from_`). Names \
that could clash gain a suffix, which the type check tells you.
The program is type-checked first. It has json, re, math, datetime, collections and itertools, but no files, network, \
yield, del, custom exceptions, gather(return_exceptions=), enum, uuid or urllib."""


class CodeMode(Extension):
    """Adds the tool `run_code`, which runs a model's Python program in a sandbox, with the caller's tools as functions.

    Args:
        durable: Make each program a durable call, which goes on after a crash or a deploy.
    """

    identifier = "duplex-mcp/code"
    settings = None
    listed_tools = (RUN_CODE,)

    def __init__(self, *, durable: bool = False) -> None:
        if not isinstance(durable, bool):
            raise TypeError("CodeMode takes durable=True. The database's URL goes in Server(durable=...)")
        self.has_durable_tools = durable
        self.provider = _RunCodeProvider(_RunCode(durable))

    def lifespan(self, services: Services) -> AbstractAsyncContextManager[object]:
        return Sandboxes.open(services.limits)

    def search_fields(self, tool: ListedTool, tools: ToolList) -> Mapping[str, str]:
        """What `ToolSearch` adds to each tool that it finds."""
        return {"signature": functions_of(tools).signature(tool.name)}


class _RunCode(Feature):
    kind: FeatureKind = "tool"
    name = RUN_CODE
    is_constant = True

    def __init__(self, durable: bool) -> None:
        self.is_durable = durable
        self.options = {ALWAYS_VISIBLE: True, "durable": durable}
        arguments = {"properties": {"code": {"type": "string"}}, "required": ["code"], "additionalProperties": False}
        self.entry = {"name": RUN_CODE, "description": DESCRIPTION, "inputSchema": {"type": "object", **arguments}}

    def validate(self, arguments: JSONObject) -> JSONObject:
        """The check against the schema is slow, so only arguments that are wrong get it, for its error."""
        is_right = arguments.keys() == {"code"} and isinstance(arguments["code"], str)
        return arguments if is_right else super().validate(arguments)

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        services = services_of(ctx)
        await services.lifespans.wait_for(extension := services.running_extensions()[CodeMode.identifier])
        sandboxes = services.lifespans.state_of(extension)
        assert isinstance(sandboxes, Sandboxes)
        return await Program(ctx, sandboxes, arguments["code"], durable=self.is_durable).run()


class _RunCodeProvider(Provider):
    kinds = ("tool",)

    def __init__(self, tool: _RunCode) -> None:
        self._tool = tool
        if tool.is_durable and (durable := extension_for("durable")):
            self.extensions = (durable,)

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Sequence[Feature]:
        return [self._tool]

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        return self.get_at_once(kind, key, ctx)

    def get_at_once(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        return self._tool if key == RUN_CODE else None

    def keys(self, kind: FeatureKind) -> Collection[str]:
        return (RUN_CODE,) if kind == "tool" else ()
