"""The command: what goes into the entry, what that changes, and what is said about it."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import click
from filelock import FileLock

from duplex_mcp.cli.install.config_file import ConfigFile
from duplex_mcp.cli.install.editing import Keys
from duplex_mcp.cli.install.hosts import HOSTS, Host
from duplex_mcp.cli.install.launch import Launch, is_temporary_python, launch_of, try_out
from duplex_mcp.cli.terminal import failure, print_text
from duplex_mcp.client.config.entries import URL_KEYS, parse_entry
from duplex_mcp.client.config.files import ConfigError, find, find_mapping
from duplex_mcp.client.config.reader import HostFile
from duplex_mcp.client.config.variables import Variables
from duplex_mcp.protocol.jsonrpc import JSONObject

LOCK_TIMEOUT = 30

_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HIDDEN = "(hidden)"


class _Change(NamedTuple):
    """One value of an entry. None stands for its absence."""

    keys: Keys
    old: object
    new: object

    @property
    def loses(self) -> bool:
        if isinstance(self.old, list) and isinstance(self.new, list) and self.keys != ("args",):
            return any(each not in self.new for each in self.old)
        return self.old is not None


@click.command()
@click.argument("target", metavar="FILE")
@click.option("--into", "host_name", type=click.Choice(list(HOSTS)), required=True, help="The host.")
@click.option("--name", help="The entry's name. By default, the server's own.")
@click.option(
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="A variable that the server needs. The host passes on its own, so no value is written. Repeatable.",
)
@click.option("--user", is_flag=True, help="Change your own file for that host, and not this project's.")
@click.option(
    "--replace", "may_replace", is_flag=True, help="Change an entry that is there. A copy of the file is kept."
)
@click.option("--no-check", is_flag=True, help="Do not start the server first to see that it works.")
@click.option("--dry-run", is_flag=True, help="Show the change, and write nothing.")
def install(
    target: str,
    host_name: str,
    name: str | None,
    env: tuple[str, ...],
    user: bool,
    may_replace: bool,
    no_check: bool,
    dry_run: bool,
) -> None:
    """Add a server or a gateway to a host's configuration.

    FILE is as for `run`, or is a gateway's file. The project is the current folder.
    """
    host = HOSTS[host_name]
    is_shared = bool(host.project_file) and not user
    path = Path.cwd() / host.project_file if host.project_file and is_shared else host.user_file()
    if name is not None and not _NAME.fullmatch(name):
        raise failure("--name takes up to 64 ASCII letters, digits, - and _, and begins with a letter or a digit")
    try:
        launch, file = launch_of(target, for_project=is_shared), ConfigFile(path, host.section)
        if launch.gateway_file and launch.gateway_file.resolve() == path.resolve():
            raise failure(f"The gateway would start itself from {path}. Move the servers to another file first.")
        name = name or next((key for key, each in file.entries.items() if _starts(each, launch)), None)
        given, passed = _environment(env, host, launch, file, name, is_shared)
        variables = HostFile(path, {host.section: {}}).variables
        if host.reference:
            _require_literal(variables, host, [*launch.command, *launch.values.values()], given)
        entry = host.entry(launch.command, launch.values | given, passed)
        if not no_check:
            server = parse_entry("", _merged(file.entries.get(name or ""), entry, host, launch), variables, None)
            own_name = try_out(server, [value for key, value in server.env.items() if key not in launch.values])
            name = name or (None if launch.gateway_file else _as_name(own_name))
        name = name or _as_name(launch.stem) or "server"
        _install(
            host, path, name, entry, launch, hidden=given, is_shared=is_shared, may_replace=may_replace, dry_run=dry_run
        )
    except ConfigError as error:
        raise failure(str(error)) from None
    except OSError as error:
        raise failure(f"Cannot change {path}: {error}") from None
    if passed:
        print_text(f"{host.title} must have {', '.join(passed)} in its own environment.")
    if is_temporary_python():
        print_text("This Python is in a cache, which may be emptied. For a lasting entry, use a virtual environment.")


def _environment(
    words: Sequence[str], host: Host, launch: Launch, file: ConfigFile, name: str | None, is_shared: bool
) -> tuple[dict[str, str], list[str]]:
    """The values to write, and the names of the variables for the host to pass on. Any value may be a secret."""
    given, passed = dict[str, str](), list[str]()
    for variable, equals, value in (word.partition("=") for word in words):
        if not _VARIABLE.fullmatch(variable):
            raise failure("--env takes NAME or NAME=VALUE, where NAME has only letters, digits and _")
        if equals and is_shared:
            raise failure(
                f"A project's file is shared, so the value of {variable} is not written there. Give --env {variable} "
                f"to pass on the one that {host.title} has, or add --user to write it into your own file."
            )
        if not equals and host.passes_variables:
            passed.append(variable)
        elif equals or variable in os.environ:
            given[variable] = value if equals else os.environ[variable]
        else:
            raise failure(f"{variable} is not set, and {host.title} needs its value in the file")
    if given and (reason := file.exposure()):
        raise failure(f"No value of a variable is written into {file.path}, since {reason}")
    old = file.entries.get(name or "")
    present = find_mapping(old, "env") if _starts(old, launch) else {}
    needed = [each for each in launch.variables if each not in given and each not in present]
    if needed and not host.passes_variables:
        options = " ".join(f"--env {each}" for each in needed)
        raise failure(f"{host.title} passes on no variables. To copy the gateway's into its file, add {options}")
    return given, list(dict.fromkeys([*passed, *needed]))


def _require_literal(variables: Variables, host: Host, paths: Sequence[str], given: Mapping[str, str]) -> None:
    """Hosts have no way to quote what looks like one of their variables."""
    for what, text in [*((repr(each), each) for each in paths), *((f"the value of {k}", v) for k, v in given.items())]:
        with suppress(ConfigError):
            if variables.expand(text, "value") == text:
                continue
        raise failure(f"{host.title} would take the $ in {what} for a variable")


def _as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[:64].strip("-")


def _starts(entry: object, launch: Launch) -> bool:
    """Whether an entry is an earlier one for the same file."""
    args = find(entry, "args")
    return isinstance(args, list) and "duplex_mcp" in args and ("--stdio", launch.command[-1]) in pairwise(args)


def _merged(old: object, entry: JSONObject, host: Host, launch: Launch) -> JSONObject:
    """An earlier entry for the same file keeps what its user has added. Another server's settings are dropped."""
    if not _starts(old, launch):
        return entry
    merged: JSONObject = {**find_mapping(old), **entry}
    if "env" in entry:
        merged["env"] = {**find_mapping(old, "env"), **entry["env"]}
    if host.names_key and host.names_key in entry and isinstance(names := find(old, host.names_key), list):
        merged[host.names_key] = names + [each for each in entry[host.names_key] if each not in names]
    return merged


def _changes(old: object, new: object, keys: Keys = ()) -> Iterator[_Change]:
    """Removals come last, so that a new key still finds the entry's place in the file."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in dict.fromkeys([*new, *old]):
            yield from _changes(old.get(key), new.get(key), (*keys, key))
    elif old != new:
        yield _Change(keys, old, new)


def _install(
    host: Host,
    path: Path,
    name: str,
    entry: JSONObject,
    launch: Launch,
    *,
    hidden: Mapping[str, str],
    is_shared: bool,
    may_replace: bool,
    dry_run: bool,
) -> None:
    folder = Path(click.get_app_dir("duplex-mcp"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(folder / "install.lock", timeout=LOCK_TIMEOUT):
        file = ConfigFile(path, host.section)  # the host may have written to it while the server was tried
        old = file.entries.get(name)
        if not (changes := list(_changes(old, _merged(old, entry, host, launch)))):
            print_text(f"{name} is in {path} already.")
            return
        lines = [
            *(line for each in changes for line in _lines("-", each.keys, each.old, None)),
            *(line for each in changes for line in _lines("+", each.keys, each.new, hidden)),
        ]
        loses = any(each.loses for each in changes)
        if loses and not (may_replace or dry_run):
            print_text("\n".join([f"{path} has another entry {name}. This would change in it:", *lines]))
            raise failure("Nothing was written. Add --replace to change that entry, or --name to add another.")
        content = file.changed([((host.section, name, *each.keys), each.new) for each in changes])
        if dry_run:
            print_text("\n".join([f"Would {'add' if old is None else 'change'} {name} in {path}:", *lines]))
            return
        file.check_replaceable()
        copy = file.keep_copy(folder / "replaced") if loses else None
        file.write(content, is_private=not is_shared)
    heading = f"Added {name} to {path}:" if old is None else f"Changed {name} in {path}:"
    print_text("\n".join([heading, *lines, *([f"The earlier file is kept as {copy}"] if copy else []), host.next_step]))


def _lines(sign: str, keys: Keys, value: object, hidden: Mapping[str, str] | None) -> Iterator[str]:
    """`hidden` has the variables whose values are not shown. It is None for an old value, which may hold any secret."""
    if isinstance(value, Mapping) and value:
        for key, each in value.items():
            yield from _lines(sign, (*keys, key), each, hidden)
    elif value is not None:
        if hidden is None:
            shown = _old_value(keys, value)
        else:
            is_hidden = keys[:1] == ("env",) and keys[-1] in hidden
            shown = _HIDDEN if is_hidden else json.dumps(value, ensure_ascii=False)
        yield f"  {sign} {'.'.join(keys) or 'entry'}: {shown}"


def _old_value(keys: Keys, value: object) -> str:
    """Enough to tell which server it was."""
    if len(keys) == 1 and isinstance(value, str):
        if keys[0] in ("type", "command") and re.fullmatch(r"[\w./:\\~-]+", value):
            return json.dumps(value, ensure_ascii=False)
        with suppress(ValueError):
            if keys[0] in URL_KEYS and (hostname := urlsplit(value).hostname):
                return f"at {hostname}"
    return _HIDDEN
