"""Ranking a caller's tools for a query.

Each definition is read once, into a `Corpus` that all callers share. A caller's `Index` takes every statistic from that
caller's own tools, so a hidden tool changes no score.
"""

from __future__ import annotations

import heapq
import math
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from duplex_mcp.extensions.search.words import gist, prefix_of, stem, words_of
from duplex_mcp.protocol.jsonrpc import JSONObject
from duplex_mcp.server.features.tool_list import ListedTool, in_turns

if TYPE_CHECKING:
    from duplex_mcp.extensions.search.embedding import Model, Vectors

MAX_FIELD_LENGTH = 8000  # characters that are read of a query, a description, or all parameters together
MAX_QUERY_WORDS = 128
MAX_LABEL_LENGTH = 200
MAX_SCHEMA_NODES = 2000

# A tool has three fields: its name and title, its description, and its parameters.
WORD_WEIGHTS = (2.5, 1.0, 0.6)
MEANING_WEIGHTS = (0.8, 1.0, 0.4)
SATURATION, LENGTH_BIAS = 1.2, 0.4  # BM25's k1 and b
PREFIX_WEIGHT = 0.5
LABEL_WEIGHT = 0.3
"""What a tool gains if the query has all of its name or title. It puts `create_issue` before `create_issue_comment`."""
CANDIDATES = 20


class _Postings(NamedTuple):
    """The rows of the tools that have a term, and how often each of their fields has it."""

    rows: array[int]
    counts: tuple[array[int], ...]


class Corpus:
    """The terms and vectors of tools. It only grows, so it is replaced once most of its tools are gone."""

    def __init__(self, model: Model | None) -> None:
        self.row_of = WeakKeyDictionary[ListedTool, int]()
        self.postings = defaultdict[str, _Postings](lambda: _Postings(array("i"), tuple(array("H") for _ in range(3))))
        self.lengths: list[tuple[int, ...]] = []
        self.labels: list[list[frozenset[str]]] = []
        self.vectors: Vectors | None = model.new_vectors() if model else None

    @property
    def is_mostly_gone(self) -> bool:
        return len(self.lengths) > 2 * len(self.row_of) + 1000

    def row(self, tool: ListedTool) -> int:
        if (row := self.row_of.get(tool)) is not None:
            return row
        title, *texts = _texts_of(tool.entry())
        fields = [words_of(text[:MAX_FIELD_LENGTH]) for text in (f"{tool.name} {title}", *texts)]
        name, description, parameters = counts = [_counted(words) for words in fields]
        if self.vectors:
            self.vectors.add(fields, MEANING_WEIGHTS)
        row = self.row_of[tool] = len(self.lengths)
        for term in {*name, *description, *parameters}:
            postings = self.postings[term]
            postings.rows.append(row)
            for column, field in zip(postings.counts, counts, strict=True):
                column.append(min(field.get(term, 0), 1000))
        self.lengths.append(tuple(map(len, fields)))
        title = title or texts[0].partition("\n")[0].partition(". ")[0]
        labels = [gist(words_of(text[:MAX_LABEL_LENGTH], joined=False)) for text in (tool.name, title)]
        self.labels.append([label for label in labels if label])
        return row


def _counted(words: Sequence[str]) -> Counter[str]:
    stems = [*map(stem, words)]
    return Counter([*stems, *filter(None, map(prefix_of, stems))])


def _texts_of(entry: JSONObject) -> tuple[str, str, str]:
    """A definition's title, description and parameters."""
    title = entry.get("title") or (entry.get("annotations") or {}).get("title") or ""
    parameters = " ".join(_texts_in(entry.get("inputSchema")))
    return str(title), str(entry.get("description") or ""), parameters


def _texts_in(schema: object) -> Iterator[str]:
    """The names, descriptions and choices of a schema's parameters, the outermost first."""
    nodes = deque([schema])
    for _ in range(MAX_SCHEMA_NODES):
        if not nodes:
            return
        if isinstance(node := nodes.popleft(), list):
            nodes += node
        elif isinstance(node, dict):
            for keyword, value in node.items():
                if keyword == "description" and isinstance(value, str):
                    yield value
                elif keyword == "enum" and isinstance(value, list):
                    yield from (choice for choice in value[:100] if isinstance(choice, str))
                elif keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
                    yield from value
                    nodes += value.values()
                elif keyword in ("items", "anyOf", "oneOf", "allOf"):
                    nodes.append(value)


class _Match(NamedTuple):
    """The places, in a caller's list, of the tools that have a stem or its prefix, and the score of each."""

    places: array[int]
    scores: array[float]
    is_exact: bool
    """Whether any has the stem itself."""


_NO_MATCH = _Match(array("q"), array("d"), False)


class Index:
    """One list of tools. The scores for a term are worked out when it is first asked for."""

    def __init__(self, corpus: Corpus, tools: Sequence[ListedTool], rows: Sequence[int]) -> None:
        self._corpus = corpus
        self._tools = tools
        self._rows = array("q", rows)
        self._place_of = {row: place for place, row in enumerate(rows)}
        totals = [sum(column) for column in zip(*map(corpus.lengths.__getitem__, rows), strict=True)]
        self._bias_per_word = [LENGTH_BIAS * len(rows) / (total or 1) for total in totals]
        self._matches: dict[str, _Match] = {}

    @classmethod
    async def build(cls, corpus: Corpus, tools: Sequence[ListedTool]) -> Index:
        return cls(corpus, tools, [corpus.row(tool) async for some in in_turns(tools, 2) for tool in some])

    async def search(self, query: str, limit: int) -> list[ListedTool]:
        """The best tools first. Those that score the same keep the order of the list."""
        words = [*dict.fromkeys(words_of(query[:MAX_FIELD_LENGTH]))][:MAX_QUERY_WORDS]
        if not (words and self._tools):
            return []
        stems = [*map(stem, words)]
        if unread := [each for each in stems if each not in self._matches]:
            async for (each,) in in_turns(unread, 1):
                self._read_match(each)
        found = [self._matches.get(each) or self._matches.get(prefix_of(each), _NO_MATCH) for each in stems]
        matches = [
            (match.places, match.scores) for match in dict(zip(stems, found, strict=True)).values() if match.places
        ]
        if vectors := self._corpus.vectors:
            # A word that no tool has is often a value, such as a name or a place, and not what is to be done with it.
            weighted = {word: 1.0 if match.is_exact else 0.5 for word, match in zip(words, found, strict=True)}
            best = vectors.best(weighted, self._rows, matches, CANDIDATES)
        else:
            best = _best_by_words(matches)
        asked, ranked = gist(words), []
        for place, score in best:
            share = 0.0
            for label in self._corpus.labels[self._rows[place]]:
                share = max(share, len(label & asked) / len(label))
            ranked.append((-score - LABEL_WEIGHT * share**2, place))
        return [self._tools[place] for _, place in sorted(ranked)[:limit]]

    def _read_match(self, term: str) -> None:
        """A stem that no tool has is kept only under its prefix, since callers can think of any number of those."""
        exact, prefix = self._scores(term), prefix_of(term)
        if not exact and prefix in self._matches:
            return
        scores = {place: PREFIX_WEIGHT * score for place, score in self._scores(prefix).items()} if prefix else {}
        for place, score in exact.items():
            scores[place] = scores.get(place, 0.0) + score
        if scores:
            self._matches[term if exact else prefix] = _Match(
                array("q", scores), array("d", scores.values()), bool(exact)
            )

    def _scores(self, term: str) -> dict[int, float]:
        """The BM25F score of each tool that has a term, by its place."""
        if (postings := self._corpus.postings.get(term)) is None:
            return {}
        scores, lengths, place_of = {}, self._corpus.lengths, self._place_of
        (name_weight, text_weight, parameter_weight), base = WORD_WEIGHTS, 1 - LENGTH_BIAS
        name_bias, text_bias, parameter_bias = self._bias_per_word
        for row, in_name, in_text, in_parameters in zip(postings.rows, *postings.counts, strict=True):
            if (place := place_of.get(row)) is not None:
                name_length, text_length, parameters_length = lengths[row]
                frequency = (
                    name_weight * in_name / (base + name_bias * name_length)
                    + text_weight * in_text / (base + text_bias * text_length)
                    + parameter_weight * in_parameters / (base + parameter_bias * parameters_length)
                )
                scores[place] = frequency / (frequency + SATURATION)
        rarity = math.log(1 + (len(self._rows) - len(scores) + 0.5) / (len(scores) + 0.5))
        return {place: rarity * score for place, score in scores.items()}


def _best_by_words(matches: Sequence[tuple[Sequence[int], Sequence[float]]]) -> list[tuple[int, float]]:
    """The best places, each with its share of the best score."""
    totals: dict[int, float] = {}
    for places, scores in matches:
        for place, score in zip(places, scores, strict=True):
            totals[place] = totals.get(place, 0.0) + score
    if not totals:
        return []
    least = heapq.nlargest(CANDIDATES, totals.values())[-1]
    best = sorted((-score, place) for place, score in totals.items() if score >= least)[:CANDIDATES]
    return [(place, score / best[0][0]) for score, place in best]
