"""YAML as OpenAPI, skills and configurations need it: version 1.2, with JSON's types and keys that are strings."""

import re
from decimal import Decimal
from typing import Any, ClassVar

import yaml

MAX_DEPTH = 200
MAX_ALIASED_VALUES = 5_000_000


class _Loader(yaml.CSafeLoader):
    """PyYAML follows YAML 1.1, in which `NO` is false, `12:30` is 750 and `2024-01-01` is a date."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {self.construct_scalar(key): self.construct_object(value, deep) for key, value in node.value}


class _CoreLoader(_Loader):
    """YAML 1.2's core schema: `0042` is 42, `0xFF` is 255, and `<<` is an ordinary key."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return {self._key(key): self.construct_object(value, deep) for key, value in node.value}

    def _key(self, node: yaml.ScalarNode) -> str:
        """A key is typed too, and then written as JavaScript writes it: `0x10` is "16", and `1.0` is "1"."""
        self.construct_scalar(node)  # This refuses a list or a mapping as a key.
        match key := self.construct_object(node):
            case None:
                return ""
            case bool():
                return str(key).lower()
            case float() if key.is_integer():
                return str(int(key))
        return str(key)


class _ConfigLoader(_Loader):
    """For a file that decides access, in which a repeated key must not replace the first one unseen."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not hasattr(node, "is_checked"):  # once it is merged, a node may rightly repeat a key of its anchor
            vars(node)["is_checked"] = True
            seen = set()
            for key, _ in node.value:
                if (name := self.construct_scalar(key)) in seen:
                    problem = f"the key {name!r:.100} is there twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(name)
        super().flatten_mapping(node)


def _construct_int(loader: _CoreLoader, node: yaml.ScalarNode) -> int:
    text = str(loader.construct_scalar(node))
    return int(text, 0 if text.startswith(("0o", "0x")) else 10)


_PLAIN_SCALARS = {"null": r"~|null|Null|NULL|", "bool": r"true|True|TRUE|false|False|FALSE"}
_SCHEMAS = {
    # Only numbers as JSON writes them, so that a code such as 010 in an OpenAPI document stays text.
    _Loader: {
        "int": r"[-+]?(0|[1-9][0-9]{0,99})",
        "float": r"[-+]?(\.[0-9]+|(0|[1-9][0-9]{0,99})(\.[0-9]*)?)([eE][-+]?[0-9]{1,3})?",
        "merge": "<<",
    },
    _CoreLoader: {
        "int": r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+",
        "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    },
}
for _loader, _patterns in _SCHEMAS.items():
    for _tag, _pattern in (_PLAIN_SCALARS | _patterns).items():
        _loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
for _tag in ("timestamp", "binary"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
_CoreLoader.add_constructor("tag:yaml.org,2002:int", _construct_int)
_ConfigLoader.add_constructor("tag:yaml.org,2002:float", lambda _, node: Decimal(node.value))


def load_yaml(text: str, name: str, max_aliased: int = MAX_ALIASED_VALUES, *, core_schema: bool = False) -> Any:
    """Plain data. Raises ValueError, with `name` and the place of the mistake."""
    return _load(text, name, max_aliased, _CoreLoader if core_schema else _Loader)


def load_config_yaml(text: str, name: str) -> Any:
    """As `load_yaml`, but a repeated key is a mistake, a float is a Decimal, and no error quotes the text."""
    return _load(text, name, MAX_ALIASED_VALUES, _ConfigLoader)


def _load(text: str, name: str, max_aliased: int, loader: type[_Loader]) -> Any:
    try:
        _check_size(text, max_aliased)
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{name}, line {mark.line + 1}, column {mark.column + 1}" if mark else name
        found = f", at {text[mark.index : mark.index + 20]!r}" if mark else ""  # which shows a tab as \t
        if loader is _ConfigLoader:  # the text may be a secret
            is_variable = mark and text[mark.index - 1 : mark.index + 1] == "${"
            found = '. Between braces or brackets, a variable needs quotes: "${NAME}"' if is_variable else ""
        raise ValueError(f"{place}: {error.problem}{found}") from None
    except (yaml.YAMLError, ValueError, ArithmeticError) as error:
        raise ValueError(f"{name}: {error}") from None


def _check_size(text: str, max_aliased: int) -> None:
    """Refuse nesting that would overflow libyaml's stack, and aliases that loop or multiply past the limit."""
    values = aliased = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []  # each collection's anchor, and the count of values before it
    for event in yaml.parse(text, _Loader):
        problem = None
        if isinstance(event, yaml.ScalarEvent):
            values += 1
            sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes.pop(event.anchor, None)
            values += 1
            if len(opened) > MAX_DEPTH:
                problem = f"it is nested deeper than the limit of {MAX_DEPTH}"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 0)
            values, aliased = values + size, aliased + size
            if not size:
                problem = f"the alias *{event.anchor} is undefined, or is inside its own anchor"
            elif aliased > max_aliased:
                problem = f"aliases repeat more than the limit of {max_aliased} values"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
