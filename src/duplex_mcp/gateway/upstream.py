"""An upstream while the gateway runs. Each operation is done in the worker that holds its owner's connection."""

import asyncio
import contextvars
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from cachetools import TTLCache

from duplex_mcp.backends.base import SessionRecord, WorkerMessage
from duplex_mcp.client.parsing import read_valid_part
from duplex_mcp.client.timing import Background
from duplex_mcp.extensions.apps import audiences_of
from duplex_mcp.gateway.calls import UpstreamRequest, forward
from duplex_mcp.gateway.connection import SHARED, SPARE, GroupKey, Lease, in_own_words
from duplex_mcp.gateway.downstream import NO_ROOTS, ClientRoots, Downstream, LocalRecipient, Recipient
from duplex_mcp.gateway.lists import KEPT_SECONDS, Entry, Links, Lists
from duplex_mcp.gateway.login.options import LOGIN_CHANGED
from duplex_mcp.gateway.options import Account, ProxyOptions, SignInNeed, UpstreamError, digest, login_in
from duplex_mcp.gateway.pool import WATCHER, Losses, Pool, is_user
from duplex_mcp.gateway.relay import Holders, Relay
from duplex_mcp.gateway.subscriptions import keep_subscribed, keep_watching_lists, subscribe
from duplex_mcp.protocol.errors import (
    CALL_LOST,
    FORBIDDEN,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    REQUEST_TIMEOUT,
    RESOURCE_NOT_FOUND,
    MCPError,
)
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.context import Context, call_of
from duplex_mcp.server.features.base import LIST_CHANGED, Feature, FeatureKind, OnUpdate
from duplex_mcp.server.notifier import Notifier
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types import Model, skills
from duplex_mcp_types.method_names import (
    COMPLETION_COMPLETE,
    INITIALIZE,
    NOTIFICATIONS_RESOURCES_UPDATED,
    PING,
    RESOURCES_DIRECTORY_READ,
    SERVER_DISCOVER,
    SKILLS_GET,
    SKILLS_LIST,
)

if TYPE_CHECKING:
    from duplex_mcp.gateway.login.logins import Logins

START_GRACE = 0.2
"""How long the gateway's start waits for its own connection, so that a nearby upstream's first change is heard."""

MAX_INSTRUCTIONS = 64 * 1024
PAGES_KEPT = 128
EARLIER_IDS_KEPT = 16

_SKILL_RESULTS: dict[str, type[Model]] = {
    SKILLS_LIST: skills.ListSkillsResult,
    SKILLS_GET: skills.GetSkillResult,
    RESOURCES_DIRECTORY_READ: skills.ReadDirectoryResult,
}


class SignInFirst(MCPError):
    """A request needs its user to sign in to an upstream. The middleware of `SignInExtension` catches it."""

    def __init__(self, source: "Upstream", ctx: Context, need: SignInNeed) -> None:
        super().__init__(FORBIDDEN, f"You are not signed in to the upstream server {source.options.name!r}")
        self.source, self.call, self.need = source, call_of(ctx), need


class _Retired(NamedTuple):
    """What an upstream that was taken out leaves for the next one of its name."""

    ids: list[str]
    losses: Losses
    successor: "asyncio.Future[Upstream]"


class Upstreams:
    """The upstreams of one worker, and what they share."""

    # The worker's messenger keeps each alive.
    _by_worker: ClassVar[WeakValueDictionary[int, "Upstreams"]] = WeakValueDictionary()

    def __init__(self, services: Services) -> None:
        self.services: Services | None = services
        self.backend = services.backend
        self.by_id: dict[str, Upstream] = {}
        self.retired: dict[str, _Retired] = {}
        """By name."""
        self.closing = WeakSet[Upstream]()
        """Those that were retired, and may still run calls."""
        self.background = Background()
        """The subscriptions, which outlast an upstream that is replaced."""
        self.roots = ClientRoots(services)
        self.relay = Relay(services, self._serve)
        services.messenger.on("closed", lambda message: self._client_left(message["session"]))
        services.messenger.on("pipe-closed", lambda message: self._client_left(message["pipe"]))
        services.messenger.on("roots", self._roots_changed)
        services.messenger.on(LOGIN_CHANGED, self._login_changed)

    @classmethod
    def of(cls, services: Services) -> "Upstreams":
        return cls._by_worker.get(id(services)) or cls._by_worker.setdefault(id(services), cls(services))

    @classmethod
    def running_in(cls, services: Services) -> list["Upstream"]:
        return list(found.by_id.values()) if (found := cls._by_worker.get(id(services))) else []

    def add(self, upstream: "Upstream", options: ProxyOptions) -> str:
        """Returns an id that is the same in every worker with the same configuration."""
        target = options.target if options.is_url or options.is_command else ""
        given = [options.client_options[name] for name in ("headers", "env", "cwd")]
        text = json.dumps([options.name, target, [None if callable(each) else each for each in given]], default=str)
        while (upstream_id := digest(text)) in self.by_id:
            text += "+"
        self.by_id[upstream_id] = upstream
        return upstream_id

    async def _serve(self, body: JSONObject, recipient: Recipient) -> Any:
        if (upstream := self.by_id.get(body["upstream"])) is None:
            raise MCPError(CALL_LOST, "The gateway's process that held the connection has closed it")
        return await upstream.serve_relayed(body, recipient)

    def _client_left(self, client: str) -> None:
        self.roots.forget(client)
        for upstream in self.by_id.values() if client else ():
            upstream.client_left(client)

    def _login_changed(self, message: WorkerMessage) -> None:
        for upstream in [*self.by_id.values(), *self.closing]:
            upstream.login_changed(message)

    def _roots_changed(self, message: WorkerMessage) -> None:
        self.roots.forget(message["session"])
        for upstream in self.by_id.values():
            upstream.roots_changed(message["session"])


class Upstream:
    """The state of one `Proxy` in one worker."""

    def __init__(self, options: ProxyOptions, services: Services, on_change: Callable[[FeatureKind], None]) -> None:
        self.options = options
        self.services = services
        self.logins = _logins_of(options, services)
        self.own_tools: dict[str, Feature] = {}
        """With `login`, those with which a user signs in and out."""
        self._on_change = on_change
        self._all = Upstreams.of(services)
        self._id = self._all.add(self, options)
        self._pool = Pool(options, services, self._announce)
        earlier = self._all.retired.pop(options.name, None)
        self._ids = [*(earlier.ids[-EARLIER_IDS_KEPT:] if earlier else ()), self._id]
        is_held = services.backend.shared and options.stateful
        self._holders = Holders(self._id, services, self._ids) if is_held else None
        self._successor: asyncio.Future[Upstream] | None = None
        self._closing: asyncio.Task[None] | None = None
        if earlier:
            self._pool.inherit(earlier.losses)
            earlier.successor.set_result(self)
        self.lists = Lists(options, services, self._pool, self._announce)
        self.links = Links(self._id, services)
        self.recent: dict[tuple[FeatureKind, str], Feature] = {}
        """The tools and prompts that were last used. The server is quicker with a feature that it has seen."""
        self.pages = TTLCache[int, tuple[list[Entry], list[Feature]]](PAGES_KEPT, KEPT_SECONDS)
        """The features of recent pages, by the id of the first entry. A search is quick if it gets the same again."""
        self.mounts: object = None
        """Kept here for `mounts_of`."""

    @property
    def siblings(self) -> list["Upstream"]:
        """The worker's upstreams, with this one."""
        return list(self._all.by_id.values())

    @property
    def pool(self) -> Pool:
        return self._pool

    async def start(self) -> None:
        if self.options.is_watched:
            self._pool.spawn(keep_watching_lists(self._pool, tried := asyncio.Event()))
            with suppress(TimeoutError):
                await asyncio.wait_for(tried.wait(), START_GRACE)

    def retire(self) -> None:
        """Let running calls finish, and leave all else to the next upstream of this name."""
        del self._all.by_id[self._id]
        self._all.closing.add(self)
        self._successor = asyncio.get_running_loop().create_future()
        self._all.retired[self.options.name] = _Retired(self._ids, self._pool.losses(), self._successor)
        self._closing = self.services.spawner.spawn(self._pool.close_when_unused())

    async def _current(self, seconds: float | None) -> "Upstream":
        """This upstream, or the one that has taken its place."""
        upstream = self
        while successor := upstream._successor:
            if not (await asyncio.wait([successor], timeout=seconds))[0]:
                raise UpstreamError(CALL_LOST, "It was taken out of the gateway. This call has not run.")
            upstream = successor.result()
        return upstream

    async def close(self) -> None:
        if self._closing:  # it may be serving calls that came to other workers
            await asyncio.wait([self._closing])
        else:
            del self._all.by_id[self._id]
        self.links.close()
        await self._pool.close_all()

    # Who asks

    def downstream_of(self, ctx: Context) -> Downstream:
        """The client of a request, whose roots are still to be asked for."""
        call, options = call_of(ctx), self.options
        peer, caller = call.peer, call.exchange.caller
        has_roots = peer.capabilities.get("roots") is not None
        if has_roots and options.is_command:
            # Roots name folders on the caller's machine, and some servers widen their access to them.
            allowed, is_local = options.share_roots, not (caller.is_http or caller.owner)
            has_roots = is_local or (allowed if isinstance(allowed, bool) else allowed(caller.principal) is True)
        if options.credential_functions or options.login:
            call.has_seen_caller = True  # so that each later step of the call is checked with its own token
        owner = caller.owner or caller.local_id or peer.id
        roots = None if has_roots else NO_ROOTS
        return Downstream(owner, bool(caller.owner), caller.is_http, caller.principal, peer, has_roots, roots)

    def login_owner(self, downstream: Downstream) -> str:
        """Whose login a request uses. A session without a user will not do, since whoever has its id could use it."""
        if downstream.is_http and not downstream.is_user:
            problem = (
                f"Each user signs in to {self.options.name!r}, and this caller is no user: give the gateway `auth`"
            )
            raise UpstreamError(FORBIDDEN, problem)
        return downstream.owner

    async def _account_of(self, downstream: Downstream, *, needs_login: bool = False) -> Account:
        account = await self._pool.accounts.of(downstream.principal, not (downstream.is_http or downstream.is_user))
        if self.logins:
            return await self.logins.account_of(self.login_owner(downstream), account, needs_login=needs_login)
        return account

    async def _locate(
        self, ctx: Context, *, claims: bool = False, is_call: bool = False
    ) -> tuple[Downstream, Account, str | None]:
        """A request's client, its account, and the other worker that must serve it, if there is one."""
        downstream, pool, options = self.downstream_of(ctx), self._pool, self.options
        account = pool.accounts.fixed or await self._account_of(downstream, needs_login=claims)
        if options.is_url and not downstream.peer.id:
            if pool.has_stateless is None and (self._holders or claims):
                await self.lists.opened(downstream, account, options.start_timeout, evict=True)
            if pool.has_stateless:  # such a connection holds no state and no roots, so any worker may have one
                return downstream, account, None
        if downstream.has_roots and ctx.method != INITIALIZE:
            downstream.roots = await self._all.roots.of(ctx, is_call=is_call)
        if self._holders and (downstream.is_user or (downstream.is_http and downstream.owner)):
            # After a stall, this worker may still have a connection from before another took the owner over.
            forget = partial(pool.forget_owner, downstream.owner, account)
            if holder := await self._holders.find(downstream.owner, forget, claims=claims, is_call=is_call):
                forget()
            return downstream, account, holder
        if claims and downstream.is_user and options.stateful:
            self.services.backend.require_whole("An upstream that keeps state")
        return downstream, account, None

    async def _relay(self, holder: str, downstream: Downstream, recipient: Recipient | None, *operation: object) -> Any:
        fields = _fields_of(downstream) | {"peer": _fields_of(downstream.peer)}
        if principal := downstream.principal:  # its claims may hold tokens
            described = {**_fields_of(principal), "scopes": sorted(principal.scopes), "claims": dict(principal.claims)}
            plain = json.loads(json.dumps(described, default=repr))
            fields["principal"] = await self.services.keyring.seal(plain, "gateway principal")
        body = {"upstream": self._id, "downstream": fields, "operation": operation}
        return await self._all.relay.request(holder, body, recipient)

    async def serve_relayed(self, body: JSONObject, recipient: Recipient) -> Any:
        fields, principal = body["downstream"], None
        if fields["principal"]:
            described = await self.services.keyring.open(fields["principal"], "gateway principal")
            principal = Principal(**described | {"scopes": frozenset(described["scopes"])})
        downstream = Downstream(**fields | {"principal": principal, "peer": SessionRecord(**fields["peer"])})
        account = await self._account_of(downstream, needs_login=body["operation"][0] in ("call", "subscribe"))
        match body["operation"]:
            case ["page", kind, offset, is_later, takes_recent]:
                entries, more, is_partial = await self._page(downstream, account, kind, offset, is_later, takes_recent)
                return [list(map(list, entries)), more, is_partial]
            case ["find", kind, key, patience]:
                found = await self.lists.find(downstream, account, kind, key, patience)
                return found and list(found)
            case ["page_tool", name]:
                return await self._page_tool(downstream, account, name)
            case ["call", request]:
                return await self._call(downstream, account, UpstreamRequest(*request), recipient)
            case ["skills", method, params]:
                return await self._skills(downstream, account, method, params)
            case ["subscribe", uri]:
                await subscribe(self._pool, downstream, account, uri, _updates_to(recipient))
        return None

    # Operations

    async def page(
        self, ctx: Context, kind: FeatureKind, offset: int, is_later: bool
    ) -> tuple[list[Entry], bool, bool]:
        """A page, whether there is more, and whether the list is partial.

        A later page of the client's walk comes from the same list.
        """
        downstream, account, holder = await self._locate(ctx)
        takes_recent = call_of(ctx).lists_all_tools
        if holder is None:
            return await self._page(downstream, account, kind, offset, is_later, takes_recent)
        entries, more, is_partial = await self._relay(
            holder, downstream, None, "page", kind, offset, is_later, takes_recent
        )
        return [Entry(*each) for each in entries], more, is_partial

    async def _page(
        self,
        downstream: Downstream,
        account: Account,
        kind: FeatureKind,
        offset: int,
        is_later: bool,
        takes_recent: bool,
    ) -> tuple[list[Entry], bool, bool]:
        cached = self.lists.cached(downstream, account, kind) if is_later or takes_recent else None
        if cached and not (is_later or cached.is_recent):
            cached = None
        features = cached.features if cached else await self.lists.current(downstream, account, kind)
        end = offset + self.services.limits.page_size
        return features.entries[offset:end], end < len(features.entries), features.is_partial

    def find_at_once(self, ctx: Context, kind: FeatureKind, name: str) -> Entry | None:
        """A tool or prompt in the list of the caller's stateless HTTP connection, which no other worker holds."""
        call = call_of(ctx)
        connection = None if call.peer.id else self._pool.stateless_http(call.exchange.caller.owner)
        fetched = connection.lists.get(kind) if connection else None
        return fetched.features.get(name) if fetched and self.lists.is_recent(fetched) else None

    async def find(self, ctx: Context, kind: FeatureKind, key: str, patience: float) -> Entry | None:
        downstream, account, holder = await self._locate(ctx)
        if holder is None:
            return await self.lists.find(downstream, account, kind, key, patience)
        found = await self._relay(holder, downstream, None, "find", kind, key, patience)
        return Entry(*found) if found else None

    async def page_tool(self, ctx: Context, own_name: str) -> str | None:
        """The listed name of the tool that one of this upstream's pages would call by `own_name`."""
        downstream, account, holder = await self._locate(ctx)
        if holder is None:
            return await self._page_tool(downstream, account, own_name)
        name: str | None = await self._relay(holder, downstream, None, "page_tool", own_name)
        return name

    async def _page_tool(self, downstream: Downstream, account: Account, own_name: str) -> str | None:
        cached = self.lists.cached(downstream, account, "tool")
        tools = cached.features if cached else await self.lists.current(downstream, account, "tool")
        entry = tools.by_own_name.get(own_name) if tools.pages else None
        return entry.data["name"] if entry and "app" in audiences_of(entry.data) else None

    async def call(self, ctx: Context, request: UpstreamRequest) -> JSONObject:
        is_call = request.method != COMPLETION_COMPLETE
        if not self._successor:
            downstream, account, holder = await self._locate(ctx, claims=True, is_call=is_call)
        if self._successor:  # as when the user was being asked to confirm
            return await (await self._current(self.options.start_timeout)).call(ctx, request)
        recipient = LocalRecipient(ctx, self.services)
        if holder is None:
            result = await self._call(downstream, account, request, recipient)
        else:
            result = await self._relay(holder, downstream, recipient, "call", list(request))
        for uri in _links_in(result):
            await self.links.note(downstream.owner, uri)
        return result

    def _call(
        self, downstream: Downstream, account: Account, request: UpstreamRequest, recipient: Recipient
    ) -> Awaitable[JSONObject]:
        lease = Lease(downstream, recipient)
        return forward(self._pool, self.options, account, lease, request, self.services.limits.task_timeout)

    async def skills(self, ctx: Context, method: str, params: JSONObject) -> JSONObject | None:
        """The valid result of a request of the Skills extension. None if it lacks that, or does not know the URI."""
        downstream, account, holder = await self._locate(ctx)
        if holder is None:
            return await self._skills(downstream, account, method, params)
        result: JSONObject | None = await self._relay(holder, downstream, None, "skills", method, params)
        return result

    async def _skills(
        self, downstream: Downstream, account: Account, method: str, params: JSONObject
    ) -> JSONObject | None:
        """Like a list, this leaves no state, so a spare connection can answer it."""
        pool = self._pool
        while True:
            connection = await self.lists.opened(downstream, account, self.lists.patience, evict=True)
            if not connection.client.supports(f"extensions.{skills.EXTENSION}"):
                return None
            connection.users += 1
            try:
                result = await connection.client.forward(method, params, self.services.limits.provider_timeout, None)
                if pool.serves(connection, downstream, pool.key_for(downstream, account)):
                    return read_valid_part(_SKILL_RESULTS[method], result, method).to_wire()
            except MCPError as error:
                if error.code in (INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND):
                    return None
                raise in_own_words(error) from None
            finally:
                pool.release(connection)

    async def ping(self, downstream: Downstream) -> None:
        """Raise unless it answers. Like a list, this leaves no state."""
        pool, patience = self._pool, self.lists.patience
        connection = await self.lists.opened(downstream, await self._account_of(downstream), patience, evict=False)
        connection.users += 1
        try:
            await connection.client.forward(SERVER_DISCOVER if connection.is_stateless else PING, {}, patience, None)
        except MCPError as error:
            if error.code != METHOD_NOT_FOUND:
                pool.note_failure(error, told := in_own_words(error))
                raise told from None
        finally:
            pool.release(connection)
        pool.last_failure = ""

    async def instructions(self, ctx: Context, patience: float) -> str | None:
        downstream = self.downstream_of(ctx)
        account = await self._account_of(downstream)
        group, key = self._pool.spare_group(downstream, account), (False, "instructions")
        # For a command, the last that it gave saves a start.
        if key not in group.kept or not self.options.is_command or self._pool.spare(downstream, account):
            try:
                connection = await self.lists.opened(
                    downstream, account, 0 if group.is_slow_to_open else patience, evict=False
                )
            except UpstreamError as error:
                group.is_slow_to_open |= error.code == REQUEST_TIMEOUT
            else:
                text, group.is_slow_to_open = connection.client.instructions, False
                group.kept[key] = text and sys.intern(text[:MAX_INSTRUCTIONS])  # the same for most callers
        instructions: str | None = group.kept.get(key)
        return instructions

    @asynccontextmanager
    async def watch(self, ctx: Context, uri: str, on_update: OnUpdate) -> AsyncIterator[None]:
        async def subscribe_once(on_update: OnUpdate) -> None:
            upstream = await self._current(None)
            downstream, account, holder = await upstream._locate(ctx, claims=True)
            if holder is None:
                await subscribe(upstream._pool, downstream, account, uri, on_update)
            else:
                await upstream._relay(holder, downstream, _Subscriber(on_update), "subscribe", uri)

        keeper = self._all.background.spawn(
            keep_subscribed(subscribe_once, on_update, tried := asyncio.Event()), contextvars.Context()
        )
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(tried.wait(), self.services.limits.provider_timeout)
            yield
        finally:
            keeper.cancel()

    # What the gateway's clients do, and are told

    def client_left(self, client: str) -> None:
        if self._pool.client_left(client) and self._holders:
            self._pool.spawn(self._holders.forget(client))

    def login_changed(self, message: WorkerMessage) -> None:
        """A login that is withdrawn takes its calls with it. One that is replaced lets them finish."""
        if self.logins and self.logins.store.id == message["store"]:
            self._pool.end_accounts(
                partial(self.logins.ends, message), message["cause"], ends_calls=not message["login"]
            )

    def roots_changed(self, session: str) -> None:
        """A connection that only this session uses hears of it now. Otherwise the session's next call finds another."""

        async def pass_on() -> None:
            with suppress(MCPError):
                if peer := await self.services.backend.get_session(session):
                    roots = await self._all.roots.ask_again(peer)
                    if connection and len(connection.clients) == 1 and roots != connection.roots:
                        await connection.change_roots(roots)

        if (connection := self._pool.home_of(session)) and "roots" in connection.capabilities:
            self._pool.spawn(pass_on())

    def _announce(self, key: GroupKey, kind: FeatureKind) -> None:
        """Tell the clients whose list has changed."""
        owner = login_in(key.account)[1] or key.owner  # with a login, even a spare connection is one user's

        async def tell() -> None:
            with suppress(MCPError):
                if is_user(owner):
                    await Notifier(lambda: [self._all], owner).broadcast(LIST_CHANGED[kind])
                elif sessions := self._pool.sessions_of(key):
                    for session in sessions:
                        await session.notify(LIST_CHANGED[kind], {})
                else:  # a stateless client on a pipe
                    self._on_change(kind)

        if owner in (SPARE, SHARED, WATCHER.owner):
            self._on_change(kind)
        else:
            self._pool.spawn(tell())


def _logins_of(options: ProxyOptions, services: Services) -> "Logins | None":
    if options.login is None:
        return None
    from duplex_mcp.gateway.login.logins import Logins
    from duplex_mcp.gateway.login.store import LoginStore

    return Logins(options, LoginStore(options, services.backend, services.keyring, services.messenger.worker_id))


class _Subscriber:
    """The client of a subscription that another worker holds."""

    def __init__(self, on_update: OnUpdate) -> None:
        self._on_update = on_update

    async def notify(self, method: str, params: JSONObject) -> None:
        await self._on_update(params["uri"])

    async def ask(self, method: str, params: JSONObject, key: str | None, is_patient: bool) -> JSONObject:
        raise MCPError(METHOD_NOT_FOUND, "A subscription cannot ask its client anything")

    async def become_task(self) -> None:
        """A subscription is no call."""


def _updates_to(recipient: Recipient) -> OnUpdate:
    return lambda uri: recipient.notify(NOTIFICATIONS_RESOURCES_UPDATED, {"uri": uri})


def _fields_of(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}


def _links_in(result: JSONObject) -> list[str]:
    """The URIs of the links and embedded resources in a tool's result or a prompt."""
    blocks = result.get("content")
    if type(blocks) is not list:
        messages = result.get("messages")
        blocks = [each.get("content") for each in messages if type(each) is dict] if type(messages) is list else ()
    uris = []
    for block in blocks:
        if type(block) is dict and block.get("type") != "text":
            match block:
                case {"type": "resource_link", "uri": str(uri)} | {"type": "resource", "resource": {"uri": str(uri)}}:
                    uris.append(uri)
    return uris
