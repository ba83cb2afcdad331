"""What a `Proxy` was given, and the credentials that follow from it for each caller."""

import hashlib
import json
import logging
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypedDict, TypeVar, cast

from duplex_mcp.client.auth import Auth, BearerToken
from duplex_mcp.client.callbacks import resolve
from duplex_mcp.client.targets import Target
from duplex_mcp.client.timing import Deadline, escape_record
from duplex_mcp.gateway.login.options import UpstreamLogin
from duplex_mcp.protocol.errors import FORBIDDEN, INTERNAL_ERROR, MCPError
from duplex_mcp.protocol.principal import Principal, rights_of
from duplex_mcp.server.caller import Caller, owner_of
from duplex_mcp.server.connection import Connection, Send, connect_caller
from duplex_mcp.server.server import Server, runner_of

logger = logging.getLogger("duplex_mcp.gateway")
logger.addFilter(escape_record)

T = TypeVar("T")

Credential: TypeAlias = T | Callable[[Principal | None], T | Awaitable[T]]
"""The gateway's own value, or a function that returns one for a caller. The function may be async."""

MAX_ACCOUNTS = 10_000


class UpstreamError(MCPError):
    """A failure of an upstream, in the gateway's own words, which any client may be told."""


class SignInNeed(TypedDict):
    """What an upstream asked for when it refused a user. It is the `data` of an error, which may cross workers."""

    sign_in_scopes: list[str]
    metadata_url: str | None
    may_have_run: bool


def sign_in_needed(scopes: Sequence[str] = (), metadata_url: str | None = None) -> UpstreamError:
    need = SignInNeed(sign_in_scopes=list(scopes), metadata_url=metadata_url, may_have_run=False)
    return UpstreamError(FORBIDDEN, "You are not signed in to it", need)


def need_in(error: BaseException) -> SignInNeed | None:
    is_need = isinstance(error, UpstreamError) and isinstance(error.data, dict) and "sign_in_scopes" in error.data
    return cast(SignInNeed, cast(UpstreamError, error).data) if is_need else None


@dataclass(frozen=True, kw_only=True, slots=True, repr=False)
class ProxyOptions:
    """The options of one `Proxy`."""

    target: Target
    name: str
    revision: str | None
    stateful: bool
    share_roots: bool | Callable[[Principal | None], bool]
    max_connections: int
    timeout: float
    start_timeout: float
    idle_timeout: float
    client_options: dict[str, Any]
    credential_functions: dict[str, Callable[[Principal | None], Any]]
    """By the name of the client's option that each one fills."""
    login: UpstreamLogin | None
    is_url: bool
    is_command: bool
    is_watched: bool
    """Whether the gateway holds a connection of its own. Not for a command, or where each caller has a login."""


@dataclass(slots=True, repr=False)
class Account:
    """The credentials with which one caller reaches the upstream. Callers whose `id` differs share no connection."""

    id: str
    principal: Principal | None = None
    is_trusted: bool = False
    """Whether the caller is on a pipe with no principal. Such a caller holds every scope."""
    unused: dict[str, Any] | None = None
    """What the functions for credentials have just returned, until a connection takes it."""
    make_auth: Callable[[], Auth] | None = None
    """With `login`, this gives each connection the user's own tokens."""


def with_login(account_id: str, login_id: str, owner: str) -> str:
    """The id of an account that has a user's login. No other user, and no other login of theirs, has the same."""
    return f"{account_id} {login_id} {owner}"


def login_in(account_id: str) -> tuple[str, str]:
    """The id and the owner of the login in an account's id. Both are empty if it has none."""
    login_id, _, owner = account_id.partition(" ")[2].partition(" ")
    return login_id, owner


class Accounts:
    """Calls the functions for credentials when a token has new rights, and again for each further connection."""

    def __init__(self, options: ProxyOptions) -> None:
        self._options = options
        self._by_rights = OrderedDict[str, Account]()
        self.fixed = None if options.credential_functions or options.login else Account("")
        """The account of every caller, where the credentials are the gateway's own."""

    async def of(self, principal: Principal | None, is_trusted: bool) -> Account:
        if self.fixed:
            return self.fixed
        rights = rights_of(principal) if principal else str(is_trusted)
        if rights not in self._by_rights:
            values = await self._call_functions(principal)
            # Two tokens of one user share a connection if the functions give the same for both.
            compared = [value if isinstance(value, str | Mapping | None) else rights for value in values.values()]
            text = json.dumps([owner_of(principal), is_trusted, compared], default=str)
            self._by_rights.setdefault(rights, Account(digest(text), principal, is_trusted, values))
            if len(self._by_rights) > MAX_ACCOUNTS:
                self._by_rights.popitem(last=False)
        self._by_rights.move_to_end(rights)
        account = self._by_rights[rights]
        account.principal = principal
        return account

    def anonymous_ids(self) -> list[str]:
        """The ids of the accounts that a caller without a principal may have."""
        accounts = (self.fixed, self._by_rights.get("True"), self._by_rights.get("False"))
        return [account.id for account in accounts if account]

    async def client_options(self, account: Account) -> dict[str, Any]:
        """The options of a new connection's client."""
        values, account.unused = account.unused, None
        if values is None:
            values = await self._call_functions(account.principal)
        if isinstance(token := values.get("auth"), str):
            function = self._options.credential_functions["auth"]
            values["auth"] = _RenewedToken(token, partial(self._call, function, account))
        if account.make_auth:
            values["auth"] = account.make_auth()
        return self._options.client_options | values

    async def _call_functions(self, principal: Principal | None) -> dict[str, Any]:
        account = Account("", principal)
        return {name: await self._call(each, account) for name, each in self._options.credential_functions.items()}

    async def _call(self, function: Callable[[Principal | None], Any], account: Account) -> Any:
        try:
            async with Deadline(self._options.start_timeout, "the request for credentials"):
                return await resolve(function(account.principal))
        except Exception:  # its words may hold a credential
            logger.exception("Cannot get credentials for the upstream server %r", self._options.name)
            problem = "The gateway could not get credentials for it. The gateway's log has the cause."
            raise UpstreamError(INTERNAL_ERROR, problem) from None


class _RenewedToken:
    """An `Auth` that asks its function again when the upstream refuses the token, which may have expired."""

    def __init__(self, token: str, renew: Callable[[], Awaitable[object]]) -> None:
        self._token = BearerToken(token)
        self._renew = renew

    async def authorization(self, url: str) -> str:
        return await self._token.authorization(url)

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        if isinstance(token := await self._renew(), str):
            self._token = BearerToken(token)
        return await self.authorization(url) != sent


class InProcessServer:
    """A `Server` as a client's target, which holds a caller of the gateway to its scopes and its `auth`."""

    def __init__(self, server: Server, *, is_trusted: bool, is_shared: bool) -> None:
        self.name = server.name
        self._server = server
        self._is_trusted = is_trusted
        self._is_shared = is_shared

    def connect(self, send: Send, /, principal: Principal | None = None) -> AbstractAsyncContextManager[Connection]:
        auth = self._server.auth
        if principal and auth:
            principal = auth.with_implied_scopes(principal)
        kind = Caller if principal or self._is_trusted else _AnonymousCaller
        # Without an id, the callers of a shared connection have no ctx.store in common.
        caller = kind(principal, owner_of(principal), local_id="" if self._is_shared else secrets.token_hex(12))
        if auth and not self._is_trusted and not (principal and principal.scopes.issuperset(auth.scopes)):
            raise UpstreamError(FORBIDDEN, "It requires a signed-in user who holds the scopes of its `auth`")
        return connect_caller(runner_of(self._server), send, caller)


class _AnonymousCaller(Caller):
    __slots__ = ()

    def require_scopes(self, scopes: Sequence[str]) -> None:
        raise MCPError(FORBIDDEN, f"This needs the scopes {' '.join(scopes)!r}, and the caller is not signed in")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
