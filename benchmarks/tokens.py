"""The tokens that one task on GitHub's API puts before a model: `python -m benchmarks.tokens`.

No model runs. The calls are those of one that makes no mistake, and each text counts once. docs/code.md has the method.
"""

import asyncio
import json
import os
import subprocess

from benchmarks.answers import expect
from benchmarks.measures.openapi import github_document
from benchmarks.processes import ROOT
from duplex_mcp import Client
from duplex_mcp.extensions.code import CodeMode
from duplex_mcp.extensions.search import ToolSearch

TOKENIZER = "js-tiktoken@1.0.21"
COUNT = """
const encoding = require("js-tiktoken").getEncoding("o200k_base");
const texts = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(texts.map((text) => encoding.encode(text).length)));
"""

REPO = {"owner": "octocat", "repo": "Hello-World"}
STEPS = [
    ("list repository issues", "issues_list-for-repo", {**REPO, "state": "open"}),
    ("get a user by username", "users_get-by-username", {"username": "octocat"}),
    ("create an issue comment", "issues_create-comment", {**REPO, "issue_number": 1347, "body": "Thanks, monalisa"}),
]
PROGRAM = """\
issue = (await issues_list_for_repo(owner="octocat", repo="Hello-World", state="open"))[0]
assert issue["user"]
author = await users_get_by_username(username=issue["user"]["login"])
comment = await issues_create_comment(
    owner="octocat", repo="Hello-World", issue_number=issue["number"], body=f"Thanks, {author['name']}"
)
comment["html_url"]
"""


def compact(data: object) -> str:
    return json.dumps(data, separators=(",", ":"), ensure_ascii=False)


def count_tokens(texts: list[str]) -> list[int]:
    folder = ROOT / "build" / "tokenizer"
    if not folder.exists():
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, TOKENIZER], check=True)
    return json.loads(subprocess.check_output(["node", "-e", COUNT], input=json.dumps(texts).encode(), cwd=folder))


async def transcript(client: Client, way: str) -> list[str]:
    """The list of tools, the searches with their results, and the calls with theirs."""

    async def call(name: str, arguments: dict, wanted: str = "") -> str:
        result = await client.call_tool(name, arguments)
        text = "\n".join(block.text for block in result.content)
        expect(not result.is_error and wanted in text, f"a result of {name} {wanted}", text[:500])
        return compact({"name": name, "arguments": arguments}) + text

    fields = ("name", "description", "inputSchema")
    tools = [{field: tool.to_wire().get(field) for field in fields} async for tool in client.iter_tools()]
    if way == "plain list":
        return [compact(tools), "", "".join([await call(name, arguments) for _, name, arguments in STEPS])]
    searches = [await call("search_tools", {"query": query}, f'"name":"{name}"') for query, name, _ in STEPS]
    if way == "search":
        calls = [await call("call_tool", {"name": name, "arguments": arguments}) for _, name, arguments in STEPS]
    else:
        calls = [await call("run_code", {"code": PROGRAM}, "#issuecomment")]
    return [compact(tools), "".join(searches), "".join(calls)]


async def main() -> None:
    os.environ["GITHUB_DOCUMENT"] = str(github_document())
    from examples.github import github

    ways = {"plain list": [], "search": [ToolSearch()], "search and a program": [ToolSearch(), CodeMode()]}
    print("| With | The list of tools | Searches | Calls and results | Total |\n|---|---|---|---|---|")
    for way, extensions in ways.items():
        async with Client(github(*extensions)) as client:
            counts = count_tokens(await transcript(client, way))
        print(f"| {way.capitalize()} | {' | '.join(f'{count:,}' for count in (*counts, sum(counts)))} |")


if __name__ == "__main__":
    asyncio.run(main())
