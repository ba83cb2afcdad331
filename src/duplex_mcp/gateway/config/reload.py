"""Applying a changed file to the gateway that is running."""

import asyncio
from dataclasses import replace

from duplex_mcp.client.config import ConfigError
from duplex_mcp.gateway.config import models
from duplex_mcp.gateway.config.builder import (
    EXTENSION_KEYS,
    Gateway,
    audit_options,
    build,
    extension_for,
    include_options,
)
from duplex_mcp.gateway.config.values import GatewayConfig
from duplex_mcp.gateway.options import ProxyOptions, logger
from duplex_mcp.gateway.proxy import Proxy, options_in
from duplex_mcp.protocol.errors import FORBIDDEN, INVALID_PARAMS, RESOURCE_NOT_FOUND, MCPError
from duplex_mcp.server import registration
from duplex_mcp.server.features.base import KINDS
from duplex_mcp.server.features.include import Mount
from duplex_mcp.server.features.translation import ArgumentChanges
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.revocations import RIGHTS_CHANGED
from duplex_mcp.server.runtime.services import Services
from duplex_mcp.server.server import state_of
from duplex_mcp_types.method_names import PROMPTS_GET, RESOURCES_READ, TOOLS_CALL

_REFUSALS = (FORBIDDEN, INVALID_PARAMS, RESOURCE_NOT_FOUND)  # any other error says nothing of the caller's rights


def check_change(old: GatewayConfig, new: GatewayConfig) -> None:
    """Raise ConfigError unless a gateway that serves `old` can go over to `new`. What is new is tried out first."""
    if problems := [problem for key, problem in new.problems.items() if key not in old.problems]:
        raise ConfigError(problems[0])
    if not new.entries:
        raise ConfigError("it has no server that can be used")
    before, after = _fixed_settings(old.settings), _fixed_settings(new.settings)
    if key := next((key for key in before if before[key] != after[key]), None):
        raise ConfigError(f"a change to {key} needs a restart")
    # A server needs no trial, since its Proxy starts even while it is down. The other entries' names may clash.
    tried = {key: entry for key, entry in new.entries.items() if entry.source.kind != "server"}

    async def try_out() -> None:
        async with (gateway := build(replace(new, entries=tried))).server.running():
            for key, problem in (await gateway.unread_documents()).items():
                if not _keeps_source(key, old, new):
                    raise ConfigError(problem)

    try:
        build(new)
        if _changed_extensions(old, new) or any(_names_of(key, old) != _names_of(key, new) for key in tried):
            asyncio.run(try_out())
    except (ImportError, MCPError, OSError, ValueError) as error:
        raise ConfigError(str(error)) from None


def _names_of(key: str, config: GatewayConfig) -> object:
    """All that decides what an entry's features are called."""
    entry = config.entries.get(key)
    return entry and (entry.source, entry.prefix, {each: tool.name for each, tool in entry.tools.items() if tool.name})


def _fixed_settings(settings: models.Settings) -> dict[str, object]:
    """Those that are read only at the start."""
    auth = settings.auth
    issued = auth and (auth.login or auth.jwt)
    return {
        "whether there is `auth`": auth is None,
        "the identity provider in `auth`": issued and (type(issued), issued.given(without=["groups_claim", "admit"])),
        "`url`": settings.url,
        "`secret_keys`": settings.secret_keys,
        "`limits`": settings.limits,
        "`log.format`": settings.log and settings.log.format,
        "`log.access`": settings.log and settings.log.access,
        "`drain_delay`": settings.drain_delay,
    }


def _keeps_source(key: str, old: GatewayConfig, new: GatewayConfig) -> bool:
    return key in old.entries and key in new.entries and old.entries[key].source == new.entries[key].source


def _changed_extensions(old: GatewayConfig, new: GatewayConfig) -> list[str]:
    return [key for key in EXTENSION_KEYS if getattr(old.settings, key) != getattr(new.settings, key)]


async def apply_change(gateway: Gateway, old: GatewayConfig, new: GatewayConfig) -> None:
    """Go over to a file that `check_change` has passed. Nothing is awaited until all of it is in force."""
    state = state_of(gateway.server)
    catalog, services = state.catalog, state.running_services()
    upstreams = options_in(catalog)
    _replace_entries(gateway, old, new, services)
    if gateway.users and new.settings.auth:
        gateway.users.replace(new.settings.auth)
    departed = gateway.users.take_departed() if gateway.users else set()
    if old.settings.audit != new.settings.audit:
        gateway.audit.switch(**audit_options(new.settings))
    for key in _changed_extensions(old, new):
        if extension := gateway.extensions.pop(key, None):
            registration.remove_extension(catalog, extension)
        if extension := extension_for(key, new.settings):
            registration.add_extension(catalog, extension)
            gateway.extensions[key] = extension
    for kind in KINDS:
        catalog.changed(kind)
    services.messenger.receive({"type": RIGHTS_CHANGED})
    await asyncio.gather(*(_stop_if_refused(call, gateway, services) for call in services.calls))
    if departed:
        upstreams += [each for each in options_in(catalog) if not any(each is known for known in upstreams)]
        await asyncio.gather(*(_sign_out(departed, each, services) for each in upstreams if each.login))


async def _sign_out(owners: set[str], upstream: ProxyOptions, services: Services) -> None:
    """Revoke and delete these owners' logins, except any that another gateway on the same backend uses."""
    from duplex_mcp.gateway.login.logins import Logins
    from duplex_mcp.gateway.login.store import LoginStore, subject_of, user_key

    problem = "%r may still be signed in at %r. To end that, use `duplex-mcp logins revoke`: %s"
    for owner in owners:
        try:
            # The upstream's own Proxy may not have started yet, or may have been removed with the user.
            store = LoginStore(upstream, services.backend, services.keyring, services.messenger.worker_id)
            if others := await store.end_use(user_key(owner)):
                logger.warning(problem, subject_of(owner), upstream.name, f"the gateway {others[0]} uses that login")
            else:
                await Logins(upstream, store).withdraw(user_key(owner), cause="your login was withdrawn")
        except (MCPError, ValueError) as error:
            logger.error(problem, subject_of(owner), upstream.name, error)


def _replace_entries(gateway: Gateway, old: GatewayConfig, new: GatewayConfig, services: Services) -> None:
    """Include every entry anew, in the file's order. One whose source is the same keeps its provider."""
    server, catalog, mounts_of = gateway.server, state_of(gateway.server).catalog, gateway.mounts_of
    earlier = dict(gateway.sources)
    mounts = [mount for source in earlier.values() for mount in mounts_of(source)]
    sources = {
        key: earlier[key] if _keeps_source(key, old, new) and mounts_of(earlier[key]) else entry.source.make(key)
        for key, entry in new.entries.items()
    }
    try:
        for key, entry in new.entries.items():
            server.include(sources[key], **include_options(entry, new, gateway.users))
    except Exception:  # such as a clash of names
        for source in sources.values():
            for mount in [each for each in mounts_of(source) if each not in mounts]:
                catalog.unmount(mount)
        raise
    for mount in mounts:
        catalog.unmount(mount)
    for key, source in earlier.items():
        if isinstance(source, Proxy) and sources.get(key) is not source:
            source._retire(services)
    gateway.sources.clear()
    gateway.sources.update(sources)


async def _stop_if_refused(call: Call, gateway: Gateway, services: Services) -> None:
    """End a running call that its caller could no longer make as it was made."""
    caller = call.exchange.caller
    is_refused = bool(gateway.users and caller.principal and not gateway.users.still_admits(caller))
    if is_refused or await _is_refused(call, services):
        problem = "The gateway no longer allows this call, so it was stopped. It may have had its effect."
    elif name := _outdated_tool(call, gateway):
        problem = f"The gateway changed {name!r} before it was confirmed, so it was not run. Call it again."
    else:
        return
    if not call.over:
        user = caller.principal.subject if caller.principal else "the local user"
        logger.warning("A call of %r was stopped, since the changed file no longer allows it", user)
        call.cancel(MCPError(FORBIDDEN, problem))


async def _is_refused(call: Call, services: Services) -> bool:
    if call.exchange.method in (TOOLS_CALL, PROMPTS_GET, RESOURCES_READ):
        try:
            await services.check_access(call.exchange, {**(call.access or {}), "provided": True})
        except MCPError as error:
            return error.code in _REFUSALS and not error.upstream
    return any([await _is_refused(inner, services) for inner in call.inner])


def _outdated_tool(call: Call, gateway: Gateway) -> str | None:
    """The tool whose confirmation is open, if its name now stands for another server, tool or fixed argument."""
    if (feature := call.feature) and feature.confirm and not call.has_run:
        own_name, mounts = feature.original.name, gateway.mounts_of(feature.mount.source.wraps[0])
        if _meaning(feature.mount, own_name) not in [_meaning(mount, own_name) for mount in mounts]:
            return str(feature.name)
    return next((name for inner in call.inner if (name := _outdated_tool(inner, gateway))), None)


def _meaning(mount: Mount, tool: str) -> object:
    changes = mount.tools.argument_changes(tool) if mount.tools else ArgumentChanges({}, {}, {}, frozenset())
    return mount.outer_name("tool", tool), changes._replace(descriptions={})
