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
        self._count = 0

    def add(self, fields: Iterable[Sequence[str]], weights: Iterable[float]) -> None:
        """Each field counts by its weight, however many words it has."""
        vector = np.zeros(DIMENSIONS, np.float32)
        for words, weight in zip(fields, weights, strict=True):
            if words:
                vector += _with_length(weight, np.add.reduce([*map(self._vector_of, words)]))
        if self._count == len(self._rows):
            self._rows = np.concatenate([self._rows, np.empty_like(self._rows)])
        self._rows[self._count] = np.rint(_with_length(SCALE, vector))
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
        # A matrix product would wake a thread for each core, which costs more than it saves.
        products = np.vecdot(self._rows[: self._count], np.rint(_with_length(SCALE, query)))
        likeness = products[np.asarray(rows)] / SCALE**2
        total = WORDS_WEIGHT / (by_words.max() or 1.0) * by_words + LIKENESS_WEIGHT * likeness
        found = np.flatnonzero((by_words > 0) | (likeness >= LEAST_LIKENESS))
        if len(found) > count:
            found = found[total[found] >= np.partition(total[found], -count)[-count]]
        found = found[np.argsort(-total[found], kind="stable")[:count]]
        return list(zip(found.tolist(), total[found].tolist(), strict=True))


def _with_length(length: float, vector: Vector) -> Vector:
    return vector * (length / (float(np.vecdot(vector, vector)) ** 0.5 or 1.0))
