"""A caller who came by HTTP."""

from collections.abc import Mapping
from typing import Any

from litestar.datastructures import Headers
from litestar.types import Scope

from duplex_mcp.server.caller import Caller, Principal, owner_of


class HTTPCaller(Caller):
    __slots__ = ("scope",)

    def __init__(self, scope: Scope, principal: Principal | None) -> None:
        super().__init__(principal, owner_of(principal))
        self.scope = scope

    @property
    def headers(self) -> Mapping[str, str]:
        return Headers.from_scope(self.scope)

    @property
    def user(self) -> Any:
        return self.scope.get("user")

    @property
    def auth(self) -> Any:
        return self.scope.get("auth")
