"""Verifying JWTs with an issuer's published keys, or with a fixed one. joserfc is an extra, so it is imported late."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import marshal
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from duplex_mcp.auth.issuer import (
    ClaimPath,
    FetchError,
    TokenError,
    as_tuple,
    check_audience,
    check_one_of,
    check_times,
    client_of,
    endpoint,
    expected_audiences,
    fetch,
    fetch_metadata,
    mismatch,
    principal_from,
    require_extra,
    require_issuer,
    secure_url,
)
from duplex_mcp.auth.keys import PublicKey, algorithms_of, fixed_keys, public_key_algorithms
from duplex_mcp.protocol.errors import UNAVAILABLE, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.principal import Principal

if TYPE_CHECKING:
    from joserfc.jwk import Key

logger = logging.getLogger("duplex_mcp")

KEY_LIFETIME = 300.0
REFETCH_INTERVAL = 10.0
OUTAGE_SECONDS = 3600.0  # for how long past their lifetime keys serve, while new ones cannot be fetched
REMEMBERED_BYTES = 8 * 2**20  # of the tokens that a verifier need not verify again


class Keys:
    """The keys that may sign a JWT, and the only algorithms that they may use."""

    def __init__(self, algorithms: Sequence[str], keys: Sequence[Key] = ()) -> None:
        from joserfc.jws import JWSRegistry

        self._algorithms = list(algorithms)
        self._registry = JWSRegistry(algorithms=self._algorithms, strict_check_header=False)
        self._registry.max_header_length = 16 * 1024  # room for a certificate chain
        self._keys = keys

    @property
    def version(self) -> float | None:
        """A value that changes when the keys may have. None while they are due to be fetched."""
        return 0.0

    async def signed_claims(self, token: str) -> JSONObject:
        """The claims of a JWT that one of the keys signed. Raises TokenError, or MCPError during an outage."""
        from joserfc import jws, jwt
        from joserfc.errors import JoseError

        try:
            header = jws.extract_compact(token.encode(), registry=self._registry).headers()
            if header["alg"] not in self._algorithms:
                raise mismatch("alg", header["alg"], self._algorithms)
            if not (keys := await self._find(header.get("kid"))):
                raise mismatch("kid", header.get("kid"), [key.kid for key in self._keys])
            *others, last = [key for key in keys if header["alg"] in algorithms_of(key)] or keys[:1]
            for key in others:
                with suppress(JoseError):
                    return {**jwt.decode(token, key, registry=self._registry).claims}
            return {**jwt.decode(token, last, registry=self._registry).claims}
        except (JoseError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise TokenError(f"expected a JWT that the issuer signed, got {type(error).__name__}") from None

    async def _find(self, kid: object) -> list[Key]:
        """The keys that a token with this id may be signed by. A PEM or a secret has no id."""
        return [key for key in self._keys if kid is None or key.kid in (None, kid)]


class IssuerKeys(Keys):
    """A cache of the key set at the URL that `locate` gives."""

    def __init__(
        self,
        locate: Callable[[], Awaitable[str]],
        algorithms: Sequence[str],
        lifetime: float = KEY_LIFETIME,
        refetch_interval: float = REFETCH_INTERVAL,
    ) -> None:
        super().__init__(algorithms)
        self._locate = locate
        self._lifetime = lifetime
        self._refetch_interval = refetch_interval
        self._fetched_at = self._tried_at = -inf
        self._fetching = asyncio.Lock()

    @property
    def version(self) -> float | None:
        return self._fetched_at if time.monotonic() - self._fetched_at <= self._lifetime else None

    async def _find(self, kid: object) -> list[Key]:
        """The keys with this id. During an outage an unknown id proves nothing, so it raises."""
        if not self._cached(kid) or (self.version is None and not self._fetching.locked()):
            async with self._fetching:
                if time.monotonic() - self._tried_at >= self._refetch_interval:
                    await self._refresh()
        if (keys := self._cached(kid)) or self._fetched_at == self._tried_at:
            return keys
        raise MCPError(UNAVAILABLE, "The token cannot be checked: the authorization server's keys are out of reach")

    def _cached(self, kid: object) -> list[Key]:
        if time.monotonic() - self._fetched_at > self._lifetime + OUTAGE_SECONDS:
            return []
        return [key for key in self._keys if kid in (None, key.kid)]

    async def _refresh(self) -> None:
        try:
            self._keys = await _download(await self._locate())
            self._fetched_at = self._tried_at = time.monotonic()
        except FetchError as error:
            logger.error("The issuer's keys could not be fetched: %s", error)
            self._tried_at = time.monotonic()


async def _download(url: str) -> list[Key]:
    from joserfc.errors import JoseError
    from joserfc.jwk import import_key

    entries = (await fetch(url)).document().get("keys")
    if not isinstance(entries, list):
        raise FetchError(f"{url} did not answer with a key set")
    keys: list[Key] = []
    for entry in entries:
        with suppress(JoseError, ValueError, TypeError, KeyError):  # RFC 7517: skip the keys that you cannot read
            if entry["kty"] != "oct" and entry.get("use", "sig") == "sig":
                keys.append(import_key(entry))
    return keys


class _Verified(NamedTuple):
    """A token that has passed."""

    subject: str
    client_id: str | None
    scopes: frozenset[str]
    claims: bytes  # marshalled. Each request gets its own copy, so that changing it cannot change another's rights.
    expires_at: float
    resource: str | None
    keys_version: float
    size: int


class JWTVerifier:
    """Checks a token's signature, issuer, audience and times.

    A token that passes is remembered until it expires or the keys are due to be fetched again.

    Args:
        issuer: What `iss` must be, exactly.
        jwks_url: Where the keys are. By default, where the issuer's metadata says.
        public_key: A fixed key, in place of fetching: a PEM key or certificate, a JWK, or a set of JWKs.
        secret: A secret of at least 32 bytes that the issuer signs with, in place of public keys.
        algorithms: The only ones accepted. By default RS256, or the usual one for a fixed key, and HS256 for a secret.
        audience: What `aud` must name, where that is not BearerAuth's `resource`. Of several, any one will do.
        client_ids: The only clients whose tokens are accepted. Theirs may lack `aud`, as Cognito's do.
        scope_claims: The claims whose values together are the scopes. By default `scope`, or else `scp`.
        key_lifetime: Seconds after which the keys are fetched again, so that a withdrawn one stops working.
        refetch_interval: The fewest seconds between two fetches. A token with an unknown key causes one.
    """

    def __init__(
        self,
        *,
        issuer: str,
        jwks_url: str | None = None,
        public_key: PublicKey | None = None,
        secret: str | bytes | None = None,
        algorithms: Sequence[str] | None = None,
        audience: str | Sequence[str] | None = None,
        client_ids: Sequence[str] | None = None,
        scope_claims: Sequence[ClaimPath] | None = None,
        key_lifetime: float = KEY_LIFETIME,
        refetch_interval: float = REFETCH_INTERVAL,
    ) -> None:
        require_extra("JWTVerifier", "joserfc")
        if sum(each is not None for each in (jwks_url, public_key, secret)) > 1:
            raise ValueError("Give only one of jwks_url, public_key and secret")
        if not issuer:
            raise ValueError("issuer must be the `iss` of the tokens, and is empty")
        if client_ids is not None and not as_tuple(client_ids):
            raise ValueError("client_ids is empty: name a client, or leave it out to accept any")
        chosen = None if algorithms is None else as_tuple(algorithms)
        has_fixed_key = public_key is not None or secret is not None
        if has_fixed_key:
            self._keys = Keys(*fixed_keys(public_key, secret, chosen))
        else:
            chosen, usable = ("RS256",) if chosen is None else chosen, public_key_algorithms()
            if not chosen or set(chosen) - set(usable):
                raise ValueError(f"algorithms takes some of {', '.join(usable)}, not {list(chosen)}")
            if jwks_url is None:
                secure_url("Without jwks_url, issuer", issuer)
            else:
                secure_url("jwks_url", jwks_url)
            self._keys = IssuerKeys(self._locate_keys, chosen, key_lifetime, refetch_interval)
        self.needs_oauth = not (has_fixed_key and as_tuple(audience))
        """False if it has its own key and audience, so that BearerAuth needs no authorization server."""
        self._issuer = issuer
        self._jwks_url = jwks_url
        self._audiences = as_tuple(audience)
        self._client_ids = as_tuple(client_ids)
        self._scope_claims = [scope_claims] if isinstance(scope_claims, str) else scope_claims
        self._verified: OrderedDict[bytes, _Verified] = OrderedDict()  # by the token's digest, the oldest first
        self._verified_bytes = 0

    async def __call__(self, token: str, *, resource: str | None = None) -> Principal | None:
        """The token's principal, or None. Raises MCPError while the keys cannot be fetched."""
        if principal := self._recall(token, resource):
            return principal
        audiences = expected_audiences(self._audiences, resource)
        try:
            claims = await self._keys.signed_claims(token)
            check_one_of("iss", claims.get("iss"), [self._issuer])
            if self._client_ids:
                check_one_of("client_id", client_of(claims), self._client_ids)
                check_one_of("token_use", claims.get("token_use", "access"), ["access"])
            if "aud" in claims or not self._client_ids:
                check_audience(claims, audiences)
            check_times(claims)
            principal = principal_from(claims, self._issuer, self._scope_claims)
        except TokenError as error:
            logger.info("A token was refused: %s", error)
            return None
        if (version := self._keys.version) is not None:
            identity = principal.subject, principal.client_id, principal.scopes, marshal.dumps(claims)
            self._remember(token, _Verified(*identity, claims["exp"], resource, version, len(token)))
        return principal

    def _recall(self, token: str, resource: str | None) -> Principal | None:
        """The principal of a token that has passed, if verifying it again now would give the same."""
        known = self._verified.get(_digest(token))
        if known is None:
            return None
        subject, client_id, scopes, claims, expires_at, for_resource, keys_version, _ = known
        if for_resource != resource or keys_version != self._keys.version or expires_at <= time.time():
            return None
        return Principal(subject, issuer=self._issuer, client_id=client_id, scopes=scopes, claims=marshal.loads(claims))

    def _remember(self, token: str, verified: _Verified) -> None:
        if earlier := self._verified.pop(key := _digest(token), None):
            self._verified_bytes -= earlier.size
        self._verified[key] = verified
        self._verified_bytes += verified.size
        while self._verified_bytes > REMEMBERED_BYTES:
            self._verified_bytes -= self._verified.popitem(last=False)[1].size

    async def _locate_keys(self) -> str:
        if self._jwks_url:
            return self._jwks_url
        metadata = await fetch_metadata(self._issuer)
        require_issuer(metadata, self._issuer)
        return endpoint(metadata, "jwks_uri")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
