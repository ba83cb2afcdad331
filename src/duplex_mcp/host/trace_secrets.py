"""Finding the secrets in a message that is to be printed: by their names, their schemas and their looks.

A secret that was found once is masked wherever it appears later, as when a tool repeats its argument.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from urllib.parse import unquote

from duplex_mcp.openapi.masking import MASK, Masker, secret_parts
from duplex_mcp.protocol.jsonrpc import META_CALL_TOKEN
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server.features.uri_template import Template

MAX_REMEMBERED = 500
MIN_REMEMBERED_LENGTH = 4
MAX_SEARCHED = 20_000
"""The characters of one string that are searched. Fewer than these are printed."""

_SECRET_NAME = re.compile(
    r"(\b(pass|pw|pwd|pin|otp|totp|cv[cv]|auth|jwt|sig|pat|dsn)|pass ?(word|wd|phrase|code)s?|secrets?|token"
    r"|credentials?|authorization|cookies?|signature"
    r"|(?<!primary )(?<!foreign )(?<!sort )(?<!public )(?<=[a-z] )keys?|(api|access|private|secret) ?keys?"
    r"|(access|refresh|api|auth) tokens|bearer|connection string|session id|request state|card number)"
    r"( (value|hash|base|string|text|pem|confirm|confirmation|repeat|again|old|new|\d+))*$"
)
_SECRET_WORDS = re.compile(
    r"(?i)pass ?(word|phrase|code)|secret|credential|token\b|(\b|_)(key|pin|t?otp|cv[cv]|2fa|mfa)\b|api ?key"
    r"|card number|(verification|security|recovery|access|login|time|digit) code"
)
_SECRET_HEADER = re.compile(r"(?i)(proxy-)?authorization|(set-)?cookie|x-[\w-]{0,64}(key|token|secret)")
_PLAIN_NAMES = frozenset({"progressToken", META_CALL_TOKEN})
_SCHEMAS = frozenset({"inputSchema", "outputSchema", "requestedSchema"})
_BY_ID = frozenset({"inputRequests", "inputResponses", "capabilities"})  # their keys do not name a value
_VALUES_IN_SCHEMA = frozenset({"default", "const", "examples"})
_SECRET_LOOKS = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?P<key>[^-]+)"
    r"|\b(?:Bearer|Basic|DPoP) (?=[\w.~+/-]{0,64}[\d._-])(?P<scheme>[\w.~+/=-]{8,})"
    r"|://[^\s/:@]{0,256}:(?P<password>[^\s/]{1,256})@|://(?P<user>[\w.~%-]{20,256})@"
    r"|(?<![\w-])(?P<known>(?:eyJ[\w-]{8,}\.|sk[-_]|gh[oprsu]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza)[\w.-]{12,})"
    r"|(?:\bcurl\b[^\n]{0,256}? -u|--user)[ =][\"']?[^\s:]{1,256}:(?P<basic>[^\s\"']{1,256})"
    r"|[?&]key=(?P<short>[\w.~%-]{6,})"
    r"|hooks\.slack\.com/services/(?P<slack>[\w/]{8,256})|/api/webhooks/(?P<discord>[\w/-]{20,256})"
    r"|[?&][\w.-]{1,64}=(?=[\w.~%-]{0,64}\d)(?P<query>[\w.~%-]{20,})"
)
_ELEMENT = re.compile(r"<([\w:-]{1,64})>([^<]{1,2048})</")
_COOKIES = re.compile(r"""(?i)(?<![\w-])cookie: ?([\w.-]{1,64}=[^\r\n"']{1,2048})""")
_NAMED_IN_TEXT = re.compile(
    r"""(?<![\w-])(?:(?=--)|(?=[\w-]{1,64}(?:["']?(?:=|[ \t]{0,40}[:=][ \t])|["']:)))([\w-]{1,64})["']?"""
    r"(?:[ \t]{0,40}[:=][ \t]{0,40}| )"
    r"""(?=(?i:(?:Bearer|Basic|DPoP|Token|ApiKey) )?(?:"([^"\n]+)|'([^'\n]+)|([^\s"'&,;]{1,2048})))"""
)


class Secrets:
    """The secrets that one process has seen."""

    def __init__(self) -> None:
        self._settings: set[str] = set()
        self._recent: dict[str, None] = {}
        self._declared: set[str] = set()
        """The names of properties that a schema marks as passwords, or as write-only."""
        self._asked: set[str] = set()
        """The fields of forms that ask for a secret. They are masked only in answers, as `value` is a common name."""
        self._templates: dict[str, Template] = {}
        """The resource templates that have a secret variable."""
        self._masker: Masker | None = None

    def note_settings(self, settings: Iterable[tuple[str, str]]) -> None:
        """These are not forgotten while there is room."""
        for name, value in settings:
            is_secret = name not in ("PWD", "OLDPWD") and self._is_secret(name)
            for secret in [value.rpartition(" ")[2], *secret_parts(value)] if is_secret else self._found_in(value):
                if len(self._settings) < MAX_REMEMBERED and len(secret) >= MIN_REMEMBERED_LENGTH:
                    self._masker = self._masker if secret in self._settings else None
                    self._settings.add(secret)
                else:
                    self._remember(secret)

    def note_fields(self, names: Iterable[str]) -> None:
        """Learn of a form's fields whose answers are secret."""
        self._asked.update(islice(names, max(0, MAX_REMEMBERED - len(self._asked))))

    def masked(self, value: object) -> object:
        """A copy of JSON data without the secrets that it gives away. Pass each string of it through `text` too."""
        return self._without_named(value)

    def text(self, text: str) -> str:
        """A text without the secrets that are known from elsewhere."""
        self._masker = self._masker or Masker(map(_encodable, [*self._settings, *self._recent]))
        return self._masker.text(_encodable(text))

    def _is_secret(self, name: str) -> bool:
        words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z\d])", " ", name[-100:]).lower().strip()
        return name in self._declared or (name not in _PLAIN_NAMES and bool(_SECRET_NAME.search(words)))

    def _without_named(self, value: object, is_secret: bool = False, has_names: bool = True) -> object:
        if isinstance(value, dict):
            self._note_question(value)
            self._note_template(value)
            # A header or a variable may come as {"name": ..., "value": ...}.
            if "value" in value and any(self._is_secret(str(value.get(key))) for key in ("name", "key")):
                value = {**value, "value": self._without_named(value["value"], True)}
            if "action" in value and isinstance(answers := value.get("content"), dict):
                answers = {key: self._without_named(each, key in self._asked) for key, each in answers.items()}
                value = {**value, "content": answers}
            return {
                key: self._schema(each, "")
                if key in _SCHEMAS and not is_secret
                else self._without_named(each, is_secret or (has_names and self._is_secret(key)), key not in _BY_ID)
                for key, each in value.items()
            }
        if isinstance(value, list):  # it may be a command line, where a secret follows its option
            options = (isinstance(each, str) and each.startswith("--") and self._is_secret(each) for each in value)
            is_header = len(value) == 2 and isinstance(value[0], str) and bool(_SECRET_HEADER.fullmatch(value[0]))
            pairs = zip(value, [False, True] if is_header else [False, *options], strict=False)
            return [self._without_named(each, is_secret or follows_option) for each, follows_option in pairs]
        if is_secret and value not in (None, MASK) and not isinstance(value, bool):
            self._remember(str(value))
            return MASK
        if isinstance(value, str):
            if value.startswith(("{", "[")) and len(value) <= MAX_SEARCHED:  # as a tool repeats its structured content
                with suppress(ValueError):
                    if (inner := self._without_named(parsed := json.loads(value))) != parsed:
                        return json.dumps(inner, ensure_ascii=False)
            value = self._without_variables(value[:MAX_SEARCHED])
            for secret in self._found_in(value):
                value = value.replace(secret, MASK)
                if not secret.isalpha():  # a word may only be the start of a sentence, as in "token: Field required"
                    self._remember(secret)
        return value

    def _note_template(self, entry: dict[str, object]) -> None:
        if isinstance(text := entry.get("uriTemplate"), str) and len(self._templates) < MAX_REMEMBERED:
            with suppress(ValueError):
                template = Template(text[:MAX_SEARCHED])
                if any(map(self._is_secret, [*template.path_names, *template.query_names])):
                    self._templates[text] = template

    def _without_variables(self, uri: str) -> str:
        """A template's arguments arrive with no names, as parts of a URI. Any other text stays as it is."""
        for template in () if uri in self._templates else self._templates.values():
            for name, value in (template.match(normal_uri(_encodable(uri))) or {}).items():
                parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
                for secret in filter(None, parts) if self._is_secret(name) else ():
                    self._remember(secret)
                    uri = uri.replace(secret, MASK) if secret in uri else unquote(uri).replace(secret, MASK)
        return uri

    def _note_question(self, question: dict[str, object]) -> None:
        """A form cannot mark a password, so only its words tell. With one field, the question is about that one."""
        schema = question.get("requestedSchema")
        if not (isinstance(schema, dict) and isinstance(fields := schema.get("properties"), dict)):
            return
        for name, field in fields.items():
            if isinstance(field, dict) and field.get("type") != "boolean" and not {"enum", "oneOf"} & field.keys():
                words = [field.get("title"), field.get("description"), len(fields) == 1 and question.get("message")]
                if _SECRET_WORDS.search(str(words)[:MAX_SEARCHED]):
                    self.note_fields([name])

    def _schema(self, schema: object, name: str) -> object:
        """A schema names secrets, and holds one only as a default or an example."""
        if isinstance(schema, list):
            return [self._schema(each, name) for each in schema]
        if not isinstance(schema, dict):
            return schema
        is_declared = schema.get("format") == "password" or schema.get("writeOnly") is True
        if is_declared and name and len(self._declared) < MAX_REMEMBERED:
            self._declared.add(name)
        masked: dict[str, object] = {}
        for key, each in schema.items():
            if key == "properties" and isinstance(each, dict):
                masked[key] = {inner: self._schema(member, inner) for inner, member in each.items()}
            elif key in _VALUES_IN_SCHEMA:
                masked[key] = self._without_named(each, self._is_secret(name))
            else:
                masked[key] = self._schema(each, name)
        return masked

    def _found_in(self, text: str) -> list[str]:
        found = [match[match.lastgroup or 0] for match in _SECRET_LOOKS.finditer(text)]
        named = (match for match in _NAMED_IN_TEXT.finditer(text) if self._is_secret(match[1]))
        found += [part for cookies in _COOKIES.findall(text) for part in secret_parts(cookies)]
        found += [value for name, value in _ELEMENT.findall(text) if self._is_secret(name)]
        return [*found, *(match[2] or match[3] or match[4] for match in named)][:MAX_REMEMBERED]

    def _remember(self, secret: str) -> None:
        secret = secret[:2048]  # no more of a string is printed
        if len(secret) < MIN_REMEMBERED_LENGTH:
            return
        if self._recent.pop(secret, True):
            self._masker = None
        self._recent[secret] = None
        if len(self._recent) > MAX_REMEMBERED:
            del self._recent[next(iter(self._recent))]


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
