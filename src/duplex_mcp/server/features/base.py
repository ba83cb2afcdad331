"""The two interfaces through which a server offers anything: `Feature` and `Provider`."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import duplex_mcp_types as types
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.arguments import ArgumentValidator, InvalidArgumentsError
from duplex_mcp_types import method_names

if TYPE_CHECKING:
    from duplex_mcp.server.extension import Extension
    from duplex_mcp.server.http_route import HTTPRoute
    from duplex_mcp_types import wire

T = TypeVar("T")

FeatureKind: TypeAlias = Literal["tool", "prompt", "resource", "template"]
"""The four kinds of feature."""
Definition: TypeAlias = types.Tool | types.Prompt | types.Resource | types.ResourceTemplate

KINDS: tuple[FeatureKind, ...] = ("tool", "prompt", "resource", "template")
DEFINITIONS: dict[FeatureKind, type[Definition]] = {
    "tool": types.Tool,
    "prompt": types.Prompt,
    "resource": types.Resource,
    "template": types.ResourceTemplate,
}
KEY_FIELDS: dict[FeatureKind, str] = {"tool": "name", "prompt": "name", "resource": "uri", "template": "uriTemplate"}
"""The field of a definition by which a request asks for it."""
LIST_FIELDS: dict[FeatureKind, str] = {
    "tool": "tools",
    "prompt": "prompts",
    "resource": "resources",
    "template": "resourceTemplates",
}
LIST_METHODS: dict[str, FeatureKind] = {
    method_names.TOOLS_LIST: "tool",
    method_names.PROMPTS_LIST: "prompt",
    method_names.RESOURCES_LIST: "resource",
    method_names.RESOURCES_TEMPLATES_LIST: "template",
}
LIST_CHANGED: dict[FeatureKind, str] = {
    "tool": method_names.NOTIFICATIONS_TOOLS_LIST_CHANGED,
    "prompt": method_names.NOTIFICATIONS_PROMPTS_LIST_CHANGED,
    "resource": method_names.NOTIFICATIONS_RESOURCES_LIST_CHANGED,
    "template": method_names.NOTIFICATIONS_RESOURCES_LIST_CHANGED,
}

ALWAYS_VISIBLE = "always_visible"
"""An option of a tool that only leads to the caller's other tools. Its server's own `visible` rule does not hide it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Cache:
    """Cache hints: for how many seconds, and by whom, a result may be reused. Only stateless clients are told."""

    ttl: float = 0
    scope: Literal["private", "public"] = "private"

    def __post_init__(self) -> None:
        if not 0 <= self.ttl < float("inf") or self.scope not in ("private", "public"):
            raise ValueError(f'Cache needs a ttl of 0 or more and a scope of "private" or "public", not {self}')


def cache_hints(caches: Sequence[Cache]) -> wire.CacheableResult:
    """The wire fields for a result made of parts with these settings: the most cautious of each."""
    public = all(cache.scope == "public" for cache in caches)
    return {"ttlMs": round(min(cache.ttl for cache in caches) * 1000), "cacheScope": "public" if public else "private"}


Suggestions: TypeAlias = types.Completion | str | Iterable[object] | None
OnUpdate: TypeAlias = Callable[[str], Awaitable[None]]


class Feature:
    """A tool, prompt, resource or resource template. It needs `name`, `kind`, `definition` and `invoke`."""

    name: str
    kind: FeatureKind
    tags: frozenset[str] = frozenset()
    """Labels for `visible` rules to read."""
    scopes: frozenset[str] = frozenset()
    """The scopes that a caller needs."""
    visible: Visible | None = None
    """Its own rule for who may know of it."""
    timeout: float | None = None
    """Seconds that `invoke` may take."""
    cache: Cache | None = None
    """Its cache hints, if not the server's."""
    options: Mapping[str, Any] = MappingProxyType({})
    """The values of extensions' options."""
    entry: JSONObject | None = None
    """The definition as wire data, which saves the time of making a model."""
    is_constant: bool = False
    """Whether this object never changes and returns only JSON data, which saves the server checking both."""
    is_builtin: bool = False
    """Whether the SDK has added it to its provider's own, so that no lock and no pattern of `tools` applies to it."""
    upstream_name: str | None = None
    """What an upstream server calls it, which need not be its `name` here."""
    guard: Callable[[Context], Awaitable[None]] | None = None
    """Raises for a caller whom `invoke` would refuse. It is asked where access is needed and `invoke` does not run."""
    watch: Callable[[Context, str, OnUpdate], AbstractAsyncContextManager[object]] | None = None
    """Entered for each client that subscribes to the URI, until it stops. `on_update(uri)` tells that client alone."""

    @property
    def definition(self) -> Definition:
        """Its entry in the list."""
        if self.entry is None:
            raise NotImplementedError(f"{type(self).__name__} needs a `definition`")
        return DEFINITIONS[self.kind].from_wire(self.entry)

    def validate(self, arguments: JSONObject) -> JSONObject:
        """Check a client's arguments against the definition, and return those to use."""
        entry = self.entry or self.definition.to_wire()
        if self.kind == "tool":
            return _validator(json.dumps(entry["inputSchema"])).check(arguments)
        required = [each["name"] for each in entry.get("arguments", ()) if each.get("required")]
        if missing := [f"{name}: Field required" for name in required if name not in arguments]:
            raise InvalidArgumentsError("\n".join(missing))
        return arguments

    async def invoke(self, ctx: Context, arguments: JSONObject) -> types.Model | JSONObject:
        """Run it, and return the protocol's result, as a model or as wire data.

        The arguments of a resource or a template are `{"uri": ...}`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an `invoke`")

    async def complete(self, ctx: Context, argument: str, value: str, arguments: JSONObject) -> Suggestions:
        """Suggest values for an argument. With None, the server's completion functions are asked."""
        return None


@lru_cache(maxsize=256)
def _validator(schema: str) -> ArgumentValidator:
    """A provider may make its features anew for each request, so validators are found by the schema's text."""
    return ArgumentValidator(json.loads(schema))


Visible: TypeAlias = Callable[[Context, Feature], bool | Awaitable[bool]]
"""A rule that says whether this caller may know of this feature."""


class Page(NamedTuple):
    """Part of a provider's list. `cursor` leads to the next part, and is None on the last."""

    features: Sequence[Feature]
    cursor: str | None = None


class Provider:
    """A source of features for `server.include`. It may be slow, paged, and different for each caller."""

    kinds: Collection[str] = KINDS
    """The kinds of feature that it may have. The server's capabilities follow from them."""
    schemes: Collection[str] | None = None
    """The schemes of its URIs, or None for any."""
    simplifies_names: bool = False
    """Whether it lists a tool such as `a.b` as `a_b`. A rule of `include(tools=...)` may then use either name."""
    extensions: Collection[Extension] = ()
    """The extensions that the including server gains."""
    routes: Collection[HTTPRoute] = ()
    """The HTTP routes that the including server gains. A prefix does not change their paths."""
    wraps: Sequence[Provider] = ()
    """The providers that it is made of. The server runs their lifespans and gains their extensions."""

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Page | Sequence[Feature]:
        """The features of one kind: all of them, or one page."""
        raise NotImplementedError(f"{type(self).__name__} needs a `list`")

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        """The feature with this name, URI or URI template. For a URI it may be a template that matches."""
        raise NotImplementedError(f"{type(self).__name__} needs a `get`")

    def get_at_once(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        """What `get` would return, if that is known without waiting. With None, `get` is asked."""
        return None

    def keys(self, kind: FeatureKind) -> Collection[str]:
        """The names or URIs that it always has, so that a clash with another source stops the start."""
        return ()

    def lifespan(self, on_change: Callable[[FeatureKind], None]) -> AbstractAsyncContextManager[object]:
        """Entered while the server runs. `on_change(kind)` tells clients that a list changed, from any thread."""
        return nullcontext()


def with_defaults(instance: T, base: type[T]) -> T:
    """A feature or provider need not subclass `base`. This gives one that does not the members that it lacks."""
    return instance if isinstance(instance, base) else cast(T, _WithDefaults(instance, base))


class _WithDefaults:
    def __init__(self, instance: object, base: type) -> None:
        self._instance = instance
        self._base = base

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._instance, name):
            return getattr(self._instance, name)
        default = inspect.getattr_static(self._base, name)
        return default.__get__(self) if hasattr(default, "__get__") else default

    def __repr__(self) -> str:
        return repr(self._instance)
