"""The file's `auth` as a server's `auth`, with the users and groups that its rules look up."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from duplex_mcp import auth
from duplex_mcp.auth import BearerAuth, Groups, JWTVerifier, Login, NamedTokens
from duplex_mcp.auth.groups import EVERYONE
from duplex_mcp.auth.login.providers import IdentityProvider, verified_email
from duplex_mcp.auth.named_tokens import ISSUER, default_id
from duplex_mcp.client.config import ConfigError
from duplex_mcp.gateway.config import models
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.caller import Caller, owner_of

_PROVIDERS: dict[str, Callable[..., IdentityProvider]] = {
    "openid": auth.OpenID,
    "github": auth.GitHub,
    "google": auth.Google,
    "entra": auth.Entra,
}
_OWN_KEYS = ("groups_claim", "admit")
_UNEXPANDED = re.compile(r"\$[A-Z_][A-Z0-9_]*|%\w+%|\{(env|file):.*\}")


class _Holder(NamedTuple):
    name: str
    id: str | None
    token: str

    @property
    def owner(self) -> str:
        return owner_of(Principal(self.name, issuer=ISSUER, holder_id=self.id or default_id(self.name, self.token)))


class Users:
    """Who may enter, and their groups. `replace` takes effect at once, for every rule and every later request."""

    def __init__(self, settings: models.Auth) -> None:
        self.tokens = NamedTokens({})
        self.groups = Groups(name_of=self.name_of)
        self._holders: set[_Holder] = set()
        """Those who have had a token in this process, and are not known to have left."""
        self.replace(settings)

    def replace(self, settings: models.Auth) -> None:
        """Raises ConfigError. Settings from `read_gateway_file` have passed already."""
        issued = settings.login or settings.jwt
        if settings.login and settings.jwt:
            raise ConfigError("auth: give `login` or `jwt`, not both")
        if not (issued or settings.users):
            raise ConfigError("auth: nobody could enter. Give `users`, `login` or `jwt`")
        if settings.login and not (settings.login.admit or settings.users):
            raise ConfigError("auth.login: say who may enter, with `admit` here or with `users` beside it")
        ids: dict[tuple[str, str], str] = {}
        for name, user in settings.users.items():
            if (first := ids.setdefault(_id_of(name, user, has_provider=issued is not None), name)) != name:
                raise ConfigError(f"auth.users.{name}: this is the same person as {first!r}")
        try:
            tokens = {name: user.token for name, user in settings.users.items() if user.token is not None}
            self.tokens.replace(tokens, ids={name: user.id for name, user in settings.users.items() if user.id})
            groups = {name: user.groups for name, user in settings.users.items()}
            self.groups.replace(groups, claim=issued.groups_claim if issued else None)
        except ValueError as error:
            raise ConfigError(f"auth.users: {error}") from None
        self._ids = ids
        self._present = {name: _Holder(name, settings.users[name].id, token.strip()) for name, token in tokens.items()}
        self._holders.update(self._present.values())
        admitted = issued.admit if issued and issued.admit is not None else [EVERYONE] if settings.jwt else []
        self._admitted = frozenset([*admitted, *settings.users])

    def take_departed(self) -> set[str]:
        """The owners whose name is gone, or is someone else's. Each is returned once.

        A new token with no `id` decides nothing yet, and neither does a new `id` for a token that the user has had.
        """
        earlier = self._holders.difference(self._present.values())
        staying = {
            was.owner
            for was in earlier
            if (now := self._present.get(was.name)) and (not now.id or now.token == was.token)
        }
        staying |= {now.owner for was in earlier if (now := self._present.get(was.name))}
        departed = {was for was in earlier if was.owner not in staying}
        self._holders -= departed
        return {was.owner for was in departed}

    def name_of(self, principal: Principal) -> str | None:
        """The name under which `users` lists a principal."""
        if principal.issuer == ISSUER:
            return self._ids.get(("token", principal.subject))
        by_subject = self._ids.get(("subject", principal.subject))
        return by_subject or self._ids.get(("email", verified_email(principal.claims) or ""))

    def admits(self, principal: Principal) -> bool:
        return self.groups.has_any(principal, self._admitted)

    def still_admits(self, caller: Caller) -> bool:
        """Whether a caller who entered earlier could do so now, apart from the expiry of a token."""
        if caller.principal and caller.principal.issuer == ISSUER:
            token = caller.headers.get("authorization", "").partition(" ")[2].strip()
            return (now := self.tokens.find(token)) is not None and owner_of(now) == owner_of(caller.principal)
        return caller.principal is not None and self.admits(caller.principal)


def _id_of(name: str, user: models.User, *, has_provider: bool) -> tuple[str, str]:
    """What a user is recognized by."""
    if len(user.given(without=["groups", "id"])) > 1:
        raise ConfigError(f"auth.users.{name}: give only one of `token`, `subject` and `email`")
    if user.token is not None:
        if _UNEXPANDED.fullmatch(user.token.strip()):  # anyone could guess it
            raise ConfigError(f'auth.users.{name}.token: write a variable as "${{NAME}}"')
        return "token", name
    if not has_provider:
        raise ConfigError(f"auth.users.{name}: without `login` or `jwt`, a user needs a `token`")
    return ("email", user.email.lower()) if user.email else ("subject", user.subject or name)


class _Admitting(BearerAuth):
    """Also accepts the file's tokens. It asks at each request who may enter, since a reload may have changed that."""

    users: Users

    async def principal_of(self, token: str) -> Principal | None:
        if principal := await self.users.tokens(token):
            return replace(principal, scopes=frozenset(self.scopes))
        principal = await super().principal_of(token)
        return principal if principal and self.users.admits(principal) else None


class _AdmittingLogin(_Admitting, Login):
    pass


def make_auth(settings: models.Auth, url: str | None, users: Users) -> BearerAuth:
    """The server's `auth`. Of the settings, only `login` and `jwt` are fixed in it. Raises ConfigError."""
    if not (issued := settings.login or settings.jwt):
        return BearerAuth(verifier=users.tokens)
    place = "auth.login" if settings.login else "auth.jwt"
    try:
        made = _login(issued, url, users) if isinstance(issued, models.SignIn) else _jwt(issued, url)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{place}: {re.sub('^resource ', '`url` ', str(error))}") from None
    made.users = users
    return made


def _required(url: str | None) -> str:
    if url is None:
        raise ValueError("it needs the key `url` at the top of the file, with the gateway's own URL")
    return url


def _jwt(settings: models.JWT, url: str | None) -> _Admitting:
    options = settings.given(without=[*_OWN_KEYS, "scopes"])
    if (settings.public_key or settings.secret) and not (url and settings.issuer.startswith(("http://", "https://"))):
        # There is no authorization server to which a client could be sent.
        options["audience"] = settings.audience or _required(url)
        return _Admitting(verifier=JWTVerifier(**options), scopes=settings.scopes)
    verifier, issuers = JWTVerifier(**options), [settings.issuer]
    return _Admitting(resource=_required(url), authorization_servers=issuers, verifier=verifier, scopes=settings.scopes)


def _login(settings: models.SignIn, url: str | None, users: Users) -> _Admitting:
    options = settings.given(without=[*_OWN_KEYS, "provider"])
    of_login = inspect.signature(Login).parameters.keys() - {"scopes"}
    for_login = {name: options.pop(name) for name in of_login & options.keys()}
    provider = _PROVIDERS[settings.provider]
    try:
        inspect.signature(provider).bind(**options)
    except TypeError as error:
        raise ValueError(f"the provider {settings.provider!r}: {error}") from None
    if (settings.tenant or "").lower() in ("common", "organizations") and settings.groups_claim not in (None, "tid"):
        raise ValueError("any tenant's administrators could put their users in your groups. Give your own `tenant`")
    if settings.provider == "github":
        options.setdefault("scopes", ["user:email"])  # without it, nobody in `users` is recognized by `email`

    def admit(user: auth.User) -> bool:
        return users.admits(Principal(user.subject, issuer=user.issuer, claims=user.claims))

    return _AdmittingLogin(provider(**options), resource=_required(url), admit=admit, **for_login)
