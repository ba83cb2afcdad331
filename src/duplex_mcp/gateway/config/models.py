"""The gateway's file as pydantic models, from which its JSON Schema is made. Their docstrings are an editor's hints."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import PydanticCustomError, core_schema

from duplex_mcp.gateway.config import keys
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.features.tool_rules import ArgumentRule, ToolChanges
from duplex_mcp_types.matrix import REVISIONS


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _as_list(value: object) -> object:
    return [value] if type(value) in (str, int) else value


def _switch(value: object) -> object:
    """`true` stands for an object with no options, and `false` for none."""
    return {} if value is True else None if value is False else value


def _as_path(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


Text: TypeAlias = Annotated[str, Field(min_length=1)]
Name: TypeAlias = Annotated[Text, BeforeValidator(_as_text, json_schema_input_type=str | int)]
Names: TypeAlias = Annotated[list[Name], BeforeValidator(_as_list, json_schema_input_type=list[Name] | Name)]
Seconds: TypeAlias = Annotated[float, Field(gt=0, le=10**9)]
Count: TypeAlias = Annotated[int, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        if not isinstance(data, Mapping):
            return data
        given = {key: value for key, value in data.items() if not keys.is_note(key)}
        for key, value in given.items():
            if key not in cls.model_fields:
                shown, problem = keys.unknown_key(key, cls.model_fields)
                raise PydanticCustomError("key", "{problem}", {"key": shown, "problem": problem})
            if value is None and key != "value":  # an `allow:` whose names were forgotten must not mean everyone
                raise PydanticCustomError("key", "it has no value. Give it one, or remove the key", {"key": key})
        return given

    def given(self, *, without: Collection[str] = ()) -> dict[str, Any]:
        """The keys that the file has, with their values."""
        return {key: value for key, value in self if key in self.model_fields_set and key not in without}

    def __repr_args__(self) -> list[tuple[str, str]]:
        return [(key, "...") for key in self.given()]  # a value may be a secret


# Who


class User(Section):
    """One user. Give at most one of `token`, `subject` and `email`. With none, the user's name is the subject."""

    token: str | None = None
    """What the user sends as a bearer token, such as "${ANN_TOKEN}" or "${file:secrets/ann}"."""
    id: Name | None = None
    """Whose the `token` is. The same person keeps the id that --check shows, and someone else gets any other."""
    subject: Name | None = None
    """The user's id at the identity provider of `login` or `jwt`."""
    email: Text | None = None
    """The user's address, which counts only if the identity provider says that it is verified."""
    groups: Names = []


class _Issued(Section):
    groups_claim: Text | None = None
    """The claim that holds a user's groups. Join names with dots for a nested claim."""
    admit: Names | None = None
    """The groups whose members may enter, besides those in `users`. "*" is everyone whom the provider knows."""


class JWT(_Issued):
    """Accept the JWTs of your authorization server. Without `admit`, every valid token enters."""

    issuer: Text
    """What `iss` must be, exactly."""
    audience: Names | None = None
    """What `aud` must name. By default, the file's `url`."""
    jwks_url: Text | None = None
    public_key: Text | None = None
    """The text of a PEM key or a JWK, such as "${file:issuer.pem}", in place of the issuer's published keys."""
    secret: Text | None = None
    """A secret that the issuer signs with, in place of public keys."""
    key_lifetime: Seconds | None = None
    refetch_interval: Seconds | None = None
    algorithms: Names | None = None
    client_ids: Names | None = None
    scope_claims: Names | None = None
    scopes: Names = []
    """Those that every token must have."""


class SignIn(_Issued):
    """Have users sign in at an identity provider. Only those in `users` and `admit` enter."""

    provider: Literal["openid", "github", "google", "entra"] = "openid"
    client_id: Name
    client_secret: Text
    issuer: Text | None = None
    """For `openid`: exactly as in the provider's metadata."""
    tenant: Text | None = None
    """For `entra`: the tenant's id or domain."""
    authority: Text | None = None
    """For `entra`: the sign-in host of a national cloud."""
    url: Text | None = None
    """For `github`: the address of a GitHub Enterprise installation."""
    api_url: Text | None = None
    scopes: Names | None = None
    """What to ask the provider for."""
    parameters: dict[str, str] | None = None
    offline: bool | None = None
    userinfo: bool | None = None
    name: Text | None = None
    token_endpoint_auth_method: Literal["client_secret_basic", "client_secret_post"] | None = None
    access_token_lifetime: Seconds | None = None
    login_lifetime: Seconds | None = None
    refresh_grace: Annotated[float, Field(ge=0)] | None = None
    redirect_schemes: Names | None = None
    private_client_documents: bool | None = None


class Auth(Section):
    """Who may use the gateway. With this key, the owner's token opens no server."""

    users: dict[str, User] = {}
    """By the name that `allow` uses."""
    login: SignIn | None = None
    jwt: JWT | None = None


# What


class Argument(Section, ArgumentRule):
    """A change to one of a tool's arguments."""


class Tool(Section, ToolChanges):
    """A change to the tools whose name fits the key, in which * and ? are wildcards."""

    allow: Names | None = None
    """The groups and users who may use it, of those whom its entry allows."""
    arguments: Mapping[str, Argument] = {}
    """Changes to its arguments, by the names that its server gives them."""


class Entry(Section):
    allow: Names | None = None
    """The groups and users who may use it. Without this key everyone who enters may, and with [] nobody."""
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,40}$")] | None = None
    """What the names of its tools and prompts begin with. By default, the entry's key."""
    tools: dict[str, Tool] = {}
    """Rules by a tool's own name, or by a pattern."""
    confirm: bool | Literal["destructive", "writes"] | None = None
    """Short for `confirm` in a rule for "*"."""
    lock: Literal[False] | None = None
    """With false, the file's lock does not apply to its tools."""


class _Remote(Entry):
    ssl: Text | None = None
    """The file of a private certificate authority."""
    proxy: Text | None = None
    """An HTTP proxy's URL, in place of the one that the environment names."""


class UpstreamLogin(Section):
    """Each user signs in to this server with their own account."""

    client_id: Name | None = None
    client_secret: Text | None = None
    issuer: Text | None = None
    scopes: Names | None = None
    client_metadata_url: Text | None = None
    authorization_params: dict[str, str] | None = None
    resource: Text | None = None
    send_resource: bool | None = None
    assume_pkce: bool | None = None
    allow_tenant_alias: bool | None = None
    dpop: bool | None = None


class ProxyEntry(_Remote):
    name: Text | None = None
    """What errors, logs and instructions call it. By default, the entry's key."""
    auth: Text | None = None
    """A bearer token that the gateway sends for every user."""
    login: Annotated[UpstreamLogin | None, BeforeValidator(_switch, json_schema_input_type=UpstreamLogin | bool)] = None
    revision: Literal[REVISIONS] | None = None  # type: ignore[valid-type]
    """The revision to speak to it. By default, the client's era."""
    stateful: bool | None = None
    """With false, all users share a pool of connections. Only for a server that keeps no state for its caller."""
    share_roots: bool | None = None
    """Whether a command learns callers' roots. By default, only in a file without `auth`."""
    max_connections: Count | None = None
    timeout: Seconds | None = None
    """Seconds for a call."""
    max_timeout: Seconds | None = None
    start_timeout: Seconds | None = None
    idle_timeout: Seconds | None = None
    reconnect_timeout: Annotated[float, Field(ge=0)] | None = None
    max_message_bytes: Count | None = None


class ServerEntry(ProxyEntry):
    """An MCP server, with `command` or `url`."""

    # Only editors use these fields. `client.config` reads the keys, in every host's spelling.
    command: str | list[str] | dict[str, JsonValue] | None = None
    args: list[str | float | bool] = []
    env: dict[str, JsonValue] = {}
    envFile: str | None = None
    inheritEnv: bool | None = None
    """Give the command all of the gateway's variables, except those that hold the gateway's own secrets."""
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, JsonValue] = {}


class OpenAPIEntry(_Remote):
    """An HTTP API, whose operations become tools."""

    openapi: Text
    """The path or URL of its OpenAPI or Swagger document."""
    base_url: Text | None = None
    """Where the API is. By default, the first server that the document names."""
    headers: dict[str, Name] | None = None
    credentials: dict[str, Text] | None = None
    """The secret for each of the document's security schemes, by name."""
    tags: Names | None = None
    """Only the operations that have one of these tags."""
    paths: Names | None = None
    """Only those whose path fits one of these patterns."""
    methods: Names | None = None
    """Only those with one of these HTTP methods."""
    output_schemas: bool | None = None
    allow_headers: Names | None = None
    """The header and cookie parameters that a caller may set, besides the harmless ones."""
    allow_slashes: Names | None = None
    encode_slashes: Names | None = None
    allow_refs: Names | None = None
    allow_redirects: Names | None = None
    timeout: Seconds | None = None
    """Seconds for a request."""
    response_bytes: Count | None = None


class SkillsEntry(Entry):
    """A folder of skills."""

    skills: Text
    """A folder with skills at any depth, or one skill's own folder."""
    uri: Text | None = None
    """What each skill's path is appended to. By default, skill://."""
    watch: bool | None = None


# The file


class Audit(Section):
    """A JSON line for each call, refusal and confirmation."""

    path: Text
    arguments: bool = False
    """Whether each line has the call's arguments."""


class Search(Section):
    """List tools to search and call the others, in place of them all."""

    always: Names = []
    """The tools that stay in the list."""
    embeddings: bool | None = None
    """Whether to rank by meaning too. By default, if the extra `search` is installed."""


class Metrics(Section):
    """Who may read /metrics, and every upstream in /status."""

    token: Text
    """A bearer token for that alone."""


class Log(Section):
    """Defaults for --log-level, --log-format and --access-log."""

    level: Literal["debug", "info", "warning", "error"] | None = None
    format: Literal["text", "json"] | None = None
    access: bool | None = None


class Settings(Section):
    auth: Auth | None = None
    url: Text | None = None
    """The URL at which clients reach the gateway, such as https://mcp.example.com/mcp."""
    secret_keys: Names = []
    """Keys of 16 bytes or more, which encrypt what the gateway stores. The first encrypts, and all decrypt."""
    audit: Annotated[Audit, BeforeValidator(_as_path, json_schema_input_type=Audit | str)] | None = None
    lock: Text | None = None
    """A file from `duplex-mcp lock`. A tool that differs from it is withheld."""
    search: Annotated[Search | None, BeforeValidator(_switch, json_schema_input_type=Search | bool)] = None
    code: bool = False
    """Offer `run_code`, with which a model calls tools from a program."""
    limits: dict[str, int | float] = {}
    """Any of the fields of `Limits`, such as rate_limit."""
    metrics: Metrics | None = None
    log: Log | None = None
    drain_delay: Annotated[float, Field(ge=0, le=3600)] | None = None
    """Seconds after SIGTERM for which /readyz fails while calls are still served."""


class GatewayFile(Settings):
    """The configuration of `duplex-mcp gateway`."""

    mcpServers: dict[str, ServerEntry | OpenAPIEntry | SkillsEntry] = {}


OTHER_KEYS: dict[type[Section], frozenset[str]] = {
    GatewayFile: keys.HOST_FILE_KEYS,
    ServerEntry: keys.HOST_ENTRY_KEYS,
    OpenAPIEntry: frozenset({"disabled", "enabled", "description"}),
    SkillsEntry: frozenset({"disabled", "enabled", "description"}),
    Tool: keys.HOST_TOOL_KEYS,
}
"""The hosts' keys that may stand beside a model's own."""


class _Generator(GenerateJsonSchema):
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # None means that the key is absent

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made = super().model_schema(schema)
        made["properties"] |= {key: {} for key in sorted(OTHER_KEYS.get(schema["cls"], set()) - {*made["properties"]})}
        if schema["cls"] is GatewayFile:
            made["properties"]["servers"] = made["properties"]["mcpServers"]
        if schema["cls"] is ServerEntry:  # hosts have other forms of these
            properties = made["properties"]
            rule = {"anyOf": [properties["tools"]["additionalProperties"], {"type": ["boolean", "array"]}]}
            properties["tools"] |= {"type": ["object", "array", "string"], "additionalProperties": rule}
            properties["auth"]["type"] = ["string", "object"]
        return made | {"patternProperties": {keys.NOTE_PATTERN: {}}}


def json_schema() -> JSONObject:
    """The schema that docs/gateway.schema.json holds."""
    return {"$schema": _Generator.schema_dialect, **GatewayFile.model_json_schema(schema_generator=_Generator)}
