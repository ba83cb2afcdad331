"""How a client proves who it is to an HTTP server."""

from typing import Protocol, runtime_checkable

__all__ = ["Auth"]


@runtime_checkable
class Auth(Protocol):
    """A source of credentials. `url` is always the URL that the client was given.

    It may have an attribute `extensions`, with the names of extensions for the client to declare.
    """

    async def authorization(self, url: str) -> str | None:
        """The value of the Authorization header for the next request, or None to send none."""
        ...

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        """Called on 401 and 403, outside the timeout. True sends the request again, three times in all at most."""
        ...


class BearerToken:
    def __init__(self, token: str) -> None:
        if not token.strip().isprintable():
            raise ValueError("The token must be on one line")
        self._header = f"Bearer {token.strip()}"

    async def authorization(self, url: str) -> str:
        return self._header

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        return False
