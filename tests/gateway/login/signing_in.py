"""An upstream whose users have accounts, a gateway in front of it, and a user who does what their client asks."""

import html
import re
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from yarl import URL

from duplex_mcp import Client, Context, Limits, Principal, Server
from duplex_mcp.auth import BearerAuth, NamedTokens
from duplex_mcp.gateway import Proxy
from duplex_mcp.litestar import create_app
from tests.support.authorization_server import AuthorizationServer
from tests.support.serving import free_port, serving

KEYS = ["a key that is only for these tests, and long enough"]
TOKENS = {name: f"the-gateway-token-of-{name}-which-is-long" for name in ("ann", "bob")}


class Accounts(AuthorizationServer):
    """A browser names its account in the query's `account`, which the grant keeps."""

    def _add_routes(self):
        super()._add_routes()
        self.metadata["revocation_endpoint"] = f"{self.origin}/revoke"
        self.routes["/revoke"] = self.revoke

    async def revoke(self, request):
        form = dict(await request.post())
        if self._authenticate(request, form) is None:
            return web.json_response({"error": "invalid_client"}, status=401)
        for tokens in (self.access_tokens, self.refresh_tokens):
            tokens.pop(form["token"], None)
        return web.Response()


@asynccontextmanager
async def tracker(issuer):
    """Yield a server and its URL. Only the account `boss` is shown the tool `fire`."""

    async def verify(token):
        grant = issuer.access_tokens.get(token)
        return grant and Principal(grant["account"], scopes=frozenset(grant.get("scope", "").split()))

    port = free_port()
    url = f"http://127.0.0.1:{port}/mcp"
    auth = BearerAuth(resource=url, authorization_servers=[issuer.origin], verifier=verify, scopes=["read"])
    server = Server("tracker", auth=auth)
    server.tool(lambda: "fired", name="fire", visible=lambda ctx, _: ctx.principal.subject == "boss")
    server.tool(lambda: "written", name="write", scopes=["write"])
    server.prompt(lambda: "Triage", name="triage")

    @server.tool
    async def whoami(ctx: Context) -> str:
        return ctx.principal.subject

    async with serving(create_app(server), port=port):
        yield server, url


def gateway(url, *, login=True, backend=None, keys=KEYS, auth=None, include=None, extensions=(), **options):
    auth = auth or BearerAuth(verifier=NamedTokens(TOKENS))
    limits = Limits(provider_timeout=60)
    server = Server("company", auth=auth, backend=backend, secret_keys=keys, limits=limits, extensions=extensions)
    server.include(Proxy(url, name="tracker", login=login, **options), prefix="tracker", **(include or {}))
    return server


def browser():
    return aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))


async def authorization_url(http, link, account):
    page = await (await http.get(link)).text()
    return URL(html.unescape(re.search('href="(.*?)"', page)[1])).update_query(account=account)


async def visit(link, account):
    """Sign in with a new browser, and return the code on the last page."""
    async with browser() as http:
        return code_in(await (await http.get(await authorization_url(http, link, account))).text())


def code_in(page):
    return re.search('id="code">(.*?)<', page)[1]


def link_in(text):
    return re.search(r"https?://\S+", text)[0]


class User:
    """`links` holds those that their client was asked to open."""

    def __init__(self, name, account=None):
        self.name, self.account = name, account or f"{name}-at-tracker"
        self.links = []

    def client(self, url, revision, *, is_asked=True, **options):
        options = {"auth": TOKENS.get(self.name), **options}
        if is_asked:
            options = {"on_elicit": self.answer, "url_elicitation": True, **options}
        return Client(url, revision=revision, **options)

    async def answer(self, request):
        if request.mode != "url":
            return {"code": self.code}
        self.links.append(str(request.url))
        self.code = await visit(str(request.url), self.account)
        return {"action": "accept"}


async def names(client):
    return sorted(tool.name for tool in (await client.list_tools()).tools)


async def error_of(client, tool, arguments=None):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result
    return result.content[0].text
