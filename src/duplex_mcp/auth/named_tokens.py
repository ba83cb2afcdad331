"""A verifier for fixed tokens, each of which belongs to one named user."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from duplex_mcp.auth.issuer import as_tuple
from duplex_mcp.protocol.principal import Principal

ISSUER = "named-token"
"""The issuer of these principals, which keeps them apart from an identity provider's user with the same subject."""


class NamedTokens:
    """Accepts a fixed token for each user. The principal's subject is the user's name.

    A name may pass to someone else, so what a user stores or starts belongs to their name and token together.

    Args:
        tokens: Each user's token, by name. Make one with `secrets.token_urlsafe(32)`.
        scopes: Those that every one of these users holds.
        first_tokens: For a user who has a new token and is to keep what is theirs, the first one that they had.
            It is not accepted.
    """

    def __init__(
        self, tokens: Mapping[str, str], *, scopes: Iterable[str] = (), first_tokens: Mapping[str, str] | None = None
    ) -> None:
        self._scopes = frozenset(as_tuple(scopes))
        self.replace(tokens, first_tokens=first_tokens)

    def replace(self, tokens: Mapping[str, str], *, first_tokens: Mapping[str, str] | None = None) -> None:
        """Accept these tokens from now on, and no others. If one is not valid, nothing changes."""
        names: dict[bytes, str] = {}
        for name, token in tokens.items():
            if not (isinstance(name, str) and name.strip()) or name == "None":  # which counts as an anonymous caller
                raise ValueError(f"{name!r} cannot be a user's name")
            if (first := names.setdefault(_checked_digest(token, f"The token of {name!r}"), name)) != name:
                raise ValueError(f"{first!r} and {name!r} have the same token, so one could pass for the other")
        firsts = {
            name: _checked_digest(token, f"The first token of {name!r}") for name, token in (first_tokens or {}).items()
        }
        if unknown := [name for name in firsts if name not in tokens]:
            raise ValueError(f"first_tokens names {unknown[0]!r}, who has no token")
        self._users = {digest: (name, firsts.get(name, digest)) for digest, name in names.items()}

    def find(self, token: str) -> Principal | None:
        """The holder of a token. It is looked up by its digest, so the time taken tells nothing of any token."""
        if (user := self._users.get(_digest(token))) is None:
            return None
        name, first_token = user
        return Principal(name, issuer=ISSUER, scopes=self._scopes, holder_id=_holder_id(name, first_token))

    async def __call__(self, token: str) -> Principal | None:
        return self.find(token)


@lru_cache(maxsize=65_536)
def _holder_id(name: str, token_digest: bytes) -> str:
    """Stored records hold this, so it must never change. The hash is slow to hinder guessing a token from them.

    It has no key, since a change of that key would part every user from what they have stored.
    """
    salt = f"{ISSUER} {name}".encode(errors="surrogatepass")
    return hashlib.scrypt(token_digest, salt=salt, n=2**12, r=8, p=1, dklen=16).hex()


def _checked_digest(token: str, label: str) -> bytes:
    if not (isinstance(token, str) and re.fullmatch("[!-~]+", token := token.strip())):
        raise ValueError(f"{label} must be printable ASCII with no spaces, and not empty")
    return _digest(token)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
