"""Durable calls: a tool's call is kept in a database, and outlives a crash or a deploy of its server.

A call is a series of rounds. In each, the body runs from its start until it ends or has a new question. Between rounds
the call is only rows in the database, so a waiting call belongs to no worker. docs/durable.md has the design.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from duplex_mcp.extension_types import durable
from duplex_mcp.extensions.durable.calls import DurableCalls
from duplex_mcp.extensions.durable.channel import RoundChannel
from duplex_mcp.extensions.durable.logins import LoginWatch
from duplex_mcp.extensions.durable.origin import refuse_secrets
from duplex_mcp.extensions.durable.record import DEFAULT_URL, checked_url
from duplex_mcp.extensions.tasks import task_routes
from duplex_mcp.protocol.errors import ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject, Response
from duplex_mcp.server.context import Context, call_of, params_of
from duplex_mcp.server.extension import CallNext, Extension, Route
from duplex_mcp.server.features.base import Feature
from duplex_mcp.server.runtime.services import Services

__all__ = ["Durable"]


class Durable(Extension):
    """The extension for durable calls. A tool's option `durable`, or `Server(durable=url)`, switches it on."""

    identifier = durable.EXTENSION
    options = ("durable",)
    prefix = durable.HANDLE_PREFIX

    def __init__(self, url: str | None = None) -> None:
        self._url = None if url is None else checked_url(url)
        self.has_durable_tools = False
        """Another extension may have this attribute too, for the tools that it provides."""

    def configure(self, options: dict[str, Any]) -> None:
        if options["durable"] is not True:
            raise ValueError("A tool takes durable=True. The database's URL goes in Server(durable=...)")
        options.pop("replay", None)  # a durable body runs again each round anyway
        self.has_durable_tools = True

    @asynccontextmanager
    async def lifespan(self, services: Services) -> AsyncIterator[DurableCalls]:
        in_tree = [each for each in services.extensions() if isinstance(each, Durable)]
        clients = DurableCalls(services, next((each._url for each in in_tree if each._url), DEFAULT_URL))
        try:
            # Without a durable tool, DBOS is imported only if a handle ever comes.
            if any(getattr(each, "has_durable_tools", False) for each in services.extensions()):
                await clients.rounds.database.open_at_start()
                services.spawner.spawn(LoginWatch(services, clients.rounds.database, clients.rounds.cancel).run())
            yield clients
        finally:
            await clients.rounds.close()

    def methods(self) -> Mapping[str, Route]:
        """Its stored tasks can still be followed after a deploy has removed the last tool with `task`."""
        return task_routes()

    async def around_call(self, ctx: Context[DurableCalls], feature: Feature, call_next: CallNext) -> JSONObject:
        call, options = call_of(ctx), feature.options
        if options.get("durable") and call.outer:
            if not isinstance(call.outermost.channel, RoundChannel):
                raise ToolError(f"The tool {feature.name!r} is durable, so a tool that calls it needs durable=True too")
            call.may_run_again = True
        elif options.get("durable") and not isinstance(call.channel, RoundChannel):
            if not ctx.state.rounds.database.seal.has_keys:
                refuse_secrets(feature, params_of(ctx).get("arguments") or {})
            await ctx.state.begin(call, feature)
        is_stored = call.outer and call.checked and isinstance(call.outermost.channel, RoundChannel)
        if is_stored and feature.kind == "tool" and not ctx.state.rounds.database.seal.has_keys:
            refuse_secrets(feature, params_of(ctx).get("arguments") or {})  # a guarded inner call's request is stored
        if isinstance(call.channel, RoundChannel) and options.get("task"):
            call.detach = partial(ctx.state.become_task, call.channel.stored)
        return await call_next()

    async def resume(self, ctx: Context[DurableCalls]) -> JSONObject:
        return await ctx.state.resume(call_of(ctx))

    async def take_answer(self, ctx: Context[DurableCalls], response: Response) -> None:
        await ctx.state.take_answer(call_of(ctx).exchange, response)
