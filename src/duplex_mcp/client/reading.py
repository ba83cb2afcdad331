"""A server's data as a model, or an error that says what is wrong with it."""

from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp_types.base import Model

T = TypeVar("T")
M = TypeVar("M", bound=Model)


def read(parse: Callable[[object], T], data: object, what: str) -> T:
    try:
        return parse(data)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, problem["loc"]))
        raise MCPError(INVALID_PARAMS, f"The server sent an invalid {what}: {place:.200}: {problem['msg']}") from error


def read_result(model: type[M], answer: JSONObject, method: str) -> M:
    """Servers send null for an empty list, and leave `content` out beside `structuredContent`."""
    try:
        return model.from_wire(answer)
    except ValidationError as error:
        not_lists = [str(each["loc"][0]) for each in error.errors() if each["type"] == "list_type"]
    mended: JSONObject = answer | {key: [] for key in not_lists if answer.get(key) is None}
    if "structuredContent" in answer:
        mended.setdefault("content", [])
    return read(model.from_wire, mended, f"{method} result")
