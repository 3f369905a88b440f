"""Fit a surrogate tree to a classifier's predictions, and measure its fidelity on held-out rows."""

from dataclasses import dataclass

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.matrix import Matrix
from dehusk.core.seeds import create_rng
from dehusk.stats.sampling import draw_fraction, subsample_rows
from dehusk.surrogate.builder import TreeBuilder
from dehusk.surrogate.selection import SurrogateSettings, TreeSelection, select_published_tree, select_steady_tree

HELD_OUT_FRACTION = 0.3
MAX_POOL_ROWS = 30_000  # a small tree gains nothing from more


@dataclass(frozen=True)
class Explanation:
    builder: TreeBuilder
    settings: SurrogateSettings
    selection: TreeSelection
    pool_rows: Array  # the rows available for training students
    test_rows: Array  # the rows used for neither training nor selection

    @property
    def fidelity(self) -> float:
        """The tree's agreement with the classifier on `test_rows`."""
        return self.builder.compute_fidelity(self.selection.tree, self.test_rows)

    @property
    def importances(self) -> Array:
        """(matrix columns,) each column's share of the tree's impurity decrease."""
        return self.selection.tree.compute_importances(self.builder.matrix.n_columns)


def explain_matrix(
    matrix: Matrix, predictions: Array, groups: Array, settings: SurrogateSettings, seed: int
) -> Explanation:
    """Fit a surrogate to `predictions`, the classifier's 0 or 1 for each row of `matrix`.

    `groups` has one group id per row, and no group is divided between the pool and the held-out rows. Raises InputError
    if either part would have fewer than two groups.
    """
    rng = create_rng(seed, "held out")
    is_held_out = draw_fraction(predictions, groups, HELD_OUT_FRACTION, rng)
    pool_rows, held_out_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    if min(len(np.unique(groups[rows])) for rows in (pool_rows, held_out_rows)) < 2:
        group_count = len(np.unique(groups))
        raise InputError(f"There are too few distinct rows or groups ({group_count}) to fit a tree and test it.")
    builder = TreeBuilder(matrix, predictions)
    if settings.method == "published":
        # This method selects its tree on held-out rows, so only half of them remain for measuring fidelity.
        is_validation = draw_fraction(predictions[held_out_rows], groups[held_out_rows], 0.5, rng)
        if is_validation.all() or not is_validation.any():
            is_validation = groups[held_out_rows] == groups[held_out_rows[0]]
        selection = select_published_tree(builder, pool_rows, held_out_rows[is_validation], settings, seed)
        return Explanation(builder, settings, selection, pool_rows, held_out_rows[~is_validation])
    pool_rows = subsample_rows(pool_rows, predictions[pool_rows], MAX_POOL_ROWS, rng)
    return Explanation(
        builder,
        settings,
        select_steady_tree(builder, pool_rows, groups[pool_rows], settings, seed),
        pool_rows,
        held_out_rows,
    )
