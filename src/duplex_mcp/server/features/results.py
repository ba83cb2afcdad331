"""From a function's return value to the result of a tool, prompt or resource."""

import base64
import dataclasses
import functools
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from types import NoneType
from typing import TYPE_CHECKING, Any, Never, NoReturn, TypeVar, cast

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_json

from duplex_mcp.protocol.errors import ResourceNotFoundError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.validation import describe_problems, result_validator
from duplex_mcp.protocol.values import replace_surrogates, to_json_data, write_json
from duplex_mcp.server.features.function import Function
from duplex_mcp.server.features.options import UncheckedSchema
from duplex_mcp.server.features.schemas import json_types_only, output_checker, output_schema
from duplex_mcp.server.features.signature import union_members, walk
from duplex_mcp_types import (
    BlobResourceContents,
    CallToolResult,
    ContentBlock,
    GetPromptResult,
    Model,
    PromptMessage,
    ReadResourceResult,
    TextResourceContents,
)
from duplex_mcp_types.json_data import NotJSONError, Serializer

if TYPE_CHECKING:
    from duplex_mcp_types import wire

T = TypeVar("T")

logger = logging.getLogger("duplex_mcp")


def _refusal(problem: str) -> ToolError:
    """The error for a result that cannot be sent. It is logged too, since only the server's author can mend it."""
    logger.error("A result cannot be sent: %s", problem)
    return ToolError(f"The call has run, but its result cannot be sent: {problem}")


def json_data(value: Any) -> Any:
    """A return value as JSON data. Raises a ToolError that names the place of what JSON cannot hold."""
    return _converted(value, to_json_data)


def _converted(value: Any, convert: Callable[[Any], T]) -> T:
    try:
        return convert(value)
    except NotJSONError as error:
        error.root = "result"
        raise _refusal(str(error)) from None
    except ValueError:
        if replace_surrogates(value) is not value:
            json_data(value)  # it names the place, which pydantic's error does not
        raise


def _valid_text(text: str) -> str:
    """Python's text can hold a lone surrogate, as in a file name that is not UTF-8. JSON in UTF-8 cannot."""
    if not text.isascii():
        json_data(text)
    return text


def _written(data: Any, value: Any) -> str:
    """The JSON data of a value as text. A U+FFFD in it may stand for a lone surrogate in the value."""
    text = _converted(data, write_json).decode()
    if "\ufffd" in text and replace_surrogates(value) is not value:
        json_data(value)  # it names the place, unless that is a key inside a model
        raise _refusal("result holds text that is not valid Unicode")
    return text


def _json_text(value: Any) -> str:
    return _written(json_data(value), value)


@dataclass(frozen=True, slots=True)
class _Media:
    data: bytes
    mime_type: str

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray | memoryview):
            raise TypeError(f"{type(self).__name__} takes raw bytes, not {type(self.data).__name__}")
        if "/" not in self.mime_type:
            raise ValueError(f'mime_type is a media type such as "image/png" or "audio/wav", not {self.mime_type!r}')


class Image(_Media):
    """An image for a handler to return, from its raw bytes."""

    __slots__ = ()


class Audio(_Media):
    """A sound for a handler to return, from its raw bytes."""

    __slots__ = ()


_WIRE_BLOCKS: tuple[type[Model], ...] = union_members(ContentBlock)
_BLOCK_TYPES: tuple[type, ...] = (Image, Audio, *_WIRE_BLOCKS)
_BYTES_ADVICE = "bytes need a media type: return Image(data, mime_type) or Audio(data, mime_type)"


def text_block(text: str) -> "wire.TextContent":
    return {"type": "text", "text": text}


def base64_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def to_block(value: Any) -> "wire.ContentBlock":
    if isinstance(value, str):
        return text_block(_valid_text(value))
    if isinstance(value, Image):
        return {"type": "image", "data": base64_text(value.data), "mimeType": value.mime_type}
    if isinstance(value, Audio):
        return {"type": "audio", "data": base64_text(value.data), "mimeType": value.mime_type}
    if isinstance(value, _WIRE_BLOCKS):
        return cast("wire.ContentBlock", json_data(value))
    if isinstance(value, bytes | bytearray | memoryview):
        raise _refusal(f"result: {_BYTES_ADVICE}")
    return text_block(_json_text(value))


_SAYS_NOTHING = (Any, object, str, NoneType, NoReturn, Never, list, list[Any], tuple)  # a bare list may hold blocks
_NOT_DATA = (*_BLOCK_TYPES, CallToolResult)
_CONTENTS = (TextResourceContents, BlobResourceContents)


class ToolOutput:
    """What a tool's function returns: its output `schema`, if it has one, and `result(value)` for each call.

    `stated` is a handwritten schema to show in place of the one that the return type makes. With one, `check(result)`
    raises unless a result fits it.
    """

    def __init__(self, function: Function, stated: JSONObject | None = None) -> None:
        if function.returns is bytes:
            raise TypeError(f"{function.label} returns bytes, and {_BYTES_ADVICE}")
        structured = _StructuredOutput(function) if _is_structured(function.returns) else None
        self.schema = stated or (structured.schema if structured else None)
        self.result: Callable[[Any], Any] = structured.result if structured else unstructured_result
        self.check = _stated_check(stated) if stated and not isinstance(stated, UncheckedSchema) else None


class _StructuredOutput:
    """A declared return type. Older revisions take only an object, so anything else is sent as {"result": ...}."""

    def __init__(self, function: Function) -> None:
        with json_types_only(f"{function.label} returns"):
            adapter: TypeAdapter[Any] = TypeAdapter(function.returns)
            schema = output_schema(adapter)
        self._core_schema = dict(adapter.core_schema)
        self._wrapped = schema.get("type") != "object"
        if self._wrapped:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"type": "object", "properties": {"result": schema}, "required": ["result"], **shared}
        self.schema = schema
        self._is_scalar = function.returns in (int, float, bool)  # once validated, these always fit their schema
        self._scalar_type = function.returns if self._is_scalar else None  # a value of this type needs no validation
        self._checker: Callable[[JSONObject], object] | None = None

    def result(self, value: Any) -> "wire.CallToolResult":
        if type(value) is self._scalar_type and (type(value) is not float or math.isfinite(value)):
            text = to_json(value).decode()
            return {"content": [{"type": "text", "text": text}], "structuredContent": {"result": value}}
        if isinstance(value, CallToolResult):
            return cast("wire.CallToolResult", json_data(value))
        data = _converted(value, self._serialized)
        structured = {"result": data} if self._wrapped else data
        text = _valid_text(data) if type(data) is str else _written(data, value)
        if not self._is_scalar:
            self._check(structured)
        return {"content": [{"type": "text", "text": text}], "structuredContent": structured}

    @functools.cached_property
    def _validate(self) -> Callable[..., Any]:
        return result_validator(self._core_schema).validate_python

    @functools.cached_property
    def _serialize(self) -> Serializer:
        return Serializer(self._core_schema)

    def _serialized(self, value: Any) -> Any:
        try:
            checked = self._validate(value, by_name=True)
        except ValidationError as error:
            kinds = {problem["type"] for problem in error.errors(include_input=False)}
            if kinds == {"finite_number"}:
                raise _refusal(f"it holds NaN or an infinity:\n{describe_problems(error)}") from None
            if kinds <= {"extra_forbidden", "unexpected_keyword_argument", "inexact"}:
                raise _refusal(f"its declared type would change it:\n{describe_problems(error)}") from None
            raise
        return self._serialize(checked)

    def _check(self, structured: JSONObject) -> None:
        """pydantic trusts an instance, though its fields may have been assigned, or left at an unchecked default."""
        self._checker = self._checker or output_checker(self.schema)
        try:
            self._checker(structured)
        except ValidationError as error:
            raise _refusal(f"it does not fit the tool's output schema:\n{describe_problems(error)}") from None


def _stated_check(schema: JSONObject) -> Callable[[JSONObject], Awaitable[None]]:
    from duplex_mcp.protocol.jsonschema import BoundedValidator  # late: jsonschema is slow to import

    validator = BoundedValidator.of_own(schema, "output_schema", formats=True)

    async def check(result: JSONObject) -> None:
        if result.get("isError"):
            return
        if "structuredContent" not in result:
            raise _refusal("the tool has an output schema, so it must return a dict or a model")
        if problems := await validator.result_problems(result["structuredContent"]):
            raise _refusal("it does not fit the tool's output schema:\n" + "\n".join(map(str, problems)))

    return check


def _is_structured(annotation: Any) -> bool:
    if all(member in _SAYS_NOTHING for member in union_members(annotation, through_aliases=False)):
        return False
    return bytes not in union_members(annotation) and not any(part in _NOT_DATA for part in walk(annotation))


def unstructured_result(value: Any) -> "wire.CallToolResult":
    if isinstance(value, str):
        return {"content": [text_block(_valid_text(value))]}
    if value is None:
        return {"content": []}
    if isinstance(value, _BLOCK_TYPES):
        return {"content": [to_block(value)]}
    if isinstance(value, CallToolResult):
        return cast("wire.CallToolResult", json_data(value))
    if isinstance(value, list | tuple) and any(isinstance(item, _BLOCK_TYPES) for item in value):
        return {"content": [to_block(item) for item in value]}
    if isinstance(value, dict | BaseModel) or dataclasses.is_dataclass(value):
        data = json_data(value)
        content: list[wire.ContentBlock] = [text_block(_written(data, value))]
        return {"content": content, "structuredContent": data} if isinstance(data, dict) else {"content": content}
    return {"content": [to_block(value)]}


def prompt_result(value: Any, description: str | None) -> "wire.GetPromptResult":
    """The result of `prompts/get` for what a prompt's function returned."""
    if isinstance(value, GetPromptResult):
        return cast("wire.GetPromptResult", json_data(value))
    messages = [_message(item) for item in (value if isinstance(value, list | tuple | Iterator) else [value])]
    return {"description": description, "messages": messages} if description else {"messages": messages}


def _message(value: Any) -> "wire.PromptMessage":
    if isinstance(value, PromptMessage):
        return cast("wire.PromptMessage", json_data(value))
    if isinstance(value, dict) and value.keys() == {"role", "content"}:
        content = value["content"] if isinstance(value["content"], dict) else to_block(value["content"])
        return cast(
            "wire.PromptMessage", json_data(PromptMessage.from_wire({"role": value["role"], "content": content}))
        )
    if value is None:
        raise TypeError("A prompt returns a message or a list of them, not None")
    return {"role": "user", "content": to_block(value)}


def resource_result(value: Any, uri: str, mime_type: str | None) -> "wire.ReadResourceResult":
    """The result of `resources/read` for what a resource's function returned."""
    if value is None:
        raise ResourceNotFoundError(uri)
    if isinstance(value, ReadResourceResult):
        return cast("wire.ReadResourceResult", json_data(value))
    several = isinstance(value, list) and any(isinstance(item, _CONTENTS) for item in value)
    return {"contents": [_contents(item, uri, mime_type) for item in (value if several else [value])]}


def _contents(value: Any, uri: str, mime_type: str | None) -> "wire.TextResourceContents | wire.BlobResourceContents":
    if isinstance(value, _CONTENTS):
        return cast("wire.TextResourceContents | wire.BlobResourceContents", json_data(value))
    if isinstance(value, Image | Audio):
        return {"uri": uri, "mimeType": value.mime_type, "blob": base64_text(value.data)}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"uri": uri, "mimeType": mime_type or "application/octet-stream", "blob": base64_text(bytes(value))}
    if isinstance(value, str):
        return {"uri": uri, "mimeType": mime_type or "text/plain", "text": _valid_text(value)}
    return {"uri": uri, "mimeType": mime_type or "application/json", "text": _json_text(value)}
