"""The settings with which hosts restrict a server. Each check reads one kind, and formats.py says whose it is."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeAlias

from duplex_mcp.client.config.files import ConfigError, find, find_mapping, find_nearest


class ToolRule(NamedTuple):
    """Allows or denies each tool whose name, after `prefix`, fits the pattern."""

    pattern: str
    allows: bool
    prefix: str = ""
    has_wildcards: bool = True
    asks: bool = False
    """Whether it denies only because the host would ask the user first, which nothing here can do."""

    def matches(self, tool: str) -> bool:
        if not self.has_wildcards:
            return tool == self.pattern
        return _fits(self.prefix + tool, self.pattern) or (
            bool(self.prefix) and _fits(self.prefix + _sanitized(tool), self.pattern)
        )


_DENY_ALL = ToolRule("*", allows=False)
_ASKING = ("ask", "ask_user", "confirm", "prompt", "writes")


def _rule(pattern: str, decision: object, prefix: str = "", *, names_server: bool = False) -> ToolRule:
    """A host's decision as a rule. To ask before every tool is what hosts do anyway, so it restricts no server."""
    asks = decision in _ASKING and (names_server or pattern not in ("*", "mcp_*", "mcp__*"))
    return ToolRule(pattern, decision != "deny" and not asks, prefix, asks=asks)


@dataclass(frozen=True, slots=True)
class ToolFilter:
    """Allows a tool unless one of the lists denies it. In each list, the last rule that matches decides."""

    lists: tuple[Sequence[ToolRule], ...]

    def __call__(self, tool: str) -> bool:
        return all(next((rule.allows for rule in reversed(rules) if rule.matches(tool)), True) for rules in self.lists)


@dataclass(kw_only=True, slots=True, repr=False)
class Restrictions:
    """One server, and what the settings that were read so far forbid it. Nothing lifts a restriction again."""

    name: str
    target: str | list[str] | None
    """Its URL or command, or None if its entry is invalid."""
    project: Path | None
    """The project whose file has the entry."""
    plugin: str | None
    is_users_own: bool
    """Whether the entry is in `~/.claude.json`, to which only the user adds servers."""
    is_managed: bool
    """Whether the entry is in an organization's `managed-mcp.json`."""
    is_disabled: bool = False
    sandbox: str | None = None
    """The setting that confines the server's process."""
    tool_rules: list[Sequence[ToolRule]] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """What settings may call the server."""
        return [self.name, f"plugin:{self.plugin}:{self.name}"] if self.plugin else [self.name]

    def is_among(self, names: Iterable[str]) -> bool:
        return not {name.strip().lower() for name in self.names}.isdisjoint(name.strip().lower() for name in names)

    def add(self, rules: Iterable[ToolRule]) -> None:
        """Add a list of rules, without those that are plainly for other servers."""
        starts = ((rule, re.split(r"[*?]", rule.pattern, maxsplit=1)[0]) for rule in rules)
        own = [
            rule
            for rule, start in starts
            if start.startswith(rule.prefix) or (start != rule.pattern and rule.prefix.startswith(start))
        ]
        if not all(rule.allows for rule in own):
            self.tool_rules.append(own)

    @property
    def asks(self) -> bool:
        return any(rule.asks for rules in self.tool_rules for rule in rules)

    def tool_filter(self) -> ToolFilter | None:
        return ToolFilter(tuple(self.tool_rules)) if self.tool_rules else None


Check: TypeAlias = Callable[[object, Restrictions], None]
"""Reads one kind of restriction from the content of a settings file. Raises ConfigError if it is malformed."""

# An entry's own keys, in lower case and without `_` or `-`.
_ALLOWING = re.compile(r"(include|enable|allow)(d|ed)?(tools)?|tools")
_DENYING = re.compile(r"(exclude|disable|disallow|block|deny|denied)(d|ed)?(tools)?")
_OTHER_FILTER = re.compile(r"filter|list|allow|den[yi]|block|[ei][nx]clu|abled?|permi|polic|config|hid|ignor|only")
_NO_FILTER = re.compile(r"cache|always|approv")  # such as `disableToolCache` and `alwaysAllowTools`


def check_entry(entry: object, server: Restrictions, *, exact_names: bool) -> None:
    """The restrictions in an entry itself. Entries are copied between hosts, so every host's spelling counts."""
    if not isinstance(entry, Mapping):
        return
    server.is_disabled |= _is_true(entry.get("disabled")) or _is_false(entry.get("enabled"))
    if _is_on(entry.get("sandboxEnabled", entry.get("sandbox"))):
        server.sandbox = "sandboxEnabled" if "sandboxEnabled" in entry else "sandbox"
    for key in ("experimental_environment", "environment_id"):
        if entry.get(key) not in (None, "local"):
            server.sandbox = key
    modes = {"*": entry.get("default_tools_approval_mode")}
    modes |= {tool: find(each, "approval_mode") for tool, each in find_mapping(entry, "tools").items()}
    server.add(_rule(tool, mode, names_server=True) for tool, mode in modes.items() if mode)
    for key, value in entry.items():
        if "tool" not in (plain := re.sub(r"[-_]", "", str(key).lower())) or value is None:
            continue
        if plain == "tools" and isinstance(value, Mapping):
            _check_tool_table(value, server)
        elif _ALLOWING.fullmatch(plain):
            names = _tool_names(value, key)
            if plain != "tools" or "*" not in names:
                server.add([_DENY_ALL, *(ToolRule(name, True, has_wildcards=not exact_names) for name in names)])
        elif _DENYING.fullmatch(plain):
            server.add(ToolRule(name, False) for name in _tool_names(value, key))
        elif _OTHER_FILTER.search(plain) and not _NO_FILTER.search(plain):
            raise ConfigError(f"`{key}` is a tool filter of an unknown form. Use `includeTools` or `excludeTools`")


def _check_tool_table(table: Mapping[str, object], server: Restrictions) -> None:
    """`tools` as an object: a switch or settings for each tool, or lists such as `include` and `exclude`."""
    switches = []
    for key, value in table.items():
        if isinstance(value, list | tuple) and _ALLOWING.fullmatch(key):
            server.add([_DENY_ALL, *(ToolRule(name, True) for name in _tool_names(value, f"tools.{key}"))])
        elif isinstance(value, list | tuple) and _DENYING.fullmatch(key):
            server.add(ToolRule(name, False) for name in _tool_names(value, f"tools.{key}"))
        elif isinstance(value, bool):
            switches.append(ToolRule(key, value))
        elif not isinstance(value, Mapping):
            raise ConfigError(
                f"`tools.{key}` is a tool filter of an unknown form. Use `includeTools` or `excludeTools`"
            )
        elif _is_false(value.get("enabled")) or _is_true(value.get("disabled")):
            server.add([ToolRule(key, False)])
    server.add(switches)


def rejected_in(*keys: str) -> Check:
    """A list of the servers that must not be used."""

    def check(settings: object, server: Restrictions) -> None:
        server.is_disabled |= server.is_among(_strings(settings, *keys))

    return check


def allowed_in(*keys: str) -> Check:
    """A list of the only servers that may be used."""

    def check(settings: object, server: Restrictions) -> None:
        if find(settings, *keys) is not None:
            server.is_disabled |= not server.is_among(_strings(settings, *keys))

    return check


def all_off_if(*keys: str, equals: Sequence[object]) -> Check:
    """A setting that turns every server off."""

    def check(settings: object, server: Restrictions) -> None:
        server.is_disabled |= find(settings, *keys) in equals

    return check


def sandbox_in(*keys: str) -> Check:
    """A setting that puts the whole host, and so its servers, in a sandbox."""

    def check(settings: object, server: Restrictions) -> None:
        if _is_on(find(settings, *keys)):
            server.sandbox = ".".join(keys)

    return check


def claude_rejections(settings: object, server: Restrictions) -> None:
    """The servers of `.mcp.json` that the user has refused. The user's own server of the same name stays."""
    server.is_disabled |= not server.is_users_own and server.is_among(_strings(settings, "disabledMcpjsonServers"))


def claude_server_lists(settings: object, server: Restrictions) -> None:
    """`deniedMcpServers` and `allowedMcpServers`, whose items give a server's name, command or URL."""

    def fits(item: object, key: str) -> bool:
        if (value := find(item, key)) is None:
            return False
        if key == "serverName":
            return value in server.names
        if key == "serverCommand":
            return value == server.target
        url = server.target
        return isinstance(url, str) and any(_fits(each.lower(), str(value).lower()) for each in (url, url + "/"))

    by_target = "serverUrl" if isinstance(server.target, str) else "serverCommand"
    denied, allowed = (
        [{"serverName": item} if isinstance(item, str) else item for item in _items(settings, key)]
        for key in ("deniedMcpServers", "allowedMcpServers")
    )
    server.is_disabled |= any(fits(item, key) for item in denied for key in ("serverName", by_target))
    if find(settings, "allowedMcpServers") is not None and server.target:
        # Where the list has commands, or URLs, the right name is not enough for a server of that kind.
        key = by_target if any(find(item, by_target) for item in allowed) else "serverName"
        server.is_disabled |= not any(fits(item, key) for item in allowed)


def claude_plugins(settings: object, server: Restrictions) -> None:
    """`enabledPlugins`, whose keys are `PLUGIN@MARKETPLACE`."""
    for key, is_enabled in find_mapping(settings, "enabledPlugins").items():
        server.is_disabled |= is_enabled is False and key.partition("@")[0] == server.plugin


def claude_permissions(settings: object, server: Restrictions) -> None:
    """`mcp__SERVER` and `mcp__SERVER__TOOL` in `permissions.deny` and `permissions.ask`."""
    for decision in ("deny", "ask"):
        rules = [rule.partition("(")[0] for rule in _strings(settings, "permissions", decision)]
        for name in {*server.names, *map(_sanitized, server.names)}:
            whole = f"mcp__{name}"
            server.add(_rule(f"{whole}__*" if rule == whole else rule, decision, whole + "__") for rule in rules)


def claude_plugins_only(settings: object, server: Restrictions) -> None:
    """`strictPluginOnlyCustomization`, with which an organization allows only plugins' servers and its own."""
    key = "strictPluginOnlyCustomization"
    if not (server.plugin or server.is_managed or (value := find(settings, key)) in (None, False)):
        server.is_disabled |= value is True or "mcp" in _strings(settings, key)


def claude_managed_servers(settings: object, server: Restrictions) -> None:
    """Where there is a `managed-mcp.json`, Claude Code starts the servers of no other file."""
    server.is_disabled |= not server.is_managed


def cursor_permissions(settings: object, server: Restrictions) -> None:
    """`Mcp(SERVER:TOOL)` in `permissions.deny`."""
    found = (re.fullmatch(r"(?i:mcp)\((.*)\)", rule) for rule in _strings(settings, "permissions", "deny"))
    names = [re.sub(r"\s*[,:]\s*", ":", rule[1].strip()) for rule in found if rule]  # also `Mcp(SERVER, TOOL)`
    patterns = [name if ":" in name else name + ":*" for name in names]
    server.add(ToolRule(pattern, False, server.name + ":") for pattern in patterns)


def gemini_enablement(settings: object, server: Restrictions) -> None:
    """The file in which `gemini mcp disable` notes each server by its name."""
    server.is_disabled |= find(settings, server.name.strip().lower(), "enabled") is False


def gemini_trust(settings: object, server: Restrictions) -> None:
    if server.project:
        server.is_disabled |= find_nearest(settings, server.project) == "DO_NOT_TRUST"


def gemini_excluded_tools(settings: object, server: Restrictions) -> None:
    """Lists for all servers, in which a tool has its own name, `SERVER__TOOL` or `mcp_SERVER_TOOL`."""
    names = [*_strings(settings, "tools", "exclude"), *_strings(settings, "excludeTools")]
    for prefix in ("", f"{server.name}__", f"mcp_{_sanitized(server.name)}_"):
        server.add(ToolRule(name.partition("(")[0], False, prefix) for name in names)


def gemini_policies(settings: object, server: Restrictions) -> None:
    """The rules of a policy file. Conditions cannot be checked here: with one, a rule may deny, and never allows."""
    ranked = []
    for rule in _items(settings, "rule"):
        fields = find_mapping(rule)
        is_conditional = not {"argsPattern", "modes", "toolAnnotations", "subagent", "interactive"}.isdisjoint(fields)
        if fields.get("mcpName") not in (None, "*", server.name) or {"commandPrefix", "commandRegex"} & set(fields):
            continue
        prefix = "" if "mcpName" in fields else f"mcp_{_sanitized(server.name)}_"
        priority = given if isinstance(given := fields.get("priority"), int) else 0
        for name in _strings(rule, "toolName") or "*":
            made = _rule(name, fields.get("decision"), prefix, names_server=fields.get("mcpName") == server.name)
            if not (made.allows and is_conditional):
                ranked.append((priority, not made.allows, made))
    server.add(rule for *_, rule in sorted(ranked))


def codex_trust(settings: object, server: Restrictions) -> None:
    if server.project:
        trust = find(find_nearest(find(settings, "projects"), server.project), "trust_level")
        server.is_disabled |= trust == "untrusted"


def codex_requirements(settings: object, server: Restrictions) -> None:
    """An organization's list of the only servers that may be used, each with its program or URL."""
    if find(settings, "mcp_servers") is None or not server.target:
        return
    key, own = ("url", server.target) if isinstance(server.target, str) else ("command", server.target[0])
    required = find(settings, "mcp_servers", server.name, "identity", key)
    if isinstance(required, Mapping) or find(settings, "mcp_server_matchers"):
        raise ConfigError("it allows servers by patterns, which only Codex can check")
    server.is_disabled |= required != own


def zed_profile(settings: object, server: Restrictions) -> None:
    """The tools of the profile in use. Of Zed's own profiles, only `write` starts with all of them."""
    agent = find(settings, "agent") or find(settings, "assistant")
    chosen = str(find(agent, "default_profile") or "write")
    profile = find_mapping(agent, "profiles", chosen)
    rules = [ToolRule("*", bool(profile.get("enable_all_context_servers", chosen == "write")))]
    for tool, is_on in find_mapping(profile, "context_servers", server.name, "tools").items():
        rules.append(ToolRule(tool, is_on is True, has_wildcards=False))
    server.add(rules)


def zed_permissions(settings: object, server: Restrictions) -> None:
    """`agent.tool_permissions`, in which a tool is `mcp:SERVER:TOOL`."""
    permissions, prefix = find(settings, "agent", "tool_permissions"), f"mcp:{server.name}:"
    rules = [ToolRule("*", find(permissions, "default") != "deny")]
    for key, rule in find_mapping(permissions, "tools").items():
        if find(rule, "always_deny"):
            rules.append(ToolRule(key, False, prefix))
        elif decision := find(rule, "default"):
            rules.append(_rule(key, decision, prefix))
        if find(rule, "always_confirm"):
            rules.append(_rule(key, "confirm", prefix))
    server.add(rules)


def opencode_permissions(settings: object, server: Restrictions) -> None:
    """`tools` and `permission`, in which a tool is `SERVER_TOOL`. Those of the default agent come last."""
    rules, prefix = [], _sanitized(server.name) + "_"
    for scope in (settings, find(settings, "agent", str(find(settings, "default_agent") or "build"))):
        rules += [ToolRule(key, not _is_false(on), prefix) for key, on in find_mapping(scope, "tools").items()]
        permission = find(scope, "permission")
        for key, value in ({"*": permission} if isinstance(permission, str) else find_mapping(permission)).items():
            if action := value if isinstance(value, str) else find(value, "*"):
                rules.append(_rule(key, action, prefix))
        for rule in _items(scope, "permissions"):
            if find(rule, "resource") in (None, "*"):
                rules.append(_rule(str(find(rule, "action")), find(rule, "effect"), prefix))
    server.add(rules)


def _items(settings: object, *keys: str) -> Sequence[object]:
    if (value := find(settings, *keys)) is None:
        return []
    if not isinstance(value, str | list | tuple):
        raise ConfigError(f"`{'.'.join(keys)}` must be a list")
    return [value] if isinstance(value, str) else value


def _strings(settings: object, *keys: str) -> list[str]:
    items = _items(settings, *keys)
    if not all(isinstance(item, str) for item in items):
        raise ConfigError(f"`{'.'.join(keys)}` must be a list of names")
    return list(map(str, items))


def _tool_names(value: object, key: str) -> list[str]:
    """Copilot takes names with commas between them, and Gemini a name with parameters in parentheses."""
    names = _strings({key: value.split(",") if isinstance(value, str) else value}, key)
    if any("$" in name or "{" in name for name in names):
        raise ConfigError(f"`{key}` has a variable. Write the names of the tools")
    return [name.partition("(")[0].strip() for name in names]


def _fits(text: str, pattern: str) -> bool:
    """Only `*` and `?` are wildcards."""
    return fnmatchcase(text, pattern.replace("[", "[[]")) if "*" in pattern or "?" in pattern else text == pattern


def _sanitized(name: str) -> str:
    """A name as hosts show it to a model."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def _is_false(value: object) -> bool:
    return str(value).lower() in ("false", "0", "no", "off")


def _is_on(value: object) -> bool:
    """A switch, the name of a sandbox program, or an object of settings."""
    return bool(value) and not _is_false(value) and not _is_false(find(value, "enabled"))
