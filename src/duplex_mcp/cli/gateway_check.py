"""`duplex-mcp gateway --check`: who may use what. It calls no tool and prints no secret."""

import asyncio
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import click

from duplex_mcp.auth.named_tokens import default_id
from duplex_mcp.client import Client
from duplex_mcp.gateway.config import models
from duplex_mcp.gateway.config.builder import Gateway, build
from duplex_mcp.gateway.config.values import Entry, GatewayConfig
from duplex_mcp.limits import Limits
from duplex_mcp.logs import escape_controls
from duplex_mcp.openapi.document import is_web
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import META_PARTIAL
from duplex_mcp_types.method_names import TOOLS_LIST

WEAK_TOKEN_LENGTH = 16
LIST_SECONDS = 15.0


def check_file(config: GatewayConfig) -> bool:
    """Print the report. False if an entry that is turned on would not be served, or a guard names no tool."""
    problems = [f"Left out: {problem}" for problem in config.problems.values()]
    unchecked: list[str] = []
    try:
        build(config)
        asyncio.run(_try_entries(config, problems, unchecked))
    except (ImportError, MCPError, OSError, ValueError) as error:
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
    if unchecked:
        _say(f"The rules of {', '.join(unchecked)} were not checked, since the tools there could not be listed.")
    for problem in problems:
        _say(problem, True)
    if not problems:
        _say(f"{config.path.name} is valid.")
    return not problems


async def _try_entries(config: GatewayConfig, problems: list[str], unchecked: list[str]) -> None:
    """Read the local documents and folders, and compare each entry's rules with its tools."""
    local = {key: each for key, each in config.entries.items() if _is_local(each)}
    async with (gateway := _open_gateway(config, local)).server.running():  # which finds two tools with one name
        unread = await gateway.unread_documents()
    problems += unread.values()
    keys = [key for key, each in config.entries.items() if each.tools.keys() - {"*"} and key not in unread]
    for key, unmatched in zip(keys, await asyncio.gather(*(_unmatched(config, key) for key in keys)), strict=True):
        unchecked += [key] if unmatched is None else []
        problems += [
            f"Server {key!r} has no tool {name!r}, so its rule guards nothing. Correct the name, or remove the rule"
            for name in unmatched or ()
            if _is_guard(name, config.entries[key].tools[name])
        ]


def _is_local(entry: Entry) -> bool:
    return entry.source.kind != "server" and not is_web(entry.source.target)


def _is_guard(name: str, tool: models.Tool) -> bool:
    """A pattern may be there for tools that do not exist yet, so one that matches nothing is only logged."""
    hides = any(each.is_fixed or each.hidden for each in tool.arguments.values())
    return {"*", "?"}.isdisjoint(name) and bool(tool.allow is not None or tool.confirm or not tool.enabled or hides)


async def _unmatched(config: GatewayConfig, key: str) -> list[str] | None:
    """The keys of an entry's rules that match none of its tools. None if those cannot be listed."""
    entry = config.entries[key]
    if entry.source.options.get("login"):
        return None
    if entry.source.kind == "server" and isinstance(entry.source.target, list):  # what it prints may hold a secret
        quiet = {**entry.source.options, "stderr": subprocess.DEVNULL}
        entry = replace(entry, source=replace(entry.source, options=quiet))
    gateway = _open_gateway(config, {key: entry})
    async with Client(gateway.server) as client:
        params: dict[str, object] | None = {}
        while params is not None and entry.source.kind != "skills":
            page = await client.request_raw(TOOLS_LIST, params)
            if page.get("_meta", {}).get(META_PARTIAL):
                return None
            params = {"cursor": page["nextCursor"]} if page.get("nextCursor") else None
    [mount] = gateway.mounts_of(gateway.sources[key])
    return [name for name in entry.tools if mount.tools and mount.tools.is_unmatched(name)]


def _open_gateway(config: GatewayConfig, entries: Mapping[str, Entry]) -> Gateway:
    """These entries alone, with nobody kept from any tool."""

    def opened(entry: Entry) -> Entry:
        tools = {pattern: tool.model_copy(update={"allow": None}) for pattern, tool in entry.tools.items()}
        return replace(entry, allow=None, tools=tools)

    config = replace(config, settings=models.Settings(), entries={key: opened(each) for key, each in entries.items()})
    return build(config, limits=Limits(provider_timeout=LIST_SECONDS))


def _entrants(auth: models.Auth | None) -> Iterator[tuple[str, str]]:
    if auth is None:
        yield "the owner", "whoever has the gateway's token, or starts it with --stdio or --no-auth"
        return
    way = "login" if auth.login else "JWT"
    for name, user in auth.users.items():
        groups = f", in {', '.join(user.groups)}" if user.groups else ""
        id = user.id
        if not id and user.token and len(user.token) >= WEAK_TOKEN_LENGTH:  # a short one could be found from its hash
            id = default_id(name, user.token)
        yield name, f"by {'token' if user.token else way}{groups}" + (f"; id {id!r}" if id else "")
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
