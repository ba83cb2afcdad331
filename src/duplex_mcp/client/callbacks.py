"""The user's callbacks: their answers to a server's requests, and the queue that runs one request's in order."""

import asyncio
import copy
import os
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from pydantic import BaseModel

from duplex_mcp import telemetry
from duplex_mcp.client.parsing import read
from duplex_mcp.client.timing import Background, Deadline, logger, paused
from duplex_mcp.limits import MIB
from duplex_mcp.protocol.errors import INTERNAL_ERROR, LIMIT_EXCEEDED, METHOD_NOT_FOUND, MCPError
from duplex_mcp.protocol.gate import declare, require, require_extension
from duplex_mcp.protocol.jsonrpc import JSONObject, WireData
from duplex_mcp.protocol.projection import project
from duplex_mcp.protocol.values import to_json_data
from duplex_mcp_types import (
    ClientCapabilities,
    CreateMessageRequestParams,
    CreateMessageResult,
    ElicitRequestFormParams,
    ElicitRequestParams,
    ElicitResult,
    EmptyResult,
    ListRootsResult,
    Root,
    TextContent,
)
from duplex_mcp_types.base import Model, to_wire
from duplex_mcp_types.matrix import METHODS, Method
from duplex_mcp_types.method_names import ELICITATION_CREATE, PING, ROOTS_LIST, SAMPLING_CREATE_MESSAGE
from duplex_mcp_types.methods import ElicitAnswer, ElicitCallback, LogCallback, ProgressCallback, SampleCallback
from duplex_mcp_types.tasks import EXTENSION as TASKS

if TYPE_CHECKING:
    from duplex_mcp_types import wire

MAX_SERVER_REQUESTS = 1000
MAX_QUESTIONS = 10_000
"""The most questions of one call or task. Its timeout stops during each, so endless ones would keep it open."""

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]

RootList: TypeAlias = Sequence[Root | str | os.PathLike[str]]
Roots: TypeAlias = RootList | Callable[[], MaybeAwaitable[RootList | ListRootsResult]]
_Answerer: TypeAlias = Callable[[Any, JSONObject], Awaitable[Model | JSONObject]]
"""Takes a request's params twice: as a model, and as the JSON that came."""

MAX_BACKLOG = 10_000
MAX_BACKLOG_BYTES = 64 * MIB
STALL_TIMEOUT = 5.0
"""How long a callback with a full backlog may keep the client from reading a channel that all requests share."""

server_name: ContextVar[str | None] = ContextVar("duplex_mcp_server_name", default=None)
"""A client sets it while it opens and for each request. Its callbacks run in copies of those contexts."""


def current_server_name() -> str | None:
    """In a callback of a `ClientGroup`'s client, the group's name for the server that asks or tells. Otherwise None.

    It is the name that the host chose, so no server can pass for another.
    """
    return server_name.get()


class CallbackError(MCPError):
    """A callback raised. The server is told `masked`, since the exception's text may hold secrets."""

    def __init__(self, callback: str, error: Exception) -> None:
        self.masked = f"The client's {callback} callback failed"
        super().__init__(INTERNAL_ERROR, f"{self.masked}: {type(error).__name__}: {error}")


async def resolve(value: MaybeAwaitable[T]) -> T:
    return await cast(Awaitable[T], value) if isinstance(value, Awaitable) else value


@dataclass(eq=False)
class ClientExtension:
    """An extension for a client to declare. `duplex-mcp generate` writes a subclass with typed callbacks."""

    identifier: str | None
    """Its key under the capability `extensions`. None for methods of the protocol that `Client` has no option for."""
    methods: Mapping[str, Method]
    """Its methods, by name."""
    callbacks: Mapping[str, Callable[[Any], object] | None]
    """For each method that a server sends, the function that takes its params."""
    settings: Mapping[str, object] | None = None
    """The value under its key."""


class Callbacks:
    """The callbacks that answer a server, and the capabilities that the client declares because of them."""

    _extensions: Mapping[str, ClientExtension] = MappingProxyType({})  # by each method that it has a callback for

    def __init__(
        self,
        *,
        on_elicit: ElicitCallback | None,
        on_sample: SampleCallback | None,
        roots: Roots | None,
        url_elicitation: bool,
        sampling_tools: bool,
        tasks: bool,
        extensions: Sequence[ClientExtension],
        capabilities: ClientCapabilities | Mapping[str, object] | None,
    ) -> None:
        if url_elicitation and not on_elicit:
            raise ValueError("url_elicitation needs on_elicit")
        if sampling_tools and not on_sample:
            raise ValueError("sampling_tools needs on_sample")
        self._declared: WireData = {}
        own = cast("wire.ClientCapabilities", self._declared)
        self._answerers: dict[str, tuple[str, _Answerer]] = {PING: ("ping", _pong)}
        if url_elicitation:
            own["elicitation"] = {"form": {}, "url": {}}
        if sampling_tools:
            own["sampling"] = {"tools": {}}
        self._add(on_elicit, on_sample, roots)
        declared: JSONObject = {TASKS: {}} if tasks else {}
        for extension in extensions:
            if extension.identifier:
                declared[extension.identifier] = to_wire(extension.settings or {})
            self._add_extension(extension)
        if declared:
            own["extensions"] = declared
        for name, settings in to_wire(capabilities or {}).items():
            self._declared[name] = self._declared.get(name, {}) | settings

    def overridden(
        self, on_elicit: ElicitCallback | None, on_sample: SampleCallback | None, roots: Roots | None
    ) -> "Callbacks":
        """A copy, with the callbacks that one request brings."""
        own = copy.copy(self)
        own._declared, own._answerers = dict(self._declared), dict(self._answerers)
        own._add(on_elicit, on_sample, roots)
        return own

    def _add(self, on_elicit: ElicitCallback | None, on_sample: SampleCallback | None, roots: Roots | None) -> None:
        if isinstance(roots, str | os.PathLike):
            raise TypeError(f"roots takes a list, such as [{roots!r}]")
        declared: wire.ClientCapabilities = self._declared
        if on_elicit:
            declared.setdefault("elicitation", {"form": {}})
            self._answerers[ELICITATION_CREATE] = "on_elicit", partial(_elicit, on_elicit)
        if on_sample:
            sampling = declared.setdefault("sampling", {})
            if getattr(on_sample, "offers_tools", False):
                declared["sampling"] = {**sampling, "tools": {}}
            self._answerers[SAMPLING_CREATE_MESSAGE] = "on_sample", lambda params, _: _sample(on_sample, params)
        if roots is not None:
            declared.setdefault("roots", {"listChanged": True})
            self._answerers[ROOTS_LIST] = "roots", lambda params, _: _list_roots(roots)

    def _add_extension(self, extension: ClientExtension) -> None:
        for name, callback in extension.callbacks.items():
            if callback is None:
                continue
            if name in self._extensions:
                raise ValueError(f"Two of the client's extensions have a callback for {name}")
            self._extensions = {**self._extensions, name: extension}
            if (method := extension.methods[name]).result:
                self._answerers[name] = f"on_{method.python_name}", partial(_answer_as, method.result, callback)
            if not extension.identifier and method.capability and method.capability_owner == "receiver":
                declare(self._declared, method.capability)

    def for_notification(self, method: str, params: JSONObject) -> Callable[[], object] | None:
        """An extension's callback for this notification, with its params."""
        if (extension := self._extensions.get(method)) and not (known := extension.methods[method]).is_request:
            callback = extension.callbacks[method]
            return callback and partial(callback, read(known.params.from_wire, params, method))
        return None

    @property
    def has_any(self) -> bool:
        """Whether there is a callback of the user's."""
        return len(self._answerers) > 1

    @property
    def declares_tasks(self) -> bool:
        declared: wire.ClientCapabilities = self._declared
        return TASKS in declared.get("extensions", ())

    def capabilities(self, revision: str) -> JSONObject:
        """Revisions of the session era define no `extensions`, but servers look there for those such as Apps."""
        projected = project(self._declared, ClientCapabilities, revision)
        declared: wire.ClientCapabilities = self._declared
        extensions = {name: each for name, each in declared.get("extensions", {}).items() if name != TASKS}
        return {"extensions": extensions, **projected} if extensions else projected

    async def answer(self, method: str, params: JSONObject, revision: str, key: str | None = None) -> JSONObject:
        """The result for a server's request. `key` names it in `inputRequests`, and only a gateway uses that."""
        if (otel := telemetry.active()) and method in self._answerers:
            with otel.receiving(method, params, {"mcp.protocol.version": revision}):
                return await self._answer(method, params, revision)
        return await self._answer(method, params, revision)

    async def _answer(self, method: str, params: JSONObject, revision: str) -> JSONObject:
        # Servers send includeContext undeclared, and the specification lets a client ignore it.
        gated = {key: value for key, value in params.items() if key != "includeContext"}
        require(method, gated, sender="server", revision=revision, capabilities=self._declared)
        if method not in self._answerers:
            raise MCPError(METHOD_NOT_FOUND, f"The client has no callback for {method:.200}")
        name, answerer = self._answerers[method]
        extension = self._extensions.get(method)
        known = (extension.methods if extension else METHODS)[method]
        if extension and extension.identifier:
            require_extension(known, extension.identifier, "server", revision, is_declared=True)
        request = read(known.params.from_wire, params, f"{method} request")
        try:
            result = to_json_data(await answerer(request, params), "answer", reveal_secrets=True)
        except MCPError:
            raise
        except Exception as error:
            raise CallbackError(name, error) from error
        return project(result, known.result or EmptyResult, revision)

    async def answer_all(self, requests: "wire.InputRequests", revision: str) -> JSONObject:
        """Answer one round of input requests together. The first failure cancels the rest."""
        check_input_count(requests)
        tasks = [
            asyncio.create_task(
                self.answer(request["method"], cast(JSONObject, request.get("params") or {}), revision, key)
            )
            for key, request in requests.items()
        ]
        try:
            return dict(zip(requests, await asyncio.gather(*tasks), strict=True))
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            raise


def check_input_count(requests: Mapping[str, object]) -> None:
    if len(requests) > MAX_SERVER_REQUESTS:
        raise MCPError(LIMIT_EXCEEDED, f"The server asks for more than {MAX_SERVER_REQUESTS} inputs at once")


async def _pong(params: object, data: JSONObject) -> EmptyResult:
    return EmptyResult()


async def _answer_as(result: type[Model], callback: Callable[[Any], object], params: Model, data: JSONObject) -> Model:
    answer = await resolve(callback(params))
    if not isinstance(answer, result):
        raise TypeError(f"it must return a {result.__name__}, not {type(answer).__name__}")
    return answer


async def _elicit(
    callback: Callable[[Any], MaybeAwaitable[ElicitAnswer]], params: ElicitRequestParams, data: JSONObject
) -> JSONObject:
    """The answer and the form's defaults stay JSON data throughout, because a model would round a long number."""
    answer = await resolve(callback(params))
    if not isinstance(answer, BaseModel | Mapping):
        raise TypeError(f"it must return an ElicitResult, a dict or a model, not {type(answer).__name__}")
    form = cast("wire.ElicitRequestFormParams", data)
    fields = form["requestedSchema"]["properties"] if isinstance(params, ElicitRequestFormParams) else {}
    defaults = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    result: JSONObject = to_json_data(answer, "answer", reveal_secrets=True)
    if not isinstance(answer, ElicitResult):
        given = {name: value for name, value in result.items() if value is not None}
        for name in result.keys() - given.keys():
            is_chosen = isinstance(answer, Mapping) or name in answer.model_fields_set
            if is_chosen and name in defaults:
                raise ValueError(f"{name!r} is None, which a form cannot carry. Leave it out to take the default")
        # {"action": "decline"} is a whole result, and must never pass for the content of an acceptance.
        is_result = "action" in given and "action" not in fields
        result = given if is_result else {"action": "accept", "content": given}
        ElicitResult.from_wire(result)  # raises if a form cannot carry it
    reply = cast("wire.ElicitResult", result)
    content: JSONObject = reply.pop("content", {}) or {}
    if reply["action"] == "accept" and isinstance(params, ElicitRequestFormParams):
        reply["content"] = defaults | content
    return result


async def _sample(callback: SampleCallback, params: CreateMessageRequestParams) -> CreateMessageResult:
    answer = await resolve(callback(params))
    if isinstance(answer, str):
        text = TextContent(text=answer)
        return CreateMessageResult(role="assistant", content=text, model="unknown", stop_reason="endTurn")
    if not isinstance(answer, CreateMessageResult):
        raise TypeError(f"it must return a CreateMessageResult or a str, not {type(answer).__name__}")
    return answer


async def _list_roots(roots: Roots) -> ListRootsResult:
    answer: RootList | ListRootsResult = await resolve(roots()) if callable(roots) else roots
    return answer if isinstance(answer, ListRootsResult) else ListRootsResult(roots=[_root(root) for root in answer])


def _root(root: Root | str | os.PathLike[str]) -> Root:
    if isinstance(root, Root):
        return root
    return Root(uri=root if isinstance(root, str) and "://" in root else Path(root).expanduser().resolve().as_uri())


class Scope:
    """One request's callbacks and deadline, over all its rounds. The client has one for messages of no request."""

    def __init__(
        self,
        background: Background,
        callbacks: Callbacks,
        on_log: LogCallback | None,
        on_progress: ProgressCallback | None = None,
        deadline: Deadline | None = None,
    ) -> None:
        self.callbacks = callbacks
        self.on_log = on_log
        self.on_progress = on_progress
        self.deadline = deadline
        self.context = copy_context()
        self.was_asked = False
        """Whether a stateless server asked for input, on which its result may then depend."""
        self.queue: CallbackQueue | None = None
        self.overflow: MCPError | None = None
        """Set once a notification has been lost to a full backlog. The request then fails with it."""
        self.on_overflow: Callable[[MCPError], None] | None = None
        self._background = background

    def post(self, deliver: Callable[[], object], size: int = 0) -> "CallbackQueue":
        """Queue a callback for a message of `size` bytes."""
        if not self.queue:
            self.queue = CallbackQueue(lambda work: self._background.spawn(work, self.context), self.deadline)
        if not (self.queue.is_stalled and size):
            self.queue.put(deliver, size)
        elif not self.overflow:
            self.overflow = MCPError(
                LIMIT_EXCEEDED,
                f"Notifications were lost: a callback did not return for {STALL_TIMEOUT:g} s while more than "
                f"{MAX_BACKLOG} of them, or {MAX_BACKLOG_BYTES} bytes, waited. Move its slow work to a task",
            )
            if self.on_overflow:
                self.on_overflow(self.overflow)
        return self.queue

    def note_answer(self, params: WireData, answer: WireData) -> None:
        """Once the user agrees to open a URL, the server may wait for them, so only `max_timeout` ends the request."""
        question: wire.ElicitRequestURLParams = params
        result: wire.ElicitResult = answer
        mode: str | None = question.get("mode")
        action: str | None = result.get("action")
        if self.deadline and mode == "url" and action == "accept":
            self.deadline.extend_to_maximum()

    async def drain(self) -> None:
        """Wait for the callbacks that are queued now."""
        if self.queue:
            await self.queue.drain()


class CallbackQueue:
    """Callbacks that run one at a time, in a task of their own, so that they may use the client."""

    def __init__(
        self, spawn: Callable[[Coroutine[object, object, None]], asyncio.Task[None]], deadline: Deadline | None
    ) -> None:
        self._spawn = spawn
        self._deadline = deadline
        self._backlog: deque[tuple[Callable[[], object], int]] = deque()
        self._bytes = 0
        self._worker: asyncio.Task[None] | None = None
        self._advanced = asyncio.Event()
        self.is_stalled = False

    def put(self, deliver: Callable[[], object], size: int) -> None:
        self._backlog.append((deliver, size))
        self._bytes += size
        if not self._worker:
            self._worker = self._spawn(self._work())

    async def wait_for_room(self, *, is_shared: bool) -> None:
        """Hold up the reader while the backlog is full.

        On a shared channel the wait is bounded, since a callback may need a response that is yet to be read.
        """
        while self._is_full() and self._worker and not self.is_stalled:
            self._advanced.clear()
            try:
                await asyncio.wait_for(self._advanced.wait(), STALL_TIMEOUT if is_shared else None)
            except TimeoutError:
                self.is_stalled = True

    async def drain(self) -> None:
        if self._worker:
            reached = asyncio.get_running_loop().create_future()
            self.put(lambda: reached.set_result(None), 0)
            await asyncio.wait([reached, self._worker], return_when=asyncio.FIRST_COMPLETED)

    def _is_full(self) -> bool:
        return len(self._backlog) > MAX_BACKLOG or self._bytes > MAX_BACKLOG_BYTES

    async def _work(self) -> None:
        try:
            with paused([self._deadline]):
                while self._backlog:
                    deliver, size = self._backlog.popleft()
                    self._bytes -= size
                    try:
                        await resolve(deliver())
                    except Exception:
                        logger.exception("A callback for a notification failed")
                    self.is_stalled = False
                    self._advanced.set()
        finally:
            self._worker = None
            self._advanced.set()
