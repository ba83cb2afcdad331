"""The stateless era with no process kept alive: the body runs again each round, and its history travels sealed."""

import asyncio
import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.call import Call
from duplex_mcp.server.exchange import Outcome
from duplex_mcp.server.links.asks import Asks, answers_in, check_answer, input_required
from duplex_mcp.server.links.rounds import call_ended
from duplex_mcp_types import InputRequiredResult
from duplex_mcp_types.matrix import METHODS


class ReplayLink:
    """`history` is what the previous round sealed: its `answers`, its `once` results, and what it `asked`."""

    def __init__(self, call: Call, history: JSONObject) -> None:
        self._call = call
        self._asks = Asks(call.worker.limits.pending_requests)
        self._offered = answers_in(call.exchange.params)
        self._once: JSONObject = history.get("once", {})
        self._answers: JSONObject = history.get("answers", {})
        for key, method in history.get("asked", {}).items():
            if key in self._offered:
                self._answers[key] = check_answer(key, method, self._offered[key])
        self._uses = Counter[str]()
        self._effects: set[asyncio.Future[None]] = set()
        self._closer: asyncio.Task[None] | None = None
        self._round_over = False
        self._finished = False

    async def notify(self, method: str, params: JSONObject) -> None:
        if not self._finished:
            await self._call.exchange.notify(method, params)

    async def ask(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        key = self._stable_key(method, params, key)
        if key in self._offered and key not in self._answers:
            self._answers[key] = check_answer(key, method, self._offered[key])
        if key in self._answers:
            answer: JSONObject = self._answers[key]
            return answer
        if self._call.over:
            raise call_ended()
        ask = self._asks.add(key, method, params, timeout)
        self._closer = self._closer or self._call.worker.spawn(self._close_round())
        try:
            await ask.answer  # never answered in this run, which is cancelled when the round closes
        finally:
            if not self._round_over:
                self._asks.discard(key, ask)
        raise call_ended()

    def _stable_key(self, method: str, params: JSONObject, key: str | None) -> str:
        """Named by content, not by order: concurrent asks come in another order once some are answered."""
        if key is None:
            content = {name: value for name, value in params.items() if name != "_meta"}  # a trace differs each round
            digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
            key = f"{METHODS[method].python_name}-{digest[:12]}"
        self._uses[key] += 1
        return key if self._uses[key] == 1 else f"{key}#{self._uses[key]}"

    async def once(self, key: str, fn: Callable[[], Any], run: Callable[[], Awaitable[Any]]) -> Any:
        returns = get_type_hints(fn).get("return", Any) if inspect.isroutine(fn) else Any
        adapter: TypeAdapter[Any] = TypeAdapter(returns)
        if key in self._once:
            return adapter.validate_json(self._once[key])
        effect = self._call.worker.loop.create_future()
        self._effects.add(effect)
        try:
            value = await run()
            recorded = adapter.dump_json(value, by_alias=True).decode()
            if adapter.validate_json(recorded) != value:
                raise TypeError(f"once({key!r}) must return JSON data, or come from a function that declares its type")
            self._once[key] = recorded
            return value
        finally:
            self._effects.remove(effect)
            effect.set_result(None)

    async def _close_round(self) -> None:
        await self._asks.settle()
        while self._effects:  # a side effect that was cut short would run again
            await asyncio.wait(self._effects)
            await self._asks.settle()
        self._closer = None
        if self._asks.pending and not self._call.over:
            self._round_over = True
            self._call.cancel()

    async def finish(self, outcome: Outcome) -> None:
        exchange = self._call.exchange
        encoded: Outcome | bytes = outcome
        if self._round_over:
            asked = {key: ask.method for key, ask in self._asks.pending.items()}
            history = {"answers": self._answers, "once": self._once, "asked": asked}
            try:
                sealer = await self._call.worker.sealer()
                state = sealer.seal({"history": history}, exchange, expires=self._asks.deadline)
                encoded = exchange.encode(input_required(self._asks, state), InputRequiredResult)
            except MCPError as error:
                encoded = error
        self._finished = True
        for ask in list(self._asks.pending.values()):
            ask.answer.cancel()
        await exchange.respond(encoded)
