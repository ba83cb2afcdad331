"""Passing a stateless request to the worker that holds its call, and that worker's messages back."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from duplex_mcp.backends.base import Event, Kind, Mail
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import Request, encode_response
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.exchange import Exchange, Outcome, Reply
from duplex_mcp.server.worker_id import worker_named_in

if TYPE_CHECKING:
    from duplex_mcp.server.worker import Worker

PULSE = 1.0  # seconds between checks that the other worker lives


class Relays:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._numbers = count(1)
        self.outgoing: dict[str, asyncio.Queue[Mail | None]] = {}
        self._incoming: dict[str, asyncio.Task[Exchange | None]] = {}
        worker.mailbox |= {"relay": self._on_request, "relay-reply": self._on_reply, "relay-abandon": self._on_abandon}

    async def forward(self, request: Exchange, holder: str, *, if_lost: Outcome) -> bool:
        """Have `holder` serve the request. False if it is gone. Should it go later, `if_lost` is the outcome."""
        if not await self._worker.backend.is_alive(holder):
            return False
        relay = f"{self._worker.id}-{next(self._numbers)}"
        replies = self.outgoing[relay] = asyncio.Queue()
        request.on_abandon = lambda _: replies.put_nowait(None)
        self._worker.spawn(self._follow(relay, request, holder, if_lost))
        return True

    async def _follow(self, relay: str, request: Exchange, holder: str, if_lost: Outcome) -> None:
        backend, replies = self._worker.backend, self.outgoing[relay]
        message = {"id": request.id, "method": request.method, "params": request.params}
        try:
            await backend.send(holder, {"type": "relay", "relay": relay, "owner": request.caller.owner, **message})
            while mail := await self._next(replies, holder):
                if "kind" not in mail:
                    await request.reply.finish(mail["response"] and mail["response"].encode(), mail["code"])
                    return
                await request.reply.send(Event(Kind(mail["kind"]), mail["data"].encode()))
            await backend.send(holder, {"type": "relay-abandon", "relay": relay})
            await request.respond(None)
        except _HolderLostError:
            await request.respond(if_lost)
        except MCPError as error:
            await request.respond(error)
        finally:
            del self.outgoing[relay]
            self._worker.calls.changed.set()

    async def _next(self, replies: asyncio.Queue[Mail | None], holder: str) -> Mail | None:
        alive = True
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PULSE):
                    return await replies.get()
            if not alive:  # only after one more wait: a worker that leaves may have replied first
                raise _HolderLostError
            alive = await self._worker.backend.is_alive(holder)

    def _on_reply(self, mail: Mail) -> None:
        if replies := self.outgoing.get(mail["relay"]):
            replies.put_nowait(mail)

    def _on_request(self, mail: Mail) -> None:
        self._incoming[mail["relay"]] = self._worker.spawn(self._serve(mail))

    async def _serve(self, mail: Mail) -> Exchange | None:
        reply = _MailReply(self._worker, mail["relay"], self._incoming)
        request = Request(mail["id"], mail["method"], mail["params"])
        try:
            return await self._worker.dispatcher.submit_stateless(request, Caller(owner=mail["owner"]), reply)
        except MCPError as error:
            await reply.finish(encode_response(request.id, error), error.code)
            return None

    def _on_abandon(self, mail: Mail) -> None:
        async def abandon(submission: asyncio.Task[Exchange | None]) -> None:
            if request := await submission:
                request.abandon()

        if submission := self._incoming.get(mail["relay"]):
            self._worker.spawn(abandon(submission))


class _HolderLostError(Exception):
    pass


class _MailReply(Reply):
    def __init__(self, worker: Worker, relay: str, incoming: dict[str, asyncio.Task[Exchange | None]]) -> None:
        self._worker = worker
        self._relay = relay
        self._incoming = incoming
        self._in_order = asyncio.Lock()

    async def send(self, event: Event) -> None:
        await self._mail({"kind": event.kind, "data": event.data.decode()})

    async def finish(self, response: bytes | None, error_code: int | None = None) -> None:
        self._incoming.pop(self._relay, None)
        await self._worker.persist(lambda: self._mail({"response": response and response.decode(), "code": error_code}))

    async def _mail(self, body: Mail) -> None:
        async with self._in_order:
            origin = worker_named_in(self._relay)
            await self._worker.backend.send(origin, {"type": "relay-reply", "relay": self._relay, **body})
