"""MCP Apps: a page that a host shows with a tool's result, and that may call the server's tools."""

from collections.abc import Awaitable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any
from weakref import WeakValueDictionary

from duplex_mcp.extensions.apps.app import MIME_TYPE, App
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server.context import Context, services_of
from duplex_mcp.server.extension import Extension
from duplex_mcp.server.features.base import Feature, FeatureKind, Provider, Visible
from duplex_mcp.server.features.catalog import catalog_of
from duplex_mcp.server.features.include import MountedFeature
from duplex_mcp_types import Resource, apps, to_wire

__all__ = ["App", "Apps", "shows_apps"]


class Pages(Provider):
    """A page exists for as long as one of the including server's own tools names it."""

    kinds = ("resource",)
    schemes = ("ui",)

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Sequence[Feature]:
        return list(_pages_of(ctx).values())

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        return _pages_of(ctx).get(normal_uri(key)) if kind == "resource" else None


class AppResource(Feature):
    """A page as a resource. It has the tags and scopes that all its tools have, and is visible if one of them is."""

    kind: FeatureKind = "resource"

    def __init__(self, app: App, tools: Sequence[MountedFeature]) -> None:
        self._app = app
        self._tools = tools
        self.name = app.uri.removeprefix("ui://")
        self.tags = frozenset.intersection(*(tool.tags for tool in tools))
        self.scopes = frozenset.intersection(*(tool.scopes for tool in tools))
        self.visible = self._has_a_visible_tool if all(tool.has_rules for tool in tools) else None

    @property
    def definition(self) -> Resource:
        app = self._app
        return Resource(
            name=self.name,
            uri=app.uri,
            title=app.title,
            description=app.description,
            mime_type=MIME_TYPE,
            meta=app.meta,
        )

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        text = await services_of(ctx).threads.run(self._app.read)
        return {"contents": [{"uri": arguments["uri"], "mimeType": MIME_TYPE, "text": text, "_meta": self._app.meta}]}

    async def _has_a_visible_tool(self, ctx: Context, feature: Feature) -> bool:
        for tool in self._tools:
            if await tool.is_visible(ctx):
                return True
        return False


def _pages_of(ctx: Context) -> dict[str, AppResource]:
    catalog = catalog_of(ctx)
    memo = catalog.memo
    if Pages not in memo:
        tools: dict[App, list[MountedFeature]] = {}
        for tool in map(catalog.own_mount.view, catalog.decorated.registries["tool"]):
            if app := tool.options.get("app"):
                tools.setdefault(app, []).append(tool)
        memo[Pages] = {app.uri: AppResource(app, its_tools) for app, its_tools in tools.items()}
    pages: dict[str, AppResource] = memo[Pages]
    return pages


class Apps(Extension):
    """The MCP Apps extension. A tool's option `app` or `app_only` switches it on."""

    identifier = apps.EXTENSION
    settings = MappingProxyType({"mimeTypes": [MIME_TYPE]})
    in_sessions = True
    options = ("app", "app_only")

    def __init__(self) -> None:
        self.provider = Pages()
        self._apps = WeakValueDictionary[str, App]()

    def configure(self, options: dict[str, Any]) -> None:
        meta = to_wire(options.get("meta", {}))
        ui = apps.McpUiToolMeta.from_wire(meta.get("ui", {}))
        if app := options.get("app"):
            if not isinstance(app, App):
                raise TypeError(f"app must be a duplex_mcp.extensions.apps.App(...), not {app!r}")
            if self._apps.setdefault(app.uri, app) is not app:
                raise ValueError(f"Two apps have the URI {app.uri!r}. Tools that share a page share one App.")
            ui.resource_uri = app.uri
        if options.get("app_only"):
            ui.visibility = ["app"]
            options["visible"] = partial(_only_with_apps, options.get("visible"))
        options["meta"] = {**meta, "ui": ui.to_wire()}


def shows_apps(ctx: Context) -> bool:
    """Whether the caller's host has declared that it shows pages."""
    return ctx.supports(f"extensions.{apps.EXTENSION}")


def page_of(tool: JSONObject) -> str | None:
    """The URI of the page that a tool's definition names."""
    match tool:
        case {"_meta": {"ui": {"resourceUri": str(uri)}}} | {"_meta": {"ui/resourceUri": str(uri)}}:
            return uri
    return None


def audiences_of(tool: JSONObject) -> list[object]:
    """Who may call a tool: the model, an app's page, or both."""
    match tool:
        case {"_meta": {"ui": {"visibility": list(audiences)}}}:
            return audiences
    return ["model", "app"]


def _only_with_apps(own_rule: Visible | None, ctx: Context, feature: Feature) -> bool | Awaitable[bool]:
    """A host that does not know the extension would offer the tool to its model."""
    return shows_apps(ctx) and (own_rule is None or own_rule(ctx, feature))
