"""Reading the fixed key of a JWT verifier, and which algorithms a key is for. joserfc is imported late.

A public key and a secret come by different options, and neither is ever read as the other. Otherwise anyone could
sign a token with the public key's text as the secret.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from joserfc.jwk import Key

PublicKey: TypeAlias = str | bytes | Mapping[str, object]

RSA_BITS = 2048  # the fewest that RFC 7518 allows

# By a key's type or curve, with the usual one first.
_ALGORITHMS = {
    "RSA": ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"],
    "P-256": ["ES256"],
    "P-384": ["ES384"],
    "P-521": ["ES512"],
    "secp256k1": ["ES256K"],
    "Ed25519": ["EdDSA", "Ed25519"],
    "Ed448": ["EdDSA", "Ed448"],
}
_SECRET_BYTES = {"HS256": 32, "HS384": 48, "HS512": 64}  # RFC 7518: no shorter than the hash


def public_key_algorithms() -> list[str]:
    return list(dict.fromkeys(name for names in _ALGORITHMS.values() for name in names))


def algorithms_of(key: Key) -> list[str]:
    """Those that may be used with this key."""
    if key.key_type == "oct":
        return [name for name, size in _SECRET_BYTES.items() if len(key.raw_value) >= size]  # type: ignore[arg-type]
    names = _ALGORITHMS.get(str(key.get("crv") or key.key_type), [])
    return [name for name in names if key.alg in (None, name)]


def fixed_keys(
    public_key: PublicKey | None, secret: str | bytes | None, chosen: Sequence[str] | None
) -> tuple[Sequence[str], list[Key]]:
    """The algorithms to accept, and the keys. Raises ValueError, whose text never holds a key."""
    keys = [_secret(secret or "")] if public_key is None else _public_keys(public_key)
    usable = [name for key in keys for name in algorithms_of(key)]
    if chosen is None:
        # An Edwards curve's one algorithm has two names.
        return [name for key in keys for name in algorithms_of(key)[: 2 if key.key_type == "OKP" else 1]], keys
    if not chosen or set(chosen) - set(usable):
        given = "a secret of this length" if public_key is None else "this public_key"
        raise ValueError(f"With {given}, algorithms takes some of {', '.join(usable)}, not {list(chosen)}")
    return chosen, keys


def _secret(secret: str | bytes) -> Key:
    from joserfc.jwk import OctKey

    data = secret.encode() if isinstance(secret, str) else secret
    if len(data) < (least := _SECRET_BYTES["HS256"]):
        raise ValueError(f"secret needs at least {least} bytes, or one token would be enough to guess it")
    if b"-----BEGIN" in data or b'"kty"' in data:
        raise ValueError("secret is a PEM or a JWK, which anyone may know: give a public key as public_key")
    return OctKey.import_key(data)


def _public_keys(given: PublicKey) -> list[Key]:
    from joserfc.errors import JoseError

    try:
        text = given.decode() if isinstance(given, bytes) else given
        source: Any = json.loads(text) if isinstance(text, str) and text.lstrip().startswith("{") else text
        keys = [_from_pem(source)] if isinstance(source, str) else _from_jwks(source.get("keys", [source]))
    except (JoseError, ValueError, TypeError, LookupError, AttributeError):
        raise ValueError("public_key takes the text of a PEM key or certificate, a JWK, or a set of JWKs") from None
    for key in keys:
        if key.key_type == "oct":
            raise ValueError("public_key is a shared secret: give its bytes as `secret`")
        if key.is_private:
            raise ValueError("public_key is a private key, which can sign tokens: give only its public half")
        if key.key_type == "RSA" and key.raw_value.key_size < RSA_BITS:  # type: ignore[union-attr]
            raise ValueError(f"public_key is an RSA key of fewer than {RSA_BITS} bits")
    if not any(map(algorithms_of, keys)):
        raise ValueError("public_key holds no key for signatures")
    return keys


def _from_jwks(entries: list[Any]) -> list[Key]:
    from joserfc.jwk import import_key

    return [import_key(dict(entry)) for entry in entries if entry.get("use", "sig") == "sig"]


def _from_pem(text: str) -> Key:
    from joserfc.errors import JoseError
    from joserfc.jwk import ECKey, OKPKey, RSAKey

    # In an environment variable, the line breaks are often written as \n.
    pem = "\n".join(line.strip() for line in text.replace("\\n", "\n").strip().splitlines())
    for kind in (RSAKey, ECKey):
        try:
            return kind.import_key(pem)
        except JoseError:
            continue
    return OKPKey.import_key(pem)
