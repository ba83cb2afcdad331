"""One run of a server in one process, from its start to its orderly end."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import cast

from duplex_mcp.backends import Backend, MemoryBackend
from duplex_mcp.backends.base import WorkerMessage, retry_while_unavailable
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import CALL_LOST, MCPError
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.channels.session import PendingRequests
from duplex_mcp.server.channels.suspended import Suspensions
from duplex_mcp.server.features.base import KINDS, LIST_CHANGED, FeatureKind, Provider
from duplex_mcp.server.features.catalog import Catalog, providers_in
from duplex_mcp.server.features.include import ServerSettings, Source
from duplex_mcp.server.notifier import Notifier
from duplex_mcp.server.runtime.access import AccessChecker
from duplex_mcp.server.runtime.admission import RequestCharge, Storage, Usage
from duplex_mcp.server.runtime.call import CLEAN_UP_SECONDS, Calls, current_call
from duplex_mcp.server.runtime.dispatch import Dispatcher, Router
from duplex_mcp.server.runtime.handlers import Handlers
from duplex_mcp.server.runtime.messenger import Messenger
from duplex_mcp.server.runtime.relay import IncomingRelays, OutgoingRelays
from duplex_mcp.server.runtime.revocations import Logins, Revocations
from duplex_mcp.server.runtime.sealing import Keyring
from duplex_mcp.server.runtime.services import Lifespans, Services, current_services
from duplex_mcp.server.runtime.sessions import SessionCalls, SessionHooks
from duplex_mcp.server.runtime.subscriptions import Listeners, UpdateFilter
from duplex_mcp.server.runtime.threads import Spawner, Threads
from duplex_mcp.server.runtime.tracing import Tracing
from duplex_mcp.server.store import discard_store
from duplex_mcp_types.method_names import NOTIFICATIONS_PROGRESS


class ServerState:
    """A server's catalog, and the settings that count only when it is the one being served."""

    def __init__(
        self,
        settings: ServerSettings,
        *,
        info: JSONObject,
        instructions: str | None,
        backend: Backend | str | None,
        limits: Limits,
        secret_keys: Sequence[bytes],
        client_request_timeout: float | None,
    ) -> None:
        self.info = info
        self.instructions = instructions
        self.limits = limits
        self.secret_keys = secret_keys
        self.client_request_timeout = client_request_timeout
        self.logins: Logins | None = None
        # These two are set while a worker runs.
        self.services: Services | None = None
        self.on_change: Callable[[FeatureKind | None], None] | None = None
        self.catalog = Catalog(settings, self)
        self.use_backend(backend)

    def use_backend(self, backend: Backend | str | None) -> None:
        if isinstance(backend, str):
            from duplex_mcp.backends.redis import RedisBackend

            backend = RedisBackend(backend)
        self.backend: Backend = backend or MemoryBackend()
        self.backend.bind(self.info["name"], self.limits)

    def announce(self, kind: FeatureKind | None) -> None:
        if on_change := self.on_change:
            on_change(kind)

    def running_services(self) -> Services:
        """Those of this server's worker, or of the server that includes it."""
        for catalog in self.catalog.with_includers():
            if services := catalog.owner.services:
                return services
        raise RuntimeError("The server is not running: serve it, or use `async with server.running():`")


logger = logging.getLogger("duplex_mcp")

_Lifespan = Callable[[], AbstractAsyncContextManager[object]]


class Startup:
    """Starts servers before what they include, and extensions last. The exit stack stops them in reverse."""

    def __init__(self, catalog: Catalog, services: Services, on_change: Callable[[FeatureKind], None]) -> None:
        self._catalog = catalog
        self._services = services
        self._lifespans = services.lifespans
        self._on_change = on_change
        self._deadline: asyncio.Timeout | None = None
        self._leaving: set[int] = set()

    async def start(self, stack: AsyncExitStack) -> None:
        """Enter every lifespan. A wrong definition, a failure or a clash of names stops the start."""
        self._catalog.build()
        for owner, lifespan in self._waiting():
            await self._lifespans.enter(owner, lifespan(), stack)
        self._catalog.check_names(self._has_started)
        self._catalog.report_on_rules()

    async def start_new(self, stack: AsyncExitStack) -> None:
        """Enter the lifespans that were added while the server runs. A source that fails is logged and taken out."""
        for owner, lifespan in self._waiting():
            mounts = [mount for catalog in self._catalog.tree for mount in catalog.wraps]
            mounts = [mount for mount in mounts if any(each is owner for each in providers_in(mount))]
            try:
                async with asyncio.timeout(self._services.limits.lifespan_timeout) as self._deadline:
                    await self._lifespans.enter(owner, lifespan(), stack)
                self._catalog.check_names(self._has_started)
            except Exception:
                logger.exception("%s did not start", mounts[0].label.capitalize() if mounts else repr(owner))
                self._lifespans.mark_failed(owner)
                for mount in mounts:
                    cast(Catalog, mount.server).unmount(mount)
            else:
                for kind in KINDS:
                    if any(kind in mount.source.kinds and not mount.source.is_server for mount in mounts):
                        self._on_change(kind)
            finally:
                self._deadline = None

    def stop_removed(self) -> None:
        """End the lifespans of what was taken out, once the calls that may still be using it have finished."""
        calls = self._services.calls
        removed = [each for each in self._removed() if id(each) not in self._leaving]
        running = set(calls.foreground)

        async def stop() -> None:
            try:
                await calls.wait_until(lambda: running.isdisjoint(calls.foreground), None)
                for owner in reversed(removed):
                    if any(owner is each for each in self._removed()):  # it may have been included again
                        try:
                            await self._lifespans.leave(owner)
                        except Exception:
                            logger.exception("The lifespan of %r failed as it ended", owner)
            finally:
                self._leaving.difference_update(map(id, removed))

        if removed:
            self._leaving.update(map(id, removed))
            self._services.spawner.spawn(stop())

    def _removed(self) -> list[object]:
        present = {id(owner) for owner, _ in self._all()}
        return [owner for owner in self._lifespans.owners() if id(owner) not in present]

    def interrupt(self) -> None:
        """Give up on a lifespan that is still starting, since the worker stops."""
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    def _has_started(self, source: Source) -> bool:
        return all(self._lifespans.has_started(provider) for provider in source.wraps)

    def _waiting(self) -> Iterator[tuple[object, _Lifespan]]:
        """The lifespans that have not been entered, in order. One may include more, so each change starts over."""
        lifespans, memo = self._lifespans, None
        while memo is not self._catalog.memo:
            memo = self._catalog.memo
            for owner, lifespan in self._all():
                if not lifespans.has_started(owner) and not lifespans.has_failed(owner):
                    yield owner, lifespan
                    if memo is not self._catalog.memo:
                        break

    def _all(self) -> Iterator[tuple[object, _Lifespan]]:
        for provider in _depth_first(self._catalog):
            yield provider, partial(provider.lifespan, self._on_change)
        for extension in self._catalog.running_extensions.values():
            yield extension, partial(extension.lifespan, self._services)


def _depth_first(provider: Provider) -> Iterator[Provider]:
    """A server starts before what it includes, and a wrapper after what it wraps."""
    if isinstance(provider, Catalog):
        yield provider
    for inner in provider.wraps:
        yield from _depth_first(inner)
    if not isinstance(provider, Source):
        yield provider


WIND_DOWN_POLL = 0.1


class Worker:
    """One run of a server. It builds the parts and wires them together, and only transports know it."""

    def __init__(self, state: ServerState) -> None:
        backend, limits, catalog = state.backend, state.limits, state.catalog
        messenger, spawner = Messenger(backend), Spawner()
        self.backend, self.limits, self.spawner, self.calls = backend, limits, spawner, Calls(limits)
        # An included server's keys must not be dropped, or what its extensions store would be in clear.
        keyring = Keyring(next((keys for each in catalog.tree if (keys := each.owner.secret_keys)), ()), backend)
        self.services = services = Services(
            limits=limits,
            client_request_timeout=state.client_request_timeout,
            backend=backend,
            messenger=messenger,
            spawner=spawner,
            threads=Threads(limits),
            calls=self.calls,
            storage=Storage(backend, messenger),
            pending=PendingRequests(messenger, keyring, backend),
            keyring=keyring,
            revocations=Revocations(lambda: state.logins, messenger, spawner, self.calls),
            lifespans=Lifespans(self._begin_stopping),
            tracing=Tracing(catalog.has_function_named),
            extensions=lambda: [each for server in catalog.tree for each in server.settings.extensions.values()],
            start_call=lambda exchange, open_channel: self.dispatcher.start_call(exchange, open_channel),
            running_extensions=lambda: catalog.running_extensions,
            providers=lambda: [provider for _, provider in catalog.providers()],
            request_own=lambda ctx, method, params: self.dispatcher.request_own(ctx, method, params),
            choose_channel=lambda call, replays, is_sure: self.dispatcher.choose_channel(call, replays, is_sure),
            check_access=lambda exchange, access: checker.check(exchange, access),
            check_request=lambda request, peer, caller: checker.check_request(request, peer, caller),
        )
        checker: AccessChecker = AccessChecker(catalog, services)
        self.new_charge = partial(RequestCharge, backend.budget, Usage(limits.caller_share))
        """Given its caller's key, opens the charge of a request."""
        self.updates = UpdateFilter(catalog, checker)
        self._sessions = SessionCalls(services)
        self._hooks = SessionHooks(catalog, services)
        self._listeners = Listeners(messenger, limits)
        self._suspensions = Suspensions(messenger, services.keyring, spawner, limits, backend.budget)
        self._relays = OutgoingRelays(messenger, spawner, limits, self.calls.changed.set)
        handlers = Handlers(
            state.info, state.instructions, catalog, services, self._hooks, self._listeners, self.updates
        )
        self.dispatcher: Dispatcher = Dispatcher(
            state.info, catalog, Router(catalog, handlers), services, self._sessions, self._suspensions, self._relays
        )
        IncomingRelays(messenger, spawner, limits, self.dispatcher.submit_stateless, self.new_charge)
        messenger.on("progress", self._on_progress)
        messenger.on("closed", self._on_closed)
        messenger.on("change", lambda message: self._note_change(message["method"]))
        self._catalog = catalog
        self._startup = Startup(catalog, services, self.announce)
        self._notifier = Notifier(lambda: [state])
        self._unannounced: set[str | None] = set()
        self.started = False
        self._stopping = False
        self._wake = asyncio.Event()
        self._ready = spawner.loop.create_future()
        # One task enters and leaves the lifespans, whoever starts and stops us: cancel scopes insist on that.
        self.life = spawner.loop.create_task(self._live())

    # Starting and stopping

    async def _live(self) -> None:
        messenger = self.services.messenger
        current_services.set(self.services)
        try:
            await self.backend.start(messenger.worker_id, messenger.receive)
            async with AsyncExitStack() as stack:
                await self._startup.start(stack)
                self.started = True
                self._ready.set_result(None)
                self.spawner.spawn(self._sessions.keep_busy_sessions())
                self.spawner.spawn(self.services.revocations.keep_checking())
                try:
                    while not self._stopping:
                        await self._wake.wait()
                        self._wake.clear()
                        if not self._stopping:
                            await self._startup.start_new(stack)
                            self._startup.stop_removed()
                finally:
                    await self.drain(0)
                    await self._hooks.close()
                    await self.spawner.cancel_all()
        finally:
            self._suspensions.close()
            self.services.tracing.close(sessions_live_on=self.backend.shared)
            self.services.threads.close()
            await self.backend.stop()

    async def wait_until_started(self) -> None:
        if not self.started:
            await asyncio.wait([self._ready, self.life], return_when=asyncio.FIRST_COMPLETED)
            if not self.started:
                self.life.result()

    def _begin_stopping(self) -> None:
        self._stopping = True
        self._wake.set()
        self._startup.interrupt()

    async def stop(self) -> None:
        self._begin_stopping()
        if self.started:
            await asyncio.shield(self.life)
        else:
            self.life.cancel()
            await asyncio.wait([self.life])

    async def drain(self, grace: float) -> None:
        """Refuse new work, give running calls `grace` seconds, and end those that are left with an error."""
        calls, relays = self.calls, self._relays
        calls.draining = True
        here = current_call.get()  # a tool may be the one that shuts the server down
        await asyncio.gather(
            calls.wait_until(lambda: calls.foreground <= {here} and not relays.open, grace),
            self._wait_for_calls_elsewhere(grace),
        )
        relays.close()
        self._listeners.close()
        await asyncio.sleep(0)
        for call in calls:
            if call is not here:
                call.cancel(shut_down())
        if not await calls.wait_until(lambda: len(calls) <= (here in calls) and not relays.open, CLEAN_UP_SECONDS):
            logger.warning("Some calls did not stop within %g s of being cancelled", CLEAN_UP_SECONDS)
            for call in calls.foreground - {here}:  # or their open requests would keep the host from exiting
                self.spawner.spawn(call.give_up())

    async def _wait_for_calls_elsewhere(self, grace: float) -> None:
        """A session that ends with this worker may have calls on others, whose results need its stream here."""
        with suppress(MCPError):
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    while await retry_while_unavailable(self.backend.wind_down, self.limits):
                        await asyncio.sleep(WIND_DOWN_POLL)
            await self.backend.wind_down(give_up=True)

    # While it runs

    async def close_session(self, session: str) -> bool:
        closed = await self.backend.delete_session(session)  # its message ends the calls, here and elsewhere
        if closed:
            self._hooks.ended(session)  # that message may come too late, if this worker is stopping
        return closed

    def announce(self, kind: FeatureKind | None) -> None:
        """Act on a change to the server, from any thread. Clients are told once of changes that are made together."""
        method = kind and LIST_CHANGED[kind]
        self._note_change(method)
        if not self.started or method in self._unannounced:
            return

        async def tell() -> None:
            self._unannounced.discard(method)
            if method:
                await retry_while_unavailable(partial(self._notifier.broadcast, method), self.limits)
            else:
                self._wake.set()  # there may be a new lifespan

        self._unannounced.add(method)
        with suppress(RuntimeError):  # its loop closed a moment ago
            self.spawner.loop.call_soon_threadsafe(lambda: self.spawner.spawn(tell()))

    def _note_change(self, method: str | None) -> None:
        for catalog in self._catalog.tree if method == LIST_CHANGED["tool"] else ():
            catalog.kept_tools.changed_at = time.monotonic()

    def _on_closed(self, message: WorkerMessage) -> None:
        if not self._stopping:
            self.spawner.spawn(discard_store(self.backend, message["session"]))

    def _on_progress(self, message: WorkerMessage) -> None:
        call = self.calls.by_progress_key.get(message["key"])
        if call and message.get("owner") in (None, call.exchange.caller.owner):
            self.spawner.spawn(call.channel.notify(NOTIFICATIONS_PROGRESS, message["params"]))


def shut_down() -> MCPError:
    return MCPError(CALL_LOST, "The server shut down before the call finished")


class Runner:
    """Shares one worker between a server's transports."""

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self._worker: Worker | None = None
        self._users = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Worker]:
        """Run the worker, which everyone inside this block shares. The last to leave stops it."""
        if self._worker and self._worker.spawner.loop is not asyncio.get_running_loop():
            raise RuntimeError(f"Server {self.state.info['name']!r} is already running on another event loop")
        while self._worker and not self._users:
            await asyncio.wait([self._worker.life])
        if self._worker is None:
            self._worker = Worker(self.state)
            self.state.services, self.state.on_change = self._worker.services, self._worker.announce
            self._worker.life.add_done_callback(self._forget_worker)
        worker = self._worker
        self._users += 1
        try:
            await worker.wait_until_started()
            yield worker
        finally:
            self._users -= 1
            if not self._users:
                await worker.stop()

    def _forget_worker(self, _: object) -> None:
        self._worker = self.state.services = self.state.on_change = None
