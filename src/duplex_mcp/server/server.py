"""`Server`: what an application offers, and its handles on its clients."""

from __future__ import annotations

import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from duplex_mcp.backends import Backend
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server import registration
from duplex_mcp.server.connection import Connection, connect
from duplex_mcp.server.extension import ErrorHook, Extension, Middleware
from duplex_mcp.server.features.base import Cache, Provider, Visible
from duplex_mcp.server.features.catalog import Catalog, providers_in
from duplex_mcp.server.features.decorated import Completer, Prompt, Resource, Tool, completer_key, kind_of_uri
from duplex_mcp.server.features.include import ServerSettings
from duplex_mcp.server.features.options import (
    FeatureOptions,
    ResourceOptions,
    ToolOptions,
    check_instance,
    checked_rule,
)
from duplex_mcp.server.features.signature import name_of
from duplex_mcp.server.http_route import HTTPRoute, RouteHandler
from duplex_mcp.server.notifier import Notifier
from duplex_mcp.server.registration import read_options, register, register_feature, register_method
from duplex_mcp.server.runtime.sealing import checked_keys
from duplex_mcp.server.runtime.worker import Runner, ServerState
from duplex_mcp.server.session import SessionHook, Sessions, check_timeout
from duplex_mcp_types import Icon, Implementation

if TYPE_CHECKING:
    from duplex_mcp.auth.bearer import BearerAuth
    from duplex_mcp.contract.lock import Contract
    from duplex_mcp.server.features.tool_rules import ToolRulesByName

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H", bound=SessionHook)
E = TypeVar("E", bound=ErrorHook)
R = TypeVar("R", bound=RouteHandler)
W = TypeVar("W", bound=Middleware)


class Server:
    """An MCP server, for clients of every revision. Its capabilities follow from what is registered.

    Args:
        name: What clients are told that the server is called. They get `version`, `title` and `icons` with it.
        instructions: How to use the server. A host may show them to its model.
        lifespan: Given the server, makes an async context manager. What that yields is `ctx.state`.
        backend: A Redis URL or a backend, to share sessions between workers. Memory by default.
        limits: The bounds on sizes, counts and waits.
        secret_keys: Keys that encrypt request state and logins. The first encrypts and all decrypt, for rotation.
        client_request_timeout: The `timeout` of each request to a client that sets none, in place of the limits.
        cache: The cache hints of the lists and resources that set none.
        auth: Has every request carry an OAuth access token, however the server is served over HTTP.
        visible: `visible(ctx, feature)` says whether this caller may know of this feature. It may be async.
        extensions: Capabilities to add.
        durable: Where the calls of `durable=True` tools are kept: "sqlite:///FILE" or "postgresql://...".
        mask_errors: With False, clients are told the type and text of an unexpected exception.
        nullable_arguments: Show a parameter `X | None` as nullable, for clients that check their own arguments.
    """

    def __init__(
        self,
        name: str,
        *,
        version: str = "0.0.0",
        title: str | None = None,
        icons: Sequence[Icon] = (),
        instructions: str | None = None,
        lifespan: Callable[[Server], AbstractAsyncContextManager[object]] | None = None,
        backend: Backend | str | None = None,
        limits: Limits | None = None,
        secret_keys: Sequence[str | bytes] = (),
        client_request_timeout: float | None = None,
        cache: Cache | None = None,
        auth: BearerAuth | None = None,
        visible: Visible | None = None,
        extensions: Iterable[Extension] = (),
        durable: str | None = None,
        mask_errors: bool = True,
        nullable_arguments: bool = False,
    ) -> None:
        check_instance("limits", limits, Limits)
        check_instance("cache", cache, Cache)
        if client_request_timeout is not None:
            check_timeout("client_request_timeout", client_request_timeout)
        if inspect.isasyncgenfunction(lifespan):
            raise TypeError(f"The lifespan {name_of(lifespan)} needs the decorator @contextlib.asynccontextmanager")
        self._auth = auth
        self._settings = ServerSettings(
            name=name,
            lifespan=lambda: lifespan(self) if lifespan else nullcontext(),
            cache=cache or Cache(),
            visible=checked_rule(visible),
            mask_errors=mask_errors,
            nullable_arguments=nullable_arguments,
            auth=auth,
        )
        self._state = ServerState(
            self._settings,
            info=Implementation(name=name, version=version, title=title, icons=list(icons) or None).to_wire(),
            instructions=instructions,
            backend=backend,
            limits=limits or Limits(),
            secret_keys=checked_keys(secret_keys),
            client_request_timeout=client_request_timeout,
        )
        self._state.logins = auth.logins_on(self._state) if auth else None
        self._catalog = self._state.catalog
        self._runner = Runner(self._state)
        registration.add_built_in(self._catalog, "durable", durable)
        for extension in extensions:
            registration.add_extension(self._catalog, extension)

    @property
    def name(self) -> str:
        """What the server calls itself."""
        return self._settings.name

    @property
    def auth(self) -> BearerAuth | None:
        """What checks the access token of each HTTP request, or None."""
        return self._auth

    @property
    def notifier(self) -> Notifier:
        """Sends notifications to this server's clients, from anywhere."""
        return self._catalog.notifier

    @property
    def dependency_overrides(self) -> dict[Callable[..., object], Callable[..., object]]:
        """For tests: what runs in place of each function that `Depends` names, here and in included servers."""
        return self._catalog.dependency_overrides

    @dependency_overrides.setter
    def dependency_overrides(self, overrides: dict[Callable[..., object], Callable[..., object]]) -> None:
        self._catalog.dependency_overrides = overrides

    @property
    def sessions(self) -> Sessions:
        """The open sessions, with `list()`, `get(id)` and `close(id)`."""
        return Sessions(self._state.running_services)

    # Features. Adding or removing one while the server runs tells its clients.

    @overload
    def tool(self, fn: F, /, **options: Unpack[ToolOptions]) -> F: ...

    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...

    def tool(self, fn: F | None = None, /, **options: Unpack[ToolOptions]) -> F | Callable[[F], F]:
        """Offer a function as a tool. Its signature and docstring make the schemas.

        It takes the options of `prompt`, and also `annotations`, `input_schema`, `output_schema`, `task`, `replay`,
        `durable`, `confirm`, `app` and `app_only`.
        """
        options = read_options(self._catalog, options, ToolOptions)

        def add(fn: F) -> F:
            name = options.get("name") or name_of(fn)
            return register_feature(self._catalog, "tool", name, fn, lambda function: Tool(name, function, options))

        return add if fn is None else add(fn)

    @overload
    def prompt(self, fn: F, /, **options: Unpack[FeatureOptions]) -> F: ...

    @overload
    def prompt(self, /, **options: Unpack[FeatureOptions]) -> Callable[[F], F]: ...

    def prompt(self, fn: F | None = None, /, **options: Unpack[FeatureOptions]) -> F | Callable[[F], F]:
        """Offer a function as a prompt. It returns a message or a list of them.

        The options are `name`, `title`, `description`, `icons`, `meta`, `cache`, `tags`, `scopes`, `visible` and
        `timeout`.
        """
        options = read_options(self._catalog, options, FeatureOptions)

        def add(fn: F) -> F:
            name = options.get("name") or name_of(fn)
            return register_feature(self._catalog, "prompt", name, fn, lambda function: Prompt(name, function, options))

        return add if fn is None else add(fn)

    def resource(self, uri: str, **options: Unpack[ResourceOptions]) -> Callable[[F], F]:
        """Offer a function as a resource, or as a template if the URI has `{variables}`, which it takes by name.

        It takes the options of `prompt`, and also `annotations` and `mime_type`.
        """
        if not isinstance(uri, str):
            raise TypeError('A resource needs its URI: @server.resource("app://notes/{id}")')
        options = read_options(self._catalog, options, ResourceOptions)
        return lambda fn: register_feature(
            self._catalog, kind_of_uri(uri), normal_uri(uri), fn, lambda function: Resource(uri, function, options)
        )

    @overload
    def completion(self, fn: F, /) -> F: ...

    @overload
    def completion(self, /, *, ref: str | None = None, argument: str | None = None) -> Callable[[F], F]: ...

    def completion(
        self, fn: F | None = None, /, *, ref: str | None = None, argument: str | None = None
    ) -> F | Callable[[F], F]:
        """Suggest values: for any argument, or only for one `ref` (a prompt's name or a template) or `argument`.

        The function takes what it needs of `value`, `argument`, `ref` and `arguments` (those chosen already).
        """
        if isinstance(fn, str):
            raise TypeError(f"Options go by keyword, as in @server.completion(ref={fn!r})")

        def add(fn: F) -> F:
            return register(self._catalog, self._catalog.completers, completer_key(ref, argument), fn, Completer)

        return add if fn is None else add(fn)

    def method(self, name: str) -> Callable[[F], F]:
        """Serve a request or notification of your own. Its params are the function's arguments."""
        if not isinstance(name, str):
            raise TypeError('A method needs its name: @server.method("acme/reindex")')
        registration.check_method_name(name)
        return lambda fn: register_method(self._catalog, name, fn)

    def route(
        self, path: str, *, methods: Collection[str] = ("GET",), public: bool = False, scopes: Collection[str] = ()
    ) -> Callable[[R], R]:
        """Serve an HTTP route beside the MCP paths. Whatever guards those guards it too, unless it is `public`.

        The function may take the request, the `Context` and `Depends`. `HTTPRoute` describes it, and the options.
        """
        if not isinstance(path, str):
            raise TypeError('A route needs its path: @server.route("/health")')

        def add(fn: R) -> R:
            registration.add_route(self._catalog, HTTPRoute(path, fn, methods=methods, public=public, scopes=scopes))
            return fn

        return add

    def remove_tool(self, name: str) -> None:
        """Stop offering a tool."""
        self._catalog.decorated.registries["tool"].remove(name)

    def remove_prompt(self, name: str) -> None:
        """Stop offering a prompt."""
        self._catalog.decorated.registries["prompt"].remove(name)

    def remove_resource(self, uri: str) -> None:
        """Stop offering a resource or a template."""
        self._catalog.decorated.registries[kind_of_uri(uri)].remove(normal_uri(uri))

    def include(
        self,
        source: Server | Provider,
        *,
        prefix: str | None = None,
        visible: Visible | None = None,
        scopes: Collection[str] = (),
        tags: Collection[str] = (),
        tools: ToolRulesByName | None = None,
        lock: str | os.PathLike[str] | Contract | None = None,
    ) -> None:
        """Offer the features of another server, or of a provider, now and as they change.

        Args:
            prefix: Tools and prompts become `PREFIX_NAME`. URIs stay as they are, since results link to them.
            visible: A rule for all of the source's features, on top of their own.
            scopes: Needed for all of them, on top of their own.
            tags: Added to all of them.
            tools: For each name or pattern of the source's tools, a `ToolRule` or a dict with its keys.
            lock: A file that `duplex-mcp lock` wrote for this server. A tool that differs from it is withheld.
        """
        included = source._catalog if isinstance(source, Server) else source
        for each in providers_in(included) if isinstance(included, Provider) else ():
            if isinstance(each, Catalog) and each.settings.auth not in (None, self.auth):
                raise ValueError(
                    f"Server {each.settings.name!r} has an auth that would be lost: give {self.name!r} the same one"
                )
        registration.include(self._catalog, included, prefix, visible, scopes, tags, tools, lock)

    # Hooks

    def on_session(self, hook: H) -> H:
        """Run `hook(session)` when a client has initialized a session."""
        self._settings.session_hooks.append(hook)
        return hook

    def on_session_end(self, hook: H) -> H:
        """Run `hook(session)` once when a session has ended, however it did."""
        self._settings.session_end_hooks.append(hook)
        return hook

    def on_roots_changed(self, hook: H) -> H:
        """Run `hook(session)` when a session's client says that its roots changed."""
        self._settings.roots_hooks.append(hook)
        return hook

    def on_error(self, hook: E) -> E:
        """Run `hook(ctx, error)` for each unexpected exception. A ToolError or MCPError from it goes to the client."""
        self._settings.error_hooks.append(hook)
        return hook

    def use(self, middleware: W) -> W:
        """Wrap every call in `await middleware(ctx, call_next)`. The first one added is the outermost."""
        self._catalog.add_middleware(middleware)
        return middleware

    # Serving

    def run(self) -> None:
        """Serve on standard input and output, until the input ends."""
        from duplex_mcp.stdio import serve_stdio

        serve_stdio(self)

    async def serve_stdio(self) -> None:
        """Like `run`, in an event loop that is already running."""
        from duplex_mcp.stdio import serve_stdio_async

        await serve_stdio_async(self)

    def connect(
        self, send: Callable[[bytes], Awaitable[None]], *, principal: Principal | None = None
    ) -> AbstractAsyncContextManager[Connection]:
        """Serve one client on a transport of your own. `send` gets each JSON-RPC message that is for the client.

        A client with a `principal` has that one's scopes. A client with none is trusted with all.
        """
        check_instance("principal", principal, Principal)
        if principal and self._auth:
            principal = self._auth.with_implied_scopes(principal)
        return connect(self._runner, send, principal)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the lifespan and join the backend. Every way of serving does this itself."""
        async with self._runner.running():
            yield


def state_of(server: Server) -> ServerState:
    return server._state


def runner_of(server: Server) -> Runner:
    return server._runner
