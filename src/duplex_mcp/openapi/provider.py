"""The provider whose tools are an API's operations."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from ssl import SSLContext
from typing import TypeAlias
from urllib.parse import urljoin
from urllib.request import url2pathname

import msgspec
from yarl import URL

from duplex_mcp.backends.budget import LARGE_BYTES
from duplex_mcp.limits import MIB
from duplex_mcp.net import Network, Pool, Request, RequestError, Response, same_origin, shown
from duplex_mcp.openapi import swagger
from duplex_mcp.openapi.asgi import ASGIApp, ASGITransport, Routes, document_of
from duplex_mcp.openapi.composition import Composition
from duplex_mcp.openapi.credentials import HEADER_NAME, Credential, Credentials, one_line
from duplex_mcp.openapi.document import Document, OpenAPIError, is_web, parse, web_url
from duplex_mcp.openapi.inputs import InputsBuilder, Permissions
from duplex_mcp.openapi.masking import MASK, Masker, secrets_in
from duplex_mcp.openapi.operations import (
    METHODS,
    VARIABLE,
    Operation,
    ParsedOperation,
    ServerObject,
    output_of,
    parse_operations,
    tool_name,
)
from duplex_mcp.openapi.requests import RequestBuilder, documented_path_check
from duplex_mcp.openapi.responses import (
    ERROR_CHARACTERS,
    METHOD_HINTS,
    Output,
    Transport,
    follow_redirects,
    is_json,
    is_under,
    server_failure,
)
from duplex_mcp.openapi.schemas import Schemas
from duplex_mcp.protocol.errors import ToolError
from duplex_mcp.protocol.json_limits import is_too_dense
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.context import Context, call_of, services_of
from duplex_mcp.server.features.arguments import ArgumentValidator, InvalidArgumentsError
from duplex_mcp.server.features.base import Feature, FeatureKind, Provider
from duplex_mcp.server.features.results import text_block
from duplex_mcp_types import Tool

_IN_PROCESS_URL = "http://localhost"


class OpenAPI(Provider):
    """An HTTP API's operations as tools, for `server.include`. The document is read when the server starts.

    Args:
        source: An OpenAPI 3 or Swagger 2.0 document, its path or URL, or a FastAPI or Litestar application.
        base_url: Where the API is. Without it, the first server that the document names.
        app: An ASGI application to call in this process, for a document that is given apart from it.
        headers: Sent with every request. A value may be a function of the call's context.
        credentials: The secret for each of the document's security schemes, by name. It may be a function too.
        tags: Only the operations that have one of these tags.
        paths: Only those whose path matches one of these patterns, such as "/pets*".
        methods: Only those with one of these HTTP methods.
        select: Only those for which this function returns true.
        name: Gives an operation's name as a tool, or None to keep its operationId.
        output_schemas: False leaves them out, and with them the check of each response.
        allow_headers: The names of header and cookie parameters that the model may set, besides the harmless ones.
        allow_slashes: The names of path parameters that span segments, such as a file's path.
        encode_slashes: The names of path parameters that may have a slash, which the API wants as %2F.
        allow_refs: URL prefixes and folders that a `$ref` may lead to, besides the document's own folder or origin.
        allow_redirects: URL prefixes on other origins to which a GET may be redirected, without credentials.
        app_lifespan: False if something else runs the application's lifespan.
        timeout: Seconds for a request, with its redirects and its whole response.
        response_bytes: The largest response body, after decompression.
        ssl: The file of a private certificate authority, or a context, as for `Client`.
        proxy: An HTTP proxy's URL, in place of the one that the environment names.
    """

    kinds: frozenset[FeatureKind] = frozenset({"tool"})
    simplifies_names = True

    def __init__(
        self,
        source: Mapping[str, object] | str | os.PathLike[str] | ASGIApp,
        *,
        base_url: str | None = None,
        app: ASGIApp | None = None,
        headers: Mapping[str, Credential] | None = None,
        credentials: Mapping[str, Credential] | None = None,
        tags: Iterable[str] | None = None,
        paths: Iterable[str] | None = None,
        methods: Iterable[str] | None = None,
        select: Callable[[Operation], bool] | None = None,
        name: Callable[[Operation], str | None] | None = None,
        output_schemas: bool = True,
        allow_headers: Iterable[str] = (),
        allow_slashes: Iterable[str] = (),
        encode_slashes: Iterable[str] = (),
        allow_refs: Iterable[str | Path] = (),
        allow_redirects: Iterable[str] = (),
        app_lifespan: bool = True,
        timeout: float = 30.0,
        response_bytes: int = 10 * MIB,
        ssl: SSLContext | str | os.PathLike[str] | None = None,
        proxy: str | None = None,
    ) -> None:
        if not (isinstance(source, Mapping | str | os.PathLike) or callable(source)):
            raise TypeError(f"OpenAPI takes a document, a path, a URL or an application, not {type(source).__name__}")
        if isinstance(allow_refs, bool) or isinstance(allow_redirects, bool):
            raise TypeError('allow_refs and allow_redirects take URL prefixes, such as ["https://example.com/"]')
        if any(isinstance(names, bool) for names in (allow_headers, allow_slashes, encode_slashes)):
            raise TypeError("allow_headers, allow_slashes and encode_slashes take the names of parameters")
        if not (0 < timeout < float("inf") and response_bytes > 0):
            raise ValueError("timeout and response_bytes must be positive")
        self._source = source
        self._app = app or (source if callable(source) else None)
        base_url = _IN_PROCESS_URL if base_url is None and self._app else base_url
        self._settings = _ToolOptions(
            base_url=None if base_url is None else web_url(base_url, "base_url"),
            headers=_checked_headers(headers or {}),
            credentials=_checked_values(credentials or {}),
            select=_selector(tags, paths, methods, select),
            name=name,
            output_schemas=output_schemas,
            allow_headers={name.lower() for name in _strings(allow_headers)},
            allow_slashes=_strings(allow_slashes),
            encode_slashes=_strings(encode_slashes),
        )
        self._allow_refs = [allow_refs] if isinstance(allow_refs, str | Path) else [*allow_refs]
        self._allow_redirects = [web_url(url, "allow_redirects") for url in _strings(allow_redirects)]
        self._app_lifespan = app_lifespan
        self._timeout = timeout
        self._response_bytes = response_bytes
        self._network = Network(ssl, proxy)
        self._runs: list[dict[str, OperationTool]] = []  # the tools for each running server that includes this provider

    @property
    def _tools(self) -> dict[str, OperationTool]:
        return self._runs[-1] if self._runs else {}

    def keys(self, kind: FeatureKind) -> Collection[str]:
        return self._tools.keys() if kind == "tool" else ()

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Sequence[Feature]:
        return [*self._tools.values()] if kind == "tool" else []

    async def get(self, kind: FeatureKind, key: str, ctx: Context) -> Feature | None:
        return self._tools.get(key) if kind == "tool" else None

    @asynccontextmanager
    async def lifespan(self, on_change: Callable[[FeatureKind], None]) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            network = Pool(self._network)
            stack.push_async_callback(network.aclose)
            transport: Transport = network
            if self._app and self._settings.base_url:
                transport = in_process = ASGITransport(self._app, self._settings.base_url, network)
                await stack.enter_async_context(in_process.opened(run_lifespan=self._app_lifespan, grace=self._timeout))
            loader = _DocumentLoader(transport, [*self._allow_refs, *self._own_place()], self._timeout)
            # In a thread, so that a large document does not stall the event loop.
            tools = await asyncio.to_thread(self._make_tools, loader, transport)
            self._runs.append(tools)
            stack.callback(self._runs.remove, tools)
            yield

    def _own_place(self) -> Sequence[str | Path]:
        """The document's folder or origin, to which its `$ref`s may always lead."""
        if is_web(self._source):
            return [str(web_url(str(self._source), "The document's URL").origin())]
        return [Path(self._source).absolute().parent] if isinstance(self._source, str | os.PathLike) else []

    def _make_tools(self, loader: _DocumentLoader, transport: Transport) -> dict[str, OperationTool]:
        root, url, label = self._read(loader)
        routes = Routes(self._app) if self._source is self._app else None
        try:
            document = Document(root, url, loader.load_reference)
            return _tools_of(document, self._settings, partial(self._send, transport), routes)
        except OpenAPIError as error:
            raise OpenAPIError(f"{label}: {error}") from None

    def _read(self, loader: _DocumentLoader) -> tuple[object, str, str]:
        """The document's data, its URL, and its name in errors."""
        source, base_url = self._source, self._settings.base_url
        if isinstance(source, str) and is_web(source):
            url, headers = web_url(source, "The document's URL"), {}
            if base_url and same_origin(url, base_url):
                headers = {key.lower(): each for key, each in self._settings.headers.items() if isinstance(each, str)}
            root, found_at = loader.fetch(url, headers, self._allow_redirects)
            # References are relative to where a redirect led. Another origin never gets to be the document's own.
            return root, str(found_at if same_origin(found_at, url) else url), shown(url)
        if isinstance(source, str | os.PathLike):
            return loader.read_file(Path(source)), Path(source).absolute().as_uri(), os.fspath(source)
        data = dict(source) if isinstance(source, Mapping) else document_of(source)
        try:
            # A document that was loaded from YAML may have dates, and numbers as keys.
            return msgspec.to_builtins(data, str_keys=True, enc_hook=str), "", "The OpenAPI document"
        except (TypeError, RecursionError) as error:
            raise OpenAPIError(f"The OpenAPI document is not JSON data: {error}") from None

    async def _send(self, transport: Transport, ctx: Context, request: Request) -> Response:
        exchange, reserved = call_of(ctx).exchange, 0

        def reserve(size: int) -> None:
            nonlocal reserved
            reserved += size
            exchange.charge.add(size)
            if reserved > LARGE_BYTES and (refusal := exchange.charge.response_refusal()):
                raise RequestError(f"it was sent, but there is no room for its response. {refusal.message}")

        request.client, request.reserve = getattr(exchange.caller, "scope", {}).get("client"), reserve
        try:
            _, response = await follow_redirects(
                transport, request, self._allow_redirects, self._response_bytes, self._timeout
            )
            return response
        finally:
            exchange.charge.add(-reserved)


def _strings(values: Iterable[str]) -> set[str]:
    return {values} if isinstance(values, str) else set(values)


def _checked_values(values: Mapping[str, Credential]) -> dict[str, Credential]:
    return {name: value if callable(value) else one_line(name, value) for name, value in values.items()}


def _checked_headers(headers: Mapping[str, Credential]) -> dict[str, Credential]:
    if wrong := [name for name in headers if not HEADER_NAME.fullmatch(name)]:
        raise ValueError(f"{wrong[0]!r} is not a header's name")
    return _checked_values(headers)


def _selector(
    tags: Iterable[str] | None,
    paths: Iterable[str] | None,
    methods: Iterable[str] | None,
    select: Callable[[Operation], bool] | None,
) -> Callable[[Operation], bool]:
    """A function that accepts the operations which pass every filter that was given."""
    wanted_tags = None if tags is None else _strings(tags)
    patterns = _strings("*" if paths is None else paths)
    wanted_methods = {method.lower() for method in _strings(methods or ())}
    if unknown := wanted_methods.difference(METHODS):
        raise ValueError(f"methods has {min(unknown).upper()!r}, which is not an HTTP method")
    return lambda operation: (
        (methods is None or operation.method.lower() in wanted_methods)
        and (wanted_tags is None or not wanted_tags.isdisjoint(operation.tags))
        and any(fnmatchcase(operation.path, pattern) for pattern in patterns)
        and (select is None or select(operation))
    )


logger = logging.getLogger("duplex_mcp")

MAX_DOCUMENT_BYTES = 256 * MIB  # for a document and all that it refers to


class _DocumentLoader:
    """The reader of one document and of those that it refers to.

    Args:
        allowed: The URL prefixes and folders that a `$ref` may lead to.
    """

    def __init__(self, transport: Transport, allowed: Iterable[str | Path], timeout: float) -> None:
        self._transport = transport
        self._prefixes = [URL(str(place)) for place in allowed if is_web(place)]
        self._folders = [Path(place).resolve() for place in allowed if not is_web(place)]
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._bytes_left = MAX_DOCUMENT_BYTES

    def read_file(self, path: Path) -> object:
        try:
            with path.open("rb") as file:
                content = file.read(self._bytes_left + 1)
        except OSError as error:
            raise OpenAPIError(f"{path} cannot be read: {error.strerror}") from None
        return self._parse(content, str(path))

    def fetch(self, url: URL, headers: Mapping[str, str], redirects: Iterable[URL]) -> tuple[object, URL]:
        """The document and its last URL. It waits for the event loop, so it must be called from another thread."""
        request = Request("GET", url, {"accept": "application/json, application/yaml, */*;q=0.5", **headers})
        fetching = follow_redirects(self._transport, request, redirects, self._bytes_left, self._timeout)
        try:
            found_at, response = asyncio.run_coroutine_threadsafe(fetching, self._loop).result()
        except RequestError as error:
            raise OpenAPIError(f"{shown(url)} cannot be read: {error}") from None
        if response.status != 200:
            hint = ". It leads to a URL that is not allowed" if "location" in response.headers else ""
            raise OpenAPIError(f"{shown(url)} cannot be read: {response.status_line}{hint}")
        return self._parse(response.body, shown(url)), found_at

    def load_reference(self, address: str) -> object:
        try:
            url = URL(address)
        except ValueError:
            raise OpenAPIError(f"the $ref {address!r:.200} is not a URL") from None
        if is_under(url, self._prefixes):
            logger.info("Fetching the $ref %s", shown(url))
            return self.fetch(url, {}, self._prefixes)[0]
        if url.scheme == "file" and not url.host and "\0" not in url.path:
            path = Path(url2pathname(url.raw_path)).resolve()
            if any(path.is_relative_to(folder) for folder in self._folders):
                return self.read_file(path)
        raise OpenAPIError(f"the $ref {address!r:.200} is outside the document, and allow_refs does not cover it")

    def _parse(self, content: bytes | bytearray, name: str) -> object:
        if len(content) > self._bytes_left:
            raise OpenAPIError(f"{name} takes the document past the limit of {MAX_DOCUMENT_BYTES} bytes")
        self._bytes_left -= len(content)
        return parse(content, name)


@dataclass(frozen=True, kw_only=True, repr=False)
class _ToolOptions:
    """The options of `OpenAPI` that decide which tools there are, and what they send."""

    base_url: URL | None
    headers: Mapping[str, Credential]
    credentials: Mapping[str, Credential]
    select: Callable[[Operation], bool]
    name: Callable[[Operation], str | None] | None
    output_schemas: bool
    allow_headers: set[str]
    allow_slashes: set[str]
    encode_slashes: set[str]


def _tools_of(
    document: Document, settings: _ToolOptions, send: Send, routes: Routes | None
) -> dict[str, OperationTool]:
    """A tool for each chosen operation that can be served, and a warning for each that cannot."""
    found: list[ParsedOperation] = []
    for parsed in parse_operations(document):
        if isinstance(parsed, OpenAPIError):
            logger.warning("Skipping a part of the OpenAPI document: %s", parsed)
        else:
            found.append(parsed)
    documented = ((each.operation.method, each.operation.path) for each in found)
    is_routed_to = routes.is_routed_to if routes else documented_path_check(documented)
    credentials = Credentials(document, settings.headers, settings.credentials)
    servers = _BaseURLs(document, settings, found)
    composition = Composition(document)
    for_inputs, for_outputs = Schemas(composition, is_input=True), Schemas(composition, is_input=False)
    withheld: set[str] = set()
    tools: dict[str, OperationTool] = {}
    for parsed in found:
        operation = parsed.operation
        if not settings.select(operation):
            continue
        label = f"{operation.method} {operation.path!r:.200} ({operation.operation_id!r:.100})"
        try:
            if operation.method in ("TRACE", "TRACK", "CONNECT"):  # they echo the credentials, or open a tunnel
                raise OpenAPIError(f"{parsed.place}: {operation.method} is never offered to a model")
            spanning = routes.spanning.get((operation.method, operation.path), []) if routes else []
            permissions = Permissions(
                supplied_names=credentials.supplied_names,
                headers=settings.allow_headers,
                slashes=settings.allow_slashes.union(spanning),
                encoded_slashes=settings.encode_slashes,
            )
            inputs = InputsBuilder(parsed, for_inputs, permissions).build()
            builder = RequestBuilder(operation.method, operation.path, servers.url_for(parsed), inputs, is_routed_to)
        except (OpenAPIError, RecursionError) as error:
            logger.warning("Skipping the operation %s: %s", label, error)
            continue
        try:
            output = output_of(parsed, for_outputs, with_schema=settings.output_schemas)
        except (OpenAPIError, RecursionError) as error:
            logger.warning("The operation %s has no output schema: %s", label, error)
            output = Output()
        wanted = (settings.name(operation) if settings.name else None) or operation.operation_id
        name = tool_name(operation, wanted, tools)
        tools[name] = OperationTool(name, parsed, builder, output, credentials, send)
        tools[name].upstream_name = wanted
        withheld.update(inputs.withheld)
    if withheld:
        names = ", ".join(map(repr, sorted(withheld)))
        logger.info("These optional headers and cookies are not arguments, unless allow_headers names them: %s", names)
    if not tools:
        logger.warning("The OpenAPI document gives no tools: it has %d operations", len(found))
    return tools


class _BaseURLs:
    """Where requests go: to `base_url`, or else to the first server that the document names."""

    def __init__(self, document: Document, settings: _ToolOptions, found: list[ParsedOperation]) -> None:
        self._document_url = document.url if is_web(document.url) else ""
        self._is_fixed = settings.base_url is not None
        self._has_credentials = bool(settings.headers or settings.credentials)
        self._default = settings.base_url or self._default_of(document, found)
        if self._document_url and not self._is_fixed:
            self._check_origin(self._default, URL(self._document_url), "#/servers")

    def url_for(self, parsed: ParsedOperation) -> URL:
        servers = parsed.details.servers or parsed.path_item.servers
        if self._is_fixed or not servers:
            return self._default
        url = self._url(servers[0], f"{parsed.place}/servers")
        self._check_origin(url, self._default, f"{parsed.place}/servers")
        return url

    def _default_of(self, document: Document, found: list[ParsedOperation]) -> URL:
        given = swagger.servers(document) if document.is_swagger else document.root.get("servers")
        servers, place = document.read(given or [], "#/servers", list[ServerObject])
        own = [each.details.servers or each.path_item.servers or [] for each in found]
        if not servers and own and all(own):
            servers = own[0]
        return self._url(servers[0] if servers else ServerObject("/"), place)

    def _url(self, server: ServerObject, place: str) -> URL:
        defaults = {name: str(variable.get("default", "")) for name, variable in (server.variables or {}).items()}
        text = VARIABLE.sub(lambda match: defaults.get(match[1], match[0]), server.url)
        try:
            if "{" not in text:
                return web_url(urljoin(self._document_url, text), place)
        except ValueError:
            pass
        raise OpenAPIError(f"{place}: no whole http(s) URL says where the API is. Give base_url")

    def _check_origin(self, url: URL, trusted: URL, place: str) -> None:
        if self._has_credentials and not same_origin(url, trusted):
            raise OpenAPIError(f"{place}: credentials go to another origin, {shown(url)}, only if base_url names it")


Send: TypeAlias = Callable[[Context, Request], Awaitable[Response]]

_HINTS = {method: hints.to_wire() for method, hints in METHOD_HINTS.items() if hints}
_HINTS |= dict.fromkeys(("HEAD", "OPTIONS", "QUERY"), _HINTS["GET"])


class OperationTool(Feature):
    """A `Feature` that turns its arguments into a request, and the response into its result."""

    kind: FeatureKind = "tool"
    scopes: frozenset[str] = frozenset()

    def __init__(
        self,
        name: str,
        parsed: ParsedOperation,
        builder: RequestBuilder,
        output: Output,
        credentials: Credentials,
        send: Send,
    ) -> None:
        self.name = name
        self.tags = parsed.operation.tags
        self._builder = builder
        self._output = output
        self._supplied = credentials.for_operation(parsed.details.security)
        self._fixed = credentials.fixed
        self._send = send
        details = parsed.details
        description = "\n\n".join(dict.fromkeys(filter(None, (details.summary, details.description))))
        description = description or f"{builder.method} {builder.template}"
        entry = {
            "name": name,
            "title": details.summary,
            "description": f"Deprecated. {description}" if details.deprecated else description,
            "inputSchema": builder.inputs.schema,
            "outputSchema": output.schema,
            "annotations": _HINTS.get(builder.method, {"readOnlyHint": False}),
        }
        self.entry: JSONObject = {key: value for key, value in entry.items() if value}

    @cached_property
    def definition(self) -> Tool:
        return Tool.from_wire(self.entry)

    @cached_property
    def _validator(self) -> ArgumentValidator:
        return ArgumentValidator(self.entry["inputSchema"], check_schema=False)

    def validate(self, arguments: JSONObject) -> JSONObject:
        return self._validator.check(self._builder.normalize(arguments))

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        values = [(each, text) for each in self._supplied if (text := await each.value(ctx)) is not None]
        try:
            request = await self._builder.build(arguments, {(each.location, each.name): text for each, text in values})
        except InvalidArgumentsError as error:
            raise ToolError(f"Invalid arguments:\n{error}") from None
        request.headers.setdefault("accept", self._output.accept)
        try:
            received = await self._send(ctx, request)
        except RequestError as error:
            may_have_run = not self.entry["annotations"].get("readOnlyHint") and str(error) != "connection refused"
            warning = ". It may have been carried out" if may_have_run else ""
            raise ToolError(f"{request.method} {self._builder.template} failed: {error}{warning}") from None
        masker = Masker(secrets_in([*values, *self._fixed], self._builder.base_url))
        response = masker.response(received)
        if response.status >= 300:
            raise ToolError(self._explain(request, response, masker.text(request.url.path)))
        limit = services_of(ctx).limits.extra_containers
        if is_json(response.media_type) and is_too_dense(bytes(response.body), limit):
            raise ToolError(f"The response has more objects and arrays than the limit extra_containers ({limit})")
        uri = masker.text(str(request.url.with_user(None).with_query(None)))
        result = await self._output.result(response, uri=uri)
        if response.body != received.body:
            result["content"].append(text_block(f"{MASK} stands for a credential that this server does not show."))
        return result

    def _explain(self, request: Request, response: Response, path: str) -> str:
        """The status, with the body or the redirect's target. `path` is for the log."""
        text = response.headers.get("location") if response.status < 400 else None
        if response.status >= 500:
            text = server_failure(request.method, path, response)
        text = text or response.error_text.strip()
        if len(text) > ERROR_CHARACTERS:
            text = f"{text[:ERROR_CHARACTERS]}... (cut at {ERROR_CHARACTERS} characters)"
        status = response.status_line
        if wait := response.headers.get("retry-after"):
            status += f" (Retry-After: {wait:.100})"
        lines = [f"{status}: {text}" if text else status]
        if response.status in (301, 302, 303) and request.method not in ("GET", "HEAD"):
            lines.append("The request may have been carried out.")
        if 400 <= response.status < 500:
            lines.append(self._output.header_lines(response))
        return "\n".join(filter(None, lines))
