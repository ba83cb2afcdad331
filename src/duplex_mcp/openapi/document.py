"""An OpenAPI document: parsing it, and following the `$ref`s that lead within it and out of it."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin

import msgspec
from yarl import URL

from duplex_mcp.protocol.jsonrpc import JSONObject


class OpenAPIError(ValueError):
    """An OpenAPI document cannot be read, or is wrong at the place that the message names."""


T = TypeVar("T")

MAX_DOCUMENTS = 10_000


class Document:
    """An OpenAPI document, with the files that it refers to.

    Throughout this package, a `place` is a JSON pointer such as `#/paths/~1pets/get`. It has a URL in front if it
    is in another file.

    Args:
        url: Where it came from, or "" if it was given as data.
        load: Reads and parses the document at another URL, if that is allowed.
    """

    def __init__(self, root: object, url: str, load: Callable[[str], object]) -> None:
        from referencing import Registry, Resource  # late: every Litestar server imports this module

        if not isinstance(root, dict):
            raise OpenAPIError(f"#: expected an object, got {type(root).__name__}")
        self.is_swagger = "swagger" in root
        self.version = str(root.get("swagger" if self.is_swagger else "openapi"))
        if self.is_swagger and self.version not in ("2", "2.0"):
            raise OpenAPIError(f"#/swagger: expected version 2.0, got {self.version!r:.100}")
        if not self.is_swagger and not re.match(r"3\.[012](\.|$)", self.version):
            raise OpenAPIError(f"#/openapi: expected version 3.0, 3.1 or 3.2, got {root.get('openapi')!r:.100}")
        self.root: JSONObject = root
        self.url = url
        self._own_name = root["$self"] if isinstance(root.get("$self"), str) else url
        self._load = load
        self._failures: dict[str, OpenAPIError] = {}  # so that a file is tried once, however many refer to it
        self._targets: dict[str, Any] = {}  # a large document refers to the same few places thousands of times
        self._registry = Registry[object]().with_resource("", Resource.opaque(root))

    def absolute(self, ref: object, place: str) -> str:
        """The place that a `$ref` at `place` refers to."""
        if not isinstance(ref, str):
            raise OpenAPIError(f"{place}/$ref: expected a string")
        address, _, pointer = ref.partition("#")
        base = place.partition("#")[0]
        try:
            url = urljoin(base or self.url, address) if address else base
            if address and urljoin(base or self._own_name, address) == self._own_name:
                url = ""
        except ValueError:
            raise OpenAPIError(f"{place}/$ref: {ref!r:.200} is not a URL") from None
        return f"{'' if url == self.url else url}#{unquote(pointer)}"

    def ref_to(self, place: str) -> str:
        """A `$ref` that leads to this place from any file."""
        url, _, pointer = place.partition("#")
        return f"{url or self.url}#{quote(pointer)}"

    def has(self, place: str) -> bool:
        try:
            self.at(place, place)
        except OpenAPIError:
            return False
        return True

    def at(self, target: str, place: str) -> Any:
        """The value at `target`. An error names `place`, which refers to it."""
        if target not in self._targets:
            self._targets[target] = self._look_up(target, place)
        return self._targets[target]

    def resolve(self, node: Any, place: str) -> tuple[Any, str]:
        """What a chain of `$ref`s leads to, and its place. Keys beside a `$ref` replace those of its target."""
        seen = set()
        while isinstance(node, dict) and "$ref" in node:
            target = self.absolute(node["$ref"], place)
            if target in seen:
                raise OpenAPIError(f"{place}: the $ref {target!r:.200} leads back to itself")
            seen.add(target)
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node, place = self.at(target, place), target
            if beside and isinstance(node, dict):
                node = node | beside
        return node, place

    def read(self, node: Any, place: str, shape: type[T]) -> tuple[T, str]:
        """Resolve a node, and check it against a msgspec type."""
        node, place = self.resolve(node, place)
        try:
            return msgspec.convert(node, shape, strict=False), place
        except msgspec.ValidationError as error:
            raise OpenAPIError(f"{place}: {error}") from None

    def _look_up(self, target: str, place: str) -> object:
        from referencing import Resource
        from referencing.exceptions import Unresolvable

        url, _, pointer = target.partition("#")
        if url not in self._registry and url not in self._failures:
            try:
                if len(self._registry) + len(self._failures) > MAX_DOCUMENTS:
                    raise OpenAPIError(f"$refs lead to more than the limit of {MAX_DOCUMENTS} files")
                self._registry = self._registry.with_resource(url, Resource.opaque(self._load(url)))
            except OpenAPIError as error:
                self._failures[url] = error
        if url in self._failures:
            raise OpenAPIError(f"{place}: {self._failures[url]}")
        try:
            return self._registry.resolver(url).lookup(f"#{pointer.replace('%', '%25')}").contents
        except (Unresolvable, TypeError, ValueError):
            raise OpenAPIError(f"{place}: the $ref {target!r:.200} leads nowhere") from None


def child(place: str, key: object) -> str:
    return f"{place}/{str(key).replace('~', '~0').replace('/', '~1')}"


def parse(content: bytes | bytearray, name: str) -> Any:
    """Read JSON or YAML. The content decides which, unless the name has a file extension that says."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(content)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise OpenAPIError(f"{name} is not UTF-8 or UTF-16 text: {error}") from None
    if not text.strip():
        raise OpenAPIError(f"{name} is empty")
    if name.endswith((".yaml", ".yml")) or not (name.endswith(".json") or text.lstrip().startswith("{")):
        return _parse_yaml(text, name)
    try:
        return json.loads(text)  # slower, but it tells the line of a mistake
    except json.JSONDecodeError as error:
        raise OpenAPIError(f"{name}, line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise OpenAPIError(f"{name} is nested too deeply") from None


def _parse_yaml(text: str, name: str) -> Any:
    try:
        from duplex_mcp.protocol.yaml_loader import load_yaml
    except ModuleNotFoundError as error:
        raise OpenAPIError(f"{name} is not JSON, and YAML needs: pip install 'duplex-mcp[openapi]'") from error
    try:
        return load_yaml(text, name)
    except ValueError as error:
        raise OpenAPIError(str(error)) from None


def is_web(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def web_url(text: str, what: str) -> URL:
    with suppress(ValueError):
        if is_web(text) and (url := URL(text)).host:
            return url
    raise OpenAPIError(f"{what} is not an http(s) URL with a host")  # any part of it may be a secret
