"""Bodies that stay alive between their rounds, so that what waits in them for an answer is not run again.

Such a body is still in the journal, and runs from the top if its worker is lost. While it is suspended it has no round
to store anything in, so it starts one without answers when it has a new effect or a new question.
"""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from duplex_mcp.backends.base import WorkerMessage
from duplex_mcp.extensions.durable.channel import RETRY_SECONDS, RoundChannel
from duplex_mcp.extensions.durable.record import StoredCall
from duplex_mcp.protocol.errors import UNAVAILABLE, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.channels.base import WaitingBody
from duplex_mcp.server.channels.journal import SLOW_BRANCH_SECONDS
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Outcome
from duplex_mcp.server.runtime.services import Services

if TYPE_CHECKING:
    from duplex_mcp.extensions.durable.rounds import Audience, Round, Rounds

logger = logging.getLogger("duplex_mcp")

IDLE_POLL_SECONDS = 0.005
WAKE_SECONDS = 0.25
"""A body waits this long before it starts a round of its own, which lets an answer that is on its way go first."""
WATCH_SECONDS = 5.0
READS_PER_SECOND = 20  # for all the suspended bodies of a worker together
HANDOVER_SECONDS = 3.0
HANDOVER_POLL_SECONDS = 0.05

_ANSWERS = "durable-answers"


class SuspendingChannel(RoundChannel):
    """A round's channel. After `stay_alive`, it outlasts the round, and goes on as the channel of the next."""

    def __init__(
        self, suspensions: Suspensions, round: Round, audience: Audience, services: Services, call: Call
    ) -> None:
        super().__init__(round, audience, services, call)
        self._suspensions = suspensions
        self._body: WaitingBody | None = None
        self._in_round = asyncio.Event()
        self._in_round.set()
        self._ending: asyncio.Task[None] | None = None
        self.needs_round = asyncio.Event()
        self.first_caller = call.exchange.caller

    def stay_alive(self, body: WaitingBody) -> None:
        self._body = body

    async def _wait_for_round(self) -> None:
        while not self._in_round.is_set():
            self.needs_round.set()
            await self._in_round.wait()

    async def _before_effect(self) -> None:
        await self._wait_for_round()
        await super()._before_effect()

    async def _close_round(self) -> None:
        """Calls that are about to finish are stored first, so that a crash at the question does not lose them."""
        await self._wait_for_round()
        patience = time.monotonic() + SLOW_BRANCH_SECONDS
        while self._body and self._is_running and not self._body.is_idle() and time.monotonic() < patience:
            await asyncio.sleep(IDLE_POLL_SECONDS)
        await super()._close_round()

    def _end_round(self, problem: str | None) -> None:
        call, round, calls = self._call, self._round, self._services.calls
        if problem or not (call and self._body):
            return super()._end_round(problem)
        end = {
            "questions": self._new_questions(),
            "inner_requests": self._new_inner_requests(call),
            "holder": self._services.messenger.worker_id,
            "report": self._body.report(),
        }
        round.channel, call.is_paused = None, True
        self._in_round.clear()
        calls.move(call, background=True)  # a shutdown need not wait for its answer
        self._ending = self._services.spawner.spawn(round.end(end))
        return self._suspensions.add(self)

    def resume(self, round: Round) -> None:
        """Go on in the next round, with its answers and the rights of whoever sent them."""
        call, stored = self._call, round.stored
        assert call
        self._round, self.stored, self._size = round, stored, stored.size()
        round.channel, call.is_paused = self, False
        if round.caller and (round.caller.is_http or round.caller.principal):
            call.latest_caller = round.caller.credentials
        self._services.calls.move(call, background=False)
        self.needs_round.clear()
        self._in_round.set()
        for id in self._inputs.pending.keys() & stored.questions.keys() - stored.open_questions(stored.started).keys():
            self._inputs.resolve(id, {})
        if self._inputs.pending:
            self._closer = self._closer or self._services.spawner.spawn(self._close_round())

    def can_resume(self, round: Round) -> bool:
        """Whether nothing has happened to the call that this body has not seen."""
        return self._is_running and round.stored.number == self.stored.number + 1 and not round.effects

    def stop(self, end: JSONObject | None) -> None:
        if not self._in_round.is_set():  # there is no round to end
            end = None
        elif end and self._body:
            end = {**end, "report": self._body.report()}
        super().stop(end)

    async def finish(self, outcome: Outcome) -> None:
        self._body = None
        if self._in_round.is_set():
            return await super().finish(outcome)
        self._let_go()
        self._clock.cancel()
        self._suspensions.remove(self)
        if self._closer:
            self._closer.cancel()
        return await asyncio.shield(self._ending) if self._ending else None


class Suspensions:
    """The bodies that one worker keeps between rounds."""

    def __init__(self, services: Services, rounds: Rounds) -> None:
        self._services = services
        self._rounds = rounds
        self._kept: dict[str, tuple[SuspendingChannel, asyncio.Task[None]]] = {}
        if services.backend.shared:
            services.messenger.on(_ANSWERS, lambda message: services.spawner.spawn(self._take_answers(message)))

    def add(self, channel: SuspendingChannel) -> None:
        self.drop(channel.stored.id)
        self._kept[channel.stored.id] = channel, self._services.spawner.spawn(self._watch(channel))

    def remove(self, channel: SuspendingChannel) -> None:
        if (kept := self._kept.get(channel.stored.id)) and kept[0] is channel:
            del self._kept[channel.stored.id]
            kept[1].cancel()

    def drop(self, call_id: str) -> None:
        """Cancel a call's body, if it is here. The call is left as the database has it."""
        if kept := self._kept.get(call_id):
            self.remove(kept[0])
            kept[0].stop(None)

    def resume(self, round: Round) -> bool:
        """False if the round needs a new body."""
        kept = self._kept.get(round.stored.id)
        if not (kept and kept[0].can_resume(round)):
            return False
        self.remove(kept[0])
        kept[0].resume(round)
        return True

    async def _watch(self, channel: SuspendingChannel) -> None:
        """Start a round when the body needs one, and drop it once the call has gone on or ended without it."""
        call_id, number = channel.stored.id, channel.stored.number
        while True:
            with suppress(TimeoutError):
                seconds = max(WATCH_SECONDS, len(self._kept) / READS_PER_SECOND)
                await asyncio.wait_for(channel.needs_round.wait(), seconds)
            await asyncio.sleep(WAKE_SECONDS)
            try:
                stored = await self._rounds.database.read(call_id)
                if stored is None or stored.ending or stored.number - stored.is_running > number:
                    break
                if channel.needs_round.is_set() and not (stored.is_running or self._services.calls.draining):
                    # Its own task, since the round that it starts ends this one.
                    await asyncio.shield(self._rounds.start_next(stored, {}, None))
            except MCPError as error:
                if error.code != UNAVAILABLE:
                    logger.warning("A durable call cannot go on before its answer: %s", error)
                    break
                await asyncio.sleep(RETRY_SECONDS)
        self.drop(call_id)

    async def hand_over(self, stored: StoredCall, answers: JSONObject, caller: Caller) -> StoredCall | None:
        """Let the worker that has the body start the next round. None if it has not, so that this one may."""
        messenger, keyring, holder = self._services.messenger, self._services.keyring, stored.holder
        if not (holder and self._services.backend.shared) or holder == messenger.worker_id:
            return None
        with suppress(MCPError, TimeoutError):
            async with asyncio.timeout(HANDOVER_SECONDS):
                if not await messenger.is_alive(holder):
                    return None
                message = {"type": _ANSWERS, "call": stored.id, "round": stored.number}
                sealed = {"answers": await keyring.seal(answers, _ANSWERS), "caller": await keyring.seal_caller(caller)}
                await messenger.send(holder, message | sealed)
                while (later := await self._rounds.database.read(stored.id)) and later.number == stored.number:
                    await asyncio.sleep(HANDOVER_POLL_SECONDS)
                return later
        return None

    async def _take_answers(self, message: WorkerMessage) -> None:
        keyring, stored = self._services.keyring, await self._rounds.database.read(message["call"])
        if (kept := self._kept.get(message["call"])) and stored and stored.number == message["round"]:
            first = kept[0].first_caller
            caller = await keyring.open_caller(message["caller"], first) if message["caller"] else None
            await self._rounds.start_next(stored, await keyring.open(message["answers"], _ANSWERS), caller)
