"""Reading a host's JSON, YAML, TOML and `.env` files, and looking into what they hold."""

import io
import json
import re
import tomllib
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from duplex_mcp.limits import MIB

MAX_FILE_BYTES = 128 * MIB
"""Claude Code keeps its history in the same file as its servers."""

YAML_SUFFIXES = (".yaml", ".yml")
CONFIG_SUFFIXES = (".json", ".jsonc", ".toml", *YAML_SUFFIXES)

# A host that cuts a text in the middle of an emoji writes half of a pair, which the parser would refuse.
_SURROGATE = re.compile(r"(?P<whole>\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][\da-f]{2}", re.IGNORECASE)


class ConfigError(ValueError):
    """A configuration file, or one server's entry in it, cannot be used. The message names the place."""


class Repeat(NamedTuple):
    """A key that a JSON object has twice, and the value that the second one replaced."""

    holder: Mapping[str, object]
    key: str
    lost: object


def read_document(path: Path, *, may_be_empty: bool = False, repeats: list[Repeat] | None = None) -> object:
    """A file of TOML, YAML, or JSON that may have comments and trailing commas.

    Hosts accept a repeated key in JSON, so it is only added to `repeats`. In the other formats it is an error.
    """
    text = read_text(path)
    return {} if may_be_empty and not text.strip() else parse_document(text, path, repeats)


def parse_document(text: str, path: Path, repeats: list[Repeat] | None = None) -> object:
    """The text of such a file, whose name tells its format."""
    import rapidjson

    class Object(dict[str, object]):
        def __setitem__(self, key: str, value: object) -> None:
            if key in self and repeats is not None:
                repeats.append(Repeat(self, key, self[key]))
            super().__setitem__(key, value)

    class Decoder(rapidjson.Decoder):
        start_object = Object

    if path.suffix.lower() in YAML_SUFFIXES:
        return _parse_yaml(text, path)
    try:
        # Decimals keep a version such as 1.10 as it was typed.
        if path.suffix.lower() == ".toml":
            return tomllib.loads(text, parse_float=Decimal)
        text = re.sub(r"\r(?!\n)", "\n", text)  # for a host a lone CR ends a comment, and for this parser it does not
        return (rapidjson.Decoder if repeats is None else Decoder)(
            parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS, number_mode=rapidjson.NM_DECIMAL
        )(_SURROGATE.sub(lambda found: found["whole"] or r"\ufffd", text))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}{_with_line(str(error), text)}") from None


def _parse_yaml(text: str, path: Path) -> object:
    from duplex_mcp.protocol.yaml_loader import load_config_yaml

    try:
        return load_config_yaml(text, str(path))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def read_env_file(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    values = dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"Cannot read {str(path)!r}: {error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_FILE_BYTES // MIB} MiB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from None


def _with_line(message: str, text: str) -> str:
    """The parser's message, with its offset in bytes turned into a line and a column."""
    found = re.fullmatch(r"Parse error at offset (\d+): (.*)", message)
    if not found:
        return f": {message}"
    lines = text.encode()[: int(found[1])].decode(errors="ignore").split("\n")
    hint = " Write each backslash of a Windows path twice." if "escape" in found[2] else ""
    return f", line {len(lines)}, column {len(lines[-1]) + 1}: {found[2]}{hint}"


def find(value: object, *keys: str) -> object:
    """The value under these nested keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def find_mapping(value: object, *keys: str) -> Mapping[str, object]:
    """The object under these nested keys, or an empty one."""
    return found if isinstance(found := find(value, *keys), Mapping) else {}


def find_nearest(by_folder: object, folder: Path) -> object:
    """In an object whose keys are folders, the value for this folder, or for the nearest one above it."""
    for each in (folder, *folder.parents):
        for spelling in (str(each), each.as_posix(), str(each.resolve())):
            if (value := find(by_folder, spelling)) is not None:
                return value
    return None
