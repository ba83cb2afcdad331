"""A tool whose name or arguments a rule has changed: its schema, its arguments on the way in, and its errors."""

import json
import re
import unicodedata
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from duplex_mcp.protocol.errors import MCPError, MissingCapabilityError, ToolError
from duplex_mcp.protocol.headers import ANNOTATION
from duplex_mcp.protocol.jsonrpc import JSONObject, copy_json
from duplex_mcp.protocol.validation import MAX_PROBLEMS
from duplex_mcp.server.context import Context, context_for
from duplex_mcp_types.error_codes import URL_ELICITATION_REQUIRED_ERROR

MASK = "***"
MAX_SUBSCHEMAS = 10_000
"""Of those that describe the arguments as a whole, through `$ref`, `allOf` and the like."""

Result = TypeVar("Result", bound=JSONObject | None)
_Schema: TypeAlias = JSONObject | bool
_DEFINITIONS = ("$defs", "definitions")


class ArgumentChanges(NamedTuple):
    """What the rules say about one tool's arguments, by the names that its source gives them."""

    names: Mapping[str, str]
    descriptions: Mapping[str, str]
    values: Mapping[str, object]
    removed: frozenset[str]
    """Those that are hidden or have a value."""

    def outward(self, arguments: JSONObject) -> JSONObject:
        """The source's arguments under the names that callers know."""
        return {self.names.get(name, name): value for name, value in arguments.items()}


class Translation:
    """Between one tool as callers know it and as its source does. Raises ValueError if the changes do not fit it.

    An argument in `insisted` must exist, unless the tool takes any. Other changes apply only to those that do.
    """

    def __init__(self, entry: JSONObject, changes: ArgumentChanges, insisted: Collection[str]) -> None:
        self._tool: str = entry["name"]
        self.schema: JSONObject = entry["inputSchema"]
        self.declared: Collection[str] = ()
        """The arguments that the source's schema names."""
        self._names: Mapping[str, str] = {}
        self._values: Mapping[str, object] = {}
        self._guarded = {_folded(name) for name in (*changes.removed, *changes.names)}
        if self._guarded or changes.descriptions:
            self._change_arguments(changes, insisted)

    def _change_arguments(self, changes: ArgumentChanges, insisted: Collection[str]) -> None:
        rewriter = _SchemaRewriter(self.schema, changes)
        self.schema, self.declared = rewriter.rewritten(), rewriter.declared
        self._takes_any = rewriter.takes_any or not rewriter.lists_properties
        if (unknown := (changes.removed & {*insisted}) - rewriter.declared) and not self._takes_any:
            # If the rule is misspelt, or the argument was renamed, callers would be free to give the real one.
            raise ValueError(f"its rule hides or fixes the argument {min(unknown)!r}, which it does not have")
        present = {*rewriter.declared, *(insisted if self._takes_any else ())}
        self._names = {old: new for old, new in changes.names.items() if old in present}
        self._values = {name: value for name, value in changes.values.items() if name in present}
        self._own_names: dict[str, str] = {}
        for name in sorted(present - changes.removed):
            if (first := self._own_names.setdefault(new := self._names.get(name, name), name)) != name:
                raise ValueError(f"its arguments {first!r} and {name!r} would both be called {new!r}")
        self._required = [*dict.fromkeys(_required_in(self.schema))]

    @property
    def fixed_texts(self) -> list[str]:
        """What must not be shown of the fixed values."""
        return [*_texts(self._values)]

    def inward(self, arguments: JSONObject, tool: str) -> JSONObject:
        """A caller's arguments as the source takes them. `tool` is what the caller calls the tool.

        A source may know an argument by more names than its schema tells, so an undeclared one is refused. If the
        schema invites any, those are refused that differ from a guarded name only in case and punctuation.
        """
        if not self._guarded:
            return arguments
        own: JSONObject = {}
        problems = [f"- {name}: Field required" for name in self._required if name not in arguments]
        for name, value in arguments.items():
            if name in self._own_names:
                own[self._own_names[name]] = value
            elif self._takes_any and _folded(name) not in self._guarded:
                own[name] = value
            elif len(problems) < MAX_PROBLEMS:
                problems.append(f"- {name:.200}: Extra inputs are not permitted")
        if problems:
            raise ToolError("\n".join([f"Invalid arguments for tool {tool!r}:", *problems]))
        for name, value in self._values.items():
            own[name] = copy_json(value)
        return own

    def reworded(self, failure: Any, tool: str) -> Any:
        """An error's data with the names that the caller knows, and without the fixed values."""
        names = {self._tool: tool, **self._names}
        in_names = _name_pattern(names)
        secrets = sorted({form for each in self.fixed_texts for form in _quoted(each)}, key=len, reverse=True)
        in_secrets = _secret_pattern(secrets)

        def reword(value: Any) -> Any:
            if isinstance(value, dict):
                kept = {key: each for key, each in value.items() if (key, each) not in self._values.items()}
                return {self._names.get(key, key): reword(each) for key, each in kept.items()}
            if isinstance(value, list):
                return [reword(each) for each in value]
            if not isinstance(value, str):
                return value
            if secrets:  # pydantic quotes the start and the end of all the arguments, which may cut a value short
                value = in_secrets.sub(lambda found: found["link"] or MASK, _PYDANTIC_INPUT.sub(MASK, value))
            return in_names.sub(lambda found: names.get(found[0], found[0]), value)

        return reword(failure)


async def translated(
    translations: Sequence[Translation], tool: str, ctx: Context, run: Callable[[Context], Awaitable[Result]]
) -> Result | JSONObject:
    """Run a call with the arguments that its source takes, and give its errors the names that its caller knows."""
    first, rest = translations[0], translations[1:]
    try:
        arguments = first.inward(ctx._params.get("arguments") or {}, tool)
    except ToolError:
        ctx._call.refusal = "arguments"
        raise
    ctx = context_for(ctx, ctx._owner, params={**ctx._params, "arguments": arguments})
    try:
        result = await (translated(rest, tool, ctx, run) if rest else run(ctx))
    except MCPError as error:
        if isinstance(error, MissingCapabilityError) or error.code == URL_ELICITATION_REQUIRED_ERROR:
            raise  # the client acts on its data, which is the protocol's
        error.message, error.data = first.reworded([error.message, error.to_wire().get("data")], tool)
        error.args = (error.message,)
        raise
    except ToolError as error:
        raise ToolError(first.reworded(str(error), tool)) from None
    return _reworded_result(result, first, tool) if isinstance(result, dict) and result.get("isError") else result


def _reworded_result(result: JSONObject, translation: Translation, tool: str) -> JSONObject:
    content = [
        {**block, "text": translation.reworded(block["text"], tool)} if "text" in block else block
        for block in result.get("content") or ()
    ]
    data: JSONObject = {
        key: translation.reworded(result[key], tool) for key in ("structuredContent", "_meta") if key in result
    }
    return {**result, **data, "content": content}


def untitled(definition: Any, old_name: str) -> Any:
    """A definition without a title that was made from its old name, as pydantic's and other SDKs' are."""
    title = _folded(str(definition.get("title"))) if isinstance(definition, dict) else ""
    if title not in [_folded(old_name) + ending for ending in ("", "arguments", "output")]:
        return definition
    return {key: value for key, value in definition.items() if key != "title"}


def _folded(name: str) -> str:
    """Go reads JSON keys in any case, and many libraries take `tenantId` for `tenant_id`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name


# The wording of errors

_PYDANTIC_INPUT = re.compile(r"(?<=input_value=)(?:\{.{0,200}?|.{0,100}?\.\.\..{0,100}?)(?=, input_type=)")
_LEADS_TO_A_NAME = ("tool", "argument", "parameter", "field", "property", "key", "at")


def _name_pattern(names: Mapping[str, str]) -> re.Pattern[str]:
    """Finds the old names. One that is an ordinary word, such as `query`, counts only where it is used as a name."""
    # Links and the new names are matched only so that nothing inside them is.
    options = [r"https?://\S+"]
    options += [rf"(?<![\w-]){re.escape(new)}(?![\w-])" for new in names.values() if new not in names]
    for old in names:
        name = re.escape(old)
        if not (old.isalpha() and old.islower()):
            options.append(rf"(?<![\w-]){name}(?![\w-])")
            continue
        after_word = "|".join(rf"(?<=\b{word} )|(?<=\b{word}: )" for word in _LEADS_TO_A_NAME)
        options += [
            rf"""(?<=['"`\[/]){name}(?=\\?['"`\]])""",
            rf"(?i:{after_word}){name}(?![\w-])",
            rf"(?:^|(?<=^- )|(?<=: )|(?<=/)){name}(?=[:.(]|$| (?:is|must|should) )",
            rf"\b{name}(?=Arguments\b|\(\))",
        ]
    return re.compile("|".join(options), re.MULTILINE)


def _texts(value: object) -> Iterator[str]:
    """The text in a fixed value, and its numbers if they are too long to turn up in an error by chance."""
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
    elif (isinstance(value, str) and value.strip()) or (type(value) is int and abs(value) >= 1000):
        yield str(value)


def _quoted(text: str) -> set[str]:
    return {text, repr(text)[1:-1], json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


def _secret_pattern(secrets: Sequence[str]) -> re.Pattern[str]:
    """A short value counts only as a whole word. The host of a link, such as one to sign in, is left as it is."""
    options = [re.escape(each) if len(each) >= 8 else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])" for each in secrets]
    return re.compile("|".join([*options, r"(?P<link>https?://[\w.:-]+(?=/))"]))


# The schema


def _required_in(schema: _Schema) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from schema.get("required", ())
        for each in schema.get("allOf", ()):
            yield from _required_in(each)


class _SchemaRewriter:
    """Changes every subschema that describes the arguments as a whole, and no other.

    Such a `$ref` is replaced by its target, which may describe a nested object too. A subschema that a fixed value
    or a hidden argument rules out becomes False.
    """

    def __init__(self, root: JSONObject, changes: ArgumentChanges) -> None:
        self._root = root
        self._changes = changes
        self._left = MAX_SUBSCHEMAS
        self.declared: set[str] = set()
        self.lists_properties = False
        self.takes_any = False

    def rewritten(self) -> JSONObject:
        try:
            schema = self._rewrite(self._root, ())
            if not isinstance(schema, dict):
                raise ValueError("its schema requires an argument that its rule hides, or refuses a fixed value")
            return self._with_definitions(schema)
        except (TypeError, AttributeError, RecursionError):
            raise ValueError("its input schema is invalid, or nests too deeply") from None

    def _lookup(self, ref: str) -> Any:
        from duplex_mcp.protocol.jsonschema import referenced  # late, since it is slow to import

        if (target := referenced(ref, self._root)) is None:
            raise ValueError(f"its input schema refers to {ref!r:.200}, which is not in it")
        return target

    def _rewrite(self, original: _Schema, followed: tuple[str, ...]) -> _Schema:
        if isinstance(original, bool):
            return original
        self._left -= 1
        if self._left < 0:
            raise ValueError(f"its input schema has more than {MAX_SUBSCHEMAS} parts")
        schema = {key: value for key, value in original.items() if key not in _DEFINITIONS}
        is_possible = self._rewrite_own_keywords(schema)
        for key in schema.keys() & {"not", "if", "then", "else"}:
            schema[key] = self._rewrite(schema[key], followed)
        for key in schema.keys() & {"allOf", "anyOf", "oneOf"}:
            branches = [self._rewrite(each, followed) for each in schema[key]]
            schema[key] = [each for each in branches if each is not False]
            is_possible &= len(schema[key]) == len(branches) if key == "allOf" else bool(schema[key])
        for key in schema.keys() & {"dependentSchemas", "dependentRequired", "dependencies"}:
            schema[key] = {
                name: self._renamed(each) if isinstance(each, list) else self._rewrite(each, followed)
                for name, each in self._outward(schema[key]).items()
            }
        if (ref := schema.pop("$ref", None)) and ref not in followed:
            target = self._rewrite(self._lookup(ref), (*followed, ref))
            if isinstance(target, bool):
                is_possible &= target
            elif all(schema[key] == target[key] for key in schema.keys() & target.keys()):
                schema = {**{key: each for key, each in target.items() if key not in ("$id", "$anchor")}, **schema}
            else:
                schema["allOf"] = [*schema.get("allOf", ()), target]
        return schema if is_possible else False

    def _rewrite_own_keywords(self, schema: JSONObject) -> bool:
        """False if no call can fit the schema any more."""
        changes, properties, required = self._changes, schema.get("properties", {}), schema.get("required", ())
        self.declared.update(properties, required)
        self.lists_properties |= "properties" in schema
        self.takes_any |= "patternProperties" in schema or any(
            schema.get(key, False) is not False for key in ("additionalProperties", "unevaluatedProperties")
        )
        if "properties" in schema:
            described = {
                name: {**(properties[name] if isinstance(properties[name], dict) else {}), "description": text}
                for name, text in changes.descriptions.items()
                if name in properties
            }
            schema["properties"] = self._outward(
                {
                    name: untitled(each, name) if name in changes.names else each
                    for name, each in (properties | described).items()
                }
            )
        if "required" in schema:
            schema["required"] = self._renamed(required)
        if isinstance(schema.get("default"), dict):
            schema["default"] = self._outward(schema["default"])
        if isinstance(schema.get("examples"), list):
            schema["examples"] = [self._outward(each) for each in schema["examples"] if isinstance(each, dict)]
        for key in ("example", "propertyNames", "minProperties", "maxProperties"):  # the source still checks these
            schema.pop(key, None)
        return not (changes.removed - changes.values.keys()).intersection(required) and all(
            _may_be(value, properties.get(name)) for name, value in changes.values.items()
        )

    def _outward(self, by_name: JSONObject) -> JSONObject:
        return self._changes.outward(
            {name: each for name, each in by_name.items() if name not in self._changes.removed}
        )

    def _renamed(self, names: Collection[str]) -> list[str]:
        return [*self._outward(dict.fromkeys(names))]

    def _with_definitions(self, schema: JSONObject) -> JSONObject:
        """Keep only the definitions that are still used, since one may list a fixed argument's values.

        A reference to any other part of the schema gets a copy of that part as it was.
        """
        kept: dict[str, JSONObject] = {}
        copies: dict[str, str] = {}

        def keep(section: str, name: str, definition: object) -> None:
            if name not in kept.setdefault(section, {}):
                kept[section][name] = True  # a definition may refer to itself
                kept[section][name] = follow(definition)

        def retarget(ref: str) -> str:
            match ref.split("/"):
                case ["#", section, name, *_] if section in _DEFINITIONS and name in self._root.get(section, ()):
                    keep(section, name, self._root[section][name])
                case ["#", *_]:
                    name = copies.setdefault(ref, f"original-{len(copies) + 1}")
                    keep("$defs", name, _without(self._lookup(ref), (*_DEFINITIONS, "$schema", "$id")))
                    return f"#/$defs/{name}"
                case _:  # an anchor or an id, which any definition may hold
                    for section in self._root.keys() & _DEFINITIONS:
                        for name, definition in self._root[section].items():
                            keep(section, name, definition)
            return ref

        def follow(node: Any) -> Any:
            if isinstance(node, list):
                return [follow(each) for each in node]
            if not isinstance(node, dict):
                return node
            return {
                key: retarget(each) if key == "$ref" and type(each) is str else follow(each)
                for key, each in node.items()
            }

        followed: JSONObject = follow(schema)
        return {**followed, **kept}


def _without(schema: Any, keywords: Collection[str]) -> Any:
    """A copy for `$defs`, where a header's annotation may not be at any depth."""
    if not isinstance(schema, dict):
        return schema
    return {key: _without(each, ()) for key, each in schema.items() if key not in keywords and key != ANNOTATION}


def _may_be(value: object, schema: object) -> bool:
    """False if the schema lists its values, and this is none of them."""
    if not isinstance(schema, dict):
        return schema is not False
    return value == schema.get("const", value) and value in schema.get("enum", [value])
