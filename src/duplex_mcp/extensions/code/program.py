"""One call of `run_code`: the check of its program, the run, and what the model is told.

A durable program keeps in its journal all that it learns from outside: each call's outcome, the order in which it got
them, the time and its random bytes. After a crash it runs from the top on those. docs/code.md has the format.
"""

import asyncio
import hashlib
import logging
import os
import re
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeAlias, TypeVar

from pydantic_monty import (
    AsyncFunctionSnapshot,
    AsyncFutureSnapshot,
    AsyncNameLookupSnapshot,
    ExternalResult,
    ExternalSettledResult,
    MontyComplete,
    MontyCrashedError,
    MontyError,
    MontyRuntimeError,
    MontySyntaxError,
    SourceRange,
)

from duplex_mcp.extensions.code import typecheck, values
from duplex_mcp.extensions.code.calls import ToolCall, ToolChannel, current_tool_call, record, report, shortened
from duplex_mcp.extensions.code.functions import functions_of
from duplex_mcp.extensions.code.sandbox import CHECK_SECONDS, Run, Sandboxes
from duplex_mcp.protocol.errors import MCPError, ToolError, limit_exceeded
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.values import parse_json, write_json
from duplex_mcp.server.context import Context, call_of, context_for, services_of
from duplex_mcp.server.features.catalog import catalog_of
from duplex_mcp.server.features.results import text_block
from duplex_mcp.server.features.tool_list import tools_of
from duplex_mcp.server.runtime.admission import RETRY_AFTER_KEY
from duplex_mcp.server.runtime.call import CLEAN_UP_SECONDS, Call, InnerChannel
from duplex_mcp.server.runtime.exchange import tool_failure

logger = logging.getLogger("duplex_mcp")

T = TypeVar("T")

FORMAT = 1
CALLS_AT_ONCE = 64
STEPS_PER_CALL = 10
"""A program may turn to the host this many times for each call that it may make: for the time, to sleep or to wait."""
SHORT_TEXT = 2000
MAX_PRINTED_LENGTH = 50_000
MAX_ERROR_LENGTH = 4000
MAX_RANDOM_BYTES = 4096

_Work: TypeAlias = Callable[[], Coroutine[Any, Any, ExternalSettledResult]]

_PROGRAM_FILE = "<python-input-1>"  # the prelude is the first input
_CLOCKS = ("time.time", "datetime.now", "date.today")


class Program:
    """A program, from its text to the result of `run_code`."""

    def __init__(self, ctx: Context, sandboxes: Sandboxes, code: str, *, durable: bool) -> None:
        services, self._call = services_of(ctx), call_of(ctx)
        running = next(each for each in catalog_of(ctx).with_includers() if each.owner.services is services)
        self._ctx = context_for(ctx, running)  # tools go by the names that the client knows
        self._limits = services.limits
        self._sandboxes = sandboxes
        self._code = _normalized(code)
        self._source = ""
        """The text that runs, which has a check of its result."""
        self._caller = self._call.exchange.caller.owner or self._call.exchange.charge.key.id
        self.is_durable = durable and self._call.channel.runs_again
        self.progress: float | None = None
        self._functions: JSONObject = {}
        self._calls: list[ToolCall] = []
        self._queued: dict[int, _Work] = {}
        self._tasks: dict[int, asyncio.Task[ExternalSettledResult]] = {}
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)
        self._argument_bytes = 0
        self._counts = Counter[str]()
        self._numbers: dict[int, int] = {}
        """The journal's number for each of the sandbox's futures."""
        self._awaited_at: SourceRange | None = None
        self._not_awaited: list[str] = []
        self._printed: list[str] = []
        self._printed_length = 0
        self._questions = 0
        self._deadline: asyncio.Timeout | None = None
        self._time_left = 0.0
        self._waits_for: Callable[[], bool] | None = None
        self._changed = asyncio.Event()

    async def run(self) -> JSONObject:
        if isinstance(self._call.channel, ToolChannel):  # each inner program would have limits of its own
            raise ToolError("A program cannot run another program")
        if len(self._code.encode()) > self._limits.program_bytes:
            raise ToolError(limit_exceeded("program_bytes", self._limits.program_bytes).message)
        try:
            value = await self._run_in_time()
        except asyncio.CancelledError:
            await self._tell_of_cancellation()
            raise
        except Exception as error:
            return tool_failure("\n\n".join(filter(None, [self._describe(error), self.report(), *self._notes()])))
        text = value if isinstance(value, str) else write_json(value).decode()
        if self._calls and value is None and self._source == self._code and not self._printed:
            calls = f"There is no result, since the program's last statement is not an expression.\n{self.report()}"
        else:
            calls = report([call for call in self._calls if call.state in ("queued", "running")])
        notes = list(filter(None, [calls, *self._notes()]))
        structured = {"result": value, "notes": notes} if notes else {"result": value}
        return {"content": list(map(text_block, [text, *notes])), "structuredContent": structured}

    async def _run_in_time(self) -> object:
        has_begun = self._is_recorded("program")
        try:
            with self._sandboxes.admit(self._caller, has_begun=has_begun):
                async with asyncio.timeout(self._limits.program_timeout) as self._deadline:
                    await self._prepare(has_begun)
                    return await self._execute()
        except TimeoutError:
            limit = self._limits.program_timeout
            raise ToolError(f"The program was stopped at the server's limit program_timeout ({limit:g} s)") from None
        finally:
            self._deadline = None
            await self._cancel_tasks()
            self._call.inner_channel = None

    # Before it runs

    async def _prepare(self, has_begun: bool) -> None:
        """A program that has begun keeps its functions, whatever has become of their tools."""
        stored = await self._recorded("program", None if has_begun else {"format": FORMAT, **await self._check()})
        if stored["format"] != FORMAT:
            raise ToolError(
                f"This program is stored in format {stored['format']}, and this worker reads format {FORMAT}: "
                "upgrade duplex-mcp on all workers"
            )
        self._functions = stored["functions"]
        self._call.inner_channel = self._open_channel
        if self.is_durable:
            self._call.channel.stay_alive(self)

    def _open_channel(self, outer: Call, name: str, call: Call) -> InnerChannel:
        if outer is self._call and current_tool_call.get(None) is None:  # made by middleware, not by the program
            return InnerChannel(outer, name, call)
        return ToolChannel(self, outer, name, call)

    async def _check(self) -> JSONObject:
        services, code = services_of(self._ctx), self._code
        tools = await tools_of(self._ctx)
        extensions = services.running_extensions().values()
        left_out = frozenset(name for each in extensions for name in getattr(each, "listed_tools", ()))
        stubs = await services.threads.run(lambda: functions_of(tools).stubs_for(code, left_out))
        try:
            findings, first_line = await self._sandboxes.check(self._caller, stubs.source, code)
        except TimeoutError:
            raise ToolError(f"The program's types were not checked within {CHECK_SECONDS:g} s: simplify it") from None
        read = partial(typecheck.findings_in, findings, first_line, code, stubs)
        if mistakes := await self._read(read, findings):
            explain = partial(typecheck.explain, mistakes, code, stubs, functions_of(tools), left_out)
            text = await services.threads.run(explain)
            missing = "\n\nSome tools are missing for now, since their source is slow or down." * tools.is_partial
            raise ToolError(text + missing)
        return {"functions": stubs.functions}

    async def _read(self, read: Callable[[], T], text: str) -> T:
        """A long text is read in a thread, so as not to hold up the event loop."""
        result: T = read() if len(text) < SHORT_TEXT else await services_of(self._ctx).threads.run(read)
        return result

    # While it runs

    async def _execute(self) -> object:
        limits = self._limits
        most_steps = STEPS_PER_CALL * max(limits.program_calls, 1000)
        self._source = await self._read(partial(values.with_checked_result, self._code, limits), self._code)
        run = Run(self._sandboxes, self._caller, self._call.exchange.charge, self._print, most_steps)
        try:
            await run.start(values.prelude(self._functions, self._code, limits), self._source)
            for _ in range(most_steps):
                if isinstance(run.step, MontyComplete):
                    await self._find_not_awaited(run)
                    return values.from_program(run.step.output, "The result", "program_output_bytes", limits)
                await self._advance(run)
            raise ToolError(f"The program was stopped, having waited or read the time {most_steps} times")
        except ValueError as error:
            raise ToolError(str(error)) from None
        finally:
            await run.close()

    async def _find_not_awaited(self, run: Run) -> None:
        """The type check misses a call that is assigned or put in a list, and the model would take it for done."""
        if self._functions and isinstance(counts := await run.variable(values.NOT_AWAITED), dict):
            self._not_awaited = [function for function in self._functions if counts.get(function)]

    async def _advance(self, run: Run) -> None:
        """Give the program what it has stopped for."""
        if isinstance(run.step, AsyncNameLookupSnapshot):
            run.step = await run.step.resume()
        elif isinstance(run.step, AsyncFutureSnapshot):
            self._awaited_at = run.step.position
            results = await run.wait_for(self._next_results(run.step.pending_call_ids))
            run.step = await run.step.resume(results)
        elif isinstance(run.step, AsyncFunctionSnapshot):
            answer = await self._answer_os(run, run.step) if run.step.is_os_function else self._queue_call(run.step)
            run.step = await (run.step.resume(answer) if answer else run.step.resume_not_handled())

    def _queue_call(self, step: AsyncFunctionSnapshot) -> ExternalResult:
        """Calls begin when the program waits, so that those of one `gather` ask their questions together."""
        function, given = step.args if len(step.args) == 2 else (None, None)
        is_call = step.function_name == values.HOST_FUNCTION and isinstance(given, dict)
        if not (is_call and isinstance(function, str) and function in self._functions):
            return {"exception": NameError(f"name {step.function_name!r} is not defined")}
        try:
            given = values.from_program(given, f"The arguments of {function}", "program_argument_bytes", self._limits)
            size = len(write_json(given))
        except ValueError as error:
            return {"exception": ValueError(str(error))}
        names = self._functions[function]["arguments"]
        arguments = {names.get(name, name): value for name, value in given.items()}
        if len(arguments) < len(given):
            return {"exception": TypeError(f"{function}() got one argument under two names")}
        if len(self._calls) >= self._limits.program_calls:
            raise limit_exceeded("program_calls", self._limits.program_calls)
        self._count_arguments(size)
        text = ", ".join(f"{name}={_brief(value)}" for name, value in given.items())
        self._calls.append(call := ToolCall(len(self._calls) + 1, function, shortened(text)))
        return self._queue(step, partial(self._call_tool, call, arguments, size))

    def _queue(self, step: AsyncFunctionSnapshot, work: _Work) -> ExternalResult:
        number = self._numbers[step.call_id] = len(self._numbers) + 1
        self._queued[number] = work
        return {"future": ...}

    def _count_arguments(self, size: int) -> None:
        """One value in the sandbox becomes a copy here for each call that it is passed to."""
        charge = self._call.exchange.charge
        if self._argument_bytes + size > self._limits.program_memory_bytes:
            raise limit_exceeded("program_memory_bytes", self._limits.program_memory_bytes)
        if size > 0 and (refusal := charge.refusal(size)):
            raise refusal
        self._argument_bytes += size
        charge.add(size)

    async def _call_tool(self, call: ToolCall, arguments: JSONObject, size: int) -> ExternalSettledResult:
        function, key = self._functions[call.function], f"call {call.number}"
        try:
            if self.is_durable:
                digest = hashlib.sha256(write_json([function["tool"], arguments])).hexdigest()[:32]
                if (await self._recorded(f"{key} is", digest)) != digest:
                    raise _diverged()
            if self._is_recorded(key):
                outcome = parse_json((await self._recorded(key)).encode())
                self._note_outcome(call, outcome)
            else:
                async with self._slots:
                    await self._keep_to_rate_limit()
                    call.state = "running"
                    outcome = await self._outcome_of(call, function, arguments)
                self._note_outcome(call, outcome)
                if self.is_durable:
                    await self._recorded(key, write_json(outcome).decode())
        finally:
            self._count_arguments(-size)
        if "error" in outcome:
            return {"exception": RuntimeError(f"{call.function} failed: {outcome['error']}")}
        return {"return_value": values.for_program(outcome["value"])}

    async def _keep_to_rate_limit(self) -> None:
        """A call counts as it would if the client made it."""
        while True:
            try:
                return services_of(self._ctx).calls.check_rate(self._call.exchange.charge.key)
            except MCPError as refusal:
                await asyncio.sleep(refusal.data[RETRY_AFTER_KEY])

    async def _outcome_of(self, call: ToolCall, function: JSONObject, arguments: JSONObject) -> JSONObject:
        current_tool_call.set(call)
        try:
            result = await self._ctx.call_tool(function["tool"], arguments)
            outcome = values.outcome_of(result.to_wire(), unwraps=function["unwraps"])
        except MCPError as error:
            data = "" if error.data is None else f" {shortened(write_json(error.to_wire()['data']).decode(), 2000)}"
            outcome = {"error": error.message + data}
        except ValueError as error:
            outcome = {"error": str(error)}
        return {**outcome, "restarted": True} if call.was_restarted else outcome

    def _note_outcome(self, call: ToolCall, outcome: JSONObject) -> None:
        call.state = "failed" if "error" in outcome else "completed"
        call.outcome = _brief(outcome["error"] if "error" in outcome else outcome["value"])
        call.was_restarted = "restarted" in outcome

    async def _next_results(self, futures: list[int]) -> dict[int, ExternalSettledResult]:
        """Start what is queued, and wait for some of what the program awaits."""
        tasks, awaited = self._tasks, {self._numbers[future]: future for future in futures}
        for number, work in self._queued.items():
            tasks[number] = asyncio.create_task(work())
            tasks[number].add_done_callback(lambda _: self._changed.set())
        self._queued.clear()
        key = self._next_key("wait") if len(awaited) > 1 else None  # only a choice needs recording
        if key and self._is_recorded(key):
            ready = await self._recorded(key)
            if not awaited.keys() >= set(ready):
                raise _diverged()
            await self._wait_until(lambda: all(tasks[number].done() for number in ready))
        else:
            await self._wait_until(lambda: any(tasks[number].done() for number in awaited))
            ready = sorted(number for number in awaited if tasks[number].done())
            if key:
                await self._recorded(key, ready)
        return {awaited[number]: tasks.pop(number).result() for number in ready}

    async def _wait_until(self, is_done: Callable[[], bool]) -> None:
        self._waits_for = is_done
        while not is_done():
            self._changed.clear()
            await self._changed.wait()
        self._waits_for = None

    async def _answer_os(self, run: Run, step: AsyncFunctionSnapshot) -> ExternalResult | None:
        """A program may read the time, sleep and draw random numbers. With None, it is refused what it asks for."""
        name, argument = step.function_name, step.args[0] if step.args else None
        if name in _CLOCKS:
            now = await run.wait_for(self._recorded(self._next_key("time"), time.time()))
            moment = datetime.fromtimestamp(now, UTC)
            if name == "datetime.now":
                return {"return_value": moment.astimezone(argument) if argument else moment.replace(tzinfo=None)}
            return {"return_value": now if name == "time.time" else moment.date()}
        if name == "os.urandom" and isinstance(argument, int) and 0 <= argument <= MAX_RANDOM_BYTES:
            drawn = await run.wait_for(self._recorded(self._next_key("random"), os.urandom(argument).hex()))
            return {"return_value": bytes.fromhex(drawn)}
        if name == "time.sleep":
            return await run.wait_for(self._sleep(self._next_key("sleep"), argument))
        if name == "asyncio.sleep":
            return self._queue(step, partial(self._sleep, self._next_key("sleep"), argument))
        return None

    async def _sleep(self, key: str, seconds: Any) -> ExternalSettledResult:
        end = await self._recorded(key, time.time() + min(seconds, self._limits.task_timeout))
        await asyncio.sleep(max(0.0, end - time.time()))
        return {"return_value": None}

    def _print(self, stream: str, text: str) -> None:
        if self._printed_length < MAX_PRINTED_LENGTH:
            self._printed.append(text[: MAX_PRINTED_LENGTH - self._printed_length])
        self._printed_length += len(text)

    def count_questions(self, call: ToolCall, change: int) -> None:
        """The time limit stands still while the client has a question."""
        call.questions += change
        self._questions += change
        if (deadline := self._deadline) is None or deadline.expired():
            return
        now, end = asyncio.get_running_loop().time(), deadline.when()
        if self._questions and end is not None:
            self._time_left = end - now
            deadline.reschedule(None)
        elif not self._questions:
            deadline.reschedule(now + self._time_left)

    # The journal

    def _next_key(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind} {self._counts[kind]}"

    def _is_recorded(self, key: str) -> bool:
        return self.is_durable and self._call.channel.has_effect(key)

    async def _recorded(self, key: str, value: object = None) -> Any:
        """The value that the program had here before a crash, or else this one."""
        return await record(self._call.channel, key, value) if self.is_durable else value

    def is_idle(self) -> bool:
        """Whether it can do nothing more without an answer."""
        if self._deadline is None:  # it has ended, and was part of a larger call
            return True
        asking = sum(bool(call.questions) for call in self._calls)
        running = sum(not task.done() for task in self._tasks.values())
        return running <= asking and self._waits_for is not None and not self._waits_for()

    # When it has ended

    async def _cancel_tasks(self) -> None:
        """The sandbox leaves a program's calls running."""
        for task in self._tasks.values():
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=CLEAN_UP_SECONDS)

    def report(self) -> str:
        return report(self._calls)

    async def _tell_of_cancellation(self) -> None:
        """A request that its client has cancelled gets no response, so then the report is only a log message."""
        if not self._call.outermost.is_paused and (text := self.report()):
            self._call.outermost.add_to_ending(text)
            with suppress(MCPError, TimeoutError):
                async with asyncio.timeout(1):
                    await self._ctx.warning(f"The program was cancelled.\n{text}", logger="run_code")

    def _notes(self) -> list[str]:
        notes = [
            f"The server restarted while call {call.number}, of {call.function}, waited for an answer. That call ran "
            "again from its start, so what it did before its question may have been done twice."
            for call in self._calls
            if call.was_restarted
        ]
        notes += [f"A call of {function} did not run, since it was never awaited." for function in self._not_awaited]
        if self._printed:
            cut = self._printed_length - MAX_PRINTED_LENGTH
            notes.append(f"Printed:\n{''.join(self._printed)}" + f"\n({cut} more characters are left out)" * (cut > 0))
        return notes

    def _lines_of(self, error: MontyRuntimeError | MontySyntaxError) -> list[int]:
        """The traceback of a tool's error under `gather` has no line of the program, so that of its wait is taken."""
        numbers = [frame.line for frame in error.traceback() if frame.filename == _PROGRAM_FILE]
        if not numbers and (position := self._awaited_at) and position.filename == _PROGRAM_FILE:
            return [self._source.encode().count(b"\n", 0, position.start) + 1]
        return numbers

    def _describe(self, error: Exception) -> str:
        limits = self._limits
        if isinstance(error, MontyCrashedError) and error.timed_out:
            return f"The program was stopped at the server's limit program_cpu ({limits.program_cpu:g} s)"
        if isinstance(error, MontyRuntimeError | MontySyntaxError):
            message = error.display("type-msg")
            if re.match(r"TimeoutError: .*time limit exceeded", message):
                message = f"It reached the server's limit program_cpu ({limits.program_cpu:g} s)"
            elif message.startswith("MemoryError"):
                message = f"It reached the server's limit program_memory_bytes ({limits.program_memory_bytes})"
            lines = self._code.rstrip().split("\n")
            numbers = [min(number, len(lines)) for number in self._lines_of(error)]
            places = [f"line {number}: {shortened(lines[number - 1].strip())}" for number in dict.fromkeys(numbers)]
            return "\n".join([f"The program failed. {shortened(message, MAX_ERROR_LENGTH)}", *places[-5:]])
        if isinstance(error, MontyError):
            logger.error("The sandbox of a program failed: %.2000s", error)
            return "The program was lost, since its sandbox crashed. Other programs are not affected."
        if isinstance(error, MCPError | ToolError):
            return str(error)
        logger.error("A program could not be run", exc_info=error)
        return "The program was stopped by an internal error. The server's log has the cause."


def _normalized(code: str) -> str:
    code = re.sub(r"\r\n?", "\n", code.removeprefix("\ufeff"))
    if fenced := re.fullmatch(r"(\n*)```(?:py|python3?)?(\n.*\n)```\s*", code, re.DOTALL):
        code = fenced[1] + fenced[2]  # each line keeps its number
    return textwrap.dedent(code) if re.match(r"\n*[ \t]", code) else code


def _brief(value: object) -> str:
    return shortened(write_json(value)[:2000].decode(errors="ignore"))


def _diverged() -> ToolError:
    return ToolError("The program cannot go on: after a restart it did not repeat the steps that it had taken")
