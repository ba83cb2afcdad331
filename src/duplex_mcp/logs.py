"""Formats for logs in which nobody's text can pass for another record, or act on a terminal."""

import json
import logging
from datetime import UTC, datetime

__all__ = ["JSONFormatter", "TextFormatter"]


def escape_controls(text: str) -> str:
    """A peer's text with line breaks and a terminal's control characters spelled out."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class TextFormatter(logging.Formatter):
    """The time, level, logger and message. Further lines of a record, such as a traceback's, are indented."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(escape_controls, super().format(record).split("\n")))


class JSONFormatter(logging.Formatter):
    """One line of JSON for each record: `time`, `level`, `logger`, `pid`, `message` and any `exception`.

    A record that was logged with `extra={"fields": {...}}` has those keys too.
    """

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if exception := record.exc_text or (record.exc_info and self.formatException(record.exc_info)):
            entry["exception"] = exception
        if record.stack_info:
            entry["stack"] = record.stack_info
        if isinstance(fields := getattr(record, "fields", None), dict):
            entry |= {str(key): _plain(value) for key, value in fields.items() if key not in entry}
        return json.dumps(entry)


def _plain(value: object) -> object:
    """The value, or its text if JSON cannot hold it."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return str(value)
    return value
