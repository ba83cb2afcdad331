"""Changing one value in the text of a JSON or TOML document, and nothing else. The JSON may have comments.

Each function takes a valid document, the keys that lead to a value, and the new value. None removes the old one.
Comments from inside the old value go above its key.
"""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

Keys: TypeAlias = tuple[str, ...]


def with_value(data: Any, keys: Keys, value: object) -> Any:
    """The same change to data that has been parsed."""
    if not keys:
        return value
    changed = {**(data or {}), keys[0]: with_value((data or {}).get(keys[0]), keys[1:], value)}
    if changed[keys[0]] is None:
        del changed[keys[0]]
    return changed


# JSON

_TOKEN = re.compile(r'//[^\r\n]*|/\*.*?\*/|(?P<data>"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\],:]|[^\s{}\[\],:"/]+)', re.DOTALL)


class _Member(NamedTuple):
    key: str
    start: int
    value_start: int
    end: int
    comma: int | None


def _tokens(text: str, start: int = 0) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(text, start) if token["data"])


def is_blank_json(text: str) -> bool:
    """Whether it has only comments and white space."""
    return not any(_tokens(text))


def _members(text: str, opening: int) -> tuple[list[_Member], int]:
    """The members of the object that opens here, and the place of its closing brace."""
    tokens, members = _tokens(text, opening + 1), []
    token = next(tokens)
    while token[0] != "}":
        key, _, first = token, next(tokens), next(tokens)
        last, depth = first, int(first[0] in ("{", "["))
        while depth:
            last = next(tokens)
            depth += (last[0] in ("{", "[")) - (last[0] in ("}", "]"))
        comma = token.start() if (token := next(tokens))[0] == "," else None
        members.append(_Member(json.loads(key[0]), key.start(), first.start(), last.end(), comma))
        token = token if comma is None else next(tokens)
    return members, token.start()


def edit_json(text: str, keys: Keys, value: object) -> str:
    opening = next(_tokens(text)).start()
    step = found[1] if (found := re.search(r'\n([ \t]+)"', text)) else "  "
    while True:
        members, closing = _members(text, opening)
        member = next((each for each in reversed(members) if each.key == keys[0]), None)  # hosts take the last
        if not (member and keys[1:] and text[member.value_start] == "{"):
            break
        opening, keys = member.value_start, keys[1:]
    if member and value is None:
        return _without(text, members, member)
    is_one_line = bool(members) and not re.search(r"[\r\n]", text[opening:closing])
    indent = _indent_at(text, opening) + step
    if members and "\n" in text[opening : members[-1].start]:
        indent = _indent_at(text, members[-1].start)
    written = _json(with_value(None, keys[1:], value), None if is_one_line else indent, step)
    if member:
        comments = _comments(_TOKEN, text, member.value_start, member.end, _indent_at(text, member.start))
        return text[: member.start] + comments + text[member.start : member.value_start] + written + text[member.end :]
    before = text[:closing].rstrip()  # the new member goes after any comments
    space = text[len(before) : closing]
    if not (is_one_line or "\n" in space):
        space = "\n" + _indent_at(text, opening)
    if members and members[-1].comma is None:
        before = f"{before[: members[-1].end]},{before[members[-1].end :]}"
    rest_of_line, newline, space = space.partition("\n") if not is_one_line else ("", "", space)
    lead = " " if is_one_line else f"{rest_of_line}\n{indent}"
    comma = "," if members and members[-1].comma is not None else ""
    return f"{before}{lead}{_json(keys[0], None, step)}: {written}{comma}{newline}{space}{text[closing:]}"


def _without(text: str, members: list[_Member], member: _Member) -> str:
    comma = members[-2].comma if member.comma is None and len(members) > 1 else member.comma
    start, end = member.start, member.end
    if comma is not None:
        text = text[:comma] + text[comma + 1 :]
        start, end = (start - 1, end - 1) if comma < start else (start, end)
    comments = _comments(_TOKEN, text, start, end, _indent_at(text, start))
    return _cut(text[:start] + comments + text[start:], start + len(comments), end + len(comments))


def _comments(tokens: re.Pattern[str], text: str, start: int, end: int, indent: str) -> str:
    """Those in this part of the text, each followed by a new line with this indent."""
    return "".join(f"{token[0]}\n{indent}" for token in tokens.finditer(text, start, end) if not token["data"])


def _cut(text: str, start: int, end: int) -> str:
    """Without this part, and without its line if nothing else is on it."""
    line_start, line_end = text.rfind("\n", 0, start) + 1, text.find("\n", end) + 1 or len(text)
    if not (text[line_start:start] + text[end:line_end]).strip():
        start, end = line_start, line_end
    return text[:start] + text[end:]


def _indent_at(text: str, place: int) -> str:
    line = text[text.rfind("\n", 0, place) + 1 : place]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _json(value: object, indent: str | None, step: str) -> str:
    """An object has a line for each member, unless `indent` is None. All else is on one line."""
    if indent is None or not (isinstance(value, dict) and value):
        return json.dumps(value, ensure_ascii=False)
    lines = (
        f"{indent}{step}{_json(key, None, step)}: {_json(each, indent + step, step)}" for key, each in value.items()
    )
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


# TOML

_NAME = r"""(?:[\w-]+|"(?:[^"\\]|\\.)*"|'[^']*')"""
_STATEMENT = re.compile(
    rf"^[ \t]*(?P<header>\[\[?[ \t]*)?(?P<key>{_NAME}(?:[ \t]*\.[ \t]*{_NAME})*)[ \t]*=?[ \t]*", re.M
)
_STRING_OR_COMMENT = re.compile(
    r'#[^\r\n]*|(?P<data>"""(?:[^\\]|\\.)*?"{3,5}|"(?:[^"\\]|\\.)*"|' r"'''.*?'{3,5}|'[^']*')", re.DOTALL
)
_POSSIBLE_END = re.compile(r"(?<![ \t])[ \t]*(?:#|\r?\n|\Z)")


class _Statement(NamedTuple):
    """A table's header, or a key with its value. A comment after it is no part of it."""

    table: Keys
    keys: Keys
    """From the top of the document."""
    start: int
    value_start: int | None
    end: int


def _statements(text: str) -> Iterator[_Statement]:
    table: Keys = ()
    end = 0
    while found := _STATEMENT.search(text, end):
        keys: Keys = ()
        nested = tomllib.loads(f"{found['key']} = 0")
        while nested:
            [(key, nested)] = nested.items()
            keys += (key,)
        for candidate in _POSSIBLE_END.finditer(text, found.end()):  # it ends at the first place where it is whole
            with suppress(tomllib.TOMLDecodeError):
                tomllib.loads(text[found.start() : (end := candidate.start())])
                break
        if found["header"]:
            table = keys
            yield _Statement(table, keys, found.start(), None, end)
        else:
            yield _Statement(table, table + keys, found.start(), found.end(), end)


def edit_toml(text: str, keys: Keys, value: object) -> str:
    """A new value that is two keys deep becomes a table at the end. Any other goes beside its neighbours."""
    statements = list(_statements(text))
    for each in statements:
        if each.value_start and _leads_to(each.keys, keys) and (value is not None or each.keys != keys):
            old = tomllib.loads(f"old = {text[each.value_start : each.end]}")["old"]
            statement = text[each.start : each.value_start] + _toml(with_value(old, keys[len(each.keys) :], value))
            return text[: each.start] + _comments_in(text, each) + statement + text[each.end :]
    if inside := [each for each in statements if _leads_to(keys, each.keys)]:
        for each in reversed(inside):
            text = text[: each.start] + _comments_in(text, each) + _cut(text, each.start, each.end)[each.start :]
        return text if value is None else edit_toml(text, keys, value)
    if len(keys) == 2 and isinstance(value, dict):
        lines = [f"[{_key(keys)}]", *(f"{_key((name,))} = {_toml(each)}" for name, each in value.items())]
        gap = "" if not text or text.endswith("\n\n") else "\n" if text.endswith("\n") else "\n\n"
        return text + gap + "\n".join(lines) + "\n"
    for depth in range(len(keys) - 1, 0, -1):
        for each in reversed(statements):
            if _leads_to(keys[:depth], each.keys) and _leads_to(each.table, keys[:depth]):
                place = found if (found := text.find("\n", each.end)) >= 0 else len(text)
                return f"{text[:place]}\n{_key(keys[len(each.table) :])} = {_toml(value)}{text[place:]}"
    return text


def _comments_in(text: str, statement: _Statement) -> str:
    return _comments(_STRING_OR_COMMENT, text, statement.start, statement.end, "")


def _leads_to(start: Keys, keys: Keys) -> bool:
    return keys[: len(start)] == start


def _key(keys: Keys) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _toml(key) for key in keys)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key((key,))} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)
