"""Running mypy and pyright as a user would, outside the checkout."""

import shutil
import subprocess
import sys

from tests.support import needs

COMMANDS = {"mypy": ["mypy", "--strict"], "pyright": ["pyright", "--pythonpath", sys.executable]}


def type_check(checker, *paths, cwd):
    if checker == "pyright":
        needs.program("node")
    elif (cache := needs.ROOT / ".mypy_cache").is_dir():  # without it, mypy reads every dependency again
        shutil.copytree(cache, cwd / cache.name, dirs_exist_ok=True)
    return subprocess.run([sys.executable, "-m", *COMMANDS[checker], *paths], capture_output=True, text=True, cwd=cwd)
