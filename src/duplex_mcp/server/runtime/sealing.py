"""Encrypting what leaves a worker: request state, stored calls, and Login's tokens and records.

The formats are described in docs/architecture.md. cryptography is slow to import, so it is imported late.
"""

from __future__ import annotations

import base64
import copy
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any

from duplex_mcp.backends.base import Backend
from duplex_mcp.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, MCPError, limit_exceeded
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp.protocol.values import to_json_data
from duplex_mcp.server.caller import Caller
from duplex_mcp.server.runtime.exchange import Exchange

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MIN_KEY_BYTES = 16

_SALT_BYTES = 16
_NONCE_BYTES = 12
_SEALS_PER_KEY = 2**20  # far below the 2**32 at which random nonces stop being safe
_canonical = json.JSONEncoder(sort_keys=True).encode
_NOT_BOUND = frozenset({"_meta", "inputResponses", "requestState"})


class Sealer:
    """Authenticated encryption. The first secret seals, and any of them opens. Any thread may use it.

    `purpose` goes into the key, and `binding` into each message, so what is sealed opens nowhere else.
    `version` is the prefix of the sealed text.
    """

    def __init__(self, secrets: Sequence[bytes], purpose: str, *, version: str = "v1.") -> None:
        self.secrets = secrets
        self._version = version
        self._purpose = purpose.encode()
        self._salt = os.urandom(_SALT_BYTES)
        self._seals = count(1)

    def seal(self, data: bytes, binding: bytes) -> str:
        if next(self._seals) % _SEALS_PER_KEY == 0:
            self._salt = os.urandom(_SALT_BYTES)
        salt, nonce = self._salt, os.urandom(_NONCE_BYTES)
        sealed = _cipher(self.secrets[0], salt, self._purpose).encrypt(nonce, data, binding)
        return self._version + _encode(salt + nonce + sealed)

    def open(self, text: str, binding: bytes) -> bytes | None:
        """None unless one of the secrets sealed it, for this purpose and binding."""
        from cryptography.exceptions import InvalidTag

        try:
            raw = base64.urlsafe_b64decode(text.removeprefix(self._version) + "==")
        except ValueError:
            return None
        salt, nonce, sealed = raw[:_SALT_BYTES], raw[_SALT_BYTES:][:_NONCE_BYTES], raw[_SALT_BYTES + _NONCE_BYTES :]
        if sealed and text == self._version + _encode(raw):  # base64 decoding ignores stray characters
            for secret in self.secrets:
                with suppress(InvalidTag):
                    return _cipher(secret, salt, self._purpose).decrypt(nonce, sealed, binding)
        return None

    def open_fernet(self, token: str) -> bytes | None:
        """Open an unpadded Fernet token, which is how Login's format 1 was sealed. Nothing writes one now."""
        from cryptography.fernet import Fernet, InvalidToken

        for secret in self.secrets:
            with suppress(InvalidToken, ValueError):
                key = base64.urlsafe_b64encode(_derive_key(secret, None, self._purpose))
                return Fernet(key).decrypt(token + "=" * (-len(token) % 4))
        return None


class StateSealer:
    """Seals `requestState`, so that a client can neither read it nor use it for another call."""

    def __init__(self, secrets: Sequence[bytes], server_name: str, max_bytes: int) -> None:
        self.secrets = secrets
        self._sealer = Sealer(secrets, f"duplex-mcp request state {server_name}")
        self.values = Sealer(secrets, f"duplex-mcp stored value {server_name}")
        """The same secrets, for values that workers keep in the backend."""
        self._max_bytes = max_bytes

    def seal(self, state: JSONObject, exchange: Exchange, *, expires: float) -> str:
        text = self._sealer.seal(dump({**state, "expires": expires}), _binding(exchange))
        self._check_size(text)
        return text

    def open(self, text: str, exchange: Exchange) -> JSONObject:
        self._check_size(text)
        if (opened := self._sealer.open(text, _binding(exchange))) is None:
            raise MCPError(
                INVALID_PARAMS,
                "requestState is not valid: it was changed, it belongs to another call or principal, "
                "or it was sealed before a restart, with secret_keys that this server lacks, "
                "or by another worker that shares no backend with this one",
            )
        state: JSONObject = load(opened)
        if state["expires"] < time.time():
            raise MCPError(
                INVALID_PARAMS,
                "requestState has expired, and its call was told that no answer came. It was not run again.",
            )
        return state

    def _check_size(self, text: str) -> None:
        if len(text) > self._max_bytes:
            raise limit_exceeded("request_state_bytes", self._max_bytes)


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


@lru_cache(maxsize=256)
def _cipher(secret: bytes, salt: bytes, purpose: bytes) -> AESGCM:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(_derive_key(secret, salt, purpose))


def _derive_key(secret: bytes, salt: bytes | None, purpose: bytes) -> bytes:
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), 32, salt, purpose).derive(secret)


def _binding(exchange: Exchange) -> bytes:
    params = {name: value for name, value in exchange.params.items() if name not in _NOT_BOUND and value}
    return _canonical([exchange.caller.owner, exchange.method, params]).encode()


class Keyring:
    """The server's `secret_keys`, or else the secret that the backend shares between workers."""

    def __init__(self, secret_keys: Sequence[bytes], backend: Backend) -> None:
        self.has_own_keys = bool(secret_keys)
        self._secret_keys = secret_keys
        self._backend = backend
        self._sealer: StateSealer | None = None

    async def sealer(self) -> StateSealer:
        keys = self._secret_keys or [await self._backend.secret()]
        if self._sealer is None or self._sealer.secrets != keys:
            self._sealer = StateSealer(keys, self._backend.name, self._backend.limits.request_state_bytes)
        return self._sealer

    def lasting_sealer(self, purpose: str) -> Sealer | None:
        """A sealer for data that outlives the backend, whose secret it cannot use. None without `secret_keys`."""
        if not self._secret_keys:
            return None
        return Sealer(self._secret_keys, f"duplex-mcp {purpose} {self._backend.name}")

    async def seal(self, value: object, name: str) -> str:
        """JSON data as text that only this server's workers can open, and only under the same name."""
        return (await self.sealer()).values.seal(dump(value), name.encode())

    async def open(self, text: str, name: str) -> Any:
        if (opened := (await self.sealer()).values.open(text, name.encode())) is None:
            raise MCPError(INTERNAL_ERROR, "This was sealed with secret_keys that this worker lacks")
        return load(opened)

    async def seal_caller(self, caller: Caller) -> str | None:
        """The scopes and claims of a later request's token, for the worker that holds its call."""
        if not (principal := caller.principal):
            return None
        claims: JSONObject = {}
        for name, value in principal.claims.items():
            try:
                claims[name] = [to_json_data(value)]
            except ValueError:  # such as an object that a verifier attached, which keeps its first value
                claims[name] = []
        return await self.seal({"scopes": sorted(principal.scopes), "claims": claims}, "caller")

    async def open_caller(self, text: str, first: Caller) -> Caller:
        """The first request's caller, with the scopes and claims that `seal_caller` took from a later one."""
        later, caller = await self.open(text, "caller"), copy.copy(first)
        if principal := first.principal:
            kept = {name: principal.claims[name] for name in later["claims"] if name in principal.claims}
            claims = kept | {name: value[0] for name, value in later["claims"].items() if value}
            caller.principal = replace(principal, scopes=frozenset(later["scopes"]), claims=claims)
        return caller

    async def put_sealed(self, key: str, value: object, *, ttl: float) -> None:
        await self._backend.put(key, (await self.seal(value, key)).encode(), ttl=ttl)

    async def get_sealed(self, key: str) -> Any:
        stored = await self._backend.get(key)
        return await self.open(stored.decode(), key) if stored else None


def checked_keys(secret_keys: Sequence[str | bytes]) -> list[bytes]:
    if isinstance(secret_keys, str | bytes):
        secret_keys = [secret_keys]
    keys = [key.encode() if isinstance(key, str) else key for key in secret_keys]
    if any(len(key) < MIN_KEY_BYTES for key in keys):
        raise ValueError(f"Each of secret_keys needs {MIN_KEY_BYTES} bytes or more: try secrets.token_urlsafe(32)")
    return keys
