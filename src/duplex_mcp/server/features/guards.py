"""Reading a dependency's code for a way to refuse a caller. A guard that lets one in shows no sign of being a guard."""

import builtins
import dis
import inspect
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType

_FAULTS = {name for name in vars(builtins) if name.endswith("Error")} - {"PermissionError"}
_MOST_LOOKUPS = 50_000  # of attributes, for one dependency; code that needs more is taken for a guard


def can_refuse(function: object, arguments: Iterable[object]) -> bool:
    """Whether it, or a function of the application that it names, raises a refusal or reads a context variable.

    Only the code before a `yield` counts. A built-in error reports a fault, and refuses nobody.
    """
    if isinstance(function, partial):
        return can_refuse(function.func, [*arguments, *function.args, *function.keywords.values()])
    if not (layers := [*_functions_in(function)]):
        return False
    package = _package_of(layers[-1])  # an application may be installed among its libraries
    given = [function, getattr(function, "__self__", None), *arguments]
    waiting = [(each, given) for each in layers if _is_in_application(each, package)]
    seen, lookups = set(layers), itertools.count()
    while waiting:
        body, given = waiting.pop()
        raises, names, read = _before_yield(body.__code__)
        found = _named_objects(body, names, given, lookups)
        if raises or found is None or any(name in read and type(value) is ContextVar for name, value in found):
            return True
        given = [*given, *(value for _, value in found if type(value) is not FunctionType)]
        for helper in (each for _, value in found for each in _functions_in(value)):
            if helper not in seen and _is_in_application(helper, package):
                seen.add(helper)
                waiting.append((helper, given))
    return False


def _before_yield(code: CodeType) -> tuple[bool, set[str], set[object]]:
    """Whether that part raises a refusal, the names that it uses, and those whose `get` it calls."""
    lines = [(each, each.positions.lineno or 0) for each in dis.get_instructions(code) if each.positions]
    # The low bits of RESUME's argument are 1 after a `yield`, and 3 after an `await`.
    last = max((line for each, line in lines if each.opname == "RESUME" and (each.arg or 0) & 3 == 1), default=math.inf)
    lines = [(each, line) for each, line in lines if line <= last]
    raises = {line for each, line in lines if each.opname == "RAISE_VARARGS" and each.arg}
    faults = {
        line for each, line in lines if each.opname == "LOAD_ASSERTION_ERROR" or _FAULTS & {*each.argrepr.split()}
    }
    names = [str(each.argval) for each, _ in lines if each.opcode in dis.hasname or each.opname == "LOAD_DEREF"]
    return bool(raises - faults), set(names), {name for name, then in itertools.pairwise(names) if then == "get"}


def _named_objects(
    function: FunctionType, names: set[str], given: list[object], lookups: Iterator[int]
) -> list[tuple[str, object]] | None:
    """What each name may stand for: a variable, a module, or an attribute of those or of `given`, at any depth.

    None if there are too many.
    """
    variables = {name: function.__globals__.get(name, sys.modules.get(name)) for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    found = {(name, id(variables[name])): variables[name] for name in names}
    owners = {id(each): each for each in (*given, *found.values())}
    waiting = [*owners.values()]
    while waiting:
        owner = waiting.pop()
        for name in names:
            if next(lookups) > _MOST_LOOKUPS:
                return None
            value = inspect.getattr_static(owner, name, None)
            if type(value) is MemberDescriptorType and not isinstance(owner, type):  # a slot
                value = getattr(owner, name, None)
            found[name, id(value)] = value
            if id(value) not in owners:
                owners[id(value)] = value
                waiting.append(value)
    return [(name, value) for (name, _), value in found.items() if value is not None]


def _functions_in(value: object) -> Iterator[FunctionType]:
    """The Python functions that a call of `value` runs: its decorators, then its body. A lazy proxy is not woken."""
    for _ in range(100):  # `__wrapped__` may go round in a circle
        if type(value) is FunctionType:
            yield value
        if type(value) is partial:
            value = value.func
        elif type(value) is property:
            value = value.fget
        elif type(value) in (staticmethod, classmethod, MethodType):
            value = getattr(value, "__func__", None)
        elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            value = wrapped
        elif type(value := inspect.getattr_static(type(value), "__call__", None)) is not FunctionType:
            return


def _package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _is_in_application(function: FunctionType, package: str) -> bool:
    """A library's own errors, such as that of a closed pool, would make a guard of every connection."""
    own, path = _package_of(function), function.__code__.co_filename
    is_library = own in sys.stdlib_module_names or "site-packages" in path or "dist-packages" in path
    return own != "duplex_mcp" and (own == package or not is_library)
