"""`read_gateway_file`: a host's configuration with the gateway's keys, checked and with its variables replaced."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import BaseModel

from duplex_mcp.client.config.entries import ServerConfig
from duplex_mcp.client.config.files import ConfigError, Repeat, find_mapping, read_document
from duplex_mcp.client.config.reader import HostFile
from duplex_mcp.client.config.variables import Syntax, Variables
from duplex_mcp.client.transports.stdio import child_environment
from duplex_mcp.gateway.config import models
from duplex_mcp.gateway.config.layout import Layout, check_spelling, place_of
from duplex_mcp.gateway.config.values import Entry, GatewayConfig, Source, gateway_id
from duplex_mcp.gateway.login.options import UpstreamLogin
from duplex_mcp.limits import Limits
from duplex_mcp.net import is_loopback
from duplex_mcp.protocol.names import MAX_PREFIX_LENGTH, valid_names
from duplex_mcp.server.runtime.sealing import checked_keys

if TYPE_CHECKING:
    from duplex_mcp.contract import Contract


OWNER_TOKEN = "DUPLEX_MCP_TOKEN"
SERVED_ABOVE = "DUPLEX_MCP_GATEWAY_CONFIGS"  # tells a child which files the gateways above it serve

_SYNTAX = Syntax(braced=True, editor=True, files=True)
_RULE_KEYS = tuple(models.Entry.model_fields)
_LIMITS = {each.name for each in fields(Limits)}
_SECRET_LENGTH = 16  # a shorter one may be part of a variable by chance


def read_gateway_file(
    path: Path,
    *,
    defaults: Mapping[str, Any] | None = None,
    settings: Mapping[str, object] | None = None,
    port: int | None = None,
    to_lock: bool = False,
    machine_key: Callable[[], str] | None = None,
) -> GatewayConfig:
    """Read and check a gateway's file. Nothing is started.

    Args:
        path: It must be absolute.
        defaults: Options of `Proxy`, for each server whose entry does not set them.
        settings: Keys for the top of the file, where it lacks them or has them off.
        port: The gateway's own, which no entry may lead back to.
        to_lock: Leave out all that depends on who calls or on the lock, so that it lists every tool and needs no token.
        machine_key: Gives the key for users' logins at upstreams. It is asked only if the file has no `secret_keys`.

    Raises:
        ConfigError: A key of the gateway's has a mistake. An entry that only cannot be started goes to `problems`.
    """
    above = list(filter(None, os.environ.get(SERVED_ABOVE, "").split(os.pathsep)))
    if str(path) in above:
        raise ConfigError(f"{path} starts a gateway for itself: put that entry in another file")
    repeats: list[Repeat] = []
    document = read_document(path, repeats=repeats)
    file = HostFile(path, document)
    try:
        layout = Layout(path, find_mapping(document), file, repeats, settings or {})
        served = os.pathsep.join([*above, str(path)])
        return _Reader(path, file, layout, defaults or {}, port, served, machine_key).read(to_lock)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


@dataclass(slots=True)
class _Reader:
    path: Path
    file: HostFile
    layout: Layout
    defaults: Mapping[str, Any]
    port: int | None
    served: str
    machine_key: Callable[[], str] | None
    names_by_entry: dict[str, set[str]] = field(default_factory=dict)
    """The environment variables that each entry reads."""

    def read(self, to_lock: bool) -> GatewayConfig:
        has_auth = self.layout.settings.auth is not None
        settings = models.Settings() if to_lock else self._settings()
        if not to_lock:
            self._check_names(settings)
        entries, problems, disabled = {}, {}, []
        for name, model in self.layout.entries.items():
            variables = replace(self.file.variables, names_read=self.names_by_entry.setdefault(name, set()))
            try:
                if (source := self._source(name, model, variables, has_auth)) is None:
                    disabled.append(name)
                    continue
                source.make(name)  # which checks its options
                tools = _tools(model, variables, to_lock)
            except (ImportError, OSError, TypeError, ValueError) as error:
                problems[name] = f"Server {name!r}: {error}"
            else:
                allow = None if to_lock or model.allow is None else tuple(model.allow)
                entries[name] = Entry(source=source, prefix="", allow=allow, tools=tools, is_locked=model.lock is None)
        prefixes = valid_names([*entries, *problems], MAX_PREFIX_LENGTH)
        for name, entry in entries.items():
            chosen = self.layout.entries[name].prefix
            source = self._without_secrets(name, entry.source, settings)
            entries[name] = replace(entry, source=source, prefix=prefixes[name] if chosen is None else chosen)
        self._check_login_prefixes(entries)
        return GatewayConfig(
            path=self.path,
            settings=settings,
            lock=self._lock(Path(settings.lock)) if settings.lock else None,
            entries=entries,
            problems=problems,
            disabled=tuple(disabled),
            files=tuple(dict.fromkeys([self.path, *self.file.variables.files_read])),
            variables=frozenset(self.file.variables.names_read).union(*self.names_by_entry.values()),
        )

    def _settings(self) -> models.Settings:
        settings: models.Settings = _expanded(self.layout.settings, "", self.file.variables)
        paths: dict[str, object] = {"lock": self._beside(settings.lock)} if settings.lock else {}
        if settings.audit:
            log = Path(self._beside(settings.audit.path))
            if os.path.isdir(log) or not os.path.isdir(log.parent):  # every call would be refused
                raise ConfigError(f"audit: {log} must be a file in a folder that exists")
            paths["audit"] = settings.audit.model_copy(update={"path": str(log)})
        try:
            checked_keys(settings.secret_keys)
        except ValueError as error:
            raise ConfigError(f"secret_keys: {error}") from None
        check_spelling("limits", settings.limits.keys() - _LIMITS, _LIMITS, (), is_strict=True)
        try:
            Limits(**dict[str, Any](settings.limits))
        except ValueError as error:
            raise ConfigError(str(error).replace("Limits.", "limits.")) from None
        if settings.metrics:
            _check_metrics_token(settings.metrics.token, settings.auth or models.Auth())
        if settings.auth:
            from duplex_mcp.gateway.config.users import Users, make_auth

            make_auth(settings.auth, settings.url, Users(settings.auth))  # which check the settings
        return settings.model_copy(update=paths)

    def _check_names(self, settings: models.Settings) -> None:
        lists: dict[str, list[str] | None] = {}
        for name, entry in self.layout.entries.items():
            place = self.layout.splits[name].place
            lists[f"{place}.allow"] = entry.allow
            lists |= {f"{place}.tools.{pattern}.allow": tool.allow for pattern, tool in entry.tools.items()}
        if (auth := settings.auth) is None:
            if places := [place for place, names in lists.items() if names is not None]:
                raise ConfigError(f"{places[0]}: the file has no `auth`, so there are no users or groups to allow")
            return
        issued = auth.login or auth.jwt
        if issued and issued.groups_claim:  # only the identity provider knows its groups
            return
        lists |= {f"auth.{'login' if auth.login else 'jwt'}.admit": issued.admit} if issued else {}
        known = {"*", *auth.users, *(group for user in auth.users.values() for group in user.groups)}
        for place, names in lists.items():
            if unknown := [name for name in names or () if name not in known]:
                hint = ". For the identity provider's groups, give `groups_claim`" if issued else ""
                raise ConfigError(f"{place}: `auth.users` has no user or group {unknown[0]!r:.100}{hint}")

    def _check_login_prefixes(self, entries: Mapping[str, Entry]) -> None:
        names: dict[str, str] = {}
        for name, entry in entries.items():
            if entry.source.options.get("login") and (first := names.setdefault(entry.prefix, name)) != name:
                raise ConfigError(
                    f"{self.layout.splits[name].place}.prefix: {first!r} has `login` and this prefix too, so the two "
                    "would share one tool for signing in. Give each its own prefix"
                )

    def _source(self, name: str, model: models.Entry, variables: Variables, has_auth: bool) -> Source | None:
        """None if the entry is turned off."""
        host_part = self.layout.splits[name].host
        if isinstance(model, models.ProxyEntry):
            of_host = replace(variables, syntax=replace(variables.syntax, files=True))
            if self.layout.is_ours and not self.file.holder:
                of_host = _at_home(of_host)
            server = self.file.server(name, host_part, of_host)
            if server is None:
                return None
            return self._proxy(server, self._options(model, variables), of_host.workspace, has_auth)
        restrictions = self.file.restrictions(name, host_part, None)
        if restrictions.is_disabled:
            return None
        if restrictions.tool_filter():
            raise ConfigError("a host's setting filters its tools, which works only for a server. Use `tools`")
        options = self._options(model, variables)
        if isinstance(model, models.SkillsEntry):
            return Source("skills", self._beside(options.pop("skills")), options)
        if "allow_refs" in options:
            options["allow_refs"] = [each if _is_url(each) else self._beside(each) for each in options["allow_refs"]]
        if _is_url(document := options.pop("openapi")):
            return Source("openapi", document, options)
        document = self._beside(document)
        return Source("openapi", document, options, self._digest(Path(document)))

    def _options(self, model: models.Entry, variables: Variables) -> dict[str, Any]:
        options = {key: _expanded(each, key, variables) for key, each in model.given(without=_RULE_KEYS).items()}
        if "ssl" in options:
            options["ssl"] = self._beside(options["ssl"])
            if not os.path.exists(options["ssl"]):
                raise ConfigError(f"ssl: there is no file {options['ssl']}")
        return options

    def _proxy(self, server: ServerConfig, chosen: dict[str, Any], workspace: Path, has_auth: bool) -> Source:
        options = {"name": server.name, "tool_filter": server.tool_filter, **self.defaults}
        if server.url:
            try:
                host, port = urlsplit(server.url).hostname, urlsplit(server.url).port
            except ValueError:  # whose text may quote a password
                raise ConfigError("`url` is not a valid URL. Percent-encode a password that is in it") from None
            if self.port is not None and port == self.port and is_loopback(host or ""):
                raise ConfigError("it is this gateway's own address")
            options["headers"] = server.headers
        else:
            cwd = server.cwd or (str(workspace) if self.layout.is_ours else None)
            # Without `auth` every caller is the owner, whose roots a command may learn.
            options |= {"env": {**server.env, SERVED_ABOVE: self.served}, "cwd": cwd, "share_roots": not has_auth}
            options |= {} if server.inherit_env is None else {"inherit_env": server.inherit_env}
        if login := chosen.pop("login", None):
            url_of_gateway = _expanded(self.layout.settings.url, "url", self.file.variables)
            key = self.machine_key() if self.machine_key and not self.layout.settings.secret_keys else None
            id = gateway_id(self.path, url_of_gateway)
            chosen["login"] = UpstreamLogin(gateway_url=url_of_gateway, _machine_key=key, _gateway=id, **login.given())
        return Source("server", server.target, options | chosen)

    def _without_secrets(self, name: str, source: Source, settings: models.Settings) -> Source:
        """Keep the gateway's secrets from a command that inherits its variables, since every user drives that command.

        With several users, that includes the secrets of other entries, which `allow` may keep from some of them.
        """
        if not (source.options.get("inherit_env") and "env" in source.options):
            return source
        auth = settings.auth or models.Auth()
        secrets = [*settings.secret_keys, *(user.token.strip() for user in auth.users.values() if user.token)]
        secrets += [settings.metrics.token] if settings.metrics else []
        secrets += [auth.jwt.secret] if auth.jwt and auth.jwt.secret else []
        secrets += [auth.login.client_secret] if auth.login else []
        withheld = {OWNER_TOKEN} | {
            variable
            for variable, value in os.environ.items()
            if any(each == value.strip() or (len(each) >= _SECRET_LENGTH and each in value) for each in secrets)
        }
        if settings.auth:
            withheld |= set[str]().union(*self.names_by_entry.values()) - self.names_by_entry[name]
        withheld = withheld & os.environ.keys() - child_environment(None, inherit=False).keys()
        env = dict.fromkeys(sorted(withheld), "") | source.options["env"]
        return replace(source, options={**source.options, "env": env})

    def _beside(self, path: str) -> str:
        return os.path.abspath(self.path.parent / os.path.expanduser(path))

    def _lock(self, path: Path) -> "Contract":
        from duplex_mcp.contract import Contract, ContractError

        self.file.variables.files_read.append(path)
        try:
            return Contract.read(path)
        except ContractError as error:
            advice = "" if path.exists() else f". Write it with: duplex-mcp lock {self.path} -o {path}"
            raise ConfigError(f"lock: {error}{advice}") from None

    def _digest(self, path: Path) -> str:
        self.file.variables.files_read.append(path)
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise ConfigError(f"openapi: cannot read {path}: {error.strerror}") from None


def _at_home(variables: Variables) -> Variables:
    """With the file's own folder as the workspace, so that it does not matter where the gateway is started."""
    folder = variables.folder
    named = dict.fromkeys(("workspaceFolder", "workspaceRoot"), str(folder)) | {"workspaceFolderBasename": folder.name}
    return replace(variables, workspace=folder, predefined={**variables.predefined, **named})


def _check_metrics_token(token: str, auth: models.Auth) -> None:
    if not re.fullmatch("[!-~]+", token):
        raise ConfigError("metrics.token: it must be printable ASCII with no spaces")
    if holders := [name for name, user in auth.users.items() if (user.token or "").strip() == token]:
        raise ConfigError(f"metrics.token: it is also the token of {holders[0]!r}, as whom its holder could then call")


def _tools(entry: models.Entry, variables: Variables, to_lock: bool) -> dict[str, models.Tool]:
    tools = {pattern: _tool(pattern, each, variables, to_lock) for pattern, each in entry.tools.items()}
    if entry.confirm is not None:
        tools["*"] = tools.get("*", models.Tool()).model_copy(update={"confirm": entry.confirm})
    return tools


def _tool(pattern: str, tool: models.Tool, variables: Variables, to_lock: bool) -> models.Tool:
    """A rule with the variables in its fixed values replaced. A description is left as it is written."""
    changes: dict[str, object] = {"allow": None} if to_lock else {}
    if tool.arguments:
        changes["arguments"] = arguments = dict(tool.arguments)
        for name, argument in tool.arguments.items():
            if argument.is_fixed:
                value = _expanded(argument.value, f"tools.{pattern}.arguments.{name}.value", variables)
                arguments[name] = argument.model_copy(update={"value": value})
    return tool.model_copy(update=changes)


def _expanded(value: Any, place: str, variables: Variables) -> Any:
    """A value of the gateway's with its variables replaced. They have one syntax here, whichever host's file it is."""
    if isinstance(value, BaseModel):
        given = {key: getattr(value, key) for key in value.model_fields_set}
        return value.model_copy(update=_expanded(given, place, variables))
    if isinstance(value, Mapping):
        return {key: _expanded(each, place_of(place, key), variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, place, variables) for each in value]
    if not isinstance(value, str):
        return value
    try:
        text = replace(variables, syntax=_SYNTAX).expand(value, "value")
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
    if value.strip() and not text.strip():  # an empty `audit` or `groups_claim` would turn a guard off
        raise ConfigError(f"{place}: its variable or file is empty")
    return text


def _is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))
