"""The `duplex-mcp` command."""

import click

from duplex_mcp.cli.run import run

__all__ = ["main"]


@click.group(commands=[run], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="duplex-mcp")
def main() -> None:
    """Serve, inspect and call Model Context Protocol servers."""
