"""The authenticated user or service behind a request."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_PER_TOKEN_CLAIMS = frozenset({"exp", "iat", "nbf", "jti", "at_hash", "nonce"})


@dataclass(frozen=True, slots=True)
class Principal:
    """An authenticated user or service. Sessions and calls belong to its issuer, subject and `holder_id` together."""

    subject: str
    issuer: str = field(default="", kw_only=True)
    client_id: str | None = field(default=None, kw_only=True)
    scopes: frozenset[str] = field(default=frozenset(), kw_only=True)
    claims: Mapping[str, Any] = field(default_factory=dict, kw_only=True, repr=False, compare=False)
    holder_id: str = field(default="", kw_only=True, repr=False)
    """Where a subject can pass from one person to another, as a name can, this tells them apart."""


def rights_of(principal: Principal) -> str:
    """A digest that a refreshed token shares with the one before it, unless its scopes or claims have changed."""
    claims = {name: value for name, value in principal.claims.items() if name not in _PER_TOKEN_CLAIMS}
    who = [principal.issuer, principal.subject, principal.holder_id, principal.client_id]
    rights = [*who, sorted(principal.scopes), claims]
    return hashlib.sha256(json.dumps(rights, sort_keys=True, default=repr).encode()).hexdigest()
