"""`UpstreamLogin`: how the gateway presents itself to an upstream's authorization server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # only a gateway that has logins pays for importing these
    from duplex_mcp.client.oauth.code import CodeClient
    from duplex_mcp.client.oauth.discovery import Options
    from duplex_mcp.client.oauth.storage import TokenStorage

SIGN_IN = "sign_in"
SIGN_OUT = "sign_out"

LOGIN_CHANGED = "gateway-login"
"""The type of the message that tells all workers of a new or ended login."""

REQUEST_TIMEOUT = 15.0


@dataclass(frozen=True, kw_only=True, slots=True)
class UpstreamLogin:
    """The settings for `Proxy(login=...)`, where `True` is not enough.

    Args:
        client_id: An id that you registered for the gateway. Without one, the gateway registers itself.
        client_secret: The secret that goes with `client_id`. A remote upstream needs `issuer` with it.
        issuer: The only authorization server to deal with.
        scopes: Asked for on top of those in the upstream's challenge, in place of all that it advertises.
        gateway_url: The URL at which clients reach the gateway. By default, the `resource` of the server's `auth`.

    The other options are those of `OAuth`.
    """

    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    issuer: str | None = None
    scopes: Sequence[str] = ()
    gateway_url: str | None = None
    client_metadata_url: str | None = None
    authorization_params: Mapping[str, str] | None = None
    resource: str | None = None
    send_resource: bool = True
    assume_pkce: bool = False
    allow_tenant_alias: bool = False
    dpop: bool = False
    _machine_key: str | None = field(default=None, repr=False)
    """What `duplex-mcp gateway` seals these logins with, and nothing else, where its file has no `secret_keys`."""
    _gateway: str = field(default="", repr=False, compare=False)
    """Which `duplex-mcp gateway` this is, among those that may share a backend."""

    def __post_init__(self) -> None:
        from duplex_mcp.client.oauth.discovery import url_option
        from duplex_mcp.client.oauth.storage import MemoryTokenStorage

        if self.gateway_url is not None:
            url = url_option("gateway_url", self.gateway_url)
            if url.query_string or url.fragment or url.user:
                raise ValueError('gateway_url takes a plain URL, like "https://mcp.example.com/mcp"')
        oauth_options(self)
        code_client(self, MemoryTokenStorage())


def oauth_options(login: UpstreamLogin) -> "Options":
    from duplex_mcp.client.oauth.discovery import Options, scope_list

    return Options(
        issuer=login.issuer,
        scopes=scope_list(login.scopes),
        request_timeout=REQUEST_TIMEOUT,
        dpop=login.dpop,
        resource=login.resource,
        send_resource=login.send_resource,
        allow_tenant_alias=login.allow_tenant_alias,
        assume_pkce=login.assume_pkce,
    )


def code_client(login: UpstreamLogin, registrations: "TokenStorage") -> "CodeClient":
    from duplex_mcp.client.oauth.code import CodeClient

    return CodeClient(
        client_id=login.client_id,
        client_secret=login.client_secret,
        client_metadata_url=login.client_metadata_url,
        storage=registrations,
        parameters=dict(login.authorization_params or {}),
    )


def checked_login(login: object, target: object, auth: object, headers: object) -> UpstreamLogin | None:
    """What `Proxy` was given as `login`, once it is known to suit the other options."""
    if login is False:
        return None
    from duplex_mcp.client.oauth.discovery import url_option
    from duplex_mcp.net import is_loopback

    if not isinstance(login := UpstreamLogin() if login is True else login, UpstreamLogin):
        raise TypeError(f"login takes True, False or an UpstreamLogin, not {type(login).__name__}")
    if not isinstance(target, str):
        raise ValueError("login needs an upstream that has a URL")
    url = url_option("An upstream with login", target)
    has_header = isinstance(headers, Mapping) and "authorization" in map(str.lower, headers)
    if auth is not None or has_header or url.user:
        raise ValueError("With login, each user has their own token: give no auth, Authorization header or user name")
    if login.client_secret and not (login.issuer or is_loopback(url.raw_host)):
        raise ValueError("client_secret needs issuer, the authorization server that gave it: no other may be sent it")
    return login
