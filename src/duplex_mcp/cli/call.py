"""`duplex-mcp call`."""

import asyncio
import json
from pathlib import Path
from typing import get_args

import click
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from duplex_mcp.cli.prompts import put_to_user
from duplex_mcp.cli.target import Target, client_command, tools_of
from duplex_mcp.cli.terminal import Terminal, failure, harmless, print_json, print_text
from duplex_mcp.cli.values import read_arguments, suggest
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp_types import (
    CallToolResult,
    ElicitRequestParams,
    ElicitResult,
    LoggingLevel,
    LoggingLevelName,
    LoggingMessageNotificationParams,
    ProgressNotificationParams,
    to_wire,
)
from duplex_mcp_types.matrix import SESSION_REVISIONS

ROOTS_PAUSE = 0.5
"""A session's server may fetch the roots as it starts, and has no way to say when it has put them to use."""

_LEVEL_STYLES = {"debug": "dim", "info": "blue", "notice": "green", "warning": "yellow"}


@client_command
@click.argument("tool")
@click.argument("words", metavar="[NAME=VALUE]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
@click.option(
    "--log-level",
    type=click.Choice(get_args(LoggingLevelName)),
    default="info",
    show_default=True,
    metavar="LEVEL",
    help="The least severe of the server's logs to show.",
)
@click.option(
    "--root",
    "roots",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    metavar="DIR",
    help="A folder that the server may work in. Repeatable.",
)
@click.option("--task", is_flag=True, help="Let the server run the call as a task, which shows no logs.")
async def call(
    target: Target,
    tool: str,
    words: tuple[str, ...],
    as_json: bool,
    log_level: str,
    roots: tuple[Path, ...],
    task: bool,
) -> None:
    """Call a tool, and answer its questions.

    Each value is read by the tool's schema. The result goes to standard output, and all else to standard error.
    """
    display = _Display(target.terminal, tool)
    async with target.connect(
        on_elicit=display.elicit,
        url_elicitation=True,
        on_log=display.log,
        log_level=LoggingLevel(log_level),
        roots=roots or None,
        tasks=task,
    ) as client:
        tools = {tool.name: tool for tool in await tools_of(client)}
        if tool not in tools:
            raise failure(f"The server has no tool {tool!r}. {suggest(tool, tools)}")
        arguments = read_arguments(words, tool, to_wire(tools[tool].input_schema))
        if client.server_info:
            display.server = client.server_info.name
        with display.bar:
            if roots and client.revision in SESSION_REVISIONS:
                await asyncio.sleep(ROOTS_PAUSE)
            result = await client.call_tool(tool, arguments, on_progress=display.progress)
    if as_json:
        print_json(result.to_wire())
    elif result.is_error:
        target.terminal.say(("Error: ", "red"), _as_text(result) or f"{tool} failed")
    elif text := _as_text(result):
        print_text(text)
    if result.is_error:
        raise click.exceptions.Exit(1)


class _Bar(Progress):
    """Drawn on a terminal only, and gone when the call ends."""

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


class _Display:
    """What the server sends while the call runs."""

    def __init__(self, terminal: Terminal, tool: str) -> None:
        self.server = "The server"
        self.bar = _Bar(terminal)
        self._terminal = terminal
        self._tool = tool
        self._task = self.bar.add_task(harmless(tool), total=None)
        self._asking = asyncio.Lock()

    def progress(self, report: ProgressNotificationParams) -> None:
        amount = f"{report.progress:.12g}/{report.total:.12g}" if report.total else f"{report.progress:.12g}"
        message = " ".join((report.message or self._tool).split())
        if self._terminal.console.is_interactive:
            description = harmless(message if report.total else f"{message} ({amount})")
            self.bar.update(
                self._task, completed=report.progress, total=report.total or None, description=f"{description:.200}"
            )
        else:
            self._terminal.say(f"[{amount}] {message}")

    def log(self, entry: LoggingMessageNotificationParams) -> None:
        level = LoggingLevel(entry.level).value
        text = entry.data if isinstance(entry.data, str) else json.dumps(entry.data, ensure_ascii=False)
        source = f"{entry.logger}: " if entry.logger else ""
        self._terminal.say((f"{level:<7} ", _LEVEL_STYLES.get(level, "bold red")), (source, "dim"), text)

    async def elicit(self, request: ElicitRequestParams) -> ElicitResult:
        async with self._asking:
            self.bar.stop()
            answer = await put_to_user(self._terminal, self.server, request)
            self.bar.start()
            return answer


def _as_text(result: CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, indent=2, ensure_ascii=False)
    return "\n".join(_block_as_text(block.to_wire()) for block in result.content)


def _block_as_text(block: JSONObject) -> str:
    body = block.get("resource", block)
    if "text" in body:
        return str(body["text"])
    facts = [body[key] for key in ("uri", "mimeType") if key in body]
    if encoded := body.get("data") or body.get("blob"):
        facts.append(f"{len(encoded.rstrip('=')) * 3 // 4} bytes, which --json includes")
    return f"[{block['type']}: {', '.join(facts)}]"
