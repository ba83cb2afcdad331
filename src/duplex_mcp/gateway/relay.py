"""Keeping each owner's connections in one worker, and reaching them from the others."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeAlias

from duplex_mcp.backends.base import WorkerMessage
from duplex_mcp.gateway.downstream import Recipient
from duplex_mcp.gateway.options import UpstreamError, digest, logger
from duplex_mcp.gateway.pool import REPLACED, state_lost
from duplex_mcp.protocol.errors import CALL_LOST, INTERNAL_ERROR, MCPError, error_from_wire
from duplex_mcp.protocol.json_limits import size_in_memory
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.runtime.messenger import worker_named_in
from duplex_mcp.server.runtime.relay import LIVENESS_INTERVAL
from duplex_mcp.server.runtime.services import Services

HOLDER_TTL = 30 * 86_400.0
RENEW_AFTER = 3600.0
MAX_RENEWALS = 10_000

Serve: TypeAlias = Callable[[JSONObject, Recipient], Awaitable[Any]]


class Holders:
    """The record, in the backend, of which worker holds each owner's connections to one upstream.

    A record outlives its worker. That is how the next one knows that the owner's state is gone. So does a
    record under one of `earlier_ids`, which the upstream had before its entry was changed.
    """

    def __init__(self, upstream_id: str, services: Services, earlier_ids: Sequence[str] = ()) -> None:
        self._upstream_id = upstream_id
        self._earlier_ids = [each for each in earlier_ids if each != upstream_id]
        self._backend = services.backend
        self._messenger = services.messenger
        self._renewed = OrderedDict[str, float]()

    def _key(self, owner: str, upstream_id: str | None = None) -> str:
        return f"gateway-holder:1:{digest(f'{upstream_id or self._upstream_id} {owner}')}"

    async def find(self, owner: str, on_takeover: Callable[[], None], *, claims: bool, is_call: bool) -> str | None:
        """The other worker that holds the owner's connections. With None, this one serves the request.

        A request that `claims` makes this worker the holder if none is alive. After a loss, the next call is told.
        """
        backend, key, me = self._backend, self._key(owner), self._messenger.worker_id
        while True:
            stored = await backend.get(key)
            holder, _, is_lost = (stored or b"").decode().partition(" ")
            earlier: list[str] = []
            if holder and holder != me and await self._messenger.is_alive(holder):
                if not (is_lost and is_call):
                    return holder
            elif not claims or (holder == me and not (is_lost and is_call) and not self._is_due(key)):
                return None
            elif holder != me:
                keys = (self._key(owner, each) for each in self._earlier_ids)
                earlier = [each for each in keys if await backend.get(each)]
                holder, is_lost = me, "lost" if holder or earlier else ""
                if is_lost:
                    on_takeover()
            record = f"{holder} lost" if is_lost and not is_call else holder
            write = partial(backend.replace, key, stored) if stored else partial(backend.add, key)
            if await write(record.encode(), ttl=HOLDER_TTL):
                for each in earlier:
                    await backend.delete(each)
                if is_lost and is_call:
                    raise state_lost(REPLACED if earlier else "the gateway's process that held it has stopped")
                return None

    def _is_due(self, key: str) -> bool:
        """Whether the record should be written again, so that it does not expire while it is in use."""
        if time.monotonic() - self._renewed.get(key, -RENEW_AFTER - 1) < RENEW_AFTER:
            return False
        self._renewed.pop(key, None)
        self._renewed[key] = time.monotonic()
        if len(self._renewed) > MAX_RENEWALS:
            self._renewed.popitem(last=False)
        return True

    async def forget(self, owner: str) -> None:
        with suppress(MCPError):
            await self._backend.delete(self._key(owner))


class Relay:
    """Requests between workers. The one that serves a request can send requests back, to reach its client."""

    def __init__(self, services: Services, serve: Serve) -> None:
        self._services = services
        self._messenger = messenger = services.messenger
        self._serve = serve
        self._numbers = count(1)
        self._waiting: dict[str, tuple[str, asyncio.Future[WorkerMessage], Recipient | None]] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._watch: asyncio.Task[None] | None = None
        messenger.on("gateway-request", self._on_request)
        messenger.on("gateway-reply", self._on_reply)
        messenger.on("gateway-cancel", self._on_cancel)
        messenger.on("rejoined", self._on_rejoined)

    async def request(self, worker: str, body: JSONObject, recipient: Recipient | None = None) -> Any:
        id = f"{self._messenger.worker_id}-{next(self._numbers)}"
        reply: asyncio.Future[WorkerMessage] = asyncio.get_running_loop().create_future()
        self._waiting[id] = worker, reply, recipient
        self._keep_watch()
        try:
            await self._messenger.send(worker, {"type": "gateway-request", "id": id, "body": body}, retry=True)
            message = await reply
        except asyncio.CancelledError:
            self._services.spawner.spawn(self._send(worker, {"type": "gateway-cancel", "id": id}))
            raise
        finally:
            del self._waiting[id]
        if "error" not in message:
            return message["result"]
        wire = message["error"]
        error = UpstreamError(**wire) if message["in_own_words"] else error_from_wire(wire)
        error.upstream = message["upstream"]
        raise error

    async def _send(self, worker: str | None, message: WorkerMessage) -> None:
        with suppress(MCPError):  # the other worker then finds this one gone, or hears that it has rejoined
            await self._messenger.send(worker, message, retry=True)

    def _on_request(self, message: WorkerMessage) -> None:
        id = message["id"]
        task = self._serving[id] = self._services.spawner.spawn(self._answer(id, message["body"]))
        task.add_done_callback(lambda _: self._serving.pop(id, None))
        self._keep_watch()

    async def _answer(self, id: str, body: JSONObject) -> None:
        sender = worker_named_in(id) or ""
        try:
            with self._services.backend.budget.hold(size_in_memory(body)):
                if "about" in body:
                    reply = {"result": await self._reach_client(body)}
                else:
                    reply = {"result": await self._serve(body, _RemoteRecipient(self, sender, id))}
        except MCPError as error:
            reply = _failure(error)
        except Exception:
            logger.exception("A request from another worker failed")
            reply = _failure(UpstreamError(INTERNAL_ERROR, "The gateway failed. Its log has the cause."))
        await self._send(sender, {"type": "gateway-reply", "id": id, **reply})

    async def _reach_client(self, body: JSONObject) -> JSONObject | None:
        if not (waiting := self._waiting.get(body["about"])) or not (recipient := waiting[2]):
            raise MCPError(CALL_LOST, "The call has ended")
        match body:
            case {"ask": [method, params, key, is_patient]}:
                return await recipient.ask(method, params, key, is_patient)
            case {"notify": [method, params]}:
                await recipient.notify(method, params)
            case _:
                await recipient.become_task()
        return None

    def _on_reply(self, message: WorkerMessage) -> None:
        if (waiting := self._waiting.get(message["id"])) and not waiting[1].done():
            waiting[1].set_result(message)

    def _on_cancel(self, message: WorkerMessage) -> None:
        if task := self._serving.get(message["id"]):
            task.cancel()

    def _on_rejoined(self, message: WorkerMessage) -> None:
        """A request or its reply may have been among the lost messages."""
        for worker in self._other_workers():
            if message["worker"] in (worker, self._messenger.worker_id):
                self._give_up(worker)

    def _other_workers(self) -> set[str]:
        return {each[0] for each in self._waiting.values()} | {worker_named_in(id) or "" for id in self._serving}

    def _keep_watch(self) -> None:
        async def watch() -> None:
            gone: set[str] = set()
            while self._waiting or self._serving:
                await asyncio.sleep(LIVENESS_INTERVAL)
                for worker in gone:  # only after one more wait: a worker that leaves may have replied first
                    self._give_up(worker)
                gone = set()
                with suppress(MCPError):
                    gone = {worker for worker in self._other_workers() if not await self._messenger.is_alive(worker)}

        if self._watch is None or self._watch.done():
            self._watch = self._services.spawner.spawn(watch())

    def _give_up(self, worker: str) -> None:
        problem = "The gateway lost touch with its process that holds the connection. The call may have run."
        for other, reply, _ in self._waiting.values():
            if other == worker and not reply.done():
                reply.set_result(_failure(UpstreamError(CALL_LOST, problem)))
        for id, task in self._serving.items():
            if worker_named_in(id) == worker:
                task.cancel()


def _failure(error: MCPError) -> WorkerMessage:
    return {"error": error.to_wire(), "upstream": error.upstream, "in_own_words": isinstance(error, UpstreamError)}


class _RemoteRecipient:
    """A client whose request another worker has taken."""

    def __init__(self, relay: Relay, worker: str, request_id: str) -> None:
        self._relay = relay
        self._worker = worker
        self._request_id = request_id

    def _request(self, **body: object) -> Awaitable[Any]:
        return self._relay.request(self._worker, {"about": self._request_id, **body})

    async def ask(self, method: str, params: JSONObject, key: str | None, is_patient: bool) -> JSONObject:
        answer: JSONObject = await self._request(ask=[method, params, key, is_patient])
        return answer

    async def notify(self, method: str, params: JSONObject) -> None:
        with suppress(MCPError):
            await self._request(notify=[method, params])

    async def become_task(self) -> None:
        await self._request()
