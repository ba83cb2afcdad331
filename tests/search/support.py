from duplex_mcp import Feature, Provider, Server
from duplex_mcp.extensions.search import ToolSearch
from duplex_mcp_types import CallToolResult, Tool


class Listed(Feature):
    """The plainest feature: it has no `entry`, and is not constant."""

    kind = "tool"

    def __init__(self, name, description="", schema=None, **more):
        self.name = name
        self.model = Tool.from_wire(
            {"name": name, "description": description, "inputSchema": schema or {"type": "object"}}
        )
        vars(self).update(more)

    @property
    def definition(self):
        return self.model

    async def invoke(self, ctx, arguments):
        return CallToolResult(content=[])


class Catalogue(Provider):
    kinds = ("tool",)

    def __init__(self, tools):
        self.tools = {tool.name: tool for tool in tools}

    async def list(self, kind, ctx, cursor):
        return list(self.tools.values())

    async def get(self, kind, key, ctx):
        return self.tools.get(key)


def searching(*tools, embeddings=False, always=(), **options):
    server = Server("catalogue", extensions=[ToolSearch(embeddings=embeddings, always=always)], **options)
    if tools:
        server.include(Catalogue(tools))
    return server


async def search(client, query, **more):
    result = await client.call_tool("search_tools", {"query": query, **more})
    assert not result.is_error, result
    return result.structured_content["tools"]


async def found(client, query, **more):
    return [tool["name"] for tool in await search(client, query, **more)]


async def listed(client):
    return {tool.name: tool for tool in (await client.list_tools()).tools}
