"""The logging of a process that serves."""

import logging
import sys
from dataclasses import dataclass

import click

from duplex_mcp.logs import JSONFormatter, TextFormatter

LEVELS = ("debug", "info", "warning", "error")
FORMATS = ("text", "json")


@dataclass(frozen=True, kw_only=True, slots=True)
class LogOptions:
    """What the command was asked to log. With None, the choice is left to the user's code."""

    level: str | None = None
    format: str | None = None
    trace: bool = False

    def begin(self) -> None:
        """Set up what comes before the user's code has run, and all that the parent of workers needs."""
        if self.format == "json" and logging.lastResort:
            logging.lastResort.setFormatter(JSONFormatter())

    def apply(self) -> None:
        """Call it after the user's code has run, since `logging.basicConfig` in there does nothing after this."""
        root = logging.getLogger()
        for handler in list(root.handlers) if self.format else ():
            is_litestars = type(handler).__module__.startswith("litestar.") or handler.name == "queue_listener"
            if is_litestars or getattr(handler, "stream", None) in (sys.stderr, sys.stdout):
                root.removeHandler(handler)
        if self.format or not root.handlers:
            root.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(JSONFormatter() if self.format == "json" else TextFormatter())
        if self.level:
            root.setLevel(self.level.upper())
        logging.captureWarnings(self.format == "json")
        # It has records only if they were asked for, so the level of the others does not apply to it.
        logging.getLogger("duplex_mcp.access").setLevel(logging.INFO)
        if not (upstreams := logging.getLogger("duplex_mcp.upstream")).level:
            upstreams.setLevel((self.level or "info").upper())


def set_level(level: str | None) -> None:
    """With None, as without `--log-level`: warnings, and what the upstreams print."""
    logging.getLogger().setLevel((level or "warning").upper())
    logging.getLogger("duplex_mcp.upstream").setLevel((level or "info").upper())


def is_json() -> bool:
    return logging.lastResort is not None and isinstance(logging.lastResort.formatter, JSONFormatter)


def notice(text: str, *, logger: str = "duplex_mcp.host") -> None:
    """Tell whoever runs the command: in a plain line, or in a record where the log is JSON."""
    if is_json():
        text = JSONFormatter().format(logging.LogRecord(logger, logging.INFO, "", 0, text, None, None))
    click.echo(text, err=True)
