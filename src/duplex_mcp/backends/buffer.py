"""What a full buffer gives up. Both backends decide it here."""

from collections.abc import Sequence

from duplex_mcp.backends.base import Event, Kind
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import MCPError, limit_exceeded


def overflow(count: int, size: int, limits: Limits) -> MCPError | None:
    """The refusal for a buffer of this many events and bytes, if it is past a limit."""
    if count > limits.buffer_messages:
        return limit_exceeded("buffer_messages", limits.buffer_messages)
    if size > limits.buffer_bytes:
        return limit_exceeded("buffer_bytes", limits.buffer_bytes)
    return None


def shed(unsent: Sequence[Event], limits: Limits) -> tuple[set[int], int]:
    """Choose events to remove from an overfull buffer: their indexes, and how many of them the client will miss."""
    newest = {event.data: index for index, event in enumerate(unsent) if event.kind is Kind.CHANGE}
    merged = {index for index, event in enumerate(unsent) if event.kind is Kind.CHANGE and newest[event.data] != index}
    count = len(unsent) - len(merged)
    size = sum(len(event.data) for index, event in enumerate(unsent) if index not in merged)

    # Free a twentieth more than is needed, so that a buffer which stays full is not scanned for every event.
    max_count = limits.buffer_messages - limits.buffer_messages // 20
    max_size = limits.buffer_bytes - limits.buffer_bytes // 20
    dropped: set[int] = set()
    if overflow(count, size, limits):
        for kind in (Kind.LOG, Kind.NOTICE):
            for index, event in enumerate(unsent):
                if count <= max_count and size <= max_size:
                    break
                if event.kind is kind:
                    dropped.add(index)
                    count -= 1
                    size -= len(event.data)
    return merged | dropped, len(dropped)
