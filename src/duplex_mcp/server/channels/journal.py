"""What a body that runs again saw before: its answers, and how its effects went.

A `replay=True` call carries its journal in `requestState`, and an extension may keep it elsewhere. In each round the
body runs from its start, gets what the journal has at once, and is cancelled when it waits for a new answer.
"""

import asyncio
import hashlib
import inspect
import json
import logging
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from duplex_mcp.protocol.errors import MCPError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.channels import snapshots
from duplex_mcp.server.channels.base import ClientChannel, InputRequests, call_ended, running_effect
from duplex_mcp.server.channels.snapshots import SnapshotError
from duplex_mcp.server.features.signature import annotations_of
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types.matrix import METHODS

logger = logging.getLogger("duplex_mcp")

SLOW_BRANCH_SECONDS = 2.0  # for another branch of the body to get as far as it did in an earlier round
_DIFFERS_EACH_RUN = ("_meta", "elicitationId")
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


class EffectResultError(ToolError, TypeError):
    """A result of `ctx.once` that cannot be stored, or no longer fits its type. The client is told which."""


class JournalChannel(ClientChannel):
    """The channel of one round. A subclass says where the journal is kept.

    `effects` has an entry for each attempt of `ctx.once`, with its `key` and one of `result`, `value`, `error` and
    `cancelled_after`. `asked` has the text of each question that the body must ask again, by the question's id.
    """

    def __init__(
        self, services: Services, call: Call, effects: Iterable[JSONObject], asked: Mapping[str, str], *, sealed: bool
    ) -> None:
        self._services = services
        self._call: Call | None = call  # dropped at the end, since the call refers back to its channel
        self._inputs = InputRequests(services.limits.pending_requests)
        self._is_sealed = sealed
        self._is_stopped = False
        self._attempts: defaultdict[str, list[JSONObject]] = defaultdict(list)
        for entry in reversed(list(effects)):
            self._attempts[entry["key"]].append(entry)
        self._under_way: set[asyncio.Future[None]] = set()
        self._not_asked_again = dict(asked)
        self._asked_again = asyncio.Event()
        self._repeats = Counter[str]()
        self._closer: asyncio.Task[None] | None = None
        for key, result in (call.effects or {}).items():
            self._under_way.add(adoption := services.spawner.spawn(self._adopt(key, result)))
            adoption.add_done_callback(self._under_way.discard)

    @property
    def runs_again(self) -> bool:
        return True

    @abstractmethod
    async def _keep(self, entry: JSONObject, *, at_any_size: bool = False) -> None:
        """Add an effect to the journal. Raises `MCPError` if there is no room for it."""

    @abstractmethod
    def _end_round(self, problem: str | None) -> None:
        """Stop the body, to show the client the pending questions or, if there is a problem, to fail the call."""

    async def _before_effect(self) -> None:
        """Called before a new effect starts. It may end the round, or raise to refuse the effect."""

    # Questions

    def _identify(self, method: str, params: JSONObject, key: str | None) -> str:
        """A question's id: its name, a digest of all that it says, and a count of those that say the same.

        An answer is found by this alone, so it cannot go to a question other than the one that was shown.
        """
        if (effect := running_effect.get()) is not None and self._under_way:
            raise RuntimeError(f"once({effect!r}) cannot ask the client: a side effect must fit in one round")
        content = {name: value for name, value in params.items() if name not in _DIFFERS_EACH_RUN}
        digest = hashlib.sha256(json.dumps([method, content], sort_keys=True, default=str).encode()).hexdigest()
        id = f"{key or (METHODS[method].python_name if method in METHODS else method)}-{digest[:32]}"
        self._repeats[id] += 1
        id = f"{id}.{self._repeats[id]}"
        if self._not_asked_again.pop(id, None) is not None:
            self._asked_again.set()
        return id

    async def _ask(self, id: str, method: str, params: JSONObject, timeout: float) -> None:
        """Wait until the journal has an answer. Most bodies never see that, being cancelled when the round ends."""
        self._check_running()
        request = self._inputs.add(id, method, params, timeout)
        self._closer = self._closer or self._services.spawner.spawn(self._close_round())
        try:
            await request.answer
        finally:
            if not self._is_stopped:
                self._inputs.discard(id, request)

    @property
    def _is_running(self) -> bool:
        return self._call is not None and not self._call.over

    def _check_running(self) -> None:
        if not self._is_running:
            raise asyncio.CancelledError if self._is_stopped else call_ended()

    async def _close_round(self) -> None:
        patience = time.monotonic() + SLOW_BRANCH_SECONDS
        while True:
            await self._inputs.wait_for_more()
            if self._under_way:  # a side effect that was cut short would run again
                await asyncio.wait(self._under_way)
                patience = time.monotonic() + SLOW_BRANCH_SECONDS
            elif self._changed_question() is not None and (left := patience - time.monotonic()) > 0:
                self._asked_again.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._asked_again.wait(), left)
            else:
                break
        self._closer = None
        if not self._is_running:
            return
        if (changed := self._changed_question()) is not None:
            problem = (
                f"The call cannot go on: its question {changed!r:.200} has changed since it was asked, so the answer "
                "was not used. The tool was updated meanwhile, or its question differs from run to run."
            )
            logger.warning("%s Take what a question shows from ctx.once.", problem)
            self._end_round(problem)
        elif self._inputs.pending:
            self._end_round(None)

    def _changed_question(self) -> str | None:
        """An earlier question that the body has not asked again, while it asks a new one of the same name."""
        new_names = {name_in(id) for id in self._inputs.pending}
        return next((text for id, text in self._not_asked_again.items() if name_in(id) in new_names), None)

    def _let_go(self) -> Call | None:
        """The call, the first time that this is called. Whatever still waits for an answer is cancelled."""
        call, self._call = self._call, None
        for request in list(self._inputs.pending.values()):
            request.answer.cancel()
        return call

    # Effects

    def check_storable(self, kind: object, what: str) -> None:
        if not self._is_sealed and snapshots.declares_secret(kind):
            raise ToolError(needs_keys(what))

    def has_effect(self, key: str) -> bool:
        return bool(self._attempts.get(key))

    async def once(self, key: str, fn: Callable[[], Any], run: Callable[[], Awaitable[Any]]) -> Any:
        """The round in which an effect runs reads its entry too, so that no round sees anything that another cannot."""
        if not isinstance(key, str | int):
            raise TypeError(f"The key of once must be a string, not {key!r:.100}")
        returns = _return_type(fn)
        if earlier := self._attempts.get(key):
            return await _outcome_in(earlier.pop(), returns)
        self.check_storable(returns, f"The result of once({key!r})")
        effect, inside = asyncio.get_running_loop().create_future(), running_effect.set(key)
        self._under_way.add(effect)
        try:
            await self._before_effect()
            if not self._is_running:  # its entry could not be kept
                raise asyncio.CancelledError
            entry, raised = await self._attempt(key, returns, run)
            try:
                await self._keep(entry)
            except asyncio.CancelledError:  # it is kept all the same, so another attempt must find it
                self._attempts[key].append(entry)
                raise
            except MCPError as error:
                entry = self._failure(key, EffectResultError(f"The result of once({key!r}) cannot be stored. {error}"))
                raised = None
                await self._keep(entry, at_any_size=True)
        finally:
            running_effect.reset(inside)
            self._under_way.remove(effect)
            effect.set_result(None)
        return await _outcome_in(entry, returns, raised)

    async def _adopt(self, key: str, result: asyncio.Future[Any]) -> None:
        """Keep an effect that middleware began before the call had this channel."""
        entry, _ = await self._attempt(key, Any, lambda: asyncio.shield(result))
        await self._keep(entry, at_any_size=True)

    async def _attempt(
        self, key: str, returns: Any, run: Callable[[], Awaitable[Any]]
    ) -> tuple[JSONObject, Exception | None]:
        began = time.monotonic()
        try:
            return {"key": key, **self._result(key, returns, await run())}, None
        except Exception as error:
            return self._failure(key, error), error
        except asyncio.CancelledError:
            if self._is_running:  # the body gave the effect up, as on a timeout, and goes on without it
                await self._keep({"key": key, "cancelled_after": time.monotonic() - began}, at_any_size=True)
            raise

    def _result(self, key: str, returns: Any, value: object) -> JSONObject:
        """JSON of the declared type where that is exact, since it still fits when a deploy moves or extends a class."""
        with suppress(ValueError, TypeError, RecursionError, PydanticUserError):
            if not snapshots.holds_secret(value):
                adapter = _adapter_for(returns)
                for exclude_unset in (False, True):
                    text = adapter.dump_json(value, by_alias=True, exclude_unset=exclude_unset, warnings=False)
                    if snapshots.is_same(value, adapter.validate_json(text)):
                        return {"result": text.decode()}
            elif not self._is_sealed:
                raise ToolError(needs_keys(f"The result of once({key!r})"))
        try:
            stored = snapshots.snapshot(value, is_secret=None if self._is_sealed else snapshots.is_declared_secret)
            if snapshots.is_same(value, snapshots.restore(stored)):
                return {"value": stored}
            cause = "a copy of it is not equal to it"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise EffectResultError(
            f"The result of once({key!r}), of the type {type(value).__name__}, cannot be stored: {cause}. "
            "Return data, such as a dict, a dataclass or a pydantic model."
        )

    def _failure(self, key: str, error: Exception) -> JSONObject:
        try:
            stored = snapshots.snapshot(error, is_secret=None if self._is_sealed else snapshots.looks_secret)
        except (ValueError, RecursionError):
            logger.exception("The exception of once(%r) cannot be stored", key)
            stored = snapshots.snapshot(EffectResultError(f"The exception of once({key!r}) cannot be stored"))
        return {"key": key, "error": stored}


def needs_keys(what: str) -> str:
    return f"{what} holds a secret, which is stored only when it can be sealed: set Server(secret_keys=...)"


def name_in(id: str) -> str:
    """The `key` of a question, or else the name of its method."""
    return id.rpartition("-")[0]


def text_of(id: str, params: JSONObject) -> str:
    """What an error calls a question."""
    return str(params.get("message", name_in(id)))[:200]


async def _outcome_in(entry: JSONObject, returns: Any, raised: BaseException | None = None) -> Any:
    """Return or raise what an entry has. `raised` is the exception that it was made from, in this round."""
    key = entry["key"]
    if "cancelled_after" in entry:
        await asyncio.sleep(entry["cancelled_after"] + SLOW_BRANCH_SECONDS)  # whatever cancelled it does so again
        raise TimeoutError(f"once({key!r}) was cancelled in an earlier round")
    if "failure" in entry:
        raise snapshots.restore_format_1(entry["failure"])
    if "error" in entry:
        raise _with_tracebacks(snapshots.restore(entry["error"]), raised)
    try:
        if "value" in entry:
            return snapshots.restore(entry["value"])
        return _adapter_for(returns).validate_json(entry["result"])
    except SnapshotError as error:
        raise EffectResultError(f"The stored result of once({key!r}) cannot be read: {error}") from None
    except (ValueError, PydanticUserError):
        raise EffectResultError(
            f"The stored result of once({key!r}) does not fit the type that its function now declares"
        ) from None


def _with_tracebacks(copy: BaseException, original: BaseException | None) -> BaseException:
    """The server's log then shows where an effect failed."""
    link: BaseException | None = copy
    while link is not None and original is not None:
        link.with_traceback(original.__traceback__)
        link, original = link.__cause__ or link.__context__, original.__cause__ or original.__context__
    return copy


def _return_type(fn: Callable[[], Any]) -> Any:
    """A class needs no resolving, which is slow."""
    with suppress(NameError):  # from Python 3.14, reading the annotations evaluates them
        if inspect.isfunction(fn) and isinstance(declared := fn.__annotations__.get("return"), type):
            return declared
    return annotations_of(fn).get("return", Any)


def _adapter_for(returns: Any) -> TypeAdapter[Any]:
    if returns is Any:
        return _ANY
    return _adapter_of_class(returns) if isinstance(returns, type) else TypeAdapter(returns)


@lru_cache(256)
def _adapter_of_class(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
