import json

import pytest

from duplex_mcp.gateway.config.reader import read_gateway_file


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No host's settings, and no token, of whoever runs the tests."""
    for name in ("HOME", "USERPROFILE", "XDG_CONFIG_HOME", "APPDATA", "CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.delenv("DUPLEX_MCP_TOKEN", raising=False)


@pytest.fixture
def write(tmp_path):
    """Text goes to a YAML file, and anything else to a JSON one."""

    def write(content, name=None):
        path = tmp_path / (name or ("gateway.yaml" if isinstance(content, str) else "gateway.json"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


@pytest.fixture
def read(write):
    return lambda content, name=None, **options: read_gateway_file(write(content, name), **options)
