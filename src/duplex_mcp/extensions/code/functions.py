"""A caller's tools as the functions of a program: their names, their stubs, and the signatures that a model reads.

All of it is made from the caller's own list, so a hidden tool affects no name, error or suggestion.
"""

import builtins
import difflib
import hashlib
import keyword
import re
import threading
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache, cached

from duplex_mcp.extensions.apps import audiences_of
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.features.tool_list import ListedTool, ToolList
from duplex_mcp.stubs.generator import GLOBALS, INDENT, MAX_DEPTH, Definitions, NameScope, Signature, identifier, string
from duplex_mcp.stubs.schemas import SchemaReader, types_of
from duplex_mcp_types import Tool

MAX_SIGNATURE_LENGTH = 1500
MAX_PARAMETERS_LENGTH = 1000
STUB_CHARACTERS_KEPT = 4_000_000
SIGNATURES_KEPT = 4096

NAMESPACE = "_Tools"
"""The class that holds the stubs. A name that is only assigned from it may be given another value by the program."""

_INTERACTIVE = {"breakpoint", "copyright", "credits", "exit", "help", "input", "license", "quit"}
_RESERVED = GLOBALS | {*dir(builtins)} - _INTERACTIVE
_IMPORTS = """\
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypeAlias, TypedDict, Union
"""


class Stubs(NamedTuple):
    """What is known of the tools that one program names."""

    source: str
    functions: JSONObject
    """For each function its `tool`, the tool's names for the `arguments` that differ, and whether it `unwraps`."""
    typed_dicts: Mapping[str, list[str]]
    """The keys of each."""
    optional: Mapping[str, set[str]]
    """The arguments of each function that may be left out."""


class Functions:
    """The tools of one list, by their names in a program.

    A program may have been written for another list than the one that it runs with. So each tool has a long name with
    a digest of its own, and a short name that several tools share stands for none of them.
    """

    def __init__(self, listed: ToolList) -> None:
        # A host keeps its model from the tools that only an app's page may call, but cannot see into a program.
        tools = {name: tool for name, tool in listed.by_name.items() if "model" in audiences_of({"_meta": tool.meta})}
        self._by_short_name: dict[str, list[str]] = {}
        for tool in sorted(tools):
            name = identifier(tool, "tool")
            self._by_short_name.setdefault(name + "_" * (keyword.iskeyword(name) or name in _RESERVED), []).append(tool)
        scope = NameScope(_RESERVED | self._by_short_name.keys())
        self._tools: dict[str, ListedTool] = {}
        self._names: dict[str, str] = {}  # the one that a model is shown
        for short, sharing in self._by_short_name.items():
            for tool in sharing:
                digest = hashlib.sha256(tool.encode(errors="surrogatepass")).hexdigest()[:6]
                long = self._names[tool] = scope.claim(f"{short.rstrip('_')}_{digest}")
                self._tools[long] = tools[tool]
                if len(sharing) == 1 and (tool == short or not listed.is_partial):
                    self._tools[short], self._names[tool] = tools[tool], short

    def stubs_for(self, code: str, left_out: frozenset[str]) -> Stubs:
        """The stubs of the functions whose names occur in a program. `left_out` are names of tools."""
        named = sorted(self._tools.keys() & _words_in(code))
        return _stubs(tuple((name, self._tools[name]) for name in named if self._tools[name].name not in left_out))

    def signature(self, tool: str) -> str:
        return _signature(self._names[tool], self._tools[self._names[tool]])

    def tool_named(self, function: str) -> str | None:
        return self._tools[function].name if function in self._tools else None

    def similar_to(self, name: str, left_out: frozenset[str]) -> list[str]:
        offered = [short for short, tools in self._by_short_name.items() if not left_out.issuperset(tools)]
        found = (tool for short in difflib.get_close_matches(name, offered) for tool in self._by_short_name[short][:3])
        return [self._names[tool] for tool in found if tool not in left_out]

    def renamed_in(self, line: str) -> dict[str, str]:
        """The functions of the tools that a line calls by a name which a program cannot use."""
        called = re.findall(r"(?<![\w.-])([\w.-]+)\s*\(", line)
        return {tool: self._names[tool] for tool in called if tool in self._names and self.tool_named(tool) != tool}


_by_list = WeakKeyDictionary[ToolList, Functions]()


def functions_of(tools: ToolList) -> Functions:
    return _by_list.get(tools) or _by_list.setdefault(tools, Functions(tools))


def _words_in(code: str) -> set[str]:
    return set(re.findall(r"\w+", unicodedata.normalize("NFKC", code)))


@cached(LRUCache(STUB_CHARACTERS_KEPT, lambda stubs: len(stubs.source)), lock=threading.Lock())
def _stubs(tools: tuple[tuple[str, ListedTool], ...]) -> Stubs:
    definitions = Definitions(_RESERVED | {name for name, _ in tools}, with_descriptions=False)
    signatures = {name: Signature(Tool.from_wire(tool.entry()), definitions) for name, tool in tools}
    lines = [line for block in definitions.blocks() for line in block]
    lines += ["if TYPE_CHECKING:", f"{INDENT}class {NAMESPACE}:", f"{INDENT * 2}pass"]  # there `...` is any default
    lines += [f"{INDENT * 2}{signature.stub(name)}" for name, signature in signatures.items()]
    lines += [f"{name} = {NAMESPACE}.{name}" for name in signatures]
    functions = {
        name: {
            "tool": signature.tool.name,
            "arguments": {python: own for own, python in signature.argument_names().items() if python != own},
            "unwraps": signature.unwraps or signature.tool.output_schema is None,
        }
        for name, signature in signatures.items()
    }
    optional = {name: signature.optional_arguments() for name, signature in signatures.items()}
    return Stubs(_IMPORTS + "\n".join(lines) + "\n", functions, definitions.typed_dicts(), optional)


@lru_cache(SIGNATURES_KEPT)
def _signature(name: str, listed: ListedTool) -> str:
    """A function with its types. If those are too long, a comment has the keys of its result instead."""
    entry = listed.entry()
    tool, output = Tool.from_wire(entry), entry.get("outputSchema")
    signature, text = _declared(name, tool, MAX_DEPTH)
    if len(text) <= MAX_SIGNATURE_LENGTH:
        return text
    untyped = tool.model_copy(update={"output_schema": None})
    for depth in (4, 2, 1, 0):
        if len(text := _declared(name, untyped, depth)[1]) <= MAX_PARAMETERS_LENGTH:
            break
    text = _cut(text, MAX_PARAMETERS_LENGTH)
    if output is None:
        return text
    reader, room = SchemaReader(output), MAX_SIGNATURE_LENGTH - len(text)
    result = reader.shape(output).properties["result"] if signature.unwraps else output
    if len(outline := _outline(result, reader, 2)) > room:
        outline = _cut(_outline(result, reader, 1), room)
    return f"{text}\n# It gives {outline}" if outline else text


def _declared(name: str, tool: Tool, max_depth: int) -> tuple[Signature, str]:
    definitions = Definitions(_RESERVED | {name}, with_descriptions=False)
    signature = Signature(tool, definitions, max_depth=max_depth)
    return signature, "\n".join([*(line for block in definitions.blocks() for line in block), signature.stub(name)])


def _outline(schema: object, reader: SchemaReader, depth: int, *, is_item: bool = False) -> str:
    """The keys of a value, as in `[{id, user: {...}}]`. It is empty for a value that has none."""
    alternatives = reader.alternatives(schema)
    if arrays := [each for each in alternatives if "array" in types_of(each)]:
        return f"[{'' if is_item else _outline(arrays[0].get('items'), reader, depth, is_item=True)}]"
    properties = {key: part for each in alternatives for key, part in reader.shape(each).properties.items()}
    if not (properties and depth):
        return "{...}" if properties else ""
    keys = {
        key if key.isidentifier() else string(key): _outline(part, reader, depth - 1)
        for key, part in properties.items()
    }
    return f"{{{', '.join(f'{key}: {inner}' if inner else key for key, inner in keys.items())}}}"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length].rpartition(', ')[0]}, ..."
