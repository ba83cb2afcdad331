"""From an MCP server's URL to its authorization server (RFC 9728, RFC 8414), and registering there (RFC 7591)."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import Field
from yarl import URL

from duplex_mcp import net
from duplex_mcp.client.oauth.errors import OAuthError, error_from_response
from duplex_mcp.client.oauth.storage import Document, Registration
from duplex_mcp.net import MAX_REDIRECTS, Zone, is_loopback, look_up, shown
from duplex_mcp_types.matrix import REVISIONS

_TENANT_PLACEHOLDER = "{tenantid}"
_TENANT_ID = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_TENANT_URL = re.compile(r"(?P<origin>https?://[^/]+)/(?P<tenant>[^/]+)(?P<rest>.*)")

MAX_RESPONSE_BYTES = 1024 * 1024

_SCHEME_OR_PARAMETER = re.compile(r'([^\s,="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')

_RESOURCE_METADATA = "The protected-resource metadata"
_SERVER_METADATA = "The authorization server's metadata"

D = TypeVar("D", bound=Document)

_SECRET_METHODS = ("client_secret_basic", "client_secret_post")


def same_issuer(first: str, second: str) -> bool:
    """Whether they are equal but for a last slash. Both spellings have the same metadata URL, and so one owner."""
    return first.removesuffix("/") == second.removesuffix("/")


def _is_tenant_alias(alias: str, issuer: str) -> bool:
    """Whether `alias` has a name such as `common` where `issuer` has a tenant's id or Entra's placeholder for one."""
    named, stated = (_TENANT_URL.fullmatch(url.removesuffix("/")) for url in (alias, issuer))
    if not named or not stated or named.group("origin", "rest") != stated.group("origin", "rest"):
        return False
    is_tenant = stated["tenant"] == _TENANT_PLACEHOLDER or re.fullmatch(_TENANT_ID, stated["tenant"])
    return bool(is_tenant) and not re.fullmatch(_TENANT_ID, named["tenant"])


def matches_issuer(iss: str, stated: str) -> bool:
    """Whether a redirect's `iss` is exactly the metadata's issuer, with a tenant's id for any placeholder."""
    return stated in (iss, re.sub(_TENANT_ID, _TENANT_PLACEHOLDER, iss, count=1))


class IssuerBinding:
    """The one authorization server that may see credentials that the user passed in: the first to accept them."""

    def __init__(self) -> None:
        self.issuer: str | None = None

    def check(self, issuer: str) -> None:
        if self.issuer and not same_issuer(self.issuer, issuer):
            raise OAuthError(
                f"The client_id belongs to {self.issuer!r}, but the server now names {issuer[:200]!r}: "
                "pass credentials for that authorization server, with issuer="
            )


def secure_url(text: str, what: str) -> URL:
    """An HTTPS URL, or an HTTP one on loopback."""
    try:
        url = URL(text)
        is_web = url.scheme in ("http", "https") and bool(url.host)
    except ValueError:
        url, is_web = URL(), False
    if not is_web:
        raise OAuthError(f"{what} is not an http(s) URL with a host")
    if not net.is_secure(url.scheme, url.raw_host):
        raise OAuthError(f"{what} must use HTTPS, as it is not on loopback: {net.shown_origin(url)}")
    return url


@dataclass(frozen=True)
class Answer:
    """An HTTP response that has been read."""

    status: int
    body: dict[str, object] = field(repr=False)
    """Empty unless the response was a JSON object."""
    headers: Mapping[str, str] = field(repr=False)
    """By their names in lower case."""
    location: str | None
    """Where it redirects to, if it does."""


class Web:
    """The HTTP client for one MCP server's metadata, registrations and tokens.

    The server chooses these URLs, so they are guarded against server-side request forgery: a public server may lead
    the client only to public addresses, and a private one not to loopback.
    """

    def __init__(self, server: URL, *, issuer: str | None, timeout: float) -> None:
        self.server = server
        self._named_by_user = {(url.host, url.port) for url in (server, URL(issuer or server))}
        self._is_local = is_loopback(server.raw_host)
        self._issuer = issuer
        self._timeout = timeout

    def check(self, text: str, what: str) -> URL:
        """The parsed URL, after the checks that need no DNS lookup."""
        url = secure_url(text, what)
        if url.user or url.password:
            raise OAuthError(f"{what} holds a user name or password: {shown(url)}")
        if is_loopback(url.raw_host) and not (self._is_local or (url.host, url.port) in self._named_by_user):
            raise OAuthError(f"{what} is on loopback, where a remote server may not send the client: {shown(url)}")
        return url

    def check_may_send_secret(self, issuer: str) -> None:
        """A secret goes only to the `issuer` that its user named, since a remote server could name itself."""
        if not (self._issuer or self._is_local):
            raise OAuthError(
                f"The server names {issuer[:200]!r} as its authorization server. client_secret was not sent there: "
                "name the one that gave you the secret, with issuer="
            )

    async def get(self, text: str, what: str) -> Answer:
        for _ in range(MAX_REDIRECTS + 1):
            url = self.check(text, what)
            answer = await self._request("GET", url, {"MCP-Protocol-Version": REVISIONS[-1]}, None)
            if answer.location is None:
                return answer
            try:
                text = str(url.join(URL(answer.location)))
            except ValueError:
                raise OAuthError(f"{shown(url)} redirects to something that is no URL") from None
        raise OAuthError(f"{what} redirects more than {MAX_REDIRECTS} times: {shown(URL(text))}")

    async def post(self, text: str, what: str, headers_for: Callable[[URL], Mapping[str, str]], body: str) -> Answer:
        """Since the request may hold secrets, follow only a redirect that adds or removes a last slash."""
        url = self.check(text, what)
        answer = await self._request("POST", url, headers_for(url), body.encode())
        path = url.raw_path.removesuffix("/") if url.raw_path.endswith("/") else f"{url.raw_path}/"
        other = url.with_path(path, encoded=True, keep_query=True)
        if answer.status in (307, 308) and answer.location in (str(other), other.raw_path_qs):
            return await self._request("POST", other, headers_for(other), body.encode())
        return answer

    async def _request(self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None) -> Answer:
        named = {"accept": "application/json"} | {name.lower(): value for name, value in headers.items()}
        request, zones = net.Request(method, url, named, body), await self._zones_for(url)
        try:
            response = await net.fetch(request, max_bytes=MAX_RESPONSE_BYTES, timeout=self._timeout, zones=zones)
        except net.RequestError as error:
            raise OAuthError(f"The request to {shown(url)} failed: {error}") from None
        return Answer(response.status, net.json_object(response.body), response.headers, response.location)

    async def _zones_for(self, url: URL) -> set[Zone]:
        if (url.host, url.port) in self._named_by_user:
            return set(Zone)
        if self._is_local:
            return {Zone.PUBLIC, Zone.PRIVATE, Zone.LOOPBACK}
        # The addresses that were connected to count too, or a public server could lie to this one lookup.
        places = await look_up(self.server) | net.current_network().server_zones
        return {Zone.PUBLIC, Zone.PRIVATE} if places == {Zone.PRIVATE} else {Zone.PUBLIC}


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user chose. `OAuth` describes each field."""

    issuer: str | None
    scopes: list[str]
    request_timeout: float
    dpop: bool
    resource: str | None = None
    send_resource: bool = True
    allow_tenant_alias: bool = False
    assume_pkce: bool = False

    def __post_init__(self) -> None:
        if self.issuer is not None:
            url_option("issuer", self.issuer)
        if self.resource is not None and not (self.resource and self.send_resource):
            raise ValueError("resource must not be empty, nor go with send_resource=False")


def scope_list(scopes: Iterable[str]) -> list[str]:
    return scopes.split() if isinstance(scopes, str) else list(scopes)


def url_option(name: str, value: str) -> URL:
    try:
        return secure_url(value, name)
    except OAuthError as error:
        raise ValueError(error.message) from None


@dataclass(frozen=True)
class Challenge:
    """Why a server refused a request, and where its metadata is."""

    error: str | None
    scopes: list[str]
    resource_metadata: str | None


def read_challenge(header: str, *, prefer_dpop: bool) -> Challenge:
    """A parameter that the preferred scheme lacks is taken from the other, or from a header that names no scheme."""
    by_scheme: dict[str, dict[str, str]] = {"": {}, "bearer": {}, "dpop": {}}
    current = by_scheme[""]
    for match in _SCHEME_OR_PARAMETER.finditer(header):
        name, quoted, bare = match.groups()
        if quoted is None and bare is None:
            current = by_scheme.setdefault(name.lower(), {})
        else:
            current.setdefault(name.lower(), bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted))
    other, preferred = ("bearer", "dpop") if prefer_dpop else ("dpop", "bearer")
    parameters = by_scheme[""] | by_scheme[other] | by_scheme[preferred]
    # Some servers put the metadata's URL under a scheme of their own.
    locations = (found.get("resource_metadata") for found in (parameters, *by_scheme.values()))
    return Challenge(parameters.get("error"), parameters.get("scope", "").split(), next(filter(None, locations), None))


class ProtectedResource(Document):
    """An MCP server's metadata (RFC 9728)."""

    resource: str
    authorization_servers: list[str] = Field(default_factory=list)
    scopes_supported: list[str] = Field(default_factory=list)
    dpop_signing_alg_values_supported: list[str] = Field(default_factory=list)
    dpop_bound_access_tokens_required: bool = False


class AuthorizationServer(Document):
    """An authorization server's metadata (RFC 8414)."""

    issuer: str
    token_endpoint: str
    authorization_endpoint: str | None = None
    registration_endpoint: str | None = None
    revocation_endpoint: str | None = None
    scopes_supported: list[str] = Field(default_factory=list)
    grant_types_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] = Field(default_factory=list)
    dpop_signing_alg_values_supported: list[str] = Field(default_factory=list)
    client_id_metadata_document_supported: bool = False
    authorization_response_iss_parameter_supported: bool = False
    cloud_instance_name: object = None
    """Only Microsoft Entra publishes this."""


@dataclass(frozen=True)
class Discovery:
    """What was found out about an MCP server and its authorization server."""

    protected: ProtectedResource
    server: AuthorizationServer
    resource: str
    """The identifier to ask for a token for."""
    issuer: str
    """The identifier that credentials are bound to. It is `server.issuer`, unless a tenant alias was allowed."""


async def discover(web: Web, metadata_url: str | None, options: Options, *, preferred: str | None) -> Discovery:
    """Of the issuers that the MCP server lists, this takes the user's, else the preferred one, else the first."""
    protected = await _find_resource(web, metadata_url, options)
    issuer = _choose_issuer(protected.authorization_servers, options.issuer, preferred)
    if issuer is None:
        # Revision 2025-03-26: the MCP server's origin is the authorization server, and need publish nothing.
        issuer = str(web.server.origin())
        server = await find_server(web, issuer) or _default_endpoints(issuer)
    elif published := await find_server(web, issuer, allow_tenant_alias=options.allow_tenant_alias):
        server = published
    elif options.assume_pkce:
        server = _default_endpoints(issuer)
    else:
        raise OAuthError(
            f"The authorization server {issuer[:200]!r} publishes no metadata. "
            "If it has /authorize and /token, with PKCE, a login works with assume_pkce=True"
        )
    identifier = server.issuer if same_issuer(server.issuer, issuer) else issuer
    return Discovery(protected, server, options.resource or protected.resource, identifier)


async def find_server(web: Web, issuer: str, *, allow_tenant_alias: bool = False) -> AuthorizationServer | None:
    """The issuer's metadata, or None if it publishes none."""
    url = web.check(issuer, "The authorization server")
    origin, path = url.origin(), url.raw_path.rstrip("/")
    locations = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    server = await _first_document(web, AuthorizationServer, _SERVER_METADATA, "issuer", locations)
    if server is None:
        return None
    if not same_issuer(server.issuer, issuer):
        mismatch = f"{_SERVER_METADATA} names the issuer {server.issuer[:200]!r}, not {issuer[:200]!r}"
        if not _is_tenant_alias(issuer, server.issuer):
            raise OAuthError(mismatch)
        if not allow_tenant_alias:
            raise OAuthError(f"{mismatch}. For a tenant alias at Microsoft Entra, pass allow_tenant_alias=True")
    web.check(server.token_endpoint, "The token endpoint")
    return server


async def _find_resource(web: Web, metadata_url: str | None, options: Options) -> ProtectedResource:
    origin, path = str(web.server.origin()), web.server.raw_path.rstrip("/")
    well_known = f"{origin}/.well-known/oauth-protected-resource"
    locations = [
        _usable_location(web.server, metadata_url),
        well_known + path,
        well_known + web.server.raw_path_qs if path else None,  # as given, with any last slash and query
        well_known,
    ]
    protected = await _first_document(web, ProtectedResource, _RESOURCE_METADATA, "resource", locations)
    if protected is None:
        return ProtectedResource(resource=origin + path)
    if protected.resource != options.resource and not _covers(protected.resource, web.server):
        raise OAuthError(
            f"{_RESOURCE_METADATA} is for {protected.resource[:200]!r}, not for {shown(web.server)}. "
            "If you know that to be this server's identifier, pass it as resource="
        )
    if protected.dpop_bound_access_tokens_required and not options.dpop:
        raise OAuthError(f"{shown(web.server)} takes only DPoP tokens: pass dpop=True")
    return protected


def _usable_location(server: URL, metadata_url: str | None) -> str | None:
    """A server behind a TLS proxy often names an http:// URL. That is skipped, which leaves the well-known ones."""
    try:
        return str(secure_url(str(server.join(URL(metadata_url))), _RESOURCE_METADATA)) if metadata_url else None
    except (OAuthError, ValueError):
        return None


def _covers(identifier: str, server: URL) -> bool:
    """Whether the identifier is the server's URL, or a parent path of it."""
    try:
        resource = URL(identifier)
        same_origin = (resource.scheme, resource.host, resource.port) == (server.scheme, server.host, server.port)
    except ValueError:
        return False
    is_parent = f"{server.raw_path}/".startswith(f"{resource.raw_path.rstrip('/')}/")
    return same_origin and is_parent and not resource.fragment


def _choose_issuer(listed: list[str], required: str | None, preferred: str | None) -> str | None:
    wanted = required or preferred
    if wanted and any(same_issuer(wanted, issuer) for issuer in listed):
        return wanted
    if required and listed:
        raise OAuthError(f"The credentials are for the issuer {required!r}, but the server names {listed!r:.300}")
    return listed[0] if listed else required


def _default_endpoints(issuer: str) -> AuthorizationServer:
    origin = URL(issuer).origin()
    return AuthorizationServer(
        issuer=issuer,
        authorization_endpoint=f"{origin}/authorize",
        token_endpoint=f"{origin}/token",
        code_challenge_methods_supported=["S256"],
        registration_endpoint=f"{origin}/register",
    )


async def _first_document(web: Web, model: type[D], what: str, key: str, locations: Iterable[str | None]) -> D | None:
    """The first valid document that has this key.

    An outage or an invalid document is an error if no other is found. Taken for absence, it would select a fallback.
    """
    failures = []
    for location in dict.fromkeys(filter(None, locations)):
        answer = await web.get(location, what)
        if answer.status == 200 and key in answer.body:
            try:
                return model.read(answer.body, what)
            except OAuthError as error:
                failures.append(error)
        elif answer.status >= 500 or answer.status == 429:
            failures.append(OAuthError(f"{what} is unavailable: {shown(URL(location))} answered HTTP {answer.status}"))
    if failures:
        raise failures[0]
    return None


def secret_method(server: AuthorizationServer) -> str:
    """How to present a client secret. Basic is the default of RFC 8414."""
    supported = server.token_endpoint_auth_methods_supported
    return next((method for method in _SECRET_METHODS if method in supported), _SECRET_METHODS[0])


async def register(web: Web, server: AuthorizationServer, *, name: str, redirect_uri: str, scope: str) -> Registration:
    unsupported = OAuthError(f"{server.issuer[:200]!r} does not register clients: register there, and pass client_id")
    endpoint = server.registration_endpoint or _unlisted_endpoint(web.server, server)
    if not endpoint:
        raise unsupported
    supported = server.token_endpoint_auth_methods_supported
    method = "none" if "none" in supported or not supported else secret_method(server)
    may_refresh = server.grant_types_supported is None or "refresh_token" in server.grant_types_supported
    request = {
        "client_name": name,
        "application_type": "native" if is_loopback(URL(redirect_uri).raw_host) else "web",
        "redirect_uris": [redirect_uri],
        "response_types": ["code"],
        "grant_types": ["authorization_code", "refresh_token"] if may_refresh else ["authorization_code"],
        "token_endpoint_auth_method": method,
    }
    if scope:
        request["scope"] = scope
    headers = {"Content-Type": "application/json"}
    answer = await web.post(endpoint, "The registration endpoint", lambda url: headers, json.dumps(request))
    if answer.status not in (200, 201):
        if not server.registration_endpoint:
            raise unsupported
        summary = f"{server.issuer[:200]!r} refused to register the client (HTTP {answer.status})"
        raise error_from_response(summary, answer.body)
    if answer.body.get("client_secret") and not (supported and method == "none"):
        method = secret_method(server)
    assigned = answer.body.get("token_endpoint_auth_method")
    if assigned in _SECRET_METHODS and supported and assigned not in supported and secret_method(server) in supported:
        assigned = secret_method(server)  # The server echoed a default that its own token endpoint does not take.
    ours = {"version": 1, "redirect_uri": redirect_uri, "token_endpoint_auth_method": assigned or method}
    return Registration.read(answer.body | ours, "The answer to the registration")


def _unlisted_endpoint(mcp_server: URL, server: AuthorizationServer) -> str | None:
    """An MCP server that is its own authorization server may have the /register of revision 2025-03-26."""
    origin = mcp_server.origin()
    return f"{origin}/register" if URL(server.issuer).origin() == origin else None
