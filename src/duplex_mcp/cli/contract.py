"""`duplex-mcp lock` and `duplex-mcp diff`."""

import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from duplex_mcp.cli.atomic import replace_file
from duplex_mcp.cli.target import Target, client_command
from duplex_mcp.cli.terminal import failure, harmless, output_console, print_exact, print_json, styled
from duplex_mcp.client import Client, ConfigError
from duplex_mcp.client.config.files import YAML_SUFFIXES, read_text
from duplex_mcp.contract import Contract, ContractChange, ContractError, compare
from duplex_mcp.contract.lock import INSPECTED_VARIABLE
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import MCPError

if TYPE_CHECKING:
    from duplex_mcp.gateway.config.values import Entry

_CANNOT_COMPARE = 2  # as for diff(1), so that a script can tell a failure from a breaking change


@client_command
@click.option("--output", "-o", type=click.Path(path_type=Path), metavar="FILE", help="By default, standard output.")
async def lock(target: Target, output: Path | None) -> None:
    """Write a file of a server's tools, prompts, resources and templates.

    TARGET may also be a gateway's file. The lock then has what all of its users together can list.
    """
    contract = await _fetch(target)
    if output is None:
        print_exact(contract.to_bytes().decode())
        return
    try:
        _write(output, contract.to_bytes())
    except OSError as error:
        raise failure(f"Cannot write {output}: {error.strerror}") from None
    counts = (f"{len(entries)} {kind}{'s' * (len(entries) != 1)}" for kind, entries in contract.definitions.items())
    target.terminal.say(f"Wrote {', '.join(counts)} to {output}")


def _write(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(content)
        return
    if path.exists() and (old := path.read_bytes()).strip() and not _is_lock(old):
        raise failure(f"{path} is not a lock file: remove it first, or choose another name")
    replace_file(path, content)


@client_command
@click.argument("new")
@click.option("--json", "as_json", is_flag=True, help="Print the changes as a JSON array.")
@click.option(
    "--fail-on",
    type=click.Choice(["breaking", "any"]),
    default="breaking",
    show_default=True,
    help="The changes for which the status is 1.",
)
async def diff(target: Target, new: str, as_json: bool, fail_on: str) -> None:
    """Show what changed from OLD to NEW, and whether a client could fail.

    Each is a lock file, - for one on standard input, or a TARGET. The status is 1 for a breaking change, and 2 if the
    two cannot be compared.
    """
    try:
        old_contract, new_contract = [await _contract_of(side) for side in _sides(target, new)]
    except click.ClickException as error:
        error.show()
        raise click.exceptions.Exit(_CANNOT_COMPARE) from None
    except click.exceptions.Exit:  # the server's file has said why it cannot start
        raise click.exceptions.Exit(_CANNOT_COMPARE) from None
    changes = compare(old_contract, new_contract)
    breaking = sum(change.breaking for change in changes)
    if as_json:
        print_json([asdict(change) for change in changes])
    else:
        console = output_console()
        for change in changes:
            verdict = styled("breaking", "red") if change.breaking else styled("safe    ", "green")
            console.print(verdict, styled(_line(change)), soft_wrap=True)
        target.terminal.say(f"{breaking} breaking, {len(changes) - breaking} safe" if changes else "No changes")
    if breaking or (changes and fail_on == "any"):
        raise click.exceptions.Exit(1)


# The arguments are OLD NEW, and the first is the TARGET that every client command has.
diff.params.sort(key=lambda parameter: parameter.name != "target")
diff.params[0].metavar = "OLD"


def _line(change: ContractChange) -> str:
    """One line, in which no character is invisible: a model reads text that a reviewer would otherwise miss."""
    line = f"{' '.join(filter(None, (change.kind, change.name, change.place)))}: {change.message}"
    if line.isprintable():
        return line
    return harmless("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line))


def _sides(old: Target, new: str) -> list[Target]:
    """Both sides, each with the options that are for its sort of target."""
    sides = [old, replace(old, target=new)]
    urls = [side for side in sides if side._is_url]
    if len({tuple(urlsplit(side.target.lower())[:2]) for side in urls}) > 1 and (old.token or old.header):
        raise failure("A token or header would be sent to two different servers: lock each, and compare the files")
    if len(urls) == 1:
        for_url = {"header": (), "login": False, "ca_file": None, "client_cert": None, "client_key": None}
        return [
            replace(side, env=(), inherit_env=None) if side._is_url else replace(side, proxy=None, **for_url)  # type: ignore[arg-type]
            for side in sides
        ]
    return sides


async def _contract_of(side: Target) -> Contract:
    name = side.target
    if _is_gateway_file(name):
        is_lock = False
    elif os.path.exists(name) and not os.path.isdir(name):
        is_lock = name.endswith((".json", ".lock")) or not (name.endswith(".py") or os.access(name, os.X_OK))
    else:
        is_lock = name.endswith((".json", ".lock")) and " " not in name and not side._is_url
    try:
        if name == "-":
            return Contract.parse(sys.stdin.buffer.read())
        return Contract.read(name) if is_lock else await _fetch(side)
    except ContractError as error:
        raise failure(str(error)) from None


def _is_gateway_file(name: str) -> bool:
    path = Path(name)
    if not (os.path.isfile(name) and path.suffix.lower() in (".json", ".jsonc", ".toml", *YAML_SUFFIXES)):
        return False
    try:
        text = read_text(path)
    except ConfigError:
        return False
    has_entries = re.search(r'"(\w*[sS]ervers|mcp|command|url)"', text) is not None
    return not _is_lock(text.encode()) and (has_entries or path.suffix.lower() != ".json")


def _is_lock(content: bytes) -> bool:
    return b'"lockVersion"' in content.replace(b"\0", b"")


async def _gateway_client(target: Target) -> Client:
    """A client of the gateway as it is with no users and no lock."""
    from duplex_mcp.gateway.config.builder import build
    from duplex_mcp.gateway.config.reader import read_gateway_file

    if target.env or target.header:
        raise failure("--env and --header are not for a gateway's file, whose entries have their own")
    defaults = {"inherit_env": bool(target.inherit_env), "start_timeout": target.timeout}
    try:
        config = read_gateway_file(Path(target.target).absolute(), defaults=defaults, to_lock=True)
        if config.problems or not config.entries:  # a lock without an entry's tools would withhold them all
            raise failure(next(iter(config.problems.values()), f"{config.path} has no server that can be used"))
        entries = {key: await _signed_in(key, each, target) for key, each in config.entries.items() if each.is_locked}
        server = build(replace(config, entries=entries), limits=Limits(provider_timeout=target.timeout)).server
    except (ImportError, ValueError) as error:
        raise failure(str(error)) from None
    return Client(server, revision=target.revision, timeout=2 * target.timeout, max_timeout=target.max_timeout)


async def _signed_in(key: str, entry: "Entry", target: Target) -> "Entry":
    """An entry at which each user signs in, with the account of whoever runs this command."""
    options = dict(entry.source.options)
    if not options.pop("login", None):
        return entry
    if not target.login:
        raise failure(f"{key!r} shows its tools only to a user. Add --login to sign in there, or give it `lock: false`")
    options["auth"] = target.login_flags.auth()
    of_client = {name: options[name] for name in options.keys() & {"auth", "headers", "ssl", "proxy"}}
    async with Client(entry.source.target, **of_client):  # here no time limit runs while the user is in the browser
        pass
    return replace(entry, source=replace(entry.source, options=options))


async def _fetch(target: Target) -> Contract:
    try:
        if _is_gateway_file(target.target):
            async with await _gateway_client(target) as client:
                return await Contract.fetch(client)
        if not target._is_url:
            target = replace(target, env=(f"{INSPECTED_VARIABLE}=1", *target.env))
        async with target.connect() as client:
            return await Contract.fetch(client)
    except ContractError as error:
        raise failure(str(error)) from None
    except MCPError as error:
        raise failure(target.explain(error)) from None
