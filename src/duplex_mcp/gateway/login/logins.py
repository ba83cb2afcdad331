"""The logins at one upstream: beginning, confirming, using and ending them.

A browser that opens a link has no session with the gateway, so it may be anybody's. The tokens that it brings are
therefore put aside, and it is shown a code. They become a login only when that code arrives in a request of the user
for whom the link was made. Whoever sent a link to a victim does not see the victim's code, and whoever took a victim's
link cannot make the victim's requests.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from yarl import URL

from duplex_mcp.backends.base import Backend, WorkerMessage
from duplex_mcp.client.oauth.code import Attempt, registration_key, scope_parameter
from duplex_mcp.client.oauth.discovery import Discovery, Web, discover, read_challenge, register, same_issuer
from duplex_mcp.client.oauth.errors import OAuthError
from duplex_mcp.client.oauth.storage import Grant, GrantTerms, Registration
from duplex_mcp.client.oauth.tokens import TokenAuth, TokenClient, select_scopes
from duplex_mcp.gateway.login.options import LOGIN_CHANGED, REQUEST_TIMEOUT, code_client, oauth_options
from duplex_mcp.gateway.login.store import (
    LINK_SECONDS,
    LOGIN_SECONDS,
    Link,
    LoginStore,
    LoginTokens,
    Registrations,
    UserLogin,
    user_key,
)
from duplex_mcp.gateway.masking import hidden, secrets_in
from duplex_mcp.gateway.options import (
    Account,
    ProxyOptions,
    SignInNeed,
    UpstreamError,
    digest,
    logger,
    login_in,
    sign_in_needed,
    with_login,
)
from duplex_mcp.gateway.pool import is_user
from duplex_mcp.net import Network
from duplex_mcp.protocol.errors import FORBIDDEN, INTERNAL_ERROR, MCPError
from duplex_mcp.server.features.base import LIST_CHANGED
from duplex_mcp.server.notifier import Notifier
from duplex_mcp.server.runtime.services import Services

CODE_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"  # those of RFC 8628, which spell no word and look like no digit
CODE_LENGTH = 8
MAX_WRONG_CODES = 5
MIN_LINK_SECONDS = 300.0
"""A link with less time left is not given out again."""
CHALLENGE_SECONDS = 300.0
"""For this long after the upstream has refused to list for a stranger, it is not asked again."""


class Withdrawal(NamedTuple):
    """The end of one login."""

    upstream: str
    is_revoked: bool
    """Whether the upstream's authorization server has ended its tokens too."""


class CodeError(MCPError):
    """A code that did not finish a sign-in."""

    def __init__(self, message: str, *, may_try_again: bool) -> None:
        super().__init__(FORBIDDEN, message)
        self.may_try_again = may_try_again


class Logins:
    """All of this works in any worker, and in a command that shares the workers' backend and keys."""

    def __init__(self, options: ProxyOptions, store: LoginStore) -> None:
        assert options.login and isinstance(options.target, str)
        self.name = options.name
        self.settings = options.login
        self.store = store
        self._client = code_client(options.login, Registrations(store))
        web = Web(URL(options.target).with_fragment(None), issuer=options.login.issuer, timeout=REQUEST_TIMEOUT)
        self._tokens = TokenClient(web, oauth_options(options.login))
        self._network = Network(options.client_options["ssl"], options.client_options["proxy"])
        self._stranger = _Stranger()
        self._in_url = secrets_in(options.target)

    def loggable(self, error: Exception) -> str:
        """An error's text, without any key that the upstream's URL has."""
        return str(hidden(str(error), self._in_url))

    # Using a login

    async def account_of(self, owner: str, base: Account, *, needs_login: bool) -> Account:
        """The record is read for each request, so a login that has ended serves no further one."""
        if login := await self.store.login_of(user_key(owner)):
            make_auth = partial(_UserAuth, self, login.owner, login.id)
            return replace(base, id=with_login(base.id, login.id, owner), unused=None, make_auth=make_auth)
        stranger = self._stranger
        if needs_login or time.monotonic() < stranger.refused_until:
            raise sign_in_needed(stranger.scopes, stranger.metadata_url)
        return replace(base, unused=None, make_auth=lambda: stranger)

    async def has_login(self, owner: str) -> bool:
        return await self.store.login_of(user_key(owner)) is not None

    async def forget_if_spent(self, owner: str, tokens: LoginTokens) -> None:
        """After a 401. A login that can still be renewed is kept, since the upstream may only have a fault."""
        async with tokens.lock():
            if not (login := await tokens.login()) or login.grant.refresh_token:
                return
            await self.store.delete_login(user_key(owner))
        await self._tell_clients(owner)

    # Signing in

    async def link_for(self, owner: str, shown_as: str, redirect_uri: str, need: SignInNeed | None) -> Link:
        """The user's link. Calls that need a sign-in at the same time share one."""
        user = user_key(owner)
        scopes = need["sign_in_scopes"] if need else self._stranger.scopes
        metadata_url = (need and need["metadata_url"]) or self._stranger.metadata_url
        self.store.backend.require_whole("Signing in")
        async with self.store.lock(user):
            link, login = await self.store.link_of(user), await self.store.login_of(user)
            if link and _is_reusable(link, redirect_uri, scopes):
                return link
            try:
                found, terms = await self._network.apply_to(
                    self._prepare(redirect_uri, scopes, metadata_url, login.grant if login else None)
                )
            except OAuthError as error:  # it names addresses behind the gateway
                logger.error("A sign-in to the upstream server %r cannot begin: %s", self.name, self.loggable(error))
                problem = f"A sign-in to {self.name!r} cannot begin. The gateway's log has the cause."
                raise MCPError(INTERNAL_ERROR, problem) from None
            link = Link(
                id=secrets.token_urlsafe(18),
                owner=owner,
                expires_at=time.time() + LINK_SECONDS,
                shown_as=shown_as,
                redirect_uri=redirect_uri,
                protected=found.protected,
                server=found.server,
                terms=[terms],
            )
            await self.store.add_link(link)
        return link

    async def _prepare(
        self, redirect_uri: str, challenged: list[str], metadata_url: str | None, previous: Grant | None
    ) -> tuple[Discovery, GrantTerms]:
        tokens = self._tokens
        found = await discover(
            tokens.web, metadata_url, tokens.options, preferred=previous.issuer if previous else None
        )
        tokens.web.check(found.server.authorization_endpoint or "", "The authorization endpoint")
        kept = previous.scopes if previous and same_issuer(previous.issuer, found.issuer) else []
        scopes = select_scopes(kept, tokens.options.scopes, challenged, found.protected.scopes_supported)
        if (client := self._client.identity_at(tokens, found, previous)) is None:
            client = await Registration.load(self._client.storage, registration_key(found.issuer))
            if not (client and client.is_usable_for(redirect_uri, scope_parameter(scopes, found.server))):
                client = await self._register(found, redirect_uri, scopes)
                await client.save(self._client.storage, registration_key(found.issuer))
        asked_at = dict.fromkeys([*scopes, *challenged], time.time())
        return found, tokens.terms(found, client, scopes, None).model_copy(update={"asked_at": asked_at})

    async def _register(self, found: Discovery, redirect_uri: str, scopes: list[str]) -> Registration:
        name, scope = self.store.backend.name, scope_parameter(scopes, found.server)
        return await register(self._tokens.web, found.server, name=name, redirect_uri=redirect_uri, scope=scope)

    async def open_link(self, user: str, link_id: str) -> Link | None:
        """The link, for its first page.

        An authorization server that has forgotten the gateway says so only in the browser. So when a link is opened
        again and nothing has come of it, the gateway registers anew, once.
        """
        async with self.store.lock(user):
            if not (link := await self.store.link_of(user)) or link.id != link_id:
                return None
            first, *others = link.terms
            if link.was_opened and first.client.redirect_uri and not (others or link.grant):
                client = first.client
                with suppress(OAuthError):
                    registering = self._register(link.discovery, link.redirect_uri, first.scopes)
                    client = await self._network.apply_to(registering)
                link = link.model_copy(update={"terms": [first, first.model_copy(update={"client": client})]})
            await self.store.save_link(link.model_copy(update={"was_opened": True}))
        return link

    def authorization_url(self, link: Link, state: str, verifier: str) -> str:
        attempt = Attempt(link.redirect_uri, state, verifier)
        return self._client.authorization_url(self._tokens, link.server, link.terms[-1], attempt)

    async def redeem(self, user: str, link_id: str, terms: int, verifier: str, query: Mapping[str, str]) -> Link | None:
        """The link, with the tokens that a browser has brought and a new code for it. Raises OAuthError."""
        async with self.store.lock(user):
            if not (link := await self.store.link_of(user)) or link.id != link_id:
                return None
            if link.state == digest(query["state"]):  # a reload: to redeem the same code again could end its tokens
                return link
            attempt = Attempt(link.redirect_uri, query["state"], verifier)
            redeeming = self._client.redeem(self._tokens, link.server, link.terms[terms], attempt, query)
            grant = await self._network.apply_to(redeeming)
            code = "".join(secrets.choice(CODE_LETTERS) for _ in range(CODE_LENGTH))
            link = link.model_copy(update={"grant": grant, "code": code, "state": digest(query["state"])})
            await self.store.save_link(link)
        if terms:
            await grant.client.save(self._client.storage, registration_key(grant.issuer))
        return link

    async def confirm(self, owner: str, code: str) -> None:
        """Make the tokens that were put aside this user's login. Raises CodeError."""
        user, given = user_key(owner), re.sub(r"[\W_]", "", code[:100]).upper()
        async with self.store.lock(user):
            if not (link := await self.store.link_of(user)):
                raise CodeError("You have no sign-in under way: it may have expired.", may_try_again=False)
            if not (link.grant and link.code):
                raise CodeError("Nobody has finished signing in through your link yet.", may_try_again=True)
            if not secrets.compare_digest(given.encode(errors="replace"), link.code.encode()):
                if link.wrong_codes + 1 >= MAX_WRONG_CODES:
                    await self.store.delete_link(user)
                    raise CodeError("The code was wrong too often, so that link has ended.", may_try_again=False)
                await self.store.save_link(link.model_copy(update={"wrong_codes": link.wrong_codes + 1}))
                raise CodeError("That is not the code on the page.", may_try_again=True)
            now, login_id = time.time(), secrets.token_hex(16)
            await self.store.add_login(
                UserLogin(id=login_id, owner=owner, expires_at=now + LOGIN_SECONDS, signed_in_at=now, grant=link.grant)
            )
            await self._tell_workers(user, login_id, "you have signed in anew")
        logger.info("%s signed in to the upstream server %r", link.shown_as, self.name)
        await self._tell_clients(owner)

    # Signing out

    async def withdraw(self, user: str, *, cause: str) -> Withdrawal | None:
        """End a user's login, if they have one. With a `cause`, their next call reports any state that went with it."""
        async with self.store.lock(user):  # so that what is revoked is not a token that a refresh has just replaced
            login = await self.store.login_of(user)
            await self.store.delete_link(user)
            if not await self.store.has_record(user):
                return None
            await self.store.delete_login(user)
            await self._tell_workers(user, "", cause)
        if login is None:
            return Withdrawal(self.name, is_revoked=False)
        await self._tell_clients(login.owner)
        revoking = self._tokens.revoke(login.grant, self._client.secret_for(login.grant))
        try:
            return Withdrawal(self.name, is_revoked=await asyncio.shield(self._network.apply_to(revoking)))
        except OAuthError as error:
            logger.warning(
                "A login at the upstream server %r has ended, but was not revoked there: %s",
                self.name,
                self.loggable(error),
            )
            return Withdrawal(self.name, is_revoked=False)

    async def withdraw_subject(self, subject: str) -> list[Withdrawal]:
        ended = [
            await self.withdraw(user, cause="your login was withdrawn") for user in await self.store.users(subject)
        ]
        return [each for each in ended if each is not None]

    async def _tell_workers(self, user: str, login_id: str, cause: str) -> None:
        message = {"type": LOGIN_CHANGED, "store": self.store.id, "user": user, "login": login_id, "cause": cause}
        with suppress(MCPError):  # a connection that is left open gets no more requests
            await self.store.backend.send(None, message)

    def ends(self, message: WorkerMessage, account_id: str) -> bool:
        """Whether what `_tell_workers` sent is the end of this account."""
        login_id, owner = login_in(account_id)
        return bool(owner) and login_id != message["login"] and user_key(owner) == message["user"]

    async def _tell_clients(self, owner: str) -> None:
        notifier = Notifier(lambda: [_Publisher(self.store.backend)], owner if is_user(owner) else None)
        with suppress(MCPError):
            for method in dict.fromkeys(LIST_CHANGED.values()):
                await notifier.broadcast(method)


def _is_reusable(link: Link, redirect_uri: str, scopes: list[str]) -> bool:
    has_time = link.code is not None or link.expires_at - time.time() > MIN_LINK_SECONDS
    return has_time and link.redirect_uri == redirect_uri and set(scopes) <= set(link.terms[0].asked_at or ())


@dataclass
class _Publisher:
    backend: Backend
    services: Services | None = None


class _Stranger:
    """The `Auth` with which the upstream is asked for its lists, for users who have no login. It sends no token."""

    def __init__(self) -> None:
        self.refused_until = 0.0
        self.scopes: list[str] = []
        self.metadata_url: str | None = None

    async def authorization(self, url: str) -> None:
        return None

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        challenge = read_challenge(www_authenticate, prefer_dpop=False)
        self.scopes, self.metadata_url = challenge.scopes, challenge.resource_metadata
        self.refused_until = time.monotonic() + CHALLENGE_SECONDS
        raise sign_in_needed(self.scopes, self.metadata_url)


class _NeedsUser(Exception):
    """Only a new sign-in can help."""


class _UserAuth(TokenAuth):
    """The `Auth` of a connection with one login. It is its own `Flow`, which renews and never opens a browser."""

    def __init__(self, logins: Logins, owner: str, login_id: str) -> None:
        self._logins, self._owner = logins, owner
        self._stored = LoginTokens(logins.store, user_key(owner), login_id)
        super().__init__(self, self._stored, logins.settings.client_id, logins._tokens.options)

    async def obtain(self, tokens: TokenClient, found: Discovery, scopes: list[str], previous: Grant | None) -> Grant:
        raise _NeedsUser

    async def renew(self, tokens: TokenClient, grant: Grant) -> Grant | None:
        return await self._logins._client.renew(tokens, grant)

    async def challenged(self, url: str, *, status: int, www_authenticate: str, sent: str | None) -> bool:
        try:
            return await super().challenged(url, status=status, www_authenticate=www_authenticate, sent=sent)
        except OAuthError as error:
            cause = self._logins.loggable(error)
            logger.warning("A login at the upstream server %r cannot be renewed: %s", self._logins.name, cause)
            problem = "Your login there cannot be renewed now. The gateway's log has the cause."
            raise UpstreamError(INTERNAL_ERROR, problem) from None
        except _NeedsUser:
            if status == 401:
                await self._logins.forget_if_spent(self._owner, self._stored)
        challenge = read_challenge(www_authenticate, prefer_dpop=self._options.dpop)
        raise sign_in_needed(challenge.scopes, challenge.resource_metadata)
