"""`duplex-mcp run`."""

import click

from duplex_mcp.cli.loading import load_server
from duplex_mcp.server.server import core_of


@click.command()
@click.argument("target", metavar="FILE[:OBJECT]")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--stdio", is_flag=True, help="Serve on standard input and output, not HTTP.")
@click.option("--backend", metavar="URL", help="A Redis URL, to share sessions between workers.")
def run(target: str, host: str, port: int, stdio: bool, backend: str | None) -> None:
    """Serve the Server in a Python file."""
    if stdio:
        from duplex_mcp.stdio import claim_streams

        claim_streams()  # before the file can print
    server = load_server(target)
    if backend:
        core_of(server).use_backend(backend)
    if stdio:
        server.run()
        return

    import uvicorn

    from duplex_mcp.litestar import create_app

    uvicorn.run(create_app(server), host=host, port=port, access_log=False, log_level="warning")
