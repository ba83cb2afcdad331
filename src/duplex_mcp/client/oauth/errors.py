"""Failures to get a token. Their texts hold no secret, and quote whatever a server wrote."""

from collections.abc import Iterable, Mapping

from duplex_mcp.protocol.errors import FORBIDDEN, MCPError


class OAuthError(MCPError):
    """No token could be had. `error` is the authorization server's code, such as `access_denied`, if it gave one."""

    def __init__(self, message: str, *, error: str | None = None) -> None:
        super().__init__(FORBIDDEN, message)
        self.error = error


def refusal(summary: str, answer: Mapping[str, object], secrets: Iterable[str | None] = ()) -> OAuthError:
    """An OAuth error response, without the secrets that it may echo."""
    code, description = (str(answer.get(name) or "") for name in ("error", "error_description"))
    detail = ": ".join(filter(None, (code, description)))
    for secret in filter(None, secrets):
        detail = detail.replace(secret, "***")
    return OAuthError(f"{summary}: {detail[:300]!r}" if detail else summary, error=code or None)
