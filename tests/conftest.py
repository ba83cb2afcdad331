import logging
import os
import signal
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tests.support.wire import SESSION, STATELESS

# The files of `pytest -m quick`: one or more of each area, with few processes and no peers to install.
QUICK = """
    test_net.py
    access/test_middleware.py
    application/test_dependencies.py application/test_jwt.py application/test_route_tools.py
    backends/test_interfaces.py
    cli/test_read_and_prompt.py
    client/test_cache_and_checks.py client/test_callbacks.py client/test_config.py client/oauth/test_storage.py
    durable/test_deploys.py
    gateway/test_passing_through.py
    generation/test_capabilities.py generation/test_methods.py
    login/test_tokens.py
    openapi/test_values.py
    server/test_exact_values.py server/test_forms.py server/test_schema_validator.py server/test_stateless.py
    server/test_replay.py server/test_tools.py
    tasks/test_following.py
    team/test_include.py team/test_inner_calls.py team/test_wrappers.py
    telemetry/test_spans.py
    workers/test_no_shared_backend.py
"""
QUICK_FILES = {Path(__file__).parent / name for name in QUICK.split()}
assert all(path.exists() for path in QUICK_FILES), "QUICK names a file that is gone"

# A shell starts background jobs with SIGINT ignored. The servers that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Workers of pytest-xdist inherit a width from readline, at which the commands under test would fold their tables.
os.environ.pop("COLUMNS", None)


@pytest.fixture(autouse=True)
def default_log_level():
    """Litestar's default logging, and a command that runs in this process, set levels that the next test would get."""
    logging.getLogger().setLevel(logging.WARNING)
    for name in ("duplex_mcp.access", "duplex_mcp.upstream"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(params=[SESSION, STATELESS])
def era(request):
    """The newest revision of each era."""
    return request.param


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


# The next fixtures import late, since the suite for Windows runs without the extras.


def _running_redis():
    from tests.support.redis import RedisServer

    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def redis():
    """A Redis that the tests of one file share."""
    yield from _running_redis()


@pytest.fixture
def redis_server():
    """A Redis of the test's own, to count in and to break."""
    yield from _running_redis()


@pytest.fixture
def ca_file(tmp_path):
    from tests.support.certificates import write_ca

    return write_ca(tmp_path)


def pytest_ignore_collect(collection_path, config):
    """Importing the other files would take much of the quick run's minute."""
    if config.option.markexpr == "quick" and collection_path.suffix == ".py" and collection_path not in QUICK_FILES:
        return True
    return None


def pytest_itemcollected(item):
    if item.path in QUICK_FILES:
        item.add_marker("quick")


def pytest_collection_finish():
    """Hypothesis draws on the literals of all loaded modules, so a seeded test would depend on those run before it."""
    if providers := sys.modules.get("hypothesis.internal.conjecture.providers"):
        providers._get_local_constants = providers.Constants


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two for each core, since many tests wait for another process."""
    return min(2 * os.cpu_count(), 8)
