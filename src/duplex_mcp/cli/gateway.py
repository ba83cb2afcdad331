"""`duplex-mcp gateway`."""

import asyncio
import hmac
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from duplex_mcp.cli.gateway_token import mark_serving, stored_key, stored_token
from duplex_mcp.cli.run import serving_command
from duplex_mcp.host.logs import notice, set_level
from duplex_mcp.host.source import LiveSource
from duplex_mcp.net import is_loopback
from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.protocol.principal import Principal
from duplex_mcp_types.matrix import REVISIONS

if TYPE_CHECKING:  # these are imported later, with the collector paused
    from duplex_mcp.gateway.config.builder import Gateway
    from duplex_mcp.gateway.config.values import GatewayConfig
    from duplex_mcp.host.applications import Application
    from duplex_mcp.litestar.auth import Identify
    from duplex_mcp.server.server import Server

_OWNER = Principal("owner")
_TOKEN = "DUPLEX_MCP_TOKEN"
_SECONDS = click.FloatRange(0, 10**9, min_open=True)


@dataclass(kw_only=True, slots=True)
class GatewaySource(LiveSource):
    """A gateway's file, and what the command line adds to it."""

    path: Path
    port: int | None
    options: dict[str, Any]
    """For the `Proxy` of each server whose entry does not set them."""
    switched_on: dict[str, object] = field(default_factory=dict)
    """Keys at the top of the file, for those that it lacks."""
    no_token: str | None = None
    """The flag that makes every caller the owner."""
    has_backend: bool = False
    has_level_flag: bool = False
    """Whether --log-level was given, which wins over the file."""
    chosen_token: str = field(default="", repr=False)
    config: "GatewayConfig" = field(init=False, repr=False)
    """What is being served. A worker that starts later gets this, whatever the file holds by then."""
    gateway: "Gateway | None" = None
    """Set in a process that serves."""
    _owners_token: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.path.name

    def files(self) -> Sequence[Path]:
        return self.config.files

    def read(self) -> "GatewayConfig":
        """The file as it is now. A mistake in it raises `click.ClickException`."""
        from duplex_mcp.client import ConfigError
        from duplex_mcp.gateway.config.reader import read_gateway_file

        try:
            config = read_gateway_file(
                self.path,
                defaults=self.options,
                settings=self.switched_on,
                port=self.port,
                to_lock=self._is_inspected(),
                machine_key=stored_key if self.has_backend else None,
            )
        except ConfigError as error:
            raise _failure(str(error)) from None
        if config.settings.auth and self.no_token:
            raise _failure(
                f"{self.path} has `auth`, and with {self.no_token} no caller signs in. Leave out {self.no_token}"
            )
        return config

    def _is_inspected(self) -> bool:
        """Whether `lock` or `diff` has started this gateway. Over HTTP no variable may take the place of `auth`."""
        if self.no_token != "--stdio":
            return False
        from duplex_mcp.contract.lock import is_being_inspected

        return is_being_inspected()

    def defaults(self) -> dict[str, object]:
        settings = self.config.settings
        log = settings.log.given() if settings.log else {}
        flags = {"log_format": log.get("format")}
        if self.no_token != "--stdio":
            flags |= {"access_log": log.get("access"), "drain_delay": settings.drain_delay}
        return {name: value for name, value in flags.items() if value is not None}

    def build(self, config: "GatewayConfig") -> "Gateway":
        from duplex_mcp.gateway.config.builder import build

        for problem in config.problems.values():
            notice(f"Left out: {problem}")
        if not config.entries:
            raise _failure(f"{self.path} has no server that can be used")
        if config.problems and self._is_inspected():
            raise _failure("A lock without the tools of an entry that is left out would withhold them all")
        try:
            return build(config)
        except (ImportError, OSError, ValueError) as error:
            raise _failure(f"{self.path}: {error}") from None

    def server(self) -> "Server":
        self.gateway = self.build(self.config)
        self._set_log_level()
        return self.gateway.server

    def _set_log_level(self) -> None:
        if not self.has_level_flag:
            set_level(self.config.settings.log.level if self.config.settings.log else None)

    def for_http(self) -> "Application":
        from duplex_mcp.host.applications import Application
        from duplex_mcp.litestar import create_app

        server = self.server()
        token = self._owners_token = self.chosen_token if server.auth else self._owner_token()
        return Application.of(create_app(server, identify=None if server.auth else _owner_check(token)))

    def metrics_tokens(self) -> list[str]:
        """Never a user's token, which DUPLEX_MCP_TOKEN may well hold for the client commands."""
        metrics, users = self.config.settings.metrics, self.gateway and self.gateway.users
        tokens = filter(None, [self._owners_token, metrics.token if metrics else None])
        return [token for token in tokens if not (users and users.tokens.find(token))]

    def began_serving(self, host: str, port: int) -> dict[str, str]:
        if auth := self.config.settings.auth:
            return {} if auth.login or auth.jwt else {"Authorization": "Bearer YOUR_TOKEN"}
        if self.no_token:
            return {}
        if self.chosen_token:  # standard output may be a log
            return {"Authorization": f"Bearer ${{{_TOKEN}}}"}
        mark_serving(host, port)
        return {"Authorization": f"Bearer {stored_token()}"}

    def read_change(self) -> "GatewayConfig":
        from duplex_mcp.client import ConfigError
        from duplex_mcp.gateway.config.reload import check_change

        config = self.read()
        try:
            check_change(self.config, config)
        except ConfigError as error:
            raise _failure(str(error)) from None
        return config

    def apply(self, change: object) -> None:
        from duplex_mcp.gateway.config.reload import apply_change
        from duplex_mcp.server.server import state_of

        config = cast("GatewayConfig", change)
        if self.gateway:
            loop = state_of(self.gateway.server).running_services().spawner.loop
            asyncio.run_coroutine_threadsafe(apply_change(self.gateway, self.config, config), loop).result()
        self.config = config
        self._set_log_level()

    def _owner_token(self) -> str | None:
        return None if self.no_token else self.chosen_token or stored_token()


def _failure(message: str) -> click.ClickException:
    from duplex_mcp.cli.terminal import failure  # late, since it imports rich, which is slow

    return failure(message)


def _owner_check(token: str | None) -> "Identify":
    """Takes whoever has the token for the gateway's owner, and refuses everyone else."""
    from duplex_mcp.litestar.exchange import HTTPError

    expected = (token or "").encode()

    def identify(connection: Any) -> Principal:
        for name, value in connection.scope["headers"]:
            if name == b"authorization":
                if value[:7].lower() == b"bearer " and hmac.compare_digest(value[7:].strip(), expected):
                    return _OWNER
                break
        problem = "Send the gateway's token, which it prints when it starts, in the header Authorization: Bearer"
        raise HTTPError(401, MCPError(FORBIDDEN, problem), headers=[(b"www-authenticate", b"Bearer")])

    return identify if token else lambda _: _OWNER


def _print_schema(ctx: click.Context, option: click.Parameter, is_given: bool) -> None:
    if is_given:
        from duplex_mcp.gateway.config.models import json_schema

        click.echo(json.dumps(json_schema(), indent=2))
        ctx.exit()


@serving_command
@click.argument("config", type=click.Path(path_type=Path))
@click.option("--timeout", metavar="SECONDS", type=_SECONDS, help="For one call.  [default: 600]")
@click.option("--max-timeout", metavar="SECONDS", type=_SECONDS, help="For a call with progress.  [default: 3600]")
@click.option("--idle-timeout", metavar="SECONDS", type=_SECONDS, help="Ends an unused process.  [default: 3600]")
@click.option("--max-connections", metavar="N", type=click.IntRange(1), help="Processes or sessions, for each server.")
@click.option(
    "--revision", type=click.Choice(REVISIONS), metavar="R", help="For the servers. By default, the client's."
)
@click.option("--no-auth", is_flag=True, help="Require no token. Only on a loopback address.")
@click.option("--shared", is_flag=True, help="Let all clients share a pool, for servers that keep no state for one.")
@click.option("--inherit-env", is_flag=True, help="Give each server all of your variables, with any secrets in them.")
@click.option("--search", is_flag=True, help="List tools to search and call the others, in place of them all.")
@click.option("--code", is_flag=True, help="Offer run_code, with which a model calls tools from a program.")
@click.option("--check", is_flag=True, help="Serve nothing: check the file, and print who may use what.")
@click.option(
    "--schema",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_schema,
    help="Print the file's JSON Schema, for an editor.",
)
def gateway(
    config: Path, shared: bool, no_auth: bool, search: bool, code: bool, check: bool, **options: float | str | None
) -> GatewaySource:
    """Serve all the servers in a configuration at one endpoint.

    CONFIG is the file of a host, such as Claude, Cursor, VS Code or Codex, in which the gateway has more keys. It may
    be YAML. Tools and prompts are named KEY_NAME. Unless the file has `auth`, clients over HTTP need the token that
    the gateway prints. DUPLEX_MCP_TOKEN sets that token.
    """
    site = click.get_current_context().params
    source = GatewaySource(
        path=config.expanduser().absolute(),
        port=None if site["stdio"] else site["port"],
        options={name: value for name, value in options.items() if value is not None} | {"stateful": not shared},
        switched_on={key: True for key, is_on in {"search": search, "code": code}.items() if is_on},
        no_token="--stdio" if site["stdio"] else "--no-auth" if no_auth else None,
        has_backend=site["backend"] is not None,
        has_level_flag=site["log_level"] is not None,
    )
    if source.no_token == "--no-auth" and not is_loopback(site["host"]):
        raise _failure(f"--no-auth works only on a loopback address, and not on {site['host']!r}")
    if not source.no_token:
        source.chosen_token = os.environ.get(_TOKEN, "").strip().removeprefix("Bearer ")
        if not re.fullmatch("[!-~]*", source.chosen_token):
            raise _failure(f"{_TOKEN} must be printable ASCII with no spaces")
    source.config = source.read()
    if check:
        from duplex_mcp.cli.gateway_check import check_file

        raise click.exceptions.Exit(0 if check_file(source.config) else 1)
    return source
