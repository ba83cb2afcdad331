"""From a tool's arguments to an HTTP request, for OpenAPI operations and Litestar routes alike.

Each argument stays inside its own path segment, query value or header. One that cannot be written there unchanged is
refused.
"""

from __future__ import annotations

import base64
import glob
import mimetypes
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, quote, unquote

import msgspec
from yarl import URL

from duplex_mcp.net import Request, bare_media_type
from duplex_mcp.openapi.inputs import BYTES, FILE_KEYS, Body, Inputs, format_of, variable_name
from duplex_mcp.openapi.operations import VARIABLE, Encoding
from duplex_mcp.openapi.responses import is_json
from duplex_mcp.protocol.json_limits import load_embedded
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.values import write_json
from duplex_mcp.server.features.arguments import InvalidArgumentsError
from duplex_mcp.server.features.schemas import alternatives, types_of
from duplex_mcp_types.json_data import ExactFloat

MAX_URL_LENGTH = 65536


class RequestBuilder:
    """Makes the requests of one operation."""

    def __init__(self, method: str, template: str, base_url: URL, inputs: Inputs, is_routed_to: PathCheck) -> None:
        self.method = method
        self.template = template
        self.base_url = base_url
        self.inputs = inputs
        self._is_routed_to = is_routed_to

    def normalize(self, arguments: JSONObject) -> JSONObject:
        """The arguments as `build` takes them. Raises InvalidArgumentsError.

        Models often send a number or an object as text, and an id as a number. Those are converted. They also send
        null or [] for what they mean to leave out, which is accepted only if the API would see no difference.
        """
        schema, converted, normalized = self.inputs.schema, {}, {}
        all_types = {name: types_of(schema["properties"].get(name), schema) for name in arguments}
        for name, value in arguments.items():
            types = all_types[name]
            if isinstance(value, str) and types and "string" not in types:
                with suppress(ValueError):
                    value = load_embedded(value)
            elif type(value) is int and "string" in types and types.isdisjoint(("integer", "number")):
                value = str(value)
            converted[name] = value
        body = self._body_for(converted)
        for name, value in converted.items():
            if self._can_write(name, value, all_types[name], body):
                normalized[name] = value
            elif not self._is_same_as_absent(name, value):
                advice = "" if name in schema.get("required", ()) else ". Give a value, or leave the argument out"
                raise InvalidArgumentsError(
                    f"{name}: {write_json(value).decode()} cannot be sent in this request{advice}"
                )
        return normalized

    def _body_for(self, arguments: JSONObject) -> Body | None:
        """Of the ways to write the body that its value fits, the first that knows the most of its keys."""
        inputs = self.inputs
        if len(inputs.bodies) < 2:
            return next(iter(inputs.bodies), None)
        from duplex_mcp.protocol.jsonschema import BoundedValidator  # late: jsonschema is slow to import

        value = arguments.get(inputs.whole) if inputs.whole else self._fields(arguments)
        keys, definitions = value if isinstance(value, dict) else (), inputs.schema.get("$defs", {})
        ranked = sorted(inputs.bodies, key=lambda body: sum(key not in body.fields for key in keys))
        if isinstance(value, list):
            ranked.sort(key=lambda body: "json-patch" not in body.content_type)
        for body in ranked:
            if not BoundedValidator({**body.schema, "$defs": definitions}).problems(value):
                return body
        return ranked[0]

    def _fields(self, arguments: JSONObject) -> JSONObject:
        renamed = self.inputs.renamed
        unlisted = arguments.keys() - self.inputs.schema["properties"].keys()
        if twice := [name for name, field in renamed.items() if name in arguments and field in unlisted]:
            raise InvalidArgumentsError(
                f"{twice[0]} and {renamed[twice[0]]!r} are the same field. Give only {twice[0]}"
            )
        return {renamed.get(name, name): each for name, each in arguments.items() if name not in self.inputs.parameters}

    def _can_write(self, name: str, value: Any, types: frozenset[str], body: Body | None) -> bool:
        """False for a null, [] or {} in a place that has no way to write it, such as a query or a form."""
        if value not in (None, [], {}):
            return True
        fits_json = value is not None or not types or "null" in types
        if parameter := self.inputs.parameters.get(name):
            return (fits_json and _is_written_as_json(parameter)) or (
                value == {} and parameter.location == "querystring"
            )
        if body is None or name not in self.inputs.schema["properties"]:
            return True
        if self.inputs.whole:
            return value is not None or (fits_json and body.format in ("json", "msgpack"))
        encoding = body.encodings.get(self.inputs.renamed.get(name, name), Encoding())
        return not body.is_form or value == {} or _is_written_as_json(encoding)

    def _is_same_as_absent(self, name: str, value: Any) -> bool:
        schema = self.inputs.schema
        if name in schema.get("required", ()):
            return False
        if self.method == "PATCH" and name not in self.inputs.parameters:
            return False  # null asks to clear the field, and absence to keep it
        return bool(value == _default_of(schema["properties"][name], schema))

    async def build(self, arguments: JSONObject, supplied: Mapping[tuple[str, str], str]) -> Request:
        """`supplied` has the server's own values, by location and name. Raises InvalidArgumentsError."""
        try:
            return await self._build(arguments, supplied)
        except UnicodeError as error:
            raise InvalidArgumentsError(f"Some text cannot be sent: {error}") from None

    async def _build(self, arguments: JSONObject, supplied: Mapping[tuple[str, str], str]) -> Request:
        variables, headers, whole_query = {}, {}, ""
        pairs: dict[str, list[tuple[str, str]]] = {"query": [], "cookie": []}
        for argument, parameter in self.inputs.parameters.items():
            if argument not in arguments:
                continue
            value = arguments[argument]
            if parameter.location == "querystring" and format_of(parameter.content_type or "") == "form":
                pairs["query"] += self._unclashing(
                    argument, _form(argument, value, self.inputs.query_encodings), "query"
                )
                continue
            if parameter.content_type:
                value = write_json(value).decode() if _is_written_as_json(parameter) else value_text(value)
            if parameter.location == "querystring":
                whole_query = escape_all(value)
            elif parameter.location == "path":
                text = _path_text(parameter.name, value, parameter)
                if "%2F" in text and argument not in self.inputs.slashes:
                    raise InvalidArgumentsError(f"{argument}: a slash cannot be part of {self.template}")
                variables[parameter.name] = text.replace("%2F", self.inputs.slashes.get(argument, ""))
            elif parameter.location == "header":
                headers[parameter.name.lower()] = _header_text(argument, value, parameter)
            else:
                own = _query_pairs(parameter.name, value, parameter, in_cookie=parameter.location == "cookie")
                is_object = isinstance(value, dict)
                pairs[parameter.location] += self._unclashing(argument, own, parameter.location) if is_object else own
        for (location, name), text in supplied.items():
            if location == "header":
                headers[name] = text
            else:
                pairs[location].append((escape_all(name), escape_all(text)) if location == "query" else (name, text))
        if cookies := [f"{name}={text}" for name, text in pairs["cookie"]]:
            headers["cookie"] = "; ".join(filter(None, [headers.get("cookie"), *cookies]))
        query = [whole_query, *(f"{name}={text}" for name, text in pairs["query"])]
        request = Request(self.method, self._url(variables, query), headers)
        await self._add_body(request, arguments)
        return request

    def _unclashing(self, argument: str, pairs: list[tuple[str, str]], location: str) -> list[tuple[str, str]]:
        """An exploded object's keys become parameter names, so they could otherwise override another parameter."""
        others = {(each.location, each.name) for name, each in self.inputs.parameters.items() if name != argument}
        taken = {name.lower() for where, name in others | self.inputs.supplied_names if where == location}
        taken.update(name.lower() for name in self.base_url.query)
        taken.update(name.lower() for name, _ in parse_qsl(self.template.partition("?")[2], keep_blank_values=True))
        if clashes := taken.intersection(unquote(name).lower() for name, _ in pairs):
            raise InvalidArgumentsError(f"{argument}: the key {min(clashes)!r} is the name of another parameter")
        return pairs

    def _url(self, variables: dict[str, str], query_parts: list[str]) -> URL:
        # Some documents tell two operations on one path apart with a query or a fragment.
        template, _, fixed_query = self.template.partition("#")[0].partition("?")
        fixed_query = VARIABLE.sub(lambda found: variables.get(variable_name(found[1]), ""), fixed_query)
        parts = VARIABLE.split(template)
        parts[::2] = [quote(literal, safe="/%:@!$&'()*+,;=") for literal in parts[::2]]
        parts[1::2] = [variables.get(variable_name(name), "") for name in parts[1::2]]
        path = "".join(parts)
        base = self.base_url
        query = "&".join(filter(None, [base.raw_query_string, fixed_query, *query_parts]))
        if len(path) + len(query) > MAX_URL_LENGTH:
            raise InvalidArgumentsError(f"The URL would be longer than the limit of {MAX_URL_LENGTH} characters")
        if names := parts[1::2] and ", ".join(VARIABLE.findall(template)):
            decoded = unquote(path)
            leaves = not all(parts[1::2]) or not {".", ".."}.isdisjoint(re.split(r"[/\\]", decoded))
            if leaves or not self._is_routed_to(self.method, decoded, self.template):
                raise InvalidArgumentsError(f"{names}: the path {decoded!r:.200} does not lead to {self.template}")
        path = base.raw_path.rstrip("/") + path
        return URL.build(scheme=base.scheme, authority=base.raw_authority, path=path, query_string=query, encoded=True)

    async def _add_body(self, request: Request, arguments: JSONObject) -> None:
        whole = self.inputs.whole
        if (whole and whole not in arguments) or (body := self._body_for(arguments)) is None:
            return
        value = arguments[whole] if whole else self._fields(arguments)
        if whole or value or self.inputs.requires_body:
            request.body, request.headers["content-type"] = await _encode_body(whole or "body", value, body)


def value_text(value: object) -> str:
    """An argument as it is written in a URL, a header or a form."""
    if type(value) is float and value.is_integer() and abs(value) < 2**53:  # past that, int() invents digits
        value = int(value)
    return value if isinstance(value, str) else write_json(value).decode()


def _is_written_as_json(encoding: Encoding) -> bool:
    return is_json(bare_media_type(encoding.content_type or ""))


def _default_of(schema: JSONObject, root: JSONObject) -> Any:
    parts = [schema, *schema.get("allOf", ())]
    parts += [option for part in parts for option in alternatives(part, root)]
    return next((part["default"] for part in parts if "default" in part), None)


PathCheck: TypeAlias = Callable[[str, str, str], bool]
"""Given a method, a decoded path and a path template: whether the API routes that request to that template."""


def documented_path_check(operations: Iterable[tuple[str, str]]) -> PathCheck:
    """A check that refuses a path which fits another of the document's operations better than its own.

    In /users/{name}, the name "me" would reach /users/me. Where a slash is allowed, "1/keys" would reach
    /users/{name}/keys. Express and ASP.NET ignore the case of letters, and IIS takes a backslash for a slash.
    """
    templates = defaultdict[tuple[str, int], list[str]](list)
    for method, template in operations:
        path = _path_of(template).lower()
        templates[method, len(_segments(path))].append(path)

    def is_routed_to(method: str, path: str, template: str) -> bool:
        spellings = {path.lower(), path.lower().replace("\\", "/")}
        return all(has_no_rival(method, _segments(each), _path_of(template).lower()) for each in spellings)

    def has_no_rival(method: str, segments: list[str], template: str) -> bool:
        rivals = templates.get((method, len(segments)), [])
        if len(segments) == len(_segments(template)):
            rivals = [rival for rival in rivals if _literal_length(rival) > _literal_length(template)]
        return not any(all(map(_fits, segments, _segments(rival))) for rival in rivals)

    return is_routed_to


def _path_of(template: str) -> str:
    return re.split("[?#]", template)[0]


def _segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]


def _literal_length(template: str) -> int:
    return len(VARIABLE.sub("", template).replace("/", ""))


def _fits(segment: str, pattern: str) -> bool:
    return fnmatchcase(segment, VARIABLE.sub("?*", glob.escape(pattern))) if "{" in pattern else segment == pattern


_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C", "tabDelimited": "%09"}
_HARMLESS_RESERVED = ":/?@!$'()*,"  # what allowReserved lets through: none of them ends a query's value
_HARMLESS_IN_COOKIES = "!#$&'()*+/:<=>?@[]^`{|}"  # RFC 6265 allows them, and many servers do not decode a cookie

Escape = Callable[[str], str]
escape_all: Escape = partial(quote, safe="")


def _path_text(name: str, value: Any, encoding: Encoding) -> str:
    if encoding.style == "matrix":
        pairs = _form_pairs(name, value, bool(encoding.explode), ",", escape_all)
        return "".join(f";{key}={text}" if text else f";{key}" for key, text in pairs)
    if encoding.style == "label":
        return "." + _joined(name, value, bool(encoding.explode), "." if encoding.explode else ",", escape_all)
    return _joined(name, value, bool(encoding.explode), _DELIMITERS.get(encoding.style or "", ","), escape_all)


def _header_text(name: str, value: Any, encoding: Encoding) -> str:
    text = _joined(name, value, bool(encoding.explode), unquote(_DELIMITERS.get(encoding.style or "", ",")), str)
    if not text.replace("\t", " ").isprintable():
        raise InvalidArgumentsError(f"{name}: a header cannot hold a line break or another control character")
    if text != text.strip():
        raise InvalidArgumentsError(f"{name}: a header cannot start or end with white space")
    return text


def _query_pairs(name: str, value: Any, encoding: Encoding, *, in_cookie: bool = False) -> list[tuple[str, str]]:
    """The escaped names and values for a query, a cookie or a URL-encoded form."""
    safe = _HARMLESS_IN_COOKIES if in_cookie else _HARMLESS_RESERVED if encoding.allow_reserved else ""
    escape = partial(quote, safe=safe)
    style = encoding.style or "form"
    if style == "cookie":  # OpenAPI 3.2's, in which nothing is escaped
        escape, style = partial(_cookie_text, name), "form"
    if style == "deepObject":
        return [(escape_all(key), escape(text)) for key, text in _deep_pairs(name, value)]
    explode = style == "form" if encoding.explode is None else encoding.explode
    return _form_pairs(name, value, explode, _DELIMITERS.get(style, ","), escape)


def _cookie_text(name: str, text: str) -> str:
    if ";" in text or not text.isprintable() or text != text.strip():
        raise InvalidArgumentsError(
            f"{name}: a cookie cannot hold ';', a control character, or white space at its ends"
        )
    return text


def _form_pairs(name: str, value: Any, explode: bool, delimiter: str, escape: Escape) -> list[tuple[str, str]]:
    if not explode:
        return [(escape_all(name), _joined(name, value, False, delimiter, escape))]
    members = _present(name, value).items() if isinstance(value, dict) else [(name, value)]
    return [(escape_all(key), escape(text)) for key, member in members for text in _texts(name, member)]


def _joined(name: str, value: Any, explode: bool, delimiter: str, escape: Escape) -> str:
    if not isinstance(value, dict | list):
        return escape(value_text(_present(name, value)))
    if isinstance(value, dict):
        entries = [(escape(key), escape(value_text(_not_null(name, each)))) for key, each in value.items()]
        if explode and any("=" in key for key, _ in entries):
            raise InvalidArgumentsError(f"{name}: a key cannot contain '=', which separates it from its value")
        parts = ["=".join(entry) for entry in entries] if explode else [part for entry in entries for part in entry]
    else:
        parts = [escape(text) for text in _texts(name, value)]
    if any(delimiter in part for part in parts):
        raise InvalidArgumentsError(f"{name}: an item cannot contain {unquote(delimiter)!r}, which separates the items")
    return delimiter.join(parts)


def _texts(name: str, value: Any) -> list[str]:
    """The text of each item of a list, or of a single value."""
    return [
        value_text(_not_null(name, each)) for each in (_present(name, value) if isinstance(value, list) else [value])
    ]


def _deep_pairs(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(_present(name, value), dict | list):
        yield name, value_text(value)
        return
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(key, str) and (not key or "[" in key or "]" in key):
            raise InvalidArgumentsError(f"{name:.200}: a key cannot be empty or contain a square bracket")
        yield from _deep_pairs(f"{name}[{key}]", member)


def _not_null(name: str, value: Any) -> Any:
    if value is None:
        raise InvalidArgumentsError(f"{name:.200}: null cannot be written in a URL, a header or a form")
    return value


def _present(name: str, value: Any) -> Any:
    """Refuse a value that would leave no trace in the request."""
    if value in ([], {}):
        raise InvalidArgumentsError(f"{name:.200}: {value} cannot be written in a URL, a header or a form")
    return _not_null(name, value)


async def _encode_body(name: str, value: Any, body: Body) -> tuple[bytes, str]:
    """The request's bytes and its Content-Type."""
    content_type, is_range = body.content_type, "*" in body.content_type
    if body.format == "json":
        return write_json(value), "application/json" if is_range else content_type
    if body.format == "msgpack":
        return _msgpack(value), content_type
    if body.format == "text" and isinstance(value, str):
        return value.encode(), f"{'text/plain' if is_range else bare_media_type(content_type)}; charset=utf-8"
    if body.format in ("text", "binary"):
        content, _, given = _file(name, value)
        is_offered = any(fnmatchcase(bare_media_type(given), bare_media_type(each)) for each in body.offered)
        if given and is_offered:
            return content, given
        return content, ("text/plain" if body.format == "text" else BYTES) if is_range else content_type
    if body.format == "form":
        return "&".join(f"{key}={text}" for key, text in _form(name, value, body.encodings)).encode(), content_type
    return await _multipart(_object(name, value), body)


def _object(name: str, value: Any) -> JSONObject:
    if not isinstance(value, dict):
        raise InvalidArgumentsError(f"{name}: a form must be an object")
    return value


def _form(name: str, value: Any, encodings: Mapping[str, Encoding]) -> list[tuple[str, str]]:
    fields = _object(name, value).items()
    return [pair for key, member in fields for pair in _form_field(key, member, encodings.get(key))]


def _msgpack(value: Any) -> bytes:
    def as_float(number: ExactFloat) -> float:
        if Decimal(number.text) != Decimal(repr(float(number))):
            raise OverflowError
        return float(number)

    try:
        return msgspec.msgpack.encode(value, enc_hook=as_float)
    except OverflowError:
        raise InvalidArgumentsError("A number has more digits than MessagePack can hold") from None


def _form_field(name: str, value: Any, encoding: Encoding | None) -> list[tuple[str, str]]:
    """A field that has no style is JSON if it is an object, or if its encoding says so."""
    encoding = encoding or Encoding()
    has_style = encoding.style is not None or encoding.explode is not None
    if not has_style and (isinstance(value, dict) or _is_written_as_json(encoding)):
        value = write_json(value).decode()
    return _query_pairs(name, value, encoding)


async def _multipart(fields: JSONObject, body: Body) -> tuple[bytes, str]:
    import aiohttp

    form = aiohttp.FormData(quote_fields=False, default_to_multipart=True)
    for name, value in fields.items():
        encoding, kind = body.encodings.get(name, Encoding()), body.kinds.get(name, body.kinds.get(None, "value"))
        declared = (encoding.content_type or "").partition(",")[0].strip()
        declared = "" if "*" in declared else declared
        _check_line(name, name)
        if kind == "value" and (encoding.style or encoding.explode is not None):  # written as in a query, unescaped
            for key, text in _query_pairs(name, value, encoding):
                if "," in text and "%2C" in text:
                    raise InvalidArgumentsError(f"{name}: an item cannot contain ',', which separates the items")
                form.add_field(_check_line(name, unquote(key)), unquote(text))
            continue
        for member in _present(name, value) if isinstance(value, list) and not is_json(declared) else [value]:
            is_file_object = isinstance(member, dict) and member and member.keys() <= set(FILE_KEYS)
            if (kind != "value" and is_file_object) or (kind == "file" and isinstance(member, str)):
                content, filename, given = _file(name, member)
                form.add_field(name, content, filename=filename or name, content_type=given or declared or BYTES)
            elif isinstance(member, dict | list) or is_json(declared):
                form.add_field(name, write_json(member).decode(), content_type=declared or "application/json")
            else:
                text = value_text(_not_null(name, member))
                form.add_field(name, text, content_type=declared if declared and kind == "value" else None)
    payload = form()
    return await payload.as_bytes(), payload.content_type


def _file(name: str, value: str | JSONObject) -> tuple[bytes, str, str]:
    """A file's bytes, and its name and media type where they are known."""
    file = {"base64": value} if isinstance(value, str) else value
    if not all(isinstance(each, str) for each in file.values()):
        raise InvalidArgumentsError(f"{name}: a file's {', '.join(file)} must be text")
    filename = _check_line(f"{name}.filename", file.get("filename", ""))
    content_type = _check_line(f"{name}.content_type", file.get("content_type", ""))
    content_type = content_type or mimetypes.guess_type(filename)[0] or ""
    if ("text" in file) == ("base64" in file):
        raise InvalidArgumentsError(f"{name}: a file has either text or base64")
    if "text" in file:
        return file["text"].encode(), filename, content_type
    digits = "".join(map(str.strip, file["base64"].splitlines()))
    try:  # stricter than `decode_base64`, since a model may put a file's text here
        return base64.b64decode(digits, validate=True), filename, content_type
    except ValueError:
        raise InvalidArgumentsError(f'{name}: this is not base64. Send text as {{"text": "..."}}') from None


def _check_line(name: str, text: str) -> str:
    if not text.isprintable():
        raise InvalidArgumentsError(f"{name!r:.100} cannot hold a line break or another control character")
    return text
