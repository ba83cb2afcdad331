"""The protocol's tools and their results, as pydantic-ai has them."""

from collections.abc import Sequence
from contextlib import suppress
from email.message import Message
from typing import TypeAlias

from pydantic_ai.messages import BinaryContent
from pydantic_ai.tools import ToolAnnotations, ToolDefinition

import duplex_mcp_types as types
from duplex_mcp.openapi.responses import is_text
from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp.protocol.values import decode_base64, parse_json

Part: TypeAlias = str | BinaryContent

_READABLE = ("image/", "audio/", "video/", "application/pdf")


def definition_of(tool: types.Tool, name: str) -> ToolDefinition:
    entry, hints = tool.to_wire(), tool.annotations or types.ToolAnnotations()
    return ToolDefinition(
        name=name,
        description=tool.description or tool.title,
        parameters_json_schema={"properties": {}, **entry["inputSchema"]},
        return_schema=entry.get("outputSchema"),
        annotations=ToolAnnotations(
            read_only=hints.read_only_hint,
            destructive=hints.destructive_hint,
            idempotent=hints.idempotent_hint,
            open_world=hints.open_world_hint,
        ),
    )


def arguments_of(written: str | JSONObject | None) -> JSONObject:
    """A model's arguments, with the digits that pydantic-ai's own parsing would round away. Raises ValueError."""
    arguments = parse_json(written.encode()) if written and isinstance(written, str) else written or {}
    if not isinstance(arguments, dict):
        raise ValueError("they must be a JSON object")
    return arguments


def is_for_model(block: types.ContentBlock) -> bool:
    audience = block.annotations.audience if block.annotations else None
    return not audience or "assistant" in audience


def parts_of(result: types.CallToolResult | types.ToolResultContent) -> list[Part]:
    """All that a result has for a model. A sentence takes the place of what the model is not given."""
    parts: list[Part] = []
    for block in result.content:
        parts += _parts_of_block(block) if is_for_model(block) else [f"[Left out: {block.type} for the user only]"]
    if result.structured_content is not None and not _is_repeated(result.structured_content, parts):
        parts.append(dump(result.structured_content).decode())
    return parts


def as_one(parts: Sequence[Part]) -> Part | list[Part]:
    return [*parts] if len(parts) > 1 else parts[0] if parts else ""


def as_text(parts: Sequence[Part]) -> str:
    """For an error, which models' APIs take only as text."""
    texts = (part if isinstance(part, str) else f"[Left out of this error: {part.media_type}]" for part in parts)
    return "\n".join(texts) or "The tool failed, and did not say why."


def decoded(data: str, media_type: str) -> Part | None:
    """Text is given as text, since vendors take few of its types as files. None if no model could read it."""
    bare_type = media_type.partition(";")[0].strip().lower()
    if not (is_text(bare_type) or bare_type.startswith(_READABLE)):
        return None
    try:
        content = decode_base64(data)
    except ValueError:
        raise MCPError(INVALID_PARAMS, f"The server's {media_type:.100} content is not base64") from None
    if not is_text(bare_type):
        return BinaryContent.narrow_type(BinaryContent(content, media_type=bare_type))
    header = Message()
    header["content-type"] = media_type
    with suppress(ValueError, LookupError):
        return content.decode(header.get_content_charset("utf-8"))
    return None


def _parts_of_block(block: types.ContentBlock) -> list[Part]:
    if isinstance(block, types.TextContent):
        return [block.text]
    if isinstance(block, types.ImageContent | types.AudioContent):
        part = decoded(block.data, block.mime_type)
        return [f"[Left out: {block.type}, since a model cannot read {block.mime_type}]" if part is None else part]
    if isinstance(block, types.ResourceLink):
        link = {key: value for key, value in block.to_wire().items() if key not in ("icons", "annotations", "_meta")}
        return [dump(link).decode()]
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return [f"Resource {resource.uri}:\n{resource.text}"]
    media_type = resource.mime_type or "application/octet-stream"
    if (part := decoded(resource.blob, media_type)) is not None:
        return [f"Resource {resource.uri}:", part]
    return [f"[Left out: the resource {resource.uri}, since a model cannot read {media_type}]"]


def _is_repeated(structured: object, parts: Sequence[Part]) -> bool:
    """Whether a text says the same. Most servers repeat structured content, and put a plain value under `result`."""
    for text in (part for part in parts if isinstance(part, str)):
        try:
            value = load(text.encode())
        except MCPError:
            value = text
        if structured in (value, {"result": value}, {"result": text}):
            return True
    return False
