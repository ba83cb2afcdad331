"""A real redis-server for tests."""

import asyncio
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import needs
from tests.support.serving import free_port


class RedisServer:
    """Listens on a free loopback port, which it keeps across restarts. `options` are more command-line arguments."""

    def __init__(self, *options, password=None):
        self._program = needs.program("redis-server")
        self._options = (*options, "--requirepass", password) if password else options
        self._password = password
        self._process = None
        self._folder = None
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def client(self):
        """A blocking redis-py client, for looking at what is stored. Use it as a context manager."""
        return redis.Redis("127.0.0.1", self.port, password=self._password, retry=Retry(NoBackoff(), 0))

    @asynccontextmanager
    async def over_slow_network(self, seconds_for):
        """Gives a URL at which each command is `seconds_for(its bytes)` late, so other connections overtake it.

        The network has its own thread, which calls `seconds_for`: after a stall, a worker blocks its loop for a reply.
        """

        async def carry(reader, writer, delay):
            with suppress(OSError), closing(writer):
                while data := await reader.read(1 << 16):
                    await asyncio.sleep(delay(data))
                    writer.write(data)

        async def link(reader, writer):
            with suppress(asyncio.CancelledError), closing(writer):
                replies, commands = await asyncio.open_connection("127.0.0.1", self.port)
                await asyncio.gather(carry(reader, commands, seconds_for), carry(replies, writer, lambda _: 0))

        async def relay():
            listener = await asyncio.start_server(link, "127.0.0.1", 0)
            port.set_result(listener.sockets[0].getsockname()[1])
            await asyncio.wrap_future(end)
            listener.close()

        port, end = Future(), Future()
        thread = threading.Thread(target=asyncio.run, args=[relay()], daemon=True)
        thread.start()
        try:
            yield f"redis://127.0.0.1:{await asyncio.wrap_future(port)}"
        finally:
            end.set_result(None)
            await asyncio.to_thread(thread.join)

    def start(self):
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="redis-"))
        log = self._folder / "log"
        address = ("--bind", "127.0.0.1", "--port", str(self.port))
        files = ("--dir", self._folder, "--logfile", log, "--save", "")
        self._process = subprocess.Popen([self._program, *address, *files, *self._options])
        deadline = time.monotonic() + 20
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                with self.client() as client:
                    client.ping()
                return self
            except redis.ConnectionError:
                time.sleep(0.01)
        output = log.read_text() if log.exists() else ""
        self.stop()
        raise RuntimeError(f"redis-server did not start:\n{output}")

    def stop(self, *, keep_data=False):
        """End the process. With `keep_data`, the next start() finds everything that was stored."""
        if self._process:
            if keep_data:
                self.resume()
                with self.client() as client:
                    client.shutdown(save=True)
            else:
                self._process.kill()
            self._process.wait()
            self._process = None
        if self._folder and not keep_data:
            shutil.rmtree(self._folder)
            self._folder = None

    def restart(self, *, keep_data=False):
        self.stop(keep_data=keep_data)
        self.start()

    def pause(self):
        """Freeze it: connections stay open, and nothing answers."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)
