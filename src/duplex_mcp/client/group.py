"""Many servers' clients, opened and closed together."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from typing import Self, Unpack

from duplex_mcp.client.auth import Auth
from duplex_mcp.client.client import CallOptions, Client, SharedOptions
from duplex_mcp.client.config import ConfigError, ConfigSource, read_config
from duplex_mcp.client.parsing import InvalidEntriesError
from duplex_mcp.client.timing import Deadline, check_timeout, logger
from duplex_mcp.limits import MIB
from duplex_mcp.protocol.errors import (
    INVALID_PARAMS,
    LIMIT_EXCEEDED,
    ConnectionClosedError,
    MCPError,
    MissingCapabilityError,
)
from duplex_mcp.protocol.names import MAX_NAME_LENGTH, MAX_PREFIX_LENGTH, name_with_digest, valid_names
from duplex_mcp_types import CallToolResult, Tool

START_TIMEOUT = 30.0
MAX_LIST_BYTES = 128 * MIB
"""The most that the tools of one server may add up to, as JSON."""


class ClientGroup(Mapping[str, Client]):
    """A host's servers. Inside `async with`, it maps the name of each server that started to its open `Client`.

    Args:
        clients: A client for each server, by name, and not yet open.
        start_timeout: Seconds that each server has to start, without the time spent in a login.
    """

    def __init__(self, clients: Mapping[str, Client], *, start_timeout: float = START_TIMEOUT) -> None:
        self.errors: dict[str, Exception] = {}
        """What is wrong with a server: its entry is invalid, it did not start, or a list left tools out."""
        self._clients = dict(clients)
        for name, client in self._clients.items():
            client._name_in_group = name
        self._start_timeout = check_timeout(start_timeout)
        self._open: dict[str, Client] = {}
        self._sources: dict[str, tuple[str, str]] = {}  # the server and its own name for the tool, by the group's name
        self._tasks: list[asyncio.Task[None]] = []
        self._closing: asyncio.Event | None = None

    @classmethod
    def from_config(
        cls,
        source: ConfigSource,
        *,
        inputs: Mapping[str, str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        auth: Mapping[str, Auth | str] | None = None,
        start_timeout: float = START_TIMEOUT,
        **options: Unpack[SharedOptions],
    ) -> Self:
        """The servers in a host's configuration, with the restrictions that the host puts on them.

        Args:
            source: The file's path, or its content as a mapping.
            inputs: The values of VS Code's `${input:ID}` variables.
            workspace: The project's folder. By default, the project that holds the file, or else the current directory.
            auth: Credentials by server name.
            start_timeout: Seconds that each server has to start, without the time spent in a login.
            options: Options for every `Client`.

        Raises:
            ConfigError: The file cannot be read, or is not a configuration. A bad entry goes to `errors` instead.
        """
        if not isinstance(auth := auth or {}, Mapping):
            raise TypeError("auth takes credentials by server name, so that no server gets another's")
        config = read_config(source, inputs=inputs, workspace=workspace)
        clients, errors = {}, dict(config.errors)
        for name, server in config.servers.items():
            try:
                clients[name] = server.client(auth=auth.get(name), **options)
            except ValueError as error:
                errors[name] = ConfigError(f"Server {name!r}: {error}")
        group = cls(clients, start_timeout=start_timeout)
        for name, invalid in errors.items():
            logger.warning("%s", invalid)
            group.errors[name] = invalid
        return group

    async def __aenter__(self) -> Self:
        if self._closing:
            raise RuntimeError("This group is already open")
        self._closing = asyncio.Event()
        started = {name: asyncio.Event() for name in self._clients}
        self._tasks = [asyncio.create_task(self._run(name, event, self._closing)) for name, event in started.items()]
        try:
            for event in started.values():
                await event.wait()
        except BaseException:
            for task, event in zip(self._tasks, started.values(), strict=True):
                if not event.is_set():
                    task.cancel()
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        closing, self._closing = self._closing, None
        self._open.clear()
        self._sources.clear()
        if closing and self._tasks:
            closing.set()
            await asyncio.wait(self._tasks)

    @property
    def is_open(self) -> bool:
        """Whether it is inside `async with`."""
        return self._closing is not None

    def __getitem__(self, name: str) -> Client:
        if name not in self._open and name in self.errors:
            raise KeyError(f"{name} is not available: {self.errors[name]}") from self.errors[name]
        return self._open[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._clients if name in self._open)

    def __len__(self) -> int:
        return len(self._open)

    async def list_tools(self) -> list[Tool]:
        """Every server's tools, each named `SERVER_TOOL`. A server whose list fails is left out, and is in `errors`."""
        self._check_open()
        return await self._named_tools(list(self))

    async def call_tool(
        self, name: str, arguments: Mapping[str, object] | None = None, **options: Unpack[CallOptions]
    ) -> CallToolResult:
        """Call a tool by the name that `list_tools` gave it."""
        self._check_open()
        prefixes = self._prefixes()
        owners = [server for server in dict.fromkeys([*self, *self.errors]) if name.startswith(prefixes[server])]
        if name not in self._sources:  # only the lists say what a name stands for
            await self._named_tools([server for server in owners if server in self._open])
        if source := self._sources.get(name):
            server, tool = source
        elif len(owners) == 1 or (owners and owners[-1] not in self._open):  # a tool need not be listed
            server, tool = owners[-1], name.removeprefix(prefixes[owners[-1]])
        else:
            raise MCPError(INVALID_PARAMS, f"No server has the tool {name!r:.200}. Names have the form SERVER_TOOL")
        if server not in self._open:
            raise ConnectionClosedError(f"{server} is not available: {self.errors[server]}")
        return await self._clients[server].call_tool(tool, arguments, **options)

    def _prefixes(self) -> dict[str, str]:
        servers = valid_names([*self._clients, *self.errors], MAX_PREFIX_LENGTH)
        return {server: f"{name}_" for server, name in servers.items()}

    async def _named_tools(self, servers: list[str]) -> list[Tool]:
        """These servers' tools under names that models accept. What each name stands for is remembered."""
        tools: dict[str, Tool] = {}
        lists, prefixes = await asyncio.gather(*map(self._tools_of, servers)), self._prefixes()
        for server, listed in zip(servers, lists, strict=True):
            by_name = {tool.name: tool for tool in listed}
            limit = MAX_NAME_LENGTH - len(prefixes[server])
            for own_name, valid in valid_names(by_name, limit).items():
                name, tool = prefixes[server] + valid, by_name[own_name]
                # The servers `git` and `git_hub` may both have a `git_hub_search`.
                if self._sources.setdefault(name, (server, own_name)) != (server, own_name):
                    name = prefixes[server] + name_with_digest(own_name, limit)
                    self._sources[name] = server, own_name
                tools[name] = tool.model_copy(update={"name": name})
        return list(tools.values())

    def _check_open(self) -> None:
        if not self._closing:
            raise ConnectionClosedError("The group is not open: use it in `async with`")

    async def _run(self, name: str, started: asyncio.Event, closing: asyncio.Event) -> None:
        """One task opens and closes a client, since the lifespan of a `Server` in this process may need that."""
        self.errors.pop(name, None)
        try:
            async with AsyncExitStack() as stack:
                async with Deadline(self._start_timeout, "the handshake (start_timeout)"):
                    self._open[name] = await stack.enter_async_context(self._clients[name])
                started.set()
                await closing.wait()
        except Exception as error:
            self._report(name, error)
        finally:
            started.set()

    async def _tools_of(self, name: str) -> list[Tool]:
        problem: MCPError | None
        try:
            tools, problem = await all_tools(self._clients[name])
        except MCPError as error:
            tools, problem = [], error
        if problem:
            self._report(name, problem)
        else:
            self.errors.pop(name, None)
        return tools

    def _report(self, name: str, error: Exception) -> None:
        logger.warning("Server %r: %s", name, error)
        self.errors[name] = error


async def all_tools(client: Client) -> tuple[list[Tool], InvalidEntriesError | None]:
    """A server's valid tools, and the error that names any others."""
    tools, size = [], 0
    try:
        async for tool in client.iter_tools():
            tools.append(tool)
            if (size := size + len(tool.model_dump_json(exclude_none=True))) > MAX_LIST_BYTES:
                raise MCPError(LIMIT_EXCEEDED, f"The server's tools are larger than {MAX_LIST_BYTES} bytes")
    except InvalidEntriesError as error:
        return tools, error
    except MissingCapabilityError:
        return [], None
    return tools, None
