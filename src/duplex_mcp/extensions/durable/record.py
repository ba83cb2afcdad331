"""A durable call as the database has it, and that database's URL. Format 2 is described in docs/durable.md.

Round N of a call is the DBOS workflow `ID.N`, whose input is the round's start and whose output is its end. A workflow
id can be taken only once, so of an answer, its repeat, a timeout and a cancellation, exactly one starts each round.
"""

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from duplex_mcp.extension_types.durable import HANDLE_PREFIX
from duplex_mcp.protocol.errors import CALL_LOST, INTERNAL_ERROR, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp_types.json_data import ExactFloat

if TYPE_CHECKING:
    from dbos import WorkflowStatus

    from duplex_mcp.server.runtime.sealing import Sealer

FORMAT = 2
FORMATS = (1, FORMAT)
"""Those that this version reads. Format 1 is never sealed, and has fewer kinds of effect."""

ROUND, TIMER, CANCEL = "duplex_mcp.round", "duplex_mcp.timer", "duplex_mcp.cancel"
"""The names of the workflows."""

WORKFLOWS = (ROUND, TIMER, CANCEL)
UNFINISHED = ["PENDING", "ENQUEUED", "DELAYED"]

EVERY_APPLICATION: list[str] = []
"""As a filter of DBOS's lists, which otherwise show only the rows of the running application."""

CHECKS_PER_LEASE = 8

_CALL_ID = re.compile(r"[0-9a-f]{32}")
_FIRST_BATCH = 4
_IN_OUTLINE = ("format", "server", "at", "index", "wake_at", "tell_session")

ListWorkflows = Callable[..., Sequence["WorkflowStatus"]]


def round_id(call_id: str, number: int) -> str:
    return f"{call_id}.{number}"


def timer_id(call_id: str, number: int) -> str:
    return f"{call_id}.{number}.timer"


def cancel_id(call_id: str) -> str:
    return f"{call_id}.cancel"


def split_id(workflow_id: str) -> tuple[str, int]:
    """The call and the number of a round or its timer."""
    call_id, number, *_ = workflow_id.split(".")
    return call_id, int(number)


def call_id_in(handle: object) -> str | None:
    call_id = str(handle).removeprefix(HANDLE_PREFIX)
    return call_id if _CALL_ID.fullmatch(call_id) else None


def round_start(server: str, at: float, **more: object) -> JSONObject:
    """A round's input. Deadlines are compared with `at`, so that a round means the same whenever it is run."""
    return {"format": FORMAT, "server": server, "at": at, **more}


class Seal:
    """Seals what a round stores, if there is a sealer. Beside it stays an outline, for workflows and operators."""

    def __init__(self, sealer: "Sealer | None") -> None:
        self._sealer = sealer
        self.has_keys = sealer is not None

    def close(self, workflow_id: str, data: JSONObject) -> JSONObject:
        """A round's start, one of its effects or its end, as the database has it."""
        if self._sealer is None:
            return {**_outline(data), "json": dump(data).decode()} if _has_long_number(data) else data
        return {**_outline(data), "sealed": self._sealer.seal(dump(data), workflow_id.encode())}

    def open(self, workflow_id: str, stored: JSONObject) -> JSONObject:
        """Without the key, this is the outline, which still has the member `sealed`."""
        if "json" in stored:
            return dict(load(stored["json"].encode()))
        if self._sealer and "sealed" in stored and (data := self._sealer.open(stored["sealed"], workflow_id.encode())):
            return dict(load(data))
        return stored


NO_SEAL = Seal(None)


def _has_long_number(data: object) -> bool:
    """Whether DBOS, which reads every fraction as a float, would round one."""
    if isinstance(data, dict | list):
        return any(map(_has_long_number, data.values() if isinstance(data, dict) else data))
    return isinstance(data, ExactFloat)


def _outline(data: JSONObject) -> JSONObject:
    outline = {name: data[name] for name in _IN_OUTLINE if name in data}
    if request := data.get("request"):
        principal = request["caller"]["principal"]
        caller = {"principal": principal and {"subject": principal["subject"]}}
        outline["request"] = {"caller": caller, **{name: request[name] for name in ("created", "deadline", "tool")}}
    if "outcome" in data:
        outline["outcome"] = {"sealed": True}
    if "wake_at" in data:
        outline["questions"] = {"sealed": {"method": "(sealed)", "params": {}, "deadline": data["wake_at"]}}
    return outline


def key_missing() -> MCPError:
    return MCPError(INTERNAL_ERROR, "This durable call was sealed with secret_keys that this server lacks")


@dataclass(eq=False)
class StoredCall:
    """What the starts and ends of a call's rounds add up to."""

    id: str
    server: str = ""
    request: JSONObject = field(default_factory=dict)
    number: int = -1
    """That of the latest round."""
    is_running: bool = False
    started: float = 0.0
    """When the latest round did."""
    updated: float = 0.0
    effects: list[JSONObject] = field(default_factory=list)
    questions: dict[str, JSONObject] = field(default_factory=dict)
    answers: dict[str, JSONObject] = field(default_factory=dict)
    inner_requests: list[JSONObject] = field(default_factory=list)
    """The guarded requests that its body has made of the server, such as by `ctx.call_tool`."""
    outcome: JSONObject | None = None
    """One of `result`, `error` and `cancelled`."""
    cancelled_by: str | None = None
    """Who has asked for it to be cancelled: "client", "operator" or "login"."""
    holder: str | None = None
    """The worker in which its body waits for the next round, if it stays alive."""
    report: str = ""
    """What such a body says that it has done."""
    is_outline: bool = False
    """Whether some of it is sealed with a key that its reader lacks."""

    def start_round(self, start: JSONObject) -> None:
        if (version := start.get("format")) not in FORMATS:
            raise MCPError(
                INTERNAL_ERROR,
                f"This call is stored in format {version!r:.20}, and this worker reads up to format {FORMAT}: "
                "upgrade duplex-mcp on all workers",
            )
        self.number, self.is_running = self.number + 1, True
        self.server, self.request = start["server"], start.get("request", self.request)
        self.started = self.updated = start["at"]
        self.is_outline |= "sealed" in start
        self.answers = self.answers | start.get("answers", {})

    def end_round(self, end: JSONObject) -> None:
        self.is_running, self.updated, self.outcome = False, end["at"], end.get("outcome")
        self.is_outline |= "sealed" in end
        self.effects = [*self.effects, *end.get("effects", ())]
        self.inner_requests = [*self.inner_requests, *end.get("inner_requests", ())]
        self.questions = self.questions | end.get("questions", {})
        self.holder, self.report = end.get("holder"), end.get("report", self.report)

    @property
    def handle(self) -> str:
        return HANDLE_PREFIX + self.id

    @property
    def access(self) -> JSONObject:
        """What each later request must be checked for, as `Call.access` has it."""
        access: JSONObject = self.request["access"]
        return {**access, "inner": [*access.get("inner", ()), *self.inner_requests]}

    @property
    def round_id(self) -> str:
        return round_id(self.id, self.number)

    @property
    def ending(self) -> JSONObject | None:
        """The outcome. A waiting call counts as cancelled at once, and so does one whose round only records that."""
        ending = self.outcome
        if ending is None and self.cancelled_by and (not self.is_running or self._unanswered(self.started)):
            ending = {"cancelled": self.cancelled_by}
        return {**ending, "report": self.report} if ending and self.report else ending

    def open_questions(self, at: float) -> dict[str, JSONObject]:
        """Those that may still be answered. The body runs only when there are none."""
        return {} if self.ending else self._unanswered(max(at, self.started))

    def _unanswered(self, at: float) -> dict[str, JSONObject]:
        return {key: each for key, each in self.questions.items() if key not in self.answers and each["deadline"] > at}

    def cancellation(self, by: str) -> JSONObject:
        """The input of the workflow that cancels it."""
        return round_start(self.server, time.time(), call=self.id, round=self.number, by=by)

    def size(self) -> int:
        return len(dump([self.request, self.effects, self.questions, self.answers, self.inner_requests]))


def read_call(call_id: str, list_workflows: ListWorkflows, seal: Seal = NO_SEAL) -> StoredCall | None:
    """Read a call by primary keys, with one query for most."""
    stored, batch = StoredCall(call_id), _FIRST_BATCH
    while True:
        ids = [round_id(call_id, stored.number + 1 + offset) for offset in range(batch)]
        rows = {row.workflow_id: row for row in list_workflows(workflow_ids=[*ids, cancel_id(call_id)])}
        if cancellation := rows.get(cancel_id(call_id)):
            stored.cancelled_by = input_of(cancellation)["by"]
        for id in ids:
            if id not in rows:
                return stored if stored.number >= 0 else None
            _add_round(stored, rows[id], seal)
        batch *= 4


def unfinished_calls(list_workflows: ListWorkflows) -> list[str]:
    """The ids of the calls that wait or run, oldest round first."""
    rows = list_workflows(
        name=[ROUND, TIMER], status=UNFINISHED, application_name=EVERY_APPLICATION, load_input=False, load_output=False
    )
    return list(dict.fromkeys(split_id(row.workflow_id)[0] for row in rows))


def input_of(row: "WorkflowStatus") -> JSONObject:
    assert row.input is not None
    given: JSONObject = row.input["args"][0]
    return given


def _add_round(stored: StoredCall, row: "WorkflowStatus", seal: Seal) -> None:
    stored.start_round(seal.open(row.workflow_id, input_of(row)))
    if row.status == "SUCCESS" and row.output:
        stored.end_round(seal.open(row.workflow_id, row.output))
    elif row.status not in UNFINISHED:  # stopped with DBOS's own tools, or it has crashed a hundred workers
        error = MCPError(CALL_LOST, f"The durable call was given up: DBOS has it as {row.status}")
        stored.end_round({"at": (row.updated_at or 0) / 1000, "outcome": {"error": error.to_wire()}})


DEFAULT_URL = "sqlite:///durable-calls.db"

_SQLITE = "sqlite:///"
_QUERY = re.compile(r"\?\w+=[^/]*$")  # options for the driver, which would become a part of the file's name


def checked_url(url: str) -> str:
    """The URL as DBOS takes it. An error never shows it, since it may hold a password."""
    scheme, _, rest = url.partition("://") if isinstance(url, str) else ("", "", "")
    if scheme == "sqlite" and rest.startswith("/") and rest[1:] not in ("", ":memory:") and not _QUERY.search(rest):
        return url
    if scheme in ("postgres", "postgresql", "postgresql+psycopg") and urlsplit(url).path.strip("/"):
        return f"postgresql://{rest}"
    raise ValueError('durable takes a file, as "sqlite:///calls.db", or "postgresql://user:password@host/database"')


def sqlite_file(url: str) -> Path | None:
    return Path(url.removeprefix(_SQLITE)).resolve() if url.startswith(_SQLITE) else None


def name_in_database(server: str) -> str:
    """The name of a server's DBOS application and queue, in the characters that DBOS allows."""
    digest = hashlib.sha256(server.encode(errors="replace")).hexdigest()
    return f"mcp-{re.sub('[^a-z0-9]+', '-', server.lower())[:40]}-{digest[:8]}"


def import_dbos() -> None:
    """It is imported late, since that takes over a second."""
    try:
        import dbos  # noqa: F401
    except ImportError as error:
        raise ImportError("Durable calls need the extra: pip install 'duplex-mcp[durable]'") from error
