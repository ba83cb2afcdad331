"""The life of one MCP server's token: use it, renew it, and replace it when the server asks for more.

Concurrent requests share one renewal and one login, and the outcome of each. A renewal outlives the request that
began it, since the old refresh token may already be spent. Requests that have a token never wait for a login.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from duplex_mcp.client.oauth.addresses import secure_url
from duplex_mcp.client.oauth.challenge import Challenge
from duplex_mcp.client.oauth.discovery import Discovery, discover
from duplex_mcp.client.oauth.errors import OAuthError
from duplex_mcp.client.oauth.records import Grant
from duplex_mcp.client.oauth.storage import TokenStorage
from duplex_mcp.client.oauth.web import Web

EARLY_RENEWAL_PAUSE = 10.0
"""Seconds between attempts to renew a token ahead of time, after one has failed."""


class Flow(Protocol):
    """A way to get tokens."""

    async def obtain(self, web: Web, found: Discovery, scopes: list[str], previous: Grant | None) -> Grant: ...

    async def renew(self, web: Web, grant: Grant) -> Grant | None:
        """None if only `obtain` can help."""
        ...


class Keeper:
    def __init__(
        self, flow: Flow, web: Web, storage: TokenStorage, key: str, *, issuer: str | None, scopes: Sequence[str]
    ) -> None:
        self._flow = flow
        self._web = web
        self._storage = storage
        self._key = key
        self._issuer = issuer
        self._scopes = scopes
        self._grant: Grant | None = None
        self._is_loaded = False
        self._renewal: asyncio.Task[bool] | None = None
        self._renew_after = 0.0
        self._answering = asyncio.Lock()
        self._failure: OAuthError | None = None
        self._asked_for: set[frozenset[str]] = set()
        self._retries_owed = -1
        """Counts down the retries of a token renewed on a 401. Until it is negative, that token has never worked."""

    async def authorization(self) -> str | None:
        if not self._is_loaded:
            await self._reload()
        if self._grant and self._grant.is_due and time.monotonic() >= self._renew_after:
            renewed = False
            with suppress(OAuthError):  # The token may still work. If not, the 401 brings the error out.
                renewed = await self._renew(self._grant)
            if not renewed:
                self._renew_after = time.monotonic() + EARLY_RENEWAL_PAUSE
        self._retries_owed -= 1
        return self._header()

    async def challenged(self, status: int, challenge: Challenge, sent: str | None) -> bool:
        if status == 403 and challenge.error != "insufficient_scope":
            return False
        secure_url(str(self._web.server), "A server that takes OAuth tokens")
        earlier_failure = self._failure
        async with self._answering:
            await self._reload()
            has_scopes = self._grant and (status == 401 or set(challenge.scopes) <= set(self._grant.scopes))
            if has_scopes and self._header() != sent:
                self._retries_owed += 1
                return True
            if self._failure and self._failure is not earlier_failure:
                raise self._failure
            try:
                return await self._replace_token(status, challenge)
            except OAuthError as error:
                self._failure = error
                raise

    async def forget(self) -> None:
        async with self._storage.lock():
            await self._storage.save(self._key, None)
            self._grant = None
            self._asked_for.clear()

    async def _replace_token(self, status: int, challenge: Challenge) -> bool:
        previous = self._grant
        # Asked anew each time: the server may have moved to another authorization server.
        found = await discover(
            self._web,
            challenge.resource_metadata,
            required=self._issuer,
            preferred=previous.issuer if previous else None,
        )
        kept: list[str] = []
        if previous and (previous.issuer, previous.resource) == (found.server.issuer, found.resource):
            if status == 401 and self._retries_owed < 0 and await self._renew(previous):
                self._retries_owed = 1
                return True
            kept = previous.scopes
        offered = challenge.scopes or ([] if self._scopes else found.scopes)
        scopes: list[str] = list(dict.fromkeys([*kept, *self._scopes, *offered]))
        if status == 403 and frozenset(scopes) in self._asked_for:
            return False
        grant = await self._flow.obtain(self._web, found, scopes, previous)
        self._asked_for.add(frozenset(scopes))
        async with self._storage.lock():
            await self._keep(grant)
        return True

    async def _renew(self, stale: Grant) -> bool:
        if not self._renewal or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew_under_lock(stale))
            self._renewal.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._renewal)

    async def _renew_under_lock(self, stale: Grant) -> bool:
        async with self._storage.lock():
            await self._reload()
            grant = self._grant
            if not grant or (grant.access_token != stale.access_token and not grant.is_due):
                return grant is not None
            renewed = await self._flow.renew(self._web, grant)
            if renewed or grant.refresh_token:
                await self._keep(renewed or grant.model_copy(update={"refresh_token": None}))
            return renewed is not None

    async def _reload(self) -> None:
        """Take up what another client of the storage did, unless the grant here is newer."""
        before = self._grant
        stored = await Grant.load(self._storage, self._key)
        if stored and self._issuer not in (None, stored.issuer):
            stored = None
        if self._grant is before and not (stored and before and stored.issued_at < before.issued_at):
            self._grant = stored
        self._is_loaded = True

    async def _keep(self, grant: Grant) -> None:
        self._retries_owed = -1
        self._renew_after = 0.0
        try:
            await grant.save(self._storage, self._key)
        finally:
            self._grant = grant

    def _header(self) -> str | None:
        return f"Bearer {self._grant.access_token}" if self._grant else None
