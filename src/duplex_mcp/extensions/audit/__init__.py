"""The audit log: a line of JSON for each call, refusal and confirmation. docs/audit.md describes the format."""

import hashlib
import logging
import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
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
from duplex_mcp.extensions.audit.running import RunningCalls
from duplex_mcp.protocol import errors
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp.protocol.principal import Principal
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
MAX_KNOWN_NAMES = 20_000
MAX_ARGUMENT_BYTES = 64 * 1024
STRANGERS_PER_MINUTE = 600
"""The most lines for requests without a valid token. Anyone could otherwise fill the disk, and so stop all calls."""

# A line is put together from encoded parts, since encoding is much of what the log costs a call.
_START = b'{"version":%d,' % VERSION
_LINE = _START + b'"time":"%s","event":"%s"%s,"outcome":"%s","duration_ms":%.3f%s}\n'
_LINE_IF_KILLED = _START + b'"time":"%s","event":"%s"%s,"outcome":"unknown","duration_ms":0%s}\n'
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
        recorder = _Recorder(services.backend.name)
        self._recorders[recorder] = services
        self._apply(recorder, services)
        try:
            recorder.check_start()
            yield
        finally:
            del self._recorders[recorder]
            recorder.use(None)


@dataclass(slots=True)
class _Begun:
    """What is known of a call's line before the call ends."""

    call: Call
    time: bytes
    started: float
    name: str | None
    id: str | None
    about: bytes
    arguments: bytes | None
    shown: bytes = b""
    """The arguments as the line has them."""
    is_durable: bool = False
    """Whether another worker goes on with it after a kill, and writes its line."""

    def line_if_killed(self) -> bytes:
        return _LINE_IF_KILLED % (self.time, b"paused" if self.is_durable else b"call", self.about, self.shown)


class _Recorder:
    """One worker's `Observer`."""

    def __init__(self, server_name: str) -> None:
        self.with_arguments = False
        self._server_name = server_name
        self._file: LineFile | None = None
        self._running: RunningCalls | None = None
        self._begun: dict[Call, _Begun] = {}
        self._known_names: set[str] = set()
        """Features that run with no confirmation. A call of one begins with no id and no search for credentials."""
        self._recorded = WeakSet[MCPError]()
        self._inner_secrets = WeakKeyDictionary[Call, set[str]]()
        self._minute = self._strangers = self._skipped = 0

    def use(self, path: str | None) -> None:
        old = self._file
        if (old and old.path) == path:
            return
        self._file = new = LineFile(path) if path else None
        if new:
            self._running = self._running or RunningCalls(new, self._server_name)
            self._running.log = new
        elif old and self._running:
            if old.waiting:
                old.is_writable()  # a last try to write them
            self._running.close()
            self._running = None
        if old:
            old.close()
            if new:
                new.waiting = old.waiting
            else:  # the server's own log is the last place where they can be kept
                for line in old.waiting:
                    logger.error("Not written to the audit log: %s", line.decode(errors="replace").rstrip())
        if self._running:
            self._running.is_ready()  # creates the files, or logs the cause now

    def check_start(self) -> None:
        if self._running and self._running.problem:
            raise ValueError(self._running.problem)

    # What happens

    def began(self, call: Call, *, resumes: bool) -> None:
        exchange = call.exchange
        if resumes or not _is_call(exchange):
            call.on_outcome += (partial(self._note_lost_access, exchange),)
            return
        # The tool may change its arguments, so they are copied now.
        arguments = dump(_arguments_of(exchange)) if self.with_arguments else None
        name = self._name_in(exchange)
        if name not in self._known_names:
            call.lasting_id()  # a durable call that is killed while it asks keeps this id in the next worker
        begun = _Begun(call, _now(), time.perf_counter(), name, call.id, _about(exchange, name, call), arguments)
        if call.id and not call.outer:
            begun.is_durable = call.channel.runs_again
        self._begun[call] = begun
        call.before_run += (partial(self._will_run, begun),)
        call.on_outcome += (partial(self._ended, begun),)
        if (running := self._running) and not (running.is_ready() and running.put(call, begun.line_if_killed())):
            raise _cannot_write(call)
        if call.outer and (outer := self._begun.get(call.outer)) and outer.id != call.outer.id:
            self._keep_current(outer)  # it has just got the id that this call's `parent` refers to

    def _will_run(self, begun: _Begun) -> None:
        if not self._keep_current(begun):
            raise _cannot_write(begun.call)

    def _keep_current(self, begun: _Begun) -> bool:
        """False if the call's line has changed, and cannot be kept."""
        if self._update(begun) and self._running:
            return self._running.put(begun.call, begun.line_if_killed())
        return True

    def _update(self, begun: _Begun) -> bool:
        """The feature, once found, tells its real name and its secret arguments. False if nothing has changed."""
        call, name = begun.call, _feature_name(begun.call)
        if name and not call.feature.confirm and len(self._known_names) < MAX_KNOWN_NAMES:
            self._known_names.add(name)
        name = name or begun.name
        if has_changed := name != begun.name or call.id != begun.id:
            begun.name, begun.id, begun.about = name, call.id, _about(call.exchange, name, call)
        if call.id and call.feature and not call.outer:
            was_durable, begun.is_durable = begun.is_durable, bool(call.feature.options.get("durable"))
            has_changed |= begun.is_durable != was_durable
        if begun.arguments is not None:
            begun.shown = _members(self._shown_arguments(call, begun.arguments))
        return has_changed or begun.arguments is not None

    def _note_lost_access(self, exchange: Exchange, outcome: Outcome) -> None:
        if isinstance(outcome, MCPError) and outcome.code == errors.FORBIDDEN:
            self.refused(exchange, outcome)

    def _ended(self, begun: _Begun, outcome: Outcome) -> None:
        del self._begun[begun.call]
        self._write_end(begun, outcome)
        if self._running:
            self._running.end(begun.call)

    def _write_end(self, begun: _Begun, outcome: Outcome) -> None:
        call = begun.call
        is_paused = call.outermost.is_paused and outcome is None
        # A program's calls have a channel of their own, and are not made again in the next round.
        if is_paused and (type(call.channel) is InnerChannel if call.outer else call.first_began):
            return
        if call.outer and isinstance(call.channel, InnerChannel) and call.channel.is_effect and not call.has_run:
            return  # an earlier round ran it, and its result came from the journal
        event, name, reason = ("paused", "waiting", None) if is_paused else _classified(call, outcome)
        seconds = time.time() - call.first_began if call.first_began else time.perf_counter() - begun.started
        if call.refusal == "audit":
            self._update(begun)
        elif not call.has_run or call.id != begun.id:
            self._keep_current(begun)  # recovery finds this line by the id in the call's record
        rest = _members({"reason": reason}) if reason else b""
        if isinstance(outcome, MCPError):
            rest += _members({"code": outcome.code})
        self._write(event, begun.about, name, seconds, rest + begun.shown)

    def confirmed(self, call: Call, action: str, seconds: float) -> None:
        call.lasting_id()  # which the call's own line then has too
        about = _about(call.exchange, _feature_name(call), call)
        shown = self._shown_arguments(call, dump(_arguments_of(call.exchange))) if self.with_arguments else {}
        is_written = self._write("confirmation", about, _ANSWERS[action], seconds, _members(shown))
        if self._file and not (is_written and self._file.is_writable()):
            raise _cannot_write(call)

    def refused(self, exchange: Exchange, error: MCPError) -> None:
        if _is_call(exchange) or error.code == errors.FORBIDDEN:
            self._recorded.add(error)
            rest = _members({"reason": _reason_for(error), "code": error.code})
            self._write("refusal", _about(exchange, self._name_in(exchange), None), "refused", 0, rest)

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
        self._write("refusal", _who(user, address), "refused", 0, _members({"reason": reason, "status": status}))

    # Writing

    def _name_in(self, exchange: Exchange) -> str | None:
        """The name or URI that the caller chose. A URI's query may hold anything, so it is left out."""
        name = exchange.params.get(_NAME_FIELDS.get(exchange.method)) if isinstance(exchange.params, dict) else None
        if not isinstance(name, str):
            return None
        if name in self._known_names:
            return name
        return redacted_text(name[:MAX_NAME_LENGTH].partition("?")[0], [*credentials_of(exchange.caller)])

    def _shown_arguments(self, call: Call, encoded: bytes) -> JSONObject:
        """Only a tool's schema tells which arguments are secret, so those of one that was not found are left out."""
        if call.feature is None or call.exchange.method == RESOURCES_READ:
            return {}
        if len(encoded) > MAX_ARGUMENT_BYTES:
            return {"arguments_bytes": len(encoded)}
        try:
            arguments, schema = load(encoded), call.feature.entry.get("inputSchema", {})
            place = SchemaPlace([schema], schema)
            found = {*place.secrets_in(arguments), *self._inner_secrets.get(call, ())}
            for translation in call.feature.translations(call.feature.mount.server):
                found.update(translation.fixed_texts)
            # A program's text, say, holds the arguments of the calls that it makes, so its line is made again.
            if call.outer and not found <= (known := self._inner_secrets.setdefault(call.outer, set())):
                known.update(found)
                if outer := self._begun.get(call.outer):
                    self._keep_current(outer)
            secrets = [
                each for each in (*found, *credentials_of(call.exchange.caller)) if len(each) >= MIN_SECRET_LENGTH
            ]
            if len(secrets) <= MAX_SECRETS:
                return {"arguments": place.redacted(arguments, sorted(secrets, key=len, reverse=True))}
        except (MCPError, AttributeError, TypeError, RecursionError):  # an upstream's schema may be invalid
            pass
        return {"arguments_bytes": len(encoded)}

    def _write(self, event: str, about: bytes, outcome: str, seconds: float, rest: bytes) -> bool:
        """The line of a call that has run is never dropped. While lines wait, no new call runs."""
        if self._file is None:
            return False
        if event == "refusal" and len(self._file.waiting) >= MAX_WAITING:
            self._skipped += 1
            return False
        if self._skipped:
            rest, self._skipped = rest + _members({"skipped": self._skipped}), 0
        return self._file.append(_LINE % (_now(), event.encode(), about, outcome.encode(), seconds * 1000, rest))


def _cannot_write(call: Call) -> MCPError:
    call.refusal = "audit"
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


def _members(fields: JSONObject) -> bytes:
    """Fields as a part of a line, each after a comma."""
    return b"," + dump(fields)[1:-1] if fields else b""


def _about(exchange: Exchange, name: str | None, call: Call | None) -> bytes:
    """The fields that say who asked for what."""
    caller = exchange.caller
    if caller.owner and not caller.principal:  # a user of the application
        about = _user_fields(load(caller.owner.encode())[1], None, None, caller.address)
    else:
        about = _who(caller.principal, caller.address)
    about += _request_fields(exchange.method[:MAX_NAME_LENGTH], name)
    if call:
        about += b',"call":"%s"' % (_digest(call.id) if call.id else b"%016x" % random.getrandbits(64))
        if call.outer:
            about += b',"parent":"%s"' % _digest(call.outer.lasting_id())
    return about


def _feature_name(call: Call) -> str | None:
    """Its tool or prompt, once that is found. Middleware may have chosen another than the request names."""
    return call.feature.name if call.feature and call.exchange.method in (TOOLS_CALL, PROMPTS_GET) else None


def _digest(call_id: str) -> bytes:
    """The id itself may be a durable call's handle, or the seed of idempotency keys."""
    return hashlib.sha256(f"audit:{call_id}".encode(errors="replace")).hexdigest()[:16].encode()


def _who(principal: Principal | None, address: str | None) -> bytes:
    if principal is None:
        return _user_fields(None, None, None, address)
    return _user_fields(principal.subject, principal.issuer, principal.client_id, address)


@lru_cache(maxsize=1024, typed=True)
def _user_fields(user: str | None, issuer: str | None, client: str | None, address: str | None) -> bytes:
    known = {"issuer": issuer, "client": client, "address": address}
    return _members({"user": user, **{field: value for field, value in known.items() if value}})


@lru_cache(maxsize=1024)
def _request_fields(method: str, name: str | None) -> bytes:
    return _members({"method": method} if name is None else {"method": method, "name": name})


def _now() -> bytes:
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return b"%s.%03dZ" % (_to_the_second(seconds), milliseconds)


@lru_cache(maxsize=1)
def _to_the_second(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)).encode()
