"""Which of a file's keys are the gateway's and which a host's, and whether the gateway's are valid."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from duplex_mcp.client.config.files import ConfigError, Repeat, find, find_mapping
from duplex_mcp.client.config.formats import OTHER
from duplex_mcp.client.config.reader import HostFile
from duplex_mcp.gateway.config import keys, models
from duplex_mcp_types.json_data import parse_float

S = TypeVar("S", bound=models.Section)

_SHARED_KEYS = {"auth", "name", "timeout", "tools"}  # hosts have these too, so they mark no file as ours
_UNION_MEMBER = re.compile(r"bool|int|float|literal\[.*")  # what pydantic adds to an error's place
_HOST_MILLISECONDS = 1000  # most hosts' `timeout` is in milliseconds, and Cline's in seconds


@dataclass(slots=True)
class _Split:
    """One entry, as the gateway's keys and the host's."""

    place: str
    model: type[models.Entry]
    own: dict[str, Any]
    host: object

    @property
    def marks_file(self) -> bool:
        in_rules = {key for rule in find_mapping(self.own, "tools").values() for key in find_mapping(rule)}
        return bool(self.own.keys() - _SHARED_KEYS or in_rules - {"enabled"})


class Layout:
    """The gateway's keys in a document, validated. Raises ConfigError for a mistake in one, or a misspelling of one."""

    def __init__(
        self,
        path: Path,
        document: Mapping[str, object],
        file: HostFile,
        repeats: list[Repeat],
        added: Mapping[str, object],
    ) -> None:
        # An editor's general settings have hundreds of keys, such as Zed's own `search` and `log`.
        is_general = file.host is not OTHER and bool(file.host.section or "mcp" not in path.name)
        top = {} if "" in file.sections else document
        own = {key: top[key] for key in models.Settings.model_fields if key in top}
        if is_general:
            own = {
                key: each for key, each in own.items() if not (key in ("search", "log") and isinstance(each, Mapping))
            }
        self.splits = {
            name: _split(f"{section}.{name}".lstrip("."), entry, file)
            for section, entries in file.sections.items()
            for name, entry in entries.items()
        }
        self.is_ours = bool(own) or any(split.marks_file for split in self.splits.values())
        """Whether it has a key that only the gateway has. If not, it is a plain host's file."""

        self._check_repeats(document, file, repeats)
        for name, entry in file.entries.items():
            self._check_levels(name, entry, has_auth="auth" in own)
        if self.is_ours or not is_general:
            known = [*models.Settings.model_fields, *(["mcpServers"] if self.is_ours else [])]
            others = [key for key in top if key not in (*known, "mcpServers")]
            check_spelling("", others, known, keys.HOST_FILE_KEYS, is_strict=self.is_ours and not is_general)
        own |= {key: value for key, value in added.items() if own.get(key, False) is False}
        self.settings = _validated(models.Settings, own, "")
        self.entries = {name: self._entry(split) for name, split in self.splits.items()}

    def _entry(self, split: _Split) -> models.Entry:
        is_server, own = split.model is models.ProxyEntry, split.own
        of_hosts = models.OTHER_KEYS[models.ServerEntry if is_server else split.model]
        known = (models.ServerEntry if is_server and self.is_ours else split.model).model_fields
        others = [key for key in find_mapping(split.host) if key not in known and key != "inherit_env"]
        check_spelling(split.place, others, known, of_hosts, is_strict=self.is_ours)
        for pattern, rule in find_mapping(split.host, "tools").items():
            others = [key for key in find_mapping(rule) if key not in models.Tool.model_fields]
            place = f"{split.place}.tools.{pattern}"
            check_spelling(place, others, models.Tool.model_fields, keys.HOST_TOOL_KEYS, is_strict=self.is_ours)
        if not self.is_ours:
            timeout = own.get("timeout")
            is_seconds = isinstance(timeout, int | Decimal) and timeout is not True and 0 < timeout < _HOST_MILLISECONDS
            own = {key: each for key, each in own.items() if key != "name" and (key != "timeout" or is_seconds)}
        entry = _validated(split.model, own, split.place)
        if entry.confirm is not None and "confirm" in entry.tools.get("*", models.Tool()).model_fields_set:
            raise ConfigError(f'{split.place}.confirm: the rule for "*" has `confirm` too. Keep one of the two')
        return entry

    def _check_levels(self, name: str, entry: object, *, has_auth: bool) -> None:
        """Refuse a guard that is one level too far in or out, where it would be taken for something else."""
        place, keys_of_entry = self.splits[name].place, find_mapping(entry).keys()
        is_guard = name in (*keys.GUARDS, "auth", "tools") and "." in place
        misplaced = [""] if is_guard and keys_of_entry.isdisjoint([*keys.HOST_ENTRY_KEYS, "openapi", "skills"]) else []
        misplaced += [f"auth.{key}" for key in find_mapping(entry, "auth") if key in keys.GUARDS]
        misplaced += ["tools.confirm"] if find(entry, "tools", "confirm") is True else []
        if has_auth:
            misplaced += [f"{key}.allow" for key in ("env", "headers") if "allow" in find_mapping(entry, key)]
            misplaced += ["tools.allow"] if isinstance(find(entry, "tools", "allow"), list) else []
        if misplaced:
            raise ConfigError(f"{place_of(place, misplaced[0])}: this key is at the wrong level. Check its indentation")

    def _check_repeats(self, document: Mapping[str, object], file: HostFile, repeats: list[Repeat]) -> None:
        """Hosts let the last of two equal keys win. Here the first might have held a guard."""
        for holder, key, lost in repeats:
            if not keys.is_note(key) and (self.is_ours or _has_guard(lost)):
                place = next((place for place, each in _objects_in(document, "") if each is holder), "")
                raise ConfigError(f"{place_of(place, key)}: this key is there twice")
        for name, split in self.splits.items():
            holders = [entries[name] for entries in file.sections.values() if name in entries]
            if len(holders) > 1 and (self.is_ours or any(map(_has_guard, holders[:-1]))):
                raise ConfigError(f"{split.place}: another section has an entry of this name too")


def _split(place: str, entry: object, file: HostFile) -> _Split:
    if not isinstance(entry, Mapping):
        return _Split(place, models.ProxyEntry, {}, entry)
    model = (
        models.OpenAPIEntry if "openapi" in entry else models.SkillsEntry if "skills" in entry else models.ProxyEntry
    )
    own = {key: each for key, each in entry.items() if key in model.model_fields}
    host = {key: each for key, each in entry.items() if key not in own}
    if model is not models.ProxyEntry:
        return _Split(place, model, own, host)
    own = {key: each for key, each in own.items() if each is not None or key not in _SHARED_KEYS}
    if not isinstance(own.get("auth"), str) or own["auth"] in ("", "none", "oauth", "chatgpt"):
        own.pop("auth", None)  # a host's settings for its own login
    if isinstance(tools := own.pop("tools", None), Mapping):
        own["tools"], host["tools"] = {}, {}
        for pattern, rule in tools.items():
            if isinstance(rule, bool | list) or (file.host.section and _own_of(rule).keys() == {"enabled"}):
                host["tools"][pattern] = rule
            elif not isinstance(rule, Mapping):
                own["tools"][pattern] = rule  # which is refused
            else:
                host["tools"][pattern] = {key: each for key, each in rule.items() if key not in _own_of(rule)}
                own["tools"] |= {pattern: _own_of(rule)} if _own_of(rule) else {}
    elif tools is not None:
        host["tools"] = tools
    return _Split(place, model, own, host)


def _has_guard(value: object) -> bool:
    return any(each.keys() & {"allow", "arguments", "confirm", "login"} for _, each in _objects_in(value, ""))


def _own_of(rule: object) -> dict[str, object]:
    return {key: each for key, each in find_mapping(rule).items() if key in models.Tool.model_fields}


def check_spelling(
    place: str, others: Collection[str], own: Collection[str], of_hosts: Collection[str], *, is_strict: bool
) -> None:
    for key in others:
        if keys.is_misspelt(key, own, of_hosts, is_strict=is_strict):
            shown, problem = keys.unknown_key(key, own)
            raise ConfigError(f"{place_of(place, shown)}: {problem}")


def _objects_in(value: object, place: str) -> Iterator[tuple[str, Mapping[str, object]]]:
    if isinstance(value, Mapping):
        yield place, value
        for key, each in value.items():
            yield from _objects_in(each, place_of(place, key))


def place_of(*parts: object) -> str:
    return ".".join(filter(None, map(str, parts)))


def _validated(model: type[S], data: object, place: str) -> S:
    try:
        return model.model_validate(_with_floats(data))
    except ValidationError as error:
        first = error.errors()[0]
        steps = [each for each in first["loc"] if not _UNION_MEMBER.fullmatch(str(each))]
        key = first.get("ctx", {}).get("key", "")
        problem = "it must be an object" if first["type"] in ("model_type", "dict_type") else first["msg"]
        problem = problem.removeprefix("Value error, ").replace("Field required", "this key is needed")
        raise ConfigError(f"{place_of(place, *steps, key)}: {problem.replace('Input should', 'it must')}") from None


def _with_floats(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _with_floats(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_floats, value))
    return parse_float(str(value)) if isinstance(value, Decimal) else value
