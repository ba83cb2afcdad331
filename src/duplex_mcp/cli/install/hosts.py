"""The hosts that a server can be installed into: their files, and the shape of an entry there."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from duplex_mcp.protocol.jsonrpc import JSONObject


@dataclass(frozen=True, kw_only=True, slots=True)
class Host:
    title: str
    project_file: str | None
    user_file: Callable[[], Path]
    section: str = "mcpServers"
    has_type: bool = False
    reference: str | None = None
    """How a value in `env` names one of the host's own variables."""
    names_key: str | None = None
    """The key of a list of the host's variables to pass on, where it has that and no references."""
    next_step: str

    @property
    def passes_variables(self) -> bool:
        return bool(self.reference or self.names_key)

    def entry(self, command: Sequence[str], values: Mapping[str, str], passed: Sequence[str]) -> JSONObject:
        """`values` are written as they are. Of the variables in `passed`, only the names are."""
        entry: JSONObject = {"type": "stdio"} if self.has_type else {}
        entry |= {"command": command[0], "args": list(command[1:])}
        references = {name: self.reference.replace("NAME", name) for name in passed if self.reference}
        if env := {**values, **references}:
            entry["env"] = env
        if self.names_key and passed:
            entry[self.names_key] = list(passed)
        return entry


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def _applications_folder() -> Path:
    """Where a desktop application keeps its settings."""
    if sys.platform == "win32":
        return _folder("APPDATA", "~/AppData/Roaming")
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support"
    return _folder("XDG_CONFIG_HOME", "~/.config")


HOSTS = {
    "vscode": Host(
        title="VS Code",
        project_file=".vscode/mcp.json",
        user_file=lambda: _applications_folder() / "Code/User/mcp.json",
        section="servers",
        has_type=True,
        reference="${env:NAME}",
        next_step='In VS Code, start it from "MCP: List Servers".',
    ),
    "claude-code": Host(
        title="Claude Code",
        project_file=".mcp.json",
        user_file=lambda: _folder("CLAUDE_CONFIG_DIR", "~") / ".claude.json",
        has_type=True,
        reference="${NAME}",
        next_step="Restart Claude Code. It asks you to approve a project's server.",
    ),
    "claude-desktop": Host(
        title="Claude Desktop",
        project_file=None,
        user_file=lambda: _applications_folder() / "Claude/claude_desktop_config.json",
        next_step="Quit Claude Desktop and start it again.",
    ),
    "cursor": Host(
        title="Cursor",
        project_file=".cursor/mcp.json",
        user_file=lambda: Path.home() / ".cursor/mcp.json",
        has_type=True,
        reference="${env:NAME}",
        next_step="Restart Cursor, and see that the server is turned on in its settings.",
    ),
    "codex": Host(
        title="Codex",
        project_file=".codex/config.toml",
        user_file=lambda: _folder("CODEX_HOME", "~/.codex") / "config.toml",
        section="mcp_servers",
        names_key="env_vars",
        next_step="Restart Codex. It reads a project's file only if you have trusted that project.",
    ),
    "gemini": Host(
        title="Gemini CLI",
        project_file=".gemini/settings.json",
        user_file=lambda: _folder("GEMINI_CLI_HOME", "~") / ".gemini/settings.json",
        reference="${NAME}",
        next_step="Restart Gemini CLI. It reads a project's file only in a folder that it trusts.",
    ),
}
