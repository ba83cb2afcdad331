"""Keeps credentials out of the arguments and URIs in the audit log."""

import re
from collections.abc import Iterator
from typing import Any

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.features.schemas import alternatives
from duplex_mcp.server.features.translation import MASK

MIN_SECRET_LENGTH = 4  # a shorter one would be found in every text
MAX_SECRETS = 1000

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


def secrets_in(value: Any, schema: object, root: JSONObject) -> Iterator[str]:
    """The values that a name or a schema marks as secret, such as a `SecretStr`. Other arguments may repeat them."""
    for name, member, member_schema in _members(value, schema, root):
        if _is_secret(name, member, member_schema, root):
            yield from [member] if isinstance(member, str) else ()
        else:
            yield from secrets_in(member, member_schema, root)


def redacted(value: Any, schema: object, root: JSONObject, secrets: list[str]) -> Any:
    """A copy of a value with a mask in the place of each credential."""
    if isinstance(value, str):
        return redacted_text(value, secrets)
    if not isinstance(value, dict | list):
        return value
    members = [
        (name, MASK if _is_secret(name, each, its_schema, root) else redacted(each, its_schema, root, secrets))
        for name, each, its_schema in _members(value, schema, root)
    ]
    if isinstance(value, list):
        return [each for _, each in members]
    return {redacted_text(name, secrets): each for name, each in members}


def redacted_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _IN_TEXT.sub(lambda found: (found["lead"] or found["scheme"] or "") + MASK, text)


def _members(value: Any, schema: object, root: JSONObject) -> Iterator[tuple[str, Any, JSONObject]]:
    """Each member of an object or item of a list, with all the schemas that may describe it."""
    options = _options(schema, root) if isinstance(value, dict | list) else []
    if isinstance(value, list):
        items = [each for option in options for each in (option.get("items"), *option.get("prefixItems", ()))]
        yield from (("", each, {"anyOf": items}) for each in value)
    elif isinstance(value, dict):
        for name, each in value.items():
            own = [option.get("properties", {}).get(name, option.get("additionalProperties")) for option in options]
            yield name, each, {"anyOf": own}


def _options(schema: object, root: JSONObject) -> list[JSONObject]:
    options = alternatives(schema, root)
    return [
        *options,
        *(each for option in options for part in option.get("allOf", ()) for each in alternatives(part, root)),
    ]


def _is_secret(name: str, value: object, schema: JSONObject, root: JSONObject) -> bool:
    if value is None or isinstance(value, bool):
        return False
    if _IS_SECRET_NAME(name) and not (isinstance(value, int) and name.lower().endswith("tokens")):  # as in max_tokens
        return True
    return any(each.get("writeOnly") is True or each.get("format") == "password" for each in _options(schema, root))
