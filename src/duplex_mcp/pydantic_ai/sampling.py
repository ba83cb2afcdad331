"""Answering a server's sampling requests with a pydantic-ai model."""

from collections.abc import Sequence

from cachetools import LRUCache
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request
from pydantic_ai.models import KnownModelName, Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings

import duplex_mcp_types as types
from duplex_mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, MCPError
from duplex_mcp.protocol.jsonrpc import dump
from duplex_mcp.protocol.names import MAX_NAME_LENGTH, valid_names
from duplex_mcp.pydantic_ai.content import arguments_of, as_one, as_text, decoded, definition_of, parts_of

RESPONSES_KEPT = 256
_STOP_REASONS = {"stop": "endTurn", "length": "maxTokens", "tool_call": "toolUse", "content_filter": "contentFilter"}

_Block = types.SamplingMessageContentBlock


class ModelSampler:
    """Answers sampling with a pydantic-ai model: `Client(target, on_sample=ModelSampler(model))`.

    A client that is given one declares that it can offer a server's tools to the model.

    Args:
        model: A model, or its name.
        max_tokens: The most tokens for one answer, however many the server asks for.
        settings: For each request. They win over the server's temperature and stop sequences.
    """

    offers_tools = True

    def __init__(
        self, model: Model | KnownModelName | str, *, max_tokens: int = 16_384, settings: ModelSettings | None = None
    ) -> None:
        self._model = infer_model(model)
        self._max_tokens = max_tokens
        self._settings = settings or {}
        # A vendor wants its signed reasoning back with a tool's result. It stays here, so that no server reads it.
        self._responses = LRUCache[bytes, ai.ModelResponse](RESPONSES_KEPT)

    async def __call__(self, request: types.CreateMessageRequestParams) -> types.CreateMessageResult:
        """Make one request of the model. The server runs any tools that the answer asks for."""
        tools = {tool.name: tool for tool in request.tools or ()}
        blocks = [block for message in request.messages for block in _blocks_of(message)]
        used = {block.id: block.name for block in blocks if isinstance(block, types.ToolUseContent)}
        names = valid_names([*tools, *used.values()], MAX_NAME_LENGTH)
        response = await model_request(
            self._model,
            self._messages(request, names, {id: names[name] for id, name in used.items()}),
            model_settings=self._settings_for(request),
            model_request_parameters=ModelRequestParameters(
                function_tools=[definition_of(tool, names[name]) for name, tool in tools.items()]
            ),
        )
        content = _content_of(response, {names[name]: name for name in tools})
        reason = response.finish_reason and _STOP_REASONS.get(response.finish_reason, response.finish_reason)
        if response.tool_calls:
            self._responses[_key(content)], reason = response, "toolUse"
        return types.CreateMessageResult(
            role="assistant",
            content=content[0] if len(content) == 1 else content,
            model=response.model_name or self._model.model_name,
            stop_reason=reason or "endTurn",
        )

    def _settings_for(self, request: types.CreateMessageRequestParams) -> ModelSettings:
        asked: ModelSettings = {}
        if request.temperature is not None:
            asked["temperature"] = request.temperature
        if request.stop_sequences:
            asked["stop_sequences"] = request.stop_sequences
        if request.tools and request.tool_choice and request.tool_choice.mode:
            asked["tool_choice"] = request.tool_choice.mode
        most = min(request.max_tokens, self._max_tokens, self._settings.get("max_tokens", self._max_tokens))
        return {**asked, **self._settings, "max_tokens": most}

    def _messages(
        self, request: types.CreateMessageRequestParams, names: dict[str, str], name_by_id: dict[str, str]
    ) -> list[ai.ModelMessage]:
        messages: list[ai.ModelMessage] = []
        parts: list[ai.ModelRequestPart] = [ai.SystemPromptPart(request.system_prompt)] if request.system_prompt else []
        for message in request.messages:
            blocks = _blocks_of(message)
            if message.role == "user":
                parts += [_request_part(block, name_by_id) for block in blocks]
                continue
            if parts:
                messages.append(ai.ModelRequest(parts))
                parts = []
            response = ai.ModelResponse([_response_part(block, names) for block in blocks])
            messages.append(self._responses.get(_key(blocks), response))
        return [*messages, ai.ModelRequest(parts)] if parts else messages


def _blocks_of(message: types.SamplingMessage) -> Sequence[_Block]:
    return message.content if isinstance(message.content, list) else [message.content]


def _key(blocks: Sequence[_Block]) -> bytes:
    return dump([block.to_wire() for block in blocks])


def _request_part(block: _Block, name_by_id: dict[str, str]) -> ai.ModelRequestPart:
    if isinstance(block, types.TextContent):
        return ai.UserPromptPart(block.text)
    if isinstance(block, types.ImageContent | types.AudioContent):
        if (part := decoded(block.data, block.mime_type)) is None:
            raise MCPError(INVALID_PARAMS, f"This client's model cannot read {block.mime_type:.100} as {block.type}")
        return ai.UserPromptPart([part])
    if isinstance(block, types.ToolUseContent):
        raise MCPError(INVALID_PARAMS, "A tool_use belongs in a message of the assistant")
    if (name := name_by_id.get(block.tool_use_id)) is None:
        raise MCPError(INVALID_PARAMS, f"The tool_result for {block.tool_use_id!r:.100} has no tool_use")
    parts = parts_of(block)
    if block.is_error:
        return ai.ToolReturnPart(name, as_text(parts), block.tool_use_id, outcome="failed")
    return ai.ToolReturnPart(name, as_one(parts), block.tool_use_id)


def _response_part(block: _Block, names: dict[str, str]) -> ai.ModelResponsePart:
    if isinstance(block, types.TextContent):
        return ai.TextPart(block.text)
    if isinstance(block, types.ToolUseContent):
        return ai.ToolCallPart(names[block.name], block.input, block.id)
    # Most vendors' APIs have no place for it, and pydantic-ai would leave it out in silence.
    raise MCPError(INVALID_PARAMS, f"This client's model takes no {block.type} in a message of the assistant")


def _content_of(response: ai.ModelResponse, own_names: dict[str, str]) -> list[_Block]:
    content: list[_Block] = []
    for part in response.parts:
        if isinstance(part, ai.TextPart):
            if content and isinstance(last := content[-1], types.TextContent):
                last.text += part.content  # older revisions take only one block
            else:
                content.append(types.TextContent(text=part.content))
        elif isinstance(part, ai.ToolCallPart):
            content.append(_tool_use(part, own_names))
        elif isinstance(part, ai.FilePart) and (part.content.is_image or part.content.is_audio):
            kind = types.ImageContent if part.content.is_image else types.AudioContent
            content.append(kind(data=part.content.base64, mime_type=part.content.media_type))
        elif not isinstance(part, ai.ThinkingPart):
            raise MCPError(INTERNAL_ERROR, f"The model answered with a {part.part_kind}, which sampling cannot carry")
    return content or [types.TextContent(text="")]


def _tool_use(part: ai.ToolCallPart, own_names: dict[str, str]) -> types.ToolUseContent:
    if part.tool_name not in own_names:
        raise MCPError(INTERNAL_ERROR, f"The model called {part.tool_name!r:.100}, which the request does not offer")
    try:
        arguments = arguments_of(part.args)
    except ValueError:
        problem = f"The model's arguments for {part.tool_name!r} are not a JSON object. maxTokens may be too low."
        raise MCPError(INTERNAL_ERROR, problem) from None
    return types.ToolUseContent(id=part.tool_call_id, name=own_names[part.tool_name], input=arguments)
