"""The rules of `include(tools=..., lock=...)`: what they may say, and what they make of a source's tools."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from duplex_mcp.protocol.jsonrpc import JSONObject, copy_json
from duplex_mcp.protocol.names import (
    DIGEST_LENGTH,
    MAX_NAME_LENGTH,
    contested_name,
    name_with_digest,
    name_with_suffix,
    with_underscores,
)
from duplex_mcp.protocol.validation import describe_problems
from duplex_mcp.protocol.values import to_json_data
from duplex_mcp.server.features.base import Visible
from duplex_mcp.server.features.options import checked_rule, name_set
from duplex_mcp.server.features.translation import ArgumentChanges, Translation, untitled

logger = logging.getLogger("duplex_mcp.tools")

TOOLS_KEPT = 100_000
REPORTS_KEPT = 10_000


class _Settings(BaseModel):
    # Errors never quote their input, since a fixed value may be a secret.
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True)


class ArgumentRule(_Settings):
    """What `include(tools=...)` changes about one argument of a tool."""

    name: Annotated[str, Field(min_length=1)] | None = None
    """The name by which callers give it."""
    description: str | None = None
    """Takes the place of its description."""
    hidden: bool = False
    """Whether callers can neither see nor give it, so that the tool uses its default."""
    value: Annotated[object, AfterValidator(lambda value: to_json_data(value, reveal_secrets=True))] = Field(
        default_factory=lambda: None, repr=False
    )
    """The value that the tool always gets. Callers can neither see nor give the argument."""

    @property
    def is_fixed(self) -> bool:
        """Whether it was given a `value`, which may be null."""
        return "value" in self.model_fields_set

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.is_fixed or self.hidden) and (self.name is not None or self.description is not None):
            raise ValueError(
                "an argument that is hidden or has a value is not listed, so it has no name or description"
            )
        return self


class ToolChanges(_Settings):
    """The part of a `ToolRule` that is plain data, and so can be written in a file."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.*-]{1,128}$")] | None = None
    """Its new name, before the prefix. If the rule's pattern has one `*`, a `*` here stands for what that matched."""
    description: str | None = None
    """Takes the place of its description."""
    enabled: bool = True
    """With false, the tool is neither listed nor called."""
    arguments: Mapping[str, ArgumentRule] = {}
    """Changes to its arguments, by the names that the source gives them."""
    confirm: bool | Literal["destructive", "writes"] = False
    """Whether the user must accept each call. "destructive" and "writes" go by the tool's annotations."""


class ToolRule(ToolChanges):
    """What `include(tools=...)` does to the tools that one name or pattern matches. A dict with these keys will do."""

    visible: Annotated[Visible | None, BeforeValidator(checked_rule)] = None
    """A rule for who may know of them, on top of any other."""
    scopes: Annotated[Collection[str], BeforeValidator(lambda names: name_set("scopes", names))] = frozenset[str]()
    """Needed to call them, on top of any others."""

    model_config = ConfigDict(arbitrary_types_allowed=True)


ToolRulesByName: TypeAlias = Mapping[str, ToolChanges | Mapping[str, object]]


class Lock(Protocol):
    """The tools that were approved, as in a `Contract`."""

    def has_tool_named(self, name: str) -> bool: ...

    def approved(self, tool: JSONObject) -> JSONObject | None: ...


class ChangedTool(NamedTuple):
    """What the rules make of one tool."""

    entry: JSONObject
    withheld: str | None = None
    """Why nobody may list or call it: "disabled", "lock" or "rule"."""
    translation: Translation | None = None
    confirm: bool = False
    visible: tuple[Visible, ...] = ()
    scopes: frozenset[str] = frozenset()


class _Match(NamedTuple):
    key: str
    pattern: re.Pattern[str]
    rule: ToolRule

    @property
    def is_exact(self) -> bool:
        return not _WILDCARD.search(self.key)

    def specificity(self) -> tuple[bool, int]:
        return self.is_exact, len(_WILDCARD.sub("", self.key))

    def restrictions(self) -> Self:
        """The rule without what it permits or renames, for a tool that it may or may not have been meant for."""
        given = {field: getattr(self.rule, field) for field in self.rule.model_fields_set - {"name", "description"}}
        kept = {field: value for field, value in given.items() if value != ToolRule.model_fields[field].default}
        return self._replace(rule=ToolRule.model_construct(**kept))


_WILDCARD = re.compile(r"[*?]")
_RULES = TypeAdapter(dict[str, ToolRule], config=ConfigDict(hide_input_in_errors=True))


def _compiled(pattern: str) -> re.Pattern[str]:
    """Each `*` but the last takes as little as it can and never backtracks, so that matching takes linear time."""
    first, *rest = (re.escape(part).replace(r"\?", ".") for part in pattern.split("*"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f"(.*){rest[-1]}" if rest else ""), re.DOTALL)


def _parsed(rules: ToolRulesByName) -> dict[str, ToolRule]:
    if not isinstance(rules, Mapping):
        raise TypeError(f"tools takes a dict of rules by name or pattern, not {type(rules).__name__}")

    def given(rule: object) -> object:
        if not isinstance(rule, ToolChanges):
            return rule
        return {name: getattr(rule, name) for name in rule.model_fields_set & ToolRule.model_fields.keys()}

    try:
        return _RULES.validate_python({key: given(rule) for key, rule in rules.items()})
    except ValidationError as error:
        raise ValueError(f"The rules in `tools` are invalid:\n{describe_problems(error)}") from None


class ToolRules:
    """The rules and the lock of one mount. Names here are the source's, and new ones lack the mount's prefix.

    A name that a rule gives belongs to that rule alone. Each name then leads to one tool, with no list to consult.
    """

    def __init__(self, rules: ToolRulesByName, lock: Lock | None, *, label: str, prefix: str, plain: bool) -> None:
        """`plain` says that the source lists a name such as `a.b` as `a_b`, so that a rule may use either."""
        self.lock = lock
        self._label = label
        self._prefix = prefix
        self._is_plain = plain
        matches = []
        self._by_ending: dict[str, tuple[str, _Match]] = {}
        """Each exact rule with its given name, by how the tool's name ends if it gets a digest or a suffix."""
        first_for: dict[str, tuple[str, ToolRule]] = {}
        for given, rule in _parsed(rules).items():
            key = self._key_for(given)
            matches.append(match := _Match(key, _compiled(key), rule))
            if plain and match.is_exact:
                if (first := first_for.setdefault(key, (given, rule)))[1] != rule:
                    raise ValueError(
                        f"The rules {first[0]!r} and {given!r} differ, but both are for the tool that is listed as "
                        f"{key!r}. Merge them. If there are two tools, use the names under which they are listed."
                    )
                for listed in (name_with_digest, name_with_suffix):
                    self._by_ending[listed(given, MAX_NAME_LENGTH)[-DIGEST_LENGTH:]] = given, match
        # The most specific comes last, and so has the last word.
        matches.sort(key=_Match.specificity)
        self._matches = matches
        self._exact: dict[str, list[_Match]] = {}
        self._patterns = [each for each in matches if not each.is_exact]
        self._permitted = {
            key: given for key, (given, rule) in first_for.items() if key not in rules and self._permits(key, rule)
        }
        """The names such as `a.b` of the tools that a rule does more than restrict, by their names in the list."""
        self._origins: dict[str, str] = {}
        for each in matches:
            self._add(each)
        renames = [(each.key, each.rule.name) for each in reversed(self._patterns) if each.rule.name]
        self._pattern_origins = [(_compiled(name), key) for key, name in renames]
        self.has_visible = any(each.rule.visible for each in matches)
        self._changed: dict[str, tuple[JSONObject, ChangedTool]] = {}
        self._matches_by_tool: dict[str, list[_Match]] = {}
        """Kept only for the source's real tools, since a call looks its rules up several times."""
        self._unmatched = {(each.key, name) for each in matches for name in (None, *each.rule.arguments)}
        self._reported: set[str] = set()

    def _key_for(self, given: str) -> str:
        return with_underscores(given, keep="*?") if self._is_plain else given

    def _permits(self, name: str, rule: ToolRule) -> bool:
        """Whether the rule for one tool renames or describes it, or may lift what a pattern restricts."""
        others = [each.rule for each in self._patterns if each.pattern.fullmatch(name)]
        return bool(
            rule.name
            or rule.description is not None
            or ("enabled" in rule.model_fields_set and rule.enabled)
            or ("confirm" in rule.model_fields_set and rule.confirm is not True and any(o.confirm for o in others))
            or any(argument in other.arguments for argument in rule.arguments for other in others)
        )

    def _add(self, match: _Match) -> None:
        key, _, rule = match
        if match.is_exact:
            self._exact.setdefault(key, []).append(match)
        new_names = [each.name or name for name, each in rule.arguments.items() if not (each.hidden or each.is_fixed)]
        if len(set(new_names)) < len(new_names):
            raise ValueError(f"The rule {key!r} gives two arguments the same name")
        if rule.name is None:
            return
        if _WILDCARD.findall(key) != _WILDCARD.findall(rule.name) or _WILDCARD.findall(key) not in ([], ["*"]):
            raise ValueError(
                f"The rule {key!r} cannot give the name {rule.name!r}. Rename one tool by its name, or several "
                "with one `*` in both the pattern and the new name."
            )
        if (first := self._origins.setdefault(rule.name, key)) != key:
            raise ValueError(f"The rules {first!r} and {key!r} both give the name {rule.name!r}")

    def _matching(self, name: str) -> list[_Match]:
        if (kept := self._matches_by_tool.get(name)) is not None:
            return kept
        own = self._naming(name)
        if not (shared := contested_name(name)):
            return own
        # A tool must not slip its rules when another comes to share its name. So they keep their order, and a pattern
        # that fits only because of the suffix overrides them only to disable it.
        usual = self._naming(shared)
        added = [each.restrictions() for each in own if not each.is_exact and each not in usual]
        return [
            *(each for each in added if each.rule.enabled),
            *(each if each in own else each.restrictions() for each in usual),
            *(each for each in added if not each.rule.enabled),
            *self._by_own_name(name),
            *self._exact.get(name, ()),
        ]

    def _naming(self, name: str) -> list[_Match]:
        patterns = (each for each in self._patterns if each.pattern.fullmatch(name))
        return [*patterns, *self._by_own_name(name), *self._exact.get(name, ())]

    def _by_own_name(self, name: str) -> list[_Match]:
        """The rule that names a tool as its upstream does, if the tool is listed with a digest or a suffix."""
        if not (found := self._by_ending.get(name[-DIGEST_LENGTH:])):
            return []
        given, match = found
        return [match] if name in (name_with_digest(given, len(name)), name_with_suffix(given, len(name))) else []

    # Names

    def new_name(self, name: str) -> str:
        for _, pattern, rule in reversed(self._matching(name)):
            if rule.name and (found := pattern.fullmatch(name)):
                return rule.name.replace("*", found[1]) if "*" in rule.name else rule.name
        return name

    def own_name(self, name: str) -> str | None:
        """What the source calls the tool that has this name now. None if no tool can have it."""
        origins = [self._origins[name]] if name in self._origins and "*" not in name else []
        origins += [key.replace("*", found[1]) for new, key in self._pattern_origins if (found := new.fullmatch(name))]
        return next((each for each in (*origins, name) if self.new_name(each) == name), None)

    def is_enabled(self, name: str) -> bool:
        return bool(_last(self._matching(name), "enabled"))

    def clash(self, name: str) -> str | None:
        """Why the tool cannot have its name, if a rule gives that to another or rules further out would miss it."""
        new_name = self.new_name(name)
        if new_name == name and any(each.rule.name for each in self._by_own_name(name)):
            return f"A tool of {self._label} is listed as {name!r}. A rule that renames it must call it so."
        shared = contested_name(name)
        if shared and name not in self._exact and contested_name(new_name) != self.new_name(shared):
            return (
                f"Two tools of {self._label} share the name {shared!r}, which a rule changes, so rules for the new "
                f"name would miss one of them. Give {name!r} a rule of its own, with a `name` or to disable it."
            )
        if (holder := self.own_name(new_name)) == name:
            return None
        return (
            f"A rule gives the name {new_name!r} to {holder!r}, so the tool {name!r} of {self._label} cannot have it. "
            "Give that tool a `name` of its own, or disable it."
        )

    def may_be_confused(self, name: str, upstream_name: str | None) -> bool:
        """Whether this tool would get a rule that was written for another, or miss one that was written for it."""
        if upstream_name is None or not self._is_plain:
            return False
        if (meant := self._permitted.get(name, upstream_name)) != upstream_name:
            cause = f"it has the name that the rule {meant!r} stands for"
        elif (missed := self._missed_rule(name, upstream_name)) is not None:
            cause = f"the rule {missed!r} would miss it"
        else:
            return False
        self._report(
            f"The tool {upstream_name!r:.200} of {self._label} is withheld, since {cause}. "
            f"A rule for this tool must call it {name!r}."
        )
        return True

    def _missed_rule(self, name: str, upstream_name: str) -> str | None:
        """The key of a rule that names or restricts the tool as its upstream calls it, and not as it is listed."""
        if name == upstream_name or name in self._exact:
            return None
        applied = {each.key for each in self._matching(name)}
        missed = (each for each in self._naming(self._key_for(upstream_name)) if each.key not in applied)
        return next((each.key for each in missed if each.is_exact or each.restrictions().rule.model_fields_set), None)

    def allows_alias(self, asked: str, chosen: str) -> bool:
        """Whether the source's middleware may serve one name with another tool, and get round no rule."""
        own = self._matching(chosen)
        is_translated = any(each.rule.name or each.rule.arguments for each in own)
        return not is_translated and all(each in own for each in self._matching(asked))

    def needs_definition(self, name: str) -> bool:
        """Whether its rules can be applied only to a tool that the source really has."""
        matches = self._matching(name)
        return bool(_last(matches, "confirm") or any(each.rule.arguments for each in matches))

    def visible_rules(self, name: str | None) -> list[Visible]:
        """Those of one tool, or with None those that every tool has."""
        matches = [each for each in self._patterns if each.key == "*"] if name is None else self._matching(name)
        return [each.rule.visible for each in matches if each.rule.visible]

    def argument_changes(self, name: str) -> ArgumentChanges:
        """Where several rules name one argument, the most specific decides."""
        rules = {key: rule for each in self._matching(name) for key, rule in each.rule.arguments.items()}
        return ArgumentChanges(
            names={key: rule.name for key, rule in rules.items() if rule.name and rule.name != key},
            descriptions={key: rule.description for key, rule in rules.items() if rule.description is not None},
            values={key: rule.value for key, rule in rules.items() if rule.is_fixed},
            removed=frozenset(key for key, rule in rules.items() if rule.is_fixed or rule.hidden),
        )

    # Tools

    def apply(self, entry: JSONObject, *, is_constant: bool, is_builtin: bool) -> ChangedTool:
        """The work is done once for each definition, since a provider may make its features anew for each request."""
        name = entry["name"]
        kept = self._changed.get(name)
        if kept is None or (kept[0] is not entry and kept[0] != entry):
            if len(self._changed) >= TOOLS_KEPT:
                self._changed.clear()
                self._matches_by_tool.clear()
            self._matches_by_tool[name] = self._matching(name)
            entry = entry if is_constant else copy_json(entry)  # its provider may change it in place
            kept = self._changed[name] = entry, self._change(entry, is_builtin)
        return kept[1]

    def apply_to_name(self, entry: JSONObject) -> ChangedTool:
        """Like `apply`, for a tool of which only the name is known."""
        changed = self._guarded(entry, self._matching(entry["name"]))
        if self.lock and not self.lock.has_tool_named(changed.entry["name"]):
            return changed._replace(withheld="lock")
        return changed

    def _guarded(self, entry: JSONObject, matches: list[_Match]) -> ChangedTool:
        return ChangedTool(
            {**entry, "name": self._prefix + self.new_name(entry["name"])},
            withheld=None if _last(matches, "enabled") else "disabled",
            confirm=_needs_confirmation(_last(matches, "confirm"), entry),
            visible=tuple(each.rule.visible for each in matches if each.rule.visible),
            scopes=frozenset[str]().union(*(each.rule.scopes for each in matches)),
        )

    def _change(self, entry: JSONObject, is_builtin: bool) -> ChangedTool:
        name = entry["name"]
        matches = self._exact.get(name, []) if is_builtin else self._matching(name)
        self._unmatched.difference_update((each.key, None) for each in matches)
        changed = self._offered(entry, matches, is_builtin)
        if changed.withheld:  # it may be the one tool that has an argument
            self._unmatched.difference_update((each.key, key) for each in matches for key in each.rule.arguments)
        return changed

    def _offered(self, entry: JSONObject, matches: list[_Match], is_builtin: bool) -> ChangedTool:
        name, changed = entry["name"], self._guarded(entry, matches)
        if changed.withheld:
            return changed
        if problem := self.clash(name):
            self._report(problem)
            return changed._replace(withheld="rule")
        if (description := _last(matches, "description")) is not None:
            changed.entry["description"] = description
        if is_builtin:
            return changed
        if any(each.rule.name or each.rule.arguments for each in matches):
            try:
                translation = self._translation(entry, matches)
            except ValueError as error:
                self._report(f"The tool {name!r:.200} of {self._label} is withheld: {error}")
                return changed._replace(withheld="rule")
            changed.entry["inputSchema"] = translation.schema
            entry = changed.entry
            if self.new_name(name) != name:
                schemas = entry.keys() & {"inputSchema", "outputSchema"}
                entry = untitled(entry, name) | {key: untitled(entry[key], name) for key in schemas}
            changed = changed._replace(entry=entry, translation=translation)
        return self._locked(changed)

    def _translation(self, entry: JSONObject, matches: list[_Match]) -> Translation:
        """A rule for one tool insists on its arguments. A pattern's changes only those that the tool has."""
        insisted = {key for each in matches if each.is_exact for key in each.rule.arguments}
        translation = Translation(entry, self.argument_changes(entry["name"]), insisted)
        self._unmatched.difference_update((each.key, key) for each in matches for key in translation.declared)
        return translation

    def _locked(self, changed: ChangedTool) -> ChangedTool:
        if self.lock is None:
            return changed
        if (approved := self.lock.approved(changed.entry)) is not None:
            return changed._replace(entry=approved)
        name = changed.entry["name"]
        cause = "its definition differs from the lock's" if self.lock.has_tool_named(name) else "it is not in the lock"
        self._report(
            f"The tool {name!r:.200} is withheld, since {cause}. "
            "`duplex-mcp diff` shows the change, and `duplex-mcp lock` accepts it."
        )
        return changed._replace(withheld="lock")

    # Reports

    def is_unmatched(self, key: str) -> bool:
        """Whether the rule that was given under this key has matched no tool so far."""
        return (self._key_for(key), None) in self._unmatched

    def report_unmatched(self) -> None:
        """Called when every tool of the source has been through `apply`."""
        for key, argument in sorted(self._unmatched, key=str):
            if argument is None:
                self._report(f"The rule {key!r} matches no tool of {self._label}")
            elif (key, None) not in self._unmatched:
                self._report(f"The rule {key!r} for {self._label} names the argument {argument!r}, which matches none")

    def _report(self, problem: str) -> None:
        if problem not in self._reported:
            if len(self._reported) >= REPORTS_KEPT:
                self._reported.clear()
            self._reported.add(problem)
            logger.warning("%s", problem)


def _last(matches: Iterable[_Match], field: str) -> Any:
    """A setting as the most specific rule that has it says, or else its default."""
    given = [getattr(each.rule, field) for each in matches if field in each.rule.model_fields_set]
    return given[-1] if given else ToolRule.model_fields[field].default


def _needs_confirmation(setting: bool | str, entry: JSONObject) -> bool:
    """By the specification, a tool that says nothing may write, and one that may write may destroy."""
    if isinstance(setting, bool):
        return setting
    hints = entry.get("annotations") or {}
    return hints.get("readOnlyHint") is not True and (setting == "writes" or hints.get("destructiveHint") is not False)
