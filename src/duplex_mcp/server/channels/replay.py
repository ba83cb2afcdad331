"""The stateless era with no process kept alive: the body runs again each round, and its journal travels sealed."""

import hashlib
import json
import secrets
import time
from collections import Counter

from duplex_mcp.protocol.errors import INTERNAL_ERROR, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject, copy_json
from duplex_mcp.server.channels.base import answers_in, check_answer, input_required
from duplex_mcp.server.channels.journal import JournalChannel, text_of
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Outcome, tool_failure
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types import InputRequiredResult
from duplex_mcp_types.matrix import METHODS

FORMAT = 2


class ReplayChannel(JournalChannel):
    """The channel of one round of a replayed call. `history` is what the last round sealed, or empty in the first.

    docs/architecture.md describes its format.
    """

    def __init__(self, history: JSONObject, services: Services, call: Call) -> None:
        if history and "format" not in history:
            history = _from_format_1(history, call.exchange.params["requestState"])
        if (version := history.get("format", FORMAT)) != FORMAT:
            problem = f"requestState has format {version}, and this worker reads format {FORMAT}"
            raise MCPError(INTERNAL_ERROR, f"{problem}: upgrade duplex-mcp on all workers")
        self._effects: list[JSONObject] = history.get("effects", [])
        self._answers: JSONObject = history.get("answers", {})
        self._named: dict[str, str] = history.get("named", {})
        super().__init__(services, call, self._effects, self._named, sealed=True)
        self._offered = dict(answers_in(call.exchange.params))
        self._shown: list[str] = history.get("shown", [])
        for key in self._shown:
            answer, asked = self._offered.pop(key, None), history["asked"].get(key)
            if asked and answer is not None:
                self._answers[asked["id"]] = check_answer(key, asked["method"], answer)
        self._keys: dict[str, str] = {}
        self._key_uses = Counter[str]()
        self._problem: str | None = None
        call.first_began = history.get("began")
        self._began = call.first_began or time.time()
        call.id = history.get("call") or call.id or secrets.token_hex(16)

    async def notify(self, method: str, params: JSONObject) -> None:
        if self._call:
            await self._call.exchange.notify(method, params)

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        id, client_key = self._identify(method, params, key), self._key_for_client(method, params, key)
        if id not in self._answers and (in_format_1 := _format_1_id(client_key)) in self._answers:
            self._answers[id] = self._answers.pop(in_format_1)
        elif id not in self._answers and client_key in self._offered:  # answered before it was asked
            self._answers[id] = check_answer(client_key, method, self._offered[client_key])
        if id not in self._answers:
            self._keys[id] = client_key
        if key:  # without a key, a question that has changed counts as a new one
            self._named[id] = text_of(id, params)
        if id not in self._answers:
            await self._ask(id, method, params, timeout)
        answer: JSONObject = copy_json(self._answers[id])
        return answer

    def _key_for_client(self, method: str, params: JSONObject, key: str | None) -> str:
        """The key in `inputRequests`."""
        if key is None:
            content = {name: value for name, value in params.items() if name != "_meta"}  # a trace differs each round
            digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
            key = f"{METHODS[method].python_name}-{digest[:12]}"
        self._key_uses[key] += 1
        return key if self._key_uses[key] == 1 else f"{key}#{self._key_uses[key]}"

    async def _keep(self, entry: JSONObject, *, at_any_size: bool = False) -> None:
        self._effects.append(entry)

    def _end_round(self, problem: str | None) -> None:
        assert self._call
        self._is_stopped, self._problem = True, problem
        self._call.is_paused = problem is None
        self._call.cancel()

    async def finish(self, outcome: Outcome) -> None:
        assert self._call
        response: Outcome | bytes = outcome
        if self._problem:
            response = tool_failure(self._problem)
        elif self._is_stopped:
            try:
                response = self._call.exchange.encode(await self._input_required(self._call), InputRequiredResult)
            except MCPError as error:
                response = error
        if call := self._let_go():
            await call.exchange.respond(response)

    async def _input_required(self, call: Call) -> JSONObject:
        pending = {self._keys[id]: (id, request) for id, request in self._inputs.pending.items()}
        history = {
            "format": FORMAT,
            "call": call.id,
            "began": self._began,
            "effects": self._effects,
            "answers": self._answers,
            "named": self._named,
            "shown": list(dict.fromkeys([*self._shown, *pending])),
            "asked": {key: {"id": id, "method": request.method} for key, (id, request) in pending.items()},
        }
        sealer = await self._services.keyring.sealer()
        state = sealer.seal({"history": history}, call.exchange, expires=self._inputs.show())
        return input_required({key: request.to_wire() for key, (_, request) in pending.items()}, state)


def _from_format_1(history: JSONObject, sealed: str) -> JSONObject:
    """Format 1 has no id for the call, and knows a question only by the key that the client was shown."""
    failures = [
        {"key": key, "failure": each} for key, several in history.get("failures", {}).items() for each in several
    ]
    return {
        "call": hashlib.sha256(sealed.encode()).hexdigest()[:32],
        "effects": [*failures, *({"key": key, "result": text} for key, text in history["once"].items())],
        "answers": {_format_1_id(key): answer for key, answer in history["answers"].items()},
        "shown": [*history["answers"], *history["asked"]],
        "asked": {key: {"id": _format_1_id(key), "method": method} for key, method in history["asked"].items()},
    }


def _format_1_id(key: str) -> str:
    return f"{key} in format 1"
