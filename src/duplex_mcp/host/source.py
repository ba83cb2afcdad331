"""What to serve, where, and how a process prepares for it. Nothing here is slow to import."""

import errno
import gc
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import click

from duplex_mcp.host.loading import folder_of_module, import_file, import_module, package_of
from duplex_mcp.host.logs import LogOptions

if TYPE_CHECKING:  # slow to import, so each is imported where it is used
    from duplex_mcp.host.applications import Application
    from duplex_mcp.host.namespace import Namespace
    from duplex_mcp.server.server import Server


BACKLOG = 2048
# Thresholds of the garbage collector. At its default of 700, a few dozen calls in flight set off a collection.
YOUNG_OBJECTS = 20_000
OLDER_EVERY = 1  # young collections are now rare, so at the default of 10 old garbage would pile up


class ServerSource(ABC):
    """A recipe for a server. Each worker is sent a pickled copy, and builds its own server from it."""

    @abstractmethod
    def server(self) -> "Server":
        """Build the server. A mistake of the user's raises `click.ClickException`."""

    def for_http(self) -> "Application | Server":
        """The application to serve, or a server that needs one made for it."""
        return self.server()

    def watched(self) -> Path:
        """The folder in and under which `--reload` watches the Python files."""
        return Path.cwd()

    def defaults(self) -> Mapping[str, object]:
        """Values for the flags that were not given: any of log_format, access_log and drain_delay."""
        return {}

    def metrics_tokens(self) -> Collection[str]:
        """The tokens that may read /metrics and all of /status. It is asked at each request for those."""
        return ()

    def began_serving(self, host: str, port: int) -> dict[str, str]:
        """Learn the address, in the process that holds it. Returns the headers that a host's configuration needs."""
        return {}


class LiveSource(ServerSource):
    """A source whose changes a running server can take, with no restart. Its `str` names it."""

    @abstractmethod
    def files(self) -> Sequence[Path]:
        """What `--reload` watches."""

    @abstractmethod
    def read_change(self) -> object:
        """Read and check the files as they are now. A mistake raises `click.ClickException`."""

    @abstractmethod
    def apply(self, change: object) -> None:
        """Make that what this source builds, and what its running server serves. Not for the event loop's thread."""


@dataclass(frozen=True, slots=True)
class PythonSource(ServerSource):
    """A file's path or a module's name, and the name of an object in it."""

    location: str
    name: str | None

    @classmethod
    def parse(cls, target: str) -> Self:
        location, _, name = target.rpartition(":")
        return cls(location, name) if location and name.isidentifier() else cls(target, None)

    def __str__(self) -> str:
        return f"{self.location}:{self.name}" if self.name else self.location

    @property
    def is_module(self) -> bool:
        is_dotted_name = all(part.isidentifier() for part in self.location.split("."))
        return is_dotted_name and not self.location.endswith(".py") and not os.path.isfile(self.location)

    def check(self) -> None:
        if self.is_module:
            if folder_of_module(self.location) is None:
                raise click.ClickException(f"No such file or module: {self.location}")
        elif not os.path.isfile(self.location):
            problem = "Not a file" if os.path.exists(self.location) else "No such file"
            raise click.ClickException(f"{problem}: {self.location}")

    def watched(self) -> Path:
        if self.is_module:
            return folder_of_module(self.location) or Path.cwd()
        path = Path(self.location).resolve()
        return package_of(path) or path.parent

    def server(self) -> "Server":
        from duplex_mcp.server.server import Server

        namespace = self._import()
        if self.name and isinstance(named := namespace.get(self.name), Server):
            return named
        if not self.name and len(namespace.servers()) == 1:
            return namespace.only_server()

        from duplex_mcp.host.applications import choose  # only now: it imports Litestar, which is slow

        chosen = choose(namespace, self.name)
        servers = [chosen] if isinstance(chosen, Server) else chosen.servers
        if len(servers) > 1:
            choices = ", ".join(map(namespace.target, namespace.servers())) or "one that is at the top level"
            raise click.ClickException(f"{self} has several Servers, and stdio carries one: choose from {choices}")
        return servers[0]

    def for_http(self) -> "Application | Server":
        from duplex_mcp.host.applications import choose

        return choose(self._import(), self.name)

    def _import(self) -> "Namespace":
        from duplex_mcp.host.namespace import Namespace

        module = import_module(self.location) if self.is_module else import_file(Path(self.location))
        return Namespace(module, self.location)


def prepare(servers: "Collection[Server]", backend: str | None, logs: LogOptions) -> None:
    """Set up logging, and apply `--backend`."""
    from duplex_mcp.server.server import state_of

    logs.apply()
    if logs.trace:
        from duplex_mcp.host.trace import start_tracing

        start_tracing(catalogs=[state_of(server).catalog for server in servers])
    for server in servers if backend else ():
        try:
            state_of(server).use_backend(backend)
        except (ValueError, ImportError) as error:
            raise click.ClickException(f"--backend: {error}") from None


@contextmanager
def starting_up() -> Iterator[None]:
    """Pause the garbage collector, and afterwards freeze what was made, which lasts as long as the process.

    Only a command may do this: in a program of the user's, the collector's settings are theirs.
    """
    gc.disable()
    gc.set_threshold(YOUNG_OBJECTS, OLDER_EVERY, OLDER_EVERY)  # before the user's file runs, which may set its own
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A server's name, and its paths for Streamable HTTP and HTTP+SSE."""

    name: str
    path: str
    sse_path: str


@dataclass(frozen=True, slots=True)
class Ready:
    """What a worker reports once it serves."""

    port: int
    endpoints: list[Endpoint]
    seconds_to_exit: float


@dataclass(frozen=True, slots=True)
class Site:
    """What to serve, and the command's options for serving it over HTTP."""

    source: ServerSource
    host: str
    port: int
    workers: int = 1
    backend: str | None = None
    reload: bool = False
    allowed_origins: tuple[str, ...] = ()
    root_path: str = ""
    access_log: bool = False
    drain_delay: float = 0
    is_dev: bool = False
    logs: LogOptions = field(default_factory=LogOptions)

    @property
    def is_supervised(self) -> bool:
        return self.workers > 1 or self.reload

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family, backlog=BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise click.ClickException(f"Port {self.port} is already in use: choose another with --port") from None
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host name is unknown"
            raise click.ClickException(f"Cannot listen on {self.host} port {self.port}: {cause}") from None
