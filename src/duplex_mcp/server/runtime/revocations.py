"""Ending the calls and streams of a login that has been revoked."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from duplex_mcp.backends.base import WorkerMessage
from duplex_mcp.protocol.errors import FORBIDDEN, MCPError
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.runtime.call import Call, Calls, current_call
from duplex_mcp.server.runtime.messenger import Messenger
from duplex_mcp.server.runtime.threads import Spawner

RIGHTS_CHANGED = "rights-changed"
"""The type of a message after which the token of each open stream is checked at once."""

CHECK_INTERVAL = 5.0  # seconds between checks that the logins in use are still valid
CONCURRENT_CHECKS = 50
STOP_SECONDS = 2.0  # for a cancelled handler to stop, before its client is answered without it


class Logins(Protocol):
    """The part of a server's `auth` that knows which logins still hold. A login lasts over many access tokens."""

    def login_of(self, principal: Principal) -> str | None:
        """The id of the login behind this principal, if it has one."""

    async def has_ended(self, login: str) -> bool:
        """Whether it was revoked or has run out. Raises MCPError while that cannot be known."""


def revoked_message(login: str) -> WorkerMessage:
    """What `auth` sends to all workers when it ends a login."""
    return {"type": "revoked", "login": login}


def spare_current_call(logins: Logins, login: str) -> None:
    """Let a call that is about to end its own login finish, as a tool that logs its user out must."""
    caller = call.exchange.caller if (call := current_call.get()) else None
    if caller and caller.principal and logins.login_of(caller.principal) == login:
        caller.logs_out = True


def login_ended() -> MCPError:
    return MCPError(FORBIDDEN, "The login that this call belongs to has ended, so the call was stopped: sign in again")


class Revocations:
    """Cancels this worker's calls when their login ends, and tells whatever else watches that login."""

    def __init__(
        self, logins: Callable[[], Logins | None], messenger: Messenger, spawner: Spawner, calls: Calls
    ) -> None:
        self._spawner = spawner
        self._logins = logins
        self._calls = calls
        self._watchers: dict[str, set[Callable[[], object]]] = {}
        messenger.on("revoked", lambda message: self._end({message["login"]}))
        messenger.on("missed", lambda _: spawner.spawn(self._check()))

    @property
    def has_logins(self) -> bool:
        """Whether the server's `auth` is of a kind that can revoke."""
        return self._logins() is not None

    def login_of(self, principal: Principal | None) -> str | None:
        logins = self._logins()
        return logins.login_of(principal) if logins and principal else None

    async def is_revoked(self, principal: Principal | None) -> bool:
        """Whether its login has ended. The principal may be a stored one. Raises MCPError in an outage."""
        logins, login = self._logins(), self.login_of(principal)
        return bool(logins and login and await logins.has_ended(login))

    def watch(self, principal: Principal | None, on_end: Callable[[], object]) -> Callable[[], None]:
        """Call `on_end` once if the principal's login ends. Returns the function that stops watching."""
        login = self.login_of(principal)
        if login:
            self._watchers.setdefault(login, set()).add(on_end)

        def stop() -> None:
            if login and (watchers := self._watchers.get(login)):
                watchers.discard(on_end)
                if not watchers:
                    del self._watchers[login]

        return stop

    async def keep_checking(self) -> None:
        """Look up the logins in use now and then, since no message is sent when one expires."""
        while self._logins():
            await asyncio.sleep(CHECK_INTERVAL)
            await self._check()

    async def _check(self) -> None:
        if (logins := self._logins()) is None:
            return
        of_calls = (self.login_of(call.exchange.caller.principal) for call in self._calls)
        in_use = list({*self._watchers, *filter(None, of_calls)})
        for start in range(0, len(in_use), CONCURRENT_CHECKS):
            some = in_use[start : start + CONCURRENT_CHECKS]
            with suppress(MCPError):  # the next pass asks again
                ended = await asyncio.gather(*map(logins.has_ended, some))
                if any(ended):
                    self._end({login for login, has_ended in zip(some, ended, strict=True) if has_ended})

    def _end(self, logins: set[str]) -> None:
        for login in logins:
            for on_end in self._watchers.pop(login, ()):
                on_end()
        for call in self._calls:
            caller = call.exchange.caller
            if self.login_of(caller.principal) in logins and not (call.over or caller.logs_out):
                call.cancel(login_ended())
                self._spawner.spawn(self._answer_for(call))

    async def _answer_for(self, call: Call) -> None:
        """A handler may ignore its cancellation, and would then keep its stream open."""
        await asyncio.sleep(STOP_SECONDS)
        await call.give_up()
