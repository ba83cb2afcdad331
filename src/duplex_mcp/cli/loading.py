"""Finding the Server in FILE[:OBJECT]."""

import importlib.util
import sys
from pathlib import Path

import click

from duplex_mcp import Server


def load_server(target: str) -> Server:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        file, name = target, ""
    namespace = _run_file(Path(file))
    if name:
        if not isinstance(server := namespace.get(name), Server):
            raise click.ClickException(f"{file} has no Server named {name!r}")
        return server
    servers = {value: name for name, value in namespace.items() if isinstance(value, Server)}
    if not servers:
        raise click.ClickException(f"{file} has no Server at its top level")
    if len(servers) > 1:
        raise click.ClickException(
            f"{file} has several Servers: choose one of {', '.join(f'{file}:{name}' for name in servers.values())}"
        )
    return next(iter(servers))


def _run_file(path: Path) -> dict[str, object]:
    if not path.is_file():
        raise click.ClickException(f"No such file: {path}")
    # Under its own name where that is free, so that a module beside it can import it without running it again.
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else "__duplex_mcp_server__"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise click.ClickException(f"Not a Python file: {path}")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)
