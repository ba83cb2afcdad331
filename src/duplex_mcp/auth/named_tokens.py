"""A verifier for fixed tokens, each of which belongs to one named user."""

import hashlib
import json
import logging
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from duplex_mcp.auth.issuer import as_tuple
from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.protocol.principal import Principal

if TYPE_CHECKING:
    from duplex_mcp.auth.login.settings import ProtectedServer
    from duplex_mcp.backends.base import ValueStore

logger = logging.getLogger("duplex_mcp")

ISSUER = "named-token"
"""The issuer of these principals, which keeps them apart from an identity provider's user with the same subject."""

RECORD_SECONDS = 365 * 86_400.0  # for which a name's ids are remembered after its last use
RENEW_SECONDS = 60.0  # so that a backend which has lost its data soon has the record again


@dataclass(slots=True)
class _User:
    name: str
    digest: bytes = field(repr=False)
    id: str | None
    checked_until: float = field(default=0.0, compare=False)


class NamedTokens:
    """Accepts a fixed token for each user. The principal's subject is the user's name.

    A name may pass to someone else, so what a user stores or starts belongs to their name and their id together. The
    id is the principal's `holder_id`, and by default a hash of the token. A new token under a name that has been used
    is refused until `ids` says whose it is.

    Args:
        tokens: Each user's token, by name. Make one with `secrets.token_urlsafe(32)`.
        scopes: Those that every one of these users holds.
        ids: Users' ids, by name. With a new token, give the id that the user had if it is the same person, and any
            other text if it is someone else. An id is no secret.
    """

    def __init__(
        self, tokens: Mapping[str, str], *, scopes: Iterable[str] = (), ids: Mapping[str, str] | None = None
    ) -> None:
        self._scopes = frozenset(as_tuple(scopes))
        self._servers: dict[ProtectedServer, str] = {}
        self._users: dict[bytes, _User] = {}
        self.replace(tokens, ids=ids)

    def replace(self, tokens: Mapping[str, str], *, ids: Mapping[str, str] | None = None) -> None:
        """Accept these tokens from now on, and no others. If one is not valid, nothing changes."""
        users: dict[bytes, _User] = {}
        for name, id in (ids := ids or {}).items():
            if name not in tokens:
                raise ValueError(f"{name!r} has an id, but no token")
            if not (isinstance(id, str) and id.strip()):
                raise ValueError(f"The id of {name!r} must be text, and not empty")
        for name, token in tokens.items():
            if not (isinstance(name, str) and name.strip()) or name == "None":  # which counts as an anonymous caller
                raise ValueError(f"{name!r} cannot be a user's name")
            if not (isinstance(token, str) and re.fullmatch("[!-~]+", token.strip())):
                raise ValueError(f"The token of {name!r} must be printable ASCII with no spaces, and not empty")
            user = _User(name, _digest(token.strip()), ids.get(name))
            if first := users.get(user.digest):
                raise ValueError(f"{first.name!r} and {name!r} have the same token, so one could pass for the other")
            users[user.digest] = known if (known := self._users.get(user.digest)) and known == user else user
        self._users = users

    def remember_ids_in(self, server: "ProtectedServer", *, gateway: str = "") -> None:
        """Called for each server that these tokens open. `gateway` tells apart those that share a backend."""
        self._servers[server] = gateway

    def find(self, token: str) -> Principal | None:
        """The holder of a token. It is looked up by its digest, so the time taken tells nothing of any token."""
        user = self._users.get(_digest(token))
        return self._principal(user) if user else None

    async def __call__(self, token: str) -> Principal | None:
        """As `find`, but it raises MCPError where it is not known whether the holder is the name's earlier one."""
        if (user := self._users.get(_digest(token))) is None:
            return None
        if user.checked_until < time.monotonic():
            if user.checked_until:  # the user's other requests need not wait for a renewal
                user.checked_until = time.monotonic() + RENEW_SECONDS
            for server in [each for each in self._servers if each.services]:
                try:
                    await _record_holder(user, server.backend, self._servers[server])
                except MCPError as error:
                    # An outage shuts nobody out. It gives no access either, since the id alone decides that.
                    if error.code == FORBIDDEN:
                        user.checked_until = 0.0
                        raise
                user.checked_until = time.monotonic() + RENEW_SECONDS
        return self.find(token)  # which may have been replaced meanwhile

    def _recall(self, token: str, resource: str) -> Principal | None:
        """The holder of a token, if that needs no look-up in the backend."""
        user = self._users.get(_digest(token))
        return self._principal(user) if user and user.checked_until > time.monotonic() else None

    def _principal(self, user: _User) -> Principal:
        holder_id = user.id or _holder_id(user.name, user.digest)
        return Principal(user.name, issuer=ISSUER, scopes=self._scopes, holder_id=holder_id)


def default_id(name: str, token: str) -> str:
    """The id of a user who is given none."""
    return _holder_id(name, _digest(token.strip()))


async def _record_holder(user: _User, values: "ValueStore", gateway: str) -> None:
    """Put a user's id last among those that have used their name, unless that might part them from their state."""
    key = f"named-token:1:{_digest(user.name).hex()}" + (f":{_digest(gateway).hex()}" if gateway else "")
    default = _holder_id(user.name, user.digest)
    id = user.id or default
    while True:
        old = await values.get(key)
        used: list[str] = json.loads(old or "[]")
        if used and id not in used:
            if user.id is None:
                advice = f"If it is the same person, give them the id {used[-1]!r}. If not, give them any other id"
                raise _refusal(f"{user.name!r} has another token or id than before", advice)
            if default in used:
                advice = f"To keep what is theirs, give them the id {default!r}. Someone else needs a new token too"
                raise _refusal(f"{user.name!r} has the same token as before, but another id", advice)
        new, ttl = json.dumps([*(each for each in used if each != id), id]).encode(), RECORD_SECONDS
        if await (values.replace(key, old, new, ttl=ttl) if old else values.add(key, new, ttl=ttl)):
            break
    if used and id not in used:
        logger.warning("%r has a new id, and gets nothing that belongs to the earlier id %r", user.name, used[-1])


def _refusal(problem: str, advice: str) -> MCPError:
    logger.error("%s, and is refused. %s: with `id` in a gateway's file, or `ids` of NamedTokens", problem, advice)
    remedy = "Its operator must say so with the user's `id`, as its log explains. Nothing has been deleted."
    return MCPError(FORBIDDEN, f"{problem}, and the server cannot know whether this is the same person. {remedy}")


@lru_cache(maxsize=65_536)
def _holder_id(name: str, token_digest: bytes) -> str:
    """Stored records hold this, so it must never change. The hash is slow to hinder guessing a token from them.

    It has no key, since a change of that key would part every user from what they have stored.
    """
    salt = f"{ISSUER} {name}".encode(errors="surrogatepass")
    return hashlib.scrypt(token_digest, salt=salt, n=2**12, r=8, p=1, dklen=16).hex()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
