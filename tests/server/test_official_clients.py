"""The official Python and TypeScript clients complete examples/deploy.py. Build #1 shows that it was built once."""

import json
import subprocess

import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client

from tests.support import needs
from tests.support.serving import CLI, file_serving
from tests.support.wire import SESSION, STATELESS

DEPLOY = str(needs.ROOT / "examples" / "deploy.py")
LOGS = ["Building api from file:///work", "Shipped!"]

pytestmark = pytest.mark.parametrize(
    ("target", "mode", "revision"),
    [
        ("/mcp", "legacy", SESSION),
        ("/sse", "legacy", SESSION),
        ("stdio", "legacy", SESSION),
        ("/mcp", "auto", STATELESS),
        ("stdio", "auto", STATELESS),
    ],
    indirect=["target"],
)


@pytest.fixture
def target(request):
    if request.param == "stdio":
        yield [*CLI, "run", DEPLOY, "--stdio"]
    else:
        with file_serving(DEPLOY) as process:
            yield [process.url + request.param]


async def test_python(target, mode, revision):
    logs, progress = [], []

    async def on_log(params):
        logs.append(params.data)

    async def on_progress(done, total, message):
        progress.append(message)

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///work")])

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"environment": "dev", "confirm": True})

    async def sample(context, params):
        return types.CreateMessageResult(role="assistant", model="test", content=types.TextContent(text="Shipped!"))

    first, *arguments = target
    server = StdioServerParameters(command=first, args=arguments) if arguments else first
    async with Client(
        sse_client(first) if first.endswith("/sse") else server,
        mode=mode,
        log_level="info",
        logging_callback=on_log,
        list_roots_callback=roots,
        elicitation_callback=elicit,
        sampling_callback=sample,
    ) as client:
        result = await client.call_tool("deploy", {"service": "api"}, progress_callback=on_progress)
        status = await client.read_resource("deploy://api")
        assert client.protocol_version == revision
    assert result.content[0].text == status.contents[0].text == "api#1 is on dev"
    assert (logs, progress) == (LOGS, ["built", "shipped"])


def test_typescript(target, mode, revision):
    command = [needs.node(), needs.NODE_PEERS / "deploy.mjs", mode, *target]
    seen = json.loads(subprocess.check_output(command, timeout=60))
    assert (seen["revision"], seen["text"], seen["logs"]) == (revision, "api#1 is on dev", LOGS)
    assert {"built", "shipped"} <= set(seen["progress"])
