"""The tools among which a search looks. Each has its own combination of four words."""

import os
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

SYSTEMS = """billing calendar chat compute contacts database design docs email finance forms hiring inventory legal
maps marketing media monitoring network payroll sales security shipping storage support travel video warehouse"""
THINGS = """account alert archive badge budget channel comment contract coupon dashboard device draft folder invoice
label ledger member order policy project receipt report schedule snapshot template ticket token webhook"""
VERBS = "list get create update delete copy export approve"
PLACES = "team customer region partner"


def described(tools: int) -> Iterator[tuple[str, str]]:
    """Names and descriptions."""
    for place, system, thing, verb in islice(product(*map(str.split, (PLACES, SYSTEMS, THINGS, VERBS))), tools):
        summary = f"{verb.capitalize()} the {thing} of a {place} in {system}"
        yield f"{system}_{verb}_{place}_{thing}", f"{summary}. The caller needs access to the {thing}."


def entries() -> Iterator[dict[str, Any]]:
    """As many definitions as the variable BENCH_TOOLS says."""
    for name, description in described(int(os.environ["BENCH_TOOLS"])):
        properties = {
            "id": {"type": "string", "description": f"The id of the {name.rpartition('_')[2]}."},
            "fields": {"type": "array", "items": {"type": "string"}, "description": "The fields to return."},
            "format": {"type": "string", "enum": ["short", "full"], "default": "short"},
        }
        schema = {"type": "object", "properties": properties, "required": ["id"]}
        yield {"name": name, "description": description, "inputSchema": schema}
