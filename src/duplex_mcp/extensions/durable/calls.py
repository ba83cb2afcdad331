"""What clients do with durable calls: begin one, follow it, answer it and cancel it, on any worker."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, cast

from duplex_mcp.backends.base import WorkerMessage
from duplex_mcp.extension_types.durable import HANDLE_PREFIX, META_HANDLE, UNKNOWN_HANDLE, new_handle
from duplex_mcp.extensions.durable import sessions
from duplex_mcp.extensions.durable.channel import RETRY_SECONDS
from duplex_mcp.extensions.durable.origin import StoredCaller, exchange_for, outcome_of, own_params, stored_request
from duplex_mcp.extensions.durable.record import StoredCall, call_id_in, key_missing
from duplex_mcp.extensions.durable.rounds import Rounds
from duplex_mcp.extensions.tasks import TaskState, failure, has_extension, require_extension, task_view, unknown_task
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import FORBIDDEN, INVALID_PARAMS, UNAVAILABLE, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, Response
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.channels.base import ClientChannel, answers_in, check_answer
from duplex_mcp.server.context import Context, call_of
from duplex_mcp.server.features.base import Feature
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Exchange, Outcome
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_extensions.tasks.server import TasksHandlers
from duplex_mcp_types import InputRequiredResult, Model, tasks
from duplex_mcp_types.method_names import NOTIFICATIONS_PROGRESS
from duplex_mcp_types.tasks import CreateTaskResult

if TYPE_CHECKING:
    from duplex_mcp_types.wire import ProgressNotificationParams
    from duplex_mcp_types.wire import tasks as wire


class Follower(ClientChannel):
    """The channel of a request that waits for a durable call, whose rounds may run on any worker.

    A client that leaves cancels the call, and a shutdown does not. `inner` is the channel that `began_as` had, and
    `on_end(follower, was_cancelled)` is called before the response is written.
    """

    def __init__(
        self,
        call_id: str,
        handle: str,
        began_as: Call,
        inner: ClientChannel,
        on_end: Callable[["Follower", bool], Awaitable[None]],
        call: Call,
    ) -> None:
        self.call_id = call_id
        self.call = call
        self.is_allowed = False
        """Whether its caller has passed the checks, and so may hear of the call, and cancel it."""
        self.has_outcome = False
        self.round_began = asyncio.Event()
        self._handle = handle
        self._began_as = began_as
        self._inner = inner
        self._on_end = on_end
        self._early: JSONObject | None = None

    def respond_early(self, result: JSONObject, result_type: type[Model]) -> None:
        """Answer the request, and let the durable call go on without it."""
        if not self.call.over:
            self._early, self.call.exchange.result_type = result, result_type
            self.call.cancel()

    async def notify(self, method: str, params: JSONObject) -> None:
        if self.is_allowed:
            await self._inner.notify(method, params)

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        return await self._inner.request(method, params, key=key, timeout=timeout)

    async def finish(self, outcome: Outcome) -> None:
        was_cancelled = False
        if self._early is not None:
            outcome = self._early
        elif not self.has_outcome:
            if outcome is None or self.call.peer.id:
                was_cancelled = self.is_allowed
            elif not (isinstance(outcome, MCPError) and outcome.code == FORBIDDEN):
                # The worker is stopping, so the client is sent on to the next.
                outcome = input_required(self.call, self._handle, {})
        self._began_as.exchange.result_type = self.call.exchange.result_type
        with suppress(MCPError):
            await self._on_end(self, was_cancelled)
        await self._inner.finish(outcome)
        del self.call, self._began_as  # they refer back to this channel


def input_required(call: Call, handle: str, questions: JSONObject) -> JSONObject:
    call.exchange.result_type = InputRequiredResult
    asked = {"inputRequests": input_requests(questions)} if questions else {}
    return {"resultType": "input_required", **asked, "requestState": handle}


def input_requests(questions: JSONObject) -> JSONObject:
    return {key: {"method": each["method"], "params": each["params"]} for key, each in questions.items()}


MAX_MESSAGE_LENGTH = 1000


class Statuses:
    """The latest message of each running task. It may be lost, so it is kept in the backend, and sealed."""

    def __init__(self, services: Services) -> None:
        self._backend, self._keyring = services.backend, services.keyring

    async def update(self, stored: StoredCall, method: str, params: JSONObject) -> None:
        if method == NOTIFICATIONS_PROGRESS and (message := cast("ProgressNotificationParams", params).get("message")):
            text, key = message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode(), _status_key(stored)
            with suppress(MCPError):
                sealed = await self._keyring.seal(text, key)
                await self._backend.put(key, sealed.encode(), ttl=self._backend.limits.task_retention)

    async def of(self, stored: StoredCall) -> str | None:
        with suppress(MCPError):
            if not stored.ending and (sealed := await self._backend.get(_status_key(stored))):
                return str(await self._keyring.open(sealed.decode(), _status_key(stored)))
        return None


def _status_key(stored: StoredCall) -> str:
    return f"durable-progress:{stored.id}"


def task_of(stored: StoredCall, limits: Limits, message: str | None = None) -> "wire.GetTaskResult":
    state = _state_of(stored)
    if message:
        state["statusMessage"] = message
    record = {"created": stored.request["created"], "updated": stored.updated, "state": state}
    return task_view(stored.handle, record, limits)


def _state_of(stored: StoredCall) -> TaskState:
    if not stored.ending:
        questions = input_requests(stored.open_questions(time.time()))
        return {"status": "input_required", "inputRequests": questions} if questions else {"status": "working"}
    outcome = outcome_of(stored.ending)
    if not isinstance(outcome, MCPError):
        return {"status": "completed", "result": outcome}
    return (
        {"status": "cancelled", "statusMessage": outcome.message} if "cancelled" in stored.ending else failure(outcome)
    )


POLL_SECONDS = 0.2
POLLS_PER_SECOND = 20  # for all the session-era calls that wait here together


class DurableCalls(TasksHandlers):
    """One worker's side of the requests that concern durable calls."""

    def __init__(self, services: Services, url: str) -> None:
        self._services = services
        self._followers: dict[str, list[Follower]] = {}
        self._shared = sessions.SharedSessions(services.backend)
        self.statuses = Statuses(services)
        self.rounds = Rounds(services, url, self)
        if services.backend.shared:
            for message_type in ("cancel", "closed"):
                services.messenger.on(message_type, lambda message: services.spawner.spawn(self._on_cancel(message)))

    # The first request

    async def begin(self, call: Call, feature: Feature) -> None:
        """Store a call, and make `call` its first round. The request goes on as a call of its own that follows it."""
        exchange, channel, mode = call.exchange, call.channel, feature.options.get("task")
        if mode == "required":
            require_extension(call)
        request = stored_request(call, feature, self._services.limits, sealed=self.rounds.database.seal.has_keys)
        request["is_task"] = bool(mode) and mode != "manual" and has_extension(call)
        chosen = None if call.peer.id else call_id_in(exchange.params["_meta"].get(META_HANDLE))
        call_id = chosen or new_handle().removeprefix(HANDLE_PREFIX)
        if call.peer.id and (stream := await exchange.writer.shared_stream()):
            request["stream"] = list(stream)
            await sessions.announce(call, HANDLE_PREFIX + call_id)
        elif call.peer.id:
            request["home"] = await self.rounds.database.run(lambda: self.rounds.database.engine.heartbeat.worker)
        stored = await self.rounds.start_first(call_id, request, call)
        if stored is None:
            raise MCPError(INVALID_PARAMS, f"A call has this {META_HANDLE} already: send it as requestState")
        self._services.calls.detach(call)
        if "stream" in request:
            await asyncio.shield(self._services.spawner.spawn(self._shared.add(stored)))
            return
        if not call.peer.id:  # the round now outlives its request, and on a pipe its connection too
            call.exchange = copy.copy(exchange)
            call.exchange.caller = exchange.caller if exchange.caller.is_http else StoredCaller(request["caller"])
        following = Call(exchange, partial(Follower, call_id, stored.handle, call, channel, self._on_follower_end))
        follower = self._register(following)
        follower.is_allowed = True
        exchange.on_abandon = lambda _: following.cancel()
        self._services.calls.add(following, background=bool(call.peer.id), urgent=True)
        follow = partial(self._follow_session if call.peer.id else self._follow, follower, stored)
        run = following.run(partial(_as_outcome, follower, follow), self._services.calls.remove)
        self._services.spawner.spawn(run)

    async def become_task(self, stored: StoredCall) -> None:
        for follower in self._followers.get(stored.id, ()):
            if follower.is_allowed and has_extension(follower.call):
                follower.respond_early(cast(JSONObject, task_of(stored, self._services.limits)), CreateTaskResult)

    # Later requests

    async def find(self, handle: object, caller: Caller, *, check_access: bool = True) -> StoredCall | None:
        """The caller's own call. The caller must pass every check that the first request did."""
        call_id = call_id_in(handle)
        stored = await self.rounds.database.read(call_id) if call_id else None
        if stored and stored.is_outline:
            raise key_missing()
        if stored is None or stored.request["caller"]["owner"] != caller.owner:
            return None
        if stored.outcome and time.time() > stored.updated + self._services.limits.task_retention:
            return None
        if check_access:
            await self._check_access(stored, caller)
        return stored

    async def _check_access(self, stored: StoredCall, caller: Caller) -> None:
        await self._services.check_access(exchange_for(stored.request, caller), stored.access)

    async def resume(self, call: Call) -> JSONObject:
        """Serve a retry. It may be repeated: the answers count once, and the response is the call's present state."""
        exchange, handle = call.exchange, call.exchange.params["requestState"]
        call.switch_channel(Follower(call_id_in(handle) or "", handle, call, call.channel, self._on_follower_end, call))
        follower = self._register(call)
        try:
            stored = await self.find(handle, exchange.caller)
            if stored is None or stored.request["peer"]["id"] or stored.request["params"] != own_params(exchange):
                raise MCPError(
                    INVALID_PARAMS,
                    "requestState is not valid: its call was never stored, ended over task_retention ago, "
                    "or has other arguments or another principal. Nothing was run.",
                    UNKNOWN_HANDLE,
                )
            follower.is_allowed = True
            return await self._follow(follower, await self.answer(stored, answers_in(exchange.params), exchange.caller))
        finally:
            follower.has_outcome = not call.over

    async def take_answer(self, exchange: Exchange, response: Response) -> None:
        """Take a session's answer. One that is late, repeated or from another session changes nothing."""
        handle, key = sessions.read_request_id(response.id)
        stored = await self.find(handle, exchange.caller) if key else None
        if stored is None or stored.request["peer"]["id"] != exchange.peer.id:
            return
        if key not in stored.questions:  # a question goes out just before the end of its round is stored
            stored = await self._settled_soon(stored)
        outcome = response.outcome
        answer = {"error": outcome.to_wire()} if isinstance(outcome, MCPError) else {"result": outcome}
        await self._store_answers(stored, {key: answer}, exchange.caller)

    async def answer(self, stored: StoredCall, given: JSONObject, caller: Caller) -> StoredCall:
        """Store all the answers that fit an open question, or none if one is malformed."""
        asked = {key: each for key, each in stored.open_questions(time.time()).items() if key in given}
        answers = {key: {"result": check_answer(key, each["method"], given[key])} for key, each in asked.items()}
        return await self._store_answers(stored, answers, caller)

    async def _store_answers(self, stored: StoredCall, answers: JSONObject, caller: Caller) -> StoredCall:
        while answers := {key: answers[key] for key in stored.open_questions(time.time()) if key in answers}:
            if stored.is_running:  # only to store an answer to another question, so not for long
                stored = await self._settled_soon(stored)
            elif later := await self.rounds.suspensions.hand_over(stored, answers, caller):
                stored = later
            elif started := await self.rounds.start_next(stored, answers, caller):
                return started
            else:
                stored = await self._read(stored.id)
        return stored

    # A durable call as a task

    async def get_task(self, ctx: Context, params: tasks.GetTaskRequestParams) -> "wire.GetTaskResult":
        stored = await self._find_task(call_of(ctx), params.task_id)
        return task_of(stored, self._services.limits, await self.statuses.of(stored))

    async def update_task(self, ctx: Context, params: tasks.UpdateTaskRequestParams) -> "wire.UpdateTaskResult":
        call = call_of(ctx)
        await self.answer(await self._find_task(call, params.task_id), answers_in(ctx.params), call.exchange.caller)
        return {}

    async def cancel_task(self, ctx: Context, params: tasks.CancelTaskRequestParams) -> "wire.CancelTaskResult":
        """Whoever has lost access may still stop their own call."""
        stored = await self._find_task(call_of(ctx), params.task_id, check_access=False)
        if not stored.ending:
            await self.rounds.cancel(stored)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.settled(stored), 1)  # so that the next poll most likely sees it
        return {}

    async def _find_task(self, call: Call, task_id: str, *, check_access: bool = True) -> StoredCall:
        require_extension(call)
        stored = await self.find(task_id, call.exchange.caller, check_access=check_access)
        if stored is None or stored.request["peer"]["id"]:
            raise unknown_task(task_id)
        return stored

    # Following a call

    async def settled(self, stored: StoredCall) -> StoredCall:
        """The call once no round of it is running, or as it is if this worker is stopping and another runs it."""
        while stored.is_running:
            if (round := self.rounds.started_here.get(stored.round_id)) and round.workflow:
                await asyncio.wait([round.workflow], timeout=self._services.limits.durable_lease)
                # After an outage DBOS may pause for long before it stores the end, while another run already has.
                is_held_up = round.ended.done() and not round.workflow.done()
                stored = await self._read_again(stored) if is_held_up else round.stored
            elif self._services.calls.draining and stored.round_id not in self.rounds.running:
                break
            else:
                await asyncio.sleep(POLL_SECONDS)
                stored = await self._read_again(stored)
        return stored

    async def _settled_soon(self, stored: StoredCall) -> StoredCall:
        limits = self._services.limits
        with suppress(TimeoutError):
            stored = await asyncio.wait_for(self.settled(stored), limits.durable_lease + limits.durable_timeout)
        if stored.is_running:
            raise MCPError(UNAVAILABLE, "The call is busy: send the answer again", {"retryable": True})
        return stored

    async def _read(self, call_id: str) -> StoredCall:
        if (stored := await self.rounds.database.read(call_id)) is None:
            raise MCPError(INVALID_PARAMS, "The durable call has been deleted")
        if stored.is_outline:
            raise key_missing()
        return stored

    async def _read_again(self, stored: StoredCall) -> StoredCall:
        """An outage is waited out. A client that was told to try again would run the call a second time."""
        try:
            return await self._read(stored.id)
        except MCPError as error:
            if error.code != UNAVAILABLE:
                raise
            return stored

    async def _follow(self, follower: Follower, stored: StoredCall) -> JSONObject:
        call, calls = follower.call, self._services.calls
        if stored.request["is_task"] and has_extension(call):
            call.exchange.result_type = CreateTaskResult
            return cast(JSONObject, task_of(stored, self._services.limits))
        checked = len(stored.inner_requests)
        while True:
            stored = await self.settled(stored)
            if len(stored.inner_requests) > checked:  # that round may have run with another request's rights
                checked = len(stored.inner_requests)
                await self._check_followers_access(stored, call.exchange.caller)
            if stored.ending:
                return _result_of(stored.ending)
            if (questions := stored.open_questions(time.time())) or calls.draining:
                return input_required(call, stored.handle, questions)
            await asyncio.sleep(POLL_SECONDS)  # its questions have expired, and its timer is about to wake it
            stored = await self._read_again(stored)

    async def _check_followers_access(self, stored: StoredCall, caller: Caller) -> None:
        """The call has run, so no error here may invite its client to start it again."""
        try:
            await self._check_access(stored, caller)
        except MCPError as error:
            raise MCPError(FORBIDDEN, f"The call has run, but this request may not see it: {error.message}") from None

    async def _follow_session(self, follower: Follower, stored: StoredCall) -> JSONObject:
        """For a session that ends with this worker. Another may still run a round, so a waiting call is polled."""
        asked: list[str] = []
        while True:
            follower.round_began.clear()
            stored = await self.settled(stored)
            asked = await sessions.ask(stored, follower.call.exchange, asked)
            if stored.ending:
                return _result_of(stored.ending)
            with suppress(TimeoutError):
                await asyncio.wait_for(follower.round_began.wait(), max(1.0, len(self._followers) / POLLS_PER_SECOND))
            stored = await self._read_again(stored)

    def _register(self, call: Call) -> Follower:
        assert isinstance(call.channel, Follower)
        self._followers.setdefault(call.channel.call_id, []).append(call.channel)
        return call.channel

    async def _on_follower_end(self, follower: Follower, was_cancelled: bool) -> None:
        others = self._followers[follower.call_id]
        others.remove(follower)
        if not others:
            del self._followers[follower.call_id]
        if was_cancelled and not any(other.is_allowed for other in others):
            await self._cancel(follower.call_id)

    async def _cancel(self, call_id: str) -> None:
        """The client does not send its cancellation again, so one that cannot be stored now is stored later."""
        if not await self._store_cancellation(call_id):
            self.rounds.stop_here(call_id, "client")
            self._services.spawner.spawn(self._keep_cancelling(call_id))

    async def _keep_cancelling(self, call_id: str) -> None:
        async with asyncio.timeout(self._services.limits.task_timeout):
            while not await self._store_cancellation(call_id):
                await asyncio.sleep(RETRY_SECONDS)

    async def _store_cancellation(self, call_id: str) -> bool:
        try:
            if (stored := await self.rounds.database.read(call_id)) and not stored.ending:
                await self.rounds.cancel(stored)
        except MCPError as error:
            if error.code != UNAVAILABLE:
                raise
            return False
        return True

    async def _on_cancel(self, message: WorkerMessage) -> None:
        """A session has cancelled one request, or has ended."""
        calls = await self._shared.calls_of(message["session"])
        cancelled = [call_id for call_id, request_id in calls.items() if message.get("id", request_id) == request_id]
        for call_id in cancelled:  # all of them first, since the database may keep each one waiting
            await self._shared.note_cancellation(call_id)
        for call_id in cancelled:
            await self._cancel(call_id)

    # What a round tells clients

    async def notify(self, stored: StoredCall, method: str, params: JSONObject) -> None:
        if "stream" in stored.request:
            await self._shared.exchange_of(stored).notify(method, params)
        elif followers := self._followers.get(stored.id):
            for follower in list(followers):
                await follower.notify(method, params)
        if not stored.request["peer"]["id"] and (stored.request["is_task"] or not self._followers.get(stored.id)):
            await self.statuses.update(stored, method, params)

    async def has_lost(self, stored: StoredCall) -> bool:
        return await self._shared.has_lost(stored)

    async def note_cancellation(self, stored: StoredCall) -> None:
        if "stream" in stored.request:
            await self._shared.note_cancellation(stored.id)

    async def was_cancelled(self, stored: StoredCall) -> bool:
        return await self._shared.was_cancelled(stored)

    def round_began(self, stored: StoredCall) -> None:
        for follower in self._followers.get(stored.id, ()):
            follower.round_began.set()

    async def round_ended(self, stored: StoredCall) -> None:
        await self._shared.round_ended(stored)


async def _as_outcome(follower: Follower, follow: Callable[[], Awaitable[JSONObject]]) -> Outcome:
    outcome: Outcome
    try:
        outcome = await follow()
    except MCPError as error:
        outcome = error.with_traceback(None)
    follower.has_outcome = not follower.call.over
    return outcome


def _result_of(ending: JSONObject) -> JSONObject:
    if isinstance(outcome := outcome_of(ending), MCPError):
        raise outcome
    return outcome
