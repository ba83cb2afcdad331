import dataclasses
import datetime
import enum
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field, create_model

from duplex_mcp import Context, Form, MissingCapabilityError
from tests.support.wire import SESSION, accept, text_of


class Size(enum.Enum):
    SMALL = "small"


class Everything(BaseModel):
    name: str = Field(title="Your name", min_length=1, pattern="^[A-Z]")
    size: Size
    only: Literal["this"] = "this"
    age: int | None = Field(None, gt=0)
    ratio: float = 0.5
    price: Decimal = Decimal(1)
    day: datetime.date | None = None
    toppings: list[Literal["ham", "egg"]] = []


@pytest.fixture
def elicit(server, connect):
    """Ask with a form, give an answer, and return the schema that was sent and what the handler got."""
    outcomes = []

    async def elicit(form, answer, revision=SESSION):
        @server.tool
        async def ask(ctx: Context):
            try:
                outcomes.append(await ctx.elicit("?", form))
            except Exception as error:
                outcomes.append(error)

        client = await connect(server, revision)
        client.answers["elicitation/create"] = answer
        await client.call("ask")
        return [params["requestedSchema"] for params in client.params_of("elicitation/create")], outcomes[0]

    return elicit


async def test_a_model_becomes_a_flat_form(elicit, era):
    [schema], answer = await elicit(Everything, accept(name="Al", size="small", ratio=1.5, day="2026-01-02"), era)
    assert schema["required"] == ["name", "size"]
    fields = schema["properties"]
    assert fields["name"] == {"type": "string", "title": "Your name", "minLength": 1}
    assert fields["only"] == {"type": "string", "enum": ["this"], "default": "this"}
    assert fields["age"] == {"type": "integer", "minimum": 1}
    assert fields["price"] == {"type": "number", "default": 1}
    assert fields["day"] == {"type": "string", "format": "date"}
    assert fields["toppings"]["items"] == {"type": "string", "enum": ["ham", "egg"]}
    assert answer.content == Everything(name="Al", size=Size.SMALL, ratio=1.5, day=datetime.date(2026, 1, 2))


async def test_what_a_form_cannot_say_is_still_checked(elicit):
    _, error = await elicit(Everything, accept(name="al", size="small"))
    assert "name: String should match pattern" in error.message


@pytest.mark.parametrize(
    "annotation", [Everything, list[Everything], dict[str, str], list[str], Literal[1, 2], int | str]
)
async def test_a_nested_field_is_refused_by_name(elicit, annotation):
    sent, error = await elicit(create_model("Outer", inner=(annotation, ...)), accept())
    assert sent == [] and isinstance(error, TypeError) and "'inner' of Outer" in str(error)


def built_form():
    return (
        Form()
        .string("e-mail", format="email", title="Address")
        .number("age", minimum=0, integer=True, required=False)
        .boolean("news", default=False)
        .choice("plan", {"s": "Small", "l": "Large"})
    )


async def test_a_built_form(elicit, era):
    form = built_form().choices("days", ["mon", "tue"], max_items=1)
    [schema], answer = await elicit(form, accept(**{"e-mail": "a@b.c", "plan": "l", "days": ["mon"], "age": None}), era)
    assert schema["required"] == ["e-mail", "plan", "days"]
    assert schema["properties"]["plan"]["oneOf"][1] == {"const": "l", "title": "Large"}
    assert answer.content == {"e-mail": "a@b.c", "news": False, "plan": "l", "days": ["mon"]}


async def test_an_older_client_gets_titled_choices_in_its_own_form(elicit):
    [schema], error = await elicit(built_form(), accept(**{"e-mail": "a", "plan": "xl", "age": -1}), "2025-06-18")
    assert schema["properties"]["plan"] == {"type": "string", "enum": ["s", "l"], "enumNames": ["Small", "Large"]}
    assert all(f"- {name}:" in error.message for name in ("e-mail", "plan", "age"))


async def test_only_acceptance_has_content(elicit):
    _, answer = await elicit(built_form(), {"action": "cancel", "content": {"plan": "s"}})
    assert (answer.action, answer.content) == ("cancel", None)


def test_mistakes_in_a_built_form():
    with pytest.raises(ValueError, match="already has a field 'a'"):
        Form().string("a").boolean("a")
    with pytest.raises(ValueError, match="'a' needs one or more strings"):
        Form().choice("a", [])


async def test_a_form_that_a_revision_cannot_show_is_a_missing_capability(elicit):
    _, error = await elicit(Form().choices("days", ["mon"]), accept(), "2025-06-18")
    assert isinstance(error, MissingCapabilityError)


async def test_formats_are_checked(elicit):
    form = Form().string("day", format="date").string("at", format="date-time").string("site", format="uri")
    _, error = await elicit(form, accept(day="tomorrow", at="2026-01-02T03:04:05Z", site="https://example.com"))
    assert error.message.count("\n") == 1 and "- day:" in error.message


@dataclasses.dataclass
class Point:
    x: int


class Named(TypedDict):
    name: str


async def test_one_value_or_a_plain_class(server, connect, era):
    forms = []

    @server.tool
    async def ask(ctx: Context) -> str:
        return repr((await ctx.elicit("Which?", forms.pop())).content)

    client = await connect(server, era)
    choices = {"type": "string", "enum": ["b", "a"]}
    for form, field, given, expected in [
        (str, {"type": "string"}, "", ""),
        (int, {"type": "integer"}, 3, 3),
        (float, {"type": "number"}, 0.5, 0.5),
        (bool, {"type": "boolean"}, False, False),
        (["b", "a"], choices, "a", "a"),
        (("b", "a"), choices, "a", "a"),
        (Literal["b", "a"], choices, "a", "a"),
        (list[Literal["b", "a"]], {"type": "array", "items": choices}, ["a"], ["a"]),
        ({"s": "Short"}, {"type": "string", "oneOf": [{"const": "s", "title": "Short"}]}, "s", "s"),
        (Size, {"type": "string", "title": "Size", "enum": ["small"]}, "small", Size.SMALL),
        (datetime.date, {"type": "string", "format": "date"}, "2024-01-31", datetime.date(2024, 1, 31)),
        (Annotated[int, Field(ge=1, title="Count")], {"type": "integer", "minimum": 1, "title": "Count"}, 1, 1),
    ]:
        forms.append(form)
        client.answers["elicitation/create"] = accept(value=given)
        assert text_of(await client.call("ask")) == repr(expected)
        schema = client.params_of("elicitation/create")[-1]["requestedSchema"]
        assert schema == {"type": "object", "properties": {"value": field}, "required": ["value"]}
    for form, content, expected in [(Point, {"x": 1}, Point(1)), (Named, {"name": "a"}, {"name": "a"})]:
        forms.append(form)
        client.answers["elicitation/create"] = accept(**content)
        assert text_of(await client.call("ask")) == repr(expected)
    for form, content in [(["a"], {"value": "c"}), (int, {"value": "many"}), (int, {"value": True}), (bool, {})]:
        forms.append(form)
        client.answers["elicitation/create"] = accept(**content)
        assert "does not fit the form" in (await client.call("ask"))["error"]["message"]
    asked = len(client.seen)
    for form in ([], [1, 2], [["a"]], {"a": {"title": "A"}}, dict, list[int], None, "text"):
        forms.append(form)
        assert (await client.call("ask"))["result"]["isError"]
    assert len(client.seen) == asked


async def test_an_answer_with_a_lone_surrogate_never_reaches_the_handler(server, connect, era):
    @server.tool
    async def ask(ctx: Context) -> str:
        return (await ctx.elicit("Name?", str)).content

    client = await connect(server, era)
    client.answers["elicitation/create"] = accept(value="cut \ud83d")
    assert "content.value holds text that is not valid Unicode" in str(await client.call("ask"))
    client.answers["elicitation/create"] = accept(value="whole 🎉 \ufffd")
    assert text_of(await client.call("ask")) == "whole 🎉 \ufffd"


@pytest.mark.parametrize("form", [bytes, bytes | None])
async def test_a_person_is_not_asked_for_base64(elicit, era, form):
    schemas, error = await elicit(form, accept(value="aa"), era)
    assert not schemas and isinstance(error, TypeError) and "cannot be asked in a form" in str(error)
