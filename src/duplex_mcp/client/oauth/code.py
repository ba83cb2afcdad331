"""The steps of the authorization code flow, with PKCE, wherever the browser's redirect is received."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from duplex_mcp.client.oauth.discovery import (
    AuthorizationServer,
    Discovery,
    IssuerBinding,
    matches_issuer,
    secret_method,
    url_option,
)
from duplex_mcp.client.oauth.errors import OAuthError, error_from_response
from duplex_mcp.client.oauth.storage import Grant, GrantTerms, Registration, TokenStorage
from duplex_mcp.client.oauth.tokens import TokenClient, sha256_base64url

RESERVED_PARAMETERS = frozenset(
    {"response_type", "response_mode", "client_id", "redirect_uri", "state", "scope", "resource"}
    | {"code_challenge", "code_challenge_method"}
)
_TRANSIENT_ERRORS = (None, "server_error", "temporarily_unavailable", "slow_down", "too_many_requests")


@dataclass(frozen=True, slots=True, repr=False)
class Attempt:
    """What one visit to the authorization server is known by."""

    redirect_uri: str
    state: str
    verifier: str


@dataclass(kw_only=True)
class CodeClient:
    """A client that asks a user for a code, redeems it, and renews with a refresh token."""

    client_id: str | None
    client_secret: str | None = field(repr=False)
    client_metadata_url: str | None
    storage: TokenStorage
    """Where its registrations are kept."""
    parameters: Mapping[str, str]
    binding: IssuerBinding = field(default_factory=IssuerBinding)

    def __post_init__(self) -> None:
        if self.client_secret and not self.client_id:
            raise ValueError("client_secret needs a client_id")
        if self.client_metadata_url is not None:
            document = url_option("client_metadata_url", self.client_metadata_url)
            if document.scheme != "https" or document.path == "/":
                raise ValueError("client_metadata_url must be an HTTPS URL with a path")
        if reserved := sorted(RESERVED_PARAMETERS & self.parameters.keys()):
            raise ValueError(f"authorization_params cannot set {', '.join(reserved)}, which the login sets itself")

    def identity_at(self, tokens: TokenClient, found: Discovery, previous: Grant | None) -> Registration | None:
        """Who the client is there, or None if it must register. Raises if a login there would not be safe."""
        _require_pkce(found, assume=tokens.options.assume_pkce)
        if self.client_id:
            self.binding.issuer = previous.issuer if previous else self.binding.issuer
            self.binding.check(found.issuer)
            if self.client_secret:
                tokens.web.check_may_send_secret(found.issuer)
            return Registration(client_id=self.client_id, token_endpoint_auth_method=secret_method(found.server))
        if self.client_metadata_url and found.server.client_id_metadata_document_supported:
            return Registration(client_id=self.client_metadata_url)
        return None

    def authorization_url(
        self, tokens: TokenClient, server: AuthorizationServer, terms: GrantTerms, attempt: Attempt
    ) -> str:
        """Where the user is asked."""
        endpoint = tokens.web.check(server.authorization_endpoint or "", "The authorization endpoint")
        scope = scope_parameter(terms.scopes, server)
        query = {
            **_offline_parameters(scope, server),
            **endpoint.query,
            **self.parameters,
            "response_type": "code",
            "client_id": terms.client.client_id,
            "redirect_uri": attempt.redirect_uri,
            "state": attempt.state,
            "code_challenge": sha256_base64url(attempt.verifier),
            "code_challenge_method": "S256",
        }
        if tokens.options.send_resource:
            query["resource"] = terms.resource
        if scope:
            query["scope"] = scope
        return str(endpoint.update_query(query))

    async def redeem(
        self,
        tokens: TokenClient,
        server: AuthorizationServer,
        terms: GrantTerms,
        attempt: Attempt,
        response: Mapping[str, str],
    ) -> Grant:
        """The tokens for the parameters with which the user came back. The caller has checked their `state`."""
        form = {
            "grant_type": "authorization_code",
            "code": _code_in(response, server),
            "code_verifier": attempt.verifier,
            "redirect_uri": attempt.redirect_uri,
        }
        grant = await tokens.request_grant(terms, form, self.secret_for(terms))
        self.binding.issuer = terms.issuer
        return grant

    def secret_for(self, terms: GrantTerms) -> str | None:
        return self.client_secret or terms.client.client_secret

    async def renew(self, tokens: TokenClient, grant: Grant) -> Grant | None:
        if not grant.refresh_token:
            return None
        try:
            return await self._refresh(tokens, grant, grant.refresh_token)
        except OAuthError as error:
            client_is_refused = error.error == "invalid_client"
            if error.error in _TRANSIENT_ERRORS or (client_is_refused and self.client_id):
                raise
            if client_is_refused:
                await self.storage.save(registration_key(grant.issuer), None)
            return None

    async def _refresh(self, tokens: TokenClient, grant: Grant, refresh_token: str) -> Grant:
        form = {"grant_type": "refresh_token", "refresh_token": refresh_token}
        secret = self.secret_for(grant)
        try:
            return await tokens.request_grant(grant, form, secret)
        except OAuthError as error:
            if error.error != "invalid_request" or not grant.scopes:
                raise
        # Microsoft Entra can need the scopes again (AADSTS90009). Others refuse them if the user granted fewer.
        return await tokens.request_grant(grant, {**form, "scope": " ".join(grant.scopes)}, secret)


def _require_pkce(found: Discovery, *, assume: bool) -> None:
    methods = found.server.code_challenge_methods_supported
    problem = f"{found.issuer[:200]!r} does not declare PKCE with S256, without which a login is unsafe"
    if methods is None and not assume:
        raise OAuthError(f"{problem}. If it supports PKCE, as Microsoft Entra does, pass assume_pkce=True")
    if methods is not None and "S256" not in methods:
        raise OAuthError(problem)


def registration_key(issuer: str) -> str:
    return f"client {issuer}"


def scope_parameter(scopes: list[str], server: AuthorizationServer) -> str:
    # Asking for offline_access alone would replace the server's default scopes.
    offline = ["offline_access"] if scopes and "offline_access" in server.scopes_supported else []
    return " ".join(dict.fromkeys([*scopes, *offline]))


def _offline_parameters(scope: str, server: AuthorizationServer) -> dict[str, str]:
    """The parameters without which a provider would give no refresh token."""
    if "offline_access" in scope.split():
        # OpenID Connect ignores offline_access without this prompt. Entra does not, and there the prompt would lock
        # out users for whom only an administrator may consent.
        return {} if server.cloud_instance_name else {"prompt": "consent"}
    can_refresh = "refresh_token" in (server.grant_types_supported or ())
    if can_refresh and not server.registration_endpoint and "offline_access" not in server.scopes_supported:
        return {"access_type": "offline"}  # Google's parameter. RFC 6749 tells other servers to ignore it.
    return {}


def _code_in(response: Mapping[str, str], server: AuthorizationServer) -> str:
    """The code in a redirect. Nothing from another issuer is used or shown, not even its error (RFC 9207)."""
    issuer = response.get("iss", "" if server.authorization_response_iss_parameter_supported else server.issuer)
    if not matches_issuer(issuer, server.issuer):
        raise OAuthError(f"The login's response does not name {server.issuer[:200]!r} as its issuer")
    if "error" in response or not response.get("code"):
        has_failed = response.get("error") in _TRANSIENT_ERRORS
        raise error_from_response("The login failed" if has_failed else "The login was refused", response)
    return response["code"]
