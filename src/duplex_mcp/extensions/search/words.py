"""From a text or an identifier to the words by which it is found."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import regex
from snowballstemmer.english_stemmer import EnglishStemmer  # type: ignore[import-untyped]

MAX_WORD_LENGTH = 64
PREFIX_LENGTH = 4

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUNS = regex.compile(rf"([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+)", regex.V1)
_PARTS = regex.compile(r"\p{Lu}{2,}s(?!\p{Ll})|\p{Lu}+(?!\p{Ll})|\p{Lu}?[^\p{Lu}\p{N}]+|\p{N}+")
_ACCENTS = regex.compile(r"[\u0300-\u036f]")
_HAN = regex.compile(r"\p{Han}")

_FILLER_TEXT = """
    a about all also am an and any are as at be been but by can could d did do does for from had has have he her his how
    i if in into is it its just like ll m me my need of on or our please re s she should so some t than that the their
    them then there these they this those to us ve want was we were what when where which who will with would you your
"""
_FILLER = frozenset(_FILLER_TEXT.split())

_ACTIONS = (
    "create add make new insert",
    "get show fetch read view retrieve",
    "update edit change modify patch",
    "delete remove erase destroy",
    "search find lookup",
)
_ACTION_OF = {verb: verbs.split()[0] for verbs in _ACTIONS for verb in verbs.split()}


def words_of(text: str, *, joined: bool = True) -> list[str]:
    """In lower case and without accents. Words that say nothing are left out, unless there are no others.

    `GitHub` gives `git` and `hub`, and if `joined` also `github`, since another text may write it either way.
    """
    words: list[str] = []
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFKC", text)):
        words += _pairs(unspaced) if unspaced else _parts(word[:MAX_WORD_LENGTH], joined)
    return [word for word in words if word not in _FILLER] or words


def prefix_of(stem: str) -> str:
    """A term for how a stem begins, which joins `crypto` to `cryptocurrency`. A short stem has none."""
    return f"{stem[:PREFIX_LENGTH]}*" if len(stem) >= PREFIX_LENGTH else ""


def gist(words: Iterable[str]) -> frozenset[str]:
    """Their stems, with one verb for all those that names use in place of each other."""
    return frozenset([stem(_ACTION_OF.get(word, word)) for word in words])


def _pairs(run: str) -> list[str]:
    """Only a dictionary knows where such words end, so each two neighbours count as one. So does a Han character."""
    return [run[start : start + 2] for start in range(len(run) - 1)] + _HAN.findall(run) if len(run) > 1 else [run]


@lru_cache(maxsize=50_000)
def _parts(word: str, joined: bool) -> tuple[str, ...]:
    word = _ACCENTS.sub("", unicodedata.normalize("NFD", word))
    parts = _PARTS.findall(word)
    return tuple(part.casefold() for part in ([*parts, word] if joined and len(parts) > 1 else parts))


@lru_cache(maxsize=50_000)
def stem(word: str) -> str:
    """What the forms of an English word have in common. Other languages' words are mostly left alone."""
    return str(EnglishStemmer().stemWord(word))
