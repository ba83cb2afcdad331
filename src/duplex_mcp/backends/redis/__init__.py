"""The backend for several workers, and for sessions that outlive them. It needs the `redis` extra."""

from importlib.util import find_spec

if find_spec("redis") is None:
    raise ImportError("The Redis backend needs redis-py: pip install 'duplex-mcp[redis]'", name="redis")

from duplex_mcp.backends.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
