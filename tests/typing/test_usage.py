import json
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.type_checkers import COMMANDS, type_check

FILES = [Path(__file__).with_name("usage.py"), needs.ROOT / "examples" / "deploy.py"]

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize("checker", COMMANDS)
def test_usage(tmp_path, checker):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"reportUnnecessaryTypeIgnoreComment": "error"}))
    done = type_check(checker, *FILES, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
