"""Acting for a user, who logs in through the browser on their own machine."""

import asyncio
import secrets
import socket
import sys
import webbrowser
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from yarl import URL

from duplex_mcp.client.oauth.code import Attempt, CodeClient, registration_key, scope_parameter
from duplex_mcp.client.oauth.discovery import (
    Discovery,
    Options,
    register,
    scope_list,
    url_option,
)
from duplex_mcp.client.oauth.errors import OAuthError
from duplex_mcp.client.oauth.storage import Grant, MemoryTokenStorage, Registration, TokenStorage
from duplex_mcp.client.oauth.tokens import TokenAuth, TokenClient, call
from duplex_mcp.html_page import PAGE_HEADERS, message_page

OpenBrowser = Callable[[str], Awaitable[object] | object]

CLOSING_TIMEOUT = 1.0

DEFAULT_REDIRECT_URI = "http://127.0.0.1/callback"

_CLOSE = "You can close this page and return to the application."


def _open_system_browser(url: str) -> None:
    print(f"To log in, open this address if your browser does not:\n{url}", file=sys.stderr)
    webbrowser.open(url)


class Redirect:
    """The receiver of one login's redirect."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.state = secrets.token_urlsafe(32)
        self._is_listening = False
        self._response: asyncio.Future[Mapping[str, str]] = asyncio.get_running_loop().create_future()
        self._last_page: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._opening: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def receiving(self, earlier_uri: str | None) -> AsyncIterator[None]:
        """Encloses a whole login. The browser's request is answered at the end, with how the login ended."""
        async with self._listening(earlier_uri):
            try:
                yield
                self._last_page.set_result(message_page("You are logged in", _CLOSE))
            except BaseException as error:
                self._last_page.set_result(self._failure_page(error))
                raise
            finally:
                if opening := self._opening:
                    try:
                        if self._response.done():
                            await asyncio.wait([opening], timeout=CLOSING_TIMEOUT)
                    finally:
                        opening.cancel()
                        await asyncio.gather(opening, return_exceptions=True)

    def _failure_page(self, error: BaseException) -> str:
        if not isinstance(error, Exception):
            return message_page("The login was not completed", "The application stopped waiting for it.", _CLOSE)
        if not isinstance(error, OAuthError):  # its text may hold a secret
            return message_page("The login failed", f"The application met an error: {type(error).__name__}.", _CLOSE)
        response = self._response.result() if self._response.done() else {}
        if error.error is None or error.error != response.get("error"):
            return message_page("The login failed", error.message, _CLOSE)
        title = "Access was denied" if error.error == "access_denied" else "The login failed"
        reason = response.get("error_description") or "The authorization server gave no reason"
        return message_page(title, f"{reason[:500]} ({error.error[:100]})", _CLOSE)

    @asynccontextmanager
    async def _listening(self, earlier_uri: str | None) -> AsyncIterator[None]:
        """Listens if the URI is an HTTP one. One without a port gets a free port: the earlier one, if possible."""
        url = URL(self.uri)
        if url.scheme != "http":
            yield
            return
        with _bind(url, URL(earlier_uri or "").explicit_port) as listener:
            if not url.explicit_port:
                self.uri = str(url.with_port(listener.getsockname()[1]))
            runner = web.ServerRunner(web.Server(self._receive, access_log=None), shutdown_timeout=CLOSING_TIMEOUT)
            await runner.setup()
            try:
                await web.SockSite(runner, listener).start()
                self._is_listening = True
                yield
            finally:
                await runner.cleanup()

    async def follow(self, url: str, open_browser: OpenBrowser, timeout: float) -> Mapping[str, str]:
        """The parameters with which the authorization server sent the user back."""
        opening = self._opening = asyncio.create_task(self._open(url, open_browser))
        either: list[asyncio.Future[Any]] = [opening, self._response]
        try:
            async with asyncio.timeout(timeout):
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not self._response.done():
                    await opening
                return await asyncio.shield(self._response)
        except TimeoutError:
            raise OAuthError(f"The login was not completed in {timeout:g} s") from None

    async def _open(self, url: str, open_browser: OpenBrowser) -> None:
        ended_at = await call(open_browser, url)
        if isinstance(ended_at, str):
            with suppress(ValueError):
                if self._accept(URL(ended_at.strip()).query):
                    return
            raise OAuthError("The address that the browser ended at does not belong to this login: its state differs")
        if not self._is_listening:
            raise OAuthError("With an HTTPS redirect_uri, open_browser must return the address that the user ended at")

    async def _receive(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET" or request.path != URL(self.uri).path:
            status, page = 404, message_page("There is nothing here")
        elif not self._accept(request.query):
            advice = "It may be from an earlier attempt. Use the address that the application shows now."
            status, page = 400, message_page("This page does not belong to the login in progress", advice)
        else:
            status, page = 200, await asyncio.shield(self._last_page)
        body = page.encode(errors="replace")
        return web.Response(status=status, body=body, content_type="text/html", charset="utf-8", headers=PAGE_HEADERS)

    def _accept(self, parameters: Mapping[str, str]) -> bool:
        if not secrets.compare_digest(parameters.get("state", "").encode(errors="replace"), self.state.encode()):
            return False
        if not self._response.done():
            self._response.set_result(parameters)
        return True


def _bind(url: URL, earlier_port: int | None) -> socket.socket:
    host = "127.0.0.1" if url.host == "localhost" else url.host or ""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if earlier_port and not url.explicit_port:
        with suppress(OSError):
            return socket.create_server((host, earlier_port), family=family)
    try:
        return socket.create_server((host, url.explicit_port or 0), family=family)
    except OSError as error:
        raise OAuthError(f"Cannot listen for the login's redirect at {url}: {error.strerror}") from error


@dataclass(kw_only=True)
class CodeFlow(CodeClient):
    """A `Flow` that sends the user to their own browser, and receives its redirect."""

    client_name: str
    redirect_uri: str
    open_browser: OpenBrowser
    timeout: float

    async def obtain(self, tokens: TokenClient, found: Discovery, scopes: list[str], previous: Grant | None) -> Grant:
        server, given = found.server, self.identity_at(tokens, found, previous)
        scope = scope_parameter(scopes, server)
        key = registration_key(found.issuer)
        stored = None if given else await Registration.load(self.storage, key)
        redirect = Redirect(self.redirect_uri)
        async with redirect.receiving(stored.redirect_uri if stored else None):
            if stored and not stored.is_usable_for(redirect.uri, scope):
                stored = None
            if stored:
                # A server that has forgotten the client says so only in the browser. The registration is therefore
                # deleted now, and saved again once this login has worked.
                await self.storage.save(key, None)
            client = given or stored
            if client is None:
                name = self.client_name
                client = await register(tokens.web, server, name=name, redirect_uri=redirect.uri, scope=scope)
            terms = tokens.terms(found, client, scopes, previous)
            attempt = Attempt(redirect.uri, redirect.state, secrets.token_urlsafe(64))
            url = self.authorization_url(tokens, server, terms, attempt)
            response = await redirect.follow(url, self.open_browser, self.timeout)
            grant = await self.redeem(tokens, server, terms, attempt, response)
            if not given:
                await client.save(self.storage, key)
        return grant


class OAuth(TokenAuth):
    """Logs the user in through the browser when a server asks for it, and keeps the tokens fresh.

    Args:
        client_id: An id registered beforehand. Without one, the client identifies or registers itself.
        client_secret: The secret that goes with `client_id`, if there is one.
        client_metadata_url: Where your client ID metadata document is, for servers that take one.
        client_name: The name to register under, which the user sees when asked for consent.
        issuer: The only authorization server to deal with. A remote server needs it with `client_secret`.
        scopes: Asked for on top of those in the server's challenge, in place of all that it advertises.
        storage: Where to keep tokens and registrations. By default, in memory.
        redirect_uri: Where the browser returns. An HTTP one is listened on: on a free port, if it names none.
        open_browser: Takes the user to a URL. It may return the address that the user ended at, as a str.
        login_timeout: Seconds that the user has in the browser.
        request_timeout: Seconds for each request for metadata, a registration or a token.
        dpop: Ask for tokens that are bound to a key, and useless without it. Needs the `auth` extra.
        authorization_params: More parameters for the login's URL, such as `login_hint` or `prompt`.
        resource: The server's identifier at the authorization server, where that is not its URL.
        send_resource: False leaves out the `resource` parameter, for an authorization server that refuses it.
        assume_pkce: Log in although the authorization server does not say that it supports PKCE.
        allow_tenant_alias: Accept Microsoft Entra's metadata for `common`, `organizations`, `consumers` or a domain.
    """

    def __init__(
        self,
        *,
        client_id: str | None = None,
        client_secret: str | None = None,
        client_metadata_url: str | None = None,
        client_name: str = "duplex-mcp",
        issuer: str | None = None,
        scopes: Iterable[str] = (),
        storage: TokenStorage | None = None,
        redirect_uri: str | None = None,
        open_browser: OpenBrowser = _open_system_browser,
        login_timeout: float = 600.0,
        request_timeout: float = 30.0,
        dpop: bool = False,
        authorization_params: Mapping[str, str] | None = None,
        resource: str | None = None,
        send_resource: bool = True,
        assume_pkce: bool = False,
        allow_tenant_alias: bool = False,
    ) -> None:
        redirect_uri = redirect_uri or DEFAULT_REDIRECT_URI
        if url_option("redirect_uri", redirect_uri).scheme == "https" and open_browser is _open_system_browser:
            raise ValueError("An HTTPS redirect_uri needs an open_browser that returns the address the user ended at")
        storage = MemoryTokenStorage() if storage is None else storage
        flow = CodeFlow(
            client_id=client_id,
            client_secret=client_secret,
            client_metadata_url=client_metadata_url,
            client_name=client_name,
            storage=storage,
            redirect_uri=redirect_uri,
            open_browser=open_browser,
            timeout=login_timeout,
            parameters=dict(authorization_params or {}),
        )
        options = Options(
            issuer=issuer,
            scopes=scope_list(scopes),
            request_timeout=request_timeout,
            dpop=dpop,
            resource=resource,
            send_resource=send_resource,
            assume_pkce=assume_pkce,
            allow_tenant_alias=allow_tenant_alias,
        )
        super().__init__(flow, storage, client_id, options)

    async def log_out(self, url: str) -> None:
        """Forget the tokens for this server, here and in the storage."""
        await self._manager(url).forget()
