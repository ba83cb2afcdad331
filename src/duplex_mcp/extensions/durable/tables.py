"""What DBOS's public API cannot do, done on its tables and its SQLAlchemy engine.

Only this file uses DBOS's private names, and pyproject.toml bounds DBOS's version for it. DBOS hands a workflow only to
a process with the same application name and version, and cannot tell apart processes that share an executor id. Our
workflows are the same in every application and version, so their rows are relabelled for whichever worker runs them.
"""

import json
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa
from dbos import DBOS
from dbos._context import current_owner_xid
from dbos._dbos import _get_dbos_instance
from dbos._sys_db import SystemDatabase
from dbos._utils import INTERNAL_QUEUE_NAME

from duplex_mcp.extensions.durable import record

T = TypeVar("T")

RECOVERY_QUEUE = INTERNAL_QUEUE_NAME
"""DBOS's own queue, which every process polls and which has no limit on concurrency."""

_HEARTBEATS = "duplex_mcp.workers"
_OVERDUE_MS = 2000  # DBOS wakes the timers of its own application within a second


class NewRound(Protocol):
    """A round whose row is being stored, and whose request may give up until the commit."""

    @property
    def is_withdrawn(self) -> bool: ...

    def may_store(self) -> bool:
        """Is asked just before each commit. If it says no, the transaction is rolled back and fails."""


new_round: ContextVar[NewRound | None] = ContextVar("duplex_mcp_new_round", default=None)
_fails_at_once = ContextVar("duplex_mcp_fails_at_once", default=False)


class QueryFailedError(sa.exc.SQLAlchemyError):
    """A failure that DBOS does not recognise, and so does not retry."""


class Row(NamedTuple):
    """Of a workflow that is running or due, the columns that say who may run it."""

    workflow_uuid: str
    name: str
    status: str
    executor_id: str | None
    application_name: str | None
    application_version: str | None
    queue_name: str | None
    updated_at: int


def without_retries(fn: Callable[[], T]) -> T:
    """Call DBOS, and raise during an outage. DBOS itself would retry, with pauses that grow to 90 s."""
    token = _fails_at_once.set(True)
    try:
        return fn()
    finally:
        _fails_at_once.reset(token)


def add_hooks() -> None:
    """Make `new_round` and `without_retries` work. They change nothing for the application's own use of DBOS."""
    engine = _database().engine
    if not sa.event.contains(engine, "commit", _on_commit):
        sa.event.listen(engine, "commit", _on_commit)
        sa.event.listen(engine, "handle_error", _on_error)


def _on_commit(connection: sa.Connection) -> None:
    if (round := new_round.get()) and not round.may_store():
        connection.connection.rollback()
        raise QueryFailedError("The transaction was withdrawn")


def _on_error(context: sa.engine.ExceptionContext) -> None:
    is_outage = context.is_disconnect or isinstance(context.sqlalchemy_exception, sa.exc.OperationalError)
    is_withdrawn = (round := new_round.get()) and round.is_withdrawn  # retries would hold its thread for nothing
    if is_outage and (_fails_at_once.get() or is_withdrawn) and not context.is_pre_ping:
        raise QueryFailedError("The database did not take a query")


def application_name() -> str:
    return _database().app_name or ""


def refuse_unfit_settings(queue: str) -> None:
    """Raise if the application has set up its own DBOS so that durable calls would never wake."""
    listened = _get_dbos_instance()._listening_queues
    if listened is not None and queue not in listened:
        raise ValueError(f"Durable calls need their queue: add {queue!r} to the application's DBOS.listen_queues(...)")
    if _database().sharded:
        raise ValueError('Durable calls cannot use a sharded database: remove "sharding" from the config of DBOS')


# Heartbeats are rows of the table of durable objects' state. A worker counts as alive for as long as it has one.


def renew_heartbeat(worker: str, beat: str) -> bool:
    """False if the worker has none."""
    state = _database().tables.durable_object_state
    renewal = sa.update(state).where(_is_heartbeat(), state.c.key == worker)
    return _change(renewal.values(value=json.dumps(beat), updated_at=_now()))


def add_heartbeat(worker: str, beat: str) -> None:
    place = {"application_name": application_name(), "object_name": _HEARTBEATS, "object_id": "all", "key": worker}
    insert = sa.insert(_database().tables.durable_object_state)
    _change(insert.values(**place, value=json.dumps(beat), serialization="portable_json", updated_at=_now()))


def heartbeats() -> dict[str, str]:
    state = _database().tables.durable_object_state
    return {key: json.loads(beat) for key, beat in _rows(sa.select(state.c.key, state.c.value).where(_is_heartbeat()))}


def remove_heartbeat(worker: str, beat: str | None = None) -> None:
    """With `beat`, only if the worker has not written another since."""
    state = _database().tables.durable_object_state
    is_silent = sa.true() if beat is None else state.c.value == json.dumps(beat)
    _change(sa.delete(state).where(_is_heartbeat(), state.c.key == worker, is_silent))


def _is_heartbeat() -> sa.ColumnElement[bool]:
    """The table's key starts with the application, and each one that has durable calls has a queue."""
    state, queues = _database().tables.durable_object_state.c, _database().tables.queues.c
    return state.application_name.in_(sa.select(queues.application_name)) & (state.object_name == _HEARTBEATS)


# Workflows


def claim(workflow_id: str, worker: str) -> bool:
    """In a workflow's thread: write the worker's id on its row. False if another run has the workflow now."""
    table = _database().tables.workflow_status
    is_ours = (table.c.workflow_uuid == workflow_id) & (table.c.owner_xid == current_owner_xid(workflow_id))
    return _change(sa.update(table).where(is_ours).values(executor_id=worker))


def running_or_due() -> list[Row]:
    """Of every application. The statuses are literals, since SQLite uses its partial indexes only for those."""
    column = _database().tables.workflow_status.c
    ours = sa.select(*(column[name] for name in Row._fields)).where(column.name.in_(record.WORKFLOWS))
    in_flight = ours.where(sa.text("status IN ('ENQUEUED', 'PENDING')"))
    overdue = ours.where(sa.text("status = 'DELAYED'"), column.delay_until_epoch_ms < _now() - _OVERDUE_MS)
    return [Row(*row) for row in _rows(sa.union_all(in_flight, overdue))]


def enqueue_here(row: Row, queue: str, *, is_orphan: bool) -> bool:
    """Queue a workflow for this application and version. An orphan's worker must still have no heartbeat.

    Whatever was running it can store nothing more. False if the row has changed since it was read.
    """
    values = {
        "status": "ENQUEUED",
        "owner_xid": None,
        "started_at_epoch_ms": None,
        "queue_name": queue,
        "application_name": application_name(),
        "application_version": DBOS.application_version,
    }
    if not is_orphan:  # DBOS gives up a workflow after 100 attempts, which is meant for one that kills its workers
        return _update(row, sa.true(), values | {"recovery_attempts": 0})
    state = _database().tables.durable_object_state
    return _update(row, ~sa.exists().where(_is_heartbeat(), state.c.key == row.executor_id), values)


def hand_to(row: Row, worker: str) -> None:
    _update(row, sa.true(), {"executor_id": worker})


def has_waiting(queue_prefix: str, count: int) -> bool:
    """Whether the queues whose names start so have at least so many timers."""
    column = _database().tables.workflow_status.c
    timers = sa.select(column.status).where(sa.text("status = 'DELAYED'"), column.queue_name.startswith(queue_prefix))
    return bool(_rows(timers.offset(count - 1).limit(1)))


def _update(row: Row, condition: sa.ColumnElement[bool], values: dict[str, Any]) -> bool:
    """A row that a frozen worker has locked is skipped, so that it holds up no other."""
    table = _database().tables.workflow_status
    seen = table.alias()
    is_unchanged = [
        seen.c[name] == getattr(row, name) for name in ("workflow_uuid", "status", "executor_id", "updated_at")
    ]
    found = sa.select(seen.c.workflow_uuid).where(*is_unchanged).with_for_update(skip_locked=True)
    return _change(
        sa.update(table).where(table.c.workflow_uuid.in_(found), condition).values(**values, updated_at=_now())
    )


def _change(statement: sa.Insert | sa.Update | sa.Delete) -> bool:
    with _database()._single_statement_connection() as connection:
        return connection.execute(statement).rowcount > 0


def _rows(query: sa.Executable) -> list[Any]:
    with _database()._single_statement_connection() as connection:
        return list(connection.execute(query))


def _database() -> SystemDatabase:
    return _get_dbos_instance()._sys_db


def _now() -> int:
    return int(time.time() * 1000)
