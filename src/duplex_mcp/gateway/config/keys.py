"""Telling a host's own keys, which are ignored, from misspellings of the gateway's."""

import re
from collections.abc import Collection
from difflib import get_close_matches

NOTE_PATTERN = r"^([/_$#]|x-)"
"""Keys that mean nothing to the gateway: comments, `$schema`, and places for YAML's anchors."""

_HOST_FILE_KEYS = """
    servers mcp_servers context_servers mcp mcp.servers mcp.inputs settings inputs projects permissions sandbox tools
    excludeTools allowMCPServers excludeMCPServers allowedMcpServers deniedMcpServers disabledMcpServers
    disabledMcpjsonServers enabledMcpjsonServers enableAllProjectMcpServers globalShortcut preferences
    isUsingBuiltInNodeForMcp name version description author theme mode model audio oauth
"""
_HOST_ENTRY_KEYS = """
    command args env environment envFile env_vars inheritEnv inherit_env cwd url httpUrl serverUrl baseUrl path type
    transport transportType headers http_headers env_http_headers bearer_token_env_var headersHelper oauth
    oauth_resource authProviderType targetAudience targetServiceAccount scopes requestInit disabled enabled required
    includeTools excludeTools enabledTools disabledTools allowedTools blockedTools deniedTools enabled_tools
    disabled_tools allowed_tools autoApprove alwaysAllow alwaysLoad trust default_tools_approval_mode sandbox
    sandboxEnabled experimental_environment environment_id startup_timeout_sec startup_timeout_ms tool_timeout_sec
    initTimeout idleTimeout networkTimeout supports_parallel_tool_calls filterMapping watchPaths dev gallery source
    settings extension stderr encoding keep_alive isActive id title description comment version icon tags logging logo
    sse
"""
HOST_FILE_KEYS = frozenset(_HOST_FILE_KEYS.split())
HOST_ENTRY_KEYS = frozenset(_HOST_ENTRY_KEYS.split())
HOST_TOOL_KEYS = frozenset({"approval_mode", "output_token_limit", "disabled"})

# If one of these were ignored for being at the wrong level, the gateway would serve without that guard.
GUARDS = ("allow", "audit", "confirm", "groups", "jwt", "lock", "login", "users")
_LONGER_FORMS = re.compile(r"(audit|lock|confirm)(log|file|path|ation)s?|allow(ed)?(users|groups)?")


def is_note(key: str) -> bool:
    return re.match(NOTE_PATTERN, key) is not None


def _plain(key: str) -> str:
    return re.sub(r"[-_\s]", "", key.lower())


def is_misspelt(key: str, own: Collection[str], of_hosts: Collection[str], *, is_strict: bool) -> bool:
    """Whether a key that is not in `own` is a mistake.

    Hosts add keys all the time, so in a plain host's file only one that resembles ours is. With `is_strict`, for a
    file that has keys of the gateway's, every key is that no host is known to have.
    """
    plain = _plain(key)
    if is_note(key):
        return False
    if key in of_hosts:
        return is_strict and plain in map(_plain, own)
    if is_strict or plain in GUARDS or _LONGER_FORMS.fullmatch(plain):
        return True
    return any(_is_slip(plain, _plain(each)) for each in own)


def _is_slip(typed: str, meant: str) -> bool:
    """Whether they are equal but for one letter that is added, left out, changed, or swapped with the next."""
    while typed and typed[0] == meant[:1]:
        typed, meant = typed[1:], meant[1:]
    swapped = typed[1:2] + typed[:1] + typed[2:]
    return meant in (typed[1:], swapped) or meant[1:] in (typed, typed[1:])


def unknown_key(key: str, own: Collection[str]) -> tuple[str, str]:
    """The key as an error may show it, and the problem. In YAML, a missing space makes one key of `token:SECRET`."""
    shown = re.split(r"[:=\s]", key.strip())[0][:50]
    if shown != key.strip():
        return f"{shown}...", "this is not a key. Write a colon and a space after a key"
    if close := get_close_matches(shown.lower(), own, 1, 0.7):
        return shown, f"there is no such key. Did you mean `{close[0]}`?"
    return shown, f"there is no such key here. The keys are {', '.join(sorted(own))}"
