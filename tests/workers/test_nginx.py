"""The deployment page, run."""

import pytest

from tests.support.redis import RedisServer
from tests.support.wire import text_of
from tests.workers.fleet import HOSTS, WAYS, Fleet, Question
from tests.workers.nginx import PREFIX, nginx, worker_command


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with RedisServer() as redis:
        commands = [worker_command("tests/workers/app.py:server", redis.url)] * 2
        with Fleet(folder, None, commands) as fleet, nginx(folder, fleet) as proxy:
            yield proxy, fleet


@pytest.mark.parametrize(("path", "revision"), WAYS)
async def test_clients_work_under_the_prefix(site, connect, path, revision):
    proxy, fleet = site
    client = await connect(proxy, path, revision)
    assert {text_of(await client.call("where")) for _ in range(4)} == {"A", "B"}

    question, word = await Question(client).begin(), "x" * 2**21  # past nginx's own limit
    assert text_of(await question.answer(word)).split()[1:] == [question.text, word]

    job = await fleet.job().begin(client)
    await client.until("notifications/message")  # while the call runs, so nothing holds it back
    assert await job.finish() in "AB"

    await client.watch("app://notes/proxy")
    await client.call("announce", {"uri": "app://notes/proxy"})
    assert (await client.until("notifications/resources/updated"))[0]["uri"] == "app://notes/proxy"


async def test_requests_pass_a_worker_that_has_stopped(site, connect):
    proxy, (a, _) = site
    client = await connect(proxy, listen=False)
    a.terminate()
    await a.exited()
    assert [text_of(await client.call("where")) for _ in range(4)] == ["B"] * 4


@pytest.mark.parametrize(("host", "option"), [("uvicorn", "--root-path"), ("granian", "--url-path-prefix")])
async def test_other_hosts_take_the_prefix_too(tmp_path, connect, host, option):
    with Fleet(tmp_path, None, [[*HOSTS[host], option, PREFIX]]) as fleet, nginx(tmp_path, fleet) as proxy:
        for way in WAYS:
            assert text_of(await (await connect(proxy, *way)).call("where")) == "A"
