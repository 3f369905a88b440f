"""The imports that give one import column its value in each row, classified by their call sites in the row's file.

A hash bucket counts other names in each file, and one function is the runtime's in one file and the program's in
another. The difference between two rows is therefore explained by the imports that only one of their files has.
"""

from collections.abc import Iterable

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.taxonomy import CONCEPTS
from dehusk.evidence.located.hit_counts import HitClassifier
from dehusk.rules.locations import HitContext

NO_FILE = -1


class RowImports:
    """The hits of one import, DLL or import bucket in each of `row_count` table rows."""

    def __init__(self, row_count: int, classify_hit: HitClassifier) -> None:
        self._set_indices = np.full(row_count, NO_FILE, np.int32)
        self._index_by_set: dict[frozenset[HitContext], int] = {}  # most files repeat another file's set
        self._classify_hit = classify_hit

    def add_file(self, rows: list[int], contexts: Iterable[HitContext]) -> None:
        """Record the hit `contexts` of the file that `rows` describe."""
        index = self._index_by_set.setdefault(frozenset(contexts), len(self._index_by_set))
        for row in rows:
            self._set_indices[row] = index

    def compute_pair_shares(self, holder_rows: Array, other_rows: Array) -> Array:
        """Return the (pairs, concepts) shares of the imports in which the files of each pair differ.

        `holder_rows` have the larger value. A line is zero if a row has no file, or no differing import is conclusive.
        """
        sets = list(self._index_by_set)
        distinct_pairs, inverse = np.unique(self._set_indices[[holder_rows, other_rows]], axis=1, return_inverse=True)
        shares = np.zeros((distinct_pairs.shape[1], len(CONCEPTS)))
        for pair_shares, (holder_index, other_index) in zip(shares, distinct_pairs.T.tolist(), strict=True):
            if NO_FILE in (holder_index, other_index):
                continue
            holder, other = sets[holder_index], sets[other_index]
            # In a signed bucket, an import of the other file can cancel one that both files have.
            contexts = _subtract_imports(holder, other) or _subtract_imports(other, holder)
            for context in sorted(contexts, key=repr):  # a fixed order of summation
                if not context.is_inconclusive:
                    for concept, share in self._classify_hit(context).concept_shares.items():
                        pair_shares[CONCEPTS.index(concept)] += share
        totals = shares.sum(axis=1, keepdims=True)
        return np.asarray(shares / np.where(totals > 0, totals, 1))[inverse.ravel()]


def _subtract_imports(contexts: frozenset[HitContext], others: frozenset[HitContext]) -> list[HitContext]:
    """Return the `contexts` whose library and function name is not among `others`, whichever code calls it."""
    names = {(context.library.lower(), context.text) for context in others}
    return [context for context in contexts if (context.library.lower(), context.text) not in names]
