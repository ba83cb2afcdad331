"""The `Auth` that both flows share: a keeper for each MCP server."""

from collections.abc import Iterable

from yarl import URL

from duplex_mcp.client.oauth.addresses import secure_url
from duplex_mcp.client.oauth.challenge import read_challenge
from duplex_mcp.client.oauth.errors import OAuthError
from duplex_mcp.client.oauth.keeper import Flow, Keeper
from duplex_mcp.client.oauth.storage import TokenStorage
from duplex_mcp.client.oauth.web import Web


class TokenAuth:
    def __init__(
        self,
        flow: Flow,
        storage: TokenStorage,
        *,
        client_id: str | None,
        issuer: str | None,
        scopes: Iterable[str],
        request_timeout: float,
    ) -> None:
        if issuer is not None:
            url_option("issuer", issuer)
        self._flow = flow
        self._storage = storage
        self._client_id = client_id
        self._issuer = issuer
        self._scopes = scopes.split() if isinstance(scopes, str) else list(scopes)
        self._request_timeout = request_timeout
        self._keepers: dict[str, Keeper] = {}

    async def authorization(self, url: str) -> str | None:
        return await self._keeper(url).authorization()

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        return await self._keeper(url).challenged(status, read_challenge(www_authenticate), sent)

    def _keeper(self, url: str) -> Keeper:
        if url not in self._keepers:
            server = URL(url).with_user(None).with_fragment(None)
            name = server.with_path(server.raw_path.rstrip("/"), encoded=True, keep_query=True)
            key = f"grant {name} {self._client_id or ''}".rstrip()
            web = Web(server, issuer=self._issuer, timeout=self._request_timeout)
            self._keepers[url] = Keeper(self._flow, web, self._storage, key, issuer=self._issuer, scopes=self._scopes)
        return self._keepers[url]


def url_option(name: str, value: str) -> URL:
    try:
        return secure_url(value, name)
    except OAuthError as error:
        raise ValueError(error.message) from None


class IssuerBinding:
    """Credentials that the user passed in go to one authorization server: the first that accepted them."""

    def __init__(self) -> None:
        self.issuer: str | None = None

    def check(self, issuer: str) -> None:
        if self.issuer not in (None, issuer):
            raise OAuthError(
                f"The client_id belongs to {self.issuer!r}, but the server now names {issuer[:200]!r}: "
                "pass credentials for that authorization server, with issuer="
            )
