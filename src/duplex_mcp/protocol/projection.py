"""Turn wire data of the merged models into what one revision knows.

The generated tables say what differs. Each is compiled, on first use, into functions that skip whatever cannot.
Data is copied where it changes and shared where it doesn't. Data of the wrong type passes: this is no validator.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from duplex_mcp.protocol.errors import INTERNAL_ERROR, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp_types import steps
from duplex_mcp_types.matrix import REVISIONS, Shape

__all__ = ["project"]

Projector: TypeAlias = Callable[[Any], Any]

_LEAVE_OUT = object()
_LISTS = (list, tuple)


def project(data: JSONObject, shape: Shape, revision: str) -> JSONObject:
    """A new dict with `data` as the revision has it. Raises MCPError for what the revision cannot express."""
    projected: JSONObject = _projector(shape, revision)(data)
    return projected


def _link_as_text(link: JSONObject) -> JSONObject:
    text = f"{link.get('title') or link.get('name')}: {link.get('uri')}"
    if description := link.get("description"):
        text += f"\n{description}"
    return {"type": "text", "text": text} | {key: link[key] for key in ("annotations", "_meta") if key in link}


def _options_as_enum(schema: JSONObject) -> JSONObject:
    options = schema["oneOf"]
    return {key: value for key, value in schema.items() if key != "oneOf"} | {
        "enum": [option["const"] for option in options],
        "enumNames": [option.get("title", option["const"]) for option in options],
    }


def _first_values(completion: JSONObject, limit: int) -> JSONObject:
    values = completion["values"]
    return {"total": len(values), **completion, "values": values[:limit], "hasMore": True}


_DOWNGRADES: Mapping[str, Callable[[JSONObject], JSONObject]] = {
    "ResourceLink": _link_as_text,
    "TitledSingleSelectEnumSchema": _options_as_enum,
    "UntitledSingleSelectEnumSchema": dict,
}
_SHORTENERS: Mapping[str, Callable[[JSONObject, int], JSONObject]] = {"Completion": _first_values}


@functools.lru_cache(maxsize=4096)
def _projector(shape: Shape, revision: str) -> Projector:
    name = _table_name(shape)
    compiler = _compiler(revision)
    if name in compiler.lacks:
        return compiler.compile(steps.Refuse(name), "")
    return compiler.compile(name, name) if name in compiler.rules else dict


def _table_name(shape: Shape) -> str:
    """The name of the generated model that a shape is or extends. An extension's models carry its name."""
    if not isinstance(shape, type):
        return shape.__name__
    for model in shape.__mro__:
        package, _, module = model.__module__.rpartition(".")
        if package == "duplex_mcp_types.models":
            return model.__name__
        if package == "duplex_mcp_types":
            return f"{module}.{model.__name__}"
    return ""


class _Compiler:
    def __init__(self, revision: str) -> None:
        if revision not in REVISIONS:
            raise ValueError(f"Unknown protocol revision {revision!r}")
        table = importlib.import_module(f"duplex_mcp_types.tables.r{revision.replace('-', '_')}")
        self.revision = revision
        self.rules: Mapping[str, steps.Step] = table.RULES
        self.lacks: frozenset[str] = table.LACKS

    def compile(self, step: steps.Step, where: str) -> Projector:
        match step:
            case None:
                return lambda value: value
            case str():
                return self.compile(self.rules[step], step)
            case steps.Fields():
                return self._fields(step, where)
            case steps.Choice():
                return self._choice(step, where)
            case steps.Each():
                each = self.compile(step.step, where)
                return lambda items: [each(item) for item in items] if isinstance(items, _LISTS) else items
            case steps.Values():
                each = self.compile(step.step, where)
                return lambda data: {key: each(item) for key, item in data.items()} if isinstance(data, dict) else data
            case steps.Downgrade():
                convert, then = _DOWNGRADES[step.variant], self.compile(step.step, where)
                return lambda data: then(convert(data))
            case steps.ObjectOnly():
                tags = step.tags.items()
                return lambda data: data if isinstance(data, dict) and tags <= data.items() else _LEAVE_OUT
            case steps.Among():
                return lambda value: value if value in step.values else self._refuse(repr(value), where)
            case steps.Refuse():
                return lambda _: self._refuse(step.variant, where)

    def _refuse(self, what: str, where: str = "") -> NoReturn:
        place = f" in {where}" if where else ""
        raise MCPError(INTERNAL_ERROR, f"Revision {self.revision} cannot carry {what}{place}")

    def _fields(self, step: steps.Fields, model: str) -> Projector:
        drop, need, fill = step.drop, step.need, tuple(step.fill.items())
        nested = [(key, self.compile(inner, f"{model}.{key}")) for key, inner in step.nested.items()]
        limits = [(key, each.limit) for key, each in step.nested.items() if isinstance(each, steps.Each) and each.limit]

        def fields(original: Any) -> Any:
            if not isinstance(original, dict):
                return original
            data = original.copy()
            for key in drop:
                if key in data:
                    del data[key]
            for key, default in fill:
                if data.get(key) is None:
                    data[key] = default
            for key in need:
                if key not in data:
                    self._refuse(f"{model} without {key}")
            for key, limit in limits:
                if len(data.get(key) or ()) > limit:
                    if model not in _SHORTENERS:
                        self._refuse(f"more than {limit} items", f"{model}.{key}")
                    data = _SHORTENERS[model](data, limit)
            for key, inner in nested:
                if key in data:
                    data[key] = value = inner(data[key])
                    if value is _LEAVE_OUT:
                        del data[key]
            return data

        return fields

    def _choice(self, step: steps.Choice, where: str) -> Projector:
        variants = [(tuple(each.tags.items()), each.paths, self.compile(each.step, where)) for each in step.variants]

        def unwrap(items: Sequence[Any]) -> Any:
            return choice(items[0]) if len(items) == 1 else self._refuse(f"a list of {len(items)} items", where)

        array = unwrap if isinstance(step.array, steps.Unwrap) else self.compile(step.array, where)

        def choice(data: Any) -> Any:
            if isinstance(data, dict):
                for tags, paths, then in variants:
                    for key, values in tags:
                        if data.get(key) not in values:
                            break
                    else:
                        if not paths or all(_has(data, path) for path in paths):
                            return then(data)
                return data.copy()
            return array(data) if isinstance(data, _LISTS) else data

        return choice


_compiler = functools.cache(_Compiler)


def _has(data: Any, path: tuple[str, ...]) -> bool:
    return not path or (isinstance(data, dict) and path[0] in data and _has(data[path[0]], path[1:]))
