"""Validation of a peer's JSON data with pydantic. It gives the value that was sent or refuses it, in bounded memory.

Left to itself, pydantic reads "20240131" as seconds since 1970, true as 1 and bytes as UTF-8. It rounds a long number
on its way to a Decimal, and drops a key that it does not know. It also records an error for every bad item, each with
a copy of the input. So validators are built from changed copies of its core schemas.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from enum import Enum
from typing import Any, Generic, TypeVar, cast

from pydantic import TypeAdapter, ValidationError
from pydantic_core import CoreSchema, PydanticCustomError, SchemaValidator, core_schema, to_json

from duplex_mcp.protocol.json_limits import load_embedded
from duplex_mcp.protocol.values import decode_base64, write_for_validation
from duplex_mcp_types.json_data import (
    MAPPINGS,
    ExactFloat,
    Schema,
    extra_keys,
    has_own_encoding,
    is_json_value,
    key_text,
    rewritten,
    to_wire,
    with_fields,
)

MAX_PROBLEMS = 20

# How pydantic names a union's member that `_choosing` has wrapped.
_WRAPPED = re.compile(r"tagged-union\[([\w-]+(?:\[[^]]*\])?)(?:,function-before\[_exact_\w+\(\), [\w-]+\])?\]")


def describe_problems(error: ValidationError) -> str:
    """One line for each problem. Values are left out: they may be huge, or secret."""
    problems = error.errors(include_url=False, include_input=False)
    lines = []
    for problem in problems[:MAX_PROBLEMS]:
        place = _WRAPPED.sub(r"\1", ".".join(f"{key!s:.200}" for key in problem["loc"] if key not in ("", " ")))
        lines.append(f"- {place:.200}{': ' if place else ''}{problem['msg']:.1000}")
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"- and {len(problems) - MAX_PROBLEMS} more")
    return "\n".join(lines)


# The JSON Schema formats that TypeScript hosts check, as patterns that both `regex` and pydantic can run.
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?)"
_URI_TEXT = r"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
_AFTER_SCHEME = rf"(//\[[0-9A-Fa-f:.]+\]|{_URI_TEXT})+(#{_URI_TEXT}*)?"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_MAILBOX = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"

FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt ]{_TIME}",
    "duration": r"P([0-9]+W|([0-9]+[YMD])+(T([0-9]+[HMS])+)?|T([0-9]+[HMS])+)",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@({_LABEL}\.)+{_LABEL}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*\.?",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_AFTER_SCHEME}",
    "uuid": r"(urn:uuid:)?[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}


_EXAMPLES = {"date": "2024-01-31", "datetime": "2024-01-31T09:30:00Z", "time": "09:30:00"}
_IS_NUMBER = re.compile(r"\s*[+-]?[\d_.]+([eE][+-]?\d+)?\s*").fullmatch
_HAS_CALENDAR_UNITS = re.compile(r"[+-]?P[^Tt]*[YM]", re.IGNORECASE).match
_NO_BOOLEAN = "Input should be a number, not a boolean"
_MAX_DIGITS = 4300  # Python's own limit for an int

# pydantic reads JSON text with floats of its own, so the digits are looked up by the float that they became.
_written: ContextVar[dict[float, float | None]] = ContextVar("duplex_mcp_written_numbers")

# The model whose `__init__` has asked for its fields to be validated.
_initializing: ContextVar[type | None] = ContextVar("duplex_mcp_initializing", default=None)


def _closed(node: Schema) -> Schema:
    """Refuse unknown keys, unless the class says what to do with them. A misspelt one would become a default."""
    kind = node["type"]
    if kind in ("model", "dataclass", "typed-dict") and "fields" in with_fields(node) and extra_keys(node) is None:
        with_fields(node)["extra_behavior"] = "forbid"
    return node


def _exact_times(node: Schema) -> Any:
    """Refuse a number for a point in time, and years or months for a duration."""
    if (kind := node["type"]) in _EXAMPLES:
        return _refusing(node, _is_number, f"Input should be an ISO 8601 {kind}, such as {_EXAMPLES[kind]}")
    if kind == "timedelta":
        message = "Input should be an ISO 8601 duration with no years or months, whose lengths vary, such as P30DT12H"
        return _refusing(
            node, lambda each: type(each) is bool or (type(each) is str and _HAS_CALENDAR_UNITS(each)), message
        )
    return node


def _distinct_keys(node: Schema) -> Any:
    """Refuse keys such as "1" and "01", of which a `dict[int, ...]` would keep one."""
    if node["type"] not in MAPPINGS or node.get("keys_schema", {"type": "any"})["type"] in ("str", "any"):
        return node
    return core_schema.no_info_wrap_validator_function(_with_every_key, _inner(node), ref=node.get("ref"))


def _exact_schema(schema: Schema, *, numbers: bool, keys: bool) -> Schema:
    """The schema for a peer's JSON.

    `numbers` adds checks that cost a call for each number, and must run inside `_written_numbers`. Only data with a
    boolean or an `ExactFloat` needs them. `keys` adds a check for keys that collide. That check passes on decoded
    data in place of JSON text, so it does not suit a schema for which `_needs_text` is true.
    """

    def change(node: Schema) -> Any:
        kind = node["type"]
        if kind == "float":
            node.setdefault("allow_inf_nan", False)
        if kind == "bytes":
            return _before(_from_base64, node | {"strict": False})
        if kind == "json":
            return core_schema.no_info_wrap_validator_function(_with_own_numbers, _inner(node), ref=node.get("ref"))
        if keys and kind in MAPPINGS:
            return _distinct_keys(node)
        return _exact_times(_exact_number(node) if numbers else node)

    changed: Schema = rewritten(schema, change, keep=functools.partial(has_own_encoding, "val_json_bytes"))
    return changed


@contextmanager
def _written_numbers(data: Any) -> Iterator[None]:
    """Let validators look up the digits of this data's numbers. Pass None for data with no `ExactFloat`."""
    numbers: dict[float, float | None] = {}
    pending = [data]
    while pending:
        if isinstance(part := pending.pop(), dict | list):
            pending += part.values() if isinstance(part, dict) else part
        elif isinstance(part, float):
            other = numbers.setdefault(part, part)
            if other is not None and _digits(other) != _digits(part):
                # 1.1 and 1.10 are one number. Two that differ past a float's digits cannot be told apart.
                numbers[part] = float(part) if Decimal(_digits(other)) == Decimal(_digits(part)) else None
                if numbers[part] is not None and Decimal(_digits(part)) != Decimal(repr(part)):
                    numbers[part] = part
    token = _written.set(numbers)
    try:
        yield
    finally:
        _written.reset(token)


def _exact_number(node: Schema) -> Any:
    kind = node["type"]
    if kind == "any":
        return core_schema.no_info_plain_validator_function(_with_digits, ref=node.get("ref"))
    if extra_keys(node) == "allow":
        with_fields(node).setdefault("extras_schema", core_schema.no_info_plain_validator_function(_with_digits))
    if kind in ("literal", "enum"):
        return _exact_choice(node)
    if kind not in ("int", "float", "decimal"):
        return node
    # A tagged union hands the input on as it came. A function would turn JSON into Python, which strict types refuse.
    choices = {"": _inner(node)}
    if kind != "float":
        choices[" "] = _before(_exact_int if kind == "int" else _exact_decimal, _inner(node))

    def choose(value: object) -> str | None:
        if type(value) is bool:
            return None
        return " " if kind != "float" and type(value) is float and not _is_plain(value) else ""

    return _choosing(choices, choose, _NO_BOOLEAN, node)


def _exact_choice(node: Schema) -> Any:
    """To Python true equals 1, so pydantic would take it for that choice."""
    values = [each.value if isinstance(each, Enum) else each for each in _choices_of(node)]
    if not any(isinstance(each, int | float | Decimal) and type(each) is not bool for each in values):
        return node
    booleans = [each for each in values if type(each) is bool]
    return _refusing(node, lambda value: type(value) is bool and value not in booleans, _NO_BOOLEAN)


def _digits(number: float) -> str:
    return number.text if isinstance(number, ExactFloat) else repr(number)


def _is_plain(number: float) -> bool:
    return type(_written.get().get(number, number)) is float


def _as_written(number: float) -> float:
    if (written := _written.get().get(number, number)) is None:
        raise PydanticCustomError("number_digits", "Input is too close to another number here: send it as a string")
    return written


def _exact_decimal(number: float) -> Decimal:
    return Decimal(_digits(_as_written(number)))


def _exact_int(number: float) -> int:
    exact = _exact_decimal(number)
    if exact.adjusted() >= _MAX_DIGITS or exact != exact.to_integral_value():
        raise PydanticCustomError("int_from_float", f"Input should be a whole number of at most {_MAX_DIGITS} digits")
    return int(exact)


def _with_digits(value: Any) -> Any:
    """An undeclared value, in which a number stays an `ExactFloat` only if the float is another number."""
    if type(value) is dict:
        return {key: _with_digits(each) for key, each in value.items()}
    if type(value) is list:
        return [_with_digits(each) for each in value]
    if type(value) is not float or _is_plain(value):
        return value
    if not math.isfinite(value):
        raise PydanticCustomError("finite_number", "Input should be a finite number")
    return value if _exact_decimal(value) == Decimal(repr(value)) else _as_written(value)


def _with_own_numbers(text: object, validate: Callable[[Any], Any]) -> Any:
    """For pydantic's `Json[...]`, whose numbers are inside a string."""
    with _written_numbers(load_embedded(text) if isinstance(text, str) else None):
        return validate(text)


def _from_base64(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        # Not bytes, so that `bytes | str` takes text as text.
        return bytearray(decode_base64(value))
    except ValueError:
        raise PydanticCustomError("bytes_invalid_encoding", "Input should be bytes in base64") from None


def _with_every_key(value: Any, validate: Callable[[Any], Any]) -> Any:
    checked = validate(value)
    if len(checked) < len(value):
        raise PydanticCustomError("inexact", "Input has two keys that mean the same")
    return checked


def _is_number(value: object) -> object:
    return _IS_NUMBER(value) if isinstance(value, str) else isinstance(value, int | float | Decimal)


def _refusing(node: Schema, is_refused: Callable[[Any], object], message: str) -> Any:
    return _choosing({"": _inner(node)}, lambda value: None if is_refused(value) else "", message, node)


def _choosing(choices: dict[str, Any], choose: Callable[[Any], str | None], message: str, node: Schema) -> Any:
    """A check that looks at the input without converting it: a tagged union, in which `choose` gives None to refuse.

    The tags are blank, so that `describe_problems` can leave them out of a problem's place.
    """
    return core_schema.tagged_union_schema(
        choices, choose, custom_error_type="inexact", custom_error_message=message, ref=node.get("ref")
    )


def _before(function: Callable[[Any], object], node: Schema) -> Any:
    return core_schema.no_info_before_validator_function(function, _inner(node), ref=node.get("ref"))


def _inner(node: Schema) -> Any:
    return {key: value for key, value in node.items() if key != "ref"}


_SCALARS = {"none", "bool", "int", "float", "str"}
_COLLECTIONS = {"list", "tuple", "set", "frozenset", "deque", "dict"}
# Types that validate decoded data exactly as they do JSON text.
_NATIVE = _SCALARS | {
    *("any", "literal", "list", "dict", "nullable", "default", "union", "tagged-union", "function-after"),
    *("typed-dict", "typed-dict-field", "model", "model-fields", "model-field", "definitions", "definition-ref"),
}
# These do too, unless a union weighs them against a native type.
_CONVERTED = {
    *("date", "time", "datetime", "timedelta", "uuid", "decimal", "enum", "tuple", "set", "frozenset"),
    *("dataclass", "dataclass-args", "dataclass-field"),
}


def _compiled(schema: Schema) -> SchemaValidator:
    # A model's prebuilt validator would be used in place of its rewritten schema.
    return SchemaValidator(cast(CoreSchema, schema), _use_prebuilt=False)


def _validator_of(schema: Schema, rewrite: Callable[[Schema], Schema]) -> SchemaValidator:
    """A validator for the rewritten schema, in which a model's own `__init__` follows the rewritten rules too."""

    def change(node: Schema) -> Any:
        if not node.get("custom_init"):
            return node
        construct = _Constructor(node["cls"], rewrite).construct
        return core_schema.no_info_wrap_validator_function(construct, _inner(node), ref=node.get("ref"))

    return _compiled(rewritten(rewrite(schema), change))


class _Constructor:
    """Makes a model that has its own `__init__`.

    That method ends in `BaseModel.__init__`, which validates with `self.__pydantic_validator__`, by pydantic's own
    rules. So this object takes that attribute's place on the new instance, for that one call.
    """

    def __init__(self, cls: Any, rewrite: Callable[[Schema], Schema]) -> None:
        self._cls = cls
        self._rewrite = rewrite

    def construct(self, value: Any, validate: Callable[[Any], Any]) -> Any:
        if _initializing.get() is self._cls:  # we come from `validate_python` below: `__init__` is running already
            _initializing.set(None)
            return validate(value)
        if not isinstance(value, dict):
            return validate(value)
        instance = self._cls.__new__(self._cls, **value)
        vars(instance)["__pydantic_validator__"] = self
        try:
            instance.__init__(**value)
        finally:
            vars(instance).pop("__pydantic_validator__", None)
        return instance

    def validate_python(self, data: Any, *, self_instance: object, **options: Any) -> Any:
        del vars(self_instance)["__pydantic_validator__"]
        token = _initializing.set(self._cls)
        try:
            return self._validator.validate_python(data, self_instance=self_instance, **options)
        finally:
            _initializing.reset(token)

    @functools.cached_property
    def _validator(self) -> SchemaValidator:
        return _validator_of(dict(self._cls.__pydantic_core_schema__), self._rewrite)


def result_validator(schema: Schema) -> SchemaValidator:
    """For a function's return value. It refuses one that its declared type would change."""

    def change(node: Schema) -> Any:
        return _distinct_keys(_exact_times(_closed(_json_value_digits(node))))

    return _validator_of(schema, lambda each: rewritten(each, change))


def _json_value_digits(node: Schema) -> Schema:
    """Let pydantic's `JsonValue` pass a float on as it is, since it may be an `ExactFloat`."""
    if is_json_value(node):
        node["choices"]["float"] = core_schema.any_schema()
    return node


def _with_json_choices(schema: Schema) -> Schema | None:
    """A copy in which each enum and Literal takes its choices as JSON writes them. None if they all do already.

    pydantic shows a date, a tuple or an enum's member by its JSON form, and then takes only the value itself. Nor does
    it read the choice 1 in the key "1".
    """
    nodes = _nodes_of(schema)
    by_ref = {node["ref"]: node for node in nodes if "ref" in node}

    def unreadable(node: Schema) -> list[object]:
        if node["type"] == "dict":
            keys = node.get("keys_schema", {})
            keys = by_ref.get(keys.get("schema_ref")) or keys
            return [each for each in _choices_of(keys) if not isinstance(each, str)]
        values = [(each, each.value if node["type"] == "enum" else each) for each in _choices_of(node)]
        return [each for each, value in values if not isinstance(value, str | int | float | None)]

    def change(node: Schema) -> Any:
        if not (choices := unreadable(node)):
            return node
        if node["type"] == "dict":
            by_key = {to_json(key_text(each)): each for each in choices}
            return node | {"keys_schema": _taking(by_key, node["keys_schema"])}
        return _taking({to_json(each, serialize_unknown=True): each for each in choices}, node)

    changed: Schema | None = rewritten(schema, change) if any(map(unreadable, nodes)) else None
    return changed


def _choices_of(node: Schema) -> list[Any]:
    return list(node.get("members") or node.get("expected") or ())


def _taking(by_json: dict[bytes, object], node: Schema) -> Any:
    inner: Any = {key: value for key, value in node.items() if key != "ref"}
    return core_schema.no_info_before_validator_function(
        lambda value: by_json.get(to_json(value, serialize_unknown=True), value), inner, ref=node.get("ref")
    )


def _nodes_of(schema: Schema) -> list[Schema]:
    nodes: list[Schema] = []

    def collect(node: Schema) -> Schema:
        nodes.append(node)
        return node

    rewritten(schema, collect)
    return nodes


def _needs_text(schema: Schema) -> bool:
    """Whether validating decoded data could give another result than validating its JSON text."""
    nodes = _nodes_of(schema)
    types = {node["type"] for node in nodes}
    return not types <= (_NATIVE if "union" in types else _NATIVE | _CONVERTED) or any(
        (node.get("strict") and node["type"] not in _SCALARS)
        or node.get("keys_schema", {}).get("strict")
        or node.get("config", {}).get("strict")
        or node.get("function", {}).get("type") == "with-info"  # it can ask whether the input is JSON
        or _runs_user_code_first(node)
        for node in nodes
    )


def _failing_fast(node: Schema) -> Schema:
    """Stop at the first bad item of a collection."""
    return node | {"fail_fast": True} if node["type"] in _COLLECTIONS else node


def _for_decoded_data(node: Schema) -> Any:
    """Fail fast, and copy whatever passes unchecked, since a handler may change its arguments."""
    if node["type"] == "any":
        return core_schema.no_info_plain_validator_function(to_wire, ref=node.get("ref"))
    if extra_keys(node) == "allow":
        with_fields(node).setdefault("extras_schema", core_schema.no_info_plain_validator_function(to_wire))
    return _limiting_errors(node)


def _outline_only(node: Schema) -> Any:
    """Check the keys and JSON types, in lax mode. It runs none of the user's code, and refuses nothing valid."""
    kind = node["type"]
    if kind == "function-after":
        return core_schema.chain_schema([node["schema"]], ref=node.get("ref"))
    has_lost_fields = kind == "model" and node["schema"]["type"] != "model-fields" and not node.get("root_model")
    # An int is not checked here, since it may come as a float such as 1e22, and only the text shows that to be whole.
    if kind not in _NATIVE or kind == "int" or has_lost_fields or _runs_user_code_first(node):
        return core_schema.any_schema(ref=node.get("ref"))
    if kind == "default":
        return core_schema.with_default_schema(
            node["schema"], default=None, validate_default=False, on_error=node.get("on_error"), ref=node.get("ref")
        )
    return _limiting_errors({key: value for key, value in node.items() if key != "post_init"})


def _runs_user_code_first(node: Schema) -> bool:
    return bool(node.get("custom_init")) or callable(node.get("discriminator"))


def _limiting_errors(node: Schema) -> Any:
    if extra_keys(node) != "forbid":
        return _failing_fast(node)
    check = functools.partial(_refuse_many_keys, len(with_fields(node)["fields"]))
    inner: Any = {key: value for key, value in node.items() if key != "ref"}
    return core_schema.no_info_before_validator_function(check, inner, ref=node.get("ref"))


def _refuse_many_keys(fields: int, value: object) -> object:
    """Give one error for a flood of unknown keys, where pydantic would give one for each."""
    if isinstance(value, dict) and len(value) > fields + MAX_PROBLEMS:
        message = "Extra inputs are not permitted: {keys} keys were given, and only {fields} are known"
        raise PydanticCustomError("extra_forbidden", message, {"keys": len(value), "fields": fields})
    return value


T = TypeVar("T")

_SMALL_BYTES = 64 * 1024
_SMALL_VALUES = 250
# With only these, none of the user's validators runs.
_FLAT = _SCALARS | {"typed-dict", "typed-dict-field", "default", "nullable"}


class JSONValidator(Generic[T]):
    """Validates decoded JSON as pydantic does its text, so that a strict model takes a date from a string.

    In large data, it reports only the first bad item of each list or dict. The result shares no list or dict with
    the data.
    """

    def __init__(self, adapter: TypeAdapter[T], *, forbid_unknown_keys: bool = False) -> None:
        self._forbid_unknown_keys = forbid_unknown_keys
        self._adapter = adapter
        self._validators: dict[tuple[Callable[[Schema], Any], bool], SchemaValidator] = {}

    def validate(self, data: Any) -> T:
        checked: T
        if self._flat and type(data) is dict and len(data) <= _SMALL_VALUES:
            try:
                checked = self._flat.validate_python(data, strict=True)
                return checked
            except ValidationError:
                pass  # a value needs converting, or is invalid
        text, has_digits = write_for_validation(data)
        numbers = has_digits or self._has_embedded_json or text.find(b"true") >= 0 or text.find(b"false") >= 0
        is_small = len(text) <= _SMALL_BYTES and text.count(b",") <= _SMALL_VALUES
        if is_small and not numbers:
            checked = self._plain.validate_json(text)
            return checked
        with _written_numbers(data if has_digits else None):
            if is_small:
                checked = self._validator(dict, numbers).validate_json(text)
            elif has_digits or self._needs_text:
                self._outline.validate_python(data, strict=False)  # finds missing and unknown keys without a copy
                checked = self._validator(_failing_fast, numbers).validate_json(text)
            else:
                del text
                checked = self._validator(_for_decoded_data, numbers).validate_python(data)
        return checked

    def _prepared(self, schema: Schema) -> Schema:
        schema = rewritten(schema, _json_value_digits)
        schema = rewritten(schema, _closed) if self._forbid_unknown_keys else schema
        return _with_json_choices(schema) or schema

    @functools.cached_property
    def _schema(self) -> Schema:
        return self._prepared(dict(self._adapter.core_schema))

    @functools.cached_property
    def _flat(self) -> SchemaValidator | None:
        """For an object of scalars, as most tools take. If each has its declared type, there is nothing to convert."""
        nodes = _nodes_of(self._schema)
        is_flat = all(node["type"] in _FLAT and "on_error" not in node for node in nodes)
        is_flat &= sum(node["type"] == "typed-dict" for node in nodes) == 1 and extra_keys(self._schema) == "forbid"
        return _compiled(_exact_schema(self._schema, numbers=False, keys=False)) if is_flat else None

    @functools.cached_property
    def _needs_text(self) -> bool:
        return _needs_text(self._schema)

    @functools.cached_property
    def _has_embedded_json(self) -> bool:
        return any(node["type"] == "json" for node in _nodes_of(self._schema))

    @functools.cached_property
    def _plain(self) -> SchemaValidator:
        return self._validator(dict, False)

    @functools.cached_property
    def _outline(self) -> SchemaValidator:
        return _compiled(rewritten(self._schema, _outline_only))

    def _validator(self, change: Callable[[Schema], Any], numbers: bool) -> SchemaValidator:
        if (change, numbers) not in self._validators:

            def rewrite(schema: Schema) -> Schema:
                changed = rewritten(self._prepared(schema), change)
                return _exact_schema(changed, numbers=numbers, keys=not self._needs_text)

            self._validators[change, numbers] = _validator_of(dict(self._adapter.core_schema), rewrite)
        return self._validators[change, numbers]
