"""All the tools that a caller may see, for an extension that keeps an index or stubs of them."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

from duplex_mcp.protocol.jsonrpc import META_PARTIAL, JSONObject, copy_json, dump, load
from duplex_mcp.server.context import Context
from duplex_mcp.server.runtime.exchange import CachedResult
from duplex_mcp_types.method_names import TOOLS_LIST

T = TypeVar("T")

WHOLE_LIST: JSONObject = {"_meta": {"duplex-mcp/whole-list": True}}
"""The params of the request that `tools_of` makes. They keep it apart from a client's in middleware that caches."""
FILTERED_LISTS_KEPT = 32
TURN_SECONDS = 0.002


class ListedTool:
    """A tool's definition. Equal definitions are one object, so what is made from one can be kept under it."""

    __slots__ = ("__weakref__", "_json", "meta", "name")

    def __init__(self, entry: JSONObject, json: bytes) -> None:
        self._json = json
        self.name: str = entry["name"]
        self.meta: JSONObject = copy_json(entry.get("_meta") or {})

    @classmethod
    def of(cls, entry: JSONObject) -> ListedTool:
        json = dump(entry)
        return _tools.get(json) or _tools.setdefault(json, cls(entry, json))

    def entry(self) -> JSONObject:
        """A copy of the definition, as wire data."""
        entry: JSONObject = load(self._json)
        return entry


class ToolList:
    """A caller's tools, in the order of the list. Equal lists are one object."""

    __slots__ = ("__weakref__", "by_name", "is_partial")

    def __init__(self, tools: Sequence[ListedTool], is_partial: bool) -> None:
        self.by_name: Mapping[str, ListedTool] = {tool.name: tool for tool in tools}
        self.is_partial = is_partial
        """Whether it lacks the tools of a source that was slow or failed."""

    @classmethod
    def of(cls, tools: Sequence[ListedTool], is_partial: bool) -> ToolList:
        key = (is_partial, *tools)
        return _lists.get(key) or _lists.setdefault(key, cls(tools, is_partial))


_tools = WeakValueDictionary[bytes, ListedTool]()
_lists = WeakValueDictionary[object, ToolList]()


class WholeResult(CachedResult):
    """A result of `tools/list` that has all of a caller's tools."""

    tools: ToolList


async def tools_of(ctx: Context) -> ToolList:
    """The tools that this caller may see, under the running server's names.

    Providers, rules and middleware are asked each time, but no definition is read again until its list changes.
    """
    return await tools_in(await ctx._request_own(TOOLS_LIST, WHOLE_LIST), ctx)


async def tools_in(result: JSONObject, ctx: Context) -> ToolList:
    """The tools of a whole list's result, which middleware may have changed."""
    if isinstance(result, WholeResult):
        return result.tools
    listed = [ListedTool.of(entry) async for entries in in_turns(result["tools"]) for entry in entries]
    tools = ToolList.of(listed, META_PARTIAL in (result.get("_meta") or {}))
    recent = ctx._owner.memo.setdefault(ToolList, deque(maxlen=FILTERED_LISTS_KEPT))
    if tools not in recent:  # nothing else keeps it, and with it what was made from it
        recent.append(tools)
    return tools


async def in_turns(items: Sequence[T], step: int = 8) -> AsyncIterator[Sequence[T]]:
    """The items, a few at a time. Other tasks get a turn whenever the work on them has taken a while."""
    turn_ends = time.monotonic() + TURN_SECONDS
    for start in range(0, len(items), step):
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + TURN_SECONDS
        yield items[start : start + step]
