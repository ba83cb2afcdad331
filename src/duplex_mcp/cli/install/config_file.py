"""A host's file, which is changed in place and otherwise stays byte for byte as it was."""

import codecs
import json
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from duplex_mcp.cli.atomic import replace_file
from duplex_mcp.cli.install.editing import Keys, edit_json, edit_toml, is_blank_json, with_value
from duplex_mcp.client.config.entries import URL_KEYS
from duplex_mcp.client.config.files import ConfigError, find, find_mapping, parse_document, read_text

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class ConfigFile:
    """The file as it was when this object was made. It need not exist. Every failure is a ConfigError or an OSError."""

    def __init__(self, path: Path, section: str) -> None:
        self.path = path
        self._is_toml = path.suffix == ".toml"
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a file")
        self._text = read_text(path) if path.exists() else ""
        self._content = self._read()
        self._mark = next((mark for mark in _MARKS if (self._content or b"").startswith(mark)), b"")
        self._encoding = _MARKS.get(self._mark) or json.detect_encoding(self._content or b"")
        endings = set(re.findall(r"\r\n?|\n", self._text))
        self._newline = endings.pop() if len(endings) == 1 else "\n"
        if not self._is_toml and is_blank_json(self._text):
            is_at_line_start = self._text.endswith(self._newline) or not self._text
            self._text += ("{}\n" if is_at_line_start else "\n{}\n").replace("\n", self._newline)
        self.document = parse_document(self._text, path)
        if not isinstance(self.document, Mapping) or not isinstance(self.document.get(section), Mapping | None):
            raise ConfigError(f"{path} must hold an object, and any `{section}` in it must be one too")
        has_top_entries = any(find(each, key) for each in self.document.values() for key in ("command", *URL_KEYS))
        if has_top_entries and section not in self.document and path.name.endswith("mcp.json"):
            raise ConfigError(
                f"{path} has its servers at the top, where `{section}` would hide them. Move them into it"
            )
        self.entries = find_mapping(self.document, section)

    def _read(self) -> bytes | None:
        return self.path.read_bytes() if self.path.exists() else None

    def changed(self, changes: Sequence[tuple[Keys, object]]) -> bytes:
        """The new content. It is parsed again, so that a layout that the editor does not know can do no harm."""
        text, expected = self._text.replace(self._newline, "\n"), self.document
        for keys, value in changes:
            text = (edit_toml if self._is_toml else edit_json)(text, keys, value)
            expected = with_value(expected, keys, value)
        text = text.replace("\n", self._newline)
        try:
            if parse_document(text, self.path) == expected:
                return self._mark + text.encode(self._encoding)
        except ValueError:
            pass
        raise ConfigError(f"{self.path} cannot be changed without harm to the rest of it. Add the entry by hand.")

    def check_replaceable(self) -> None:
        if self._content is not None and not os.access(self.path, os.W_OK):
            raise ConfigError(f"{self.path} is read-only")
        if self._content is not None and self.path.stat().st_nlink > 1:  # only a write in place would reach them all
            raise ConfigError(
                f"{self.path} has a hard link, which would keep the old content, so nothing was written. "
                "Make it a symbolic link, or add by hand what --dry-run shows."
            )

    def write(self, content: bytes, *, is_private: bool) -> None:
        if self._read() != self._content:
            raise ConfigError(f"Another program has just changed {self.path}, so nothing was written. Try again.")
        replace_file(self.path, content, new_mode=0o600 if is_private else 0o666)

    def keep_copy(self, folder: Path) -> Path:
        """Only its user can read the copy, which is outside the project, since the file may hold secrets."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(f"-{self.path.name}", time.strftime("%Y-%m-%d-"), folder)
        with open(descriptor, "wb") as file:
            file.write(self._content or b"")
        return Path(name)

    def exposure(self) -> str | None:
        """Why a secret in a user's own file would not stay with that user."""
        real = self.path.resolve()
        repository = next((folder for folder in real.parents if (folder / ".git").exists()), None)
        if repository and not _is_ignored(real, repository):
            return f"the Git repository at {repository} does not ignore it"
        is_readable = os.name == "posix" and real.exists() and real.stat().st_mode & stat.S_IROTH
        if is_readable and all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents):
            return "other users can read it. `chmod 600` on that file stops them"
        return None


def _is_ignored(path: Path, repository: Path) -> bool:
    """A file that is tracked is not, whatever the patterns say."""
    if (git := shutil.which("git")) is None:
        return False
    return not subprocess.run([git, "-C", repository, "check-ignore", path], capture_output=True).returncode
