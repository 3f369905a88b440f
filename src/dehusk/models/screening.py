"""Feature screening: reduce a wide matrix to its most useful columns, from training rows only."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, count_bits
from dehusk.core.matrix import Matrix
from dehusk.kernels.bit_matrix import sum_masked_values
from dehusk.runtime.threads import get_thread_count, map_in_threads

SCREENING_ROUNDS = 8
PILOT_SETTINGS = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.4, "max_bin": 32}
PILOT_TREE_COUNT = 6
FINE_COLUMN_COUNT = 16  # numeric columns that `coarsen_minor_columns` leaves unchanged
COARSE_LEVEL_COUNT = 32
MIN_COARSENED_ROWS = 2000  # a smaller matrix trains quickly as it is


class ColumnSelection(NamedTuple):
    indices: Array  # ascending
    pilot_gains: Array | None = None  # of each, in the pilot models; None if the columns were not screened


def find_distinct_columns(matrix: Matrix, seed: int) -> Array:
    """Return the ascending indices of the non-constant columns, with one from each set of identical columns.

    `seed` selects that one, so that column order does not affect the choice.
    """
    bit_counts = count_bits(matrix.bits)
    numbers = matrix.numbers
    is_missing = np.isnan(numbers)
    has_range = np.fmax.reduce(numbers, axis=1) > np.fmin.reduce(numbers, axis=1)
    is_varying = np.concatenate(
        [(bit_counts > 0) & (bit_counts < matrix.n_rows), has_range | (is_missing.any(1) & ~is_missing.all(1))]
    )
    n_flags, column_by_digest = len(bit_counts), {}
    for column in np.random.default_rng(seed).permutation(np.flatnonzero(is_varying)).tolist():
        values = matrix.bits[column] if column < n_flags else numbers[column - n_flags]
        column_by_digest[column < n_flags, hashlib.blake2b(values.tobytes(), digest_size=16).digest()] = column
    return np.array(sorted(column_by_digest.values()), np.int64)


def screen_columns(matrix: Matrix, labels: Array, limit: int, seed: int) -> ColumnSelection:
    """Return at most `limit` columns that predict `labels`, of shape (rows,).

    Each round adds the columns that best explain the residuals of a small pilot model. Ranking by association with
    the label would select only proxies of the strongest feature, and the audit would then find no other feature.
    """
    import xgboost

    if limit >= matrix.n_columns:
        return ColumnSelection(np.arange(matrix.n_columns))
    scorer = _SplitScorer(matrix)
    is_selected, pilot_gains = np.zeros(matrix.n_columns, bool), np.zeros(matrix.n_columns)
    margins = np.full(matrix.n_rows, np.log((labels.sum() + 1) / (len(labels) - labels.sum() + 1)))
    for slots in np.array_split(np.arange(limit), min(SCREENING_ROUNDS, limit)):
        gains = np.where(is_selected, -1, scorer.compute_gains(labels - 1 / (1 + np.exp(-margins))))
        added = np.sort(np.argsort(-gains, kind="stable")[: len(slots)])
        is_selected[added] = True
        data = xgboost.DMatrix(matrix.select_columns(added).to_dense(), labels, base_margin=margins, nthread=1)
        pilot = xgboost.train(PILOT_SETTINGS | {"seed": seed, "nthread": 1}, data, PILOT_TREE_COUNT)
        margins = pilot.predict(data, output_margin=True).astype(np.float64)
        for name, gain in pilot.get_score(importance_type="total_gain").items():
            pilot_gains[added[int(name[1:])]] = gain
    return ColumnSelection(np.flatnonzero(is_selected), pilot_gains[is_selected])


def coarsen_minor_columns(matrix: Matrix, gains: Array) -> Matrix:
    """Round the numeric columns down to their quantiles, except those with the highest of the (columns,) `gains`.

    Searching the thresholds of columns that a model hardly uses takes most of its training time. A split `value <
    quantile` divides the rounded and the original rows alike, so the model needs no rounding when it scores rows.
    """
    if matrix.n_rows < MIN_COARSENED_ROWS:
        return matrix
    numbers = matrix.numbers.copy()
    for index in np.argsort(-gains[matrix.layout.n_flags :], kind="stable")[FINE_COLUMN_COUNT:].tolist():
        is_present = ~np.isnan(numbers[index])
        ordered = np.sort(numbers[index, is_present])
        if np.count_nonzero(ordered[1:] != ordered[:-1]) >= COARSE_LEVEL_COUNT:
            quantiles = ordered[np.arange(COARSE_LEVEL_COUNT) * len(ordered) // COARSE_LEVEL_COUNT]
            # A frequent value, such as 0, stays apart from the next one.
            frequent = quantiles[1:][quantiles[1:] == quantiles[:-1]]
            levels = np.union1d(quantiles, ordered.take(ordered.searchsorted(frequent, "right"), mode="clip"))
            numbers[index, is_present] = levels[levels.searchsorted(numbers[index, is_present], "right") - 1]
    return replace(matrix, numbers=numbers)


class _SplitScorer:
    """Scores the best single split of every column of a matrix, which it sorts once."""

    def __init__(self, matrix: Matrix) -> None:
        n_rows = matrix.n_rows
        self._flag_blocks = np.array_split(matrix.bits, 4 * get_thread_count())
        self._bit_counts = count_bits(matrix.bits)
        self._order = np.argsort(matrix.numbers, axis=1).astype(np.int32)
        ordered = np.take_along_axis(matrix.numbers, self._order, axis=1)
        self._is_split_point = (ordered[:, :-1] != ordered[:, 1:]) & ~np.isnan(ordered[:, :-1])
        self._weights = _compute_split_weights(np.arange(1, n_rows), n_rows).astype(np.float32)

    def compute_gains(self, residuals: Array) -> Array:
        """Return (columns,): the reduction in the squared error of `residuals`, (rows,), by each best split."""
        centred = residuals - residuals.mean()
        flag_sums = np.concatenate(map_in_threads(lambda bits: sum_masked_values(bits, centred), self._flag_blocks))
        flag_gains = np.square(flag_sums) * _compute_split_weights(self._bit_counts, len(residuals))
        prefix_sums = np.cumsum(centred.astype(np.float32)[self._order], axis=1)[:, :-1]
        split_gains = np.square(prefix_sums, out=prefix_sums) * self._weights * self._is_split_point
        return np.concatenate([flag_gains, split_gains.max(axis=1, initial=0)])


def _compute_split_weights(left_counts: Array, n_rows: int) -> Array:
    """The added 4 is L2 regularisation, which lowers the gain of a split that isolates only a few rows."""
    return 1 / (left_counts + 4) + 1 / (n_rows - left_counts + 4)
