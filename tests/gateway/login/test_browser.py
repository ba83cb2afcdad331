"""Two people in Chromium. They enter the gateway through its Login, and the upstream has a real OpenID provider."""

from duplex_mcp import Client, Server
from duplex_mcp.auth import Login, OpenID
from duplex_mcp.gateway import Proxy
from duplex_mcp.oauth import OAuth
from tests.gateway.gateways import SESSION, STATELESS, text
from tests.gateway.login.signing_in import error_of, link_in, names
from tests.login import providers
from tests.login.harness import allow, notes
from tests.login.providers import CREDENTIALS
from tests.login.real import click, node, read_line, sign_in_at_provider
from tests.support.serving import free_port, serving


class Colleague:
    """`pages` holds the text of the gateway's pages that they saw."""

    def __init__(self, tab, provider, name, account):
        self._tab, self._provider = tab, provider
        self.name, self.account, self.pages = name, account, []

    async def enter_gateway(self, url):
        self._provider.subject = self.name
        self._provider.claims = {"email": f"{self.name}@example.com", "email_verified": True}
        await allow(url)

    async def follow(self, link):
        await (tab := self._tab).context.clear_cookies()
        await tab.goto(link)
        self.pages.append(await tab.inner_text("main"))
        await tab.get_by_role("link", name="Continue").click()
        await click(tab, "Allow")
        await sign_in_at_provider(tab, self.account)
        self.code = await tab.inner_text("#code")
        self.pages.append(await tab.inner_text("main"))

    async def answer(self, request):
        if request.mode != "url":
            return {"code": self.code}
        await self.follow(str(request.url))
        return {"action": "accept"}


async def test_two_users_sign_in_with_their_own_accounts(chromium, stack):
    ports = free_port(), free_port()
    upstream, url = f"http://127.0.0.1:{ports[0]}/mcp", f"http://127.0.0.1:{ports[1]}/mcp"
    started = node("oidc_provider.mjs", *CREDENTIALS.values(), f"{upstream}/oauth/callback")
    issuer = await read_line(await stack.enter_async_context(started))
    tracker, trackers_login = notes(OpenID(issuer=issuer, **CREDENTIALS), resource=upstream)
    provider = await stack.enter_async_context(providers.OpenID())
    gateway = Server("company", auth=Login(provider.settings(), resource=url, admit=lambda user: True))
    gateway.include(Proxy(upstream, name="tracker", login=True), prefix="tracker")
    for server, port in zip((tracker, gateway), ports, strict=True):
        await stack.enter_async_context(serving(server, port=port))

    tab = await chromium.new_page()
    ann, bob = Colleague(tab, provider, "ann", "a-1"), Colleague(tab, provider, "bob", "b-2")
    anns = Client(
        url, revision=SESSION, auth=OAuth(open_browser=ann.enter_gateway), on_elicit=ann.answer, url_elicitation=True
    )
    bobs = Client(url, revision=STATELESS, auth=OAuth(open_browser=bob.enter_gateway))
    async with anns, bobs:
        link = link_in(await error_of(bobs, "tracker_whoami"))
        await ann.follow(link)  # Bob has sent it to her
        assert all("bob@example.com" in page for page in ann.pages)
        assert [await names(each) for each in (anns, bobs)] == [["tracker_sign_in"]] * 2

        assert await text(anns, "tracker_whoami") == "a-1"
        await bob.follow(link)
        await bobs.call_tool("tracker_sign_in", {"code": bob.code})
        assert [await text(each, "tracker_whoami") for each in (anns, bobs)] == ["a-1", "b-2"]

        assert "revoked" in await text(bobs, "tracker_sign_out")
        assert await trackers_login.revoke("b-2") == 0
        assert await text(anns, "tracker_whoami") == "a-1"
