"""JSON-RPC envelopes, from and to bytes.

Written by hand, because the schema's own envelope types accept an id of `null` or `true`.
What is encoded here holds no raw line break of any kind, so it fits one SSE `data` line or one stdio line.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

from duplex_mcp.protocol.errors import INVALID_REQUEST, PARSE_ERROR, MCPError, error_from_wire
from duplex_mcp.protocol.values import parse_json, write_json

RequestId: TypeAlias = str | int
JSONObject: TypeAlias = dict[str, Any]
WireData: TypeAlias = Any
"""Params or a result, whose type depends on the method. To read its keys, assign it to a variable that is annotated
with a TypedDict of `duplex_mcp_types.wire`: mypy then checks them, and unlike `cast` it costs no call."""

META_PARTIAL = "duplex-mcp/partial"  # marks a page of a list that lacks the entries of a source that failed
META_CALL_TOKEN = "duplex-mcp/callToken"
"""A key of a request's `_meta`. Our server echoes it in that call's logs and requests, to say whose they are."""
UNKNOWN_CALL = 0
"""As that token in a log or a request: it may belong to any of the session's calls, whichever stream it came on."""


@dataclass(slots=True)
class Request:
    id: RequestId
    method: str
    params: JSONObject


@dataclass(slots=True)
class Notification:
    method: str
    params: JSONObject


@dataclass(slots=True)
class Response:
    id: RequestId | None
    outcome: JSONObject | MCPError


Message: TypeAlias = Request | Notification | Response


class EnvelopeError(MCPError):
    """A message that is not JSON-RPC. `id` is the request's, where it could be read."""

    def __init__(self, reason: str, id: RequestId | None = None) -> None:
        super().__init__(INVALID_REQUEST, f"Invalid request: {reason}")
        self.id = id


_HIGH_SURROGATE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    b"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH_SURROGATE, _LOW_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE)
)


def load(body: bytes, on_mended: Callable[[bytes], None] | None = None) -> Any:
    """A body's JSON. `on_mended` gets a body in which lone surrogates became U+FFFD, and may refuse it."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        try:
            return parse_json(body)
        except ValueError:
            # Half an emoji, as JavaScript writes it after cutting a string, is valid JSON that UTF-8 cannot hold.
            if (mended := _replace_lone_surrogates(body)) == body:
                raise
            data = parse_json(mended)
            if on_mended:
                on_mended(body)
            return data
    except ValueError as error:
        raise MCPError(PARSE_ERROR, f"Parse error: {error}") from None


def _replace_lone_surrogates(body: bytes) -> bytearray:
    """A copy with U+FFFD for each lone surrogate escape. `re.sub` would hold an object for each match."""
    mended = bytearray(body)
    # With escaped backslashes masked, each backslash that is left starts an escape.
    for escape in _LONE_SURROGATE.finditer(body.replace(b"\\\\", b"__")):
        mended[escape.start() : escape.end()] = rb"\ufffd"
    return mended


def is_id(value: object) -> TypeGuard[RequestId]:
    return type(value) is str or type(value) is int


def read_message(data: Any) -> Message:
    """Check one decoded message's envelope."""
    if type(data) is not dict:
        raise EnvelopeError("a message must be a JSON object")
    id = data.get("id")
    if id is not None and not is_id(id):
        raise EnvelopeError('"id" must be a string or an integer')
    if data.get("jsonrpc") != "2.0":
        raise EnvelopeError('"jsonrpc" must be "2.0"', id)
    if "method" not in data:
        return _read_response(data, id)
    method, params = data["method"], data.get("params")
    if type(method) is not str:
        raise EnvelopeError('"method" must be a string', id)
    if params is None:
        params = {}
    elif type(params) is not dict:
        raise EnvelopeError('"params" must be an object', id)
    if id is not None:
        return Request(id, method, params)
    if "id" in data:
        raise EnvelopeError('"id" must not be null')
    return Notification(method, params)


def _read_response(data: JSONObject, id: RequestId | None) -> Response:
    result, error = data.get("result"), data.get("error")
    if error is None and id is not None and (type(result) is dict or (result is None and "result" in data)):
        return Response(id, result or {})
    if result is None and type(error) is dict and type(error.get("code")) is int and type(error.get("message")) is str:
        return Response(id, error_from_wire(error))
    raise EnvelopeError('a message needs a "method", an "id" with a "result" object, or an "error"', id)


def dump(data: Any) -> bytes:
    encoded = write_json(data)
    if encoded.isascii():
        return encoded
    # Legal in JSON strings, but common line readers split on these three.
    for character, escape in ((b"\xe2\x80\xa8", rb"\u2028"), (b"\xe2\x80\xa9", rb"\u2029"), (b"\xc2\x85", rb"\u0085")):
        encoded = encoded.replace(character, escape)
    return encoded


def encode_request(id: RequestId, method: str, params: JSONObject) -> bytes:
    return dump({"jsonrpc": "2.0", "id": id, "method": method, "params": params})


def encode_notification(method: str, params: JSONObject | list[Any] | None = None) -> bytes:
    message = {"jsonrpc": "2.0", "method": method}
    return dump({**message, "params": params} if params else message)


def encode_response(id: RequestId | None, outcome: JSONObject | bytes | MCPError) -> bytes:
    """A result may come as bytes that `dump` made earlier. An error for an unreadable request has no id."""
    if isinstance(outcome, MCPError):
        return dump({"jsonrpc": "2.0", **({} if id is None else {"id": id}), "error": outcome.to_wire()})
    if isinstance(outcome, bytes):
        return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (dump(id), outcome)
    return dump({"jsonrpc": "2.0", "id": id, "result": outcome})


def copy_json(data: Any) -> Any:
    """A deep copy of wire data. It is much quicker than `copy.deepcopy`."""
    if isinstance(data, dict):
        return {key: copy_json(value) if isinstance(value, (dict, list)) else value for key, value in data.items()}
    if isinstance(data, list):
        return [copy_json(item) for item in data]
    return data
