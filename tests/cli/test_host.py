"""Under `run`, no connection is held for ever, and a worker serves or exits."""

import asyncio
import json
import os
import re
import resource
import signal
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from duplex_mcp import Client, MCPError
from tests.cli.running import SERVERS, read_until, running
from tests.support.needs import ROOT
from tests.support.serving import CLI, process_serving

PATIENCE = 30
HALF = b"POST /mcp HTTP/1.1\r\nHost: here\r\n"
NOT_FOUND = b"GET /nothing HTTP/1.1\r\nHost: here\r\n\r\n"


@contextmanager
def fragile(name=":server"):
    with running(f"{SERVERS / 'fragile.py'}{name}") as process:
        yield process


@pytest.fixture(scope="module")
def shared():
    with fragile() as process:
        yield process


def connect(process, first=b""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(process.url).port), PATIENCE)
    with suppress(ConnectionError):
        connection.sendall(first)
    return connection


def read_to_the_end(connection):
    received = b""
    with connection, suppress(ConnectionError):
        while data := connection.recv(65536):
            received += data
    return received


def test_a_connection_that_stops_sending_is_closed(shared):
    unread_body = b"POST /nothing HTTP/1.1\r\nHost: here\r\nContent-Length: 9\r\n\r\n"
    silent, half, second, blank, body = [
        connect(shared, first) for first in (b"", HALF, NOT_FOUND + HALF, NOT_FOUND, unread_body)
    ]
    for connection in (blank, body):
        assert b"404" in connection.recv(65536)
        connection.sendall(b"\r\n")
    assert read_to_the_end(silent) == b""
    for connection in (half, second):
        status, _, error = read_to_the_end(connection).rpartition(b"\r\n\r\n")
        assert b"408 Request Timeout" in status
        assert json.loads(error)["error"]["data"] == {"limit": "read_timeout"}
    for connection in (blank, body):
        assert b"HTTP/1.1" not in read_to_the_end(connection)


def test_headers_that_trickle_in_get_no_more_time(shared):
    with connect(shared, HALF + b"Cookie: ") as connection:
        connection.settimeout(0.05)
        with pytest.raises(ConnectionError):
            for _ in range(PATIENCE * 20):
                connection.sendall(b"x")
                with suppress(TimeoutError):
                    connection.recv(65536)


@pytest.mark.parametrize(
    "request_",
    [
        HALF + b"Cookie: " + b"x" * 2**20,
        HALF + b"Cookie: " + b"x" * 140_000 + b"\r\n\r\n",
        HALF + b"a:\r\n" * 2000 + b"\r\n",
        b"GET /" + b"x" * 140_000,
    ],
    ids=["unfinished", "long", "many", "path"],
)
def test_headers_are_bounded(shared, request_):
    answer = read_to_the_end(connect(shared, request_))
    assert answer.startswith(b"HTTP/1.1 431")
    assert b"header_bytes (131072)" in answer


def test_trailers_are_bounded(shared):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nCookie: "
    assert read_to_the_end(connect(shared, HALF + chunked + b"x" * 2**20)) == b""
    read_until(shared.stderr, "header_bytes")


def test_pipelining_works_up_to_its_limit(shared):
    last = NOT_FOUND.replace(b"here", b"here\r\nConnection: close")
    assert read_to_the_end(connect(shared, NOT_FOUND * 50 + last)).count(b"HTTP/1.1 404") == 51
    assert read_to_the_end(connect(shared, NOT_FOUND * 500 + last)).count(b"HTTP/1.1 404") < 500
    read_until(shared.stderr, "pipelined_requests")


def test_a_head_with_no_body_after_it_is_sent(shared):
    for request, status in (
        (NOT_FOUND.replace(b"GET", b"HEAD"), b"404"),
        (HALF + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n", b"100"),
    ):
        with connect(shared, request) as connection:
            assert connection.recv(65536).split()[1] == status


async def test_a_tool_has_its_request_and_a_malformed_host_is_refused(shared):
    async with Client(shared.url) as client:
        assert (await client.call_tool("where")).content[0].text == f"{shared.url} in Litestar"
    refused = read_to_the_end(connect(shared, HALF.replace(b"here", b"here/x?") + b"Connection: close\r\n\r\n"))
    assert b"Invalid host header" in refused


async def test_large_headers_a_large_body_and_a_long_call_pass(shared):
    async with Client(shared.url, headers={"Cookie": "x" * 100_000}) as client:
        result = await client.call_tool("nap", {"seconds": 2.5, "text": "x" * 2**20})
    assert result.structured_content == {"result": 2**20}


async def test_an_exit_in_a_child_task_costs_only_its_call(shared):
    async with Client(shared.url, revision="2025-11-25") as client:
        await client.call_tool("exit_in_the_background")
        read_until(shared.stderr, "SystemExit(2)")
        assert not (await client.call_tool("nap")).is_error


async def test_terminating_a_forked_child_ends_only_the_child():
    with running(ROOT / "tests" / "server" / "noisy.py") as process:
        async with Client(process.url) as client:
            assert (await client.call_tool("fork")).structured_content == {"result": -signal.SIGTERM}
            assert not (await client.call_tool("linger")).is_error


async def test_a_worker_whose_lifespan_has_died_exits():
    with fragile() as process:
        with suppress(MCPError):
            async with Client(process.url) as client:
                await client.call_tool("break_the_lifespan")
        assert "this process exits" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1


async def test_sigterm_ends_a_worker_whose_event_loop_is_blocked():
    with fragile() as process:
        async with Client(process.url) as client:
            await client.call_tool("block_soon")
        read_until(process.stderr, "blocking")
        process.terminate()
        assert "in block" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux sets another process's limits")
async def test_sigterm_works_with_no_descriptor_free():
    with fragile(":patient") as process, ExitStack() as stack:
        async with Client(process.url):
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (64, 64))
        *_, last = [stack.enter_context(connect(process)) for _ in range(80)]
        assert read_to_the_end(last) == b""  # there was no room for it
        assert len(os.listdir(f"/proc/{process.pid}/fd")) >= 63
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux sets another process's limits")
async def test_calls_share_the_threads_that_the_system_allows():
    stack = 256 << 20
    command = ["prlimit", f"--stack={stack}", *CLI, "run", f"{SERVERS / 'fragile.py'}:patient", "--port", "{port}"]
    with process_serving(*command) as process:
        async with Client(process.url + "/mcp") as client:
            reserved = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10

            def allow_threads(count):
                limit = reserved + count * stack + stack // 2
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))

            allow_threads(0)
            with pytest.raises(MCPError, match="no more threads"):
                await client.call_tool("nap_in_a_thread")
            allow_threads(2)
            results = await asyncio.gather(*(client.call_tool("nap_in_a_thread") for _ in range(10)))
    assert not any(result.is_error for result in results)
    assert len({result.content[0].text for result in results}) <= 2
