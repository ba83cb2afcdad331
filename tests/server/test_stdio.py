import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.serving import CLI
from tests.support.wire import INFO, META, SESSION, STATELESS, request, text_of, wire

NOISY = str(Path(__file__).with_name("noisy.py"))
SCRIPT, COMMAND = [sys.executable, NOISY], [*CLI, "run", NOISY, "--stdio"]
BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


def call(id, name, **arguments):
    meta = {META + "protocolVersion": STATELESS, META + "clientCapabilities": {"roots": {}}}
    return json.dumps(
        request(id, "tools/call", {"name": name, "arguments": arguments, "_meta": meta}), ensure_ascii=False
    )


def run(command, text, **env):
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=60, check=True, env=BUFFERED | env)
    return {message.get("id"): message for message in map(json.loads, done.stdout.splitlines())}, done.stderr.decode()


@pytest.mark.parametrize("command", [SCRIPT, COMMAND])
def test_nothing_corrupts_the_stream(command):
    text = "é🎉" * 1_000_000
    lines = f"\ufeff{call(1, 'noise', text=text)}\r\n\r\n  \nnot json\n{call(2, 'linger')}\n{call(3, 'imported')}"
    responses, errors = run(command, lines, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert text_of(responses[1]) == text
    assert (text_of(responses[2]), text_of(responses[3])) == ("finished", "[]")
    assert responses[None]["error"]["code"] == -32700
    assert all(noise in errors for noise in ("before the server", "from print", "from the descriptor", "from a child"))


def test_the_end_of_input_fails_what_waits_for_the_client():
    hello = request(0, "initialize", {"protocolVersion": SESSION, "capabilities": {"roots": {}}, "clientInfo": INFO})
    early = request(3, "tools/list")
    lines = [
        json.dumps(early),
        json.dumps(hello),
        json.dumps(request(1, "tools/call", {"name": "ask"})),
        call(2, "ask"),
    ]
    responses, _ = run(SCRIPT, "\n".join(lines))
    assert "initialize" in responses[3]["error"]["message"]
    assert "session has ended" in responses[1]["error"]["message"]
    assert responses[2]["result"]["resultType"] == "input_required"


def test_an_oversized_line_is_refused_and_the_next_is_served():
    responses, _ = run(SCRIPT, f"{call(1, 'noise', text='x' * 70_000_000)}\n{call(2, 'linger')}\n")
    assert "body_bytes" in responses[1]["error"]["message"]
    assert text_of(responses[2]) == "finished"


async def test_sigterm_lets_a_running_call_finish(era):
    async with wire(COMMAND, era) as client:
        running = await client.begin("tools/call", {"name": "linger"})
        await client.until("notifications/message")
        client.process.send_signal(signal.SIGTERM)
        assert text_of(await running) == "finished"
        assert await client.process.wait() == 0


def test_a_stuck_thread_does_not_hold_the_process():
    responses, _ = run(SCRIPT, call(1, "stuck"), GRACE="0.2")
    assert "shut down" in responses[1]["error"]["message"]


async def test_terminating_a_forked_child_ends_only_the_child():
    async with wire(COMMAND, STATELESS) as client:
        assert text_of(await client.call("fork")) == str(-signal.SIGTERM)
        assert text_of(await client.call("linger")) == "finished"
