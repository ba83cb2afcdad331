"""The Bearer challenge in a WWW-Authenticate header (RFC 9110, section 11.6.1)."""

import re
from dataclasses import dataclass

_SCHEME_OR_PARAMETER = re.compile(r'([^\s,="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')


@dataclass(frozen=True)
class Challenge:
    error: str | None
    scopes: list[str]
    resource_metadata: str | None


def read_challenge(header: str) -> Challenge:
    scheme = None
    parameters: dict[str, str] = {}
    for match in _SCHEME_OR_PARAMETER.finditer(header):
        name, quoted, bare = match.groups()
        if quoted is None and bare is None:
            scheme = name.lower()
        elif scheme == "bearer":
            parameters.setdefault(name.lower(), bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted))
    return Challenge(parameters.get("error"), parameters.get("scope", "").split(), parameters.get("resource_metadata"))
