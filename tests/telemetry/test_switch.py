"""In a new process, since imports and providers are global."""

import subprocess
import sys

PROGRAM = """
import asyncio, sys
from duplex_mcp import Client, Context, Server

server = Server("quiet")

@server.tool
def is_traced(ctx: Context) -> str:
    return str("traceparent" in ctx.params["_meta"])

async def main():
    async with Client(server) as client:
        async def show():
            print((await client.call_tool("is_traced")).content[0].text)

        await show()
        print([name for name in sys.modules if "opentelemetry" in name])

        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        await show()

        trace.set_tracer_provider(TracerProvider())
        await show()

asyncio.run(main())
"""


def test_it_is_not_imported_until_the_sdk_is_and_is_off_until_a_provider_is_set():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60)
    assert (run.stdout.split(), run.stderr) == (["False", "[]", "False", "True"], "")
