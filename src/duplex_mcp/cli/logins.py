"""`duplex-mcp logins`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import click

from duplex_mcp.auth.login.clients import client_name
from duplex_mcp.auth.login.grants import Grant, Grants
from duplex_mcp.auth.login.login import Login, grants_of
from duplex_mcp.auth.login.settings import digest
from duplex_mcp.cli.gateway import GatewaySource
from duplex_mcp.cli.terminal import failure, output_console, print_json, print_table, print_text, styled
from duplex_mcp.client.config.files import CONFIG_SUFFIXES
from duplex_mcp.gateway.login.logins import Logins
from duplex_mcp.gateway.login.store import LoginStore, UserLogin, subject_of
from duplex_mcp.gateway.proxy import options_in
from duplex_mcp.host.logs import LogOptions
from duplex_mcp.host.source import PythonSource, prepare
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.runtime.sealing import Keyring
from duplex_mcp.server.server import Server, state_of

T = TypeVar("T")

_COLUMNS = ("subject", "account", "client", "upstream", "scopes", "refreshed", "expires")

_target_argument = click.argument("target", metavar="FILE_OR_MODULE[:OBJECT]")
_backend_option = click.option("--backend", metavar="URL", help="The Redis URL, if the server gets it by --backend.")


class _Records(NamedTuple):
    """Where a server keeps logins: its own, if it has a Login, and those at each upstream that has `login`."""

    grants: Grants | None
    upstreams: list[Logins]


@click.group()
def logins() -> None:
    """List and revoke users' logins: at a server that has a Login, and at a gateway's upstreams."""


@logins.command("list")
@_target_argument
@click.argument("subjects", metavar="[SUBJECT]...", nargs=-1)
@_backend_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_logins(target: str, subjects: tuple[str, ...], backend: str | None, as_json: bool) -> None:
    """Show who is signed in, and with which clients."""

    async def read(records: _Records) -> list[JSONObject | None]:
        found: list[JSONObject | None] = []
        if grants := records.grants:
            users = list(map(digest, dict.fromkeys(subjects))) or [user async for user in grants.users()]
            opened = [await grants.get(id) for user in users for id in await grants.ids_of(user)]
            found += [_summary(grant) if grant else None for grant in opened]
        for logins in records.upstreams:
            for user in await logins.store.users(*subjects):
                if await logins.store.has_record(user):
                    login = await logins.store.login_of(user)
                    found.append(_upstream_summary(logins.name, login) if login else None)
        return found

    found = _with_records(target, backend, read)
    rows = sorted(filter(None, found), key=lambda each: (each["subject"], each["refreshed"]))
    if as_json:
        print_json(rows)
    elif rows:
        columns = [name for name in _COLUMNS if any(name in row for row in rows)]
        values = [[row.get(name, "") for name in columns] for row in rows]
        cells = [[styled(" ".join(v) if isinstance(v, list) else v) for v in row] for row in values]
        print_table(output_console(), [*map(str.capitalize, columns)], cells)
    elif not found:
        print_text("There are no logins.")
    if unopened := len(found) - len(rows):
        raise failure(f"{_count(unopened)} could not be opened: this command needs the workers' secret_keys")


@logins.command()
@_target_argument
@click.argument("subjects", metavar="SUBJECT...", nargs=-1, required=True)
@_backend_option
@click.option("--upstream", metavar="NAME", help="End only their logins at this upstream of a gateway.")
def revoke(target: str, subjects: tuple[str, ...], backend: str | None, upstream: str | None) -> None:
    """End all the logins of users, named by the subjects that `list` shows."""

    async def end(records: _Records) -> list[str]:
        unknown, upstreams = [], [each for each in records.upstreams if upstream in (None, each.name)]
        if upstream is not None and not upstreams:
            raise failure(f"{target} has no upstream {upstream!r} with `login`")
        for subject in dict.fromkeys(subjects):
            ended = await records.grants.delete_all(subject) if records.grants and upstream is None else 0
            withdrawals = [each for logins in upstreams for each in await logins.withdraw_subject(subject)]
            ended += len(withdrawals)
            print_text(f"Ended {_count(ended)} of {subject}")
            for each in withdrawals:
                print_text(f"  {each.upstream}: {'revoked there too' if each.is_revoked else 'not revoked there'}")
            if not ended:
                unknown.append(subject)
        return unknown

    if unknown := _with_records(target, backend, end):
        raise failure(f"There is no login of {', '.join(unknown)} in this backend: `logins list` shows the subjects")


def _with_records(target: str, backend: str | None, work: Callable[[_Records], Awaitable[T]]) -> T:
    server = _server_in(target)
    login, proxies = server.auth, [each for each in options_in(state_of(server).catalog) if each.login]
    if not (isinstance(login, Login) or proxies):
        raise failure(f"The Server in {target} has no Login as its auth, and no upstream with `login`")
    prepare([server], backend, LogOptions())
    state = state_of(server)
    if not state.backend.shared:
        raise failure(
            f"{target} names no Redis: give the workers' with --backend. Without one, logins are in the memory of the "
            "running server, and all end when it stops"
        )

    keyring = Keyring(state.secret_keys, state.backend)
    try:
        upstreams = [Logins(each, LoginStore(each, state.backend, keyring)) for each in proxies]
    except ValueError as error:
        raise failure(str(error)) from None

    async def run() -> T:
        try:
            return await work(_Records(grants_of(login, state) if isinstance(login, Login) else None, upstreams))
        finally:
            await state.backend.stop()

    try:
        return asyncio.run(run())
    except MCPError as error:
        raise failure(error.message) from None


def _server_in(target: str) -> Server:
    if (path := Path(target).expanduser()).suffix.lower() in CONFIG_SUFFIXES:
        gateway = GatewaySource(path=path.absolute(), port=None, options={}, has_backend=True)
        return gateway.build(gateway.read()).server
    source = PythonSource.parse(target)
    source.check()
    return source.server()


def _upstream_summary(upstream: str, login: UserLogin) -> JSONObject:
    return {
        "subject": subject_of(login.owner),
        "upstream": upstream,
        "scopes": sorted(login.grant.scopes),
        "refreshed": _timestamp(login.grant.issued_at),
        "expires": _timestamp(login.expires_at),
    }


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
