"""Tool search: clients see two tools, through which a model finds and calls any of the others."""

import asyncio
import importlib.util
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

from duplex_mcp.extensions.apps import audiences_of, page_of, shows_apps
from duplex_mcp.extensions.search.index import Corpus, Index
from duplex_mcp.extensions.search.results import shares, shortened
from duplex_mcp.extensions.search.words import words_of
from duplex_mcp.protocol.json_limits import load_embedded
from duplex_mcp.protocol.jsonrpc import JSONObject, dump
from duplex_mcp.server.context import Context, call_of, params_of, services_of
from duplex_mcp.server.extension import CallNext, Extension, Middleware, Rewrite
from duplex_mcp.server.features.base import ALWAYS_VISIBLE, Feature, FeatureKind, Provider
from duplex_mcp.server.features.catalog import catalog_of
from duplex_mcp.server.features.include import Reference
from duplex_mcp.server.features.listing import invalid_cursor
from duplex_mcp.server.features.options import name_set
from duplex_mcp.server.features.tool_list import ListedTool, ToolList, in_turns, tools_in, tools_of
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types import CallToolResult
from duplex_mcp_types.method_names import TOOLS_CALL, TOOLS_LIST

if TYPE_CHECKING:
    from duplex_mcp.extensions.search.embedding import Model

__all__ = ["ToolSearch"]

MAX_RESULTS = 20
HINT_BYTES, SHORT_HINT_BYTES = 320, 140
"""The short one keeps a list under 500 tokens that also has `run_code`."""
RESULTS_KEPT = 1024
PARTIAL = "Some tools could not be searched, because their source did not answer. Search again later for those."

_VERBS = frozenset(
    words_of("add check create delete fetch find get list patch post put read remove run search set tool update write")
)
_SEARCH_TOOLS: JSONObject = {
    "name": "search_tools",
    "description": "Find tools, with their input schemas. Run one with call_tool.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "One thing to do, in a few words, or a tool's name"},
            "limit": {"type": "integer", "minimum": 1, "default": 5, "description": f"At most {MAX_RESULTS}"},
        },
        "required": ["query"],
        "additionalProperties": False,
    },
    "annotations": {"readOnlyHint": True},
}
_CALL_TOOL: JSONObject = {
    "name": "call_tool",
    "description": "Run a tool that search_tools has found.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "arguments": {"type": "object", "additionalProperties": True, "description": "As in its inputSchema"},
        },
        "required": ["name"],
        "additionalProperties": False,
    },
}


class ToolSearch(Extension):
    """Shows clients `search_tools` and `call_tool` in place of the server's tools, however many those are.

    It ranks by words, and with the extra `search` also by meaning. It has no effect on a server that another includes.

    Args:
        always: The names of tools that clients are shown all the same.
        embeddings: Whether to rank by meaning too. By default it does if the extra `search` is installed.
    """

    identifier = "duplex-mcp/search"
    settings = None
    listed_tools = (_SEARCH_TOOLS["name"], _CALL_TOOL["name"])

    def __init__(self, *, always: Collection[str] = (), embeddings: bool | None = None) -> None:
        self._always = sorted(name_set("always", always))
        has_extra = importlib.util.find_spec("wordllama") is not None
        if embeddings and not has_extra:
            raise ImportError('ToolSearch(embeddings=True) needs: pip install "duplex-mcp[search]"')
        self._uses_model = has_extra if embeddings is None else embeddings
        self.provider = _OwnTools()

    @asynccontextmanager
    async def lifespan(self, services: Services) -> AsyncIterator[object]:
        yield _Searcher(services, await asyncio.to_thread(_load_model) if self._uses_model else None)

    def rewrites(self) -> Mapping[str, Rewrite]:
        return {TOOLS_CALL: _as_direct_call}

    def middleware(self) -> Mapping[str, Middleware]:
        return {TOOLS_LIST: self._list}

    async def _list(self, ctx: Context, call_next: CallNext) -> JSONObject:
        """Only a client's list is short. A handler's has all the tools."""
        call, searcher = call_of(ctx), cast(_Searcher, ctx.state)
        if call.outer or not _is_searched(ctx):
            return await call_next()
        if cursor := params_of(ctx).get("cursor"):
            raise invalid_cursor(cursor)
        call.lists_all_tools = True
        result = await call_next()
        tools = await tools_in(result, ctx)
        # The server's middleware has yet to see this list, and the hint must not tell of tools that it would remove.
        searched = await searcher.catalogue(await tools_of(ctx) if catalog_of(ctx).settings.middleware else tools)
        # A host shows a page, and lets it call a tool, only for the definitions in its list.
        for_apps = (await searcher.catalogue(tools)).for_apps if shows_apps(ctx) else []
        names = dict.fromkeys([*searcher.listed_tools(), *self._always, *for_apps])
        entries = [tools.by_name[name].entry() for name in names if name in tools.by_name]
        for entry in entries:
            if entry["name"] == _SEARCH_TOOLS["name"]:
                entry["description"] += f" {searched.hint}"
        return {**result, "tools": entries}

    def wraps_calls_of(self, feature: Feature) -> bool:
        return "model" not in audiences_of(feature.entry or {})

    async def around_call(self, ctx: Context, feature: Feature, call_next: CallNext) -> JSONObject:
        """A host keeps its model from the tools that only a page may call, but cannot see into `call_tool`."""
        if call_of(ctx).exchange.is_rewritten:
            raise Reference("tool", feature.name).unknown(TOOLS_CALL)
        return await call_next()


def _load_model() -> "Model":
    from duplex_mcp.extensions.search.embedding import load_model

    return load_model()


def _is_searched(ctx: Context) -> bool:
    """Whether this is the running server, and has the extension itself."""
    catalog = catalog_of(ctx)
    return catalog.owner.services is services_of(ctx) and ToolSearch.identifier in catalog.settings.extensions


def _as_direct_call(params: JSONObject) -> JSONObject | None:
    """A call through `call_tool` becomes the call itself. One with wrong arguments is left for validation to refuse."""
    given = params.get("arguments")
    if params.get("name") != _CALL_TOOL["name"] or not isinstance(given, dict) or given.keys() - {"name", "arguments"}:
        return None
    name, arguments = given.get("name"), given.get("arguments")
    if isinstance(arguments, str):  # as models often send an object whose keys they are not told
        with suppress(ValueError):
            arguments = load_embedded(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict | None)):
        return None
    direct = {**params, "name": name, "arguments": arguments or {}}
    return _as_direct_call(direct) or direct


class _OwnTool(Feature):
    kind: FeatureKind = "tool"
    is_constant = True
    options = MappingProxyType({ALWAYS_VISIBLE: True})


class _SearchTools(_OwnTool):
    name, entry = _SEARCH_TOOLS["name"], _SEARCH_TOOLS

    def validate(self, arguments: JSONObject) -> JSONObject:
        """A check against the schema takes longer than a search, so only arguments that look wrong get one."""
        match {"limit": 1, **arguments}:
            case {"query": str(), "limit": limit, **others} if type(limit) is int and limit > 0 and not others:
                return arguments
        return super().validate(arguments)

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        services, limit = services_of(ctx), min(int(arguments.get("limit", 5)), MAX_RESULTS)
        extension = services.running_extensions()[ToolSearch.identifier]
        await services.lifespans.wait_for(extension)
        searcher, tools = cast(_Searcher, services.lifespans.state_of(extension)), await tools_of(ctx)
        found: JSONObject = {"tools": await searcher.search(tools, arguments["query"], limit)}
        if tools.is_partial:
            found["note"] = PARTIAL
        return {"content": [{"type": "text", "text": dump(found).decode()}], "structuredContent": found}


class _CallTool(_OwnTool):
    name, entry = _CALL_TOOL["name"], _CALL_TOOL

    async def invoke(self, ctx: Context, arguments: JSONObject) -> CallToolResult:
        """Only a request that middleware has renamed to `call_tool` gets here."""
        return await ctx.call_tool(self.name, arguments)


class _OwnTools(Provider):
    kinds = ("tool",)

    def __init__(self) -> None:
        self._tools: dict[str, Feature] = {tool.name: tool for tool in (_SearchTools(), _CallTool())}

    def keys(self, kind: FeatureKind) -> Collection[str]:
        return self._tools.keys() if kind == "tool" else ()

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Sequence[Feature]:
        return [*self._tools.values()] if _is_searched(ctx) else []

    def get_at_once(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        return self._tools.get(key) if _is_searched(ctx) else None

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        return self.get_at_once(kind, key, ctx)


class _Catalogue:
    """What is kept for one list of tools, for as long as some caller has that list."""

    def __init__(self) -> None:
        self.searchable: dict[str, ListedTool] = {}
        self.for_apps: list[str] = []
        self.hint = ""
        self.index: Index | None = None
        self.results: dict[ListedTool, tuple[JSONObject, int]] = {}
        """Each tool as a result has it, and its size."""


class _Searcher:
    """One worker's indexes. They are built a little at a time, between the event loop's other work."""

    def __init__(self, services: Services, model: "Model | None") -> None:
        self._extensions = services.running_extensions
        self._model = model
        self._corpus = Corpus(model)
        self._catalogues = WeakKeyDictionary[ToolList, _Catalogue]()
        self._reading = asyncio.Lock()
        self._indexing = asyncio.Lock()

    def listed_tools(self) -> list[str]:
        """The tools of extensions, such as this one, that lead to all the others."""
        return [name for each in self._extensions().values() for name in getattr(each, "listed_tools", ())]

    async def catalogue(self, tools: ToolList) -> _Catalogue:
        if catalogue := self._catalogues.get(tools):
            return catalogue
        async with self._reading:
            if tools not in self._catalogues:
                catalogue, listed = _Catalogue(), self.listed_tools()
                async for some in in_turns([*tools.by_name.values()], 256):
                    for tool in some:
                        entry = {"_meta": tool.meta}
                        is_for_model = not tool.meta or "model" in audiences_of(entry)
                        if is_for_model and tool.name not in listed:
                            catalogue.searchable[tool.name] = tool
                        if tool.meta and (page_of(entry) or not is_for_model):
                            catalogue.for_apps.append(tool.name)
                room = HINT_BYTES if len(listed) == len(ToolSearch.listed_tools) else SHORT_HINT_BYTES
                catalogue.hint = await _hint([*catalogue.searchable], room)
                self._catalogues[tools] = catalogue
        return self._catalogues[tools]

    async def search(self, tools: ToolList, query: str, limit: int) -> list[JSONObject]:
        catalogue = await self.catalogue(tools)
        found = await (catalogue.index or await self._index(catalogue)).search(query, limit)
        if named := catalogue.searchable.get(query.strip()):
            found = [*dict.fromkeys([named, *found])][:limit]
        results = [
            catalogue.results.get(tool) or self._result(catalogue, tool, tools) async for (tool,) in in_turns(found, 1)
        ]
        allowed = shares([size for _, size in results])
        return [
            result if size <= share else shortened(result, share)
            for (result, size), share in zip(results, allowed, strict=True)
        ]

    async def _index(self, catalogue: _Catalogue) -> Index:
        async with self._indexing:
            if catalogue.index is None:
                if self._corpus.is_mostly_gone:
                    self._corpus = Corpus(self._model)
                catalogue.index = await Index.build(self._corpus, [*catalogue.searchable.values()])
            return catalogue.index

    def _result(self, catalogue: _Catalogue, tool: ListedTool, tools: ToolList) -> tuple[JSONObject, int]:
        entry = tool.entry()
        description = entry.get("description") or entry.get("title") or ""
        result = {"name": tool.name, "description": description, "inputSchema": entry["inputSchema"]}
        for extension in self._extensions().values():
            fields: Callable[[ListedTool, ToolList], Mapping[str, str]] | None
            if fields := getattr(extension, "search_fields", None):
                result |= fields(tool, tools)
        if len(catalogue.results) >= RESULTS_KEPT:
            del catalogue.results[next(iter(catalogue.results))]
        sized = catalogue.results[tool] = result, len(dump(result))
        return sized


async def _hint(names: Sequence[str], room: int) -> str:
    """How many tools there are, and the commonest nouns of their names.

    The first noun of each name counts first, so that a small source is named before the topics of a large one.
    """
    by_position = [Counter[str](), Counter[str](), Counter[str]()]
    async for some in in_turns(names, 64):
        for name in some:
            nouns = (word for word in words_of(name, joined=False) if word not in _VERBS and not word.isdigit())
            for counts, noun in zip(by_position, nouns, strict=False):
                counts[noun] += 1
    topics, size = [], 0
    for noun in dict.fromkeys(noun for counts in by_position for noun, _ in counts.most_common(room)):
        # Outside ASCII a byte may be a whole token.
        if (size := size + (1 if noun.isascii() else 2) * len(noun.encode()) + 2) > room:
            break
        topics.append(noun)
    count = "There is 1" if len(names) == 1 else f"There are {len(names):,}"
    return f"{count}, for: {', '.join(topics)}." if topics else f"{count}."
