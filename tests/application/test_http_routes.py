"""`@server.route`, and the routes of extensions and providers."""

from contextlib import asynccontextmanager

import aiohttp
import pytest
from fastapi import Depends, FastAPI, Header, HTTPException
from litestar import Litestar, Response, Router, get
from litestar.exceptions import NotAuthorizedException, NotFoundException
from litestar.response import Redirect, Stream
from starlette.responses import PlainTextResponse

import duplex_mcp
from duplex_mcp import (
    Context,
    Extension,
    HTTPRoute,
    Limits,
    Principal,
    Provider,
    ProviderWrapper,
    Server,
    ToolError,
    current_context,
)
from duplex_mcp.auth import BearerAuth
from duplex_mcp.fastapi import mount
from duplex_mcp.litestar import MCPPlugin, create_app
from tests.support.serving import serving
from tests.support.waiting import eventually

USERS = {"ann": Principal("ann", scopes=frozenset({"admin"})), "bob": Principal("bob")}


def bearer():
    async def verify(token):
        return USERS.get(token)

    return BearerAuth(verifier=verify, resource="http://127.0.0.1/mcp", authorization_servers=["http://127.0.0.1/as"])


def identify(connection):
    return USERS.get(connection.headers.get("authorization", "").removeprefix("Bearer "))


@asynccontextmanager
async def site(app):
    async with serving(app) as url, aiohttp.ClientSession() as http:

        async def fetch(path, method="GET", *, user=None, headers=None, **options):
            headers = (headers or {}) | ({"authorization": f"Bearer {user}"} if user else {})
            async with http.request(method, url + path, headers=headers, allow_redirects=False, **options) as response:
                fetch.last = response
                return response.status, await response.text()

        fetch.url = url
        yield fetch


class Pages(Provider):
    kinds = ()

    def __init__(self, path, **options):
        self.routes = [HTTPRoute(path, lambda: path, **options)]


class Health(Extension):
    identifier = "com.example/health"
    routes = (HTTPRoute("/extension", lambda: "closed"), HTTPRoute("/extension/open", lambda: "open", public=True))


def with_routes(server):
    inner = Server("inner")
    inner.route("/included")(lambda: "included")
    server.include(inner, prefix="inner")
    server.include(Pages("/provided"))
    server.route("/own/{id}")(lambda request: request.path_params["id"])
    server.route("/open", public=True)(lambda: "open")
    return server


def guard(connection, handler):
    if not identify(connection):
        raise NotAuthorizedException


def middleware(app):
    async def check(scope, receive, send):
        if b"authorization" not in dict(scope["headers"]):
            raise NotAuthorizedException
        await app(scope, receive, send)

    return check


def signed_in(authorization: str = Header("")):
    if not authorization:
        raise HTTPException(401)


def in_fastapi(server, dependencies=(), **options):
    mount(api := FastAPI(dependencies=dependencies), server, **options)
    return api


HOSTS = {
    "auth": create_app,
    "auth in FastAPI": in_fastapi,
    "identify": lambda server: create_app(server, identify=identify),
    "identify in FastAPI": lambda server: in_fastapi(server, identify=identify),
    "the plugin's guards": lambda server: create_app(server, guards=[guard]),
    "the application's guards": lambda server: Litestar(plugins=[MCPPlugin(server)], guards=[guard]),
    "a router's guards": lambda server: Litestar(
        [Router("/", route_handlers=[MCPPlugin(server).router], guards=[guard])]
    ),
    "middleware": lambda server: Litestar(plugins=[MCPPlugin(server)], middleware=[middleware]),
    "FastAPI's dependencies": lambda server: in_fastapi(server, [Depends(signed_in)]),
}


@pytest.mark.parametrize("host", HOSTS)
async def test_what_guards_mcp_guards_every_route_that_is_not_public(host):
    server = with_routes(Server("test", auth=bearer() if host.startswith("auth") else None, extensions=[Health()]))
    async with site(HOSTS[host](server)) as fetch:
        server.route("/late")(lambda: "late")
        server.include(Pages("/late/open", public=True))
        for path in ("/own/7", "/included", "/provided", "/extension", "/late"):
            assert (await fetch(path))[0] in (401, 403), path
            assert (await fetch(path, "HEAD"))[0] in (401, 403), path
            assert (await fetch(path, user="bob"))[0] == 200, path
        for path in ("/open", "/extension/open", "/late/open"):
            assert (await fetch(path))[0] == 200, path


async def test_the_scopes_and_rules_of_an_include_cover_its_routes():
    def is_ann(ctx):
        return ctx.principal.subject == "ann"

    server, hidden = Server("test", auth=bearer()), Server("hidden", visible=is_ann)
    hidden.route("/wrapped")(lambda request: request.user.subject)
    server.include(ProviderWrapper(hidden))
    server.include(Pages("/scoped"), scopes=["admin"])
    server.include(Pages("/ruled"), visible=is_ann)
    server.include(Pages("/values"), visible=lambda ctx: not ctx.values.get("banned"))
    server.route("/own", scopes="admin")(lambda: "own")
    async with site(server) as fetch:
        for path, status in {"/wrapped": 404, "/scoped": 403, "/ruled": 404, "/own": 403}.items():
            assert (await fetch(path, user="bob"))[0] == status, path
            assert (await fetch(path, user="ann"))[0] == 200, path
        assert await fetch("/wrapped", user="ann") == (200, "ann")
        assert (await fetch("/values", user="ann"))[0] == 404


async def test_requests_and_responses():
    server = Server("test", limits=Limits(body_bytes=2000))

    @server.route("/form", methods=["post"])
    async def form(request):
        response = Redirect(f"/to/{(await request.form())['name']}", status_code=303)
        response.set_cookie("seen", request.cookies["visitor"])
        return response

    @server.route("/json/{id:int}", methods=["PUT"])
    async def put(request):
        return {"id": request.path_params["id"], "body": await request.json()}

    @server.route("/missing")
    def missing():
        raise NotFoundException

    @server.route("/teapot")
    async def teapot():
        raise HTTPException(418, "A teapot")

    server.route("/form")(lambda: Response("<p>Hi</p>", media_type="text/html"))
    server.route("/starlette")(lambda: PlainTextResponse("OK", 202))
    server.route("/files/{name:path}")(lambda request: request.path_params["name"])
    server.route("/none")(lambda: None)
    server.route("/flask")(lambda: ({"error": "No such order"}, 404))
    server.route("/pair")(lambda: (10, 200))
    server.route("/fails")(lambda: 1 / 0)
    async with site(server) as fetch:
        assert await fetch("/form") == (200, "<p>Hi</p>")
        assert await fetch("/form", "HEAD") == (200, "")
        upload = aiohttp.FormData({"name": "ann"}, default_to_multipart=True)
        for data in ({"name": "ann"}, upload):
            assert (await fetch("/form", "POST", data=data, headers={"cookie": "visitor=v"}))[0] == 303
            assert (fetch.last.headers["location"], fetch.last.cookies["seen"].value) == ("/to/ann", "v")
        assert await fetch("/json/3", "PUT", json=[1]) == (200, '{"id":3,"body":[1]}')
        assert await fetch("/starlette") == (202, "OK")
        assert await fetch("/files/a/b.txt") == (200, "a/b.txt")
        for escape in ("a%2F..%2F..%2Fb", "..%5Cb", "C:%5Cb"):
            assert (await fetch(f"/files/{escape}"))[0] == 400
        assert await fetch("/none") == (204, "")
        assert (await fetch("/missing"))[0] == 404
        assert await fetch("/teapot") == (418, '{"status_code":418,"detail":"A teapot"}')
        assert (await fetch("/json/3", "PUT", data="{broken"))[0] == 400
        assert (await fetch("/none", "DELETE"))[0] == 405
        assert (await fetch("/json/3", "PUT", json="x" * 3000))[0] == 413
        assert (await fetch("/flask"))[0] == 500
        assert await fetch("/pair") == (200, "[10,200]")
        status, text = await fetch("/fails")
        assert status == 500
        assert "division" not in text


async def test_a_route_takes_the_context_and_dependencies(caplog):
    events = []

    @asynccontextmanager
    async def lifespan(server):
        yield f"pool of {server.name}"

    async def transaction(ctx: Context, request):
        if "refuse" in request.query_params:
            raise ToolError("Bad signature")
        yield ctx.state
        events.append("commit")
        if "conflict" in request.query_params:
            raise RuntimeError

    server, inner = Server("outer", lifespan=lifespan, auth=bearer()), Server("inner", lifespan=lifespan)
    server.include(inner)
    server.route("/ready", public=True)(lambda ctx: f"{ctx.state} {ctx.principal}")
    server.route("/tool", public=True)(lambda ctx: ctx.call_tool("any"))
    inner.route("/hook")(lambda r, db=duplex_mcp.Depends(transaction): f"{r.method} {db} {current_context().state}")

    @server.route("/stream")
    async def stream(ctx: Context, db=duplex_mcp.Depends(transaction)):
        return Stream(iter(events.append("chunk") or ctx.principal.subject for _ in range(1)))

    async with site(server) as fetch:
        assert await fetch("/ready") == (200, "pool of outer None")
        assert await fetch("/stream", user="ann") == (200, "ann")
        await eventually(lambda: events == ["chunk", "commit"])
        assert await fetch("/hook", user="ann") == (200, "GET pool of inner pool of inner")
        assert await fetch("/hook?refuse=1", user="ann") == (403, '{"status_code":403,"detail":"Bad signature"}')
        assert (await fetch("/hook?conflict=1", user="ann"))[0] == 500
        assert (await fetch("/tool"))[0] == 500
        assert "A route is no MCP call" in caplog.text
        server.dependency_overrides[transaction] = lambda: "fake"
        assert await fetch("/hook", user="ann") == (200, "GET fake pool of inner")


async def test_pages_of_other_sites_are_refused():
    server = Server("test")
    server.route("/closed", methods=["GET", "POST"])(lambda: "closed")
    server.route("/open", methods=["GET", "POST"], public=True)(lambda: "open")
    async with site(create_app(server, allowed_origins=["https://app.example"])) as fetch:
        for path, method, headers, status in [
            ("/closed", "GET", {"origin": "https://other.example"}, 403),
            ("/closed", "GET", {"host": "rebound.example:8000"}, 403),
            ("/closed", "GET", {"host": "app.example"}, 200),
            ("/closed", "GET", {"host": "localhost:1"}, 200),
            ("/closed", "POST", {"origin": "https://app.example"}, 200),
            ("/open", "GET", {"host": "mcp.example", "origin": "https://other.example"}, 200),
            ("/open", "POST", {}, 200),
            ("/open", "POST", {"origin": "https://other.example"}, 403),
            ("/open", "POST", {"origin": "null", "sec-fetch-site": "cross-site"}, 403),
            ("/open", "POST", {"origin": "https://mcp.example", "sec-fetch-site": "same-origin"}, 200),
            ("/open", "POST", {"origin": "http://mcp.example", "host": "mcp.example"}, 200),
        ]:
            assert (await fetch(path, method, headers=headers))[0] == status, (path, method, headers)


async def test_routes_are_under_the_prefix_of_the_mcp_paths():
    server = with_routes(Server("test"))
    async with site(Litestar([Router("/agents", route_handlers=[MCPPlugin(server).router])], path="/v1")) as fetch:
        assert await fetch("/v1/agents/own/7") == (200, "7")
        assert (await fetch("/v1/own/7"))[0] == 404


def test_mistakes_and_clashes_are_refused():
    server = with_routes(Server("test"))
    for path, options, problem in [
        ("health", {}, "needs a path"),
        ("/a/{b:date}", {}, "needs a path"),
        ("/a", {"methods": ["FETCH"]}, "takes methods"),
        ("/a", {"public": True, "scopes": ["x"]}, "cannot need scopes"),
        ("/open", {"public": True}, "already a route GET /open"),
        ("/open", {"methods": ["POST"]}, "public and another is not"),
        ("/own/{other}", {}, "differ only"),
        ("/included", {}, "Both the server 'test' and the server 'inner'"),
    ]:
        with pytest.raises(ValueError, match=problem):
            server.route(path, **options)(lambda: None)
    for handler in (lambda request, other: None, lambda request, db=Depends(dict): None):  # noqa: B008
        with pytest.raises(TypeError, match="only the request"):
            server.route("/a")(handler)
    with pytest.raises(ValueError, match="have the route GET /provided"):
        server.include(Pages("/provided"), prefix="again")
    server.route("/extension")(lambda: None)
    with_extension = Pages("/other")
    with_extension.extensions = [Health()]
    with pytest.raises(ValueError, match="have the route GET /extension"):
        server.include(with_extension)

    @get("/open")
    async def theirs() -> None: ...

    with pytest.raises(ValueError, match="already has one"):
        Litestar([theirs], plugins=[MCPPlugin(server)])
    create_app(server)
    with pytest.raises(ValueError, match="already has one"):
        server.route("/mcp")(lambda: None)
