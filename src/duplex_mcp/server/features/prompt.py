"""A prompt: its entry in the list, and its return value as messages."""

from typing import Any

from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.content import to_block
from duplex_mcp.server.features.function import Function, InvalidArgumentsError
from duplex_mcp.server.features.options import FeatureOptions, describe
from duplex_mcp_types import GetPromptResult, PromptArgument, PromptMessage


class Prompt:
    def __init__(self, name: str, function: Function, options: FeatureOptions) -> None:
        self.name = name
        self.options = options
        self._function = function
        schema = function.schema
        arguments = [
            PromptArgument(
                name=name, description=member.get("description"), required=name in schema.get("required", ())
            )
            for name, member in schema["properties"].items()
        ]
        self.entry = describe(name, function.description, options, arguments=arguments)

    async def get(self, ctx: Context, arguments: dict[str, str]) -> JSONObject:
        try:
            checked = self._function.check(arguments)
        except InvalidArgumentsError as error:
            raise MCPError(INVALID_PARAMS, f"Invalid arguments for prompt {self.name!r}:\n{error}") from None
        value = await self._function(ctx, checked)
        if isinstance(value, GetPromptResult):
            return value.to_wire()
        messages = [_message(item) for item in (value if isinstance(value, list | tuple) else [value])]
        description = self.entry.get("description")
        return {"description": description, "messages": messages} if description else {"messages": messages}


def _message(value: Any) -> JSONObject:
    if isinstance(value, PromptMessage):
        return value.to_wire()
    if isinstance(value, dict) and value.keys() == {"role", "content"}:
        content = value["content"] if isinstance(value["content"], dict) else to_block(value["content"])
        return PromptMessage.from_wire({"role": value["role"], "content": content}).to_wire()
    if value is None:
        raise TypeError("A prompt returns a message or a list of them, not None")
    return {"role": "user", "content": to_block(value)}
