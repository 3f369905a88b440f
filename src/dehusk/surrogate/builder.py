"""Fit CART trees to subsets of one matrix's rows, and measure their agreement."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, pack_bits, split_into_batches
from dehusk.core.errors import InputError
from dehusk.core.matrix import Matrix
from dehusk.kernels import cart
from dehusk.kernels.bit_matrix import gather_transposed_rows
from dehusk.kernels.cart import MAX_SLOTS, encode_sort_keys
from dehusk.runtime.threads import map_in_threads
from dehusk.surrogate.tree import Tree

MAX_THRESHOLD_FLAGS = 64  # of one column, which then takes no more memory than its sort keys
PROBED_ROW_COUNT = 256


class _Sample(NamedTuple):
    order: Array  # (slots,) indices into the caller's rows
    rows: Array  # (slots,) of the matrix, by ascending prediction
    keys: Array  # (numeric columns, slots), sorted


class TreeBuilder:
    """Fits trees to `predictions`, a classifier's 0 or 1 for each row of `matrix`. It is thread-safe."""

    def __init__(self, matrix: Matrix, predictions: Array) -> None:
        self.matrix = matrix
        self.predictions = predictions.astype(np.uint8)
        # A flag costs a hundredth of a numeric column, so a column with few values gets a flag for each threshold.
        threshold_bits, threshold_indices, numeric_indices = _encode_thresholds(matrix.numbers)
        self._numbers = (
            matrix.numbers if len(numeric_indices) == len(matrix.numbers) else matrix.numbers[numeric_indices]
        )
        flag_count, bits = matrix.layout.n_flags, np.concatenate([matrix.bits, *threshold_bits])
        self._columns = np.r_[np.arange(flag_count), flag_count + threshold_indices, flag_count + numeric_indices]
        self._row_bits = np.ascontiguousarray(gather_transposed_rows(bits, np.arange(len(bits))).T)

    def fit_tree(self, rows: Array, seed: int, *, max_leaves: int | None = None, min_leaf: int = 1) -> Tree:
        """Fit a tree to `rows`, which may repeat, with at most `max_leaves` leaves of at least `min_leaf` rows.

        `seed` breaks ties between columns, so that column order has no effect.
        """
        return self._fit_sample(
            self._sort_sample(rows), np.ones(len(rows), bool), seed, max_leaves or len(rows), min_leaf
        )

    def fit_subsets(self, rows: Array, masks: Sequence[Array], seed: int, max_leaves: int, min_leaf: int) -> list[Tree]:
        """Return the tree of `fit_tree` for `rows[mask]`, for each of `masks`. The rows are sorted only once."""
        sample = self._sort_sample(rows)
        return map_in_threads(lambda mask: self._fit_sample(sample, mask, seed, max_leaves, min_leaf), masks)

    def _sort_sample(self, rows: Array) -> _Sample:
        if len(rows) > MAX_SLOTS:
            raise InputError(
                f"A student would train on {len(rows):,} rows; the limit is {MAX_SLOTS:,}. Explain a sample."
            )
        order = np.lexsort([rows, self.predictions[rows]])
        keys = encode_sort_keys(self._numbers, rows[order], self.predictions[rows[order]])
        keys.sort(axis=1)
        return _Sample(order, rows[order], keys)

    def _fit_sample(self, sample: _Sample, mask: Array, seed: int, max_leaves: int, min_leaf: int) -> Tree:
        order, rows, keys = sample
        ranks = np.random.default_rng(seed).random(self.matrix.n_columns)[self._columns]
        nodes, rows = cart.grow_tree_nodes(
            self._row_bits, rows, keys, self.predictions[rows], mask[order], ranks, max_leaves, min_leaf
        )
        nodes = nodes.T.copy()
        nodes[cart.COLUMN] = np.append(self._columns, cart.NO_INDEX)[nodes[cart.COLUMN]]
        counts = np.column_stack([nodes[cart.ROW_COUNT] - nodes[cart.POSITIVE_COUNT], nodes[cart.POSITIVE_COUNT]])
        thresholds = self._compute_thresholds(nodes, rows)
        return Tree(nodes[cart.COLUMN], thresholds, nodes[cart.MISSING_LEFT] == 1, nodes[cart.CHILD], counts)

    def compute_fidelity(self, tree: Tree, rows: Array) -> float:
        """Return the fraction of `rows` on which `tree` agrees with the classifier."""
        return float(np.mean(tree.predict(self.matrix, rows) == self.predictions[rows]))

    def _compute_thresholds(self, nodes: Array, rows: Array) -> Array:
        thresholds = np.full(nodes.shape[1], 0.5)
        is_numeric = (nodes[cart.CHILD] != cart.NO_INDEX) & (nodes[cart.COLUMN] >= self.matrix.layout.n_flags)
        below, above = np.empty((2, is_numeric.sum()))
        for index, (column, left) in enumerate(nodes[[cart.COLUMN, cart.CHILD]][:, is_numeric].T.tolist()):
            start, left_count, right_count = nodes[cart.START, left], *nodes[cart.ROW_COUNT, left : left + 2]
            values = self.matrix.numbers[column - self.matrix.layout.n_flags][
                rows[start : start + left_count + right_count]
            ]
            below[index], above[index] = np.fmax.reduce(values[:left_count]), np.fmin.reduce(values[left_count:])
        with np.errstate(invalid="ignore"):
            midpoint = below / 2 + above / 2
        # `above` is NaN if only missing values go right. Next to an infinity there is no finite midpoint.
        thresholds[is_numeric] = np.where(np.isnan(above), np.inf, np.where(np.isfinite(midpoint), midpoint, below))
        return thresholds


def _encode_thresholds(numbers: Array) -> tuple[list[Array], Array, Array]:
    """Encode the columns of `numbers` (columns, rows) that have few values and no NaN as flags `value > threshold`.

    Returns batches of (flags, words) bits, the column of each flag, and the indices of the other columns. The
    thresholds of a column ascend.
    """
    probe = np.sort(numbers[:, :PROBED_ROW_COUNT], axis=1)
    candidates = np.flatnonzero((probe[:, 1:] != probe[:, :-1]).sum(axis=1) <= MAX_THRESHOLD_FLAGS)
    bits, flag_columns, is_encoded = [], [np.empty(0, np.int64)], np.zeros(len(numbers), bool)
    for batch in split_into_batches(len(candidates), 4 * MAX_THRESHOLD_FLAGS * numbers.shape[1]):
        columns = candidates[batch]
        ordered = np.sort(numbers[columns], axis=1)
        is_step = ordered[:, 1:] != ordered[:, :-1]
        is_encoded[columns] = (is_step.sum(axis=1) <= MAX_THRESHOLD_FLAGS) & ~np.isnan(ordered[:, -1])
        positions, steps = np.nonzero(is_step & is_encoded[columns, None])
        bits.append(pack_bits(numbers[columns[positions]] > ordered[positions, steps, None]))
        flag_columns.append(columns[positions])
    return bits, np.concatenate(flag_columns), np.flatnonzero(~is_encoded)


def compute_macro_f1(first: Array, second: Array) -> float:
    """Return the mean F1 over the classes that occur in either of two 0/1 arrays of shape (rows,)."""
    (both_0, only_second), (only_first, both_1) = np.bincount(2 * first + second, minlength=4).reshape(2, 2)
    mismatch_count = only_first + only_second
    return float(
        np.mean([2 * both / (2 * both + mismatch_count) for both in (both_0, both_1) if both + mismatch_count])
    )


def compute_mean_agreements(predictions: list[Array]) -> list[float]:
    """Return each student's mean macro F1 against the other students, given each one's `predictions`."""
    if len(predictions) == 1:
        return [1.0]
    return [
        (sum(compute_macro_f1(student, other) for other in predictions) - 1) / (len(predictions) - 1)
        for student in predictions
    ]
