"""Check messages against the protocol's own schemas. Nothing here relies on generated code."""

import functools
import json

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from tests.support.needs import upstream_schemas

TASKS = "ext-tasks"
TASKS_SINCE = "2026-07-28"
USERS_OWN_SCHEMAS = {"inputSchema", "outputSchema"}


def check_message(message, revision, *, sender, answers=None):
    """Assert that a JSON-RPC message is valid in a revision, and holds no field that only other revisions know.

    `answers` is the method that a response answers. Of a method that no revision has, only the envelope is checked.
    """
    if "error" in message:
        _check_error(message, revision)
    elif "method" in message:
        _check_call(message, revision, sender)
    else:
        assert answers, "say which method this response answers"
        _validate(message, revision, _first(revision, "JSONRPCResultResponse", "JSONRPCResponse"))
        document, name = _result_definition(message["result"], revision, answers)
        _check(message["result"], document, [name, "Result"])


def check_value(value, revision, definition):
    """The same two checks, for a value of one named definition."""
    _check(value, revision, [definition])


@functools.cache
def revisions():
    return sorted(path.parent.name for path in upstream_schemas().glob("2*/schema.json"))


@functools.cache
def definitions(document):
    text = (upstream_schemas() / document / "schema.json").read_text(encoding="utf-8")
    schema = json.loads(text.replace('"#/definitions/', '"#/$defs/'))
    return schema.get("$defs") or schema["definitions"]


def _check_error(message, revision):
    if message.get("id") is None:
        # JSON-RPC answers an unreadable request with a null id, which no revision's schema can express.
        message = {**message, "id": 0}
    _validate(message, revision, _first(revision, "JSONRPCErrorResponse", "JSONRPCError"))
    for name, schema in definitions(revision).items():
        parts = _alternatives(schema.get("properties", {}).get("error", {}), revision)
        if any(part.get("properties", {}).get("code", {}).get("const") == message["error"]["code"] for part in parts):
            _check(message, revision, [name])


def _check_call(message, revision, sender):
    method, kind = message["method"], "Request" if "id" in message else "Notification"
    document = _document(method, revision)
    name = _methods(document).get(method)
    if name is None:
        assert not any(method in _methods(other) for other in revisions()), f"{revision} has no method {method}"
        _validate(message, revision, f"JSONRPC{kind}")
        return
    if document == revision:
        union = _alternatives(definitions(revision).get(sender.title() + kind, {}), revision)
        assert method in map(_method_of, union), f"in {revision} a {sender} sends no {kind.lower()} {method}"
    else:
        # The extension's schema leaves `_meta` to the revision.
        params = dict(message["params"])
        _check({"_meta": params.pop("_meta", {})}, revision, [f"{kind}Params"])
        message = {**message, "params": params}
    _check(message, document, [name, f"JSONRPC{kind}"])


def _result_definition(result, revision, method):
    if revision >= TASKS_SINCE and result.get("resultType") == "task":
        return TASKS, "CreateTaskResult"
    if result.get("resultType") == "input_required" and "InputRequiredResult" in definitions(revision):
        return revision, "InputRequiredResult"
    document = _document(method, revision)
    request = _methods(document).get(method, "")
    return document, _first(document, request.removesuffix("Request") + "Result", "Result")


def _document(method, revision):
    is_extension = revision >= TASKS_SINCE and method in _methods(TASKS) and method not in _methods(revision)
    return TASKS if is_extension else revision


def _first(document, *names):
    return next(name for name in names if name in definitions(document))


def _method_of(schema):
    return schema.get("properties", {}).get("method", {}).get("const")


@functools.cache
def _methods(document):
    return {
        method: name
        for name, schema in definitions(document).items()
        for part in schema.get("allOf", [schema])
        if (method := _method_of(part)) and name != "ClientNotification"
    }


@functools.cache
def _validator(document, name):
    return Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": definitions(document)})


def _validate(value, document, name):
    error = best_match(_validator(document, name).iter_errors(value))
    assert error is None, f"not a valid {name} of {document}: at {error.json_path}, {error.message[:500]}"


def _check(value, document, names):
    for name in names:
        _validate(value, document, name)
    own = [{"$ref": f"#/$defs/{name}"} for name in names]
    others = {other: [] for other in revisions() if other != (TASKS_SINCE if document == TASKS else document)}
    leaks = list(_leaks(value, document, own, others, "$"))
    assert not leaks, f"fields that {document} does not have: {', '.join(leaks)}"


def _alternatives(schema, document, names=None):
    """Every plain schema that a schema is made of. The names of the definitions on the way are added to `names`."""
    if not isinstance(schema, dict):
        return []
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if names is not None:
            names.add(name)
        return _alternatives(definitions(document).get(name), document, names)
    parts = schema.get("anyOf") or schema.get("allOf")
    return [each for part in parts for each in _alternatives(part, document, names)] if parts else [schema]


def _candidates(value, schemas, document, names=None):
    """The alternatives whose tags don't contradict the value."""

    def fits(schema):
        fields = schema.get("properties", {}) if isinstance(value, dict) else {}
        tags = {key: fields[key] for key in ("type", "method", "mode") if key in fields and key in value}
        return all(value[key] in tag.get("enum", [tag.get("const", value[key])]) for key, tag in tags.items())

    return [each for schema in schemas for each in _alternatives(schema, document, names) if fits(each)]


def _leaks(value, document, own, others, path):
    """Walk a value beside its own schemas, and beside those that other revisions have at that place or by that name."""
    if not isinstance(value, dict | list):
        return
    names = set()
    own = _candidates(value, own, document, names)
    namesakes = [{"$ref": f"#/$defs/{name}"} for name in names]
    others = {other: _candidates(value, schemas + namesakes, other) for other, schemas in others.items()}
    # Every revision allows `_meta` on params and results, whether or not its schema says so.
    allows_meta = path.endswith(".params") or any(name.endswith(("Params", "Result")) for name in names)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if key in USERS_OWN_SCHEMAS and _declares(own, key):
            continue
        is_own = _declares(own, key) or (key == "_meta" and allows_meta)
        if not is_own and any(_declares(schemas, key) for schemas in others.values()):
            yield f"{path}.{key}"
        else:
            inner = {other: _inside(schemas, key) for other, schemas in others.items()}
            yield from _leaks(item, document, _inside(own, key), inner, f"{path}.{key}")


def _declares(schemas, key):
    return any(key in schema.get("properties", {}) for schema in schemas)


def _inside(schemas, key):
    if isinstance(key, int):
        return [schema.get("items") for schema in schemas]
    return [schema.get("properties", {}).get(key, schema.get("additionalProperties")) for schema in schemas]
