"""`read_config`: a host's file, with the settings around it, as the servers that may be used."""

import logging
import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from duplex_mcp.client.config.entries import URL_KEYS, ServerConfig, parse_entry
from duplex_mcp.client.config.files import ConfigError, find, find_nearest, read_document, read_env_file
from duplex_mcp.client.config.formats import PLUGIN_MANIFESTS, HostFormat, existing_files, format_of, is_section
from duplex_mcp.client.config.restrictions import Restrictions, check_entry
from duplex_mcp.client.config.variables import Variables

logger = logging.getLogger("duplex_mcp")

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, object]

_SECTIONS = (
    ("mcpServers",),
    ("servers",),
    ("mcp_servers",),
    ("context_servers",),
    ("mcp", "servers"),
    ("mcp.servers",),
    ("settings", "mcp", "servers"),
)
_INPUTS = (("inputs",), ("mcp", "inputs"), ("mcp.inputs",), ("settings", "mcp", "inputs"))


@dataclass(frozen=True, slots=True)
class HostConfig:
    """The servers of a configuration, by name and in its order."""

    servers: dict[str, ServerConfig] = field(default_factory=dict)
    errors: dict[str, ConfigError] = field(default_factory=dict)
    """The entries that cannot be used. Each message names its entry."""
    disabled: list[str] = field(default_factory=list)
    """The servers that their entry, or one of the host's settings, turns off."""


class _Plugin(NamedTuple):
    name: str
    variables: dict[str, str]
    """Those that stand for its folder."""


class _SettingsFile(NamedTuple):
    origin: str
    content: object
    """A ConfigError if the file cannot be read."""


def read_config(
    source: ConfigSource, *, inputs: Mapping[str, str] | None = None, workspace: str | os.PathLike[str] | None = None
) -> HostConfig:
    """Read a host's configuration, and those of its settings that restrict servers. Nothing is started.

    Args:
        source: The file's path, or its content as a mapping. The path tells which host's rules apply.
        inputs: The values of VS Code's `${input:ID}` variables.
        workspace: The project's folder. By default, the project that holds the file, or else the current directory.

    Raises:
        ConfigError: The file cannot be read, or is not a configuration. A bad entry goes to `errors` instead.
    """
    path = None if isinstance(source, Mapping) else _absolute(source)
    file = HostFile(path, read_document(path) if path else source, inputs=inputs, workspace=workspace)
    config = HostConfig()
    for name, entry in file.entries.items():
        try:
            if server := file.server(name, entry, file.variables):
                config.servers[name] = server
            else:
                config.disabled.append(name)
        except ConfigError as error:
            config.errors[name] = ConfigError(f"Server {name!r}: {error}")
    return config


class HostFile:
    """A configuration's content, with its host's variables and settings. The options are those of `read_config`."""

    def __init__(
        self,
        path: Path | None,
        document: object,
        *,
        inputs: Mapping[str, str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
    ) -> None:
        origin = str(path or "The configuration")
        self._name = path.name if path else None
        self.host, self.holder = format_of(path, document)
        self._project = _absolute(workspace) if workspace else self.holder
        root = self._project or Path.cwd()
        self._plugin = plugin = _plugin_of(path) if path else None
        # A plugin runs in the user's project, and not in its own folder.
        users_project = Path.cwd() if plugin and not workspace else root
        folder = path.parent if path else root
        self.variables = _variables(self.host, document, root, users_project, folder, plugin, inputs or {})
        projects = list(dict.fromkeys([root, users_project, self.holder or root]))
        self._settings = _settings(_SettingsFile(origin, document), path, self.host, projects)
        self.variables.files_read.extend(Path(each.origin) for each in self._settings if path)
        self.sections = _sections(document, _for_project(document, root), self.host, origin)
        """The entries under each key that holds some. The key is empty if they are at the top."""
        self.entries = {name: entry for section in self.sections.values() for name, entry in section.items()}

    def server(self, name: str, entry: object, variables: Variables) -> ServerConfig | None:
        """An entry as a server, or None if it is turned off. Raises ConfigError if it cannot be used."""
        try:
            server = parse_entry(name, entry, variables, self._project)
        except ConfigError:
            if self.restrictions(name, entry, None).is_disabled:
                return None
            raise
        restrictions = self.restrictions(name, entry, server.target)
        if restrictions.is_disabled:
            return None
        if restrictions.asks:
            logger.warning("Server %r: the tools for which its host's settings ask the user are left out", name)
        return replace(server, tool_filter=restrictions.tool_filter())

    def restrictions(self, name: str, entry: object, target: str | list[str] | None) -> Restrictions:
        """What the entry and the settings forbid. Raises ConfigError if that cannot be honoured, unless it is off."""
        restrictions = Restrictions(
            name=name,
            target=target,
            project=self.holder,
            plugin=self._plugin.name if self._plugin else None,
            is_users_own=self._name == ".claude.json",
            is_managed=self._name == "managed-mcp.json",
        )
        try:
            _restrict(restrictions, entry, self.host, self._settings)
        except ConfigError:
            if not restrictions.is_disabled:
                raise
        return restrictions


def _restrict(server: Restrictions, entry: object, host: HostFormat, settings: Sequence[_SettingsFile]) -> None:
    """Note every restriction of a server. Raises ConfigError for one that cannot be read or honoured."""
    check_entry(entry, server, exact_names=host.exact_names)
    for origin, content in settings:
        if isinstance(content, ConfigError):
            raise ConfigError(f"a file that may restrict it cannot be read. {content}")
        try:
            if extra_check := host.checks_by_file.get(os.path.basename(origin)):
                extra_check(content, server)
            if host.merged_section:
                check_entry(find(content, host.merged_section, server.name), server, exact_names=host.exact_names)
            for check in host.checks:
                check(content, server)
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
    if server.sandbox and isinstance(server.target, list):
        raise ConfigError(
            f"`{server.sandbox}` asks for a sandbox, which only its host can provide. "
            "Start the server in one with its `command`, such as `docker run`, in a file without that setting"
        )


def _sections(document: object, local: object, host: HostFormat, origin: str) -> dict[str, dict[str, object]]:
    if not isinstance(document, Mapping):
        raise ConfigError(f"{origin} must hold an object, with `mcpServers` or `servers` in it")
    sections = {"/".join(keys): find(document, *keys) for keys in _SECTIONS}
    sections["mcp"] = document["mcp"] if is_section(document.get("mcp")) else None
    sections["the project's mcpServers"] = find(local, "mcpServers")
    if all(section is None for section in sections.values()):
        # A plugin's file, like a snippet from a server's README, has its entries at the top.
        if not host.section and any(find(entry, key) for entry in document.values() for key in ("command", *URL_KEYS)):
            sections = {"": document}
        elif document and "projects" not in document and "mcp" not in document:
            raise ConfigError(f"{origin} has no `mcpServers`, `servers`, `mcp_servers`, `context_servers` or `mcp`")
    for place, section in sections.items():
        if section and not isinstance(section, Mapping):
            raise ConfigError(f"{origin}: `{place}` must be an object, with one key for each server")
    return {
        place: {name: each for name, each in section.items() if not (is_comment(name) and isinstance(each, str))}
        for place, section in sections.items()
        if isinstance(section, Mapping)
    }


def is_comment(key: str) -> bool:
    """Plain JSON has no comments, so people write them as keys."""
    return key[:1] in "/_$#"


def _settings(own: _SettingsFile, path: Path | None, host: HostFormat, projects: Sequence[Path]) -> list[_SettingsFile]:
    """Everything that may restrict a server: the configuration, the host's other files, and each one's project part."""
    paths = [each for project in projects if path for each in existing_files(host.settings, project, path.parent)]
    files = [own, *(_read_settings(each) for each in dict.fromkeys(paths) if each != path)]
    parts = [_SettingsFile(origin, _for_project(content, project)) for origin, content in files for project in projects]
    return files + [part for part in parts if part.content]


def _read_settings(path: Path) -> _SettingsFile:
    try:
        return _SettingsFile(str(path), read_document(path, may_be_empty=True))
    except ConfigError as error:
        return _SettingsFile(str(path), error)


def _for_project(document: object, workspace: Path) -> object:
    """What Claude Code's `~/.claude.json` holds for the project that the workspace is in."""
    return find_nearest(find(document, "projects"), workspace)


def _plugin_of(path: Path) -> _Plugin | None:
    """The plugin whose manifest this file is, or in whose folder it lies."""
    name, variables = None, dict[str, str]()
    folders = [path.parents[manifest.count("/")] for manifest in PLUGIN_MANIFESTS if path.match(manifest)]
    folder = folders[0] if folders else path.parent
    for manifest, names in PLUGIN_MANIFESTS.items():
        if os.path.isfile(folder / manifest):
            name = name or find(_read_settings(folder / manifest).content, "name")
            variables |= dict.fromkeys(names, str(folder))
    return _Plugin(str(name or folder.name), variables) if variables else None


def _variables(
    host: HostFormat,
    document: object,
    workspace: Path,
    users_project: Path,
    folder: Path,
    plugin: _Plugin | None,
    inputs: Mapping[str, str],
) -> Variables:
    of_plugin = plugin.variables if plugin else {}
    predefined = {"/": os.sep, "pathSeparator": os.sep, "workspacePath": str(users_project), **of_plugin}
    if host.syntax.editor:
        predefined |= dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(workspace))
        predefined |= {"workspaceFolderBasename": workspace.name, "userHome": str(Path.home())}
        predefined["CLAUDE_PROJECT_DIR"] = os.environ.get("CLAUDE_PROJECT_DIR", str(users_project))
    env_files = existing_files(host.env_files, workspace, folder)
    declared = [each for keys in _INPUTS if isinstance(found := find(document, *keys), list) for each in found]
    return Variables(
        syntax=host.syntax,
        workspace=workspace,
        folder=folder,
        environment=ChainMap(os.environ, *map(read_env_file, env_files[:1])),
        predefined=predefined,
        exported={name: value for name, value in of_plugin.items() if name == "CLAUDE_PLUGIN_ROOT"},
        inputs=inputs,
        files_read=env_files[:1],
        input_defaults={
            str(each.get("id")): str(each["default"]) for each in declared if find(each, "default") is not None
        },
    )


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
