"""Elicitation forms: built at run time or from a pydantic model, as the protocol sends them, and their answers."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Generic, Literal, NotRequired, Self, TypeAlias, TypeVar, Unpack, get_args, get_origin

from pydantic import AfterValidator, AnyUrl, BaseModel, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict, is_typeddict

from duplex_mcp import traffic
from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.validation import FORMAT_PATTERNS, JSONValidator, describe_problems
from duplex_mcp.protocol.values import parse_json
from duplex_mcp.server.features.schemas import input_schema, json_types_only
from duplex_mcp.server.features.signature import for_pydantic
from duplex_mcp.server.session import given_options
from duplex_mcp_types import ElicitResult

T = TypeVar("T")

FormValues: TypeAlias = dict[str, str | int | float | bool | list[str]]
Format: TypeAlias = Literal["email", "uri", "date", "date-time"]


@dataclass(frozen=True, slots=True)
class Accepted(Generic[T]):
    """The user filled the form in."""

    content: T
    action: Literal["accept"] = "accept"


@dataclass(frozen=True, slots=True)
class Declined:
    """The user said no ("decline"), or closed the question without choosing ("cancel")."""

    action: Literal["decline", "cancel"]
    content: None = None


class FieldOptions(TypedDict, total=False):
    title: str
    description: str
    required: bool


class Form:
    """A form whose fields are known only at run time. A field is required unless it has a default.

    Each method returns the form, and also takes `title`, `description` and `required`. The `values` of a choice are a
    sequence, or a mapping from each value to its label.
    """

    def __init__(self) -> None:
        self._properties: JSONObject = {}
        self._types: dict[str, Any] = {}
        self._required: list[str] = []

    def string(
        self,
        name: str,
        *,
        default: str | None = None,
        min_length: int | None = None,
        max_length: int | None = None,
        format: Format | None = None,
        **options: Unpack[FieldOptions],
    ) -> Self:
        """Add a text field."""
        schema = {"type": "string", "minLength": min_length, "maxLength": max_length, "format": format}
        return self._add(
            name,
            Annotated[str, Field(min_length=min_length, max_length=max_length), _looks_like(format)],
            schema,
            default,
            options,
        )

    def number(
        self,
        name: str,
        *,
        default: float | None = None,
        minimum: float | None = None,
        maximum: float | None = None,
        integer: bool = False,
        **options: Unpack[FieldOptions],
    ) -> Self:
        """Add a number field. With `integer=True` it takes only whole numbers."""
        schema = {"type": "integer" if integer else "number", "minimum": minimum, "maximum": maximum}
        return self._add(
            name, Annotated[int if integer else float, Field(ge=minimum, le=maximum)], schema, default, options
        )

    def boolean(self, name: str, *, default: bool | None = None, **options: Unpack[FieldOptions]) -> Self:
        """Add a yes-or-no field."""
        return self._add(name, bool, {"type": "boolean"}, default, options)

    def choice(
        self,
        name: str,
        values: Sequence[str] | Mapping[str, str],
        *,
        default: str | None = None,
        **options: Unpack[FieldOptions],
    ) -> Self:
        """Add a field that takes one of `values`."""
        return self._add(name, _one_of(name, values), {"type": "string", **_enum(values, "oneOf")}, default, options)

    def choices(
        self,
        name: str,
        values: Sequence[str] | Mapping[str, str],
        *,
        default: Sequence[str] | None = None,
        min_items: int | None = None,
        max_items: int | None = None,
        **options: Unpack[FieldOptions],
    ) -> Self:
        """Add a field that takes several of `values`."""
        schema = {"type": "array", "items": _enum(values, "anyOf"), "minItems": min_items, "maxItems": max_items}
        several = Annotated[list[_one_of(name, values)], Field(min_length=min_items, max_length=max_items)]  # type: ignore[misc,valid-type]
        return self._add(name, several, schema, None if default is None else list(default), options)

    def _add(self, name: str, annotation: Any, schema: JSONObject, default: object, options: FieldOptions) -> Self:
        if name in self._properties:
            raise ValueError(f"The form already has a field {name!r}")
        options = given_options(options, FieldOptions)
        if default is not None:
            try:
                TypeAdapter(annotation).validate_python(default)
            except ValidationError as error:
                raise ValueError(
                    f"The default of form field {name!r} does not fit: {error.errors()[0]['msg']}"
                ) from None
        schema |= {"title": options.get("title"), "description": options.get("description"), "default": default}
        self._properties[name] = {key: value for key, value in schema.items() if value is not None}
        if options.get("required", default is None):
            self._required.append(name)
        else:
            annotation = NotRequired[annotation if default is None else Annotated[annotation, Field(default=default)]]
        self._types[name] = annotation
        return self


def _looks_like(format: Format | None) -> AfterValidator:
    """The answer stays the text that was given."""
    email = Annotated[str, Field(pattern=r"^[^@\s]+@[^@\s]+$")]
    types: dict[str | None, Any] = {None: str, "email": email, "uri": AnyUrl, "date": date, "date-time": datetime}
    if format not in types:
        raise ValueError(f"A form has no format {format!r}")

    def check(text: str) -> str:
        if format in ("date", "date-time") and not re.match(FORMAT_PATTERNS["date"], text):
            raise ValueError("Input should start with a date such as 2024-01-31")  # not seconds since 1970
        TypeAdapter(types[format]).validate_strings(text, strict=True)
        return text

    return AfterValidator(check)


def _one_of(name: str, values: Sequence[str] | Mapping[str, str]) -> Any:
    labels = values.values() if isinstance(values, Mapping) else ()
    if isinstance(values, str) or not values or not all(isinstance(value, str) for value in (*values, *labels)):
        raise ValueError(f"Form field {name!r} needs one or more strings to choose from")
    return Literal[tuple(values)]


def _enum(values: Sequence[str] | Mapping[str, str], titled_keyword: str) -> JSONObject:
    if isinstance(values, Mapping):
        return {titled_keyword: [{"const": value, "title": title} for value, title in values.items()]}
    return {"type": "string", "enum": list(values)}


class FormAnswer(ElicitResult):
    """Its content is left as it was parsed, with each number's digits, for the form to check."""

    content: dict[str, Any] | None = None


class FormSchema:
    def __init__(self, adapter: TypeAdapter[Any], properties: JSONObject, required: Sequence[str]) -> None:
        self._validator = JSONValidator(adapter, forbid_unknown_keys=True)
        self.schema: JSONObject = {"type": "object", "properties": properties, "required": list(required)}

    def read(self, content: JSONObject | None) -> Any:
        # Null is a field left blank, unless that would put a default in its place.
        given = {name: value for name, value in (content or {}).items() if value is not None or self._needs_value(name)}
        fields = self.schema["properties"]
        if fields.keys() <= (content or {}).keys():  # otherwise an unknown key may be a misspelt field, and is refused
            given = {name: value for name, value in given.items() if name in fields}
        try:
            return self._validator.validate(given)
        except ValidationError as error:
            raise MCPError(INVALID_PARAMS, f"The answer does not fit the form:\n{describe_problems(error)}") from None

    def _needs_value(self, name: str) -> bool:
        return name in self.schema["required"] or "default" in self.schema["properties"].get(name, ())


class _OneValue(FormSchema):
    """A form with the one field `value`, whose answer is that field's."""

    def read(self, content: JSONObject | None) -> Any:
        return super().read(content).get("value")


def form_schema(form: object) -> FormSchema:
    """For a `Form`, a class with fields, a type that one field can have, or the strings to choose from."""
    if isinstance(form, Form):
        return _from_form(FormSchema, form)
    if isinstance(form, list | tuple | Mapping):
        return _from_form(_OneValue, Form().choice("value", form))
    if isinstance(form, type):
        return _from_class(form)
    if get_origin(form) is None:
        raise TypeError(f"A form is a type, a pydantic model class, a list of choices or a Form, not {form!r:.100}")
    return _from_type(form)  # not cached, since Literals that differ only in their order are equal


def _from_form(kind: type[FormSchema], form: Form) -> FormSchema:
    answer = TypedDict("Answer", form._types)  # type: ignore[misc]
    return kind(TypeAdapter(answer), dict(form._properties), form._required)


@lru_cache(maxsize=256)
def _from_class(kind: type) -> FormSchema:
    if issubclass(kind, BaseModel) or is_dataclass(kind) or is_typeddict(kind):
        return _from_fields(FormSchema, for_pydantic(kind), lambda name: f"Field {name!r} of {kind.__name__}")
    return _from_type(kind)


def _from_type(annotation: Any) -> FormSchema:
    return _from_fields(_OneValue, TypedDict("Answer", {"value": annotation}), lambda _: repr(annotation))  # type: ignore[operator]


def _from_fields(kind: type[FormSchema], fields: Any, describe: Callable[[str], str]) -> FormSchema:
    with json_types_only("A form has"):
        adapter = TypeAdapter(fields)
        schema = input_schema(adapter)
    properties = {}
    for name, field in schema.get("properties", {}).items():
        properties[name] = _primitive(field)
        if properties[name] is None:
            raise TypeError(
                f"{describe(name)} cannot be asked in a form, which is flat: "
                "a field is a string, number or boolean, or one or several of a set of strings"
            )
    if traffic.observer:
        fields = schema.get("properties", {}).items()
        traffic.observer.note_fields(
            name for name, field in fields if any(each.get("writeOnly") for each in (field, *field.get("anyOf", ())))
        )
    return kind(adapter, properties, schema.get("required", ()))


_COMMON_KEYWORDS = ("type", "title", "description", "default")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "enum", "oneOf", "enumNames"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "boolean": (),
    "array": ("minItems", "maxItems"),
}


def _primitive(field: JSONObject) -> JSONObject | None:
    """The field in the protocol's small vocabulary, or None. What that cannot say is still checked in the answer."""
    if options := [option for option in field.get("anyOf", ()) if option.get("type") != "null"]:
        types = {option.get("type") for option in options}
        if len(options) == 1 or types in ({"integer", "number"}, {"number", "string"}):  # the last is a Decimal
            field = min(options, key=lambda option: option.get("type") != "number") | field
    if "const" in field:
        field = {**field, "enum": [field["const"]]}
    kind = field.get("type")
    if kind not in _KEYWORDS or ("enum" in field and kind in ("integer", "number")):
        return None
    if "contentEncoding" in field:  # a person's text would be read as base64
        return None
    primitive = {key: field[key] for key in (*_COMMON_KEYWORDS, *_KEYWORDS[kind]) if key in field}
    if kind == "string" and field.get("format") in get_args(Format):
        primitive["format"] = field["format"]
    elif kind in ("integer", "number"):
        step = 1 if kind == "integer" else 0
        if "exclusiveMinimum" in field:
            primitive["minimum"] = field["exclusiveMinimum"] + step
        if "exclusiveMaximum" in field:
            primitive["maximum"] = field["exclusiveMaximum"] - step
        if isinstance(primitive.get("default"), str):
            primitive["default"] = parse_json(format(Decimal(primitive["default"]), "f").encode())
    elif kind == "array":
        item = _primitive(field.get("items", {}))
        if item is None or "enum" not in item:
            return None
        primitive["items"] = {"type": "string", "enum": item["enum"]}
    return primitive
