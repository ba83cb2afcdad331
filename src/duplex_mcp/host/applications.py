"""Choosing what to serve over HTTP from the user's module.

An application may guard its server with auth, guards or middleware. So where one holds the server, that application is
what is served, and where it is not clear which application, the command refuses.
"""

import gc
import inspect
import logging
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import cast

import click
from litestar import Litestar
from litestar.types import ASGIApp

from duplex_mcp.host.namespace import Namespace, includes, outermost
from duplex_mcp.litestar import MCPPlugin, create_app
from duplex_mcp.litestar.plugin import EXPOSURES, Exposure
from duplex_mcp.server.features.signature import signature_of
from duplex_mcp.server.server import Server

_ASGI_SERVER_IMPORT = re.compile(r"(uvicorn|hypercorn|granian|daphne)(\..+)?")
# The usual end of a file, which serves an application as it stands.
_PLAIN_MAIN = re.compile(
    r"""^if __name__ == ["']__main__["']:\s+(import uvicorn\s+)?"""
    r"""uvicorn\.run\(\s*(["'][\w.]+:)?(?P<name>\w+)["']?\s*(,[^#]*?)?\)\s*\Z""",
    re.MULTILINE,
)
# What builds an application, a module from which that can be reached, or an ASGI server that would run one.
_BUILDER_IMPORT = re.compile(
    rf"duplex_mcp\.(litestar|fastapi)((\.\w+)*\.(create_app|MCPPlugin|mount|\*))?|{_ASGI_SERVER_IMPORT.pattern}"
)


@dataclass(frozen=True, slots=True)
class Application:
    """An ASGI application, and the path under which it has mounted each plugin."""

    asgi: ASGIApp
    mounts: dict[Exposure, str]
    parts: frozenset[int]

    @classmethod
    def of(cls, asgi: object) -> "Application":
        parts = list(_parts_of(asgi))
        mounts = {part: prefix for part, prefix in parts if type(part) is Exposure}
        in_order = dict(sorted(mounts.items(), key=lambda item: (item[1], item[0].prefix, item[0].path)))
        return cls(cast(ASGIApp, asgi), in_order, frozenset(id(part) for part, _ in parts))

    @property
    def servers(self) -> list[Server]:
        return list(dict.fromkeys(exposure.server for exposure in self.mounts))

    @property
    def is_unguarded(self) -> bool:
        """Whether it is certain that no auth, guard or middleware stands before its servers."""
        is_plain = type(self.asgi) is Litestar and _is_litestars(self.asgi.asgi_handler)
        return is_plain and not any(exposure.guarded or prefix for exposure, prefix in self.mounts.items())

    def holds(self, other: "Application") -> bool:
        return id(other.asgi) in self.parts


def _is_litestars(handler: object) -> bool:
    """Whether the user has wrapped nothing around an application's handler."""
    return handler.__module__.startswith(("litestar.", "duplex_mcp.litestar."))


def choose(namespace: Namespace, name: str | None) -> Application | Server:
    """The application to serve, or a server that has none."""
    if name is None:
        return _for_servers(namespace, namespace.servers().values())
    value = namespace.get(name)
    if isinstance(value, Server):
        return _for_servers(namespace, [value], named=value)
    app = _checked(namespace, name, value)
    for other_name, other in _applications_in(namespace).items():
        if other.holds(app) and not app.holds(other):
            raise click.ClickException(
                f"{name} is a part of {other_name}, which may guard it: run {namespace.target(other_name)}"
            )
    return app


def _for_servers(
    namespace: Namespace, servers: Collection[Server], named: Server | None = None
) -> Application | Server:
    """The application that serves these servers, or any server if none is given. Failing that, the server alone."""
    exposures = {each for each in EXPOSURES if not servers or any(includes(each.server, one) for one in servers)}
    shown = _applications_in(namespace)
    apps = {name: app for name, app in shown.items() if exposures & app.mounts.keys()}
    if named:
        apps = {name: app for name, app in apps.items() if any(includes(each, named) for each in app.servers)}

    held = {exposure for app in apps.values() for exposure in app.mounts}
    if any(each.guarded or not apps for each in exposures - held):
        raise click.ClickException(
            f"An application that is not at the top level of {namespace.label} serves this Server, and may guard it:"
            " run that application, as FILE_OR_MODULE:OBJECT"
        )
    if not shown and len(servers) < 2 and (builder := _imported_builder(namespace)):
        raise click.ClickException(
            f"{namespace.label} imports {builder} but has no application at its top level, so its guards could be"
            f" lost: assign the application to a name, or run the function that returns it, {namespace.target('NAME')}"
        )
    if shown and (apps or named) and (sign := _sign_of_later_wrapping(namespace, apps, named)):
        way_out = " or ".join(map(namespace.target, apps)) or "an application that you assign to a top-level name"
        raise click.ClickException(
            f"{namespace.label} {sign}, so it may add guards in code that this command does not run. If it adds none,"
            f" run {way_out}. Otherwise run a function that returns the whole application, {namespace.target('NAME')}"
        )
    if len(apps) == 1:
        [(name, app)] = apps.items()
        if named and named not in app.servers:
            raise click.ClickException(
                f"This Server is included in one that {name} serves, and may guard: run {namespace.target(name)}"
            )
        return app
    if all(app.is_unguarded for app in apps.values()):
        return _alone(namespace, named) if named else namespace.only_server()
    choices = ", ".join(map(namespace.target, apps))
    raise click.ClickException(f"{namespace.label} has several applications: choose one of {choices}")


def _sign_of_later_wrapping(namespace: Namespace, apps: dict[str, Application], server: Server | None) -> str | None:
    """What shows that code which has not run may wrap these applications, or this server if it has none."""
    main = _PLAIN_MAIN.search(source := namespace.source())
    is_plain = main and main["name"] in apps and source.count("uvicorn.run") == 1
    if not is_plain and (found := sorted(filter(_ASGI_SERVER_IMPORT.fullmatch, namespace.imports()))):
        return f"imports {found[0]}"
    served = {id(app.asgi) for app in apps.values()} or {id(server)}
    names = {name for name, value in namespace.values.items() if id(value) in served}
    for name, value in namespace.values.items():
        used = sorted(names.intersection(value.__code__.co_names)) if type(value) is FunctionType else []
        if used and not any(id(value) in app.parts for app in apps.values()):
            return f"uses {used[0]} in {name}()"
    return None


def _imported_builder(namespace: Namespace) -> str | None:
    """An import which shows that the user's code builds an application, perhaps in a function that has not run."""
    if found := sorted(filter(_BUILDER_IMPORT.fullmatch, namespace.imports())):
        return found[0]
    # The user's other modules may build it, as in `web.build(server)`.
    builders = (create_app, MCPPlugin, getattr(sys.modules.get("duplex_mcp.fastapi"), "mount", create_app))
    names = {id(builder): builder.__name__ for builder in builders}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] != "duplex_mcp":
            for value in list(vars(module).values()):
                if id(value) in names:
                    return f"{names[id(value)]} (in {name})"
    return None


def _alone(namespace: Namespace, server: Server) -> Server:
    """Refuse a server whose only auth is that of a server that includes it."""
    for name, outer in namespace.all_servers().items():
        if outer.auth and not server.auth and includes(outer, server):
            raise click.ClickException(
                f"This Server is included in {name}, whose auth would be lost: run {namespace.target(name)}"
            )
    return server


def _applications_in(namespace: Namespace) -> dict[str, Application]:
    """The module's applications that hold a server, without those that are inside another."""
    values = namespace.values.items() if EXPOSURES else ()
    by_identity = {id(value): (name, value) for name, value in values if not inspect.ismodule(value)}
    apps = {name: Application.of(value) for name, value in by_identity.values() if _is_asgi_application(value)}
    return outermost({name: app for name, app in apps.items() if app.mounts}, Application.holds)


def _checked(namespace: Namespace, name: str, value: object) -> Application:
    if not _is_asgi_application(value) or not (app := Application.of(value)).mounts:
        raise click.ClickException(f"{namespace.target(name)} is neither a Server nor an application that holds one")
    return app


def _is_asgi_application(value: object) -> bool:
    if not callable(value) or isinstance(value, type):
        return False
    try:
        signature = signature_of(value)
        signature.bind("scope", "receive", "send")
    except (TypeError, ValueError):
        return False
    if not inspect.isroutine(value):
        return True
    # A tool may take three arguments too, so a function is known by their names, or as a decorator's wrapper.
    first = next(iter(signature.parameters.values()))
    return first.kind is first.VAR_POSITIONAL or len({"scope", "receive", "send"} & set(signature.parameters)) > 1


def _parts_of(root: object) -> Iterator[tuple[object, str]]:
    """Every object that an application refers to, with the path at which it is mounted.

    Following references works for any framework or middleware.
    """
    seen = {id(root): root}
    waiting = [(root, "")]
    while waiting:
        value, prefix = waiting.pop()
        yield value, prefix
        kind = type(value)
        if str(kind.__module__).startswith("duplex_mcp.server."):  # it refers to the other applications that serve it
            continue
        if (kind.__module__, kind.__name__) in {("starlette.routing", "Mount"), ("litestar.routes.asgi", "ASGIRoute")}:
            prefix += _mount_path(value)
        for part in _references(value):
            if id(part) not in seen and not _leads_everywhere(part):
                seen[id(part)] = part
                waiting.append((part, prefix))


def _mount_path(route: object) -> str:
    handler = getattr(route, "route_handler", None)
    return str(getattr(route, "path", "")).rstrip("/") if getattr(handler, "is_mount", True) else ""


def _references(value: object) -> list[object]:
    parts = [part for part in gc.get_referents(value) if gc.is_tracked(part)]
    function = value if type(value) is FunctionType else vars(type(value)).get("__call__")
    if isinstance(function, FunctionType) and "send" in function.__code__.co_varnames:
        # A hand-written ASGI wrapper may name the application that it calls as a global.
        parts += [function.__globals__.get(name) for name in function.__code__.co_names]
    return parts


def _leads_everywhere(value: object) -> bool:
    """Whether following its references would reach most of the process, and so other applications."""
    kind = type(value)  # not isinstance, which would wake a lazy proxy
    is_namespace = kind is dict and "__spec__" in value  # type: ignore[operator]
    return is_namespace or issubclass(kind, type | ModuleType | FrameType | logging.Logger)
