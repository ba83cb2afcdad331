"""Definitions that fit in a search result, and still say how to make the call."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from duplex_mcp.protocol.jsonrpc import JSONObject, dump

RESULT_BYTES = 12_000
BYTES_PER_TOOL = 1500
"""A result may have `RESULT_BYTES`, and this much more for each of its tools."""

SHORTENED = "This definition is shortened. A search for its name with limit 1 shows as much as fits."

_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "patternProperties")
_DEFINITIONS = ("$defs", "definitions")
_PLAIN = (
    *("type", "required", "format", "const", "default", "pattern", "deprecated", "uniqueItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
)
_PLAIN_BYTES = 300


class _Detail(NamedTuple):
    """How much is kept. The first three are in characters."""

    description: int
    parameter_text: int
    inner_text: int
    choices: int
    depth: int


_DETAILS = (
    _Detail(2000, 500, 200, 300, 12),
    _Detail(1000, 200, 80, 100, 6),
    _Detail(600, 120, 0, 50, 4),
    _Detail(400, 80, 0, 30, 3),
    _Detail(300, 60, 0, 20, 2),
    _Detail(200, 0, 0, 10, 1),
)


def shares(sizes: Sequence[int]) -> list[int]:
    """The bytes that each tool of a result may take. The small are whole, and the large share the rest evenly."""
    left, allowed = RESULT_BYTES + BYTES_PER_TOOL * len(sizes), [*sizes]
    for taken, place in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        allowed[place] = min(sizes[place], left // (len(sizes) - taken))
        left -= allowed[place]
    return allowed


def shortened(tool: JSONObject, size: int) -> JSONObject:
    """The tool in at most `size` bytes. Its schema still accepts all that the whole one does."""
    for detail in _DETAILS:
        schema = _Shortener(tool["inputSchema"], detail).root()
        short = {**tool, "description": _cut(tool["description"], detail.description), "inputSchema": schema}
        short["note"] = SHORTENED
        if len(dump(short)) <= size:
            return short
    # What extensions have added goes next, and then the parameters, the required ones last.
    properties, required = schema.get("properties", {}), tool["inputSchema"].get("required")
    required = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    kept: JSONObject = {"type": "object", "properties": {}, "required": []}
    short = {"name": tool["name"], "description": short["description"], "inputSchema": kept, "note": SHORTENED}
    size -= len(dump(short))
    for name, is_required in (dict.fromkeys([*required, *properties], False) | dict.fromkeys(required, True)).items():
        member = properties.get(name, {})
        member = {"type": member["type"]} if isinstance(member, dict) and "type" in member else {}
        if (size := size - len(dump([name, member, name] if is_required else [name, member]))) < 0:
            break
        kept["properties"][name] = member
        kept["required"] += [name] if is_required else []
    return short


class _Shortener:
    """Leaves out texts and constraints. A definition is kept only if what is left refers to it."""

    def __init__(self, schema: JSONObject, detail: _Detail) -> None:
        self._schema = schema
        self._detail = detail
        self._wanted: list[tuple[str, str, int]] = []

    def root(self) -> JSONObject:
        short: JSONObject = self._short(self._schema, 0)
        for section, name, depth in self._wanted:  # it grows meanwhile
            if name not in short.setdefault(section, {}):
                short[section][name] = self._short(self._schema[section][name], depth)
        return short

    def _short(self, schema: object, depth: int) -> Any:
        if not isinstance(schema, dict):
            return schema is not False
        detail = self._detail
        short = {key: schema[key] for key in _PLAIN if key in schema and len(dump(schema[key])) <= _PLAIN_BYTES}
        length = detail.parameter_text if depth <= 1 else detail.inner_text
        if length and isinstance(text := schema.get("description"), str):
            short["description"] = _cut(text, length)
        if isinstance(choices := schema.get("enum"), list):
            if len(choices) <= detail.choices:
                short["enum"] = choices
            else:
                short["examples"] = choices[: detail.choices]
        if isinstance(reference := schema.get("$ref"), str) and self._keeps(reference, depth):
            short["$ref"] = reference
        for key in _LISTS:
            if isinstance(members := schema.get(key), list):
                # Alternatives that are cut short may overlap, which `oneOf` would refuse.
                short["anyOf" if key == "oneOf" else key] = [self._short(member, depth) for member in members]
        if depth >= detail.depth:
            return short
        for key in _MAPS:
            if isinstance(members := schema.get(key), dict):
                short[key] = {name: self._short(member, depth + 1) for name, member in members.items()}
        for key in ("items", "additionalProperties"):
            if isinstance(schema.get(key), dict | bool):
                short[key] = self._short(schema[key], depth if key == "items" else depth + 1)
        return short

    def _keeps(self, reference: str, depth: int) -> bool:
        match [unquote(part).replace("~1", "/").replace("~0", "~") for part in reference.split("/")]:
            case ["#", section, name] if section in _DEFINITIONS and name in (self._schema.get(section) or ()):
                self._wanted.append((section, name, depth))
                return True
        return reference == "#"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
