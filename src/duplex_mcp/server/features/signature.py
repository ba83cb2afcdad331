"""Reading any callable: its name, parameters, annotations and docstring, through whatever wraps it."""

import dataclasses
import functools
import inspect
import operator
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter, Signature
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, NewType, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typing_extensions import Format, TypeAliasType, TypedDict, get_annotations

_ALIAS_TYPES = (TypeAliasType, getattr(typing, "TypeAliasType", TypeAliasType))


def _without_alias(annotation: Any) -> Any:
    """What a `type X = ...` alias or a NewType stands for. Any other annotation is returned as it is."""
    alias = get_origin(annotation) or annotation
    if isinstance(alias, _ALIAS_TYPES):
        return alias.__value__
    return annotation.__supertype__ if isinstance(annotation, NewType) else annotation


def union_members(annotation: Any, *, through_aliases: bool = True) -> tuple[Any, ...]:
    """The types that an annotation allows, without their `Annotated` metadata."""
    origin = get_origin(annotation)
    if origin is Annotated:
        inner = get_args(annotation)[:1]
    elif origin in (Union, UnionType):
        inner = get_args(annotation)
    elif through_aliases and (target := _without_alias(annotation)) is not annotation:
        inner = (target,)
    else:
        return (annotation,)
    return tuple(leaf for member in inner for leaf in union_members(member, through_aliases=through_aliases))


def walk(annotation: Any) -> Iterator[Any]:
    """The annotation and everything in it at any depth: type arguments, metadata, and what aliases stand for."""
    pending, seen = [annotation], {}
    while pending:
        part = pending.pop()
        if id(part) not in seen:  # an alias can refer to itself
            seen[id(part)] = part
            yield part
            if type(part) is not type:
                pending += (*get_args(part), _without_alias(part))


def metadata_of(annotation: Any) -> list[Any]:
    """The `Annotated` metadata of the value itself, not that of its items."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return [*metadata_of(arguments[0]), *arguments[1:]]
    if origin in (Union, UnionType):
        return [entry for member in arguments for entry in metadata_of(member)]
    target = _without_alias(annotation)
    return [] if target is annotation else metadata_of(target)


def for_pydantic(annotation: Any, within: tuple[type, ...] = ()) -> Any:
    """The annotation, with those parts rebuilt that pydantic does not take as they are."""
    # On Python 3.11 pydantic takes only the TypedDict of typing_extensions.
    if sys.version_info < (3, 12) and typing.is_typeddict(annotation) and annotation not in within:
        fields = {name: for_pydantic(hint, (*within, annotation)) for name, hint in fields_of(annotation).items()}
        return TypedDict(annotation.__name__, fields)  # type: ignore[operator]
    origin, arguments = get_origin(annotation), get_args(annotation)
    changed = tuple(for_pydantic(argument, within) for argument in arguments)
    if all(map(operator.is_, changed, arguments)):
        return annotation
    return (Union if origin is UnionType else origin)[changed[0] if len(changed) == 1 else changed]


def fields_of(typed_dict: Any) -> dict[str, Any]:
    """A TypedDict's annotations, with each optional one in `NotRequired`."""
    return {
        name: hint
        if get_origin(hint) in (Required, NotRequired) or name in typed_dict.__required_keys__
        else NotRequired[hint]
        for name, hint in get_type_hints(typed_dict, include_extras=True).items()
    }


_PARAMETER_SECTIONS = re.compile(
    r"""
      ^(?:Args|Arguments|Parameters|Params):[ ]*\n (?:(?:[ \t].*|\n(?=[ \t]))\n?)+          # Google
    | ^Parameters\n-+\n (?:(?:[\w*, ]+[ ]:.*|[\w*]+$(?!\n-)|[ \t].*|\n(?=[ \t]|\w+[ ]:))\n?)+   # NumPy
    | ^[:@](?:param|type)[ ].*\n? (?:[ \t].*\n?)*                                          # Sphinx
    """,
    re.MULTILINE | re.VERBOSE,
)

# From Python 3.14, reading an annotation evaluates it, and a name in it may not exist.
_UNEVALUATED: dict[str, Any] = {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
_MAX_LAYERS = 100
_NEEDS_LOOP = frozenset({"create_task", "ensure_future", "gather", "get_event_loop", "get_running_loop", "shield"})
_BLOCKS = frozenset({"run", "run_coroutine_threadsafe", "run_until_complete"})


class UnresolvedAnnotationError(TypeError):
    """An annotation names something that does not exist at run time."""


def _layers_of(fn: Callable[..., Any]) -> list[Any]:
    """The callable, then what it wraps, and so on down to the function that declares its parameters."""
    layers: list[Any] = [fn]
    while len(layers) < _MAX_LAYERS:
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif inspect.ismethod(fn):
            fn = fn.__func__
        elif isinstance(fn, type):
            fn = fn.__init__ if inspect.isfunction(fn.__init__) else fn.__new__  # type: ignore[misc]
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif not inspect.isroutine(fn):
            fn = fn.__call__  # type: ignore[operator]
        else:
            break
        layers.append(fn)
    return layers


def _without_partials(fn: Callable[..., Any]) -> Callable[..., Any]:
    return _without_partials(fn.func) if isinstance(fn, functools.partial) else fn


def body_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function that runs first when a partial or a callable object is called."""
    fn = _without_partials(fn)
    return fn if inspect.isroutine(fn) else type(fn).__call__


def schedules_coroutine(layers: Sequence[Any]) -> bool:
    """Whether an async function is inside sync wrappers that need the running loop, as `create_task` does.

    Other sync wrappers, such as one that calls `asyncio.run`, need a thread. Only the names in their code show which.
    """
    if not inspect.iscoroutinefunction(layers[-1]):
        return False
    wrappers = [body_of(layer) for layer in layers[:-1]]
    names = {name for each in wrappers if inspect.isfunction(each) for name in each.__code__.co_names}
    return bool(names & _NEEDS_LOOP) and not names & _BLOCKS


def name_of(fn: Callable[..., Any]) -> str:
    name = getattr(fn, "__name__", None)
    return name or (name_of(fn.func) if isinstance(fn, functools.partial) else type(fn).__name__)


def local_names(fn: Callable[..., Any], within: tuple[object, ...] = ()) -> dict[str, Any]:
    """The local variables that a nested function's postponed annotations name. Call it while they still exist."""
    body = _layers_of(fn)[-1]
    if "<locals>" not in getattr(body, "__qualname__", ""):
        return {}
    wanted = set(re.findall(r"\w+", " ".join(map(str, _declared_annotations(body).values()))))
    found: dict[str, Any] = {}
    frame = inspect.currentframe() if wanted else None
    while frame:
        if body.__qualname__.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {name: value for name, value in frame.f_locals.items() if name in wanted} | found
        frame = frame.f_back
    for value in [*found.values()]:  # a dependency that an annotation names has annotations too
        if inspect.isfunction(value) and value not in within:
            found = local_names(value, (*within, value)) | found
    return found


class CallableSignature:
    """The parameters that a callable still takes, and the means to resolve their annotations.

    `fallback_names` are for annotations that name what their module imports only for type checkers.
    """

    def __init__(
        self, fn: Callable[..., Any], local_names: Mapping[str, Any], fallback_names: Mapping[str, Any]
    ) -> None:
        self._fn = fn
        self.layers = _layers_of(fn)
        self.bound_names = {
            name for each in self.layers if isinstance(each, functools.partial) for name in each.keywords
        }
        self._local_names, self._fallback_names = local_names, fallback_names
        try:
            signature = signature_of(fn)
        except ValueError as error:
            raise TypeError(f"{name_of(fn)} has no signature that Python can read: wrap it in a def") from error
        self.by_position = False  # whether a wrapper wants the arguments in order, not by name
        if len(self.layers) > 1:
            signature = self._through_wrapper(signature)
        self.parameters = [each for each in signature.parameters.values() if each.name not in self.bound_names]

        stated = {each.name: each.annotation for each in self.parameters} | {"return": signature.return_annotation}
        stated = {name: annotation for name, annotation in stated.items() if annotation is not Parameter.empty}
        declared = _declared_annotations(body_of(fn))
        # A function's own annotations come first, but not those of the `__call__` of an object that wraps another.
        overridden = any(getattr(layer, "__signature__", None) for layer in self.layers)
        overridden |= body_of(fn) is not _without_partials(fn)
        self._annotations = declared | stated if overridden else stated | declared
        if isinstance(made := _without_partials(fn), type):
            is_data = dataclasses.is_dataclass(made) or issubclass(made, BaseModel)
            self._annotations["return"] = made if is_data else Any

    def _through_wrapper(self, declared: Signature) -> Signature:
        """A decorator's wrapper shows the signature of what it wraps, but may not accept those names itself."""
        function = self._fn.__func__ if inspect.ismethod(self._fn) else self._fn
        # functools.singledispatch looks at the first positional argument. In Python 3.15 its method is no function.
        dispatches = hasattr(self._fn, "register")
        is_wrapper = inspect.isfunction(function) or (dispatches and type(function).__module__ == "functools")
        if not (is_wrapper and hasattr(function, "__wrapped__")):
            return declared
        if dispatches and not hasattr(self._fn, "dispatch") and next(iter(declared.parameters), "") in ("self", "cls"):
            declared = declared.replace(parameters=[*declared.parameters.values()][1:])  # a bound singledispatchmethod
        own = inspect.signature(self._fn, follow_wrapped=False, **_UNEVALUATED)
        kinds = {name: each.kind for name, each in declared.parameters.items()}
        ordered = [name for name, kind in kinds.items() if kind <= Parameter.POSITIONAL_OR_KEYWORD]
        named = [name for name, kind in kinds.items() if kind is Parameter.KEYWORD_ONLY]
        if not dispatches and accepts(own, [], ordered + named):
            return declared
        self.by_position = accepts(own, ordered, named)
        return declared if self.by_position else own

    def annotation(self, name: str) -> Any:
        """A parameter's type, or that of "return". It is `Parameter.empty` if none is declared."""
        annotation = self._annotations.get(name, Parameter.empty)
        if type(annotation) is type:
            return annotation
        holder = SimpleNamespace(
            __annotations__={name: annotation}, __type_params__=getattr(self.layers[-1], "__type_params__", ())
        )
        try:
            return for_pydantic(get_type_hints(holder, self._namespace, {}, include_extras=True)[name])
        except (NameError, AttributeError, SyntaxError) as error:
            problem = f"An annotation of {name_of(self._fn)} cannot be resolved: {error}"
            raise UnresolvedAnnotationError(problem) from None

    @functools.cached_property
    def _namespace(self) -> dict[str, Any]:
        """The names that an annotation can use. Locals win over type parameters, those over the module's names."""
        names = dict(self._fallback_names)
        for layer in self.layers:
            owner = layer.__self__ if inspect.ismethod(layer) else layer
            if not inspect.isroutine(owner):
                for base in reversed((owner if isinstance(owner, type) else type(owner)).__mro__):
                    names |= {each.__name__: each for each in getattr(base, "__type_params__", ())}
                    names |= {key: each for key, each in vars(base).items() if isinstance(each, type)}
            names |= getattr(layer, "__globals__", {})
        names |= {each.__name__: each for each in getattr(self.layers[-1], "__type_params__", ())}
        return names | dict(self._local_names)


def annotations_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """A callable's return type under the key "return", if it declares one."""
    if "return" not in _declared_annotations(body_of(fn)):
        return {}
    return {"return": CallableSignature(fn, {}, {}).annotation("return")}


def _declared_annotations(function: Any) -> dict[str, Any]:
    return get_annotations(function, format=Format.FORWARDREF) if inspect.isroutine(function) else {}


def signature_of(fn: Callable[..., Any]) -> Signature:
    """As `inspect.signature`, but it does not fail on an annotation that names something undefined."""
    if isinstance(fn, functools.partial) and hasattr(fn, "__wrapped__") and not hasattr(fn, "__signature__"):
        fn = functools.partial(fn.func, *fn.args, **fn.keywords)  # update_wrapper would hide what is bound
    return inspect.signature(fn, **_UNEVALUATED)


def accepts(signature: Signature, ordered: list[str], named: list[str]) -> bool:
    try:
        signature.bind(*ordered, **dict.fromkeys(named))
    except TypeError:
        return False
    return True


def _docstring_of(fn: Callable[..., Any]) -> str:
    if isinstance(fn, functools.partial):
        return inspect.cleandoc(vars(fn).get("__doc__") or "") or _docstring_of(fn.func)
    is_object = not (inspect.isroutine(fn) or isinstance(fn, type))
    return inspect.getdoc(fn) or (inspect.cleandoc(body_of(fn).__doc__ or "") if is_object else "")


def read_docstring(fn: Callable[..., Any]) -> tuple[str | None, dict[str, str]]:
    """All of a docstring but its parameters, and the description of each of those."""
    text = _docstring_of(fn)
    sections = "".join(_PARAMETER_SECTIONS.findall(text))
    if not sections:
        return text or None, {}
    from docstring_parser import parse

    parameters = parse(f"Summary.\n\n{sections}").params
    described = {entry.arg_name: entry.description for entry in parameters if entry.description}
    if described:
        text = re.sub(r"\n{3,}", "\n\n", _PARAMETER_SECTIONS.sub("", text)).strip()
    return text or None, described
