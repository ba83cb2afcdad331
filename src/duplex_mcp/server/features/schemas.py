"""JSON schemas for Python types, in the plain shape that hosts accept and models read best.

TypeScript hosts compile a schema with Ajv, and check each result against it, `format` and `pattern` included. So an
output schema promises only what holds for every value of the type.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import Flag
from typing import Any, cast

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import CoreSchema, PydanticSerializationError, SchemaError, SchemaValidator, core_schema

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.validation import FORMAT_PATTERNS
from duplex_mcp.server.features.patterns import portable_pattern
from duplex_mcp_types.json_data import key_text, to_wire

_ONE_SCHEMA = frozenset({"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"})
_LIST_OF_SCHEMAS = frozenset({"anyOf", "oneOf", "allOf", "prefixItems"})
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "$defs"})
_NULL = {"type": "null"}


def map_children(schema: JSONObject, change: Callable[[JSONObject], JSONObject]) -> JSONObject:
    """Change each subschema. Defaults, examples and property names are data, whatever they look like."""

    def visit(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _ONE_SCHEMA:
            changed[keyword] = visit(value)
        elif keyword in _LIST_OF_SCHEMAS:
            changed[keyword] = [visit(child) for child in value]
        elif keyword in _SCHEMAS_BY_NAME:
            changed[keyword] = {name: visit(child) for name, child in value.items()}
    return changed


def inline(schema: JSONObject) -> JSONObject:
    """Replace each `$ref` into a generated schema's `$defs` with its target, unless that leads back to itself."""
    definitions: dict[str, JSONObject] = schema.pop("$defs", {})
    by_ref = {f"#/$defs/{name}": definition for name, definition in definitions.items()}
    recursive = {ref for ref, definition in by_ref.items() if ref in _reachable(definition, by_ref, set())}

    def expand(node: JSONObject, *, root: bool = False) -> JSONObject:
        node = {key: value for key, value in node.items() if key != "discriminator"}  # it maps to the `$ref`s
        ref = node.get("$ref")
        if ref in by_ref and (root or ref not in recursive):
            return expand(by_ref[node.pop("$ref")] | node)
        return map_children(node, expand)

    inlined = expand(schema, root=True)
    if recursive:
        inlined["$defs"] = {name: expand(node) for name, node in definitions.items() if f"#/$defs/{name}" in recursive}
    return inlined


def _reachable(schema: JSONObject, by_ref: dict[str, JSONObject], seen: set[str]) -> set[str]:
    def visit(node: JSONObject) -> JSONObject:
        ref = node.get("$ref")
        if ref in by_ref and ref not in seen:
            seen.add(ref)
            visit(by_ref[ref])
        return map_children(node, visit)

    visit(schema)
    return seen


def drop_optional_nulls(schema: JSONObject) -> JSONObject:
    """Show `x: T | None = None` as a T that may be left out. Some hosts cannot read a union with null."""
    schema = map_children(schema, drop_optional_nulls)
    for name, member in schema.get("properties", {}).items():
        if name in schema.get("required", ()) or not isinstance(member, dict) or member.get("default", ...) is not None:
            continue  # leaving it out is not the same as null
        del member["default"]
        if _NULL in member.get("anyOf", ()):
            others = [option for option in member.pop("anyOf") if option != _NULL]
            schema["properties"][name] = (others[0] if len(others) == 1 else {"anyOf": others}) | member
    return schema


def alternatives(schema: object, root: JSONObject) -> list[JSONObject]:
    """The members of a union, with references followed. Any other schema is its own one alternative."""
    found: list[JSONObject] = []
    pending, followed = [schema], set[str]()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict):
            found.append({})
        elif reference := node.get("$ref"):
            if reference not in followed:  # a handwritten schema may go round in a circle
                followed.add(reference)
                pending.append(_target(reference, root))
        elif (members := node.get("anyOf") or node.get("oneOf")) and "type" not in node:
            pending += reversed(members)
        else:
            found.append(node)
    return found


def _target(reference: str, root: JSONObject) -> object:
    if not root:
        return None
    from duplex_mcp.protocol.jsonschema import referenced  # late: it is slow to import, and few schemas have a `$ref`

    return referenced(reference, root)


def types_of(schema: object, root: JSONObject) -> frozenset[str]:
    """The JSON types that a schema names. Empty if it allows any."""
    named: list[Any] = [option.get("type") for option in alternatives(schema, root)]
    if None in named:
        return frozenset()
    return frozenset(name for entry in named for name in (entry if isinstance(entry, list) else [entry]))


_BOUNDS = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}


def output_checker(schema: JSONObject) -> Callable[[object], object]:
    """A quick check against a generated schema. It raises pydantic's ValidationError for data that does not fit.

    The schema becomes a pydantic-core validator, since `jsonschema` would cost more than the rest of the call. It
    covers types, choices, bounds, lengths, patterns, formats and required fields. Any other keyword is taken as met.
    """
    definitions = {f"#/$defs/{name}": definition for name, definition in schema.get("$defs", {}).items()}

    def translate(node: Any) -> CoreSchema:
        if not isinstance(node, dict):
            return core_schema.any_schema()
        if node.get("$ref") in definitions:
            return core_schema.definition_reference_schema(node["$ref"])
        if "anyOf" in node:
            options = [option for option in node["anyOf"] if option != {"type": "null"}] or node["anyOf"]
            union = core_schema.union_schema([*map(translate, options)], mode="left_to_right")
            return union if options == node["anyOf"] else core_schema.nullable_schema(union)
        if choices := node.get("enum") or ([node["const"]] if "const" in node else None):
            return core_schema.literal_schema(choices)
        return _typed(node, translate)

    shared: list[Any] = [{**translate(definition), "ref": ref} for ref, definition in definitions.items()]
    return SchemaValidator(core_schema.definitions_schema(translate(schema), shared)).validate_python


def _typed(node: JSONObject, translate: Callable[[Any], CoreSchema]) -> CoreSchema:
    bounds = {name: node[keyword] for keyword, name in _BOUNDS.items() if keyword in node}
    match node.get("type"):
        case "string":
            return _text(node)
        case "integer" if all(type(bound) is int for bound in bounds.values()):
            return core_schema.int_schema(strict=True, **bounds)
        case "integer" | "number":
            return core_schema.float_schema(strict=True, **bounds)
        case "boolean":
            return core_schema.bool_schema(strict=True)
        case "null":
            return core_schema.none_schema()
        case "array":
            return core_schema.list_schema(
                translate(node.get("items")),
                min_length=node.get("minItems"),
                max_length=node.get("maxItems"),
                fail_fast=True,
            )
        case "object" if "properties" in node:
            required = node.get("required", ())
            fields = {
                name: core_schema.typed_dict_field(translate(member), required=name in required)
                for name, member in node["properties"].items()
            }
            closed = node.get("additionalProperties") is False
            return core_schema.typed_dict_schema(fields, extra_behavior="forbid" if closed else "ignore")
        case "object":
            return core_schema.dict_schema(
                values_schema=translate(node.get("additionalProperties")),
                min_length=node.get("minProperties"),
                max_length=node.get("maxProperties"),
            )
    return core_schema.any_schema()


def _text(node: JSONObject) -> CoreSchema:
    text: Any = core_schema.str_schema(min_length=node.get("minLength"), max_length=node.get("maxLength"))
    if "pattern" in node:
        with suppress(SchemaError):  # a look-around, which pydantic's own engine lacks
            SchemaValidator(core_schema.str_schema(pattern=node["pattern"]))
            text["pattern"] = node["pattern"]
    if (name := node.get("format")) not in FORMAT_PATTERNS:
        return cast(CoreSchema, text)
    shape = core_schema.str_schema(pattern=f"^(?:{FORMAT_PATTERNS[name]})$")
    named = core_schema.custom_error_schema(shape, "format", custom_error_message=f"Input is not a {name!r}")
    return core_schema.chain_schema([text, named])


# Formats that some values of the Python type break, such as a fraction of a second, or "|" in a URL. The model is
# told in a description instead.
_LOOSE_FORMATS = {
    "duration": "An ISO 8601 duration",
    "email": "An email address",
    "ipv6": "An IPv6 address",
    "regex": "A regular expression",
    "uri": "A URL",
}
_ENCODED_FORMATS = ("password", "binary", "base64", "base64url")  # the text has another length than the value


@contextmanager
def json_types_only(subject: str) -> Iterator[None]:
    """Turn pydantic's refusal of a type into a TypeError. Its advice is left out: those settings do not apply here."""
    try:
        yield
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise TypeError(f"{subject} a type that JSON cannot carry: {error.message.partition('. ')[0]}") from None
    except SchemaError as error:
        raise TypeError(f"{subject} a constraint that pydantic cannot check: {error}") from None


def input_schema(adapter: TypeAdapter[Any], *, nullable: bool = False) -> JSONObject:
    """The schema of arguments. Unless `nullable`, an optional `T | None` is shown as a T that may be left out."""
    schema = acceptable_schema(inline(adapter.json_schema(schema_generator=_Generator)))
    schema.pop("title", None)
    return schema if nullable else drop_optional_nulls(schema)


def output_schema(adapter: TypeAdapter[Any], *, by_alias: bool = True) -> JSONObject:
    generated = adapter.json_schema(mode="serialization", by_alias=by_alias, schema_generator=_OutputGenerator)
    return acceptable_schema(_always_true(inline(generated)))


def foreign_output_schema(schema: JSONObject) -> JSONObject:
    """An output schema that another generator made, which does not tell naive times from aware ones."""

    def loosened(node: JSONObject) -> JSONObject:
        node = map_children(node, loosened)
        return _with_optional_offset(node, None) if node.get("format") in ("date-time", "time") else node

    return acceptable_schema(_always_true(loosened(schema)))


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title made from the field's name only costs tokens

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        encoding = self._config.config_dict.get("val_json_bytes" if self.mode == "validation" else "ser_json_bytes")
        if encoding in ("utf8", "hex"):
            return {"type": "string", **({"contentEncoding": "base16"} if encoding == "hex" else {})}
        return {"type": "string", "format": "base64", "contentEncoding": "base64"}

    def json_or_python_schema(self, schema: core_schema.JsonOrPythonSchema) -> JsonSchemaValue:
        """pydantic marks `SecretStr` as write-only, but not `Secret[T]`, which only its serializer gives away."""
        generated = super().json_or_python_schema(schema)
        serializer = getattr(schema.get("serialization", {}).get("function"), "__name__", None)
        is_secret = self.mode == "validation" and serializer == "_serialize_secret"
        return {**generated, "writeOnly": True} if is_secret else generated

    def encode_default(self, dft: Any) -> Any:
        try:
            exact = to_wire(dft)
        except ValueError as error:  # left out, or a model would send a secret's asterisks as its value
            raise PydanticSerializationError(str(error)) from None
        return exact if isinstance(dft, bytes | timedelta) else super().encode_default(dft)

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        generated = super().enum_schema(schema)
        return _without(generated, "enum") if issubclass(schema["cls"], Flag) else generated  # flags combine


class _OutputGenerator(_Generator):
    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        return _with_optional_offset(super().datetime_schema(schema), schema.get("tz_constraint"))

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonSchemaValue:
        return _with_optional_offset(super().time_schema(schema), schema.get("tz_constraint"))

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        return {"type": "string"}  # pydantic's pattern leaves out exponents, as in 1E+3

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        generated = super().default_schema(schema)
        if "default" in generated and not _fits(default := generated["default"], generated):
            # pydantic does not check a default, as in `name: str = None`, and it is sent like any other value.
            extra = {"type": "null"} if default is None else {"const": default}
            return {"anyOf": [_without(generated, "default"), extra], "default": default}
        return generated

    def ser_schema(self, schema: Any) -> JsonSchemaValue | None:
        generated = super().ser_schema(schema)
        module = getattr(schema.get("function"), "__module__", None) or ""
        if generated is None and schema["type"].startswith("function") and not module.startswith("pydantic"):
            # The user's serializer declares no type, so it may return anything. A model's is taken to keep its kind.
            return {"type": "object"} if _is_model_serializer(schema) else {}
        return generated


def _is_model_serializer(schema: Any) -> bool:
    code = getattr(schema["function"], "__code__", None)
    return not schema.get("is_field_serializer") and code is not None and code.co_varnames[:1] == ("self",)


def _with_optional_offset(generated: JsonSchemaValue, constraint: object) -> JsonSchemaValue:
    """`date-time` and `time` demand an offset, which a naive value lacks. Ajv's `iso-` formats do not."""
    if constraint in (None, "naive") and "format" in generated:
        generated["format"] = f"iso-{generated['format']}"
    return generated


def _fits(default: object, schema: JSONObject) -> bool:
    if default is None:
        return any(map(_allows_null, alternatives(schema, {})))
    try:
        output_checker(acceptable_schema(_always_true(schema)))(default)
    except ValidationError:
        return False
    return True


def _allows_null(option: JSONObject) -> bool:
    return option.get("type") == "null" or None in option.get("enum", ()) or option == {"default": None}


def _always_true(schema: JSONObject) -> JSONObject:
    """Leave out of an output schema what a valid value could still break once it is serialized."""
    schema = _without(map_children(schema, _always_true), "uniqueItems")  # distinct members can be written alike
    if schema.get("format") in _LOOSE_FORMATS:
        schema.setdefault("description", _LOOSE_FORMATS[schema.pop("format")])
    if schema.get("format") in _ENCODED_FORMATS:
        schema = _without(schema, "minLength", "maxLength")
    if re.search(r"\\[wWdDsSbB]", schema.get("pattern", "")):
        del schema["pattern"]  # these classes hold other characters in JavaScript
    if not float(schema.get("multipleOf", 1)).is_integer():
        del schema["multipleOf"]  # in floating point, 0.3 is no multiple of 0.1
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")  # a discriminator may choose between members that look alike
    if "propertyNames" in schema and not all(map(_is_text, alternatives(schema["propertyNames"], {}))):
        del schema["propertyNames"]  # a key is always sent as text
    return schema


def _is_text(option: JSONObject) -> bool:
    values = [*option.get("enum", ()), option.get("const", "")]
    return option.get("type", "string") == "string" and all(isinstance(value, str) for value in values)


def acceptable_schema(schema: JSONObject) -> JSONObject:
    """Change what would make a host refuse the whole schema. Values are still checked against the type itself."""
    schema = map_children(schema, acceptable_schema)
    if schema.get("type") == "array" and not isinstance(schema.get("items"), dict):
        members = schema.get("prefixItems", [])
        distinct = [member for index, member in enumerate(members) if member not in members[:index]]
        is_closed = members and schema.get("maxItems") == len(members)
        schema["items"] = {} if not is_closed else distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    schema = with_portable_patterns(schema)
    if isinstance(keys := schema.get("propertyNames"), dict) and "enum" in keys and not _is_text(keys):
        schema["propertyNames"] = {"enum": [*map(key_text, keys["enum"])]}  # a key is always text
    return _without(schema, *(key for key, value in schema.items() if _is_non_finite(value)))


def with_portable_patterns(schema: JSONObject) -> JSONObject:
    """One schema, without its subschemas, with each pattern rewritten for JavaScript or else left out."""
    if "pattern" in schema:
        pattern = portable_pattern(schema["pattern"])
        schema = _without(schema, "pattern") if pattern is None else {**schema, "pattern": pattern}
    if "patternProperties" in schema:
        members = {portable_pattern(pattern): member for pattern, member in schema["patternProperties"].items()}
        if None in members:  # the keys that it matched must not count as additional ones
            return _without(schema, "patternProperties", "additionalProperties", "unevaluatedProperties")
        schema = {**schema, "patternProperties": members}
    return schema


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _without(schema: JSONObject, *keywords: str) -> JSONObject:
    return {key: value for key, value in schema.items() if key not in keywords}
