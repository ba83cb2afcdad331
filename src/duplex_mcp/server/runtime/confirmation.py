"""Showing the user a tool's call, so that it runs only if they accept."""

import re
import time

from duplex_mcp.protocol.errors import MissingCapabilityError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.include import MountedFeature
from duplex_mcp.server.features.paths import as_called
from duplex_mcp.server.forms import Form

MAX_SHOWN = 1_000_000
LONG = 1000  # characters, from which a host may well fold or cut the text

# Python counts these as printable, but they show as nothing: fillers, variation selectors and the blank of Braille.
_BLANK = "\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef"
_IS_BLANK = re.compile(f"[{_BLANK}]").match
# The second part finds spaces that would push the rest of a line out of sight.
_DOUBTFUL = re.compile(r"[^ -~]|(?<=\S) {40,}")


async def confirm(feature: MountedFeature, ctx: Context) -> None:
    """Raise unless the user accepts the call in `ctx`, whose arguments are those that the tool will get."""
    call = ctx._call
    assert call.served_by
    name, arguments = as_called(call.served_by[1], feature.original.name, ctx._params.get("arguments") or {})
    call.refusal, asked_at = "confirmation", time.monotonic()
    try:
        action = (await ctx.elicit(question_for(name, arguments), Form())).action
    except MissingCapabilityError as error:
        problem = f"The tool {name!r} runs only if the user confirms it, and this client cannot ask them"
        raise MissingCapabilityError(f"{problem}: {error.message}", error.data, code=error.code) from None

    async def tell_observers() -> None:
        for observer in ctx._services.observers:
            observer.confirmed(call, action, time.monotonic() - asked_at)

    if ctx._services.observers:  # as an effect, since a body that runs again gets the same answer in each round
        await call.channel.once("duplex-mcp/confirmation", tell_observers, tell_observers)
    if action != "accept":
        raise ToolError(f"The user did not confirm the call of {name!r}, so it was not run")
    call.refusal = None


def question_for(name: str, arguments: JSONObject) -> str:
    """All of the call, as JSON in which nothing is invisible. It is indented, which in Markdown makes it plain text."""
    import msgspec  # late, as most servers never ask

    lines = [name, *msgspec.json.format(dump(arguments)).decode().split("\n")]
    text = "\n".join(f"    {_DOUBTFUL.sub(_escaped, line)}" for line in lines)
    if len(text) > MAX_SHOWN:
        raise ToolError(f"The call of {name!r} was not run: a user cannot be shown more than {MAX_SHOWN} characters")
    size = f" They take {len(text):,} characters, and end with a line that has only }}." if len(text) > LONG else ""
    return f"Run this tool with these arguments?{size}\n\n{text}"


def _escaped(found: re.Match[str]) -> str:
    text = found[0]
    if len(text) == 1 and text.isprintable() and not _IS_BLANK(text):
        return text
    return "".join(rf"\u{unit}" for unit in text.encode("utf-16-be", "surrogatepass").hex(" ", 2).split())
