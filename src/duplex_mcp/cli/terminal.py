"""The user's terminal. A server's text reaches it only through `harmless`, and never as markup."""

import asyncio
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from io import TextIOWrapper
from typing import cast

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from duplex_mcp.protocol.values import write_json

MAX_LINE_BYTES = 65536
_FULL_LINE_BYTES = 4096  # Linux drops what is typed past this, and keeps only the newline
PIPE_WIDTH = 200

# Control characters but tab and newline, the marks that reorder or break a line, and halves of surrogate pairs.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Escape the characters that a terminal would act on. The escapes are JSON's, so JSON keeps its meaning."""
    return _HARMFUL.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def styled(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


def failure(message: str) -> click.ClickException:
    return click.ClickException(" ".join(harmless(message).split()))


def is_piped() -> bool:
    return not sys.stdout.isatty()


def print_text(text: str) -> None:
    """A line for a person to read."""
    click.echo(harmless(text).encode(), nl=not text.endswith("\n"))


def print_exact(text: str) -> None:
    """A server's text. A pipe or a file gets exactly that, with no newline added."""
    if is_piped():
        click.echo(exact_bytes(text), nl=False)
    elif text:
        print_text(text)


def exact_bytes(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise failure("The text has half of a surrogate pair, which UTF-8 cannot hold: use --json") from None


def print_json(data: object) -> None:
    print_text(msgspec.json.format(write_json(data)).decode())


def output_console() -> Console:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_table(console: Console, headings: Sequence[str], rows: Sequence[Sequence[Text]]) -> None:
    """The names in the first column stay whole, so that they can be copied, unless they would crowd out the rest."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    table.columns[0].no_wrap = all(row[0].cell_len <= console.width * 0.6 for row in rows)
    for row in rows:
        table.add_row(*row)
    console.print(table)


@contextmanager
def stdout_set_aside() -> Iterator[None]:
    """A browser that is opened in this block prints to standard error, and not into the result."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


class Terminal:
    """Standard error, for all that is not the result, and standard input, for answers."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self.can_ask = os.isatty(0) and os.isatty(2)
        self._typing: Future[bytes] | None = None
        logging.basicConfig(handlers=[_LogHandler(self)], format="%(message)s")

    def say(self, *parts: str | tuple[str, str], end: str = "\n") -> None:
        """Each part is a text, or a text and its style."""
        texts = (styled(part) if isinstance(part, str) else styled(*part) for part in parts)
        self.console.print(Text.assemble(*texts), end=end, soft_wrap=True)

    def show_styled(self, line: str) -> None:
        """A line whose only escapes are the colours that we gave it."""
        self.console.print(Text.from_ansi(line), soft_wrap=True)

    async def ask(self, *prompt: str | tuple[str, str]) -> str:
        """A typed line. Ctrl+D raises EOFError, and a line that did not arrive whole ValueError."""
        self.say(*prompt, end="")
        if self._typing is None or self._typing.done():  # otherwise, reuse the read that a withdrawn question began
            typing = self._typing = Future()
            typing.set_running_or_notify_cancel()
            threading.Thread(target=lambda: typing.set_result(os.read(0, MAX_LINE_BYTES)), daemon=True).start()
        line = b""
        try:
            line = await asyncio.wrap_future(self._typing)
        finally:
            if not line.endswith(b"\n"):
                self.say()
        if not line:
            raise EOFError
        if len(line) == _FULL_LINE_BYTES:
            raise ValueError(f"is longer than the {_FULL_LINE_BYTES - 2} bytes that a terminal takes in one line")
        try:
            return line.decode(sys.stdin.encoding).rstrip("\r\n")
        except UnicodeDecodeError:
            raise ValueError(f"is not valid {sys.stdin.encoding}") from None


class _LogHandler(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        self._terminal.say((self.format(record), "yellow"))
