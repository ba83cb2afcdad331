"""Running a server's middleware, on copies of the results that calls share."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, cast

from pydantic import BaseModel, ValidationError

from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, copy_json
from duplex_mcp.server.context import Context, as_current, running_context
from duplex_mcp.server.extension import CallNext, Middleware
from duplex_mcp.server.features.base import LIST_FIELDS, LIST_METHODS, Cache, cache_hints
from duplex_mcp.server.features.decorated import Tool
from duplex_mcp.server.features.include import Reference
from duplex_mcp.server.features.results import json_data, prompt_result, resource_result, unstructured_result
from duplex_mcp.server.runtime.call import AccessCheck, CheckAborted
from duplex_mcp.server.runtime.exchange import CachedResult
from duplex_mcp_types import Model
from duplex_mcp_types.method_names import PROMPTS_GET, RESOURCES_READ, TOOLS_CALL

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
    if isinstance(value, dict) and (
        ctx.method != TOOLS_CALL or isinstance(value.get("content"), list | tuple) or _OTHER_RESULT_KEYS & value.keys()
    ):
        return value
    return _result_of(value, ctx)


def _result_of(value: object, ctx: Context) -> JSONObject:
    """The result for a model of one, or for what the function of the tool, prompt or resource could have returned."""
    result: Any
    has_function = ctx.method in (TOOLS_CALL, PROMPTS_GET, RESOURCES_READ)
    if value is None or inspect.isawaitable(value) or not (has_function or isinstance(value, BaseModel)):
        raise TypeError(f"Middleware must return the result, and one returned {type(value).__name__}")
    if not has_function:
        result = json_data(value)
    elif ctx.method == PROMPTS_GET:
        result = prompt_result(value, None)
    elif ctx.method == RESOURCES_READ:
        result = {**cache_hints([Cache()]), **resource_result(value, ctx._params["uri"], None)}
    else:
        catalog: Any = ctx._owner
        tool = next((each.original for each in catalog.functions_matching(Reference.of(TOOLS_CALL, ctx._params))), None)
        try:
            result = tool.output.result(value) if isinstance(tool, Tool) else unstructured_result(value)
        except ValidationError as error:
            problem = "Middleware's value does not fit the tool's return type. To refuse a call, raise ToolError."
            raise TypeError(problem) from error
    return cast(JSONObject, result)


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
