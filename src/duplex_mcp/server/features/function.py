"""A user's function: who gives each parameter its value, how arguments are checked, and how it is called."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from enum import Enum, EnumType
from inspect import Parameter
from typing import (
    Annotated,
    Any,
    NotRequired,
    ParamSpecArgs,
    ParamSpecKwargs,
    Protocol,
    Required,
    Unpack,
    get_args,
    get_origin,
)

import typing_extensions
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.validation import JSONValidator, describe_problems
from duplex_mcp.server.context import Context, as_current, running_context, services_of
from duplex_mcp.server.features.arguments import InvalidArgumentsError, corrected_arguments
from duplex_mcp.server.features.schemas import input_schema, json_types_only
from duplex_mcp.server.features.signature import (
    CallableSignature,
    UnresolvedAnnotationError,
    body_of,
    fields_of,
    for_pydantic,
    metadata_of,
    name_of,
    read_docstring,
    schedules_coroutine,
    union_members,
    walk,
)

# Markers are known by their class's package and name, so that no framework has to be imported.
_MARKER_PACKAGES = {"aioinject", "anydi", "dependency_injector", "di", "dishka", "fast_depends", "lagom", "modern_di"}
_MARKER_PACKAGES |= {"picodi", "taskiq_dependencies", "that_depends", "uncalled_for", "wireup"}
_MARKER_NAMES = {"Depends", "Dependency", "DependencyKwarg", "Inject", "Injected", "Provide"}
_REQUEST_PARTS = {
    "fastapi": {"Header", "Cookie", "SecurityScopes"},
    "starlette": {"HTTPConnection", "Response", "BackgroundTasks"},
    "litestar": {"ASGIConnection", "ImmutableState"},
}


class Injector(Protocol):
    """A source of dependencies: `Depends`, or a host application.

    It sees whole parameters, so it can go by a name, a type, or a marker in the annotation or the default. An
    annotation is resolved, unless it names a type that exists only for type checkers.
    """

    def provides(self, parameter: Parameter) -> bool:
        """Whether it fills this parameter in."""
        ...

    def provide(self, parameters: Sequence[Parameter], ctx: Context) -> AbstractAsyncContextManager[dict[str, Any]]:
        """Their values by name, for the length of one call."""
        ...

    async def check(self, parameters: Sequence[Parameter], ctx: Context) -> None:
        """Run and close the dependencies that may refuse a caller.

        A generator that takes nothing from the request is left out. It cannot tell who calls, and may be a connection
        or a lock that the waiting call still holds.
        """


def dependency_marker(parameter: Parameter) -> Any:
    """What marks a parameter as a dependency or a part of the HTTP request, in any framework, if anything does."""
    for part in walk(parameter.annotation):
        if isinstance(part, type) and any(map(_is_request_part, part.__mro__)):
            return part
        for entry in getattr(part, "__metadata__", ()):
            if _is_marker(entry):
                return entry
    default = parameter.default
    if default is parameter.empty or type(default) in union_members(parameter.annotation):
        return None
    return default if _is_marker(default) else None


def is_context(parameter: Parameter) -> bool:
    return any((get_origin(member) or member) is Context for member in union_members(parameter.annotation))


def missing_dependency(label: str, name: str, marker: object) -> TypeError:
    kind = marker if isinstance(marker, type) else type(marker)
    return TypeError(
        f"{label} needs the dependency {name!r}, which the application does not provide. It is marked by "
        f"{kind.__module__}.{kind.__name__}, so a client may not give it. duplex_mcp.Depends needs no application."
    )


def _resolves_itself(marker: object, parameter: Parameter, layers: Sequence[Any]) -> bool:
    """Whether a marked parameter gets its value even if we do not pass one."""
    package = _package_of(type(marker))
    if package == "litestar":  # there, a dependency with a default is optional
        return parameter.default is not parameter.empty and not _is_marker(parameter.default)
    # The library's own decorator, such as @inject, fills it in.
    modules = (getattr(layer, "__globals__", {}).get("__name__", "") for layer in layers[:-1])
    return package in _MARKER_PACKAGES and any(module.partition(".")[0] == package for module in modules)


def _is_marker(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    if kind is object:  # the `injector` package marks with a bare object
        return value is getattr(sys.modules.get("injector"), "_inject_marker", None)
    if issubclass(kind, Enum | BaseModel):
        return False
    if _package_of(kind) == "litestar" and (source := getattr(value, "param_type", None)):
        return source.value in ("header", "cookie")
    return any(
        base.__name__ in _MARKER_NAMES or _package_of(base) in _MARKER_PACKAGES or _is_request_part(base)
        for base in kind.__mro__
    )


def _is_request_part(kind: type) -> bool:
    return kind.__name__ in _REQUEST_PARTS.get(_package_of(kind), ())


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


class _Parameters:
    """A function's parameters, by who gives each its value."""

    def __init__(self, label: str, signature: CallableSignature, injector: Injector) -> None:
        self._label = label
        self._signature = signature
        self._injector = injector
        self.arguments: dict[str, Any] = {}  # the client's, as the annotations of a TypedDict
        self.extra_type: Any = None  # that of the values in `**kwargs`, if there is one
        self.context_names: list[str] = []
        self.injected: list[Parameter] = []
        self.reserved_names = set(signature.bound_names)  # not the client's to give, even through `**kwargs`
        self._variadic: str | None = None  # the name of a `*args` that has a type

        for parameter in signature.parameters:
            self._add(self._resolved(parameter))
        starred = next((each for each in signature.parameters if each.kind is each.VAR_POSITIONAL), None)
        if starred and not self.arguments:
            raise TypeError(
                f"Parameter {starred.name!r} of {label} does not say what it takes: give it a type, as in "
                f"*{starred.name}: int, or, if {label} is a decorator's wrapper, decorate it with functools.wraps"
            )
        last = Parameter.POSITIONAL_OR_KEYWORD if self._variadic or signature.by_position else Parameter.POSITIONAL_ONLY
        self._positional = [each for each in signature.parameters if each.kind <= last]
        self.has_positional = bool(self._positional or self._variadic)

    def take_positional(self, values: dict[str, Any]) -> list[Any]:
        """Remove the values that cannot be passed by name, and return them in order."""
        ordered = [values.pop(each.name, each.default) for each in self._positional]
        return ordered + values.pop(self._variadic, []) if self._variadic else ordered

    def _resolved(self, parameter: Parameter) -> Parameter:
        try:
            return parameter.replace(annotation=self._signature.annotation(parameter.name))
        except UnresolvedAnnotationError:
            if self._injector.provides(parameter):
                return parameter
            raise

    def _add(self, parameter: Parameter) -> None:
        name, untyped = parameter.name, parameter.annotation is parameter.empty
        annotation = Any if untyped else parameter.annotation
        if parameter.kind is parameter.VAR_KEYWORD:
            self._add_keywords(annotation)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            if annotation not in (Any, object) and not isinstance(annotation, ParamSpecArgs):
                self._variadic = name
                self.arguments[name] = NotRequired[list[annotation]]  # type: ignore[valid-type]
        elif self._reserve(parameter):
            self.reserved_names.add(name)
        elif name in ("self", "cls") and untyped and (name == "self" or parameter is self._signature.parameters[0]):
            label = self._label
            raise TypeError(f"{label} has no instance: register it bound, as in server.tool(obj.{label})")
        else:
            self.arguments[name] = _argument(annotation, parameter.default)

    def _add_keywords(self, annotation: Any) -> None:
        if get_origin(annotation) not in (Unpack, typing_extensions.Unpack):
            self.extra_type = Any if isinstance(annotation, ParamSpecKwargs) else annotation
            return
        for name, field in fields_of(get_args(annotation)[0]).items():
            bare = get_args(field)[0] if get_origin(field) in (Required, NotRequired) else field
            if name in self.reserved_names or self._reserve(Parameter(name, Parameter.KEYWORD_ONLY, annotation=bare)):
                self.reserved_names.add(name)
            else:
                self.arguments[name] = for_pydantic(field)

    def _reserve(self, parameter: Parameter) -> bool:
        """Record a parameter that is the context or a dependency. False if it is the client's."""
        if is_context(parameter):
            self.context_names.append(parameter.name)
        elif self._injector.provides(parameter):
            self.injected.append(parameter)
        elif (marker := dependency_marker(parameter)) is not None:
            if not _resolves_itself(marker, parameter, self._signature.layers):
                raise missing_dependency(self._label, parameter.name, marker)
        elif parameter.name == "ctx" and parameter.annotation is parameter.empty:
            self.context_names.append(parameter.name)
        else:
            return False
        return True


def _argument(annotation: Any, default: Any) -> Any:
    """One parameter as the annotation of a TypedDict's field."""
    if default is ...:  # pydantic's and FastAPI's way to say "required"
        return annotation
    if isinstance(default, FieldInfo):
        annotation, default = Annotated[annotation, default], Parameter.empty
    if type(default).__name__ == "_HAS_DEFAULT_FACTORY_CLASS":  # a dataclass or a model makes this default itself
        return NotRequired[annotation]
    if default is not Parameter.empty:
        return NotRequired[Annotated[annotation, Field(default=default)]]
    declared = [each for each in metadata_of(annotation) if isinstance(each, FieldInfo) and not each.is_required()]
    if declared:
        # Said again at the top, since pydantic ignores a default inside a union or an alias.
        factory = declared[-1].default_factory
        field = Field(default_factory=factory) if factory else Field(default=declared[-1].default)
        return NotRequired[Annotated[annotation, field]]
    return annotation


_AWAITABLE_TYPES = (Awaitable, Coroutine, asyncio.Future, asyncio.Task)
_COMMON_RESULTS = frozenset({str, int, float, bool, dict, list, type(None)})  # not awaitable, which is slow to test


class Function:
    """Any callable, ready to serve as a tool, prompt, resource, completion or method.

    Raises TypeError, with the reason, for one that could not work.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        injector: Injector,
        local_names: Mapping[str, Any],
        *,
        nullable_arguments: bool = False,
    ) -> None:
        self._fn = fn
        self._injector = injector
        self._nullable_arguments = nullable_arguments
        self.label = name_of(fn)

        signature = CallableSignature(fn, local_names, fallback_names={"Context": Context})
        body = body_of(fn)
        self._is_async = inspect.iscoroutinefunction(body)
        # A wrapper can gather a generator's items, but for an async generator only an async wrapper can.
        hides_generator = not self._is_async and inspect.isasyncgenfunction(signature.layers[-1])
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) or hides_generator:
            raise TypeError(f"{self.label} is a generator: return the result, and report steps with ctx.progress")
        returns = signature.annotation("return")
        while (get_origin(returns) or returns) in _AWAITABLE_TYPES:
            self._is_async = True  # it may need the running loop to make its awaitable
            returns = (get_args(returns) or (Any,))[-1]
        self._is_async = self._is_async or schedules_coroutine(signature.layers)
        self.returns = Any if returns is inspect.Parameter.empty else returns

        self._parameters = parameters = _Parameters(self.label, signature, injector)
        self.parameters = parameters.arguments  # the client's, with their annotations
        self.takes_any = parameters.extra_type is not None
        config = ConfigDict(extra="allow" if self.takes_any else "forbid")
        extra = {} if parameters.extra_type in (None, Any, object) else {"extra_items": parameters.extra_type}
        arguments: Any = TypedDict("Arguments", self.parameters, **extra)  # type: ignore[misc]
        with json_types_only(f"A parameter of {self.label} has"):
            self._adapter: TypeAdapter[Any] = TypeAdapter(with_config(config)(arguments))
        self._validator = JSONValidator[dict[str, Any]](self._adapter, forbid_unknown_keys=True)

    @functools.cached_property
    def _documentation(self) -> tuple[str | None, dict[str, str]]:
        return read_docstring(self._fn)

    @property
    def description(self) -> str | None:
        return self._documentation[0]

    @functools.cached_property
    def schema(self) -> JSONObject:
        """The JSON Schema of the client's arguments."""
        with json_types_only(f"A parameter of {self.label} has"):
            schema = input_schema(self._adapter, nullable=self._nullable_arguments)
        for name, description in self._documentation[1].items():
            if (member := schema["properties"].get(name.lstrip("*"))) is not None:
                member.setdefault("description", description)
        return schema

    def check(
        self, arguments: JSONObject, *, all_text: bool = False, screen: Callable[[JSONObject], None] | None = None
    ) -> dict[str, Any]:
        """The function's arguments, by name, for those that a client sent.

        `all_text` says that the client could send nothing but text, as for a prompt or in a URI. If that text is
        read again as lists or JSON, `screen` is called with the new arguments, and may raise.
        """
        if self.takes_any:
            arguments = {name: value for name, value in arguments.items() if not self._is_reserved(name)}
        try:
            return self._validator.validate(arguments)
        except ValidationError as error:
            invalid = {str(problem["loc"][0]) for problem in error.errors(include_input=False) if problem["loc"]}
        arguments = self._corrected(arguments, invalid, all_text)
        if screen:
            screen(arguments)
        try:
            return self._validator.validate(arguments)
        except ValidationError as error:
            expected = ", ".join(self.schema["properties"]) or "none"
            raise InvalidArgumentsError(f"{describe_problems(error)}\nThe parameters are: {expected}") from None

    def _is_reserved(self, name: str) -> bool:
        """Whether `**kwargs` must not take this name, since it would stand in for a dependency or an aliased value."""
        hidden = name in self._parameters.reserved_names or name in self.parameters
        return hidden and name not in self.schema["properties"]

    def _corrected(self, arguments: JSONObject, invalid: set[str], all_text: bool) -> JSONObject:
        member_values: dict[str, list[Any]] = {}
        for annotation in self.parameters.values() if all_text else ():
            for enum in (part for part in walk(annotation) if isinstance(part, EnumType)):
                for name in enum.__members__:
                    member_values.setdefault(name, []).append(to_jsonable_python(enum[name], serialize_unknown=True))
        # pydantic has already read numbers in text, unless the type is strict. Strictness is waived only where the
        # client can send nothing but text.
        return corrected_arguments(
            arguments, invalid, self.schema, all_text=all_text, scalars=all_text, member_values=member_values
        )

    @property
    def has_guards(self) -> bool:
        """Whether it has dependencies, any of which may refuse a caller."""
        return bool(self._parameters.injected)

    async def check_guards(self, ctx: Context) -> None:
        """Raise what its dependencies raise for this caller, without calling the function."""
        await as_current(ctx, self._injector.check(self._parameters.injected, ctx))

    async def __call__(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        if running_context.get() is not ctx:  # that of an included server, or of an extension
            return await as_current(ctx, self(ctx, arguments))
        parameters = self._parameters
        for name in parameters.context_names:
            arguments[name] = ctx
        if parameters.injected:
            async with self._injector.provide(parameters.injected, ctx) as dependencies:
                return await _awaited(self._start(ctx, arguments | dependencies))
        if self._is_async and not parameters.has_positional:  # most functions, so they skip a call
            value = await self._fn(**arguments)
        else:
            value = await self._start(ctx, arguments)
        return value if type(value) in _COMMON_RESULTS else await _awaited(value)

    def _start(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        fn = self._fn
        if self._parameters.has_positional:
            fn = functools.partial(fn, *self._parameters.take_positional(arguments))
        if self._is_async:
            return fn(**arguments)
        # Dependencies must not be closed under a thread that still uses them.
        job = functools.partial(fn, **arguments)
        return services_of(ctx).threads.run(job, outlast_cancel=bool(self._parameters.injected))


async def _awaited(value: Any) -> Any:
    """The value, once it is no longer awaitable. An async wrapper may return the coroutine of what it wraps."""
    while inspect.isawaitable(value):
        value = await value
    return value
