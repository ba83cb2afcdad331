"""A caller who came by HTTP."""

from collections.abc import Mapping, Sequence
from typing import Any

from litestar.datastructures import Headers
from litestar.types import Scope

from duplex_mcp.litestar.bearer import Challenge
from duplex_mcp.litestar.refusal import ScopeError
from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.server.caller import Caller, Principal, owner_of
from duplex_mcp.server.context import Context, call_of


class _Headers(Headers):
    def __repr__(self) -> str:
        return f"<Headers: {', '.join(self)}>"  # names only, as values hold credentials


class HTTPCaller(Caller):
    """One whom nobody identified: the plugin has neither `auth` nor `identify`."""

    __slots__ = ("scope",)

    def __init__(self, scope: Scope, principal: Principal | None) -> None:
        super().__init__(principal, owner_of(principal))
        self.scope = scope

    def require_scopes(self, scopes: Sequence[str]) -> None:
        raise MCPError(
            FORBIDDEN,
            f"This needs the scopes {' '.join(scopes)!r}, and the server cannot tell who holds them: "
            "give MCPPlugin `auth` or `identify`",
        )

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
    """`challenge` is None where the application authenticates by itself."""

    __slots__ = ("_challenge",)

    def __init__(self, scope: Scope, principal: Principal | None, challenge: Challenge | None) -> None:
        super().__init__(scope, principal)
        self._challenge = challenge

    def require_scopes(self, scopes: Sequence[str]) -> None:
        if not (self.principal and self.principal.scopes.issuperset(scopes)):
            raise ScopeError(scopes, self._challenge("insufficient_scope", scopes) if self._challenge else ())


def scope_of(ctx: Context) -> Scope | None:
    """That of the HTTP request which began the call."""
    caller = call_of(ctx).exchange.caller
    return caller.scope if isinstance(caller, HTTPCaller) else None
