"""TARGET, and the options that go with it, for each command that is a client."""

import asyncio
import functools
import logging
import os
import re
import shlex
import shutil
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import click

from duplex_mcp.cli.gateway_token import own_gateway
from duplex_mcp.cli.terminal import Terminal, failure, stdout_set_aside
from duplex_mcp.client import Client, InvalidEntriesError
from duplex_mcp.client.auth import Auth
from duplex_mcp.client.timing import MAX_TIMEOUT
from duplex_mcp.host.loading import folder_of_module
from duplex_mcp.host.source import PythonSource
from duplex_mcp.net import trusting
from duplex_mcp.protocol.errors import ConnectionClosedError, MCPError, RequestTimeoutError
from duplex_mcp_types import Tool
from duplex_mcp_types.json_data import NotJSONError
from duplex_mcp_types.matrix import REVISIONS, STATELESS_REVISIONS
from duplex_mcp_types.tasks import EXTENSION as TASKS


def tls_context(ca_file: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if key and not cert:
        raise failure("--client-key goes with --client-cert")
    if not (ca_file or cert):
        return None
    try:
        context = trusting(ca_file) if ca_file else ssl.create_default_context()
    except OSError as error:
        raise failure(f"--ca-file: cannot read PEM certificates from {ca_file}: {error.strerror}") from None
    try:
        if cert:
            context.load_cert_chain(cert, key)  # OpenSSL asks on the terminal for the password of an encrypted key
    except OSError as error:
        files = f"{cert} and {key}" if key else cert
        raise failure(
            f"--client-cert: cannot read a PEM certificate and its key from {files}: {error.strerror}"
        ) from None
    return context


SECRET_VARIABLE = "DUPLEX_MCP_CLIENT_SECRET"

_FLAGS: dict[str, dict[str, Any]] = {
    "client-id": {"metavar": "ID", "help": "For --login, where a client must be registered beforehand."},
    "client-secret": {"envvar": SECRET_VARIABLE, "show_envvar": True, "help": "The secret of --client-id."},
    "scope": {"metavar": "SCOPE", "multiple": True, "help": "For --login, a scope to ask for. Repeatable."},
    "issuer": {"metavar": "URL", "help": "For --login, the only authorization server to deal with."},
    "redirect-uri": {"metavar": "URL", "help": "For --login, the redirect URI that you registered."},
    "login-param": {"metavar": "NAME=VALUE", "multiple": True, "help": "Added to the login's URL. Repeatable."},
    "resource": {"metavar": "URI", "help": "For --login, the server's identifier at its provider."},
    "no-resource": {"is_flag": True, "help": "For --login, leave out the resource parameter."},
    "assume-pkce": {"is_flag": True, "help": "For --login, where the provider does not declare its PKCE."},
    "allow-tenant-alias": {"is_flag": True, "help": "For --login, accept an Entra tenant such as common."},
    "dpop": {"is_flag": True, "help": "For --login, ask for tokens that are bound to a key."},
}
LOGIN_OPTIONS = [click.option(f"--{flag}", **settings) for flag, settings in _FLAGS.items()]
_FLAG_FOR_OPTION = {
    "pass client_id": "pass --client-id",
    "with issuer=": "with --issuer",
    "as resource=": "as --resource",
    "send_resource=False": "--no-resource",
    "assume_pkce=True": "--assume-pkce",
    "allow_tenant_alias=True": "--allow-tenant-alias",
    "dpop=True": "--dpop",
}


class LoginFlags:
    """The values of the flags, which are taken out of a command's options."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._values = {name: options.pop(name) for name in (flag.replace("-", "_") for flag in _FLAGS)}
        if not self._values["client_id"]:
            self._values["client_secret"] = None  # The variable may be set for another server.

    def require_none(self) -> None:
        for name, value in self._values.items():
            if value:
                raise failure(f"Options such as --{name.replace('_', '-')} go with --login")

    def auth(self) -> Auth:
        from duplex_mcp.oauth import FileTokenStorage, OAuth

        values = dict(self._values)
        parameters = [parameter.partition("=") for parameter in values.pop("login_param")]
        if not all(name and equals for name, equals, _ in parameters):
            raise failure("--login-param takes NAME=VALUE")
        scopes, no_resource = " ".join(values.pop("scope")), values.pop("no_resource")
        try:
            return OAuth(
                storage=FileTokenStorage(Path(click.get_app_dir("duplex-mcp"), "tokens.json")),
                scopes=scopes,
                send_resource=not no_resource,
                authorization_params={name: value for name, _, value in parameters},
                **values,
            )
        except (ImportError, ValueError) as error:
            raise failure(with_flag_names(str(error))) from None


def with_flag_names(message: str) -> str:
    """The message, with a flag in place of each Python option that it recommends."""
    for option, flag in _FLAG_FOR_OPTION.items():
        message = message.replace(option, flag)
    return message


T = TypeVar("T")

INTERRUPTED = 130
TARGET_HELP = "TARGET is a URL, a Python server as FILE_OR_MODULE[:OBJECT], or a quoted command."

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_ADDRESS = re.compile(r"[\w.-]+:\d+(/\S*)?")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:\s*([^\x00-\x1f\x7f]*)", re.ASCII)


@dataclass(frozen=True, kw_only=True, slots=True, repr=False)
class Target:
    target: str
    revision: str | None
    timeout: float
    max_timeout: float
    env: tuple[str, ...]
    inherit_env: bool | None
    header: tuple[str, ...]
    token: str | None
    login: bool
    login_flags: LoginFlags
    ca_file: Path | None
    client_cert: Path | None
    client_key: Path | None
    proxy: str | None
    terminal: Terminal = field(default_factory=Terminal, init=False)

    @asynccontextmanager
    async def connect(self, **options: Any) -> AsyncIterator[Client]:
        file = self._file()
        try:
            client = self._client(file, options)
        except ValueError as error:
            raise failure(str(error)) from None
        async with AsyncExitStack() as stack:
            stack.enter_context(stdout_set_aside())
            try:
                await stack.enter_async_context(client)
            except ConnectionClosedError as error:
                if file and error.data == {"returncode": 1}:  # `run` has said why
                    raise click.exceptions.Exit(1) from None
                raise
            yield client

    def explain(self, error: MCPError) -> str:
        status = error.data.get("status") if isinstance(error.data, dict) else None
        message = f"{error.message:.2000}".rstrip(".")
        if self.login:
            message = with_flag_names(message)
        if isinstance(error, RequestTimeoutError):
            return f"{message}. --{'max-timeout' if 'max_timeout' in message else 'timeout'} allows longer."
        if status == 401 and not self.login:
            return f"{message}. Give a valid token with --token or DUPLEX_MCP_TOKEN, or log in with --login."
        match error.data:
            case {"elicitations": [{"url": str(url)}, *_]}:
                return f"{message}. The server asks you to visit this address, and then to try again: {url}"
            case {"requiredCapabilities": {"extensions": dict(extensions)}} if TASKS in extensions:
                return f"{message}. Add --task, which needs revision {STATELESS_REVISIONS[0]} or later."
            case {"requiredCapabilities": {"roots": _}}:
                return f"{message}. Give it a folder with --root."
        if "CERTIFICATE_VERIFY_FAILED" in message and not self.ca_file:
            return f"{message}. For a private certificate authority, give its file with --ca-file."
        if status == 404:
            return f"{message}. Check the URL's path, which is often /mcp."
        return message

    @property
    def _is_url(self) -> bool:
        return bool(_URL.match(self.target))

    def _client(self, file: PythonSource | None, options: dict[str, Any]) -> Client:
        options = {"revision": self.revision, "timeout": self.timeout, "max_timeout": self.max_timeout, **options}
        if not self.login:
            self.login_flags.require_none()
        if self._is_url:
            if not self.target.lower().startswith(("http://", "https://")):
                raise failure(f"{self.target.partition(':')[0]}:// is not supported: give an http or https URL")
            if self.env or self.inherit_env:
                raise failure("--env and --inherit-env are for a command or a file")
            headers = self._headers()
            has_own = "authorization" in map(str.lower, headers)
            options |= {"ssl": tls_context(self.ca_file, self.client_cert, self.client_key), "proxy": self.proxy}
            url, auth = self.target, None if has_own else self._auth()
            if not (has_own or auth or self.proxy) and (gateway := own_gateway(url)):
                url, auth = gateway
            return Client(url, headers=headers, auth=auth, **options)
        for name in ("login", "header", "ca_file", "client_cert", "client_key", "proxy"):
            if getattr(self, name):
                raise failure(f"--{name.replace('_', '-')} is for a URL")
        options["stderr"] = lambda line: self.terminal.say((line, "dim"))
        # A file is the user's own program, which `run` would give the whole environment.
        options |= {"env": self._env(), "inherit_env": bool(file) if self.inherit_env is None else self.inherit_env}
        if file:  # in a process of its own, where its prints and blocking calls disturb nothing here
            options["revision"] = self.revision or REVISIONS[-1]  # so that one that fails is not started again
            return Client([sys.executable, "-P", "-m", "duplex_mcp", "run", "--stdio", "--", str(file)], **options)
        return Client(self._command(), **options)

    def _file(self) -> PythonSource | None:
        source = PythonSource.parse(self.target)
        if source.is_module:  # a program of the same name comes first
            is_found = not shutil.which(self.target) and folder_of_module(source.location)
            return source if is_found or source.name else None
        if self._is_url or not source.location.endswith(".py"):
            return None
        if " " in self.target and not os.path.exists(source.location):  # as in "python server.py"
            return None
        source.check()
        return source

    def _command(self) -> list[str]:
        if _ADDRESS.fullmatch(self.target):
            raise failure(f"A URL needs its scheme: http://{self.target}")
        words = [self.target] if os.path.isfile(self.target) else _split(self.target)
        words = [os.path.expanduser(word) for word in words]
        program = shutil.which(words[0]) if words else None
        if not program:
            raise failure(f"No such command: {words[0] if words else ''!r}. {TARGET_HELP}")
        return [program, *words[1:]]

    def _env(self) -> dict[str, str]:
        env = {}
        for name, equals, value in (word.partition("=") for word in self.env):
            if not name or not (equals or name in os.environ):
                raise failure(f"--env takes NAME=VALUE, or the name of a variable that is set, not {name!r}")
            env[name] = value if equals else os.environ[name]
        return env

    def _headers(self) -> dict[str, str]:
        matches = [_HEADER.fullmatch(header.strip()) for header in self.header]
        if not all(matches):
            raise failure("--header takes 'Name: value', on one line")
        return {match[1]: match[2] for match in matches if match}

    def _auth(self) -> Auth | str | None:
        if self.login:
            return self.login_flags.auth()
        return (self.token or "").strip().removeprefix("Bearer ") or None


def _split(command: str) -> list[str]:
    """As a POSIX shell would, except that on Windows a backslash is part of a path."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape = ""
    return list(words)


_PEM_FILE: dict[str, Any] = {"type": click.Path(exists=True, dir_okay=False, path_type=Path), "metavar": "FILE"}
_OPTIONS = [
    click.argument("target"),
    click.option("--revision", type=click.Choice(REVISIONS), metavar="R", help="By default, the newest in common."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        default=60,
        show_default=True,
        metavar="SECONDS",
        help="For each request, without the time spent at prompts. Progress starts it again.",
    ),
    click.option(
        "--max-timeout",
        type=click.FloatRange(0, min_open=True),
        default=MAX_TIMEOUT,
        show_default=True,
        metavar="SECONDS",
        help="The most to which progress extends a request.",
    ),
    click.option("--env", "-e", multiple=True, metavar="NAME[=VALUE]", help="A variable for the server. Repeatable."),
    click.option(
        "--inherit-env/--no-inherit-env",
        default=None,
        help="Give the server all of your variables. By default a file gets them, and a command does not.",
    ),
    click.option("--header", "-H", multiple=True, metavar="'NAME: VALUE'", help="An HTTP header. Repeatable."),
    click.option("--token", envvar="DUPLEX_MCP_TOKEN", show_envvar=True, metavar="TOKEN", help="A bearer token."),
    click.option("--login", is_flag=True, help="Log in through the browser, or use the tokens of an earlier login."),
    *LOGIN_OPTIONS,
    click.option("--ca-file", **_PEM_FILE, help="Certificate authorities to trust besides the system's, in PEM."),
    click.option("--client-cert", **_PEM_FILE, help="A client certificate in PEM, with or without its key."),
    click.option("--client-key", **_PEM_FILE, help="The key of --client-cert, if it is in a file of its own."),
    click.option("--proxy", metavar="URL", help="An HTTP proxy, in place of the one that the environment names."),
    click.option("--trace", is_flag=True, help="Print each message on standard error, with secrets masked."),
]


def client_command(body: Callable[..., Coroutine[Any, Any, None]]) -> click.Command:
    """Make a command of `async def body(target, ...)`, in which a server's failure is one line."""

    @functools.wraps(body)
    def command(trace: bool, **options: Any) -> None:
        options["login_flags"] = LoginFlags(options)
        target = Target(**{option.name: options.pop(option.name) for option in fields(Target) if option.init})
        if trace:
            from duplex_mcp.host.trace import start_tracing

            start_tracing(target.terminal.show_styled)
        try:
            asyncio.run(body(target, **options))
        except MCPError as error:
            raise failure(target.explain(error)) from None
        except NotJSONError as error:
            raise failure(f"The server's answer is not JSON: {error}") from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(INTERRUPTED) from None

    for option in reversed(_OPTIONS):
        option(command)
    return click.command(epilog=TARGET_HELP)(command)


async def tools_of(client: Client) -> list[Tool]:
    return [] if client.server_capabilities.tools is None else await valid_entries(client.iter_tools())


async def valid_entries(entries: AsyncIterator[T]) -> list[T]:
    """A list without its invalid entries, which are named on standard error."""
    valid = []
    try:
        async for entry in entries:
            valid.append(entry)
    except InvalidEntriesError as error:
        logging.getLogger("duplex_mcp.cli").warning("%s", error.message)
    return valid
