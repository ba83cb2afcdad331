"""Who sent a request, as far as its transport knows."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.protocol.principal import Principal


def owner_of(principal: Principal | None) -> str:
    """The text that sessions and calls record as their owner. Empty for an anonymous caller."""
    return _owner(principal.issuer, principal.subject, principal.holder_id) if principal else ""


@lru_cache(maxsize=4096, typed=True)
def _owner(issuer: str, subject: str, holder_id: str) -> str:
    return json.dumps([issuer, subject, holder_id] if holder_id else [issuer, subject])


STDIO_ID = "stdio"  # whoever starts the process is one and the same user, from run to run


class CallerKey(NamedTuple):
    """Whose share of the limits a request uses."""

    id: str
    """The principal, else the session or pipe, else the address. Empty where there is nobody to share with."""
    address: str = ""
    """The network address of an anonymous caller."""
    connection: tuple[str, int] | None = None
    """The connection of an anonymous caller that has no session."""


NO_CALLER = CallerKey("")


class Caller:
    """A caller with no HTTP request behind it. The HTTP layer's subclass adds what that request tells."""

    __slots__ = ("hung_up", "local_id", "logs_out", "owner", "principal")

    is_http: ClassVar[bool] = False
    is_relayed: ClassVar[bool] = False

    def __init__(self, principal: Principal | None = None, owner: str = "", *, local_id: str = "") -> None:
        self.principal = principal
        self.owner = owner
        """Whom sessions and calls belong to. Empty for an anonymous caller."""
        self.local_id = local_id
        """What tells an anonymous caller on a pipe from others."""
        self.hung_up = False
        """Whether it has closed its side: it still reads, but will send nothing more."""
        self.logs_out = False
        """Whether its own request ended its login. That request still gets its result."""

    def key(self, session: str = "") -> CallerKey:
        return NO_CALLER if self.local_id == STDIO_ID else CallerKey(self.owner or self.local_id)

    def require_scopes(self, scopes: Sequence[str]) -> None:
        """Raise unless the caller holds them all. One with no principal started this process, and needs none."""
        if self.principal and not self.principal.scopes.issuperset(scopes):
            raise missing_scopes(scopes)

    @property
    def credentials(self) -> "Caller | str | None":
        """What `Call.latest_caller` keeps of it."""
        return self

    @property
    def address(self) -> str | None:
        """The network address that its request came from."""
        return None

    @property
    def request(self) -> Any:
        return None

    @property
    def headers(self) -> Mapping[str, str]:
        return MappingProxyType({})

    @property
    def user(self) -> Any:
        return None

    @property
    def auth(self) -> Any:
        return None


def missing_scopes(scopes: Sequence[str]) -> MCPError:
    return MCPError(FORBIDDEN, f"This needs the scopes {' '.join(scopes)!r}", {"scopes": list(scopes)})
