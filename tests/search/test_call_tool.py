"""A call through `call_tool` is the call itself."""

import json
import logging

import aiohttp
import pytest

from duplex_mcp import Client, Context, Form, Principal, Server, ToolError
from duplex_mcp.auth import BearerAuth
from duplex_mcp.extensions.apps import App
from duplex_mcp.extensions.audit import Audit
from duplex_mcp.extensions.search import ToolSearch
from duplex_mcp.gateway import Proxy
from duplex_mcp_types import ElicitResult, apps
from tests.search.support import found, listed, searching
from tests.support import wire
from tests.support.calls import first_text, refusal
from tests.support.serving import serving


def through(client, name, arguments=None, **options):
    return client.call_tool("call_tool", {"name": name, "arguments": arguments}, **options)


def agree(question):
    return ElicitResult(action="accept", content={"sure": True})


async def test_questions_progress_tasks_and_durable_calls(era, tmp_path):
    server, upstream, seen = searching(durable=f"sqlite:///{tmp_path}/calls.db"), Server("upstream"), []

    async def pay(amount: int, ctx: Context) -> dict[str, int]:
        await ctx.once("charge", lambda: seen.append("charged"))
        await ctx.elicit("Sure?", Form().boolean("sure"))
        await ctx.progress(1)
        return {"paid": amount}

    @server.use
    async def note(ctx, call_next):
        seen.append(ctx.params.get("name") or ctx.method)
        return await call_next()

    modes = ["replay", "task", "durable"]
    for mode in modes:
        server.tool(pay, name=mode, **{mode: True})
    server.tool(pay, name="plain")
    upstream.tool(pay, name="proxied")
    server.include(Proxy(upstream))
    async with serving(server) as url, Client(f"{url}/mcp", revision=era, on_elicit=agree) as client:
        for name in ["plain", "proxied", *modes]:
            seen.clear()
            progress = []
            result = await through(client, name, {"amount": 5}, on_progress=progress.append)
            assert result.structured_content == {"paid": 5}
            assert name in seen
            assert "call_tool" not in seen
            assert seen.count("charged") == 1
            if name == "task" and era == wire.STATELESS:
                assert "tasks/get" in seen
            elif name != "durable":
                assert len(progress) == 1


async def test_errors_are_those_of_the_direct_call(era, caplog):
    server = searching()

    @server.tool
    def divide(by: int) -> float:
        if by < 0:
            raise ToolError("Too low")
        return 1 / by

    caplog.set_level(logging.CRITICAL)
    async with Client(server, revision=era) as client:
        for arguments in ({"by": 2}, {"by": 0}, {"by": -1}, {"by": "x"}, {}):
            direct = await client.call_tool("divide", arguments)
            assert await through(client, "divide", arguments) == direct
            assert await through(client, "divide", json.dumps(arguments)) == direct
            assert await through(client, "call_tool", {"name": "divide", "arguments": arguments}) == direct
        assert (await refusal(through(client, "absent"))).message == "Unknown tool: absent"
        for wrong in ({}, {"name": 1}, {"name": "divide", "by": 2}, {"name": "divide", "arguments": [2]}):
            assert "Invalid arguments for tool 'call_tool'" in first_text(await client.call_tool("call_tool", wrong))


@pytest.mark.parametrize("has_middleware", [False, True])
async def test_a_missing_scope_is_challenged(has_middleware):
    async def verify(token):
        return Principal("ann")

    async def logging_first(ctx, call_next):
        await ctx.progress(0)  # which starts the response
        return await call_next()

    auth = BearerAuth(resource="http://127.0.0.1/mcp", authorization_servers=["https://a.example"], verifier=verify)
    server = searching(auth=auth)
    server.tool(lambda: "", name="wipe", scopes=["admin"])
    if has_middleware:
        server.use(logging_first)
    meta = {wire.META + "protocolVersion": wire.STATELESS, wire.META + "clientCapabilities": {}, "progressToken": 1}
    body = wire.request(1, "tools/call", {"name": "call_tool", "arguments": {"name": "wipe"}, "_meta": meta})
    headers = {"Mcp-Protocol-Version": wire.STATELESS, "Mcp-Method": "tools/call", "Mcp-Name": "call_tool"}
    async with (
        serving(server) as url,
        aiohttp.ClientSession(headers=wire.HEADERS | {"Authorization": "Bearer a"}) as http,
        http.post(f"{url}/mcp", json=body, headers=headers) as response,
    ):
        assert response.status == 403
        assert 'scope="admin"' in response.headers["WWW-Authenticate"]


async def test_a_host_with_apps_lists_their_tools_and_its_model_cannot_call_a_pages_own():
    server, upstream = searching(), Server("upstream")
    for each in server, upstream:
        each.tool(lambda: "shown", name="show_poll", app=App(f"ui://{each.name}/poll", html="<p>"))
        each.tool(lambda: "voted", name=f"{each.name}_poll_vote", app_only=True)
    server.include(Proxy(upstream), prefix="up")
    pages_own = ["catalogue_poll_vote", "up_upstream_poll_vote"]
    async with Client(server) as client:
        assert [*await listed(client)] == ["search_tools", "call_tool"]
    async with Client(server, capabilities={"extensions": {apps.EXTENSION: {}}}) as client:
        assert {*await listed(client)} == {"search_tools", "call_tool", "show_poll", "up_show_poll", *pages_own}
        assert await found(client, "poll") == ["show_poll", "up_show_poll"]
        for name in [*pages_own, "upstream_poll_vote"]:
            assert first_text(await client.call_tool(name)) == "voted"
            assert (await refusal(through(client, name))).message == f"Unknown tool: {name}"


async def test_confirmation_and_the_audit_log_name_the_real_tool(era, tmp_path):
    log, questions, upstream = tmp_path / "audit.jsonl", [], Server("upstream")
    server = Server("company", extensions=[Audit(log, arguments=True), ToolSearch(embeddings=False)])
    upstream.tool(lambda table="": "wiped", name="wipe")
    server.include(Proxy(upstream), prefix="db", tools={"wipe": {"confirm": True}})

    def answer(question):
        questions.append(question.message)
        return ElicitResult(action="accept" if len(questions) % 2 else "decline")

    async with Client(server, revision=era, on_elicit=answer) as client:
        direct = [await client.call_tool("db_wipe", {"table": "users"}) for _ in range(2)]
        assert [await through(client, "db_wipe", {"table": "users"}) for _ in range(2)] == direct
    assert [bool(result.is_error) for result in direct] == [False, True]
    assert len(set(questions)) == 1
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    told = [(line["name"], line.get("outcome"), line.get("arguments")) for line in lines]
    assert told[: len(told) // 2] == told[len(told) // 2 :]
    assert ("db_wipe", "ok", {"table": "users"}) in told
