"""How the HTTP layer learns the status of upstreams, of which the core knows nothing."""

from typing import Protocol, runtime_checkable

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.runtime.services import Services
from duplex_mcp.telemetry.tally import Sample

STATUS_METHOD = "duplex-mcp/status"
"""Its result has `upstreams`: the status of each that its caller may know of."""


@runtime_checkable
class HasUpstreams(Protocol):
    """An extension that reports on every upstream, for an operator."""

    async def all_statuses(self, services: Services) -> list[JSONObject]: ...

    def upstream_samples(self, services: Services) -> list[Sample]: ...
