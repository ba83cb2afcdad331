"""`duplex-mcp generate`: from a user's schema to a package that works on both sides."""

import asyncio
import importlib
import json
import shutil
import subprocess
import sys
from decimal import Decimal

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ValidationError

from duplex_mcp import Client, Context, MCPError, MissingCapabilityError, Server
from duplex_mcp.cli import main
from duplex_mcp_types import ElicitResult, NumberSchema
from duplex_mcp_types.json_data import parse_float
from tests.support.needs import ROOT, upstream_schemas
from tests.support.type_checkers import COMMANDS, type_check

TEXT = {"type": "string"}
AWKWARD = '"""\\\n\nimport os; {{ 7 * 7 }} # imports \x00\r\u2028\u202e\ud800 \\N{x} \'\'\'"'
ODD_TEXT = AWKWARD.replace("\ud800", "")
ODD_KEYS = ["class", "str", "list", "toWire", "model_config", "fooBar", "foo_bar", "+1", "-1", "", "größe", "timeout"]
ODD_KEYS += ["self", "params", "meta", "__class__", ODD_TEXT]


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def model(*required, **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def message(method, params=None, **more):
    return model(method={"const": method}, **({"params": params} if params else {})) | more


# A field as two parts of an `allOf` define it.
NARROWED = {
    "described": (ref("Field"), {"description": "Only words."}),
    "fewer": (ref("Field"), TEXT),
    "count": ({"type": "integer", "minimum": 0, "maximum": 10}, {"type": "number", "minimum": 2, "maximum": 100}),
    "kind": ({"enum": ["a", "b"]}, {"enum": ["b", "c"]}),
    "address": (model("city", city=TEXT), model("zip", zip=TEXT)),
    "tree": (ref("Tree"), model(size={"maximum": 10})),
    "pet": ({"oneOf": [ref("Cat"), ref("Dog")]}, ref("Cat")),
    "cat": ({"type": "object"}, ref("Cat")),
    "note": ({"anyOf": [TEXT, {"type": "null"}]}, TEXT),
    "tags": ({"type": "array", "items": TEXT}, {"items": {"maxLength": 1}}),
}
EVERYTHING = {
    "Tree": model("size", size={"type": "integer"}, subTrees={"type": "array", "items": ref("Tree")}),
    "Json": {"anyOf": [TEXT, {"type": "array", "items": ref("Json")}], "description": AWKWARD},
    "Field": {"enum": [ODD_TEXT, "b", 3, None]},
    "Cat": model("kind", kind={"const": "cat"}),
    "Dog": {"allOf": [model("kind", kind={"const": "dog"}), model("tailCm", tailCm={"type": "number"})]},
    "Values": model(
        tree=ref("Tree"),
        nested=ref("Json"),
        choice=ref("Field"),
        pet={"oneOf": [ref("Cat"), ref("Dog")]},
        note={"type": ["string", "null"], "description": AWKWARD},
        count={"type": "integer", "minimum": 0.5, "maximum": 2**63 - 1, "default": 1},
        price={"type": "number", "exclusiveMinimum": 0},
        flag={"type": "boolean"},
        only={"const": "x"},
        tags={"type": "array", "items": TEXT | {"pattern": '^[a-z"\\\\]+$'}, "uniqueItems": True, "maxItems": 2},
        scores={"type": "object", "additionalProperties": {"type": "integer", "minimum": 0}},
        closed=model(a=TEXT) | {"additionalProperties": False},
        block={"$ref": "mcp#/$defs/ContentBlock"},
        anything={},
    ),
    "Odd": {"properties": dict.fromkeys(ODD_KEYS, TEXT), "description": AWKWARD},
    "Base": model(**{key: first for key, (first, _) in NARROWED.items()}, next=ref("Base")),
    "Derived": {
        "allOf": [ref("Base"), model(**{key: second for key, (_, second) in NARROWED.items()}, next=ref("Derived"))]
    },
    "Limited": model(
        code=TEXT | {"enum": ["a", "long", "B", None], "maxLength": 2, "pattern": "^[a-z]"},
        name=TEXT | {"minLength": 1, "default": ""},
        size={"type": "integer", "minimum": 1, "default": 0},
    ),
    "EchoRequest": message("all/echo", ref("Values"), description=AWKWARD, **{"x-result": "#/$defs/Values"}),
    "ListRequest": message('all/"list"', ref("Odd"), **{"x-result": "#/$defs/Odd"}),
    "AskRequest": message("all/ask", **{"x-sender": "server"}),
    "AskResult": model("yes", yes={"type": "boolean"}) | {"additionalProperties": False},
    "NudgeRequest": message("all/nudge"),
    "NudgeResult": {"type": "object"},
    "TickNotification": message("all/tick", model("n", n={"type": "integer"}), **{"x-sender": "both"}),
}


def generate(schema, output, *options, identifier="com.example/all"):
    return CliRunner().invoke(main, ["generate", str(schema), "--identifier", identifier, "-o", str(output), *options])


def generate_from(definitions, folder, *options):
    (folder / "schema.json").write_text(json.dumps({"$defs": definitions}))
    return generate(folder / "schema.json", folder / "shapes", *options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    result = generate_from(EVERYTHING, folder)
    assert result.exit_code == 0, (result.output, result.exception)
    return folder


@pytest.fixture(scope="module")
def package(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("shapes")


@pytest.fixture
def server(package):
    class Everything(package.AllExtension):
        ticks = asyncio.Queue()

        async def echo(self, ctx, params):
            return params.model_copy(update={"meta": None})

        async def list_(self, ctx, params):
            return params.to_wire()

        async def nudge(self, ctx, params):
            await package.AllSession(ctx).tick(7)
            return package.NudgeResult()

        async def tick(self, ctx, params):
            self.ticks.put_nowait(params.n)

    server = Server("all", extensions=[Everything()])
    server.ticks = Everything.ticks

    @server.tool
    async def ask(ctx: Context) -> str:
        try:
            return str((await package.AllSession(ctx).ask()).yes)
        except MissingCapabilityError as error:
            return error.message

    return server


SESSION, STATELESS = "2025-03-26", "2026-07-28"
both_eras = pytest.mark.parametrize("revision", [SESSION, STATELESS])


@both_eras
async def test_values_arrive_as_they_were_sent(package, server, revision):
    sent = {
        "tree": {"size": 1, "subTrees": [{"size": 2, "subTrees": []}]},
        "nested": [["a"], "b"],
        "choice": ODD_TEXT,
        "pet": {"kind": "dog", "tailCm": 50},
        "note": None,
        "count": 2**63 - 1,
        "price": parse_float("0.12345678901234567890123"),
        "tags": ['a"\\', "b"],
        "block": {"type": "text", "text": "hi"},
        "anything": None,
    }
    async with Client(server, revision=revision) as client:
        got = await client.request_raw("all/echo", sent)
        assert got.pop("resultType", None) == ("complete" if revision == STATELESS else None)
        got.pop("_meta", None)
        assert got == sent
        assert got["price"].text == "0.12345678901234567890123"

        typed = await package.AllClient(client).echo(tree=package.Tree(size=1, sub_trees=[]), note=None)
        assert (typed.tree.sub_trees, typed.count, typed.only) == ([], 1, None)
        assert "note" in typed.model_fields_set
        assert "note" not in (await package.AllClient(client).echo()).model_fields_set

        odd = {key: str(index) for index, key in enumerate(ODD_KEYS)}
        assert odd.items() <= (await client.request_raw('all/"list"', odd)).items()
        typed = await package.AllClient(client).list_(class_="a", foo_bar="b", foo_bar_="c", timeout_="d")
        assert {"class": "a", "foo_bar": "b", "fooBar": "c", "timeout": "d"}.items() <= typed.to_wire().items()


@pytest.mark.parametrize(
    "values",
    [
        *({"count": count} for count in (0, "5", True, 1.5, 2**63)),
        *({"price": price} for price in (0, "5", True)),
        *({"tags": tags} for tags in (["a", "a"], ["A"], ["a", "b", "c"])),
        {"flag": 1},
        {"choice": "c"},
        {"pet": {"kind": "dog"}},
        {"pet": {}},
        {"scores": {"a": -1}},
        {"closed": {"b": "x"}},
        {"tree": {"size": 1, "subTrees": [{}]}},
    ],
    ids=str,
)
def test_a_model_refuses_what_its_schema_does(package, values):
    with pytest.raises(ValidationError):
        package.Values.from_wire(values)


def test_descriptions_stay_text(package):
    assert package.Odd.__doc__.split() == AWKWARD.replace("\ud800", "\\ud800").split()


@both_eras
async def test_each_era_carries_what_it_can(package, server, revision):
    heard = []
    callbacks = package.AllCallbacks(on_ask=lambda _: package.AskResult(yes=True), on_tick=heard.append)
    async with Client(server, revision=revision, extensions=[callbacks]) as client:
        await package.AllClient(client).nudge()
        answer = (await client.call_tool("ask")).content[0].text
        assert [each.n for each in heard] == [7]
        if revision == SESSION:
            assert answer == "True"
            await package.AllClient(client).tick(3)
            assert await server.ticks.get() == 3
        else:
            assert "a server cannot send all/ask" in answer
            with pytest.raises(MissingCapabilityError, match="a client cannot send all/tick"):
                await package.AllClient(client).tick(3)
        with pytest.raises(MCPError, match="count"):
            await package.AllClient(client).echo(count=0)


@both_eras
async def test_a_peer_without_the_extension_fails_fast(package, server, revision):
    seen = []
    async with Client(Server("bare"), revision=revision, on_message=seen.append) as client:
        with pytest.raises(MissingCapabilityError, match=r"extensions\.com\.example/all"):
            await package.AllClient(client).echo()
    assert "all/echo" not in [each.data.get("method") for each in seen]
    async with Client(server, revision=revision) as client:
        assert "needs the capability extensions.com.example/all" in (await client.call_tool("ask")).content[0].text


async def test_the_rule_of_an_included_server_guards_its_extension(package, server):
    outer = Server("outer")
    outer.include(server, visible=lambda *_: False)
    async with Client(outer) as client:
        with pytest.raises(MCPError, match="Method not found"):
            await package.AllClient(client).echo()


@pytest.mark.parametrize("checker", COMMANDS)
@pytest.mark.timeout(400)
def test_the_package_and_the_example_pass_a_type_checker(folder, checker):
    shutil.copytree(ROOT / "examples/printer", folder / "printer", dirs_exist_ok=True)
    shutil.copy(ROOT / "examples/printing.py", folder)
    run = type_check(checker, "shapes", "printer", "printing.py", cwd=folder)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_example_is_current_and_runs():
    examples = ROOT / "examples"
    checked = generate(
        examples / "printer.schema.json", examples / "printer", "--check", identifier="com.example/printer"
    )
    assert checked.exit_code == 0, checked.output
    printed = subprocess.check_output([sys.executable, examples / "printing.py"], text=True)
    assert printed == "Printing from the upper tray\nOnly 3 sheets are left\nUsed 2 sheets\n"


def test_check_finds_a_stale_package_and_a_users_file_is_kept(tmp_path):
    schema = {"ARequest": message("a/a"), "AResult": model(a=TEXT)}
    assert generate_from(schema, tmp_path, "--check").exit_code == 1
    assert not (tmp_path / "shapes").exists()
    assert generate_from(schema, tmp_path).exit_code == 0
    schema["AResult"] = model(b=TEXT)
    stale = generate_from(schema, tmp_path, "--check")
    assert (stale.exit_code, "out of date in models.py:" in stale.output) == (1, True)
    (tmp_path / "shapes/server.py").write_text("mine = 1")
    assert "server.py was not written by this command" in generate_from(schema, tmp_path).output
    assert (tmp_path / "shapes/server.py").read_text() == "mine = 1"


@pytest.mark.parametrize(
    ("change", "pointer"),
    [
        ({"AResult": model(**{"a/b": ref("Missing")})}, "#/$defs/AResult/properties/a~1b/$ref"),
        ({"AResult": model(a={"$ref": "other.json#/A"})}, "#/$defs/AResult/properties/a/$ref"),
        ({"AResult": model(a={"type": "text"})}, "#/$defs/AResult/properties/a/type"),
        ({"AResult": model(a=TEXT | {"pattern": "("})}, "#/$defs/AResult/properties/a/pattern"),
        ({"AResult": model(a={"type": "integer", "minimum": "1"})}, "#/$defs/AResult/properties/a/minimum"),
        ({"AResult": model(a={"enum": [1.5]})}, "#/$defs/AResult/properties/a/enum"),
        ({"AResult": {"properties": []}}, "#/$defs/AResult/properties"),
        ({"AResult": model(a=TEXT) | {"if": {}}}, "#/$defs/AResult/if"),
        ({"AResult": TEXT}, "#/$defs/AResult"),
        ({"AResult": ref("AResult")}, "#/$defs/AResult"),
        ({"BRequest": message("a/b")}, "#/$defs/BRequest"),
        ({"BNotification": message("a/a")}, "#/$defs/BNotification/properties/method"),
        ({"ARequest": message("tools/call")}, "#/$defs/ARequest/properties/method"),
        ({"ARequest": message("a/a", TEXT)}, "#/$defs/ARequest/properties/params"),
        ({"ARequest": message("a/a", **{"x-sender": "host"})}, "#/$defs/ARequest/x-sender"),
        ({"ARequest": model(method=TEXT, params={})}, "#/$defs/ARequest/properties/method"),
        ({"ARequest": TEXT}, "#/$defs"),
    ],
)
def test_a_schema_that_cannot_be_used_names_the_place(tmp_path, change, pointer):
    result = generate_from({"ARequest": message("a/a"), "AResult": model(a=TEXT)} | change, tmp_path)
    assert result.exit_code == 1
    assert f": {pointer}: " in result.output
    assert not (tmp_path / "shapes").exists()


def test_the_published_schema_of_tasks_makes_a_package(tmp_path, monkeypatch):
    schema = upstream_schemas() / "ext-tasks/schema.json"
    result = generate(schema, tmp_path / "own_tasks", identifier="io.modelcontextprotocol/tasks")
    assert result.exit_code == 0, (result.output, result.exception)
    monkeypatch.syspath_prepend(tmp_path)
    tasks = importlib.import_module("own_tasks")
    assert tasks.TasksExtension.__abstractmethods__ == {"get_task", "update_task", "cancel_task"}
    assert tasks.GetTaskRequestParams(task_id="a").to_wire() == {"taskId": "a"}


def test_a_decimal_in_a_model_keeps_its_digits():
    digits = "12345678901234567.890123"
    content = ElicitResult(action="accept", content={"a": Decimal(digits), "b": Decimal(1), "c": True}).to_wire()[
        "content"
    ]
    assert (content["a"].text, repr(content["b"]), content["c"]) == (digits, "1", True)
    assert NumberSchema(type="number", maximum=Decimal(digits)).to_wire()["maximum"].text == digits


async def test_a_decimal_in_an_answer_reaches_the_tool():
    class Payment(BaseModel):
        amount: Decimal

    server, digits = Server("bank"), "12345678901234567.890123"

    @server.tool
    async def pay(ctx: Context) -> str:
        return str((await ctx.elicit("How much?", Payment)).content.amount)

    async with Client(
        server, on_elicit=lambda _: ElicitResult(action="accept", content={"amount": Decimal(digits)})
    ) as client:
        assert (await client.call_tool("pay")).content[0].text == digits


@pytest.mark.parametrize(("name", "key"), [*(("Derived", key) for key in NARROWED), ("Limited", "code")])
def test_a_field_keeps_every_limit_that_the_schema_gives_it(package, name, key):
    validator = Draft202012Validator({"$defs": EVERYTHING} | ref(name))
    values = [1, 3, 2.5, 50, "a", "b", "c", "B", "long", ["a"], ["long"], [1], {"size": 3}, {"size": 50}, {}]
    values += [{"kind": "cat"}, {"kind": "dog", "tailCm": 1}, {"zip": "1"}, {"city": "A"}, {"city": "A", "zip": "1"}]

    def is_taken(value):
        try:
            getattr(package, name).from_wire({key: value})
        except ValidationError:
            return False
        return True

    assert [*filter(is_taken, values)] == [each for each in values if validator.is_valid({key: each})] != []


def test_a_narrowed_field_keeps_its_named_type(package):
    derived = package.Derived.from_wire({"next": {}, "pet": {"kind": "cat"}, "cat": {"kind": "cat"}})
    assert (type(derived.next), type(derived.pet), type(derived.cat)) == (package.Derived, package.Cat, package.Cat)


def test_a_default_that_its_field_refuses_is_not_sent(package):
    assert package.Limited().to_wire() == {}


def test_two_patterns_for_one_field_are_an_error(tmp_path):
    parts = [model(code=TEXT | {"pattern": pattern}) for pattern in ("^a", "b$")]
    result = generate_from(EVERYTHING | {"Both": {"allOf": parts}}, tmp_path)
    assert "#/$defs/Both/allOf/1/properties/code/pattern: two parts" in result.output
