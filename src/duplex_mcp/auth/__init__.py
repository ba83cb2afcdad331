"""Authorization for a server: bearer tokens and their verifiers, and signing in at an identity provider."""

from duplex_mcp.auth.bearer import BearerAuth
from duplex_mcp.auth.groups import Groups
from duplex_mcp.auth.introspection import IntrospectionVerifier
from duplex_mcp.auth.jwt import JWTVerifier
from duplex_mcp.auth.login.login import Login
from duplex_mcp.auth.login.providers import Entra, GitHub, Google, OpenID, ProviderToken, User
from duplex_mcp.auth.named_tokens import NamedTokens

__all__ = [
    "BearerAuth",
    "Entra",
    "GitHub",
    "Google",
    "Groups",
    "IntrospectionVerifier",
    "JWTVerifier",
    "Login",
    "NamedTokens",
    "OpenID",
    "ProviderToken",
    "User",
]
