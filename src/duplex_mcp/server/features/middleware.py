"""Running a server's middleware, on copies of the results that calls share."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, cast

from pydantic import BaseModel, ValidationError

from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, copy_json, dump
from duplex_mcp.server.context import Context, as_current, running_context
from duplex_mcp.server.extension import CallNext, Middleware
from duplex_mcp.server.features.base import LIST_FIELDS, LIST_METHODS, Cache, cache_hints
from duplex_mcp.server.features.decorated import Tool
from duplex_mcp.server.features.include import Lookup, MountedFeature, Reference
from duplex_mcp.server.features.results import json_data, prompt_result, resource_result, unstructured_result
from duplex_mcp.server.runtime.call import AccessCheck, CheckAborted
from duplex_mcp.server.runtime.exchange import CachedResult
from duplex_mcp_types import CallToolResult, Model
from duplex_mcp_types.method_names import PROMPTS_GET, RESOURCES_READ, TOOLS_CALL

_RESULT_LISTS = {TOOLS_CALL: "content", PROMPTS_GET: "messages", RESOURCES_READ: "contents"}
_OTHER_RESULT_KEYS = frozenset({"structuredContent", "isError", "resultType"})  # a dict with none is a tool's value


async def through_middleware(
    layers: Sequence[Middleware],
    ctx: Context,
    handler: CallNext,
    check_answer: Callable[[JSONObject], Awaitable[JSONObject]] | None = None,
) -> JSONObject:
    """Run `handler` inside middleware. `check_answer` gets a result that middleware gave by itself, as from a cache."""
    if running_context.get() is not ctx:  # that of an included server
        return await as_current(ctx, through_middleware(layers, ctx, handler, check_answer))
    call = ctx._call
    if isinstance(call, AccessCheck):
        return await _only_up_to(handler, layers, ctx)
    variables = copy_context()
    handled: JSONObject | None = None

    async def innermost() -> JSONObject:
        nonlocal handled
        if call.has_seen_request or copy_context() != variables:
            call.middleware_feeds_checks = True
        handled = await handler()
        if handled is call.unshared_result:
            call.unshared_result = None
            return handled
        copy: JSONObject = LazyCopy(handled) if isinstance(handled, CachedResult) else copy_json(handled)
        return copy  # results may be shared between calls, and middleware may change them

    run: CallNext = innermost
    for layer in reversed(layers):
        run = partial(run_layer, layer, ctx, run)
    result = await run()
    if handled is None and check_answer and not result.get("isError"):
        result = await check_answer(result)
    if result.get("cacheScope") == "public" and _is_for_one_caller(result, handled, ctx):
        return {**result, "cacheScope": "private"}
    return handled if isinstance(handled, CachedResult) and handled == result else result


async def run_layer(layer: Middleware, ctx: Context, call_next: CallNext) -> JSONObject:
    """Run one middleware, and give what it returns as wire data, which the next one out expects."""
    value = await layer(ctx, call_next)
    return value if isinstance(value, dict) and _is_result(value, ctx.method) else await _result_of(value, ctx)


def _is_result(value: JSONObject, method: str) -> bool:
    """Whether a dict is the protocol's result, and not a value that the feature's function could have returned."""
    if (key := _RESULT_LISTS.get(method)) is None:
        return True
    other_keys = _OTHER_RESULT_KEYS if method == TOOLS_CALL else {"resultType"}
    return isinstance(value.get(key), list | tuple) or not other_keys.isdisjoint(value)


async def _result_of(value: object, ctx: Context) -> JSONObject:
    """The result for a model of one, or for what the function of the tool, prompt or resource could have returned."""
    result: Any
    has_function = ctx.method in _RESULT_LISTS
    if value is None or inspect.isawaitable(value) or not (has_function or isinstance(value, BaseModel)):
        raise TypeError(f"Middleware must return the result, and one returned {type(value).__name__}")
    if not has_function or isinstance(value, CallToolResult):
        result = json_data(value)
    elif ctx.method == PROMPTS_GET:
        result = prompt_result(value, None)
    elif ctx.method == RESOURCES_READ:
        mime_type = feature.entry.get("mimeType") if (feature := await _requested(ctx)) else None
        result = {**cache_hints([Cache()]), **resource_result(value, ctx._params["uri"], mime_type)}
    else:
        result = await _tool_result(value, await _requested(ctx))
    return cast(JSONObject, result)


async def _requested(ctx: Context) -> MountedFeature | None:
    """The feature that middleware answers for. None if its source is down, which middleware may be covering for."""
    catalog: Any = ctx._owner
    lookup = Lookup()
    with suppress(MCPError):
        await catalog.resolve(lookup, ctx, Reference.of(ctx.method, ctx._params))
    return lookup.found


async def _tool_result(value: object, tool: MountedFeature | None) -> JSONObject:
    """A client rejects a result that does not fit the output schema, whichever source the tool is from."""
    problem = "Middleware's value does not fit the tool's return type. To refuse a call, raise ToolError."
    result: Any
    if tool and isinstance(tool.original, Tool):
        try:
            result = tool.original.output.result(value)
        except ValidationError as error:
            raise TypeError(problem) from error
        if check := tool.original.output.check:
            await check(result)
        return cast(JSONObject, result)
    result = unstructured_result(value)
    if not (schema := tool and tool.entry.get("outputSchema")):
        return cast(JSONObject, result)
    from duplex_mcp.protocol.jsonschema import BoundedValidator  # late: jsonschema is slow to import

    validator, data = BoundedValidator.of_peer(dump(schema)), json_data(value)
    is_wrapped = [*schema.get("properties", ())] == ["result"]  # as SDKs send a value that is no object
    for structured in [{"result": data}, data] if is_wrapped else [data]:
        if not await validator.result_problems(structured):
            return {**result, "structuredContent": structured}
    raise TypeError(problem)


async def _only_up_to(check: CallNext, layers: Sequence[Middleware], ctx: Context) -> JSONObject:
    """Run each layer as far as its `call_next`, and then a check of access.

    No layer sees a result, which it might cache or report. One that asks the client, or answers by itself, is passed.
    """
    outcomes: list[JSONObject | Exception] = []

    async def run(index: int) -> JSONObject:
        if index == len(layers):
            try:
                outcomes.append(await check())
            except Exception as error:
                outcomes.append(error)
            raise CheckAborted
        try:
            result = await layers[index](ctx, partial(run, index + 1))
            result = result.to_wire() if isinstance(result, Model) else result
            if not outcomes and isinstance(result, dict) and result.get("isError"):
                raise MCPError(FORBIDDEN, "The server's middleware refused this request")
        except (CheckAborted, BaseExceptionGroup, Exception) as raised:
            if not outcomes and isinstance(raised, Exception):
                raise
        if outcomes:
            raise CheckAborted
        return await run(index + 1)

    try:
        await run(0)
    except CheckAborted:
        if not outcomes:
            raise
    if isinstance(outcome := outcomes.pop(), Exception):
        raise outcome
    return outcome


def _is_for_one_caller(result: JSONObject, handled: JSONObject | None, ctx: Context) -> bool:
    """Whether this is a list that middleware has filtered, or might have for another caller."""
    if (kind := LIST_METHODS.get(ctx.method)) is None:
        return False
    field = LIST_FIELDS[kind]
    entries = dict.get(result, field, ())  # which leaves a LazyCopy uncopied
    return ctx._call.has_seen_caller or (handled is not None and len(entries) != len(handled[field]))


def _copying_first(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def read(self: "LazyCopy", *args: Any) -> Any:
        self._stop_sharing()
        return method(self, *args)

    return read


class LazyCopy(dict[str, Any]):
    """A deep copy of a cached result, made when a list or dict is first taken from it.

    Most middleware passes a list on unread, and copying 500 tools would cost more than all else in the request.
    """

    __slots__ = ("_original",)

    def __init__(self, original: CachedResult) -> None:
        super().__init__(original)
        self._original: CachedResult | None = original

    def _stop_sharing(self) -> None:
        original, self._original = self._original, None
        if original is not None:
            for key, copy in original.copy().items():
                if key in self and super().__getitem__(key) is original[key]:  # not replaced meanwhile
                    self[key] = copy

    def __getitem__(self, key: str) -> Any:
        if isinstance(super().__getitem__(key), dict | list):
            self._stop_sharing()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def __reduce__(self) -> tuple[type, tuple[JSONObject]]:
        return dict, (dict(self),)

    # With `__iter__` overridden, `copy`, `|` and `**` read through `__getitem__` too.
    __iter__ = _copying_first(dict.__iter__)
    items = _copying_first(dict.items)
    values = _copying_first(dict.values)
    pop = _copying_first(dict.pop)
    popitem = _copying_first(dict.popitem)
    setdefault = _copying_first(dict.setdefault)
