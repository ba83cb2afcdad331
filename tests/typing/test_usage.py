import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs

FILES = [Path(__file__).with_name("usage.py"), needs.ROOT / "examples" / "deploy.py"]

pytestmark = pytest.mark.timeout(300)


def check(*command, cwd):
    done = subprocess.run([sys.executable, "-m", *command, *FILES], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy(tmp_path):
    check("mypy", "--strict", cwd=tmp_path)


def test_pyright(tmp_path):
    needs.program("node")
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"reportUnnecessaryTypeIgnoreComment": "error"}))
    check("pyright", "--pythonpath", sys.executable, cwd=tmp_path)
