"""The authorization server's registration and token endpoints."""

import base64
import json
import time
from collections.abc import Mapping
from urllib.parse import quote, urlencode

from pydantic import Field
from yarl import URL

from duplex_mcp.client.oauth.addresses import is_loopback
from duplex_mcp.client.oauth.discovery import AuthorizationServer
from duplex_mcp.client.oauth.errors import OAuthError, refusal
from duplex_mcp.client.oauth.records import Document, Grant, Registration
from duplex_mcp.client.oauth.web import Web

_SECRET_METHODS = ("client_secret_basic", "client_secret_post")
_SECRET_FIELDS = ("code", "code_verifier", "refresh_token", "client_assertion")


class TokenResponse(Document):
    access_token: str = Field(pattern=r"^[ -~]+$", repr=False)
    token_type: str = Field(default="Bearer", pattern=r"(?i)^bearer$")
    refresh_token: str | None = Field(default=None, repr=False)
    expires_in: float | None = None


def secret_method(server: AuthorizationServer) -> str:
    """How to present a client secret. Basic is the default of RFC 8414."""
    supported = server.token_endpoint_auth_methods_supported
    return next((method for method in _SECRET_METHODS if method in supported), _SECRET_METHODS[0])


async def register(web: Web, server: AuthorizationServer, *, name: str, redirect_uri: str, scope: str) -> Registration:
    if not server.registration_endpoint:
        raise OAuthError(f"{server.issuer[:200]!r} does not register clients: register there, and pass client_id")
    supported = server.token_endpoint_auth_methods_supported
    method = "none" if "none" in supported or not supported else secret_method(server)
    may_refresh = server.grant_types_supported is None or "refresh_token" in server.grant_types_supported
    request = {
        "client_name": name,
        "application_type": "native" if is_loopback(URL(redirect_uri)) else "web",
        "redirect_uris": [redirect_uri],
        "response_types": ["code"],
        "grant_types": ["authorization_code", "refresh_token"] if may_refresh else ["authorization_code"],
        "token_endpoint_auth_method": method,
    }
    if scope:
        request["scope"] = scope
    headers = {"Content-Type": "application/json"}
    answer = await web.post(server.registration_endpoint, "The registration endpoint", headers, json.dumps(request))
    if answer.status not in (200, 201):
        raise refusal(f"{server.issuer[:200]!r} refused to register the client (HTTP {answer.status})", answer.body)
    if answer.body.get("client_secret") and not (supported and method == "none"):
        method = secret_method(server)
    fields = {**answer.body, "version": 1, "redirect_uri": redirect_uri}
    fields["token_endpoint_auth_method"] = fields.get("token_endpoint_auth_method") or method
    return Registration.read(fields, "The answer to the registration")


async def request_grant(
    web: Web,
    form: Mapping[str, str],
    *,
    issuer: str,
    token_endpoint: str,
    resource: str,
    scopes: list[str],
    client: Registration,
    secret: str | None,
) -> Grant:
    """`secret` comes apart from `client`, which is stored: a secret that the user passed in never is."""
    form = {**form, "resource": resource}
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    basic = None
    if secret and client.token_endpoint_auth_method == "client_secret_basic":
        basic = base64.b64encode(f"{quote(client.client_id, safe='')}:{quote(secret, safe='')}".encode()).decode()
        headers["Authorization"] = f"Basic {basic}"
    else:
        form["client_id"] = client.client_id
        if secret and client.token_endpoint_auth_method == "client_secret_post":
            form["client_secret"] = secret
    issued_at = time.time()
    answer = await web.post(token_endpoint, "The token endpoint", headers, urlencode(form))
    if answer.status >= 300 or answer.body.get("error"):
        summary = f"{issuer[:200]!r} refused to issue a token (HTTP {answer.status})"
        raise refusal(summary, answer.body, [basic, secret, *map(form.get, _SECRET_FIELDS)])
    tokens = TokenResponse.read(answer.body, "The token endpoint's answer")
    return Grant(
        issuer=issuer,
        resource=resource,
        token_endpoint=token_endpoint,
        client=client,
        scopes=scopes,
        access_token=tokens.access_token,
        refresh_token=tokens.refresh_token or form.get("refresh_token"),
        issued_at=issued_at,
        expires_at=issued_at + tokens.expires_in if tokens.expires_in else None,
    )
