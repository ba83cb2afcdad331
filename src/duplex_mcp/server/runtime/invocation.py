"""Running a feature whose caller has passed the check, and turning its failures into what the client is told."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from duplex_mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, REQUEST_TIMEOUT, MCPError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context, context_for
from duplex_mcp.server.extension import CallNext
from duplex_mcp.server.features.arguments import InvalidArgumentsError
from duplex_mcp.server.features.base import Cache, cache_hints
from duplex_mcp.server.features.include import NAMED_KINDS, MountedFeature, MountingServer, renamed
from duplex_mcp.server.features.translation import Translation, translated
from duplex_mcp.server.runtime.call import Call, InnerChannel
from duplex_mcp.server.runtime.confirmation import confirm
from duplex_mcp.server.runtime.exchange import internal_error, tool_failure
from duplex_mcp_types import Model, to_wire
from duplex_mcp_types.method_names import TOOLS_CALL

if TYPE_CHECKING:
    from duplex_mcp_types import wire

logger = logging.getLogger("duplex_mcp")

WRAPS_SERVER = "wraps_server"
"""An option of a feature that only passes the call on to a wrapped server's."""


def invoke(feature: MountedFeature, ctx: Context) -> Awaitable[JSONObject]:
    """Run a tool, prompt or resource for the request in `ctx`: choose its channel, validate, and call it."""
    if feature.is_translated and (translations := feature.translations(ctx._owner)):
        return _invoke_translated(translations, feature, ctx)
    return _invoke(feature, ctx)


async def _invoke_translated(translations: list[Translation], feature: MountedFeature, ctx: Context) -> JSONObject:
    try:
        return await translated(translations, feature.name, ctx, partial(_invoke, feature))
    except ToolError as error:
        return tool_failure(str(error))


async def _invoke(feature: MountedFeature, ctx: Context) -> JSONObject:
    call, services, server = ctx._call, ctx._services, feature.original_mount.server
    params, is_named = ctx._params, feature.kind in NAMED_KINDS
    if not services.lifespans.has_started(server):
        await services.lifespans.wait_for(server)
    if feature.options.get("replay") or call.channel.runs_again:
        services.choose_channel(call, bool(feature.options.get("replay")), feature.is_fixed)
    if feature.inner:
        own_params = renamed(call.exchange.method, params, feature.original.name) if is_named else params
        ctx = context_for(ctx, server, params=own_params)
    try:
        if is_named:
            named: wire.CallToolRequestParams | wire.GetPromptRequestParams = params
            arguments = _validated(feature, named.get("arguments") or {}, call)
        else:
            read: wire.ReadResourceRequestParams = params
            arguments = _validated(feature, {"uri": read["uri"]}, call)
        run = _run_if_confirmed if feature.confirm else _run
        if feature.extension_ids:
            result = await _inside_extensions(partial(run, feature, ctx, arguments), feature, ctx)
        else:
            result = await run(feature, ctx, arguments)
            if feature.is_fixed and feature.kind == "tool":
                call.unshared_result = result
    except (Exception, SystemExit) as raised:
        servers = feature.servers[::-1]
        if feature.kind != "tool":  # middleware gets the exception first, and may handle it
            call.outcome_of = call.outcome_of or partial(outcome_of, ctx=ctx, servers=servers)
            raise
        outcome = await outcome_of(raised, ctx, servers, tool=feature.name)
        if isinstance(outcome, MCPError):
            raise outcome from None
        return outcome
    return result if is_named else _with_cache_hints(result, feature, call)


def _validated(feature: MountedFeature, arguments: JSONObject, call: Call) -> JSONObject:
    try:
        return feature.original.validate(arguments)
    except InvalidArgumentsError as error:
        call.refusal = "arguments"
        problem = f"Invalid arguments for {feature.kind} {feature.name!r}:\n{error}"
        raise (ToolError(problem) if feature.kind == "tool" else MCPError(INVALID_PARAMS, problem)) from None


async def _inside_extensions(run: CallNext, feature: MountedFeature, ctx: Context) -> JSONObject:
    """Run inside the extensions of the servers that offer the feature. The outermost server's are outermost."""
    services = ctx._services
    running = services.running_extensions()
    for extension in (running[identifier] for identifier in reversed(feature.extension_ids)):
        if not services.lifespans.has_started(extension):
            await services.lifespans.wait_for(extension)
        run = partial(extension.around_call, context_for(ctx, feature.original_mount.server, extension), feature, run)
    return await run()


async def _run_if_confirmed(feature: MountedFeature, ctx: Context, arguments: JSONObject) -> JSONObject:
    """This is inside the extensions, so that a task or a durable call asks in its own way."""
    await confirm(feature, ctx)
    return await _run(feature, ctx, arguments)


def _run(feature: MountedFeature, ctx: Context, arguments: JSONObject) -> Awaitable[JSONObject]:
    channel, may_run_again = ctx._call.channel, ctx._call.may_run_again or feature.options.get("replay")
    if (
        ctx._call.outer
        and isinstance(channel, InnerChannel)
        and channel.runs_again
        and not may_run_again
        and WRAPS_SERVER not in feature.options
    ):
        return channel.run_once(partial(_run_in_time, feature, ctx, arguments), feature.entry)
    return _run_in_time(feature, ctx, arguments)


async def _run_in_time(feature: MountedFeature, ctx: Context, arguments: JSONObject) -> JSONObject:
    ctx._call.begin_run()
    if feature.timeout is None:
        result = await feature.original.invoke(ctx, arguments)
    else:
        try:
            async with asyncio.timeout(feature.timeout) as deadline:
                result = await feature.original.invoke(ctx, arguments)
        except TimeoutError:
            if not deadline.expired():
                raise
            problem = f"The {feature.kind} {feature.name!r} timed out: its timeout is {feature.timeout:g} s"
            raise (ToolError(problem) if feature.kind == "tool" else MCPError(REQUEST_TIMEOUT, problem)) from None
    if not isinstance(result, (dict, Model)):  # dict first: pydantic makes the other test slow
        raise TypeError(f"{feature!r} must return the protocol's result, not {type(result).__name__}")
    data: JSONObject = result if feature.is_fixed or feature.original.is_constant else to_wire(result)  # type: ignore[assignment]
    return data


def _with_cache_hints(result: JSONObject, feature: MountedFeature, call: Call) -> JSONObject:
    """Contents that not everyone may read are private, whatever the resource says."""
    hinted: JSONObject = {**cache_hints([feature.cache]), **result}
    if feature.is_guarded or call.inner_checks:
        cast("wire.ReadResourceResult", hinted)["cacheScope"] = Cache().scope
    return hinted


async def outcome_of(
    raised: BaseException, ctx: Context, servers: Sequence[MountingServer], *, tool: str | None = None
) -> JSONObject | MCPError:
    """The result or error for an exception. `servers` have a say, innermost first. `tool` names one that raised it."""
    error = sole_cause(raised)
    if not isinstance(error, ToolError | MCPError):
        subject = f"Tool {tool!r}" if tool else f"The handler of {ctx.method}"
        logger.error("%s failed", subject, exc_info=raised)
        error = await _ask_hooks(error, ctx, servers) or _masked(error, tool, servers)
    elif isinstance(error, MCPError) and error.upstream:
        logger.warning("%s ended with an error from the server %r: %s", ctx.method, error.upstream, error)
        told = ToolError(f"The upstream server {error.upstream!r} failed: {error.message}")
        error = await _ask_hooks(error, ctx, servers) or told
    if isinstance(error, ToolError):  # also from middleware, or from a helper that a prompt shares with a tool
        return tool_failure(str(error)) if ctx.method == TOOLS_CALL else MCPError(INTERNAL_ERROR, str(error))
    return error


async def _ask_hooks(
    error: BaseException, ctx: Context, servers: Sequence[MountingServer]
) -> ToolError | MCPError | None:
    """Tell every `on_error` hook. The first that returns or raises an error for the client decides."""
    replacement = None
    for server in servers:
        for hook in server.settings.error_hooks:
            try:
                answer = await ctx._services.threads.call(partial(hook, context_for(ctx, server), error))
            except (ToolError, MCPError) as raised:
                answer = raised
            except Exception as raised:
                if raised is not error:
                    logger.exception("An on_error hook failed")
                continue
            if replacement is None and isinstance(answer, ToolError | MCPError) and answer is not error:
                replacement = answer
    return replacement


def _masked(error: BaseException, tool: str | None, servers: Sequence[MountingServer]) -> ToolError | MCPError:
    if all(server.settings.mask_errors for server in servers):
        if tool:
            return ToolError(f"Tool {tool!r} failed with an internal error. The server's log has the cause.")
        return internal_error()
    text = f"{type(error).__name__}: {error}"
    return ToolError(f"Tool {tool!r} failed: {text}") if tool else MCPError(INTERNAL_ERROR, text)


def sole_cause(raised: BaseException) -> BaseException:
    """The exception inside a TaskGroup's wrapping, where all that the group holds is of one kind."""
    if isinstance(raised, BaseExceptionGroup):
        causes = [sole_cause(member) for member in raised.exceptions]
        if all(isinstance(cause, MCPError) for cause in causes) or len(set(map(type, causes))) == 1:
            return causes[0]
    return raised
