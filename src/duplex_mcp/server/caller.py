"""Who sent a request, as far as its transport knows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True, slots=True)
class Principal:
    """An authenticated user or service. Sessions and calls belong to one: to its issuer and subject together."""

    subject: str
    issuer: str = field(default="", kw_only=True)
    client_id: str | None = field(default=None, kw_only=True)
    scopes: frozenset[str] = field(default=frozenset(), kw_only=True)
    claims: Mapping[str, Any] = field(default_factory=dict, kw_only=True, repr=False, compare=False)


def owner_of(principal: Principal | None) -> str:
    return json.dumps([principal.issuer, principal.subject]) if principal else ""


class Caller:
    """A caller with no HTTP request behind it. The HTTP layer's subclass adds what that request tells."""

    __slots__ = ("hung_up", "owner", "principal")

    def __init__(self, principal: Principal | None = None, owner: str = "") -> None:
        self.principal = principal
        self.owner = owner
        self.hung_up = False  # it still reads, but will send nothing more

    def require_scopes(self, scopes: Sequence[str]) -> None:
        """Raise unless the caller holds them all. One who started this process needs none."""

    @property
    def headers(self) -> Mapping[str, str]:
        return MappingProxyType({})

    @property
    def user(self) -> Any:
        return None

    @property
    def auth(self) -> Any:
        return None
