"""What both verifiers share: requests to an authorization server, and checks on a token's claims."""

import base64
import math
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TypeAlias
from urllib.parse import quote, urlencode, urlsplit

from duplex_mcp import net
from duplex_mcp.protocol.jsonrpc import JSONObject, dump
from duplex_mcp.protocol.principal import Principal

FETCH_SECONDS = 5.0
RESPONSE_BYTES = 1024 * 1024

CLOCK_SKEW = 60  # for `nbf` and `iat` only: a client whose token ends early just gets a new one


class FetchError(Exception):
    """A request got no usable response. The text holds no secret."""


@dataclass(frozen=True, slots=True)
class Fetched:
    """An HTTP response."""

    url: str
    status: int
    cache_control: str
    body: bytes = field(repr=False)

    def json(self) -> JSONObject:
        """The body, if it is a JSON object, and otherwise an empty one."""
        return net.json_object(self.body)

    def document(self) -> JSONObject:
        """The JSON object of a successful response. Raises FetchError for any other."""
        if self.status != 200:
            raise FetchError(f"{self.url} answered HTTP {self.status}")
        if not (document := self.json()):
            raise FetchError(f"{self.url} did not answer with a JSON object")
        return document


async def fetch(
    url: str,
    *,
    form: Mapping[str, str] | None = None,
    json: JSONObject | None = None,
    authorization: str | None = None,
    zones: Set[net.Zone] = frozenset(net.Zone),
    max_bytes: int = RESPONSE_BYTES,
    timeout: float = FETCH_SECONDS,
) -> Fetched:
    """GET a URL, or POST a form or JSON to it. It follows no redirect. `zones` limits where it connects."""
    from yarl import URL

    headers = {"accept": "application/json"} | ({"authorization": authorization} if authorization else {})
    body = urlencode(form).encode() if form else dump(json) if json else None
    if body:
        headers["content-type"] = "application/x-www-form-urlencoded" if form else "application/json"
    try:
        request = net.Request("POST" if body else "GET", URL(url), headers, body)
        response = await net.fetch(request, max_bytes=max_bytes, timeout=timeout, zones=zones)
    except (net.RequestError, ValueError) as error:
        reason = error if isinstance(error, net.RequestError) else type(error).__name__
        raise FetchError(f"The request to {url} failed: {reason}") from None
    return Fetched(url, response.status, response.headers.get("cache-control", ""), bytes(response.body))


async def fetch_metadata(issuer: str) -> JSONObject:
    """An issuer's metadata, by OpenID Connect Discovery or else RFC 8414. The caller checks its `issuer`."""
    response = await fetch(issuer.rstrip("/") + "/.well-known/openid-configuration")
    if not (response.status == 200 and "issuer" in response.json()) and response.status < 500:
        parts = urlsplit(issuer)
        path = "/.well-known/oauth-authorization-server" + parts.path.rstrip("/")
        response = await fetch(parts._replace(path=path).geturl())
    return response.document()


def require_issuer(metadata: JSONObject, issuer: str) -> None:
    if metadata.get("issuer") != issuer:
        raise FetchError(f"The metadata names the issuer {metadata.get('issuer')!r:.200}, expected {issuer!r}")


def endpoint(metadata: JSONObject, name: str) -> str:
    """A URL in an issuer's metadata."""
    try:
        return secure_url(f"The metadata's {name}", metadata.get(name))
    except ValueError as error:
        raise FetchError(str(error)) from None


def secure_url(setting: str, url: object) -> str:
    """The URL, if secrets may be sent to it. Raises ValueError."""
    if isinstance(url, str):
        parts = urlsplit(url)
        if net.is_secure(parts.scheme, parts.hostname):
            return url
    raise ValueError(f"{setting} must be an https URL, or an http one on loopback, not {url!r:.200}")


def basic_authorization(client_id: str, client_secret: str) -> str:
    """The Authorization header of RFC 6749, which percent-encodes both parts first."""
    credentials = f"{quote(client_id, safe='')}:{quote(client_secret, safe='')}"
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


ClaimPath: TypeAlias = str | Sequence[str]
"""A claim's name, names joined by dots for a nested one, or a tuple of names where they hold dots themselves."""


class TokenError(Exception):
    """Why a token is refused, for the log. The text never holds the token."""


def mismatch(claim: str, found: object, expected: object) -> TokenError:
    came = "missing" if found is None else f"{found!r:.300}"
    return TokenError(f"{claim} is {came}, expected {expected!s:.1000}")


def require_extra(feature: str, module: str) -> None:
    if not find_spec(module):
        raise ImportError(f"{feature} needs an extra: pip install 'duplex-mcp[auth]'")


def as_tuple(values: str | Iterable[str] | None) -> tuple[str, ...]:
    """An option that takes one value or several."""
    return tuple(filter(None, [values] if isinstance(values, str) else values or ()))


def expected_audiences(configured: Sequence[str], resource: str | None) -> Sequence[str]:
    if configured:
        return configured
    if resource:
        return [resource.rstrip("/"), resource.rstrip("/") + "/"]
    raise TypeError("Give the verifier an `audience`, to call it from a verifier of your own")


def check_one_of(claim: str, found: object, expected: Sequence[str]) -> None:
    if found not in expected:
        raise mismatch(claim, found, " or ".join(map(repr, expected)))


def check_audience(claims: JSONObject, expected: Sequence[str]) -> None:
    found = claims.get("aud")
    if not (isinstance(found, list) and any(audience in expected for audience in found)):
        check_one_of("aud", found, expected)


def check_times(claims: JSONObject, *, needs_expiry: bool = True) -> None:
    now = time.time()
    if (needs_expiry or "exp" in claims) and _timestamp(claims, "exp") <= now:
        raise mismatch("exp", claims["exp"], f"a time after {now:.0f}")
    for claim in ("nbf", "iat"):
        if claim in claims and _timestamp(claims, claim) > now + CLOCK_SKEW:
            raise mismatch(claim, claims[claim], f"a time before {now + CLOCK_SKEW:.0f}")


def _timestamp(claims: JSONObject, claim: str) -> float:
    value = claims.get(claim)
    if not isinstance(value, int | float) or isinstance(value, bool) or not -math.inf < value < math.inf:
        raise mismatch(claim, value, "a time in seconds")
    return value


def subject_of(claims: JSONObject) -> str:
    subject = claims.get("sub")
    if not isinstance(subject, str) or not subject:
        raise mismatch("sub", subject, "the user's id")
    return subject


def client_of(claims: JSONObject) -> str | None:
    """The client's id, from the standard claims, or else those of Entra's version 1 tokens and of Okta."""
    return next(filter(None, map(claims.get, ("client_id", "azp", "appid", "cid"))), None)


def principal_from(claims: JSONObject, issuer: str, scope_claims: Sequence[ClaimPath] | None) -> Principal:
    """The holder of a bearer token. A token that is bound to a key is refused, since no proof of the key is checked."""
    if claims.get("cnf") is not None:
        raise TokenError("it is bound to a key by cnf, expected a bearer token")
    if scope_claims is None:
        scope_claims = ["scope" if claims.get("scope") else "scp"]
    scopes = frozenset(scope for path in scope_claims for scope in _scopes_at(claims, path))
    return Principal(subject_of(claims), issuer=issuer, client_id=client_of(claims), scopes=scopes, claims=claims)


def claim_at(claims: Mapping[str, object], path: ClaimPath) -> object:
    """A claim's value, or None."""
    if isinstance(path, str):
        path = [path] if path in claims else path.split(".")
    value: object = claims
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _scopes_at(claims: JSONObject, path: ClaimPath) -> list[str]:
    value = claim_at(claims, path)
    scopes = value.split() if isinstance(value, str) else value or []
    if not isinstance(scopes, list) or not all(isinstance(scope, str) for scope in scopes):
        raise mismatch(".".join(as_tuple(path)), value, "text or a list of text")
    return scopes
