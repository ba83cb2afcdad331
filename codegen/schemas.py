"""Questions about normalized schemas, in which every object with properties is a named definition: a model."""

from collections.abc import Iterator
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]
Definitions: TypeAlias = dict[str, Schema]


def ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def target(schema: Schema) -> str:
    """The name that a schema refers to, or an empty string."""
    return str(schema.get("$ref", "")).rpartition("/")[2]


def is_model(schema: Schema) -> bool:
    return "properties" in schema


def members(schema: Schema) -> list[Schema]:
    return list(schema.get("anyOf", [schema]))


def leaves(schema: Schema, definitions: Definitions) -> list[Schema]:
    """The alternatives of a type, through unions and aliases. Models stay references."""
    if "anyOf" in schema:
        return [leaf for member in schema["anyOf"] for leaf in leaves(member, definitions)]
    if (name := target(schema)) and not is_model(definitions[name]):
        return leaves(definitions[name], definitions)
    return [schema]


def models(schema: Schema, definitions: Definitions) -> list[str]:
    """The models among a type's alternatives."""
    return [name for leaf in leaves(schema, definitions) if (name := target(leaf))]


def children(schema: Schema) -> Iterator[Schema]:
    yield from schema.get("properties", {}).values()
    yield from schema.get("anyOf", [])
    yield from (schema[key] for key in ("items", "additionalProperties") if key in schema)


def references(schema: Schema) -> set[str]:
    return {target(schema)} - {""} | {name for child in children(schema) for name in references(child)}


def facts(schema: Schema) -> Schema:
    """A type, without the merged schema's notes on revisions."""
    return {key: value for key, value in schema.items() if key not in ("x-revisions", "x-required", "x-narrowed")}


def tags(model: Schema) -> dict[str, Any]:
    """The required fields that have one possible value."""
    return {
        key: field["const"]
        for key, field in model["properties"].items()
        if "const" in field and key in model["required"]
    }


def method_of(definition: Schema) -> str | None:
    method: str | None = definition.get("properties", {}).get("method", {}).get("const")
    return method


def covers(wide: Schema, narrow: Schema, definitions: Definitions) -> bool:
    """Whether `wide` can stand for `narrow`. Models allow extra keys, so a model can stand for a dict."""
    options = leaves(wide, definitions)
    return all(
        any(_covers_leaf(option, leaf, definitions) for option in options) for leaf in leaves(narrow, definitions)
    )


def _covers_leaf(wide: Schema, narrow: Schema, definitions: Definitions) -> bool:
    if not facts(wide):
        return True
    if target(wide):
        return target(wide) == target(narrow) or narrow.get("type") == "object"
    if wide["type"] != narrow.get("type"):
        return wide["type"] == "number" and narrow.get("type") == "integer"
    if allowed := choices(wide):
        return bool(choices(narrow)) and set(choices(narrow)) <= set(allowed)
    return wide.get("x-tags", {}).items() <= narrow.get("x-tags", {}).items() and all(
        covers(wide.get(key, {}), narrow.get(key, {}), definitions) for key in ("items", "additionalProperties")
    )


def choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", []))
