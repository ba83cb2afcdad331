"""A log record for each HTTP request. It has no query, header or body, where credentials and session ids are."""

import logging
import time
from typing import Any

from litestar.types import ASGIApp, Receive, Send

from duplex_mcp.protocol.jsonrpc import Notification, Request
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.parsing import Incoming
from duplex_mcp_types.method_names import PROMPTS_GET, TOOLS_CALL

ACCESS_ENTRY = "duplex_mcp.access_entry"  # a key of the ASGI scope. Its value is shared by any copies of the scope.
MAX_TEXT = 256

logger = logging.getLogger("duplex_mcp.access")


class AccessLog:
    """ASGI middleware that logs each HTTP request when it ends, to the logger `duplex_mcp.access` at the level INFO.

    Each record has its fields in `record.fields`, which `JSONFormatter` writes.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or ACCESS_ENTRY in scope:
            await self.app(scope, receive, send)
            return
        client, began = scope.get("client"), time.perf_counter()
        entry: dict[str, str | float | None] = {
            "client": client[0] if client else None,
            "method": scope["method"],
            "path": scope["path"],
            "status": None,
        }
        scope[ACCESS_ENTRY] = entry

        async def note_status(message: Any) -> None:
            if message["type"] == "http.response.start":
                entry["status"] = message["status"]
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        except Exception:
            entry["status"] = entry["status"] or 500
            raise
        finally:
            if scope.get("path_params"):  # one may be a secret, as in a link that was sent to a user
                entry["path"] = scope.get("path_template") or getattr(scope.get("route"), "path", entry["path"])
            entry["duration_ms"] = round((time.perf_counter() - began) * 1000, 1)
            fields = {key: value[:MAX_TEXT] if isinstance(value, str) else value for key, value in entry.items()}
            logger.info("%s", " ".join(map(_written, fields.items())), extra={"fields": fields})


def _written(field: tuple[str, object]) -> str:
    """A value is quoted if it could pass for more than one."""
    key, text = field[0], "-" if field[1] is None else str(field[1])
    is_plain = text.isprintable() and not any(character in text for character in " =\"'")
    return f"{key}={text if text and is_plain else repr(text)}"


def note_caller(scope: Any, caller: Caller) -> None:
    if caller.principal:
        scope[ACCESS_ENTRY]["user"] = str(caller.principal.subject)


def note_message(scope: Any, incoming: Incoming) -> None:
    if isinstance(incoming, Request | Notification):
        scope[ACCESS_ENTRY]["mcp_method"] = incoming.method
        if incoming.method in (TOOLS_CALL, PROMPTS_GET) and isinstance(name := incoming.params.get("name"), str):
            scope[ACCESS_ENTRY]["name"] = name
