"""A large OpenAPI document as tools: from the start of the process to the end of its first list."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from benchmarks.answers import BenchmarkError, expect, result_of
from benchmarks.caller import HANDSHAKE
from benchmarks.processes import OURS, ROOT, SERVERS, spawned
from benchmarks.trials import Figures, Sampler

FILES = {OURS: "ours_openapi.py", "fastmcp": "fast_openapi.py"}
VERSION = "24.0.0"
DOCUMENT = ROOT / "build" / f"github-openapi-{VERSION}.json"


def _download() -> None:
    """The npm package unpacks to 400 MB, so only this one file is kept."""
    if not shutil.which("npm"):
        raise BenchmarkError("npm is not on PATH")
    with TemporaryDirectory() as folder:
        command = ["npm", "pack", "--silent", f"@octokit/openapi@{VERSION}"]
        if subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode:
            raise BenchmarkError(f"{' '.join(command)} failed")
        with tarfile.open(next(Path(folder).iterdir())) as package:
            content = package.extractfile("package/generated/api.github.com.json").read()
    DOCUMENT.parent.mkdir(exist_ok=True)
    DOCUMENT.write_bytes(content)


def github_document() -> Path:
    if not DOCUMENT.exists():
        _download()
    return DOCUMENT


async def _request(process: asyncio.subprocess.Process, method: str, params: dict) -> dict:
    process.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n")
    line = bytearray()
    while not line.endswith(b"\n"):
        chunk = await process.stdout.read(2**20)
        expect(bool(chunk), "an answer", "the end of the output")
        line += chunk
    return result_of(msgspec.json.decode(line), 1)


@asynccontextmanager
async def first_list(contender: str) -> AsyncIterator[Sampler]:
    paths = msgspec.json.decode(github_document().read_bytes())["paths"]
    operations = sum("operationId" in operation for item in paths.values() for operation in item.values())

    async def sample(_: float) -> Figures:
        start, tools, params = time.perf_counter(), [], {}
        async with spawned(sys.executable, str(SERVERS / FILES[contender]), str(DOCUMENT)) as process:
            await _request(process, "initialize", HANDSHAKE)
            process.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
            while params is not None:
                page = await _request(process, "tools/list", params)
                tools += page["tools"]
                params = {"cursor": page["nextCursor"]} if page.get("nextCursor") else None
            elapsed = time.perf_counter() - start
            peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])
        names = {tool["name"] for tool in tools if "properties" in tool["inputSchema"]}
        expect(len(names) == operations, f"{operations} tools", len(names))
        return {"ms": elapsed * 1e3, "peak MiB": peak / 1024}

    yield sample
