"""HTTP+SSE, the transport of 2024-11-05: one stream to listen on, and a path to post to. A session is its stream."""

import asyncio
import math
import time
from contextlib import suppress
from urllib.parse import parse_qs, quote

from duplex_mcp.backends.base import SESSION_STREAM, Event, Kind, SessionRecord, WorkerMessage
from duplex_mcp.litestar.access_log import ACCESS_ENTRY, note_message
from duplex_mcp.litestar.auth import Credentials
from duplex_mcp.litestar.exchange import HTTPError, HTTPExchange
from duplex_mcp.litestar.streamable import ending_with_login, ending_with_token, pump, require_stream, session_not_found
from duplex_mcp.protocol import sse
from duplex_mcp.protocol.errors import MCPError
from duplex_mcp.protocol.jsonrpc import Request, Response, encode_request
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.call import shutting_down
from duplex_mcp.server.runtime.messenger import worker_named_in
from duplex_mcp.server.runtime.parsing import read_incoming
from duplex_mcp.server.runtime.worker import Worker
from duplex_mcp_types.method_names import PING

SESSION_PARAMETER = "sessionId"
TOKEN_PING = "-token-"  # in the id of a ping that is sent to see the client's present token
PING_AHEAD_SECONDS = 20.0
EXTENSION_SECONDS = 60.0  # the stream's worker never sees the newer token, so it pings again after this long


async def listen(http: HTTPExchange, worker: Worker, caller: Caller, *, sse_path: str, message_path: str) -> None:
    require_stream(http)
    if worker.calls.draining:
        raise shutting_down()
    peer = SessionRecord(owner=caller.owner, resumable=False)
    worker.calls.check_rate(caller.key())
    await worker.services.storage.save_session(peer, caller)
    http.charge = worker.new_charge(caller.key(peer.id))
    reader = None
    extending = http.credentials and worker.spawner.spawn(_follow_token(http.credentials, worker, peer.id))
    try:
        reader = await worker.backend.attach(peer.id, SESSION_STREAM, None, http.wake)
        if reader is None:
            raise shutting_down()
        # A path, not a URL: behind a proxy we know neither the scheme nor the host.
        prefix = http.scope.get("root_path", "").rstrip("/") + http.scope["path"].removesuffix(sse_path)
        await http.start_stream(sse.endpoint_frame(f"{quote(prefix + message_path)}?{SESSION_PARAMETER}={peer.id}"))
        with ending_with_token(http), ending_with_login(http, worker.services.revocations):
            await pump(http, worker.updates.reader_for(reader, peer, caller))
    finally:
        if extending:
            extending.cancel()
        if reader:
            await reader.close()
        with suppress(MCPError):  # the session then expires by itself
            await worker.close_session(peer.id)


async def _follow_token(credentials: Credentials, worker: Worker, session: str) -> None:
    """Keep the stream past its token's expiry for a client that refreshes, as it cannot open this session again.

    The answer to a ping comes in a POST, with the token that the client holds by then.
    """
    messenger = worker.services.messenger

    def on_token(message: WorkerMessage) -> None:
        if message["rights"] == credentials.rights:
            credentials.extend(message["until"])
            extended.set()

    extended = asyncio.Event()
    messenger.on(f"token:{session}", on_token)
    try:
        while (end := credentials.expires_at) < math.inf:
            left = end - time.time()
            await asyncio.sleep(left - min(left / 4, PING_AHEAD_SECONDS))
            ping = encode_request(f"{messenger.worker_id}{TOKEN_PING}{end}", PING, {})
            with suppress(MCPError):  # the stream then ends with its token
                await worker.backend.append(session, SESSION_STREAM, Event(Kind.REQUEST, ping))
            while credentials.expires_at == end:
                extended.clear()
                await extended.wait()
    finally:
        messenger.off(f"token:{session}")


async def _report_token(credentials: Credentials, worker: Worker, session: str, ping_id: str) -> None:
    until = min(credentials.expires_at, time.time() + EXTENSION_SECONDS)
    message = {"type": f"token:{session}", "rights": credentials.rights, "until": until}
    if holder := worker_named_in(ping_id):
        await worker.services.messenger.send(holder, message)


async def post(http: HTTPExchange, worker: Worker, caller: Caller) -> None:
    session = parse_qs(http.scope["query_string"].decode("latin-1")).get(SESSION_PARAMETER)
    if not session:
        raise HTTPError(400, f"The {SESSION_PARAMETER} parameter is missing: post to the path in the endpoint event")
    charge = worker.new_charge(caller.key())
    body = await http.read_body(charge)
    peer = await worker.backend.get_session(session[0], touch=True)
    if peer is None or peer.owner != caller.owner or peer.resumable:
        raise session_not_found(worker, "open a new stream")
    charge.assign_to(caller.key(peer.id))
    incoming = read_incoming(body, worker.limits)
    if ACCESS_ENTRY in http.scope:
        note_message(http.scope, incoming)
    try:
        if http.credentials and isinstance(incoming, Response) and TOKEN_PING in str(incoming.id):
            await _report_token(http.credentials, worker, peer.id, str(incoming.id))
        await worker.dispatcher.submit_on_session_stream(incoming, peer, caller, charge)
    except MCPError as error:
        raise HTTPError.of(error, incoming.id if isinstance(incoming, Request) else None) from None
    await http.respond(202)
