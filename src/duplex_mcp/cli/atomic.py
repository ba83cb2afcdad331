"""Writing a file so that no reader, and no crash, ever meets half of it."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, content: bytes, *, new_mode: int = 0o666) -> None:
    """A symbolic link stays one, and the file keeps its permissions. The umask applies to `new_mode`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.stat() if path.exists() else None
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else new_mode)) as file:
            if old:
                with suppress(
                    AttributeError, PermissionError
                ):  # Windows has no owners, and only root may give a file away
                    os.chown(draft, old.st_uid, old.st_gid)
                shutil.copystat(path, draft)  # before the write, which then sets the time of change
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
