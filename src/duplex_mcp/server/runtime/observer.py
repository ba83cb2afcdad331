"""The interface through which a record of all calls is kept, such as the audit log."""

from typing import Protocol

from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Exchange


class Observer(Protocol):
    """It sees what no middleware can: every call, whatever ends it, and the requests that never become one."""

    def began(self, call: Call, *, resumes: bool) -> None:
        """Called before any middleware. It may add to the call's hooks, and raise an `MCPError` to refuse the call.

        With `resumes`, it only follows or answers a call that began earlier.
        """

    def confirmed(self, call: Call, action: str, seconds: float) -> None:
        """The user has answered whether the call may run. To raise an `MCPError` keeps it from running."""

    def refused(self, exchange: Exchange, error: MCPError) -> None:
        """A request for which no call began."""

    def turned_away(self, status: int, error: MCPError | None, address: str | None, user: Principal | None) -> None:
        """An HTTP request that got 401 or 403. `refused` may have been given the same error."""
