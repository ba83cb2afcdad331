"""SIGTERM, under each host and on both backends."""

import asyncio
import json
import socket
from contextlib import closing

import pytest

from tests.support.wire import STATELESS, text_of
from tests.workers.fleet import HOSTS, WAYS, Fleet, Question, status_of, until_status

CALL_LOST = -31005
GRACE = 2


async def stop_reading(worker, client, job):
    """A connection that calls for much, and takes none of it."""
    message = client.message("tools/call", job.params("flood"))
    body = json.dumps(message)
    headers = {**client.headers_for(message), "Host": "127.0.0.1", "Content-Length": len(body)}
    lines = ["POST /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", body]
    connection = socket.create_connection(("127.0.0.1", worker.port))
    connection.sendall("\r\n".join(lines).encode())
    await job.reached("done")
    return closing(connection)


@pytest.mark.parametrize(
    ("host", "backend"),
    [(host, backend) for host in ("run", "uvicorn", "granian") for backend in ("memory", "redis")]
    + [("uvicorn-router", "redis"), ("granian-router", "memory")],
)
async def test_sigterm_drains_and_exits(request, tmp_path, connect, host, backend):
    url = request.getfixturevalue("redis_server").url if backend == "redis" else None
    with Fleet(tmp_path, url, [HOSTS[host]], shutdown_grace=GRACE) as fleet:
        [worker] = fleet
        clients = [await connect(worker, *way) for way in WAYS]
        listening = await clients[0].watch()
        questions = [await Question(client).begin() for client in clients]
        finishing = [await fleet.job().begin(client) for client in clients]
        endless = [await fleet.job().begin(client) for client in clients]
        with await stop_reading(worker, await connect(worker, listen=False), fleet.job()):
            worker.terminate()
            await until_status(clients[0], 503)
            assert [await status_of(client) for client in clients] == [503] * 3
            for question in questions:
                assert text_of(await question.answer()) == f"A {question.text} yes"
            assert [await job.finish() for job in finishing] == ["A"] * 3
            for job in endless:
                assert (await job.outcome())["error"]["code"] == CALL_LOST
                assert await job.reached("cancelled")
            assert "result" in await listening
            await asyncio.wait_for(clients[2].reading, 10)  # a clean end, not a cut
            await worker.exited()
    assert "Traceback" not in worker.log
    assert (tmp_path / "A.lifespan").exists()
    assert (tmp_path / "A.hook").exists() or host == "run"


async def test_a_client_that_stops_reading_is_cut_off_without_a_shutdown(tmp_path, connect):
    with Fleet(tmp_path, None, [HOSTS["uvicorn"]], write_timeout=0.4) as fleet:
        [worker] = fleet
        with await stop_reading(worker, await connect(worker, revision=STATELESS), fleet.job()) as connection:
            connection.setblocking(False)
            with pytest.raises(ConnectionError):
                async with asyncio.timeout(20):
                    while True:
                        await asyncio.sleep(0.1)
                        connection.send(b"\r\n")
        assert "stopped reading" in worker.log
