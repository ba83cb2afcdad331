"""Where sessions, their event logs and the mail between workers live."""

from duplex_mcp.backends.base import Backend
from duplex_mcp.backends.memory import MemoryBackend

__all__ = ["Backend", "MemoryBackend"]
