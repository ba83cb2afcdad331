"""The floor over HTTP: Litestar's bare ASGI handler, one pydantic parse, and no MCP logic."""

from litestar import Litestar, asgi
from litestar.types import Receive, Scope, Send
from pydantic import BaseModel
from pydantic_core import to_json


class Params(BaseModel):
    arguments: dict[str, int] | None = None


class Message(BaseModel):
    id: int | None = None
    params: Params | None = None


def respond(body: bytes) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
    message = Message.model_validate_json(body or b"{}")
    if message.params is None:
        return 202, [], b""
    headers = [(b"content-type", b"application/json")]
    if arguments := message.params.arguments:
        total = arguments["a"] + arguments["b"]
        result = {"content": [{"type": "text", "text": str(total)}], "structuredContent": {"result": total}}
    else:
        result = {"protocolVersion": "2025-11-25"}
        headers.append((b"mcp-session-id", b"floor"))
    return 200, headers, to_json({"jsonrpc": "2.0", "id": message.id, "result": result})


@asgi("/mcp", copy_scope=False)
async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
    event = await receive()
    if scope["method"] == "GET":
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await receive()  # the disconnect
        return
    body = event.get("body", b"")
    while event.get("more_body"):
        event = await receive()
        body += event.get("body", b"")
    status, headers, reply = respond(body)
    headers.append((b"content-length", b"%d" % len(reply)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": reply})


def create_app():
    return Litestar([endpoint])
