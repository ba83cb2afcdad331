import asyncio
import subprocess
from pathlib import Path

import pytest
from playwright.async_api import expect

from duplex_mcp import MCPError, Server
from duplex_mcp.extensions.apps import App
from duplex_mcp.gateway import Proxy
from duplex_mcp_types import apps
from tests.support import needs
from tests.support.browser import launch_chromium
from tests.support.calls import text
from tests.support.serving import file_serving, serving
from tests.team.people import ANN, GUS, SAM, is_staff, names, read

MIME_TYPE = "text/html;profile=mcp-app"
HOST = {"extensions": {apps.EXTENSION: {"mimeTypes": [MIME_TYPE]}}}


def shop(app=None, **options):
    server = Server("shop")
    app = app or App("ui://shop/order", "<p>Order</p>")
    server.tool(lambda: "shipped", name="show", app=app, meta={"com.example/team": "sales"}, **options)
    server.tool(lambda: "cancelled", name="cancel", app=app, app_only=True, **options)
    return server


async def test_a_host_gets_the_page_and_its_policy(client):
    app = App(
        "ui://shop/order",
        "<p>Order</p>",
        connect_domains="https://api.example.com",
        resource_domains=["https://*.example.com"],
        permissions=["clipboard_write"],
        prefers_border=False,
    )
    host = await client(shop(app), capabilities=HOST)
    assert host.server_capabilities.to_wire()["extensions"] == HOST["extensions"]
    assert [tool.to_wire()["_meta"] for tool in (await host.list_tools()).tools] == [
        {"com.example/team": "sales", "ui": {"resourceUri": "ui://shop/order"}},
        {"ui": {"resourceUri": "ui://shop/order", "visibility": ["app"]}},
    ]
    ui = {
        "csp": {"connectDomains": ["https://api.example.com"], "resourceDomains": ["https://*.example.com"]},
        "permissions": {"clipboardWrite": {}},
        "prefersBorder": False,
    }
    page = {"uri": "ui://shop/order", "mimeType": MIME_TYPE, "_meta": {"ui": ui}}
    assert [each.to_wire() async for each in host.iter_resources()] == [{**page, "name": "shop/order"}]
    assert (await host.read_resource(app.uri)).contents[0].to_wire() == {**page, "text": "<p>Order</p>"}
    assert await text(host, "cancel") == "cancelled"


async def test_another_host_gets_text_and_no_tool_of_the_page(client):
    host = await client(shop())
    assert await names(host) == ["show"]
    assert await text(host, "show") == "shipped"
    with pytest.raises(MCPError, match="Unknown tool"):
        await host.call_tool("cancel")


async def test_a_page_is_guarded_as_its_tools_are(client):
    server = Server("company")
    server.include(shop(visible=is_staff, scopes=["admin"]), prefix="shop")
    ann, sam, gus = [await client(server, user, capabilities=HOST) for user in (ANN, SAM, GUS)]
    assert await read(ann, "ui://shop/order") == "<p>Order</p>"
    assert await names(gus) == await names(gus, "resources") == []
    for host, refusal in ((sam, "admin"), (gus, "not found")):
        with pytest.raises(MCPError, match=refusal):
            await read(host, "ui://shop/order")


async def test_a_file_is_read_anew_and_a_page_goes_with_its_tools(client, tmp_path):
    file = tmp_path / "page.html"
    file.write_text("<p>old</p>")
    server = shop(App("ui://shop/order", file))
    host = await client(server)
    file.write_text("<p>café</p>", "utf-8-sig")
    assert await read(host, "ui://shop/order") == "<p>café</p>"
    server.remove_tool("show")
    server.remove_tool("cancel")
    assert await names(host, "resources") == []


async def test_other_uris_keep_their_updates(client):
    server = shop()
    async with (await client(server)).watch(resources=["deploy://api"]) as changes:
        await server.notifier.resource_updated("deploy://api")
        assert (await anext(changes)).uri == "deploy://api"


async def test_through_the_gateway(client, stack):
    gateway = Server("gateway")
    gateway.include(Proxy(await stack.enter_async_context(serving(shop())) + "/mcp"))
    host, other = await client(gateway, capabilities=HOST), await client(gateway)
    assert await read(host, "ui://shop/order") == "<p>Order</p>"
    assert await text(host, "cancel") == "cancelled"
    assert (await names(host), await names(other)) == (["show", "cancel"], ["show"])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: App("https://example.com", "<p>"), "starts with ui://"),
        (lambda: App("ui://a", "page.html"), "pathlib.Path"),
        (lambda: App("ui://a", Path("missing.html")), "missing.html"),
        (lambda: App("ui://a", "<p>", connect_domains=["https://a.test; script-src *"]), "connect_domains"),
        (lambda: App("ui://a", "<p>", frame_domains=["a.test"]), "frame_domains"),
        (lambda: App("ui://a", "<p>", permissions=["usb"]), "Unknown permission 'usb'"),
        (lambda: Server("s").tool(app="ui://a"), "must be a duplex_mcp.extensions.apps.App"),
        (lambda: shop().tool(app=App("ui://shop/order", "<p>")), "Two apps"),
    ],
)
def test_a_mistake_is_named_at_once(make, cause):
    with pytest.raises((ValueError, TypeError, OSError), match=cause):
        make()


async def test_the_example_in_chromium_under_the_official_bridge():
    needs.node()
    esbuild = [needs.NODE_PEERS / "node_modules" / ".bin" / "esbuild", "--bundle", "--format=esm"]
    bundle = await asyncio.to_thread(subprocess.check_output, [*esbuild, needs.NODE_PEERS / "app_host.mjs"], text=True)
    with file_serving(needs.ROOT / "examples" / "app" / "server.py") as server:
        async with launch_chromium() as browser:
            host = await browser.new_page()
            await host.route("**/host", lambda route: route.fulfill(content_type="text/html", body="<body></body>"))
            await host.goto(f"{server.url}/host")
            await host.add_script_tag(content=bundle, type="module")
            await host.wait_for_function("window.showTool !== undefined")
            await host.evaluate("showTool('show_poll', {theme: 'dark'})")
            page = host.frame_locator("iframe")
            root, buttons, alert = page.locator("html"), page.get_by_role("button"), page.get_by_role("alert")

            await page.get_by_role("button", name="pizza").focus()
            for count in (1, 2):
                await host.keyboard.press("Enter")
                await expect(buttons).to_have_text(["noodles: 0", f"pizza: {count}"])

            await expect(root).to_have_css("color", "rgb(255, 255, 255)")
            await expect(root).to_have_css("background-color", "rgb(18, 18, 18)")
            await host.evaluate("bridge.setHostContext({theme: 'light'})")
            await expect(root).to_have_css("color", "rgb(0, 0, 0)")
            await host.evaluate("bridge.setHostContext({styles: {variables: {'--color-text-primary': '#010203'}}})")
            await expect(root).to_have_css("color", "rgb(1, 2, 3)")

            await host.route("**/mcp", lambda route: route.abort(), times=1)
            await host.keyboard.press("Enter")
            await expect(alert).to_contain_text("Your vote failed")
            await expect(alert).to_be_in_viewport(ratio=1)
            await host.keyboard.press("Enter")
            await expect(buttons.last).to_have_text("pizza: 3")
            await expect(page.locator("#problem")).to_be_empty()

            refusal = {"isError": True, "content": [{"type": "text", "text": "<b>closed</b>"}]}
            await host.evaluate("refusal => { bridge.oncalltool = async () => refusal }", refusal)
            await host.keyboard.press("Enter")
            await expect(alert).to_have_text("Your vote failed: <b>closed</b>")
            await expect(buttons.last).to_be_focused()
