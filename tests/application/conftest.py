import aiohttp
import pytest

from tests.application.issuer import issuing
from tests.support.wire import SESSION, STATELESS


@pytest.fixture(params=[SESSION, STATELESS])
def revision(request):
    return request.param


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
async def issuer():
    async with issuing() as issuer:
        yield issuer
