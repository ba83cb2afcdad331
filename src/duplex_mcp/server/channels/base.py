"""The interface through which a call reaches its client."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from pydantic import ValidationError

from duplex_mcp.backends.base import SessionRecord
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import (
    INVALID_PARAMS,
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    limit_exceeded,
)
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.protocol.validation import describe_problems
from duplex_mcp.server.runtime.exchange import Outcome
from duplex_mcp_types.matrix import METHODS
from duplex_mcp_types.method_names import ELICITATION_CREATE, SAMPLING_CREATE_MESSAGE

if TYPE_CHECKING:
    from duplex_mcp_types import wire

T = TypeVar("T")


class QuestionTimeout(float):
    """The timeout of an elicitation or a sampling request for which none was given: the seconds that a person has.

    Such a request fails sooner, after `Limits.delivery_timeout`, if it has not reached the client by then.
    """

    __slots__ = ()


def default_timeout(method: str, limits: Limits) -> float:
    if method in (ELICITATION_CREATE, SAMPLING_CREATE_MESSAGE):
        return QuestionTimeout(limits.question_timeout)
    return limits.delivery_timeout


running_effect: ContextVar[str | None] = ContextVar("duplex_mcp_effect", default=None)
"""The key of the `ctx.once` whose function is running, in a body that runs again."""


class WaitingBody(Protocol):
    """A durable call's body that is not stopped at its questions."""

    def is_idle(self) -> bool:
        """Whether it can do nothing more without an answer."""

    def report(self) -> str:
        """What it has done so far, for the error of a call that is cancelled or runs out of time."""


class ClientChannel(Protocol):
    """How one call talks to its client. The eras differ here, and nowhere else in a handler's path."""

    __slots__ = ()

    async def notify(self, method: str, params: JSONObject) -> None:
        """Send a notification. Progress gets the token of the current request, and logs are filtered by its level."""

    async def request(self, method: str, params: JSONObject, *, key: str | None, timeout: float) -> JSONObject:
        """Send a request that has passed the capability check, and return its result.

        `timeout` is a `QuestionTimeout` where a person may have to answer, and the program gave none.
        """

    async def finish(self, outcome: Outcome) -> None:
        """Deliver the call's result or error."""

    async def once(self, key: str, fn: Callable[[], Any], run: Callable[[], Awaitable[Any]]) -> Any:
        """Run the side effect `fn` through `run`. A channel whose handler runs again records the result by `key`."""
        return await run()

    def has_effect(self, key: str) -> bool:
        """Whether `once` would now give an outcome of an earlier run, and not run its function."""
        return False

    def stay_alive(self, body: WaitingBody) -> None:
        """Let a durable body wait for its answers, so that it runs again only if its worker is lost."""
        return

    def check_storable(self, kind: object, what: str) -> None:
        """Raise if a value of this type would be stored, and could not be stored safely. `what` names the value."""
        return

    @property
    def runs_again(self) -> bool:
        """Whether the handler runs from its start again after each answer."""
        return False

    def hang_up(self) -> bool:
        """Learn that the client will send nothing more. True if a request that waits for it is told so."""
        return False


class Reachable(Protocol):
    """A client, and the way to it: a call, or a session that was looked up outside one."""

    peer: SessionRecord
    channel: ClientChannel


async def wait_for_answer(
    answer: asyncio.Future[T], method: str, timeout: float, limits: Limits, is_unsent: Callable[[], Awaitable[bool]]
) -> T:
    """Wait for the answer to a request that is on its way. The caller enforces `timeout` itself."""
    if isinstance(timeout, QuestionTimeout):
        await asyncio.wait([answer], timeout=limits.delivery_timeout)
        if not answer.done() and await is_unsent() and not answer.done():
            raise not_delivered(method, limits)
    return await answer


def not_delivered(method: str, limits: Limits) -> RequestTimeoutError:
    return RequestTimeoutError(
        f"{method} did not reach the client within the limit delivery_timeout ({limits.delivery_timeout:g} s)"
    )


def no_answer(method: str, timeout: float) -> RequestTimeoutError:
    return RequestTimeoutError(f"The client did not answer {method} within {timeout:g} s")


def call_ended() -> ConnectionClosedError:
    return ConnectionClosedError(
        "The call has no client any more, and a stateless client cannot be reached without one"
    )


# A gather inside a gather or a wait_for makes its requests a few turns of the event loop later.
_QUIET_TURNS = 4


@dataclass(slots=True)
class InputRequest:
    """One request to the client, and the future of its answer."""

    method: str
    params: JSONObject
    timeout: float
    deadline: float  # counted from when it is shown, and by the wall clock, since other processes read it
    answer: asyncio.Future[JSONObject | MCPError]
    shown: bool = False

    def to_wire(self) -> "wire.InputRequest":
        return cast("wire.InputRequest", {"method": self.method, "params": self.params})


class InputRequests:
    """One call's unanswered requests, by key."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.pending: dict[str, InputRequest] = {}
        self._shown_keys: set[str] = set()

    def add(self, key: str, method: str, params: JSONObject, timeout: float) -> InputRequest:
        if key in self.pending:
            raise ValueError(f"Two requests that wait together have the same key, {key!r}")
        if len(self.pending) >= self._limit:
            raise limit_exceeded("pending_requests", self._limit)
        answer = asyncio.get_running_loop().create_future()
        request = self.pending[key] = InputRequest(method, params, float(timeout), 0.0, answer)
        return request

    def discard(self, key: str, request: InputRequest) -> None:
        if self.pending.get(key) is request:
            del self.pending[key]

    async def wait_for_more(self) -> None:
        """Return once no more requests are arriving, so that those made together share a round."""
        while True:
            before = len(self.pending)
            for _ in range(_QUIET_TURNS):
                await asyncio.sleep(0)
            if len(self.pending) == before:
                return

    def resolve(self, key: str, outcome: JSONObject | MCPError) -> None:
        answer = self.pending.pop(key).answer
        if not answer.done():
            answer.set_result(outcome)

    def fail(self, error_for: Callable[[InputRequest], MCPError]) -> None:
        for key, request in list(self.pending.items()):
            self.resolve(key, error_for(request))

    def answer(self, answers: JSONObject) -> None:
        """Take all the answers that fit a request, or none if one is malformed, so that the client can try again."""
        # A late answer to an earlier question must not pass for the answer to a new one under the same key.
        keys = [
            key
            for key, request in self.pending.items()
            if key in answers and (request.shown or key not in self._shown_keys)
        ]
        for key in keys:
            check_answer(key, self.pending[key].method, answers[key])
        for key in keys:
            self.resolve(key, answers[key])

    def show(self) -> float:
        """Start the timeouts of those that are new to the client. Returns the last deadline: answers come together."""
        for key, request in self.pending.items():
            if not request.shown:
                request.shown, request.deadline = True, time.time() + request.timeout
                self._shown_keys.add(key)
        return max(request.deadline for request in self.pending.values())

    def input_requests(self) -> "wire.InputRequests":
        return {key: request.to_wire() for key, request in self.pending.items()}


def answers_in(params: JSONObject) -> JSONObject:
    answers = params.get("inputResponses")
    if answers is not None and type(answers) is not dict:
        raise MCPError(INVALID_PARAMS, "inputResponses must be an object")
    return answers or {}


def check_answer(key: str, method: str, answer: JSONObject) -> JSONObject:
    result_type = METHODS[method].result
    try:
        if result_type:
            result_type.from_wire(answer)
    except ValidationError as error:
        problems = describe_problems(error)
        raise MCPError(INVALID_PARAMS, f"inputResponses[{key!r}] is no answer to {method}:\n{problems}") from None
    return answer


def input_required(requests: "wire.InputRequests", state: str) -> JSONObject:
    result: wire.InputRequiredResult = {
        "resultType": "input_required",
        "inputRequests": requests,
        "requestState": state,
    }
    return cast(JSONObject, result)
