"""A client or a group as a pydantic-ai toolset."""

import asyncio
from collections.abc import Callable
from typing import Any, Self

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolReturn
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from duplex_mcp.client.callbacks import CallbackError
from duplex_mcp.client.client import CallOptions, Client
from duplex_mcp.client.group import ClientGroup, all_tools
from duplex_mcp.client.timing import logger
from duplex_mcp.extensions.apps import audiences_of
from duplex_mcp.protocol.errors import CALL_LOST, CONNECTION_CLOSED, REQUEST_TIMEOUT, MCPError
from duplex_mcp.protocol.names import MAX_NAME_LENGTH, valid_names
from duplex_mcp.protocol.values import refuse_non_finite
from duplex_mcp.pydantic_ai.content import arguments_of, as_one, as_text, definition_of, is_for_model, parts_of
from duplex_mcp_types import Tool

_ANY_ARGUMENTS = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))  # the server checks the rest


class _ExactArguments:
    """A validator for pydantic-ai, which asks the model again after a `ValidationError`."""

    def validate_python(self, input: Any, **options: Any) -> Any:
        return _ANY_ARGUMENTS.validate_python(input, **options)

    def validate_json(self, input: str | bytes | bytearray, **options: Any) -> Any:
        try:
            return arguments_of(input if isinstance(input, str) else input.decode())
        except ValueError:  # pydantic words the error, or reads part of a stream, or a NaN that is refused later
            return _ANY_ARGUMENTS.validate_json(input, **options)


class ClientToolset(AbstractToolset[AgentDepsT]):
    """The tools of a `Client` or a `ClientGroup`, for `Agent(toolsets=[...])`.

    Args:
        client: One that is open stays open. Another is opened for as long as a run of the agent needs it.
        id: What pydantic-ai calls the toolset.
        include_instructions: Whether the servers' instructions are added to the agent's.
        call_options: Takes the run's context, and returns options for a call, such as one chat's `on_elicit`.
    """

    def __init__(
        self,
        client: Client | ClientGroup,
        *,
        id: str | None = None,
        include_instructions: bool = False,
        call_options: Callable[[RunContext[AgentDepsT]], CallOptions] | None = None,
    ) -> None:
        if not isinstance(client, Client | ClientGroup):
            raise TypeError(f"ClientToolset takes a Client or a ClientGroup, not {client!r:.100}")
        self._client = client
        self._id = id
        self._includes_instructions = include_instructions
        self._call_options = call_options
        self._own_names: dict[str, str] = {}
        self._users = 0
        self._lock = asyncio.Lock()
        self._holder: asyncio.Task[None] | None = None
        self._unused = asyncio.Event()

    @property
    def id(self) -> str | None:
        return self._id

    async def __aenter__(self) -> Self:
        async with self._lock:
            if self._holder and self._unused.is_set():
                await asyncio.wait([self._holder])
            if not self._client.is_open:
                opened, self._unused = asyncio.get_running_loop().create_future(), asyncio.Event()
                holder = self._holder = asyncio.create_task(self._hold_open(opened, self._unused))
                try:
                    await asyncio.wait([opened, holder], return_when=asyncio.FIRST_COMPLETED)
                    if holder.done():
                        holder.result()
                except BaseException:
                    self._unused.set()
                    holder.cancel()
                    raise
            self._users += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if self._holder and not self._users:
            self._unused.set()
            await asyncio.wait([self._holder])

    async def _hold_open(self, opened: asyncio.Future[None], unused: asyncio.Event) -> None:
        """Runs overlap and end in any order, but the task that opens a client must be the one that closes it."""
        async with self._client:
            opened.set_result(None)
            await unused.wait()

    async def get_instructions(self, ctx: RunContext[AgentDepsT]) -> str | None:
        if not self._includes_instructions:
            return None
        if isinstance(self._client, Client):
            return self._client.instructions
        sections = [f"## {name}\n\n{each.instructions}" for name, each in self._client.items() if each.instructions]
        return "\n\n".join(sections) or None

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> dict[str, ToolsetTool[AgentDepsT]]:
        tools = {tool.name: tool for tool in await self._list() if "model" in audiences_of(tool.to_wire())}
        names = valid_names(tools, MAX_NAME_LENGTH)
        self._own_names |= {name: own_name for own_name, name in names.items()}
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=definition_of(tools[own_name], name),
                max_retries=ctx.max_retries,
                args_validator=_ExactArguments(),
            )
            for own_name, name in names.items()
        }

    async def _list(self) -> list[Tool]:
        if isinstance(self._client, ClientGroup):
            return await self._client.list_tools()
        tools, left_out = await all_tools(self._client)
        if left_out:
            logger.warning("%s", left_out)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[AgentDepsT], tool: ToolsetTool[AgentDepsT]
    ) -> ToolReturn:
        """A failure goes to the model as `ToolFailed`. `ModelRetry` would tell it to repeat what may have run."""
        try:
            refuse_non_finite(tool_args)
        except ValueError as error:
            raise ToolFailed(f"The tool was not called: an argument {error}") from error
        options = self._call_options(ctx) if self._call_options else {}
        try:
            result = await self._client.call_tool(self._own_names.get(name, name), tool_args, **options)
            parts = parts_of(result)
        except CallbackError:  # a fault of the host's own, whose text may hold secrets
            raise
        except MCPError as error:
            may_have_run = error.code in (REQUEST_TIMEOUT, CONNECTION_CLOSED, CALL_LOST)
            raise ToolFailed(error.message + ("\nThe tool may have run." if may_have_run else "")) from error
        if result.is_error:
            raise ToolFailed(as_text(parts))
        for_user = [block.to_wire() for block in result.content if not is_for_model(block)]
        return ToolReturn(as_one(parts), metadata={"user_content": for_user} if for_user else None)
