"""Run by `nox -s release`, beside a copy of examples/deploy.py: does an installed duplex-mcp serve it?"""

import asyncio
import re
import subprocess
from importlib.resources import files

from duplex_mcp import Client


async def deploy(target, revision):
    async with Client(target, revision=revision, on_elicit=lambda _: {"environment": "dev", "confirm": True}) as client:
        text = (await client.call_tool("deploy", {"service": "api"})).content[0].text
    assert text.endswith("is on dev"), text
    print(f"{revision}: {text}")


for package in ("duplex_mcp", "duplex_mcp_types"):
    assert "site-packages" in str(files(package)) and (files(package) / "py.typed").is_file()
assert list((files("duplex_mcp") / "backends" / "redis" / "lua").iterdir())

command = ["duplex-mcp", "run", "deploy.py"]
with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
    try:
        url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+/mcp", line)))
        for target in (url, [*command, "--stdio"]):
            for revision in ("2025-11-25", "2026-07-28"):
                asyncio.run(deploy(target, revision))
    finally:
        server.terminate()
