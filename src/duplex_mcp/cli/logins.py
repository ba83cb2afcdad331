"""`duplex-mcp logins`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from duplex_mcp.auth.login.clients import client_name
from duplex_mcp.auth.login.grants import Grant, Grants
from duplex_mcp.auth.login.login import Login, grants_of
from duplex_mcp.auth.login.settings import digest
from duplex_mcp.cli.terminal import failure, output_console, print_json, print_table, print_text, styled
from duplex_mcp.host.logs import LogOptions
from duplex_mcp.host.source import PythonSource, prepare
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.server import state_of

T = TypeVar("T")

_target_argument = click.argument("target", metavar="FILE_OR_MODULE[:OBJECT]")
_backend_option = click.option("--backend", metavar="URL", help="The Redis URL, if the server gets it by --backend.")


@click.group()
def logins() -> None:
    """List and revoke the logins of a server that has a Login."""


@logins.command("list")
@_target_argument
@click.argument("subjects", metavar="[SUBJECT]...", nargs=-1)
@_backend_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_logins(target: str, subjects: tuple[str, ...], backend: str | None, as_json: bool) -> None:
    """Show who is signed in, and with which clients."""

    async def read(grants: Grants) -> list[Grant | None]:
        users = list(map(digest, dict.fromkeys(subjects))) or [user async for user in grants.users()]
        return [await grants.get(id) for user in users for id in await grants.ids_of(user)]

    found = _with_grants(target, backend, read)
    rows = [_summary(grant) for grant in sorted(filter(None, found), key=lambda each: (each.subject, each.rotated_at))]
    if as_json:
        print_json(rows)
    elif rows:
        cells = [[styled(" ".join(v) if isinstance(v, list) else v) for v in row.values()] for row in rows]
        print_table(output_console(), [*map(str.capitalize, rows[0])], cells)
    elif not found:
        print_text("There are no logins.")
    if unopened := len(found) - len(rows):
        raise failure(f"{_count(unopened)} could not be opened: this command needs the workers' secret_keys")


@logins.command()
@_target_argument
@click.argument("subjects", metavar="SUBJECT...", nargs=-1, required=True)
@_backend_option
def revoke(target: str, subjects: tuple[str, ...], backend: str | None) -> None:
    """End all the logins of users, named by the subjects that `list` shows."""

    async def end(grants: Grants) -> list[str]:
        unknown = []
        for subject in dict.fromkeys(subjects):
            ended = await grants.delete_all(subject)
            print_text(f"Ended {_count(ended)} of {subject}")
            if not ended:
                unknown.append(subject)
        return unknown

    if unknown := _with_grants(target, backend, end):
        raise failure(f"There is no login of {', '.join(unknown)} in this backend: `logins list` shows the subjects")


def _with_grants(target: str, backend: str | None, work: Callable[[Grants], Awaitable[T]]) -> T:
    source = PythonSource.parse(target)
    source.check()
    server = source.server()
    if not isinstance(login := server.auth, Login):
        raise failure(f"The Server in {target} has no Login as its auth")
    prepare([server], backend, LogOptions())
    state = state_of(server)
    if not state.backend.shared:
        raise failure(
            f"{target} names no Redis: give the workers' with --backend. Without one, logins are in the memory of the "
            "running server, and all end when it stops"
        )

    async def run() -> T:
        try:
            return await work(grants_of(login, state))
        finally:
            await state.backend.stop()

    try:
        return asyncio.run(run())
    except MCPError as error:
        raise failure(error.message) from None


def _summary(grant: Grant) -> JSONObject:
    return {
        "subject": grant.subject,
        "account": grant.identity.account,
        "client": client_name(grant.client_id),
        "scopes": sorted(grant.scopes),
        "refreshed": _timestamp(grant.rotated_at),
        "expires": _timestamp(grant.expires_at),
    }


def _timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _count(number: int) -> str:
    return f"{number} login{'' if number == 1 else 's'}"
