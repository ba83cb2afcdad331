"""Who calls over HTTP: by bearer token, by the plugin's `identify`, or by the application's own user."""

import asyncio
import inspect
import logging
import math
import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from ipaddress import IPv6Network
from typing import Any, NamedTuple, TypeAlias, cast
from urllib.parse import quote, urlsplit
from uuid import UUID

from litestar import Litestar, Request, Router, datastructures
from litestar.connection import ASGIConnection
from litestar.enums import ScopeType
from litestar.handlers import ASGIRouteHandler
from litestar.types import ASGIApp, Guard, Middleware, Receive, Scope, Send
from litestar.utils import join_paths

from duplex_mcp.auth.bearer import RECHECK_INTERVAL, SCOPE_CHARACTERS, VERIFY_SECONDS, BearerAuth
from duplex_mcp.auth.login.grants import WITHHELD_CLAIM
from duplex_mcp.litestar.exchange import SCOPE_CHALLENGE, Headers, HTTPError, HTTPExchange, ScopeError
from duplex_mcp.protocol.errors import FORBIDDEN, UNAVAILABLE, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump
from duplex_mcp.protocol.principal import Principal, rights_of
from duplex_mcp.server.caller import Caller, CallerKey, owner_of
from duplex_mcp.server.context import Context, call_of

TOKEN_BYTES = 32 * 1024

_TOKEN = re.compile(rf"[!-~]{{1,{TOKEN_BYTES}}}")


@dataclass(frozen=True, slots=True)
class Challenge:
    """Writes WWW-Authenticate, naming all the scopes that a request needs, so that one new token is enough."""

    auth: BearerAuth
    metadata_url: str

    def __call__(self, error: str | None = None, scopes: Sequence[str] = ()) -> Headers:
        needed = dict.fromkeys(quote(scope, SCOPE_CHARACTERS) for scope in (*self.auth.scopes, *scopes))
        fields = {
            "error": error,
            "scope": " ".join(needed),
            "resource_metadata": self.auth.resource and quote(self.metadata_url, SCOPE_CHARACTERS),
        }
        listed = ", ".join(f'{name}="{value}"' for name, value in fields.items() if value)
        return [(b"www-authenticate", f"Bearer {listed}".strip().encode())]


async def _authenticate(authorization: str | None, challenge: Challenge) -> Principal:
    """Who sent this Authorization header. Raises HTTPError or MCPError."""
    auth = challenge.auth
    scheme, _, token = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not token:
        error = MCPError(FORBIDDEN, "Send an access token in the header Authorization: Bearer")
        raise HTTPError(401, error, headers=challenge())
    if not _TOKEN.fullmatch(token := token.lstrip()):
        problem = f"The Authorization header must hold one token, of at most {TOKEN_BYTES} bytes"
        raise HTTPError(400, problem, headers=challenge("invalid_request"))
    principal = await auth.principal_of(token)
    if principal is None:
        error = MCPError(FORBIDDEN, "The access token is invalid, has expired, or is for another resource")
        raise HTTPError(401, error, headers=challenge("invalid_token"))
    if not principal.scopes.issuperset(auth.scopes):
        raise ScopeError(auth.scopes, challenge("insufficient_scope"), principal)
    return principal


@dataclass(slots=True)
class Credentials:
    """A request's token and principal, kept to check them again while its stream is open.

    `challenge` is None where there is no token to check: the plugin's `identify` named the principal.
    """

    principal: Principal
    authorization: str | None = field(repr=False)
    challenge: Challenge | None
    expires_at: float = field(init=False)
    _check_now: asyncio.Event | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        expiry = self.principal.claims.get("exp")
        self.expires_at = expiry if isinstance(expiry, (int, float)) else math.inf

    @property
    def rights(self) -> str:
        return rights_of(self.principal)

    def extend(self, until: float) -> None:
        """The client has shown a newer token with the same rights, so the first is no longer checked."""
        if until > self.expires_at:
            self.expires_at, self.challenge = until, None

    async def wait_for_end(self) -> None:
        """Return once the token has expired, is refused by its verifier, or has lost a scope."""
        interval = self.challenge.auth.recheck_interval if self.challenge else RECHECK_INTERVAL
        self._check_now = check_now = asyncio.Event()
        while (left := self.expires_at - time.time()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, interval)):
                    await check_now.wait()
            is_due = left > interval or check_now.is_set()
            check_now.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self.expires_at - time.time(), 2 * VERIFY_SECONDS)):
                    if is_due and await self._is_refused():
                        return

    def check_soon(self) -> None:
        """Have `wait_for_end` ask the verifier now."""
        if self._check_now:
            self._check_now.set()

    async def _is_refused(self) -> bool:
        if self.challenge is None:
            return False
        try:
            now = await _authenticate(self.authorization, self.challenge)
        except HTTPError:
            return True
        except MCPError as error:
            return error.code != UNAVAILABLE  # an outage of the issuer says nothing about this token
        return not now.scopes >= self.principal.scopes


logger = logging.getLogger("duplex_mcp")

USERS_REMEMBERED = 100_000
_ABSENT = object()


class _Traits(NamedTuple):
    """What must agree between two users who have one id. Those that are unknown are None."""

    kind: str | None
    own_id: tuple[str, str] | None
    issuer: str | None


class Users:
    """Maps the application's users to owners of sessions. Two users with one id, as from two tables, are refused."""

    def __init__(self) -> None:
        self._seen: OrderedDict[str, _Traits] = OrderedDict()

    def owner(self, user: object, auth: object) -> str:
        """Empty for an anonymous caller."""
        if user is None or _is_anonymous(user):
            return ""
        own_id = next(((name, id) for name, value in _ids_of(user) if (id := _as_id(value))), None)
        subject = _as_id(_field(auth, "sub")) or (own_id and own_id[1])
        if not subject:
            if user and _field(user, "id") is _ABSENT:
                _warn_once(type(user).__name__)
            return ""
        kind = user.__class__  # unlike type(), this sees through a lazy proxy
        traits = _Traits(f"{kind.__module__}.{kind.__qualname__}", own_id, _as_id(_field(auth, "iss")))
        self._check_same_user(subject, traits)
        return owner_of(Principal(subject))

    def _check_same_user(self, subject: str, traits: _Traits) -> None:
        known = self._seen.setdefault(subject, traits)
        if any(old and new and old != new for old, new in zip(known, traits, strict=True)):
            raise HTTPError(403, "Two different users of this application have the same id: give MCPPlugin `identify`")
        if known != traits:
            self._seen[subject] = _Traits(traits.kind, traits.own_id or known.own_id, traits.issuer or known.issuer)
        self._seen.move_to_end(subject)
        if len(self._seen) > USERS_REMEMBERED:
            self._seen.popitem(last=False)


def _is_anonymous(user: object) -> bool:
    """Whether a user object marks itself as anonymous, as those of Django, Starlette and Flask-Login do."""
    return _flag(user, "is_authenticated") is False or _flag(user, "is_anonymous") is True


def _names_somebody(principal: Principal, user: object) -> bool:
    """False for a principal that was made from an anonymous user, as `Principal(str(user.id))` may be."""
    subject = _as_id(principal.subject)
    if subject in (None, "None"):
        return False
    return user is principal or not (_is_anonymous(user) and subject == str(user))


def _ids_of(user: object) -> Iterator[tuple[str, object]]:
    """The fields that may identify a user, the most reliable first. Reading one may make an ORM run a query."""
    yield "id", (id := _field(user, "id"))
    if id is not _ABSENT and not id and not _flag(user, "is_authenticated"):
        return  # a placeholder, whose name, such as "guest", is that of every visitor
    yield "username", _field(user, "username")
    yield "id", user


def _as_id(value: object) -> str | None:
    is_id = isinstance(value, (str, int, UUID)) and not isinstance(value, bool) and str(value).strip()
    return str(value) if is_id else None


def _flag(user: object, name: str) -> bool | None:
    value = _field(user, name)
    return None if value is _ABSENT else bool(value() if callable(value) else value)


def _field(holder: object, name: str) -> object:
    return holder.get(name, _ABSENT) if isinstance(holder, Mapping) else getattr(holder, name, _ABSENT)


@cache
def _warn_once(user_type: str) -> None:
    logger.warning(
        "A user of the type %s has no `id` or `username`, and so counts as anonymous: give MCPPlugin `identify`",
        user_type,
    )


class _Headers(datastructures.Headers):
    def __repr__(self) -> str:
        return f"<Headers: {', '.join(self)}>"  # names only, as values hold credentials


class HTTPCaller(Caller):
    """A caller of a plugin with neither `auth` nor `identify`. It has no principal, but may have a `user`."""

    __slots__ = ("scope",)

    is_http = True

    def __init__(self, scope: Scope, users: Users | None = None) -> None:
        super().__init__(None, users.owner(scope.get("user"), scope.get("auth")) if users else "")
        self.scope = scope

    def key(self, session: str = "") -> CallerKey:
        if self.owner:
            return CallerKey(self.owner)
        host, port = self.scope.get("client") or ("unknown", 0)
        address = _network_of(host) if ":" in host else host
        return CallerKey(session, address) if session else CallerKey(address, address, (address, port))

    def require_scopes(self, scopes: Sequence[str]) -> None:
        self._note_challenge(())
        raise MCPError(
            FORBIDDEN,
            f"This needs the scopes {' '.join(scopes)!r}, and the server cannot tell who holds them: "
            "give the Server `auth`, or MCPPlugin `identify`",
        )

    def _note_challenge(self, headers: Headers) -> None:
        """Make the refusal an HTTP 403 with these headers, if no stream has begun by then."""
        cast(dict[str, Headers], self.scope)[SCOPE_CHALLENGE] = headers

    @property
    def address(self) -> str | None:
        return client[0] if (client := self.scope.get("client")) else None

    @property
    def request(self) -> Request[Any, Any, Any]:
        return Request(self.scope)

    @property
    def headers(self) -> Mapping[str, str]:
        return _Headers(self.scope["headers"])

    @property
    def user(self) -> Any:
        return self.scope.get("user")

    @property
    def auth(self) -> Any:
        return self.scope.get("auth")


class IdentifiedCaller(HTTPCaller):
    """A caller of a plugin with `auth`, or with `identify`, in which case `challenge` is None."""

    __slots__ = ("_challenge",)

    def __init__(self, scope: Scope, principal: Principal | None, challenge: Challenge | None) -> None:
        if principal and not _names_somebody(principal, scope.get("user")):
            principal = None
        Caller.__init__(self, principal, owner_of(principal))
        self.scope = scope
        self._challenge = challenge

    def require_scopes(self, scopes: Sequence[str]) -> None:
        if not (self.principal and self.principal.scopes.issuperset(scopes)):
            # A challenge sends the user to the browser, which cannot help with a scope that Login has withheld.
            withheld = self.principal.claims.get(WITHHELD_CLAIM) if self.principal else None
            can_help = not (isinstance(withheld, list) and any(scope in withheld for scope in scopes))
            challenge = self._challenge("insufficient_scope", scopes) if self._challenge and can_help else ()
            self._note_challenge(challenge)
            raise ScopeError(scopes, challenge)


@lru_cache(maxsize=1024)
def _network_of(host: str) -> str:
    """The /64 network of an IPv6 address, since one subscriber gets a whole one. A mapped IPv4 address is kept."""
    try:
        return host if "." in host else str(IPv6Network((host, 64), strict=False))
    except ValueError:
        return host


def scope_of(ctx: Context) -> Scope | None:
    """The ASGI scope of the HTTP request that began the call. None if it came by another transport."""
    caller = call_of(ctx).exchange.caller
    return caller.scope if isinstance(caller, HTTPCaller) else None


Identify: TypeAlias = Callable[[ASGIConnection[Any, Any, Any, Any]], Principal | Awaitable[Principal | None] | None]


async def caller_with_token(http: HTTPExchange, challenge: Challenge) -> Caller:
    """Check the request's token. Guards then find its principal in `connection.user` and `connection.auth`."""
    authorization = http.header(b"authorization")
    principal = await _authenticate(authorization, challenge)
    scope = http.scope
    if scope.get("user") is None:
        scope["user"] = principal
    if scope.get("auth") is None:
        scope["auth"] = principal
    http.credentials = Credentials(principal, authorization, challenge)
    return IdentifiedCaller(scope, principal, challenge)


async def identified_caller(http: HTTPExchange, identify: Identify) -> Caller:
    """Ask the application who calls."""
    found = identify(ASGIConnection(http.scope))
    principal = await found if type(found) is not Principal and inspect.isawaitable(found) else found
    if principal is not None and not isinstance(principal, Principal):
        raise TypeError(f"`identify` returns a Principal or None, not {type(principal).__name__}")
    if principal:
        http.credentials = Credentials(principal, http.header(b"authorization"), None)
    return IdentifiedCaller(http.scope, principal, None)


WELL_KNOWN = "/.well-known/oauth-protected-resource"

_HEADERS = [
    (b"allow", b"GET, HEAD, OPTIONS"),
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-headers", b"*"),
    (b"content-type", b"application/json"),
]


class _PublicRoute(ASGIRouteHandler):
    """A route that skips the application's guards and middleware, which would ask for the login that it provides."""

    def resolve_guards(self) -> list[Guard]:
        return []

    def resolve_middleware(self) -> list[Middleware]:
        return []


def resource_route(resource: str, paths: list[str]) -> str:
    """Which of the plugin's paths the resource's URL ends in. Empty if it names only their prefix."""
    return next((path for path in paths if urlsplit(resource).path.rstrip("/").endswith(path)), "")


def metadata_url(resource: str, paths: list[str]) -> str:
    """The metadata's URL. It is under the routes' prefix, as behind a mount or a proxy another app may own the root."""
    url, route = urlsplit(resource), resource_route(resource, paths)
    return url._replace(path=url.path.rstrip("/").removesuffix(route) + WELL_KNOWN + route).geturl()


def publish_metadata(auth: BearerAuth, app: Litestar, prefix: str, paths: list[str]) -> None:
    """Serve the protected-resource metadata, under the routes' prefix and at the root."""
    at_root = [WELL_KNOWN, join_paths([WELL_KNOWN, urlsplit(auth.resource).path])]
    under_prefix = [join_paths([prefix, WELL_KNOWN, path]) for path in ("", *paths)]
    publish_document(app, [*at_root, *under_prefix], auth.metadata)


def publish_document(app: Litestar, paths: Iterable[str], document: JSONObject) -> None:
    """Serve a JSON document to anyone, at those of these paths that have no route yet."""
    body = dump(document)

    async def serve(scope: Any, receive: Receive, send: Any) -> None:
        status = {"GET": 200, "HEAD": 200, "OPTIONS": 204}.get(scope["method"], 405)
        await send({"type": "http.response.start", "status": status, "headers": [*_HEADERS]})
        await send({"type": "http.response.body", "body": body if scope["method"] == "GET" else b""})

    if free := {path for path in paths if not has_route(app, path)}:
        add_public_route(app, free, serve)


def has_route(app: Litestar, path: str) -> bool:
    return any(route.path == join_paths([app.path, path]) for route in app.routes)


def add_public_route(app: Litestar, paths: Iterable[str], serve: ASGIApp) -> None:
    async def public(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == ScopeType.HTTP:
            await serve(scope, receive, send)
        else:
            await send({"type": "websocket.close", "code": 1008, "reason": "This is served over HTTP"})

    opt = {app.csrf_config.exclude_from_csrf_key: True} if app.csrf_config else None
    # Not app.register: we are inside it, and it would index routes that it has not finished preparing.
    Router.register(app, _PublicRoute(list(paths), opt=opt, copy_scope=False)(public))
