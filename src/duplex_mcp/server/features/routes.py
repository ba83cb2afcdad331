"""The HTTP routes of a whole tree of servers, providers and extensions, and who may use each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from duplex_mcp.backends.base import SessionRecord
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.context import Context, as_current, running_context
from duplex_mcp.server.features.base import Provider
from duplex_mcp.server.features.catalog import Catalog
from duplex_mcp.server.features.include import BareFeature, Mount, MountPath, seen_through
from duplex_mcp.server.http_route import HTTPRoute
from duplex_mcp.server.runtime.call import AccessCheck, CheckAborted, RouteCall
from duplex_mcp.server.runtime.exchange import Exchange, ResponseWriter
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types.matrix import REVISIONS


class MountedRoute(NamedTuple):
    """A route, with the mounts that lead to it and the server, provider or extension that has it."""

    route: HTTPRoute
    mounts: MountPath
    owner: object

    async def admits(self, caller: Caller, services: Services) -> bool:
        """Apply the scopes and rules of everything that includes the route, as for a custom method of that name."""
        if self.route.scopes:
            caller.require_scopes(sorted(self.route.scopes))
        # MCP middleware does not run for a route, so a rule that reads what middleware would have set refuses.
        call = AccessCheck(self._exchange(caller), has_values=False)
        for start, mount in enumerate(self.mounts):
            # A feature that is seen through a wrapper no longer carries the rules of the servers inside it.
            if start == 0 or not self.mounts[start - 1].source.is_server:
                feature = seen_through(self.mounts[start:], BareFeature.named("method", self.route.path))
                ctx = Context(call, services, mount.server, {})
                try:
                    if not await as_current(ctx, feature.admits(ctx)):
                        return False
                except CheckAborted:
                    return False
        return True

    @contextmanager
    def context(self, caller: Caller, services: Services, request: object) -> Iterator[Context]:
        """The current context while the route runs. Its `state` is from the lifespan of the route's owner."""
        call = RouteCall(self._exchange(caller), request)
        token = running_context.set(ctx := Context(call, services, self.mounts[-1].server, {}, self.owner))
        try:
            yield ctx
        finally:
            call.end()
            running_context.reset(token)

    def _exchange(self, caller: Caller) -> Exchange:
        peer = SessionRecord(id="", revision=REVISIONS[-1])
        return Exchange(None, self.route.path, {}, peer, caller, ResponseWriter())


def routes_of(catalog: Catalog) -> dict[str, dict[str, MountedRoute]]:
    """Every route in the tree, by path and then by method. Raises ValueError if two clash."""
    table: dict[str, dict[str, MountedRoute]] | None = (memo := catalog.memo).get(routes_of)
    if table is None:
        table, spellings = {}, dict[str, str]()
        for mounted in _routes_in(catalog, (), catalog):
            route = mounted.route
            if (other := spellings.setdefault(shape_of(route.path), route.path)) != route.path:
                raise ValueError(f"The routes {other} and {route.path} differ only in their parameters")
            methods = table.setdefault(route.path, {})
            if any(each.route.public != route.public for each in methods.values()):
                raise ValueError(f"One route at {route.path} is public and another is not: give each its own path")
            for method in route.methods:
                first = methods.setdefault(method, mounted)
                if first.route is not route and first.owner is not mounted.owner:
                    raise ValueError(
                        f"Both {first.mounts[-1].label} and {mounted.mounts[-1].label} have the route "
                        f"{method} {route.path}. A prefix does not change it."
                    )
                if first.owner is mounted.owner and first.route.handler != route.handler:
                    raise ValueError(f"There is already a route {method} {route.path}")
        memo[routes_of] = table
    return table


def shape_of(path: str) -> str:
    """A path without its parameters' names and types. Two of one shape match the same requests."""
    return re.sub(r"\{.*?\}", "{}", path)


def _routes_in(provider: Provider, mounts: MountPath, root: Catalog) -> Iterator[MountedRoute]:
    if isinstance(provider, Mount):
        mounts = (*mounts, provider)
    own = (*mounts, provider.own_mount) if isinstance(provider, Catalog) else mounts
    yield from (MountedRoute(route, own, provider) for route in provider.routes)
    for identifier, extension in provider.settings.extensions.items() if isinstance(provider, Catalog) else ():
        if root.running_extensions[identifier] is extension:
            yield from (MountedRoute(route, own, extension) for route in extension.routes)
    for inner in provider.wraps:
        yield from _routes_in(inner, mounts, root)


def publish_routes(catalog: Catalog) -> None:
    """After a change: check the routes, and give the new ones to each application that serves them."""
    for root in catalog.with_includers():
        routes_of(root)
        for watcher in root.route_watchers:
            watcher()
