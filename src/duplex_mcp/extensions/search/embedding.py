"""Ranking by meaning, with WordLlama: a table that has one vector for each piece of a word."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Vector: TypeAlias = NDArray[np.float32]

DIMENSIONS = 256
HEAD_DIMENSIONS, FINALISTS = 64, 128
"""The model was trained so that a vector's start is a rough vector too. Those choose the tools to compare in full."""
WORDS_WEIGHT, LIKENESS_WEIGHT = 0.5, 2.0  # of the best match of words, and of a cosine of 1
LEAST_LIKENESS = 0.1  # of a tool that has no word of the query
SCALE = 2000
"""Vectors hold whole numbers and are this long. Their products are then exact in whatever order they are summed, so
one tool's score never depends on which others are stored beside it."""


class Model:
    """The model's two files are read from its package. Importing that would configure logging, and could download."""

    def __init__(self) -> None:
        package = distribution("wordllama")
        tokenizer = package.locate_file("wordllama/tokenizers/l2_supercat_tokenizer_config.json")
        weights = package.locate_file(f"wordllama/weights/l2_supercat_{DIMENSIONS}.safetensors")
        self._tokenizer = Tokenizer.from_file(str(tokenizer)).compile()
        self._table = load_file(str(weights))["embedding.weight"]
        self.vector_of = lru_cache(maxsize=10_000)(self._sum_of_pieces)

    def _sum_of_pieces(self, word: str) -> Vector:
        pieces = self._tokenizer.encode(word, add_special_tokens=False).ids
        vector: Vector = self._table[[] if word.isdigit() else pieces].sum(axis=0, dtype=np.float32)
        return vector

    def new_vectors(self) -> "Vectors":
        return Vectors(self)


@cache
def load_model() -> Model:
    return Model()


class Vectors:
    """One row for each tool, in the order in which they were added."""

    def __init__(self, model: Model) -> None:
        self._vector_of = model.vector_of
        self._rows: Vector = np.empty((256, DIMENSIONS), np.float32)
        self._heads: Vector = np.empty((256, HEAD_DIMENSIONS), np.float32)
        self._count = 0

    def add(self, fields: Iterable[Sequence[str]], weights: Iterable[float]) -> None:
        """Each field counts by its weight, however many words it has."""
        vector = np.zeros(DIMENSIONS, np.float32)
        for words, weight in zip(fields, weights, strict=True):
            if words:
                vector += _with_length(weight, np.add.reduce([*map(self._vector_of, words)]))
        if self._count == len(self._rows):
            self._rows, self._heads = (np.concatenate([each, each]) for each in (self._rows, self._heads))
        self._rows[self._count], self._heads[self._count] = _rounded(vector), _rounded(vector[:HEAD_DIMENSIONS])
        self._count += 1

    def best(
        self,
        words: Mapping[str, float],
        rows: Sequence[int],
        matches: Sequence[tuple[Sequence[int], Sequence[float]]],
        count: int,
    ) -> list[tuple[int, float]]:
        """The best places in `rows`, with their scores, for a query's weighted words and the matches of its terms."""
        by_words: NDArray[np.number] = np.zeros(len(rows))
        if matches:
            places, scores = map(np.concatenate, zip(*matches, strict=True))
            by_words = np.bincount(places, scores, len(rows))
        query = np.vecdot(np.array([*map(self._vector_of, words)]).T, np.array([*words.values()], np.float32))
        by_words, stored = WORDS_WEIGHT / (by_words.max() or 1.0) * by_words, np.asarray(rows)
        weight = LIKENESS_WEIGHT / SCALE**2
        # `vecdot`, since a matrix product would wake a thread for each core, which costs more than it saves.
        rough = np.vecdot(self._heads[: self._count], _rounded(query[:HEAD_DIMENSIONS]))[stored]
        found = _highest(by_words + weight * rough, FINALISTS)
        products, by_words = np.vecdot(self._rows[stored[found]], _rounded(query)), by_words[found]
        total = np.where(
            (by_words > 0) | (products >= LEAST_LIKENESS * SCALE**2), by_words + weight * products, -np.inf
        )
        best = _highest(total, count)
        return [each for each in zip(found[best].tolist(), total[best].tolist(), strict=True) if each[1] > -np.inf]


def _highest(scores: NDArray[np.number], count: int) -> NDArray[np.intp]:
    """The places of the highest scores, in their order. Of equal scores, the first are taken."""
    if len(scores) <= count:
        return np.arange(len(scores))
    least = np.partition(scores, -count)[-count]
    higher = np.flatnonzero(scores > least)
    return np.sort(np.concatenate([higher, np.flatnonzero(scores == least)[: count - len(higher)]]))


def _rounded(vector: Vector) -> Vector:
    return np.rint(_with_length(SCALE, vector))


def _with_length(length: float, vector: Vector) -> Vector:
    return vector * (length / (float(np.vecdot(vector, vector)) ** 0.5 or 1.0))
