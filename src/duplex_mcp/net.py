"""All outbound HTTP: proxies, TLS, loopback, redirects and bounded bodies.

aiohttp, yarl and urllib.request are slow to import, and a server may never send a request, so they are imported late.
"""

from __future__ import annotations

import asyncio
import codecs
import errno
import functools
import ipaddress
import json
import os
import re
import socket
from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import aclosing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from email.message import Message
from enum import Enum
from http import HTTPStatus
from ssl import SSLContext, create_default_context
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import aiohttp
    from yarl import URL

T = TypeVar("T")

MAX_CONNECTIONS = 100
MAX_HEADER_BYTES = 100 * 1024
MAX_REDIRECTS = 5
REDIRECT_STATUSES = (301, 302, 303, 307, 308)

_NOT_CHARSETS = ("punycode", "idna")  # Python's codecs for host names, which take quadratic time
_MAX_CONTENT_TYPE = 1000  # characters that are read; `email` takes quadratic time to parse a long header
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_NAMES_IN_HOSTS_FILES = ("localhost.localdomain", "ip6-localhost", "ip6-loopback")
_STATUS_PHRASES = {status.value: status.phrase for status in HTTPStatus}


# Addresses


class Zone(Enum):
    """The kind of network that an IP address belongs to."""

    PUBLIC = "public"
    PRIVATE = "private"
    LOOPBACK = "loopback"
    SPECIAL = "link-local or reserved"


def is_loopback(host: str | None) -> bool:
    """Whether a URL's host is `localhost`, a name under it, or a loopback address, in any spelling."""
    name = (host or "").lower().removesuffix(".")
    address = _address_of(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def zone_of(host: str) -> Zone | None:
    """The zone of an IP address. None for a name."""
    if (address := _address_of(host)) is None:
        return None
    if address in _NAT64:
        address = ipaddress.IPv4Address(address.packed[-4:])
    if address.is_loopback:
        return Zone.LOOPBACK
    if address.is_link_local or address.is_unspecified or address.is_multicast or address.is_reserved:
        return Zone.SPECIAL
    return Zone.PUBLIC if address.is_global else Zone.PRIVATE


def _address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError, OSError):
        if ":" in host:
            address = ipaddress.IPv6Address(host)
            return address.ipv4_mapped or address
        if re.fullmatch("[0-9a-fx.]+", host):  # resolvers and browsers also read 127.1, 0x7f.1 and 2130706433
            return ipaddress.IPv4Address(socket.inet_aton(host))
    return None


def _is_this_machine(host: str | None) -> bool:
    """Also true of hosts that are not to be trusted as loopback, but that a proxy would take for its own machine."""
    address = _address_of(host or "")
    return is_loopback(host) or host in _NAMES_IN_HOSTS_FILES or bool(address and address.is_unspecified)


async def look_up(url: URL) -> set[Zone | None]:
    """The zones of a host's addresses. Empty if it has none here, as may happen behind a proxy."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    return {zone_of(str(address[0])) for *_, address in found}


# URLs


def is_secure(scheme: str, host: str | None) -> bool:
    """Whether secrets may be sent there: by HTTPS, or by HTTP on loopback."""
    return bool(host) and (scheme == "https" or (scheme == "http" and is_loopback(host)))


def same_origin(one: URL, other: URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def shown(url: URL) -> str:
    """The URL for a message, without the parts that may hold a secret."""
    return str(url.with_user(None).with_query(None).with_fragment(None))[:200] if url.absolute else url.scheme


def shown_origin(url: URL) -> str:
    """For a URL that a user has configured. Some servers have their secret in the path."""
    return shown(url.with_path("")) if url.absolute else url.scheme


# TLS and proxies


def trusting(ca_file: str | os.PathLike[str]) -> SSLContext:
    """A context that trusts this file and the system's authorities, since a login may be at a public provider."""
    context = create_default_context()
    context.load_verify_locations(os.path.expanduser(ca_file))
    return context


_default_context = functools.cache(create_default_context)


class Network:
    """The TLS and proxy settings that the options `ssl` and `proxy` chose."""

    def __init__(self, ssl: SSLContext | str | os.PathLike[str] | None = None, proxy: str | None = None) -> None:
        try:
            self._ssl = trusting(ssl) if isinstance(ssl, str | os.PathLike) else ssl
        except OSError as error:
            raise ValueError(f"ssl: cannot read PEM certificates from {ssl}: {error}") from None
        self._proxy = proxy
        self.server_zones: set[Zone | None] = set()
        """For a client: the zones of the addresses at which it has tried to reach its server directly."""

    def tls_context(self) -> SSLContext:
        """For a connection that is not aiohttp's."""
        return self._ssl or _default_context()

    def proxy_for(self, url: URL) -> str | None:
        """The proxy to use, if any. This machine is reached directly, unless `proxy` names one that runs on it."""
        from urllib.parse import urlsplit
        from urllib.request import getproxies, proxy_bypass

        if _is_this_machine(url.raw_host):
            return self._proxy if self._proxy and is_loopback(urlsplit(self._proxy).hostname) else None
        if self._proxy:
            return self._proxy
        proxy = getproxies().get(url.scheme)
        if not proxy or proxy_bypass(f"{url.raw_host}:{url.port}"):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def session(self, connector: Mapping[str, Any], **options: Any) -> aiohttp.ClientSession:
        """The one place that makes a session. Give it, or each of its requests, the proxy from `proxy_for`."""
        import aiohttp

        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._ssl or True, **connector),
            trust_env=False,  # with it, aiohttp reads .netrc, and sends requests for loopback to a proxy
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            **options,
        )

    async def apply_to(self, work: Awaitable[T]) -> T:
        """Await work whose calls of `fetch` are to use these settings, such as a method of a client's `Auth`."""
        token = _current.set(self)
        try:
            return await work
        finally:
            _current.reset(token)


_current: ContextVar[Network] = ContextVar("network")


def current_network() -> Network:
    return _current.get(None) or Network()


# Requests whose responses are read whole


class RequestError(Exception):
    """A request got no usable response. The message holds no credential."""


class ResponseTooLargeError(RequestError):
    """A response's body passed the limit on its size."""


@dataclass
class Request:
    """An HTTP request. The names of its headers are in lower case."""

    method: str
    url: URL = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    body: bytes | None = field(default=None, repr=False)
    client: tuple[str, int] | None = None  # the MCP caller's address, for an application in this process
    reserve: Callable[[int], None] | None = field(default=None, repr=False)
    """Called with the size of each chunk that comes over the network. Raises RequestError if there is no room."""


@dataclass
class Response:
    """An HTTP response. The names of its headers are in lower case."""

    status: int = 500
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    body: bytearray = field(default_factory=bytearray, repr=False)

    @property
    def status_line(self) -> str:
        return f"{self.status} {_STATUS_PHRASES.get(self.status, '')}".strip()

    @property
    def media_type(self) -> str:
        return bare_media_type(self.headers.get("content-type", ""))

    @property
    def charset(self) -> str:
        """The declared charset, or UTF-8 if there is none that Python knows."""
        message = Message()
        message["content-type"] = self.headers.get("content-type", "")[:_MAX_CONTENT_TYPE]
        with suppress(LookupError, ValueError):
            charset = codecs.lookup(message.get_content_charset("utf-8")).name
            b"\0\0\0\0".decode(charset, errors="replace")  # raises for a codec that gives no text, such as zlib
            if charset not in _NOT_CHARSETS:
                return charset
        return "utf-8"

    @property
    def error_text(self) -> str:
        """The body for an error message, in which a byte that cannot be decoded does no harm."""
        return self.body.decode(self.charset, errors="replace")

    @property
    def location(self) -> str | None:
        """Where it redirects to, if it does."""
        return self.headers.get("location") if self.status in REDIRECT_STATUSES else None

    def add_header(self, name: str, value: str) -> None:
        """The lines of a repeated header are joined with commas, unless it can have only one value."""
        name = name.lower()
        is_repeated = name in self.headers and name not in ("content-type", "location", "retry-after", "dpop-nonce")
        self.headers[name] = f"{self.headers[name]}, {value}" if is_repeated else value

    def append(self, chunk: bytes, size_limit: int) -> None:
        self.body += chunk
        if len(self.body) > size_limit:
            raise ResponseTooLargeError(f"the response is larger than {size_limit} bytes")


def bare_media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def json_object(body: bytes | bytearray) -> dict[str, Any]:
    """The body, if it is a JSON object, and otherwise an empty one."""
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body), dict):
            return document
    return {}


class Pool:
    """A pool of connections. It follows no redirect, and keeps no cookies, as it may serve many callers."""

    def __init__(self, network: Network, *, socket_factory: aiohttp.SocketFactoryType | None = None) -> None:
        self._network = network
        self._socket_factory = socket_factory
        self._session: aiohttp.ClientSession | None = None

    async def send(self, request: Request, size_limit: int) -> Response:
        import aiohttp

        self._session = self._session or self._network.session(
            {"limit": MAX_CONNECTIONS, "socket_factory": self._socket_factory},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=["content-type"],
        )
        try:
            async with self._session.request(
                request.method,
                request.url,
                headers=request.headers,
                data=request.body,
                allow_redirects=False,
                proxy=self._network.proxy_for(request.url),
            ) as reply:
                response = Response(reply.status)
                for name, value in reply.headers.items():
                    response.add_header(name, value)
                async for chunk in reply.content.iter_any():
                    response.append(chunk, size_limit)
                    if request.reserve:
                        request.reserve(len(chunk))
                return response
        except aiohttp.ClientConnectorError as error:
            reason = "connection refused" if isinstance(error.os_error, ConnectionRefusedError) else str(error.os_error)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            reason = f"the connection failed ({type(error).__name__})"  # its message may hold the URL's query
        # Raised outside `except`: aiohttp's error would be chained to it, and that holds the request's headers.
        raise RequestError(reason)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


async def fetch(request: Request, *, max_bytes: int, timeout: float, zones: Set[Zone] = frozenset(Zone)) -> Response:
    """Send one request on a connection of its own, to an address in one of `zones`. Raises RequestError."""
    network = current_network()
    if is_loopback(request.url.raw_host):  # it may carry secrets without TLS, whatever a resolver makes of the name
        zones = zones & {Zone.LOOPBACK}

    def checked_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        """Checking at the moment of connecting defeats DNS rebinding."""
        _require(zone_of(str(address[4][0])), zones)
        return socket.socket(*address[:3])

    is_direct = network.proxy_for(request.url) is None
    try:
        async with (
            asyncio.timeout(timeout),
            aclosing(Pool(network, socket_factory=checked_socket if is_direct else None)) as pool,
        ):
            if not is_direct and zones != set(Zone):
                for zone in await look_up(request.url):
                    _require(zone, zones)
            return await pool.send(request, max_bytes)
    except TimeoutError:
        reason = f"no answer in {timeout:g} s"
    except PermissionError as error:
        reason = str(error)
    raise RequestError(reason)


def _require(zone: Zone | None, allowed: Set[Zone]) -> None:
    if (zone := zone or Zone.SPECIAL) not in allowed:
        raise PermissionError(errno.EACCES, f"this server may not send the client to a {zone.value} address")
