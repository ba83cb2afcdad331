"""What a gateway's file may say, and what `--check` makes of it."""

import inspect
import json
import os
import pickle

import jsonschema
import pytest

from duplex_mcp.client import ConfigError
from duplex_mcp.contract import Contract
from duplex_mcp.extensions.skills import Skills
from duplex_mcp.gateway import Proxy, UpstreamLogin
from duplex_mcp.gateway.config import models
from duplex_mcp.openapi import OpenAPI
from duplex_mcp.server.features.base import KINDS
from tests.cli.running import cli_here, error_of
from tests.gateway.gateways import BARE
from tests.support.needs import ROOT

SECRET = "s3cret-0123456789abcdef"
USERS = f"auth: {{users: {{ann: {{token: {SECRET}, groups: [data]}}}}}}\n"
DB = "mcpServers: {db: {command: db}}\n"
JWT = "url: https://mcp.example.com/mcp\nauth: {jwt: {issuer: 'https://id.example.com'%s}%s}\n"
LOGIN = f"url: https://mcp.example.com/mcp\nauth: {{login: {{client_id: a, client_secret: {SECRET}, %s}}}}\n"
SCHEMA = json.loads((ROOT / "docs" / "gateway.schema.json").read_text())
CRM = ROOT / "examples" / "gateway" / "crm.yaml"


def db(keys):
    return f"mcpServers: {{db: {{command: db, {keys}}}}}\n"


def users(text):
    return f"auth: {{users: {{{text}}}}}\n" + DB


MISTAKES = [
    # A misspelt key, at each level, in a file with other keys of ours and in one with none.
    (USERS + db("alow: [data]"), "mcpServers.db.alow: there is no such key. Did you mean `allow`?"),
    (USERS + db("Allow: [data]"), "mcpServers.db.Allow: there is no such key. Did you mean `allow`?"),
    (USERS + db("acl: [data]"), "mcpServers.db.acl: there is no such key"),
    (USERS + db("idleTimeout: 5"), "Did you mean `idle_timeout`?"),
    (USERS + db("disabled: true, alow: [data]"), "mcpServers.db.alow"),
    (USERS + db("tools: {wipe: {alow: [data]}}"), "mcpServers.db.tools.wipe.alow"),
    (USERS + db("tools: {wipe: {visible: data}}"), "mcpServers.db.tools.wipe.visible"),
    (USERS + db("tool: {wipe: {confirm: true}}"), "Did you mean `tools`?"),
    (USERS + "allow: [data]\n" + DB, "allow: there is no such key"),
    (USERS + "mcpservers: {}\n" + DB, "Did you mean `mcpServers`?"),
    (db("alow: [data]"), "mcpServers.db.alow"),
    (db("statefull: false"), "Did you mean `stateful`?"),
    (db("audit: a.jsonl"), "mcpServers.db.audit"),
    (db("tools: {wipe: {confrim: true}}"), "mcpServers.db.tools.wipe.confrim"),
    (db("tools: {wipe: {enable: false}}"), "Did you mean `enabled`?"),
    (db("tools: {q: {arguments: {tenant: {vaule: a}}}}"), "mcpServers.db.tools.q.arguments.tenant.vaule"),
    (
        "mcpServers: {a: &a {url: 'https://a.example', login: true, prefix: ''}, b: *a}",
        "mcpServers.b.prefix: 'a' has `login` and this prefix too",
    ),
    (db("login: {clientid: a}"), "mcpServers.db.login.clientid"),
    ("auht: {}\n" + DB, "auht: there is no such key. Did you mean `auth`?"),
    ("audit_log: a.jsonl\n" + DB, "audit_log"),
    ("audit: {path: a, argument: true}\n" + DB, "audit.argument"),
    ("auth: {user: {}}\n" + DB, "auth.user: there is no such key. Did you mean `users`?"),
    (users(f"ann: {{token: {SECRET}, group: [data]}}"), "auth.users.ann.group"),
    (JWT % (", group_claim: g", "") + DB, "auth.jwt.group_claim"),
    ("mcpServers: {crm: {openapi: a.yaml, baseUrl: 'https://a'}}", "Did you mean `base_url`?"),
    ("mcpServers: {crm: {openapi: a.yaml, command: x}}", "mcpServers.crm.command"),
    ("mcpServers: {crm: {openapi: a.yaml, excludeTools: [x]}}", "mcpServers.crm.excludeTools"),
    # A guard that could not hold.
    (db("allow: [data]"), "mcpServers.db.allow: the file has no `auth`"),
    (db("tools: {wipe: {allow: []}}"), "mcpServers.db.tools.wipe.allow: the file has no `auth`"),
    (USERS + db("allow: null"), "mcpServers.db.allow: it has no value"),
    (USERS + db("allow: {data: true}"), "mcpServers.db.allow: it must be a valid list"),
    (USERS + db("allow: [dta]"), "mcpServers.db.allow: `auth.users` has no user or group 'dta'"),
    (JWT % ("", "") + db("allow: [data]"), "give `groups_claim`"),
    (db("tools: {wipe: null}"), "mcpServers.db.tools.wipe: it must be an object"),
    (db("tools: {wipe: {confirm: always}}"), "mcpServers.db.tools.wipe.confirm"),
    (db("stateful: no"), "mcpServers.db.stateful: it must be a valid boolean"),
    ("lock: missing.json\n" + DB, "lock: Cannot read"),
    ("audit: ${EMPTY}\n" + DB, "audit.path: its variable or file is empty"),
    (f"secret_keys: [{SECRET[:9]}]\n" + DB, "secret_keys: Each of secret_keys needs 16 bytes"),
    (db("confirm: true, tools: {'*': {confirm: false}}"), "Keep one of the two"),
    ("limits: {rate_limt: 5}\n" + DB, "limits.rate_limt: there is no such key. Did you mean `rate_limit`?"),
    ("limits: {rate_limit: -5}\n" + DB, "limits.rate_limit must be a positive number"),
    (USERS + f"metrics: {{token: {SECRET}}}\n" + DB, "metrics.token: it is also the token of 'ann'"),
    ("audit: none/audit.jsonl\n" + DB, "audit.jsonl must be a file in a folder that exists"),
    # A guard at the wrong level
    (USERS + "mcpServers: {db: {command: db}, allow: [data]}", "mcpServers.allow: this key is at the wrong level"),
    ("mcpServers: {db: {command: db}, tools: {wipe: {confirm: true}}}", "mcpServers.tools: this key is at the wrong"),
    (USERS + db("env: {A: b, allow: data}"), "mcpServers.db.env.allow: this key is at the wrong level"),
    (USERS + db("tools: {allow: [data]}"), "mcpServers.db.tools.allow: this key is at the wrong level"),
    (db("tools: {wipe: {}, confirm: true}"), "mcpServers.db.tools.confirm: this key is at the wrong level"),
    (db("auth: {users: {}}"), "mcpServers.db.auth.users: this key is at the wrong level"),
    # Users
    ("auth:\n" + DB, "auth: it has no value"),
    ("auth: {}\n" + DB, "auth: nobody could enter"),
    (JWT % ("", ", users: {ann: {subject: 1, id: a}}") + DB, "'ann' has an id, but no token"),
    (users("ann: {token: ''}"), "The token of 'ann' must be"),
    (users("ann: {token: '${EMPTY}'}"), "auth.users.ann.token: its variable or file is empty"),
    (users("ann: {token: '${UNSET}'}"), "auth.users.ann.token: the environment variable UNSET is not set"),
    (users("ann: {token: '${file:none}'}"), "auth.users.ann.token: Cannot read"),
    (users("ann: {token: $ANN_TOKEN}"), "auth.users.ann.token: write a variable as"),
    (users("ann: {token: ${ANN_TOKEN}}"), "a variable needs quotes"),
    (users(f"ann: {{token: {SECRET} x}}"), "The token of 'ann' must be"),
    (users(f"ann: {{token:{SECRET}}}"), "auth.users.ann.token..."),
    (users(f"ann: {SECRET}"), "auth.users.ann: it must be an object"),
    (users(f"ann: {{token: @{SECRET}}}"), "line 1"),
    (users(f"ann: {{token: {SECRET}}}, bob: {{token: ' {SECRET}'}}"), "'ann' and 'bob' have the same token"),
    (users("ann: {groups: [data]}"), "auth.users.ann: without `login` or `jwt`, a user needs a `token`"),
    (users("ann: {token: a, groups: [bob]}, bob: {token: b}"), "'bob' is the name of both a user and a group"),
    (JWT % ("", ", users: {ann: {subject: 1}, '1': {}}") + DB, "auth.users.1: this is the same person as 'ann'"),
    (JWT % ("", ", users: {ann: {subject: 1, token: a}}") + DB, "give only one of"),
    ("auth: {jwt: {issuer: 'https://id.example.com'}}\n" + DB, "auth.jwt: it needs the key `url`"),
    (LOGIN % "provider: google" + DB, "auth.login: say who may enter"),
    (LOGIN % "admit: '*'" + DB, "issuer"),
    (LOGIN % "provider: google, tenant: a, admit: '*'" + DB, "tenant"),
    (LOGIN % "provider: entra, tenant: common, groups_claim: roles, admit: a" + DB, "any tenant's administrators"),
    # A second key would replace the first.
    (USERS + "mcpServers:\n  db: {command: a, allow: [data]}\n  db: {command: a}", "line 4, column 3: the key 'db'"),
    (USERS + db("allow: [data]") + "servers: {db: {command: a}}", "another section has an entry of this name"),
]


@pytest.mark.parametrize(("text", "expected"), MISTAKES, ids=[each[1][:40] for each in MISTAKES])
def test_a_mistake_is_refused_with_its_place_and_with_no_secret(text, expected, write, monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    error = error_of(cli_here("gateway", path := write(text), "--check"))
    assert expected in error and str(path) in error and SECRET[:8] not in error


def test_a_repeated_key_in_json_is_refused_where_it_could_drop_a_guard(read):
    entries = '{"mcpServers": {"db": %s, "db": {"command": "b"}, "//": "a", "//": "b"}}'
    assert read(entries % '{"command": "a"}', "mcp.json").entries["db"].source.target == ["b"]
    with pytest.raises(ConfigError, match=r"mcpServers\.db: this key is there twice"):
        read(entries % '{"command": "a", "tools": {"wipe": {"confirm": true}}}', "mcp.json")


ENTRY = {"command": "db", "autoApprove": [], "alwaysAllow": ["a"], "description": "A", "disabled": False, "trust": True}
HOSTS = {
    "claude_desktop_config.json": {"globalShortcut": "", "newThing": 1, "mcpServers": {"db": ENTRY | {"novel": 1}}},
    ".claude.json": {"numStartups": 3, "lockedAt": 1, "mcpServers": {"db": ENTRY | {"timeout": 600000}}},
    ".cursor/mcp.json": {"mcpServers": {"db": {"url": "https://a.example.com", "auth": {"CLIENT_ID": "a"}}}},
    ".vscode/mcp.json": {"inputs": [], "servers": {"db": ENTRY | {"type": "stdio", "dev": {}, "gallery": True}}},
    ".gemini/settings.json": {"tools": {}, "ui": {}, "mcpServers": {"db": ENTRY | {"timeout": 30000}}},
    ".copilot/mcp-config.json": {"mcpServers": {"db": ENTRY | {"tools": ["*"], "timeout": None, "name": 1}}},
    ".zed/settings.json": {"search": {"regex": True}, "audio": {}, "log": {"a": "b"}, "context_servers": {"db": ENTRY}},
    "opencode.json": {"mode": {}, "mcp": {"db": {"type": "local", "command": ["db"], "timeout": 5000}}},
    "other.json": {"author": "A", "mcpServers": {"db": ENTRY | {"baseUrl": "", "idleTimeout": 1, "auth": "oauth"}}},
    "named.json": {"mcpServers": {"db": ENTRY, "tools": ENTRY, "audit": ENTRY}},
    "snippet.json": {"db": ENTRY, "search": ENTRY, "auth": ENTRY},
    "config.toml": '[mcp_servers.db]\ncommand = "db"\n[mcp_servers.db.tools.a]\napproval_mode = "auto"\nenabled = true',
}


@pytest.mark.parametrize("name", HOSTS)
def test_a_plain_hosts_file_keeps_its_meaning(name, read):
    config = read(HOSTS[name], name)
    entry = config.entries["db"]
    assert (config.problems, config.settings, entry.allow, entry.tools) == ({}, models.Settings(), None, {})
    assert entry.source.options.keys() <= {"name", "tool_filter", "env", "cwd", "share_roots", "headers"}
    assert entry.source.options["name"] == "db"


def test_a_hosts_keys_may_stand_beside_ours(read):
    rules = {"a": {"approval_mode": "auto", "confirm": True}, "b": False}
    document = {
        "$schema": "a",
        "inputs": [],
        "auth": {"//": "a", "users": {"ann": {"token": "a"}}},
        "mcpServers": {"db": ENTRY | {"allow": "ann", "x-owner": "A", "excludeTools": ["c"], "tools": rules}},
    }
    entry = read(document).entries["db"]
    assert (entry.allow, [*entry.tools]) == (("ann",), ["a"])
    assert list(map(entry.source.options["tool_filter"], "abc")) == [True, False, False]


def test_each_option_of_a_provider_is_a_key_or_needs_python():
    needs_python = {"principal", "stderr", "tool_filter", "app", "app_lifespan", "select", "name", "gateway_url"}
    for provider, model in [
        (Proxy, models.ServerEntry),
        (OpenAPI, models.OpenAPIEntry),
        (Skills, models.SkillsEntry),
        (UpstreamLogin, models.UpstreamLogin),
    ]:
        options = {
            name for name, each in inspect.signature(provider).parameters.items() if each.kind == each.KEYWORD_ONLY
        }
        assert options - model.model_fields.keys() <= needs_python | {"inherit_env", "_machine_key", "_gateway"}


def test_an_entry_wins_over_the_flags_and_roots_are_shared_only_with_one_user(read):
    text = "mcpServers: {a: {command: a, timeout: 1.5, stateful: true, share_roots: true}, b: {command: b}}"
    for auth in ("", USERS):
        entries = read(auth + text, defaults={"timeout": 9, "stateful": False}).entries.values()
        chosen = [[each.source.options[key] for key in ("timeout", "stateful", "share_roots")] for each in entries]
        assert chosen == [[1.5, True, True], [9, False, not auth]]


def test_paths_are_relative_to_the_file_and_each_file_that_was_read_is_named(read, write, tmp_path):
    folder = tmp_path / "etc"
    files = [write(SECRET + "\n", "etc/ann"), write("A=b", "etc/.env"), write(CRM.read_text(), "etc/crm.yaml")]
    files.append(write(Contract(definitions={kind: {} for kind in KINDS}).to_bytes().decode(), "etc/lock.json"))
    text = """
        auth: {users: {ann: {token: "${file:ann}"}}}
        audit: audit.jsonl
        lock: lock.json
        mcpServers:
          a: {command: a, args: [1.10], envFile: .env, env: {KEY: "${file:ann}"}}
          b: {command: b, cwd: work}
          c: {openapi: crm.yaml, allow_refs: [../shared, "https://example.com/"]}
          d: {skills: .}
    """
    config = read(text, "etc/gateway.yaml")
    a, b, c, d = (each.source for each in config.entries.values())
    assert config.settings.auth.users["ann"].token == a.options["env"]["KEY"] == SECRET
    assert (a.target, a.options["cwd"], b.options["cwd"]) == (["a", "1.10"], str(folder), str(folder / "work"))
    assert (c.target, d.target) == (str(folder / "crm.yaml"), str(folder))
    assert c.options["allow_refs"] == [str(tmp_path / "shared"), "https://example.com/"]
    assert config.settings.audit.path == str(folder / "audit.jsonl")
    assert set(config.files) == {config.path, *files}
    assert SECRET not in repr(config) and pickle.loads(pickle.dumps(config)) == config


def test_a_change_of_rules_leaves_the_source_equal_and_one_of_a_document_does_not(read, write):
    text = USERS + "mcpServers: {db: {command: db, excludeTools: [a], %s}, crm: {openapi: crm.yaml}}"
    write(CRM.read_text(), "crm.yaml")
    before = read(text % "allow: [data]")
    assert read(text % "allow: data") == before
    write(CRM.read_text() + "# changed", "crm.yaml")
    after = read(text % "tools: {b: {enabled: false}}, confirm: true")
    assert after.entries["db"] != before.entries["db"] and after.entries["db"].source == before.entries["db"].source
    assert after.entries["crm"].source != before.entries["crm"].source


def test_an_anchor_may_be_merged_and_overridden(read):
    text = USERS + "x-base: &base {command: a, allow: [data]}\nmcpServers: {a: &a {<<: *base, command: b}, b: {<<: *a}}"
    assert [(each.source.target, each.allow) for each in read(text).entries.values()] == [(["b"], ("data",))] * 2


def test_a_command_that_inherits_gets_no_secret_of_the_gateways_or_of_another_entry(read, monkeypatch):
    variables = {"ANN": SECRET, "COPY": f"Bearer {SECRET}", "CRM": "c", "OWN": "o", "DUPLEX_MCP_TOKEN": "t"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = """
        auth: {users: {ann: {token: "${ANN}"}}}
        mcpServers:
          shell: {command: sh, args: ["${OWN}"]}
          crm: {url: "https://a.example.com", auth: "${CRM}", headers: {A: "${OWN}${PATH}"}, allow: [ann]}
    """
    env = read(text, defaults={"inherit_env": True}).entries["shell"].source.options["env"]
    assert {name for name in os.environ if env.get(name) == ""} == variables.keys() - {"OWN"}


def test_an_entry_that_cannot_be_started_is_left_out_and_fails_the_check_and_the_lock(write, tmp_path):
    entries = {
        "unset": {"command": "a", "tools": {"q": {"arguments": {"key": {"value": "${UNSET}"}}}}},
        "absent": {"openapi": "absent.yaml"},
        "no_folder": {"skills": "absent"},
        "wrong_kind": {"command": "a", "login": True},
        "no_certificate": {"url": "https://a.example.com", "ssl": "absent.pem"},
        "bad_url": {"url": f"https://ann:{SECRET}/@a.example.com"},
        "bad_base_url": {"openapi": str(CRM), "base_url": f"ftp://ann:{SECRET}@a.example.com"},
        "plain_login": {"url": f"http://a.example.com/{SECRET}/mcp", "login": True},
        "no_scheme": {"openapi": str(CRM), "base_url": f"a.example.com/{SECRET}"},
        "no_document": {"openapi": "gateway.json"},
    }
    done = cli_here("gateway", path := write({"mcpServers": entries}), "--check")
    assert (done.returncode, [line.split("'")[1] for line in done.stderr.splitlines()]) == (1, [*entries])
    assert SECRET not in done.stderr
    assert "tools.q.arguments.key.value: the environment variable UNSET" in error_of(cli_here("lock", path))


def test_check_reports_a_rule_that_matches_nothing_in_a_document(write, caplog):
    done = cli_here(
        "gateway",
        write(
            {
                "mcpServers": {
                    "crm": {"openapi": str(CRM), "base_url": "https://a.example.com", "tools": {"dlete_*": {}}}
                }
            }
        ),
        "--check",
    )
    assert done.returncode == 0 and "'dlete_*' matches no tool" in caplog.text


@pytest.mark.parametrize("rule", [{"allow": []}, {"confirm": True}, {"enabled": False}, {"description": "a"}])
def test_check_fails_if_a_guard_names_no_tool_of_its_server(write, caplog, rule):
    entry = {"command": BARE, "tools": {"crsh": rule, "pid": rule, "drop_*": rule}}
    done = cli_here(
        "gateway", write({"auth": {"users": {"ann": {"token": SECRET}}}, "mcpServers": {"db": entry}}), "--check"
    )
    assert "'crsh' matches no tool" in caplog.text and "'drop_*' matches no tool" in caplog.text
    problems = [] if "description" in rule else ["Server 'db' has no tool 'crsh'"]
    assert (done.returncode, [line.split(",")[0] for line in done.stderr.splitlines()]) == (len(problems), problems)


def test_check_finds_two_documents_with_the_same_names(write):
    entry = {"openapi": str(CRM), "base_url": "https://a.example.com", "prefix": ""}
    done = cli_here("gateway", write({"mcpServers": {"a": entry, "b": entry}}), "--check")
    assert done.returncode == 1 and "have the tool 'get_customer'" in done.stderr


def test_check_prints_who_may_use_what(write):
    members = f", users: {{ann: {{email: a@example.com, groups: [data]}}, ci: {{token: {SECRET}}}}}"
    text = (
        JWT % (", groups_claim: roles, admit: [staff]", members)
        + f"""
mcpServers:
  db:
    command: no-such-db
    args: [{SECRET}]
    allow: [data, ci]
    tools:
      wipe: {{allow: [admins, ann], confirm: true}}
      query: {{name: ask, arguments: {{key: {{value: {SECRET}}}}}}}
      drop_*: {{enabled: false}}
  wiki: {{url: "https://example.com/{SECRET}", login: true}}
  closed: {{command: a, allow: []}}
  old: {{command: a, disabled: yes}}
"""
    )
    done = cli_here("gateway", write(text), "--check")
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        done.stdout
        == inspect.cleandoc("""
        Who may enter:
          ann     by JWT, in data
          ci      by token; id 'e2ea614686fb4c265ae21cf93990e2d3'
          others  by JWT, if their claim `roles` has staff

        Who may use what:
          db        ann, ci, whoever is in data
            wipe    ann, whoever is in data, and also in admins; confirmed
            query   named ask; with key fixed
            drop_*  nobody: it is turned off
          wiki      everyone who may enter; each signs in there
          closed    nobody
          old       nobody: it is turned off

        The rules of db were not checked, since the tools there could not be listed.
        gateway.yaml is valid.
    """)
        + "\n"
    )


@pytest.mark.parametrize("flag", ["--no-auth", "--stdio"])
def test_no_flag_takes_the_place_of_the_files_auth(flag, write):
    assert f"with {flag} no caller signs in" in error_of(cli_here("gateway", write(USERS + DB), flag, "--check"))


def test_the_published_schema_is_current():
    assert json.loads(cli_here("gateway", "--schema").stdout) == SCHEMA, (
        "Run: duplex-mcp gateway --schema > docs/gateway.schema.json"
    )


def test_the_schema_accepts_hosts_keys_and_refuses_misspelt_ones():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    is_valid = jsonschema.Draft202012Validator(SCHEMA).is_valid
    tools = {"a": False, "b": {"confirm": True, "arguments": {"c": {"value": None}}}}
    for keys in ({"timeout": 30000}, {"tools": ["*"]}, {"tools": tools}, {"auth": {}}, {"login": True, "allow": "a"}):
        assert is_valid({"inputs": [], "audit": "a", "search": True, "mcpServers": {"db": ENTRY | keys}}), keys
    for keys in ({"alow": []}, {"allow": None}, {"tools": {"a": {"confrim": True}}}):
        assert not is_valid({"mcpServers": {"db": ENTRY | keys}}), keys
