"""What the user types: a command's arguments, and the answers to a server's questions."""

import asyncio
import difflib
import json
import math
import re
import webbrowser
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from duplex_mcp.cli.terminal import Terminal, failure
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.stubs.schemas import SchemaReader, choices_of, json_type, types_of
from duplex_mcp_types import ElicitRequestParams, ElicitRequestURLParams, ElicitResult
from duplex_mcp_types.json_data import parse_float

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)
_WORDS = {
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "object": "a JSON object",
    "array": "a JSON array",
}
_NUMBERS = ("integer", "number")
_MAX_DIGITS = 4000


class _InexactError(ValueError):
    """The text is valid JSON, but parsing it would lose part of it."""


def read_arguments(words: Sequence[str], tool: str, schema: JSONObject) -> JSONObject:
    """The arguments that `name=value` words stand for."""
    texts = _by_name(words, "Arguments")
    schemas = SchemaReader(schema)
    shape = schemas.shape(schema)
    if not shape.is_open and (unknown := [name for name in texts if name not in shape.properties]):
        raise failure(f"{tool} has no argument {unknown[0]!r}. {suggest(unknown[0], shape.properties)}")
    if missing := [name for name in shape.properties if name in shape.required and name not in texts]:
        raise failure(f"{tool} needs {' '.join(f'{name}=...' for name in missing)}")

    arguments = {}
    for name, given in texts.items():
        try:
            arguments[name] = _read_all(given, shape.properties.get(name, shape.others), schemas)
            json.dumps([name, arguments[name]], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise failure(f"{name} is not valid UTF-8") from None
        except ValueError as error:
            raise failure(f"{name} {error}") from None
    return arguments


def _by_name(words: Sequence[str], what: str) -> dict[str, list[str]]:
    texts: dict[str, list[str]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise failure(f"{what} are written name=value, not {word!r}")
        texts.setdefault(name, []).append(text)
    return texts


def suggest(name: str, known: Iterable[str]) -> str:
    known = list(known)
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"It has {', '.join(known):.500}." if known else "It has none."


def _read_all(texts: Sequence[str], schema: object, schemas: SchemaReader) -> Any:
    """A list is one JSON array, or its items with the name repeated."""
    options = schemas.alternatives(schema)
    items = [option.get("items") for option in options if "array" in types_of(option)]
    if len(texts) == 1:
        try:
            return read_value(texts[0], options)
        except ValueError:
            if not items or texts[0].lstrip().startswith("["):
                raise
    if not items:
        raise ValueError("is given twice, and is not a list")
    return [read_value(text, schemas.alternatives(items[0])) for text in texts]


def read_value(text: str, options: Sequence[JSONObject]) -> Any:
    """Parse the text as a value that fits one of these schemas. A string is the last resort, and is kept as typed."""
    choices = [choice for option in options for choice in choices_of(option) or ()]
    if text in choices:
        return text
    free = [option for option in options if choices_of(option) is None]
    kinds = {kind for option in free for kind in types_of(option)}
    takes_any = not options or any(not types_of(option) for option in free)

    readings, inexact = [], None
    readers: list[Callable[[str], object]] = [_json]
    if not takes_any and "string" not in kinds:  # then "007", ".5" and "yes" can mean nothing else
        readers += [int, _float if "number" in kinds else _whole, lambda text: _BOOLEANS[text.strip().lower()]]
    for read in readers:
        try:
            readings.append(read(text))
        except _InexactError as error:
            inexact = error
        except (ValueError, ArithmeticError, KeyError, RecursionError):
            pass
    if "string" in kinds:  # the version 1.10 is not the number 1.1
        readings = [value for value in readings if json_type(value) not in _NUMBERS or repr(value) == text]
    for value in readings:
        kind = json_type(value)
        is_choice = any(value == choice and kind == json_type(choice) for choice in choices)
        if is_choice or takes_any or kind in kinds - {"string"} or (kind == "integer" and "number" in kinds):
            return value
    if inexact and "string" not in kinds and (takes_any or kinds & {"object", "array"}):
        raise inexact
    if takes_any or "string" in kinds:
        return text
    expected = [_WORDS.get(kind, kind) for kind in sorted(kinds)] + [json.dumps(choice) for choice in choices]
    raise ValueError(f"must be {' or '.join(expected):.500}, not {text!r:.100}")


def _json(text: str) -> object:
    return json.loads(text, parse_float=_float, parse_constant=_float, object_pairs_hook=_object)


def _object(pairs: list[tuple[str, object]]) -> JSONObject:
    if len(members := dict(pairs)) < len(pairs):
        raise _InexactError("has an object that repeats a key")
    return members


def _float(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(text)
    spelling = str(Decimal(text))  # as JSON has it: ".5" is 0.5
    return parse_float(spelling if set(spelling) & set(".E") else f"{spelling}.0")


def _whole(text: str) -> int:
    number = Decimal(text)
    if not number.is_finite() or number.adjusted() > _MAX_DIGITS or number != number.to_integral_value():
        raise ValueError(text)
    return int(number)


DECLINE = "/decline"

_FORMATS = {
    "email": (r"[^@\s]+@[^@\s]+", "ada@example.com"),
    "uri": (r"[a-zA-Z][a-zA-Z0-9+.-]*:\S+", "https://example.com"),
    "date": (r"\d{4}-\d\d-\d\d", "2026-12-31"),
    "date-time": (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", "2026-12-31T18:30:00Z"),
}
"""The pattern of each format that a form may ask for, and an example."""


class _DeclinedError(Exception):
    pass


class UnansweredError(Exception):
    """The answers on the command line do not fit a question."""


class GivenAnswers:
    """The answers on the command line. Each is used once: a name that is repeated answers its questions in turn."""

    def __init__(self, words: Sequence[str], *, accepts: bool, defaulted: Sequence[str] = ()) -> None:
        self.accepts = accepts
        """Whether to accept a question for which no answer is needed."""
        self.is_scripted = bool(words or defaulted) or accepts
        self.defaulted = defaulted
        """The fields that are meant to take their defaults where they have no answer."""
        self._texts = _by_name(words, "Answers")
        self._names: list[str | None] = [word.partition("=")[0] for word in words]  # None once it is used
        self._last_used: dict[str, int] = {}
        self._spare: set[str] = set()
        """The names whose last answer went to a field that could have done without."""

    def unused(self) -> list[str]:
        return [name for name, texts in self._texts.items() if texts]

    def take(self, fields: JSONObject) -> JSONObject:
        """The values for those of a form's fields that have an answer."""
        values = {}
        for name, field in fields.items():
            if self._texts.get(name):
                text = self._texts[name].pop(0)
                self._last_used[name] = place = self._names.index(name)
                self._names[place] = None
                try:
                    text.encode()
                    values[name] = _read(text, field, _choices(field))
                except ValueError as error:
                    problem = "is not valid UTF-8" if isinstance(error, UnicodeError) else error
                    raise UnansweredError(f"The answer {name} {problem}") from None
                if field["type"] == "array" and "," not in text and self._texts[name]:
                    raise UnansweredError(
                        f"The answer {name} takes several choices with commas, as in {name}={text},... "
                        "If the next one is for a later question, end this one with a comma."
                    )
        return values

    def check_left_out(self, fields: JSONObject, answers: JSONObject, needed: Sequence[str]) -> None:
        """An answer under another name may be for a later question, or for a field that would now take its default."""
        left_out = [name for name in fields if name not in answers and name not in self.defaulted]
        if left_out and (strays := [name for name in self.unused() if name not in fields]):
            raise UnansweredError(
                f"The question was cancelled, as it has no field {strays[0]!r}, and no answer for "
                f"{', '.join(left_out)}. If {strays[0]} is for a later question, add "
                f"{' '.join(f'--default {name}' for name in left_out)}"
            )
        start = min((self._last_used[name] for name in answers), default=len(self._names))
        if late := [name for name in left_out if name in self._spare and self._last_used[name] > start]:
            raise UnansweredError(
                f"The question was cancelled, as the answer {late[0]} stands among its answers, but went to an earlier "
                f"question. Give {late[0]} for each question, in their order."
            )
        self._spare = self._spare.union(answers).difference(needed)


async def put_to_user(
    terminal: Terminal, asker: str, request: ElicitRequestParams, given: GivenAnswers
) -> ElicitResult:
    terminal.say((f"{asker} asks: ", "cyan"), (request.message, "bold"))
    if isinstance(request, ElicitRequestURLParams):
        terminal.say("  ", (" ".join(request.url.split()), "underline"))
    else:
        schema = request.requested_schema.to_wire()
        answers = given.take(fields := schema["properties"])
        defaults = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
        needed = [name for name in schema.get("required", ()) if name not in defaults]
        missing = [name for name in needed if name not in answers]
        if (answers or given.accepts or fields.keys() & given.defaulted) and not missing:
            given.check_left_out(fields, answers, needed)
            terminal.say((f"Answered from the command line{': ' if answers else '.'}{', '.join(answers)}", "dim"))
            return ElicitResult(action="accept", content=defaults | answers)
        if given.is_scripted and not terminal.can_ask:
            lacks = " ".join(f"--answer {name}=..." for name in missing) or "--yes, or an answer to one of its fields"
            raise UnansweredError(f"The question was cancelled, as it needs {lacks}")
    if not terminal.can_ask:
        terminal.say(("Declined, as there is no terminal to ask on.", "yellow"))
        return ElicitResult(action="decline")
    try:
        if isinstance(request, ElicitRequestURLParams):
            await _visit(terminal, request.url)
            return ElicitResult(action="accept")
        terminal.say((f"Type {DECLINE} to refuse, or press Ctrl+D to cancel.", "dim"))
        return ElicitResult(action="accept", content=await _fill_in(terminal, schema, answers))
    except _DeclinedError:
        return ElicitResult(action="decline")
    except EOFError:
        return ElicitResult(action="cancel")


async def _visit(terminal: Terminal, url: str) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or "\\" in parts.netloc or not url.isprintable():
        terminal.say(("Declined, as that is not a plain web address.", "yellow"))
        raise _DeclinedError
    host = parts.hostname.encode("ascii", "backslashreplace").decode()  # escaping reveals look-alike letters
    await _confirm(terminal, f"Open {host} in your browser?", default=False)
    if not await asyncio.to_thread(webbrowser.open, url):
        terminal.say("No browser was found: open the address yourself.")
    await _confirm(terminal, "Done there?", default=True)


async def _confirm(terminal: Terminal, question: str, *, default: bool) -> None:
    if not await _ask(terminal, question, {"type": "boolean", "default": default}, required=True):
        raise _DeclinedError


async def _fill_in(terminal: Terminal, schema: JSONObject, given: JSONObject) -> JSONObject:
    if not schema["properties"]:
        await _confirm(terminal, "Accept?", default=False)
    answers = {
        name: await _ask(terminal, field.get("title") or name, field, required=name in schema.get("required", ()))
        for name, field in schema["properties"].items()
        if name not in given
    }
    return given | {name: answer for name, answer in answers.items() if answer is not None}


async def _ask(terminal: Terminal, label: str, field: JSONObject, *, required: bool) -> Any:
    """Ask until the answer fits. None leaves the field out."""
    choices, default = _choices(field), field.get("default")
    if description := field.get("description"):
        terminal.say("  ", (description, "dim"))
    shown = _as_typed(default, choices)
    if_empty = f" [{shown}]" if shown else "" if required else " [skip]"
    while True:
        try:
            text = await terminal.ask("  ", (label, "bold"), (_hint(field, choices), "dim"), (if_empty, "cyan"), ": ")
            if text.strip() == DECLINE:
                raise _DeclinedError
            if not text.strip() and (default is not None or not required):
                return default
            return _read(text, field, choices)
        except ValueError as error:
            terminal.say("  ", (f"The answer {error}.", "red"))


def _choices(field: JSONObject) -> dict[str, str]:
    """The title of each value."""
    source = field.get("items") or field
    if titled := source.get("oneOf") or source.get("anyOf"):
        return {option["const"]: option.get("title") or option["const"] for option in titled}
    values = source.get("enum") or []
    return {value: value for value in values} | dict(zip(values, source.get("enumNames") or (), strict=False))


def _as_typed(value: object, choices: dict[str, str]) -> str:
    if isinstance(value, list):
        return ", ".join(_as_typed(item, choices) for item in value)
    if isinstance(value, bool):
        return "y" if value else "n"
    return "" if value is None else choices.get(str(value), str(value))


def _hint(field: JSONObject, choices: dict[str, str]) -> str:
    if choices:
        numbered = [f"{number}={choices[value]}" for number, value in _numbers(choices).items()]
        listed = ", ".join(numbered or choices.values())
        return f" ({listed}; several with commas)" if field["type"] == "array" else f" ({listed})"
    hint = {"boolean": "y/n", "string": field.get("format")}.get(field["type"], field["type"])
    return f" ({hint})" if hint else ""


def _read(text: str, field: JSONObject, choices: dict[str, str]) -> Any:
    if field["type"] == "array":
        words = [text] if text.strip() in choices else text.split(",")
        chosen = list(dict.fromkeys(_choose(word, choices) for word in words if word.strip()))
        _check_range(len(chosen), field.get("minItems"), field.get("maxItems"), " choices")
        return chosen
    if not text.strip():
        raise ValueError("is required")
    if choices:
        return _choose(text, choices)
    value = read_value(text, [field])
    if isinstance(value, str):
        _check_range(len(value), field.get("minLength"), field.get("maxLength"), " characters")
        if field.get("format") in _FORMATS:
            return _in_format(value.strip(), field["format"])
    else:
        _check_range(value, field.get("minimum"), field.get("maximum"), "")
    return value


def _numbers(choices: dict[str, str]) -> dict[str, str]:
    """The value that each number stands for. Among choices such as 5 and 10, an answer of 2 must not mean 10."""
    if any(text.strip().isdigit() for text in (*choices, *choices.values())):
        return {}
    return {str(number): value for number, value in enumerate(choices, 1)}


def _choose(word: str, choices: dict[str, str]) -> str:
    """By value, or else by title, or else by number."""
    if exact := [each for each in (word, word.strip()) if each in choices]:
        return exact[0]
    word = word.strip()
    fitting = [value for value, title in choices.items() if title == word] or [
        value for value, title in choices.items() if word.casefold() in (value.casefold(), title.casefold())
    ]
    if len(fitting) > 1:
        raise ValueError(f"could mean {' or '.join(fitting)}")
    if not fitting and word not in _numbers(choices):
        raise ValueError(f"must be one of {', '.join(choices.values())}")
    return fitting[0] if fitting else _numbers(choices)[word]


def _in_format(text: str, format: str) -> str:
    pattern, example = _FORMATS[format]
    with suppress(ValueError):  # a day or an hour that does not exist
        if re.fullmatch(pattern, text) and (not format.startswith("date") or datetime.fromisoformat(text)):
            return text
    raise ValueError(f"must be a valid {format}, such as {example}")


def _check_range(amount: float, least: float | None, most: float | None, unit: str) -> None:
    if least is not None and amount < least:
        raise ValueError(f"must be at least {least}{unit}")
    if most is not None and amount > most:
        raise ValueError(f"must be at most {most}{unit}")
