"""A link, a page or a code in the wrong hands binds no account to the wrong user."""

import time

import pytest
from yarl import URL

from duplex_mcp.gateway import Proxy
from tests.gateway.gateways import STATELESS, text
from tests.gateway.login.signing_in import (
    Accounts,
    User,
    authorization_url,
    browser,
    code_in,
    error_of,
    gateway,
    link_in,
    names,
    tracker,
    visit,
)


@pytest.fixture
async def clients(stack, serve, upstream):
    url = await serve(gateway(upstream))
    return [
        await stack.enter_async_context(User(name).client(url, STATELESS, is_asked=False)) for name in ("ann", "bob")
    ]


async def link_of(client):
    return link_in(await error_of(client, "tracker_sign_in"))


async def refusal_of(client, code):
    return await error_of(client, "tracker_sign_in", {"code": code})


async def test_a_victim_who_opens_a_forwarded_link_gives_the_sender_nothing(clients):
    sender, victim = clients
    code = await visit(link := await link_of(sender), "victim")
    assert await link_of(sender) == link and "must sign in" in await error_of(sender, "tracker_whoami")
    assert "no sign-in under way" in await refusal_of(victim, code)
    guesses = [await refusal_of(sender, guess) for guess in ("BBBB-BBBB", "?", "é" * 8, "B" * 10_000, "CCCC-CCCC")]
    assert ["too often" in each for each in guesses] == [False] * 4 + [True]
    assert "no sign-in under way" in await refusal_of(sender, code)
    assert [await names(each) for each in clients] == [["tracker_sign_in"]] * 2


async def test_a_thief_who_opens_a_link_does_not_become_its_users_account(clients):
    thief, owner = clients
    await link_of(thief)
    stolen = await visit(link := await link_of(owner), "thief")
    assert "finished signing in" in await refusal_of(thief, stolen)
    assert await names(owner) == ["tracker_sign_in"]
    await owner.call_tool("tracker_sign_in", {"code": await visit(link, "owner")})
    assert await text(owner, "tracker_whoami") == "owner"
    async with browser() as http:
        assert (await http.get(link)).status == 404


async def test_a_sign_in_ends_only_in_the_browser_in_which_it_began(clients, issuer):
    link = await link_of(clients[0])
    async with browser() as first, browser() as other:
        await other.get(link)
        reply = await other.get(await authorization_url(first, link, "victim"))
        assert (reply.status, issuer.token_requests) == (400, [])
        assert "began in another browser" in await reply.text()
        for query in ({}, {"state": "."}, {"state": URL(link).query["link"] + ".é"}):
            assert (await first.get(reply.url.with_query(query))).status in (400, 404)


async def test_an_upstream_cannot_get_the_code_that_was_given_for_another(serve, upstream, issuer, stack):
    """Its authorization server sends the browser on to the other's, which does not say who it is."""
    rogue_issuer = await stack.enter_async_context(Accounts())
    for each in (issuer, rogue_issuer):
        each.metadata["authorization_response_iss_parameter_supported"] = False
    issuer.response_changes = {"iss": None}
    _, rogue = await stack.enter_async_context(tracker(rogue_issuer))
    (server := gateway(upstream)).include(Proxy(rogue, login=True), prefix="rogue")
    async with User("ann").client(await serve(server), STATELESS, is_asked=False) as client, browser() as http:
        honest = await authorization_url(http, await link_of(client), "ann")
        asked = (await authorization_url(http, link_in(await error_of(client, "rogue_sign_in")), "ann")).query
        reply = await http.get(honest.update_query(state=asked["state"], code_challenge=asked["code_challenge"]))
        assert (rogue_issuer.token_requests, reply.status) == ([], 400)
        assert "This answer is not from" in await reply.text()


async def test_reloading_the_last_page_shows_the_same_code(clients, issuer):
    async with browser() as http:
        reply = await http.get(await authorization_url(http, await link_of(clients[0]), "a"))
        assert code_in(await reply.text()) == code_in(await (await http.get(reply.url)).text())
    assert (len(issuer.token_requests), reply.headers["Cache-Control"]) == (1, "no-store")


@pytest.mark.parametrize(
    ("changes", "status"), [({"code": None, "error": "access_denied"}, 403), ({"iss": "https://other.example"}, 502)]
)
async def test_a_refusal_or_another_issuers_answer_brings_no_code(clients, issuer, changes, status):
    issuer.response_changes = changes
    async with browser() as http:
        reply = await http.get(await authorization_url(http, await link_of(clients[0]), "a"))
    assert (reply.status, issuer.token_requests) == (status, [])


async def test_the_gateway_registers_anew_where_it_was_forgotten(clients, issuer):
    link = await link_of(clients[0])
    issuer.clients.clear()
    async with browser() as http:
        assert (await http.get(await authorization_url(http, link, "a"))).status == 400
    await clients[0].call_tool("tracker_sign_in", {"code": await visit(link, "a")})
    await visit(await link_of(clients[1]), "b")
    assert len(issuer.clients) == 1


async def test_a_link_and_its_code_expire(clients, monkeypatch):
    code = await visit(link := await link_of(clients[0]), "a")
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 901)
    assert "may have expired" in await refusal_of(clients[0], code)
    async with browser() as http:
        assert (await http.get(link)).status == 404
    assert await link_of(clients[0]) != link
