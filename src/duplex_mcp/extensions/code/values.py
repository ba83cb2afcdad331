"""Values on their way into and out of a program. They arrive unchanged, or are refused.

The sandbox hands over what it cannot convert, such as a range or a function, as its repr. So each value is checked
inside the sandbox first. A program could undo that check, so the host has one of its own.
"""

import builtins
import io
import keyword
import math
import re
import tokenize
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from duplex_mcp.limits import Limits
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.values import write_for_validation
from duplex_mcp_types.json_data import ExactFloat, parse_float

HOST_FUNCTION = "__call_tool"
NOT_AWAITED = "__not_awaited"
"""The variable that counts, for each function, the calls that were written and have not been awaited."""

_BUILTINS = {name for name in dir(builtins) if not (name.startswith("_") or keyword.iskeyword(name))}
_LOOP_TARGET = re.compile(r"\bfor\b(?=([\w\s,*()\[\]]{1,300}?)\bin\b)")
_ADVICE = "Convert it first, as with list(), sorted() or str()"

# Its builtins are bound early, since a program may use their names for variables.
_PRELUDE = f"""\
def __make_check(type=type, len=len, str=str):
    from decimal import Decimal
    from json import dumps

    def check(value, what, limit_name, limit):
        def other(part):
            if type(part).__name__ == "coroutine":
                raise TypeError(what + " cannot hold a coroutine. Write `await` before the call.")
            if type(part) is not Decimal:
                raise TypeError(what + " cannot hold a value of the type " + type(part).__name__ + ". {_ADVICE}.")
            return str(part)

        if len(dumps(value, default=other, ensure_ascii=False, separators=(",", ":"))) > limit:
            raise ValueError(what + " would exceed the server's limit " + limit_name + " (" + str(limit) + ")")
        return value

    return check

__check = __make_check()

{NOT_AWAITED} = {{}}

def __tool(name):
    async def run(arguments):
        {NOT_AWAITED}[name] -= 1
        __check(arguments, "The arguments of " + name, "program_argument_bytes", __argument_bytes)
        return await {HOST_FUNCTION}(name, arguments)

    def call(**arguments):
        {NOT_AWAITED}[name] = {NOT_AWAITED}.get(name, 0) + 1
        return run(arguments)

    return call
"""
# The sandbox makes a list of a generator expression, which its own `next` refuses.
_NEXT = """\
def __make_next(next=next, type=type, list=list, iter=iter):
    def take(items, *default):
        return next(iter([items.pop(0)] if items else []) if type(items) is list else items, *default)

    return take

next = __make_next()
"""


def prelude(functions: Iterable[str], code: str, limits: Limits) -> str:
    """What runs before a program, and defines its functions."""
    lines = [f"{name} = __tool({name!r})" for name in functions]
    lines += [_NEXT] if "next" in code else []
    # In a comprehension at the top level, as in `[id for id in ids]`, the sandbox takes a variable that is named like a
    # builtin for that builtin, unless the name is also a global.
    targets = {name for target in _LOOP_TARGET.findall(code) for name in re.findall(r"\w+", target)}
    lines += [f"try: {name} = {name}\nexcept NameError: pass" for name in sorted(targets & _BUILTINS)]
    return "\n".join([_PRELUDE, f"__argument_bytes = {limits.program_argument_bytes}", *lines, "None"])


_STARTS_EXPRESSION = {"await", "lambda", "not", "None", "True", "False"}
_COMPOUND = {"async", "class", "def", "elif", "else", "except", "finally", "for", "if", "try", "while", "with"}
_SKIPPED = (tokenize.COMMENT, tokenize.NL, tokenize.ENDMARKER)


def with_checked_result(code: str, limits: Limits) -> str:
    """The program with a check of its last expression. Each line keeps its number."""
    if (start := _last_expression(code)) is None:
        return code
    lines, (row, column) = code.split("\n"), start
    lines[row - 1] = f"{lines[row - 1][:column]}__result = {lines[row - 1][column:]}"
    return "\n".join(
        [*lines, f"__check(__result, 'The result', 'program_output_bytes', {limits.program_output_bytes})"]
    )


def _last_expression(code: str) -> tuple[int, int] | None:
    """Where it starts. Tokens are read and not a tree, since the sandbox may know newer syntax than this Python."""
    statements: list[list[tokenize.TokenInfo]] = []  # of the latest line, without what is inside brackets
    indent = brackets = 0
    is_new_line = is_new_statement = is_top_level = True
    try:
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            if token.type in (tokenize.INDENT, tokenize.DEDENT):
                indent += 1 if token.type == tokenize.INDENT else -1
            elif token.type == tokenize.NEWLINE or token.exact_type == tokenize.SEMI:
                is_new_line, is_new_statement = token.type == tokenize.NEWLINE, True
            elif token.type not in _SKIPPED:
                if is_new_line:
                    statements, is_top_level = [], not indent and token.string not in _COMPOUND
                if is_new_statement:
                    statements.append([])
                is_new_line = is_new_statement = False
                if not brackets:
                    statements[-1].append(token)
                if token.type == tokenize.OP:
                    brackets += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
    except (tokenize.TokenError, SyntaxError):
        return None
    if not (statements and is_top_level):
        return None
    first = statements[-1][0]
    if keyword.iskeyword(first.string) and first.string not in _STARTS_EXPRESSION:
        return None
    for token in statements[-1]:
        if token.string == "lambda":
            break
        if token.type == tokenize.OP and token.string[-1] in "=:" and token.string not in ("==", "!=", "<=", ">="):
            return None
    return first.start


def from_program(value: object, what: str, limit_name: str, limits: Limits) -> Any:
    """A program's value as JSON data, or a ValueError. A tuple becomes an array, and a Decimal the same number."""
    limit = room = getattr(limits, limit_name)

    def converted(part: object, depth: int) -> object:
        nonlocal room
        room -= len(part) + 1 if isinstance(part, str) else 1
        if room < 0:
            raise ValueError(f"{what} would exceed the server's limit {limit_name} ({limit})")
        if part is None or isinstance(part, str | int):
            return part
        if isinstance(part, float | Decimal):
            if not (part.is_finite() if isinstance(part, Decimal) else math.isfinite(part)):
                raise ValueError(f"{what} cannot hold {part}, which JSON does not have")
            return _number(str(part)) if isinstance(part, Decimal) else part
        if depth >= limits.nesting:
            raise ValueError(f"{what} would exceed the server's limit nesting ({limits.nesting})")
        if isinstance(part, list | tuple):
            return [converted(item, depth + 1) for item in part]
        if not isinstance(part, dict):
            raise ValueError(f"{what} cannot hold a value of the type {type(part).__name__}. {_ADVICE}.")
        for key in part:
            if not isinstance(key, str):
                raise ValueError(f"{what} cannot hold the key {key!r:.50}, since JSON's keys are text. Use str(key).")
            room -= len(key)
        return {key: converted(item, depth + 1) for key, item in part.items()}

    return converted(value, 3)  # the message around it counts too


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else parse_float(text)


def for_program(data: Any) -> Any:
    """JSON data with a Decimal for each number that a float would round."""

    def converted(part: object) -> object:
        if isinstance(part, dict):
            return {key: converted(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(converted, part))
        if isinstance(part, ExactFloat):
            exact = Decimal(part.text)
            return float(part) if exact == Decimal(repr(float(part))) else exact
        return part

    return converted(data) if write_for_validation(data)[1] else data


def outcome_of(result: JSONObject, *, unwraps: bool) -> JSONObject:
    """What a function gives for its tool's result: a `value`, or the text of an `error`."""
    content, structured = result.get("content") or [], result.get("structuredContent")
    texts = [block["text"] for block in content if block["type"] == "text"]
    if result.get("isError"):
        return {"error": "\n".join(texts) or (str(structured) if structured is not None else "It gave no reason")}
    if structured is not None:
        is_wrapped = unwraps and isinstance(structured, dict) and structured.keys() == {"result"}
        return {"value": structured["result"] if is_wrapped else structured}
    if len(texts) < len(content):
        return {"value": content}
    return {"value": "\n".join(texts) if texts else None}
