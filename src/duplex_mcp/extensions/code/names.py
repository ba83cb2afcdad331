"""What a program calls a tool or an argument.

Each name is made from the tool's or the argument's own name and nothing else, and no two are alike. So it cannot come
to mean another when a source is down, a list or a schema changes, or a caller's rights do.
"""

import builtins
import hashlib
import keyword
import re
import unicodedata

from duplex_mcp.stubs.generator import GLOBALS, identifier, string

TOOLS = "tools"
"""The dict that has every tool under its exact name."""

_INTERACTIVE = {"breakpoint", "copyright", "credits", "exit", "help", "input", "license", "quit"}
RESERVED = GLOBALS | {TOOLS, "Never", *keyword.kwlist, *dir(builtins)} - _INTERACTIVE

_HYPHENATED = re.compile(r"[A-Za-z][A-Za-z0-9]*(-[A-Za-z0-9]+)+").fullmatch


def function_name(tool: str) -> str:
    return tool if tool not in RESERVED and identifier(tool, "tool") == tool else quoted_name(tool)


def quoted_name(tool: str) -> str:
    return f"{TOOLS}[{string(tool)}]"


def parameter_name(argument: str) -> str:
    """A name that had to change ends in `_`, so one that already looks like such a name has to change too."""
    if keyword.iskeyword(argument.rstrip("_")) or _HYPHENATED(argument):
        return f"{argument.replace('-', '_')}_"
    looks_changed = argument.endswith("_") and "_" in argument[:-1]
    is_python = argument.isidentifier() and unicodedata.is_normalized("NFKC", argument)
    if is_python and not (looks_changed or argument.startswith("__")):  # a class would mangle the last
        return argument
    digest = hashlib.sha256(argument.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{identifier(argument, 'argument').rstrip('_')}__{digest}_"
