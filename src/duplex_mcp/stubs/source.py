"""A server's names and text, as Python source in which they stay names and text."""

import keyword
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

INDENT = "    "
LINE_LENGTH = 120
TEXT_WIDTH = 104
MAX_NAME_LENGTH = 80

IMPORTS = [
    {"typing": ["TYPE_CHECKING", "Any", "Literal", "NotRequired", "TypeAlias", "Union"]},
    {"typing_extensions": ["TypeAliasType", "TypedDict"]},
    {"duplex_mcp.stubs": ["OMITTED", "Omitted", "ToolClient"], "duplex_mcp_types": ["CallToolResult"]},
]
GLOBALS = frozenset(
    ["bool", "dict", "float", "int", "list", "str"]
    + [name for group in IMPORTS for names in group.values() for name in names]
)
"""What generated annotations refer to, and no generated name may hide."""


class Scope:
    """Hands out names, each once."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._reserved = {*taken, *keyword.kwlist}
        self.given: set[str] = set()

    def claim(self, wish: str) -> str:
        name = stem = f"{wish}_" if wish in self._reserved else wish
        number = 1
        while name in self.given or name in self._reserved:
            number += 1
            name = f"{stem.rstrip('_')}_{number}"
        self.given.add(name)
        return name

    def claim_all(self, names: Iterable[str], fallback: str) -> dict[str, str]:
        """A Python name for each. Those that are fine as they stand go first, and so keep their spelling."""
        wishes = {name: identifier(name, fallback) for name in names}
        order = sorted(wishes, key=lambda name: (wishes[name] != name or name in self._reserved, name))
        return {name: self.claim(wishes[name]) for name in order}


def identifier(text: str, fallback: str) -> str:
    text = unicodedata.normalize("NFKC", text)[:MAX_NAME_LENGTH]  # as Python does, or two names could become one
    name = "".join(char if char.isalnum() and f"_{char}".isidentifier() else "_" for char in text).lstrip("_")
    return unicodedata.normalize("NFKC", name if name.isidentifier() else f"{fallback}_{name}".rstrip("_"))


def class_name(text: str, fallback: str) -> str:
    words = identifier(text, fallback).split("_")
    return identifier("".join(word[:1].upper() + word[1:] for word in words), fallback)


def string(text: str) -> str:
    return '"' + _escape(text).replace('"', '\\"') + '"'


def docstring(text: str, indent: str) -> list[str]:
    """The lines of a docstring, or none for no text."""
    lines = [_escape(part) for line in text.strip().expandtabs(4).splitlines() for part in _wrap(line)]
    body = re.sub(r'"(?=""|\Z)', r'\\"', "\n".join(lines))
    quoted = f'"""{body}\n"""' if len(lines) > 1 else f'"""{body}"""'
    return [f"{indent}{line}".rstrip() for line in quoted.split("\n")] if lines else []


def _wrap(line: str) -> list[str]:
    margin = re.match(" +", line)
    hanging = " " * min(margin.end() + len(INDENT), TEXT_WIDTH // 2) if margin else ""
    return textwrap.wrap(
        line, TEXT_WIDTH, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    ) or [""]


def _escape(text: str) -> str:
    return "".join(char if char.isprintable() and char != "\\" else ascii(char)[1:-1] for char in text)


def bracketed(opening: str, items: Sequence[str], closing: str, indent: str) -> list[str]:
    """One line if that fits, or else one for each item."""
    line = f"{indent}{opening}{', '.join(items)}{closing}"
    if len(line) <= LINE_LENGTH:
        return [line]
    return [f"{indent}{opening}", *(f"{indent}{INDENT}{item}," for item in items), f"{indent}{closing}"]
