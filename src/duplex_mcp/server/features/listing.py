"""One page of a server's tools, prompts, resources or templates, from all of its mounts and filtered for its caller.

An extension that searches the tools gets all of them as one page, made from what was kept of the last.

A cursor is `{index of a mount}:{entries to skip}:{that source's own cursor}`.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import is_
from weakref import WeakValueDictionary

from cachetools import TTLCache

from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError
from duplex_mcp.server.context import Context, context_for
from duplex_mcp.server.features.base import Feature, FeatureKind, Page
from duplex_mcp.server.features.include import (
    BareFeature,
    Mount,
    MountedFeature,
    MountedPage,
    Reference,
    exact_function,
)
from duplex_mcp.server.features.tool_list import ToolList, WholeResult, in_turns

logger = logging.getLogger("duplex_mcp")

CALLERS_KEPT = 256
KEPT_SECONDS = 300.0
"""For this long, a tool that a provider lists again is taken to be unchanged, unless a change is announced."""
MAX_TOOLS = 100_000  # of one source, in a whole list

_CURSOR = re.compile(r"([0-9]{1,9}):([0-9]{1,9}):(.*)", re.DOTALL)


def invalid_cursor(cursor: str) -> MCPError:
    return MCPError(INVALID_PARAMS, f"Invalid cursor {cursor!r:.100}: list again without one")


@dataclass(slots=True)
class _Part:
    """What one mount adds to a page, and where its rest begins if it has more."""

    mount: Mount
    skip: int = 0
    cursor: str | None = None
    has_more: bool = False
    size: int = 0  # of its entries, in bytes
    features: dict[str, MountedFeature] = field(default_factory=dict)
    deadline: asyncio.Timeout | None = None


class Listing:
    """One request for a page. `ctx` is that of the server which has these mounts."""

    def __init__(self, mounts: Sequence[Mount], kind: FeatureKind, ctx: Context) -> None:
        self._mounts = mounts
        self._kind = kind
        self._ctx = ctx
        self._limits = ctx._services.limits
        self._logged: set[int] = set()
        self._is_partial = False

    async def page(self, cursor: str | None) -> MountedPage:
        found = _CURSOR.fullmatch(cursor or "")
        first, skip, inner = (int(found[1]), int(found[2]), found[3]) if found else (0, 0, cursor)
        if first >= len(self._mounts):
            raise invalid_cursor(cursor or "")
        parts = [_Part(self._mounts[first], skip, inner or None), *map(_Part, self._mounts[first + 1 :])]
        if slow := await self._fill_all(parts):
            await self._drop_shadowed(slow)
        page = MountedPage(*self._joined(parts, first))
        page.is_partial = self._is_partial
        return page

    async def _fill_all(self, parts: list[_Part]) -> list[_Part]:
        """Returns the parts whose sources run code of their own."""
        slow = []
        for part in parts:
            if not part.mount.source.list_varies():
                await self._fill(part)
            elif self._kind in part.mount.source.kinds:
                slow.append(part)
        if slow:
            await asyncio.gather(*map(self._fill_in_time, slow))
        return slow

    async def _note_partial(self, mount: Mount) -> None:
        self._is_partial = True

    def _joined(self, parts: list[_Part], first: int) -> tuple[list[MountedFeature], str | None]:
        features: dict[str, MountedFeature] = {}
        size = 0
        for index, part in enumerate(parts, first):
            size += part.size
            if features and part.features and self._is_too_much(len(features) + len(part.features), size):
                return list(features.values()), f"{index}:0:"
            for key in features.keys() & part.features.keys():
                _leave_out(part.features.pop(key), features[key])
            features |= part.features
            if part.has_more:
                return list(features.values()), f"{index}:{part.skip}:{part.cursor or ''}"
        return list(features.values()), None

    def _is_too_much(self, count: int, size: int) -> bool:
        return count > self._limits.page_size or size > self._limits.page_bytes

    async def _drop_shadowed(self, parts: list[_Part]) -> None:
        """A request finds a decorated function before any provider's feature, so the list must show that one."""
        mounts = [mount for mount in self._mounts if mount.source.has_functions(self._kind)]
        for part in parts if mounts else ():
            for key in [key for key, feature in part.features.items() if not feature.is_fixed]:
                function = exact_function(mounts, Reference(self._kind, key))
                if function and function.mount is not part.mount and await function.is_visible(self._ctx):
                    _leave_out(part.features.pop(key), function)

    async def _fill_in_time(self, part: _Part) -> None:
        """A source that is slow or fails costs only its own entries."""
        mount, limit = part.mount, self._limits.provider_timeout
        if (seconds := mount.source.list_timeout(limit)) is None:
            await self._fill(part)
            return
        try:
            async with asyncio.timeout(seconds) as deadline:
                part.deadline = deadline
                await self._fill(part)
        except Exception as error:
            part.has_more = False
            await self._note_partial(mount)
            cause = f"it took longer than the limit provider_timeout ({limit})" if deadline.expired() else repr(error)
            traceback = None if deadline.expired() or isinstance(error, MCPError) else error
            logger.warning("The list of %ss lacks those of %s: %s", self._kind, mount.label, cause, exc_info=traceback)

    async def _fill(self, part: _Part) -> None:
        """Follow the source's pages until it ends, or the part has a page of entries that the caller may see."""
        ctx, size, seen = self._ctx, self._limits.page_size, {part.cursor}
        while True:
            page = await part.mount.list(self._kind, ctx, part.cursor)
            if page.is_partial:
                await self._note_partial(part.mount)
            for index, feature in enumerate(page.features[part.skip :], part.skip):
                verdict = not feature.rules or feature.apply_rules(ctx, self._logged)
                if verdict is True or (verdict and await verdict):
                    if part.features and self._is_too_much(len(part.features) + 1, part.size + feature.size):
                        part.skip, part.has_more = index, True
                        return
                    part.features.setdefault(feature.key, feature)
                    part.size += feature.size
            if not page.cursor:
                return
            _note_cursor(page.cursor, seen)
            part.skip, part.cursor = 0, page.cursor
            # Under a rule, the rest may all be hidden, and a cursor to an empty page would give that away.
            if len(part.features) == size and not any(each.has_rules for each in part.features.values()):
                part.has_more = True
                return
            await asyncio.sleep(0)  # lets the timeout end a source whose pages never do


def _note_cursor(cursor: str, seen: set[str | None]) -> None:
    if cursor in seen:
        raise ValueError(f"its pages go round in a circle, at the cursor {cursor!r:.100}")
    seen.add(cursor)


def _leave_out(dropped: MountedFeature, kept: MountedFeature) -> None:
    if dropped.original is not kept.original:
        logger.warning("%r is left out of the list, since %r has the same name", dropped, kept)


# All of a caller's tools


@dataclass(frozen=True, eq=False, slots=True)
class _Viewed:
    """One of a source's pages, as the server offers it. It serves again while the source lists the same objects."""

    features: Sequence[Feature]
    views: Sequence[MountedFeature]
    with_rules: Sequence[MountedFeature]
    made_at: float | None
    """None if its features never change."""
    caller: str | None
    """The one caller whom it may serve, if the source could have changed its features for that one."""


_Shown = tuple[_Viewed, frozenset[MountedFeature]]
"""A page, and the tools on it that are hidden from a caller."""


class WholePage(MountedPage):
    """All of a caller's tools. The same page is given again while it is right."""

    made_of: object = None
    result: WholeResult | None = None

    @cached_property
    def tools(self) -> ToolList:
        return ToolList.of([feature.listed for feature in self.features], self.is_partial)


@dataclass(slots=True)
class _Remembered:
    """A caller's last list."""

    memo: object = None
    pages: dict[tuple[Mount, str | None], _Viewed] = field(default_factory=dict)
    whole: WholePage | None = None


class KeptTools:
    """What a server keeps of its callers' last lists."""

    def __init__(self) -> None:
        self.changed_at = 0.0
        """When a change to the tools was last announced."""
        self.by_caller = TTLCache[str, _Remembered](CALLERS_KEPT, KEPT_SECONDS)
        self.latest = _Remembered()
        """Anyone's, which often suits a newcomer too."""


class WholeListing(Listing):
    """One request for all tools. Sources and rules are asked each time, and the rest is reused if they say the same."""

    def __init__(self, mounts: Sequence[Mount], ctx: Context, kept: KeptTools) -> None:
        super().__init__(mounts, "tool", ctx)
        self._kept = kept
        self._started = time.monotonic()
        self._caller = ctx._call.exchange.caller.owner or ctx._call.peer.id
        self._last = kept.by_caller.get(self._caller) or kept.latest
        self._memo = ctx._owner.memo
        self._now = _Remembered(self._memo)
        self._shown: dict[Mount, list[_Shown]] = {mount: [] for mount in mounts}

    async def whole(self) -> WholePage:
        kept = self._kept
        await self._fill_all([*map(_Part, self._mounts)])
        shown = [each for pages in self._shown.values() for each in pages]
        made_of = (self._is_partial, [(page.views, hidden) for page, hidden in shown])
        whole = next((each for each in (self._last.whole, kept.latest.whole) if each and each.made_of == made_of), None)
        if whole is None:
            whole = WholePage(await _first_of_each_name(shown))
            whole.is_partial, whole.made_of = self._is_partial, made_of
            _ = whole.tools  # found while the last list still keeps an equal one alive
        self._now.whole = whole
        kept.latest = kept.by_caller[self._caller] = self._now
        return whole

    async def _fill(self, part: _Part) -> None:
        mount, seen, count = part.mount, {part.cursor}, 0
        while True:
            listed = await self._listed(part)
            features, cursor = listed if isinstance(listed, Page) else (listed, None)
            if isinstance(listed, MountedPage) and listed.is_partial:
                await self._note_partial(mount)
            if (count := count + len(features)) > MAX_TOOLS:
                raise ValueError(f"it has more than {MAX_TOOLS} tools")
            page = self._reusable(part, features) or await self._view(part, features)
            self._now.pages[mount, part.cursor] = page
            self._shown[mount].append((page, await self._hidden_on(page)))
            if not cursor:
                if not (isinstance(listed, MountedPage) and listed.is_partial):
                    mount.note_last_page(page.views)
                return
            _note_cursor(cursor, seen)
            part.cursor = cursor
            await asyncio.sleep(0)  # lets the timeout end a source whose pages never do

    async def _listed(self, part: _Part) -> Page | Sequence[Feature]:
        """Decorated functions are the same for every caller, until the server changes."""
        mount, key = part.mount, ("functions", part.mount, part.cursor)
        listed: Page | Sequence[Feature] | None = self._memo.get(key)
        if listed is None:
            listed = await mount.source.list("tool", context_for(self._ctx, mount.server), part.cursor)
            if mount.source.is_fixed:
                self._memo[key] = listed
        return listed

    async def _note_partial(self, mount: Mount) -> None:
        """A caller from whom a source is hidden must not learn of it by its failure."""
        if await mount.view(BareFeature.named("tool", "")).is_visible(self._ctx):
            self._is_partial = True

    def _reusable(self, part: _Part, features: Sequence[Feature]) -> _Viewed | None:
        key, oldest = (part.mount, part.cursor), max(self._kept.changed_at, self._started - KEPT_SECONDS)
        own = self._last.pages.get(key) if self._last.memo is self._memo else None
        for page in own, self._memo.get(key):
            if (
                page
                and (page.made_at is None or page.made_at > oldest)
                and page.caller in (None, self._caller)
                and len(page.features) == len(features)
                and all(map(is_, page.features, features))
            ):
                return page
        return None

    async def _view(self, part: _Part, features: Sequence[Feature]) -> _Viewed:
        """One request at a time does this, so that many which come together do the work once."""
        mount, features, loop = part.mount, [*features], asyncio.get_running_loop()
        ends, began = part.deadline.when() if part.deadline else None, loop.time()
        if part.deadline:
            part.deadline.reschedule(None)  # this time is not the source's
        async with self._memo.setdefault(asyncio.Lock, defaultdict(asyncio.Lock))[mount, loop]:
            if (page := self._reusable(part, features)) is None:
                known = self._memo.setdefault(("views", mount), WeakValueDictionary())
                views = [_shared_view(mount, each, known) async for some in in_turns(features) for each in some]
                is_constant = all(view.is_fixed or view.original.is_constant for view in views)
                page = self._memo[mount, part.cursor] = _Viewed(
                    features,
                    views,
                    [view for view in views if view.rules],
                    None if is_constant else self._started,
                    self._caller if self._ctx._call.has_seen_caller and not is_constant else None,
                )
        if part.deadline and ends:
            part.deadline.reschedule(ends + loop.time() - began)
        return page

    async def _hidden_on(self, page: _Viewed) -> frozenset[MountedFeature]:
        ctx, logged, hidden = self._ctx, self._logged, []
        if page.with_rules:
            async for views in in_turns(page.with_rules, 128):
                for view in views:
                    verdict = view.apply_rules(ctx, logged)
                    if verdict is not True and not (verdict and await verdict):
                        hidden.append(view)
        return frozenset(hidden)


def _shared_view(mount: Mount, feature: Feature, known: WeakValueDictionary[object, MountedFeature]) -> MountedFeature:
    """Callers with different parts of one catalogue share a view of each tool, for as long as it stays the same."""
    content = _content_of(feature)
    old = known.get(content or id(feature))
    if old and (old.options == feature.options if content else old.original is feature and feature.is_constant):
        return old
    new = mount.view(feature)
    if old and _as_checked(old) == _as_checked(new):
        return old
    _ = new.listed  # made here, where the work is spread over turns
    known[content or id(feature)] = new
    return new


def _content_of(feature: Feature) -> object:
    """What a list shows of a feature that has only a model. It finds the view of an equal one, which costs far less
    than making another, for a provider that makes its features anew for each list."""
    if not isinstance(feature, Feature) or feature.entry or feature.is_constant or feature.visible or feature.guard:
        return None
    model = feature.definition
    try:
        json = model.__pydantic_serializer__.to_json(model, warnings=False)
    except ValueError:  # making the view says what is wrong with it
        return None
    return json, feature.name, feature.kind, feature.cache, tuple(feature.tags), tuple(feature.scopes)


def _as_checked(view: MountedFeature) -> object:
    return view.listed, view.tags, view.scopes, view.rules, view.options, id(view.original), view.inner


async def _first_of_each_name(shown: Sequence[_Shown]) -> list[MountedFeature]:
    """As for a request, a decorated function comes before any provider's tool."""
    by_name: dict[str, MountedFeature] = {}
    for page, hidden in shown:
        async for views in in_turns(page.views, 1024):
            for view in views:
                if view not in hidden and (first := by_name.setdefault(view.key, view)) is not view:
                    kept, dropped = (view, first) if view.is_fixed and not first.is_fixed else (first, view)
                    by_name[view.key] = kept
                    _leave_out(dropped, kept)
    return [*by_name.values()]
