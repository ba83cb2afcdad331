"""Forwarding one request: what goes up, what comes back, and the task that it may become. It is sent only once."""

from typing import NamedTuple
from urllib.parse import unquote

from duplex_mcp.gateway.connection import RELATED_TASK, SHARED, Lease, UpstreamConnection, current_lease, in_own_words
from duplex_mcp.gateway.downstream import Downstream, has_tasks, with_tasks
from duplex_mcp.gateway.masking import secrets_in
from duplex_mcp.gateway.options import Account, ProxyOptions, UpstreamError, logger, need_in
from duplex_mcp.gateway.pool import Pool
from duplex_mcp.logs import escape_controls
from duplex_mcp.protocol import errors
from duplex_mcp.protocol.errors import MCPError, RemoteError, RequestTimeoutError, error_from_wire
from duplex_mcp.protocol.jsonrpc import META_CALL_TOKEN, JSONObject
from duplex_mcp_types import matrix
from duplex_mcp_types.method_names import COMPLETION_COMPLETE, RESOURCES_READ

# These describe one hop, so the gateway sets its own.
OWN_PARAMS = frozenset({"_meta", "inputResponses", "requestState", "task"})
_OWN_META = frozenset({
    "progressToken", META_CALL_TOKEN, RELATED_TASK, matrix.META_CLIENT_CAPABILITIES, matrix.META_CLIENT_INFO,
    matrix.META_LOG_LEVEL, matrix.META_PROTOCOL_VERSION, matrix.META_SERVER_INFO,
})  # fmt: skip
# A client would take these for the gateway's own, and might log in, or send its call again.
_OWN_CODES = frozenset({
    errors.PARSE_ERROR, errors.HEADER_MISMATCH, errors.UNSUPPORTED_REVISION, errors.FORBIDDEN, errors.UNAVAILABLE,
    errors.CALL_LOST, errors.LIMIT_EXCEEDED, errors.CONNECTION_CLOSED,
})  # fmt: skip


class UpstreamRequest(NamedTuple):
    """A request as it goes upstream, apart from what depends on its connection's era."""

    method: str
    params: JSONObject
    meta: JSONObject
    wants_progress: bool = False
    task_support: str | None = None


async def forward(
    pool: Pool, options: ProxyOptions, account: Account, lease: Lease, request: UpstreamRequest, task_timeout: float
) -> JSONObject:
    is_call = request.method != COMPLETION_COMPLETE
    downstream = lease.downstream
    connection = None if downstream.peer.id else pool.stateless_http(downstream.owner)
    if not (connection and connection.enter(lease)):
        connection = await pool.enter(lease, account, is_call=is_call)
    token = current_lease.set(lease)
    try:
        params = _params_for(connection, downstream, request)
        on_progress = lease.progress if request.wants_progress or connection.client.keeps_state else None
        result = await connection.client.forward(request.method, params, options.timeout, on_progress)
        if result.get("resultType") == "task" or ("task" in params and "task" in result):
            result = await _follow(lease, result, task_timeout)
    except BaseException as error:
        has_ended = isinstance(error, RemoteError) or (connection.is_stateless and getattr(error, "upstream", 0) == "")
        if need := need_in(error):
            has_ended = lease.was_turned_away
            connection.has_state &= not has_ended or connection.calls_begun > 1
            pool.leave(lease, is_abandoned=not has_ended)
            raise UpstreamError(errors.FORBIDDEN, str(error), need | {"may_have_run": not has_ended}) from None
        pool.leave(lease, is_abandoned=not has_ended, has_timed_out=isinstance(error, RequestTimeoutError))
        if isinstance(error, MCPError) and error.upstream != "":
            if isinstance(error, errors.ConnectionClosedError) or (getattr(error, "status", None) or 0) >= 500:
                pool.note_failure(error, in_own_words(error))
            raise _for_client(error, request.method, connection, options) from None
        raise
    finally:
        current_lease.reset(token)
    pool.leave(lease)
    pool.succeeded(connection)
    if options.login and result.get("isError"):
        result = connection.client.without_secrets(result)
    if type(result.get("_meta")) is dict and (meta := end_to_end(result.pop("_meta"))):
        result["_meta"] = meta
    return result


def end_to_end(meta: JSONObject) -> JSONObject:
    return {} if _OWN_META.issuperset(meta) else {key: value for key, value in meta.items() if key not in _OWN_META}


def _params_for(connection: UpstreamConnection, downstream: Downstream, request: UpstreamRequest) -> JSONObject:
    params, meta, peer = request.params, request.meta, downstream.peer
    if connection.is_stateless:
        # A session's client has no tasks of this era, so the gateway follows one for it.
        capabilities = downstream.own_capabilities
        meta[matrix.META_CLIENT_CAPABILITIES] = with_tasks(capabilities) if peer.id else capabilities
        if peer.log_level:
            meta[matrix.META_LOG_LEVEL] = peer.log_level
    elif request.task_support == "required" or (request.task_support == "optional" and has_tasks(peer.capabilities)):
        params |= {"task": {}} if connection.client.supports("tasks.requests.tools.call") else {}
    if not connection.client.has_request_streams:
        meta[META_CALL_TOKEN] = 0  # the client fills it in, and a server of ours echoes it in questions and logs
    if meta:
        params["_meta"] = meta
    return params


async def _follow(lease: Lease, handle: JSONObject, timeout: float) -> JSONObject:
    """Wait for the upstream's task, as a task of the gateway's if the client has those."""
    connection, task = lease.connection, handle.get("task", handle)  # revision 2025-11-25 nests it
    if not (isinstance(task, dict) and isinstance(task_id := task.get("taskId"), str)):
        raise UpstreamError(errors.INVALID_PARAMS, "It sent a task without a taskId")
    connection.tasks[task_id] = lease
    try:
        # A session's messages should name their task. If one did not, on a shared connection it could reach a stranger.
        if connection.is_stateless or connection.key.owner != SHARED:
            connection.end_turn(lease)
        await lease.recipient.become_task()
        if connection.is_stateless:
            return await connection.client.follow_task(handle, lease.progress)
        return await connection.client.follow_session_task(task_id, timeout)
    finally:
        connection.tasks.pop(task_id, None)


def _for_client(error: MCPError, method: str, connection: UpstreamConnection, options: ProxyOptions) -> MCPError:
    """The upstream's answer to the request passes. Of any other failure, the client learns only the status."""
    # The stateless era sends some answers with status 400 or 404. An error page is no JSON-RPC error.
    is_answer = isinstance(error, RemoteError) and (
        error.status is None or (error.status in (400, 404) and error.data != {"status": error.status})
    )
    if not is_answer:
        logger.warning("%s failed at the upstream server %r: %.2000s", method, options.name, connection.loggable(error))
        return in_own_words(error)
    wire = error.to_wire()
    if isinstance(options.target, str):
        wire = connection.client.without_secrets(
            wire, [options.target, unquote(options.target), *secrets_in(options.target)]
        )
    if error.code in _OWN_CODES:
        return UpstreamError(error.code, escape_controls(wire["message"][:2000]))  # it is logged too
    if method == RESOURCES_READ and error.code == errors.INVALID_PARAMS and "uri" in str(error.data):
        wire["code"] = errors.RESOURCE_NOT_FOUND  # each era has its own code for it
    return error_from_wire(wire)
