"""`requestState`, sealed so that a client can neither read it nor use it for another call.

Format 1 is "v1." and then unpadded URL-safe base64 of a 16-byte salt and the AES-256-GCM encryption of a JSON object.
HKDF-SHA256 of the secret and the salt gives the key. The principal, method and arguments are the associated data.
"""

import base64
import hashlib
import json
import os
import time
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError, limit_exceeded
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp.server.exchange import Exchange

_VERSION = "v1."
_SALT_BYTES = 16
_NONCE = bytes(12)  # each key seals one message
_NOT_BOUND = frozenset({"_meta", "inputResponses", "requestState"})


class Sealer:
    """The first secret seals, and any of them opens."""

    def __init__(self, secrets: Sequence[bytes], server_name: str, max_bytes: int) -> None:
        self._secrets = secrets
        self._purpose = b"duplex-mcp request state " + server_name.encode()
        self._max_bytes = max_bytes

    def seal(self, state: JSONObject, exchange: Exchange, *, expires: float) -> str:
        salt = os.urandom(_SALT_BYTES)
        sealed = self._cipher(self._secrets[0], salt).encrypt(
            _NONCE, dump({**state, "expires": expires}), _binding(exchange)
        )
        text = _VERSION + _encode(salt + sealed)
        self._check_size(text)
        return text

    def open(self, text: str, exchange: Exchange) -> JSONObject:
        self._check_size(text)
        state: JSONObject = load(self._decrypt(text, _binding(exchange)))
        if state["expires"] < time.time():
            raise MCPError(
                INVALID_PARAMS,
                "requestState has expired, and its call was told that no answer came. It was not run again.",
            )
        return state

    def _decrypt(self, text: str, binding: bytes) -> bytes:
        try:
            raw = base64.urlsafe_b64decode(text.removeprefix(_VERSION) + "==")
        except ValueError:
            raw = b""
        if text == _VERSION + _encode(raw):  # the decoder alone overlooks some changes
            for secret in self._secrets:
                try:
                    return self._cipher(secret, raw[:_SALT_BYTES]).decrypt(_NONCE, raw[_SALT_BYTES:], binding)
                except InvalidTag:
                    continue
        raise MCPError(
            INVALID_PARAMS,
            "requestState is not valid: it was changed, it belongs to another call or principal, "
            "or it was sealed before a restart or with secret_keys that this server lacks",
        )

    def _cipher(self, secret: bytes, salt: bytes) -> AESGCM:
        return AESGCM(HKDF(SHA256(), 32, salt, self._purpose).derive(secret))

    def _check_size(self, text: str) -> None:
        if len(text) > self._max_bytes:
            raise limit_exceeded("request_state_bytes", self._max_bytes)


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _binding(exchange: Exchange) -> bytes:
    params = {name: value for name, value in exchange.params.items() if name not in _NOT_BOUND and value}
    return hashlib.sha256(
        json.dumps([exchange.caller.owner, exchange.method, params], sort_keys=True).encode()
    ).digest()
