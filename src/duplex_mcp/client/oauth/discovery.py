"""From an MCP server's URL to its authorization server: RFC 9728, then RFC 8414 or OpenID Connect Discovery."""

from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import Field
from yarl import URL

from duplex_mcp.client.oauth.addresses import secure_url, shown
from duplex_mcp.client.oauth.errors import OAuthError
from duplex_mcp.client.oauth.records import Document
from duplex_mcp.client.oauth.web import Web

_RESOURCE_METADATA = "The protected-resource metadata"
_SERVER_METADATA = "The authorization server's metadata"


class ProtectedResource(Document):
    resource: str
    authorization_servers: list[str] = Field(min_length=1)
    scopes_supported: list[str] = Field(default_factory=list)


class AuthorizationServer(Document):
    issuer: str
    token_endpoint: str
    authorization_endpoint: str | None = None
    registration_endpoint: str | None = None
    scopes_supported: list[str] = Field(default_factory=list)
    grant_types_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] = Field(default_factory=list)
    token_endpoint_auth_methods_supported: list[str] = Field(default_factory=list)
    client_id_metadata_document_supported: bool = False
    authorization_response_iss_parameter_supported: bool = False


@dataclass(frozen=True)
class Discovery:
    resource: str
    scopes: list[str]
    server: AuthorizationServer


async def discover(web: Web, metadata_url: str | None, *, required: str | None, preferred: str | None) -> Discovery:
    """Of the issuers that the MCP server lists: the required one, else the preferred one, else the first."""
    origin, path = str(web.server.origin()), web.server.raw_path.rstrip("/")
    well_known = f"{origin}/.well-known/oauth-protected-resource"
    found = await _first(web, _RESOURCE_METADATA, "resource", [metadata_url, well_known + path, well_known])
    if found is None:
        if metadata_url:
            raise OAuthError(f"{_RESOURCE_METADATA} is not where the server says it is: {metadata_url[:200]!r}")
        server = await _describe(web, required) if required else await _describe_origin(web, origin)
        return Discovery(origin + path, [], server)
    protected = ProtectedResource.read(found, _RESOURCE_METADATA)
    if not _covers(secure_url(protected.resource, "The resource in the server's metadata"), web.server):
        raise OAuthError(f"{_RESOURCE_METADATA} is for {protected.resource[:200]!r}, not for {shown(web.server)}")
    issuers = protected.authorization_servers
    if required and required not in issuers:
        raise OAuthError(f"The credentials are for the issuer {required!r}, but the server names {issuers!r:.300}")
    issuer = required or (preferred if preferred and preferred in issuers else issuers[0])
    return Discovery(protected.resource, protected.scopes_supported, await _describe(web, issuer))


def _covers(resource: URL, server: URL) -> bool:
    same_origin = (resource.scheme, resource.host, resource.port) == (server.scheme, server.host, server.port)
    return (
        same_origin and not resource.fragment and f"{server.raw_path}/".startswith(f"{resource.raw_path.rstrip('/')}/")
    )


async def _describe(web: Web, issuer: str) -> AuthorizationServer:
    server = await _fetch_metadata(web, issuer, {issuer})
    if server is None:
        raise OAuthError(f"The authorization server {issuer[:200]!r} publishes no metadata")
    return server


async def _describe_origin(web: Web, origin: str) -> AuthorizationServer:
    """Revision 2025-03-26: the MCP server's origin is the authorization server, and may publish nothing."""
    return await _fetch_metadata(web, origin, {origin, f"{origin}/"}) or AuthorizationServer(
        issuer=origin,
        authorization_endpoint=f"{origin}/authorize",
        token_endpoint=f"{origin}/token",
        registration_endpoint=f"{origin}/register",
        code_challenge_methods_supported=["S256"],
    )


async def _fetch_metadata(web: Web, issuer: str, spellings: set[str]) -> AuthorizationServer | None:
    url = web.check(issuer, "The authorization server")
    origin, path = url.origin(), url.raw_path.rstrip("/")
    locations = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    found = await _first(web, _SERVER_METADATA, "issuer", locations)
    if found is None:
        return None
    server = AuthorizationServer.read(found, _SERVER_METADATA)
    if server.issuer not in spellings:
        raise OAuthError(f"{_SERVER_METADATA} names the issuer {server.issuer[:200]!r}, not {issuer[:200]!r}")
    web.check(server.token_endpoint, "The token endpoint")
    return server


async def _first(web: Web, what: str, key: str, locations: Iterable[str | None]) -> dict[str, object] | None:
    """The first document that has this key. An outage is not taken for absence, which would select a fallback."""
    outage = None
    for location in dict.fromkeys(filter(None, locations)):
        answer = await web.get(location, what)
        if answer.status == 200 and key in answer.body:
            return answer.body
        if answer.status >= 500 or answer.status == 429:
            outage = OAuthError(f"{what} is unavailable: {shown(URL(location))} answered HTTP {answer.status}")
    if outage:
        raise outage
    return None
