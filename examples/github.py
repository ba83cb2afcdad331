"""All of GitHub's API behind a search and programs, against a mock that answers with the document's own examples.

    pip install "duplex-mcp[code,openapi]"
    npm pack @octokit/openapi && tar -xzf octokit-openapi-*.tgz package/generated/api.github.com.json
    export GITHUB_DOCUMENT=package/generated/api.github.com.json
    duplex-mcp call examples/github.py search_tools query="create an issue"
    duplex-mcp call examples/github.py run_code code="(await users_get_by_username(username='octocat'))['name']"

For the real GitHub, replace `app=mock` with `headers={"Authorization": "Bearer ..."}`.
"""

import json
import os
import re
from pathlib import Path

from duplex_mcp import Server
from duplex_mcp.extensions.code import CodeMode
from duplex_mcp.extensions.search import ToolSearch
from duplex_mcp.openapi import OpenAPI

DOCUMENT = json.loads(Path(os.environ["GITHUB_DOCUMENT"]).read_bytes())


def resolved(part):
    if "$ref" not in part:
        return part
    _, _, section, name = part["$ref"].split("/")
    return DOCUMENT["components"][section][name]


def example_response(method, path):
    for template in sorted(DOCUMENT["paths"], key=lambda template: template.count("{")):
        operation = DOCUMENT["paths"][template].get(method)
        if operation and re.fullmatch(re.sub(r"\{.*?\}", "[^/]+", template), path):
            status, response = min(operation["responses"].items())
            examples = resolved(response).get("content", {}).get("application/json", {}).get("examples", {})
            return int(status), next((json.dumps(resolved(each)["value"]) for each in examples.values()), "")
    return 404, '{"message": "Not Found"}'


async def mock(scope, receive, send):
    status, body = example_response(scope["method"].lower(), scope["path"])
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": body.encode()})


def github(*extensions):
    server = Server("github", extensions=extensions)
    server.include(OpenAPI(DOCUMENT, app=mock, app_lifespan=False))
    return server


server = github(ToolSearch(), CodeMode())
