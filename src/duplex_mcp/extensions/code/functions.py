"""A caller's tools as the functions of a program: their names, their stubs, and the signatures that a model reads.

All of it is made from the caller's own list, so a hidden tool affects no name, error or suggestion.
"""

import difflib
import json
import re
import threading
import unicodedata
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache, cached

from duplex_mcp.extensions.apps import audiences_of
from duplex_mcp.extensions.code.names import RESERVED, TOOLS, function_name, parameter_name, quoted_name
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.features.tool_list import ListedTool, ToolList
from duplex_mcp.stubs.generator import (
    INDENT,
    MAX_DEPTH,
    Definitions,
    NameScope,
    Signature,
    annotation,
    identifier,
    string,
)
from duplex_mcp.stubs.schemas import SchemaReader, types_of
from duplex_mcp_types import Tool

MAX_SIGNATURE_LENGTH = 1500
MAX_PARAMETERS_LENGTH = 1000
STUB_CHARACTERS_KEPT = 4_000_000
SIGNATURES_KEPT = 4096

QUOTED_TYPE = "_Tools"
"""The type of `tools` in the stubs."""

_IMPORTS = """\
from typing import TYPE_CHECKING, Any, Literal, Never, NotRequired, TypeAlias, TypedDict, Union
"""
# A lookahead, so that an apostrophe in a comment cannot hide the string that follows it.
_STRING = re.compile(r"""(?<!\\)(?=("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'))""")


class Stubs(NamedTuple):
    """What is known of the tools that one program names."""

    source: str
    """The Nth function is an instance of the class `_ToolN`."""
    functions: JSONObject
    """For each function its `tool`, the tool's names for the `arguments` that differ, and whether it `unwraps`."""
    typed_dicts: Mapping[str, list[str]]
    """The keys of each."""
    optional: Mapping[str, set[str]]
    """The arguments of each function that may be left out."""


class Functions:
    """The tools of one list, by their names in a program."""

    def __init__(self, tools: Mapping[str, ListedTool]) -> None:
        # A host keeps its model from the tools that only an app's page may call, but cannot see into a program.
        self._tools = {name: tool for name, tool in tools.items() if "model" in audiences_of({"_meta": tool.meta})}

    @cached_property
    def _by_literal(self) -> dict[str, str]:
        return {spell(tool): tool for tool in self._tools for spell in (string, repr, json.dumps)}

    def stubs_for(self, code: str, left_out: frozenset[str]) -> Stubs:
        """The stubs of the functions whose names occur in a program. `left_out` are names of tools."""
        words = _words_in(code)
        named = {tool: tool for tool in self._tools.keys() & words if function_name(tool) == tool}
        if TOOLS in words:
            named |= {quoted_name(tool): tool for tool in self._quoted_in(code)}
        tools = tuple((name, self._tools[tool]) for name, tool in sorted(named.items()) if tool not in left_out)
        return _stubs(tools, TOOLS in words)

    def _quoted_in(self, code: str) -> list[str]:
        return [self._by_literal[text] for text in _STRING.findall(code) if text in self._by_literal]

    def signature(self, tool: str) -> str:
        return _signature(self._tools[tool])

    def similar_to(self, name: str, left_out: frozenset[str]) -> list[str]:
        offered: dict[str, list[str]] = {}
        for tool in self._tools.keys() - left_out:
            offered.setdefault(identifier(tool, "tool"), []).append(tool)
        found = difflib.get_close_matches(identifier(name, "tool"), offered)
        return [function_name(tool) for each in found for tool in sorted(offered[each])[:3]]

    def renamed_in(self, line: str) -> dict[str, str]:
        """The functions of the tools that a line calls by a name which a program cannot use."""
        called = re.findall(r"(?<![\w./-])([\w./-]+)\s*\(", line)
        return {tool: function_name(tool) for tool in called if tool in self._tools and function_name(tool) != tool}


class _Function(Signature):
    def argument_names(self) -> dict[str, str]:
        return {key.name: parameter_name(key.name) for key in self._keys}

    def optional_arguments(self) -> set[str]:
        return {parameter_name(key.name) for key in self._keys if not key.is_required}

    def stub(self, name: str, *, for_check: bool = False) -> str:
        """Its declaration, on one line. The type check gets it as a method."""
        names = self.argument_names()
        parameters = ["__self", "/"] * for_check + ["*"] * bool(self._keys)
        parameters += [
            f"{names[key.name]}: {annotation(key.type)}{'' if key.is_required else ' = ...'}" for key in self._keys
        ]
        if self._others:
            # `dry_run`, written for `dry-run`, would pass as another argument, which the tool might ignore.
            guesses = {identifier(own, "argument") for own in names if names[own] != own} if for_check else set()
            guesses = {parameter_name(guess) for guess in guesses} - {*names.values()}
            parameters += [f"{guess}: Never = ..." for guess in sorted(guesses)]
            parameters.append(f"**{NameScope({*names.values(), *guesses}).claim('others')}: {annotation(self._others)}")
        return f"async def {name}({', '.join(parameters)}) -> {annotation(self._returns)}: ..."


_by_list = WeakKeyDictionary[ToolList, Functions]()


def functions_of(tools: ToolList) -> Functions:
    return _by_list.get(tools) or _by_list.setdefault(tools, Functions(tools.by_name))


def _words_in(code: str) -> set[str]:
    return set(re.findall(r"\w+", unicodedata.normalize("NFKC", code)))


@cached(LRUCache(STUB_CHARACTERS_KEPT, lambda stubs: len(stubs.source)), lock=threading.Lock())
def _stubs(tools: tuple[tuple[str, ListedTool], ...], has_quoted: bool) -> Stubs:
    definitions = Definitions(RESERVED | {name for name, _ in tools}, with_descriptions=False)
    signatures = {name: _Function(Tool.from_wire(tool.entry()), definitions) for name, tool in tools}
    lines = [line for block in definitions.blocks() for line in block]
    quoted = []
    # The names are assigned and not declared, so that a program may give them other values.
    for number, (name, signature) in enumerate(signatures.items()):
        lines += ["if TYPE_CHECKING:", f"{INDENT}class _Tool{number}:"]  # there `...` is any default
        lines.append(INDENT * 2 + signature.stub("__call__", for_check=True))
        if name == signature.tool.name:
            lines.append(f"{name} = _Tool{number}()")
        else:
            quoted.append(f"{string(signature.tool.name)}: _Tool{number}")
    if has_quoted:
        lines.append(f"{QUOTED_TYPE} = TypedDict({string(QUOTED_TYPE)}, {{{', '.join(quoted)}}})")
        lines += [f"def _quoted() -> {QUOTED_TYPE}: ...", f"{TOOLS} = _quoted()"]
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
def _signature(listed: ListedTool) -> str:
    """A function with its types. If those are too long, a comment has the keys of its result instead."""
    entry, name = listed.entry(), function_name(listed.name)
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
    definitions = Definitions(RESERVED | {name}, with_descriptions=False)
    signature = _Function(tool, definitions, max_depth=max_depth)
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
