"""The proxy that the environment names."""

import urllib.request

from yarl import URL

from duplex_mcp.client.oauth.addresses import is_loopback


def proxy_for(url: URL) -> str | None:
    """In place of aiohttp's `trust_env`, which looks it up in a thread for every request."""
    if is_loopback(url) or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)
