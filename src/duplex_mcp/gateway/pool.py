"""One worker's connections to one upstream: whose each is, and when it opens and closes.

A connection is spare, shared or one owner's. A spare one has run no call, so its lists are right for any newcomer.
One that holds an owner's state is never closed to make room, and if it is lost, that owner's next call says so.
"""

import asyncio
import contextvars
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from duplex_mcp.client.timing import Background, Deadline
from duplex_mcp.gateway.connection import (
    SHARED,
    SPARE,
    GroupKey,
    Lease,
    UpstreamClient,
    UpstreamConnection,
    in_own_words,
)
from duplex_mcp.gateway.downstream import NO_ROOTS, Downstream, LocalRecipient, Recipient
from duplex_mcp.gateway.options import (
    Account,
    Accounts,
    InProcessServer,
    ProxyOptions,
    UpstreamError,
    digest,
    logger,
    login_in,
    need_in,
)
from duplex_mcp.protocol.errors import (
    CALL_LOST,
    CONNECTION_CLOSED,
    FORBIDDEN,
    INTERNAL_ERROR,
    LIMIT_EXCEEDED,
    REQUEST_TIMEOUT,
    MCPError,
    RemoteError,
    RequestTimeoutError,
)
from duplex_mcp.protocol.jsonrpc import JSONObject, dump
from duplex_mcp.server.features.base import FeatureKind
from duplex_mcp.server.runtime.services import Services
from duplex_mcp.server.server import Server
from duplex_mcp_types.matrix import SESSION_REVISIONS, STATELESS_REVISIONS
from duplex_mcp_types.method_names import PING

FIRST_DELAY = 0.25
MAX_DELAY = 30.0
MAX_SILENT_DELAY = 1.0
"""A request waits out a delay up to this long. During a longer one it is refused at once."""
MAX_OPENING = 4
"""How many shared connections open at a time. A burst of short calls is over before more would start."""
MAX_SPARES = 2
"""How many spare connections may be tried for the same list, while the earlier ones do not answer."""
SPARE_IDLE_TIMEOUT = 600.0
MIN_OWNER_SHARE = 16
MAX_EMPTY_GROUPS = 5000
MAX_UNTOLD_LOSSES = 100_000
CONNECTION_BYTES = 64 * 1024
GROUP_BYTES = 2048

WATCHER = GroupKey("(gateway)", "", "")
"""The key of the connection on which the gateway hears of changes while no caller has one."""
_STATELESS_HTTP = "stateless"
_ENDED_LOGIN = "(ended)"
"""As an account: it has only the news that an owner's state went with their login."""
REPLACED = "its entry in the gateway's file has changed"

Losses: TypeAlias = dict[GroupKey, dict[str | None, str]]
"""Each group's `lost`."""


@dataclass(slots=True, eq=False)
class Group:
    """The connections of one key, oldest first, and what outlasts them."""

    key: GroupKey
    connections: list[UpstreamConnection] = field(default_factory=list)
    waiters: deque[asyncio.Future[None]] = field(default_factory=deque)
    lost: dict[str | None, str] = field(default_factory=dict)
    """Why state is gone whose owner has not been told yet, by the roots of its connection."""
    failure: str = ""
    failed_at: float = 0.0
    delay: float = 0.0
    kept: dict[tuple[bool, str], Any] = field(default_factory=dict)
    """What its spare connections have listed, by era and kind."""
    is_slow_to_open: bool = False
    """Whether a handshake has waited in vain for one of its spare connections, and none has opened since."""

    def seconds_to_wait(self) -> float:
        """The rest of a short delay after a failure. Raises during a long one."""
        if (left := self.failed_at + self.delay - time.monotonic() if self.delay else 0) > MAX_SILENT_DELAY:
            raise UpstreamError(CONNECTION_CLOSED, f"{self.failure.rstrip('.')}. The next attempt is in {left:.0f} s.")
        return max(left, 0)

    def wake(self) -> None:
        while self.waiters:
            if not (waiter := self.waiters.popleft()).done():
                waiter.set_result(None)

    def drop_kept(self) -> None:
        self.kept.clear()


class Pool:
    """The connections, within `max_connections`."""

    def __init__(
        self, options: ProxyOptions, services: Services, announce: Callable[[GroupKey, FeatureKind], None]
    ) -> None:
        self.accounts = Accounts(options)
        # Which eras the upstream has. None stands for not known.
        self.has_stateless = None if options.revision is None else options.revision in STATELESS_REVISIONS
        self.has_sessions = None if options.revision is None else options.revision in SESSION_REVISIONS
        self._options = options
        self._services = services
        self._budget = services.backend.budget
        self._announce = announce
        self._groups: dict[GroupKey, Group] = {}
        # The groups that have no connection, oldest first: without, and with, a loss that is still to be told.
        self._empty_groups = OrderedDict[GroupKey, None]()
        self._untold = OrderedDict[GroupKey, None]()
        self._lives: dict[UpstreamConnection, asyncio.Task[None]] = {}  # with those that are closing
        self._open: set[UpstreamConnection] = set()  # with those that are opening
        self._homes: dict[str, UpstreamConnection] = {}  # by session
        self._waiting_for_room: set[Group] = set()
        self._background = Background()
        self.is_closed = False
        self.last_failure: str | None = None
        """Why the last contact with the upstream failed. Empty if it did not, and None before the first."""

    @property
    def size(self) -> int:
        return len(self._open)

    def note_failure(self, error: Exception, told: UpstreamError) -> None:
        if self.accounts.fixed or not isinstance(error, RemoteError):  # a refusal may be of one user's credentials
            self.last_failure = told.message

    # Whose connection

    def wants_stateless(self, downstream: Downstream) -> bool:
        """A new connection speaks its caller's era if the upstream does, so that the upstream behaves as alone."""
        return self.has_sessions is False if downstream.peer.id else self.has_stateless is not False

    def key_for(self, downstream: Downstream, account: Account) -> GroupKey:
        """The key of the connections on which this client's calls run."""
        if not (downstream.owner and self._options.stateful):
            return GroupKey(SHARED, account.id, _variant(downstream.own_capabilities))
        is_stateless_http = self._options.is_url and self.has_stateless and not downstream.peer.id
        return GroupKey(downstream.owner, account.id, _STATELESS_HTTP if is_stateless_http else "")

    def spare_group(self, downstream: Downstream, account: Account) -> Group:
        return self._group(GroupKey(SPARE, account.id, _variant(downstream.connection_capabilities)))

    def own(self, downstream: Downstream, key: GroupKey) -> UpstreamConnection | None:
        """The connection that this client's calls would run on, if there is one yet."""
        if not (group := self._groups.get(key)) or not (connections := group.connections):
            return None
        if key.owner == SHARED:
            return next(iter(self._fitting(group, downstream)), None)
        if key.variant or not downstream.is_user:
            return connections[0]
        roots, session = downstream.roots, downstream.peer.id
        # A session takes its connection with it to new roots, unless another client is there too.
        home = self._homes.get(session)
        if home and home.key == key and (roots is None or (len(home.clients) == 1 and "roots" in home.capabilities)):
            return home
        if found := next((each for each in connections if each.roots == roots), None):
            return found
        if roots is None:
            declaring = [each for each in connections if "roots" in each.capabilities]
            return max(declaring, key=lambda each: each.last_used, default=None)
        return next((each for each in connections if each.roots is None and roots != NO_ROOTS), None)

    def stateless_http(self, owner: str) -> UpstreamConnection | None:
        """The quick way to an owner's stateless HTTP connection, which has no turns or roots."""
        group = self._groups.get(GroupKey(owner, "", _STATELESS_HTTP))
        if not (group and group.connections) or group.lost:
            return None
        connection = group.connections[0]
        is_ready = connection.announces_changes and connection.is_stateless and not connection.client.ended.done()
        return connection if is_ready else None

    def _fitting(self, group: Group, downstream: Downstream) -> list[UpstreamConnection]:
        is_stateless, roots = self.wants_stateless(downstream), downstream.roots
        return [each for each in group.connections if each.is_stateless == is_stateless and each.suits(roots)]

    def serves(self, connection: UpstreamConnection, downstream: Downstream, key: GroupKey) -> bool:
        """Whether what the connection has just listed is for this client. A spare may have been taken meanwhile."""
        if connection.key.owner in (SPARE, SHARED):
            return connection.suits(downstream.roots)
        return connection.key == key and (self.own(downstream, key) is connection or connection.closing.done())

    def spare(self, downstream: Downstream, account: Account) -> UpstreamConnection | None:
        return next(reversed(self._fitting(self.spare_group(downstream, account), downstream)), None)

    def for_listing(
        self, downstream: Downstream, account: Account, is_overdue: Callable[[UpstreamConnection], bool], *, evict: bool
    ) -> UpstreamConnection:
        """The client's own connection, or else a spare one. It may still be opening."""
        key = self.key_for(downstream, account)
        if own := self.own(downstream, key):
            return own
        group = self._group(key) if key.owner == SHARED else self.spare_group(downstream, account)
        fitting = self._fitting(group, downstream)
        if connection := next((each for each in fitting if not is_overdue(each)), None):
            connection.propose_roots(downstream.roots)
            return connection
        if len(fitting) >= MAX_SPARES or (fitting and len(self._open) >= self._options.max_connections):
            return fitting[-1]
        return self._start(group, downstream, account, evict=evict)

    def watcher(self) -> UpstreamConnection:
        return self._start(self._group(WATCHER), None, self.accounts.fixed or Account(""), evict=False)

    # Calls

    async def enter(self, lease: Lease, account: Account, *, is_call: bool) -> UpstreamConnection:
        """Wait for the lease's turn. Without `is_call`, it neither leaves state nor hears of a loss."""
        downstream, deadline = lease.downstream, None
        while True:
            key = self.key_for(downstream, account)
            group = self._groups.get(key) or self._group(key)
            if key.owner == SHARED:
                connection = await self._enter_shared(group, lease, account)
            else:
                connection = await self.connection_of(downstream, account, group, is_call=is_call)
                connection = connection if connection.enter(lease) else None
                if connection and is_call:
                    connection.has_state |= connection.client.keeps_state
            if connection:
                connection.announces_changes = True
                return connection
            options = self._options
            deadline = deadline or time.monotonic() + (options.timeout if key.owner else options.start_timeout)
            group.waiters.append(waiter := asyncio.get_running_loop().create_future())
            await asyncio.wait([waiter], timeout=deadline - time.monotonic())
            if not waiter.done():
                busy = UpstreamError(
                    REQUEST_TIMEOUT, "It is still busy with another call of yours. This one has not run."
                )
                raise busy if key.owner else self._full()

    async def connection_of(
        self, downstream: Downstream, account: Account, group: Group | None = None, *, is_call: bool = False
    ) -> UpstreamConnection:
        """The open connection that holds this client's state, or a shared one."""
        group = group or self._group(self.key_for(downstream, account))
        connection, roots, session = self.own(downstream, group.key), downstream.roots, downstream.peer.id
        if connection and connection.is_open and connection.client.ended.done():
            self._ended(connection)
            connection = None
        is_owned = group.key.owner != SHARED
        if is_call and self._options.login:
            self._report_ended_login(downstream.owner)
        if is_call and (group.lost or session):
            self._report_loss(group, downstream, connection)
        if not is_owned and self._options.is_command:
            self._refuse_anonymous()
        connection = connection or self._take_spare(group, downstream, account)
        connection = connection or self._start(group, downstream, account, evict=True)
        if is_owned and session not in connection.clients:
            connection.clients[session] = LocalRecipient(downstream.peer, self._services) if session else None
            if session:
                self._homes[session] = connection
        if roots != connection.roots and roots is not None and group.key.variant != _STATELESS_HTTP:
            if connection.roots_are_fixed:
                await connection.change_roots(roots)
            connection.propose_roots(roots)
        if not connection.is_open:
            await self.wait_until_open(connection)
        if connection.closing.done():
            return await self.connection_of(downstream, account, is_call=is_call)
        if not is_owned and self._keeps_state_for_strangers(connection):
            self._refuse_anonymous()
        return connection

    async def _enter_shared(self, group: Group, lease: Lease, account: Account) -> UpstreamConnection | None:
        """The oldest that is free. If none is, another opens, and the call takes whichever is free first."""
        downstream = lease.downstream
        if not any(each.is_open for each in self._fitting(group, downstream)) or self._options.stateful:
            try:
                await self.connection_of(downstream, account, group)
            except UpstreamError as error:
                if error.data != {"limit": "max_connections"}:
                    raise
        fitting = self._fitting(group, downstream)
        for connection in fitting:
            if connection.is_open and connection.enter(lease):
                if connection.client.keeps_state:
                    connection.propose_roots(downstream.roots)
                    connection.roots_are_fixed = True
                return connection
        if sum(not each.is_open for each in fitting) < min(len(group.waiters) + 1, MAX_OPENING):
            try:
                self._start(group, downstream, account, evict=True)
            except UpstreamError:
                self._waiting_for_room.add(group)
        return None

    def _keeps_state_for_strangers(self, connection: UpstreamConnection) -> bool:
        """A `Server` in this process knows that a shared connection is nobody's, unless it has a session there."""
        return connection.client.keeps_state and (self._options.is_url or not connection.is_stateless)

    def _refuse_anonymous(self) -> None:
        if self._options.stateful:
            raise UpstreamError(
                FORBIDDEN,
                "It can keep state for each client, and nothing tells this caller from others. Send a token to a "
                "gateway that has `auth`, or open a session (revision 2025-11-25 or earlier). If it keeps no state, "
                "give its Proxy stateful=False.",
            )

    def _report_loss(self, group: Group, downstream: Downstream, connection: UpstreamConnection | None) -> None:
        cause = group.lost.pop(downstream.roots if downstream.is_user else None, None) or group.lost.pop(None, None)
        home = self._homes.get(downstream.peer.id)
        if home and home is not connection:
            self._leave(downstream.peer.id)
            cause = cause or ("this session's roots or rights have changed" if home.has_state else None)
        if cause:
            raise state_lost(cause)

    def _report_ended_login(self, owner: str) -> None:
        if ended := self._groups.get(GroupKey(owner, _ENDED_LOGIN, "")):
            self._drop(ended.key)
            raise state_lost(ended.lost[None])

    def _take_spare(self, group: Group, downstream: Downstream, account: Account) -> UpstreamConnection | None:
        if group.key.owner == SHARED or group.seconds_to_wait():
            return None
        self._check_share(group)
        spares, overdue = (
            self.spare_group(downstream, account),
            time.monotonic() - self._services.limits.provider_timeout,
        )
        for connection in self._fitting(spares, downstream):
            if all(fetch.started > overdue for fetch in connection.fetches.values()):
                self._remove(connection)
                self._add(connection, group)
                connection.withdraw_roots()
                return connection
        return None

    def leave(self, lease: Lease, *, is_abandoned: bool = False, has_timed_out: bool = False) -> None:
        """End a call. One that was abandoned may still be running upstream."""
        connection, lease.is_over = lease.connection, True
        if is_abandoned:
            lease.was_abandoned = True
            connection.has_abandoned_call |= connection.key.owner == SHARED and connection.takes_turns
            self.check_health(connection, has_timed_out=has_timed_out)
        else:
            connection.signs_of_life += 1
        connection.end_turn(lease)
        self.release(connection)

    def release(self, connection: UpstreamConnection) -> None:
        connection.users -= 1
        connection.last_used = time.monotonic()
        if connection.has_abandoned_call and connection.is_spent:
            self.close(connection)
        if self._waiting_for_room and not connection.users:
            self._offer_room()

    def succeeded(self, connection: UpstreamConnection) -> None:
        self.last_failure = ""
        if group := self._groups.get(connection.key):
            group.delay = 0

    def _offer_room(self) -> None:
        while self._waiting_for_room:
            self._waiting_for_room.pop().wake()

    # What connections and clients report

    def turn_ended(self, connection: UpstreamConnection) -> None:
        if group := self._groups.get(connection.key):
            group.wake()

    def list_changed(self, connection: UpstreamConnection, kind: FeatureKind) -> None:
        if not connection.announces_changes:
            return
        # What has changed on a connection without state has changed for every newcomer.
        for group in () if connection.key.owner not in (SPARE, WATCHER.owner) else self._groups.values():
            if not self._options.login or group.key.account == connection.key.account:
                group.kept.pop((True, kind), None)
                group.kept.pop((False, kind), None)
        if kind != "template":  # one notification stands for resources and templates
            self._announce(connection.key, kind)

    def home_of(self, session: str) -> UpstreamConnection | None:
        return self._homes.get(session)

    def sessions_of(self, key: GroupKey) -> list[Recipient]:
        connections = group.connections if (group := self._groups.get(key)) else ()
        return [client for each in connections for client in each.clients.values() if client]

    def client_left(self, client: str) -> bool:
        """A session or a pipe has ended. True if it was an owner, whose state then goes with it."""
        self._leave(client)
        if self._options.login:
            self.end_accounts(lambda account: login_in(account)[1] == client, "", ends_calls=True)
        was_owner = False
        for variant in ("", _STATELESS_HTTP):
            for account in self.accounts.anonymous_ids():
                if group := self._groups.get(GroupKey(client, account, variant)):
                    for connection in list(group.connections):
                        self.close(connection)
                    self._drop(group.key)
                    was_owner = True
        return was_owner

    def _leave(self, session: str) -> None:
        if home := self._homes.pop(session, None):
            home.clients.pop(session, None)
            home.last_used = time.monotonic()

    def forget_owner(self, owner: str, account: Account) -> None:
        """Close what an owner has here, since another worker serves that owner now."""
        if group := self._groups.get(GroupKey(owner, account.id, "")):
            for connection in list(group.connections):
                self.close(connection)
            self._drop(group.key)

    def end_accounts(self, has_ended: Callable[[str], bool], cause: str, *, ends_calls: bool) -> None:
        """Drop the connections and lists of the accounts with these ids. With a `cause`, lost state is reported."""
        for group in [each for each in self._groups.values() if has_ended(each.key.account)]:
            if cause and (group.lost or any(each.has_state for each in group.connections)):
                self.inherit({GroupKey(group.key.owner, _ENDED_LOGIN, ""): {None: cause}})
            for connection in list(group.connections):
                connection.has_state = False
                if ends_calls or not connection.has_calls:
                    self.close(connection)
            if not group.connections:
                self._drop(group.key)

    # Groups

    def _group(self, key: GroupKey) -> Group:
        if (group := self._groups.get(key)) is None:
            self._budget.charge(GROUP_BYTES)
            group = self._groups[key] = Group(key)
            self._note_empty(key)
        return group

    def _note_empty(self, key: GroupKey) -> None:
        is_untold = bool(self._groups[key].lost)
        groups = self._untold if is_untold else self._empty_groups
        groups[key] = None
        if len(groups) > (MAX_UNTOLD_LOSSES if is_untold else MAX_EMPTY_GROUPS):
            self._drop(next(iter(groups)))

    def _drop(self, key: GroupKey) -> None:
        self._empty_groups.pop(key, None)
        self._untold.pop(key, None)
        if group := self._groups.pop(key, None):
            self._budget.release(GROUP_BYTES)
            self._budget.withdraw(group.drop_kept)

    def _add(self, connection: UpstreamConnection, group: Group) -> None:
        connection.key = group.key
        group.connections.append(connection)
        self._empty_groups.pop(group.key, None)
        self._untold.pop(group.key, None)

    def _remove(self, connection: UpstreamConnection) -> None:
        group = self._groups[connection.key]
        group.connections.remove(connection)
        group.wake()
        if not group.connections:
            self._note_empty(group.key)

    # Opening

    def _start(
        self, group: Group, downstream: Downstream | None, account: Account, *, evict: bool
    ) -> UpstreamConnection:
        if self.is_closed:
            raise UpstreamError(
                CONNECTION_CLOSED, "The gateway is closing its connections to it. This call has not run."
            )
        delay, is_shared = group.seconds_to_wait(), group.key.owner == SHARED
        self._check_share(group)
        self._make_room(group, evict=evict)
        self._budget.charge(CONNECTION_BYTES)
        # A process that is on its way out may hold a port or a lock that the new one needs.
        leaving = [life for each, life in self._lives.items() if each.closing.done()]
        is_crowded = len(self._lives) >= self._options.max_connections
        if downstream is None:
            connection = UpstreamConnection(group.key, {}, self.has_stateless is not False, self)
        else:
            declared = downstream.own_capabilities if is_shared else downstream.connection_capabilities
            connection = UpstreamConnection(group.key, declared, self.wants_stateless(downstream), self)
            connection.propose_roots(downstream.roots)
        self._add(connection, group)
        self._open.add(connection)
        life = self._live(connection, account, delay, leaving if is_crowded else [])
        self._lives[connection] = self.spawn(life)
        return connection

    def _check_share(self, group: Group) -> None:
        """One user with many projects must not take every connection."""
        share = max(self._options.max_connections // 4, MIN_OWNER_SHARE)
        if len(group.connections) >= share and group.key.owner not in (SHARED, SPARE):
            problem = f"You have {share} connections to it, which is one user's share of the limit max_connections"
            raise UpstreamError(LIMIT_EXCEEDED, problem, {"limit": "max_connections"})

    def _make_room(self, group: Group, *, evict: bool) -> None:
        """Close an unused connection that holds nobody's state, or refuse the newcomer."""
        if len(self._open) < self._options.max_connections:
            return
        is_call = group.key.owner != SPARE
        unused = [
            each
            for each in self._open
            if not each.has_state
            and (not each.users or (is_call and each.key.owner in (SPARE, WATCHER.owner)))
            and (each.is_open or each.key.owner == SPARE)
            and not (each.key == group.key and group.waiters and not each.has_abandoned_call)
        ]
        if not (evict and unused):
            raise self._full()
        self.close(min(unused, key=lambda each: (each.users > 0, each.last_used)))

    def _full(self) -> UpstreamError:
        problem = f"All its connections are in use: the limit max_connections ({self._options.max_connections})"
        return UpstreamError(LIMIT_EXCEEDED, f"{problem} was reached", {"limit": "max_connections"})

    def spawn(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        """Start work that belongs to no request."""
        return self._background.spawn(work, contextvars.Context())

    async def wait_until_open(self, connection: UpstreamConnection) -> None:
        connection.users += 1  # or it could be closed to make room, before whoever waits for it has used it
        try:
            failure = await asyncio.shield(connection.opened)
        finally:
            connection.users -= 1
        if failure:
            raise in_own_words(failure)

    async def wait_for_room(self, key: GroupKey, refusal: UpstreamError, seconds: float) -> None:
        """A shared connection is soon free again, so its callers wait where others would get this refusal."""
        if key.owner != SHARED or refusal.data != {"limit": "max_connections"} or seconds <= 0:
            raise refusal
        self._waiting_for_room.add(group := self._group(key))
        group.waiters.append(waiter := asyncio.get_running_loop().create_future())
        await asyncio.wait([waiter], timeout=seconds)

    async def _live(
        self, connection: UpstreamConnection, account: Account, delay: float, leaving: list[asyncio.Task[None]]
    ) -> None:
        failure = UpstreamError(CONNECTION_CLOSED, "Its connection was closed before it had opened")
        try:
            async with AsyncExitStack() as stack:
                await asyncio.sleep(delay)
                if leaving:
                    await asyncio.wait(leaving, return_when=asyncio.FIRST_COMPLETED)
                if connection.closing.done():
                    return
                try:
                    connection.started = time.monotonic()
                    async with Deadline(self._options.start_timeout, "its first request"):
                        await self._connect(connection, account, stack)
                except Exception as error:
                    if not isinstance(error, MCPError):
                        logger.exception("Cannot connect to the upstream server %r", self._options.name)
                    failure = self._failed(connection, error)
                    connection.opened.set_result(failure)
                    self.close(connection)
                    return
                connection.is_open, connection.last_used = True, time.monotonic()
                connection.opened.set_result(None)
                self.last_failure = ""
                self.turn_ended(connection)
                if self._waiting_for_room:  # once its first user has had its chance
                    asyncio.get_running_loop().call_later(FIRST_DELAY, self._offer_room)
                await self._stay_open(connection)
        finally:
            if not connection.opened.done():
                connection.opened.set_result(failure)
            self.close(connection)
            del self._lives[connection]

    async def _connect(self, connection: UpstreamConnection, account: Account, stack: AsyncExitStack) -> None:
        """Connect in the era that is preferred, or else in the other."""
        options, is_shared = self._options, connection.key.owner == SHARED
        target, client_options = options.target, await self.accounts.client_options(account)
        if isinstance(target, Server):
            target = InProcessServer(target, is_trusted=account.is_trusted, is_shared=is_shared)

        async def open_client(revision: str | None) -> None:
            connection.client = UpstreamClient(
                target, connection, revision=revision, timeout=options.start_timeout, **client_options
            )
            await stack.enter_async_context(connection.client)

        if options.revision:
            await open_client(options.revision)
        elif connection.is_stateless:
            await open_client(None)
            self.has_stateless = connection.client.revision in STATELESS_REVISIONS
        else:
            try:
                await open_client(SESSION_REVISIONS[-1])
                self.has_sessions = True
            except RemoteError as refusal:
                if refusal.code == FORBIDDEN:
                    raise
                await open_client(None)
                self.has_sessions = connection.client.revision in SESSION_REVISIONS
        client = connection.client
        await client.prepare(stack, self._budget, is_shared=is_shared)
        connection.is_stateless = client.is_stateless
        # Over HTTP a call has its own stream. A server may still ask on the session's, so strangers take turns there.
        has_streams = client.has_request_streams and (client.is_stateless or not is_shared)
        connection.takes_turns = not (has_streams or isinstance(target, InProcessServer))

    def _failed(self, connection: UpstreamConnection, error: Exception) -> UpstreamError:
        """Double the delay of the connection's owner. Those that started before the last failure share in that one."""
        told = in_own_words(error if isinstance(error, MCPError) else MCPError(INTERNAL_ERROR, ""))
        if need_in(error):  # the upstream works, and its user's next attempt must not be held back
            return told
        self.note_failure(error, told)
        group, now = self._groups.get(connection.key), time.monotonic()
        if group and connection.started >= group.failed_at:
            logger.warning("The upstream server %r failed: %.2000s", self._options.name, connection.loggable(error))
            has_recovered = connection.is_open and now - connection.started > MAX_DELAY
            group.delay = min(group.delay * 2, MAX_DELAY) if group.delay and not has_recovered else FIRST_DELAY
            group.failure, group.failed_at = told.message, now
        if connection.key.owner in (SPARE, SHARED, WATCHER.owner) and self._options.revision is None:
            # It may come back as a newer or an older version.
            self.has_stateless, self.has_sessions = self.has_stateless or None, self.has_sessions or None
        return told

    # Closing

    async def _stay_open(self, connection: UpstreamConnection) -> None:
        ended = connection.client.ended
        events: list[asyncio.Future[None] | asyncio.Future[MCPError]] = [ended, connection.closing]
        while not (ended.done() or connection.closing.done()):
            limit = self._options.idle_timeout
            limit = min(limit, SPARE_IDLE_TIMEOUT) if connection.key.owner == SPARE else limit
            idle = 0 if connection.users else time.monotonic() - connection.last_used
            if idle < limit:
                await asyncio.wait(events, timeout=limit - idle, return_when=asyncio.FIRST_COMPLETED)
            elif connection.has_state and await self._has_live_client(connection):
                connection.last_used = time.monotonic()
            elif not connection.users and time.monotonic() - connection.last_used >= limit:
                self.close(connection, f"it was not used for idle_timeout ({limit:g} s)")
        self._ended(connection)

    async def _has_live_client(self, connection: UpstreamConnection) -> bool:
        if "" in connection.clients and not is_user(connection.key.owner):
            return True  # a pipe, whose end is announced
        for session in [each for each in connection.clients if each]:
            with suppress(MCPError):
                if await self._services.backend.get_session(session) is None:  # the news of its end was lost
                    self.client_left(session)
        return any(connection.clients)

    def _ended(self, connection: UpstreamConnection) -> None:
        if not connection.closing.done():
            cause = self._failed(connection, connection.client.ended.result()).message
            self.close(connection, cause[0].lower() + cause[1:].rstrip("."))

    def check_health(self, connection: UpstreamConnection, *, has_timed_out: bool) -> None:
        """After a request that got no answer, replace the connection if nothing else gets one either."""

        async def check() -> None:
            # A cancelled call may keep a server busy for as long as any call may. One that timed out has had that time.
            options = self._options
            seconds = min(options.timeout, options.start_timeout) if has_timed_out else options.timeout
            while not connection.closing.done():
                signs = connection.signs_of_life
                try:
                    await connection.client.forward(PING, {}, seconds, None)
                except RequestTimeoutError:
                    if signs == connection.signs_of_life:
                        self._failed(connection, UpstreamError(REQUEST_TIMEOUT, "It stopped answering"))
                        self.close(connection, "it stopped answering, and was replaced")
                    continue
                except MCPError:  # even a refusal is an answer
                    pass
                break
            connection.is_being_checked = False

        if connection.client.keeps_state and not connection.is_being_checked and not self.is_closed:
            connection.is_being_checked = True
            self.spawn(check())

    def close(self, connection: UpstreamConnection, cause: str = "") -> None:
        """With a `cause`, the owner's next call is told of the state that is lost."""
        if connection.closing.done():
            return
        connection.closing.set_result(None)
        if cause and connection.has_state:
            self._groups[connection.key].lost[_roots_of_state(connection)] = cause
        for session in connection.clients:
            if self._homes.get(session) is connection:
                del self._homes[session]
        connection.lists.clear()
        self._remove(connection)
        self._open.discard(connection)
        self._budget.release(CONNECTION_BYTES)
        self._offer_room()
        if not connection.opened.done() and (life := self._lives[connection]) is not asyncio.current_task():
            asyncio.get_running_loop().call_soon(life.cancel)  # after its first step, so that its clean-up runs

    def losses(self) -> Losses:
        """Whose state would be gone, or is gone untold, if this pool were closed."""
        losses = {key: dict(group.lost) for key, group in self._groups.items() if group.lost}
        for connection in self._open:
            if connection.has_state:
                losses.setdefault(connection.key, {})[_roots_of_state(connection)] = REPLACED
        return losses

    def inherit(self, losses: Losses) -> None:
        """Take on telling the owners of a pool that this one replaces."""
        for key, lost in losses.items():
            self._group(key).lost.update(lost)
            self._empty_groups.pop(key, None)
            self._note_empty(key)

    async def close_when_unused(self) -> None:
        """Open no more connections, and close each once its calls are over."""
        self.is_closed = True
        while self._open:
            for connection in list(self._open):
                if connection.users <= connection.subscriptions and not self._groups[connection.key].waiters:
                    self.close(connection, REPLACED)
            await asyncio.sleep(FIRST_DELAY)

    async def close_all(self) -> None:
        self.is_closed = True
        for connection in list(self._open):
            self.close(connection)
        if self._lives:
            await asyncio.wait(self._lives.values())
        await self._background.close()
        for key in list(self._groups):
            self._drop(key)


def is_user(owner: str) -> bool:
    """Whether an owner is a principal, as `owner_of` writes one, and not a session or a pipe."""
    return owner.startswith("[")


def _roots_of_state(connection: UpstreamConnection) -> str | None:
    return connection.roots if is_user(connection.key.owner) and not connection.key.variant else None


def state_lost(cause: str) -> UpstreamError:
    return UpstreamError(
        CALL_LOST,
        f"The state that it kept for you is lost: {cause}. This call has not run. The next one starts afresh.",
    )


def _variant(capabilities: JSONObject) -> str:
    return digest(dump(capabilities).decode()) if capabilities else "{}"
