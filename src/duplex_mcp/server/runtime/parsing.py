"""From a body's bytes to messages and the client that they describe, within the limits."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from pydantic import ValidationError
from pydantic_core import SchemaValidator

from duplex_mcp.backends.base import SessionRecord
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import INVALID_PARAMS, INVALID_REQUEST, LIMIT_EXCEEDED, MCPError, limit_exceeded
from duplex_mcp.protocol.gate import declared_revision, session_revision, unsupported_revision
from duplex_mcp.protocol.json_limits import has_more_values, is_deeper, is_too_dense
from duplex_mcp.protocol.jsonrpc import (
    EnvelopeError,
    JSONObject,
    Message,
    Notification,
    Request,
    RequestId,
    Response,
    WireData,
    is_id,
    load,
    read_message,
)
from duplex_mcp.protocol.validation import describe_problems
from duplex_mcp.protocol.values import surrogate_in
from duplex_mcp_types import Model
from duplex_mcp_types.json_data import rewritten
from duplex_mcp_types.matrix import (
    META_CLIENT_CAPABILITIES,
    META_CLIENT_INFO,
    META_LOG_LEVEL,
    META_PROTOCOL_VERSION,
    METHODS,
    STATELESS_REVISIONS,
    Shape,
)
from duplex_mcp_types.method_names import INITIALIZE

if TYPE_CHECKING:
    from duplex_mcp_types import wire

Batch: TypeAlias = list[Message | EnvelopeError]
Incoming: TypeAlias = Message | Batch

_EXACT_PARAMS = frozenset({"name", "arguments", "uri", "inputResponses"})

_ID = rb'"id": ?(0|-?[1-9]\d{0,19}|"[\w.:-]{1,200}")'
_FIRST_ID = re.compile(rb'\{ ?(?:"\w+": ?"[^"\\]{0,200}", ?){0,2}' + _ID)
_LAST_ID = re.compile(rb", ?" + _ID + rb" ?\}$")


def read_incoming(body: bytes, limits: Limits) -> Incoming:
    if is_too_dense(body, limits.extra_containers):
        raise limit_exceeded("extra_containers", limits.extra_containers)
    mended: list[bytes] = []
    data = load(body, mended.append)
    if mended:
        _refuse_changed_values(json.loads(mended[0]), data)  # this parser keeps lone surrogates
    might_nest = len(body) > 2 * limits.nesting and body.count(b"{") + body.count(b"[") > limits.nesting
    if might_nest and isinstance(data, dict | list) and is_deeper(data, limits.nesting):
        raise limit_exceeded("nesting", limits.nesting)
    incoming = _read_batch(data, limits) if type(data) is list else read_message(data)
    if len(body) > limits.metadata_values:
        messages = incoming if isinstance(incoming, list) else [incoming]
        if has_more_values([_metadata(message) for message in messages], limits.metadata_values):
            raise limit_exceeded("metadata_values", limits.metadata_values)
    return incoming


def _refuse_changed_values(sent: Any, read: Any) -> None:
    """A handler must not act on a name, a text or an answer that differs from the one that was sent."""
    for message, as_read in zip(sent, read, strict=True) if type(sent) is list else [(sent, read)]:
        match message:
            case {"method": str(method), "params": dict(params)}:
                names = params.keys() & _EXACT_PARAMS if method in METHODS else params.keys() - {"_meta"}
                if problem := surrogate_in({name: params[name] for name in names}, "params"):
                    id = as_read.get("id")
                    raise EnvelopeError(problem, id if message is sent and is_id(id) else None)
            case {"result": dict(result)} if problem := surrogate_in({**result, "_meta": None}, "result"):
                # As an error it ends the question. A refusal would leave the handler waiting.
                del as_read["result"]
                as_read["error"] = MCPError(INVALID_PARAMS, f"The client's answer cannot be read: {problem}").to_wire()


def _read_batch(members: list[object], limits: Limits) -> Batch:
    if not members:
        raise EnvelopeError("a batch must not be empty")
    if len(members) > limits.batch_size:
        raise limit_exceeded("batch_size", limits.batch_size)
    return [_read_member(member) for member in members]


def _metadata(message: Message | EnvelopeError) -> list[object]:
    """The values of the params or result that become models, and so take much memory. Each other value is None."""
    if isinstance(message, Request | Notification):
        if message.method in METHODS:
            return [None if key == "arguments" else value for key, value in message.params.items()]
        return [value if key in ("_meta", "inputResponses") else None for key, value in message.params.items()]
    if isinstance(message, Response) and isinstance(message.outcome, dict):
        return [value if key in ("_meta", "roots", "content") else None for key, value in message.outcome.items()]
    return []


def _read_member(data: object) -> Message | EnvelopeError:
    try:
        return read_message(data)
    except EnvelopeError as error:
        return error


def id_of_refused(body: bytes, error: MCPError) -> RequestId | None:
    """The id of a request that was refused before it was read, if it stands first or last, as SDKs write it.

    On stdio, a refusal with no id would leave its client waiting.
    """
    if isinstance(error, EnvelopeError):
        return error.id
    found = error.code == LIMIT_EXCEEDED and (_FIRST_ID.match(body) or _LAST_ID.search(body[-300:]))
    return json.loads(found[1]) if found else None


def awaited_ids(incoming: Incoming) -> list[RequestId | None]:
    """One entry for each response that the client is owed."""
    if not isinstance(incoming, list):
        return [incoming.id] if isinstance(incoming, Request) else []
    return [member.id for member in incoming if isinstance(member, Request | EnvelopeError)]


def cancelled_id(cancellation: Notification) -> RequestId | None:
    """The request that a cancellation names, if it names one."""
    request_id: RequestId | None = cast("wire.CancelledNotificationParams", cancellation.params).get("requestId")
    return request_id if is_id(request_id) else None


def validated(shape: Shape, params: WireData, *, as_model: bool = True) -> object:
    """A message's params as their model. Without `as_model` they are only checked, which takes half the time."""
    given: wire.InputResponseRequestParams = params
    if "inputResponses" in given:  # each is checked against its own question, and the rest are ignored
        given = {**given, "inputResponses": {}}
        params = given
    try:
        return shape.from_wire(params) if as_model else _checker(shape)(params)
    except ValidationError as error:
        raise MCPError(INVALID_PARAMS, f"Invalid params:\n{describe_problems(error)}") from None


@cache
def _checker(model: type[Model]) -> Callable[[JSONObject], object]:
    model.model_rebuild()
    return SchemaValidator(rewritten(dict(model.__pydantic_core_schema__), _without_models)).validate_python


def _without_models(node: dict[str, Any]) -> Any:
    """The node of a pydantic-core schema that checks the same, and makes a dict in place of a model."""
    match node:
        case {"type": "model", "schema": {"type": "typed-dict"} as fields}:
            return {**fields, "ref": node["ref"]}
        case {"type": "model-fields", "fields": fields}:
            return {"type": "typed-dict", "fields": fields, "extra_behavior": "ignore"}
        case {"type": "model-field", "schema": schema}:
            field = {"type": "typed-dict-field", "schema": schema, "required": schema["type"] != "default"}
            field["schema"] = schema if field["required"] else schema["schema"]
            return field | {key: node[key] for key in node.keys() & {"validation_alias"}}
    return node


def initialize_peer(peer: SessionRecord, params: JSONObject) -> None:
    if peer.revision:
        raise MCPError(INVALID_REQUEST, "The session is already initialized")
    validated(METHODS[INITIALIZE].params, params)
    given = cast("wire.InitializeRequestParams", params)
    peer.revision = session_revision(given["protocolVersion"])
    peer.capabilities = cast(JSONObject, given["capabilities"])
    peer.client_info = cast(JSONObject, given["clientInfo"])


def stateless_peer(params: WireData) -> SessionRecord:
    """A stateless request's client. The types of these fields are validated with the params, before their use."""
    revision = declared_revision(params)
    if type(revision) is not str:
        raise MCPError(INVALID_PARAMS, f'Invalid params: "_meta" needs "{META_PROTOCOL_VERSION}"')
    if revision not in STATELESS_REVISIONS:
        raise unsupported_revision(revision)
    given: wire.RequestParams = params
    meta: WireData = given["_meta"]
    capabilities = meta.get(META_CLIENT_CAPABILITIES)
    if capabilities is None:
        raise MCPError(INVALID_PARAMS, f'Invalid params: "_meta" needs "{META_CLIENT_CAPABILITIES}"')
    return SessionRecord(
        "", "", False, revision, capabilities, meta.get(META_CLIENT_INFO), meta.get(META_LOG_LEVEL) or ""
    )
