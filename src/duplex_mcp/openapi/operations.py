"""The operations of a document, and for each its name and output schema as a tool."""

import hashlib
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from duplex_mcp.net import bare_media_type
from duplex_mcp.openapi import swagger
from duplex_mcp.openapi.composition import Node, is_alias
from duplex_mcp.openapi.credentials import HEADER_NAME
from duplex_mcp.openapi.document import Document, OpenAPIError, child
from duplex_mcp.openapi.responses import Output, is_json
from duplex_mcp.openapi.schemas import Footprint, Schemas, plain_name
from duplex_mcp.protocol.jsonrpc import JSONObject

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
VARIABLE = re.compile(r"\{([^{}/]+)\}")
MAX_NAME_LENGTH = 52  # hosts accept 64 characters, and `include` adds a prefix


@dataclass(frozen=True, slots=True)
class Operation:
    """One operation of an API, as the functions `select` and `name` see it."""

    method: str
    """In upper case."""
    path: str
    """The template, such as /pets/{id}."""
    operation_id: str | None
    tags: frozenset[str]
    definition: JSONObject
    """The document's Operation Object, with any extensions. Do not change it."""


class Encoding(msgspec.Struct, rename="camel", kw_only=True):
    """How a parameter or a form's field is written."""

    style: str | None = None
    explode: bool | None = None
    allow_reserved: bool = False
    content_type: str | None = None


class MediaType(msgspec.Struct):
    schema: Any = None
    encoding: dict[str, Encoding] = {}


class Parameter(Encoding, kw_only=True):
    name: str
    location: Literal["path", "query", "querystring", "header", "cookie"] = msgspec.field(name="in")
    description: str | None = None
    required: bool = False
    deprecated: bool = False
    schema: Any = None
    content: dict[str, Any] | None = None
    is_multi_segment: Any = msgspec.field(name="x-multi-segment", default=False)  # GitHub's
    skips_encoding: Any = msgspec.field(name="x-ms-skip-url-encoding", default=False)  # Azure's


class BodyObject(msgspec.Struct):
    """A Request Body Object or a Response Object."""

    description: str | None = None
    required: bool = False
    content: dict[str, Any] | None = None


def media_types(document: Document, content: JSONObject | None, place: str) -> dict[str, tuple[Node, MediaType]]:
    """The schema and the Media Type Object for each media type in the `content` of the object at `place`."""
    found = {}
    for name, node in (content or {}).items():
        media, own_place = document.read(node or {}, child(f"{place}/content", name), MediaType)
        found[name] = Node(media.schema, f"{own_place}/schema"), media
    return found


class ServerObject(msgspec.Struct):
    url: str
    variables: dict[str, dict[str, Any]] | None = None


class OperationObject(msgspec.Struct, rename="camel"):
    operation_id: str | int | None = None
    tags: list[str | int] | None = None
    summary: str | None = None
    description: str | None = None
    deprecated: bool = False
    parameters: Any = None
    request_body: Any = None
    responses: Any = None
    security: list[dict[str, Any]] | None = None
    servers: list[ServerObject] | None = None


class PathItem(msgspec.Struct, rename="camel"):
    additional_operations: dict[str, Any] | None = None
    parameters: Any = None
    servers: list[ServerObject] | None = None


@dataclass(frozen=True, slots=True)
class ParsedOperation:
    """An operation with its typed Operation Object and its Path Item, and the place of each."""

    document: Document
    operation: Operation
    details: OperationObject
    place: str
    path_item: PathItem
    path_place: str

    def parameters(self) -> list[tuple[Parameter, str]]:
        """The parameters, each with its place."""
        found = self._declared()
        if self.document.is_swagger:
            found = [(swagger.parameter(node), at) for node, at in found if node.get("in") not in ("body", "formData")]
        return [self.document.read(node, place, Parameter) for node, place in found]

    def request_body(self) -> tuple[BodyObject, str] | None:
        node = self.details.request_body
        if self.document.is_swagger:
            node = swagger.request_body(self.document, self.operation.definition, self._declared())
        return None if node is None else self.document.read(node, f"{self.place}/requestBody", BodyObject)

    def responses(self) -> tuple[JSONObject, str]:
        node = self.details.responses or {}
        if self.document.is_swagger:
            node = swagger.responses(self.document, self.operation.definition, self.place)
        return self.document.read(node, f"{self.place}/responses", dict[str, Any])

    def _declared(self) -> list[tuple[JSONObject, str]]:
        """A parameter of the operation replaces the Path Item's of the same name."""
        found = {}
        for owner, owner_place in ((self.path_item, self.path_place), (self.details, self.place)):
            nodes, place = self.document.read(owner.parameters or [], f"{owner_place}/parameters", list[Any])
            for number, listed in enumerate(nodes):
                node, own_place = self.document.read(listed, f"{place}/{number}", dict[str, Any])
                location, name = str(node.get("in")), str(node.get("name"))
                found[location, name.lower() if location == "header" else name] = (node, own_place)
        return list(found.values())


def parse_operations(document: Document) -> Iterator[ParsedOperation | OpenAPIError]:
    """Every operation, or what is wrong with it."""
    paths, paths_place = document.read(document.root.get("paths") or {}, "#/paths", dict[str, Any])
    for path, node in paths.items():
        if path.startswith("x-") or node is None:
            continue
        try:
            node, item_place = document.resolve(node, child(paths_place, path))
            item, _ = document.read(node, item_place, PathItem)
            if not path.startswith("/"):
                raise OpenAPIError(f"{item_place}: a path must start with /")
        except OpenAPIError as error:
            yield error
            continue
        listed = [(method, node[method], f"{item_place}/{method}") for method in node if method in METHODS]
        for method, definition in (item.additional_operations or {}).items():
            listed.append((method, definition, child(f"{item_place}/additionalOperations", method)))
        for method, definition, place in listed:
            try:
                definition, place = document.resolve(definition, place)
                details, _ = document.read(definition, place, OperationObject)
                if not HEADER_NAME.fullmatch(method):  # a method has the same characters
                    raise OpenAPIError(f"{place}: {method!r:.100} is not an HTTP method")
            except OpenAPIError as error:
                yield error
                continue
            identifier = None if details.operation_id is None else str(details.operation_id)
            operation = Operation(method.upper(), path, identifier, frozenset(map(str, details.tags or ())), definition)
            yield ParsedOperation(document, operation, details, place, item, item_place)


def tool_name(operation: Operation, wanted: str | None, taken: Container[str]) -> str:
    """A name that hosts accept. One that is too long or taken ends in a hash of the method and path."""
    route = f"{operation.method.lower()} {operation.path}"
    name = plain_name(wanted or "") or plain_name(route)
    if len(name) <= MAX_NAME_LENGTH and name not in taken:
        return name
    return f"{name[: MAX_NAME_LENGTH - 7]}_{hashlib.sha256(route.encode(errors='replace')).hexdigest()[:6]}"


def output_of(parsed: ParsedOperation, schemas: Schemas, *, with_schema: bool) -> Output:
    """A schema promises structured content, so there is one only if every success is JSON of a known shape."""
    responses, responses_place = parsed.responses()
    accepted: list[str] = []
    found: list[Node] = []
    headers: set[str] = set()
    is_known = with_schema and parsed.operation.method != "HEAD"
    for status, node in responses.items():
        place = child(responses_place, status)
        headers |= _declared_headers(parsed.document, node, place)
        if not status.startswith("2"):
            is_known = is_known and (status == "304" or not status.startswith("3"))  # a redirect may lead to anything
            continue
        response, place = parsed.document.read(node, place, BodyObject)
        content = media_types(parsed.document, response.content, place)
        offered = [name for name in content if is_json(bare_media_type(name))]
        accepted += sorted(offered, key=lambda name: (name != "application/json", "*" in name))[:1] or content
        found += [content[name][0] for name in offered]
        is_known = is_known and 0 < len(offered) == len(content)
    accepted = [name for name in dict.fromkeys(accepted) if name.isascii() and name.isprintable()]
    accept = ", ".join([*(accepted or ["application/json"]), "*/*;q=0.5"])
    if not (is_known and found and all(node.schema for node in found)):
        return Output(accept=accept, headers=headers)

    footprint, options, wrapped = Footprint(), [], False
    for node in found:
        if is_alias(node.schema):
            node = Node(*parsed.document.resolve(*node))
        option = schemas.convert(node, footprint)
        wrapped = wrapped or not _is_object(option, schemas, node)
        options += [] if option in options else [option]
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    if wrapped:
        schema = {"properties": {"result": schema}, "required": ["result"]}
    schema = schemas.with_definitions({**schema, "type": "object"}, footprint)
    return Output(accept=accept, headers=headers, schema=schema, wrapped=wrapped)


def _declared_headers(document: Document, response: Any, place: str) -> set[str]:
    try:
        response, place = document.resolve(response, place)
        if not (isinstance(response, dict) and response.get("headers")):
            return set()
        return {*map(str.lower, document.read(response["headers"], f"{place}/headers", dict[str, Any])[0])}
    except OpenAPIError:
        return set()  # a mistake in an error's description is no reason to lose the output schema


def _is_object(converted: JSONObject, schemas: Schemas, node: Node) -> bool:
    if "type" in converted or "anyOf" in converted:
        return converted.get("type") == "object"
    return schemas.composition.plain_fields(node) is not None
