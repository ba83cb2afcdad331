"""Keeps credentials out of the arguments and URIs in the audit log."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.features.schemas import alternatives
from duplex_mcp.server.features.translation import MASK

MIN_SECRET_LENGTH = 4  # a shorter one would be found in every text
MAX_SECRETS = 100

_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credential|authorization|cookie|jwt|signature|session.?id"
    r"|(?:api|access|private|secret|signing|license).?key)s?"
)
_IS_SECRET_NAME = re.compile(rf"{_NAME}$|^(?:auth|pass|pin|otp)$", re.I).search
_IN_TEXT = re.compile(
    r"(?P<lead>"
    r"\b(?i:bearer|basic) (?=[\w.~+/=-]{16})"  # an Authorization header
    rf"""|(?i:{_NAME})\\?["']? ?[=:] ?\\?["']?(?!(?i:bearer|basic) )"""  # a query, a command line or JSON
    r""")[^\s"'&;,\\]+"""
    r"|(?P<scheme>://)[^\s/@]{1,1000}(?=@)"  # a URL's user and password
    r"|(?<![\w-])eyJ[\w-]+\.[\w-]+\.[\w-]*"  # a JWT
    r"|-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[^-]*"
)


def credentials_of(caller: Caller) -> Iterator[str]:
    """What the caller's request was authenticated with, which a model may have copied into an argument."""
    for name in ("authorization", "x-api-key", "cookie", "mcp-session-id"):
        yield from re.findall(r"[^\s;=]{8,}", caller.headers.get(name, ""))


def redacted_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _IN_TEXT.sub(lambda found: (found["lead"] or found["scheme"] or "") + MASK, text)


class SchemaPlace:
    """A place in a tool's arguments, with all the schemas that may describe the value there."""

    def __init__(self, schemas: Iterable[object], root: JSONObject) -> None:
        found = [each for schema in schemas for each in alternatives(schema, root)]
        found += [each for option in found for part in option.get("allOf", ()) for each in alternatives(part, root)]
        self._schemas = [*{id(each): each for each in found if each}.values()]
        self._root = root
        self._inside: dict[str | None, SchemaPlace] = {}
        self._is_secret = any(each.get("writeOnly") or each.get("format") == "password" for each in self._schemas)

    def secrets_in(self, value: Any) -> Iterator[str]:
        """The texts that a name or a schema marks as secret, such as a `SecretStr`. Other arguments may repeat them."""
        for name, member in _members(value):
            if not self._hides(name, member):
                yield from self._at(name).secrets_in(member)
            elif isinstance(member, str):
                yield member

    def redacted(self, value: Any, secrets: list[str]) -> Any:
        """A copy of a value with a mask in the place of each credential."""

        def shown(name: str | None, member: Any) -> Any:
            return MASK if self._hides(name, member) else self._at(name).redacted(member, secrets)

        if isinstance(value, dict):
            return {redacted_text(name, secrets): shown(name, each) for name, each in value.items()}
        if isinstance(value, list):
            return [shown(None, each) for each in value]
        return redacted_text(value, secrets) if isinstance(value, str) else value

    def _hides(self, name: str | None, value: object) -> bool:
        if value is None or isinstance(value, bool):
            return False
        is_count = isinstance(value, int) and str(name).lower().endswith("tokens")  # as in max_tokens
        return self._at(name)._is_secret or bool(name and _IS_SECRET_NAME(name) and not is_count)

    def _at(self, name: str | None) -> "SchemaPlace":
        """The place of an object's member, or with None of any item of a list."""
        if name not in self._inside:
            if name is None:
                inside = [item for each in self._schemas for item in (each.get("items"), *each.get("prefixItems", ()))]
            else:
                inside = [
                    each.get("properties", {}).get(name, each.get("additionalProperties")) for each in self._schemas
                ]
            self._inside[name] = SchemaPlace(inside, self._root)
        return self._inside[name]


def _members(value: Any) -> Iterable[tuple[str | None, Any]]:
    if isinstance(value, dict):
        return value.items()
    return ((None, each) for each in value) if isinstance(value, list) else ()
