"""From JSON schemas to Python types: a TypedDict for each object, and an alias for each other `$ref`.

Definitions are written in the order that they are finished. One that is still open, because it refers to itself, is
named in quotes.
"""

import keyword
from dataclasses import dataclass
from typing import Any, TypeAlias

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.stubs.schemas import Schemas, Shape, branches_of, choices_of, json_type, list_at, text_at, types_of
from duplex_mcp.stubs.source import GLOBALS, INDENT, Scope, bracketed, class_name, docstring, string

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

    def __init__(self) -> None:
        self.scope = Scope(GLOBALS)
        self.recursive: set[str] = set()  # the quoted names in use
        self._by_name: dict[str, _TypedDict | Members] = {}
        self._alike: dict[tuple[str, _TypedDict], str] = {}

    def add_typed_dict(self, wish: str, keys: tuple[Key, ...], description: str = "", *, claimed: bool = False) -> str:
        body = _TypedDict(description, keys)
        name = wish if claimed else self._alike.get((wish, body)) or self.scope.claim(wish)
        self._alike[wish, body] = name
        self._by_name[name] = body
        return name

    def add_alias(self, name: str, members: Members) -> None:
        self._by_name[name] = members

    def is_typed_dict(self, members: Members) -> bool:
        return len(members) == 1 and isinstance(self._by_name.get(members[0]), _TypedDict)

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
    """Gives the types in one root schema. What it cannot follow becomes Any, and one of `problems`."""

    def __init__(self, root: JSONObject, name: str, definitions: Definitions) -> None:
        self.schemas = Schemas(root)
        self.problems: list[str] = []
        self._name = name
        self._definitions = definitions
        self._refs: dict[str, Members] = {}
        self._depth = 0
        self._budget = MAX_SCHEMAS

    def type_of(self, schema: object, hint: str, *, claimed: bool = False) -> Members:
        """`hint` names an object that has no title. If it is `claimed` already, the object must take it."""
        self._budget -= 1
        if not isinstance(schema, dict):
            return ANY
        if self._budget < 0:
            return self._loose(f"it has more than {MAX_SCHEMAS} parts")
        if self._depth == MAX_DEPTH:
            return self._loose(f"it is nested more than {MAX_DEPTH} deep")
        self._depth += 1
        members = tuple(dict.fromkeys(self._members(schema, hint, claimed)))
        self._depth -= 1
        if len(members) > MAX_MEMBERS or sum(map(len, members)) > MAX_ANNOTATION_LENGTH:
            return self._loose("one of its unions is too large")
        return ANY if "Any" in members or not members else members

    def keys_of(self, shape: Shape, hint: str) -> tuple[Key, ...]:
        """Required keys first, and then by name: the order in which a server lists them is no drift."""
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
            # An alias may hold itself inside a list or an object, but not be a member of itself, even at a remove.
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
