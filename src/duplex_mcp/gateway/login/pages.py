"""What a browser sees of a sign-in to an upstream: the link's page, and the page with the code."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import NamedTuple

from duplex_mcp.client.oauth.errors import OAuthError
from duplex_mcp.gateway.login.logins import Logins
from duplex_mcp.gateway.login.store import LINK_SECONDS, Link, follow_link
from duplex_mcp.gateway.options import logger
from duplex_mcp.html_page import PAGE_HEADERS, html_page, message_page
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.names import MAX_NAME_LENGTH, name_with_digest

LINK_PATH = "/mcp-sign-in"
CALLBACK_PATH = LINK_PATH + "/callback/{upstream}"

_BROWSER_ID = re.compile(r"[\w-]{43}", re.ASCII)
_START_AGAIN = "To get a new link, use that server again in your application."


class Reply(NamedTuple):
    status: int
    html: str
    headers: Mapping[str, str] = PAGE_HEADERS


def url_of(link: Link) -> str:
    return f"{link.redirect_uri.rpartition(f'{LINK_PATH}/callback/')[0]}{LINK_PATH}?link={link.id}"


def callback_path(logins: Logins) -> str:
    """Each upstream has its own, so that one cannot get the code that another's authorization server gave.

    That is the mix-up attack of RFC 9700. An operator who registers the gateway by hand must be able to tell the path.
    """
    if not (logins.settings.client_id or logins.settings.client_metadata_url):
        return CALLBACK_PATH.format(upstream=logins.store.id)
    is_plain = re.fullmatch(r"\w[\w.-]*", logins.name, re.ASCII)
    return CALLBACK_PATH.format(upstream=logins.name if is_plain else name_with_digest(logins.name, MAX_NAME_LENGTH))


class Pages:
    """Serves both paths, for whichever upstreams have logins at the time."""

    def __init__(self, running: Callable[[], Iterable[Logins]]) -> None:
        self._running = running

    async def reply(self, path: str, query: Mapping[str, str], cookies: Mapping[str, str]) -> Reply:
        try:
            if path == LINK_PATH:
                return await self._begin(query.get("link", ""), cookies)
            return await self._finish(path, query, cookies)
        except MCPError as error:  # the backend is out of reach, or a limit was met
            logger.warning("A sign-in failed: %s", error)
            return Reply(503, message_page("The sign-in failed", error.message, "Try the link again."))

    async def _find(self, link_id: str) -> tuple[Logins, str, Link] | None:
        running = list(self._running())
        for backend in {id(each.store.backend): each.store.backend for each in running}.values():
            store, user = await follow_link(backend, link_id) or ("", "")
            for logins in (each for each in running if each.store.backend is backend and each.store.id == store):
                if (link := await logins.store.link_of(user)) and link.id == link_id:
                    return logins, user, link
        return None

    async def _begin(self, link_id: str, cookies: Mapping[str, str]) -> Reply:
        if not (found := await self._find(link_id)):
            return _ended()
        logins, user, _ = found
        if not (link := await logins.open_link(user, link_id)):
            return _ended()
        name = _cookie_name(link)
        # The id is kept, so that a sign-in in another tab still works.
        browser = cookies[name] if _BROWSER_ID.fullmatch(cookies.get(name, "")) else secrets.token_urlsafe(32)
        verifier = secrets.token_urlsafe(32)
        sealed = await logins.store.keyring.seal([len(link.terms) - 1, verifier], _binding(link, browser))
        url = logins.authorization_url(link, f"{link.id}.{sealed}", verifier)
        secure = "; Secure" if name.startswith("__Host-") else ""
        cookie = f"{name}={browser}; Max-Age={LINK_SECONDS:.0f}; Path=/; HttpOnly; SameSite=Lax{secure}"
        return Reply(200, _link_page(link, logins, url), PAGE_HEADERS | {"set-cookie": cookie})

    async def _finish(self, path: str, query: Mapping[str, str], cookies: Mapping[str, str]) -> Reply:
        link_id, _, sealed = query.get("state", "").partition(".")
        if not (found := await self._find(link_id)):
            return _ended()
        logins, user, link = found
        if path != callback_path(logins):
            logger.warning("A sign-in to the upstream server %r came back from another's, and was refused", logins.name)
            return Reply(400, message_page(f"This answer is not from {logins.name}", "Nothing was shared."))
        try:
            browser = cookies.get(_cookie_name(link), "")
            terms, verifier = await logins.store.keyring.open(sealed, _binding(link, browser))
        except MCPError:
            advice = "Open the link from your own application in this browser, with cookies allowed."
            return Reply(400, message_page("This sign-in began in another browser", advice))
        try:
            redeemed = await logins.redeem(user, link_id, terms, verifier, query)
        except OAuthError as error:
            if error.error == "access_denied":
                return Reply(403, message_page(f"You did not sign in to {logins.name}", "You can close this page."))
            logger.error("A sign-in to the upstream server %r failed: %s", logins.name, logins.loggable(error))
            advice = "Try the link again. The gateway's log has the cause."
            return Reply(502, message_page(f"The sign-in to {logins.name} failed", advice))
        return Reply(200, _code_page(redeemed, logins)) if redeemed else _ended()


def _cookie_name(link: Link) -> str:
    """Not every browser keeps a Secure cookie from http, which is allowed only on loopback."""
    return "__Host-mcp-sign-in" if link.redirect_uri.startswith("https:") else "mcp-sign-in"


def _binding(link: Link, browser: str) -> str:
    """A `state` opens only in the browser that was shown the link's page, so nobody can be sent past that page."""
    return f"sign-in {link.id} {browser if _BROWSER_ID.fullmatch(browser) else ''}"


def _ended() -> Reply:
    return Reply(404, message_page("This link has been used or has expired", _START_AGAIN))


def _link_page(link: Link, logins: Logins, url: str) -> str:
    title, gateway = f"Sign in to {logins.name}", escape(logins.store.backend.name)
    scopes = ", ".join(f"<code>{escape(scope)}</code>" for scope in link.terms[-1].scopes)
    return html_page(
        title,
        f"""<h1>{escape(title)}</h1>
<p>This lets a user of {gateway} use {escape(logins.name)} with your account there.</p>
<dl>
<dt>This link was made for</dt><dd><strong><bdi>{escape(link.shown_as)}</bdi></strong></dd>
<dt>You sign in at</dt><dd>{escape(link.terms[-1].issuer)}</dd>
<dt>It will be asked for</dt><dd>{scopes or "Its usual access"}</dd>
</dl>
<p role="note">Go on only if that user is you, and your own application gave you this link.</p>
<p><a href="{escape(url)}">Continue</a></p>""",
    )


def _code_page(link: Link, logins: Logins) -> str:
    code, title = link.code or "", "Enter this code in your application"
    return html_page(
        title,
        f"""<h1>{title}</h1>
<h2><code id="code">{code[:4]}-{code[4:]}</code></h2>
<p>If your application does not ask for it, paste it into the conversation in which you got the link.</p>
<p role="note">Give it to nobody else. It lets <strong><bdi>{escape(link.shown_as)}</bdi></strong> use
{escape(logins.name)} with your account. If that is not you, close this page, and nothing is shared.</p>""",
    )
