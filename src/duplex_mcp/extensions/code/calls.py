"""The calls that a program makes of tools, and the channel through which those reach the user.

In a durable program each call's outcome is an effect in the journal. So is each change in an unfinished call's state,
which says after a crash whether that call may run again.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from duplex_mcp.protocol.errors import ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.channels.base import ClientChannel
from duplex_mcp.server.runtime.call import Call, InnerChannel
from duplex_mcp_types.method_names import NOTIFICATIONS_PROGRESS

REPORT_LENGTH = 20_000
MIN_PART_LENGTH = 30
MAX_PART_LENGTH = 300


@dataclass(eq=False, slots=True)
class ToolCall:
    """One call by a program. `arguments` and `outcome` are shortened text, for the report."""

    number: int
    function: str
    arguments: str
    state: Literal["queued", "running", "completed", "failed"] = "queued"
    outcome: str = ""
    questions: int = 0
    """Those that wait for an answer."""
    was_restarted: bool = False


current_tool_call: ContextVar[ToolCall] = ContextVar("duplex_mcp_tool_call")

_HEADINGS = {
    "completed": "These calls completed, so do not repeat them:",
    "failed": "These calls failed:",
    "running": "These calls had not finished, and are cancelled. They may have had an effect:",
    "queued": "These calls did not start:",
}


def report(calls: Sequence[ToolCall]) -> str:
    """What became of each call. The more there are, the less is shown of each."""
    width = min(max(REPORT_LENGTH // (2 * len(calls) or 1), MIN_PART_LENGTH), MAX_PART_LENGTH)

    def line(call: ToolCall) -> str:
        outcome = f" -> {shortened(call.outcome, width)}" if call.outcome else ""
        return f"{call.number}. {call.function}({shortened(call.arguments, width)}){outcome}"

    parts = []
    for state, heading in _HEADINGS.items():
        if lines := [line(call) for call in calls if call.state == state]:
            parts += [heading, *lines]
    return "\n".join(parts)


def shortened(text: str, width: int = MAX_PART_LENGTH) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _any_value() -> Any:
    """Its annotation tells the journal to keep any data."""


async def record(channel: ClientChannel, key: str, value: object = None, error: Exception | None = None) -> Any:
    """Add an outcome to the journal. If that has an unread one under this key, it is returned or raised instead."""

    async def outcome() -> object:
        if error:
            raise error
        return value

    return await channel.once(key, _any_value, outcome)


class CallingProgram(Protocol):
    """The program that makes the calls."""

    is_durable: bool
    progress: float | None
    """The last that the client was told."""

    def count_questions(self, call: ToolCall, change: int) -> None: ...


class ToolChannel(InnerChannel):
    """The channel of a tool that a program calls, and of the tools that this one calls in turn."""

    def __init__(self, program: CallingProgram, outer: Call, name: str, call: Call) -> None:
        self._program = program
        self._is_nested = isinstance(outer.channel, ToolChannel)
        self._tool = name.partition(":")[0]
        if isinstance(outer.channel, ToolChannel):
            self._tool_call: ToolCall = outer.channel._tool_call
        else:  # after a crash the finished calls are not made again, so counting them would give another name
            self._tool_call = current_tool_call.get()
            name = f"{self._tool}:{self._tool_call.number}"
        super().__init__(outer, name, call)
        self._questions = 0
        self._keeps_state = False
        call.inner_channel = outer.inner_channel

    async def notify(self, method: str, params: JSONObject) -> None:
        """Each tool counts its progress from the start, and that of one request must only grow."""
        if method == NOTIFICATIONS_PROGRESS and not self._is_nested:
            if (last := self._program.progress) is not None and params["progress"] <= last:
                params = {name: value for name, value in params.items() if name != "total"} | {"progress": last + 1}
            self._program.progress = params["progress"]
        await super().notify(method, params)

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        if self._program.is_durable:  # two calls that ask the same must not share an answer
            key = key or "question"
        self._questions += 1
        try:
            if self._questions == 1:
                await self._note("asking")
            return await self._ask(method, params, key, timeout)
        finally:
            self._questions -= 1
            if not self._questions and not self._outer.outermost.over:
                await self._note("running")

    async def _ask(self, method: str, params: JSONObject, key: str | None, timeout: float) -> JSONObject:
        if self._is_nested:  # the outermost tool's channel counts it
            return await super().request(method, params, key=key, timeout=timeout)
        self._program.count_questions(self._tool_call, 1)
        try:
            return await super().request(method, params, key=key, timeout=timeout)
        finally:
            self._program.count_questions(self._tool_call, -1)

    async def run_once(self, run: Callable[[], Awaitable[JSONObject]], definition: JSONObject) -> JSONObject:
        """Run a tool that was written to run once. It may ask, since a durable program stays alive meanwhile."""
        journal, result = self._outer.channel, dict[str, Any]()
        self.is_effect = journal.has_effect(self.name)
        if not self.is_effect:
            await self._begin(definition.get("annotations") or {})
            try:
                result = await run()
            except Exception as error:
                if self._is_nested:
                    await record(journal, self.name, error=error)
                raise
        return await record(journal, self.name, result) if self._is_nested else result  # the program keeps the rest

    async def _begin(self, hints: JSONObject) -> None:
        """Refuse to run a call again that a crash interrupted, unless it was waiting for the user or is harmless."""
        if hints.get("readOnlyHint") or hints.get("idempotentHint"):
            return
        self._keeps_state, state = True, None
        while self._outer.channel.has_effect(f"{self.name} state"):
            state = await record(self._outer.channel, f"{self.name} state")
        if state == "running" or (state and hints.get("idempotentHint") is False):
            raise ToolError(
                f"The server stopped while {self._tool!r} was running. It was not run again, since it may have had "
                "its effect: find out before you repeat it."
            )
        self._tool_call.was_restarted |= state is not None
        await self._note("running")

    async def _note(self, state: Literal["running", "asking"]) -> None:
        if self._keeps_state:
            await record(self._outer.channel, f"{self.name} state", state)
