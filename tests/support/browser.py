"""The system's Chromium, headless, driven by Playwright. It can reach nothing but 127.0.0.1 and localhost.

Import the fixture into a conftest.py: `from tests.support.browser import chromium`.
"""

from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.support import needs

expect.set_options(timeout=30_000)  # as long as Playwright's other waits

_LOOPBACK_ONLY = [
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@asynccontextmanager
async def launch_chromium():
    """Yield a Playwright BrowserContext: one user's cookies and pages."""
    program = needs.program("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=_LOOPBACK_ONLY) as browser,
    ):
        yield await browser.new_context()


@pytest.fixture
async def chromium():
    async with launch_chromium() as context:
        yield context
