"""The request that began a durable call: what is stored of it, the request that later rounds see, and its outcome."""

import dataclasses
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from duplex_mcp.backends.base import SessionRecord
from duplex_mcp.limits import Limits
from duplex_mcp.protocol.errors import CALL_LOST, FORBIDDEN, REQUEST_TIMEOUT, UNAVAILABLE, MCPError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject, dump, load
from duplex_mcp.protocol.principal import Principal
from duplex_mcp.server.caller import Caller, missing_scopes
from duplex_mcp.server.channels import snapshots
from duplex_mcp.server.channels.journal import needs_keys
from duplex_mcp.server.features.base import Feature
from duplex_mcp.server.features.include import MountedFeature
from duplex_mcp.server.runtime.call import Call
from duplex_mcp.server.runtime.exchange import Exchange, ResponseWriter, tool_failure
from duplex_mcp.server.runtime.revocations import login_ended
from duplex_mcp_types.method_names import TOOLS_CALL

_CREDENTIAL = re.compile(r"[^\s;=]{8,}")
_SESSION_COOKIE = re.compile(r"(?:sess|sid|auth|token|jwt)[^=;]*=([^\s;]{8,})", re.I)


class StoredClaims(Mapping[str, Any]):
    """A principal's claims. Reading one that was not stored fails the call, since any substitute would be wrong."""

    def __init__(self, stored: Mapping[str, str | None]) -> None:
        self._stored = stored

    def __getitem__(self, name: str) -> Any:
        with suppress(snapshots.SnapshotError):
            if (text := self._stored[name]) is not None:
                return snapshots.restore(text)
        raise ToolError(
            f"The claim {name!r} is not stored with this durable call. A claim must be data, and one that holds a "
            "credential is stored only when it can be sealed: set Server(secret_keys=...)"
        )

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class StoredCaller(Caller):
    """The caller as it was when the call began, for a round that has no request behind it."""

    __slots__ = ("_was_http",)

    def __init__(self, stored: JSONObject) -> None:
        principal = stored["principal"] and principal_in(stored["principal"])
        super().__init__(principal, stored["owner"], local_id=stored["local_id"])
        self._was_http = stored["is_http"]

    def require_scopes(self, scopes: Sequence[str]) -> None:
        if self._was_http and not self.principal:
            raise missing_scopes(scopes)
        super().require_scopes(scopes)


def principal_in(fields: JSONObject) -> Principal:
    claims: Mapping[str, Any] = fields["claims"] if "claims" in fields else StoredClaims(fields["claim_snapshots"])
    with suppress(ToolError):
        claims = dict(claims)  # as a verifier would give them, where all are there
    return Principal(
        fields["subject"],
        issuer=fields["issuer"],
        client_id=fields["client_id"],
        scopes=frozenset(fields["scopes"]),
        claims=claims,
        holder_id=fields.get("holder_id", ""),
    )


def stored_request(call: Call, feature: Feature, limits: Limits, *, sealed: bool) -> JSONObject:
    """Headers and `_meta` are left out, since tokens travel in them."""
    exchange, now = call.exchange, time.time()
    return {
        "created": now,
        "tool": feature.name,
        "params": own_params(exchange),
        "id": exchange.id,
        "call_id": call.id,  # set if middleware has taken an idempotency key already
        "progress_token": exchange.progress_token,
        "peer": {field.name: getattr(call.peer, field.name) for field in dataclasses.fields(call.peer)},
        "caller": _stored_caller(exchange.caller, sealed),
        "access": call.access or {"scopes": [], "feature": None},
        **_deadline(now, feature, limits),
    }


def refuse_secrets(feature: Feature, arguments: JSONObject) -> None:
    """Where nothing can be sealed, refuse a call whose arguments would put a secret into the database."""
    original = feature.original if isinstance(feature, MountedFeature) else feature
    if snapshots.holds_secret(original.validate(arguments)):
        raise ToolError(needs_keys(f"An argument of the tool {feature.name!r}"))


def own_params(exchange: Exchange) -> JSONObject:
    return {"name": exchange.params.get("name"), "arguments": exchange.params.get("arguments") or {}}


def exchange_for(request: JSONObject, caller: Caller | None = None, writer: ResponseWriter | None = None) -> Exchange:
    """The stored request, as if it came again: from `caller`, or else from the one that first sent it."""
    caller, peer = caller or StoredCaller(request["caller"]), SessionRecord(**request["peer"])
    params = load(dump(request["params"]))  # a copy, since a tool may change its arguments
    exchange = Exchange(request["id"], TOOLS_CALL, params, peer, caller, writer or ResponseWriter())
    exchange.progress_token = request["progress_token"]
    return exchange


def _deadline(now: float, feature: Feature, limits: Limits) -> JSONObject:
    """When the whole call has taken too long, and its outcome then."""
    timeout = feature.timeout
    if timeout is not None and timeout <= limits.task_timeout:
        problem = f"The tool {feature.name!r} timed out: its timeout is {timeout:g} s"
        return {"deadline": now + timeout, "if_late": {"result": tool_failure(problem)}}
    error = MCPError(REQUEST_TIMEOUT, f"The call ran past the server's limit task_timeout ({limits.task_timeout})")
    return {"deadline": now + limits.task_timeout, "if_late": {"error": error.to_wire()}}


def _stored_caller(caller: Caller, sealed: bool) -> JSONObject:
    fields = None
    if principal := caller.principal:
        fields = {
            "subject": principal.subject,
            "issuer": principal.issuer,
            "client_id": principal.client_id,
            "scopes": sorted(principal.scopes),
            "claim_snapshots": dict(_claim_snapshots(principal, caller.headers, sealed)),
        }
        if principal.holder_id:
            fields["holder_id"] = principal.holder_id
    return {"principal": fields, "owner": caller.owner, "local_id": caller.local_id, "is_http": caller.is_http}


def _claim_snapshots(
    principal: Principal, headers: Mapping[str, str], sealed: bool
) -> Iterator[tuple[str, str | None]]:
    """A verifier may have put a token among the claims. Unless it can be sealed, that claim is left out."""
    credentials = [
        *_CREDENTIAL.findall(f"{headers.get('authorization', '')} {headers.get('x-api-key', '')}"),
        *_SESSION_COOKIE.findall(headers.get("cookie", "")),
    ]

    def is_secret(name: object, value: object) -> bool:
        if sealed:
            return False
        return snapshots.looks_secret(name, value) or (
            isinstance(value, str) and any(credential in value for credential in credentials)
        )

    for name, value in principal.claims.items():
        text = None
        with suppress(ValueError):
            text = None if is_secret(name, value) else snapshots.snapshot(value, is_secret=is_secret)
        yield name, text


def outcome_of(ending: JSONObject) -> JSONObject | MCPError:
    if ending.get("cancelled") == "login":
        return login_ended()
    report = f"\n\n{ending['report']}" if "report" in ending else ""
    if "cancelled" in ending:
        return MCPError(CALL_LOST, f"The call was cancelled by the {ending['cancelled']}{report}")
    if "error" in ending:
        code, message, data = (ending["error"].get(name) for name in ("code", "message", "data"))
        if isinstance(data, dict):  # the call has run, so a client must not take its error for a refusal
            data = {name: value for name, value in data.items() if name != "retryable"}
        return MCPError(CALL_LOST if code == UNAVAILABLE else code, message + report * (code != FORBIDDEN), data)
    return dict(ending["result"])
