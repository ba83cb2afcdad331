"""The rounds of durable calls: starting them, and running those that DBOS gives this worker."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from duplex_mcp.extensions.durable.channel import RETRY_SECONDS, RoundChannel
from duplex_mcp.extensions.durable.database import Database, StoppedError, stoppable
from duplex_mcp.extensions.durable.origin import StoredCaller, exchange_for, outcome_of
from duplex_mcp.extensions.durable.record import Seal, StoredCall, key_missing, round_start, split_id
from duplex_mcp.extensions.durable.suspension import SuspendingChannel, Suspensions
from duplex_mcp.protocol.errors import CALL_LOST, UNAVAILABLE, MCPError, limit_exceeded
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.call import AccessCheck, Call
from duplex_mcp.server.runtime.services import Services

if TYPE_CHECKING:
    from duplex_mcp.extensions.durable.workflows import Writer

logger = logging.getLogger("duplex_mcp")

T = TypeVar("T")

LAST_WRITE_SECONDS = 2.0


class _WorkflowThread:
    """Lets the event loop write in a workflow's own thread, the only one in which DBOS stores that workflow's steps."""

    def __init__(self, workflow_id: str, writer: Writer, seal: Seal) -> None:
        self._workflow_id, self._writer, self._seal = workflow_id, writer, seal
        self._jobs = SimpleQueue[tuple[Callable[[], None], Future[None]] | None]()

    def save(self, entry: JSONObject) -> Awaitable[None]:
        return self._submit(lambda: self._writer.save(self._seal.close(self._workflow_id, entry)))

    def claim(self) -> Awaitable[None]:
        return self._submit(self._writer.claim)

    def _submit(self, write: Callable[[], None]) -> Awaitable[None]:
        self._jobs.put((write, result := Future[None]()))
        return asyncio.wrap_future(result)

    def serve_until(self, done: Future[T]) -> None:
        """Called in that thread."""
        done.add_done_callback(lambda _: self._jobs.put(None))
        while job := self._jobs.get():
            write, result = job
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(stoppable(write))
                except Exception as error:
                    result.set_exception(error)


class Round:
    """What joins a round's workflow, which waits in a thread, to its body, which runs on the event loop.

    `caller` is that of the request which started the round, if one did and is still there.
    """

    def __init__(self, stored: StoredCall, database: Database, caller: Caller | None = None) -> None:
        loop = asyncio.get_running_loop()
        self.stored = stored
        self.caller = caller
        self.is_sealed = database.seal.has_keys
        self.effects: list[JSONObject] = []
        """Those of this round alone, including any from before it was taken over."""
        self.channel: RoundChannel | None = None
        self.checked_at = time.monotonic()
        """When it was last known that nobody had cancelled it."""
        self.owned_at_lapse: int | None = None
        """The heartbeat's count of lapses when the round was last known to be this worker's."""
        self.began: asyncio.Future[None] = loop.create_future()
        self.ended: asyncio.Future[JSONObject | None] = loop.create_future()
        self.workflow: asyncio.Future[JSONObject | None] | None = None
        """Done when the end has been stored. Only a round that a request started here has one."""
        self._database = database
        self._thread: _WorkflowThread | None = None
        self._writes: set[asyncio.Task[None]] = set()
        self._is_stored: bool | None = None
        self._deciding = threading.Lock()
        self.ended.add_done_callback(self._drop_writes)

    @property
    def is_withdrawn(self) -> bool:
        return self._is_stored is False

    def may_store(self) -> bool:
        """Asked by the workflow's thread, just before it commits the round's row."""
        return self._decide(is_stored=True)

    def withdraw(self) -> bool:
        """Make sure that the round is never stored. False if it is too late, so that any worker may run it."""
        return not self._decide(is_stored=False)

    def _decide(self, *, is_stored: bool) -> bool:
        with self._deciding:
            if self._is_stored is None:
                self._is_stored = is_stored
            return self._is_stored

    def begin(self, effects: list[JSONObject], thread: _WorkflowThread) -> None:
        self.effects, self._thread = effects, thread
        self.began.set_result(None)

    def stop(self, end: JSONObject | None) -> None:
        """Give the round this end, once its body has stopped. With None it is left unfinished, for another worker."""
        if self.channel:
            self.channel.stop(end)
        else:
            self._settle(end)

    async def confirm(self, recently: float) -> None:
        """Wait until an effect may start. After a stall, that means learning what was decided meanwhile."""
        assert self._thread
        while True:
            await self._database.confirm(lambda: self.checked_at >= recently or self.ended.done())
            lapses = self._database.engine.heartbeat.lapses
            if self.owned_at_lapse == lapses:
                return
            await self._write(self._thread.claim)
            self.owned_at_lapse = lapses

    async def save(self, entry: JSONObject) -> None:
        assert self._thread
        # Not the length of the list: a crash may have left a gap where two effects were being written.
        entry = {**entry, "index": self.effects[-1]["index"] + 1 if self.effects else 0}
        self.effects.append(entry)
        await self._write(partial(self._thread.save, entry))

    async def _write(self, attempt: Callable[[], Awaitable[None]]) -> None:
        """Write through any outage, even if the body is cancelled meanwhile. A takeover cancels the caller."""
        write = asyncio.create_task(self._keep_trying(attempt))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)
        await asyncio.shield(write)

    async def _keep_trying(self, attempt: Callable[[], Awaitable[None]]) -> None:
        while not self.ended.done():
            try:
                return await attempt()
            except StoppedError:
                self.stop(None)
                break
            except Exception as error:
                self._database.unavailable(error)
            await asyncio.sleep(RETRY_SECONDS)
        raise asyncio.CancelledError

    async def end(self, end: JSONObject | None) -> None:
        """Called when the body has stopped. It returns when the end is stored, so that a shutdown waits for that."""
        if self._writes:
            await asyncio.wait(self._writes, timeout=LAST_WRITE_SECONDS if end is None else None)
        self._settle(end)
        if self.workflow:
            await asyncio.wait([self.workflow], timeout=LAST_WRITE_SECONDS)

    def _settle(self, end: JSONObject | None) -> None:
        if not self.ended.done():
            self.ended.set_result(None if end is None else self._completed(end))

    def _drop_writes(self, _: object) -> None:
        for write in self._writes:
            write.cancel()

    def _completed(self, end: JSONObject) -> JSONObject:
        request = self.stored.request
        end = {**end, "at": time.time(), "tell_session": "stream" in request}
        if "outcome" not in end:
            waiting = self.stored.open_questions(self.stored.started) | end["questions"]
            last_deadline = max(question["deadline"] for question in waiting.values())
            end |= {"effects": self.effects, "wake_at": min(last_deadline, request["deadline"])}
        return end


class Audience(Protocol):
    """The clients of durable calls, as a round reaches them."""

    async def notify(self, stored: StoredCall, method: str, params: JSONObject) -> None: ...

    async def has_lost(self, stored: StoredCall) -> bool: ...

    async def note_cancellation(self, stored: StoredCall) -> None: ...

    async def was_cancelled(self, stored: StoredCall) -> bool: ...

    def round_began(self, stored: StoredCall) -> None: ...

    async def round_ended(self, stored: StoredCall) -> None: ...


class Rounds:
    """The rounds that run in one worker. Only the methods of `RoundRunner` are called from a thread."""

    def __init__(self, services: Services, url: str, audience: Audience) -> None:
        self._services = services
        self._limits = services.limits
        self._audience = audience
        self.server = services.backend.name
        self.running: dict[str, Round] = {}
        """By workflow id, from when a round is stored until its body has stopped."""
        self.started_here: dict[str, Round] = {}
        """Those that a request started, until their end is stored."""
        self._threads = 0
        self._is_closed = False
        self.database = Database(url, services, self, self._check_running)
        self._seal = self.database.seal
        self.suspensions = Suspensions(services, self)

    async def close(self) -> None:
        self._is_closed = True
        rounds = list(self.running.values())
        for round in rounds:
            round.stop(None)
        if rounds:
            await asyncio.wait([round.ended for round in rounds], timeout=LAST_WRITE_SECONDS)
        for round in rounds:
            round.ended.cancel()  # frees the workflow's thread from a body that will not stop
        await self.database.close()

    # Starting a round

    async def start_first(self, call_id: str, request: JSONObject, call: Call) -> StoredCall | None:
        """Store a new call, whose first round is `call` itself. None if a call has that id already."""
        if self.database.is_full:
            raise limit_exceeded("durable_calls", self._limits.durable_calls)
        round = await self._start(StoredCall(call_id), round_start(self.server, time.time(), request=request), None)
        if round:
            call.switch_channel(self._open_channel(round, call))
        return round.stored if round else None

    async def start_next(self, stored: StoredCall, answers: JSONObject, caller: Caller | None) -> StoredCall | None:
        """Store answers, as the start of a waiting call's next round. None if something else has started that."""
        start = round_start(self.server, time.time(), answers=answers)
        round = await self._start(copy.copy(stored), start, caller)
        return round.stored if round else None

    async def _start(self, stored: StoredCall, start: JSONObject, caller: Caller | None) -> Round | None:
        stored.start_round(start)
        if stored.size() > self._limits.durable_bytes:
            raise limit_exceeded("durable_bytes", self._limits.durable_bytes)
        round = Round(stored, self.database, caller)
        try:
            return round if await self._store(round, start) else None
        except asyncio.CancelledError:
            if not round.withdraw() and stored.number == 0:  # the call must not run unknown to its client
                round.stop({"outcome": {"cancelled": "client"}})
            raise

    async def _store(self, round: Round, start: JSONObject) -> bool:
        """False if the round exists already. An error is retryable only if the round will never be stored."""
        database, stored = self.database, round.stored
        events: list[asyncio.Future[Any]] = [round.began]
        try:
            async with asyncio.timeout(self._limits.durable_timeout):
                await database.confirm()
                events.append(self._run_workflow(round, start))
                await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError as timeout:
            if round.withdraw():
                raise database.unavailable(timeout) from None
            # Its commit has begun, so another worker may be running it already. It waits as a running call does.
            left = stored.request["deadline"] - time.time()
            await asyncio.wait(events, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        if round.began.done():
            return True
        if (workflow := events[1]).done():
            if (error := workflow.exception()) is None:
                if end := workflow.result():  # the reply to the commit was lost, and another worker has run the round
                    stored.end_round(self._seal.open(stored.round_id, end))
                    round.stop(None)
                return bool(end)
            if round.withdraw() or await self._is_absent(stored.round_id):
                raise database.unavailable(error)
        raise MCPError(CALL_LOST, "The database failed while the call was being stored. The call may still run.")

    async def _is_absent(self, workflow_id: str) -> bool:
        try:
            return not await self.database.run(lambda: self.database.engine.has(workflow_id))
        except MCPError:
            return False

    def _run_workflow(self, round: Round, start: JSONObject) -> asyncio.Future[JSONObject | None]:
        from duplex_mcp.extensions.durable.workflows import start_round  # the database has imported DBOS by now

        if self._threads >= self._limits.durable_running:
            refusal = limit_exceeded("durable_running", self._limits.durable_running)
            raise MCPError(UNAVAILABLE, refusal.message, {**refusal.data, "retryable": True})
        workflow_id = round.stored.round_id

        def finished(workflow: asyncio.Future[JSONObject | None]) -> None:
            self._threads -= 1
            if self.started_here.get(workflow_id) is round:
                del self.started_here[workflow_id]
                if not workflow.exception() and (end := workflow.result()):
                    round.stored.end_round(self._seal.open(workflow_id, end))

        self._threads += 1
        if (
            self.database.engine.is_ours
        ):  # an application's own DBOS writes its executor id, which the round must replace
            round.owned_at_lapse = self.database.engine.heartbeat.lapses
        sealed = self._seal.close(workflow_id, start)
        round.workflow = self.database.in_thread(partial(start_round, workflow_id, sealed, round))
        round.workflow.add_done_callback(finished)
        return round.workflow

    async def cancel(self, stored: StoredCall, by: str = "client") -> None:
        """Cancel a call, wherever it runs or waits."""
        from duplex_mcp.extensions.durable.workflows import request_cancellation

        try:
            await self.database.run(partial(request_cancellation, stored.cancellation(by)))
        finally:
            self.stop_here(stored.id, by)

    def stop_here(self, call_id: str, by: str) -> None:
        """Cancel a call if it is running in this worker, which needs no database."""
        self.suspensions.drop(call_id)
        for round in [round for round in self.running.values() if round.stored.id == call_id]:
            round.stop({"outcome": {"cancelled": by}})

    async def _check_running(self) -> None:
        """Stop the rounds that another worker has cancelled or taken over."""
        began, rounds = time.monotonic(), dict(self.running)
        if not rounds:
            return
        findings = await self.database.attempt(partial(self.database.engine.check, list(rounds)))
        for id, round in rounds.items():
            if round.ended.done():
                continue
            if id in findings.taken_over:
                logger.warning("A durable call was taken over while it ran here, as if this worker had died")
                round.stop(None)
            elif by := findings.cancelled_by.get(id):
                round.stop({"outcome": {"cancelled": by}})
            round.checked_at = began

    # Running a round

    def run_round(
        self, workflow_id: str, prepared: object, effects: list[JSONObject], writer: Writer
    ) -> JSONObject | None:
        round = prepared if isinstance(prepared, Round) else None
        thread = _WorkflowThread(workflow_id, writer, self._seal)
        work = self._run(workflow_id, round, [self._seal.open(workflow_id, each) for each in effects], thread)
        end = self._on_loop(work, thread)
        return end and self._seal.close(workflow_id, end)

    def round_ended(self, workflow_id: str, end: JSONObject) -> bool:
        return bool(self._on_loop(self._tell_session(workflow_id, self._seal.open(workflow_id, end))))

    def has_room(self) -> bool:
        return len(self.running) < self._limits.durable_running

    def _on_loop(self, work: Coroutine[None, None, T], thread: _WorkflowThread | None = None) -> T | None:
        """Wait for work on the event loop, in a context that has nothing of DBOS. None if it could not be done."""
        try:
            if self._is_closed:
                work.close()
                return None
            done = contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._services.spawner.loop)
            if thread:
                thread.serve_until(done)
            return done.result()
        except CancelledError:
            return None
        except Exception as error:
            logger.error("A durable call was left for later: %s", error, exc_info=not isinstance(error, MCPError))
            return None

    async def _run(
        self, workflow_id: str, round: Round | None, effects: list[JSONObject], thread: _WorkflowThread
    ) -> JSONObject | None:
        is_first_request = round is not None and round.stored.number == 0
        if round and not is_first_request:
            await self._learn_of_cancellation(round.stored)
        if round is None:
            stored = await self.database.read(split_id(workflow_id)[0])
            if stored is None or stored.round_id != workflow_id or not stored.is_running:
                return None
            round = Round(stored, self.database)
            await self._learn_of_cancellation(stored)
            if stored.is_outline or any("sealed" in each for each in effects):
                if not stored.cancelled_by and time.time() < stored.request["deadline"]:
                    raise key_missing()  # another worker may have the key, or the next deploy
                round.stop({"outcome": {"error": key_missing().to_wire()}})
                return await round.ended
            if not stored.cancelled_by and await self._services.revocations.is_revoked(
                StoredCaller(stored.request["caller"]).principal
            ):
                stored.cancelled_by = "login"
            if stored.number == 0 and not effects and await self._audience.has_lost(stored):
                error = MCPError(CALL_LOST, "The call was lost with its worker before it began. Nothing was run.")
                round.stop({"outcome": {"error": error.to_wire()}})
                return await round.ended
            if (
                not stored.cancelled_by
                and "home" in stored.request
                and not await self._is_alive(stored.request["home"])
            ):
                stored.cancelled_by = "client"  # its session ended with that worker
        else:
            self.started_here[workflow_id] = round
        if earlier := self.running.get(workflow_id):  # this worker was taken for dead, and has taken over from itself
            earlier.stop(None)
        self.running[workflow_id] = round
        try:
            round.begin(effects, thread)
            self._audience.round_began(round.stored)
            if not is_first_request:
                self._start_body(round)
            return await round.ended
        finally:
            if self.running.get(workflow_id) is round:
                del self.running[workflow_id]

    async def _learn_of_cancellation(self, stored: StoredCall) -> None:
        if not stored.cancelled_by and await self._audience.was_cancelled(stored):
            stored.cancelled_by = "client"

    async def _is_alive(self, worker: str) -> bool:
        engine = self.database.engine
        return worker == engine.heartbeat.worker or await self.database.run(partial(engine.is_alive, worker))

    def _start_body(self, round: Round) -> None:
        """Run the stored request like a new one, through middleware and every check, unless the round needs none."""
        stored, request = round.stored, round.stored.request
        is_late = max(stored.started, time.time()) >= request["deadline"]
        is_stopping = self._services.calls.draining or self._is_closed
        if not (stored.cancelled_by or is_late or is_stopping) and self.suspensions.resume(round):
            return
        self.suspensions.drop(stored.id)
        if stored.cancelled_by:
            self._end_without_body(round, {"cancelled": stored.cancelled_by})
        elif is_late:
            self._end_without_body(round, request["if_late"])
        elif stored.open_questions(stored.started):
            round.stop({"questions": {}})
        elif is_stopping:
            round.stop(None)
        else:
            caller = round.caller if round.caller and round.caller.is_http else None
            self._services.start_call(exchange_for(request, caller), partial(self._open_channel, round))

    def _end_without_body(self, round: Round, ending: JSONObject) -> None:
        round.stop({"outcome": ending})
        request = round.stored.request
        call = AccessCheck(exchange_for(request))
        call.id, call.first_began = request.get("call_id") or round.stored.id, request["created"]
        for observer in self._services.observers:
            with suppress(MCPError):
                observer.began(call, resumes=False)
        call.report(None if "cancelled" in ending else outcome_of(ending))

    def _open_channel(self, round: Round, call: Call) -> RoundChannel:
        round.channel = SuspendingChannel(self.suspensions, round, self._audience, self._services, call)
        if round.ended.done():  # stopped in the moment before its first request took it up
            round.channel.stop(None)
        return round.channel

    async def _tell_session(self, workflow_id: str, end: JSONObject) -> bool:
        stored = await self.database.read(split_id(workflow_id)[0])
        if stored and stored.round_id == workflow_id and stored.is_running:
            stored.end_round(end)
            if stored.is_outline:
                return time.time() >= float(stored.request["deadline"])
            await self._audience.round_ended(stored)
        return True
