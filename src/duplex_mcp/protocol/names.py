"""Names of tools that every host and model accepts: 1 to 64 ASCII letters, digits, underscores and hyphens."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

MAX_NAME_LENGTH = 64
MAX_PREFIX_LENGTH = 40
DIGEST_LENGTH = 8
_CLASH_SUFFIX_LENGTH = 11
_INVALID = re.compile(r"[^A-Za-z0-9_-]+")


def with_underscores(pattern: str, *, keep: str) -> str:
    """A pattern of names with its punctuation as `valid_names` would leave it, but for the characters to keep."""
    if not pattern.isascii():  # such a name gets a digest, and must not pass for another tool's
        return pattern
    return re.sub(f"[^A-Za-z0-9_{re.escape(keep)}-]+", "_", pattern)


def valid_names(names: Iterable[str], limit: int) -> dict[str, str]:
    """A valid name of at most `limit` characters for each of these, and no two alike.

    A valid name stays as it is. Punctuation becomes an underscore. Where that is not enough, a digest is added.
    """
    plain = {name: _INVALID.sub("_", name) for name in names}
    uses = Counter(plain.values())

    def valid(name: str) -> str:
        if 0 < len(plain[name]) <= limit and (plain[name] == name or (name.isascii() and uses[plain[name]] == 1)):
            return plain[name]
        return name_with_suffix(name, limit)

    return {name: valid(name) for name in plain}


def name_with_suffix(name: str, limit: int) -> str:
    """For a tool whose plain name is another's: that name with a suffix, or with a digest if it has no room."""
    if name.isascii() and 0 < len(plain := _INVALID.sub("_", name)) <= limit - _CLASH_SUFFIX_LENGTH:
        return plain + _clash_suffix(_digest(name)[:6])
    return name_with_digest(name, limit)


def contested_name(name: str) -> str | None:
    """The name that a tool would have without a clash, if `valid_names` gave it a suffix."""
    suffix = name[-_CLASH_SUFFIX_LENGTH:]
    return name.removesuffix(suffix) if suffix.startswith("_") and suffix == _clash_suffix(suffix[1:7]) else None


def _clash_suffix(digits: str) -> str:
    """It ends in check digits, which tell it from the end of an ordinary name."""
    return f"_{digits}{_digest(digits)[:4]}"


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:DIGEST_LENGTH]


def name_with_digest(name: str, limit: int) -> str:
    """What can be kept of a name, and a digest of all of it."""
    letters = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    stem = _INVALID.sub("_", letters).strip("_")[: max(limit - DIGEST_LENGTH - 1, 0)]
    digest = _digest(name)
    return f"{stem}_{digest}" if stem else f"x{digest}"
