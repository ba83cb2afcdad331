"""Servers in other processes, on loopback."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

PEERS = Path(__file__).parent / "peers"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(command, port):
    """The process, once it takes connections."""
    with subprocess.Popen(command, env={**os.environ, "PORT": str(port)}, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.02)
            yield process
        finally:
            process.kill()
