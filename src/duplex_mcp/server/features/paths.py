"""A feature's name, and a tool's rules, along the mounts that lead to it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.features.include import MountPath

if TYPE_CHECKING:
    from duplex_mcp.server.features.tool_rules import ToolRules


def outer_name(path: MountPath, kind: str, name: str) -> str:
    """What the server at the start of the path calls a feature of the source at its end."""
    for mount in reversed(path):
        name = mount.outer_name(kind, name)
    return name


def inner_name(path: MountPath, kind: str, name: str) -> str | None:
    """The reverse of `outer_name`. None if no feature of that source can have the name."""
    found: str | None = name
    for mount in path:
        found = found and mount.inner_name(kind, found)
    return found


def as_called(path: MountPath, tool: str, arguments: JSONObject, *, with_fixed: bool = False) -> tuple[str, JSONObject]:
    """A call of a tool of the source at the end of the path, as a caller of the server at its start would make it."""
    for mount in reversed(path):
        if mount.tools:
            changes = mount.tools.argument_changes(tool)
            given = {name: value for name, value in arguments.items() if with_fixed or name not in changes.values}
            arguments = changes.outward(given)
        tool = mount.outer_name("tool", tool)
    return tool, arguments


def rules_for(path: MountPath, tool: str) -> Iterator[tuple["ToolRules", str]]:
    """Each mount's rules, from the innermost out, with the name by which they know a tool of the last source."""
    for mount in reversed(path):
        if mount.tools:
            yield mount.tools, tool
        tool = mount.outer_name("tool", tool)


def allows_alias(path: MountPath, asked: str, chosen: str) -> bool:
    """Whether middleware at the end of the path may serve one tool's name with another tool."""
    both = zip(rules_for(path, asked), rules_for(path, chosen), strict=True)
    return all(rules.allows_alias(first, second) for (rules, first), (_, second) in both)


def check_rules(path: MountPath, tool: str) -> bool:
    """Whether a tool is enabled. Raises ValueError if it is, and a rule gives its name to another."""
    for rules, name in rules_for(path, tool):
        if not rules.is_enabled(name):
            return False
        if problem := rules.clash(name):
            raise ValueError(problem)
    return True
