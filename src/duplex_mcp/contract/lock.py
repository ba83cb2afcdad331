"""A server's contract, read from the server or from a lock file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
from pydantic import TypeAdapter, ValidationError

from duplex_mcp.client import Client
from duplex_mcp.client.requests import walk
from duplex_mcp.contract.schema import comparable
from duplex_mcp.protocol.errors import METHOD_NOT_FOUND, MCPError, MissingCapabilityError
from duplex_mcp.protocol.jsonrpc import META_PARTIAL, JSONObject
from duplex_mcp.protocol.projection import project
from duplex_mcp.protocol.values import parse_json, write_json
from duplex_mcp.server.features.base import KEY_FIELDS, KINDS, LIST_FIELDS, LIST_METHODS, FeatureKind
from duplex_mcp_types import PaginatedResult, Prompt, Resource, ResourceTemplate, Tool
from duplex_mcp_types.matrix import REVISIONS, STATELESS_REVISIONS

VERSION = 1
INSPECTED_VARIABLE = "DUPLEX_MCP_IGNORE_LOCK"

_LAST_WITH_SESSIONS = max(each for each in REVISIONS if each not in STATELESS_REVISIONS)

_LISTS: dict[FeatureKind, Any] = {
    "tool": list[Tool],
    "prompt": list[Prompt],
    "resource": list[Resource],
    "template": list[ResourceTemplate],
}


def is_being_inspected() -> bool:
    """Whether `lock` or `diff` has started this process. They must see the tools that its present lock withholds."""
    return os.environ.get(INSPECTED_VARIABLE) == "1"


class ContractError(ValueError):
    """A lock file or a server does not give a whole contract."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Contract:
    """Everything that a server lists for one caller."""

    definitions: Mapping[FeatureKind, Mapping[str, JSONObject]]
    """For each kind, the entries of its list as they were sent, by name, URI or URI template."""
    instructions: str | None = None
    revision: str | None = None
    """The revision in which it was read, if that is so old that it leaves out fields of a definition."""

    @classmethod
    async def fetch(cls, client: Client) -> Self:
        """Ask the server of an open client. Raises ContractError or MCPError unless each list is whole."""
        definitions = {kind: await _list(client, method, kind) for method, kind in LIST_METHODS.items()}
        revision = client.revision if client.revision < _LAST_WITH_SESSIONS else None
        return cls(definitions=definitions, instructions=client.instructions or None, revision=revision)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read a lock file. Raises ContractError."""
        try:
            return cls.parse(Path(path).read_bytes())
        except OSError as error:
            raise ContractError(f"Cannot read {path}: {error.strerror}") from None
        except ContractError as error:
            raise ContractError(f"{path}: {error}") from None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """The contract in the bytes of a lock file. Raises ContractError."""
        try:
            data = parse_json(content.decode(json.detect_encoding(content)).encode())
        except ValueError as error:
            raise ContractError(f"This is not a lock file, since it is not JSON: {error}") from None
        if not isinstance(data, dict) or "lockVersion" not in data:
            raise ContractError("This is not a lock file, since it has no lockVersion: `duplex-mcp lock` writes one")
        if data["lockVersion"] != VERSION:
            raise ContractError(f"This release reads lockVersion {VERSION}, and not {data['lockVersion']!r:.50}")
        if not isinstance(data.get("instructions"), str | None):
            raise ContractError("The lock file's instructions must be text")
        if data.get("revision") not in (None, *REVISIONS):
            raise ContractError(f"The lock file's revision is unknown: {data['revision']!r:.50}")
        definitions: dict[FeatureKind, dict[str, JSONObject]] = {kind: {} for kind in KINDS}
        for kind in KINDS:
            _add(definitions[kind], kind, data.get(LIST_FIELDS[kind]))
        return cls(definitions=definitions, instructions=data.get("instructions"), revision=data.get("revision"))

    def to_bytes(self) -> bytes:
        """The lock file. It does not depend on the order of the lists, or of any object's keys."""
        data: dict[str, object] = {"lockVersion": VERSION}
        if self.revision:
            data["revision"] = self.revision
        if self.instructions:
            data["instructions"] = self.instructions
        for kind in KINDS:
            data[LIST_FIELDS[kind]] = [
                {KEY_FIELDS[kind]: key, **_sorted_keys(entry)} for key, entry in sorted(self.definitions[kind].items())
            ]
        return msgspec.json.format(write_json(data)) + b"\n"

    def has(self, kind: FeatureKind, definition: JSONObject) -> bool:
        """Whether this very entry of a list is in the contract. Only the order of an object's keys may differ."""
        locked = self.definitions[kind].get(definition[KEY_FIELDS[kind]])
        return locked is not None and comparable(locked) == comparable(definition)

    def has_tool_named(self, name: str) -> bool:
        """Whether the contract has a tool of this name, with whatever definition."""
        return name in self.definitions["tool"]

    def approved(self, tool: JSONObject) -> JSONObject | None:
        """As much of a tool's definition as the contract has, or None if the tool is new or has changed.

        The two may differ in what a revision cannot carry: a gateway speaks to an upstream in its client's era.
        """
        if (locked := self.definitions["tool"].get(tool["name"])) is None:
            return None
        for revision in (self.revision or REVISIONS[-1], self.revision or _LAST_WITH_SESSIONS):
            if self.has("tool", as_locked := project(tool, Tool, revision)):
                return as_locked
        return tool if comparable(project(locked, Tool, _LAST_WITH_SESSIONS)) == comparable(tool) else None


class _Page(PaginatedResult):
    entries: list[Any]


async def _list(client: Client, method: str, kind: FeatureKind) -> dict[str, JSONObject]:
    entries: dict[str, JSONObject] = {}

    async def fetch(cursor: str | None) -> _Page:
        page = await client.request_raw(method, {} if cursor is None else {"cursor": cursor})
        if (page.get("_meta") or {}).get(META_PARTIAL):
            raise ContractError(f"The list of {kind}s is partial, since a source failed: the server's log names it")
        return _Page(entries=_add(entries, kind, page.get(LIST_FIELDS[kind])), next_cursor=page.get("nextCursor"))

    try:
        async for _ in walk(fetch, lambda page: page.entries, client._upstream):
            pass
    except MCPError as error:
        # Many servers that declare resources answer only one of the two lists.
        may_lack = kind in ("resource", "template") and error.code == METHOD_NOT_FOUND
        if entries or not (may_lack or isinstance(error, MissingCapabilityError)):
            raise
    return entries


def _add(entries: dict[str, JSONObject], kind: FeatureKind, listed: Any) -> list[Any]:
    """Add the entries of a list as they are, and return them as models."""
    field = LIST_FIELDS[kind]
    try:
        models: list[Any] = TypeAdapter(_LISTS[kind]).validate_python(listed, by_name=False)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ContractError(f"{'.'.join(map(str, (field, *problem['loc'])))} is invalid: {problem['msg']}") from None
    for entry in listed:
        key = entry[KEY_FIELDS[kind]]
        if (first := entries.setdefault(key, entry)) is not entry and comparable(first) != comparable(entry):
            raise ContractError(f"The {kind} {key!r:.200} is listed twice, with different definitions")
    return models


def _sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted_keys(value[key]) for key in sorted(value)}
    return list(map(_sorted_keys, value)) if isinstance(value, list) else value
