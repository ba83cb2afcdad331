"""The client that users hold."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from importlib import metadata
from ssl import SSLContext
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict, TypeVar, Unpack, cast, overload

from pydantic import BaseModel

from duplex_mcp import telemetry, traffic
from duplex_mcp.client.auth import Auth, BearerToken
from duplex_mcp.client.callbacks import Callbacks, ClientExtension, Roots, Scope, server_name
from duplex_mcp.client.connection import DEFAULT_LOG_LEVEL, ClientConnection, negotiate
from duplex_mcp.client.parsing import RawResult, Upstream, read_as
from duplex_mcp.client.requests import OutputSchemas, perform, walk
from duplex_mcp.client.rpc import RPC, DisconnectCallback, MessageCallback, NotificationCallback
from duplex_mcp.client.skills import SkillMethods
from duplex_mcp.client.targets import Destination, Target
from duplex_mcp.client.tasks import TaskFollower
from duplex_mcp.client.timing import MAX_TIMEOUT, Deadline, check_timeout, paused
from duplex_mcp.client.tracing import Tracing
from duplex_mcp.client.transports.stdio import Stderr
from duplex_mcp.client.watch import Change, Watches, changes_of
from duplex_mcp.limits import MIB
from duplex_mcp.protocol.errors import INVALID_PARAMS, ConnectionClosedError, MCPError, MissingCapabilityError
from duplex_mcp.protocol.gate import require
from duplex_mcp.protocol.jsonrpc import JSONObject, WireData
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.protocol.projection import project
from duplex_mcp.protocol.values import to_json_data
from duplex_mcp_types import (
    ClientCapabilities,
    Implementation,
    LoggingLevel,
    LoggingLevelName,
    Prompt,
    RequestMetaObject,
    Resource,
    ResourceTemplate,
    Result,
    ServerCapabilities,
    Tool,
)
from duplex_mcp_types.matrix import REVISIONS, find_method
from duplex_mcp_types.method_names import NOTIFICATIONS_ROOTS_LIST_CHANGED, TOOLS_CALL, TOOLS_LIST
from duplex_mcp_types.methods import ElicitCallback, LogCallback, ProgressCallback, SampleCallback

if TYPE_CHECKING:
    from duplex_mcp_types import wire

_DECLARE_FIRST = (
    "A session's capabilities are declared when it opens, so a callback for one request is not enough here. "
    "Give the Client that callback too, or declare it with capabilities=."
)

R = TypeVar("R")


class SharedOptions(TypedDict, total=False):
    """The options that many servers can share. None of them is a credential."""

    revision: str | None
    on_elicit: ElicitCallback | None
    on_sample: SampleCallback | None
    roots: Roots | None
    on_log: LogCallback | None
    on_notification: NotificationCallback | None
    on_message: MessageCallback | None
    on_disconnect: DisconnectCallback | None
    cache: bool
    check_results: bool
    url_elicitation: bool
    sampling_tools: bool
    tasks: bool
    extensions: Sequence[ClientExtension]
    capabilities: ClientCapabilities | Mapping[str, object] | None
    log_level: LoggingLevel | LoggingLevelName | None
    ssl: SSLContext | str | os.PathLike[str] | None
    proxy: str | None
    inherit_env: bool
    stderr: Stderr
    name: str
    version: str | None
    timeout: float
    max_timeout: float
    reconnect_timeout: float
    max_message_bytes: int
    send_baggage: bool


class ClientOptions(SharedOptions, total=False):
    """Every option of `Client`."""

    principal: Principal | None
    auth: Auth | str | None
    headers: Mapping[str, str] | None
    env: Mapping[str, str] | None
    cwd: str | os.PathLike[str] | None
    tool_filter: Callable[[str], bool] | None


Params: TypeAlias = BaseModel | Mapping[str, object] | None


class _TimeoutAndCallbacks(TypedDict, total=False):
    timeout: float | None
    on_progress: ProgressCallback | None
    on_elicit: ElicitCallback | None
    on_sample: SampleCallback | None
    on_log: LogCallback | None


class RequestOptions(_TimeoutAndCallbacks, total=False):
    """The options of one request. Its callbacks take the place of the client's."""

    roots: Roots | None


class CallOptions(_TimeoutAndCallbacks, total=False):
    """The options of one tool call."""

    meta: RequestMetaObject | Mapping[str, object] | None


class Requester:
    """The part of a client that exists while it is open."""

    def __init__(
        self,
        connection: ClientConnection,
        *,
        tasks: bool,
        cache: bool,
        check_results: bool,
        max_timeout: float,
        tool_filter: Callable[[str], bool] | None,
    ) -> None:
        self.connection = connection
        self.watches = Watches(connection)
        self._follows_tasks = tasks
        self._max_timeout = max_timeout
        self._tool_filter = tool_filter
        self._schemas = OutputSchemas(connection) if check_results else None
        self._cache = None
        if cache:
            from duplex_mcp.client.cache import ResultCache

            self._cache = ResultCache(connection)
        connection.rpc.listeners.extend(filter(None, [self.watches, self._cache, self._schemas]))

    async def listen_for_changes(self, stack: AsyncExitStack) -> None:
        """Subscribe to a stateless server's list changes. If that fails, cached results still expire."""
        if self.connection.is_stateless and self._cache and (lists := self.watches.announced()):
            with suppress(MCPError):
                await stack.enter_async_context(self.watches.open(lists))

    async def request(
        self,
        method: str,
        params: WireData,
        timeout: float | None,
        callbacks: Callbacks,
        on_log: LogCallback | None,
        on_progress: ProgressCallback | None,
        *,
        is_raw: bool,
    ) -> JSONObject:
        connection, rpc = self.connection, self.connection.rpc
        tool_call: wire.CallToolRequestParams = params
        name: str | None = tool_call.get("name")
        if self._tool_filter and method == TOOLS_CALL and not self._tool_filter(str(name)):
            raise MCPError(INVALID_PARAMS, f"The tool {str(name)!r:.200} is excluded by this client's tool filter")
        seconds = rpc.timeout if timeout is None else check_timeout(timeout)
        deadline = Deadline(seconds, method, maximum=self._max_timeout)
        scope = Scope(rpc.background, callbacks, on_log or rpc.scope.on_log, on_progress, deadline)
        try:
            async with deadline:
                if self._cache:
                    answer = await self._cache.perform(method, params, scope)
                else:
                    answer = await perform(connection, method, params, scope)
                result: wire.Result = answer  # type: ignore[assignment]
                kind: str | None = result.get("resultType")
                if self._follows_tasks and connection.is_stateless and kind == "task":
                    # A task is meant to be long, so only a timeout given for this very call ends it.
                    with paused([deadline] if timeout is None else []):
                        answer = await TaskFollower(connection, answer, scope).follow()
            if self._tool_filter and method == TOOLS_LIST:
                answer = _filter_tools(answer, self._tool_filter)
            if self._schemas and method == TOOLS_LIST:
                self._schemas.read_tools(answer)
            elif self._schemas and method == TOOLS_CALL and not is_raw:
                await self._schemas.check(str(name), answer, seconds)
        except MCPError as error:
            has_own = callbacks is not rpc.scope.callbacks
            if isinstance(error, MissingCapabilityError) and has_own and not connection.is_stateless:
                error.add_note(_DECLARE_FIRST)
            await scope.drain()
            raise
        if scope.queue:
            await scope.drain()
        if scope.overflow:
            raise MCPError(scope.overflow.code, scope.overflow.message, {"result": answer})
        return answer

    async def notify(self, method: str, params: JSONObject) -> None:
        connection = self.connection
        if method == NOTIFICATIONS_ROOTS_LIST_CHANGED and connection.is_stateless:
            return  # A stateless server asks for the roots each time.
        require(method, params, sender="client", revision=connection.revision, capabilities=connection.capabilities)
        if known := find_method(method, connection.revision):
            params = project(params, known.params, connection.revision)
        async with Deadline(connection.rpc.timeout, method):
            await connection.notify(method, params)


def _filter_tools(page: JSONObject, allows: Callable[[str], bool]) -> JSONObject:
    """A page without the excluded tools. What is malformed stays, so that validation reports it."""
    listed = cast("wire.ListToolsResult", page)
    if not isinstance(listed.get("tools"), list):
        return page
    kept = [tool for tool in listed["tools"] if not isinstance(tool, dict) or allows(str(tool.get("name")))]
    listed = {**listed, "tools": kept}
    return cast(JSONObject, listed)


class Client(SkillMethods):
    """A connection to an MCP server of any revision, open inside `async with`.

    Args:
        target: A URL, a command as a list, or a `Server` to run in this process.
        revision: The revision to ask for. By default, the newest that both sides know.
        on_elicit: Answers a server's question to the user. A dict or a model means accept, with that content.
        on_sample: Answers a server's request to a language model. A str is the assistant's text.
        roots: The folders that a server may work in, or a function that returns them.
        on_log: Hears the server's log messages, from `log_level` up.
        on_notification: Hears the method and params of each notification that no other callback takes.
        on_message: Sees each JSON-RPC message that is sent or received.
        on_disconnect: Hears the error when the server exits or can no longer be reached.
        cache: Keeps lists and resources for as long as the server's hints allow, or until it announces a change.
        check_results: With False, a tool's structured result is not checked against its output schema.
        tool_filter: Takes a tool's name. A tool for which it returns False is not listed, and cannot be called.
        url_elicitation: Declares that `on_elicit` also takes requests to open a URL.
        sampling_tools: Declares that `on_sample` can offer tools to the model.
        tasks: Lets a stateless server run a tool call as a task, which `call_tool` follows to its result.
        extensions: Generated extensions to declare, with their callbacks, such as `WeatherCallbacks(...)`.
        capabilities: More to declare, such as `experimental` or `extensions`.
        log_level: The least severe level to ask for. With `on_log`, the default is info.
        principal: The user that a `Server` in this process sees as its caller, with that user's scopes.
        auth: A bearer token, or a source of credentials.
        headers: More headers for each HTTP request.
        ssl: The path of a CA file to trust as well as the system's, or a context of your own. Logins use it too.
        proxy: The URL of an HTTP proxy, for logins too. By default, the one that the environment names.
        env: Variables that a command gets, besides the few that any program needs, such as `PATH` and `HOME`.
        inherit_env: Gives a command all of this process's variables, with any secrets in them.
        cwd: A command's working directory.
        stderr: Where a command's standard error goes: a function of each line, a file, or `subprocess.DEVNULL`.
        name: What the client calls itself.
        version: The version that goes with `name`. By default, this package's.
        timeout: Seconds for a request, without the time spent in callbacks. Each progress report starts them again.
            For a task, seconds for each poll.
        max_timeout: The most seconds to which progress, or an accepted URL question, extends a request. It never
            shortens a `timeout`.
        reconnect_timeout: Seconds for which an HTTP server may be unreachable before calls fail.
        max_message_bytes: The largest message to take from the server.
        send_baggage: Sends OpenTelemetry's baggage along with the trace context, to a server that may see it.
    """

    def __init__(
        self,
        target: Target,
        *,
        revision: str | None = None,
        on_elicit: ElicitCallback | None = None,
        on_sample: SampleCallback | None = None,
        roots: Roots | None = None,
        on_log: LogCallback | None = None,
        on_notification: NotificationCallback | None = None,
        on_message: MessageCallback | None = None,
        on_disconnect: DisconnectCallback | None = None,
        cache: bool = False,
        check_results: bool = True,
        tool_filter: Callable[[str], bool] | None = None,
        url_elicitation: bool = False,
        sampling_tools: bool = False,
        tasks: bool = True,
        extensions: Sequence[ClientExtension] = (),
        capabilities: ClientCapabilities | Mapping[str, object] | None = None,
        log_level: LoggingLevel | LoggingLevelName | None = None,
        principal: Principal | None = None,
        auth: Auth | str | None = None,
        headers: Mapping[str, str] | None = None,
        ssl: SSLContext | str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = False,
        cwd: str | os.PathLike[str] | None = None,
        stderr: Stderr = None,
        name: str = "duplex-mcp",
        version: str | None = None,
        timeout: float = 60.0,
        max_timeout: float = MAX_TIMEOUT,
        reconnect_timeout: float = 3.0,
        max_message_bytes: int = 128 * MIB,
        send_baggage: bool = False,
    ) -> None:
        if revision is not None and revision not in REVISIONS:
            raise ValueError(f"Unknown revision {revision!r}: choose from {', '.join(REVISIONS)}")
        check_timeout(timeout)
        check_timeout(max_timeout, "max_timeout")
        self._destination = Destination(
            target=target,
            principal=principal,
            auth=BearerToken(auth) if isinstance(auth, str) else auth,
            headers=headers,
            ssl=ssl,
            proxy=proxy,
            env=env,
            inherit_env=inherit_env,
            cwd=cwd,
            stderr=stderr,
            reconnect_timeout=reconnect_timeout,
            max_message_bytes=max_message_bytes,
        )
        self._upstream = Upstream(self._destination.name)
        self._callbacks = Callbacks(
            on_elicit=on_elicit,
            on_sample=on_sample,
            roots=roots,
            url_elicitation=url_elicitation,
            sampling_tools=sampling_tools,
            tasks=tasks,
            extensions=[*(ClientExtension(name, {}, {}) for name in getattr(auth, "extensions", ())), *extensions],
            capabilities=capabilities,
        )
        if traffic.observer:
            given = {"url": target, "authorization": auth, **(headers or {}), **(env or {})}
            traffic.observer.note_settings((name, each) for name, each in given.items() if isinstance(each, str))
        self._tracing = Tracing(target, send_baggage=send_baggage)
        self._new_rpc = partial(
            RPC,
            on_log=on_log,
            on_notification=on_notification,
            on_message=on_message,
            on_disconnect=on_disconnect,
            timeout=timeout,
        )
        self._new_requester = partial(
            Requester,
            tasks=tasks,
            cache=cache,
            check_results=check_results,
            max_timeout=max_timeout,
            tool_filter=tool_filter,
        )
        self._pinned = revision
        self._info = Implementation(name=name, version=version or metadata.version("duplex-mcp"))
        self._log_level = LoggingLevel(log_level or DEFAULT_LOG_LEVEL).value if log_level or on_log else None
        self._stack: AsyncExitStack | None = None
        self._requester: Requester | None = None
        self._name_in_group: str | None = None

    async def __aenter__(self) -> Self:
        if self._stack:
            raise RuntimeError("This client is already open")
        self._stack = AsyncExitStack()
        naming = server_name.set(self._name_in_group)
        try:
            rpc = self._new_rpc(self._callbacks, self._tracing, self._upstream)
            connection = ClientConnection(rpc, self._info, self._log_level, self._upstream)
            requester = self._new_requester(connection)
            plan = self._destination.plan(rpc, self._stack)
            rpc.transport = plan.first
            self._stack.push_async_callback(rpc.close)
            with self._upstream:
                await negotiate(connection, plan, self._pinned)
            await requester.listen_for_changes(self._stack)
        except BaseException:
            await self.__aexit__()
            raise
        finally:
            server_name.reset(naming)
        self._requester = requester
        rpc.hooks.is_open = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        stack, self._stack = self._stack, None
        if stack:
            await stack.aclose()

    @property
    def is_open(self) -> bool:
        """Whether it is inside `async with`. Its server may have gone all the same."""
        return self._stack is not None

    @property
    def revision(self) -> str:
        """The revision in use."""
        return self._opened.connection.revision

    @property
    def server_info(self) -> Implementation | None:
        """The server's name and version. A stateless server need not give them."""
        return self._opened.connection.server_info

    @property
    def server_capabilities(self) -> ServerCapabilities:
        """What the server has declared."""
        return ServerCapabilities.from_wire(self._opened.connection.capabilities)

    @property
    def instructions(self) -> str | None:
        """The server's advice on how to use it."""
        return self._opened.connection.instructions

    def iter_tools(self) -> AsyncIterator[Tool]:
        """The tools of every page."""
        return walk(self.list_tools, lambda page: page.tools, self._upstream)

    def iter_prompts(self) -> AsyncIterator[Prompt]:
        """The prompts of every page."""
        return walk(self.list_prompts, lambda page: page.prompts, self._upstream)

    def iter_resources(self) -> AsyncIterator[Resource]:
        """The resources of every page."""
        return walk(self.list_resources, lambda page: page.resources, self._upstream)

    def iter_resource_templates(self) -> AsyncIterator[ResourceTemplate]:
        """The resource templates of every page."""
        return walk(self.list_resource_templates, lambda page: page.resource_templates, self._upstream)

    def watch(
        self, *, resources: Sequence[str] = (), tools: bool = False, prompts: bool = False, resource_list: bool = False
    ) -> AbstractAsyncContextManager[AsyncIterator[Change]]:
        """Hear of changes to the resources at these URIs, and to the lists chosen, from when the block is entered.

        After a gap in which changes may have been missed, everything that is watched is reported as changed.
        """
        watched = changes_of(resources, tools=tools, prompts=prompts, resource_list=resource_list)
        with self._upstream:
            self._opened.connection.rpc.check_open()
        return self._opened.watches.open(watched)

    @overload
    async def request(self, method: str, params: Params = None, **options: Unpack[RequestOptions]) -> Result: ...

    @overload
    async def request(self, method: str, params: Params, result: type[R], **options: Unpack[RequestOptions]) -> R: ...

    async def request(
        self,
        method: str,
        params: Params = None,
        result: type[object] = Result,
        *,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
        **options: Any,
    ) -> object:
        """Send any request, such as a server's custom method. `result` is a model, or any type that pydantic knows."""
        return await self._request(method, params, result, timeout=timeout, on_progress=on_progress, **options)

    async def request_raw(self, method: str, params: Params = None, **options: Unpack[RequestOptions]) -> JSONObject:
        """Send any request, and return its result as JSON, with `_meta` and unknown fields, and not validated."""
        return await self._request(method, params, RawResult, **options)

    async def notify(self, method: str, params: Params = None) -> None:
        """Send any notification."""
        await self._notify(method, params)

    @property
    def _opened(self) -> Requester:
        if not self._requester:
            with self._upstream:
                raise ConnectionClosedError("The client is not open: use it in `async with`")
        return self._requester

    async def _request(self, method: str, params: Params, result: type[R], **options: Any) -> R:
        return await self._send(method, _as_json(params), result, **options)

    async def _send(
        self,
        method: str,
        params: JSONObject,
        result: type[R],
        *,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
        on_elicit: ElicitCallback | None = None,
        on_sample: SampleCallback | None = None,
        on_log: LogCallback | None = None,
        roots: Roots | None = None,
    ) -> R:
        requester, callbacks = self._opened, self._callbacks
        if on_elicit or on_sample or roots is not None:
            callbacks = callbacks.overridden(on_elicit, on_sample, roots)
        work = requester.request(method, params, timeout, callbacks, on_log, on_progress, is_raw=result is RawResult)
        if otel := telemetry.active():
            work = self._tracing.request(otel, self.revision, method, params, work)
        naming = server_name.set(self._name_in_group) if server_name.get() != self._name_in_group else None
        try:
            with self._upstream:
                return read_as(result, await work, method)
        finally:
            if naming:
                server_name.reset(naming)

    async def _notify(self, method: str, params: Params) -> None:
        with self._upstream:
            await self._opened.notify(method, _as_json(params))


def _as_json(params: Params) -> JSONObject:
    """A secret among the params is revealed, since the caller put it there for the server."""
    data: JSONObject = to_json_data(params or {}, "params", reveal_secrets=True)
    return data
