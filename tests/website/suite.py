"""The built site in Chromium, with no network. `nox -s docs` builds the site and then runs this."""

import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import pytest_asyncio
from playwright.async_api import expect

from duplex_mcp_types.matrix import REVISIONS
from tests.support.browser import launch_chromium
from tests.support.needs import ROOT

pytestmark = pytest.mark.asyncio(loop_scope="module")

SITE = ROOT / "build" / "website" / "site"
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}

# The first result for each query, from the same worker that the search box uses.
FIRST_RESULTS = """async ([index, queries]) => {
    const worker = new Worker(JSON.parse(document.getElementById("__config").textContent).search);
    const ask = (type, data) => new Promise((resolve) => {
        worker.onmessage = (event) => resolve(event.data.data);
        worker.postMessage({ type, data });
    });
    await ask(0, index);
    const found = [];
    for (const input of queries) found.push(index.items[(await ask(2, { input })).items[0].id].location);
    return found;
}"""
BROKEN_NAMES = """() => [...document.querySelectorAll("article :not(pre) > code")]
    .filter((code) => /^\\S{1,40}$/.test(code.textContent) && code.getClientRects().length > 1)
    .map((code) => code.textContent)"""
CUT_TABLES = """() => [...document.querySelectorAll(".md-typeset__scrollwrap, article table")]
    .filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.querySelector("th").textContent)"""
NARROW_CELLS = """() => [...document.querySelectorAll("article td")]
    .filter((cell) => cell.textContent.length > 30 && cell.offsetWidth < 280).map((cell) => cell.textContent)"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with launch_chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """A tab for each test, since a page may still ask for its icon after the test is over."""
    async with await browser.new_page() as page:
        yield page


@pytest.fixture(params=["disk", "http"])
def site(request):
    if request.param == "disk":
        yield SITE.as_uri()
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_search_leads_to_the_reference(page, site):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.set_viewport_size(LAPTOP)
    await page.goto(f"{site}/reference/duplex_mcp.oauth.html")
    await page.locator(".md-search__button").click()
    for query, name in [
        ("Context.elicit", "Context.elicit"),
        ("Client.call_tool", "Client.call_tool"),
        ("ctx.sample", "Context.sample"),
        ("@server.tool", "Server.tool"),
    ]:
        await page.get_by_role("combobox").fill(query)
        first = page.get_by_role("dialog").locator("ol a").first
        await expect(first).to_have_attribute("href", re.compile(f"#duplex_mcp.{name}$"))
        await expect(first).to_contain_text(name)
    await first.click()
    await expect(page.locator("[id='duplex_mcp.Server.tool']")).to_be_in_viewport(timeout=30_000)
    assert [url for url in requested if not url.startswith((site, "data:"))] == []


async def test_every_class_and_member_is_the_first_result_for_its_name(page):
    index = json.loads((SITE / "search.json").read_text("utf-8"))
    names = (re.search(r"#duplex_mcp[a-z_.]*\.([A-Z].*)", item["location"]) for item in index["items"])
    entries = {name[1]: name.string for name in names if name}
    assert len(entries) > 300
    await page.goto((SITE / "index.html").as_uri())
    await page.locator(".md-search__button").click()
    assert dict(zip(entries, await page.evaluate(FIRST_RESULTS, [index, list(entries)]), strict=True)) == entries


@pytest.mark.parametrize(
    ("guide", "text", "entry"),
    [
        ("tutorial", "ctx.elicit", "duplex_mcp.Context.elicit"),
        ("client", "SyncClient", "duplex_mcp.client.SyncClient"),
        ("login", "await login.revoke(subject)", "duplex_mcp.auth.Login.revoke"),
    ],
)
async def test_a_guide_links_to_the_reference(page, guide, text, entry):
    await page.goto((SITE / f"{guide}.html").as_uri())
    await page.locator("article").get_by_role("link", name=text, exact=True).first.click()
    await expect(page.locator(f"[id='{entry}']")).to_be_in_viewport(timeout=30_000)


async def test_no_link_to_the_reference_shows_as_markup():
    assert [file.name for file in SITE.glob("*.html") if re.search("(<|&lt;)/?autoref", file.read_text("utf-8"))] == []


async def test_the_matrix_shows_every_revision(page):
    await page.set_viewport_size(LAPTOP)
    await page.goto((SITE / "capability-matrix.html").as_uri())
    for table in await page.locator("article table").all():
        await table.locator("thead").scroll_into_view_if_needed()
        for revision in REVISIONS:
            await expect(table.locator("th", has_text=revision)).to_be_in_viewport(ratio=0.99)


@pytest.mark.parametrize("name", ["capability-matrix", "command-line", "limits", "migrating", "performance"])
async def test_the_pages_with_the_widest_tables_are_readable(page, name):
    await page.set_viewport_size(LAPTOP)
    await page.goto((SITE / f"{name}.html").as_uri())
    assert await page.evaluate(BROKEN_NAMES) == []
    assert await page.evaluate(CUT_TABLES) == []
    await page.set_viewport_size(PHONE)
    await page.wait_for_function("!document.querySelector('article table:not([data-stacked])')")
    assert await page.evaluate(BROKEN_NAMES) == []
    assert await page.evaluate(CUT_TABLES) == []
    assert await page.evaluate(NARROW_CELLS) == []
