"""Whether each upstream answers, for /status and /metrics. Nothing here tells of its address or its credentials."""

from duplex_mcp.backends.base import SessionRecord
from duplex_mcp.gateway.downstream import NO_ROOTS, Downstream
from duplex_mcp.gateway.options import need_in
from duplex_mcp.gateway.upstream import Upstream
from duplex_mcp.protocol.errors import LIMIT_EXCEEDED, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.features.base import Provider
from duplex_mcp.server.server import Server
from duplex_mcp.telemetry.tally import Sample
from duplex_mcp_types.matrix import REVISIONS


class KnowsItsStatus(Provider):
    """A source of tools that is no MCP server, and so cannot be pinged."""

    is_ready = False
    """Whether it can list its tools."""

    def status(self) -> JSONObject:
        raise NotImplementedError


async def status_of(upstream: Upstream, downstream: Downstream) -> JSONObject:
    """Ping it as this client would reach it."""
    try:
        await upstream.ping(downstream)
    except MCPError as error:
        if need_in(error):
            return {"name": upstream.options.name, "status": "signed_out"}
        if error.code == LIMIT_EXCEEDED:
            return {"name": upstream.options.name, "status": "full", "error": error.message}
        return {"name": upstream.options.name, "status": "down", "error": error.message}
    return {"name": upstream.options.name, "status": "up"}


async def status_for_operator(upstream: Upstream) -> JSONObject:
    if upstream.pool.accounts.fixed is None and not isinstance(upstream.options.target, Server):
        # Only its users have credentials for it, so what they last met stands in for a ping.
        failure = upstream.pool.last_failure
        known = {"status": "down", "error": failure} if failure else {"status": "unknown" if failure is None else "up"}
        return {"name": upstream.options.name, **known}
    peer = SessionRecord("", "", False, REVISIONS[-1])
    return await status_of(upstream, Downstream("", False, False, None, peer, False, NO_ROOTS))


def samples_of(upstream: Upstream) -> list[Sample]:
    pool, labels = upstream.pool, {"upstream": upstream.options.name}
    samples = [Sample("duplex_mcp.upstream.connections", "gauge", "", "Processes or sessions", labels, pool.size)]
    if pool.last_failure is not None:
        about = "Whether the last contact with it succeeded"
        samples.append(Sample("duplex_mcp.upstream.up", "gauge", "", about, labels, int(not pool.last_failure)))
    return samples
