"""What the decorators take, and the small values that go with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from pydantic import GetJsonSchemaHandler
from pydantic_core import CoreSchema
from typing_extensions import TypedDict

from duplex_mcp.protocol import headers
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp_types import Annotations, Icon, ToolAnnotations, to_wire


@dataclass(frozen=True, kw_only=True, slots=True)
class Cache:
    """For how many seconds, and by whom, a result may be reused. Only stateless clients are told."""

    ttl: float = 0
    scope: Literal["private", "public"] = "private"

    def __post_init__(self) -> None:
        if not 0 <= self.ttl < float("inf") or self.scope not in ("private", "public"):
            raise ValueError(f'Cache needs a ttl of 0 or more and a scope of "private" or "public", not {self}')


@dataclass(frozen=True, slots=True)
class Header:
    """Has stateless clients mirror an argument in `Mcp-Param-{name}`: `region: Annotated[str, Header("Region")]`."""

    name: str

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), headers.ANNOTATION: self.name}


class FeatureOptions(TypedDict, total=False):
    name: str
    title: str
    description: str
    icons: Sequence[Icon]
    meta: JSONObject
    cache: Cache


class ToolOptions(FeatureOptions, total=False):
    annotations: ToolAnnotations
    input_schema: JSONObject
    output_schema: JSONObject
    replay: bool
    task: bool | Literal["required", "manual"]
    scopes: Sequence[str]


class ResourceOptions(FeatureOptions, total=False):
    annotations: Annotations
    mime_type: str


Options = TypeVar("Options", bound=Mapping[str, object])


def checked_options(options: Options, allowed: Any) -> Options:
    """The options that were given. None stands for one that was left out."""
    if unknown := options.keys() - allowed.__optional_keys__:
        raise TypeError(
            f"Unknown option {min(unknown)!r}: the options are {', '.join(sorted(allowed.__optional_keys__))}"
        )
    check_instance("cache", options.get("cache"), Cache)
    return cast(Options, {name: value for name, value in options.items() if value is not None})


def check_instance(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a duplex_mcp.{kind.__name__}(...), not {value!r}")


def describe(name: str, docstring: str | None, options: FeatureOptions, **particulars: Any) -> JSONObject:
    """A feature's entry in its list."""
    entry = {
        "name": name,
        "title": options.get("title"),
        "description": options.get("description", docstring),
        **particulars,
        "annotations": options.get("annotations"),
        "icons": options.get("icons"),
        "_meta": options.get("meta"),
    }
    return {key: to_wire(value) for key, value in entry.items() if value is not None}


def cache_hints(caches: Sequence[Cache]) -> JSONObject:
    """The wire fields for a result made of parts with these settings: the most cautious of each."""
    public = all(cache.scope == "public" for cache in caches)
    return {"ttlMs": round(min(cache.ttl for cache in caches) * 1000), "cacheScope": "public" if public else "private"}
