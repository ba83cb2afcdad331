"""One connection to an upstream: its client, who may use it now, and whom its questions and logs are for.

A session-era server's request need not say which call caused it, and on a pipe no log does. So clients take turns:
a connection carries the calls of one session, or one stateless call, or any number of calls that take no questions
and no logs. Whatever arrives during a turn is for that turn's client.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from duplex_mcp import telemetry
from duplex_mcp.backends.budget import LARGE_BYTES, MemoryBudget, stored_share
from duplex_mcp.client.auth import Auth, BearerToken
from duplex_mcp.client.callbacks import Callbacks, Scope
from duplex_mcp.client.client import Client
from duplex_mcp.client.parsing import RawResult
from duplex_mcp.client.targets import Target
from duplex_mcp.client.tasks import TaskFollower
from duplex_mcp.client.transports.base import http_status
from duplex_mcp.client.transports.http import Cookies
from duplex_mcp.gateway.downstream import NO_ROOTS, Downstream, Recipient, with_tasks
from duplex_mcp.gateway.masking import hidden, secrets_in
from duplex_mcp.gateway.options import UpstreamError
from duplex_mcp.protocol.errors import (
    CALL_LOST,
    LIMIT_EXCEEDED,
    METHOD_NOT_FOUND,
    ConnectionClosedError,
    MCPError,
    MissingCapabilityError,
    RemoteError,
    RequestTimeoutError,
)
from duplex_mcp.protocol.gate import supports
from duplex_mcp.protocol.jsonrpc import META_CALL_TOKEN, UNKNOWN_CALL, JSONObject, load
from duplex_mcp.protocol.projection import project
from duplex_mcp.server.features.base import KINDS, LIST_CHANGED, FeatureKind
from duplex_mcp_types import ProgressNotificationParams, Result
from duplex_mcp_types import method_names as names
from duplex_mcp_types.matrix import METHODS, STATELESS_REVISIONS
from duplex_mcp_types.methods import ProgressCallback

if TYPE_CHECKING:
    from duplex_mcp.gateway.lists import Fetch, Fetched

RELATED_TASK = "io.modelcontextprotocol/related-task"

AUTHORIZATIONS_KEPT = 8
"""How many of a connection's tokens are hidden in errors. A long call may fail after its token was renewed."""

ROOTS_GRACE = 2.0
"""How long a server that asks for roots as it starts waits for a caller whose roots are known."""
TURN_GRACE = 1.0
"""How long a question keeps its turn. After that, the owner's other clients may use the connection meanwhile."""
TURN_RETURN = 10.0
"""How long an answer then waits for the turn. A server that serves one request at a time needs the answer first."""
DELIVERY_GRACE = 1.0
"""How long a question may take to reach its client. If the call that carries it is cancelled sooner, it may be lost."""

_QUIET = object()  # the turn of the calls that take no questions and no logs
_RELAYED = (names.NOTIFICATIONS_MESSAGE, names.NOTIFICATIONS_ELICITATION_COMPLETE, names.NOTIFICATIONS_TASKS_STATUS)


class _Forwarding(Callbacks):
    """Callbacks that hand every request of the upstream's to its connection."""

    declares_tasks = True  # each request says whether it does

    def __init__(self, connection: "UpstreamConnection") -> None:
        declared = connection.capabilities
        self._declared = declared | ({"roots": {"listChanged": True}} if "roots" in declared else {})
        self._answerers = {}
        self._connection = connection

    def capabilities(self, revision: str) -> JSONObject:
        """Polls of a task must declare the extension."""
        declared = super().capabilities(revision)
        return with_tasks(declared) if revision in STATELESS_REVISIONS else declared

    async def answer(self, method: str, params: JSONObject, revision: str, key: str | None = None) -> JSONObject:
        if method == names.PING:
            return {}
        result = await self._connection.ask(method, params, key)
        return project(result, METHODS[method].result or Result, revision) if method in METHODS else result


class _ObservedAuth:
    """Notes the headers that an `Auth` gave, and counts the requests of each call that the upstream did not refuse."""

    def __init__(self, auth: Auth, given: deque[str]) -> None:
        self._auth, self._given = auth, given
        for name in ("extensions", "proof_headers", "nonce_received"):  # an `Auth` need not have these
            if hasattr(auth, name):
                setattr(self, name, getattr(auth, name))

    async def authorization(self, url: str) -> str | None:
        if (header := await self._auth.authorization(url)) and header not in self._given:
            self._given.append(header)
        if lease := current_lease.get():
            lease.requests_let_in += 1
        return header

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        if lease := current_lease.get():
            lease.requests_let_in -= 1
            lease.was_challenged = True
        return await self._auth.challenged(url, status=status, www_authenticate=www_authenticate, sent=sent)


class UpstreamClient(Client):
    """A `Client` that passes wire data through, never sends a call twice, and leaves tasks to its user."""

    def __init__(self, target: Target, connection: "UpstreamConnection", **options: Any) -> None:
        self._authorizations: deque[str] = deque(maxlen=AUTHORIZATIONS_KEPT)
        if auth := options["auth"]:
            auth = BearerToken(auth) if isinstance(auth, str) else auth
            options["auth"] = _ObservedAuth(auth, self._authorizations)
        super().__init__(target, tasks=False, check_results=False, on_notification=connection.notify, **options)
        self._callbacks = _Forwarding(connection)
        self._listener = connection

    async def prepare(self, stack: AsyncExitStack, budget: MemoryBudget, *, is_shared: bool) -> None:
        """Once it is open: ask for every log, which each caller's level then filters, and for changes to lists."""
        connection, watches = self._opened.connection, self._opened.watches
        transport = connection.rpc.transport
        connection.renews_session = False
        connection.rpc.listeners.append(self._listener)
        self.is_stateless = connection.is_stateless
        self.has_request_streams = transport.has_request_streams
        self.keeps_state = not transport.has_request_streams or transport.session_id is not None
        self.ended = connection.rpc.ended
        transport.recount = partial(_recount, budget, may_refuse=False)  # a refusal would cost the process its state
        if http := getattr(transport, "http", None):
            http.trusts_retryable = False
            http.send_directly()
            http.recount = partial(_recount, budget, may_refuse=self.has_request_streams)
            http.cookies.on_update = partial(self._note_cookies, http.cookies, set())
            http.cookies.is_frozen = is_shared
            if is_shared and not self.keeps_state:  # only a session needs a load balancer's cookie
                http.cookies.clear()
            http.cookies.on_update()
        if self.is_stateless:
            if lists := watches.announced():
                with suppress(MCPError):
                    await stack.enter_async_context(watches.open(lists))
            return
        if self.supports("logging"):
            with suppress(RemoteError):
                await self.request_raw(names.LOGGING_SET_LEVEL, {"level": "debug"})
        if isinstance(resources := connection.capabilities.get("resources"), dict):
            resources["subscribe"] = True  # `mcp` 1.x never declares it, even with a handler

    def _note_cookies(self, cookies: Cookies, routine: set[str]) -> None:
        """A cookie that only a call brings is state. One that comes with any response is a load balancer's."""
        present = {cookie.key for cookie in cookies}
        if current_lease.get() is None:
            routine |= present
        elif present - routine:
            self._listener.has_state = True

    def supports(self, capability: str) -> bool:
        return supports(self._opened.connection.capabilities, capability)

    def without_secrets(self, value: Any, others: Iterable[str] = ()) -> Any:
        """Some servers quote a request's headers in an error. Each is hidden with and without a scheme like Bearer."""
        headers = [*(self._destination.headers or {}).values(), *self._authorizations]
        return hidden(value, [*others, *headers, *(header.rpartition(" ")[2] for header in headers)])

    def forward(
        self, method: str, params: JSONObject, timeout: float, on_progress: ProgressCallback | None
    ) -> Awaitable[JSONObject]:
        if telemetry.active():
            return self._send(method, params, RawResult, timeout=timeout, on_progress=on_progress)
        return self._opened.request(method, params, timeout, self._callbacks, None, on_progress, is_raw=True)

    async def follow_task(self, handle: JSONObject, on_progress: ProgressCallback) -> JSONObject:
        """The result of a stateless upstream's task. Leaving early cancels the task."""
        connection = self._opened.connection
        scope = Scope(connection.rpc.background, self._callbacks, None, on_progress)
        result = await TaskFollower(connection, handle, scope).follow()
        await scope.drain()
        return result

    async def follow_session_task(self, task_id: str, timeout: float) -> JSONObject:
        """The same for a task of revision 2025-11-25, whose `tasks/result` waits for the end."""
        connection, params = self._opened.connection, {"taskId": task_id}
        cancellations = connection.rpc.pending_cancellations
        cancellations[task_id] = connection.new_call(names.TASKS_CANCEL, params)
        try:
            result = await self.forward(names.TASKS_RESULT, params, timeout, None)
            cancellations.pop(task_id, None)
            return result
        finally:
            connection.rpc.send_cancellation(task_id)


def _recount(budget: MemoryBudget, counted: int, size: int, *, may_refuse: bool) -> int:
    """Count a message that is being read in `memory_bytes`."""
    if size <= counted:
        budget.release(counted - size)
        return size
    try:
        budget.charge(size - counted, share=stored_share(size), force=not may_refuse or size <= LARGE_BYTES)
    except MCPError:
        problem = "The request has run, but its answer does not fit in the gateway's limit memory_bytes"
        raise UpstreamError(LIMIT_EXCEEDED, problem, {"limit": "memory_bytes"}) from None
    return size


def in_own_words(error: MCPError) -> UpstreamError:
    """A failure's status. Its message may hold the upstream's URL, its credentials, or its error page."""
    data = error.data if isinstance(error.data, dict) else {}
    if isinstance(error, UpstreamError):
        return UpstreamError(error.code, error.message, error.data)
    if isinstance(error, RemoteError):
        status = error.status or http_status(error)
        told = f"It answered HTTP {status}" if type(status) is int else f"It answered with the error {error.code}"
    elif isinstance(error, RequestTimeoutError):
        told = error.message.partition(". It last said")[0]
    elif error.code == LIMIT_EXCEEDED and data.get("limit") == "max_message_bytes":
        told = error.message
    elif type(code := data.get("returncode")) is int:
        told = f"It was ended by signal {-code}" if code < 0 else f"It exited with status {code}"
    elif not isinstance(error, ConnectionClosedError):
        told = "Its answer could not be used. The gateway's log has the cause."
    elif error.message.startswith("Cannot start"):
        told = "It could not be started. The gateway's log has the cause."
    elif error.message.startswith("Cannot connect"):
        told = "It cannot be reached" + (": connection refused" if error.message.endswith("refused") else "")
    else:
        told = "Its connection or session has ended"
    return UpstreamError(error.code, told)


class Lease:
    """One call's use of a connection."""

    __slots__ = (
        "_status",
        "_steps",
        "connection",
        "downstream",
        "is_over",
        "recipient",
        "requests_let_in",
        "turn",
        "was_abandoned",
        "was_challenged",
    )

    connection: "UpstreamConnection"
    turn: object

    def __init__(self, downstream: Downstream, recipient: Recipient) -> None:
        self.downstream = downstream
        self.recipient = recipient
        self.is_over = False
        self.was_abandoned = False
        self.was_challenged = False
        self.requests_let_in = 0
        self._steps = 0
        self._status: object = None

    @property
    def was_turned_away(self) -> bool:
        """Whether the upstream answered each of its HTTP requests with 401 or 403, so that it has not run."""
        return self.was_challenged and not self.requests_let_in

    async def progress(self, step: ProgressNotificationParams) -> None:
        self.connection.signs_of_life += 1
        params = step.to_wire()
        del params["progressToken"]  # the channel adds the client's own
        await self.recipient.notify(names.NOTIFICATIONS_PROGRESS, params)

    async def task_status(self, message: object) -> None:
        if message and message != self._status:
            self._status, self._steps = message, self._steps + 1
            params = {"progress": self._steps, "message": str(message)}
            await self.recipient.notify(names.NOTIFICATIONS_PROGRESS, params)


current_lease: ContextVar[Lease | None] = ContextVar("duplex_mcp_lease", default=None)
"""Set round a forwarded call. The client runs a request's callbacks in the context that it was sent in."""

SHARED = ""
"""As an owner: all the callers of an upstream that keeps no state."""
SPARE = "(spare)"
"""As an owner: nobody yet. A spare connection serves only lists, and the first caller who needs one takes it."""


class GroupKey(NamedTuple):
    """Whose a connection is. Connections with the same key differ only in their era and their roots."""

    owner: str
    account: str
    variant: str
    """The capabilities of a spare or shared connection, or the mark of an owner's stateless HTTP connection."""


class ConnectionEvents(Protocol):
    """What a connection tells its pool."""

    def list_changed(self, connection: "UpstreamConnection", kind: FeatureKind) -> None: ...

    def turn_ended(self, connection: "UpstreamConnection") -> None: ...


class UpstreamConnection:
    """A child process, a session or an HTTP client, from before it is open until it is closed."""

    client: UpstreamClient

    def __init__(self, key: GroupKey, capabilities: JSONObject, is_stateless: bool, events: ConnectionEvents) -> None:
        loop = asyncio.get_running_loop()
        self.key = key
        self.capabilities = capabilities
        self.is_stateless = is_stateless
        """Its era. Until it is open, the era that is preferred."""
        self.opened: asyncio.Future[UpstreamError | None] = loop.create_future()
        self.closing: asyncio.Future[None] = loop.create_future()
        self.is_open = False
        self.started = self.last_used = time.monotonic()
        self.users = 0
        """How many calls, subscriptions and fetches of lists hold it."""
        self.subscriptions = 0
        """How many of those have no end of their own."""
        self.calls_begun = 0
        self.has_state = False
        """Whether a call has run on it that may have left something there for its owner."""
        self.takes_turns = True
        self.has_abandoned_call = False
        """Whether a call was given up here, which may yet log or ask. Only a shared connection keeps track."""
        self.signs_of_life = 0
        self.is_being_checked = False
        self.roots: str | None = None
        self.roots_are_fixed = False
        """Whether the upstream has been told `roots`, or has run a call under them."""
        self.clients: dict[str, Recipient | None] = {}
        """Its owner's clients, by session id. Stateless ones count as one, under an empty id, and cannot be reached."""
        self.lists: dict[FeatureKind, Fetched] = {}
        self.fetches: dict[FeatureKind, Fetch] = {}
        self.changed_kinds: set[FeatureKind] = set()
        self.changes = 0
        self.announces_changes = False
        """False at first, since servers announce what they add while they start."""
        self.tasks: dict[object, Lease] = {}
        self._events = events
        self._calls: dict[Lease, None] = {}
        self._turn: object = None
        self._is_free = asyncio.Event()
        self._has_roots = asyncio.Event()

    # Roots

    def suits(self, roots: str | None) -> bool:
        return not self.roots_are_fixed or self.roots == roots

    def propose_roots(self, roots: str | None) -> None:
        if roots is not None and not self.roots_are_fixed:
            self.roots = roots
            self._has_roots.set()

    def withdraw_roots(self) -> None:
        """Forget the roots that were only proposed, which may be another caller's."""
        if not self.roots_are_fixed:
            self.roots = None
            self._has_roots.clear()

    async def change_roots(self, roots: str) -> None:
        self.roots = roots
        if self.is_open:
            with suppress(MCPError):
                await self.client.notify(names.NOTIFICATIONS_ROOTS_LIST_CHANGED)

    async def _tell_roots(self) -> JSONObject:
        if self.roots is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_roots.wait(), ROOTS_GRACE)
        self.roots_are_fixed = True
        return {"roots": load((self.roots or NO_ROOTS).encode())}

    # Turns

    def enter(self, lease: Lease) -> bool:
        """Begin a call, if it is that call's turn."""
        peer = lease.downstream.peer
        if self.takes_turns:
            is_loud = peer.log_level or (not self.is_stateless and lease.downstream.can_be_asked)
            turn = lease.turn = peer.id or (lease if is_loud else _QUIET)
            if (self._calls and turn != self._turn) or (self.has_abandoned_call and turn is not _QUIET):
                return False
            self._turn = turn
        lease.connection = self
        self._calls[lease] = None
        self.users += 1
        self.calls_begun += 1
        return True

    def end_turn(self, lease: Lease) -> None:
        self._calls.pop(lease, None)
        if self.takes_turns and not self._calls:
            self._is_free.set()
            self._events.turn_ended(self)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls or self.tasks)

    def loggable(self, error: Exception) -> str:
        """An error's text, without the credentials that the upstream may have quoted in it."""
        if not hasattr(self, "client"):
            return str(error)
        return str(self.client.without_secrets(str(error), secrets_in(self.client._destination.target)))

    @property
    def is_spent(self) -> bool:
        """Whether the calls that it was opened for can no longer use it."""
        return self.has_abandoned_call and not self.has_calls and self._turn is not _QUIET

    async def _ask_and_step_aside(self, leases: list[Lease], asking: Callable[[], Awaitable[JSONObject]]) -> JSONObject:
        """A person may take long to answer, or never do so, which must not hold up that owner's other calls."""
        aside: Lease | None = None
        timer: asyncio.TimerHandle

        def step_aside() -> None:
            nonlocal aside, timer
            if len(self._calls) == 1 and (only := next(iter(self._calls))) in leases:
                aside = only
                self.end_turn(only)
            else:  # the session's other calls may yet end
                timer = loop.call_later(TURN_GRACE, step_aside)

        loop = asyncio.get_running_loop()
        timer = loop.call_later(TURN_GRACE, step_aside)
        try:
            answer = await asking()
            with suppress(TimeoutError):
                async with asyncio.timeout(TURN_RETURN):
                    while aside and self._calls and self._turn != aside.turn:
                        self._is_free.clear()
                        await self._is_free.wait()
            return answer
        finally:
            timer.cancel()
            if aside and not aside.is_over:
                self._turn = aside.turn if not self._calls or self._turn == aside.turn else None
                self._calls[aside] = None

    # The upstream's questions and notifications

    def _leases_for(self, params: JSONObject, *, is_question: bool) -> list[Lease]:
        """The call that a message belongs to, or the calls of one session that it may. Empty if that is not known."""
        if self.tasks and (lease := self.tasks.get(_task_named_in(params))):
            return [lease]
        if lease := current_lease.get():
            return [lease]
        # A log on a session's own stream is not in order with results, so it may be from an earlier turn.
        is_in_order = is_question or not self.client.has_request_streams or _is_marked(params)
        if self._calls and (is_in_order or len(self.clients) == 1):
            first, *others = self._calls
            session = first.downstream.peer.id
            is_one_client = all(session and each.downstream.peer.id == session for each in others)
            if is_one_client and (self.takes_turns or self.key.owner != SHARED):
                return [first, *others]
        return []

    def _only_client(self) -> Recipient | None:
        return next(iter(self.clients.values())) if len(self.clients) == 1 else None

    async def ask(self, method: str, params: JSONObject, key: str | None) -> JSONObject:
        self.signs_of_life += 1
        leases = self._leases_for(params, is_question=True)
        lease = leases[0] if leases else None
        if method == names.ROOTS_LIST:
            if not (lease.downstream.has_roots if lease else "roots" in self.capabilities):
                problem = "The client has no roots, or the gateway may not share them: see the option share_roots"
                refusal = MissingCapabilityError(problem, {"requiredCapabilities": {"roots": {}}})
                refusal.upstream = ""
                raise refusal
            if lease is None or lease.downstream.roots is not None:
                return await self._tell_roots()
        # A question that holds a turn of a shared connection must not wait without end.
        is_patient = self.key.owner != SHARED or not self.takes_turns
        if not leases:
            if (recipient := self._only_client()) is None:
                raise MCPError(METHOD_NOT_FOUND, f"The gateway cannot tell which of its clients {method:.100} is for")
            return await recipient.ask(method, params, key, is_patient)
        asking = partial(_ask_through, leases, method, _marked(params, leases), key, is_patient)
        if self.key.owner == SHARED or not self.takes_turns:
            return await asking()
        return await self._ask_and_step_aside(leases, asking)

    async def notify(self, method: str, params: JSONObject) -> None:
        self.signs_of_life += 1
        if method in METHODS and method not in _RELAYED:
            return
        leases = self._leases_for(params, is_question=False)
        lease = leases[0] if leases else None
        if method == names.NOTIFICATIONS_TASKS_STATUS:
            if lease:
                await lease.task_status(params.get("statusMessage"))
        elif recipient := lease.recipient if lease else self._only_client():
            await recipient.notify(method, _marked(params, leases))

    # As the client's ChangeListener

    def notified(self, method: str, params: JSONObject) -> None:
        kinds = [kind for kind in KINDS if LIST_CHANGED[kind] == method]
        self.changed_kinds.update(kinds)
        self._changed(kinds)

    def missed(self) -> None:
        self._changed(list(KINDS))

    def _changed(self, kinds: list[FeatureKind]) -> None:
        for kind in kinds:
            self.changes += 1
            self.lists.pop(kind, None)
            self._events.list_changed(self, kind)


def _marked(params: JSONObject, leases: list[Lease]) -> JSONObject:
    """A message of one of several calls goes on the first one's stream, and says that it need not be that call's."""
    if len(leases) < 2 or type(params) is not dict:
        return params
    meta = params.get("_meta")
    return {**params, "_meta": {**(meta if type(meta) is dict else {}), META_CALL_TOKEN: UNKNOWN_CALL}}


def _is_marked(params: object) -> bool:
    """Whether an upstream that is itself a gateway has sent this on the stream of a running call."""
    match params:
        case {"_meta": dict(meta)}:
            return meta.get(META_CALL_TOKEN) == UNKNOWN_CALL
    return False


async def _ask_through(
    leases: list[Lease], method: str, params: JSONObject, key: str | None, is_patient: bool
) -> JSONObject:
    """Ask through the first call that still leads to the client. A client that cancels a call stops reading it."""

    def withdraw_if_lost(lease: Lease, deadline: asyncio.Timeout) -> None:
        if lease.was_abandoned and lease.downstream.peer.resumable:  # other sessions have one stream for all calls
            deadline.reschedule(0)

    for lease in (each for each in leases[:-1] if not each.is_over):
        deadline = asyncio.timeout(None)
        timer = asyncio.get_running_loop().call_later(DELIVERY_GRACE, withdraw_if_lost, lease, deadline)
        try:
            async with deadline:
                return await lease.recipient.ask(method, params, key, is_patient)
        except (MCPError, TimeoutError) as error:
            if not (deadline.expired() or (isinstance(error, MCPError) and error.code == CALL_LOST)):
                raise
        finally:
            timer.cancel()
    return await leases[-1].recipient.ask(method, params, key, is_patient)


def _task_named_in(params: object) -> str | None:
    match params:
        case {"_meta": dict(meta)} if RELATED_TASK in meta:
            return _task_named_in(meta[RELATED_TASK])
        case {"taskId": str(task_id)}:
            return task_id
    return None
