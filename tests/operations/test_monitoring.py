"""/healthz, /readyz, /status and /metrics, under create_app."""

import asyncio
import sys

import aiohttp
import pytest
from litestar import get
from prometheus_client.parser import text_string_to_metric_families

from duplex_mcp import Client, MCPError, Principal, Server, ToolError
from duplex_mcp.auth import BearerAuth, NamedTokens
from duplex_mcp.gateway import Proxy
from duplex_mcp.litestar import MCPPlugin, create_app
from duplex_mcp.telemetry import tally
from tests.support.redis import RedisServer
from tests.support.serving import free_port, serving

OPERATOR, ANN, BOB = "operator-0123456789abcdef", "ann-0123456789abcdef", "bob-0123456789abcdef"


async def fetch(url, token=None, method="GET", **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.ClientSession() as http, http.request(method, url, headers=headers) as response:
        is_json = response.content_type == "application/json" and method == "GET"
        return response.status, await (response.json() if is_json else response.text())


async def series(base, name, *labels):
    status, text = await fetch(f"{base}/metrics", OPERATOR)
    assert status == 200, text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples if each.name == name]
    return {tuple(each.labels.get(label, "") for label in labels): each.value for each in samples}


def adder(name="adder", **options):
    server = Server(name, **options)

    @server.tool
    def add(a: int) -> int:
        if a < 0:
            raise ToolError("negative")
        return a + 1

    return server


def users():
    return BearerAuth(verifier=NamedTokens({"ann": ANN, "bob": BOB}))


@pytest.mark.parametrize("root_path", ["", "/tools"])
async def test_probes_need_no_token_and_may_name_any_host(root_path):
    async with serving(adder(auth=users()), root_path=root_path) as base:
        for path in ("/healthz", "/readyz"):
            for host in ("10.1.2.3:8000", "[fd00::1]:8000", "pod_1.default"):
                assert await fetch(base + path, Host=host) == (200, {"status": "ok"})
            assert await fetch(base + path, method="HEAD") == (200, "")
        assert (await fetch(f"{base}/other/healthz"))[0] == 404
        assert (await fetch(f"{base}/metrics", ANN))[0] == 404
        assert await fetch(f"{base}/status", ANN) == (200, {"upstreams": []})


async def test_a_route_of_the_application_keeps_its_path():
    @get("/healthz", status_code=503)
    async def own() -> str:
        return "mine"

    app = create_app(adder())
    app.register(own)
    async with serving(app) as base:
        assert await fetch(f"{base}/healthz") == (503, "mine")
        assert (await fetch(f"{base}/readyz"))[0] == 200


async def test_readyz_fails_while_a_call_drains_and_healthz_does_not():
    server, began, finish = Server("slow"), asyncio.Event(), asyncio.Event()

    @server.tool
    async def slow() -> None:
        began.set()
        await finish.wait()

    app = create_app(server)
    async with serving(app) as base, Client(f"{base}/mcp") as client:
        call = asyncio.create_task(client.call_tool("slow"))
        await began.wait()
        closing = asyncio.create_task(app.plugins.get(MCPPlugin).close_gracefully())
        assert await fetch(f"{base}/readyz") == (503, {"status": "draining"})
        assert (await fetch(f"{base}/healthz"))[0] == 200
        finish.set()
        await asyncio.gather(call, closing)
        assert (await fetch(f"{base}/readyz"))[0] == 503


async def test_while_redis_is_down_only_readyz_fails():
    with RedisServer() as redis:
        async with serving(create_app(adder(backend=redis.url), metrics_token=OPERATOR)) as base:
            assert (await fetch(f"{base}/readyz"))[0] == 200
            redis.stop(keep_data=True)
            assert await fetch(f"{base}/readyz") == (503, {"status": "backend unavailable"})
            assert (await fetch(f"{base}/healthz"))[0] == (await fetch(f"{base}/metrics", OPERATOR))[0] == 200
            redis.start()
            async with asyncio.timeout(20):
                while (await fetch(f"{base}/readyz"))[0] != 200:
                    await asyncio.sleep(0.05)


async def test_metrics_count_calls_by_real_names_and_only_for_the_token(monkeypatch):
    server = adder(auth=users())
    server.include(Proxy(adder("inner"), name="inner"), prefix="in")
    async with serving(create_app(server, metrics_token=OPERATOR)) as base:
        for token in (None, ANN, OPERATOR[:-1], "é"):
            assert (await fetch(f"{base}/metrics", token))[0] == 401
        assert (await fetch(f"{base}/mcp", OPERATOR))[0] == 401

        async with Client(f"{base}/mcp", auth=ANN, revision="2025-11-25") as client:
            for name, a in [("add", 1), ("add", 2), ("add", -1), ("in_add", 1)]:
                await client.call_tool(name, {"a": a})
            for name in ("made-up", "in_made-up"):
                with pytest.raises(MCPError):
                    await client.call_tool(name)
            labels = ("mcp_method_name", "gen_ai_tool_name", "error_type")
            counts = await series(base, "mcp_server_operation_duration_seconds_count", *labels)
            calls = {key[1:]: count for key, count in counts.items() if key[0] == "tools/call"}
            assert calls == {("add", ""): 2, ("add", "tool_error"): 1, ("in_add", ""): 1, ("", ""): 2}
            assert await series(base, "duplex_mcp_sessions", "server") == {("adder",): 1}
            assert await series(base, "duplex_mcp_upstream_up", "upstream") == {("inner",): 1}
            refused = await series(base, "duplex_mcp_refused_requests_total", "http_response_status_code")
            assert refused == {("401",): 1}

            monkeypatch.setattr(tally, "MAX_SERIES", len(counts))
            await client.call_tool("in_add", {"a": -1})
            later = await series(base, "mcp_server_operation_duration_seconds_count", *labels)
            assert later == counts | {("_OTHER", "", "_OTHER"): 1}


async def test_status_shows_each_caller_only_its_upstreams_and_no_addresses():
    def only_ann(ctx, feature):
        return ctx.principal.subject == "ann"

    server = Server("gateway", auth=users())
    dead = f"http://127.0.0.1:{free_port()}/mcp?key=hunter2hunter2"
    live = create_app(adder())
    async with serving(live) as upstream:
        server.include(Proxy(f"{upstream}/mcp", name="open"), prefix="a")
        server.include(Proxy(dead, name="dead", reconnect_timeout=0.01), prefix="b", visible=only_ann)
        server.include(Proxy([sys.executable, "-c", "exit(3)"], name="exits"), prefix="c", visible=only_ann)
        server.include(Proxy(adder(), name="scoped"), prefix="d", scopes=["admin"])
        server.include(Proxy(adder(), name="filtered"), prefix="e", visible=lambda _, tool: tool.name == "e_other")
        async with serving(create_app(server, metrics_token=OPERATOR)) as base:

            async def statuses(token):
                status, body = await fetch(f"{base}/status", token)
                assert status == 200 and "hunter2" not in str(body) and "127.0.0.1" not in str(body)
                return {each["name"]: each["status"] for each in body["upstreams"]}

            assert [(await fetch(f"{base}/status", token))[0] for token in (None, "wrong")] == [401, 401]
            assert await statuses(BOB) == {"open": "up"}
            assert await statuses(ANN) == {"open": "up", "dead": "down", "exits": "down"}
            assert await statuses(OPERATOR) == await statuses(ANN) | {"scoped": "up", "filtered": "up"}

            await live.plugins.get(MCPPlugin).close_gracefully(grace=0)
            assert await statuses(BOB) == {"open": "down"}
            up = await series(base, "duplex_mcp_upstream_up", "upstream")
            assert up == {("open",): 0, ("dead",): 0, ("exits",): 0, ("scoped",): 1, ("filtered",): 1}


async def test_status_is_not_for_anonymous_callers_or_pages_that_rebind_their_name():
    async with serving(adder()) as base:
        assert (await fetch(f"{base}/status"))[0] == 401
    async with serving(create_app(adder(), identify=lambda _: Principal("owner"))) as base:
        assert (await fetch(f"{base}/status"))[0] == 200
        assert (await fetch(f"{base}/status", Host="rebound.example"))[0] == 403


@pytest.mark.parametrize("options", [{"metrics_token": ""}, {"metrics_token": "a b"}, {"drain_delay": -1}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        create_app(adder(), **options)
