"""The audit log: a line of JSON for each call, refusal and confirmation. docs/audit.md describes the format."""

import hashlib
import logging
import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from weakref import WeakKeyDictionary, WeakSet

from duplex_mcp.extensions.audit.file import MAX_WAITING, LineFile
from duplex_mcp.extensions.audit.redaction import (
    MAX_SECRETS,
    MIN_SECRET_LENGTH,
    SchemaPlace,
    credentials_of,
    redacted_text,
)
from duplex_mcp.protocol import errors
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.extension import Extension
from duplex_mcp.server.runtime.call import Call, InnerChannel
from duplex_mcp.server.runtime.exchange import Exchange, Outcome
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types import tasks
from duplex_mcp_types.matrix import METHODS
from duplex_mcp_types.method_names import PROMPTS_GET, RESOURCES_READ, TOOLS_CALL

__all__ = ["Audit"]

logger = logging.getLogger("duplex_mcp")

VERSION = 1
MAX_NAME_LENGTH = 1000
MAX_ARGUMENT_BYTES = 64 * 1024
STRANGERS_PER_MINUTE = 600
"""The most lines for requests without a valid token. Anyone could otherwise fill the disk, and so stop all calls."""

_NAME_FIELDS = {TOOLS_CALL: "name", PROMPTS_GET: "name", RESOURCES_READ: "uri"}
_REASONS = {
    errors.FORBIDDEN: "forbidden",
    errors.LIMIT_EXCEEDED: "limit",
    errors.INVALID_PARAMS: "invalid",
    errors.HEADER_MISMATCH: "invalid",
    errors.METHOD_NOT_FOUND: "unknown",
}
_ANSWERS = {"accept": "accepted", "decline": "declined", "cancel": "cancelled"}


class Audit(Extension):
    """Writes a line of JSON for each call, refusal and confirmation. While it cannot, calls are refused.

    Args:
        path: The file to append to. Several workers may share it, and it may be rotated. With None, nothing is kept.
        arguments: Whether a line has the call's arguments. Credentials among them are masked.
    """

    identifier = "duplex-mcp/audit"
    settings = None

    def __init__(self, path: str | os.PathLike[str] | None, *, arguments: bool = False) -> None:
        self._recorders: dict[_Recorder, Services] = {}
        self.switch(path, arguments=arguments)

    def switch(self, path: str | os.PathLike[str] | None, *, arguments: bool = False) -> None:
        """Go on with other settings. While the server runs, call it on its event loop."""
        if not isinstance(arguments, bool):
            raise TypeError(f"arguments is True or False, not {arguments!r}")
        self._path, self._arguments = None if path is None else os.path.abspath(path), arguments
        for recorder, services in self._recorders.items():
            self._apply(recorder, services)

    def _apply(self, recorder: "_Recorder", services: Services) -> None:
        recorder.with_arguments = self._arguments
        recorder.use(self._path)
        others = [each for each in services.observers if each is not recorder]
        services.observers[:] = [*others, recorder] if self._path else others

    @asynccontextmanager
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        if len({each._path for each in services.extensions() if isinstance(each, Audit)}) > 1:
            raise ValueError("An included server has an Audit with another path: keep one, which records all calls")
        recorder = _Recorder()
        self._recorders[recorder] = services
        self._apply(recorder, services)
        try:
            yield
        finally:
            del self._recorders[recorder]
            recorder.use(None)


class _Recorder:
    """One worker's `Observer`."""

    def __init__(self) -> None:
        self.with_arguments = False
        self._file: LineFile | None = None
        self._recorded = WeakSet[MCPError]()
        self._inner_secrets = WeakKeyDictionary[Call, set[str]]()
        self._minute = self._strangers = self._skipped = 0

    def use(self, path: str | None) -> None:
        old = self._file
        if (old and old.path) == path:
            return
        self._file = new = LineFile(path) if path else None
        if old:
            old.close()
            if new:
                new.waiting = old.waiting
            else:  # the server's own log is the last place where they can be kept
                for line in old.waiting:
                    logger.error("Not written to the audit log: %s", line.decode(errors="replace").rstrip())
        if new:
            new.is_writable()  # creates it, or logs the cause now

    # What happens

    def began(self, call: Call, *, resumes: bool) -> None:
        exchange = call.exchange
        if resumes or not _is_call(exchange):
            call.on_outcome += (partial(self._note_lost_access, exchange),)
            return
        # The tool may change its arguments, so they are copied now.
        arguments = dump(_arguments_of(exchange)) if self.with_arguments else None
        call.on_outcome += (partial(self._ended, call, time.perf_counter(), arguments),)
        if self._file and not self._file.is_writable():
            call.refusal = "audit"
            raise _cannot_write()

    def _note_lost_access(self, exchange: Exchange, outcome: Outcome) -> None:
        if isinstance(outcome, MCPError) and outcome.code == errors.FORBIDDEN:
            self.refused(exchange, outcome)

    def _ended(self, call: Call, started: float, arguments: bytes | None, outcome: Outcome) -> None:
        is_paused = call.outermost.is_paused and outcome is None
        # A program's calls have a channel of their own, and are not made again in the next round.
        if is_paused and (type(call.channel) is InnerChannel if call.outer else call.first_began):
            return
        if isinstance(call.channel, InnerChannel) and call.channel.is_effect and not call.has_run:
            return  # an earlier round ran it, and its result came from the journal
        event, name, reason = ("paused", "waiting", None) if is_paused else _classified(call, outcome)
        seconds = time.time() - call.first_began if call.first_began else time.perf_counter() - started
        line = _line(event, call.exchange, call)
        line["outcome"], line["duration_ms"] = name, round(seconds * 1000, 3)
        if reason:
            line["reason"] = reason
        if isinstance(outcome, MCPError):
            line["code"] = outcome.code
        if arguments is not None:
            self._add_arguments(line, call, arguments)
        self._write(line, may_skip=event == "refusal")

    def confirmed(self, call: Call, action: str, seconds: float) -> None:
        call.lasting_id()  # which the call's own line then has too
        line = _line("confirmation", call.exchange, call)
        line["outcome"], line["duration_ms"] = _ANSWERS[action], round(seconds * 1000, 3)
        if self.with_arguments:
            self._add_arguments(line, call, dump(_arguments_of(call.exchange)))
        if self._file and not (self._write(line, may_skip=False) and self._file.is_writable()):
            call.refusal = "audit"
            raise _cannot_write()

    def refused(self, exchange: Exchange, error: MCPError) -> None:
        if _is_call(exchange) or error.code == errors.FORBIDDEN:
            self._recorded.add(error)
            line = _line("refusal", exchange, None)
            line |= {"outcome": "refused", "duration_ms": 0, "reason": _reason_for(error), "code": error.code}
            self._write(line, may_skip=True)

    def turned_away(self, status: int, error: MCPError | None, address: str | None, user: Principal | None) -> None:
        if error is not None and error in self._recorded:
            return
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._strangers = minute, 0
        self._strangers += user is None
        if user is None and self._strangers > STRANGERS_PER_MINUTE:
            self._skipped += 1
            return
        reason = "unauthenticated" if status == 401 else _reason_for(error) if error else "forbidden"
        line = {"version": VERSION, "time": _now(), "event": "refusal", **_who(user, address), "outcome": "refused"}
        self._write({**line, "duration_ms": 0, "reason": reason, "status": status}, may_skip=True)

    # Writing

    def _add_arguments(self, line: JSONObject, call: Call, encoded: bytes) -> None:
        """Only a tool's schema tells which arguments are secret, so those of one that was not found are left out."""
        if call.feature is None or call.exchange.method == RESOURCES_READ:
            return
        if len(encoded) > MAX_ARGUMENT_BYTES:
            line["arguments_bytes"] = len(encoded)
            return
        try:
            arguments, schema = load(encoded), call.feature.entry.get("inputSchema", {})
            place = SchemaPlace([schema], schema)
            found = {*place.secrets_in(arguments), *self._inner_secrets.get(call, ())}
            for translation in call.feature.translations(call.feature.mount.server):
                found.update(translation.fixed_texts)
            if call.outer:  # a program's text, say, holds the arguments of the calls that it makes
                self._inner_secrets.setdefault(call.outer, set()).update(found)
            secrets = [
                each for each in (*found, *credentials_of(call.exchange.caller)) if len(each) >= MIN_SECRET_LENGTH
            ]
            if len(secrets) <= MAX_SECRETS:
                line["arguments"] = place.redacted(arguments, sorted(secrets, key=len, reverse=True))
        except (MCPError, AttributeError, TypeError, RecursionError):  # an upstream's schema may be invalid
            pass
        if "arguments" not in line:
            line["arguments_bytes"] = len(encoded)

    def _write(self, line: JSONObject, *, may_skip: bool) -> bool:
        """The line of a call that has run is never dropped. While lines wait, no new call runs."""
        if self._file is None:
            return False
        if may_skip and len(self._file.waiting) >= MAX_WAITING:
            self._skipped += 1
            return False
        if self._skipped:
            line["skipped"], self._skipped = self._skipped, 0
        return self._file.append(dump(line) + b"\n")


def _cannot_write() -> MCPError:
    return MCPError(errors.UNAVAILABLE, "The server cannot write its audit log, so it refuses calls for now")


def _is_call(exchange: Exchange) -> bool:
    """Whether it runs a tool, a prompt, a resource or a custom method."""
    method = exchange.method
    return method in _NAME_FIELDS or not (method in METHODS or method in tasks.METHODS)


def _arguments_of(exchange: Exchange) -> object:
    if exchange.method in _NAME_FIELDS:
        return exchange.params.get("arguments") or {}
    return {name: value for name, value in exchange.params.items() if name != "_meta"}


def _classified(call: Call, outcome: Outcome) -> tuple[str, str, str | None]:
    """The event, the outcome and the reason of a call that has ended."""
    if outcome is None:
        return "call", "cancelled", None
    if not isinstance(outcome, MCPError) and not outcome.get("isError"):
        return "call", "ok", None
    if call.has_run or (call.first_began and call.refusal != "confirmation"):
        return "call", "error", call.refusal
    return "refusal", "refused", call.refusal or (_reason_for(outcome) if isinstance(outcome, MCPError) else "other")


def _reason_for(error: MCPError) -> str:
    if error.code == errors.FORBIDDEN and isinstance(error.data, dict) and "scopes" in error.data:
        return "scope"
    return _REASONS.get(error.code, "other")


def _line(event: str, exchange: Exchange, call: Call | None) -> JSONObject:
    caller, method = exchange.caller, exchange.method
    line = {"version": VERSION, "time": _now(), "event": event, **_who(caller.principal, caller.address)}
    if caller.owner and not caller.principal:  # a user of the application
        line["user"] = load(caller.owner.encode())[1]
    line["method"] = method[:MAX_NAME_LENGTH]
    if method == RESOURCES_READ or not (call and call.feature):
        params = exchange.params if isinstance(exchange.params, dict) else {}
        if isinstance(name := params.get(_NAME_FIELDS.get(method)), str):
            line["name"] = _as_asked(name, caller)
    elif method in _NAME_FIELDS:
        line["name"] = call.feature.name  # middleware may have chosen another than the request names
    if call:
        line["call"] = _digest(call.id) if call.id else f"{random.getrandbits(64):016x}"
        if call.outer:
            line["parent"] = _digest(call.outer.lasting_id())
    return line


def _as_asked(name: str, caller: Caller) -> str:
    """A name or a URI that the caller chose. A URI's query may hold anything, so it is left out."""
    return redacted_text(name[:MAX_NAME_LENGTH].partition("?")[0], [*credentials_of(caller)])


def _digest(call_id: str) -> str:
    """The id itself may be a durable call's handle, or the seed of idempotency keys."""
    return hashlib.sha256(f"audit:{call_id}".encode(errors="replace")).hexdigest()[:16]


def _who(principal: Principal | None, address: str | None) -> JSONObject:
    who: JSONObject = {"user": principal and principal.subject}
    if principal and principal.issuer:
        who["issuer"] = principal.issuer
    if principal and principal.client_id:
        who["client"] = principal.client_id
    if address:
        who["address"] = address
    return who


def _now() -> str:
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{_to_the_second(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=1)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
