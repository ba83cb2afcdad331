"""Login's side as an OAuth client of an identity provider: GitHub, Google, Entra, or any with OpenID Connect."""

import json
import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Any, Literal, TypeAlias
from urllib.parse import quote, urlsplit

from duplex_mcp.auth.bearer import split_names
from duplex_mcp.auth.issuer import (
    Fetched,
    FetchError,
    TokenError,
    basic_authorization,
    check_audience,
    check_one_of,
    check_times,
    endpoint,
    fetch,
    fetch_metadata,
    mismatch,
    require_issuer,
    secure_url,
    subject_of,
)
from duplex_mcp.auth.jwt import IssuerKeys
from duplex_mcp.auth.keys import public_key_algorithms
from duplex_mcp.auth.login.settings import LoginSealer, ProtectedServer, with_query
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject

logger = logging.getLogger("duplex_mcp")

TOKEN_REQUEST_SECONDS = 10.0
REFRESH_MARGIN = 60.0  # a token is refreshed this long before it expires, or halfway through a shorter life

# Errors of a token endpoint that say nothing about the user: an outage, or a wrong client secret of ours.
_PASSING_ERRORS = ("temporarily_unavailable", "server_error", "slow_down", "too_many_requests")
_WRONG_SECRET = ("invalid_client", "incorrect_client_credentials")

_GITHUB = "https://github.com"

METADATA_LIFETIME = 3600.0
OFFLINE_ACCESS = "offline_access"


@dataclass(frozen=True, slots=True)
class ProviderToken:
    """An access token for the identity provider's own APIs. Never put it in a result."""

    access_token: str = field(repr=False)
    scopes: frozenset[str]
    """Those that the provider granted."""
    expires_at: float | None
    """Seconds since the epoch, or None if the provider named no end."""

    @property
    def headers(self) -> dict[str, str]:
        """The headers of a request that carries this token."""
        return {"Authorization": f"Bearer {self.access_token}"}


@dataclass(frozen=True, slots=True)
class User:
    """Someone who has signed in at the identity provider."""

    subject: str
    """The provider's id for them. Unlike a name or an address, it never passes to someone else."""
    issuer: str
    claims: Mapping[str, Any] = field(repr=False)
    """The claims of the ID token and the UserInfo endpoint, or GitHub's user object."""
    token: ProviderToken

    @property
    def email(self) -> str | None:
        """Their address in lower case, only if the provider says that it is verified."""
        return verified_email(self.claims)


def verified_email(claims: Mapping[str, Any]) -> str | None:
    address, is_verified = claims.get("email"), claims.get("email_verified") in (True, "true")
    return address.lower() if is_verified and isinstance(address, str) and address.isascii() else None


@dataclass(frozen=True, slots=True)
class Identity:
    """What the provider has said about a user."""

    subject: str
    issuer: str
    claims: JSONObject = field(repr=False)
    userinfo_claims: frozenset[str] = frozenset()
    """The names of the claims that came from the UserInfo endpoint, which its next answer replaces."""

    @property
    def account(self) -> str:
        """The name by which a person knows this account. It is only for display: anyone may have chosen it."""
        names = (self.claims.get(claim) for claim in ("login", "email", "preferred_username", "name"))
        return next((name for name in names if name and isinstance(name, str)), self.subject)[:200]

    def with_token(self, token: ProviderToken) -> User:
        return User(self.subject, self.issuer, self.claims, token)


AuthMethod: TypeAlias = Literal["client_secret_basic", "client_secret_post"]


@dataclass(frozen=True, slots=True)
class Credentials:
    """The provider's tokens for one login."""

    token: ProviderToken
    refresh_token: str | None = field(repr=False)
    refresh_at: float | None

    @property
    def can_refresh(self) -> bool:
        """Whether a refresh is both due and possible."""
        return bool(self.refresh_token) and self.refresh_at is not None and time.time() >= self.refresh_at

    @property
    def has_expired(self) -> bool:
        return self.token.expires_at is not None and time.time() >= self.token.expires_at


class IdentityProvider(ABC):
    """Where users sign in. Its methods raise TokenError for a refusal, and FetchError for an outage."""

    needs_refresh_token = False
    """Whether a login ends when the provider's token has expired and there is no refresh token."""

    def __init__(
        self, *, name: str, issuer: str, client_id: str, client_secret: str, scopes: Sequence[str], method: AuthMethod
    ) -> None:
        if not client_id or not client_secret:
            raise ValueError(f"client_id and client_secret must be those of your application at {name}, not empty")
        self.name = name
        self.issuer = issuer
        self.client_id = client_id
        self.scopes = tuple(dict.fromkeys(scopes))
        self._client_secret = client_secret
        self._method = method

    def sealer(self, server: ProtectedServer, issuer: str) -> LoginSealer:
        """With the provider in the context, a server that changes providers never sends old tokens to the new one."""
        return LoginSealer(server, json.dumps([issuer, self.issuer, self.client_id]), self._client_secret)

    @abstractmethod
    async def authorization_url(self, parameters: Mapping[str, str], nonce: str, *, choose_account: bool) -> str:
        """Where to send the browser, given the parameters that every provider takes."""

    @abstractmethod
    async def token_url(self) -> str: ...

    @abstractmethod
    async def identify(self, token: ProviderToken, id_token: str | None, nonce: str | None) -> Identity:
        """Whose tokens these are. After a refresh there is no nonce."""

    @abstractmethod
    async def look_up(self, known: Identity, token: ProviderToken) -> Identity:
        """The same user, with the claims that the provider's API gives now."""

    async def redeem(self, code: str, *, redirect_uri: str, verifier: str, nonce: str) -> tuple[Identity, Credentials]:
        form = {"code": code, "redirect_uri": redirect_uri, "code_verifier": verifier}
        response = await self._request_tokens({"grant_type": "authorization_code", **form})
        credentials = _read_credentials(response, frozenset(self.scopes))
        return await self.identify(credentials.token, response.get("id_token"), nonce), credentials

    async def refresh(self, old: Credentials) -> tuple[Credentials, str | None]:
        """New credentials, and the ID token if one came with them."""
        response = await self._request_tokens(self._refresh_form(old.refresh_token or ""))
        new = _read_credentials(response, old.token.scopes)
        return replace(new, refresh_token=new.refresh_token or old.refresh_token), response.get("id_token")

    def _refresh_form(self, refresh_token: str) -> dict[str, str]:
        return {"grant_type": "refresh_token", "refresh_token": refresh_token}

    async def _request_tokens(self, form: dict[str, str]) -> JSONObject:
        authorization = None
        if self._method == "client_secret_basic":
            authorization = basic_authorization(self.client_id, self._client_secret)
        else:
            form |= {"client_id": self.client_id, "client_secret": self._client_secret}
        url = await self.token_url()
        response = await fetch(url, form=form, authorization=authorization, timeout=TOKEN_REQUEST_SECONDS)
        if error := response.json().get("error"):  # GitHub sends errors with status 200
            detail = str(response.json().get("error_description") or "")
            for secret in filter(None, (self._client_secret, form.get("refresh_token"), form.get("code"))):
                detail = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", detail)
            problem = f"{self.name} answered a request for tokens with {error!r:.100}: {detail!r:.300}"
            raise TokenError(problem) if _is_lasting(error, response.status) else FetchError(problem)
        return response.document()


def _is_lasting(error: object, status: int) -> bool:
    """Whether only a new sign-in can help. Providers have many codes of their own for that, and few for the rest."""
    is_wrong_secret = error in _WRONG_SECRET or (status, error) == (401, "unauthorized_client")  # Keycloak's way
    return not (is_wrong_secret or error in _PASSING_ERRORS or status in (408, 429) or status >= 500)


async def _fetch_as_user(url: str, token: ProviderToken) -> Fetched:
    response = await fetch(url, authorization=token.headers["Authorization"])
    error, message = response.json().get("error"), str(response.json().get("message"))
    # Any other 403 may be a rate limit or a firewall's page, which passes.
    is_refusal = (isinstance(error, str) and _is_lasting(error, response.status)) or "suspended" in message.lower()
    if response.status == 401 or (response.status in (400, 403) and is_refusal):
        raise TokenError(f"{url} does not accept the user's token (HTTP {response.status})")
    return response


def _read_credentials(response: JSONObject, default_scopes: frozenset[str]) -> Credentials:
    try:
        access_token, refresh_token = response["access_token"], response.get("refresh_token")
        lifetime = int(float(response.get("expires_in") or 0))
        scopes = frozenset((response.get("scope") or "").replace(",", " ").split())  # GitHub uses commas
        if not (access_token and isinstance(access_token, str) and isinstance(refresh_token, str | None)):
            raise TypeError("a token is not text")
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise FetchError(f"The provider's token response cannot be read: {error!r:.100}") from None
    expires_at = time.time() + lifetime if lifetime else None
    refresh_at = expires_at - min(REFRESH_MARGIN, lifetime / 2) if expires_at else None
    return Credentials(ProviderToken(access_token, scopes or default_scopes, expires_at), refresh_token, refresh_at)


class GitHub(IdentityProvider):
    """An OAuth app or a GitHub App. A user's subject is their numeric id.

    Args:
        scopes: What to ask GitHub for. With `user:email`, users have an `email`.
        url: The address of a GitHub Enterprise installation.
        api_url: Its REST API, if that is not at /api/v3.
    """

    def __init__(
        self,
        *,
        client_id: str,
        client_secret: str,
        scopes: Sequence[str] = (),
        url: str = _GITHUB,
        api_url: str | None = None,
    ) -> None:
        url = secure_url("url", url).rstrip("/")
        super().__init__(
            name="GitHub",
            issuer=url,
            client_id=client_id,
            client_secret=client_secret,
            scopes=split_names(scopes),
            method="client_secret_post",
        )
        default_api = "https://api.github.com" if url == _GITHUB else f"{url}/api/v3"
        self._api_url = secure_url("api_url", api_url or default_api).rstrip("/")

    async def authorization_url(self, parameters: Mapping[str, str], nonce: str, *, choose_account: bool) -> str:
        query = {**parameters, "scope": " ".join(self.scopes), "prompt": "select_account" if choose_account else None}
        return with_query(f"{self.issuer}/login/oauth/authorize", query)

    async def token_url(self) -> str:
        return f"{self.issuer}/login/oauth/access_token"

    async def identify(self, token: ProviderToken, id_token: str | None, nonce: str | None) -> Identity:
        claims = (await _fetch_as_user(f"{self._api_url}/user", token)).document()
        if not isinstance(claims.get("id"), int):
            raise FetchError("GitHub's user has no id")
        if {"user", "user:email"} & set(self.scopes) and (address := await self._primary_email(token)):
            claims |= {"email": address, "email_verified": True}
        return Identity(str(claims["id"]), self.issuer, claims)

    async def look_up(self, known: Identity, token: ProviderToken) -> Identity:
        return await self.identify(token, None, None)

    async def _primary_email(self, token: ProviderToken) -> str | None:
        """None unless it is verified, and this application may read it."""
        response = await _fetch_as_user(f"{self._api_url}/user/emails?per_page=100", token)
        if response.status in (403, 404) and b"rate limit" not in response.body.lower():
            logger.info("GitHub withheld a user's addresses: a GitHub App needs the permission 'Email addresses'")
            return None
        try:
            addresses = json.loads(response.body)
            return next((each["email"] for each in addresses if each["primary"] and each["verified"]), None)
        except (ValueError, TypeError, KeyError):
            raise FetchError(f"{response.url} answered HTTP {response.status}, with no list of addresses") from None


class OpenID(IdentityProvider):
    """Any OpenID provider, found from its issuer.

    Args:
        scopes: What to ask the provider for, besides `openid`.
        offline: Whether to ask for a refresh token, with `offline_access` if the provider lists that scope.
        userinfo: Whether to add the claims of the UserInfo endpoint to those of the ID token.
        parameters: More for the authorization request, such as `prompt` or `audience`.
        name: What the consent page calls the provider. By default, the issuer's host.
        token_endpoint_auth_method: How the provider expects the client secret.
    """

    def __init__(
        self,
        *,
        issuer: str,
        client_id: str,
        client_secret: str,
        scopes: Sequence[str] = ("email", "profile"),
        offline: bool = True,
        userinfo: bool = True,
        parameters: Mapping[str, str] | None = None,
        name: str | None = None,
        token_endpoint_auth_method: AuthMethod = "client_secret_basic",
    ) -> None:
        super().__init__(
            name=name or urlsplit(secure_url("issuer", issuer)).netloc,
            issuer=secure_url("issuer", issuer),
            client_id=client_id,
            client_secret=client_secret,
            scopes=["openid", *split_names(scopes), *([OFFLINE_ACCESS] if offline else [])],
            method=token_endpoint_auth_method,
        )
        self.needs_refresh_token = offline
        self._userinfo = userinfo
        self._parameters = dict(parameters or {})
        self._cached_metadata: JSONObject = {}
        self._fetched_at = -inf

    async def authorization_url(self, parameters: Mapping[str, str], nonce: str, *, choose_account: bool) -> str:
        metadata = await self._metadata()
        listed = metadata.get("scopes_supported") or ()
        scopes = [scope for scope in self.scopes if scope != OFFLINE_ACCESS or scope in listed]
        # Without this prompt, a provider may ignore offline_access.
        prompt = {"prompt": "consent"} if OFFLINE_ACCESS in scopes else {}
        query = {**prompt, **self._parameters, **parameters, "scope": " ".join(scopes), "nonce": nonce}
        if choose_account:
            kept = ["consent"] if "consent" in query.get("prompt", "").split() else []
            query |= {"prompt": " ".join([self._account_prompt(metadata), *kept]), "login_hint": ""}
        return with_query(endpoint(metadata, "authorization_endpoint"), query)

    async def token_url(self) -> str:
        return endpoint(await self._metadata(), "token_endpoint")

    async def identify(self, token: ProviderToken, id_token: str | None, nonce: str | None) -> Identity:
        metadata = await self._metadata()
        if not isinstance(id_token, str):
            raise TokenError("the provider sent no ID token")
        try:
            claims = await self._keys.signed_claims(id_token)
        except MCPError as error:
            raise FetchError(error.message) from None
        issuer = self._checked_issuer(claims, metadata)
        check_audience(claims, [self.client_id])
        check_one_of("azp", claims.get("azp", self.client_id), [self.client_id])
        check_times(claims)
        if nonce is not None and claims.get("nonce") != nonce:
            raise mismatch("nonce", claims.get("nonce"), "the one that was sent")
        return await self.look_up(Identity(subject_of(claims), issuer, claims), token)

    async def look_up(self, known: Identity, token: ProviderToken) -> Identity:
        metadata = await self._metadata()
        if not (self._userinfo and "userinfo_endpoint" in metadata):
            return known
        more = (await _fetch_as_user(endpoint(metadata, "userinfo_endpoint"), token)).document()
        check_one_of("UserInfo's sub", more.get("sub"), [known.subject])
        claims = {name: value for name, value in known.claims.items() if name not in known.userinfo_claims}
        if more.get("email", known.claims.get("email")) != known.claims.get("email"):
            claims.pop("email_verified", None)  # the earlier claim was about another address
        return replace(known, claims=claims | more, userinfo_claims=frozenset(more))

    def _account_prompt(self, metadata: JSONObject) -> str:
        """The prompt that lets a user change accounts. Every provider knows `login`, and some refuse the other."""
        return "select_account" if "select_account" in (metadata.get("prompt_values_supported") or ()) else "login"

    def _checked_issuer(self, claims: JSONObject, metadata: JSONObject) -> str:
        """The issuer to which the user belongs."""
        check_one_of("iss", claims.get("iss"), [self.issuer])
        return self.issuer

    def _check_metadata(self, metadata: JSONObject) -> None:
        require_issuer(metadata, self.issuer)

    async def _metadata(self) -> JSONObject:
        if time.monotonic() - self._fetched_at > METADATA_LIFETIME:
            metadata = await fetch_metadata(self.issuer)
            self._check_metadata(metadata)
            self._cached_metadata, self._fetched_at = metadata, time.monotonic()
        return self._cached_metadata

    @cached_property
    def _keys(self) -> IssuerKeys:
        async def locate() -> str:
            return endpoint(await self._metadata(), "jwks_uri")

        return IssuerKeys(locate, public_key_algorithms())


class Google(OpenID):
    """An OAuth client of Google's, of the type "Web application". The options are those of OpenID."""

    issuer = "https://accounts.google.com"

    def __init__(
        self,
        *,
        client_id: str,
        client_secret: str,
        scopes: Sequence[str] = ("email", "profile"),
        offline: bool = True,
        parameters: Mapping[str, str] | None = None,
    ) -> None:
        # Google has no offline_access, and sends a refresh token only when the user was just asked for consent.
        for_refresh_token = {"access_type": "offline", "prompt": "consent"} if offline else {}
        super().__init__(
            name="Google",
            issuer=self.issuer,
            client_id=client_id,
            client_secret=client_secret,
            scopes=scopes,
            offline=False,
            userinfo=False,
            parameters={**for_refresh_token, **(parameters or {})},
            token_endpoint_auth_method="client_secret_post",
        )
        self.needs_refresh_token = offline

    def _account_prompt(self, metadata: JSONObject) -> str:
        return "select_account"

    def _checked_issuer(self, claims: JSONObject, metadata: JSONObject) -> str:
        """Google's tokens spell the issuer with and without the scheme."""
        check_one_of("iss", claims.get("iss"), [self.issuer, urlsplit(self.issuer).netloc])
        return self.issuer


class Entra(OpenID):
    """An app registration in Microsoft Entra ID, with the platform "Web". Other options are those of OpenID.

    Args:
        tenant: Its id or domain. With "organizations" or "common", users of any tenant can sign in.
        authority: The sign-in host of a national cloud.
    """

    def __init__(
        self,
        *,
        tenant: str,
        client_id: str,
        client_secret: str,
        scopes: Sequence[str] = ("email", "profile"),
        offline: bool = True,
        parameters: Mapping[str, str] | None = None,
        authority: str = "https://login.microsoftonline.com",
    ) -> None:
        if not tenant:
            raise ValueError("tenant must be a tenant's id or domain, and is empty")
        super().__init__(
            name="Microsoft",
            issuer=f"{authority.rstrip('/')}/{quote(tenant, safe='')}/v2.0",
            client_id=client_id,
            client_secret=client_secret,
            scopes=scopes,
            offline=offline,
            userinfo=False,
            # Entra needs no prompt for offline_access, and with one stops users who may not consent for themselves.
            parameters={"prompt": "", **(parameters or {})},
            token_endpoint_auth_method="client_secret_post",
        )

    async def identify(self, token: ProviderToken, id_token: str | None, nonce: str | None) -> Identity:
        identity = await super().identify(token, id_token, nonce)
        claims = identity.claims
        if "groups" in claims or not (claims.get("hasgroups") or "groups" in claims.get("_claim_names", ())):
            return identity
        return replace(identity, claims=claims | {"groups": await self._all_groups(token)})

    async def _all_groups(self, token: ProviderToken) -> list[str]:
        """Past 200 groups an ID token lists none, and `admit` must not take the user for a member of none."""
        advice = (
            "The user is in too many groups for an ID token, and Microsoft Graph did not list them. Give Entra the "
            'scope "User.Read" and none of another API, or have the app registration send only assigned groups'
        )
        if not (host := (await self._metadata()).get("msgraph_host")):
            raise TokenError(f"{advice} (the metadata has no msgraph_host)")
        url = f"{urlsplit(self.issuer).scheme}://{host}/v1.0/me/getMemberObjects"
        url, authorization = endpoint({"msgraph_host": url}, "msgraph_host"), token.headers["Authorization"]
        response = await fetch(url, json={"securityEnabledOnly": False}, authorization=authorization)
        if response.status in (400, 401, 403):
            raise TokenError(f"{advice} (HTTP {response.status})")
        if not isinstance(groups := response.document().get("value"), list):
            raise FetchError(f"{url} answered with no list of groups")
        return groups

    def _refresh_form(self, refresh_token: str) -> dict[str, str]:
        """Without the scopes, Entra cannot tell which API the token is for (AADSTS90009)."""
        return super()._refresh_form(refresh_token) | {"scope": " ".join(self.scopes)}

    def _account_prompt(self, metadata: JSONObject) -> str:
        return "select_account"

    def _check_metadata(self, metadata: JSONObject) -> None:
        """Entra's issuer holds the tenant's id, or a placeholder, in place of the name that we asked under."""
        endpoint(metadata, "issuer")

    def _checked_issuer(self, claims: JSONObject, metadata: JSONObject) -> str:
        issuer = endpoint(metadata, "issuer").replace("{tenantid}", str(claims.get("tid")))
        check_one_of("iss", claims.get("iss"), [issuer])
        return issuer
