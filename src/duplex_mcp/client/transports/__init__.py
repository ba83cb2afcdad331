"""The ways to reach a server. The HTTP ones import aiohttp, so they are imported only for a URL."""
