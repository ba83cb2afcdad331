"""What responses become, and where credentials go."""

import asyncio
import base64
import gzip

import jsonschema
import pytest
from aiohttp import web

from duplex_mcp import Client, Limits, Principal, Server
from duplex_mcp.openapi import OpenAPI, OpenAPIError
from tests.openapi.support import INTEGER, STRING, client_of, content, document, one, parameter, record, ref, tools_of
from tests.support.calls import first_text
from tests.support.serving import free_port, serving

SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "basic": {"type": "http", "scheme": "basic"},
    "oauth": {"type": "oauth2", "flows": {}},
    "header": {"type": "apiKey", "in": "header", "name": "X-Key"},
    "query": {"type": "apiKey", "in": "query", "name": "key"},
    "cookie": {"type": "apiKey", "in": "cookie", "name": "sid"},
}


def secured(*requirements, **operation):
    security = [{name: [] for name in names.split()} for names in requirements]
    return one(security=security, **operation) | {"components": {"securitySchemes": SCHEMES}}


@pytest.mark.parametrize(
    ("schema", "body", "structured"),
    [
        (ref("Pet"), '{"id": 1}', {"id": 1}),
        ({"allOf": [ref("Pet"), record(name=STRING)]}, '{"id": 1}', {"id": 1}),
        ({"type": "array", "items": ref("Pet")}, '[{"id": 1}]', {"result": [{"id": 1}]}),
        ({"oneOf": [ref("Pet"), STRING]}, '{"id": 1}', {"result": {"id": 1}}),
        ({**ref("Pet"), "nullable": True}, "null", {"result": None}),
    ],
)
async def test_json_fits_the_output_schema(api, schema, body, structured):
    pet = {**record(id=INTEGER, password={**STRING, "writeOnly": True}), "required": ["id", "password"]}
    source = one(schemas={"Pet": pet}, responses={200: content(schema)})
    api.reply("/things", text=body, content_type="application/json")
    assert (await api.call(source)).structured_content == structured
    promised = (await tools_of(source))["run"].output_schema
    assert promised["type"] == "object"
    jsonschema.validate(structured, promised)
    assert (await tools_of(source, output_schemas=False))["run"].output_schema is None


async def test_a_response_of_nothing_but_empty_objects_is_refused(api):
    api.reply("/things", text="[" + "{}," * 1_000_000 + "{}]", content_type="application/json")
    result = await api.call(one())
    assert result.is_error and "extra_containers" in first_text(result)


async def test_no_schema_is_promised_if_a_success_may_be_empty(api):
    source = one(responses={"200": content(record(id=INTEGER)), "204": {"description": "Nothing"}})
    assert (await tools_of(source))["run"].output_schema is None
    api.reply("/things", status=204)
    assert first_text(await api.call(source)) == "204 No Content"


@pytest.mark.parametrize(
    ("content_type", "body", "block"),
    [
        ("text/csv; charset=latin-1", b"caf\xe9", {"type": "text", "text": "café"}),
        ("application/json", b"{broken", {"type": "text", "text": "{broken"}),
        ("Application/JSON", b'\xef\xbb\xbf["a"]', {"type": "text", "text": '["a"]'}),
        ("application/json", b'["\\ud800"]', {"type": "text", "text": '["\\ud800"]'}),
        ("image/png", b"\0\xff", {"type": "image", "data": "AP8=", "mimeType": "image/png"}),
        ("audio/wav", b"\0\xff", {"type": "audio", "data": "AP8=", "mimeType": "audio/wav"}),
    ],
)
async def test_other_responses(api, content_type, body, block):
    api.reply("/things", body=body, headers={"content-type": content_type})
    assert (await api.call(one())).content[0].to_wire() == block


async def test_a_file_is_a_resource_whose_uri_has_no_secret(api):
    api.reply("/things", body=b"%PDF", content_type="application/pdf")
    resource = (await api.call(secured("query"), credentials={"query": "s3cret"})).content[0].resource
    assert (resource.uri, base64.b64decode(resource.blob)) == (f"{api.url}/things", b"%PDF")


async def test_an_http_error_has_its_status_and_body(api):
    api.reply("/things", status=404, text="No use for long-secret" + "!" * 10_000)
    result = await api.call(secured("bearer"), credentials={"bearer": "long-secret"})
    assert result.is_error
    assert first_text(result).startswith("404 Not Found: No use for ***!")
    assert len(first_text(result)) < 4100


async def test_an_api_that_is_down(api):
    result = await api.call(one(), base_url=f"http://127.0.0.1:{free_port()}")
    assert (result.is_error, first_text(result)) == (True, "GET /things failed: connection refused")


async def test_a_response_is_bounded_in_bytes_after_decompression(api):
    api.reply("/things", body=gzip.compress(bytes(2_000_000)), headers={"content-encoding": "gzip"})
    assert "response_bytes (100000)" in first_text(await api.call(one(), response_bytes=100_000))


async def test_a_response_is_bounded_in_time(api):
    async def never_ends(request):
        await web.StreamResponse().prepare(request)
        await asyncio.Event().wait()

    api.replies["/things"] = never_ends
    assert first_text(await api.call(one(), timeout=0.1)).endswith("timeout (0.1 s)")
    assert "may have been carried out" in first_text(await api.call(one(method="post"), timeout=0.1))


async def test_each_kind_of_credential(api):
    secrets = dict.fromkeys(SCHEMES, "a:b\n")
    source = secured("header query cookie basic", parameters=[parameter("key", "query"), parameter("x-key", "header")])
    assert (await tools_of(source, credentials=secrets))["run"].input_schema["properties"] == {}
    await api.call(source, credentials=secrets)
    assert (api.last.headers["x-key"], api.last.query["key"], api.last.cookies["sid"]) == ("a:b",) * 3
    assert api.last.headers["authorization"] == "Basic YTpi"
    await api.call(secured("header basic", "oauth"), credentials={"header": "h", "oauth": "t"})
    assert (api.last.headers["authorization"], api.last.headers.get("x-key")) == ("Bearer t", None)
    await api.call(secured(), credentials=secrets)
    assert "authorization" not in api.last.headers


async def test_every_requirement_that_is_met_is_sent_and_the_first_wins_a_header(api):
    await api.call(secured("oauth", "header", "basic"), credentials={"basic": "a:b", "header": "h", "oauth": "t"})
    assert (api.last.headers["authorization"], api.last.headers["x-key"]) == ("Bearer t", "h")


async def test_a_credential_for_each_caller(api):
    async def token(ctx):
        return f"for-{ctx.principal.subject}"

    server = Server("test")
    headers = {"X-User": lambda ctx: ctx.principal.subject, "X-None": lambda ctx: None}
    server.include(OpenAPI(secured("bearer"), base_url=api.url, credentials={"bearer": token}, headers=headers))
    api.reply("/things", headers={"set-cookie": "session=ann"})
    for user in ("ann", "bob"):
        async with Client(server, principal=Principal(user)) as client:
            await client.call_tool("run")
        assert (api.last.headers["authorization"], api.last.headers["x-user"]) == (f"Bearer for-{user}", user)
        assert {"X-None", "Cookie"}.isdisjoint(api.last.headers)


async def test_an_empty_response_gives_its_location(api):
    api.reply("/things", status=201, headers={"location": "/things/7"})
    assert first_text(await api.call(one(method="post"))) == "201 Created: /things/7"


async def test_the_callers_token_is_not_passed_on(api):
    server = Server("test")
    server.include(OpenAPI(secured("bearer"), base_url=api.url))
    headers = {"Authorization": "Bearer mine", "Cookie": "a=mine"}
    async with serving(server) as url, Client(f"{url}/mcp", headers=headers) as client:
        await client.call_tool("run")
    assert "mine" not in str(api.last.raw_headers)


async def test_a_misspelt_scheme_stops_the_start():
    with pytest.raises(OpenAPIError, match=r"'Bearer'.*bearer, basic"):
        await tools_of(secured(), credentials={"Bearer": "t"})


@pytest.mark.parametrize(("status", "method", "body"), [(307, "POST", b"[1]"), (303, "GET", b"")])
async def test_a_redirect_on_the_same_origin(api, status, method, body):
    api.reply("/things", status=status, headers={"location": "/moved"})
    await api.call(one(method="post", requestBody=content({})), {"body": [1]}, headers={"X-Key": "k"})
    assert (api.last.method, api.last.path, api.last.headers["x-key"], api.body) == (method, "/moved", "k", body)


async def test_a_redirect_to_another_origin(api, other):
    api.reply("/things", status=302, headers={"location": f"{other.url}/file"})
    source = secured("header cookie query bearer")
    options = {"credentials": dict.fromkeys(SCHEMES, "s3cret"), "headers": {"X-Own": "s3cret"}}
    assert first_text(await api.call(source, **options)) == f"302 Found: {other.url}/file"
    assert not other.requests
    assert not (await api.call(source, **options, allow_redirects=[other.url])).is_error
    assert "s3cret" not in f"{other.last.raw_path} {other.last.raw_headers}"


async def test_redirects_end(api):
    api.reply("/things", status=302, headers={"location": "/things"})
    assert "5 redirects" in first_text(await api.call(one()))


async def test_the_documents_servers(api, other):
    main = {"url": api.url + "/{version}", "variables": {"version": {"default": "v2"}}}
    source = document({"/a": {"get": {}}, "/b": {"get": {"servers": [{"url": other.url}]}}}, servers=[main])
    async with client_of(source) as client:
        await client.call_tool("get_a")
        await client.call_tool("get_b")
    assert (api.last.path, other.last.path) == ("/v2/a", "/b")
    assert list(await tools_of(source, base_url=None, headers={"X-Key": "k"})) == ["get_a"]
    with pytest.raises(OpenAPIError, match="Give base_url"):
        await tools_of(one(), base_url=None)


@pytest.mark.parametrize(
    ("parameters", "body", "expected"),
    [
        ('a=b; Charset="latin-1"', b"\xe9", "é"),
        ("charset=punycode", b"bcher-kva", "bcher-kva"),
        ('a="' + ";" * 60_000, b"a", "a"),
    ],
    ids=["a charset", "a codec that is none", "a long header"],
)
async def test_a_content_type_cannot_make_decoding_slow(api, parameters, body, expected):
    api.reply("/things", body=body, headers={"Content-Type": f"text/plain; {parameters}"})
    assert first_text(await api.call(one())) == expected


async def test_a_response_counts_in_memory_bytes_while_it_is_read(api):
    server = Server("test", limits=Limits(memory_bytes=2**21, body_bytes=2**20))
    server.include(OpenAPI(one(), base_url=api.url))
    async with Client(server) as client:
        api.reply("/things", text="x" * 2**22)
        assert "memory_bytes" in first_text(await client.call_tool("run"))
        api.reply("/things", text="x" * 2**19)
        for _ in range(6):
            assert not (await client.call_tool("run")).is_error
