"""A JWTVerifier that fetches nothing."""

import base64
import hashlib
import hmac
import json
import re
import time
import warnings

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey, OKPKey, RSAKey

from duplex_mcp import Client, MCPError, Server, current_context
from duplex_mcp.auth import BearerAuth, JWTVerifier
from tests.support.calls import text
from tests.support.certificates import write_ca
from tests.support.serving import serving

SECRET = "s" * 32
RSA, EC, ED = RSAKey.generate_key(2048), ECKey.generate_key("P-384"), OKPKey.generate_key("Ed25519")
PEM = RSA.as_pem(private=False).decode()


def verifier(**options):
    return JWTVerifier(issuer="us", audience="shop", **options)


def claims(**changes):
    return {"iss": "us", "aud": "shop", "sub": "ann", "exp": time.time() + 60} | changes


def token(key, alg, header=None, **changes):
    return jwt.encode({"alg": alg, **(header or {})}, claims(**changes), key, algorithms=[alg])


def signed_by_hand(secret, alg="HS256"):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    head = b".".join(part(json.dumps(each).encode()) for each in ({"alg": alg}, claims()))
    return (head + b"." + (b"" if alg == "none" else part(hmac.digest(secret, head, hashlib.sha256)))).decode()


async def test_each_form_of_a_key():
    other = ECKey.generate_key("P-384").as_dict(private=False)
    for options, key, alg in [
        ({"public_key": PEM}, RSA, "RS256"),
        ({"public_key": PEM.encode()}, RSA, "RS256"),
        ({"public_key": PEM.replace("\n", "\\n")}, RSA, "RS256"),
        ({"public_key": "\n  " + PEM.replace("\n", "\r\n  ")}, RSA, "RS256"),
        ({"public_key": PEM, "algorithms": ["PS256"]}, RSA, "PS256"),
        ({"public_key": RSA.as_dict(private=False, alg="RS512")}, RSA, "RS512"),
        ({"public_key": EC.as_pem(private=False)}, EC, "ES384"),
        ({"public_key": json.dumps(EC.as_dict(private=False))}, EC, "ES384"),
        ({"public_key": {"keys": [other, RSA.as_dict(private=False), EC.as_dict(private=False)]}}, EC, "ES384"),
        ({"public_key": ED.as_pem(private=False)}, ED, "Ed25519"),
        ({"secret": SECRET}, OctKey.import_key(SECRET), "HS256"),
    ]:
        verify = verifier(**options)
        for header in ({}, {"kid": "any"}):
            assert (await verify(token(key, alg, header))).subject == "ann", options
        for wrong in ({"iss": "them"}, {"aud": "other"}, {"exp": 1}):
            assert await verify(token(key, alg, **wrong)) is None


async def test_a_token_cannot_choose_its_algorithm_or_its_key():
    stranger = RSAKey.generate_key(2048)
    assert await verifier(secret=SECRET)(signed_by_hand(SECRET.encode()))
    for options in ({"public_key": PEM}, {"secret": SECRET}):
        for bad in [
            signed_by_hand(PEM.encode()),
            signed_by_hand(b"", "none"),
            token(RSA, "PS256"),
            token(EC, "ES384"),
            token(stranger, "RS256", {"jwk": stranger.as_dict(private=False)}),
        ]:
            assert await verifier(**options)(bad) is None


def test_keys_that_would_be_unsafe_are_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        for options, problem in [
            ({"public_key": PEM, "algorithms": ["HS256"]}, "algorithms takes some of RS256"),
            ({"secret": SECRET, "algorithms": ["RS256"]}, "algorithms takes some of HS256,"),
            ({"secret": SECRET, "algorithms": ["HS512"]}, "of this length"),
            ({"secret": PEM}, "give a public key as public_key"),
            ({"secret": ""}, "at least 32 bytes"),
            ({"public_key": ""}, "takes the text of a PEM"),
            ({"public_key": SECRET}, "takes the text of a PEM"),
            ({"public_key": OctKey.import_key(SECRET).as_dict(private=True)}, "is a shared secret"),
            ({"public_key": RSA.as_pem(private=True)}, "is a private key"),
            ({"public_key": RSAKey.generate_key(1024).as_pem(private=False)}, "fewer than 2048"),
            ({"public_key": {"keys": []}}, "no key for signatures"),
            ({"public_key": PEM, "secret": SECRET}, "only one of"),
        ]:
            with pytest.raises(ValueError, match=problem) as raised:
                verifier(**options)
            assert SECRET not in str(raised.value)
    certificate = re.search("-+BEGIN CERTIFICATE.*?END CERTIFICATE-+", write_ca(tmp_path).read_text(), re.DOTALL)
    assert not verifier(public_key=certificate[0]).needs_oauth


async def test_a_server_needs_no_authorization_server_for_it():
    server = Server("shop", auth=BearerAuth(verifier=verifier(public_key=PEM)))
    server.tool(lambda: current_context().principal.subject, name="who")
    async with serving(server) as url:
        async with Client(f"{url}/mcp", auth=token(RSA, "RS256")) as client:
            assert await text(client, "who") == "ann"
        with pytest.raises(MCPError):
            async with Client(f"{url}/mcp", auth=signed_by_hand(PEM.encode())):
                pass
    with pytest.raises(ValueError, match="resource"):
        BearerAuth(verifier=JWTVerifier(issuer="us", public_key=PEM))
