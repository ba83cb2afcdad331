"""The command with which a host starts a server or a gateway, from any folder and without this shell's settings."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import click

from duplex_mcp.cli.terminal import failure, harmless
from duplex_mcp.client import ServerConfig
from duplex_mcp.client.config.files import CONFIG_SUFFIXES, find, read_document
from duplex_mcp.host.source import PythonSource
from duplex_mcp.openapi.masking import Masker
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp_types.matrix import REVISIONS

START_TIMEOUT = 60.0
LINES_SHOWN = 10

_FROM_EVERY_HOST = frozenset({"HOME", "USER", "LOGNAME", "PATH", "APPDATA", "LOCALAPPDATA", "USERPROFILE"})


@dataclass(frozen=True, slots=True)
class Launch:
    command: list[str]
    """Its last word names the file or module."""
    stem: str
    values: dict[str, str]
    """Search paths, which are no secrets."""
    variables: list[str]
    """The names of those that a gateway's file reads."""
    gateway_file: Path | None = None


def launch_of(target: str, *, for_project: bool) -> Launch:
    """Raises ConfigError or a ClickException."""
    values = _search_path("PYTHONPATH")
    if (path := Path(os.path.abspath(os.path.expanduser(target)))).suffix.lower() in CONFIG_SUFFIXES:
        variables, has_bare_commands = _needs_of_gateway(path)
        values |= _search_path("PATH") if has_bare_commands else {}
        command = [*_python_in(path, for_project), "gateway", "--stdio", str(path)]
        return Launch(command, "gateway" if path.stem.lstrip(".") == "mcp" else path.stem, values, variables, path)
    source = PythonSource.parse(os.path.expanduser(target))
    source.check()
    if source.is_module:
        return Launch([*_python_in(None, for_project), "run", "--stdio", str(source)], source.location, values, [])
    path = Path(os.path.abspath(source.location))
    named = str(PythonSource(str(path), source.name))
    return Launch([*_python_in(path, for_project), "run", "--stdio", named], path.stem, values, [])


def _python_in(file: Path | None, for_project: bool) -> list[str]:
    """The interpreter's own path is not resolved, since that would lead out of its virtual environment."""
    here = Path.cwd()
    folder = here if for_project or file is None or file.is_relative_to(here) else file.parent
    return [os.path.abspath(sys.executable), "-P", "-m", "duplex_mcp", "--directory", str(folder)]


def _search_path(name: str) -> dict[str, str]:
    folders = dict.fromkeys(os.path.abspath(each) for each in os.environ.get(name, "").split(os.pathsep) if each)
    return {name: os.pathsep.join(folders)} if folders else {}


def _needs_of_gateway(path: Path) -> tuple[list[str], bool]:
    """The variables that the file reads, and whether it has a command that is looked up in PATH."""
    from duplex_mcp.gateway.config.reader import read_gateway_file

    if find(read_document(path), "auth") is not None:
        raise failure(
            f"{path} has `auth`, so no host can start it. Serve it with `duplex-mcp gateway`, and use its URL."
        )
    config = read_gateway_file(path)
    if config.problems or not config.entries:
        raise failure(next(iter(config.problems.values()), f"{path} has no server that can be used"))
    targets = [entry.source.target for entry in config.entries.values()]
    has_bare_commands = any(isinstance(each, list) and not os.path.dirname(each[0]) for each in targets)
    return sorted(config.variables & os.environ.keys() - _FROM_EVERY_HOST), has_bare_commands


def try_out(server: ServerConfig, secrets: Iterable[str]) -> str:
    """Start it as a host would, and return the name that it gives."""
    lines: deque[str] = deque(maxlen=LINES_SHOWN)
    bare = {"PATH": os.defpath} if os.name == "posix" else {}
    server = replace(server, env=bare | dict(server.env), cwd=server.cwd or Path.cwd().anchor)

    async def start() -> str:
        async with server.client(revision=REVISIONS[-1], timeout=START_TIMEOUT, stderr=lines.append) as client:
            return client.server_info.name if client.server_info else ""

    try:
        return asyncio.run(start())
    except MCPError as error:
        click.echo(harmless(Masker(secrets).text("\n".join(lines) or error.message)), err=True)
        raise failure(
            "The server does not start as a host would start it, without this shell's variables, so nothing was "
            "written. --env NAME gives it a variable, and --no-check installs it as it is."
        ) from None


def is_temporary_python() -> bool:
    """Whether this Python's environment is in a cache, as one of `uvx` is. A cache's folder has this tag."""
    return any((folder / "CACHEDIR.TAG").exists() for folder in Path(sys.prefix).parents)
