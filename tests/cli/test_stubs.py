import ast
import importlib
import json
import re
import shlex
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter

from duplex_mcp import Client, MCPError, Server, ToolError
from duplex_mcp.stubs.generator import write_module
from duplex_mcp_types import CallToolResult, Tool
from tests.cli.running import cli, cli_here, error_of
from tests.support import needs
from tests.support.type_checkers import COMMANDS, type_check

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CODE = '"""\nraise SystemExit\n# mypy: ignore-errors\n\\N{x} \\\r\x00\u2028 """"'
NAMES = ["class", "class_", "a-b", "a_b", "a.b", "list", "str", "self", "größe", "搜索", "ﬁle", "file", "1st", "🙂", ""]
NAMES += ["__init__", "_call", "Node", "OMITTED", "timeout", CODE]


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def array(items):
    return {"type": "array", "items": items}


def tool(name, input=None, output=None, **more):
    schemas = {"inputSchema": input or fields(), **({"outputSchema": output} if output else {})}
    return Tool.from_wire({"name": name, **schemas, **more})


AWKWARD = {"type": "object", "properties": {name: STRING | {"description": CODE} for name in NAMES}}
DEFS = {
    "Node": fields(value=INTEGER, next={"anyOf": [ref("Node"), {"type": "null"}]}),
    "Json": {"anyOf": [STRING, array(ref("Json")), {"type": "object", "additionalProperties": ref("Json")}]},
    "Ouroboros": ref("Ouroboros"),
    "A": {"anyOf": [array(ref("B")), ref("B")]},
    "B": {"anyOf": [ref("A"), array(ref("B")), INTEGER]},
}
SHAPES = fields(
    node=ref("Node"),
    json=ref("Json"),
    loops=array({"anyOf": [ref("A"), fields(tail=ref("Ouroboros"))]}),
    choice={"enum": [CODE, 1, True, 0.5, None]},
    both={"allOf": [ref("Node"), fields(label=STRING)]},
    free={"type": "object"},
    odd={"type": "object", "properties": {name: STRING for name in NAMES if name}},
) | {"$defs": DEFS}
TOOLS = [
    *(tool(name, description=CODE) for name in NAMES),
    tool("awkward", AWKWARD),
    tool("shapes", SHAPES, SHAPES),
    tool("open", fields(others=STRING) | {"additionalProperties": INTEGER}),
    tool("count", None, fields(result=array(INTEGER))),
    tool("bare", None, array(INTEGER)),
]

USE = """
from typing import assert_type

from awkward import AwkwardClient
from everything import EverythingClient
from filesystem import SecureFilesystemServerClient


async def use(a: AwkwardClient, e: EverythingClient, f: SecureFilesystemServerClient) -> None:
    assert_type(await a.count(), list[int])
    assert_type((await e.get_structured_content(location="Chicago"))["humidity"], float)
    await f.edit_file(path="p", edits=[{"oldText": "a", "newText": "b"}])
    await a.open(others="x", more=1)
    await a.open(others="x", more="1")  # wrong
    await e.get_sum(a=1, b="2")  # wrong
    await e.get_sum(a=1)  # wrong
    await e.echo(message="m", loud=True)  # wrong
    await e.get_structured_content(location="Paris")  # wrong
    await f.edit_file(path="p", edits=[{"oldText": "a"}])  # wrong
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    (folder / "awkward.py").write_text(write_module("awkward", TOOLS).source, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="module")
def peers(folder):
    packages = needs.NODE_PEERS / "node_modules/@modelcontextprotocol"
    commands = {
        name: [needs.node(), str(packages / f"server-{name}/dist/index.js"), argument]
        for name, argument in (("everything", "stdio"), ("filesystem", str(folder)))
    }
    for name, command in commands.items():
        done = cli("stubs", shlex.join(command), "-o", folder / f"{name}.py")
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    importlib.invalidate_caches()
    return commands


class Recorder:
    """In place of a Client, for tools that no server would accept."""

    def __init__(self, structured=None):
        self.calls, self.structured = [], structured

    async def call_tool(self, name, arguments, **options):
        self.calls.append((name, arguments))
        return CallToolResult(content=[], structured_content=self.structured)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", COMMANDS)
def test_stubs_type_check_and_wrong_arguments_do_not(folder, peers, checker):
    (folder / "use.py").write_text(USE)
    done = type_check(checker, ".", cwd=folder)
    errors = set(re.findall(r"(\w+\.py):(\d+).* error", done.stdout))
    wrong = {("use.py", str(number)) for number, line in enumerate(USE.split("\n"), 1) if line.endswith("# wrong")}
    assert errors == wrong, done.stdout + done.stderr


async def test_stubs_run_against_the_reference_servers(folder, peers):
    async with Client(peers["everything"]) as client:
        everything = importlib.import_module("everything").EverythingClient(client)
        assert "5" in (await everything.get_sum(a=2, b=3)).content[0].text
        assert (await everything.get_structured_content(location="Chicago"))["humidity"] > 0
    async with Client(peers["filesystem"]) as client:
        files = importlib.import_module("filesystem").SecureFilesystemServerClient(client)
        await files.write_file(path=str(folder / "note.txt"), content="one\ntwo")
        assert await files.read_text_file(path=str(folder / "note.txt"), head=1) == {"content": "one"}
        with pytest.raises(ToolError, match="ENOENT"):
            await files.read_text_file(path=str(folder / "absent.txt"))


async def test_every_awkward_name_reaches_the_wire_unchanged(folder):
    stub, recorder = importlib.import_module("awkward").AwkwardClient, Recorder()
    plain = [name for name, method in vars(stub).items() if "SystemExit" in (method.__doc__ or "")]
    for name in set(plain) - {"awkward", "shapes"}:
        await getattr(stub(recorder), name)()
    assert sorted(name for name, _ in recorder.calls) == sorted(NAMES)

    await stub(recorder).a_b()
    await stub(recorder).awkward(class_="exact", größe=None)
    await stub(recorder).open(others="x", self=1)
    assert recorder.calls[-3:] == [
        ("a_b", {}),
        ("awkward", {"class_": "exact", "größe": None}),
        ("open", {"others": "x", "self": 1}),
    ]
    await stub(recorder).awkward(**dict.fromkeys(stub.awkward.__kwdefaults__, "x"))
    assert recorder.calls[-1][1] == dict.fromkeys(NAMES, "x")


async def test_results_are_checked_and_unwrapped(folder):
    stub = importlib.import_module("awkward").AwkwardClient
    assert await stub(Recorder({"result": [1]})).count() == await stub(Recorder([1])).bare() == [1]
    node = {"value": 1, "next": {"value": 2, "next": None}}
    value = {"node": node, "json": [{"a": ["b"]}], "loops": [[1]], "choice": CODE, "both": node | {"label": "l"}}
    value |= {"free": {"a": 1}, "odd": {"a-b": "c"}}
    assert await stub(Recorder(value | {"new": 1})).shapes(**value) == value | {"new": 1}
    with pytest.raises(MCPError, match=r"node\.next"):
        await stub(Recorder(value | {"node": {"value": 1, "next": 2}})).shapes(**value)


class Tree(BaseModel):
    branches: list["Tree"]


async def test_our_own_server(folder):
    server = Server("grove")

    @server.tool
    def double(tree: Tree, times: int = 2) -> list[Tree]:
        return [tree] * times

    async with Client(server) as client:
        (folder / "grove.py").write_text(write_module("grove", (await client.list_tools()).tools).source)
        importlib.invalidate_caches()
        tree = {"branches": [{"branches": []}]}
        assert await importlib.import_module("grove").GroveClient(client).double(tree=tree) == [tree, tree]


def test_the_order_of_tools_and_keys_changes_nothing():
    sorted_keys = [Tool.from_wire(json.loads(json.dumps(each.to_wire(), sort_keys=True))) for each in TOOLS]
    assert write_module("s", reversed(sorted_keys)).source == write_module("s", TOOLS).source


def test_what_cannot_be_followed_is_loose_with_a_warning():
    deep = INTEGER
    for _ in range(100):
        deep = array(deep)
    with socket.create_server(("127.0.0.1", 0)) as host:
        remote = {"$ref": f"http://127.0.0.1:{host.getsockname()[1]}/schema.json"}
        for schema, problem in [
            (remote, "is remote"),
            (ref("absent"), "leads nowhere"),
            (deep, "deep"),
            ({"enum": list(range(2000))}, "an enum"),
            (fields(**{f"key{number}": INTEGER for number in range(11_000)}), "parts"),
        ]:
            module = write_module("s", [tool("t", fields(kept=INTEGER, loose=schema))])
            [warning] = module.warnings
            assert problem in warning
            assert "kept: int" in module.source
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


KEYWORDS = ["type", "properties", "required", "items", "prefixItems", "anyOf", "allOf", "enum", "const", "$ref"]
KEYWORDS += ["additionalProperties", "title", "description", "default", "nullable"]
TEXTS = st.sampled_from([*NAMES, "object", "array", "null", "#", "#/properties/a", "#/properties/a/items"]) | st.text()
SCHEMAS = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS) | TEXTS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(TEXTS, TEXTS, SCHEMAS)
def test_any_name_text_and_schema_make_a_module_that_only_defines(name, text, schema):
    root = {"type": "object", "properties": {"a": schema if isinstance(schema, dict) else {}, name: {"title": text}}}
    source = write_module(text, [tool(name, root, root, description=text)]).source
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(source)))
    namespace = {"__name__": "generated"}
    exec(source, namespace)
    for shape in filter(lambda value: hasattr(value, "__required_keys__"), list(namespace.values())):
        TypeAdapter(shape)


def test_check_notices_drift_but_not_formatting(tmp_path):
    app, output = tmp_path / "app.py", tmp_path / "new" / "client.py"
    app.write_text("from duplex_mcp import Server\ns = Server('s')\n@s.tool\ndef add(a: int, b: int = 1) -> int: ...")
    assert "Cannot read" in error_of(cli_here("stubs", app, "-o", output, "--check"))
    assert "was not written by this command" in error_of(cli_here("stubs", app, "-o", app))
    assert cli_here("stubs", app, "-o", output).returncode == 0
    assert cli_here("stubs", app).stdout == output.read_text()
    subprocess.run([sys.executable, "-m", "ruff", "format", "--line-length", "40", output], check=True)
    assert cli_here("stubs", app, "-o", output, "--check").returncode == 0

    app.write_text(app.read_text().replace("a: int", "a: float"))
    before, done = output.read_text(), cli_here("stubs", app, "-o", output, "--check")
    assert (done.returncode, output.read_text()) == (1, before)
    assert re.search(r"^\+.*a: float", done.stderr, re.MULTILINE)
