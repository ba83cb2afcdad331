"""`duplex-mcp run`."""

import signal
from contextlib import suppress

import click

from duplex_mcp.cli.collector import starting_up
from duplex_mcp.cli.loading import ServerFile
from duplex_mcp.protocol.errors import MCPError

_STDIO_PARAMETERS = ("target", "stdio", "backend")


@click.command()
@click.argument("target", metavar="FILE[:OBJECT]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--stdio", is_flag=True, help="Serve on standard input and output, not HTTP.")
@click.option("--workers", metavar="N", type=click.IntRange(1), default=1, help="Processes. Several need Redis.")
@click.option("--backend", metavar="URL", help="A Redis URL, to share sessions between workers.")
@click.option("--reload", is_flag=True, help="Restart when a Python file in FILE's folder changes.")
@click.option("--allow-origin", metavar="ORIGIN", multiple=True, help="A web origin whose pages may call. Repeatable.")
@click.option("--root-path", metavar="PATH", default="", help="The path prefix that a proxy in front strips.")
def run(
    target: str,
    host: str,
    port: int,
    stdio: bool,
    workers: int,
    backend: str | None,
    reload: bool,
    allow_origin: tuple[str, ...],
    root_path: str,
) -> None:
    """Serve the Server in a Python file.

    OBJECT names the Server, where the file has several.
    """
    file = ServerFile.parse(target)
    file.check()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until there is something to drain
    with suppress(KeyboardInterrupt):
        if stdio:
            _refuse_http_options(click.get_current_context())
            _serve_stdio(file, backend)
            return

        from duplex_mcp.cli.site import Site

        site = Site(file, host, port, workers, backend, reload, allow_origin, f"/{root_path.strip('/')}".rstrip("/"))
        if workers > 1 or reload:
            from duplex_mcp.cli.supervisor import supervise

            supervise(site)
        else:
            from duplex_mcp.cli.worker import serve

            serve(site, site.listen, site.announce)


def _refuse_http_options(ctx: click.Context) -> None:
    for option in ctx.command.params:
        is_given = ctx.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE
        if is_given and option.name not in _STDIO_PARAMETERS:
            raise click.ClickException(f"{option.opts[0]} is for HTTP, and cannot go with --stdio")


def _serve_stdio(file: ServerFile, backend: str | None) -> None:
    try:
        with starting_up():
            from duplex_mcp.stdio import claim_streams

            claim_streams()  # before the file can print
            server = file.load(backend)
        server.run()
    except MCPError as error:
        raise click.ClickException(error.message) from None
