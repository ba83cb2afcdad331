"""`duplex-mcp dev`."""

import signal
from contextlib import suppress

import click

from duplex_mcp.cli.inspector import Inspector
from duplex_mcp.host.logs import LogOptions
from duplex_mcp.host.source import PythonSource, Ready, Site
from duplex_mcp.host.supervisor import supervise

_HOST = "127.0.0.1"
_INSPECTORS_ERAS = {"stateless": "modern", "session": "legacy"}


@click.command()
@click.argument("target", metavar="FILE_OR_MODULE[:OBJECT]")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option(
    "--era",
    type=click.Choice(list(_INSPECTORS_ERAS)),
    default="stateless",
    show_default=True,
    help="What the Inspector speaks. A session ends at each reload.",
)
@click.option("--token", envvar="DUPLEX_MCP_TOKEN", show_envvar=True, help="A bearer token for the Inspector to send.")
@click.option("--no-open", is_flag=True, help="Print the Inspector's link, and open no browser.")
@click.option("--no-inspector", is_flag=True, help="Only serve, reload and print the messages.")
def dev(target: str, port: int, era: str, token: str | None, no_open: bool, no_inspector: bool) -> None:
    """Serve a file with reload, print each message, and open the MCP Inspector on it.

    The Inspector needs Node.js. It can call each tool, and shows the server's Apps.
    """
    source = PythonSource.parse(target)
    source.check()
    site = Site(source=source, host=_HOST, port=port, reload=True, is_dev=True, logs=LogOptions(trace=True))
    token = (token or "").strip().removeprefix("Bearer ")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        Inspector(era=_INSPECTORS_ERAS[era], token=token, opens_browser=not no_open) as inspector,
    ):

        def on_ready(ready: Ready) -> None:
            urls = {f"http://{_HOST}:{ready.port}{each.path}": each.name for each in ready.endpoints}
            for url, name in urls.items():
                click.echo(f"Serving {click.style(name, bold=True)} at {click.style(url, fg='cyan')}")
            click.echo("It reloads when you save a Python file. Ctrl+C stops it.\n")
            if not no_inspector:
                inspector.open(next(iter(urls)))

        supervise(site, on_ready)
