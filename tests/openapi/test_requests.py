"""What arguments become on the wire."""

import base64
import json
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.openapi.support import (
    INTEGER,
    STRING,
    client_of,
    content,
    document,
    one,
    parameter,
    record,
    ref,
    running_api,
    tools_of,
)
from tests.support.calls import first_text

LIST, OBJECT = ["blue", "black"], {"R": 100, "G": 200}


@pytest.mark.parametrize(
    ("style", "explode", "expected"),
    [
        (None, None, ["blue", "blue,black", "R,100,G,200"]),
        ("simple", True, ["blue", "blue,black", "R=100,G=200"]),
        ("label", False, [".blue", ".blue,black", ".R,100,G,200"]),
        ("label", True, [".blue", ".blue.black", ".R=100.G=200"]),
        ("matrix", False, [";c=blue", ";c=blue,black", ";c=R,100,G,200"]),
        ("matrix", True, [";c=blue", ";c=blue;c=black", ";R=100;G=200"]),
    ],
)
async def test_path_styles(api, style, explode, expected):
    source = one("/things/{c}", parameters=[parameter("c", "path", style=style, explode=explode)])
    for value in ("blue", LIST, OBJECT):
        await api.call(source, {"c": value})
    assert [request.raw_path for request in api.requests] == [f"/things/{text}" for text in expected]


@pytest.mark.parametrize(
    ("options", "value", "expected"),
    [
        ({}, True, "c=true"),
        ({}, 2.0, "c=2"),
        ({}, "", "c="),
        ({}, LIST, "c=blue&c=black"),
        ({}, OBJECT, "R=100&G=200"),
        ({"explode": False}, ["a,b", "c"], "c=a%2Cb,c"),
        ({"explode": False}, OBJECT, "c=R,100,G,200"),
        ({"style": "spaceDelimited"}, LIST, "c=blue%20black"),
        ({"style": "pipeDelimited"}, LIST, "c=blue%7Cblack"),
        ({"style": "pipeDelimited", "explode": True}, LIST, "c=blue&c=black"),
        ({"style": "deepObject"}, {"R": 1, "n": {"a": [2]}}, "c%5BR%5D=1&c%5Bn%5D%5Ba%5D%5B0%5D=2"),
        ({"allowReserved": True}, "a/b:c&d=e#f", "c=a/b:c%26d%3De%23f"),
        (content({}), {"a": 1}, "c=%7B%22a%22%3A1%7D"),
    ],
)
async def test_query_styles(api, options, value, expected):
    await api.call(one(parameters=[parameter("c", "query", **options)]), {"c": value})
    assert api.last.raw_path == f"/things?{expected}"


async def test_headers_and_cookies(api):
    parameters = [parameter("X-List", "header"), parameter("X-Map", "header", explode=True), parameter("id", "cookie")]
    await api.call(
        one(parameters=parameters),
        {"X-List": LIST, "X-Map": OBJECT, "id": "1; admin=yes"},
        allow_headers=["x-list", "x-map", "id"],
    )
    assert (api.last.headers["x-list"], api.last.headers["x-map"]) == ("blue,black", "R=100,G=200")
    assert {name: unquote(value) for name, value in api.last.cookies.items()} == {"id": "1; admin=yes"}


async def test_a_cookie_is_escaped_no_more_than_it_must_be(api):
    await api.call(one(parameters=[parameter("id", "cookie")]), {"id": "ann@a.test:YQ+/=="}, allow_headers="id")
    assert api.last.headers["cookie"] == "id=ann@a.test:YQ+/=="


async def test_the_base_url_keeps_its_path_and_query(api):
    await api.call(one(parameters=[parameter("q", "query")]), {"q": "x"}, base_url=f"{api.url}/v1/?version=2")
    assert api.last.raw_path == "/v1/things?version=2&q=x"


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.text("ab./\\?#&=%;: \r\n+é2F", max_size=6), min_size=10, max_size=10))
async def test_an_argument_stays_in_its_place(values):
    parameters = [parameter("p", "path"), parameter("q", "query"), parameter("h", "header")]
    async with (
        running_api() as api,
        client_of(one("/a/{p}/z", parameters=parameters), base_url=api.url, allow_headers="h") as client,
    ):
        for value in values:
            for name in "pqh":
                arguments = {"p": "x", "q": "x", "h": "x", name: value}
                api.requests.clear()
                if (await client.call_tool("run", arguments)).is_error:
                    assert name != "q"
                    assert not api.requests
                    continue
                assert [unquote(part) for part in api.last.rel_url.raw_parts] == ["/", "a", arguments["p"], "z"]
                assert list(api.last.query.items()) == [("q", arguments["q"])]
                assert api.last.headers.getall("h") == [arguments["h"]]


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "../admin", "a\\..", "me", "me/", "1/keys", "1//keys/", "x" * 70_000],
    ids=lambda name: name[:10],
)
async def test_a_path_that_leads_elsewhere_is_refused(api, name):
    source = one("/users/{name}", parameters=[parameter("name", "path")])
    source["paths"] |= {"/users/me": {"get": {}}, "/users/{name}/keys": {"get": {}}}
    result = await api.call(source, {"name": name}, paths=["/users/{name}"], allow_slashes="name")
    assert result.is_error
    assert not api.requests


async def test_an_object_cannot_set_another_parameter(api):
    source = one(parameters=[parameter("filter", "query"), parameter("limit", "query", {"maximum": 5})])
    assert "another parameter" in first_text(await api.call(source, {"filter": {"limit": 500}}))
    assert not api.requests


async def test_arguments_get_distinct_names_that_hosts_accept(api):
    parameters = [
        parameter("id", "query"),
        parameter("id", "path"),
        parameter("$top", "query"),
        parameter("Host", "header"),
    ]
    source = one("/things/{id}", "put", parameters=parameters, requestBody=content(record(id=INTEGER)))
    assert list((await tools_of(source))["run"].input_schema["properties"]) == ["id", "query_id", "top", "body"]
    await api.call(source, {"id": 1, "query_id": 2, "top": 3, "body": {"id": 4}})
    assert (api.last.raw_path, api.body) == ("/things/1?id=2&%24top=3", b'{"id":4}')


async def test_an_operation_replaces_a_parameter_of_its_path():
    shared = [{"$ref": "#/components/parameters/page"}, parameter("q", "query", STRING)]
    item = {"parameters": shared, "get": {"parameters": [parameter("q", "query", INTEGER, required=True)]}}
    source = document({"/a": item}, components={"parameters": {"page": parameter("page", "query", INTEGER)}})
    schema = (await tools_of(source))["get_a"].input_schema
    assert (schema["properties"], schema["required"]) == ({"page": INTEGER, "q": INTEGER}, ["q"])


async def test_arguments_are_checked_and_mended(api):
    body = content(record(tags={"type": "array"}, note={"type": ["string", "null"]}, code=STRING, size=INTEGER))
    source = one(method="patch", parameters=[parameter("n", "query", INTEGER)], requestBody=body)
    for wrong in ({"n": "many"}, {"nn": 1}, {"size": None}, {"size": ""}):
        assert (await api.call(source, wrong)).is_error
    assert not api.requests
    await api.call(source, {"n": "5", "tags": '["a"]', "note": None, "code": 7})
    assert (api.last.raw_path, json.loads(api.body)) == ("/things?n=5", {"tags": ["a"], "note": None, "code": "7"})


async def test_the_fields_of_a_json_body_are_arguments(api):
    schemas = {"Base": record(id={**INTEGER, "readOnly": True}, name=STRING)}
    body = {"allOf": [ref("Base"), record(**{"@type": STRING}), {"required": ["id", "name"]}]}
    source = one(method="post", schemas=schemas, requestBody={**content(body, "application/ld+json"), "required": True})
    schema = (await tools_of(source))["run"].input_schema
    assert (set(schema["properties"]), schema["required"]) == ({"name", "type"}, ["name"])
    await api.call(source, {"name": "é", "type": "Pet"})
    assert (api.last.content_type, json.loads(api.body)) == ("application/ld+json", {"name": "é", "@type": "Pet"})


@pytest.mark.parametrize(("required", "expected"), [(True, b"{}"), (False, b"")])
async def test_a_body_with_no_fields_given(api, required, expected):
    await api.call(one(method="post", requestBody={**content(record(a=STRING)), "required": required}))
    assert api.body == expected


@pytest.mark.parametrize(
    ("media_type", "schema", "value", "expected"),
    [
        ("application/json", {"type": "array"}, [1], b"[1]"),
        ("application/json", {"oneOf": [record(a=STRING), record(b=STRING)]}, {"b": "x"}, b'{"b":"x"}'),
        ("application/xml", record(a=STRING), "<a>é</a>", "<a>é</a>".encode()),
        ("application/octet-stream", None, "AP8=", b"\x00\xff"),
        ("image/svg", {"type": "string", "format": "binary"}, {"text": "<svg/>"}, b"<svg/>"),
    ],
)
async def test_other_bodies_are_one_argument(api, media_type, schema, value, expected):
    await api.call(one(method="post", requestBody=content(schema, media_type)), {"body": value})
    assert (api.last.content_type, api.body) == (media_type, expected)


async def test_a_form(api):
    fields = record(name=STRING, tags={}, meta={}, plain={})
    body = content(fields, "application/x-www-form-urlencoded", encoding={"meta": {"style": "deepObject"}})
    arguments = {"name": "a&b", "tags": [1, 2], "meta": {"k": "v"}, "plain": {"k": 1}}
    await api.call(one(method="post", requestBody=body), arguments)
    assert api.body == b"name=a%26b&tags=1&tags=2&meta%5Bk%5D=v&plain=%7B%22k%22%3A1%7D"


async def test_multipart(api):
    more = {"type": "array", "items": {"type": "string", "contentMediaType": "application/octet-stream"}}
    fields = record(photo={"type": "string", "format": "binary"}, more=more, meta={}, count=INTEGER)
    body = content(fields, "multipart/form-data", encoding={"photo": {"contentType": "image/png, image/gif"}})
    source = one(method="post", requestBody=body)
    photo, note = base64.b64encode(b"\x89PNG").decode(), {"text": "hi", "filename": 'é "1".txt'}
    await api.call(source, {"photo": photo, "more": [note], "meta": {"a": 1}, "count": 2})
    assert api.parts == [
        ("photo", "photo", "image/png", b"\x89PNG"),
        ("more", 'é "1".txt', "text/plain", b"hi"),
        ("meta", None, "application/json", b'{"a":1}'),
        ("count", None, "text/plain; charset=utf-8", b"2"),
    ]
    for file, problem in (("some text", "not base64"), ({**note, "filename": "a\r\nb: c"}, "line break")):
        assert problem in first_text(await api.call(source, {"photo": file}))
