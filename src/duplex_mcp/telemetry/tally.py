"""The counts behind /metrics, as plain data that needs no OpenTelemetry and can be sent to another worker.

The SDK's own histograms cost too much for each call to be kept on by default, and hold one process's counts only.
"""

from bisect import bisect_left
from collections import Counter
from typing import Literal, NamedTuple

from duplex_mcp.protocol import errors
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp_types.method_names import PROMPTS_GET, TOOLS_CALL

OTHER = "_OTHER"
MAX_TEXT = 256
MAX_SERIES = 2000
BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
NAME_LABELS = {TOOLS_CALL: "gen_ai.tool.name", PROMPTS_GET: "gen_ai.prompt.name"}

_CALLER_ERROR_CODES = (
    errors.PARSE_ERROR,
    errors.INVALID_REQUEST,
    errors.METHOD_NOT_FOUND,
    errors.INVALID_PARAMS,
    errors.RESOURCE_NOT_FOUND,
)


def outcome_labels(method: str, outcome: JSONObject | MCPError | None, *, is_sender: bool) -> dict[str, str]:
    """A request that the sender got wrong is no error of its receiver's."""
    if isinstance(outcome, MCPError):
        is_error = is_sender or outcome.code not in _CALLER_ERROR_CODES
        return dict.fromkeys(("rpc.status_code", "error.type") if is_error else ("rpc.status_code",), str(outcome.code))
    return {"error.type": "tool_error"} if outcome and method == TOOLS_CALL and outcome.get("isError") is True else {}


class Sample(NamedTuple):
    """One series of a metric. For a histogram, `value` is the sum, and `buckets` has the count in each bucket."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: str
    description: str
    labels: dict[str, str]
    value: float
    buckets: tuple[int, ...] = ()


class _Durations:
    __slots__ = ("buckets", "total")

    def __init__(self) -> None:
        self.buckets = [0] * (len(BUCKETS) + 1)
        self.total = 0.0


class Tally:
    """One worker's requests."""

    def __init__(self) -> None:
        self.refusals: Counter[int] = Counter()
        """HTTP requests for which no handler ran, by their status."""
        self._durations: dict[tuple[str, str, tuple[tuple[str, str], ...]], _Durations] = {}

    def record(self, method: str, name: str, outcome: JSONObject | MCPError | None, seconds: float) -> None:
        key = method, name, tuple(outcome_labels(method, outcome, is_sender=False).items())
        if (durations := self._durations.get(key)) is None:
            if len(self._durations) >= MAX_SERIES:  # an upstream chooses its tools' names, and its errors' codes
                key = OTHER, "", (("error.type", OTHER),) if "error.type" in dict(key[2]) else ()
            durations = self._durations.setdefault(key, _Durations())
        durations.buckets[bisect_left(BUCKETS, seconds)] += 1
        durations.total += seconds

    def samples(self) -> list[Sample]:
        samples = []
        for (method, name, outcome), each in self._durations.items():
            labels = {"mcp.method.name": method, **({NAME_LABELS[method]: name} if name else {}), **dict(outcome)}
            about = "Requests, as their receiver timed them"
            samples.append(
                Sample("mcp.server.operation.duration", "histogram", "s", about, labels, each.total, (*each.buckets,))
            )
        for status, count in self.refusals.items():
            labels = {"http.response.status_code": str(status)}
            about = "HTTP requests for which no handler ran"
            samples.append(Sample("duplex_mcp.refused_requests", "counter", "", about, labels, count))
        return samples
