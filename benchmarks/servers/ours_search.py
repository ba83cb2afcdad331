"""duplex-mcp, with a provider's tools behind a search."""

from catalogue import entries

from duplex_mcp import Feature, Provider, Server
from duplex_mcp.extensions.search import ToolSearch


class Listed(Feature):
    kind = "tool"

    def __init__(self, entry):
        self.name, self.entry = entry["name"], entry

    async def invoke(self, ctx, arguments):
        return {"content": [{"type": "text", "text": f"{self.name} {arguments['id']};"}]}


class Catalogue(Provider):
    kinds = ("tool",)

    def __init__(self):
        self.tools = {entry["name"]: Listed(entry) for entry in entries()}

    async def list(self, kind, ctx, cursor):
        return [*self.tools.values()]

    async def get(self, kind, key, ctx):
        return self.tools.get(key)


server = Server("bench", extensions=[ToolSearch(embeddings=True)])
server.include(Catalogue())
