"""`duplex-mcp run`, and the options that it shares with the other commands that serve."""

import functools
import json
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

import click

from duplex_mcp.host.logs import FORMATS, LEVELS, LogOptions, is_json, notice
from duplex_mcp.host.reload import reload_on_hangup
from duplex_mcp.host.source import PythonSource, Ready, ServerSource, Site, prepare, starting_up
from duplex_mcp.protocol.errors import MCPError

_LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}
_OPTIONS = [
    click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on."),
    click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."),
    click.option("--stdio", is_flag=True, help="Serve on standard input and output, not HTTP."),
    click.option("--workers", metavar="N", type=click.IntRange(1), default=1, help="Processes. Several need Redis."),
    click.option("--backend", metavar="URL", help="A Redis URL, to share sessions between workers."),
    click.option("--reload", is_flag=True, help="Reload when a file changes, as SIGHUP does."),
    click.option(
        "--allow-origin",
        "allowed_origins",
        metavar="ORIGIN",
        multiple=True,
        help="A web origin whose pages may call. Repeatable.",
    ),
    click.option(
        "--root-path",
        metavar="PATH",
        default="",
        callback=lambda ctx, option, path: f"/{path.strip('/')}".rstrip("/"),
        help="The path prefix that a proxy in front strips.",
    ),
    click.option(
        "--drain-delay",
        metavar="SECONDS",
        type=click.FloatRange(0, 3600),
        default=0,
        help="After SIGTERM, fail /readyz but go on serving for so long.",
    ),
    click.option("--log-level", type=click.Choice(LEVELS, case_sensitive=False), help="[default: warning]"),
    click.option("--log-format", type=click.Choice(FORMATS, case_sensitive=False), help="[default: text]"),
    click.option("--access-log/--no-access-log", help="Log each HTTP request."),
    click.option("--trace", is_flag=True, help="Print each message on standard error, with secrets masked."),
]
_SITE_OPTIONS = [field.name for field in fields(Site) if field.name not in ("source", "is_dev", "logs")]


def serving_command(body: Callable[..., ServerSource]) -> click.Command:
    """Make a command of a function that returns a ServerSource. The command has all of run's options, and serves it."""

    @functools.wraps(body)
    def command(stdio: bool, trace: bool, **options: Any) -> None:
        settings = {name: options.pop(name) for name in _SITE_OPTIONS}
        settings |= {name: options.pop(name) for name in ("log_level", "log_format")}
        source = body(**options)
        settings |= {name: value for name, value in source.defaults().items() if not _is_given(name)}
        logs = LogOptions(level=settings.pop("log_level"), format=settings.pop("log_format"), trace=trace)
        site = Site(source=source, logs=logs, **settings)
        logs.begin()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the server installs its own handler
        if stdio:
            _refuse_http_options(click.get_current_context())
        if not site.is_supervised:
            reload_on_hangup(source)
        with suppress(KeyboardInterrupt):
            if stdio:
                _serve_stdio(site)
            else:
                _serve_http(site)

    for option in reversed(_OPTIONS):
        option(command)
    return click.command()(command)


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE


def _refuse_http_options(ctx: click.Context) -> None:
    for option in ctx.command.params:
        if _is_given(option.name or "") and option.name in _SITE_OPTIONS and option.name != "backend":
            raise click.ClickException(f"{option.opts[0]} is for HTTP, and cannot go with --stdio")


def _serve_stdio(site: Site) -> None:
    try:
        with starting_up():
            from duplex_mcp.stdio import claim_streams

            claim_streams()  # before the user's code can print
            server = site.source.server()
            prepare([server], site.backend, site.logs)
        server.run()
    except MCPError as error:
        raise click.ClickException(error.message) from None


def _serve_http(site: Site) -> None:
    announce = functools.partial(_announce, site)
    if site.is_supervised:
        from duplex_mcp.host.supervisor import supervise

        supervise(site, announce)
    else:
        from duplex_mcp.host.server import serve

        serve(site, site.listen, announce)


def _announce(site: Site, ready: Ready) -> None:
    host = _LOOPBACK_FOR_ANY.get(site.host, site.host)
    base = f"http://[{host}]:{ready.port}" if ":" in host else f"http://{host}:{ready.port}"
    details = [
        f" on every address of {site.host or '0.0.0.0'}" if host != site.host else "",
        f" with {site.workers} workers" if site.workers > 1 else "",
        f", for a proxy that strips {site.root_path}" if site.root_path else "",
    ]
    needed = {"headers": headers} if (headers := site.source.began_serving(host, ready.port)) else {}
    servers = {each.name: {"type": "http", "url": base + each.path, **needed} for each in ready.endpoints}
    if is_json():  # the rest is for a person, and may hold a token
        places = ", ".join(f"{each.name} at {base}{each.path}" for each in ready.endpoints)
        notice(f"Serving {places}{''.join(details)}")
        return
    addresses = "".join(
        f"  Streamable HTTP  {click.style(base + each.path, fg='cyan')}\n"
        f"  HTTP+SSE         {click.style(base + each.sse_path, fg='cyan')}\n\n"
        for each in ready.endpoints
    )
    click.echo(
        f"Serving {click.style(', '.join(servers), bold=True)}{''.join(details)}. Ctrl+C stops it.\n\n{addresses}"
        f"For a host's configuration:\n\n  {json.dumps({'mcpServers': servers})}\n"
    )


@serving_command
@click.argument("target", metavar="FILE_OR_MODULE[:OBJECT]")
def run(target: str) -> PythonSource:
    """Serve a Server, or the application that holds one.

    OBJECT names a Server, an application, or a function that returns either. By default it is the file's application,
    or else its one Server.
    """
    source = PythonSource.parse(target)
    source.check()
    return source
