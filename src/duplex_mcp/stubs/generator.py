"""The source of a typed client, which depends on nothing but the server's name and its tools.

Each object in a schema becomes a TypedDict, and each other `$ref` an alias. They are written in the order in which they
are finished, and one that refers to itself is named in quotes. A server's names and text never become code.
"""

import ast
import json
import keyword
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from inspect import cleandoc
from typing import Any, TypeAlias

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.stubs.schemas import SchemaReader, Shape, branches_of, choices_of, json_type, list_at, text_at, types_of
from duplex_mcp_types import Tool, to_wire

INDENT = "    "
LINE_LENGTH = 120
TEXT_WIDTH = 104
MAX_NAME_LENGTH = 80

_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*").fullmatch

IMPORTS = [
    {"typing": ["TYPE_CHECKING", "Any", "Literal", "NotRequired", "TypeAlias", "Union"]},
    {"typing_extensions": ["TypeAliasType", "TypedDict"]},
    {"duplex_mcp.stubs": ["OMITTED", "Omitted", "ToolClient"], "duplex_mcp_types": ["CallToolResult"]},
]
GLOBALS = frozenset(
    ["bool", "dict", "float", "int", "list", "str"]
    + [name for group in IMPORTS for names in group.values() for name in names]
)
"""What generated annotations refer to, and no generated name may hide."""


class NameScope:
    """Hands out names, each once."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._reserved = {*taken, *keyword.kwlist}
        self.given: set[str] = set()

    def claim(self, wish: str) -> str:
        name = stem = f"{wish}_" if wish in self._reserved else wish
        number = 1
        while name in self.given or name in self._reserved:
            number += 1
            name = f"{stem.rstrip('_')}_{number}"
        self.given.add(name)
        return name

    def claim_all(self, names: Iterable[str], fallback: str) -> dict[str, str]:
        """A Python name for each. Those that are fine as they stand go first, and so keep their spelling."""
        wishes = {name: identifier(name, fallback) for name in names}
        order = sorted(wishes, key=lambda name: (wishes[name] != name or name in self._reserved, name))
        return {name: self.claim(wishes[name]) for name in order}


def identifier(text: str, fallback: str) -> str:
    if _PLAIN_NAME(text):  # as nearly all are, which matters for thousands of tools
        return text[:MAX_NAME_LENGTH].replace("-", "_").replace(".", "_")
    text = unicodedata.normalize("NFKC", text)[:MAX_NAME_LENGTH]  # as Python does, or two names could become one
    name = "".join(char if char.isalnum() and f"_{char}".isidentifier() else "_" for char in text).lstrip("_")
    return unicodedata.normalize("NFKC", name if name.isidentifier() else f"{fallback}_{name}".rstrip("_"))


def class_name(text: str, fallback: str) -> str:
    words = identifier(text, fallback).split("_")
    return identifier("".join(word[:1].upper() + word[1:] for word in words), fallback)


def string(text: str) -> str:
    return '"' + _escape(text).replace('"', '\\"') + '"'


def docstring(text: str, indent: str) -> list[str]:
    """The lines of a docstring, or none for no text."""
    lines = [_escape(part) for line in text.strip().expandtabs(4).splitlines() for part in _wrap(line)]
    body = re.sub(r'"(?=""|\Z)', r'\\"', "\n".join(lines))
    quoted = f'"""{body}\n"""' if len(lines) > 1 else f'"""{body}"""'
    return [f"{indent}{line}".rstrip() for line in quoted.split("\n")] if lines else []


def _wrap(line: str) -> list[str]:
    margin = re.match(" +", line)
    hanging = " " * min(margin.end() + len(INDENT), TEXT_WIDTH // 2) if margin else ""
    return textwrap.wrap(
        line, TEXT_WIDTH, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    ) or [""]


def _escape(text: str) -> str:
    return "".join(char if char.isprintable() and char != "\\" else ascii(char)[1:-1] for char in text)


def bracketed(opening: str, items: Sequence[str], closing: str, indent: str) -> list[str]:
    """One line if that fits, or else one for each item."""
    line = f"{indent}{opening}{', '.join(items)}{closing}"
    if len(line) <= LINE_LENGTH:
        return [line]
    return [f"{indent}{opening}", *(f"{indent}{INDENT}{item}," for item in items), f"{indent}{closing}"]


MAX_DEPTH = 40
MAX_SCHEMAS = 10_000
MAX_MEMBERS = 1000
MAX_ANNOTATION_LENGTH = 100_000

Members: TypeAlias = tuple[str, ...]
"""A type, as the members of a union."""

ANY: Members = ("Any",)
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


def annotation(members: Members) -> str:
    if len(members) > 1 and any(map(_is_open, members)):  # `|` does not take a quoted name
        return f"Union[{', '.join(members)}]"
    return " | ".join(members)


def _is_open(member: str) -> bool:
    return member.startswith('"')


@dataclass(frozen=True, slots=True)
class Key:
    name: str
    type: Members
    is_required: bool
    description: str

    @property
    def annotation(self) -> str:
        return annotation(self.type) if self.is_required else f"NotRequired[{annotation(self.type)}]"


@dataclass(frozen=True, slots=True)
class _TypedDict:
    description: str
    keys: tuple[Key, ...]


class Definitions:
    """The types at the top of a module."""

    def __init__(self, taken: Iterable[str] = GLOBALS, *, with_descriptions: bool = True) -> None:
        self.scope = NameScope(taken)
        self._with_descriptions = with_descriptions
        self.recursive: set[str] = set()  # the quoted names in use
        self._by_name: dict[str, _TypedDict | Members] = {}
        self._alike: dict[tuple[str, _TypedDict], str] = {}

    def add_typed_dict(self, wish: str, keys: tuple[Key, ...], description: str = "", *, claimed: bool = False) -> str:
        if not self._with_descriptions:
            description, keys = "", tuple(replace(key, description="") for key in keys)
        body = _TypedDict(description, keys)
        name = wish if claimed else self._alike.get((wish, body)) or self.scope.claim(wish)
        self._alike[wish, body] = name
        self._by_name[name] = body
        return name

    def add_alias(self, name: str, members: Members) -> None:
        self._by_name[name] = members

    def is_typed_dict(self, members: Members) -> bool:
        return len(members) == 1 and isinstance(self._by_name.get(members[0]), _TypedDict)

    def typed_dicts(self) -> dict[str, list[str]]:
        """The keys of each."""
        bodies = self._by_name.items()
        return {name: [key.name for key in body.keys] for name, body in bodies if isinstance(body, _TypedDict)}

    def blocks(self) -> list[list[str]]:
        return [
            self._typed_dict(name, body) if isinstance(body, _TypedDict) else self._alias(name, annotation(body))
            for name, body in self._by_name.items()
        ]

    def _alias(self, name: str, value: str) -> list[str]:
        plain = f"{name}: TypeAlias = {value}"
        if string(name) not in self.recursive:
            return [plain]
        # mypy follows only the first form in a circle, and pydantic only the second.
        named = f"{name} = TypeAliasType({string(name)}, {value})"
        return ["if TYPE_CHECKING:", INDENT + plain, "else:", INDENT + named]

    def _typed_dict(self, name: str, body: _TypedDict) -> list[str]:
        if not all(self._suits_a_class(key.name) for key in body.keys):
            entries = [f"{string(key.name)}: {key.annotation}" for key in body.keys]
            return bracketed(f"{name} = TypedDict({string(name)}, {{", entries, "})", "")
        heading = docstring(body.description, INDENT)
        lines = [f"class {name}(TypedDict):", *heading, *([""] if heading else [])]
        for key in body.keys:
            lines += [f"{INDENT}{key.name}: {key.annotation}", *docstring(key.description, INDENT)]
        return lines

    def _suits_a_class(self, key: str) -> bool:
        is_plain = key.isascii() and key.isidentifier() and not key.startswith("_") and not keyword.iskeyword(key)
        return is_plain and key not in GLOBALS and key not in self.scope.given and not hasattr(dict, key)


class Translator:
    """Translates one root schema into Python types. A part that it cannot follow becomes Any, noted in `problems`."""

    def __init__(self, root: JSONObject, name: str, definitions: Definitions, max_depth: int = MAX_DEPTH) -> None:
        self._max_depth = max_depth
        self.schemas = SchemaReader(root)
        self.problems: list[str] = []
        self._name = name
        self._definitions = definitions
        self._refs: dict[str, Members] = {}
        self._depth = 0
        self._budget = MAX_SCHEMAS

    def type_of(self, schema: object, hint: str, *, claimed: bool = False) -> Members:
        """`hint` is the name for an object with no title. `claimed` means that it is reserved, and must be used."""
        self._budget -= 1
        if not isinstance(schema, dict):
            return ANY
        if self._budget < 0:
            return self._loose(f"it has more than {MAX_SCHEMAS} parts")
        if self._depth == self._max_depth:
            return self._loose(f"it is nested more than {self._max_depth} deep")
        self._depth += 1
        members = tuple(dict.fromkeys(self._members(schema, hint, claimed)))
        self._depth -= 1
        if len(members) > MAX_MEMBERS or sum(map(len, members)) > MAX_ANNOTATION_LENGTH:
            return self._loose("one of its unions is too large")
        return ANY if "Any" in members or not members else members

    def keys_of(self, shape: Shape, hint: str) -> tuple[Key, ...]:
        """Required keys first, and then by name, so that `--check` ignores the order in which a server lists them."""
        for ref in shape.unread:
            self._unread(ref)
        keys = []
        for name in sorted(shape.properties, key=lambda name: (name not in shape.required, name)):
            schema = shape.properties[name]
            members = self.type_of(schema, class_name(f"{hint}_{name}", "Type"))
            keys.append(Key(name, members, name in shape.required, text_at(schema, "description")))
        return tuple(keys)

    def _members(self, schema: JSONObject, hint: str, claimed: bool) -> Members:
        if schema.get("nullable") is True:  # OpenAPI's spelling
            return (*self.type_of(schema | {"nullable": False}, hint), "None")
        if (choices := choices_of(schema)) is not None:
            return self._literals(choices)
        kinds, parts = types_of(schema), list_at(schema, "allOf")
        if "properties" not in schema:
            if ref := text_at(schema, "$ref"):
                return self.follow(ref)
            if branches := branches_of(schema):
                inherited = {"type": kinds} if kinds else {}
                typed = (inherited | branch if isinstance(branch, dict) else branch for branch in branches)
                return tuple(member for branch in typed for member in self.type_of(branch, hint))
            if len(parts) > 1 and self.schemas.shape(schema).properties:
                kinds = ["object"]
            elif parts and kinds in ([], ["object"]):
                return self.type_of(parts[0], hint)
        return tuple(self._of_kind(kind, schema, hint, claimed and len(kinds) == 1) for kind in kinds)

    def _of_kind(self, kind: str, schema: JSONObject, hint: str, claimed: bool) -> str:
        if kind == "array":
            items = list_at(schema, "prefixItems") or list_at(schema, "items")
            rest = [schema["items"]] if isinstance(schema.get("items"), dict) else []
            item = {"anyOf": items + rest} if items else schema.get("items")
            return f"list[{annotation(self.type_of(item, f'{hint}Item'))}]"
        if kind != "object":
            return _SCALARS[kind]
        shape = self.schemas.shape(schema)
        if not claimed and (title := text_at(schema, "title")):
            hint = class_name(title, "Type")
        if "" in shape.properties:  # which no TypedDict can have
            return "dict[str, Any]"
        if keys := self.keys_of(shape, hint):
            return self._definitions.add_typed_dict(hint, keys, text_at(schema, "description"), claimed=claimed)
        return f"dict[str, {annotation(self.type_of(shape.others, f'{hint}Value'))}]"

    def _literals(self, choices: list[Any]) -> Members:
        exact = [choice for choice in choices if isinstance(choice, str | int)]
        if len(exact) > MAX_MEMBERS:
            self._loose(f"an enum has more than {MAX_MEMBERS} values")
            exact = []
        spellings = dict.fromkeys(string(choice) if isinstance(choice, str) else repr(choice) for choice in exact)
        others = dict.fromkeys(json_type(choice) for choice in choices if not (exact and isinstance(choice, str | int)))
        literal = [f"Literal[{', '.join(spellings)}]"] if exact else []
        return (*literal, *(self._of_kind(kind, {}, "", False) for kind in others))

    def follow(self, ref: str) -> Members:
        if ref in self._refs:
            self._definitions.recursive.update(filter(_is_open, self._refs[ref]))
            return self._refs[ref]
        target = self.schemas.find(ref)
        if target is None:
            return self._unread(ref)
        wish = text_at(target, "title") or (self._name if ref == "#" else ref.rpartition("/")[2])
        name = self._definitions.scope.claim(class_name(wish, "Type"))
        self._refs[ref] = (string(name),)
        members = self.type_of(target, name, claimed=True)
        if members != (name,):
            # An alias may hold itself inside a list or an object, but cannot be a member of its own union.
            members = tuple(member for member in members if member != string(name)) or ANY
            self._definitions.add_alias(name, members)
        self._refs[ref] = members if members in (ANY, ("None",)) or any(map(_is_open, members)) else (name,)
        return self._refs[ref]

    def _unread(self, ref: str) -> Members:
        return self._loose(
            f"$ref {ref!r:.200} {'leads nowhere' if ref.startswith('#') else 'is remote, and not followed'}"
        )

    def _loose(self, problem: str) -> Members:
        if problem not in self.problems:
            self.problems.append(problem)
        return ANY


MARK = "Generated by `duplex-mcp stubs`"
MAX_DEFAULT_LENGTH = 80


@dataclass(frozen=True, slots=True)
class Module:
    source: str
    class_name: str
    warnings: list[str]


def write_module(server: str, tools: Iterable[Tool]) -> Module:
    definitions = Definitions()
    name = definitions.scope.claim(class_name(server.rpartition("/")[2], "Server") + "Client")
    by_name = {tool.name: tool for tool in tools}
    methods = [_Method(by_name[tool], definitions) for tool in sorted(by_name)]
    # Last, as a method would hide a type of the same name from the annotations below it.
    method_names = NameScope(GLOBALS | definitions.scope.given).claim_all(by_name, "tool")

    client = [f"class {name}(ToolClient):", *docstring(f"The tools of {server or 'a server'}.", INDENT)]
    for method in methods:
        client += ["", *method.lines(method_names[method.tool.name])]
    body = "\n\n\n".join("\n".join(block) for block in [*definitions.blocks(), client])
    source = f'"""{MARK}. Do not edit."""\n\n{_imports(body)}\n\n\n{body}\n'
    return Module(source, name, [warning for method in methods for warning in method.warnings])


def _imports(body: str) -> str:
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    groups = (
        "\n".join(
            f"from {module} import {', '.join(name for name in names if name in used)}"
            for module, names in group.items()
            if used.intersection(names)
        )
        for group in IMPORTS
    )
    return "\n\n".join(filter(None, groups))


class Signature:
    """A tool's parameters and its result, as Python types. What lies deeper than `max_depth` is Any."""

    def __init__(self, tool: Tool, definitions: Definitions, *, max_depth: int = MAX_DEPTH) -> None:
        self.tool = tool
        self.warnings: list[str] = []
        self.unwraps = False
        """Whether its structured content is only a wrapper around "result"."""
        self._definitions = definitions
        self._max_depth = max_depth
        self._stem = class_name(tool.name, "Tool")
        self._returns = ANY
        self._read_input()
        if tool.output_schema is not None:
            self._read_output()

    def _read_input(self) -> None:
        schema = to_wire(self.tool.input_schema)
        types = Translator(schema, f"{self._stem}Arguments", self._definitions, self._max_depth)
        self._shape = shape = types.schemas.shape(schema)
        self._keys = types.keys_of(shape, self._stem)
        self._others = types.type_of(shape.others, f"{self._stem}Value") if shape.is_open else None
        self._warn("input", types)

    def _read_output(self) -> None:
        schema, name = to_wire(self.tool.output_schema), f"{self._stem}Result"
        types = Translator(schema, name, self._definitions, self._max_depth)
        shape = types.schemas.shape(schema)
        self.unwraps = shape.properties.keys() == shape.required == {"result"} and not shape.is_open
        if self.unwraps:
            self._returns = types.type_of(shape.properties["result"], name)
        elif "properties" in schema and self._max_depth:
            self._returns = types.follow("#")
        else:
            self._returns = types.type_of(schema, name)
        self._warn("output", types)

    def _warn(self, side: str, types: Translator) -> None:
        self.warnings += [
            f"Part of the {side} of tool {self.tool.name!r} is loosely typed: {problem}" for problem in types.problems
        ]

    def argument_names(self) -> dict[str, str]:
        """The name of each argument as a parameter of `stub`."""
        return NameScope(()).claim_all((key.name for key in self._keys), "argument")

    def optional_arguments(self) -> set[str]:
        names = self.argument_names()
        return {names[key.name] for key in self._keys if not key.is_required}

    def stub(self, name: str) -> str:
        """The declaration of a function, on one line."""
        names = self.argument_names()
        parameters = ["*"] if self._keys else []
        parameters += [
            f"{names[key.name]}: {annotation(key.type)}{'' if key.is_required else ' = ...'}" for key in self._keys
        ]
        if self._others:
            parameters.append(f"**{NameScope(names.values()).claim('others')}: {annotation(self._others)}")
        return f"async def {name}({', '.join(parameters)}) -> {annotation(self._returns)}: ..."


class _Method(Signature):
    def __init__(self, tool: Tool, definitions: Definitions) -> None:
        super().__init__(tool, definitions)
        self._result: str | None = None  # the TypedDict that the structured content is checked against
        self._wraps = False  # the result is no TypedDict, so it is checked as the "result" key of one
        if tool.output_schema is None:
            self._returns = ("CallToolResult",)
        elif definitions.is_typed_dict(self._returns) and not self.unwraps:
            self._result = annotation(self._returns)
        else:
            self._wraps = not self.unwraps
            self._result = definitions.add_typed_dict(f"_{self._stem}Result", (Key("result", self._returns, True, ""),))

    def lines(self, name: str) -> list[str]:
        scope = NameScope(["self", "OMITTED", self._result or ""])
        names = scope.claim_all((key.name for key in self._keys), "argument")
        parameters = ["self", *(["/"] if self._others else []), *(["*"] if self._keys else [])]
        parameters += [f"{names[key.name]}: {_parameter_type(key)}" for key in self._keys]
        entries = [f"{string(key.name)}: {names[key.name]}" for key in self._keys]
        if self._others:
            others = scope.claim("others")
            parameters.append(f"**{others}: {annotation(self._others)}")
            entries.append(f"**{others}")

        call = f"_call_as({self._result}, " if self._result else "_call("
        opening = f"await self.{call}{string(self.tool.name)}, {{"
        closing = "}, wrap=True)" if self._wraps else "})"
        if self.unwraps or self._wraps:
            opening, closing = f"({opening}", f'{closing})["result"]'
        return [
            *bracketed(f"async def {name}(", parameters, f") -> {annotation(self._returns)}:", INDENT),
            *docstring(self._description(names), INDENT * 2),
            *bracketed(f"return {opening}", entries, closing, INDENT * 2),
        ]

    def _description(self, names: dict[str, str]) -> str:
        notes = []
        for key in self._keys:
            schema = self._shape.properties[key.name]
            words = text_at(schema, "description").split()
            if isinstance(schema, dict) and schema.get("default") is not None:
                default = json.dumps(schema["default"], ensure_ascii=False, sort_keys=True)
                words += [f"(default: {default})"] if len(default) <= MAX_DEFAULT_LENGTH else []
            if words:
                notes.append(f"{INDENT}{names[key.name]}: {' '.join(words)}")
        summary = cleandoc(self.tool.description or self.tool.title or f"Call {self.tool.name}.")
        return "\n".join([summary, "", "Args:", *notes]) if notes else summary


def _parameter_type(key: Key) -> str:
    if key.is_required:
        return annotation(key.type)
    members: Members = key.type if key.type == ("Any",) else (*key.type, "Omitted")
    return f"{annotation(members)} = OMITTED"
