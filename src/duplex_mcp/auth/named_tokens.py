"""A verifier for fixed tokens, each of which belongs to one named user."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from duplex_mcp.auth.issuer import as_tuple
from duplex_mcp.protocol.principal import Principal

ISSUER = "named-token"
"""The issuer of these principals, which keeps them apart from an identity provider's user with the same subject."""


class NamedTokens:
    """Accepts a fixed token for each user. The principal's subject is the user's name.

    Args:
        tokens: Each user's token, by name. Make one with `secrets.token_urlsafe(32)`.
        scopes: Those that every one of these users holds.
    """

    def __init__(self, tokens: Mapping[str, str], *, scopes: Iterable[str] = ()) -> None:
        self._scopes = frozenset(as_tuple(scopes))
        self.replace(tokens)

    def replace(self, tokens: Mapping[str, str]) -> None:
        """Accept these tokens from now on, and no others. If one is not valid, nothing changes."""
        names: dict[bytes, str] = {}
        for name, token in tokens.items():
            if not (isinstance(name, str) and name.strip()) or name == "None":  # which counts as an anonymous caller
                raise ValueError(f"{name!r} cannot be a user's name")
            if not (isinstance(token, str) and re.fullmatch("[!-~]+", token := token.strip())):
                raise ValueError(f"The token of {name!r} must be printable ASCII with no spaces, and not empty")
            if (first := names.setdefault(_digest(token), name)) != name:
                raise ValueError(f"{first!r} and {name!r} have the same token, so one could pass for the other")
        self._names = names

    def find(self, token: str) -> Principal | None:
        """The holder of a token. It is looked up by its digest, so the time taken tells nothing of any token."""
        name = self._names.get(_digest(token))
        return None if name is None else Principal(name, issuer=ISSUER, scopes=self._scopes)

    async def __call__(self, token: str) -> Principal | None:
        return self.find(token)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
