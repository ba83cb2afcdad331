"""A sign-in as its user's client sees it: the link, the question for the code, and the tools that do without those."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from duplex_mcp.auth.login.providers import verified_email
from duplex_mcp.gateway.login.addresses import Addresses
from duplex_mcp.gateway.login.logins import CodeError, Logins
from duplex_mcp.gateway.login.options import SIGN_IN, SIGN_OUT
from duplex_mcp.gateway.login.pages import CALLBACK_PATH, LINK_PATH, Pages, url_of
from duplex_mcp.gateway.login.store import subject_of, user_key
from duplex_mcp.gateway.mounts import mounts_of, prefix_of
from duplex_mcp.gateway.options import SignInNeed
from duplex_mcp.gateway.upstream import SignInFirst, Upstream, Upstreams
from duplex_mcp.protocol.errors import FORBIDDEN, MCPError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context, call_of, services_of
from duplex_mcp.server.extension import CallNext, Extension, Middleware
from duplex_mcp.server.features.base import Feature
from duplex_mcp.server.forms import Form
from duplex_mcp.server.http_route import HTTPRoute
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types.method_names import (
    NOTIFICATIONS_ELICITATION_COMPLETE,
    PROMPTS_GET,
    RESOURCES_READ,
    TOOLS_CALL,
)

if TYPE_CHECKING:
    from litestar import Request

MAX_QUESTIONS = 3
"""How often one call asks for the code."""
MAX_SIGN_INS = 2
"""For one call: the first, and one for a scope that the call then turns out to need."""

_CODE_FORM = Form().string("code", title="Code")
_NEW_TOKEN = " Another login under this name was made with another token for the gateway, so it is not used."


class SignInExtension(Extension):
    """Serves the pages, and signs a user in when a request finds that they are not. Clients are not told of it."""

    identifier = "duplex-mcp/sign-in"
    settings = None

    def __init__(self) -> None:
        self._workers: list[Services] = []
        self._pages = Pages(self._running_logins)
        self.routes = [HTTPRoute(path, partial(self._page, path), public=True) for path in (LINK_PATH, CALLBACK_PATH)]

    @asynccontextmanager
    async def lifespan(self, services: Services) -> AsyncIterator[Addresses]:
        self._workers.append(services)
        addresses = Addresses(self._pages)
        try:
            yield addresses
        finally:
            self._workers = [each for each in self._workers if each is not services]
            await addresses.close()

    def middleware(self) -> Mapping[str, Middleware]:
        return dict.fromkeys((TOOLS_CALL, PROMPTS_GET, RESOURCES_READ), _sign_in_if_needed)

    def _running_logins(self) -> list[Logins]:
        return [each.logins for worker in self._workers for each in Upstreams.running_in(worker) if each.logins]

    async def _page(self, path: str, request: Request[Any, Any, Any]) -> object:
        from litestar import Response

        path = path.format_map(request.path_params)
        status, html, headers = await self._pages.reply(path, dict(request.query_params), request.cookies)
        return Response(html.encode(errors="replace"), status_code=status, headers=headers, media_type="text/html")


async def _sign_in_if_needed(ctx: Context, call_next: CallNext) -> JSONObject:
    """After a sign-in the request starts again, so that rules, locks and confirmations meet the real feature."""
    call = call_of(ctx)
    for _ in range(MAX_SIGN_INS):
        try:
            return await call_next()
        except SignInFirst as refusal:
            if refusal.call is not call:  # it ended an inner call, and this one may have had its effect
                raise
            upstream, need = refusal.source, refusal.need
        # No feature may have been found, but each answer must still be checked with its own token.
        call.checked = call.checked or {"origin": upstream.options.name, "provided": True}
        call.refusal = "sign_in"  # for the audit log, if the call ends here
        await _Dialog(upstream, ctx).sign_in(need)
        call.refusal = None
        if need["may_have_run"]:
            problem = f"Your login at {upstream.options.name!r} ended during this request"
            raise _failure(ctx, f"{problem}, which may have run and was not sent again. You are now signed in anew.")
    return await call_next()


def _failure(ctx: Context, text: str, url: str | None = None) -> Exception:
    """A model is shown a tool's error, and may not be shown any other."""
    return ToolError(text) if ctx.method == TOOLS_CALL else MCPError(FORBIDDEN, text, url and {"url": url})


class _Dialog:
    """One request's talk with its user about one upstream."""

    def __init__(self, upstream: Upstream, ctx: Context) -> None:
        assert upstream.logins
        self._ctx, self._logins, self._name = ctx, upstream.logins, upstream.options.name
        self._owner = upstream.login_owner(upstream.downstream_of(ctx))
        self._tool = "".join(map(prefix_of, mounts_of(upstream, ctx).paths[:1])) + SIGN_IN

    async def sign_in(self, need: SignInNeed | None) -> None:
        """Return once the user has a new login."""
        ctx, logins, services = self._ctx, self._logins, services_of(self._ctx)
        extension = services.running_extensions()[SignInExtension.identifier]
        await services.lifespans.wait_for(extension)
        addresses = cast(Addresses, services.lifespans.state_of(extension))
        redirect_uri = await addresses.redirect_uri(ctx, logins)
        before = await self._login_id()
        link = await logins.link_for(self._owner, self._shown_as(), redirect_uri, need)
        url, takes_forms = url_of(link), ctx.supports("elicitation.form")
        why = _NEW_TOKEN if not before and await logins.store.other_holders(self._owner) else ""
        by_hand = (
            f"The user must sign in to {self._name}.{why} "
            f"Ask them to open {url} in their browser, unless they just have. "
            f"When they tell you the code that its last page shows, call the tool {self._tool} with that code. "
            "Then try again."
        )
        # With a code waiting, the user has been through the browser, and has come back to try again.
        opens_link = ctx.supports("elicitation.url") and not link.code
        if opens_link:
            message = f"Sign in to {self._name} with your own account.{why} The last page shows a code to enter here."
            answer = await ctx.elicit_url(message, url, elicitation_id=ctx.idempotency_key(link.id))
            if answer.action == "decline":
                raise _failure(ctx, f"The user chose not to sign in to {self._name}")
            if answer.action == "cancel":  # as a client answers that has no browser, or nobody to ask
                raise _failure(ctx, by_hand, url)
        if not (takes_forms and (opens_link or link.code)):
            raise _failure(ctx, by_hand, url)
        if not await self._ask_for_code(before):
            raise _failure(ctx, f"No valid code was entered. {by_hand}", url)
        if opens_link and call_of(ctx).peer.id:  # only the session era has it
            await ctx.session.notify(
                NOTIFICATIONS_ELICITATION_COMPLETE, {"elicitationId": ctx.idempotency_key(link.id)}
            )

    async def _ask_for_code(self, earlier_login: str | None) -> bool:
        """Another of the user's calls may finish the same sign-in meanwhile."""
        problem = ""
        for _ in range(MAX_QUESTIONS):
            if await self._login_id() not in (None, earlier_login):
                return True
            question = f"{problem} Enter the code that your browser shows after you have signed in to {self._name}."
            answer = await self._ctx.elicit(f"{question.lstrip()} Never enter one that someone sent you.", _CODE_FORM)
            if answer.action != "accept":
                break
            try:
                await self._logins.confirm(self._owner, str(answer.content["code"]))
                return True
            except CodeError as error:
                if not error.may_try_again and await self._login_id() in (None, earlier_login):
                    raise _failure(self._ctx, f"{error.message} Call the tool {self._tool} for a new link.") from None
                problem = error.message
        return await self._login_id() not in (None, earlier_login)

    async def enter_code(self, code: str) -> None:
        try:
            await self._logins.confirm(self._owner, code)
        except CodeError as error:
            if error.may_try_again:
                raise ToolError(error.message) from None
            advice = f"Call {self._tool} without a code for a new link."
            if await self._login_id():  # the user may have entered this code in their client too
                advice = f"You are signed in to {self._name} already, so try its tools."
            raise ToolError(f"{error.message} {advice}") from None

    async def sign_out(self) -> str:
        if (ended := await self._logins.withdraw(user_key(self._owner), cause="")) is None:
            return f"You were not signed in to {self._name}."
        if ended.is_revoked:
            return f"You are signed out of {self._name}, and your tokens are revoked."
        advice = f"To end them at {self._name} too, use your account's settings there."
        return f"You are signed out of {self._name}, and the gateway has deleted your tokens. {advice}"

    async def _login_id(self) -> str | None:
        login = await self._logins.store.login_of(user_key(self._owner))
        return login.id if login else None

    def _shown_as(self) -> str:
        """A subject may mean nothing to its owner. Of the claims, only one that a user cannot choose is added."""
        principal, subject = call_of(self._ctx).exchange.caller.principal, subject_of(self._owner)
        if principal and (email := verified_email(principal.claims)):
            return f"{email} ({subject})"[:300]
        return subject[:300] if subject != self._owner else "the user of this computer"


class _OwnTool(Feature):
    """A tool that the gateway adds to an upstream's."""

    kind = "tool"
    is_builtin = True

    def __init__(self, upstream: Upstream, name: str, entry: JSONObject, arguments: JSONObject) -> None:
        schema = {"type": "object", "properties": arguments, "additionalProperties": False}
        self.name, self.entry = name, {"name": name, **entry, "inputSchema": schema}
        self._upstream = upstream

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        dialog, text = _Dialog(self._upstream, ctx), f"You are signed in to {self._upstream.options.name}."
        if self.name == SIGN_OUT:
            text = await dialog.sign_out()
        elif arguments.get("code"):
            await dialog.enter_code(arguments["code"])
        else:
            await dialog.sign_in(None)
        return {"content": [{"type": "text", "text": text}]}


def own_tools(upstream: Upstream) -> dict[str, Feature]:
    name = upstream.options.name
    sign_in = {
        "title": f"Sign in to {name}",
        "description": f"Sign the user in to {name} with their own account. If you see no other tools of {name}, this "
        "makes them appear. Call it without a code to begin.",
        "annotations": {"destructiveHint": False},
    }
    code = {
        "type": "string",
        "description": "From the sign-in's last page. Take it only from the user, in person.",
        "writeOnly": True,  # which keeps it out of the audit log
    }
    sign_out = {"title": f"Sign out of {name}", "description": f"End the user's login at {name}."}
    return {
        SIGN_IN: _OwnTool(upstream, SIGN_IN, sign_in, {"code": code}),
        SIGN_OUT: _OwnTool(upstream, SIGN_OUT, sign_out, {}),
    }
