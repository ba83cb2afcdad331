"""A caller's tools as the functions of a program: their names, their stubs, and the signatures that a model reads.

All of it is made from the caller's own list, so a hidden tool affects no name, error or suggestion.
"""

import builtins
import difflib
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
from duplex_mcp.stubs.generator import GLOBALS, INDENT, Definitions, NameScope, Signature
from duplex_mcp_types import Tool

MAX_SIGNATURE_LENGTH = 1500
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
    typed_dicts: frozenset[str]


class Functions:
    """The tools of one list, by their names in a program."""

    def __init__(self, tools: Mapping[str, ListedTool]) -> None:
        # A host keeps its model from the tools that only an app's page may call, but cannot see into a program.
        tools = {name: tool for name, tool in tools.items() if "model" in audiences_of({"_meta": tool.meta})}
        self._names = NameScope(_RESERVED).claim_all(tools, "tool")
        self._tools = {name: tools[tool] for tool, name in self._names.items()}

    def stubs_for(self, code: str, left_out: frozenset[str]) -> Stubs:
        """The stubs of the functions whose names occur in a program. `left_out` are names of tools."""
        named = sorted(self._tools.keys() & _words_in(code))
        return _stubs(tuple((name, self._tools[name]) for name in named if self._tools[name].name not in left_out))

    def signature(self, tool: str) -> str:
        return _signature(self._names[tool], self._tools[self._names[tool]])

    def tool_named(self, function: str) -> str | None:
        return self._tools[function].name if function in self._tools else None

    def similar_to(self, name: str, left_out: frozenset[str]) -> list[str]:
        offered = [function for function, tool in self._tools.items() if tool.name not in left_out]
        return difflib.get_close_matches(name, offered)

    def renamed_in(self, line: str) -> dict[str, str]:
        """The functions of the tools that a line calls by a name which a program cannot use."""
        called = re.findall(r"(?<![\w.-])([\w.-]+)\s*\(", line)
        return {tool: self._names[tool] for tool in called if self._names.get(tool, tool) != tool}


_by_list = WeakKeyDictionary[ToolList, Functions]()


def functions_of(tools: ToolList) -> Functions:
    return _by_list.get(tools) or _by_list.setdefault(tools, Functions(tools.by_name))


def _words_in(code: str) -> set[str]:
    return set(re.findall(r"\w+", unicodedata.normalize("NFKC", code)))


@cached(LRUCache(STUB_CHARACTERS_KEPT, lambda stubs: len(stubs.source)), lock=threading.Lock())
def _stubs(tools: tuple[tuple[str, ListedTool], ...]) -> Stubs:
    definitions = Definitions(_RESERVED | {name for name, _ in tools}, with_descriptions=False)
    signatures = {name: Signature(Tool.from_wire(tool.entry()), definitions) for name, tool in tools}
    lines = [line for block in definitions.blocks() for line in block]
    lines += [f"class {NAMESPACE}:", f"{INDENT}pass"]
    lines += [f"{INDENT}{signature.stub(name)}" for name, signature in signatures.items()]
    lines += [f"{name} = {NAMESPACE}.{name}" for name in signatures]
    functions = {
        name: {
            "tool": signature.tool.name,
            "arguments": {python: own for own, python in signature.argument_names().items() if python != own},
            "unwraps": signature.unwraps or signature.tool.output_schema is None,
        }
        for name, signature in signatures.items()
    }
    return Stubs(_IMPORTS + "\n".join(lines) + "\n", functions, definitions.typed_dicts())


@lru_cache(SIGNATURES_KEPT)
def _signature(name: str, listed: ListedTool) -> str:
    """A function and its types, as deep as they fit. What lies deeper is shown as Any."""
    tool, fitting = Tool.from_wire(listed.entry()), ""
    for depth in (0, 1, 2, 3, 4, 6, 12):
        definitions = Definitions(_RESERVED | {name}, with_descriptions=False)
        signature = Signature(tool, definitions, max_depth=depth)
        text = "\n".join([*(line for block in definitions.blocks() for line in block), signature.stub(name)])
        if len(text) > MAX_SIGNATURE_LENGTH:
            return fitting or f"{text[:MAX_SIGNATURE_LENGTH].rpartition(', ')[0]}, ...)"
        fitting = text
        if not signature.warnings:  # nothing was left out
            break
    return fitting
