"""What users see of an upstream with `login`, before and after they sign in."""

import asyncio
import json
import logging

import pytest
from aiohttp import web

from duplex_mcp import Client, Context, Form, MCPError, Principal, Server
from duplex_mcp.auth import BearerAuth
from duplex_mcp.extensions.audit import Audit
from duplex_mcp.gateway import Proxy, UpstreamLogin
from tests.gateway.gateways import SESSION, STATELESS, text
from tests.gateway.login.signing_in import TOKENS, User, error_of, gateway, link_in, names, tracker, visit

OWN = ["tracker_sign_in", "tracker_sign_out"]


@pytest.mark.parametrize("stateful", [True, False])
async def test_each_user_signs_in_at_first_use_and_has_their_own_list(serve, upstream, issuer, era, stateful):
    url, ann, bob = await serve(gateway(upstream, stateful=stateful)), User("ann", "boss"), User("bob")
    async with ann.client(url, era) as anns, bob.client(url, era) as bobs, anns.watch(tools=True) as changes:
        assert await names(anns) == ["tracker_sign_in"]
        assert (await anns.list_prompts()).prompts == []
        assert await text(anns, "tracker_whoami") == "boss"
        await anext(changes)
        assert await names(anns) == ["tracker_fire", *OWN, "tracker_whoami", "tracker_write"]
        assert await names(bobs) == ["tracker_sign_in"]

        assert (await bobs.get_prompt("tracker_triage")).messages[0].content.text == "Triage"
        assert await names(bobs) == [*OWN, "tracker_whoami", "tracker_write"]
        assert [await text(each, "tracker_whoami") for each in (anns, bobs)] == ["boss", "bob-at-tracker"]
        with pytest.raises(MCPError, match="Unknown tool"):
            await bobs.call_tool("tracker_fire")
    assert (len(ann.links), len(bob.links), len(issuer.clients)) == (1, 1, 1)
    assert "ann" not in ann.links[0].partition("?")[0]


@pytest.mark.parametrize("revision", ["2024-11-05", STATELESS])
async def test_a_client_that_cannot_be_asked_gets_the_link_in_an_error(serve, upstream, revision):
    async with User("ann").client(await serve(gateway(upstream)), revision, is_asked=False) as client:
        link = link_in(told := await error_of(client, "tracker_whoami"))
        assert "tracker_sign_in" in told
        with pytest.raises(MCPError) as raised:
            await client.get_prompt("tracker_triage")
        assert raised.value.data == {"url": link}
        assert "finished signing in" in await error_of(client, "tracker_sign_in", {"code": "BCDF-GHJK"})
        code = (await visit(link, "a")).lower().replace("-", " ")
        assert await text(client, "tracker_sign_in", {"code": code}) == "You are signed in to tracker."
        assert "signed in to tracker already" in await error_of(client, "tracker_sign_in", {"code": code})
        assert await text(client, "tracker_whoami") == "a"


async def test_the_audit_log_tells_who_was_not_signed_in_and_has_no_code(serve, upstream, tmp_path):
    server = gateway(upstream, extensions=[Audit(log := tmp_path / "audit.jsonl", arguments=True)])
    async with User("ann").client(await serve(server), STATELESS, is_asked=False) as client:
        code = await visit(link_in(await error_of(client, "tracker_whoami")), "a")
        await client.call_tool("tracker_sign_in", {"code": code})
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert [(each["outcome"], each.get("reason")) for each in lines] == [("refused", "sign_in"), ("ok", None)]
    assert code not in log.read_text()


async def test_a_client_with_only_forms_is_asked_for_the_code_when_it_tries_again(serve, upstream):
    ann = User("ann")
    async with ann.client(await serve(gateway(upstream)), "2025-06-18", url_elicitation=False) as client:
        ann.code = await visit(link_in(await error_of(client, "tracker_whoami")), "a")
        assert await text(client, "tracker_whoami") == "a"


async def test_a_user_who_declines_is_not_signed_in_and_one_who_cancels_gets_the_link(serve, upstream, era):
    actions = iter(["decline", "cancel"])
    refuse = {"on_elicit": lambda request: {"action": next(actions)}}
    async with User("ann").client(await serve(gateway(upstream)), era, **refuse) as client:
        assert "chose not to sign in" in await error_of(client, "tracker_whoami")
        assert "mcp-sign-in?link=" in await error_of(client, "tracker_whoami")
        assert await names(client) == ["tracker_sign_in"]


async def test_a_further_scope_is_asked_for_and_the_call_runs_once(serve, upstream, issuer, era):
    ann = User("ann")
    async with ann.client(await serve(gateway(upstream)), era) as client:
        assert await text(client, "tracker_write") == "written"
    assert [grant["scope"] for grant in issuer.access_tokens.values()] == ["read", "read write"]


async def test_a_login_that_the_upstream_has_ended_is_made_anew_and_lost_state_is_told(serve, upstream, issuer):
    ann = User("ann")
    async with ann.client(await serve(gateway(upstream)), SESSION) as client:
        await client.call_tool("tracker_whoami")
        issuer.access_tokens.clear()
        assert (await text(client, "tracker_whoami"), len(ann.links)) == ("ann-at-tracker", 1)
        issuer.access_tokens.clear()
        issuer.refresh_tokens.clear()
        ann.account = "another"
        assert "is lost: you have signed in anew. This call has not run" in await error_of(client, "tracker_whoami")
        assert (await text(client, "tracker_whoami"), len(ann.links)) == ("another", 2)


async def test_a_call_that_has_begun_is_not_sent_again_after_a_sign_in(serve, issuer, stack):
    server, upstream = await stack.enter_async_context(tracker(issuer))
    runs = []

    @server.tool
    async def charge(ctx: Context) -> None:
        runs.append("charged")
        issuer.access_tokens.clear()
        issuer.refresh_tokens.clear()
        await ctx.elicit("More?", Form().string("code"))

    async with User("ann").client(await serve(gateway(upstream)), STATELESS) as client:
        assert "was not sent again" in await error_of(client, "tracker_charge")
        assert (await text(client, "tracker_whoami"), runs) == ("ann-at-tracker", ["charged"])


async def test_a_tool_that_calls_the_upstream_runs_once(serve, upstream, era):
    server, runs = gateway(upstream), []

    @server.tool
    async def report(ctx: Context) -> str:
        runs.append(1)
        return (await ctx.call_tool("tracker_whoami")).content[0].text

    async with User("ann").client(await serve(server), era) as client:
        assert (await text(client, "report"), runs) == ("ann-at-tracker", [1])


async def test_a_public_list_is_shown_and_a_call_still_needs_a_login(serve, scripted):
    guarded = scripted.routes["/mcp"]

    async def public_list(request):
        message = await request.json() if request.method == "POST" else {}
        results = {
            "initialize": {
                "protocolVersion": SESSION,
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "p", "version": "1"},
            },
            "tools/list": {
                "tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("read", "sign_in")]
            },
        }
        if message.get("method") in results:
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]})
        return await guarded(request) if "id" in message or not message else web.Response(status=202)

    scripted.routes["/mcp"], ann = public_list, User("ann")
    async with ann.client(await serve(gateway(scripted.url, revision=SESSION)), SESSION) as client:
        read, ours, theirs = await names(client)
        assert (read, ours, ann.links) == ("tracker_read", "tracker_sign_in", [])
        assert (await text(client, theirs), len(ann.links), scripted.refused) == ("sign_in", 1, 0)


async def test_a_user_from_whom_the_upstream_is_hidden_gets_no_link(serve, upstream, issuer, era):
    server = gateway(upstream, include={"visible": lambda ctx, _: ctx.principal.subject == "ann"})
    async with User("bob").client(await serve(server), era) as client:
        assert await names(client) == []
        for tool in ("tracker_whoami", "tracker_sign_in"):
            with pytest.raises(MCPError, match="Unknown tool"):
                await client.call_tool(tool)
    assert issuer.paths == []


async def test_a_right_that_is_lost_during_a_sign_in_ends_the_call(serve, upstream, era):
    allowed, ann = [True], User("ann")

    async def answer(request):
        allowed.clear()
        return await ann.answer(request)

    server = gateway(upstream, include={"visible": lambda ctx, _: bool(allowed)})
    async with ann.client(await serve(server), era, on_elicit=answer) as client:
        with pytest.raises(MCPError):
            await client.call_tool("tracker_whoami")
        allowed.append(True)
        assert await names(client) == ["tracker_sign_in"]


async def test_no_token_reaches_a_client_or_the_log(serve, scripted, caplog):
    caplog.set_level(logging.DEBUG, "duplex_mcp")
    guarded = scripted.routes["/mcp"]

    async def quoting(request):
        message, quoted = await request.json() if request.method == "POST" else {}, request.headers.get("Authorization")
        if message.get("method") != "tools/call":
            return await guarded(request)
        reply = {"jsonrpc": "2.0", "id": message["id"]}
        return {
            "page": web.Response(status=500, text=quoted),
            "error": web.json_response(reply | {"error": {"code": 1, "message": quoted, "data": [quoted]}}),
            "result": web.json_response(
                reply | {"result": {"isError": True, "content": [{"type": "text", "text": quoted}]}}
            ),
        }[message["params"]["arguments"]["how"]]

    scripted.routes["/mcp"] = quoting
    async with User("ann").client(await serve(gateway(scripted.url, revision=SESSION)), SESSION) as client:
        told = [await error_of(client, "tracker_read", {"how": how}) for how in ("page", "result")]
        with pytest.raises(MCPError) as raised:
            await client.call_tool("tracker_read", {"how": "error"})
    assert told[1] == "[hidden]" and "[hidden]" in caplog.text
    assert "secret-" not in f"{told} {raised.value.to_wire()} {caplog.text}"


@pytest.mark.parametrize("dpop", [False, True])
async def test_a_registered_client_with_its_own_scopes(serve, scripted, issuer, dpop):
    issuer.clients["ours"] = {"client_secret": "secret-of-ours"}
    login = UpstreamLogin(client_id="ours", client_secret="secret-of-ours", scopes=["a", "b"], dpop=dpop)
    async with User("ann").client(await serve(gateway(scripted.url, login=login)), SESSION) as client:
        assert await text(client, "tracker_read") == "read"
        [grant] = issuer.access_tokens.values()
        assert (grant["client_id"], grant["scope"], bool(grant["jkt"])) == ("ours", "a b", dpop)
        assert issuer.token_requests[0]["redirect_uri"].endswith("/mcp-sign-in/callback/tracker")
        assert "revoked" in await text(client, "tracker_sign_out")
    assert "secret-" not in repr(login)


async def test_signing_out_revokes_the_tokens_and_ends_only_that_users_login(serve, upstream, issuer, era):
    url, ann = await serve(gateway(upstream)), User("ann")
    async with ann.client(url, era) as anns, User("bob").client(url, era) as bobs:
        await asyncio.gather(anns.call_tool("tracker_whoami"), bobs.call_tool("tracker_whoami"))
        async with anns.watch(tools=True) as changes:
            assert "your tokens are revoked" in await text(anns, "tracker_sign_out")
            await anext(changes)
        left = [grant["account"] for grant in (*issuer.access_tokens.values(), *issuer.refresh_tokens.values())]
        assert (left, await names(anns)) == (["bob-at-tracker"] * 2, ["tracker_sign_in"])
        assert await text(bobs, "tracker_whoami") == "bob-at-tracker"
        assert "were not signed in" in await text(anns, "tracker_sign_out")

        ann.account = "another"
        assert await text(anns, "tracker_whoami") == "another"
        del issuer.routes["/revoke"]
        assert "use your account's settings there" in await text(anns, "tracker_sign_out")


async def test_a_gateway_on_a_pipe_listens_for_the_browser_itself(upstream, era):
    server = Server("mine")
    server.include(Proxy(upstream, login=True))
    async with Client(server, revision=era, on_elicit=User("me").answer, url_elicitation=True) as client:
        assert await text(client, "whoami") == "me-at-tracker"


async def test_any_kind_of_auth_will_do_and_an_anonymous_caller_is_refused(serve, connect, upstream):
    server = Server("company")
    server.include(Proxy(upstream, login=True))
    known = await connect(server, SESSION, user="ann", on_elicit=User("ann").answer, url_elicitation=True)
    assert await text(known, "whoami") == "ann-at-tracker"
    with pytest.raises(MCPError, match="give the gateway `auth`"):
        await (await connect(server, SESSION, user=None)).call_tool("sign_in")


async def test_the_link_is_under_the_public_address_and_never_under_a_host_that_the_caller_chose(serve, upstream):
    async def verify(token):
        return Principal("ann")

    oauth = BearerAuth(
        resource="https://a.example/x/mcp", authorization_servers=["https://id.example"], verifier=verify
    )
    for options, expected in [
        ({"auth": oauth}, "open https://a.example/x/mcp-sign-in?link="),
        ({"login": UpstreamLogin(gateway_url="https://b.example/")}, "open https://b.example/mcp-sign-in?link="),
        ({}, "does not know its public address"),
    ]:
        url = await serve(gateway(upstream, **options))
        async with Client(url, auth=TOKENS["ann"], headers={"Host": "evil.example"}) as client:
            try:
                told = await error_of(client, "tracker_sign_in")
            except MCPError as error:
                told = error.message
        assert expected in told


async def test_a_proxy_that_is_added_while_the_server_runs_has_its_pages(serve, upstream):
    server = Server("company", auth=gateway(upstream).auth)
    server.tool(lambda: "hi", name="hello")
    url = await serve(server)
    server.include(Proxy(upstream, login=True), prefix="later")
    async with User("ann").client(url, STATELESS) as client:
        assert await text(client, "later_whoami") == "ann-at-tracker"


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Proxy(["program"], login=True), "has a URL"),
        (lambda: Proxy("http://a.example/mcp", login=True), "must use HTTPS"),
        (lambda: Proxy("https://a.example", login=True, auth="token"), "give no auth"),
        (lambda: Proxy("https://a.example", login=True, headers={"authorization": "x"}), "give no auth"),
        (lambda: Proxy("https://a.example", login={"scopes": []}), "takes True, False or an UpstreamLogin"),
        (lambda: Proxy("https://a.example", login=UpstreamLogin(client_id="a", client_secret="b")), "needs issuer"),
        (lambda: UpstreamLogin(client_secret="b"), "needs a client_id"),
        (lambda: UpstreamLogin(gateway_url="http://a.example"), "must use HTTPS"),
        (lambda: UpstreamLogin(authorization_params={"state": "x"}), "cannot set state"),
    ],
)
def test_options_that_cannot_work_are_refused(make, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        make()


async def test_rules_meet_the_real_tool_after_a_sign_in(serve, upstream, era):
    ann, questions = User("ann"), []

    async def answer(request):
        questions.append(request.message)
        return await ann.answer(request) if "code" in request.message else {"action": "decline"}

    tools = {"*": {"enabled": False}, "whoami": {"name": "me", "enabled": True, "confirm": True}}
    async with ann.client(await serve(gateway(upstream, include={"tools": tools})), era, on_elicit=answer) as client:
        assert await names(client) == ["tracker_sign_in"]
        await error_of(client, "tracker_me")
        assert len(questions) == 3 and "tracker_me" in questions[2]
        assert await names(client) == ["tracker_me", *OWN]
