"""URI templates: whatever one expands to reads back, and in linear time."""

import os
import re
from urllib.parse import parse_qs, unquote

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from uritemplate import URITemplate, expand

from duplex_mcp import Client, MCPError
from duplex_mcp.server.features.uri_template import Template, TemplateIndex, leaves_folder

EXAMPLES = os.environ.get("FUZZ_EXAMPLES")
seeded = settings(derandomize=not EXAMPLES, deadline=None, max_examples=int(EXAMPLES or 300), database=None)

TYPES = {"s": "string", "l": "array", "m": "object"}


def template_of(text, optional=()):
    """A variable's first letter gives its type: a string, list or mapping."""
    names = URITemplate(text).variable_names
    properties = {name: {"type": TYPES[name[0]]} for name in names}
    return Template(text, {"properties": properties, "required": [name for name in names if name not in optional]})


STRING, LIST, MAPPING = "Hello World!", ["red", "green", "blue"], {"semi": ";", "dot": "x", "comma": "c"}


@pytest.mark.parametrize("operator", ["", "+", "#", ".", "/", ";", "?", "&"])
@pytest.mark.parametrize("variables", ["s", "s*", "s,s2", "l", "l*", "m", "m*", "s,l", "s,l*", "l*,s", "s,m*"])
def test_every_operator_reads_every_type(operator, variables):
    text = f"app://x/{{{operator}{variables}}}"
    values = {"s": STRING, "s2": "50%", "l": LIST, "m": MAPPING}
    values = {name: values[name] for name in URITemplate(text).variable_names}
    # These operators leave their own separator unencoded in a value.
    if (operator == "." and "," in variables and "s2" not in values) or (
        operator in ("+", "#") and variables == "l*,s"
    ):
        with pytest.raises(ValueError, match="cannot be read back"):
            template_of(text)
    else:
        assert template_of(text).match(expand(text, values)) == values


@pytest.mark.parametrize(
    ("text", "uri", "values"),
    [
        ("a://x{/s1,s2}", "a://x/1", {"s1": "1"}),
        ("a://x{/s1}", "a://x/", {"s1": ""}),
        ("a://x/{s1}", "a://x/", {}),
        ("a://x/{s}", "a://x/", {"s": ""}),
        ("a://x{/l*}", "a://x", {"l": []}),
        ("a://x{.s}", "a://x.tar.gz", {"s": "tar.gz"}),
        ("a://{s}{.s1}{/s2}", "a://notes.txt", {"s": "notes", "s1": "txt"}),
        ("a://{+s}", "a://x?y#z", {"s": "x?y#z"}),
        ("a://{s:2}/{s}", "a://ab/abcd", {"s": "abcd"}),
        ("a://{s}/{s:2}", "a://abcd/ab", {"s": "abcd"}),
        ("a://{s}{;s1,s2}", "a://me@host;s2;s1=1", {"s": "me@host", "s1": "1", "s2": ""}),
        ("a://x{;s}", "a://x", None),
        ("a://x?fixed=yes{&s1}", "a://x?fixed=yes&s1=1", {"s1": "1"}),
        ("a://x?q={s}{&s1}", "a://x?q=1&s1=2", {"s": "1", "s1": "2"}),
        ("a://{+s}{?s1}{#s2}", "a://b/c?s1=1#top", {"s": "b/c", "s1": "1", "s2": "top"}),
        ("a://x{#s1,s2}", "a://x,2", None),
        ("a://x{?l1}", "a://x?l1=a,b&l1=c", {"l1": ["a", "b", "c"]}),
        ("a://x{?l1}", "a://x?l1=[1,2]", {"l1": "[1,2]"}),
        ("a://x{?s1,m1*}", "a://x?a=1&s1=2", {"s1": "2", "m1": {"a": "1"}}),
        ("a://x{/l*}", "a://x/a/%2e%2e/b", None),
        ("a://x{;m*}", "a://x;a=..%2Fb", None),
        ("a://{+s}.{s3}", "a://../b.", None),
        ("a://x{?s1}{?l1*}", "a://x?s1=?l1=a&l1=b", {"s1": "", "l1": ["a", "b"]}),
        ("a://x{?s1}{?s2}", "a://x?s2=b&s1=a", {"s1": "a", "s2": "b"}),
    ],
)
def test_empty_missing_and_unusual_values(text, uri, values):
    assert template_of(text, optional=("s1", "s2", "l1", "m1")).match(uri) == values


@pytest.mark.parametrize(
    "text", ["a://{l,l2}", "a://x{/l*}{/l2*}", "a://{s}{l}", "a://x{?m*,m2*}", "a://x{;s}{s2}", "a://{=s}", "a://{s"]
)
def test_a_template_that_cannot_be_read_back_is_refused(text):
    with pytest.raises(ValueError, match=re.escape(text)):
        template_of(text)


def text_for(operator, explode):
    """RFC 6570 leaves some separators in a value unencoded, and so cannot carry them."""
    lost = {"+": "%,=?#;&", "#": "%,=?#;&", ".": "." if explode else ""}.get(operator, "")
    return st.text(sorted(set("ab1-._~ /?#,;=&%+:é😀") - set(lost)), max_size=4)


@st.composite
def expansions(draw):
    text, values, optional = "app://x", {}, []
    for number in range(draw(st.integers(1, 3))):
        operator, specs = draw(st.sampled_from(["", "+", "#", ".", "/", ";", "?", "&"])), []
        for letter in "ab"[: draw(st.integers(1, 2))]:
            kind = draw(st.sampled_from("sslm"))
            name, explode = f"{kind}{number}{letter}", kind != "s" and draw(st.booleans())
            item = text_for(operator, explode)
            specs.append(name + "*" * explode)
            if operator in ";?&" and operator and draw(st.booleans()):
                optional.append(name)
                if draw(st.booleans()):
                    continue
            items = st.lists(item, min_size=1, max_size=3).filter(lambda items: items != [""])
            mappings = st.dictionaries(item.filter(bool), item, min_size=1, max_size=2)
            values[name] = draw({"s": item, "l": items, "m": mappings}[kind])
        text += f"{draw(st.sampled_from(['', '/', '/y/', ':', '-']))}{{{operator}{','.join(specs)}}}"
    return text + draw(st.sampled_from(["", "", "/end"])), values, optional


@seeded
@given(expansions())
def test_an_expansion_reads_back(case):
    text, values, optional = case
    uri = expand(text, values)
    lists = [value for value in values.values() if isinstance(value, list)]
    assume(".." not in uri and not leaves_folder(values) and all(items[0] for items in lists))
    assume("" not in values.values() or "/" not in text.removeprefix("app://"))  # refused if a slash follows
    if is_accepted("{;sz}/" + text, optional):  # with no plain form, nothing ambiguous is tolerated
        assert template_of("{;sz}/" + text, optional).match(f";sz=1/{uri}") == {"sz": "1", **values}
        assert template_of(text, optional).match(uri) in (values, regex_match(text, uri) or values)
    elif is_accepted(text, optional):
        assert template_of(text, optional).match(uri) is not None


def is_accepted(text, optional):
    try:
        template_of(text, optional)
    except ValueError as error:
        assert "cannot be read back" in str(error)
        return False
    return True


def regex_match(text, uri):
    """The plain form as a regular expression, which backtracks but is easy to trust. None if it does not match."""
    operators = {"": "[^/?#]+", "+": "[^?#]+", "/": "[^/?#]+", ".": "[^/?#.]+", "#": ".+"}
    pattern, rest, names, query_names = "", text, [], []
    for expression in URITemplate(text).variables:
        literal, _, rest = rest.partition(f"{{{expression.original}}}")
        pattern += re.escape(literal)
        operator = expression.operator.value
        if operator in ("?", "&"):
            query_names += expression.variable_names
            continue
        if operator not in operators or query_names:
            return None
        lead = operator.strip("+")
        groups = [f"({'[^?#]+' if spec['explode'] else operators[operator]})" for _, spec in expression.variables]
        pattern += re.escape(lead) + re.escape(lead or ",").join(groups)
        names += expression.variable_names
    path, _, query = uri.partition("?") if query_names else (uri, "", "")
    found = re.fullmatch(pattern + re.escape(rest), path)
    if not found or (query_names and rest) or ".." in unquote(path):
        return None
    given = parse_qs(query.replace("+", "%2B"), keep_blank_values=True)
    values = dict(zip(names, map(unquote, found.groups()), strict=True))
    return values | {name: given[name][-1] for name in query_names if name in given}


@st.composite
def plain_cases(draw):
    text = uri = "a:"
    for number in range(draw(st.integers(1, 4))):
        literal, operator = draw(st.text("a-/.", max_size=2)), draw(st.sampled_from(["", "", "+", "/", ".", "#"]))
        text += f"{literal}{{{operator}s{number}{draw(st.sampled_from(['', '', '*', f',s{number}b']))}}}"
        uri += literal + operator.strip("+") + draw(st.text("aaa--/.,", min_size=1, max_size=5))
    if draw(st.booleans()):
        return text + "{?sq,sr}", uri + draw(st.sampled_from(["", "?sr=a+b&x&sq=%20", "?sq=2,3&sq=2,3", "?sq"]))
    return text, uri


@settings(seeded, max_examples=2 * seeded.max_examples)
@given(plain_cases())
def test_the_plain_form_matches_as_a_greedy_regular_expression_does(case):
    text, uri = case
    if (expected := regex_match(text, uri)) is not None:
        assert Template(text).match(uri) == expected
        assert leaves_folder(expected) or template_of(text).match(uri) == expected


@pytest.mark.parametrize(
    ("text", "unit", "end"),
    [("a://{y}-{m}-{d}", "1-", "/"), ("a://{+o}/{+d}/{+f}.md", "a/", ""), ("a://{a}{b}{c}{.d}{;e}!", ".", "")],
)
def test_a_long_uri_does_not_backtrack(text, unit, end):
    assert Template(text).match("a://" + unit * 500_000 + end) is None


def test_the_index_gives_the_first_match():
    texts = ["a://{x}/items{/y}", "a://{x}/items", "{+all}", "a://{x}/{y}", "b://é/{x}"]
    index = TemplateIndex((Template(text), number) for number, text in enumerate(texts))
    assert [number for number, _ in index.matches("a://1/items")] == [1, 2, 3, 0]
    assert list(index.matches("b://é/1"))[1] == (4, {"x": "1"})
    assert (index.find("a://1/items/2"), index.find("c:"), TemplateIndex([]).find("a://")) == (0, 2, None)


@pytest.mark.parametrize("shape", ["app://kind%d/{id}", "app://{tenant}/%d/{id}", "app://{id}.v%d"])
def test_the_index_tries_few_of_many(shape, monkeypatch):
    index = TemplateIndex((Template(shape % number), number) for number in range(1000))
    tried, match = [], Template.match_plain
    monkeypatch.setattr(Template, "match_plain", lambda self, uri: tried.append(self) or match(self, uri))
    assert index.find(expand(shape % 987, id="7", tenant="acme")) == 987
    assert len(tried) <= 3


async def test_a_function_gets_the_types_that_it_declares(server):
    template = "shop://hats{/path*}{;size}{?colours,filters*}"

    @server.resource(template)
    def hats(path: list[str], size: int = 0, colours: list[str] | None = None, filters: dict[str, int] | None = None):
        return repr(locals())

    values = {"path": ["a/b", "c"], "size": 7, "colours": ["red", "b,w"], "filters": {"max": 30}}
    async with Client(server) as client:
        assert (await client.read_resource(expand(template, values))).contents[0].text == repr(values)


async def test_a_read_sees_each_change_of_the_templates(server):
    async def read():
        return (await client.read_resource("a://x/1")).contents[0].text

    server.resource("a://{kind}/{id}")(lambda kind, id: "first")
    async with Client(server) as client:
        assert await read() == "first"
        server.resource("a://x/{id}")(lambda id: "second")
        assert await read() == "first"
        server.remove_resource("a://{kind}/{id}")
        assert await read() == "second"


async def test_a_mistake_in_a_template_stops_the_start(server):
    server.resource("a://bad/{id}")(lambda other: other)
    with pytest.raises(MCPError, match="defined wrongly"):
        async with Client(server):
            pass
