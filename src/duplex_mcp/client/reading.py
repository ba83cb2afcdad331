"""A server's data as a model, or an error that says what is wrong with it."""

from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError

T = TypeVar("T")


def read(parse: Callable[[object], T], data: object, what: str) -> T:
    try:
        return parse(data)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, problem["loc"]))
        raise MCPError(INVALID_PARAMS, f"The server sent an invalid {what}: {place:.200}: {problem['msg']}") from error
