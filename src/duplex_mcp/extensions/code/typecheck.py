"""The type checker's findings, as words that a model can act on.

A program has no annotations, so the checker often knows less than its author. A finding is dropped if the program may
well be right: each tool validates its arguments anyway.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from duplex_mcp.extensions.code.functions import NAMESPACE, Functions, Stubs

MAX_FINDINGS = 10
MAX_SIGNATURES = 3
MAX_LINE_LENGTH = 300
MAX_KEYS_LENGTH = 2000

_FINDING = re.compile(r"^[^:\n]*:(\d+):(\d+): (error|warning)\[([a-z-]+)\] (.*)$", re.MULTILINE)
_MISMATCH = re.compile(r"[Ee]xpected `(.*)`, found `(.*)`$|with declared type `(.*)` on .*: value of type `(.*)`$")
_ANNOTATED = re.compile(r"^Object of type `(.*)` is not assignable to `(.*)`$")
_FUNCTION = re.compile(rf"`{NAMESPACE}\.(\w+)`")
# The sandbox has these, though its checker does not know them.
_RUNS_UNDECLARED = re.compile(
    r"^Name `(map|filter|format|[gs]etattr|hasattr|issubclass|(Import|ModuleNotFound|UnboundLocal|Unicode..code)Error)`"
    r"|^Module `asyncio` has no member `(create_task|wait|Task|ALL_COMPLETED|FIRST_COMPLETED|FIRST_EXCEPTION)`"
)
# A program may change a result like any dict.
_CHANGES_A_RESULT = re.compile(r"^Invalid assignment to key|^Cannot pop required|`<TypedDict with items")
_MODULES = {"asyncio", "base64", "collections", "datetime", "itertools", "json", "math", "random", "re", "time"}
_SAME_KIND = {"tuple": "list", "LiteralString": "str", "defaultdict": "dict", "Counter": "dict"}
_ADVICE = {
    "unused-awaitable": "Write `await` before the call.",
    "too-many-positional-arguments": "Tools take keyword arguments only.",
    "import-not-found": "The sandbox does not have this module.",
}


class Finding(NamedTuple):
    line: int
    column: int
    rule: str
    message: str


def findings_in(report: str, first_line: int, code: str, stubs: Stubs) -> list[Finding]:
    """The mistakes in a program, which began at `first_line` of what was checked."""
    lines = code.split("\n")
    found = [
        Finding(min(int(line) - first_line + 1, len(lines)), int(column), rule, message)
        for line, column, level, rule, message in _FINDING.findall(report)
        if int(line) >= first_line and (level == "error" or rule == "unused-awaitable")
    ]
    return [each for each in found if not _may_be_right(each, lines[each.line - 1], code, stubs)]


def _may_be_right(finding: Finding, line: str, code: str, stubs: Stubs) -> bool:
    _, column, rule, message = finding
    before, rest = line[: column - 1], line[column - 1 :]
    if line.startswith("from __future__ import"):  # the stubs come before it
        return True
    if _RUNS_UNDECLARED.search(message) or _CHANGES_A_RESULT.search(message):
        return True
    if rule == "invalid-assignment" and (found := _ANNOTATED.match(message)):
        return _may_fit(found[1], found[2], stubs, in_full=False)
    if rule in ("invalid-argument-type", "invalid-return-type"):
        if rest.startswith("**"):  # the checker tries the dict's values for every parameter
            return True
        if not (found := _MISMATCH.search(message)):
            return " | " in message
        expected, given = filter(None, found.groups())
        function, argument = _FUNCTION.search(message), re.match(r"\w*", rest)
        if given == "None":  # many schemas leave out the null that an optional argument or key takes
            if key := re.match(r'Invalid argument to key "(.*?)"', message):
                return bool(re.search(rf'\b{re.escape(key[1])}"?: NotRequired', stubs.source))
            if function and argument and argument[0] in stubs.optional.get(function[1], ()):
                return True
        if not function and " | " in given:  # as for `len`, whose `Sized` is no kind of JSON value
            return True
        is_written_out = bool(re.match(r"""\w+\s*=\s*\[\s*["'\d]""", rest))
        return _may_fit(given, expected, stubs, in_full=is_written_out)
    if rule == "invalid-key":
        if not (key := re.match(r'Unknown key "(.*?)" for', message)):  # a computed one
            return True
        name = re.escape(key[1])
        return bool(re.search(rf"""\[["']{name}["']\]\s*=(?!=)|\.(update|setdefault|pop)\(.*\b{name}\b""", code))
    # The values of {"id": 1, "name": "a"} are all taken for `int | str`, and what may be None seldom is.
    if rule == "unresolved-attribute":
        return " in union " in message
    if rule in ("unsupported-operator", "not-iterable"):
        return " | " in message
    if rule == "unknown-argument":
        return bool(re.search(r"\.update\([^(]*$", before))
    if rule == "not-subscriptable":  # it names only the member of the union that fails
        return "type `None`" in message
    # Only builtins have overloads, which those unions fail too. One that is called like a tool was mistaken for a tool.
    return rule == "no-matching-overload" and not (before.endswith("await ") or re.match(r"\w+\(\s*\w+=", rest))


def _may_fit(found: str, expected: str, stubs: Stubs, *, in_full: bool) -> bool:
    """Whether some value of the type found would do, or with `in_full` every one."""

    def members(node: ast.expr) -> Iterator[tuple[str, ast.expr]]:
        """Each member of a union, with the kind of JSON value that it is."""
        if isinstance(node, ast.BinOp):
            yield from members(node.left)
            yield from members(node.right)
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Literal":
            for value in _parameters(node):
                yield type(ast.literal_eval(value)).__name__, ast.Constant(ast.literal_eval(value))
        else:
            name = ast.unparse(node.value if isinstance(node, ast.Subscript) else node)
            yield "dict" if name in stubs.typed_dicts else _SAME_KIND.get(name, name), node

    def fits(given: ast.expr, wanted: ast.expr) -> bool:
        accepted = list(members(wanted))
        verdicts = (any(member_fits(*member, *each) for each in accepted) for member in members(given))
        return all(verdicts) if in_full else any(verdicts)

    def member_fits(kind: str, given: ast.expr, wanted_kind: str, wanted: ast.expr) -> bool:
        if {kind, wanted_kind} & {"Any", "Unknown"} or (kind, wanted_kind) == ("int", "float"):
            return True
        if kind != wanted_kind:
            return False
        if isinstance(given, ast.Constant) and isinstance(wanted, ast.Constant):
            return given.value == wanted.value
        if kind == "list" and isinstance(given, ast.Subscript) and isinstance(wanted, ast.Subscript):
            items = [item for item in _parameters(given) if ast.unparse(item) != "..."]
            return all(fits(item, _parameters(wanted)[0]) for item in items)
        return True

    try:
        return fits(*(ast.parse(text.replace("float*", "float"), mode="eval").body for text in (found, expected)))
    except (SyntaxError, ValueError, IndexError, RecursionError):  # the checker has notations of its own
        return False


def _parameters(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def explain(findings: list[Finding], code: str, stubs: Stubs, functions: Functions, left_out: frozenset[str]) -> str:
    """Each finding with its line and some advice, and then the signatures of the tools concerned."""
    lines, parts, concerned = code.split("\n"), ["The program was not run, since it has mistakes:"], list[str]()
    for number, _, rule, message in findings[:MAX_FINDINGS]:
        line, advice = lines[number - 1][:MAX_LINE_LENGTH], [_ADVICE.get(rule, "")]
        concerned += filter(None, map(functions.tool_named, _FUNCTION.findall(message)))
        for tool, function in functions.renamed_in(line).items():
            advice.append(f"The tool {tool!r} is the function `{function}`.")
            concerned.append(tool)
        if rule == "unresolved-reference" and (name := re.search("`(.*?)`", message)):
            if functions.tool_named(name[1]) in left_out:
                advice.append("A program cannot call this tool: call other tools by their own names.")
            elif name[1] in _MODULES:
                advice.append(f"Write `import {name[1]}` first.")
            elif similar := functions.similar_to(name[1][:100], left_out):
                advice.append(f"Tools with similar names: {', '.join(similar)}.")
        elif "`return` statement outside" in message:
            advice.append("End with an expression: its value is the result.")
        elif "CoroutineType" in message and rule != "unused-awaitable":
            advice.append(_ADVICE["unused-awaitable"])
        elif (name := re.match(r"Object of type `(\w+).*` has no attribute `(\w+)`", message)) and (
            name[1] in stubs.typed_dicts
        ):
            advice.append(f'It is a dict: write ["{name[2]}"].')
        elif rule == "invalid-key" and (name := re.search("TypedDict `(.*?)`", message)):
            keys = ", ".join(stubs.typed_dicts.get(name[1], ()))
            advice.append(keys and f"Its keys are: {keys[:MAX_KEYS_LENGTH]}.")
        text = message.replace(f"{NAMESPACE}.", "")[: 2 * MAX_LINE_LENGTH]
        parts += [" ".join([f"line {number}: {text}.", *filter(None, advice)]), f"    {line.strip()}"]
    if len(findings) > MAX_FINDINGS:
        parts.append(f"There are {len(findings) - MAX_FINDINGS} more.")
    for tool in [tool for tool in dict.fromkeys(concerned) if tool not in left_out][:MAX_SIGNATURES]:
        parts += ["", functions.signature(tool)]
    return "\n".join(parts)
