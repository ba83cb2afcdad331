"""Keeps the server's own credentials out of results. An API may quote them, as in a link to the next page."""

import base64
import html
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from urllib.parse import unquote

from yarl import URL

from duplex_mcp.net import Response
from duplex_mcp.openapi.credentials import SuppliedValue
from duplex_mcp.openapi.responses import is_text

MASK = "***"
_LONG = 8  # a shorter secret is masked only as a whole word of text, because it may be part of ordinary ones
_SECRET_NAME = re.compile(  # but not X-Auth-User or X-Token-Type
    r"(auth(?!or(?!i[sz]))|key(?!space|word)|token|secret|(?<!by)pass|pwd|\bpin\b|cookie|session|sig(nature|\b)"
    r"|credential|jwt)(?!.*(user|name|mail|type|method|timeout)$)"
)
# The last words of names that say who calls, and how. Results rightly contain their values.
_PLAIN_NAME = re.compile(
    r"(version|accept|type|agent|lang|language|locale|zone|tenant|\borg|organi[sz]ation|user|name|behalf of|account"
    r"|mail|region|project|workspace|origin|referer|prefer|format|cache|control|\benv|environment|\bstage|source"
    r"|requested with|company|domain|host|title|database|profile|space|units|\bmode|currency|country|method|\bid)$"
)
_KEY_CALLED_ID = re.compile(r"\b(app|application|client|access|api|licen[sc]e) id$")
_KEY_IN_PATH = re.compile(r"(?=.*\d)(?=.*[A-Za-z0-9]{16}).{20,}")
_WORD_START = r"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u[0-9A-Fa-f]{4}))"


def secrets_in(values: Iterable[tuple[SuppliedValue, str]], base_url: URL) -> Iterator[str]:
    """The secrets among the values that the server sends, and in its base URL."""
    if base_url.user or base_url.password:
        pair = f"{base_url.user or ''}:{base_url.password or ''}"
        yield from secret_parts(f"Basic {base64.b64encode(pair.encode()).decode()}")
    for before, segment in pairwise(base_url.parts):
        # After a collection's name, as in /accounts/ID, comes an id and not a key.
        if _KEY_IN_PATH.match(segment) and (not before.endswith("s") or _SECRET_NAME.search(before)):
            yield from secret_parts(segment)
    named = [(name, text, False) for name, text in base_url.query.items()]
    for name, text, is_scheme in (*named, *((each.name, text, each.is_scheme) for each, text in values)):
        words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
        is_plain = _PLAIN_NAME.search(words) and not _KEY_CALLED_ID.search(words)
        if is_scheme or _SECRET_NAME.search(words) or (len(text) >= _LONG and not is_plain):
            yield from secret_parts(text)


def secret_parts(text: str) -> Iterator[str]:
    """The secrets in a value such as `Bearer token`, `id:key` or `a=1; b=2`, which an API may quote apart."""
    scheme, _, rest = text.partition(" ")
    yield rest.strip() if rest and scheme.lower() in ("basic", "bearer", "token") else text
    parts = [rest.strip(), *re.findall(r'="?([^\s;,"]+)', text), *re.findall(r":([^\s:/]+)$", text)]
    yield from (part for part in parts if len(part) >= _LONG)
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(rest).decode().partition(":")
            yield password if len(password) > 1 else user  # some APIs take a key as the user, with "" or "X"
            yield from [user] if len(user) >= 20 and "@" not in user else []


class Masker:
    """Puts a mask in the place of each of these secrets."""

    def __init__(self, secrets: Iterable[str]) -> None:
        distinct = set(filter(None, secrets))
        long = {form for each in distinct if len(each) >= _LONG for form in _forms(each) if len(form) >= _LONG}
        short = {each for each in distinct if len(each) < _LONG}
        self._in_bytes, self._in_text = _with_anchors(long), _with_anchors(long | short)

    def text(self, text: str) -> str:
        return _replaced(self._in_text, text, lambda found: MASK)

    def response(self, response: Response) -> Response:
        if not self._in_text:
            return response
        is_shown_as_text = is_text(response.media_type) or response.status >= 300
        try:
            encoding, text, secrets = response.charset, response.body.decode(response.charset), self._in_text
        except UnicodeError:
            encoding, text = "latin-1", response.body.decode("latin-1")
            secrets = self._in_text if is_shown_as_text else self._in_bytes

        def mask(found: re.Match[str]) -> str:
            """A file keeps its length, because formats such as PDF and tar hold offsets."""
            return MASK if is_shown_as_text and "\0" not in found[0] else re.sub(r"[^\0]", "*", found[0])

        masked = _replaced(secrets, text, mask)
        body = response.body if masked == text else bytearray(masked.encode(encoding))
        headers = {name: each if name == "content-type" else self.text(each) for name, each in response.headers.items()}
        return replace(response, headers=headers, body=body)


def _forms(secret: str) -> Iterator[str]:
    """A secret, and what an API may turn the whole of it into."""
    data = secret.encode()
    yield from (secret, secret.rstrip("="), unquote(secret), data.hex())
    yield from (secret.lower(), secret.upper()) if len(secret) >= 2 * _LONG else ()  # a shorter one may be a word
    yield data.decode("latin-1")  # in a binary body
    yield "\0".join(secret)  # in UTF-16 that is not declared
    # In base64, as in a cursor, there is a form for each offset. Its ends share bits with the bytes around it.
    for offset in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(offset) + data).decode()[(offset * 8 + 5) // 6 : (offset + len(data)) * 8 // 6]


def _with_anchors(secrets: Iterable[str]) -> dict[str, str]:
    """Each secret, longest first, with its longest part that no escaping changes."""
    ordered = sorted(secrets, key=lambda secret: (-len(secret), secret))
    return {secret: max(re.split(r"[^A-Za-z0-9\0]", secret), key=len) for secret in ordered}


def _replaced(anchors: dict[str, str], text: str, mask: Callable[[re.Match[str]], str]) -> str:
    """Patterns are slow to compile and to run, so there is one only for a secret whose anchor is in the text."""
    patterns = [_spellings(secret) for secret, anchor in anchors.items() if anchor in text]
    return re.sub("|".join(patterns), mask, text) if patterns else text


def _spellings(secret: str) -> str:
    pattern = "".join(map(_character_spellings, secret))
    return pattern if len(secret) >= _LONG else rf"{_WORD_START}{pattern}(?![^\W_])"


@cache
def _character_spellings(character: str) -> str:
    """A pattern for one character as it is, and as a URL, HTML, JSON or JSON within JSON escapes it."""
    if character == "\0" or (character.isascii() and character.isalnum()):
        return character
    code, units = ord(character), character.encode("utf-16-be").hex(" ", 2).split()
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode()),
        "".join(rf"\\{{1,4}}u{unit}" for unit in units),
        f"&#0*{code};|&#x0*{code:x};|{re.escape(html.escape(character))}",
        *([r"\+"] if character == " " else [rf"\\{{1,7}}{re.escape(character)}"] if character in '/"\\' else []),
    ]
    return f"(?:(?i:{'|'.join(escapes)})|{re.escape(character)})"
