"""Three workers and a Redis behind the deployment page's nginx."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.redis import RedisServer
from tests.workers.fleet import Fleet
from tests.workers.nginx import nginx, worker_command


@contextmanager
def site(**limits):
    """Yields the proxy's URL, the fleet and Redis."""
    with tempfile.TemporaryDirectory() as name, RedisServer() as redis:
        folder, commands = Path(name), [worker_command("tests/soak/app.py", redis.url)] * 3
        with Fleet(folder, None, commands, **limits) as fleet, nginx(folder, fleet) as proxy:
            yield proxy.url, fleet, redis
            assert not [worker.log for worker in fleet if "Traceback" in worker.log]
