"""One run of a handler, the calls that a handler makes of its own server, and the set of calls that a worker runs."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn, cast

from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import FORBIDDEN, UNAVAILABLE, MCPError, ToolError, limit_exceeded
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller, CallerKey
from duplex_mcp.server.channels.base import ClientChannel, WaitingBody, running_effect
from duplex_mcp.server.runtime.admission import Quota, RateLimit
from duplex_mcp.server.runtime.exchange import Exchange, Outcome, internal_error
from duplex_mcp_types.method_names import NOTIFICATIONS_INITIALIZED

logger = logging.getLogger("duplex_mcp")

current_call: ContextVar[Call | None] = ContextVar("duplex_mcp_call", default=None)


class Call:
    """One run of a handler. It has its own asyncio task, so it can outlive `exchange`, the request that began it."""

    # Defaults are on the class, since most calls change few of them.
    outer: Call | None = None
    """The call whose handler made this one, as `ctx.call_tool` does."""
    inner: tuple[Call, ...] = ()
    """The calls that its handler has made, and that are still running."""
    inner_checks: Mapping[str, JSONObject] = MappingProxyType({})
    """For each guarded feature that they have used, the last `guarded_request`. The result may hold what it gave."""
    latest_caller: Caller | str | None = None
    """The sender of the last answer, whose rights inner calls have. It is sealed if another worker took the answer."""
    served_by: tuple[object, tuple[Any, ...]] | None = None
    """The server that has its feature, and the mounts that lead to that."""
    feature: Any = None
    """The `MountedFeature` that its request resolved to, once its caller has passed the check."""
    has_run = False
    """Whether that feature was invoked."""
    refusal: str | None = None
    """Why it was not, where the error does not tell: the client must not learn that a tool is hidden."""
    is_paused = False
    """Whether its body was stopped, to run again in a later round as another `Call`."""
    first_began: float | None = None
    """In such a later round, the Unix time at which the first began."""
    before_run: tuple[Callable[[], None], ...] = ()
    """Each is called just before its feature is invoked, and may raise an `MCPError` to prevent it."""
    on_outcome: tuple[Callable[[Outcome], None], ...] = ()
    """Each is called once, before the client is told. None may raise."""
    over = False
    """Whether the outcome is decided."""
    checked: JSONObject | None = None
    """What the caller was checked for, unless the feature is open to all."""
    middleware_feeds_checks = False
    """Whether middleware may have left something for a rule or a guard in a context variable or the HTTP request."""
    has_seen_request = False
    has_seen_values = False
    has_seen_caller = False
    """Whether its code has asked who the caller is, so that its result may be for that caller alone."""
    lists_all_tools = False
    """Whether it wants all tools as one page, for which a list may be reused until a change is announced."""
    inner_channel: Callable[[Call, str, Call], InnerChannel] | None = None
    """Set by an extension whose inner calls need a channel of its own. It takes what `InnerChannel` does."""
    may_run_again = False
    """Set by an extension for an inner call whose body is written to run again after each answer."""
    detach: Callable[[], Awaitable[None]] | None = None
    """Set by an extension that can answer the request early, and let the call go on."""
    outcome_of: Callable[[BaseException], Awaitable[Outcome]] | None = None
    """Set where an exception is on its way out of an included server, whose error hooks and settings apply."""
    unshared_result: JSONObject | None = None
    """A result that was made for this call alone, so that middleware can have it without a copy."""
    values: dict[str, Any] | None = None
    effects: dict[str, asyncio.Future[Any]] | None = None
    id: str | None = None
    """Made when it is first needed, unless a channel has given one that outlasts this run of the handler."""
    progress_key: str | None = None
    _inner_names: Counter[str] | None = None
    _ending: MCPError | None = None
    _finished = False
    _handler_task: asyncio.Task[Any] | None = None

    def __init__(self, exchange: Exchange, open_channel: Callable[[Call], ClientChannel]) -> None:
        self.exchange = exchange
        self.peer = exchange.peer
        """The client. A stateless retry replaces it with its own."""
        self.channel = open_channel(self)

    @property
    def depth(self) -> int:
        return self.outer.depth + 1 if self.outer else 0

    @property
    def has_ended(self) -> bool:
        """Whether its handler is done. A cancelled one is not, while it cleans up."""
        return self._finished

    def switch_channel(self, channel: ClientChannel) -> ClientChannel:
        """Reach the client in another way from now on. Returns the old channel, whose request may still be open."""
        old, self.channel = self.channel, channel
        return old

    @property
    def outermost(self) -> Call:
        """The call that the client made."""
        return self.outer.outermost if self.outer else self

    @property
    def access(self) -> JSONObject | None:
        """What each later request that belongs to this call must be checked for. None if there is nothing."""
        access = self.checked
        if access is not None and self.middleware_feeds_checks:
            access = {**access, "middleware": True}
        running = [request for call in self.inner if (request := call.guarded_request())]
        if inner := [*self.inner_checks.values(), *running]:
            access = {**(access or {}), "inner": inner}
        return access

    def guarded_request(self) -> JSONObject | None:
        """The request and its `access`, for a later one that does not repeat it. None if there is nothing to check."""
        if (access := self.access) is None:
            return None
        return {
            "id": self.exchange.id,
            "method": self.exchange.method,
            "params": self.exchange.params,
            "access": access,
        }

    def end_inner(self, call: Call) -> None:
        self.inner = tuple(each for each in self.inner if each is not call)
        self.inner_checks = {**self.inner_checks, **call.inner_checks}
        if call.checked:
            call.inner_checks = {}
            self.inner_checks = {**self.inner_checks, call.checked["origin"]: call.guarded_request() or {}}
        call.detach = call.outcome_of = None  # each refers back to the call

    def begin_run(self) -> None:
        for each in self.before_run:
            each()
        self.has_run = True

    def lasting_id(self) -> str:
        self.id = self.id or secrets.token_hex(16)
        return self.id

    def count_inner(self, name: str) -> int:
        """How many inner calls of this name it has made, with this one."""
        self._inner_names = self._inner_names or Counter()
        self._inner_names[name] += 1
        return self._inner_names[name]

    def new_values(self) -> dict[str, Any]:
        return {}

    def cancel(self, error: MCPError | None = None) -> None:
        """Stop the handler. Its client gets the error, or no response at all."""
        if not self.over:
            self.over, self._ending = True, error
            if self._handler_task:
                self._handler_task.cancel()

    def add_to_ending(self, text: str) -> None:
        """Add to the error with which the call was cancelled, unless its caller has lost the right to know."""
        if (error := self._ending) and error.code != FORBIDDEN:
            self._ending = MCPError(error.code, f"{error.message}\n\n{text}", error.data)

    async def run(self, handler: Callable[[], Awaitable[Outcome]], on_end: Callable[[Call], None]) -> Outcome:
        """Run the handler and deliver its outcome. The handler turns its own failures into outcomes."""
        outcome: Outcome = None
        if not self.over:
            self._handler_task = asyncio.current_task()
            current_call.set(self)
            try:
                outcome = await handler()
            except asyncio.CancelledError:
                pass
            except BaseException as error:
                if not (self._handler_task and self._handler_task.get_loop().is_running()):
                    raise  # the garbage collector is closing this coroutine
                logger.error("The handler of %s failed", self.exchange.method, exc_info=error)
                outcome = internal_error()
        if self.over:
            outcome = self._ending
            if self._handler_task:
                self._handler_task.uncancel()
        self.over = True
        self._handler_task = self.detach = self.outcome_of = None  # each refers back to this call
        try:
            if not self._finished:
                self._finished = True
                if self.on_outcome:
                    self.report(outcome)
                await self.channel.finish(outcome)
        finally:
            on_end(self)
        return outcome

    async def give_up(self) -> None:
        """Answer for a call that was cancelled, without waiting any longer for its handler to stop."""
        if not self._finished:
            self._finished = True
            self.report(self._ending)
            await self.channel.finish(self._ending)

    def report(self, outcome: Outcome) -> None:
        waiting, self.on_outcome, self.before_run = self.on_outcome, (), ()  # they refer back to this call
        for each in waiting:
            each(outcome)


class CheckAborted(BaseException):
    """Unwinds a check of access. Like a cancellation, it passes the `except Exception` of middleware and rules."""


class AccessCheck(Call):
    """Stands in for a call while a caller's access is checked. It never runs, and cannot reach the client."""

    def __init__(self, exchange: Exchange, *, has_values: bool = True) -> None:
        super().__init__(exchange, lambda _: _NoChannel())
        self.over, self.has_values = True, has_values

    def new_values(self) -> dict[str, Any]:
        if not self.has_values:
            raise CheckAborted
        return {}


class _NoChannel(ClientChannel):
    async def notify(self, method: str, params: JSONObject) -> None:
        pass

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        raise CheckAborted

    async def once(self, key: str, fn: Callable[[], Any], run: Callable[[], Awaitable[Any]]) -> Any:
        raise CheckAborted

    async def finish(self, outcome: Outcome) -> None:
        pass


class RouteCall(Call):
    """Stands in for a call while an HTTP route runs. It has a caller, but no MCP client."""

    def __init__(self, exchange: Exchange, request: object) -> None:
        super().__init__(exchange, lambda _: _RouteChannel())
        self.request = request
        # A public route would otherwise lead past the server's `auth` and its limits on calls.
        self.inner_channel = _refuse_in_route

    def end(self) -> None:
        self.over = self._finished = True


class _RouteChannel(_NoChannel):
    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        _refuse_in_route()

    async def once(self, key: str, fn: Callable[[], Any], run: Callable[[], Awaitable[Any]]) -> Any:
        return await run()


def _refuse_in_route(*_: object) -> NoReturn:
    raise RuntimeError("A route is no MCP call: it cannot ask a client, or use the server's tools through ctx")


CLEAN_UP_SECONDS = 5.0  # for the `finally` blocks of calls that a shutdown cancels


class Calls:
    """The running calls, within their limits.

    Background calls (hooks and listen streams) may last for ever, so a shutdown cancels them without waiting.
    Urgent calls (pings, answers and cancellations) pass every limit but a quota of their own.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.foreground: set[Call] = set()
        self.background: set[Call] = set()
        self.detached: set[Call] = set()
        """Foreground calls that an extension has taken over, and counts against a limit of its own."""
        self.by_progress_key: dict[str, Call] = {}
        self.changed = asyncio.Event()
        self.draining = False
        self._by_session: dict[str, set[Call]] = {}
        self._ordinary = Quota("calls", limits.calls, limits.caller_share)
        self._urgent = Quota("calls", max(limits.calls, Limits().calls), limits.caller_share)
        self._counted_in: dict[Call, Quota] = {}
        self._rate = RateLimit(limits.rate_limit, limits.rate_burst) if limits.rate_limit else None

    def check_open(self) -> None:
        if self.draining:
            raise shutting_down()

    def check_rate(self, key: CallerKey) -> None:
        """Count one request of this caller's, or raise."""
        if self._rate and key.id:
            self._rate.take(key.id)

    def add(self, call: Call, *, background: bool, urgent: bool = False) -> None:
        """Admit a call, or raise the error that names the limit."""
        limits, session, charge = self._limits, call.peer.id, call.exchange.charge
        if not urgent:
            if refusal := charge.refusal():
                raise refusal
            if session and len(self._by_session.get(session, ())) >= limits.session_calls:
                raise limit_exceeded("session_calls", limits.session_calls)
            if self._rate and call.exchange.method != NOTIFICATIONS_INITIALIZED:  # no client would send that again
                self.check_rate(charge.key)
        if not background:
            quota = self._urgent if urgent else self._ordinary
            quota.take(charge.key)
            self._counted_in[call] = quota
        if session:
            self._by_session.setdefault(session, set()).add(call)
        (self.background if background else self.foreground).add(call)
        charge.retain()

    def detach(self, call: Call) -> None:
        """Stop counting a call against `calls`. If detached calls used that up, nobody could poll them."""
        self.detached.add(call)
        self._uncount(call)

    def move(self, call: Call, *, background: bool) -> None:
        """Change whether a shutdown waits for a running call."""
        (self.foreground if background else self.background).discard(call)
        (self.background if background else self.foreground).add(call)
        self.changed.set()

    def _uncount(self, call: Call) -> None:
        if quota := self._counted_in.pop(call, None):
            quota.give_back(call.exchange.charge.key)

    def remove(self, call: Call) -> None:
        self._uncount(call)
        call.exchange.charge.release()
        self.foreground.discard(call)
        self.background.discard(call)
        self.detached.discard(call)
        if session := call.peer.id:
            siblings = self._by_session[session]
            siblings.remove(call)
            if not siblings:
                del self._by_session[session]
        if call.progress_key:
            del self.by_progress_key[call.progress_key]
        self.changed.set()

    def of_session(self, session: str) -> list[Call]:
        return list(self._by_session.get(session, ()))

    async def wait_until(self, done: Callable[[], bool], timeout: float | None) -> bool:
        """Test `done` whenever a call ends. False if the time ran out first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not done():
                    self.changed.clear()
                    await self.changed.wait()
        return done()

    def __len__(self) -> int:
        return len(self.foreground) + len(self.background)

    def __contains__(self, call: object) -> bool:
        return call in self.foreground or call in self.background

    def __iter__(self) -> Iterator[Call]:
        return iter([*self.foreground, *self.background])


def shutting_down() -> MCPError:
    return MCPError(UNAVAILABLE, "The server is shutting down")


class InnerChannel(ClientChannel):
    """The channel of an inner call, which reaches the client of the outer one.

    `name` sets its questions and effects apart from the outer call's, and is the same each time that the body runs.
    """

    def __init__(self, outer: Call, name: str, call: Call) -> None:
        self._outer = outer
        self.name = name
        self.is_effect = False
        # Inside an effect, which is recorded whole, nothing runs a second time.
        self._runs_again = outer.channel.runs_again and running_effect.get() is None

    @property
    def runs_again(self) -> bool:
        return self._runs_again

    async def notify(self, method: str, params: JSONObject) -> None:
        await self._outer.channel.notify(method, params)

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        if self.is_effect:
            raise ToolError(
                f"{self.name.partition(':')[0]!r} cannot ask the client here: its caller runs again after "
                "each answer, which would repeat all that it has done so far. If that is safe, give it replay=True."
            )
        return await self._outer.channel.request(method, params, key=key and f"{self.name}/{key}", timeout=timeout)

    async def once(self, key: str, fn: Callable[[], Any], run: Callable[[], Awaitable[Any]]) -> Any:
        return await (self._outer.channel.once(f"{self.name}/{key}", fn, run) if self._runs_again else run())

    def check_storable(self, kind: object, what: str) -> None:
        self._outer.channel.check_storable(kind, what)

    def has_effect(self, key: str) -> bool:
        return self._runs_again and self._outer.channel.has_effect(f"{self.name}/{key}")

    def stay_alive(self, body: WaitingBody) -> None:
        self._outer.channel.stay_alive(body)

    async def run_once(self, run: Callable[[], Awaitable[JSONObject]], definition: JSONObject) -> JSONObject:
        """Run a feature that was written to run once, as one effect of an outer body that runs again."""
        self.is_effect = True
        result: JSONObject = await self._outer.channel.once(self.name, run, run)
        return result

    async def finish(self, outcome: Outcome) -> None:
        """Its outcome goes to the outer handler, and not to the client."""


def inner_call(outer: Call, method: str, params: JSONObject, caller: Caller, limits: Limits) -> Call:
    """A call with the outer one's client. It runs in the task of whoever awaits it."""
    if outer.depth >= limits.call_depth:
        raise limit_exceeded("call_depth", limits.call_depth)
    first = outer.exchange
    exchange = Exchange(first.id, method, params, outer.peer, caller, first.writer, first.charge)
    exchange.progress_token = first.progress_token
    name = str(params.get("name", method))
    if outer.channel.runs_again:  # calls that are made together may come in another order in the next round
        name += ":" + hashlib.sha256(json.dumps([method, params], sort_keys=True).encode()).hexdigest()[:16]
    if (effect := running_effect.get()) is not None:  # a later round skips it, so it must not count with the others
        name += f":{effect}"
    name = f"{name}:{outer.count_inner(name)}"
    call = Call(exchange, partial(outer.inner_channel or InnerChannel, outer, name))
    call.outer, call.id = outer, f"{outer.lasting_id()}/{cast(InnerChannel, call.channel).name}"
    return call
