"""The official MCP Inspector, as a child process that opens already connected to one server."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import webbrowser
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

import click

from duplex_mcp.logs import escape_controls

PACKAGE = "@modelcontextprotocol/inspector"
VERSION = "2.19.0"
"""Its options change between releases, so this is the one that the tests run."""
MIN_NODE = 22
USUAL_PORT = 6274  # an authorization server may know the Inspector's callback at this one
INSTALL_SECONDS = 600
STOP_SECONDS = 5

_LINKED_ENTRY = "deep-link"  # the entry of its configuration that a link connects to


class _CannotStartError(Exception):
    pass


class Inspector:
    """Starts in the background, and ends with its `with` block. A failure is printed, and the server goes on."""

    def __init__(self, *, era: str, token: str | None, opens_browser: bool) -> None:
        self._era = era
        self._token = token
        self._opens_browser = opens_browser
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._has_started = self._is_closed = False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, self._stack:
            self._is_closed = True
            if process := self._process:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
                process.kill()

    def open(self, server_url: str) -> None:
        """Only the first call starts it."""
        if not self._has_started:
            self._has_started = True
            threading.Thread(target=self._run, args=(server_url,), daemon=True).start()

    def _run(self, server_url: str) -> None:
        try:
            node, version = _node()
            program, supported = self._installed()
            # Other releases of Node usually work too, so these are named only once it has failed.
            self._serve([node, program], server_url, f"It is made for Node.js {supported}, and ran on {version}.")
        except (_CannotStartError, OSError, subprocess.SubprocessError) as error:
            if not self._is_closed:
                click.echo(f"{error}\nThe server goes on without the Inspector, at {server_url}", err=True)

    def _spawn(self, command: list[str], env: dict[str, str] | None = None) -> subprocess.Popen[str]:
        with self._lock:
            if self._is_closed:
                raise _CannotStartError
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
            return self._process

    def _installed(self) -> tuple[str, str]:
        """The path of its program, and the releases of Node that it declares.

        npx only fetches it: under npx, it would outlive a signal to its parent.
        """
        if not (npx := shutil.which("npx")):
            raise _CannotStartError("The Inspector is installed with npx, which is not on the PATH. It comes with npm.")
        click.echo("Starting the Inspector. The first time, npx downloads it.", err=True)
        process = self._spawn([npx, "--yes", f"--package={PACKAGE}@{VERSION}", "--", "node", "-p", "process.env.PATH"])
        lines = process.communicate(timeout=INSTALL_SECONDS)[0].splitlines()
        for folder in (each for line in lines for each in line.split(os.pathsep)):
            manifest = Path(folder).parent / PACKAGE / "package.json"
            with suppress(OSError, ValueError):
                if (package := json.loads(manifest.read_bytes()))["version"] == VERSION:
                    return str(manifest.parent / package["bin"]["mcp-inspector"]), package["engines"]["node"]
        raise _CannotStartError(_with_output(f"npx could not install {PACKAGE}@{VERSION}:", lines[-10:]))

    def _serve(self, command: list[str], server_url: str, advice: str) -> None:
        entry: dict[str, object] = {"type": "streamable-http", "url": server_url, "protocolEra": self._era}
        entry["autoRefreshOnListChanged"] = True
        entry |= {"headers": {"Authorization": f"Bearer {self._token}"}} if self._token else {}
        config = self._folder / "servers.json"  # in a private folder, so that the token is in no command line
        config.write_text(json.dumps({"mcpServers": {_LINKED_ENTRY: entry}}))
        port, key = _free_port(), secrets.token_hex(32)
        # Whoever reaches the Inspector can start programs, so no variable of the user's may open it to others.
        env = {name: value for name, value in os.environ.items() if not name.startswith("DANGEROUSLY_")} | {
            "HOST": "127.0.0.1",
            "ALLOWED_ORIGINS": "",
            "CLIENT_PORT": str(port),
            "MCP_SANDBOX_PORT": "0",
            "MCP_APP_ORIGIN_PORT": "0",
            "MCP_AUTO_OPEN_ENABLED": "false",
            "MCP_INSPECTOR_API_TOKEN": key,
            "MCP_INSPECTOR_SECRET_STORE": "memory",
            "MCP_STORAGE_DIR": str(self._folder),
        }
        process, output = self._spawn([*command, "--config", str(config)], env), deque[str](maxlen=10)
        for line in process.stdout or ():
            output.append(line.rstrip().replace(key, "***"))
            if "is up and running" in line:
                query = urlencode({"serverUrl": server_url, "autoConnect": key, "MCP_INSPECTOR_API_TOKEN": key})
                self._show(f"http://127.0.0.1:{port}/?{query}")
        if process.wait() > 0:  # Ctrl+C reaches it too, and ends it with no failure
            raise _CannotStartError(_with_output("The Inspector has stopped:", [*output, advice]))

    def _show(self, link: str) -> None:
        click.echo(f"Inspector: {click.style(link, fg='cyan')}\n")
        if self._opens_browser:  # some browsers keep the call until they are closed
            threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()


def _node() -> tuple[str, str]:
    needs = f"The Inspector needs Node.js {MIN_NODE} or later"
    if not (node := shutil.which("node")):
        raise _CannotStartError(f"{needs}, and `node` is not on the PATH. Install it from https://nodejs.org.")
    version = subprocess.run([node, "--version"], capture_output=True, text=True, timeout=60).stdout.strip()
    if not (major := re.match(r"v(\d+)", version)) or int(major[1]) < MIN_NODE:
        raise _CannotStartError(f"{needs}, and {node} is {escape_controls(version) or 'of an unknown version'}.")
    return node, version


def _free_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", USUAL_PORT)):
        return USUAL_PORT
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _with_output(problem: str, lines: list[str]) -> str:
    return "\n  ".join([problem, *map(escape_controls, filter(None, lines))])
