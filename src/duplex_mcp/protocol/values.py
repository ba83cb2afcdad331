"""Python values to JSON and back, with nothing changed on the way."""

import base64
import copy
import dataclasses
import json
import math
import operator
import re
from collections.abc import Container
from itertools import islice
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from duplex_mcp_types.json_data import (
    NUMBER_MARK,
    ExactFloat,
    NotJSONError,
    parse_float,
    path_to,
    reveals_secrets,
    to_wire,
)


def replace_surrogates(value: Any) -> Any:
    """A copy with U+FFFD for each lone surrogate in its text. A value that has none is returned itself."""
    try:
        return _replaced(value)
    except RecursionError:  # it holds itself, or is too deep for JSON anyway
        return value


def _replaced(value: Any) -> Any:
    if isinstance(value, str):
        text = value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return value if text == value else text
    if isinstance(value, PurePath):
        path = _replaced(str(value))
        return value if path == str(value) else type(value)(path)
    if isinstance(value, dict):
        entries = list(value.items())
        replaced = _replaced(entries)
        return value if replaced is entries else dict(replaced)
    if isinstance(value, list | tuple | set | frozenset):
        items = [_replaced(item) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", type(value))(items)
    if isinstance(value, BaseModel):
        fields = {**vars(value), **(value.model_extra or {})}
        changes = _changed(fields)
        return value.model_copy(update=changes) if changes else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changes = _changed({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        value = copy.copy(value) if changes else value
        for name, field in changes.items():
            object.__setattr__(value, name, field)  # it may be frozen
    return value


def _changed(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: new for name, old in fields.items() if (new := _replaced(old)) is not old}


_MARK_BYTES = NUMBER_MARK.encode()
_MARKED = re.compile(b'"%b([^"]+)"' % _MARK_BYTES)

# With these, a number that has a fraction or an exponent becomes ",.," or ",..,".
_PUNCTUATION = bytes.maketrans(b":[]}eE", b",,,,..")
_DIGITS_AND_SPACE = b"0123456789+- \t\r\n"
_HAS_FLOAT = re.compile(rb",\.\.?,").search
# Each number with a fraction or an exponent, but for short ones with no needless zero, which a float always keeps.
_DOUBTFUL_FLOATS = re.compile(
    rb"[:,\[]\s*(?!-?[0-9]{1,7}\.(?:[0-9]{0,6}[1-9]|0)[^0-9eE])(-?[0-9]+[.eE][-+0-9eE]+)"
).finditer
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(text: bytes | bytearray) -> Any:
    """JSON data in which no number has lost digits. Raises ValueError."""
    data = from_json(text, allow_inf_nan=False)
    if type(data) is not float and not _may_lose_digits(text):
        return data
    del data
    return json.loads(text.decode(), parse_float=parse_float)  # slower, but it shows each number's text


def _may_lose_digits(text: bytes | bytearray) -> bool:
    """Whether valid JSON has a number that a float would change. One inside a string may count too."""
    if not _HAS_FLOAT(text.translate(_PUNCTUATION, _DIGITS_AND_SPACE)):
        return False
    doubtful = _DOUBTFUL_FLOATS(text)
    try:
        while spellings := {found[1] for found in islice(doubtful, 1000)}:
            numbers = from_json(b"[%b]" % b",".join(spellings))
            if max(map(abs, numbers)) >= 2**53:
                return True
            # Most were written from floats, so writing those again, all at once, gives the same text.
            spellings.difference_update(to_json(numbers)[1:-1].split(b","))
            if any(type(parse_float(spelling.decode())) is ExactFloat for spelling in spellings):
                return True
    except ValueError:  # it only looked like a number
        return True
    return False


def write_json(data: Any) -> bytes:
    """JSON data as text, with all the digits of an `ExactFloat`. Raises ValueError for NaN or an infinity.

    A lone surrogate, which UTF-8 cannot hold, becomes U+FFFD.
    """
    try:
        text = to_json(data, context=NUMBER_MARK)
    except ValueError:
        text = to_json(replace_surrogates(data), context=NUMBER_MARK)
    if text.find(b"NaN") < 0 and text.find(b"Infinity") < 0:  # for bytes, `in` costs three times as much
        return text
    text = _MARKED.sub(rb"\1", text)
    if b"NaN" in text or b"Infinity" in text:
        refuse_non_finite(data)
    return text


def write_for_validation(data: Any) -> tuple[bytes, bool]:
    """JSON text for pydantic to read, and whether the data holds an `ExactFloat`, whose digits that would lose."""
    text = to_json(data, context=NUMBER_MARK)
    return (text, False) if text.find(_MARK_BYTES) < 0 else (_MARKED.sub(rb"\1", text), True)


def decode_base64(encoded: str) -> bytes:
    """Either alphabet, with or without padding and line breaks. Raises ValueError, also for words with spaces."""
    digits = "".join(map(str.strip, encoded.splitlines())).rstrip("=")
    return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)


def refuse_non_finite(data: Any) -> None:
    """Raise the error for the first NaN or infinity in a value, if it has one."""

    def is_non_finite(part: object) -> bool:
        return isinstance(part, float) and not math.isfinite(part) and type(part) is not ExactFloat

    if path_to(data, is_non_finite) is not None:
        to_wire(data)


def to_json_data(value: Any, place: str = "value", *, reveal_secrets: bool = False) -> Any:
    """Any value as JSON data, or a ValueError that names the cause and its place, such as "arguments.rows.3".

    Bytes become base64, a Decimal or a date its text, a tuple or set a list, and each key text. These are refused:
    NaN and infinities, keys that collide, a lone surrogate, fields that a subclass adds to a declared type, an
    unknown object, a circle, and a secret, unless `reveal_secrets` says that its value is to be sent.
    """
    token = reveals_secrets.set(reveal_secrets)
    try:
        data = to_wire(value)
        to_json(data)  # the quickest way to find a lone surrogate
    except NotJSONError as error:
        error.root = place
        raise
    except ValueError as cause:
        path = path_to(value, _has_surrogate)
        problem = f"could not be written as JSON: {cause}" if path is None else "holds text that is not valid Unicode"
        failure = NotJSONError(problem)
        failure.root, failure.path = place, path or []
        raise failure from cause
    finally:
        reveals_secrets.reset(token)
    return data


def surrogate_in(data: Any, place: str, *, except_in: Container[str] = ()) -> str | None:
    """What to say of the first lone surrogate in JSON data, if it has one. Texts under the keys `except_in` pass."""
    pending: list[tuple[Any, Any]] = [(data, None)]  # each with its path, as a linked list
    while pending:
        value, path = pending.pop()
        if _has_surrogate(value):
            steps = []
            while path:
                step, path = path
                steps.append(f".{step}")
            return f"{place}{''.join(reversed(steps)):.200} holds text that is not valid Unicode"
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        pending += [(each, (key, path)) for key, each in members if not (type(each) is str and key in except_in)][::-1]
    return None


def _has_surrogate(value: object) -> bool:
    texts = value if isinstance(value, dict) else [value]
    return any(isinstance(text, str) and _SURROGATE.search(text) for text in texts)
