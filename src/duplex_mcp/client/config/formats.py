"""The table of what differs between hosts: their files, their variables and their restrictions."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from duplex_mcp.client.config import restrictions
from duplex_mcp.client.config.files import find, find_mapping
from duplex_mcp.client.config.restrictions import Check, all_off_if, allowed_in, rejected_in, sandbox_in
from duplex_mcp.client.config.variables import Syntax


@dataclass(frozen=True, kw_only=True, slots=True)
class HostFormat:
    """How one host reads its configuration."""

    files: Mapping[str, int] = field(default_factory=dict)
    """How its files' paths end, and how many levels above such a file its project is. 0 is a user's file."""
    section: str | None = None
    """The key above its servers, if that key tells the host apart in a file of any name."""
    merged_section: str | None = None
    """The key under which each of `settings` may add restrictions, in an entry of the same name."""
    syntax: Syntax
    exact_names: bool = False
    """Whether `*` is an ordinary character in an entry's list of allowed tools."""
    settings: Sequence[str] = ()
    """Other files that may restrict a server, as patterns. A relative one is in the workspace."""
    env_files: Sequence[str] = ()
    """The first of these that exists adds to the variables of this process."""
    checks: Sequence[Check] = ()
    """What is read from the file itself, and from each of `settings`."""
    checks_by_file: Mapping[str, Check] = field(default_factory=dict)
    """One more check for each of `settings` whose name gives its content a meaning of its own."""


def _in_each(folders: Sequence[str], *names: str) -> list[str]:
    return [f"{folder}/{name}" for folder in folders for name in names]


# Claude's, Cursor's and VS Code's files share their variables, since these hosts read each other's files.
_COMMON = Syntax(braced=True, editor=True)

_CLAUDE_CODE = HostFormat(
    files={".mcp.json": 1, ".claude.json": 0, ".claude-plugin/*.json": 0, ".claude/*.json": 2, "managed-mcp.json": 0},
    syntax=Syntax(braced=True, editor=True, empty_is_unset=False),
    settings=(
        ".claude/settings.json",
        ".claude/settings.local.json",
        "$FOLDER/.claude/settings.json",
        "$CLAUDE_CONFIG_DIR/settings.json",
        "$CLAUDE_CONFIG_DIR/.claude.json",
        "~/.claude.json",
        *_in_each(
            ("/etc/claude-code", "/Library/Application Support/ClaudeCode", "$PROGRAMFILES/ClaudeCode"),
            *("managed-settings.json", "managed-settings.d/*.json", "managed-mcp.json"),
        ),
    ),
    checks=(
        rejected_in("disabledMcpServers"),
        restrictions.claude_rejections,
        restrictions.claude_server_lists,
        restrictions.claude_plugins,
        restrictions.claude_plugins_only,
        restrictions.claude_permissions,
    ),
    checks_by_file={"managed-mcp.json": restrictions.claude_managed_servers},
)
_VS_CODE = HostFormat(
    files={".vscode/*": 2, "*.code-workspace": 1, "User/mcp.json": 0, "User/settings.json": 0},
    syntax=_COMMON,
    settings=(".vscode/settings.json", "$FOLDER/settings.json"),
    checks=(
        all_off_if("chat.mcp.enabled", equals=[False]),
        all_off_if("chat.mcp.access", equals=["none"]),
        all_off_if("settings", "chat.mcp.access", equals=["none"]),
        sandbox_in("sandboxEnabled"),
    ),
)
_CURSOR = HostFormat(
    files={".cursor/*": 2},
    syntax=_COMMON,
    settings=(
        ".cursor/cli.json",
        *_in_each(("~/.cursor", "$CURSOR_CONFIG_DIR", "$XDG_CONFIG_HOME/cursor"), "cli-config.json"),
    ),
    checks=(restrictions.cursor_permissions,),
)
_GEMINI_CHECKS = (
    rejected_in("mcp", "excluded"),
    rejected_in("excludeMCPServers"),
    allowed_in("mcp", "allowed"),
    allowed_in("allowMCPServers"),
    all_off_if("admin", "mcp", "enabled", equals=[False]),
    sandbox_in("tools", "sandbox"),
    restrictions.gemini_excluded_tools,
)
_GEMINI = HostFormat(
    files={".gemini/settings.json": 2, "gemini-extension.json": 0, "gemini-cli/*.json": 0, "GeminiCli/*.json": 0},
    merged_section="mcpServers",
    syntax=Syntax(braced=True, bare=True, percent=True, empty_is_unset=False),
    exact_names=True,
    settings=(
        ".gemini/settings.json",
        "$FOLDER/mcp-server-enablement.json",
        "$FOLDER/policies/*.toml",
        "$GEMINI_CLI_HOME/.gemini/settings.json",
        "$GEMINI_CLI_HOME/.gemini/mcp-server-enablement.json",
        "$GEMINI_CLI_HOME/.gemini/trustedFolders.json",
        "$GEMINI_CLI_HOME/.gemini/policies/*.toml",
        "$GEMINI_CLI_TRUSTED_FOLDERS_PATH",
        "$GEMINI_CLI_SYSTEM_SETTINGS_PATH",
        "$GEMINI_CLI_SYSTEM_DEFAULTS_PATH",
        *_in_each(
            ("/etc/gemini-cli", "/Library/Application Support/GeminiCli", "$PROGRAMDATA/gemini-cli"),
            *("settings.json", "system-defaults.json", "policies/*.toml"),
        ),
    ),
    env_files=(".gemini/.env", ".env", "$GEMINI_CLI_HOME/.gemini/.env", "$GEMINI_CLI_HOME/.env"),
    checks=(
        *_GEMINI_CHECKS,
        sandbox_in("sandbox"),
        restrictions.gemini_enablement,
        restrictions.gemini_trust,
        restrictions.gemini_policies,
    ),
)
_COPILOT = HostFormat(
    files={".github/mcp*.json": 2, ".copilot/mcp*.json": 2, "mcp-config.json": 0},
    syntax=Syntax(braced=True, bare=True),
    exact_names=True,
    settings=(
        ".github/copilot/settings.json",
        ".github/copilot/settings.local.json",
        "$FOLDER/settings.json",
        "$FOLDER/config.json",
        "$COPILOT_HOME/settings.json",
        "$COPILOT_HOME/config.json",
        *_in_each(
            ("/etc/github-copilot", "/Library/Application Support/GitHubCopilot", "$PROGRAMFILES/GitHubCopilot"),
            "managed-settings.json",
        ),
    ),
    checks=(
        rejected_in("disabledMcpServers"),
        rejected_in("disabled_mcp_servers"),
        sandbox_in("sandbox", "enabled"),
        restrictions.claude_server_lists,
        restrictions.claude_plugins,
    ),
)
_CODEX = HostFormat(
    files={".codex/*.toml": 2, "config.toml": 0},
    section="mcp_servers",
    merged_section="mcp_servers",
    syntax=Syntax(),
    exact_names=True,
    settings=(
        ".codex/config.toml",
        "$CODEX_HOME/config.toml",
        "/etc/codex/managed_config.toml",
        *_in_each(("/etc/codex", "$PROGRAMDATA/OpenAI/Codex"), "config.toml", "requirements.toml"),
    ),
    checks=(restrictions.codex_trust,),
    checks_by_file={"requirements.toml": restrictions.codex_requirements},
)
_ZED = HostFormat(
    files={".zed/settings.json": 2, "[Zz]ed/settings.json": 0},
    section="context_servers",
    merged_section="context_servers",
    syntax=Syntax(),
    settings=(".zed/settings.json", "$XDG_CONFIG_HOME/zed/settings.json"),
    checks=(all_off_if("disable_ai", equals=[True]), restrictions.zed_profile, restrictions.zed_permissions),
)
_OPENCODE = HostFormat(
    files={".config/opencode/*.json*": 0, ".opencode/opencode.json*": 2, "opencode.json*": 1},
    section="mcp",
    merged_section="mcp",
    syntax=Syntax(tagged=True),
    settings=(
        "opencode.json",
        "opencode.jsonc",
        ".opencode/opencode.json",
        ".opencode/opencode.jsonc",
        "$XDG_CONFIG_HOME/opencode/opencode.json",
        "$XDG_CONFIG_HOME/opencode/opencode.jsonc",
        "$OPENCODE_CONFIG",
    ),
    checks=(restrictions.opencode_permissions,),
)
# Claude Desktop's file, a mapping, or a file of any other name. It may be a copy of any host's.
OTHER = HostFormat(syntax=_COMMON, checks=(*_CLAUDE_CODE.checks, *_VS_CODE.checks, *_GEMINI_CHECKS))

_FORMATS = (_CLAUDE_CODE, _VS_CODE, _CURSOR, _GEMINI, _COPILOT, _CODEX, _ZED, _OPENCODE)

# The variables that move a host's own folder, and where it is without them.
_HOMES = {
    "CLAUDE_CONFIG_DIR": "~/.claude",
    "GEMINI_CLI_HOME": "~",
    "COPILOT_HOME": "~/.copilot",
    "CODEX_HOME": "~/.codex",
    "XDG_CONFIG_HOME": "~/.config",
}

# What marks a plugin's folder, and the variables that stand for that folder.
PLUGIN_MANIFESTS = {
    ".claude-plugin/plugin.json": ("CLAUDE_PLUGIN_ROOT", "PLUGIN_ROOT"),
    ".cursor-plugin/plugin.json": ("CURSOR_PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT", "PLUGIN_ROOT"),
    ".codex-plugin/plugin.json": ("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT"),
    ".github/plugin/plugin.json": ("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT"),
    ".plugin/plugin.json": ("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT"),
    "plugin.json": ("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT"),
    "gemini-extension.json": ("extensionPath",),
}


def format_of(path: Path | None, document: object) -> tuple[HostFormat, Path | None]:
    """The file's host, by its path or else by its content, and the project that holds the file, if one does."""
    for each in (path, path.resolve()) if path else ():
        for host in _FORMATS:
            for pattern, levels in host.files.items():
                if each.match(pattern):
                    project = each.parents[levels - 1] if levels else None
                    return host, None if levels > 1 and project == Path.home() else project
    for host in _FORMATS:
        if host.section and is_section(find(document, host.section)):
            return host, None
    return OTHER, None


def is_section(value: object) -> bool:
    """Whether an object holds entries. Under `mcp`, opencode has entries, but Gemini and VS Code have settings."""
    keys = ("command", "url", "enabled", "settings")
    return any(
        isinstance(find(entry, key), str | bool | list) or find(entry, key, "path")
        for entry in find_mapping(value).values()
        for key in keys
    )


def existing_files(patterns: Sequence[str], workspace: Path, folder: Path) -> list[Path]:
    """The files that the table's patterns stand for.

    A pattern may start with an environment variable, or with `$FOLDER` for the folder of the configuration.
    """
    found = []
    for pattern in patterns:
        first, _, rest = pattern.partition("/")
        if first == "$FOLDER":
            base = folder
        elif not first.startswith(("$", "~")):
            base, rest = workspace, pattern
        elif home := first if first == "~" else os.environ.get(first[1:]) or _HOMES.get(first[1:]):
            base = Path(home).expanduser()
        else:
            continue
        found += [base / name for name in sorted(glob.glob(rest, root_dir=base))] if rest else [base]
    return [path for path in found if path.is_file()]
