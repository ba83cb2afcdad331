"""One MCP server's token: asking the token endpoint for it, using it, and renewing it."""

import asyncio
import base64
import contextvars
import hashlib
import inspect
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import quote, urlencode

from pydantic import Field
from yarl import URL

from duplex_mcp.client.oauth.discovery import (
    Answer,
    Challenge,
    Discovery,
    Options,
    Web,
    discover,
    find_server,
    read_challenge,
    same_issuer,
    secure_url,
)
from duplex_mcp.client.oauth.errors import OAuthError, error_from_response
from duplex_mcp.client.oauth.storage import Document, Grant, GrantTerms, Registration, TokenStorage

if TYPE_CHECKING:
    from joserfc.jwk import Key

MAX_TOKEN_BYTES = 1024 * 1024

_CURVES = {"ES256": "P-256", "ES384": "P-384", "ES512": "P-521"}
_ALGORITHMS = (*_CURVES, "PS256", "RS256")

ASSERTION_LIFETIME = 120
_ASSERTION_ALGORITHMS = {"RSA": "RS256", "P-256": "ES256", "P-384": "ES384", "P-521": "ES512", "Ed25519": "Ed25519"}

_SECRET_FIELDS = ("code", "code_verifier", "refresh_token", "client_assertion", "assertion", "subject_token", "token")
_CLIENT_ERRORS = ("invalid_client", "invalid_request", "unauthorized_client")
# Any other type is used as a bearer token: some providers put "user" or "bot" there.
_NOT_BEARER = ("dpop", "mac", "pop", "n_a")

EARLY_RENEWAL_PAUSE = 10.0
"""Seconds between attempts to renew a token ahead of time, after one has failed."""
MAX_SCOPE_LENGTH = 64 * 1024
STEP_UP_PAUSE = 3600.0
"""Seconds until a scope that did not help is asked for again."""


async def call(function: Callable[..., object], *arguments: str) -> object:
    """Run a function in a thread, and await its result if that is awaitable.

    It is a daemon thread: with `asyncio.to_thread`, an unanswered `input()` would keep the program from ending.
    """
    outcome: Future[object] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result


async def read_token(
    source: str | os.PathLike[str] | Callable[..., object], *arguments: str, option: str, timeout: float
) -> str:
    """The token that an option holds, or the one that its file or function has now."""
    token: object = source
    try:
        async with asyncio.timeout(timeout):
            if isinstance(source, os.PathLike):
                token = await call(_read_file, os.fspath(source), option)
            elif callable(source):
                token = await call(source, *arguments)
    except TimeoutError:
        raise OAuthError(f"{option} gave no token in {timeout:g} s") from None
    if not isinstance(token, str) or not token.strip():
        raise OAuthError(f"{option} must give a token, as a str that is not empty")
    return token.strip()


def _read_file(path: str, option: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_TOKEN_BYTES + 1)
    except OSError as error:
        raise OAuthError(f"Cannot read {option} from {path}: {error.strerror}") from None
    if len(content) > MAX_TOKEN_BYTES:
        raise OAuthError(f"The {option} in {path} is larger than {MAX_TOKEN_BYTES} bytes")
    return content.decode("utf-8-sig", errors="replace")


def _require_joserfc(option: str) -> None:
    if find_spec("joserfc") is None:
        raise ImportError(f"{option} needs the auth extra: pip install 'duplex-mcp[auth]'")


def sha256_base64url(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def _choose_key(previous: dict[str, str] | None, supported: Iterable[list[str]]) -> dict[str, str]:
    """A private JWK whose algorithm is in each list. An empty list, from a server that names none, allows any."""
    from joserfc.jwk import ECKey, RSAKey

    limits = [names for names in supported if names]
    usable = [algorithm for algorithm in _ALGORITHMS if all(algorithm in names for names in limits)]
    if not usable:
        raise OAuthError(f"DPoP needs one of {', '.join(_ALGORITHMS)}, but the servers accept {limits!r:.200}")
    if previous and previous.get("alg") in usable:
        return previous
    key = ECKey.generate_key(_CURVES[usable[0]]) if usable[0] in _CURVES else RSAKey.generate_key(2048)
    return {name: str(value) for name, value in key.as_dict(private=True).items()} | {"alg": usable[0]}


class ProofSigner:
    """Signs proofs with one private JWK."""

    def __init__(self, jwk: dict[str, str]) -> None:
        self.jwk = jwk

    def proof(self, method: str, target: URL, nonce: str | None, access_token: str | None = None) -> str:
        """The value of the DPoP header for one request."""
        from joserfc import jwt

        claims = {
            "jti": secrets.token_urlsafe(16),
            "htm": method,
            "htu": str(target.with_user(None).with_query(None).with_fragment(None)),
            "iat": int(time.time()),
        }
        if nonce:
            claims["nonce"] = nonce
        if access_token:
            claims["ath"] = sha256_base64url(access_token)
        header = {"typ": "dpop+jwt", "jwk": self._key.as_dict(private=False), "alg": self.jwk["alg"]}
        return jwt.encode(header, claims, self._key, algorithms=_ALGORITHMS)

    @cached_property
    def _key(self) -> "Key":
        from joserfc.errors import JoseError
        from joserfc.jwk import JWKRegistry

        try:
            if self.jwk["alg"] in _ALGORITHMS:
                return JWKRegistry.import_key(dict(self.jwk))
        except (JoseError, KeyError, ValueError):
            pass
        raise OAuthError("The stored DPoP key is damaged: log out, and log in again")


class AssertionSigner:
    """Proves the client's identity with a private key."""

    def __init__(self, client_id: str, pem: str | bytes, algorithm: str | None, key_id: str | None) -> None:
        _require_joserfc("private_key")
        from cryptography.hazmat.primitives.asymmetric import ec, rsa
        from cryptography.hazmat.primitives.serialization import load_pem_private_key
        from joserfc import jwk
        from joserfc.errors import JoseError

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
            self._header = {"alg": algorithm or _ASSERTION_ALGORITHMS[str(self._key.get("crv", "RSA"))]}
            if key_id:
                self._header["kid"] = key_id
            self.form_fields("")
        except (JoseError, KeyError, ValueError):
            raise ValueError(f"private_key cannot sign with {algorithm or 'any supported algorithm'}") from None

    def form_fields(self, issuer: str) -> dict[str, str]:
        """A new assertion. Its audience is the issuer, since any server's metadata could name any token endpoint."""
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
        return {
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": jwt.encode(self._header, claims, self._key, algorithms=[self._header["alg"]]),
        }


class TokenResponse(Document):
    """A token endpoint's successful answer."""

    access_token: str = Field(pattern=r"^[ -~]+$", repr=False)
    token_type: str = "Bearer"
    refresh_token: str | None = Field(default=None, repr=False)
    expires_in: float = 0


class TokenClient:
    """Sends the token requests for one MCP server."""

    def __init__(self, web: Web, options: Options) -> None:
        self.web = web
        self.options = options
        self._dpop_nonce: dict[str, str] = {}
        """The latest nonce, under the URL of the endpoint that gave it."""

    def terms(self, found: Discovery, client: Registration, scopes: list[str], previous: Grant | None) -> GrantTerms:
        algorithms = [found.server.dpop_signing_alg_values_supported, found.protected.dpop_signing_alg_values_supported]
        return GrantTerms(
            issuer=found.issuer,
            resource=found.resource,
            token_endpoint=found.server.token_endpoint,
            client=client,
            scopes=scopes,
            dpop_key=_choose_key(previous.dpop_key if previous else None, algorithms) if self.options.dpop else None,
        )

    async def request_grant(self, terms: GrantTerms, form: Mapping[str, str], secret: str | None) -> Grant:
        """`secret` is separate because `terms` are stored, and a secret that the user passed in must not be."""
        if self.options.send_resource:
            form = {**form, "resource": terms.resource}
        issued_at = time.time()
        tokens = TokenResponse.read(await self.request(terms, form, secret), "The token endpoint's answer")
        token_type = tokens.token_type.lower()
        is_bound = token_type == "dpop" and terms.dpop_key is not None
        if token_type in _NOT_BEARER and not is_bound:
            raise OAuthError(f"{terms.issuer[:200]!r} issued a token of the type {token_type!r}, not a bearer token")
        return Grant(
            **{name: getattr(terms, name) for name in GrantTerms.model_fields},
            token_type="DPoP" if is_bound else None,
            access_token=tokens.access_token,
            refresh_token=tokens.refresh_token or form.get("refresh_token"),
            issued_at=issued_at,
            expires_at=issued_at + tokens.expires_in if tokens.expires_in > 0 else None,
        )

    async def request(self, terms: GrantTerms, form: Mapping[str, str], secret: str | None) -> dict[str, object]:
        """The body of a successful answer."""
        return await self._request(terms.token_endpoint, "issue", terms, form, secret)

    async def revoke(self, grant: Grant, secret: str | None) -> bool:
        """End a grant at its authorization server (RFC 7009). False if that has no way to do so."""
        server = await find_server(self.web, grant.issuer, allow_tenant_alias=self.options.allow_tenant_alias)
        if not (endpoint := server and server.revocation_endpoint):
            return False
        if grant.refresh_token:
            form = {"token": grant.refresh_token, "token_type_hint": "refresh_token"}
            await self._request(endpoint, "revoke", grant, form, secret)
        try:
            form = {"token": grant.access_token, "token_type_hint": "access_token"}
            await self._request(endpoint, "revoke", grant, form, secret)
        except OAuthError:
            if not grant.refresh_token:  # a server need only revoke refresh tokens, and may have ended both at once
                raise
        return True

    async def _request(
        self, endpoint: str, verb: str, terms: GrantTerms, form: Mapping[str, str], secret: str | None
    ) -> dict[str, object]:
        attempts = _client_authentications(terms.client, secret)
        refusals = []
        for basic, fields in attempts:
            answer = await self._post(endpoint, terms, {**form, **fields}, basic)
            if answer.body.get("error") not in _CLIENT_ERRORS:
                break
            refusals.append(answer)
        else:
            answer = refusals[0]
        if answer.status >= 300 or answer.body.get("error"):
            summary = f"{terms.issuer[:200]!r} refused to {verb} a token (HTTP {answer.status})"
            secrets = [*(basic for basic, _ in attempts), secret, *map(form.get, _SECRET_FIELDS)]
            raise error_from_response(summary, answer.body, secrets)
        return answer.body

    async def _post(self, endpoint: str, terms: GrantTerms, form: Mapping[str, str], basic: str | None) -> Answer:
        def headers_for(url: URL) -> dict[str, str]:
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            if basic:
                headers["Authorization"] = f"Basic {basic}"
            if terms.dpop_key:
                headers["DPoP"] = ProofSigner(terms.dpop_key).proof("POST", url, self._dpop_nonce.get(endpoint))
            return headers

        for _ in range(2):
            answer = await self.web.post(endpoint, "The token endpoint", headers_for, urlencode(form))
            if nonce := answer.headers.get("dpop-nonce"):
                self._dpop_nonce = {endpoint: nonce}
            if not (nonce and terms.dpop_key and answer.body.get("error") == "use_dpop_nonce"):
                break
        return answer


def _client_authentications(client: Registration, secret: str | None) -> list[tuple[str | None, dict[str, str]]]:
    """The ways to identify the client, in the order to try them: the credentials for HTTP Basic, and form fields."""
    identity = {"client_id": client.client_id} if client.client_id else {}
    if secret and client.token_endpoint_auth_method == "client_secret_post":
        return [(None, {**identity, "client_secret": secret})]
    if not secret or client.token_endpoint_auth_method != "client_secret_basic":
        return [(None, identity)]
    quoted = base64.b64encode(f"{quote(client.client_id, safe='')}:{quote(secret, safe='')}".encode()).decode()
    plain = base64.b64encode(f"{client.client_id}:{secret}".encode()).decode()
    # The first is RFC 6749's. Some servers also need client_id in the form, and some do not undo the quoting.
    return [(quoted, {}), (quoted, identity), *([(plain, {})] if plain != quoted else [])]


class Flow(Protocol):
    """A way to get tokens."""

    async def obtain(
        self, tokens: TokenClient, found: Discovery, scopes: list[str], previous: Grant | None
    ) -> Grant: ...

    async def renew(self, tokens: TokenClient, grant: Grant) -> Grant | None:
        """New tokens, or None if this grant cannot be renewed."""
        ...


class TokenManager:
    """The current token for one MCP server. `name` tells its record from other servers' in the storage.

    Concurrent requests share one renewal and one login, and the outcome of each. A renewal outlives the request that
    began it, since the old refresh token may already be spent. Requests that have a token never wait for a login.
    """

    def __init__(self, flow: Flow, web: Web, storage: TokenStorage, name: str, options: Options) -> None:
        self.dpop_nonce: str | None = None
        self._flow = flow
        self._web = web
        self._storage = storage
        self._tokens = TokenClient(web, options)
        self._options = options
        # DPoP tokens have a record of their own, so that no client without DPoP sends them as bearer tokens.
        self._keys = (f"grant {name}", f"dpop {name}")
        self._key = self._keys[options.dpop]
        self._signer: ProofSigner | None = None
        self._grant: Grant | None = None
        self._is_loaded = False
        self._renewal: asyncio.Task[bool] | None = None
        self._renew_after = 0.0
        self._challenge_lock = asyncio.Lock()
        self._failure: OAuthError | None = None
        self._pending_retries = -1
        """Requests still to be repeated with a token that was renewed after a 401.

        It turns negative with the first request after those. A 401 before then means that renewing did not help.
        """

    async def authorization(self) -> str | None:
        if not self._is_loaded:
            await self._reload()
        if self._grant and self._grant.needs_renewal and time.monotonic() >= self._renew_after:
            renewed = False
            with suppress(OAuthError):  # The token may still work. If not, the 401 will raise the error.
                renewed = await self._renew(self._grant)
            if not renewed:
                self._renew_after = time.monotonic() + EARLY_RENEWAL_PAUSE
        self._pending_retries -= 1
        return self._header()

    def proof_headers(self, method: str, target: str, sent: str) -> dict[str, str]:
        scheme, _, token = sent.partition(" ")
        if scheme != "DPoP" or not self._grant or not self._grant.dpop_key:
            return {}
        if not self._signer or self._signer.jwk != self._grant.dpop_key:
            self._signer = ProofSigner(self._grant.dpop_key)
        return {"DPoP": self._signer.proof(method, URL(target), self.dpop_nonce, token)}

    async def challenged(self, status: int, challenge: Challenge, sent: str | None) -> bool:
        if status == 403 and challenge.error != "insufficient_scope":
            return False
        if challenge.error == "use_dpop_nonce" and sent and sent.startswith("DPoP "):
            return True  # The token is good. Only the nonce has changed again.
        secure_url(str(self._web.server), "A server that takes OAuth tokens")
        earlier_failure = self._failure
        async with self._challenge_lock:
            await self._reload()
            has_scopes = self._grant and (status == 401 or set(challenge.scopes) <= set(self._grant.scopes))
            if has_scopes and self._header() != sent:
                self._pending_retries += 1
                return True
            if self._failure and self._failure is not earlier_failure:
                raise self._failure
            try:
                return await self._replace_token(status, challenge)
            except OAuthError as error:
                self._failure = error
                raise

    async def forget(self) -> None:
        async with self._storage.lock():
            for key in self._keys:
                await self._storage.save(key, None)
            self._grant = None

    async def _replace_token(self, status: int, challenge: Challenge) -> bool:
        previous = self._grant
        # Discovery is repeated each time, since the server may have moved to another authorization server.
        preferred = previous.issuer if previous else None
        found = await discover(self._web, challenge.resource_metadata, self._options, preferred=preferred)
        kept: list[str] = []
        asked: dict[str, float] | None = None
        if previous and same_issuer(previous.issuer, found.issuer) and previous.resource == found.resource:
            if status == 401 and self._pending_retries < 0 and await self._renew(previous):
                self._pending_retries = 1
                return True
            kept = previous.scopes
            asked = {scope: at for scope, at in (previous.asked_at or {}).items() if time.time() - at < STEP_UP_PAUSE}
        scopes = select_scopes(kept, self._options.scopes, challenge.scopes, found.protected.scopes_supported)
        wanted = [scope for scope in challenge.scopes if scope in scopes] or scopes
        if status == 403 and asked is not None and all(scope in asked for scope in wanted):
            return False
        asked = (asked or {}) | dict.fromkeys(scopes, time.time())
        try:
            grant = await self._flow.obtain(self._tokens, found, scopes, previous)
        except OAuthError as error:
            if status == 403 and error.error == "invalid_scope":
                async with self._storage.lock():
                    await self._reload()
                    if self._grant:
                        await self._save(self._grant.model_copy(update={"asked_at": asked}))
            raise
        async with self._storage.lock():
            await self._save(grant.model_copy(update={"asked_at": asked or None}))
        return True

    async def _renew(self, stale: Grant) -> bool:
        if not self._renewal or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew_under_lock(stale))
            self._renewal.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._renewal)

    async def _renew_under_lock(self, stale: Grant) -> bool:
        async with self._storage.lock():
            await self._reload()
            grant = self._grant
            if not grant or (grant.access_token != stale.access_token and not grant.needs_renewal):
                return grant is not None
            renewed = await self._flow.renew(self._tokens, grant)
            if renewed:
                await self._save(renewed.model_copy(update={"asked_at": grant.asked_at}))
            elif grant.refresh_token:
                await self._save(grant.model_copy(update={"refresh_token": None}))
            return renewed is not None

    async def _reload(self) -> None:
        """Load the stored grant, which another process may have changed, unless the one in memory is newer."""
        before = self._grant
        stored = await Grant.load(self._storage, self._key)
        if stored and not self._fits_options(stored):
            stored = None
        if self._grant is before and not (stored and before and stored.issued_at < before.issued_at):
            self._grant = stored
        self._is_loaded = True

    async def _save(self, grant: Grant) -> None:
        self._pending_retries = -1
        self._renew_after = 0.0
        try:
            await grant.save(self._storage, self._key)
        finally:
            self._grant = grant

    def _fits_options(self, grant: Grant) -> bool:
        issuer, resource = self._options.issuer, self._options.resource
        return (not issuer or same_issuer(issuer, grant.issuer)) and resource in (None, grant.resource)

    def _header(self) -> str | None:
        return f"{self._grant.token_type or 'Bearer'} {self._grant.access_token}" if self._grant else None


def select_scopes(kept: list[str], own: list[str], challenged: list[str], advertised: list[str]) -> list[str]:
    if any(scope.endswith("/.default") for scope in own):
        return own  # At Microsoft Entra this stands for all of an API's scopes, and cannot be combined with one.
    scopes = list(dict.fromkeys([*kept, *own, *(challenged or ([] if own else advertised))]))
    if len(" ".join(scopes)) > MAX_SCOPE_LENGTH:
        raise OAuthError(f"The scopes that the server asks for are longer than {MAX_SCOPE_LENGTH} characters")
    return scopes


class TokenAuth:
    """An `Auth` and `ProofAuth` that has a `TokenManager` for each MCP server."""

    def __init__(self, flow: Flow, storage: TokenStorage, client_id: str | None, options: Options) -> None:
        if options.dpop:
            _require_joserfc("dpop")
        self._flow = flow
        self._storage = storage
        self._client_id = client_id
        self._options = options
        self._managers: dict[str, TokenManager] = {}

    async def authorization(self, url: str) -> str | None:
        return await self._manager(url).authorization()

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        challenge = read_challenge(www_authenticate, prefer_dpop=self._options.dpop)
        return await self._manager(url).challenged(status, challenge, sent)

    def proof_headers(self, url: str, *, method: str, target: str, sent: str) -> Mapping[str, str]:
        return self._manager(url).proof_headers(method, target, sent)

    def nonce_received(self, url: str, *, nonce: str, www_authenticate: str) -> bool:
        self._manager(url).dpop_nonce = nonce
        return read_challenge(www_authenticate, prefer_dpop=True).error == "use_dpop_nonce"

    def _manager(self, url: str) -> TokenManager:
        if url not in self._managers:
            server = URL(url).with_user(None).with_fragment(None)
            canonical = server.with_path(server.raw_path.rstrip("/"), encoded=True, keep_query=True)
            name = f"{canonical} {self._client_id or ''}".rstrip()
            web = Web(server, issuer=self._options.issuer, timeout=self._options.request_timeout)
            self._managers[url] = TokenManager(self._flow, web, self._storage, name, self._options)
        return self._managers[url]
