"""What the decorators and `include` do to a catalog."""

import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from duplex_mcp.server.extension import Extension, Route
from duplex_mcp.server.features.base import FeatureKind, Provider, Visible, with_defaults
from duplex_mcp.server.features.catalog import Catalog, providers_in
from duplex_mcp.server.features.decorated import CustomMethod
from duplex_mcp.server.features.function import Function
from duplex_mcp.server.features.include import IncludedProvider, Mount, Source
from duplex_mcp.server.features.options import checked_options, checked_rule, name_set
from duplex_mcp.server.features.registry import Registry
from duplex_mcp.server.features.routes import publish_routes
from duplex_mcp.server.features.signature import local_names
from duplex_mcp.server.http_route import HTTPRoute
from duplex_mcp.server.runtime.handlers import Handlers
from duplex_mcp.server.session import Options
from duplex_mcp_types.matrix import METHODS

if TYPE_CHECKING:
    from duplex_mcp.contract.lock import Contract
    from duplex_mcp.server.features.tool_rules import ToolRulesByName

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_PREFIX = re.compile(r"[A-Za-z0-9_.-]+")  # the characters that the specification allows in a tool's name


def register(catalog: Catalog, registry: Registry[T], key: str, fn: F, make: Callable[[Function], T]) -> F:
    if not callable(fn):
        raise TypeError(f"Expected a function, not {fn!r}. Options go by keyword, as in name={fn!r}.")
    names = local_names(fn)
    registry.add(key, lambda: make(catalog.function(fn, names)), build=catalog.is_running)
    return fn


def register_feature(catalog: Catalog, kind: FeatureKind, key: str, fn: F, make: Callable[[Function], object]) -> F:
    catalog.check_new_name(kind, key)
    return register(catalog, catalog.decorated.registries[kind], key, fn, make)


def register_method(catalog: Catalog, name: str, fn: F, extension: str | None = None) -> F:
    methods = catalog.decorated.registries["method"]
    return register(catalog, methods, name, fn, lambda function: CustomMethod(name, function, extension))


def add_route(catalog: Catalog, route: HTTPRoute) -> None:
    before, catalog.routes = catalog.routes, (*catalog.routes, route)
    catalog.changed()
    try:
        publish_routes(catalog)
    except Exception:
        catalog.routes = before
        catalog.changed()
        raise


def check_method_name(name: str) -> None:
    """Of the protocol's methods, an application may serve only a client's request for which the SDK has no handler."""
    known = METHODS.get(name)
    if known and not (known.is_request and known.from_client and not hasattr(Handlers, known.python_name)):
        raise ValueError(f"{name} belongs to the protocol: change it with middleware")


def read_options(catalog: Catalog, options: Options, allowed: Any) -> Options:
    """A decorator's options, checked. One that belongs to a built-in extension switches that on."""
    from duplex_mcp.extensions import extension_for  # late, since extensions build on this package

    extensions = catalog.settings.extensions
    options = checked_options(options, allowed, [option for each in extensions.values() for option in each.options])
    given: dict[str, Any] = dict(options)
    configured = set[str]()
    for option in [option for option, value in given.items() if value]:
        owner = next((each for each in extensions.values() if option in each.options), None) or extension_for(option)
        if owner and owner.identifier not in configured:
            configured.add(owner.identifier)
            owner.configure(given)
            if owner.identifier not in extensions:
                add_extension(catalog, owner)
    return cast(Options, given)


def add_built_in(catalog: Catalog, option: str, setting: object) -> None:
    """Switch on the built-in extension that an option of `Server` configures."""
    from duplex_mcp.extensions import extension_for

    if setting is not None and (extension := extension_for(option, setting)):
        add_extension(catalog, extension)


def add_extension(catalog: Catalog, extension: Extension) -> None:
    if Extension not in type(extension).__mro__ or not getattr(extension, "identifier", None):
        raise TypeError(f"An extension is an instance of a subclass of Extension with an identifier, not {extension!r}")
    if extension.identifier in catalog.settings.extensions:
        raise ValueError(f"The server has the extension {extension.identifier!r} already")
    catalog.settings.extensions[extension.identifier] = extension
    for name, fn in extension.methods().items():
        if not isinstance(fn, Route):
            check_method_name(name)
            register_method(catalog, name, fn, extension.identifier)
    if extension.provider is not None:
        include(catalog, extension.provider, prefix=None, visible=None, scopes=(), tags=())
    catalog.changed()
    try:
        publish_routes(catalog)
    except ValueError:
        remove_extension(catalog, extension)
        raise


def _read_lock(lock: "str | os.PathLike[str] | Contract | None") -> "Contract | None":
    if lock is None:
        return None
    from duplex_mcp.contract.lock import Contract, is_being_inspected  # late, since it builds on this package

    if is_being_inspected():
        return None
    return lock if isinstance(lock, Contract) else Contract.read(lock)


def remove_extension(catalog: Catalog, extension: Extension) -> None:
    """Undo `add_extension`. Its lifespan ends once the calls that are running have."""
    del catalog.settings.extensions[extension.identifier]
    for name, fn in extension.methods().items():
        if not isinstance(fn, Route):
            catalog.decorated.registries["method"].remove(name)
    for mount in catalog.wraps:
        if any(each is extension.provider for each in providers_in(mount)):
            catalog.unmount(mount)
    catalog.changed()


def include(
    catalog: Catalog,
    source: Provider,
    prefix: str | None,
    visible: Visible | None,
    scopes: Iterable[str],
    tags: Iterable[str],
    tools: "ToolRulesByName | None" = None,
    lock: "str | os.PathLike[str] | Contract | None" = None,
) -> None:
    if prefix and not (isinstance(prefix, str) and _PREFIX.fullmatch(prefix)):
        raise ValueError(f"A prefix is made of ASCII letters, digits, _, - and ., not {prefix!r}")
    included: Source
    if isinstance(source, Catalog):
        included, label = source, source.own_mount.label
    elif not isinstance(source, type) and all(callable(getattr(source, name, None)) for name in ("list", "get")):
        included = IncludedProvider(source)
        label = f"the provider {type(source).__name__}" + (f" under {prefix!r}" if prefix else "")
    else:
        raise TypeError(f"include takes a Server, or a Provider with `list` and `get`, not {source!r}")
    prefix, rules = f"{prefix}_" if prefix else "", None
    if tools is not None or lock is not None:
        from duplex_mcp.server.features.tool_rules import ToolRules  # late, since its models are slow to build

        plain = with_defaults(source, Provider).simplifies_names
        rules = ToolRules({} if tools is None else tools, _read_lock(lock), label=label, prefix=prefix, plain=plain)
    mount = Mount(
        catalog,
        included,
        label,
        prefix=prefix,
        visible=checked_rule(visible),
        scopes=name_set("scopes", scopes),
        tags=name_set("tags", tags),
        tools=rules,
    )
    catalog.mount(mount)
    try:
        publish_routes(catalog)
        for extension in [each for provider in providers_in(mount) for each in provider.extensions]:
            if extension.identifier not in catalog.settings.extensions:
                add_extension(catalog, extension)
        for root in catalog.with_includers():
            if root.owner.services:  # a server that is not running checks when it starts
                root.build()
                root.report_on_rules()
    except Exception:
        catalog.unmount(mount)
        raise
