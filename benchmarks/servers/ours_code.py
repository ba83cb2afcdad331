"""duplex-mcp, with a provider's tools behind a search and programs."""

from ours_search import Catalogue

from duplex_mcp import Server
from duplex_mcp.extensions.code import CodeMode
from duplex_mcp.extensions.search import ToolSearch

server = Server("bench", extensions=[ToolSearch(embeddings=False), CodeMode()])
server.include(Catalogue())
