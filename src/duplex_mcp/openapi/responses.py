"""An API's response as a tool's result, and the redirects that are followed on the way to it."""

import asyncio
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from yarl import URL

from duplex_mcp.net import MAX_REDIRECTS, Request, RequestError, Response, ResponseTooLargeError, same_origin
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, load
from duplex_mcp.protocol.values import write_json
from duplex_mcp.server.features.results import Audio, Image, base64_text, text_block, to_block
from duplex_mcp_types import ToolAnnotations

if TYPE_CHECKING:
    from duplex_mcp.protocol.jsonschema import BoundedValidator

logger = logging.getLogger("duplex_mcp")

ERROR_CHARACTERS = 4000
# Even if they are declared: the first are the server's own login, and the rest describe only the transfer.
_UNSHOWN_HEADERS = frozenset(
    {"set-cookie", "authorization", "authentication-info"}
    | {"content-type", "content-length", "content-encoding", "transfer-encoding", "connection", "date", "server"}
)

METHOD_HINTS = {  # in the order of preference, for a handler of several methods
    "POST": None,
    "PUT": ToolAnnotations(idempotent_hint=True),
    "PATCH": None,
    "DELETE": ToolAnnotations(destructive_hint=True, idempotent_hint=True),
    "GET": ToolAnnotations(read_only_hint=True),
}

_TEXT_SUFFIXES = (
    "/json",
    "+json",
    "/xml",
    "+xml",
    "yaml",
    "ndjson",
    "jsonl",
    "json-seq",
    "javascript",
    "x-www-form-urlencoded",
)


def is_json(media_type: str) -> bool:
    return media_type.endswith(("/json", "+json"))


def is_text(media_type: str) -> bool:
    return media_type.startswith("text/") or media_type.endswith(_TEXT_SUFFIXES)


@dataclass(kw_only=True)
class Output:
    """What an operation or a route returns, and how that becomes a tool's result."""

    accept: str = "application/json, */*;q=0.5"
    headers: Collection[str] = ()
    """The response headers that it declares, in lower case."""
    schema: JSONObject | None = None
    wrapped: bool = False
    """Whether even a JSON object goes under "result". Older revisions want an object, so all else does."""

    @cached_property
    def _validator(self) -> "BoundedValidator":
        from duplex_mcp.protocol.jsonschema import BoundedValidator  # late: jsonschema is slow to import

        return BoundedValidator(self.schema or {}, formats=True)

    async def result(self, response: Response, *, uri: str) -> JSONObject:
        """A successful response as a tool's result. `uri` names the embedded resource, if the body becomes one."""
        location = None if response.body else response.headers.get("location")
        result = _body_result(response, uri, self.wrapped)
        if location:
            result["content"] = [text_block(f"{response.status_line}: {location}")]
        if lines := self.header_lines(response, without="location" if location else ""):
            result["content"].append(text_block(lines))
        if self.schema and (misfit := await self._misfit(result)):
            # Clients refuse a result that breaks its schema. They do not check an error, so nothing is lost in one.
            note = f"The request succeeded ({response.status_line}), so do not repeat it. But its response {misfit}"
            return {"content": [text_block(f"{note}\nThe response follows."), *result["content"]], "isError": True}
        return result

    def header_lines(self, response: Response, *, without: str = "") -> str:
        """The declared headers that the response has, and any that lead to more."""
        names = {*self.headers, "link", "location"} - _UNSHOWN_HEADERS - {without}
        lines = [f"{name.title()}: {value}" for name, value in response.headers.items() if name in names]
        return "\n".join(["Response headers:", *lines]) if lines else ""

    async def _misfit(self, result: JSONObject) -> str | None:
        if "structuredContent" not in result:
            return "is not the JSON that the API describes."
        problems = await self._validator.result_problems(result["structuredContent"])
        lines = [str(problem) for problem in problems if not problem.timed_out]
        return "\n".join(["is not as the API describes it:", *lines]) if lines else None


def server_failure(method: str, path: str, response: Response) -> str:
    """Log a 5xx, and give what the model may read of it. Its body may be a traceback, with the API's own secrets."""
    body = response.error_text[:ERROR_CHARACTERS]
    logger.warning("%s %r answered %s: %r", method, path, response.status_line, body)
    return "The server's log has the cause."


def _body_result(response: Response, uri: str, wrapped: bool) -> JSONObject:
    media_type = response.media_type
    if not response.body:
        return {"content": [text_block(response.status_line)]}
    if is_text(media_type):
        with suppress(UnicodeError):  # then it is not text, and goes as bytes
            return _text_result(response.body.decode(response.charset), media_type, wrapped)
    body = bytes(response.body)
    if media_type.startswith(("image/", "audio/")):
        return {"content": [to_block((Image if media_type.startswith("image/") else Audio)(body, media_type))]}
    resource = {"uri": uri, "mimeType": media_type or "application/octet-stream", "blob": base64_text(body)}
    return {"content": [{"type": "resource", "resource": resource}]}


def _text_result(text: str, media_type: str, wrapped: bool) -> JSONObject:
    if is_json(media_type):
        with suppress(MCPError):  # what is not JSON, such as NaN, is passed on as the text that it is
            data = load(text.encode(), _refuse_change)
            structured = {"result": data} if wrapped or not isinstance(data, dict) else data
            return {"content": [text_block(write_json(data).decode())], "structuredContent": structured}
    return {"content": [text_block(text)]}


def _refuse_change(body: bytes) -> None:
    raise ValueError("it holds a lone surrogate")


class Transport(Protocol):
    async def send(self, request: Request, size_limit: int) -> Response: ...


async def follow_redirects(
    transport: Transport, request: Request, allowed: Iterable[URL], size_limit: int, timeout: float
) -> tuple[URL, Response]:
    """Send a request, and return its last URL and response. That is a redirect if it leads where we may not follow."""
    try:
        async with asyncio.timeout(timeout):
            for _ in range(MAX_REDIRECTS + 1):
                response = await transport.send(request, size_limit)
                if (redirected := _redirected(request, response, allowed)) is None:
                    return request.url, response
                request = redirected
    except TimeoutError:
        raise RequestError(f"no whole response within the limit timeout ({timeout:g} s)") from None
    except ResponseTooLargeError:
        raise RequestError(f"the response is larger than the limit response_bytes ({size_limit})") from None
    raise RequestError(f"more than the limit of {MAX_REDIRECTS} redirects")


def _redirected(request: Request, response: Response, allowed: Iterable[URL]) -> Request | None:
    if response.location is None:
        return None
    try:
        url = request.url.join(URL(response.location, encoded=True)).with_user(None)
        is_same_origin = same_origin(url, request.url)
    except ValueError:
        return None
    is_read = request.method in ("GET", "HEAD")
    if response.status == 303 and not is_read:
        headers = {name: value for name, value in request.headers.items() if name != "content-type"}
        request, is_read = replace(request, method="GET", headers=headers, body=None), True
    if response.status in (301, 302) and not is_read:  # these do not say whether the request was carried out
        return None
    if is_same_origin:
        return replace(request, url=url)
    if is_read and is_under(url, allowed):
        return Request(request.method, url, {"accept": request.headers["accept"]}, reserve=request.reserve)
    return None


def is_under(url: URL, prefixes: Iterable[URL]) -> bool:
    """Whether the URL has the origin of a prefix, and a path that starts with all of its segments."""
    if ".." in url.path.replace("\\", "/").split("/"):  # it was percent-encoded, and the server may decode it
        return False
    return any(same_origin(url, each) and f"{url.path}/".startswith(f"{each.path.rstrip('/')}/") for each in prefixes)
