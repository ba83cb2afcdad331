"""`duplex-mcp gateway --check`: who may use what. It starts no command, sends no request and prints no secret."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import click

from duplex_mcp.client import Client
from duplex_mcp.gateway.config import models
from duplex_mcp.gateway.config.builder import build
from duplex_mcp.gateway.config.values import Entry, GatewayConfig
from duplex_mcp.logs import escape_controls
from duplex_mcp.openapi.document import is_web
from duplex_mcp.protocol.errors import MCPError

WEAK_TOKEN_LENGTH = 16


def check_file(config: GatewayConfig) -> bool:
    """Print the report. False if the gateway would not serve every entry that is turned on."""
    problems = [f"Left out: {problem}" for problem in config.problems.values()]
    for key, entry in config.entries.items():
        try:
            if entry.source.kind != "server" and not is_web(entry.source.target):
                asyncio.run(_list_tools(config, key))
        except (ImportError, MCPError, OSError, ValueError) as error:
            problems.append(f"Server {key!r}: {error}")
    try:
        build(config)
    except (ImportError, OSError, ValueError) as error:
        problems.append(f"{config.path}: {error}")
    if not config.entries:
        problems.append(f"{config.path} has no server that can be used")

    auth = config.settings.auth
    _print_rows("Who may enter", [*_entrants(auth)])
    rows = [row for key, entry in config.entries.items() for row in _rights(key, entry, auth)]
    _print_rows("Who may use what", [*rows, *((key, "nobody: it is turned off") for key in config.disabled)])
    for name, user in auth.users.items() if auth else ():
        if user.token and len(user.token) < WEAK_TOKEN_LENGTH:
            _say(f"Warning: the token of {name} has under {WEAK_TOKEN_LENGTH} characters, and could be guessed", True)
    if not config.settings.url and config.has_upstream_logins:
        _say("Warning: without `url`, only a user on this machine can sign in to a server that has `login`", True)
    for problem in problems:
        _say(problem, True)
    if not problems:
        _say(f"{config.path.name} is valid.")
    return not problems


async def _list_tools(config: GatewayConfig, key: str) -> None:
    """Read an entry's document or folder, and have its rules that match nothing logged."""
    entry = config.entries[key]
    tools = {pattern: tool.model_copy(update={"allow": None}) for pattern, tool in entry.tools.items()}
    alone = replace(config, entries={key: replace(entry, allow=None, tools=tools)})
    server = build(replace(alone, settings=models.Settings(), has_stored_key=False)).server
    async with server.running(), Client(server) as client:
        if entry.source.kind == "openapi":
            async for _ in client.iter_tools():
                pass


def _entrants(auth: models.Auth | None) -> Iterator[tuple[str, str]]:
    if auth is None:
        yield "the owner", "whoever has the gateway's token, or starts it with --stdio or --no-auth"
        return
    way = "login" if auth.login else "JWT"
    for name, user in auth.users.items():
        groups = f", in {', '.join(user.groups)}" if user.groups else ""
        yield name, f"by {'token' if user.token else way}{groups}"
    if issued := auth.login or auth.jwt:
        admitted = ["*"] if issued.admit is None and auth.jwt else issued.admit or []
        if "*" in admitted:
            yield "everyone", f"by {way}, whom the identity provider knows"
        elif admitted and issued.groups_claim:
            yield "others", f"by {way}, if their claim `{issued.groups_claim}` has {' or '.join(admitted)}"


def _rights(key: str, entry: Entry, auth: models.Auth | None) -> Iterator[tuple[str, str]]:
    own_account = "; each signs in there" if entry.source.options.get("login") else ""
    yield key, _who(auth, entry.allow) + own_account
    for pattern, tool in entry.tools.items():
        notes = [_who(auth, entry.allow, tool.allow)] if tool.allow is not None else []
        notes += [f"named {tool.name}"] if tool.name else []
        notes += [f"confirmed if {tool.confirm}" if tool.confirm is not True else "confirmed"] if tool.confirm else []
        fixed = [name for name, each in tool.arguments.items() if each.is_fixed]
        notes += [f"with {', '.join(fixed)} fixed"] if fixed else []
        if notes or tool.enabled is False:
            yield f"  {pattern}", "nobody: it is turned off" if tool.enabled is False else "; ".join(notes)


def _who(auth: models.Auth | None, *rules: Collection[str] | None) -> str:
    """Those who pass every one of these lists of names."""
    if auth is None:
        return "the owner"
    if not (lists := [names for names in rules if names is not None and "*" not in names]):
        return "everyone who may enter"
    users = [
        name
        for name, user in auth.users.items()
        if all(name in names or not set(user.groups).isdisjoint(names) for names in lists)
    ]
    groups = [" or ".join(name for name in names if name not in auth.users) for names in lists]
    issued = auth.login or auth.jwt
    if issued and issued.groups_claim and all(groups):
        return ", ".join([*users, f"whoever is in {', and also in '.join(groups)}"])
    return ", ".join(users) or "nobody"


def _print_rows(title: str, rows: Sequence[tuple[str, str]]) -> None:
    _say(f"{title}:")
    width = max((len(name) for name, _ in rows), default=0)
    for name, text in rows:
        _say(f"  {name:{width}}  {text}")
    _say("")


def _say(line: str, is_error: bool = False) -> None:
    click.echo(escape_controls(line), err=is_error)
