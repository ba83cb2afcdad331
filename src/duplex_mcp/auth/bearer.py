"""OAuth for a resource server: its settings, and the step from a bearer token to a principal."""

import asyncio
import logging
import re
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import urlsplit

from duplex_mcp.auth.introspection import IntrospectionVerifier
from duplex_mcp.auth.jwt import JWTVerifier
from duplex_mcp.auth.named_tokens import NamedTokens
from duplex_mcp.protocol.errors import UNAVAILABLE, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.principal import Principal

if TYPE_CHECKING:
    from duplex_mcp.auth.login.settings import ProtectedServer
    from duplex_mcp.server.runtime.revocations import Logins

logger = logging.getLogger("duplex_mcp")

Verifier: TypeAlias = Callable[[str], Awaitable[Principal | None]]

VERIFY_SECONDS = 15.0
RECHECK_INTERVAL = 10.0  # seconds between checks of an open stream's token
JWT_RECHECK_INTERVAL = 60.0  # a JWT stops working early only if its key is withdrawn
NAMED_RECHECK_INTERVAL = 1.0  # it takes only a look-up in memory

SCOPE_CHARACTERS = "!#$%&'()*+,/:;<=>?@[]^`{|}"  # with those that `quote` keeps, all that RFC 6749 allows
SCOPE_PATTERN = re.compile(rf"[\w.~{re.escape(SCOPE_CHARACTERS)}-]+", re.ASCII)


class BearerAuth:
    """The settings of a server that requires an OAuth access token with every MCP request.

    Args:
        resource: The URL at which clients reach this server. Tokens must be issued for it.
        authorization_servers: The issuers from which clients get tokens.
        verifier: A JWTVerifier, an IntrospectionVerifier, or an async function that gives a token's Principal,
            or None to refuse it. NamedTokens needs neither option above, nor does a JWTVerifier that has a fixed
            key and an `audience`.
        scopes: Those that every request needs. A tool adds its own with `@server.tool(scopes=[...])`.
        implied_scopes: For each broad scope, the narrower ones that it includes.
    """

    def __init__(
        self,
        *,
        resource: str = "",
        authorization_servers: Sequence[str] = (),
        verifier: Verifier,
        scopes: Sequence[str] = (),
        implied_scopes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        needs_oauth = (
            verifier.needs_oauth if isinstance(verifier, JWTVerifier) else not isinstance(verifier, NamedTokens)
        )
        is_oauth = bool(resource or authorization_servers) or needs_oauth
        self.resource = _checked_url("resource", resource) if is_oauth else ""
        """Empty if no authorization server issues the tokens. No metadata is then published."""
        self.scopes = split_names(scopes)
        self._issuers = [_checked_url("authorization_servers", url) for url in split_names(authorization_servers)]
        self.recheck_interval = JWT_RECHECK_INTERVAL if isinstance(verifier, JWTVerifier) else RECHECK_INTERVAL
        # A remembered token needs no deadline, which costs more than the look-up. A subclass may have checks to add.
        self._recall: Callable[[str, str], Principal | None] | None
        self._recall = verifier._recall if type(verifier) is JWTVerifier else None
        if type(verifier) is NamedTokens:
            self._recall, self.recheck_interval = verifier._recall, NAMED_RECHECK_INTERVAL
        if isinstance(verifier, JWTVerifier | IntrospectionVerifier):
            verifier = partial(verifier, resource=resource)
        self._verify = verifier
        self._implied = {scope: split_names(narrower) for scope, narrower in (implied_scopes or {}).items()}
        if is_oauth and not self._issuers:
            raise ValueError("authorization_servers needs at least one issuer's URL")
        for scope in self.scopes:
            if not SCOPE_PATTERN.fullmatch(scope):
                raise ValueError(f"A scope is printable ASCII with no space, quote or backslash, not {scope!r}")

    @property
    def metadata(self) -> JSONObject:
        """The protected-resource metadata of RFC 9728."""
        return {
            "resource": self.resource,
            "authorization_servers": list(self._issuers),
            "bearer_methods_supported": ["header"],
            **({"scopes_supported": list(self.scopes)} if self.scopes else {}),
        }

    async def principal_of(self, token: str) -> Principal | None:
        """Who holds this token, with the scopes that theirs imply. None if it is refused."""
        if self._recall and (principal := self._recall(token, self.resource)):
            return self.with_implied_scopes(principal)
        try:
            async with asyncio.timeout(VERIFY_SECONDS):
                principal = await self._verify(token)
        except MCPError:
            raise
        except Exception as error:
            # Without the exception's text, which may quote the token.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("The token verifier raised %s:\n%s", type(error).__name__, frames)
            raise MCPError(UNAVAILABLE, "The token could not be checked. The server's log has the cause.") from None
        if principal is None:
            return None
        if not isinstance(principal, Principal):
            raise TypeError(f"A verifier returns a Principal or None, not {type(principal).__name__}")
        return self.with_implied_scopes(principal)

    def logins_on(self, server: "ProtectedServer") -> "Logins | None":
        """Called by a Server that is given this. None where the logins are another authorization server's."""
        if isinstance(self._verify, NamedTokens):
            self._verify.remember_ids_in(server)
        return None

    def with_implied_scopes(self, principal: Principal) -> Principal:
        """The principal, with the narrower scopes that its own include."""
        if not self._implied and type(principal.scopes) is frozenset:
            return principal
        return replace(principal, scopes=self._with_implied(principal.scopes))

    def _with_implied(self, scopes: Iterable[str]) -> frozenset[str]:
        held = set(scopes)
        while narrower := {scope for broad in held for scope in self._implied.get(broad, ())} - held:
            held |= narrower
        return frozenset(held)


def split_names(names: Iterable[str]) -> tuple[str, ...]:
    """An option that takes a list, or one string with spaces between the names."""
    return tuple(names.split() if isinstance(names, str) else names)


def _checked_url(setting: str, url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "#" in url or "?" in url:
        raise ValueError(f'{setting} takes a URL with no query or fragment, like "https://example.com", not {url!r}')
    return url
