"""The variables in a configuration's text. Each is replaced whole, left whole for the program, or refused."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from duplex_mcp.client.config.files import ConfigError, read_text

MAX_NESTING = 20

Use = Literal["value", "env_or_header", "argument", "script"]
"""A program may expand the variables in its arguments, and a shell those in its script. Other values are final."""

_START = re.compile(r"\$\{|\$(?P<bare>[A-Za-z_]\w*)|%(?P<percent>[A-Za-z_]\w*)%|\{(?:env|file):", re.ASCII)
_BRACE = re.compile(r"[{}]")
_NAME = re.compile(r"(?P<name>[A-Za-z_]\w*|/)(?::-(?P<default>.*))?", re.DOTALL)
_OF_EDITOR = re.compile(
    r"(?P<kind>env|input|config|command|workspaceFolder):(?!-)(?P<name>[^${}]+?)(?::-(?P<default>.*))?", re.DOTALL
)
# Such as `${1}`, `${#list}` or `${file%.txt}`, which no host expands.
_OF_SHELL = re.compile(r"[\d#@*!].*|\w+[%#/^,\[].*", re.DOTALL)
# Such as `${user_config.key}` or `${{ secrets.KEY }}`, which no shell expands.
_OF_HOST = re.compile(r"\{|\w+\.")


@dataclass(frozen=True, kw_only=True, slots=True)
class Syntax:
    """The forms of variable that one host's files have."""

    braced: bool = False
    """`${NAME}` and `${NAME:-default}`."""
    bare: bool = False
    """`$NAME`."""
    percent: bool = False
    """`%NAME%`, on Windows, in `env` and `headers`."""
    editor: bool = False
    """`${env:NAME}`, `${input:ID}`, `${workspaceFolder}` and the like. An entry's own variables can be used too."""
    tagged: bool = False
    """`{env:NAME}` and `{file:PATH}`."""
    files: bool = False
    """`${file:PATH}`, which only the gateway has."""
    empty_is_unset: bool = True
    """Whether a default also takes the place of an empty value."""

    @property
    def advice(self) -> str:
        if self.braced or self.tagged:
            return f"Write its value, or {'${NAME}' if self.braced else '{env:NAME}'} for an environment variable"
        return "This host's files have no variables, so write its value"


@dataclass(frozen=True, kw_only=True, slots=True, repr=False)
class Variables:
    """The values that a configuration may refer to."""

    syntax: Syntax
    workspace: Path
    folder: Path
    """Where the file is."""
    environment: Mapping[str, str]
    predefined: Mapping[str, str]
    exported: Mapping[str, str]
    """What the host adds to the environment of a plugin's programs."""
    inputs: Mapping[str, str]
    input_defaults: Mapping[str, str]
    own: Mapping[str, str] = field(default_factory=dict)
    """The entry's `env` and `envFile`."""
    files_read: list[Path] = field(default_factory=list)
    """The files from which values were taken, or could not be."""
    names_read: set[str] = field(default_factory=set)
    """The environment variables that were looked up."""

    def expand(self, text: str, use: Use, depth: int = 0) -> str:
        """Replace each variable once. A value is never expanded again."""
        if depth > MAX_NESTING:
            raise ConfigError(f"variables are nested deeper than the limit of {MAX_NESTING}")
        parts, done = [], 0
        while start := _START.search(text, done):
            end, value = start.end(), None
            if name := start["bare"]:
                value = self._bare(name, use)
            elif name := start["percent"]:
                if self.syntax.percent and use == "env_or_header" and sys.platform == "win32":
                    value = self._bare(name, use)
            elif start[0] == "${" or self.syntax.tagged:
                if closing := _closing_brace(text, end):
                    read = self._braced if start[0] == "${" else self._tagged
                    value, end = read(text[start.start() : closing], use, depth), closing
                elif end < len(text):
                    raise ConfigError(f"{start[0]} has no closing brace")
            parts += [text[done : start.start()], text[start.start() : end] if value is None else value]
            done = end
        return "".join(parts) + text[done:]

    def _bare(self, name: str, use: Use) -> str | None:
        if not self.syntax.bare:
            return None
        value = self._look_up(name)
        return self._unset(name, use) if value is None and use != "script" else value

    def _braced(self, variable: str, use: Use, depth: int) -> str | None:
        """The value of `${...}`, or None if it is left for the program."""
        body = variable[2:-1]
        if self.syntax.files and body.startswith("file:") and not body.startswith("file:-"):
            return self._file(body.removeprefix("file:"), depth)
        if self.syntax.editor and (found := _OF_EDITOR.fullmatch(body)):
            kind, name = found["kind"], found["name"]
            if kind == "input":
                return self._input(name)
            if kind == "workspaceFolder" and name == self.workspace.name:
                return str(self.workspace)
            if kind != "env":
                raise ConfigError(f"only the editor knows the value of ${{{kind}:{name:.100}}}")
            value = self.own.get(name, self.from_environment(name))
        elif self.syntax.braced and (found := _NAME.fullmatch(body)):
            value = self._look_up(found["name"])
        elif self._is_for_program(body, use):
            return None
        else:
            shown = re.sub(r"(:-|:?[=?+]).*", r"\1...", body, flags=re.DOTALL)  # A default may be a secret.
            raise ConfigError(f"${{{shown:.100}}} cannot be expanded. {self.syntax.advice}")
        if found["default"] is not None and (value is None or (not value and self.syntax.empty_is_unset)):
            return self.expand(found["default"], use, depth + 1)
        return self._unset(found["name"], use) if value is None else value

    def _is_for_program(self, body: str, use: Use) -> bool:
        if use == "script":
            return not _OF_HOST.match(body)
        return use == "argument" and (body in self.own or bool(_OF_SHELL.fullmatch(body)))

    def _tagged(self, variable: str, use: Use, depth: int) -> str:
        kind, _, key = variable[1:-1].partition(":")
        if kind == "file":
            return self._file(key, depth)
        if (value := self.from_environment(key)) is None:
            raise _not_set(key)
        return value

    def _file(self, name: str, depth: int) -> str:
        self.files_read.append(path := self.folder / os.path.expanduser(self.expand(name, "value", depth + 1)))
        return read_text(path).strip()

    def from_environment(self, name: str) -> str | None:
        self.names_read.add(name)
        return self.environment.get(name)

    def _look_up(self, name: str) -> str | None:
        if name in self.predefined:
            return self.predefined[name]
        return self.own[name] if self.syntax.editor and name in self.own else self.from_environment(name)

    def _unset(self, name: str, use: Use) -> str | None:
        """Hosts pass such a variable on as text. That is right only if the program gets a value for it."""
        if use in ("argument", "script") and name in self.own:
            return None
        raise _not_set(name)

    def _input(self, key: str) -> str:
        variable = "MCP_INPUT_" + re.sub(r"\W", "_", key).upper()
        value = self.inputs.get(key, self.from_environment(variable))
        value = self.input_defaults.get(key) if value is None else value
        if value is None:
            raise ConfigError(f"the input {key!r} has no value. Set {variable}, or pass it in `inputs`")
        return value


def _not_set(name: str) -> ConfigError:
    return ConfigError(f"the environment variable {name:.100} is not set")


def _closing_brace(text: str, start: int) -> int | None:
    """The end of the variable whose opening brace is before `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return None
