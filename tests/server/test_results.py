"""What a tool sends fits the schema that it showed, as TypeScript hosts check it."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import subprocess
import uuid
from collections import deque
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PlainSerializer, create_model, field_serializer
from typing_extensions import TypedDict

from duplex_mcp import Client, MCPError, Server
from duplex_mcp_types import CallToolResult, TextContent
from tests.support.needs import NODE_PEERS, node

ODD = b"men\xfc.txt".decode("utf-8", "surrogateescape")


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Span(NamedTuple):
    start: int
    label: str = ""


class Careless(BaseModel):
    name: str = None
    level: Level = None
    count: Annotated[int, Field(ge=1)] = 0
    code: Annotated[str, Field(pattern="^a+$")] = ""
    at: datetime.datetime = datetime.datetime(2026, 1, 2)

    @field_serializer("at")
    def as_number(self, at):
        return at.year


class Tree(BaseModel):
    size: Annotated[int, Field(ge=0)] = 0
    children: list["Tree"] = []


odd_zones = st.timedeltas(datetime.timedelta(hours=-23), datetime.timedelta(hours=23)).map(
    lambda offset: datetime.timezone(datetime.timedelta(minutes=offset // datetime.timedelta(minutes=1)))
)
texts = st.text(max_size=5)
KEYS = [
    (str, texts),
    (int, st.integers()),
    (bool, st.booleans()),
    (Level, st.sampled_from(Level)),
    (Literal[1, 2], st.sampled_from([1, 2])),
    (Annotated[int, Field(ge=0)], st.integers(0)),
    (uuid.UUID, st.uuids()),
    (datetime.date, st.dates()),
    (datetime.datetime, st.datetimes(timezones=st.none() | odd_zones)),
]
LEAVES = [
    *KEYS,
    (None, st.none()),
    (Any, st.none() | texts | st.integers()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (Annotated[float, Field(multiple_of=0.1, le=float("inf"))], st.sampled_from([0.3, 0.7])),
    (decimal.Decimal, st.decimals(allow_nan=False, allow_infinity=False) | st.just(decimal.Decimal("1E+3"))),
    (fractions.Fraction, st.fractions()),
    (complex, st.complex_numbers(allow_nan=False, allow_infinity=False)),
    (pydantic.AwareDatetime, st.datetimes(timezones=odd_zones)),
    (pydantic.NaiveDatetime, st.datetimes()),
    (datetime.time, st.times(timezones=st.none() | odd_zones)),
    (datetime.timedelta, st.timedeltas()),
    (pathlib.Path, texts.map(pathlib.Path)),
    (pydantic.AnyUrl, st.sampled_from(["https://a.example/b|c?d=[1]", "app://é/^"])),
    (pydantic.EmailStr, st.just("zoë@example.com")),
    (ipaddress.IPv4Address, st.ip_addresses(v=4)),
    (ipaddress.IPv6Address, st.ip_addresses(v=6) | st.just(ipaddress.IPv6Address("fe80::1%eth0"))),
    (re.Pattern, st.just(re.compile(r"(?P<a>b)\Z"))),
    (Annotated[str, Field(pattern=r"^\w+$")], st.just("é")),
    (Annotated[str, Field(pattern=r"(?i)^a\-\@$")], st.just("A-@")),
    (Annotated[int, PlainSerializer(lambda number: f"#{number}")], st.integers()),
    (Literal["a", 1, None], st.sampled_from(["a", 1, None])),
    (Access, st.sampled_from([Access.READ, Access.READ | Access.WRITE])),
    (Span, st.builds(Span, st.integers(), texts)),
    (Careless, st.just(Careless())),
    (Tree, st.just(Tree(children=[Tree(size=1)]))),
]


def containers(children):
    def around(first, second, key):
        (a, some_a), (b, some_b) = first, second
        fields = st.fixed_dictionaries({"a": some_a, "b": some_b})
        model = create_model("Model", a=(a, Field(alias="A")), b=(b, ...))
        record = dataclasses.make_dataclass("Record", [("a", a), ("b", b)])
        return st.sampled_from(
            [
                (list[a], st.lists(some_a, max_size=2)),
                (deque[a], st.lists(some_a, max_size=2).map(deque)),
                (tuple[a, ...], st.lists(some_a, max_size=2).map(tuple)),
                (tuple[a, b], st.tuples(some_a, some_b)),
                (set[key[0]], st.sets(key[1], max_size=2)),
                (dict[key[0], a], st.dictionaries(key[1], some_a, max_size=2)),
                (list[a] | None, st.none() | st.lists(some_a, max_size=2)),
                (list[a] | dict[str, b], st.lists(some_a, max_size=2) | st.dictionaries(texts, some_b, max_size=2)),
                (TypedDict("Typed", {"a": a, "b": b}), fields),
                (model, fields),
                (record, fields),
            ]
        )

    return st.tuples(children, children, st.sampled_from(KEYS)).flatmap(lambda drawn: around(*drawn))


def generated_cases(count):
    cases = []

    @settings(derandomize=True, max_examples=count, database=None, deadline=None, phases=[Phase.generate])
    @given(st.data())
    def collect(data):
        kind, values = data.draw(containers(st.recursive(st.sampled_from(LEAVES), containers, max_leaves=3)))
        cases.append((kind, data.draw(st.lists(values, min_size=2, max_size=2))))

    @settings(derandomize=True, max_examples=8, database=None, deadline=None, phases=[Phase.generate])
    @given(st.tuples(*(values for _, values in LEAVES)))
    def collect_leaves(values):
        rows.append(values)

    rows = []
    collect()
    collect_leaves()
    return cases + [(list[kind] | None, [list(values)]) for (kind, _), *values in zip(LEAVES, *rows, strict=True)]


def giving(annotation, values):
    async def give(index: int = 0) -> annotation:
        return values[index]

    return give


def arrays_of(schema):
    if isinstance(schema, dict | list):
        if isinstance(schema, dict) and schema.get("type") == "array":
            yield schema
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from arrays_of(child)


async def test_a_result_fits_its_output_schema(server, count=60):
    cases, checks = generated_cases(count), []
    for number, (annotation, values) in enumerate(cases):

        def take(value: annotation): ...

        server.tool(giving(annotation, values), name=f"give{number}")
        server.tool(take, name=f"take{number}")
    async with Client(server) as client:
        tools = {tool.name: tool async for tool in client.iter_tools()}
        for number, (annotation, values) in enumerate(cases):
            results = [await client.call_tool(f"give{number}", {"index": index}) for index in range(len(values))]
            assert not any(result.is_error for result in results), (annotation, values)
            checks.append({"schema": tools[f"take{number}"].input_schema, "values": []})
            if schema := tools[f"give{number}"].output_schema:
                checks.append({"schema": schema, "values": [result.structured_content for result in results]})
    for check in checks:
        assert all(isinstance(array.get("items"), dict) for array in arrays_of(check["schema"]))
        for value in check["values"]:
            jsonschema.Draft202012Validator(check["schema"]).validate(value)
    command = [node(), NODE_PEERS / "check_schemas.mjs"]
    assert json.loads(subprocess.check_output(command, input=json.dumps(checks).encode())) == []


async def result_of(annotation, value):
    server = Server("test")
    server.tool(giving(annotation, [value]))
    async with Client(server) as client:
        return await client.call_tool("give")


class File(BaseModel):
    name: str
    path: pathlib.Path | None = None
    data: Any = None
    score: float | None = None


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, ODD),
        (Any, {ODD: [ODD]}),
        (Any, [ODD, TextContent(text="b")]),
        (Any, File(name="a", path=pathlib.Path(ODD))),
        (list[str], [ODD]),
        (dict[str, int], {ODD: 1}),
        (Annotated[str, Field(max_length=20)] | int, ODD),
        (File, File(name=ODD)),
        (CallToolResult, CallToolResult(content=[TextContent(text=ODD)])),
    ],
)
async def test_text_that_is_not_unicode_is_refused(annotation, value):
    result = await result_of(annotation, value)
    assert result.is_error and re.search(
        "has run.*cannot be sent: result.*(not valid Unicode|JSON)", result.content[0].text
    )


async def test_the_replacement_character_itself_is_sent():
    assert (await result_of(list[str], ["\ufffd"])).structured_content == {"result": ["\ufffd"]}


async def test_such_text_fails_a_resource_or_a_prompt_and_loses_no_list(server):
    server.resource("app://files")(lambda: ["a", ODD])
    server.prompt(lambda: ODD, name="files", description=ODD)
    async with Client(server) as client:
        with pytest.raises(MCPError, match=r"result\.1 holds text that is not valid Unicode"):
            await client.read_resource("app://files")
        with pytest.raises(MCPError, match="not valid Unicode"):
            await client.get_prompt("files")
        assert (await client.list_prompts()).prompts[0].description == "men\ufffd.txt"


class Stamp(BaseModel):
    at: pydantic.AwareDatetime


def circle():
    value = {"next": []}
    value["next"].append(value)
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (float, float("nan"), "result is NaN"),
        (list[File], [File(name="NaN"), File(name="b", score=float("-inf"))], "result.1.score is -Infinity"),
        (File, File(name="a", data={"lock": object()}), "result.data.lock is of type object"),
        (Any, circle(), "result.next.0 refers back"),
        (Any, b"raw", "bytes need a media type"),
        (Tree, Tree(children=[Tree.model_construct(size=-1)]), "children.0.size: Input should be greater"),
        (decimal.Decimal, decimal.Decimal("NaN"), "NaN or an infinity"),
        (Stamp, Stamp.model_construct(at=datetime.datetime(2026, 1, 2)), "at: Input is not a 'date-time'"),
        (Careless, Careless.model_construct(code="b"), "should match pattern"),
        (File, File.model_construct(name=None), "name: Input should be a valid string"),
    ],
)
async def test_a_refusal_has_its_cause_and_place(annotation, value, cause, caplog):
    result = await result_of(annotation, value)
    assert result.is_error and cause in result.content[0].text and cause in caplog.text


async def test_a_resource_is_refused_with_its_cause_and_place(server):
    server.resource("app://it")(lambda: {"lock": object()})
    async with Client(server) as client:
        with pytest.raises(MCPError, match=r"result\.lock is of type object"):
            await client.read_resource("app://it")


async def test_schemas_keep_what_always_holds(server):
    class Row(BaseModel):
        aware: pydantic.AwareDatetime
        either: datetime.datetime
        code: Annotated[str, Field(pattern=r"^[a-z\-]{2,3}\.(?:x|y)+?$")]
        point: tuple[float, float]

    server.tool(giving(Row, []))
    async with Client(server) as client:
        aware, either, code, point = (await client.list_tools()).tools[0].output_schema["properties"].values()
    assert (aware["format"], either["format"]) == ("date-time", "iso-date-time")
    assert "pattern" in code and point["items"] == {"type": "number"}


FORMAT_SAMPLES = {
    "date-time": ["2026-01-02T03:04:05Z", "2026-01-02 03:04:05.6+0100", "2026-01-02T03:04:05", "20260102T0304Z"],
    "time": ["03:04:05-01:00", "03:04:05", "25:00:00Z"],
    "date": ["2026-01-02", "2026-02-30", "20260102"],
    "duration": ["P1DT2H", "P2W", "PT0.5S", "P"],
    "email": ["a.b+c@d.example", "zoë@d.example", "a@b"],
    "hostname": ["a-b.example", "a_b.example"],
    "uri": ["https://[::1]:80/a?b=%20#c", "urn:a:b", "file:///a", "/a", "https://a.example/b c", "a://b\n"],
    "uuid": [str(uuid.UUID(int=1)), "0" * 32],
    "ipv4": ["127.0.0.1", "127.1"],
}


async def test_a_handwritten_output_schema_is_checked_as_hosts_check_it(server):
    checks, refused = [], []
    async with Client(server) as client:
        for name, samples in FORMAT_SAMPLES.items():
            schema = {"type": "object", "properties": {"text": {"type": "string", "format": name}}}
            values = [{"text": text} for text in samples]
            server.tool(giving(Any, values), name=name, output_schema=schema)
            checks.append({"schema": schema, "values": values})
            for index, text in enumerate(samples):
                refused += [text] if (await client.call_tool(name, {"index": index})).is_error else []
    problems = subprocess.check_output([node(), NODE_PEERS / "check_schemas.mjs"], input=json.dumps(checks).encode())
    assert refused and set(refused) == {problem["value"]["text"] for problem in json.loads(problems)}
