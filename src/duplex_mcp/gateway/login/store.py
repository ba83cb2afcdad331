"""One upstream's logins in the backend, sealed. The format is described in docs/upstream-login.md.

A user has at most one login and one link. Both change only under that user's lock.
"""

import asyncio
import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import TypeVar

from pydantic import Field

from duplex_mcp.backends.base import Backend, retry_while_unavailable
from duplex_mcp.client.oauth.discovery import AuthorizationServer, Discovery, ProtectedResource
from duplex_mcp.client.oauth.storage import Grant, GrantTerms, Record
from duplex_mcp.gateway.options import ProxyOptions, UpstreamError, digest, logger
from duplex_mcp.gateway.pool import is_user
from duplex_mcp.protocol.errors import INTERNAL_ERROR, UNAVAILABLE, MCPError, limit_exceeded
from duplex_mcp.server.runtime.messenger import worker_named_in
from duplex_mcp.server.runtime.sealing import Keyring

LOGIN_SECONDS = 90 * 86_400.0
LINK_SECONDS = 900.0
LOCK_SECONDS = 200.0  # more than the timeouts of all the requests that one refresh can make
LOCK_WAIT = 45.0
POLL_SECONDS = 0.05

_PREFIX = "gateway-login:1"
_KEY_RECORD = "gateway-key:1"
_SHARDS = "0123456789abcdef"  # the list of users is split by the first character of their keys


class UserRecord(Record):
    """What is kept for one user."""

    id: str
    owner: str
    expires_at: float


class UserLogin(UserRecord):
    """A user's tokens. Each sign-in has a new `id`, since it may be for another account."""

    signed_in_at: float
    grant: Grant


class Link(UserRecord):
    """A sign-in that has begun. The tokens in it serve nobody until the user has entered `code` in their client."""

    shown_as: str
    """What the pages call the user."""
    redirect_uri: str
    protected: ProtectedResource
    server: AuthorizationServer
    terms: list[GrantTerms]
    """The first, and any with a newer registration. A browser's `state` names the one that it was sent off with."""
    was_opened: bool = False
    grant: Grant | None = None
    code: str | None = Field(default=None, repr=False)
    state: str | None = None
    """A digest of the `state` that brought the grant."""
    wrong_codes: int = 0

    @property
    def discovery(self) -> Discovery:
        return Discovery(self.protected, self.server, self.terms[0].resource, self.terms[0].issuer)


R = TypeVar("R", bound=UserRecord)


def subject_of(owner: str) -> str:
    return str(json.loads(owner)[1]) if is_user(owner) else owner


def _issuer_of(owner: str) -> str | None:
    return str(json.loads(owner)[0]) if is_user(owner) else None


def user_key(owner: str) -> str:
    """It begins with the subject's digest, which is all that an operator knows a user by."""
    return f"{digest(subject_of(owner))}.{digest(owner)}"


async def follow_link(backend: Backend, link_id: str) -> tuple[str, str] | None:
    """The ids of the store and of the user that a link belongs to."""
    stored = await backend.get(f"{_PREFIX}:link:{digest(link_id)}")
    store, _, user = (stored or b"").decode().partition(" ")
    return (store, user) if user else None


class LoginStore:
    """`worker` is the id of the running worker. A command that only visits the backend has none."""

    def __init__(self, options: ProxyOptions, backend: Backend, keyring: Keyring, worker: str = "") -> None:
        assert options.login
        self._machine_key = options.login._machine_key
        keyring = Keyring([self._machine_key.encode()], backend) if self._machine_key else keyring
        if backend.shared and not keyring.has_own_keys:
            raise ValueError(
                f"The upstream server {options.name!r} has `login`, whose tokens a shared backend keeps only under "
                "`secret_keys`. Without those, the key would be stored beside them, and be lost at a restart."
            )
        self.id = digest(json.dumps([options.name, options.target, options.login.client_id]))
        """Tokens are never offered to another URL than the one that they were given for."""
        self.backend = backend
        self._name = options.name
        self._gateway = options.login._gateway
        self.keyring = keyring
        self._worker = worker

    async def claim_backend(self) -> None:
        """Refuse to start with another machine's key than the stored logins have. Each would end the other's."""
        if self._machine_key:
            mark = hashlib.sha256(f"{_KEY_RECORD} {self._machine_key}".encode()).hexdigest().encode()
            await self.backend.add(_KEY_RECORD, mark, ttl=LOGIN_SECONDS)
            if not await self.backend.replace(_KEY_RECORD, mark, mark, ttl=LOGIN_SECONDS):
                raise MCPError(
                    INTERNAL_ERROR,
                    "This Redis holds users' logins under another gateway's key: give the file `secret_keys`. "
                    "To keep those logins, add the key from that gateway's file gateway-key.",
                )

    def _key(self, *parts: str) -> str:
        return ":".join([_PREFIX, self.id, *parts])

    async def login_of(self, user: str) -> UserLogin | None:
        return await self._load(UserLogin, self._key("tokens", user))

    async def link_of(self, user: str) -> Link | None:
        return await self._load(Link, self._key("link", user))

    async def add_login(self, login: UserLogin) -> None:
        """Keep it in place of the user's link, and of any earlier login."""
        user = user_key(login.owner)
        await self._list(self._key("users", user[0]), user, login.expires_at)
        await self.note_use(login)
        await self.save_login(login)
        await self.delete_link(user)

    async def save_login(self, login: UserLogin) -> None:
        """It waits out an outage, since the refresh token that the new one replaces is spent."""
        key = self._key("tokens", user_key(login.owner))
        await retry_while_unavailable(lambda: self._save(key, login), self.backend.limits)

    async def add_link(self, link: Link) -> None:
        user = user_key(link.owner)
        await self.delete_link(user)
        await self.backend.put(f"{_PREFIX}:link:{digest(link.id)}", f"{self.id} {user}".encode(), ttl=LINK_SECONDS)
        await self.save_link(link)

    async def save_link(self, link: Link) -> None:
        await self._save(self._key("link", user_key(link.owner)), link)

    async def has_record(self, user: str) -> bool:
        """Whether a login is stored, even one that these keys cannot open."""
        return await self.backend.get(self._key("tokens", user)) is not None

    async def delete_login(self, user: str) -> None:
        await self.backend.delete(self._key("tokens", user))
        await self.backend.delete(self._key("gateways", user))

    async def note_use(self, login: UserLogin) -> None:
        """Record that this gateway uses a login, so that another's reload does not end it."""
        if self._gateway:
            with suppress(MCPError):  # a full backend must not stop a call
                await self._list(self._key("gateways", user_key(login.owner)), self._gateway, login.expires_at)

    async def end_use(self, user: str) -> list[str]:
        """Record that this gateway no longer uses a login. Returns the gateways that still do."""
        key = self._key("gateways", user)
        return await self._list(key, self._gateway, 0.0) if await self.backend.get(key) else []

    async def delete_link(self, user: str) -> None:
        if link := await self.link_of(user):
            await self.backend.delete(f"{_PREFIX}:link:{digest(link.id)}")
        await self.backend.delete(self._key("link", user))

    async def users(self, *subjects: str) -> list[str]:
        """The keys of the users who may have a login: all, or those with these subjects."""
        start = tuple(map(digest, subjects)) or tuple(_SHARDS)
        shards = [await self.backend.get(self._key("users", shard)) for shard in {each[0] for each in start}]
        return [user for shard in shards for user in json.loads(shard or "{}") if user.startswith(start)]

    async def other_holders(self, owner: str) -> list[str]:
        """The keys of those who have a login under this user's issuer and subject, but with another `holder_id`."""
        found = []
        for user in await self.users(subject_of(owner)) if is_user(owner) else ():
            login = await self.login_of(user)
            if login and login.owner != owner and _issuer_of(login.owner) == _issuer_of(owner):
                found.append(user)
        return found

    async def _list(self, key: str, member: str, until: float) -> list[str]:
        """Set the time at which a member leaves a stored list. Returns those that have not left."""
        backend, ttl = self.backend, LOGIN_SECONDS
        while True:
            old = await backend.get(key)
            ends = json.loads(old or "{}") | {member: until}
            current = {each: end for each, end in ends.items() if end > time.time()}
            new = json.dumps(current).encode()
            if await (backend.replace(key, old, new, ttl=ttl) if old else backend.add(key, new, ttl=ttl)):
                return list(current)

    @asynccontextmanager
    async def lock(self, user: str) -> AsyncIterator[None]:
        backend, key, ours = self.backend, self._key("lock", user), f"{self._worker}-{secrets.token_hex(8)}".encode()
        deadline = time.monotonic() + LOCK_WAIT
        try:
            while not await backend.add(key, ours, ttl=LOCK_SECONDS):
                theirs = await backend.get(key) or b""
                holder = worker_named_in(theirs.decode())
                is_abandoned = holder and not await backend.is_alive(holder)
                if is_abandoned and await backend.replace(key, theirs, ours, ttl=LOCK_SECONDS):
                    break
                if time.monotonic() > deadline:
                    raise UpstreamError(UNAVAILABLE, "Your login there is still being renewed. Try again.")
                await asyncio.sleep(POLL_SECONDS)
            yield
        finally:
            with suppress(MCPError):  # then it expires
                await asyncio.shield(backend.replace(key, ours, b"", ttl=0.001))

    async def _load(self, kind: type[R], key: str) -> R | None:
        data = await self._open(key)
        record = None if data is None else kind.read(data, "A damaged or newer record of a login")
        return record if record and record.expires_at > time.time() else None

    async def _open(self, key: str) -> Mapping[str, object] | None:
        if not (stored := await self.backend.get(key)):
            return None
        try:
            opened: Mapping[str, object] = await self.keyring.open(stored.decode(), key)
        except MCPError:
            logger.warning("A login at %r was sealed with other secret_keys, and counts as ended", self._name)
            return None
        return opened

    async def _save(self, key: str, record: UserRecord) -> None:
        await self._seal(key, record.model_dump(mode="json", exclude_none=True), record.expires_at - time.time())

    async def _seal(self, key: str, data: Mapping[str, object], ttl: float) -> None:
        sealed, limit = (await self.keyring.seal(data, key)).encode(), self.backend.limits.login_bytes
        if len(sealed) > limit:
            raise limit_exceeded("login_bytes", limit)
        await self.backend.put(key, sealed, ttl=max(ttl, 1.0))


class Registrations:
    """The `TokenStorage` of the gateway's own registrations, which all users share."""

    def __init__(self, store: LoginStore) -> None:
        self._store = store

    async def load(self, key: str) -> Mapping[str, object] | None:
        return await self._store._open(self._store._key("client", digest(key)))

    async def save(self, key: str, record: Mapping[str, object] | None) -> None:
        store, key = self._store, self._store._key("client", digest(key))
        await (store.backend.delete(key) if record is None else store._seal(key, record, LOGIN_SECONDS))

    def lock(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()


class LoginTokens:
    """The `TokenStorage` of one login. Once that has ended, it is empty and stays so."""

    def __init__(self, store: LoginStore, user: str, login_id: str) -> None:
        self._store, self._user, self._login_id = store, user, login_id

    async def login(self) -> UserLogin | None:
        login = await self._store.login_of(self._user)
        return login if login and login.id == self._login_id else None

    async def load(self, key: str) -> Mapping[str, object] | None:
        if not (login := await self.login()):
            return None
        await self._store.note_use(login)
        return login.grant.model_dump()

    async def save(self, key: str, record: Mapping[str, object] | None) -> None:
        login = await retry_while_unavailable(self.login, self._store.backend.limits)
        if login and record:
            await self._store.save_login(login.model_copy(update={"grant": Grant.read(record, "The new token")}))

    def lock(self) -> AbstractAsyncContextManager[object]:
        return self._store.lock(self._user)
