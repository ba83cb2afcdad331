"""Keeps the credentials for an upstream, such as a key in its URL, out of errors and logs."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote, urlsplit

MIN_SECRET_LENGTH = 8
MIN_KEY_LENGTH = 16
"""A shorter part of a URL is taken for a word, such as `production`, which an error may use for its own reasons."""


def secrets_in(target: object) -> list[str]:
    """Each part of an upstream's URL that may be a key, as it is written and as a server reads it."""
    if not isinstance(target, str):
        return []
    parts = urlsplit(target)
    values = [pair.partition("=")[2] for pair in parts.query.split("&")]
    keys = [each for each in (*parts.path.split("/"), *values) if len(each) >= MIN_KEY_LENGTH]
    written = [parts.path, parts.query, parts.password or "", *keys]
    return [*written, *map(unquote, written)]


def hidden(value: Any, secrets: Iterable[str]) -> Any:
    """Text or JSON data, with a mark in the place of each secret."""
    return _replaced(value, sorted((each for each in secrets if len(each) >= MIN_SECRET_LENGTH), key=len, reverse=True))


def _replaced(value: object, secrets: list[str]) -> object:
    if isinstance(value, dict):
        return {key: _replaced(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        return [_replaced(each, secrets) for each in value]
    for secret in secrets if isinstance(value, str) else ():
        value = str(value).replace(secret, "[hidden]")
    return value
