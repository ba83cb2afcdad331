"""`--trace`: each message as one line for a person to read, without its secrets."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING

import click

from duplex_mcp import traffic
from duplex_mcp.host.logs import is_json, notice
from duplex_mcp.host.trace_secrets import MAX_SEARCHED, Secrets
from duplex_mcp.logs import escape_controls
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp_types import matrix
from duplex_mcp_types.method_names import SERVER_DISCOVER

if TYPE_CHECKING:
    from duplex_mcp.server.features.catalog import Catalog

MAX_STRING = 300
MAX_BATCH = 100
MAX_LINE = 2000

# The stateless era repeats these in every message, so they are shown in `server/discover` only.
_ROUTINE = (
    matrix.META_CLIENT_CAPABILITIES,
    matrix.META_CLIENT_INFO,
    matrix.META_LOG_LEVEL,
    matrix.META_PROTOCOL_VERSION,
    matrix.META_SERVER_INFO,
)


def start_tracing(write: Callable[[str], None] | None = None, *, catalogs: "Sequence[Catalog]" = ()) -> None:
    """Print every message of this process from now on: with `write`, or else on standard error."""
    tracer = traffic.observer = Tracer(write or _write, catalogs)
    tracer.note_settings(os.environ.items())
    make_record = logging.getLogRecordFactory()  # not a formatter, since the user's code may set up handlers of its own
    logging.setLogRecordFactory(lambda *args, **kwargs: tracer.without_secrets(make_record(*args, **kwargs)))


def _write(line: str) -> None:
    notice(click.unstyle(line) if is_json() else line, logger="duplex_mcp.trace")


class Tracer:
    def __init__(self, write: Callable[[str], None], catalogs: "Sequence[Catalog]" = ()) -> None:
        self._write = write
        self._catalogs = catalogs
        self._secrets = Secrets()

    def note_settings(self, settings: Iterable[tuple[str, str]]) -> None:
        self._secrets.note_settings(settings)

    def note_fields(self, names: Iterable[str]) -> None:
        self._secrets.note_fields(names)

    def _note_functions(self) -> None:
        """Learn which arguments of this process's own functions are secret, and again whenever those change.

        The messages do not tell: a client need not list a tool, and a prompt or a template is listed with no schema.
        """
        for catalog in self._catalogs:
            if self not in (memo := catalog.memo):
                with suppress(MCPError):  # a wrong definition, which the server reports
                    for registry in (each for server in catalog.tree for each in server.decorated.registries.values()):
                        for function in registry:
                            self._secrets.masked([{"inputSchema": function.schema}, function.entry])
                    for tool in catalog.functions("tool"):  # `include` may have renamed its arguments
                        self._secrets.masked(tool.entry)
                memo[self] = True

    def masked(self, text: str) -> str:
        return self._secrets.text(text)

    def without_secrets(self, record: logging.LogRecord) -> logging.LogRecord:
        """The log is printed beside the messages, and may repeat their secrets. Any other record stays as it is."""
        with suppress(Exception):  # arguments that do not fit the format, which the handler reports
            if (masked := self.masked(text := record.getMessage())) != text:
                record.msg, record.args = masked, ()
        if record.exc_info:
            text = logging.Formatter().formatException(record.exc_info)
            if (masked := self.masked(text)) != text:
                record.exc_info, record.exc_text = None, masked
        return record

    def message(self, peer: str, data: bytes, *, is_sent: bool) -> None:
        self._note_functions()
        place = f"{'to' if is_sent else 'from':>4} {escape_controls(peer):.40}"
        start = f"{click.style(f'{datetime.now():%H:%M:%S.%f}'[:-3], dim=True)} "
        start += click.style(place, fg="green" if is_sent else "cyan")
        try:
            try:
                parsed = json.loads(data, parse_float=Decimal)
                lines = [self._line(each) for each in (parsed[:MAX_BATCH] if isinstance(parsed, list) else [parsed])]
            except (ValueError, ArithmeticError, RecursionError):  # nothing says where its secrets are
                lines = [f"{len(data)} bytes that cannot be read as JSON"]
            for line in lines:
                self._write(f"{start}  {line}")
        except OSError:  # whoever read the trace has gone, which must not fail the call
            pass

    def _line(self, message: object) -> str:
        if not isinstance(message, dict):
            return "a value that is no JSON-RPC message"
        method = message.get("method")
        part = "params" if isinstance(method, str) else "error" if "error" in message else "result"
        body = message.get(part)
        if isinstance(body, dict) and isinstance(meta := body.get("_meta"), dict) and method != SERVER_DISCOVER:
            body["_meta"] = {key: value for key, value in meta.items() if key not in _ROUTINE}
            if not body["_meta"]:
                del body["_meta"]
        has_failed = part == "error" or (isinstance(body, dict) and body.get("isError") is True)
        words = [
            f"#{self._text(message['id']).strip(chr(34)):.60}" if "id" in message else "",
            click.style(
                escape_controls(f"{method if part == 'params' else part:.100}"),
                bold=True,
                fg="red" if has_failed else None,
            ),
            self._text(self._secrets.masked(body)) if body else "",
        ]
        return " ".join(filter(None, words))

    def _text(self, value: object) -> str:
        text = ""
        for piece in self._pieces(value):
            if len(text := text + piece) > MAX_LINE:
                break
        return _cut(text, MAX_LINE)

    def _pieces(self, value: object) -> Iterator[str]:
        """JSON, with the end of each long string left out."""
        if isinstance(value, dict | list):
            yield "{" if isinstance(value, dict) else "["
            for index, each in enumerate(value):
                yield ", " if index else ""
                yield from self._pieces(each)
                if isinstance(value, dict):
                    yield ": "
                    yield from self._pieces(value[each])
            yield "}" if isinstance(value, dict) else "]"
        elif isinstance(value, str):
            yield escape_controls(
                json.dumps(_cut(self._secrets.text(value[:MAX_SEARCHED]), MAX_STRING), ensure_ascii=False)
            )
        else:
            yield _cut(str(value) if isinstance(value, Decimal) else json.dumps(value), MAX_STRING)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}..."
