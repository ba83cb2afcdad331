"""What the decorators take, and the small values that go with them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

from pydantic import GetJsonSchemaHandler
from pydantic_core import CoreSchema
from typing_extensions import TypedDict

from duplex_mcp.protocol import headers
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.features.base import Cache, Visible
from duplex_mcp.server.features.signature import signature_of
from duplex_mcp.server.session import Options, check_timeout, given_options
from duplex_mcp_types import Annotations, Icon, ToolAnnotations

if TYPE_CHECKING:
    from duplex_mcp.extensions.apps.app import App


@dataclass(frozen=True, slots=True)
class Header:
    """A mark on an argument that stateless clients repeat in the HTTP header `Mcp-Param-{name}`.

    For example, `region: Annotated[str, Header("Region")]`.
    """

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
    tags: Collection[str]
    scopes: Collection[str]
    visible: Visible
    timeout: float


class ToolOptions(FeatureOptions, total=False):
    annotations: ToolAnnotations
    app: "App"
    app_only: bool
    confirm: bool
    input_schema: JSONObject
    output_schema: JSONObject
    replay: bool
    durable: bool
    task: bool | Literal["required", "manual"]


class ResourceOptions(FeatureOptions, total=False):
    annotations: Annotations
    mime_type: str


class UncheckedSchema(dict[str, Any]):
    """A schema that is only shown, for a tool that leaves validation to what it calls."""


def checked_options(options: Options, allowed: Any, also_allowed: Collection[str] = ()) -> Options:
    """A decorator's options, checked, with tags and scopes as sets."""
    given: dict[str, Any] = dict(given_options(options, allowed, also_allowed))
    check_instance("cache", given.get("cache"), Cache)
    for name in given.keys() & {"tags", "scopes"}:
        given[name] = name_set(name, given[name])
    if "visible" in given:
        given["visible"] = checked_rule(given["visible"])
    if "timeout" in given:
        check_timeout("timeout", given["timeout"])
    return cast(Options, given)


def name_set(option: str, names: Iterable[str]) -> frozenset[str]:
    """Tags or scopes. A single string is one name, and not a collection of its letters."""
    if type(names) is frozenset:
        return names
    found = frozenset([names] if isinstance(names, str) else names)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"{option} takes strings, not {names!r}")
    return found


def checked_rule(rule: Callable[..., Any] | None) -> Visible | None:
    """A visibility rule as a function of `ctx` and the feature. One that needs only `ctx` may leave the feature out."""
    if rule is None:
        return None
    if callable(rule):
        signature = signature_of(rule)
        with suppress(TypeError):
            signature.bind(None, None)
            return rule
        with suppress(TypeError):
            signature.bind(None)
            return lambda ctx, feature: rule(ctx)
    raise TypeError(f"visible takes a function of (ctx, feature), not {rule!r}")


def check_instance(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a duplex_mcp.{kind.__name__}(...), not {value!r}")
