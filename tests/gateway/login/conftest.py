import pytest

from tests.gateway.login.signing_in import Accounts, tracker
from tests.support.authorization_server import ProtectedResource
from tests.support.browser import chromium  # noqa: F401


@pytest.fixture
async def issuer(stack):
    return await stack.enter_async_context(Accounts())


@pytest.fixture
async def upstream(stack, issuer):
    return (await stack.enter_async_context(tracker(issuer)))[1]


@pytest.fixture
async def scripted(stack, issuer):
    """An upstream whose every answer a test can change."""
    return await stack.enter_async_context(ProtectedResource(issuer))
