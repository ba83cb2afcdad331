"""The three DBOS workflows, which are the same for every tool and every version of its code.

They are plain functions on threads of their own. DBOS's async API would replace the default executor of our event loop,
and a tool that uses DBOS itself would find itself inside our workflow.
"""

import contextvars
import functools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID, WorkflowSerializationFormat
from dbos import error as dbos_error
from sqlalchemy.exc import SQLAlchemyError

from duplex_mcp.extensions.durable import record, tables
from duplex_mcp.extensions.durable.record import name_in_database
from duplex_mcp.protocol.jsonrpc import JSONObject

T = TypeVar("T")

POLL_SECONDS = 0.2


class Writer(Protocol):
    """Writes to a round's row. It works only in that round's thread, and raises during an outage."""

    def save(self, entry: JSONObject) -> None: ...

    def claim(self) -> None:
        """Raise a BaseException, as `save` does, if the round has been taken over."""


class RoundRunner(Protocol):
    """A running server, as a workflow's thread sees it. Each method blocks."""

    def run_round(
        self, workflow_id: str, prepared: object, effects: list[JSONObject], writer: Writer
    ) -> JSONObject | None:
        """Run the round and return its end, or None to leave it unfinished."""

    def round_ended(self, workflow_id: str, end: JSONObject) -> bool:
        """Tell the call's session. False to leave the round unfinished."""

    def has_room(self) -> bool: ...


class Unfinished(BaseException):
    """Leaves a workflow for another run. DBOS would record an `Exception` as the workflow's outcome."""


runners: dict[str, RoundRunner] = {}
"""By the name of the server."""

queues: dict[str, str] = {}
"""The name of each server's queue of timers and cancellations."""

worker_id = ""
"""That of this process's heartbeat. It is DBOS's executor id too, unless the application has a DBOS of its own."""

active = Counter[str]()
"""The workflows that have a thread in this process."""


def _workflow(name: str) -> Callable[[Callable[[JSONObject], T]], Callable[[JSONObject], T]]:
    def register(fn: Callable[[JSONObject], T]) -> Callable[[JSONObject], T]:
        @functools.wraps(fn)
        def run(given: JSONObject) -> T:
            workflow_id = _current_id()
            active[workflow_id] += 1
            try:
                if worker_id and worker_id != DBOS.executor_id:
                    with suppress(SQLAlchemyError):  # a round claims its row again before its first effect
                        tables.claim(workflow_id, worker_id)
                return fn(given)
            except SQLAlchemyError as error:  # DBOS waits out most outages, but not an SQLite file that is full
                raise Unfinished from error
            finally:
                active[workflow_id] -= 1
                if not active[workflow_id]:
                    del active[workflow_id]

        return DBOS.workflow(name=name, serialization_type=WorkflowSerializationFormat.PORTABLE)(run)

    return register


@_workflow(record.ROUND)
def _round(start: JSONObject) -> JSONObject:
    """Its steps are its finished effects, in any order, and then its end if there is more to do after that."""
    workflow_id, prepared = _current_id(), tables.new_round.get()
    call_id, number = record.split_id(workflow_id)
    if number and not start.get("by_timer"):
        _from_outside(DBOS.cancel_workflow, record.timer_id(call_id, number - 1))
    rows = [] if prepared else _from_outside(DBOS.list_workflow_steps, workflow_id)
    steps: list[JSONObject] = [row["output"] for row in rows if row["output"]]
    end: JSONObject | None = next((step["end"] for step in steps if "end" in step), None)
    if end is None:
        effects = {step["index"]: step for step in steps}
        in_order = [effects[index] for index in sorted(effects)]
        end = _runner_of(start).run_round(workflow_id, prepared, in_order, _RoundWriter())
        if end is None:
            raise Unfinished
        if "wake_at" in end or end["tell_session"]:
            _save({"end": end})
    if "wake_at" in end:
        _from_outside(_set_timer, record.timer_id(call_id, number), start["server"], end["wake_at"])
    if end["tell_session"] and not _runner_of(start).round_ended(workflow_id, end):
        raise Unfinished
    return end


class _RoundWriter:
    def save(self, entry: JSONObject) -> None:
        tables.without_retries(lambda: _save(entry))

    def claim(self) -> None:
        if not tables.claim(_current_id(), worker_id):
            raise Unfinished


def _save(entry: JSONObject) -> None:
    """Store an entry as a step. DBOS matches steps by position, so the positions of earlier runs are passed over."""
    unsaved = [entry]
    while unsaved:
        DBOS.run_step({"name": "entry"}, lambda: unsaved.pop())


def _set_timer(timer_id: str, server: str, at: float) -> None:
    with SetWorkflowID(timer_id), SetEnqueueOptions(delay_seconds=max(0.0, at - time.time())):
        DBOS.enqueue_workflow(_queue_of(server), _timer, record.round_start(server, at, by_timer=True))


@_workflow(record.TIMER)
def _timer(start: JSONObject) -> None:
    """Wakes a waiting call at its deadline. Until then it is a delayed row in DBOS's queue."""
    _from_outside(_wake, *record.split_id(_current_id()), start)


def _wake(call_id: str, number: int, start: JSONObject) -> None:
    """The round that set the timer may not have stored its end yet, and the next one needs that."""
    while True:
        has_room, stored = _runner_of(start).has_room(), record.read_call(call_id, DBOS.list_workflows)
        if stored is None or stored.number > number or stored.outcome:
            return
        if has_room and not stored.is_running:
            _start_next(stored, start)
            return
        time.sleep(POLL_SECONDS)


@_workflow(record.CANCEL)
def _cancel(request: JSONObject) -> None:
    """Its row is the request to cancel, which every round looks for. A waiting call is given a round that finds it."""
    _from_outside(_follow_to_end, request)


def _follow_to_end(request: JSONObject) -> None:
    """`DBOS.get_result` would wait for ever for a deleted round, or after a shutdown, and keep the process alive."""
    while _runner_of(request):
        stored = record.read_call(request["call"], DBOS.list_workflows)
        if stored is None or stored.outcome:
            return
        if not stored.is_running:
            _start_next(stored, record.round_start(request["server"], request["at"]))
        time.sleep(POLL_SECONDS)


def _start_next(stored: record.StoredCall, start: JSONObject) -> None:
    next_id = SetWorkflowID(record.round_id(stored.id, stored.number + 1), workflow_id_reuse_policy="reject")
    with suppress(dbos_error.DBOSWorkflowIDInUseError), next_id:
        DBOS.start_workflow(_round, start)


def start_round(workflow_id: str, start: JSONObject, round: tables.NewRound) -> JSONObject | None:
    """Store a round and run it in this thread. Returns its stored end, or None if the round exists already."""
    tables.new_round.set(round)
    try:
        with SetWorkflowID(workflow_id, workflow_id_reuse_policy="reject"):
            return _round(start)
    except dbos_error.DBOSWorkflowIDInUseError:
        return None


def request_cancellation(request: JSONObject) -> None:
    with SetWorkflowID(record.cancel_id(request["call"])):
        DBOS.enqueue_workflow(_queue_of(request["server"]), _cancel, request)


def _from_outside(fn: Callable[..., T], *arguments: object) -> T:
    """Call a function as if no workflow were running, so that DBOS records no steps for it. It may be repeated."""
    return contextvars.Context().run(fn, *arguments)


def _runner_of(given: JSONObject) -> RoundRunner:
    if (runner := runners.get(given["server"])) is None or given["format"] not in record.FORMATS:
        raise Unfinished
    return runner


def _queue_of(server: str) -> str:
    return queues.get(server) or name_in_database(server)


def _current_id() -> str:
    assert DBOS.workflow_id
    return DBOS.workflow_id
