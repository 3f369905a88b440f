"""Compare TreeBuilder with scikit-learn and with an exhaustive split search."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

from dehusk.core.arrays import pack_bits
from dehusk.core.matrix import NO_LEVEL, Matrix, MatrixLayout
from dehusk.surrogate.builder import TreeBuilder, compute_macro_f1

SEEDS = range(12)


def make_case(seed, *, flags=70, missing=0.0):
    rng = np.random.default_rng(seed)
    rows = rng.integers(150, 400)
    bits = rng.random((flags, rows)) < rng.uniform(0.05, 0.9, (flags, 1))
    numbers = np.vstack([rng.normal(size=(4, rows)), rng.integers(-3, 4, (2, rows))]).astype(np.float32)
    margin = numbers[0] * numbers[1] + numbers[4] / 2 + bits[:3].sum(axis=0) - flags / 70
    numbers[rng.random(numbers.shape) < missing] = np.nan
    layout = MatrixLayout(np.arange(flags + 6), np.full(flags + 6, NO_LEVEL), flags)
    return Matrix(layout, pack_bits(bits), numbers), (margin + rng.normal(size=rows) > 0).astype(np.uint8)


def compute_weighted_impurity(targets):
    return 2 * targets.sum() * (1 - targets.mean()) if len(targets) else 0


def find_best_gain(values, targets, min_leaf):
    left_masks = [
        (column <= threshold) | (np.isnan(column) & missing_left)
        for column in values.T
        for threshold in np.unique(column[~np.isnan(column)])
        for missing_left in {False, bool(np.isnan(column).any())}
    ]
    allowed = [left for left in left_masks if min(left.sum(), (~left).sum()) >= min_leaf]
    return compute_weighted_impurity(targets) - min(
        compute_weighted_impurity(targets[left]) + compute_weighted_impurity(targets[~left]) for left in allowed
    )


def get_rows_by_split(tree, matrix, rows):
    leaves = tree.find_leaves(matrix, rows)
    paths = {leaf: tree.get_path(leaf) for leaf in set(leaves.tolist())}
    return [rows[[node in paths[leaf] for leaf in leaves]] for node in tree.splits]


@pytest.mark.parametrize("seed", SEEDS)
def test_split_gains_match_sklearn(seed):
    """Ties can make two correct trees differ, so the comparison is node by node."""
    matrix, targets = make_case(seed)
    rows = np.random.default_rng(seed).integers(matrix.n_rows, size=matrix.n_rows)  # with repeats
    tree, values = TreeBuilder(matrix, targets).fit_tree(rows, seed), matrix.to_dense()
    assert (tree.predict(matrix, rows) == targets[rows]).all()
    for members, gain in zip(get_rows_by_split(tree, matrix, rows), tree.compute_gains(), strict=True):
        stump = DecisionTreeClassifier(max_depth=1).fit(values[members], targets[members]).tree_
        parent, left, right = stump.impurity * stump.n_node_samples
        assert gain == pytest.approx(parent - left - right, abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_tree_without_ties_matches_sklearn(seed):
    matrix, targets = make_case(seed, flags=5)
    values, rows = matrix.to_dense(), np.arange(matrix.n_rows)
    reference = [
        DecisionTreeClassifier(max_leaf_nodes=5, min_samples_leaf=15, random_state=state).fit(values, targets)
        for state in range(8)
    ]
    tree = TreeBuilder(matrix, targets).fit_tree(rows, seed, max_leaves=5, min_leaf=15)
    assert any(
        np.allclose(tree.compute_importances(matrix.n_columns), reference_tree.feature_importances_)
        for reference_tree in reference
    )
    assert any((tree.predict(matrix) == reference_tree.predict(values)).all() for reference_tree in reference)


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_missing_values_take_best_branch(seed):
    matrix, targets = make_case(seed, flags=3, missing=0.25)
    rows = np.arange(matrix.n_rows)
    tree = TreeBuilder(matrix, targets).fit_tree(rows, seed, max_leaves=5, min_leaf=4)
    expected = [
        find_best_gain(matrix.to_dense()[part], targets[part], 4) for part in get_rows_by_split(tree, matrix, rows)
    ]
    assert tree.compute_gains() == pytest.approx(expected)


def test_splits_separate_adjacent_checksums_and_infinities():
    numbers = np.array([[2**32 - 2, 2**32 - 1, np.inf, -np.inf]], np.float64)
    matrix = Matrix(MatrixLayout(np.arange(1), np.full(1, NO_LEVEL), 0), np.empty((0, 1), np.uint64), numbers)
    targets = np.array([0, 1, 0, 1], np.uint8)
    assert TreeBuilder(matrix, targets).fit_tree(np.arange(4), 0).predict(matrix).tolist() == targets.tolist()


def test_seed_breaks_ties_between_identical_columns():
    targets = np.arange(64) % 2
    matrix = Matrix(
        MatrixLayout(np.arange(4), np.full(4, NO_LEVEL), 4), pack_bits(np.tile(targets, (4, 1))), np.empty((0, 64))
    )
    builder = TreeBuilder(matrix, targets)
    assert {builder.fit_tree(np.arange(64), seed).columns[0] for seed in range(40)} == {0, 1, 2, 3}


@pytest.mark.parametrize("alpha", [0.002, 0.01, 0.03])
def test_cost_complexity_pruning_matches_sklearn(alpha):
    matrix, targets = make_case(1, flags=0)
    tree = TreeBuilder(matrix, targets).fit_tree(np.arange(matrix.n_rows), 0, min_leaf=20).prune_by_cost(alpha)
    reference = DecisionTreeClassifier(min_samples_leaf=20, ccp_alpha=alpha, random_state=0).fit(
        matrix.to_dense(), targets
    )
    assert tree.n_leaves == reference.get_n_leaves()


def test_redundant_split_removal_keeps_predictions():
    matrix, targets = make_case(2)
    tree = TreeBuilder(matrix, targets).fit_tree(np.arange(matrix.n_rows), 0, min_leaf=10)
    pruned = tree.remove_redundant_splits()
    assert pruned.n_leaves < tree.n_leaves
    assert (pruned.predict(matrix) == tree.predict(matrix)).all()


def test_macro_f1_matches_sklearn():
    from sklearn.metrics import f1_score

    first, second = np.random.default_rng(0).integers(2, size=(2, 50))
    assert compute_macro_f1(first, second) == pytest.approx(f1_score(first, second, average="macro"))
    assert compute_macro_f1(first * 0, second * 0) == 1


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_threshold_flags_give_same_tree_as_numeric_columns(seed, monkeypatch):
    matrix, targets = make_case(seed)
    matrix.numbers[:2] = matrix.numbers[:2].round(1)
    rows = np.random.default_rng(seed).integers(matrix.n_rows, size=900)  # over 255 of a label, with repeats
    tree = TreeBuilder(matrix, targets).fit_tree(rows, seed)
    monkeypatch.setattr("dehusk.surrogate.builder.MAX_THRESHOLD_FLAGS", 0)
    np.testing.assert_equal(vars(tree), vars(TreeBuilder(matrix, targets).fit_tree(rows, seed)))


def test_subsets_give_same_trees_as_separate_fits():
    matrix, targets = make_case(0, missing=0.1)
    builder, rows = TreeBuilder(matrix, targets), np.random.default_rng(0).permutation(matrix.n_rows)
    masks = [rows % 3 != fold for fold in range(4)]
    for mask, tree in zip(masks, builder.fit_subsets(rows, masks, 5, 20, 2), strict=True):
        np.testing.assert_equal(vars(tree), vars(builder.fit_tree(rows[mask], 5, max_leaves=20, min_leaf=2)))
