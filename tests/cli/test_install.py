"""`duplex-mcp install`: each host's file, what stays in it, and that the entry starts."""

import codecs
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from duplex_mcp.cli import main
from duplex_mcp.client import read_config

SECRET = "hunter2-of-ours"
SERVER = """
import os
import re
from pathlib import Path
from duplex_mcp import Server
server = Server("My Notes")
key = os.environ["NOTES_KEY"]
server.tool(lambda: Path("data.txt").read_text(), name="read")
"""
HOSTS = {
    "vscode": (".vscode/mcp.json", ".config/Code/User/mcp.json", "servers", {"env": {"KEY": "${env:KEY}"}}),
    "claude-code": (".mcp.json", ".claude.json", "mcpServers", {"env": {"KEY": "${KEY}"}}),
    "claude-desktop": (None, ".config/Claude/claude_desktop_config.json", "mcpServers", {"env": {"KEY": SECRET}}),
    "cursor": (".cursor/mcp.json", ".cursor/mcp.json", "mcpServers", {"env": {"KEY": "${env:KEY}"}}),
    "codex": (".codex/config.toml", ".codex/config.toml", "mcp_servers", {"env_vars": ["KEY"]}),
    "gemini": (".gemini/settings.json", ".gemini/settings.json", "mcpServers", {"env": {"KEY": "${KEY}"}}),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in ("XDG_CONFIG_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KEY", SECRET)
    (folder := tmp_path / "my projé'ct").mkdir()
    (folder / "notes.py").write_text(SERVER)
    (folder / "data.txt").write_text("remembered")
    monkeypatch.chdir(folder)
    return folder


def install(host, *options, target="notes.py", check=False, status=0):
    result = CliRunner().invoke(main, ["install", target, "--into", host, *options, *([] if check else ["--no-check"])])
    assert (result.exit_code, SECRET in result.output) == (status, False), (result.output, result.exception)
    assert not isinstance(result.exception, Exception)
    return result.output


def write(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def called(entry, tool, **env):
    """Start an entry from the root folder, with no variables but its own, and call a tool."""
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}
    pipe, command = subprocess.PIPE, [entry["command"], *entry["args"]]
    with subprocess.Popen(command, env=entry.get("env", {}) | env, cwd="/", stdin=pipe, stdout=pipe) as process:
        for id, (method, params) in enumerate([("initialize", hello), ("tools/call", {"name": tool})]):
            process.stdin.write(json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode())
            process.stdin.write(b"\n")
            process.stdin.flush()
            reply = next(each for each in map(json.loads, process.stdout) if each.get("id") == id)
    return reply["result"]["content"][0]["text"]


@pytest.mark.parametrize("host", HOSTS)
def test_each_hosts_files(host, project):
    in_project, at_home, section, variable = HOSTS[host]
    if in_project:
        assert f"Added notes to {project / in_project}" in install(host, "--env", "KEY")
        assert SECRET not in (project / in_project).read_text()
    path, options = Path.home() / at_home, ["--user"] if in_project else []
    install(host, "--env", "KEY", *options)
    assert path.stat().st_mode & 0o777 == 0o600
    assert "already" in install(host, "--env", "KEY", *options)
    entry = (tomllib if host == "codex" else json).loads(path.read_text())[section]["notes"]
    arguments = ["-P", "-m", "duplex_mcp", "--directory", str(project), "run", "--stdio", str(project / "notes.py")]
    kind = {"type": "stdio"} if host in ("vscode", "claude-code", "cursor") else {}
    assert entry == {**kind, "command": sys.executable, "args": arguments, **variable}
    assert read_config(path).servers["notes"].env == {"KEY": SECRET}


def test_a_server_is_tried_first_and_then_starts_with_an_empty_environment(monkeypatch):
    monkeypatch.setenv("NOTES_KEY", SECRET)
    assert "KeyError: 'NOTES_KEY'" in install("claude-desktop", check=True, status=1)
    assert not (path := Path.home() / HOSTS["claude-desktop"][1]).exists()
    install("claude-desktop", "--env", "NOTES_KEY", check=True)
    assert called(json.loads(path.read_text())["mcpServers"]["My-Notes"], "read") == "remembered"


def test_a_gateway_gets_its_variables_and_finds_its_commands(monkeypatch):
    (
        program := write("bin/notes-server", f"#!/bin/sh\nexec {sys.executable} -m duplex_mcp run --stdio notes.py")
    ).chmod(0o700)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    env = {"NOTES_KEY": "${KEY}", "OTHER": "${NOT_SET_ANYWHERE:-x}"}
    write("team.json", json.dumps({"mcpServers": {"notes": {"command": "notes-server", "env": env}}}))
    assert "add --env KEY" in install("claude-desktop", target="team.json", status=1)
    install("codex", target="team.json")
    entry = tomllib.loads(Path(".codex/config.toml").read_text())["mcp_servers"]["team"]
    assert entry["env_vars"] == ["KEY"]
    assert called(entry, "notes_read", KEY=SECRET) == "remembered"


JSON_FILES = [
    "",
    "// only a comment",
    "{}",
    '{"inputs":[],"servers":null}',
    '{"servers":{"a":{"command":"x"}}}',
    '{ "servers": { /* none yet */ } }',
    '{\n\t// "servers": {},\n\t"n": 1.10, "s": "} // \\" /*" // last\n}',
    '{\n    "servers": {\n        "a": {"command": "x"}  // about a  \n'
    '\n        // "b": {}\n    },\n    "z": [1e5,],\n}\n',
    '{"servers": {"lost": {"command": "x"}}, "x": {"servers": {}},\n "serv\\u0065rs": {\n  "a": {"command": "é"},\n }}',
    r'{"history": ["cut \ud83d", "\uDE00", "whole \ud83d\ude00", "\\ud83d"]}',
    '{\r\n "mixed": 1,\n "servers": {\r\n }\r\n}',
]
TOML_FILES = [
    "",
    'model = "x" # no last newline',
    '[mcp_servers.a]\ncommand = "x"\n\n# about the next\n[other]\ntext = """\n[mcp_servers.notes]\n# no comment"""\n',
    "mcp_servers.a.command = 'x'\n[[list]]\nn = [\n  [1], # one\n]\n",
    'mcp_servers = { a = { command = "x" } } # inline\n',
    '[mcp_servers]\na = { command = "x" }\n',
]


@pytest.mark.parametrize(("host", "text"), [*(("vscode", t) for t in JSON_FILES), *(("codex", t) for t in TOML_FILES)])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_additions_are_made(host, text, newline):
    text = text if "\r" in text else text.replace("\n", newline)
    path = write(HOSTS[host][0], text)
    install(host)
    install(host, "--env", "KEY")
    after = path.read_bytes().decode()
    remaining = iter(after)
    assert all(character in remaining for character in text.replace("null", ""))
    assert text.count("\r\n") != text.count("\n") or "\r" not in text or after.count("\r\n") == after.count("\n")
    assert read_config(path).servers["notes"].env == {"KEY": SECRET}


@pytest.mark.parametrize("text", [each for each in JSON_FILES if "\n" in each and "\r" not in each] + ["// one\n"])
def test_lines_that_end_in_cr_give_the_same_result(text):
    results = []
    for newline in ("\n", "\r", "\r\n"):
        path = write(".vscode/mcp.json", text.replace("\n", newline))
        install("vscode")
        results.append(path.read_bytes().decode().split(newline))
        assert "notes" in read_config(path).servers
    assert results[0] == results[1] == results[2]


def test_a_cr_ends_a_comment_among_other_line_ends():
    path = write(".mcp.json", '{"mcpServers": { // ours\r"a": {"command": "a"} // last\r}}\n')
    install("claude-code")
    assert list(read_config(path).servers) == ["a", "notes"]


@pytest.mark.parametrize(
    ("host", "text", "kept"),
    [
        (
            "cursor",
            '{"mcpServers": {"notes": {\n  "command": "x",\n  "args": [ // one\n    "//no", /* two */\n  ],\n'
            '  "env" /* three */ : {\n    // four\n    "A": "/*no*/"\n  }\n}}}',
            ['  // one\n  /* two */\n  "args": ["-P"', "  /* three */\n  // four\n"],
        ),
        ("cursor", '{"mcpServers": {"notes": {"args": [/* one */], "command": "x"}}}', ["/* one */"]),
        (
            "codex",
            '[mcp_servers.notes]\ncommand = "x"\nargs = [ # one "\n  "#no", \'#no\', # two\n] # three\n'
            'tools = [\n  """\n#no"""", # four\n]\n',
            ['# one "\n# two\nargs = ["-P"', "] # three\n# four\n"],
        ),
    ],
)
def test_comments_inside_a_replaced_or_removed_value_are_kept(host, text, kept):
    path = write(HOSTS[host][0], text)
    install(host, "--replace")
    after = path.read_text()
    assert all(each in after for each in kept) and not re.search(r"[/*#]no\b", after), after
    assert read_config(path).servers["notes"].command == sys.executable


def test_a_file_with_a_hard_link_is_left_alone():
    Path("twin.json").hardlink_to(path := write(".mcp.json", "{}"))
    assert "has a hard link" in install("claude-code", status=1)
    assert "Would add" in install("claude-code", "--dry-run")
    assert path.samefile("twin.json") and path.read_text() == "{}"


def test_the_layout_follows_the_files(project):
    path = write(".mcp.json", '{\n\t"mcpServers": {\n\t\t"a": {} // ours\n\t}\n}\n')
    install("claude-code")
    lines = path.read_text().splitlines()
    assert lines[2:5] == ['\t\t"a": {}, // ours', '\t\t"notes": {', '\t\t\t"type": "stdio",']
    assert lines[-3:] == ["\t\t}", "\t}", "}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_encoding_the_permissions_and_a_link_are_kept(encoding):
    start = '\ufeff{"é": 1'.encode(encoding)
    (real := write("elsewhere/mcp.json", start + "}".encode(encoding))).chmod(0o640)
    Path(".mcp.json").symlink_to(real)
    install("claude-code")
    assert (real.read_bytes().startswith(start), real.stat().st_mode & 0o777) == (True, 0o640)
    assert Path(".mcp.json").is_symlink() and os.listdir("elsewhere") == ["mcp.json"]
    assert "notes" in read_config(".mcp.json").servers


@pytest.mark.parametrize(
    ("host", "text"),
    [
        (
            "cursor",
            f'{{"mcpServers": {{\n // one\n "notes": {{\n  "url": "https://old.example/?k={SECRET}", // two\n'
            f'  "headers": {{"A": "{SECRET}"}},\n  "args": ["{SECRET}"]\n }} // three\n}}}}',
        ),
        (
            "codex",
            f'# one\n[mcp_servers."notes"]\nurl = "https://old.example/#{SECRET}" # two\n'
            f'[mcp_servers.notes.http_headers]\nA = "{SECRET}"\n\n# three\n[other]\nn = 1\n',
        ),
    ],
)
def test_another_entry_is_replaced_only_on_request_and_a_copy_is_kept(host, text):
    path = write(HOSTS[host][0], text)
    assert "- url: at old.example" in install(host, status=1)
    assert "Would change" in install(host, "--dry-run")
    assert path.read_text() == text
    copy = Path(install(host, "--replace").partition("kept as ")[2].splitlines()[0])
    assert (copy.read_text(), copy.stat().st_mode & 0o777, copy.is_relative_to(Path.home())) == (text, 0o600, True)
    assert read_config(path).servers["notes"].command == sys.executable
    assert SECRET not in path.read_text() and all(word in path.read_text() for word in ("one", "two", "three"))


def test_an_earlier_entry_keeps_its_name_and_what_its_user_added():
    install("codex", "--name", "mine", "--env", "KEY")
    path = Path(".codex/config.toml")
    added = 'disabled_tools = ["wipe"] # careful\n[mcp_servers.mine.env]\nMODE = "slow"\n'
    path.write_text(path.read_text().replace(sys.executable, "/old/python") + added)
    assert '- command: "/old/python"' in install("codex", "--replace", "--env", "HOME")
    [entry] = tomllib.loads(path.read_text())["mcp_servers"].values()
    assert (entry["command"], entry["env_vars"]) == (sys.executable, ["KEY", "HOME"])
    assert path.read_text().endswith(added)


@pytest.mark.parametrize(
    ("files", "arguments", "problem"),
    [
        ({}, ["notes.py", "--env", f"KEY={SECRET}"], "is not written there"),
        ({}, ["notes.py", "--env", SECRET], "--env takes NAME"),
        ({}, ["notes.py", "--user", "--env", f"KEY=${{A}}{SECRET}"], "$ in the value of KEY"),
        ({}, ["notes.py", "--name", "a b"], "--name takes"),
        ({}, ["missing.py"], "No such file"),
        ({"${HOME}/a.py": ""}, ["${HOME}/a.py"], "for a variable"),
        ({".mcp.json": f'{{"a": "{SECRET}"'}, ["notes.py"], "line 1"),
        ({".mcp.json": '{"a": {"command": "a"}}'}, ["notes.py"], "would hide them"),
        ({".mcp.json": "[]"}, ["notes.py"], "must hold an object"),
        ({".mcp.json": '{"mcpServers": []}'}, ["notes.py"], "must hold an object"),
        ({".mcp.json": codecs.BOM_UTF8 + b'{"\xe9": 1}'}, ["notes.py"], "not UTF-8"),
        ({".mcp.json": '{"mcpServers": {"a": {"command": "a"}}}'}, [".mcp.json"], "would start itself"),
        ({"g.json": '{"auth": {}, "mcpServers": {}}'}, ["g.json"], "has `auth`"),
        ({"g.json": '{"mcpServers": {"a": {"command": "${NOT_SET_ANYWHERE}"}}}'}, ["g.json"], "is not set"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(files, arguments, problem, tmp_path):
    for name, content in files.items():
        write(name, content)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert problem in install("claude-code", *arguments[1:], target=arguments[0], status=1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_no_value_goes_into_a_users_file_that_git_would_share(project, monkeypatch):
    subprocess.run(["git", "init", "--quiet"], check=True)
    Path.home().mkdir()
    (Path.home() / ".claude.json").symlink_to(write("dotfiles/claude.json", "{}").absolute())
    monkeypatch.setenv("CODEX_HOME", str(project / ".codex"))
    for host in ("claude-code", "codex"):
        assert "Git repository" in install(host, "--user", "--env", f"KEY={SECRET}", status=1)
    write(".gitignore", ".codex/")
    install("codex", "--user", "--env", f"KEY={SECRET}")
    assert SECRET in Path(".codex/config.toml").read_text()


def test_a_module_is_not_taken_for_an_entry_that_has_its_name_as_a_command():
    write("run.py", SERVER)
    install("cursor")
    assert "Added run" in install("cursor", target="run")


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = write(".cursor/mcp.json", "{}")
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left" in install("cursor", status=1)
    assert (path.read_text(), os.listdir(".cursor")) == ("{}", ["mcp.json"])
