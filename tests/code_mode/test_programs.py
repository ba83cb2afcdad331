"""What a program can say, and what becomes of its values."""

import time
from decimal import Decimal
from typing import Any, Literal

from typing_extensions import TypedDict

from duplex_mcp import Client, Image, Principal, Server, ToolError
from duplex_mcp.extensions.code import CodeMode
from duplex_mcp.extensions.search import ToolSearch
from duplex_mcp.protocol.values import parse_json, write_json
from duplex_mcp_types import CallToolResult
from tests.code_mode.support import call, coding, fails_with, failure, value
from tests.search.support import Catalogue, Listed, listed, search


class Row(TypedDict):
    id: int
    name: str


class Echo(Listed):
    async def invoke(self, ctx, arguments):
        return {"content": [], "structuredContent": {"tool": self.name, "got": arguments}}


def taking(*names):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}}


def shop(ran, *others):
    server = coding(*others)

    @server.tool
    def add(a: int, b: int = 1) -> int:
        ran.append("add")
        return a + b

    @server.tool
    def get_row(id: int) -> Row:
        return {"id": id, "name": f"row {id}"}

    @server.tool
    def save(rows: list[Row], state: Literal["open", "closed"] = "open", more: dict[str, Any] | None = None) -> int:
        return len(rows)

    @server.tool
    def find_row(name: str | None = None) -> Row | None:
        return {"id": 1, "name": repr(name)}

    @server.tool
    def fail() -> str:
        raise ToolError("out of stock")

    server.include(Catalogue([Echo("echo")]))
    return server


async def test_right_programs_run(era):
    async with Client(shop([]), revision=era) as client:
        assert {"add", "run_code"} <= (await listed(client)).keys()
        for code, expected in [
            ("await add(a=1, b=2)", 3),
            ("import asyncio\nawait asyncio.gather(*[add(a=n) for n in range(100)])", list(range(1, 101))),
            ("import asyncio\nasync def main():\n    return await add(a=1)\nasyncio.run(main())", 2),
            ("\n    x = await add(a=1)\r\n    x  # indented\r\n", 2),
            ("x = 1; x + 1;", 2),
            ("x = await add(a=1)", None),
            ("x = 1\nif x: x; x", None),
            ("", None),
            ('row = await get_row(id=1)\nf"{row["name"]}!"', "row 1!"),
            ("(1,\n 2)", [1, 2]),
            ("f = add\nawait f(a=2)", 3),
            ("add = await add(a=1)\ntype = len = str = 5\nawait get_row(id=add)", {"id": 2, "name": "row 2"}),
            ("try:\n    await fail()\nexcept RuntimeError as e:\n    x = str(e)\nx", "fail failed: out of stock"),
            ("from __future__ import annotations\n1", 1),
            ("list(map(str, filter(None, [0, 1]))), format(1, '02')", [["1"], "01"]),
            ("import asyncio\ntask = asyncio.create_task(add(a=1))\nawait asyncio.wait([task])\nawait task", 2),
            ("[f'{id}{type}{input}' for id, (type, input) in [(1, (2, 3))]], type(1) is int", [["123"], True]),
            ("```python\nawait add(a=1)\n```", 2),
            ("rest = (n for n in [1, 2])\nnext(rest), list(rest), next((n for n in [] if n), 0)", [1, [2], 0]),
            # The checker cannot prove these right.
            (
                "row = await find_row(name=None)\nrow['name'], len(row), {**row}['id'], row.get('id') + 1",
                ["None", 2, 1, 2],
            ),
            ("import re\nawait add(a={'a': 1}.get('a'), b=int(re.search('[0-9]', 'a2').group()))", 3),
            ("row: dict = await get_row(id=1)\nrow['id']", 1),
            ("r = await get_row(id=1)\nr.pop('name')\nr.update(a=2)\nr['id'] = 'x'\nr['id'], r['a']", ["x", 2]),
            ("row = {'id': 1, 'name': 'a'}\nawait save(rows=[row]) + await add(a=row['id'])", 3),
            ("row = await get_row(id=1)\nawait save(rows=(row,), more=row, state='OPEN'.lower())", 1),
            ("given = {'rows': [], 'state': 'open'}\nawait save(**given)", 0),
            (
                "rows = [{'n': 1, 's': 'a'}]\nsum(r['n'] for r in rows), rows[0]['s'].upper(), rows[0]['n'] + 1",
                [1, "A", 2],
            ),
            ("row = await get_row(id=1)\nrow['rank'] = 2\n[row['rank']] + [row[k] for k in 'id'.split()]", [2, 1]),
            ("import random, time, asyncio\ntime.sleep(0)\nawait asyncio.sleep(0.06)\n0 <= random.random() < 1", True),
        ]:
            assert await value(client, code) == expected, code
        clocks = "import time\nfrom datetime import datetime, timezone\n"
        clocks += "[time.time(), datetime.now(timezone.utc).timestamp(), datetime.now().timestamp()]"
        assert all(abs(each - time.time()) < 60 for each in await value(client, clocks))
        assert await value(client, "import datetime\nstr(datetime.date.today())") >= "2026"


async def test_a_mistake_is_explained_before_anything_runs():
    ran = []
    async with Client(shop(ran)) as client:
        mistakes = [
            ("await add(a='1')", "Expected `int`", "async def add(*, a: int, b: int = ...) -> int"),
            ("await add(b=1)", "required parameter `a`"),
            ("await add(a=1, c=2)", "`c` does not match"),
            ("await add(1)", "keyword arguments only"),
            ("await add(a=None)", "None"),
            ("await add(a={'a': 'b'}.get('a'))", "str | None"),
            ("(await find_row()).name", 'write ["name"]'),
            ("(await find_row())['title']", 'Unknown key "title"'),
            ("text: str = await add(a=1)", "not assignable"),
            ("json.dumps(1)", "Write `import json`"),
            ("add(a=1)", "Write `await`"),
            ("get_row(id=1)['id']", "Write `await`"),
            ("await get_rows(id=1)", "similar names: get_row"),
            ("(await get_row(id=1))['title']", 'Unknown key "title"', "Its keys are: id, name"),
            ("await save(rows=[], state='gone')", "Literal"),
            ("await save(rows=[{'id': 1}])", "'name'"),
            ("await save(rows=[{'id': 'a', 'name': 'b'}])", 'key "id"'),
            ("await save(rows=[1])", "list[Row]"),
            ("import socket", "does not have this module"),
            ("return 1", "End with an expression"),
            ("await run_code(code='1')", "cannot call this tool"),
            ("def f(:", "Expected"),
            ("del {}['a']", "del"),
        ]
        await fails_with(client, [(f"await add(a=1)\n{code}", "line 2", *parts) for code, *parts in mistakes])
        await fails_with(client, [("# type: ignore\nawait add(a=1)\nawait add(a='')", "line 3")])
    assert ran == []


async def test_a_program_has_no_files_or_environment():
    async with Client(shop([])) as client:
        await fails_with(
            client,
            [
                (f"open({__file__!r}).read()", "PermissionError"),
                ("import pathlib\nlist(pathlib.Path('/').iterdir())", "PermissionError"),
                ("import os\nos.getenv('PATH')", "not supported"),
                ("import os\nos.environ", "not supported"),
                ("import os\nos.urandom(10**6)", "not supported"),
                ("await eval('__call_tool')('nothing', {})", "NameError"),
            ],
        )


async def test_values_arrive_unchanged_or_the_call_fails():
    server = shop([])
    exact = b'{"long":0.10000000000000000000001,"price":19.90,"big":123456789012345678901234567890}'
    results = {
        "numbers": {"content": [], "structuredContent": parse_json(exact)},
        "lines": {"content": [{"type": "text", "text": "1"}, {"type": "text", "text": "2"}]},
        "nothing": {"content": []},
    }
    for name, result in results.items():
        server.tool(lambda result=result: CallToolResult.from_wire(result), name=name, input_schema={"type": "object"})
    server.tool(lambda: ["a", Image(b"\0", "image/png")], name="picture")

    @server.tool
    def counts() -> dict[str, int]:
        return {"result": 1}

    async with Client(server) as client:
        given = {
            "big": 10**40,
            "float": 0.1 + 0.2,
            "whole": 1.0,
            "no": False,
            "null": None,
            "text": "é\0😀",
            "empty": {},
        }
        got = await value(client, f"(await echo(**{given!r}))['got']")
        assert repr(got) == repr(given)
        got = await value(client, "n = await numbers()\n(await echo(n=n, double=n['price'] * 2.0))['got']")
        assert Decimal(write_json(got["n"]["long"]).decode()) == Decimal("0.10000000000000000000001")
        assert (got["n"]["big"], got["double"]) == (123456789012345678901234567890, 39.8)
        image = {"type": "image", "data": "AA==", "mimeType": "image/png"}
        expected = ["1\n2", None, {"result": 1}, [{"type": "text", "text": "a"}, image]]
        assert await value(client, "await lines(), await nothing(), await counts(), await picture()") == expected
        before = "import datetime\nloop = []\nloop.append(loop)\ndeep = []\nfor _ in range(200): deep = [deep]\n"
        for bad, words in [
            ("float('nan')", "nan"),
            ("[float('inf')]", "inf"),
            ("{1}", "type set"),
            ("b'a'", "type bytes"),
            ("{1: 2}", "str(key)"),
            ("{'a': range(3)}", "type range"),
            ("{}.keys()", "dict_keys"),
            ("[add(a=1)]", "coroutine"),
            ("datetime.date(2020, 1, 1)", "date"),
            ("loop", "Circular"),
            ("deep", "nesting"),
        ]:
            await fails_with(client, [(before + bad, words), (f"{before}await echo(value={bad})", words, "line 6")])


async def test_what_is_printed_comes_back_after_the_result():
    async with Client(shop([])) as client:
        result = await call(client, "print('hello')\n'done'")
        assert [block.text for block in result.content] == ["done", "Printed:\nhello\n"]
        assert "Printed:\nhello" in await failure(client, "print('hello')\nint('a')")
        assert len((await call(client, "for _ in range(1000): print('x' * 1000)")).content[1].text) < 51_000


async def test_a_forgotten_await_or_result_is_pointed_out():
    async with Client(shop([])) as client:
        result = await call(client, "calls = [add(a=n) for n in range(2)]\nawait get_row(id=1)\n'done'")
        assert result.structured_content["notes"] == ["A call of add did not run, since it was never awaited."]
        (note,) = (await call(client, "result = await add(a=1)")).structured_content["notes"]
        assert "not an expression" in note
        assert "do not repeat them:\n1. add(a=1) -> 2" in note


async def test_names_and_descriptions_that_are_not_python():
    functions = {
        "get_item": "get_item_296490",
        "get-item": "get_item_e189d4",
        "get.item": "get_item_82acae",
        "class": "class_",
        "sum": "sum_",
        "help": "help",
        "2fa": "tool_2fa",
        "__call_tool": "call_tool_c06d62",
        "Any": "Any_",
        "поиск": "поиск",
        'a"): pass\nb': "a____pass_b",
    }
    description = '"""\nimport os\n\\N'
    schema = {**taking("from", "a-b", "a_b", "_id", "self", "list", "name"), "description": description}
    schema["properties"]["mode"] = {"enum": ['"]\n', "b"], "description": description, "title": "Exception"}
    server = coding(ToolSearch(embeddings=False))
    server.include(Catalogue([Echo(name, description, schema) for name in functions]))
    async with Client(server) as client:
        assert (await listed(client)).keys() == {"search_tools", "call_tool", "run_code"}
        for tool, function in functions.items():
            code = f"await {function}(from_=1, a_b=2, a_b_2=3, id=4, self=5, list=6, name=sum([7]), mode='\"]\\n')"
            got = {"from": 1, "a_b": 2, "a-b": 3, "_id": 4, "self": 5, "list": 6, "name": 7, "mode": '"]\n'}
            assert await value(client, code) == {"tool": tool, "got": got}
        found = await search(client, "get-item", limit=1)
        assert found[0]["signature"].startswith("async def get_item_e189d4(*, id: int = ..., a_b_2: int = ...")
        await fails_with(
            client,
            [
                ("await sum(name=1)", "The tool 'sum' is the function `sum_`"),
                ("await get-item()", "The tool 'get-item' is the function `get_item_e189d4`"),
                ("await help(from_=1, **{'from': 2})  # type: ignore", "two names"),
            ],
        )


async def test_a_name_that_was_shown_never_reaches_another_tool():
    class Source(Catalogue):
        is_down = False

        async def list(self, kind, ctx, cursor):
            if self.is_down:
                raise ConnectionError
            return await super().list(kind, ctx, cursor)

    async def programs_for(names):
        signatures = {name: (await search(client, name, limit=1))[0]["signature"] for name in names}
        return {name: f"await {text.removeprefix('async def ').split('(')[0]}()" for name, text in signatures.items()}

    sources = {name: Source([Echo(name)]) for name in ["get_item", "get-item", "get.item", "sum", "sum_"]}
    server = coding(ToolSearch(embeddings=False))
    for source in sources.values():
        server.include(source)
    async with Client(server) as client:
        programs = await programs_for(sources)
        for missing, source in sources.items():
            source.is_down = True
            assert "source is slow or down" in await failure(client, programs[missing])
            meanwhile = await programs_for(sources.keys() - {missing})
            for name in meanwhile:
                assert (await value(client, programs[name]))["tool"] == name
            source.is_down = False
            for name, code in meanwhile.items():
                if code == "await sum_()":  # it was alone under that name, which it now shares
                    assert f"'sum_' is the function `{programs[name][6:-2]}`" in await failure(client, code)
                else:
                    assert (await value(client, code))["tool"] == name
            tools, source.tools = source.tools, {}
            assert "was not run" in await failure(client, programs[missing])
            source.tools = tools
        sources["sum_"].is_down = True
        assert f"similar names: {programs['sum'][6:-2]}" in await failure(client, "await sum_()")


async def test_a_new_tool_does_not_take_over_a_short_name():
    server = coding()
    server.tool(lambda: "hyphen", name="get-item")
    async with Client(server) as client:
        assert await value(client, "await get_item()") == "hyphen"
        server.tool(lambda: "underscore", name="get_item")
        offered = (await failure(client, "await get_item()")).partition("similar names: ")[2].partition(".")[0]
        assert [await value(client, f"await {name}()") for name in offered.split(", ")] == ["hyphen", "underscore"]


async def test_a_large_signature_is_cut_to_size():
    schema = taking("leaf")
    for level in range(4):
        schema = {"type": "object", "properties": {f"key{level}{n}": schema for n in range(3)}}
    server = coding(ToolSearch(embeddings=False))
    server.include(Catalogue([Echo("deep", "", schema), Echo("wide", "", taking(*(f"k{n}" for n in range(150))))]))
    async with Client(server) as client:
        for name in ("deep", "wide"):
            signature = (await search(client, name, limit=1))[0]["signature"]
            assert f"async def {name}(" in signature
            assert len(signature) < 1600


async def test_a_program_has_the_callers_rights_and_hidden_tools_change_nothing():
    def company(has_secrets):
        rule = lambda ctx, feature: "secret" not in feature.tags or ctx.principal.subject == "ann"  # noqa: E731
        server = Server("company", extensions=[CodeMode(), ToolSearch(embeddings=False)], visible=rule)
        secrets = [Echo(name, tags={"secret"}) for name in ("pay_roll", "salaries")] if has_secrets else []
        for_page = Echo("refresh")
        for_page.model.meta = {"ui": {"visibility": ["app"]}}
        server.include(Catalogue([*secrets, Echo("pay-roll"), Echo("wipe", scopes={"admin"}), for_page]))
        return server

    async def seen_by_bob(server):
        async with Client(server, principal=Principal("ann")) as ann, Client(server, principal=Principal("bob")) as bob:
            programs = ["await pay_roll()", "await salaries()", "await salary()", "await wipe()", "await refresh()"]
            for_ann = [(await call(ann, code)).content[0].text for code in programs]
            return for_ann, [(await call(bob, code)).content[0].text for code in programs]

    for_ann, for_bob = await seen_by_bob(company(True))
    assert for_bob == (await seen_by_bob(company(False)))[1]
    assert "The tool 'pay_roll' is the function" in for_ann[0]
    assert "similar names: salaries" in for_ann[2]
    assert '"pay-roll"' in for_bob[0]
    assert "needs the scopes 'admin'" in for_bob[3]
    assert "`refresh` used when not defined" in for_bob[4]


async def test_on_an_included_server_tools_have_the_names_that_the_client_knows():
    inner, outer = coding(), Server("outer")
    inner.tool(lambda: "inner", name="who")
    outer.tool(lambda: "outer", name="who")
    outer.include(inner, prefix="in")
    async with Client(outer) as client:
        result = await client.call_tool("in_run_code", {"code": "await who(), await in_who()"})
        assert result.structured_content == {"result": ["outer", "inner"]}
        result = await client.call_tool("in_run_code", {"code": "await in_run_code(code='1')"})
        assert "cannot run another program" in result.content[0].text
