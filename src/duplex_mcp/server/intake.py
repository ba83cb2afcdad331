"""From a body's bytes to messages, within the limits."""

from typing import TypeAlias

from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import limit_exceeded
from duplex_mcp.protocol.jsonrpc import EnvelopeError, Message, Request, RequestId, is_deeper, load, read_message

Batch: TypeAlias = list[Message | EnvelopeError]
Incoming: TypeAlias = Message | Batch


def read_incoming(body: bytes, limits: Limits) -> Incoming:
    data = load(body)
    might_nest = len(body) > 4096 or body.count(b"{") + body.count(b"[") > limits.nesting
    if might_nest and isinstance(data, dict | list) and is_deeper(data, limits.nesting):
        raise limit_exceeded("nesting", limits.nesting)
    if type(data) is not list:
        return read_message(data)
    if not data:
        raise EnvelopeError("a batch must not be empty")
    if len(data) > limits.batch_size:
        raise limit_exceeded("batch_size", limits.batch_size)
    return [_read_member(member) for member in data]


def _read_member(data: object) -> Message | EnvelopeError:
    try:
        return read_message(data)
    except EnvelopeError as error:
        return error


def awaited_ids(incoming: Incoming) -> list[RequestId | None]:
    """One entry for each response that the client is owed."""
    members = incoming if isinstance(incoming, list) else [incoming]
    return [member.id for member in members if isinstance(member, Request | EnvelopeError)]
