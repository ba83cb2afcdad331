"""Acting for no user: the client credentials flow, with a secret or a signed assertion (RFC 7523)."""

import secrets
import time
from collections.abc import Iterable

from duplex_mcp.client.oauth.base import IssuerBinding, TokenAuth
from duplex_mcp.client.oauth.discovery import Discovery
from duplex_mcp.client.oauth.endpoints import request_grant, secret_method
from duplex_mcp.client.oauth.records import Grant, Registration
from duplex_mcp.client.oauth.storage import MemoryTokenStorage
from duplex_mcp.client.oauth.web import Web

ASSERTION_LIFETIME = 120
_ALGORITHMS = {"RSA": "RS256", "P-256": "ES256", "P-384": "ES384", "P-521": "ES512", "Ed25519": "Ed25519"}


class ClientCredentials(TokenAuth):
    """Gets tokens in the client's own name, with no user and no browser.

    Args:
        client_id: The id that the authorization server knows the client by.
        client_secret: The client's secret. Pass this or `private_key`.
        private_key: An RSA, EC or Ed25519 key in PEM, to sign assertions with. Needs the `auth` extra.
        algorithm: The signing algorithm. By default, the usual one for the key.
        key_id: The `kid` of the assertions.
        issuer: The only authorization server that may see the credentials. By default, the first to accept them.
        scopes: Asked for on top of those in the server's challenge, in place of all that it advertises.
        request_timeout: Seconds for each request for metadata or a token.
    """

    extensions = ("io.modelcontextprotocol/oauth-client-credentials",)

    def __init__(
        self,
        client_id: str,
        *,
        client_secret: str | None = None,
        private_key: str | bytes | None = None,
        algorithm: str | None = None,
        key_id: str | None = None,
        issuer: str | None = None,
        scopes: Iterable[str] = (),
        request_timeout: float = 30.0,
    ) -> None:
        if not client_id:
            raise ValueError("client_id is empty")
        if bool(client_secret) == bool(private_key):
            raise ValueError("Pass either client_secret or private_key")
        signer = Signer(client_id, private_key, algorithm, key_id) if private_key else None
        super().__init__(
            CredentialsFlow(client_id, client_secret, signer),
            MemoryTokenStorage(),
            client_id=client_id,
            issuer=issuer,
            scopes=scopes,
            request_timeout=request_timeout,
        )


class Signer:
    def __init__(self, client_id: str, pem: str | bytes, algorithm: str | None, key_id: str | None) -> None:
        try:
            from joserfc import jwk
            from joserfc.errors import JoseError
        except ImportError:
            raise ImportError("private_key needs the auth extra: pip install 'duplex-mcp[auth]'") from None
        from cryptography.hazmat.primitives.asymmetric import ec, rsa
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        pem = pem.encode() if isinstance(pem, str) else pem
        try:
            loaded = load_pem_private_key(pem, password=None)
        except (ValueError, TypeError):
            raise ValueError("private_key is not an unencrypted private key in PEM") from None
        self._client_id = client_id
        self._key: jwk.Key
        try:
            if isinstance(loaded, rsa.RSAPrivateKey):
                self._key = jwk.RSAKey.import_key(pem)
            elif isinstance(loaded, ec.EllipticCurvePrivateKey):
                self._key = jwk.ECKey.import_key(pem)
            else:
                self._key = jwk.OKPKey.import_key(pem)
            self._header = {"alg": algorithm or _ALGORITHMS[str(self._key.get("crv", "RSA"))]}
            if key_id:
                self._header["kid"] = key_id
            self.assertion("")
        except (JoseError, KeyError, ValueError):
            raise ValueError(f"private_key cannot sign with {algorithm or 'any supported algorithm'}") from None

    def assertion(self, issuer: str) -> str:
        """Addressed to the issuer, which was verified. A token endpoint is only what some metadata claims."""
        from joserfc import jwt

        now = int(time.time())
        claims = {
            "iss": self._client_id,
            "sub": self._client_id,
            "aud": issuer,
            "iat": now,
            "exp": now + ASSERTION_LIFETIME,
            "jti": secrets.token_urlsafe(16),
        }
        return jwt.encode(self._header, claims, self._key, algorithms=[self._header["alg"]])


class CredentialsFlow:
    def __init__(self, client_id: str, secret: str | None, signer: Signer | None) -> None:
        self._client_id = client_id
        self._secret = secret
        self._signer = signer
        self._binding = IssuerBinding()

    async def obtain(self, web: Web, found: Discovery, scopes: list[str], previous: Grant | None) -> Grant:
        server = found.server
        self._binding.check(server.issuer)
        client = Registration(client_id=self._client_id, token_endpoint_auth_method=secret_method(server))
        grant = await self._request(web, client, server.issuer, server.token_endpoint, found.resource, scopes)
        self._binding.issuer = server.issuer
        return grant

    async def renew(self, web: Web, grant: Grant) -> Grant:
        return await self._request(web, grant.client, grant.issuer, grant.token_endpoint, grant.resource, grant.scopes)

    async def _request(
        self, web: Web, client: Registration, issuer: str, token_endpoint: str, resource: str, scopes: list[str]
    ) -> Grant:
        form = {"grant_type": "client_credentials"}
        if scopes:
            form["scope"] = " ".join(scopes)
        if self._signer:
            form["client_assertion_type"] = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
            form["client_assertion"] = self._signer.assertion(issuer)
        return await request_grant(
            web,
            form,
            issuer=issuer,
            token_endpoint=token_endpoint,
            resource=resource,
            scopes=scopes,
            client=client,
            secret=self._secret,
        )
