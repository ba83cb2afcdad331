"""Acting for a user: the authorization code flow, with PKCE."""

import base64
import hashlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from duplex_mcp.client.oauth.base import IssuerBinding, TokenAuth, url_option
from duplex_mcp.client.oauth.discovery import AuthorizationServer, Discovery
from duplex_mcp.client.oauth.endpoints import register, request_grant, secret_method
from duplex_mcp.client.oauth.errors import OAuthError, refusal
from duplex_mcp.client.oauth.records import Grant, Registration
from duplex_mcp.client.oauth.redirect import OpenBrowser, Redirect, open_system_browser
from duplex_mcp.client.oauth.storage import MemoryTokenStorage, TokenStorage
from duplex_mcp.client.oauth.web import Web

DEFAULT_REDIRECT_URI = "http://127.0.0.1/callback"
_PASSING_ERRORS = (None, "server_error", "temporarily_unavailable", "slow_down", "too_many_requests")


class OAuth(TokenAuth):
    """Logs the user in through the browser when a server asks for it, and keeps the tokens fresh.

    Args:
        client_id: An id registered beforehand. Without one, the client identifies or registers itself.
        client_secret: The secret that goes with `client_id`, if there is one.
        client_metadata_url: Where your client ID metadata document is, for servers that take one.
        client_name: The name to register under, which the user sees when asked for consent.
        issuer: The only authorization server to deal with. By default, the one that the MCP server names.
        scopes: Asked for on top of those in the server's challenge, in place of all that it advertises.
        storage: Where to keep tokens and registrations. By default, in memory.
        redirect_uri: Where the browser returns. An HTTP one is listened on: on a free port, if it names none.
        open_browser: Takes the user to a URL. It may return the address that the user ended at, as a str.
        login_timeout: Seconds that the user has in the browser.
        request_timeout: Seconds for each request for metadata, a registration or a token.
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
        open_browser: OpenBrowser = open_system_browser,
        login_timeout: float = 600.0,
        request_timeout: float = 30.0,
    ) -> None:
        if client_secret and not client_id:
            raise ValueError("client_secret needs a client_id")
        if client_metadata_url is not None:
            document = url_option("client_metadata_url", client_metadata_url)
            if document.scheme != "https" or document.path == "/":
                raise ValueError("client_metadata_url must be an HTTPS URL with a path")
        redirect_uri = redirect_uri or DEFAULT_REDIRECT_URI
        if url_option("redirect_uri", redirect_uri).scheme == "https" and open_browser is open_system_browser:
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
        )
        super().__init__(
            flow, storage, client_id=client_id, issuer=issuer, scopes=scopes, request_timeout=request_timeout
        )

    async def log_out(self, url: str) -> None:
        """Forget the tokens for this server, here and in the storage."""
        await self._keeper(url).forget()


@dataclass(kw_only=True)
class CodeFlow:
    client_id: str | None
    client_secret: str | None = field(repr=False)
    client_metadata_url: str | None
    client_name: str
    storage: TokenStorage
    redirect_uri: str
    open_browser: OpenBrowser
    timeout: float
    binding: IssuerBinding = field(default_factory=IssuerBinding)

    async def obtain(self, web: Web, found: Discovery, scopes: list[str], previous: Grant | None) -> Grant:
        server = found.server
        if "S256" not in server.code_challenge_methods_supported:
            raise OAuthError(
                f"{server.issuer[:200]!r} does not declare PKCE with S256, without which a login is unsafe"
            )
        if self.client_id:
            self.binding.issuer = previous.issuer if previous else self.binding.issuer
            self.binding.check(server.issuer)
        scope = _scope_parameter(scopes, server)
        given = self._given_identity(server)
        key = _registration_key(server.issuer)
        stored = None if given else await Registration.load(self.storage, key)
        redirect = Redirect(self.redirect_uri)
        async with redirect.listening(stored.redirect_uri if stored else None):
            if stored and not stored.suits(redirect.uri, scope):
                stored = None
            if stored:
                # A server that has forgotten a client tells only the browser, so a registration must prove itself anew.
                await self.storage.save(key, None)
            client = given or stored
            if client is None:
                client = await register(web, server, name=self.client_name, redirect_uri=redirect.uri, scope=scope)
            form = await self._authorize(web, found, scope, client, redirect)
        grant = await request_grant(
            web,
            form,
            issuer=server.issuer,
            token_endpoint=server.token_endpoint,
            resource=found.resource,
            scopes=scopes,
            client=client,
            secret=self.client_secret or client.client_secret,
        )
        self.binding.issuer = server.issuer
        if not given:
            await client.save(self.storage, key)
        return grant

    async def renew(self, web: Web, grant: Grant) -> Grant | None:
        if not grant.refresh_token:
            return None
        try:
            return await request_grant(
                web,
                {"grant_type": "refresh_token", "refresh_token": grant.refresh_token},
                issuer=grant.issuer,
                token_endpoint=grant.token_endpoint,
                resource=grant.resource,
                scopes=grant.scopes,
                client=grant.client,
                secret=self.client_secret or grant.client.client_secret,
            )
        except OAuthError as error:
            client_is_refused = error.error == "invalid_client"
            if error.error in _PASSING_ERRORS or (client_is_refused and self.client_id):
                raise
            if client_is_refused:
                await self.storage.save(_registration_key(grant.issuer), None)
            return None

    def _given_identity(self, server: AuthorizationServer) -> Registration | None:
        if self.client_id:
            return Registration(client_id=self.client_id, token_endpoint_auth_method=secret_method(server))
        if self.client_metadata_url and server.client_id_metadata_document_supported:
            return Registration(client_id=self.client_metadata_url)
        return None

    async def _authorize(
        self, web: Web, found: Discovery, scope: str, client: Registration, redirect: Redirect
    ) -> dict[str, str]:
        """Ask the user, and return the form that redeems the code."""
        server = found.server
        endpoint = web.check(server.authorization_endpoint or "", "The authorization endpoint")
        verifier = secrets.token_urlsafe(64)
        digest = hashlib.sha256(verifier.encode()).digest()
        query = {
            "response_type": "code",
            "client_id": client.client_id,
            "redirect_uri": redirect.uri,
            "state": redirect.state,
            "code_challenge": base64.urlsafe_b64encode(digest).decode().rstrip("="),
            "code_challenge_method": "S256",
            "resource": found.resource,
        }
        if scope:
            query["scope"] = scope
        response = await redirect.follow(str(endpoint.update_query(query)), self.open_browser, self.timeout)
        return {
            "grant_type": "authorization_code",
            "code": _code_in(response, server),
            "code_verifier": verifier,
            "redirect_uri": redirect.uri,
        }


def _registration_key(issuer: str) -> str:
    return f"client {issuer}"


def _scope_parameter(scopes: list[str], server: AuthorizationServer) -> str:
    # Alone, offline_access would displace the server's default scopes.
    offline = ["offline_access"] if scopes and "offline_access" in server.scopes_supported else []
    return " ".join(dict.fromkeys([*scopes, *offline]))


def _code_in(response: Mapping[str, str], server: AuthorizationServer) -> str:
    """RFC 9207: nothing in a response from another issuer is used or shown, its error included."""
    issuer = response.get("iss", None if server.authorization_response_iss_parameter_supported else server.issuer)
    if issuer != server.issuer:
        raise OAuthError(f"The login's response does not name {server.issuer[:200]!r} as its issuer")
    if "error" in response or not response.get("code"):
        raise refusal("The login was refused", response)
    return response["code"]
