"""Swagger 2.0, OpenAPI 3.2, and documents in several files."""

import json

from aiohttp.http_parser import HttpRequestParserPy

from tests.openapi.support import INTEGER, STRING, client_of, content, document, one, parameter, record, ref, tools_of


def swagger(path="/things", method="post", *, root=None, **operation):
    return {"swagger": "2.0", "paths": {path: {method: {"operationId": "run", **operation}}}, **(root or {})}


def listed(name, location, kind=None):
    return {"name": name, "in": location, "type": "array", "items": INTEGER, "collectionFormat": kind or "csv"}


async def test_swagger_servers_credentials_bodies_and_results(api):
    root = {
        "host": api.url.removeprefix("http://"),
        "basePath": "/v1",
        "schemes": ["http"],
        "securityDefinitions": {"login": {"type": "basic"}},
        "parameters": {"pet": {"name": "pet", "in": "body", "required": True, "schema": {"$ref": "#/definitions/Pet"}}},
        "definitions": {
            "Pet": {**record(kind=STRING, age={**INTEGER, "x-nullable": True}), "discriminator": "kind"},
            "Cat": {"allOf": [{"$ref": "#/definitions/Pet"}, {**record(hunts=STRING), "required": ["hunts"]}]},
        },
    }
    responses = {"200": {"schema": {"$ref": "#/definitions/Pet"}, "headers": {"X-Next": STRING}}}
    source = swagger(root=root, parameters=[{"$ref": "#/parameters/pet"}], responses=responses)
    api.reply("/v1/things", text='{"age": 1}', content_type="application/json", headers={"X-Next": "2"})
    cat = {"kind": "Cat", "age": None, "hunts": "mice"}
    result = await api.call(source, {"body": cat}, base_url=None, credentials={"login": "a:b"})
    assert (json.loads(api.body), api.last.headers["authorization"]) == (cat, "Basic YTpi")
    assert (result.structured_content, result.content[1].text) == ({"age": 1}, "Response headers:\nX-Next: 2")
    assert (await api.call(source, {"body": {"kind": "Cat"}})).is_error
    assert "age" in (await tools_of(source))["run"].output_schema["properties"]


async def test_swagger_lists_and_forms(api):
    kinds = ("csv", "ssv", "tsv", "pipes", "multi")
    parameters = [
        listed("p", "path", "pipes"),
        *(listed(kind, "query", kind) for kind in kinds),
        listed("f", "formData"),
    ]
    arguments = {name: [1, 2] for name in ("p", "f", *kinds)}
    await api.call(swagger("/{p}", parameters=parameters), arguments)
    assert api.last.raw_path == "/1%7C2?csv=1,2&ssv=1%202&tsv=1%092&pipes=1%7C2&multi=1&multi=2"
    assert (api.last.content_type, api.body) == ("application/x-www-form-urlencoded", b"f=1,2")
    parameters = [listed("f", "formData"), {"name": "file", "in": "formData", "type": "file"}]
    await api.call(swagger(parameters=parameters), {"f": [1, 2], "file": "aGk="})
    assert [(name, filename, body) for name, filename, _, body in api.parts] == [
        ("f", None, b"1,2"),
        ("file", "file", b"hi"),
    ]


async def test_version_3_2(api, monkeypatch):
    # The mock's compiled parser cannot name the method QUERY in the oldest aiohttp that we support.
    monkeypatch.setattr("aiohttp.web_protocol.HttpRequestParser", HttpRequestParserPy)
    form = content(record(a=STRING, b={"type": "array"}), "application/x-www-form-urlencoded")
    item = {
        "query": {"requestBody": {"content": {"application/json": {"$ref": "#/components/mediaTypes/Search"}}}},
        "get": {"parameters": [{"name": "q", "in": "querystring", **form}, parameter("c", "cookie", style="cookie")]},
        "put": {"parameters": [{"name": "q", "in": "querystring", **content({})}]},
        "additionalOperations": {"COPY": {}, "CONNECT": {}},
    }
    search = {"schema": record(text={"$ref": "https://example.com/api#/components/schemas/Text"})}
    components = {"mediaTypes": {"Search": search}, "schemas": {"Text": STRING}}
    source = document({"/a": item}, "3.2.0", components=components) | {"$self": "https://example.com/api"}
    async with client_of(source, base_url=api.url, allow_headers="c") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["query_a", "get_a", "put_a", "copy_a"]
        assert tools["query_a"].annotations.read_only_hint
        await client.call_tool("query_a", {"text": "x"})
        assert (api.last.method, api.body) == ("QUERY", b'{"text":"x"}')
        await client.call_tool("get_a", {"q": {"a": "x&y", "b": [1, 2]}, "c": "50%"})
        assert (api.last.raw_path, api.last.headers["cookie"]) == ("/a?a=x%26y&b=1&b=2", "c=50%")
        assert (await client.call_tool("get_a", {"c": "1; admin=yes"})).is_error
        await client.call_tool("put_a", {"q": {"a": 1}})
        assert api.last.raw_path == "/a?%7B%22a%22%3A1%7D"
        await client.call_tool("copy_a")
        assert api.last.method == "COPY"


FILES = {
    "api.json": document({"$ref": "paths/all.json"}, components={"schemas": {"Cat": {"$ref": "models/cat.json"}}}),
    "paths/all.json": {"/a": {"parameters": [{"$ref": "page.json"}], "post": {"$ref": "a/post.json"}}},
    "paths/page.json": parameter("page", "query", INTEGER),
    "paths/a/post.json": {
        "operationId": "run",
        "parameters": [{"$ref": "page.json"}],
        "requestBody": content({"$ref": "../../models/pet.json"}),
        "responses": {"$ref": "../responses.json"},
    },
    "paths/a/page.json": parameter("colour", "query", STRING),
    "paths/responses.json": {"200": content({"$ref": "../models/cat.json"})},
    "models/pet.json": {**record(kind=STRING), "discriminator": {"propertyName": "kind"}},
    "models/cat.json": {"allOf": [{"$ref": "pet.json"}, record(hunts=STRING)]},
}


async def test_each_ref_is_relative_to_its_own_file(api, tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(data))
        api.reply(f"/{name}", text=json.dumps(data))
    for source in (tmp_path / "api.json", f"{api.url}/api.json"):
        tool = (await tools_of(source))["run"]
        assert list(tool.input_schema["properties"]) == ["page", "colour", "body"]
        assert "hunts" in json.dumps(tool.input_schema) and "hunts" in json.dumps(tool.output_schema)


async def test_a_ref_leaves_neither_the_folder_nor_the_origin(api, other, tmp_path):
    (folder := tmp_path / "api").mkdir()
    (tmp_path / "outside.json").write_text(json.dumps(STRING))
    (folder / "link.json").symlink_to(tmp_path / "outside.json")
    other.reply("/a.json", text=json.dumps(STRING))
    api.reply("/link.json", status=302, headers={"location": f"{other.url}/a.json"})
    for target in ("link.json", (tmp_path / "outside.json").as_uri(), f"{other.url}/a.json"):
        text = json.dumps(one(schemas={"A": {"$ref": target}}, parameters=[parameter("q", "query", ref("A"))]))
        (folder / "api.json").write_text(text)
        api.reply("/api.json", text=text)
        assert await tools_of(folder / "api.json") == await tools_of(f"{api.url}/api.json") == {}
    assert not other.requests
