"""Matching URIs against RFC 6570 templates. The library parses a template, but only expands it."""

import re
from urllib.parse import parse_qs, unquote

from uritemplate import URITemplate

_SEGMENT, _PATH = "[^/?#]+", "[^?#]+"

# For each operator: what comes before a variable, and what its value may hold.
_OPERATORS = {"": ("", _SEGMENT), "+": ("", _PATH), "/": ("/", _SEGMENT), ".": (".", "[^/?#.]+"), "#": ("#", ".+")}


class Template:
    """Understands {id}, {+path}, {path*}, {/segment}, {.extension}, {#fragment} and {?optional,query}."""

    def __init__(self, template: str) -> None:
        self.path_names: list[str] = []
        self.query_names: list[str] = []
        pattern, rest = "", template
        for expression in URITemplate(template).variables:
            literal, _, rest = rest.partition(f"{{{expression.original}}}")
            pattern += re.escape(literal)
            operator = expression.operator.value
            if operator in ("?", "&"):
                self.query_names += expression.variable_names
                continue
            if operator not in _OPERATORS or self.query_names:
                raise ValueError(f"{{{expression.original}}} in {template!r} cannot be matched")
            lead, value = _OPERATORS[operator]
            groups = [f"({_PATH if options['explode'] else value})" for _, options in expression.variables]
            pattern += re.escape(lead) + re.escape(lead or ",").join(groups)
            self.path_names += expression.variable_names
        if "{" in rest or "}" in rest or (self.query_names and rest):
            raise ValueError(f"{template!r} is not a URI template that can be matched")
        self._pattern = re.compile(pattern + re.escape(rest))

    def match(self, uri: str) -> dict[str, str] | None:
        path, _, query = uri.partition("?") if self.query_names else (uri, "", "")
        found = self._pattern.fullmatch(path)
        if found is None:
            return None
        values = {name: unquote(value) for name, value in zip(self.path_names, found.groups(), strict=True)}
        # Such values often become file paths.
        if any("\0" in value or ".." in re.split(r"[/\\]", value) for value in values.values()):
            return None
        given = parse_qs(query.replace("+", "%2B"), keep_blank_values=True)
        return values | {name: given[name][-1] for name in self.query_names if name in given}
