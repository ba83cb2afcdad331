"""What the decorators make of a function: a tool, a prompt, a resource, a completer or a custom method."""

from collections.abc import Iterable
from enum import Enum
from typing import TYPE_CHECKING, Any, cast

from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError
from duplex_mcp.protocol.headers import parameter_headers
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.arguments import ArgumentValidator, InvalidArgumentsError
from duplex_mcp.server.features.base import KEY_FIELDS, Feature, FeatureKind
from duplex_mcp.server.features.function import Function
from duplex_mcp.server.features.include import IS_METHOD
from duplex_mcp.server.features.options import FeatureOptions, ResourceOptions, ToolOptions, UncheckedSchema, name_set
from duplex_mcp.server.features.results import ToolOutput, json_data, prompt_result, resource_result
from duplex_mcp.server.features.uri_template import Template, leaves_folder
from duplex_mcp_types import Completion, PromptArgument, to_wire

if TYPE_CHECKING:
    from duplex_mcp_types import wire


class FunctionFeature(Feature):
    """A function and its decorator's options. `particulars` are the fields of its entry that only its kind has."""

    entry: JSONObject

    def __init__(
        self, kind: FeatureKind, name: str, function: Function, options: FeatureOptions, **particulars: Any
    ) -> None:
        self.kind = kind
        self.name = name
        self.options = options
        self.tags = name_set("tags", options.get("tags", ()))
        self.scopes = name_set("scopes", options.get("scopes", ()))
        self.visible = options.get("visible")
        self.timeout = options.get("timeout")
        self.cache = options.get("cache")
        self.guard = function.check_guards if function.has_guards else None
        self._function = function
        entry = {
            "name": name,
            "title": options.get("title"),
            "description": options.get("description", function.description),
            **particulars,
            "annotations": options.get("annotations"),
            "icons": options.get("icons"),
            "_meta": options.get("meta"),
        }
        self.entry = {key: to_wire(value) for key, value in entry.items() if value is not None}

    @property
    def schema(self) -> JSONObject:
        """The JSON Schema of the function's arguments, which only a tool's entry shows."""
        return self._function.schema


class CustomMethod(FunctionFeature):
    """A function that serves a method of the application's or an extension's own. It is guarded as a tool would be."""

    def __init__(self, name: str, function: Function, extension: str | None) -> None:
        super().__init__("tool", name, function, {}, inputSchema={"type": "object"})
        self.options = {"extension": extension, IS_METHOD: True}

    def validate(self, arguments: JSONObject) -> JSONObject:
        try:
            return self._function.check(arguments)
        except InvalidArgumentsError as error:
            raise MCPError(INVALID_PARAMS, f"Invalid params for {self.name}:\n{error}") from None

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        value = await self._function(ctx, arguments)
        result = {} if value is None else json_data(value)
        return result if isinstance(result, dict) else {"result": result}


class Tool(FunctionFeature):
    def __init__(self, name: str, function: Function, options: ToolOptions) -> None:
        self.output = ToolOutput(function, options.get("output_schema"))
        given = options.get("input_schema")
        schema = given or function.schema
        if schema.get("type") != "object":
            raise ValueError('input_schema must have "type": "object"')
        parameter_headers(schema)  # raises for a header that the specification forbids
        self._validator = ArgumentValidator(given) if given and not isinstance(given, UncheckedSchema) else None
        super().__init__("tool", name, function, options, inputSchema=schema, outputSchema=self.output.schema)

    def validate(self, arguments: JSONObject) -> JSONObject:
        return self._function.check(self._validator.check(arguments) if self._validator else arguments)

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        result: JSONObject = self.output.result(await self._function(ctx, arguments))
        if self.output.check:
            await self.output.check(result)
        return result


class Prompt(FunctionFeature):
    def __init__(self, name: str, function: Function, options: FeatureOptions) -> None:
        schema = function.schema
        arguments = [
            PromptArgument(
                name=name, description=member.get("description"), required=name in schema.get("required", ())
            )
            for name, member in schema["properties"].items()
        ]
        super().__init__("prompt", name, function, options, arguments=arguments)

    def validate(self, arguments: JSONObject) -> JSONObject:
        return self._function.check(arguments, all_text=True)

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        return cast(JSONObject, prompt_result(await self._function(ctx, arguments), self.entry.get("description")))


class Resource(FunctionFeature):
    def __init__(self, uri: str, function: Function, options: ResourceOptions) -> None:
        self.template = Template(uri, function.schema)
        variables = {*self.template.path_names, *self.template.query_names}
        if not function.takes_any and (unused := variables - {*function.parameters, *function.schema["properties"]}):
            raise TypeError(f"{function.label} has no parameter for {{{min(unused)}}} of {uri!r}")
        if unfilled := set(function.schema.get("required", ())) - set(self.template.path_names):
            raise TypeError(f"Parameter {min(unfilled)!r} of {function.label} needs a default or a place in {uri!r}")
        particulars = {KEY_FIELDS[kind_of_uri(uri)]: uri, "mimeType": options.get("mime_type")}
        super().__init__(kind_of_uri(uri), options.get("name", function.label), function, options, **particulars)

    def validate(self, arguments: JSONObject) -> JSONObject:
        uri = arguments["uri"]
        variables = self.template.match(normal_uri(uri)) if self.kind == "template" else None
        try:
            _refuse_escapes(variables or {})
            return {
                "uri": uri,
                "variables": self._function.check(variables or {}, all_text=True, screen=_refuse_escapes),
            }
        except InvalidArgumentsError as error:
            raise MCPError(INVALID_PARAMS, f"Invalid resource URI {uri}:\n{error}", {"uri": uri}) from None

    async def invoke(self, ctx: Context, arguments: JSONObject) -> JSONObject:
        value = await self._function(ctx, arguments["variables"])
        return cast(JSONObject, resource_result(value, arguments["uri"], self.entry.get("mimeType")))


def _refuse_escapes(variables: JSONObject) -> None:
    for name, value in variables.items():
        if leaves_folder(value):
            raise InvalidArgumentsError(
                f"- {name:.200}: Input may not start with a slash or a drive letter, or hold a NUL or a .. segment"
            )


def kind_of_uri(uri: str) -> FeatureKind:
    return "template" if "{" in uri else "resource"


MAX_VALUES = 100  # the specification's limit
# The parameters that a completion function may take.
_OFFERED = ("value", "argument", "ref", "arguments")


class Completer:
    def __init__(self, function: Function) -> None:
        if unknown := function.parameters.keys() - _OFFERED:
            raise TypeError(f"{function.label} takes {min(unknown)!r}, but a completion gets {', '.join(_OFFERED)}")
        self._function = function

    async def complete(
        self, ctx: Context, *, ref: str, argument: str, value: str, arguments: JSONObject
    ) -> "wire.Completion":
        offered = dict(zip(_OFFERED, (value, argument, ref, arguments), strict=True))
        return completion_of(await self._function(ctx, {name: offered[name] for name in self._function.parameters}))


def completion_of(returned: Completion | str | Iterable[object] | None) -> "wire.Completion":
    if isinstance(returned, Completion):
        return cast("wire.Completion", returned.to_wire())
    found = [returned] if returned and isinstance(returned, str) else list(returned or ())
    values = [str(item.value if isinstance(item, Enum) else item) for item in found[:MAX_VALUES]]
    return {"values": values, "total": len(found), "hasMore": len(found) > MAX_VALUES}


def completer_key(ref: str | None, argument: str | None) -> str:
    return f"{argument or '(any argument)'} of {ref or '(any ref)'}"
