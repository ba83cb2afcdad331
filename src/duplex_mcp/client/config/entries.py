"""One server's entry, in any host's spelling, as a `ServerConfig`."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Literal, Unpack

from duplex_mcp.client.auth import Auth
from duplex_mcp.client.client import Client, SharedOptions
from duplex_mcp.client.config.files import ConfigError, find, read_env_file
from duplex_mcp.client.config.variables import Use, Variables

TransportName = Literal["stdio", "http", "sse"]


_TRANSPORTS: dict[str, TransportName] = {
    "stdio": "stdio",
    "local": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "remote": "http",
    "sse": "sse",
}
URL_KEYS = ("httpUrl", "url", "serverUrl")

# The option after which a shell takes its script, such as `-c`, `-lc`, `/C` or `-Command`.
_SCRIPT_OPTION = re.compile(r"-[eilux]*c|/c|-command", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerConfig:
    """How to reach one server, with every variable replaced. Its repr leaves out what may hold a secret."""

    name: str
    transport: TransportName
    command: str | None = None
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    inherit_env: bool | None = None
    """The entry's `inheritEnv`. With None, the client's option decides."""
    cwd: str | None = None
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    tool_filter: Callable[[str], bool] | None = field(default=None, repr=False)
    """Whether the configuration allows the tool of a name. None if it allows all."""

    @property
    def target(self) -> str | list[str]:
        """The URL or the command, as `Client` takes it."""
        return self.url or [self.command or "", *self.args]

    def client(self, *, auth: Auth | str | None = None, **options: Unpack[SharedOptions]) -> Client:
        """A client for this server, not yet open. Options that are only for the other kind of target are left out."""
        if self.url:
            options["stderr"] = None
        else:
            options["ssl"] = options["proxy"] = None
        if self.inherit_env is not None:
            options["inherit_env"] = self.inherit_env
        return Client(
            self.target,
            auth=auth,
            headers=self.headers,
            env=self.env,
            cwd=self.cwd,
            tool_filter=self.tool_filter,
            **options,
        )


def parse_entry(name: str, entry: object, variables: Variables, default_cwd: Path | None) -> ServerConfig:
    """Keys that only a host understands, such as `autoApprove`, are ignored."""
    if not isinstance(entry, Mapping):
        raise ConfigError("the entry must be an object, with `command` or `url`")
    if isinstance(nested := entry.get("command"), Mapping):  # Zed's older form
        entry = {**entry, **nested, "command": nested.get("path")}
    url = next(filter(None, map(entry.get, URL_KEYS)), None)
    transport = _transport_of(entry, has_url=url is not None)
    env = _environment_of(entry, variables)
    variables = replace(variables, own=env)

    if transport != "stdio":
        if not url:
            raise ConfigError(f"a server of type {transport} needs `url`")
        address = _text(url, "url", variables).strip()
        if not address.lower().startswith(("http://", "https://")):
            raise ConfigError("`url` must start with http:// or https://")
        return ServerConfig(name=name, transport=transport, url=address, headers=_headers_of(entry, variables))

    command, *args = _command_of(entry, variables)
    cwd = variables.workspace / _path(entry["cwd"], "cwd", variables) if entry.get("cwd") else default_cwd
    if not isinstance(inherit_env := entry.get("inheritEnv", entry.get("inherit_env")), bool | None):
        raise ConfigError("`inheritEnv` must be true or false")
    return ServerConfig(
        name=name,
        transport="stdio",
        command=command,
        args=tuple(args),
        env={**variables.exported, **env},
        inherit_env=inherit_env,
        cwd=str(cwd) if cwd else None,
    )


def _transport_of(entry: Mapping[str, object], *, has_url: bool) -> TransportName:
    declared = entry.get("type") or entry.get("transport") or entry.get("transportType")
    if not declared:
        if not (has_url or entry.get("command")) and ("settings" in entry or entry.get("source") == "extension"):
            raise ConfigError("an extension of the editor starts this server. Give the entry a `command` or `url`")
        if has_url == bool(entry.get("command")):
            both = "the entry has both `command` and `url`. Choose one with `type`"
            raise ConfigError(both if has_url else "the entry needs `command` or `url`")
        return "http" if has_url else "stdio"
    if transport := _TRANSPORTS.get(re.sub(r"[-_ ]", "", str(declared).lower())):
        return transport
    raise ConfigError(f"the type {declared!r:.50} is not supported. Use stdio, http or sse")


def _environment_of(entry: Mapping[str, object], variables: Variables) -> dict[str, str]:
    from_file = {}
    if file := entry.get("envFile"):
        variables.files_read.append(path := variables.workspace / _path(file, "envFile", variables))
        from_file = read_env_file(path)
    variables = replace(variables, own=from_file)
    return (
        _passed_on(entry, variables)
        | from_file
        | _texts(entry, "environment", variables)
        | _texts(entry, "env", variables)
    )


def _passed_on(entry: Mapping[str, object], variables: Variables) -> dict[str, str]:
    """Those of this process's variables that Codex's `env_vars` names."""
    if not isinstance(listed := entry.get("env_vars") or [], list | tuple):
        raise ConfigError("`env_vars` must be a list of names")
    if any(find(each, "source") not in (None, "local") for each in listed):
        raise ConfigError("`env_vars` takes a variable from another machine")
    names = [str(find(each, "name") or each) for each in listed]
    return {name: value for name in names if (value := variables.from_environment(name)) is not None}


def _headers_of(entry: Mapping[str, object], variables: Variables) -> dict[str, str]:
    """Without the white space that comes with a pasted token, or one read from a file."""
    headers = _texts(entry, "http_headers", variables) | _texts(entry, "headers", variables)
    for name, variable in _texts(entry, "env_http_headers", variables).items():
        if value := (variables.from_environment(variable) or "").strip():
            headers[name] = value
    if token_variable := entry.get("bearer_token_env_var"):
        if not (token := (variables.from_environment(str(token_variable)) or "").strip()):
            raise ConfigError("the environment variable that `bearer_token_env_var` names is not set")
        headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        headers["Authorization"] = f"Bearer {token}"
    headers = {name.strip(): value.strip() for name, value in headers.items()}
    for name, value in headers.items():
        if not (name + value).replace("\t", " ").isprintable():
            raise ConfigError(f"the header {name!r:.100} has a line break or another invisible character")
    return headers


def _command_of(entry: Mapping[str, object], variables: Variables) -> list[str]:
    command, args = entry.get("command") or "", entry.get("args") or []
    if not isinstance(args, list | tuple):
        raise ConfigError('`args` must be a list, such as ["-y", "server"]')
    if isinstance(command, list | tuple):
        words = _arguments(command, "command", variables)
    else:
        words = _split_command(_path(command, "command", variables).strip())
    if not words[0]:
        raise ConfigError("a server of type stdio needs `command`")
    return [*words, *_arguments(args, "args", variables)]


def _arguments(values: Sequence[object], key: str, variables: Variables) -> list[str]:
    words = []
    for index, value in enumerate(values):
        is_script = index > 0 and _SCRIPT_OPTION.fullmatch(str(values[index - 1]))
        words.append(_path(value, f"{key}[{index}]", variables, "script" if is_script else "argument"))
    return words


def _split_command(command: str) -> list[str]:
    """Cursor takes a whole command line in `command`. A program's own path may have spaces too."""
    if " " not in command or os.path.exists(command):
        return [command]
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # backslashes belong to Windows paths
    try:
        words = list(lexer)
    except ValueError:
        return [command]
    return words if shutil.which(words[0]) else [command]


def _texts(entry: Mapping[str, object], key: str, variables: Variables) -> dict[str, str]:
    values = entry.get(key) or {}
    if not isinstance(values, Mapping):
        raise ConfigError(f"`{key}` must be an object of names and values")
    given = {name: value for name, value in values.items() if value is not None}
    return {name: _text(value, f"{key}.{name}", variables, "env_or_header") for name, value in given.items()}


def _path(value: object, place: str, variables: Variables, use: Use = "value") -> str:
    text = _text(value, place, variables, use)
    return os.path.expanduser(text) if text == "~" or text.startswith(("~/", "~\\")) else text


def _text(value: object, place: str, variables: Variables, use: Use = "value") -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float | Decimal | os.PathLike):
        raise ConfigError(f"`{place}` must be a string")
    try:
        return variables.expand(str(value), use)
    except ConfigError as error:
        raise ConfigError(f"in `{place}`, {error}") from None
