"""One request from a client, and the way back to it."""

import logging
import marshal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from duplex_mcp.backends.base import SESSION_STREAM, Event, Kind, SessionRecord
from duplex_mcp.backends.budget import LARGE_BYTES
from duplex_mcp.protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    MISSING_CAPABILITY,
    RESOURCE_NOT_FOUND,
    MCPError,
    MissingCapabilityError,
)
from duplex_mcp.protocol.headers import ParameterHeaders
from duplex_mcp.protocol.jsonrpc import (
    META_CALL_TOKEN,
    UNKNOWN_CALL,
    JSONObject,
    RequestId,
    WireData,
    copy_json,
    dump,
    encode_notification,
    encode_response,
)
from duplex_mcp.protocol.projection import project
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.admission import NO_CHARGE, Charge
from duplex_mcp_types import LoggingLevel, Model, Result
from duplex_mcp_types.matrix import META_SERVER_INFO, METHODS, STATELESS_REVISIONS
from duplex_mcp_types.method_names import NOTIFICATIONS_MESSAGE, NOTIFICATIONS_PROGRESS

if TYPE_CHECKING:
    from duplex_mcp_types import wire

logger = logging.getLogger("duplex_mcp")

Outcome: TypeAlias = JSONObject | MCPError | None
"""A result, an error, or None for a call that was cancelled and gets no response."""

HeaderCheck: TypeAlias = Callable[[str, ParameterHeaders], None]
"""Given a tool's name and headers, raises unless the HTTP request repeats the arguments in them."""


class CachedResult(dict[str, Any]):
    """A result that is sent many times and never changed, so it is encoded once for each revision."""

    def __init__(self, result: JSONObject) -> None:
        super().__init__(result)
        self.encoded: dict[str, bytes] = {}
        self._marshalled = b""

    def copy(self) -> JSONObject:
        """A deep copy that may be changed. `marshal` is the quickest way to copy plain data."""
        try:
            self._marshalled = self._marshalled or marshal.dumps(dict(self))
            copy: JSONObject = marshal.loads(self._marshalled)
        except ValueError:  # it holds a subclass of str or dict
            copy = copy_json(self)
        return copy


class ResponseWriter:
    """Where a transport wants one request's messages. This base class discards them, and serves notifications."""

    __slots__ = ()

    async def send(self, event: Event) -> None:
        """Write a message that comes before the response."""

    def stream_name(self) -> str:
        """In a session, the stream that `send` has written to."""
        return SESSION_STREAM

    async def finish(self, response: bytes | None, error_code: int | None = None) -> None:
        """Write the response, or end without one. It never raises."""

    def restrict_to(self, guarded_request: Callable[[], JSONObject | None]) -> None:
        """Learn that not everyone may read what is written. Whoever resumes the stream is checked for this request."""

    def forbid_repeat(self) -> None:
        """Learn that the handler has begun its work, so no error may invite the client to send the request again."""

    async def release(self) -> None:
        """Close the connection, if the client can come back for the rest."""

    async def shared_stream(self) -> tuple[str, str] | None:
        """The stream and the reserved response, opened now, if any worker could write to them after this one dies."""
        return None


class Exchange:
    """One JSON-RPC request or notification, with its client and the writer of its response.

    A stateless request has a `peer` record of its own, with no id. A notification has no `id`.
    """

    __slots__ = (
        "caller",
        "charge",
        "check_headers",
        "id",
        "is_rewritten",
        "method",
        "on_abandon",
        "params",
        "peer",
        "progress_token",
        "result_type",
        "server_info",
        "writer",
    )

    def __init__(
        self,
        id: RequestId | None,
        method: str,
        params: JSONObject,
        peer: SessionRecord,
        caller: Caller,
        writer: ResponseWriter,
        charge: Charge = NO_CHARGE,
    ) -> None:
        self.id = id
        self.method = method
        self.params: WireData = params
        self.is_rewritten = False
        """Whether an extension has replaced the params that the client sent."""
        self.peer = peer
        self.caller = caller
        self.writer = writer
        self.charge = charge
        self.result_type: type[Model] = Result
        self.server_info: JSONObject | None = None
        self.check_headers: HeaderCheck | None = None
        self.progress_token: RequestId | None = None
        self.on_abandon: Callable[[Exchange], None] | None = None

    def abandon(self) -> None:
        """The client no longer wants the response."""
        if self.on_abandon:
            self.on_abandon(self)

    async def notify(self, method: str, params: WireData) -> None:
        if method == NOTIFICATIONS_PROGRESS and "progressToken" not in params:
            if self.progress_token is None:
                return
            progress: wire.ProgressNotificationParams = params
            progress = {"progressToken": self.progress_token, **progress}
            params = progress
        if wants(self.peer, method, params):
            if method == NOTIFICATIONS_MESSAGE:
                params = self.with_call_token(params)
            await self.writer.send(notification_event(method, params, self.peer.revision))

    def with_call_token(self, params: JSONObject) -> JSONObject:
        """Echo the request's token in a log or a request. On stdio, nothing else tells the client whose that is."""
        request: wire.RequestParams = self.params
        meta: wire.RequestMetaObject | None = request.get("_meta")
        if not isinstance(meta, dict) or type(token := meta.get(META_CALL_TOKEN)) is not int:
            return params
        if params.get("_meta", {}).get(META_CALL_TOKEN) == UNKNOWN_CALL:
            return params
        return {**params, "_meta": {**params.get("_meta", {}), META_CALL_TOKEN: token}}

    def encode(self, outcome: JSONObject | MCPError, shape: type[Model] | None = None) -> bytes | MCPError:
        """The outcome as this client's revision has it, for `respond` to send any number of times."""
        try:
            if isinstance(outcome, MCPError):
                return error_for(outcome, self.peer.revision)
            return dump(self._projected(outcome, shape or self.result_type))
        except Exception as error:
            return self._unsendable(error)

    async def respond(self, outcome: Outcome | bytes) -> None:
        self.on_abandon = None
        if outcome is None or self.id is None:
            await self.writer.finish(None)
            return
        try:
            if isinstance(outcome, MCPError):
                outcome = error_for(outcome, self.peer.revision)
            elif isinstance(outcome, CachedResult):
                outcome = self._reused(outcome)
            elif isinstance(outcome, dict):
                outcome = self._projected(outcome, self.result_type)
            response = encode_response(self.id, outcome)
        except Exception as error:
            outcome = self._unsendable(error)
            response = encode_response(self.id, outcome)
        await self.deliver(response, outcome.code if isinstance(outcome, MCPError) else None)

    async def deliver(self, response: bytes, error_code: int | None) -> None:
        """Write an encoded response. A large one is replaced by an error if its caller already holds too much."""
        if len(response) > LARGE_BYTES:
            if refusal := self.charge.response_refusal():
                refusal.message += ". The call ran, but its result could not be kept."
                response, error_code = encode_response(self.id, refusal), refusal.code
            self.charge.add(len(response))
        await self.writer.finish(response, error_code)

    def _projected(self, result: JSONObject, shape: type[Model]) -> JSONObject:
        if self.peer.revision:
            result = project(result, shape, self.peer.revision)  # a new dict
        if self.server_info:
            stamped: wire.Result = result  # type: ignore[assignment]
            meta: WireData = {META_SERVER_INFO: self.server_info, **(stamped.get("_meta") or {})}
            stamped["_meta"] = meta
        return result

    def _reused(self, result: CachedResult) -> bytes:
        revision = self.peer.revision
        if revision not in result.encoded:
            result.encoded[revision] = dump(self._projected(result, self.result_type))
        return result.encoded[revision]

    def _unsendable(self, error: Exception) -> MCPError:
        if isinstance(error, MCPError):
            logger.error("The result of %s cannot be sent: %s", self.method, error)
            return MCPError(error.code, error.message)
        logger.error("The outcome of %s is not JSON", self.method, exc_info=error)
        return internal_error()


def internal_error() -> MCPError:
    return MCPError(INTERNAL_ERROR, "Internal error. The server's log has the cause.")


def tool_failure(text: str) -> JSONObject:
    result: wire.CallToolResult = {"content": [{"type": "text", "text": text}], "isError": True}
    return cast(JSONObject, result)


def error_for(error: MCPError, revision: str) -> MCPError:
    """The error with its revision's code, as a copy that holds on to no stack frame."""
    code = error.code
    if revision in STATELESS_REVISIONS:
        if isinstance(error, MissingCapabilityError):
            return MCPError(MISSING_CAPABILITY, error.message, {"requiredCapabilities": {}, **(error.data or {})})
        code = INVALID_PARAMS if code == RESOURCE_NOT_FOUND else code
    dump(error.to_wire())  # raises here, where it can still be replaced, if its data is not JSON
    return MCPError(code, error.message, error.data)


def wants(peer: SessionRecord, method: str, params: WireData) -> bool:
    if method != NOTIFICATIONS_MESSAGE:
        return True
    log: wire.LoggingMessageNotificationParams = params
    return peer.log_level != "" and LoggingLevel(log["level"]).is_enabled(LoggingLevel(peer.log_level))


def notification_event(method: str, params: JSONObject | list[Any], revision: str) -> Event:
    known = METHODS.get(method)
    if known and isinstance(params, dict):
        params = project(params, known.params, revision)
    return Event(kind_of(method), encode_notification(method, params))


def kind_of(method: str) -> Kind:
    if method in (NOTIFICATIONS_MESSAGE, NOTIFICATIONS_PROGRESS):
        return Kind.LOG
    return Kind.CHANGE if method in METHODS and METHODS[method].listen_filter else Kind.NOTICE


def missed_params(count: int) -> JSONObject:
    """The log message that tells a client of a gap."""
    data = {"message": f"{count} messages were dropped, because the buffer for this client was full", "missed": count}
    params: wire.LoggingMessageNotificationParams = {"level": "warning", "logger": "duplex_mcp", "data": data}
    return cast(JSONObject, params)


def missed_notice(count: int) -> bytes:
    return encode_notification(NOTIFICATIONS_MESSAGE, missed_params(count))
