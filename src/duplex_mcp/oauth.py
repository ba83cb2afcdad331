"""OAuth credentials for `Client(url, auth=...)`."""

from duplex_mcp.client.oauth.client_credentials import ClientCredentials
from duplex_mcp.client.oauth.errors import OAuthError
from duplex_mcp.client.oauth.login import OAuth
from duplex_mcp.client.oauth.storage import FileTokenStorage, MemoryTokenStorage, TokenStorage

__all__ = ["ClientCredentials", "FileTokenStorage", "MemoryTokenStorage", "OAuth", "OAuthError", "TokenStorage"]
