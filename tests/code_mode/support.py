from duplex_mcp import Limits, Server
from duplex_mcp.extensions.code import CodeMode


def coding(*others, durable=None, **limits):
    extensions = [CodeMode(durable=bool(durable)), *others]
    return Server("coder", extensions=extensions, durable=durable, limits=Limits(**limits))


def call(client, code, **options):
    return client.call_tool("run_code", {"code": code}, **options)


async def value(client, code):
    result = await call(client, code)
    assert not result.is_error, (code, result.content[0].text)
    return result.structured_content["result"]


async def failure(client, code):
    result = await call(client, code)
    assert result.is_error, (code, result.structured_content)
    return result.content[0].text


async def fails_with(client, cases):
    for code, *parts in cases:
        text = await failure(client, code)
        assert all(part in text for part in parts), (code, text)
