"""Checking a caller's access again, for a later request that belongs to a call: an answer, a retry or a poll."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, cast

from duplex_mcp.backends.base import SessionRecord
from duplex_mcp.protocol.errors import FORBIDDEN, UNAVAILABLE, MCPError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.catalog import Catalog
from duplex_mcp.server.features.include import (
    NAMED_KINDS,
    Action,
    MountedFeature,
    Reference,
    Search,
    check_again,
    check_guard,
)
from duplex_mcp.server.runtime.call import AccessCheck
from duplex_mcp.server.runtime.exchange import Exchange, ResponseWriter
from duplex_mcp.server.runtime.invocation import outcome_of
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types.method_names import PROMPTS_GET, TOOLS_CALL

if TYPE_CHECKING:
    from duplex_mcp_types import wire


def note_access(feature: MountedFeature, ctx: Context) -> None:
    """Record what the caller has just been checked for."""
    call = ctx._call
    call.feature, call.served_by = feature, feature.served_by
    if call.exchange.check_headers:  # only now, or its error would reveal a hidden tool
        call.exchange.check_headers(feature.name, feature.headers)
    if not feature.is_guarded:
        call.checked = None
        return
    if (method := call.exchange.method) in (TOOLS_CALL, PROMPTS_GET):
        call.checked = feature.access_by_name
    else:
        kind, key = Reference.of(method, ctx._params)
        call.checked = feature.access_record(kind, feature.name if kind in NAMED_KINDS else key)
    if not call.outer:
        call.exchange.writer.restrict_to(call.guarded_request)


class AccessChecker:
    """Takes a request the way that it took at first, as far as the feature, but with a later request's credentials."""

    def __init__(self, catalog: Catalog, services: Services) -> None:
        self._catalog = catalog
        self._services = services

    async def check(self, exchange: Exchange, access: JSONObject | None) -> None:
        """Raise unless the caller of `exchange` could make that request now. `access` is what `Call.access` had."""
        access = access or {}
        await self.act(exchange, check_guard, access)
        if scopes := access.get("scopes"):
            exchange.caller.require_scopes(scopes)
        for inner in access.get("inner", ()):
            await self.check_request(inner, exchange.peer, exchange.caller)

    async def check_request(self, request: JSONObject, peer: SessionRecord, caller: Caller) -> None:
        """Like `check`, for what `Call.guarded_request` gave."""
        exchange = Exchange(request["id"], request["method"], request["params"], peer, caller, ResponseWriter())
        await self.check(exchange, request["access"])

    async def act(self, exchange: Exchange, action: Action, access: JSONObject) -> None:
        """Resolve the request and act on its feature, with no way to the client. Every refusal is an `MCPError`."""
        catalog, limit = self._catalog, self._services.limits.provider_timeout
        ctx = Context(AccessCheck(exchange), self._services, catalog, exchange.params)
        check = partial(self._check, action, access)
        try:
            async with asyncio.timeout(limit) as deadline:
                await check_again(ctx, check, has_middleware=catalog.has_middleware, needs_it="middleware" in access)
        except MCPError:
            raise
        except ToolError as error:
            raise MCPError(FORBIDDEN, str(error)) from None
        except Exception as error:
            if deadline.expired():
                problem = f"Checking this caller's access took longer than the limit provider_timeout ({limit})"
                raise MCPError(UNAVAILABLE, problem) from None
            outcome = await outcome_of(error, ctx, [catalog])
            if isinstance(outcome, MCPError):
                raise outcome from None
            block = cast("wire.TextContent", cast("wire.CallToolResult", outcome)["content"][0])
            raise MCPError(FORBIDDEN, block["text"]) from None

    async def _check(self, action: Action, access: JSONObject, ctx: Context, runs_middleware: bool) -> None:
        catalog, requested = self._catalog, Reference.of(ctx.method, ctx._params)

        async def resolve() -> JSONObject:
            # Without middleware, which may rename a request, the search starts from where the first one ended.
            recorded = None if runs_middleware else access.get("feature")
            reference = Reference(*recorded) if recorded else Reference.of(ctx.method, ctx._params)
            search = Search(action, runs_middleware=runs_middleware)
            if await catalog.resolve(search, ctx, reference) is None:
                # A function that was removed hides nothing, but a provider's feature may be gone for this caller alone.
                is_refused = bool(search.hidden or access.get("provided"))
            else:
                is_refused = any(feature.origin == access.get("origin") for feature in search.hidden)
            if is_refused:
                raise requested.unknown(ctx.method)
            return {}

        await (catalog.through_middleware(ctx, resolve) if runs_middleware else resolve())
