"""Two people in Chromium. The upstream's users, and the gateway's, sign in at a real OpenID provider."""

from duplex_mcp import Client, Server
from duplex_mcp.auth import Login, OpenID
from duplex_mcp.gateway import Proxy
from duplex_mcp.oauth import OAuth
from tests.gateway.gateways import SESSION, STATELESS, text
from tests.gateway.login.signing_in import error_of, link_in, names
from tests.login.harness import notes
from tests.login.providers import CREDENTIALS
from tests.login.real import Person, click, node, read_line, sign_in_at_provider
from tests.support.serving import free_port, serving


class Colleague(Person):
    """`pages` holds the text of the gateway's pages that they saw."""

    def __init__(self, browser, name, account):
        super().__init__(browser, name)
        self.account, self.pages = account, []

    async def follow(self, link):
        await self._browser.clear_cookies()  # both providers are on localhost, and cookies know no ports
        async with await self._browser.new_page() as page:
            await page.goto(link)
            self.pages.append(await page.inner_text("main"))
            await page.get_by_role("link", name="Continue").click()
            await click(page, "Allow")
            await sign_in_at_provider(page, self.account)
            self.code = await page.inner_text("#code")
            self.pages.append(await page.inner_text("main"))

    async def answer(self, request):
        if request.mode != "url":
            return {"code": self.code}
        await self.follow(str(request.url))
        return {"action": "accept"}


async def test_two_users_sign_in_with_their_own_accounts(chromium, stack):
    async def provider_for(resource):
        started = node("oidc_provider.mjs", *CREDENTIALS.values(), f"{resource}/oauth/callback")
        return OpenID(issuer=await read_line(await stack.enter_async_context(started)), **CREDENTIALS)

    ports = free_port(), free_port()
    upstream, url = f"http://127.0.0.1:{ports[0]}/mcp", f"http://127.0.0.1:{ports[1]}/mcp"
    tracker, trackers_login = notes(await provider_for(upstream), resource=upstream)
    gateway = Server("company", auth=Login(await provider_for(url), resource=url, admit=lambda user: True))
    gateway.include(Proxy(upstream, name="tracker", login=True), prefix="tracker")
    for server, port in zip((tracker, gateway), ports, strict=True):
        await stack.enter_async_context(serving(server, port=port))

    ann = Colleague(chromium, "ann", "a-1")
    bob = Colleague(await chromium.browser.new_context(), "bob", "b-2")
    anns = Client(
        url, revision=SESSION, auth=OAuth(open_browser=ann.sign_in), on_elicit=ann.answer, url_elicitation=True
    )
    bobs = Client(url, revision=STATELESS, auth=OAuth(open_browser=bob.sign_in))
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
