"""`duplex-mcp call`, `read` and `prompt`: each sends one request, and shows what the server sends back."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from duplex_mcp.cli.input import GivenAnswers, UnansweredError, put_to_user, read_arguments, suggest
from duplex_mcp.cli.target import Target, client_command, tools_of, valid_entries
from duplex_mcp.cli.terminal import Terminal, exact_bytes, failure, harmless, is_piped, print_exact, print_json
from duplex_mcp.client import Client
from duplex_mcp.protocol.errors import MCPError, RemoteError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.values import decode_base64
from duplex_mcp_types import (
    ElicitRequestParams,
    ElicitResult,
    LoggingLevel,
    LoggingLevelName,
    LoggingMessageNotificationParams,
    ProgressNotificationParams,
    Prompt,
    to_wire,
)
from duplex_mcp_types.matrix import SESSION_REVISIONS

F = TypeVar("F", bound=Callable[..., Any])

ROOTS_PAUSE = 0.5
"""A session's server may fetch the roots as it starts, and has no way to say when it has put them to use."""

_LEVEL_STYLES = {"debug": "dim", "info": "blue", "notice": "green", "warning": "yellow"}

_OPTIONS = [
    click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON."),
    click.option(
        "--log-level",
        type=click.Choice(get_args(LoggingLevelName)),
        default="info",
        show_default=True,
        metavar="LEVEL",
        help="The least severe of the server's logs to show.",
    ),
    click.option(
        "--root",
        "roots",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        multiple=True,
        metavar="DIR",
        help="A folder that the server may work in. Repeatable.",
    ),
    click.option(
        "--answer", "answers", multiple=True, metavar="NAME=VALUE", help="For a question's field. Repeatable."
    ),
    click.option(
        "--default", "defaulted", multiple=True, metavar="NAME", help="A field to leave at its default. Repeatable."
    ),
    click.option("--yes", is_flag=True, help="Accept each question that needs no answer, such as a confirmation."),
]


def request_options(command: F) -> F:
    """Add `as_json`, and the options of `Display`."""
    for option in reversed(_OPTIONS):
        option(command)
    return command


class _Bar(Progress):
    """A progress bar that is drawn only on a terminal, and is gone when the request ends."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__(
            SpinnerColumn(),
            BarColumn(bar_width=24),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=terminal.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def start(self) -> None:
        if self.console.is_interactive:
            super().start()

    def stop(self) -> None:
        if self.console.is_interactive:
            super().stop()


class Display:
    """The progress, logs and questions of one request, on standard error."""

    def __init__(
        self,
        target: Target,
        label: str,
        *,
        log_level: str,
        roots: Sequence[Path],
        answers: Sequence[str],
        defaulted: Sequence[str],
        yes: bool,
    ) -> None:
        self.bar = _Bar(target.terminal)
        self._server = "The server"
        self._target = target
        self._terminal = target.terminal
        self._label = label
        self._task = self.bar.add_task(harmless(label), total=None)
        self._asking = asyncio.Lock()
        self._log_level = LoggingLevel(log_level)
        self._roots = roots
        self._answers = GivenAnswers(answers, accepts=yes, defaulted=defaulted)
        self._unanswered: UnansweredError | None = None

    @asynccontextmanager
    async def connect(self, *, tasks: bool = False) -> AsyncIterator[Client]:
        async with self._target.connect(
            on_elicit=self._elicit,
            url_elicitation=True,
            on_log=self._log,
            log_level=self._log_level,
            roots=self._roots or None,
            tasks=tasks,
        ) as client:
            if client.server_info:
                self._server = client.server_info.name
            if self._roots and client.revision in SESSION_REVISIONS:
                await asyncio.sleep(ROOTS_PAUSE)
            try:
                yield client
            finally:
                if self._unanswered:  # whatever the server made of the cancellation, it is not what was asked for
                    raise failure(str(self._unanswered))
        if unused := self._answers.unused():
            self._terminal.say((f"No question asked for {', '.join(unused)}.", "yellow"))

    def progress(self, report: ProgressNotificationParams) -> None:
        amount = f"{report.progress:.12g}/{report.total:.12g}" if report.total else f"{report.progress:.12g}"
        message = " ".join((report.message or self._label).split())
        if self._terminal.console.is_interactive:
            description = harmless(message if report.total else f"{message} ({amount})")
            self.bar.update(
                self._task, completed=report.progress, total=report.total or None, description=f"{description:.200}"
            )
        else:
            self._terminal.say(f"[{amount}] {message}")

    def _log(self, entry: LoggingMessageNotificationParams) -> None:
        level = LoggingLevel(entry.level).value
        text = entry.data if isinstance(entry.data, str) else json.dumps(entry.data, ensure_ascii=False)
        source = f"{entry.logger}: " if entry.logger else ""
        self._terminal.say((f"{level:<7} ", _LEVEL_STYLES.get(level, "bold red")), (source, "dim"), text)

    async def _elicit(self, request: ElicitRequestParams) -> ElicitResult:
        async with self._asking:
            self.bar.stop()
            answer = ElicitResult(action="cancel")
            try:
                if not self._unanswered:
                    answer = await put_to_user(self._terminal, self._server, request, self._answers)
            except UnansweredError as error:
                self._unanswered = error
            self.bar.start()
            return answer


@contextmanager
def keeping_refused_result(as_json: bool) -> Iterator[None]:
    """With --json, a result that the client refuses is still printed, since its work has been done."""
    try:
        yield
    except MCPError as error:
        if isinstance(error, RemoteError) or not (isinstance(error.data, dict) and "result" in error.data):
            raise
        if as_json:
            print_json(error.data["result"])
        raise failure(f"{error.message:.2000}" + ("" if as_json else ". --json prints it as it came.")) from None


def print_blocks(blocks: Sequence[JSONObject]) -> None:
    """Print content blocks, with a newline between them. A pipe gets the bytes of a binary block that is alone."""
    if is_piped() and len(blocks) == 1 and _base64_of(blocks[0]) is not None:
        click.echo(block_as_bytes(blocks[0]), nl=False)
    else:
        print_exact("\n".join(map(block_as_text, blocks)))
        check_nothing_is_missing(blocks)


def check_nothing_is_missing(blocks: Sequence[JSONObject]) -> None:
    """A program that reads the output must not take a description for the content."""
    if is_piped() and any(_base64_of(block) is not None for block in blocks):
        raise failure("The output only describes the result's binary parts: --json includes them")


def block_as_bytes(block: JSONObject) -> bytes:
    if (encoded := _base64_of(block)) is None:
        return exact_bytes(block_as_text(block))
    try:
        return decode_base64(encoded)
    except ValueError:
        raise failure("The contents are not valid base64") from None


def _base64_of(block: JSONObject) -> str | None:
    body = block.get("resource", block)
    return None if "text" in body else body.get("data", body.get("blob"))


def block_as_text(block: JSONObject) -> str:
    """A content block's text, or a line that describes it."""
    body = block.get("resource", block)
    if "text" in body:
        return str(body["text"])
    facts = [body[key] for key in ("uri", "mimeType") if key in body]
    if encoded := _base64_of(block):
        facts.append(f"{len(encoded.rstrip('=')) * 3 // 4} bytes, which --json includes")
    return f"[{block['type']}: {', '.join(facts)}]"


@client_command
@click.argument("tool")
@click.argument("words", metavar="[NAME=VALUE]...", nargs=-1)
@request_options
@click.option("--task", is_flag=True, help="Let the server run the call as a task, which shows no logs.")
async def call(target: Target, tool: str, words: tuple[str, ...], as_json: bool, task: bool, **options: Any) -> None:
    """Call a tool, and answer its questions.

    Each value is read by the tool's schema. The result goes to standard output, and all else to standard error.
    """
    display = Display(target, tool, **options)
    with keeping_refused_result(as_json):
        async with display.connect(tasks=task) as client:
            tools = {tool.name: tool for tool in await tools_of(client)}
            if tool not in tools:
                raise failure(f"The server has no tool {tool!r}. {suggest(tool, tools)}")
            arguments = read_arguments(words, tool, to_wire(tools[tool].input_schema))
            with display.bar:
                result = await client.call_tool(tool, arguments, on_progress=display.progress)
    blocks, structured = [block.to_wire() for block in result.content], result.structured_content
    if as_json:
        print_json(result.to_wire())
    elif result.is_error:
        text = "\n".join(map(block_as_text, blocks)) or (structured and json.dumps(structured, ensure_ascii=False))
        target.terminal.say(("Error: ", "red"), text or f"{tool} failed")
    elif not blocks and structured is not None:
        print_json(structured)
    else:
        print_blocks(blocks)
        if structured is not None and not _is_shown(structured, blocks):
            target.terminal.say(("The result also has structured content, which --json includes.", "dim"))
    if result.is_error:
        raise click.exceptions.Exit(1)


def _is_shown(structured: object, blocks: list[JSONObject]) -> bool:
    """Whether a block repeats the structured content, as the specification asks."""
    for text in map(block_as_text, blocks):
        readings = [text]
        with suppress(ValueError, RecursionError):
            readings.append(json.loads(text))
        if any(structured in (reading, {"result": reading}) for reading in readings):
            return True
    return False


@client_command
@click.argument("uri")
@request_options
@click.option("--output", "-o", type=click.Path(path_type=Path), metavar="FILE", help="Save the exact text or bytes.")
async def read(target: Target, uri: str, as_json: bool, output: Path | None, **options: Any) -> None:
    """Read a resource.

    A pipe or a file gets its exact text or bytes. On a terminal, binary contents are only described.
    """
    if as_json and output:
        raise click.UsageError("--json cannot go with --output")
    display = Display(target, uri, **options)
    with keeping_refused_result(as_json):
        async with display.connect() as client:
            with display.bar:
                result = await client.read_resource(uri, on_progress=display.progress)
    blocks = [{"type": "resource", "resource": contents.to_wire()} for contents in result.contents]
    if output:
        _save(blocks, output)
    elif as_json:
        print_json(result.to_wire())
    else:
        print_blocks(blocks)


def _save(blocks: Sequence[JSONObject], path: Path) -> None:
    if len(blocks) != 1:
        raise failure(f"The resource has {len(blocks)} parts, and --output saves one: use --json")
    try:
        path.write_bytes(block_as_bytes(blocks[0]))
    except OSError as error:
        raise failure(f"Cannot write {path}: {error.strerror}") from None


@client_command
@click.argument("name")
@click.argument("words", metavar="[NAME=VALUE]...", nargs=-1)
@request_options
async def prompt(target: Target, name: str, words: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Get a prompt's messages.

    Each value is sent as the text that was typed.
    """
    display = Display(target, name, **options)
    with keeping_refused_result(as_json):
        async with display.connect() as client:
            is_offered = client.server_capabilities.prompts is not None
            prompts = {each.name: each for each in await valid_entries(client.iter_prompts())} if is_offered else {}
            if name not in prompts:
                raise failure(f"The server has no prompt {name!r}. {suggest(name, prompts)}")
            arguments = read_arguments(words, name, _schema_of(prompts[name]))
            with display.bar:
                result = await client.get_prompt(name, arguments, on_progress=display.progress)
    if as_json:
        print_json(result.to_wire())
    else:
        messages = result.to_wire()["messages"]
        print_exact("".join(f"{message['role']}: {block_as_text(message['content'])}\n" for message in messages))
        check_nothing_is_missing([message["content"] for message in messages])


def _schema_of(prompt: Prompt) -> JSONObject:
    arguments = prompt.arguments or []
    return {
        "type": "object",
        "properties": {argument.name: {"type": "string"} for argument in arguments},
        "required": [argument.name for argument in arguments if argument.required],
        "additionalProperties": False if arguments else {"type": "string"},
    }
