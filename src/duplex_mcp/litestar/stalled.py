"""Cutting off a client that has stopped reading, for which ASGI has no message.

uvicorn and granian close such a connection only once their buffer is written, and until then do not shut down.
"""

import asyncio
import os
import select
import socket
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

LOOKS = 8  # at a connection that took nothing, before it is cut
LOOK_INTERVAL = 0.25
_BYTES_ACKED = slice(120, 128)  # in Linux's struct tcp_info


def abort_connection(receive: object) -> None:
    """uvicorn's `receive` is a method of the request, which has the transport. Under other hosts nothing happens."""
    if transport := getattr(getattr(receive, "__self__", None), "transport", None):
        transport.abort()


def listening_addresses() -> set[object]:
    addresses = set()
    for one in _sockets():
        with suppress(OSError):
            if one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                addresses.add(_address(one))
    return addresses


async def cut_stalled_connections(addresses: set[object]) -> None:
    """For ever: shut down the connections to these addresses that are full and make no progress, under any host."""
    stuck: Counter[tuple[int, bytes]] = Counter()
    while True:
        await asyncio.sleep(LOOK_INTERVAL)
        before, stuck = stuck, Counter()
        for one in _sockets():
            with suppress(OSError):
                if _address(one) in addresses and _is_full(one):
                    state = (os.fstat(one.fileno()).st_ino, _progress(one))
                    stuck[state] = before[state] + 1
                    if stuck[state] >= LOOKS:
                        one.shutdown(socket.SHUT_RDWR)


def _sockets() -> Iterator[socket.socket]:
    """A copy of each socket of this process, which is closed when the next is asked for."""
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):  # it has been closed since
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue  # closing a copy of a file would release this process's locks on it, such as SQLite's
            descriptor = os.dup(int(name))
            try:
                one = socket.socket(fileno=descriptor)
            except OSError:
                os.close(descriptor)
                raise
            with one:
                yield one


def _address(one: socket.socket) -> object:
    address = one.getsockname()
    return address[1] if isinstance(address, tuple) else address


def _is_full(one: socket.socket) -> bool:
    one.getpeername()  # raises for a listener, which others may share
    poll = select.poll()
    poll.register(one, select.POLLOUT)
    return not poll.poll(0)


def _progress(one: socket.socket) -> bytes:
    """Tells a slow client from one that has stopped, where the system can."""
    if sys.platform == "linux" and one.family != socket.AF_UNIX:
        return one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)[_BYTES_ACKED]
    return b""
