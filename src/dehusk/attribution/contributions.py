"""Contributions: each column's Shapley value of the score difference between a row and a reference row."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix, vstack

from dehusk.attribution.sampled_contributions import sample_contributions
from dehusk.core.arrays import Array
from dehusk.core.table import Table
from dehusk.kernels.tree_shapley import INPUT, compute_tree_shapley
from dehusk.models.detector import Detector
from dehusk.models.tree_arrays import BoundTrees

SUM_TOLERANCE = 1e-4  # relative to the largest output; XGBoost sums its trees in float32
ROUNDING_TOLERANCE = 1e-12  # relative to the largest leaf; a smaller value is the residue of terms that cancel


@dataclass(frozen=True)
class Contributions:
    """What `compute_contributions` returns. Columns are those of `Detector.columns`."""

    # (pairs, columns). A row sums to its pair's gap, except that it is empty if the gap is only a model's noise.
    values: csr_matrix
    gaps: Array  # (pairs,) output(row) - output(reference): margins for exact boosted trees, and otherwise scores
    is_exact: bool
    # (columns,) the mean contribution towards malicious, at least 0. If sampled, it is computed on score ranks, so that
    # a strictly increasing transform of the scores does not change it.
    selection_weights: Array


def compute_contributions(
    detector: Detector, table: Table, rows: Array, reference_rows: Array, hierarchy: Array, seed: int
) -> Contributions:
    """Attribute the score difference of each pair (`rows[i]`, `reference_rows[i]`) of `table` to the columns.

    The values are exact for a tree ensemble whose sums agree with its library's output. For any other model they are
    sampled with `seed`, in column orders that keep each group of `hierarchy` adjacent. `hierarchy` has the shape
    (levels, detector.columns) and holds group ids, coarsest level first. `detector.can_rescore` must be true.
    """
    if not len(rows):
        return Contributions(
            csr_matrix((0, len(detector.columns))), np.empty(0), False, np.zeros(len(detector.columns))
        )
    trees = detector.load_trees() if detector.load_trees else None
    if trees is not None:
        values = _compute_tree_contributions(trees, detector.columns, table, rows, reference_rows)
        gaps = np.asarray(values.sum(axis=1)).ravel()
        if _is_consistent(trees, table, rows, reference_rows, gaps):
            return Contributions(values, gaps, True, np.asarray(values.mean(axis=0)).ravel().clip(min=0))
    values, gaps, selection_weights = sample_contributions(detector, table, rows, reference_rows, hierarchy, seed)
    return Contributions(values, gaps, False, selection_weights)


def _compute_tree_contributions(
    trees: BoundTrees, columns: Array, table: Table, rows: Array, reference_rows: Array
) -> csr_matrix:
    arrays, players = trees.arrays, np.searchsorted(columns, trees.sources)
    negligible = ROUNDING_TOLERANCE * np.abs(arrays.values).max(where=arrays.nodes[:, INPUT] < 0, initial=0)

    def compute_part(inputs: Array, _: slice) -> csr_matrix:
        values = compute_tree_shapley(arrays.roots, arrays.nodes, arrays.values, arrays.bitsets, players, inputs)
        values[np.abs(values) <= negligible] = 0
        part = csr_matrix(values)
        part.resize(len(values), len(columns))
        return part

    return trees.sign * vstack(trees.map_pairs(compute_part, table, rows, reference_rows), format="csr")


def _is_consistent(trees: BoundTrees, table: Table, rows: Array, reference_rows: Array, gaps: Array) -> bool:
    """Return whether `gaps` equal the differences of the library's own outputs, for every pair."""
    distinct_rows, inverse = np.unique(np.concatenate([rows, reference_rows]), return_inverse=True)
    outputs, reference_outputs = np.split(trees.predict_outputs(table, distinct_rows)[inverse], 2)
    tolerance = SUM_TOLERANCE * max(np.abs(outputs).max(), np.abs(reference_outputs).max())
    return bool((np.abs(outputs - reference_outputs - gaps) <= tolerance + ROUNDING_TOLERANCE).all())
