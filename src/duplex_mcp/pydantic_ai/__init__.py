"""A client's tools for a pydantic-ai agent, and a pydantic-ai model for a server's sampling."""

from importlib.util import find_spec

if find_spec("pydantic_ai") is None:
    raise ImportError('duplex_mcp.pydantic_ai needs: pip install "duplex-mcp[pydantic-ai]"')

from duplex_mcp.pydantic_ai.sampling import ModelSampler
from duplex_mcp.pydantic_ai.toolset import ClientToolset

__all__ = ["ClientToolset", "ModelSampler"]
