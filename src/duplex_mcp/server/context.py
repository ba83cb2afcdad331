"""What a handler knows about its call, and how it talks to the client."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, cast, overload
from urllib.parse import urlsplit

from typing_extensions import TypeVar

from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, RequestId, WireData, copy_json
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.protocol.values import to_json_data
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.forms import Accepted, Declined, Form, FormAnswer, FormValues, form_schema
from duplex_mcp.server.notifier import Notifier, log_params, progress_params
from duplex_mcp.server.runtime.call import AccessCheck, Call, inner_call
from duplex_mcp.server.runtime.services import Services
from duplex_mcp.server.session import Session
from duplex_mcp.server.store import Store
from duplex_mcp_types import (
    CallToolResult,
    ClientCapabilities,
    CreateMessageResult,
    ElicitResult,
    GetPromptResult,
    ListToolsResult,
    LoggingLevel,
    LoggingLevelName,
    ModelPreferences,
    ReadResourceResult,
    Root,
    SamplingMessage,
    TextContent,
    Tool,
    ToolChoice,
)
from duplex_mcp_types.matrix import Revision
from duplex_mcp_types.method_names import (
    ELICITATION_CREATE,
    NOTIFICATIONS_MESSAGE,
    NOTIFICATIONS_PROGRESS,
    PROMPTS_GET,
    RESOURCES_READ,
    TOOLS_CALL,
    TOOLS_LIST,
)

if TYPE_CHECKING:
    from litestar import Request
    from typing_extensions import TypeForm

    from duplex_mcp_types import wire

State = TypeVar("State", default=Any)
Choice = TypeVar("Choice", bound=str)
T = TypeVar("T")


class StateOwner(Protocol):
    """The server whose code a context is for."""

    notifier: Notifier
    memo: dict[object, Any]


class Context(Generic[State]):
    """What a handler knows about its call, and how it talks to the client.

    A handler gets it by annotating a parameter with `Context`, or with `Context[T]` if its lifespan yields a `T`.
    """

    __slots__ = ("_call", "_owner", "_params", "_params_are_shared", "_services", "_state_owner")

    def __init__(
        self, call: Call, services: Services, owner: StateOwner, params: JSONObject, state_owner: object = None
    ) -> None:
        self._call = call
        self._services = services
        self._owner = owner
        self._state_owner = state_owner or owner
        self._params: WireData = params
        self._params_are_shared = True

    @property
    def params(self) -> JSONObject:
        """The request's params, as they came. Middleware may change them before it calls on."""
        if self._params_are_shared:  # sealed state is bound to the originals, so changes go to a copy
            self.params = copy_json(self._params)
        params: JSONObject = self._params
        return params

    @params.setter
    def params(self, params: JSONObject) -> None:
        self._params, self._params_are_shared = params, False

    @property
    def method(self) -> str:
        """The request's method, such as "tools/call"."""
        return self._call.exchange.method

    @property
    def request_id(self) -> RequestId | None:
        """The request's id. None in the handler of a notification."""
        return self._call.exchange.id

    @property
    def revision(self) -> Revision:
        """The protocol revision that the client speaks."""
        return self.session.revision

    @property
    def client_capabilities(self) -> ClientCapabilities:
        """What the client declared that it can do. `supports` tests for one capability."""
        return self.session.capabilities

    @property
    def session(self) -> Session:
        """The client of this call."""
        return Session(self._call, self._services)

    @property
    def notifier(self) -> Notifier:
        """The server's notifier, which reaches all of its clients."""
        return self._owner.notifier

    @property
    def state(self) -> State:
        """What the lifespan yielded: that of the server that the handler was written for, included or not."""
        return cast(State, self._services.lifespans.state_of(self._state_owner))

    @property
    def values(self) -> dict[str, Any]:
        """A dict that lasts as long as this call, shared by its middleware, rules and handler."""
        self._call.has_seen_values = True
        if self._call.values is None:
            self._call.values = self._call.new_values()
        return self._call.values

    @property
    def is_access_check(self) -> bool:
        """True in middleware that runs only so that a rule can be applied again. Its `call_next` will not return."""
        return isinstance(self._call, AccessCheck)

    @property
    def store(self) -> Store:
        """This user's own values, kept in the backend from call to call. Without a principal, this client's."""
        caller = self._caller()
        if not (user := caller.owner or caller.local_id or self._call.peer.id):
            raise MCPError(FORBIDDEN, "This needs a user, and a stateless request with no principal has none: log in")
        if caller.owner:  # a session is in one worker, and its store with it
            self._services.backend.require_whole("ctx.store")
        return Store(self._services.backend, self._services.limits, user)

    @property
    def request(self) -> Request[Any, Any, Any] | None:
        """The HTTP request that began the call, whose body has been read. None on other transports."""
        self._call.has_seen_request = True
        request: Request[Any, Any, Any] | None = self._caller().request
        return request

    @property
    def principal(self) -> Principal | None:
        """The authenticated user or service that made the call, or None."""
        return self._caller().principal

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers of the HTTP request that began the call. Empty on other transports."""
        return self._caller().headers

    @property
    def user(self) -> Any:
        """What the application's authentication middleware found, as in Litestar's `request.user`, or None."""
        return self._caller().user

    @property
    def auth(self) -> Any:
        """The credentials that the application's middleware found, as in Litestar's `request.auth`, or None."""
        return self._caller().auth

    def _caller(self) -> Caller:
        self._call.has_seen_caller = True
        return self._call.exchange.caller

    @property
    def progress_token(self) -> str | None:
        """A token for `notifier.progress` that leads to this call alone, from any process. None if none was sent."""
        call = self._call.outermost
        if call.progress_key is None and call.exchange.progress_token is not None and not call.over:
            call.progress_key = f"{self._services.messenger.worker_id}-{secrets.token_hex(12)}"
            self._services.calls.by_progress_key[call.progress_key] = call
        return call.progress_key

    def supports(self, capability: str) -> bool:
        """Whether the client declared a capability, such as "roots", "sampling.tools" or "elicitation.url"."""
        return self.session.supports(capability)

    async def progress(self, progress: float, *, total: float | None = None, message: str | None = None) -> None:
        """Report progress. It does nothing if the client sent no token."""
        await self.session._notify(NOTIFICATIONS_PROGRESS, progress_params(progress, total, message))

    async def log(self, level: LoggingLevel | LoggingLevelName, data: object, *, logger: str | None = None) -> None:
        """Log to this client, if its level lets the message through."""
        await self.session._notify(NOTIFICATIONS_MESSAGE, log_params(level, data, logger))

    async def debug(self, data: object, *, logger: str | None = None) -> None:
        """Log to this client at the level "debug"."""
        await self.log("debug", data, logger=logger)

    async def info(self, data: object, *, logger: str | None = None) -> None:
        """Log to this client at the level "info"."""
        await self.log("info", data, logger=logger)

    async def warning(self, data: object, *, logger: str | None = None) -> None:
        """Log to this client at the level "warning"."""
        await self.log("warning", data, logger=logger)

    async def error(self, data: object, *, logger: str | None = None) -> None:
        """Log to this client at the level "error"."""
        await self.log("error", data, logger=logger)

    @overload
    async def elicit(
        self, message: str, form: Form, *, key: str | None = None, timeout: float | None = None
    ) -> Accepted[FormValues] | Declined: ...

    @overload
    async def elicit(
        self,
        message: str,
        form: list[Choice] | tuple[Choice, ...] | Mapping[Choice, str],
        *,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Accepted[Choice] | Declined: ...

    @overload
    async def elicit(
        self, message: str, form: type[T], *, key: str | None = None, timeout: float | None = None
    ) -> Accepted[T] | Declined: ...

    @overload
    async def elicit(
        self, message: str, form: TypeForm[T], *, key: str | None = None, timeout: float | None = None
    ) -> Accepted[T] | Declined: ...

    async def elicit(
        self, message: str, form: object, *, key: str | None = None, timeout: float | None = None
    ) -> Accepted[Any] | Declined:
        """Ask the user for a value, or to fill in a flat form.

        Args:
            form: For one value, its type or a list of choices. For several, a pydantic model, a dataclass, a
                TypedDict or a `Form`. The answer's `content` has that type.
            key: Names the question for stateless clients.
        """
        questions = form_schema(form)
        self._call.channel.check_storable(form, "The answer to this form")
        params = {"mode": "form", "message": message, "requestedSchema": questions.schema}
        answer = await self.session._request(ELICITATION_CREATE, params, FormAnswer, timeout=timeout, key=key)
        return Accepted(questions.read(answer.content)) if answer.action == "accept" else Declined(answer.action)

    async def elicit_url(
        self,
        message: str,
        url: str,
        *,
        elicitation_id: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Accepted[None] | Declined:
        """Ask the user to open a page, for what must not pass through the client. Acceptance is only consent."""
        if not urlsplit(url := str(url)).scheme:
            raise ValueError(f"elicit_url(message, url) needs an absolute URL, not {url!r:.100}")
        params = {
            "mode": "url",
            "message": message,
            "url": url,
            "elicitationId": elicitation_id or secrets.token_hex(16),
        }
        answer = await self.session._request(ELICITATION_CREATE, params, ElicitResult, timeout=timeout, key=key)
        return Accepted(None) if answer.action == "accept" else Declined(answer.action)

    async def sample(
        self,
        messages: str | SamplingMessage | Sequence[str | SamplingMessage],
        *,
        max_tokens: int = 1024,
        system_prompt: str | None = None,
        model_preferences: ModelPreferences | None = None,
        temperature: float | None = None,
        stop_sequences: list[str] | None = None,
        include_context: Literal["none", "thisServer", "allServers"] | None = None,
        tools: list[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> CreateMessageResult:
        """Ask the client's model for a message. A string is a message from the user."""
        several = [messages] if isinstance(messages, str | SamplingMessage | Mapping) else messages
        return await self.session.create_message(
            [_sampling_message(message) for message in several],
            max_tokens=max_tokens,
            system_prompt=system_prompt,
            model_preferences=model_preferences and ModelPreferences.model_validate(model_preferences),
            temperature=temperature,
            stop_sequences=stop_sequences,
            include_context=include_context,
            tools=tools,
            tool_choice=tool_choice,
            key=key,
            timeout=timeout,
        )

    async def list_roots(self, *, key: str | None = None, timeout: float | None = None) -> list[Root]:
        """Ask for the client's roots. They are never cached."""
        return (await self.session.list_roots(key=key, timeout=timeout)).roots

    async def list_tools(self) -> ListToolsResult:
        """All the tools that this caller would be shown, in one page."""
        tools: list[wire.Tool] = []
        params: wire.PaginatedRequestParams = {}
        while True:
            page = cast("wire.ListToolsResult", await self._request_own(TOOLS_LIST, {**params}))
            tools += page["tools"]
            if not page.get("nextCursor"):
                return ListToolsResult.from_wire({**page, "tools": tools})
            params = {"cursor": page["nextCursor"]}

    async def call_tool(self, name: str, arguments: Mapping[str, object] | None = None) -> CallToolResult:
        """Call a tool of this server as this caller. Its questions, logs and progress go to this call's client."""
        params = {"name": name, "arguments": to_json_data(arguments or {}, "arguments", reveal_secrets=True)}
        return CallToolResult.from_wire(await self._request_own(TOOLS_CALL, params))

    async def read_resource(self, uri: str) -> ReadResourceResult:
        """Read a resource of this server as this caller."""
        return ReadResourceResult.from_wire(await self._request_own(RESOURCES_READ, {"uri": str(uri)}))

    async def get_prompt(self, name: str, arguments: Mapping[str, str] | None = None) -> GetPromptResult:
        """Get a prompt of this server as this caller."""
        params = {"name": name, "arguments": dict(arguments or {})}
        return GetPromptResult.from_wire(await self._request_own(PROMPTS_GET, params))

    def _request_own(self, method: str, params: JSONObject) -> Awaitable[JSONObject]:
        self._call.has_seen_caller = True
        return self._services.spawner.on_loop(partial(self._services.request_own, self, method, params))

    def _for_call(self, call: Call) -> Context[State]:
        return Context(call, self._services, self._owner, self._params, self._state_owner)

    def _for_request(self, method: str, params: JSONObject) -> Context[State]:
        """The context of another request, which a provider makes of a server on this one's behalf."""
        call = inner_call(self._call, method, params, self._call.exchange.caller, self._services.limits)
        call.values = self._call.values
        return Context(call, self._services, self._owner, params, self._state_owner)

    @overload
    async def once(self, key: str, fn: Callable[[], Awaitable[T]]) -> T: ...

    @overload
    async def once(self, key: str, fn: Callable[[], T]) -> T: ...

    async def once(self, key: str, fn: Callable[[], Any]) -> Any:
        """Run `fn` once in this call, even in a tool whose body runs again each round, as with `replay=True`."""
        call = self._call
        results = call.effects = call.effects or {}
        if key in results:
            return await asyncio.shield(results[key])
        result = results[key] = self._services.spawner.loop.create_future()
        try:
            result.set_result(await call.channel.once(key, fn, partial(self._services.threads.call, fn)))
        except Exception as error:
            results.pop(key).set_exception(error)  # shared with those who wait now; a later one tries again
        except BaseException:
            results.pop(key).cancel()
            raise
        return result.result()

    def idempotency_key(self, key: str) -> str:
        """A key with which another service can tell a repeat of an effect. It is the same in every round of a call."""
        return hashlib.sha256(f"{self._call.lasting_id()}:{key}".encode()).hexdigest()[:32]

    async def become_task(self) -> None:
        """In a `task="manual"` tool: hand the client a task now, and go on. A client without tasks keeps waiting."""
        if self._call.detach is None:
            raise RuntimeError('Only a tool that is declared with task="manual" can become a task')
        await self._call.detach()

    async def release_connection(self) -> None:
        """Close this call's HTTP connection before a long silence. The client polls for the rest.

        It does nothing for a client that could not resume, so the call works everywhere.
        """
        if not self._call.outermost.over:
            await self._call.exchange.writer.release()

    def from_thread(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for a method of `ctx` in a handler that is not async: `ctx.from_thread(ctx.progress(1))`."""
        if self._services.spawner.is_own_thread():
            coroutine.close()
            raise RuntimeError("from_thread would block the event loop here: use await")
        return self._services.threads.wait_for(coroutine)


def _sampling_message(message: object) -> SamplingMessage:
    """A validated message. Unchecked, a mistake would show only as the client's refusal."""
    if isinstance(message, str):
        message = {"role": "user", "content": message}
    if isinstance(message, Mapping) and isinstance(message.get("content"), str):
        message = {**message, "content": TextContent(text=message["content"])}
    return SamplingMessage.model_validate(message)


running_context: ContextVar[Context | None] = ContextVar("duplex_mcp_context", default=None)


def current_context() -> Context:
    """The `Context` of the call that this code runs for. Raises RuntimeError outside a call."""
    ctx = running_context.get()
    if ctx is None:
        raise RuntimeError("current_context() works only in code that runs for a call, and in the tasks that it starts")
    if ctx._call.outermost.has_ended:  # a task that outlives its call may go on to work for other callers
        raise RuntimeError("The call that started this task has ended, so it has no current context")
    return ctx


async def as_current(ctx: Context, work: Awaitable[T]) -> T:
    """Await `work`, for which `current_context()` gives `ctx`."""
    token = running_context.set(ctx)
    try:
        return await work
    finally:
        with suppress(ValueError):  # the garbage collector is closing this coroutine, from another task
            running_context.reset(token)


def call_of(ctx: Context) -> Call:
    """The call behind a context."""
    return ctx._call


def services_of(ctx: Context) -> Services:
    """The parts of the worker that runs this call."""
    return ctx._services


def params_of(ctx: Context) -> JSONObject:
    """`ctx.params` without the copy, for code that only reads them."""
    params: JSONObject = ctx._params
    return params


def context_for(
    ctx: Context, owner: StateOwner, state_owner: object = None, *, params: JSONObject | None = None
) -> Context:
    """The same call as another server sees it, with that server's notifier, and its state or an extension's."""
    if params is None and ctx._state_owner is (state_owner or owner):
        return ctx
    return Context(ctx._call, ctx._services, owner, ctx._params if params is None else params, state_owner)
