"""Questions, logs, state and credentials stay with their callers."""

import asyncio
import sys

import pytest

from duplex_mcp import MCPError, Principal, Server
from duplex_mcp.auth import BearerAuth
from duplex_mcp.client import Change
from duplex_mcp.gateway import Proxy
from tests.gateway.gateways import BARE, DESK, SESSION, STATELESS, UPSTREAMS, gateway, text
from tests.gateway.upstreams import desk
from tests.support import needs

ANN, BOB = Principal("ann", scopes=frozenset({"desk"})), Principal("bob")


async def test_six_callers_of_a_shared_pool_asked_at_once_by_one_old_server(connect):
    server = gateway([sys.executable, UPSTREAMS / "mcp1_peer.py"], env=needs.mcp1(), stateful=False)
    all_asked = asyncio.Barrier(6)

    async def one(who, era):
        heard = []

        async def answer(request):
            heard.append(request.message)
            await all_asked.wait()
            return {"name": who.upper()}

        client = await connect(server, era, on_elicit=answer, on_log=lambda log: heard.append(log.data))
        assert await text(client, "ask", {"who": who}) == f"{who}:{who.upper()}"
        assert heard == [f"before {who}", f"For {who}?", f"after {who}"]

    await connect(server, SESSION)
    await asyncio.gather(*map(one, "abcdef", [SESSION, STATELESS] * 3))


@pytest.mark.parametrize("upstream_era", [SESSION, STATELESS])
@pytest.mark.parametrize("over_http", [True, False])
@pytest.mark.parametrize("sharing", [{"principal": ANN}, {}], ids=["one user", "a pool of two"])
async def test_clients_that_share_connections_get_their_own(connect, serve, upstream_era, over_http, sharing):
    upstream = desk.create()
    options = {} if sharing else {"stateful": False, "max_connections": 2 + over_http}
    server = gateway(await serve(upstream) if over_http else upstream, revision=upstream_era, **options)

    async def one(client, who, heard):
        for _ in range(3):
            assert await text(client, "ask", {"who": who}) == f"{who}:For {who}?"
            await client.call_tool("work", {"who": who})
        assert heard == [{"for": who}] * 3

    runs = []
    for who, era in zip("abcdef", [SESSION, STATELESS] * 3, strict=True):
        heard = []
        callbacks = {"on_elicit": lambda request, who=who: {"name": f"For {who}?"}}
        callbacks["on_log"] = lambda log, heard=heard: heard.append(log.data)
        runs.append(one(await connect(server, era, **callbacks, **sharing), who, heard))
    await asyncio.gather(*runs)


async def test_the_calls_of_one_session_run_together(connect):
    both_asked = asyncio.Barrier(2)

    async def answer(request):
        await both_asked.wait()
        return {}

    client = await connect(gateway(BARE), SESSION, on_elicit=answer)
    assert await asyncio.gather(*(text(client, "ask", {"who": who}) for who in "ab")) == ["accept"] * 2


async def waiting_call(client, **options):
    """A running call. A question of the session's next call goes on its stream, since the server names neither."""
    started = asyncio.Event()
    call = asyncio.create_task(text(client, "wait", on_progress=lambda _: started.set(), **options))
    await started.wait()
    return call


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_question_is_not_lost_when_another_call_of_its_session_ends(connect, stack, redis_server, workers):
    network = redis_server.over_slow_network(lambda command: 0.1 if b"elicitation/create" in command else 0)
    url = await stack.enter_async_context(network)
    client = await connect([gateway(BARE, backend=url) for _ in range(workers)], SESSION, on_elicit=lambda request: {})
    for _ in range(workers):
        await client.ping()  # each worker gets its turn to take the first call
        other = await waiting_call(client)
        assert await text(client, "ask", {"who": "me", "ends_waits": True}) == "accept"
        assert await other == "waited"


@pytest.mark.parametrize("revision", ["2025-06-18", SESSION])
@pytest.mark.parametrize("options", [{}, {"principal": ANN}], ids=["HTTP", "in memory"])
async def test_a_question_is_not_taken_for_that_of_another_call_of_its_session(connect, revision, options):
    async def answer(request):
        other.cancel()
        await asyncio.wait([other])
        return {}

    client = await connect(gateway(BARE), revision, on_elicit=answer, **options)
    other = await waiting_call(client, on_elicit=lambda request: {"action": "decline"})
    assert await text(client, "ask", {"who": "me"}, timeout=10) == "accept"


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_question_comes_again_if_the_call_that_carried_it_is_cancelled(connect, stack, redis_server, workers):
    def seconds_for(command):
        if b"elicitation/create" not in command or other is None or other.done():
            return 0
        other.get_loop().call_soon_threadsafe(other.cancel)  # its client stops reading before the question arrives
        return 0.1

    other, asked = None, []
    url = await stack.enter_async_context(redis_server.over_slow_network(seconds_for))
    servers = [gateway(BARE, backend=url) for _ in range(workers)]
    client = await connect(servers, SESSION, on_elicit=lambda request: asked.append(request.message) or {})
    other = await waiting_call(client)
    assert await text(client, "ask", {"who": "me"}, timeout=10) == "accept"
    assert asked == ["me"]


async def test_a_question_on_a_sessions_only_stream_is_asked_once_though_its_carrier_is_cancelled(connect):
    async def answer(request):
        asked.append(request.message)
        other.cancel()
        await asyncio.sleep(1.5)  # a user who takes longer than a question may take to arrive
        return {}

    asked = []
    client = await connect(gateway(BARE), SESSION, on_elicit=answer, principal=ANN)
    other = await waiting_call(client)
    assert await text(client, "ask", {"who": "me"}, timeout=10) == "accept"
    assert asked == ["me"]


async def test_a_log_passes_two_gateways_while_its_session_has_another_call(connect, serve):
    inner = await serve(gateway(BARE))
    outer, logs = gateway(inner), asyncio.Queue()
    idle = await connect(outer, SESSION, user="ann")
    await text(idle, "count")
    client = await connect(outer, SESSION, user="ann", on_log=logs.put_nowait)
    other = await waiting_call(client)
    await text(client, "log")
    assert (await asyncio.wait_for(logs.get(), 10)).data == "logged"
    other.cancel()


async def test_a_question_that_came_with_another_call_gives_up_its_turn(connect):
    async def answer(request):
        counted.append(await text(second, "count", timeout=10))
        return {}

    server, counted = gateway(BARE), []
    first = await connect(server, SESSION, user="ann", on_elicit=answer)
    second = await connect(server, SESSION, user="ann")
    other = await waiting_call(first)
    assert await text(first, "ask", {"who": "me", "ends_waits": True}) == "accept"
    assert (await other, counted) == ("waited", ["1"])


async def test_a_cancelled_calls_late_question_reaches_no_stranger(connect):
    server, started, asked = gateway(BARE, stateful=False), asyncio.Event(), []
    first = await connect(server, STATELESS, on_elicit=lambda request: {})
    hanging = asyncio.create_task(first.call_tool("hang", on_progress=lambda _: started.set()))
    await started.wait()
    hanging.cancel()
    second = await connect(server, STATELESS, on_elicit=lambda request: asked.append(request.message) or {})
    for _ in range(3):
        assert await text(second, "ask", {"who": "second"}) == "accept"
    assert asked == ["second"] * 3


async def test_state_stays_with_its_user_or_session(connect):
    server = gateway(BARE)
    ann = [await connect(server, SESSION, principal=ANN), await connect(server, STATELESS, principal=ANN, roots=[])]
    assert sorted(await asyncio.gather(*(text(client, "count") for client in ann * 2))) == ["1", "2", "3", "4"]
    others = [
        await connect(server, STATELESS, principal=BOB),
        *[await connect(server, SESSION, user=None) for _ in range(2)],
    ]
    others.append(await connect(server, STATELESS, principal=None))
    for expected in "12":
        assert [await text(client, "count") for client in others] == [expected] * 4


async def test_callers_share_a_server_that_keeps_no_state(connect):
    server = gateway(BARE, stateful=False)
    assert len({await text(await connect(server, SESSION), "pid") for _ in range(3)}) == 1


async def test_an_update_stays_with_the_user_whose_process_sent_it(connect, stack, era):
    server = gateway(DESK, revision=SESSION)
    clients = [await connect(server, era, principal=user) for user in (ANN, BOB)]
    uris = ["desk://orders/ann", "desk://orders/bob"]
    changes = [await stack.enter_async_context(client.watch(resources=uris)) for client in clients]
    for client, uri, own in zip(clients, uris, changes, strict=True):
        await client.call_tool("touch", {"uri": uri})
        assert await anext(own) == Change("resource", uri)


async def seen(client):
    result = await client.call_tool("seen")
    assert not result.is_error, result.content[0].text
    return result.structured_content


def with_tokens(name):
    async def verify(token):
        return Principal(token.removeprefix("secret-")) if token.startswith("secret-") else None

    auth = BearerAuth(resource="http://127.0.0.1/mcp", authorization_servers=["http://127.0.0.1"], verifier=verify)
    return Server(name, auth=auth)


async def test_a_callers_token_never_goes_upstream(connect, serve, era):
    url = await serve(desk.create())

    async def token_of(principal):
        return f"upstream-{principal.subject}"

    for auth, expected in [(None, [None] * 2), ("own", ["own"] * 2), (token_of, ["upstream-ann", "upstream-bob"])]:
        server = with_tokens("gateway")
        server.include(Proxy(url, auth=auth))
        for user, token in zip(("ann", "bob"), expected, strict=True):
            upstream_saw = await seen(await connect(server, era, auth=f"secret-{user}", headers={"Cookie": "secret"}))
            assert upstream_saw["headers"].get("authorization") == (token and f"Bearer {token}")
            assert "secret" not in str(upstream_saw)


async def test_a_refused_token_is_asked_for_again_and_costs_only_its_user(connect, serve, era):
    upstream = with_tokens("upstream")
    upstream.include(desk.create())
    tokens = {"ann": ["secret-ann", "expired"], "bob": ["wrong"]}

    def token_of(principal):
        left = tokens[principal.subject]
        return left.pop() if len(left) > 1 else left[0]

    server = gateway(await serve(upstream), name="crm", auth=token_of)
    assert "'crm' failed" in await text(await connect(server, era, principal=BOB), "seen")
    assert (await seen(await connect(server, era, principal=ANN)))["user"] == "ann"


async def test_a_process_or_a_server_gets_credentials_from_the_principal(connect):
    server = gateway(DESK, revision=SESSION, env=lambda user: {"KEY": f"key-{user.subject}"})
    assert (await seen(await connect(server, STATELESS, principal=ANN)))["key"] == "key-ann"
    for principal, expected in [(None, "ann"), (lambda user: None, None), (BOB, "bob")]:
        client = await connect(gateway(desk.create(), principal=principal), STATELESS, principal=ANN)
        assert (await seen(client))["user"] == expected


async def test_a_failing_credential_function_keeps_its_words_to_the_log(connect, caplog):
    client = await connect(gateway(BARE, env=lambda user: {}["vault-key"]), SESSION)
    assert "vault-key" not in await text(client, "pid")
    assert "vault-key" in caplog.text


async def test_visibility_and_scopes_apply(connect, era):
    server = Server("gateway", visible=lambda ctx, feature: feature.name not in ("desk_count", "order"))
    server.include(Proxy(desk.create()), prefix="desk", scopes=["desk"])
    ann, bob = [await connect(server, era, principal=user) for user in (ANN, BOB)]
    assert "desk_count" not in [tool.name async for tool in ann.iter_tools()]
    assert await text(ann, "desk_work") == "done"
    for refused, reason in [
        (ann.call_tool("desk_count"), "Unknown tool"),
        (ann.read_resource("desk://orders/1"), "not found"),
        (bob.call_tool("desk_work"), "scopes"),
        (bob.read_resource("desk://note"), "scopes"),
        (bob.get_prompt("desk_essay", {"topic": "x"}), "scopes"),
    ]:
        with pytest.raises(MCPError, match=reason):
            await refused
