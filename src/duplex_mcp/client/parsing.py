"""From a server's JSON to models, or to an error that names the server and says what is wrong."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import TracebackType
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from duplex_mcp.client.timing import logger
from duplex_mcp.protocol import jsonrpc
from duplex_mcp.protocol.errors import INVALID_PARAMS, LIMIT_EXCEEDED, PARSE_ERROR, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.validation import JSONValidator
from duplex_mcp.protocol.values import replace_surrogates, surrogate_in
from duplex_mcp_types import Implementation, matrix
from duplex_mcp_types.base import Model
from duplex_mcp_types.json_data import parse_float

MAX_NAME_LENGTH = 100

EDGE_BYTES = 1024
"""How much of each end of an unreadable message is searched."""

_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID = rb'"id"\s*:\s*"?(\d{1,18})'
_ID_FIRST = re.compile(rb"\{\s*(?:%b\s*,\s*)?%b\"?\s*,\s*\"(?:jsonrpc|result|error)\"" % (_VERSION, _ID))
_ID_LAST = re.compile(rb',\s*%b"?\s*(?:,\s*%b\s*)?\}\s*$' % (_ID, _VERSION))
_OUTCOME_FIRST = re.compile(rb'\{\s*(?:%b\s*,\s*)?"(?:result|error)"' % _VERSION)
_HAS_METHOD = re.compile(rb'\{(?:\s*"(?:jsonrpc|id)"\s*:[^,{]*,)*\s*"(?:method|params)"')

T = TypeVar("T")
M = TypeVar("M", bound=Model)

MAX_NAMED_ENTRIES = 10
"""How many of a list's invalid entries an error names."""
MAX_INVALID_ENTRIES = 10_000

_CATALOGS = frozenset({"tools", "prompts", "resources", "resourceTemplates", "skills"})
_PROSE = frozenset({"description", "title", "instructions", "message"})
_CACHE_HINTS = frozenset({"cacheScope", "ttlMs"})


class Upstream:
    """A server's short name. As a context manager, it sets `upstream` on each MCPError that leaves the block."""

    def __init__(self, name: str) -> None:
        self.name = name

    def rename(self, name: str) -> None:
        """Take the name that the server gives itself, cut to one short line."""
        self.name = "".join(filter(str.isprintable, name[:MAX_NAME_LENGTH])).strip() or self.name

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, MCPError) and error.upstream is None:
            error.upstream = self.name


class NotUTF8Error(MCPError):
    """JSON with bytes that are not UTF-8. `mended` has U+FFFD in their place."""

    def __init__(self, error: UnicodeDecodeError, mended: object) -> None:
        super().__init__(PARSE_ERROR, f"Byte {error.start} of the message is not UTF-8")
        self.mended = mended


def parse(data: bytes, on_mended: Callable[[bytes], None] | None = None) -> Any:
    """Parse JSON, also with the NaN and raw control characters that some encoders write.

    `on_mended` gets a message in which lone surrogates became U+FFFD.
    """
    try:
        return jsonrpc.load(data, on_mended)
    except MCPError as error:
        try:
            sent = _as_sent(data)
        except UnicodeDecodeError as undecodable:
            raise NotUTF8Error(undecodable, parse(data.decode(errors="replace").encode())) from None
        except (ValueError, RecursionError):
            raise error from None
    if (mended := replace_surrogates(sent)) is not sent and on_mended:
        on_mended(data)
    return mended


def _as_sent(data: bytes) -> Any:
    return json.loads(data.decode("utf-8-sig"), strict=False, parse_float=parse_float)


def changed_values(data: bytes, items: Sequence[Any]) -> list[MCPError | None]:
    """For each item of a message that `parse` mended, the error if a value has changed. Prose is not a value.

    An entry of a list that has changed is taken out of its item, so that it does not cost the whole list.
    """
    sent = _as_sent(data)
    problems = map(_changed_value, sent if type(sent) is list else [sent], items)
    return [MCPError(PARSE_ERROR, problem) if problem else None for problem in problems]


def _changed_value(sent: object, item: Any) -> str | None:
    match sent:
        case {"method": _, "params": params}:
            return surrogate_in(params, "params", except_in=_PROSE)
        case {"result": {"capabilities": _} | {"resultType": "input_required"} as result}:
            return surrogate_in(result, "result", except_in=_PROSE)
        case {"result": dict(result)} if lists := [key for key in _CATALOGS if type(result.get(key)) is list]:
            for key in lists:
                problems = [surrogate_in(each, f"{key}.{n}", except_in=_PROSE) for n, each in enumerate(result[key])]
                if problem := next(filter(None, problems), None):
                    logger.warning("The server's list has entries that are left out: %s", problem)
                kept = zip(item["result"][key], problems, strict=True)
                item["result"][key] = [each for each, problem in kept if not problem]
            return surrogate_in({**result, **dict.fromkeys(lists)}, "result")
        case {"result": result}:
            return surrogate_in(result, "result")
    return None


def may_be_an_answer(data: bytes) -> bool:
    """Whether unreadable bytes begin as a JSON object, and not as a request or a notification."""
    head = data[:EDGE_BYTES].lstrip()
    return head.startswith(b"{") and not _HAS_METHOD.match(head)


def id_in_unreadable(data: bytes) -> int | None:
    """The id of a response, where it stands before or after the result. An id inside the result does not count."""
    start = data.find(b"{")
    head = data[start : start + EDGE_BYTES]
    if start < 0 or _HAS_METHOD.match(head):
        return None
    found = _ID_FIRST.match(head) or (_OUTCOME_FIRST.match(head) and _ID_LAST.search(data[-EDGE_BYTES:]))
    return int(found[1]) if found else None


def starts_with_outcome(data: bytes) -> bool:
    """Whether unreadable bytes begin with a result or an error, so that the id may have been cut off."""
    return bool(_OUTCOME_FIRST.match(data[:EDGE_BYTES].lstrip()))


class RawResult(dict[str, Any]):
    """Tells `read_as` to leave a result as it came."""


class InvalidEntriesError(MCPError):
    """A list has entries that are not valid. `valid` is its page without them, and `data["result"]` is as it came."""

    def __init__(self, message: str, answer: JSONObject, valid: Model) -> None:
        super().__init__(INVALID_PARAMS, message, {"result": answer})
        self.valid = valid


def read(parse: Callable[[object], T], data: object, what: str, *, result: JSONObject | None = None) -> T:
    """`result` goes into the error's data, since the work that it reports has been done."""
    try:
        return parse(data)
    except ValidationError as error:
        kept = None if result is None else {"result": result}
        raise MCPError(INVALID_PARAMS, f"The server sent an invalid {what}: {_cause(error)}", kept) from error


def read_as(kind: type[T], answer: JSONObject, method: str) -> T:
    """A result as one of the protocol's models, as it came, or as any other type that pydantic knows."""
    if isinstance(kind, type) and issubclass(kind, Model):
        return cast(T, _read_result(kind, answer, method))
    if kind is RawResult:
        return cast(T, answer)
    own_fields = {key: value for key, value in answer.items() if key not in ("resultType", "_meta")}
    return read(JSONValidator(TypeAdapter(kind)).validate, own_fields, f"{method} result", result=answer)


def _read_result(model: type[M], answer: JSONObject, method: str) -> M:
    """A whole result, or an error. A cache hint that is invalid counts as none.

    Servers also send null for an empty list, and leave `content` out where there is none.
    """
    try:
        return model.from_wire(answer)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
    mended, faulty_lists = dict(answer), set[str]()
    for problem in problems:
        match problem["loc"]:
            case (str(key),) if problem["type"] == "list_type" and answer.get(key) is None:
                mended[key] = []
            case ("content",) if problem["type"] == "missing" and "toolResult" in answer:  # the first draft's shape
                value = answer["toolResult"]
                mended["content"] = [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]
            case ("content",) if problem["type"] == "missing" and _has_no_other_output(answer):
                mended["content"] = []
            case (str(key), *_) if key in _CACHE_HINTS or (key in ("_meta", "instructions") and not answer.get(key)):
                mended.pop(key, None)
            case ("_meta", matrix.META_SERVER_INFO, *_):  # read by `read_server_info`, when the connection opens
                mended["_meta"] = {key: each for key, each in answer["_meta"].items() if key != matrix.META_SERVER_INFO}
            case (str(key), int(), *_) if key in _CATALOGS:
                faulty_lists.add(key)
    faults: list[str] = []
    for key in faulty_lists:
        mended[key] = _valid_entries(_adapter_of(model, key), answer[key], method, faults)
    valid = read(model.from_wire, mended, f"{method} result", result=answer)
    if faults:
        named, more = "; ".join(faults[:MAX_NAMED_ENTRIES]), len(faults) - MAX_NAMED_ENTRIES
        message = f"The server's {method} result has invalid entries: {named}"
        raise InvalidEntriesError(f"{message}; and {more} more" if more > 0 else message, answer, valid)
    return valid


def read_valid_part(model: type[M], answer: JSONObject, method: str) -> M:
    """A list without its invalid entries, which are logged."""
    try:
        return _read_result(model, answer, method)
    except InvalidEntriesError as error:
        logger.warning("%s", error)
        return cast(M, error.valid)


def _has_no_other_output(answer: JSONObject) -> bool:
    """Whether a tool's result can be read as having no content, without losing output that has an unknown name."""
    return "structuredContent" in answer or answer.keys() <= {"_meta", "isError", "resultType"}


@lru_cache(maxsize=64)
def _adapter_of(model: type[Model], key: str) -> TypeAdapter[object]:
    """The validator of the field with this wire name."""
    [field] = [field for name, field in model.model_fields.items() if (field.alias or name) == key]
    return TypeAdapter(field.rebuild_annotation())


def _valid_entries(adapter: TypeAdapter[object], entries: list[object], method: str, faults: list[str]) -> list[object]:
    """Each entry is tried by itself, since a model's validation stops at the first that is invalid."""
    valid: list[object] = []
    for index, entry in enumerate(entries):
        try:
            adapter.validate_python([entry], by_alias=True, by_name=False)
            valid.append(entry)
        except ValidationError as error:
            if len(faults) == MAX_INVALID_ENTRIES:
                reason = f"The server's {method} result has more than {MAX_INVALID_ENTRIES} invalid entries"
                raise MCPError(LIMIT_EXCEEDED, reason) from None
            name = entry.get("name", index) if isinstance(entry, dict) else index
            faults.append(f"{name!r:.100} ({_cause(error, 1).removeprefix(': ')})")
    return valid


def _cause(error: ValidationError, depth: int = 0) -> str:
    """The first problem, with its place from `depth` down."""
    problem = error.errors(include_url=False, include_input=False)[0]
    return f"{'.'.join(map(str, problem['loc'][depth:])):.200}: {problem['msg']}"


def read_capabilities(declared: object) -> JSONObject:
    """The capabilities, with `{}` for the `true` that some servers write and for PHP's `[]`."""
    if not isinstance(declared, dict):
        return {}
    given = {name: settings for name, settings in declared.items() if settings is not None and settings is not False}
    return {name: {} if settings is True or settings == [] else settings for name, settings in given.items()}


def read_server_info(info: object) -> Implementation | None:
    """The server's name and version. Other fields are left out if any is invalid."""
    if not isinstance(info, dict) or not isinstance(info.get("name"), str):
        return None
    try:
        return Implementation.from_wire(info)
    except ValidationError:
        return Implementation(name=info["name"], version=str(info.get("version") or ""))
