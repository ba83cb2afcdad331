"""Spans and metrics. Names under `mcp.` are the semantic conventions', and those under `duplex_mcp.` are ours.

Nothing that a call carries is recorded. That rules out the messages of errors too, which may quote arguments.
"""

import hashlib
import re
import time
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Self, TypeAlias

from opentelemetry import baggage, context, metrics, propagate, trace

from duplex_mcp.protocol.errors import ConnectionClosedError, MCPError, RequestTimeoutError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.telemetry.tally import BUCKETS, MAX_TEXT, NAME_LABELS, outcome_labels
from duplex_mcp_types.method_names import (
    RESOURCES_READ,
    RESOURCES_SUBSCRIBE,
    RESOURCES_UNSUBSCRIBE,
    TOOLS_CALL,
)

Attributes: TypeAlias = Mapping[str, str | int | None]

_WITH_URI = (RESOURCES_READ, RESOURCES_SUBSCRIBE, RESOURCES_UNSUBSCRIBE)
_USER_OR_QUERY = re.compile(r"(?<=//)[^/?#]*@|[?#].*", re.DOTALL)

SCOPE = "duplex_mcp"


class Operation:
    """One request's span and duration. Inside `with`, its span is the current one.

    `attributes` label the duration metric too, so they must have few distinct values.
    """

    def __init__(
        self,
        tracer: trace.Tracer,
        kind: trace.SpanKind,
        duration: metrics.Histogram,
        method: str,
        params: JSONObject,
        attributes: Attributes,
        parent: context.Context | None,
    ) -> None:
        self.method = method
        self._kind = kind
        self._duration = duration
        self._parent = parent
        self._has_id = False
        self._labels = {"mcp.method.name": method, **{key: value for key, value in attributes.items() if value}}
        name = method
        if method == TOOLS_CALL:
            self._labels["gen_ai.operation.name"] = "execute_tool"
        if method in NAME_LABELS and isinstance(target := params.get("name"), str):
            self._labels[NAME_LABELS[method]] = target[:MAX_TEXT]
            name = f"{method} {target[:MAX_TEXT]}"
        self._span = tracer.start_span(name, parent, kind, self._labels, _link_to_transport(parent))
        if method in _WITH_URI and isinstance(uri := params.get("uri"), str):
            self._span.set_attribute("mcp.resource.uri", _USER_OR_QUERY.sub("", uri)[:MAX_TEXT])
        self._began = time.perf_counter()

    def __enter__(self) -> Self:
        self._token = context.attach(trace.set_span_in_context(self._span, self._parent))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):  # a cancellation is no failure
            self.note(error)
        self._duration.record(time.perf_counter() - self._began, self._labels)
        context.detach(self._token)
        self._span.end()

    def identify(self, *, request: str | int | None = None, session: str | None = None) -> None:
        if request is not None and not self._has_id:  # both sides use the id of the first round
            self._has_id = True
            self._span.set_attribute("jsonrpc.request.id", str(request)[:MAX_TEXT])
        if session:  # the id is a credential, so only its hash is recorded
            digest = hashlib.sha256(session.encode(errors="replace")).hexdigest()
            self._span.set_attribute("mcp.session.id", digest[:32])

    def carried_by(self, params: JSONObject, *, with_baggage: bool) -> JSONObject:
        """The params with the current context in their `_meta`. What the user put there stays."""
        carrier: dict[str, str] = {}
        propagate.inject(carrier, None if with_baggage else baggage.clear())
        return {**params, "_meta": carrier | (params.get("_meta") or {})} if carrier else params

    def note(self, outcome: JSONObject | Exception | None) -> None:
        is_sender = self._kind is trace.SpanKind.CLIENT
        # A sender's timeout or lost connection is no response, so it has no code.
        is_unanswered = is_sender and isinstance(outcome, RequestTimeoutError | ConnectionClosedError)
        if is_unanswered or not isinstance(outcome, dict | MCPError | None):
            found = {"error.type": type(outcome).__qualname__}
        else:
            found = outcome_labels(self.method, outcome, is_sender=is_sender)
        self._labels |= found
        self._span.set_attributes(found)
        if "error.type" in found:
            self._span.set_status(trace.StatusCode.ERROR)


def _extract(params: JSONObject) -> context.Context:
    """The current context, overlaid with the one that the sender put in `_meta`."""
    meta = params.get("_meta")
    carrier = {key: value for key, value in meta.items() if isinstance(value, str)} if isinstance(meta, dict) else {}
    return propagate.extract(carrier, context.get_current())


def _link_to_transport(parent: context.Context | None) -> list[trace.Link]:
    """A link to the transport's span, such as an HTTP request's, if one is current and is not already the parent."""
    ambient = trace.get_current_span().get_span_context()
    is_other = ambient.is_valid and ambient.span_id != trace.get_current_span(parent).get_span_context().span_id
    return [trace.Link(ambient)] if is_other else []


class Instruments:
    def __init__(self, tracers: trace.TracerProvider, meters: metrics.MeterProvider) -> None:
        self._tracer = tracers.get_tracer(SCOPE)
        meter = meters.get_meter(SCOPE)
        seconds = partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=BUCKETS)
        self._sent = seconds("mcp.client.operation.duration", description="Requests, as their sender timed them")
        self._received = seconds("mcp.server.operation.duration", description="Requests, as their receiver timed them")
        self.client_session = seconds("mcp.client.session.duration", description="Sessions, as the client timed them")
        self.server_session = seconds("mcp.server.session.duration", description="Sessions, as the server timed them")
        self.sessions = meter.create_up_down_counter(
            "duplex_mcp.sessions", "{session}", "Open sessions that this process initialized"
        )
        self.suspended = meter.create_up_down_counter(
            "duplex_mcp.suspended_calls", "{call}", "Calls that wait for an answer from their client"
        )
        self.dropped = meter.create_counter(
            "duplex_mcp.dropped_messages", "{message}", "Notifications dropped because a client's buffer was full"
        )

    def sending(self, method: str, params: JSONObject, attributes: Attributes) -> Operation:
        return Operation(self._tracer, trace.SpanKind.CLIENT, self._sent, method, params, attributes, None)

    def receiving(self, method: str, params: JSONObject, attributes: Attributes) -> Operation:
        parent = _extract(params)
        return Operation(self._tracer, trace.SpanKind.SERVER, self._received, method, params, attributes, parent)


def of_global_providers() -> Instruments | None:
    return _of_providers(trace.get_tracer_provider(), metrics.get_meter_provider())


@lru_cache(maxsize=1)
def _of_providers(tracers: trace.TracerProvider, meters: metrics.MeterProvider) -> Instruments | None:
    # Until the application sets a provider, the API returns a no-op one from its own modules.
    api_modules = ("opentelemetry.trace", "opentelemetry.metrics")
    if all(type(provider).__module__.startswith(api_modules) for provider in (tracers, meters)):
        return None
    return Instruments(tracers, meters)
