"""The `duplex-mcp` command."""

import os
from importlib import import_module

import click

__all__ = ["main"]

# The module that defines each command.
_COMMANDS = {
    "run": "run",
    "dev": "dev",
    "gateway": "gateway",
    "install": "install",
    "inspect": "inspect",
    "call": "requests",
    "read": "requests",
    "prompt": "requests",
    "stubs": "stubs",
    "lock": "contract",
    "diff": "contract",
    "generate": "generate",
    "calls": "calls",
    "logins": "logins",
    "matrix": "matrix",
}


class _LateGroup(click.Group):
    """Imports only the command that runs: a host that starts `run --stdio` waits for every import."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _COMMANDS.get(cmd_name)
        return getattr(import_module(f"{__name__}.{module}"), cmd_name) if module else None


@click.group(cls=_LateGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="duplex-mcp")
@click.option(
    "--directory",
    metavar="FOLDER",
    type=click.Path(exists=True, file_okay=False),
    help="Run as if started in this folder.",
)
def main(directory: str | None) -> None:
    """Serve, inspect and call Model Context Protocol servers."""
    if directory:
        os.chdir(directory)
