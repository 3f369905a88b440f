"""The concept shares of one feature in each table row, from the hits in that row's own file.

A function's name can be a runtime's import in one file and the program's own call in another, so the average over the
files misdescribes both.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.taxonomy import CONCEPTS, Concept

SHARE_STEPS = 16  # shares are rounded to this fraction, which bounds the number of distinct vectors


class RowShares:
    """Stores each distinct share vector once, and an index into them for each of `row_count` rows."""

    def __init__(self, row_count: int) -> None:
        self._indices = np.zeros(row_count, np.uint32)
        self._index_by_vector = {(0,) * len(CONCEPTS): 0}
        self._targets = np.eye(len(CONCEPTS))

    def set_shares(self, rows: Sequence[int], shares: Mapping[Concept, float]) -> None:
        vector = _round_shares(tuple(shares.items()))
        for row in rows:
            self._indices[row] = self._index_by_vector.setdefault(vector, len(self._index_by_vector))

    def move_concepts(self, sources: Sequence[Concept], target: Concept) -> None:
        """Count the shares of `sources` as `target` in every row."""
        self._targets[[CONCEPTS.index(source) for source in sources]] = np.eye(len(CONCEPTS))[CONCEPTS.index(target)]

    def get_shares(self, rows: Array) -> Array:
        """Return the (rows, concepts) shares. A row without a file, or without a conclusive hit, has zeros."""
        vectors = np.array(list(self._index_by_vector)) @ self._targets
        return np.asarray(vectors / np.maximum(vectors.sum(axis=1, keepdims=True), 1))[self._indices[rows]]


@lru_cache(1 << 12)
def _round_shares(shares: tuple[tuple[Concept, float], ...]) -> tuple[int, ...]:
    return tuple(round(SHARE_STEPS * dict(shares).get(concept, 0)) for concept in CONCEPTS)
