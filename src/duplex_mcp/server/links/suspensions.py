"""Where a retry finds its call."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

from duplex_mcp.protocol.errors import limit_exceeded
from duplex_mcp.server.links.rounds import Suspension, call_gone

if TYPE_CHECKING:
    from duplex_mcp.server.worker import Worker


class Suspensions:
    """A worker's suspended calls, and for as long as their state is valid, the outcomes of those that ended."""

    def __init__(self, worker: Worker) -> None:
        self._limits = worker.limits
        self.live: dict[str, Suspension] = {}
        self._ended: OrderedDict[str, Suspension] = OrderedDict()
        self._ended_bytes = 0

    def admit(self, suspension: Suspension) -> None:
        if suspension.id not in self.live and len(self.live) >= self._limits.suspended_calls:
            raise limit_exceeded("suspended_calls", self._limits.suspended_calls)
        self.live[suspension.id] = suspension

    def retire(self, suspension: Suspension, *, keep: bool) -> None:
        self.live.pop(suspension.id, None)
        if not keep:
            self._forget(suspension)
            return
        self._ended[suspension.id] = suspension
        self._ended_bytes += suspension.kept_bytes
        while len(self._ended) > self._limits.suspended_calls or self._ended_bytes > self._limits.retry_cache_bytes:
            self._forget(next(iter(self._ended.values())))

    def find(self, id: str) -> Suspension:
        if found := self.live.get(id) or self._ended.get(id):
            return found
        raise call_gone()

    def clear(self) -> None:
        for suspension in list(self._ended.values()):
            self._forget(suspension)

    def _forget(self, suspension: Suspension) -> None:
        suspension.release()
        if self._ended.pop(suspension.id, None):
            self._ended_bytes -= suspension.kept_bytes
