"""The channel of a durable call's body, whose journal is the call's rounds in the database."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from duplex_mcp.protocol.errors import CALL_LOST, MCPError, error_from_wire, limit_exceeded
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp.server.channels.base import QuestionTimeout, no_answer
from duplex_mcp.server.channels.journal import JournalChannel, text_of
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Outcome, tool_failure
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types import CallToolResult

if TYPE_CHECKING:
    from duplex_mcp.extensions.durable.rounds import Audience, Round

RETRY_SECONDS = 0.5
SMALLEST_EFFECT_BYTES = 64


class RoundChannel(JournalChannel):
    """The channel of a call while one of its rounds runs in this worker."""

    def __init__(self, round: Round, audience: Audience, services: Services, call: Call) -> None:
        self.stored = stored = round.stored
        self._round = round
        self._audience = audience
        asked = {id: text_of(id, question["params"]) for id, question in stored.questions.items()}
        super().__init__(services, call, [*stored.effects, *round.effects], asked, sealed=round.is_sealed)
        self._size = stored.size() + len(dump(round.effects))
        self._end: JSONObject | None = None
        self._inner_when_stopped: list[JSONObject] = []
        late = {"outcome": stored.request["if_late"]}
        self._clock = services.spawner.loop.call_later(stored.request["deadline"] - time.time(), self.stop, late)
        call.id = stored.request.get("call_id") or stored.id
        call.first_began = stored.request["created"] if stored.number else None

    def stop(self, end: JSONObject | None) -> None:
        """Cancel the body, and give the round this end. With None it is left unfinished, for another worker."""
        if self._call and not self._call.over:
            self._is_stopped, self._end = True, end
            self._call.is_paused = end is None or "outcome" not in end
            self._inner_when_stopped = (self._call.access or {}).get("inner", [])
            self._call.cancel()

    async def notify(self, method: str, params: JSONObject) -> None:
        if self._call:
            await self._audience.notify(self.stored, method, params)

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        id = self._identify(method, params, key)
        if id not in self.stored.questions:
            await self._ask_within_limits(id, method, params, timeout)
        if (answer := self.stored.answers.get(id)) is None:
            raise no_answer(method, self.stored.questions[id]["timeout"])
        if "error" in answer:
            raise error_from_wire(answer["error"])
        return dict(load(dump(answer["result"])))

    async def _ask_within_limits(self, id: str, method: str, params: JSONObject, timeout: float) -> None:
        self._check_running()
        if self.stored.number + 1 >= (limit := self._services.limits.durable_rounds):
            raise limit_exceeded("durable_rounds", limit)
        self._check_room(size := len(dump(params)))
        self._size += size
        if isinstance(timeout, QuestionTimeout):  # a second over, so that the call ends before the question does
            timeout = self.stored.request["deadline"] - time.time() + 1
        await self._ask(id, method, params, timeout)

    async def _before_effect(self) -> None:
        self._check_room(SMALLEST_EFFECT_BYTES)
        # A revocation may not have reached this worker yet, so the login is looked up, through any outage.
        while self._call and not self._call.over:
            caller = self._call.exchange.caller
            try:
                if not caller.logs_out and await self._services.revocations.is_revoked(caller.principal):
                    self.stop({"outcome": {"cancelled": "login"}})
                break
            except MCPError:
                await asyncio.sleep(RETRY_SECONDS)
        await self._round.confirm(time.monotonic() - self._services.limits.durable_lease / 2)

    def _check_room(self, size: int) -> None:
        if self._size + size > (limit := self._services.limits.durable_bytes):
            raise limit_exceeded("durable_bytes", limit)

    async def _keep(self, entry: JSONObject, *, at_any_size: bool = False) -> None:
        """The effect has run, so it is stored even if the call then exceeds its limit. The next one is refused."""
        size, limit = len(dump(entry)), self._services.limits.durable_bytes
        if size > limit and not at_any_size:
            raise limit_exceeded("durable_bytes", limit)
        self._size += size
        await self._round.save(entry)

    def _end_round(self, problem: str | None) -> None:
        if problem:
            self.stop({"outcome": {"result": tool_failure(problem)}})
        else:
            self.stop({"questions": self._new_questions()})

    def _new_questions(self) -> JSONObject:
        self._inputs.show()
        fields = ("method", "params", "timeout", "deadline")
        new = {key: each for key, each in self._inputs.pending.items() if key not in self.stored.questions}
        return dict(load(dump({key: {name: getattr(each, name) for name in fields} for key, each in new.items()})))

    async def finish(self, outcome: Outcome) -> None:
        if (call := self._let_go()) is None:
            return
        self._clock.cancel()
        if self._is_stopped:
            end = self._end
        elif self._services.calls.draining and isinstance(outcome, MCPError) and outcome.code == CALL_LOST:
            end = None
        else:
            end = {"outcome": self._stored_outcome(call, outcome)}
        if end is not None and end.get("outcome") == {"cancelled": "client"}:
            await self._audience.note_cancellation(self.stored)
        if end is not None and (inner := self._new_inner_requests(call)):
            end = {**end, "inner_requests": inner}
        await self._round.end(end)

    def _new_inner_requests(self, call: Call) -> list[JSONObject]:
        """Whoever is shown the call's questions or its result must be allowed to make these too."""
        known = set(map(dump, self.stored.inner_requests))
        requests = dict.fromkeys(map(dump, self._inner_when_stopped + (call.access or {}).get("inner", [])))
        return [load(request) for request in requests if request not in known]

    def _stored_outcome(self, call: Call, outcome: Outcome) -> JSONObject:
        if outcome is None:
            return {"cancelled": "client"}
        encoded, limit = call.exchange.encode(outcome, CallToolResult), self._services.limits.memory_bytes
        try:
            if isinstance(encoded, MCPError):
                raise encoded
            if len(encoded) > limit:
                raise limit_exceeded("memory_bytes", limit)
            return {"result": load(encoded)}
        except MCPError as error:
            return {"error": load(dump(error.to_wire()))}
