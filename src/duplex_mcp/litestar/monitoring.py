"""What probes and operators ask over HTTP: /healthz, /readyz, /status and /metrics.

These are not routes. The application is asked first, so it keeps any of these paths that it serves itself.
"""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from litestar.types import ASGIApp, Receive, Scope, Send

from duplex_mcp.litestar.exchange import Endpoint, Headers, HTTPError, HTTPExchange
from duplex_mcp.litestar.service import Service
from duplex_mcp.protocol.errors import FORBIDDEN, METHOD_NOT_FOUND, MCPError, error_from_wire
from duplex_mcp.protocol.jsonrpc import JSONObject, Request, dump, load
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.exchange import ResponseWriter
from duplex_mcp.server.runtime.worker import Worker
from duplex_mcp.server.status import STATUS_METHOD, HasUpstreams
from duplex_mcp.telemetry.tally import Sample, Tally
from duplex_mcp.telemetry.workers import WorkerSamples
from duplex_mcp_types.matrix import META_CLIENT_CAPABILITIES, META_PROTOCOL_VERSION, STATELESS_REVISIONS

TOKEN_CHECK_SECONDS = 5.0
NEEDS_EXTRA = "/metrics needs the extra `metrics`: pip install 'duplex-mcp[metrics]'"

_PATHS = ("/healthz", "/readyz", "/status", "/metrics")
# An application that lacks a path may say so, or may first refuse a probe's Host, or send it to log in.
_NOT_SERVED = (302, 303, 400, 401, 403, 404, 421)
_ASKS_STATUS = "duplex_mcp.asks_status"  # a key of the ASGI scope
_JSON = b"application/json"


@cache
def has_exporter() -> bool:
    try:
        return find_spec("opentelemetry.exporter.prometheus") is not None
    except ModuleNotFoundError:
        return False


class Monitor:
    """One plugin's health and metrics. Requests are counted only while there is a token that could read the counts."""

    def __init__(self, service: Service, server_name: str, path: str) -> None:
        self.service = service
        self.server_name = server_name
        self.token_sources: list[Callable[[], Collection[str]]] = []
        self.is_served = False
        """Whether its own application answers the paths."""
        self.samples = WorkerSamples(f"{server_name} {path}", self._read)
        service.background = self._count

    def accept(self, token: str, option: str) -> None:
        if not isinstance(token, str) or not re.fullmatch("[!-~]+", token := token.strip()):
            raise ValueError(f"{option} must be printable ASCII with no spaces, and not empty")
        if not has_exporter():
            raise ImportError(NEEDS_EXTRA)
        self.token_sources.append(lambda: [token])

    def tokens(self) -> list[str]:
        return [token for source in self.token_sources for token in source() if token]

    async def _count(self, worker: Worker) -> None:
        while not (self.tokens() and has_exporter()):  # a gateway's file may gain a token
            await asyncio.sleep(TOKEN_CHECK_SECONDS)
        tracing = worker.services.tracing
        tracing.tally = tracing.tally or Tally()
        async with self.samples.shared():
            await asyncio.Future()

    def _read(self) -> list[Sample]:
        if (worker := self.service.running) is None:
            return []
        services = worker.services
        gauges = [
            ("duplex_mcp.calls", "", "Calls that are running, or wait for their client", len(worker.calls.foreground)),
            ("duplex_mcp.sessions", "", "Open sessions that this process initialized", services.tracing.open_sessions),
            ("duplex_mcp.memory", "By", "What counts against the limit memory_bytes", worker.backend.budget.used),
        ]
        samples = [Sample(name, "gauge", unit, about, {}, value) for name, unit, about, value in gauges]
        samples.append(Sample("process.cpu.time", "counter", "s", "The process's CPU time", {}, time.process_time()))
        samples += services.tracing.tally.samples() if services.tracing.tally else ()
        samples += [sample for each in _with_upstreams(worker) for sample in each.upstream_samples(services)]
        return [each._replace(labels={**each.labels, "server": self.server_name}) for each in samples]

    async def why_not_ready(self, scope: Scope) -> str | None:
        if self.service.is_stopping:
            return "draining"
        with suppress(MCPError):
            worker = await self.service.worker(scope)  # where no lifespan ran, a probe may be the first request
            if not worker.backend.shared or await worker.backend.is_alive(worker.services.messenger.worker_id):
                return None
        return "backend unavailable"


def _with_upstreams(worker: Worker) -> list[HasUpstreams]:
    return [each for each in worker.services.running_extensions().values() if isinstance(each, HasUpstreams)]


class Monitored:
    """An application, with the paths that it does not serve itself. `monitors` has the path of each one's MCP route."""

    __slots__ = ("_monitors", "app")

    def __init__(self, app: ASGIApp, monitors: Mapping[Monitor, str]) -> None:
        self.app = app
        self._monitors = monitors

    def __call__(self, scope: Any, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "http" and scope["path"].endswith(_PATHS) and scope["method"] in ("GET", "HEAD"):
            path = scope["path"] if scope["path"] in _PATHS else scope["path"].removeprefix(scope.get("root_path", ""))
            if path in _PATHS:
                return self._serve(path, scope, receive, send)
        return self.app(scope, receive, send)

    async def _serve(self, path: str, scope: Any, receive: Receive, send: Send) -> None:
        is_stopping = any(each.service.is_stopping for each in self._monitors)
        is_ours = path == "/readyz" and is_stopping  # whatever the application thinks, it is about to refuse calls
        if not is_ours and await self._application_answers(path, scope, receive, send):
            return
        try:
            if path == "/metrics":
                await _respond(send, 200, await self._metrics(scope), b"text/plain; version=0.0.4; charset=utf-8")
            elif path == "/status":
                await self._status(scope, receive, send)
            else:
                problems = [await each.why_not_ready(scope) for each in self._monitors if path == "/readyz"]
                problem = next(filter(None, problems), None)
                await _respond(send, 503 if problem else 200, dump({"status": problem or "ok"}))
        except (HTTPError, MCPError) as raised:
            error = raised if isinstance(raised, HTTPError) else HTTPError.of(raised)
            await _respond(send, error.status, error.body, headers=error.headers)

    async def _application_answers(self, path: str, scope: Any, receive: Receive, send: Send) -> bool:
        """Pass on the application's response, unless it shows that the path is not served there."""
        is_for_us = path in ("/healthz", "/readyz") or self._is_operator(scope)
        not_served, answers = _NOT_SERVED if is_for_us else (404,), False

        async def pass_on(message: Any) -> None:
            nonlocal answers
            if message["type"] == "http.response.start":
                answers = message["status"] not in not_served
            if answers:
                await send(message)

        await self.app(_copy(scope), receive, pass_on)
        return answers

    def _is_operator(self, scope: Scope) -> bool:
        """Only a token counts. Behind a proxy on the same machine, every stranger comes from a loopback address."""
        scheme, _, sent = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        tokens = [token for each in self._monitors for token in each.tokens()] if scheme.lower() == b"bearer" else []
        return any(hmac.compare_digest(sent.strip(), token.encode()) for token in tokens)

    async def _metrics(self, scope: Scope) -> bytes:
        if not any(each.tokens() for each in self._monitors):
            raise HTTPError(404, "Metrics are off, as the server has no metrics token")
        if not self._is_operator(scope):
            raise _needs_token("the metrics token")
        if not has_exporter():
            raise HTTPError(501, NEEDS_EXTRA)
        # One server at two paths has one set of counts.
        monitors = {each.server_name: each for each in self._monitors}.values()
        collected = await asyncio.gather(*(each.samples.collect() for each in monitors))
        return await asyncio.to_thread(_exposition, [sample for samples in collected for sample in samples])

    async def _status(self, scope: Any, receive: Receive, send: Send) -> None:
        if self._is_operator(scope):
            workers = dict.fromkeys([await each.service.worker(scope) for each in self._monitors])
            found = [await each.all_statuses(worker.services) for worker in workers for each in _with_upstreams(worker)]
            await _respond(send, 200, dump({"upstreams": [status for statuses in found for status in statuses]}))
            return
        # As a request for the MCP route, it passes exactly the middleware, token check and guards that a call does.
        path = scope["path"].removesuffix("/status") + next(iter(self._monitors.values()))
        changed = {"path": path, "raw_path": path.encode(), "method": "GET", _ASKS_STATUS: True}
        await self.app(_copy(scope) | changed, receive, send)


def _copy(scope: Any) -> Any:
    """A scope for one pass through an application, which changes the one that it gets."""
    return {**scope, "state": dict(scope.get("state", {}))}


def _exposition(samples: Sequence[Sample]) -> bytes:
    from duplex_mcp.telemetry.prometheus import exposition

    return exposition(samples)


def _needs_token(which: str) -> HTTPError:
    error = MCPError(FORBIDDEN, f"Send {which} in the header Authorization: Bearer")
    return HTTPError(401, error, headers=[(b"www-authenticate", b"Bearer")])


async def _respond(send: Any, status: int, body: bytes, media_type: bytes = _JSON, headers: Headers = ()) -> None:
    own = [(b"content-type", media_type), (b"content-length", b"%d" % len(body)), (b"cache-control", b"no-store")]
    await send({"type": "http.response.start", "status": status, "headers": [*own, *headers]})
    await send({"type": "http.response.body", "body": body})


def or_status(get: Endpoint, check_origin: Callable[[str], None] | None) -> Endpoint:
    """The MCP route's GET, which also answers /status for a user. `check_origin` is for users who may send no token."""

    async def status(http: HTTPExchange, worker: Worker, caller: Caller) -> None:
        if not caller.owner:  # a proxy that guards the MCP path might not guard this one
            raise _needs_token("the metrics token, or a user's,")
        if check_origin and not _is_address(host := http.header(b"host") or ""):
            check_origin(f"{http.scope['scheme']}://{host}")  # a page that rebinds its name sends a GET with no Origin
        body = dump(await _status_for(caller, worker))
        await http.respond(200, body, [(b"cache-control", b"no-store")])

    return lambda http, worker, caller: (status if _ASKS_STATUS in http.scope else get)(http, worker, caller)


def _is_address(host: str) -> bool:
    return bool(re.fullmatch(r"([\d.]+|\[[\da-fA-F:.]+\])(:\d+)?", host))


class _Response(ResponseWriter):
    __slots__ = ("written",)

    def __init__(self) -> None:
        self.written: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()

    async def finish(self, response: bytes | None, error_code: int | None = None) -> None:
        if not self.written.done():
            self.written.set_result(response)


async def _status_for(caller: Caller, worker: Worker) -> JSONObject:
    """It is a request like any other, so that the server's middleware runs before its rules."""
    meta: JSONObject = {META_PROTOCOL_VERSION: STATELESS_REVISIONS[-1], META_CLIENT_CAPABILITIES: {}}
    writer, charge = _Response(), worker.new_charge(caller.key())
    try:
        await worker.dispatcher.submit_stateless(Request(1, STATUS_METHOD, {"_meta": meta}), caller, writer, charge)
        response: Any = load(await writer.written or b"{}")
    except MCPError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return {"upstreams": []}
    finally:
        charge.release()
    if "error" in response:
        raise error_from_wire(response["error"])
    return {"upstreams": response.get("result", {}).get("upstreams", [])}
