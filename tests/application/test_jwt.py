import asyncio
import base64
import json
import time

import pytest
from joserfc.jwk import ECKey, OctKey, RSAKey

from duplex_mcp import MCPError, Principal
from tests.application.issuer import RESOURCE, new_key


def unsigned(header, claims=None):
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in (header, claims))
    return ".".join([*parts, ""])


async def test_a_good_token_gives_its_principal(issuer):
    verify, origin = issuer.verifier(audience=RESOURCE, algorithms=["ES256", "RS256"]), issuer.site.origin
    issuer.keys.insert(0, rsa := RSAKey.generate_key(2048, auto_kid=True))
    expected = Principal("ada", issuer=origin, client_id="app", scopes=frozenset({"a", "b"}))
    for token in [
        issuer.token(scope="a b", client_id="app"),
        issuer.token(scope=None, scp=["a", "b"], azp="app", aud=["other", RESOURCE]),
        issuer.token(scope="a b", client_id="app", nbf=time.time() + 5, header={"typ": "at+jwt"}),
        issuer.token(scope="a b", client_id="app", key=rsa, header={"alg": "RS256"}),
    ]:
        assert await verify(token) == expected
    assert issuer.fetches == 1


async def test_bad_tokens_are_refused(issuer):
    verify, kid = issuer.verifier(audience=RESOURCE), issuer.keys[0].kid
    issuer.keys.insert(0, unpinned := ECKey.generate_key("P-384", auto_kid=True))
    claims = (await verify(issuer.token())).claims
    bad = {
        "another issuer": issuer.token(iss="https://other.example.com"),
        "another audience": issuer.token(aud=RESOURCE + "x"),
        "expired": issuer.token(exp=time.time() - 1),
        "not yet valid": issuer.token(nbf=time.time() + 600),
        "expiry as text": issuer.token(exp="never"),
        "empty subject": issuer.token(""),
        "scope of no use": issuer.token(scope=5),
        **{f"no {claim}": issuer.token(**{claim: None}) for claim in ("iss", "aud", "sub", "exp")},
        "another key": issuer.token(key=new_key(), header={"kid": kid}),
        "an algorithm that is not pinned": issuer.token(key=unpinned, header={"alg": "ES384"}),
        "a shared secret": issuer.token(key=OctKey.generate_key(256), header={"alg": "HS256", "kid": kid}),
        "no signature": unsigned({"alg": "none", "kid": kid}, claims),
        "an empty signature": unsigned({"alg": "ES256", "kid": kid}, claims),
        **{repr(header): unsigned(header) for header in ([], "alg", {"alg": []}, {"alg": "ES256", "kid": {}}, None)},
        **{text: text for text in ("", "opaque", "a.b.c", "..", "a.b.c.d.e", "é.é.é")},
    }
    assert [name for name, token in bad.items() if await verify(token)] == []


async def test_a_new_key_is_fetched_and_a_withdrawn_one_stops_working(issuer):
    verify, old = issuer.verifier(audience=RESOURCE, refetch_interval=0), issuer.token()
    expiring = issuer.verifier(audience=RESOURCE, refetch_interval=0, key_lifetime=0)
    assert await verify(old)
    assert await expiring(old)
    issuer.keys = [new_key()]
    assert await expiring(old) is None
    assert await verify(issuer.token())
    assert await verify(old) is None


async def test_unknown_keys_do_not_flood_the_issuer(issuer):
    verify = issuer.verifier(audience=RESOURCE)
    tokens = [issuer.token(key=new_key()) for _ in range(10)] + [issuer.token()]
    assert [bool(found) for found in await asyncio.gather(*map(verify, tokens))] == [False] * 10 + [True]
    assert issuer.fetches == 1


async def test_known_keys_serve_through_an_outage(issuer):
    verify = issuer.verifier(audience=RESOURCE, refetch_interval=0, key_lifetime=0)
    assert await verify(issuer.token())
    issuer.down = True
    assert await verify(issuer.token())
    issuer.keys.append(new_key())
    with pytest.raises(MCPError, match="out of reach"):
        await verify(issuer.token())
    issuer.down = False
    assert await verify(issuer.token())


@pytest.mark.parametrize(
    "mistake",
    [{"algorithms": ["HS256"]}, {"algorithms": ["none"]}, {"algorithms": []}, {"jwks_url": "http://example.com/keys"}],
)
async def test_unsafe_settings_are_refused(issuer, mistake):
    with pytest.raises(ValueError, match=next(iter(mistake))):
        issuer.verifier(**mistake)
