"""An upstream's lists: fetching them so that a slow or dead one holds up nothing else, and searching them."""

import asyncio
import hashlib
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

from duplex_mcp.backends.budget import LARGE_SHARE
from duplex_mcp.client.client import Client
from duplex_mcp.client.parsing import InvalidEntriesError
from duplex_mcp.client.requests import walk
from duplex_mcp.client.timing import Deadline, backoff
from duplex_mcp.extensions.apps import page_of
from duplex_mcp.gateway.connection import SPARE, GroupKey, UpstreamConnection, in_own_words
from duplex_mcp.gateway.downstream import Downstream
from duplex_mcp.gateway.login.options import SIGN_IN, SIGN_OUT
from duplex_mcp.gateway.options import Account, ProxyOptions, UpstreamError, digest, logger, need_in
from duplex_mcp.gateway.pool import MAX_DELAY, Pool
from duplex_mcp.limits import MIB
from duplex_mcp.protocol.errors import (
    CONNECTION_CLOSED,
    LIMIT_EXCEEDED,
    METHOD_NOT_FOUND,
    REQUEST_TIMEOUT,
    UNAVAILABLE,
    MCPError,
    RequestTimeoutError,
)
from duplex_mcp.protocol.headers import parameter_headers
from duplex_mcp.protocol.json_limits import size_in_memory
from duplex_mcp.protocol.jsonrpc import META_PARTIAL, JSONObject, dump
from duplex_mcp.protocol.names import MAX_NAME_LENGTH, contested_name, name_with_suffix, valid_names
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server.features.base import KEY_FIELDS, Definition, FeatureKind
from duplex_mcp.server.features.uri_template import Template, TemplateIndex
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types import ListPromptsResult, ListResourcesResult, ListResourceTemplatesResult, ListToolsResult
from duplex_mcp_types.tasks import EXTENSION as TASKS

MAX_ENTRIES = 100_000
MAX_LIST_BYTES = 128 * MIB
ENTRY_BYTES = 200  # its place in a list, beside its JSON
MAX_LINKS = 100_000
LINK_BYTES = 200
LINK_TTL = 86_400.0
FRESH_SECONDS = 2.0
"""For this long, a URI that is in no list does not cause a new fetch. Every upstream is asked for every URI."""
ANNOUNCED_SECONDS = 60.0
KEPT_SECONDS = 300.0
"""For this long, a newcomer is shown the tools and prompts that a fresh process had, and no other is started."""

_Page: TypeAlias = ListToolsResult | ListPromptsResult | ListResourcesResult | ListResourceTemplatesResult
# The client's method for a page, and the page's field.
_PAGES: dict[FeatureKind, tuple[Callable[..., Awaitable[_Page]], str]] = {
    "tool": (Client.list_tools, "tools"),
    "prompt": (Client.list_prompts, "prompts"),
    "resource": (Client.list_resources, "resources"),
    "template": (Client.list_resource_templates, "resource_templates"),
}
_CAPABILITIES = {"tool": "tools", "prompt": "prompts", "resource": "resources", "template": "resources"}


class Entry(NamedTuple):
    """One feature of an upstream."""

    kind: FeatureKind
    data: JSONObject
    """Its definition, as the gateway's clients see it."""
    own_name: str
    """What the upstream calls it."""
    task_support: str | None = None


class Naming(NamedTuple):
    """What the names of an upstream's tools must leave room for."""

    limit: int = MAX_NAME_LENGTH
    reserved: tuple[str, ...] = ()
    """The starts of names that, with this upstream's prefix, would look like another upstream's."""
    taken: tuple[str, ...] = ()
    """The names of the tools that the gateway adds."""

    def listed(self, own_name: str, valid: str) -> str:
        """The name for a tool that `valid_names` calls `valid`. Raises ValueError if a clash hides it from rules."""
        if valid == own_name and self._is_free(valid):
            return valid
        alone = valid_names([own_name], self.limit)[own_name]
        name = valid if self._is_free(valid) else name_with_suffix(own_name, self.limit)
        # An upstream that is itself a gateway may have added the suffix already.
        has_clashed = name != alone or contested_name(own_name)
        is_another_upstreams = self._is_free(alone) and not self._is_free(name)
        if has_clashed and (is_another_upstreams or not contested_name(name)):
            raise ValueError(
                "Its name clashes with another tool's, and cannot take the suffix by which it would keep its rules. "
                "Rename one of the two in the upstream, or give the upstream a shorter prefix, unlike any other."
            )
        return name

    def _is_free(self, name: str) -> bool:
        return not name.startswith(self.reserved) and name not in self.taken


class FeatureList:
    """One kind of an upstream's features, by name, URI or URI template. It is never changed, so owners can share it."""

    is_partial = False
    """Whether the upstream has said that it lacks the features of a source that failed."""

    def __init__(self, kind: FeatureKind, definitions: list[JSONObject], naming: Naming, has_tasks: bool) -> None:
        self._field = KEY_FIELDS[kind]
        self._task_support = "optional" if has_tasks else None  # in the stateless era, any tool may give a task
        self._by_key: dict[str, Entry] = {}
        self.by_own_name: dict[str, Entry] = {}
        self.pages: set[str] = set()
        """The URIs of the pages of its tools' apps, which need not be listed as resources."""
        names = valid_names((each["name"] for each in definitions), naming.limit) if kind == "tool" else {}
        for data in definitions:
            entry: Entry | None = Entry(kind, data, data["name"])
            if kind == "tool":
                entry = self._tool(data, names[data["name"]], naming)
            if entry:
                self._by_key.setdefault(self._normal(entry.data[self._field]), entry)
        self.entries = list(self._by_key.values())

    def _tool(self, data: JSONObject, name: str, naming: Naming) -> Entry | None:
        own_name = data["name"]
        try:
            parameter_headers(data["inputSchema"])
            name = naming.listed(own_name, name)
        except ValueError as error:
            logger.warning("Left out the tool %.100r: %.500s", own_name, error)
            return None
        if name != own_name:
            data["name"], data["title"] = name, data.get("title") or own_name
        if page := page_of(data):
            self.pages.add(normal_uri(page))
        # Clients must not see `execution`: the gateway starts the tasks of revision 2025-11-25 itself, and serves none.
        entry = Entry(
            "tool", data, own_name, (data.pop("execution", None) or {}).get("taskSupport") or self._task_support
        )
        return self.by_own_name.setdefault(own_name, entry)

    def _normal(self, key: str) -> str:
        return key if self._field == "name" else normal_uri(key)

    def get(self, key: str) -> Entry | None:
        return self._by_key.get(key if self._field == "name" else normal_uri(key))

    def matching(self, uri: str) -> Entry | None:
        """The first template that a URI fits."""
        return self._templates.find(uri)

    @cached_property
    def _templates(self) -> TemplateIndex[Entry]:
        templates = []
        for text, entry in self._by_key.items():
            try:
                templates.append((Template(text), entry))
            except ValueError as error:
                logger.warning("No URI can be read through the template %.200r: %s", text, error)
        return TemplateIndex(templates)


class Fetched(NamedTuple):
    features: FeatureList
    when: float
    is_announced: bool = False
    """Whether the upstream has said that it announces changes to this list."""

    @property
    def is_recent(self) -> bool:
        """Whether a search may use it without asking the upstream again."""
        seconds = ANNOUNCED_SECONDS if self.is_announced and not self.features.is_partial else FRESH_SECONDS
        return time.monotonic() - self.when < seconds


class Fetch(NamedTuple):
    started: float
    outcome: asyncio.Future[FeatureList | UpstreamError]


class Lists:
    """The lists of one upstream. An owner with a connection has its own, since a call may have changed them."""

    def __init__(
        self, options: ProxyOptions, services: Services, pool: Pool, announce: Callable[[GroupKey, FeatureKind], None]
    ) -> None:
        self.naming = Naming()
        self.max_age: float | None = None
        """Seconds after which a list is fetched again before a tool or prompt is looked up in it."""
        self.patience = services.limits.provider_timeout * 0.9
        """How long a request waits: it must end before the server gives up on this provider."""
        self._options = options
        self._budget = services.backend.budget
        self._pool = pool
        self._announce = announce
        self._by_content = weakref.WeakValueDictionary[object, FeatureList]()
        self._recovering: set[tuple[GroupKey, FeatureKind]] = set()

    def cached(self, downstream: Downstream, account: Account, kind: FeatureKind) -> Fetched | None:
        """The last list that is right for this client, as far as the upstream has announced its changes."""
        pool = self._pool
        if connection := pool.own(downstream, pool.key_for(downstream, account)):
            fetched = connection.lists.get(kind)
            if fetched or connection.changes or connection.roots_are_fixed:
                return fetched
        elif (connection := pool.spare(downstream, account)) and kind in connection.lists:
            return connection.lists[kind]
        kept: Fetched | None = pool.spare_group(downstream, account).kept.get((pool.wants_stateless(downstream), kind))
        if kept and connection:
            connection.lists[kind] = kept
        return kept

    def is_recent(self, fetched: Fetched) -> bool:
        return self.max_age is None or time.monotonic() - fetched.when < self.max_age

    async def current(self, downstream: Downstream, account: Account, kind: FeatureKind) -> FeatureList:
        """The list to show. It is fetched anew, unless that would start a process for what a kept list can tell."""
        pool, cached = self._pool, self.cached(downstream, account, kind)
        is_kept = cached and kind in ("tool", "prompt") and time.monotonic() - cached.when < KEPT_SECONDS
        has_process = pool.own(downstream, pool.key_for(downstream, account)) or pool.spare(downstream, account)
        if cached and is_kept and not cached.features.is_partial and self._options.is_command and not has_process:
            return cached.features
        try:
            return await self.fetch(downstream, account, kind, self.patience, evict=cached is None)
        except UpstreamError as error:
            if cached and error.code in (LIMIT_EXCEEDED, REQUEST_TIMEOUT):  # it is full, or busy with a long call
                return cached.features
            raise

    async def find(
        self, downstream: Downstream, account: Account, kind: FeatureKind, key: str, patience: float
    ) -> Entry | None:
        if KEY_FIELDS[kind] == "name":
            cached = self.cached(downstream, account, kind)
            if cached and self.is_recent(cached) and (found := cached.features.get(key)):
                return found
            return (await self.fetch(downstream, account, kind, patience, waits_anyway=True)).get(key)

        def look_in(features: FeatureList, listed: FeatureKind) -> Entry | None:
            if listed == "tool":
                return unlisted(key) if normal_uri(key) in features.pages else None
            return features.matching(key) if listed == "template" and kind == "resource" else features.get(key)

        kinds: list[FeatureKind] = ["template", "resource"] if kind == "template" else ["resource", "template"]
        kinds += ["tool"] if key.startswith("ui://") else []
        known = {listed: self.cached(downstream, account, listed) for listed in kinds}
        if all(known.values()):
            for listed, cached in known.items():
                if cached and (found := look_in(cached.features, listed)):
                    return found
        stale = [each for each, cached in known.items() if not cached or time.monotonic() - cached.when > FRESH_SECONDS]
        fetches = (self.fetch(downstream, account, each, patience, evict=not known[each]) for each in stale)
        fetched = dict(zip(stale, await asyncio.gather(*fetches, return_exceptions=True), strict=True))
        failure = None
        for listed, cached in known.items():
            features = fetched.get(listed)
            if isinstance(features, BaseException):  # the other lists may still have it
                failure, features = failure or (None if cached else features), None
            features = features or (cached.features if cached else None)
            if features and (found := look_in(features, listed)):
                return found
        if failure:
            raise failure
        return None

    async def opened(
        self, downstream: Downstream, account: Account, patience: float, *, evict: bool
    ) -> UpstreamConnection:
        """The open connection that would serve this client's lists."""
        connection = self._pool.for_listing(downstream, account, self._is_slow_to_open, evict=evict)
        if not connection.opened.done():
            left = connection.started + self.patience - time.monotonic()
            await asyncio.wait([connection.opened], timeout=min(patience, left))
        if not connection.opened.done():
            raise UpstreamError(REQUEST_TIMEOUT, "It has not started yet")
        await self._pool.wait_until_open(connection)
        return connection

    def _is_slow_to_open(self, connection: UpstreamConnection) -> bool:
        return not connection.is_open and time.monotonic() - connection.started >= self.patience

    async def fetch(
        self,
        downstream: Downstream,
        account: Account,
        kind: FeatureKind,
        patience: float,
        *,
        evict: bool = True,
        waits_anyway: bool = False,
    ) -> FeatureList:
        """A new list. Unless it `waits_anyway`, a request does not wait for a fetch that is overdue already."""

        def is_overdue(connection: UpstreamConnection) -> bool:
            fetch = connection.fetches.get(kind)
            return time.monotonic() - fetch.started >= self.patience if fetch else self._is_slow_to_open(connection)

        pool, deadline = self._pool, time.monotonic() + patience
        while True:
            fetch = None
            try:
                try:
                    connection = pool.for_listing(downstream, account, is_overdue, evict=evict)
                except UpstreamError as error:
                    seconds = deadline - time.monotonic() if evict else 0
                    await pool.wait_for_room(pool.key_for(downstream, account), error, seconds)
                    continue
                fetch = self._start(connection, kind, downstream, account)
                until = deadline if waits_anyway else min(deadline, fetch.started + self.patience)
                await asyncio.wait([fetch.outcome], timeout=max(until - time.monotonic(), 0))
                if not fetch.outcome.done():
                    raise UpstreamError(
                        REQUEST_TIMEOUT, f"It did not list its {kind}s within the limit provider_timeout"
                    )
                outcome = fetch.outcome.result()
                if pool.serves(connection, downstream, pool.key_for(downstream, account)):
                    if isinstance(outcome, FeatureList):
                        return outcome
                    raise in_own_words(outcome)
            except UpstreamError as error:
                if error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT, UNAVAILABLE):
                    self._recover(downstream, account, kind, fetch)
                raise

    def _start(
        self, connection: UpstreamConnection, kind: FeatureKind, downstream: Downstream, account: Account
    ) -> Fetch:
        """Requests share a fetch, and it goes on when they have stopped waiting."""

        async def run() -> None:
            outcome: FeatureList | UpstreamError = UpstreamError(CONNECTION_CLOSED, "The gateway is shutting down")
            try:
                outcome = await self._fetch(connection, kind)
                if connection.key.owner == SPARE and not connection.roots_are_fixed:
                    group = self._pool.spare_group(downstream, account)
                    group.kept[connection.is_stateless, kind] = Fetched(outcome, time.monotonic())
                    self._budget.offer(group.drop_kept)
            except MCPError as error:
                if connection.is_open and not need_in(error):
                    name, cause = self._options.name, connection.loggable(error)
                    logger.warning("The upstream server %r did not list its %ss: %.2000s", name, kind, cause)
                if isinstance(error, RequestTimeoutError):
                    self._pool.check_health(connection, has_timed_out=True)
                outcome = in_own_words(error)
            finally:
                connection.fetches.pop(kind).outcome.set_result(outcome)
                self._pool.release(connection)

        if kind not in connection.fetches:
            connection.users += 1
            connection.fetches[kind] = Fetch(time.monotonic(), asyncio.get_running_loop().create_future())
            self._pool.spawn(run())
        return connection.fetches[kind]

    async def _fetch(self, connection: UpstreamConnection, kind: FeatureKind) -> FeatureList:
        await self._pool.wait_until_open(connection)
        async with Deadline(self._options.start_timeout, f"the request for its {kind}s"):
            for _ in range(3):
                changes, features = connection.changes, await self._read(connection, kind)
                if changes == connection.changes:
                    break
        connection.announces_changes = True
        if not connection.closing.done():
            is_announced = connection.client.supports(f"{_CAPABILITIES[kind]}.listChanged")
            connection.lists[kind] = Fetched(features, time.monotonic(), is_announced)
        if connection.key.owner == SPARE:
            self._pool.succeeded(connection)
        return features

    async def _read(self, connection: UpstreamConnection, kind: FeatureKind) -> FeatureList:
        """Every page. An entry that is not valid is logged and left out, so that it cannot spoil the gateway's list."""
        client, definitions, size, content = connection.client, list[JSONObject](), 0, hashlib.sha256()
        # A stateless client looks again at what the server declares, and does not ask for what is missing there.
        is_declared = client.is_stateless or client.supports(_CAPABILITIES[kind]) or kind in connection.changed_kinds
        marks: list[bool] = []
        try:
            if is_declared:
                async for definition in _valid_entries(client, kind, marks.append):
                    if len(definitions) == MAX_ENTRIES:
                        raise UpstreamError(LIMIT_EXCEEDED, f"It has more than {MAX_ENTRIES} {kind}s")
                    if size + (held := size_in_memory(definition) + ENTRY_BYTES) > MAX_LIST_BYTES:
                        raise UpstreamError(LIMIT_EXCEEDED, f"Its {kind}s take more than {MAX_LIST_BYTES} bytes")
                    self._charge(held)
                    size += held
                    content.update(dump(definition))
                    definitions.append(definition)
            has_tasks = client.is_stateless and client.supports(f"extensions.{TASKS}")
            naming = self.naming._replace(taken=(SIGN_IN, SIGN_OUT)) if self._options.login else self.naming
            key = kind, content.digest(), naming, has_tasks, any(marks)
            if (features := self._by_content.get(key)) is None:
                features = self._by_content[key] = FeatureList(kind, definitions, naming, has_tasks)
                features.is_partial = any(marks)
                weakref.finalize(features, self._budget.release, size)
                size = 0
            return features
        finally:
            self._budget.release(size)

    def _charge(self, size: int) -> None:
        try:
            self._budget.charge(size, share=LARGE_SHARE)
        except MCPError as refusal:
            raise UpstreamError(refusal.code, refusal.message, refusal.data) from None

    def _recover(self, downstream: Downstream, account: Account, kind: FeatureKind, pending: Fetch | None) -> None:
        """Keep trying, and tell clients when the list is back: a host lists once, and then waits to be told."""
        pool = self._pool
        key = pool.key_for(downstream, account)
        if key.owner and not pool.own(downstream, key):
            key = pool.spare_group(downstream, account).key

        async def run() -> None:
            waits, started = backoff(MAX_DELAY), time.monotonic()
            try:
                is_back = pending is not None and isinstance(await asyncio.shield(pending.outcome), FeatureList)
                while not is_back:
                    if time.monotonic() - started > self._options.idle_timeout:
                        return
                    await asyncio.sleep(next(waits))
                    try:
                        connection = pool.for_listing(downstream, account, lambda _: False, evict=False)
                    except MCPError:
                        continue
                    fetch = self._start(connection, kind, downstream, account)
                    is_back = isinstance(await asyncio.shield(fetch.outcome), FeatureList)
                self._announce(key, kind)
            finally:
                self._recovering.remove((key, kind))

        if (key, kind) not in self._recovering and not pool.is_closed:
            self._recovering.add((key, kind))
            pool.spawn(run())


async def _valid_entries(
    client: Client, kind: FeatureKind, on_page: Callable[[bool], None]
) -> AsyncIterator[JSONObject]:
    """`on_page` learns whether each page is marked as partial."""
    method, field = _PAGES[kind]

    def entries_of(page: _Page) -> list[Definition]:
        on_page(bool(page.meta and page.meta.to_wire().get(META_PARTIAL)))
        entries: list[Definition] = getattr(page, field)
        return entries

    try:
        async for entry in walk(partial(method, client), entries_of, client._upstream):
            try:
                definition = entry.to_wire()
            except ValueError as error:  # it holds NaN or Infinity, which the client reads and JSON lacks
                logger.warning("Left out the %s %.100r: %s", kind, entry.name, error)
            else:
                yield definition
    except InvalidEntriesError as error:
        logger.warning("%s", error)
    except MCPError as error:
        if error.code != METHOD_NOT_FOUND:
            raise


def unlisted(uri: str) -> Entry:
    return Entry("resource", {"name": uri, "uri": uri}, uri)


class Links:
    """The URIs that one upstream has pointed each owner to, in any worker. They need not be in its lists."""

    def __init__(self, upstream_id: str, services: Services) -> None:
        self._upstream_id = upstream_id
        self._backend = services.backend
        self._recent = OrderedDict[str, float]()  # when each was noted

    def _key(self, owner: str, uri: str) -> str:
        return "gateway-link:1:" + digest(f"{self._upstream_id} {owner} {normal_uri(uri)}")

    async def note(self, owner: str, uri: str) -> None:
        key, now = self._key(owner, uri), time.monotonic()
        if (noted := self._recent.get(key)) is not None and now - noted < LINK_TTL / 2:
            self._recent.move_to_end(key)
            return
        budget = self._backend.budget
        if (
            noted is None
            and self._recent
            and (len(self._recent) >= MAX_LINKS or not budget.make_room(share=LARGE_SHARE))
        ):
            self._recent.popitem(last=False)
        elif noted is None:
            budget.charge(LINK_BYTES, force=True)
        self._recent[key] = now
        if self._backend.shared:
            with suppress(MCPError):  # the call has run, and must not fail for this
                await self._backend.put(key, b"1", ttl=LINK_TTL)

    async def has(self, owner: str, uri: str) -> bool:
        key = self._key(owner, uri)
        return key in self._recent or (self._backend.shared and await self._backend.get(key) is not None)

    def close(self) -> None:
        self._backend.budget.release(LINK_BYTES * len(self._recent))
        self._recent.clear()
