"""Ways to run the command."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from click.testing import CliRunner

from duplex_mcp.cli import main
from tests.support.needs import ROOT
from tests.support.serving import CLI

SERVERS = Path(__file__).parent / "servers"
DEPLOY = ROOT / "examples" / "deploy.py"
WORKSHOP = SERVERS / "workshop.py"


def cli(*arguments, env=None, input="", cwd=ROOT):
    command = [*CLI, *map(str, arguments)]
    env = {**os.environ, **(env or {})}
    return subprocess.run(command, input=input, capture_output=True, encoding="utf-8", cwd=cwd, env=env, timeout=100)


def cli_here(*arguments):
    """As `cli`, without the second that a process takes to start. Not for `run`, or for a tool that asks questions."""
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return subprocess.CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)


def error_of(done):
    """The one line that a failed command printed."""
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    [line] = done.stderr.splitlines()
    return line


@contextmanager
def running(file, *options):
    """`run` on a free port, in a process group of its own. The process gets `banner` and `url`."""
    command = [*CLI, "run", str(file), "--port", "0", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            process.banner = read_until(process.stdout, "mcpServers")
            process.url = re.search(r"http://\S+/mcp", process.banner)[0]
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_until(stream, text):
    seen = ""
    while text not in seen:
        line = stream.readline()
        assert line, f"{text!r} never came:\n{seen}"
        seen += line
    return seen
