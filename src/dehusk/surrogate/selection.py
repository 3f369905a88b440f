"""The two procedures that fit student trees and select the surrogate among them."""

import math
from dataclasses import dataclass

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.core.seeds import create_rng, derive_seed
from dehusk.core.text import format_count
from dehusk.runtime.threads import map_in_threads
from dehusk.surrogate.builder import TreeBuilder, compute_macro_f1, compute_mean_agreements
from dehusk.surrogate.tree import Tree

METHODS = ("steady", "published")
STUDENT_TRAIN_FRACTION = 0.7
MIN_LEAF_FRACTION = 0.001
# The minimum over many sizes is biased low, so the usual one-standard-error rule keeps splits that add no fidelity.
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class SurrogateSettings:
    """ "published" uses `inner`, `outer`, `sample_fraction` and `top_k`; "steady" uses `outer` and `max_leaves`."""

    method: str = "steady"
    inner: int = 20
    outer: int = 10
    sample_fraction: float = 0.1
    top_k: int = 10
    max_leaves: int = 32

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"The method is {self.method!r}; choose {' or '.join(METHODS)}.")
        for name in ("inner", "outer", "top_k", "max_leaves"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} is {getattr(self, name)}; it must be at least 1.")
        if not 0 < self.sample_fraction <= 1:
            raise InputError(f"sample_fraction is {self.sample_fraction}; it must be above 0 and at most 1.")


@dataclass(frozen=True)
class TreeSelection:
    tree: Tree  # the reported tree
    full_tree: Tree  # that tree before pruning
    agreements: list[float]  # of each outer round's pruned tree: its mean macro F1 against the others
    agreement: float  # the same metric for the reported tree
    student_count: int


def select_published_tree(
    builder: TreeBuilder, pool_rows: Array, validation_rows: Array, settings: SurrogateSettings, seed: int
) -> TreeSelection:
    """Run TRUSTEE as Jacobs et al. published it (CCS 2022).

    Students train on samples of `pool_rows`. Their agreement with each other is measured on `validation_rows`.
    """
    samples = _draw_student_samples(pool_rows, settings, seed)

    def fit_student(index: int) -> tuple[float, Tree]:
        train, test = samples[index]
        student = builder.fit_tree(train, derive_seed(seed, "student", index))
        return compute_macro_f1(student.predict(builder.matrix, test), builder.predictions[test]), student

    students = map_in_threads(fit_student, range(len(samples)))
    best = [
        max(students[first : first + settings.inner], key=lambda scored: scored[0])[1]
        for first in range(0, len(students), settings.inner)
    ]
    pruned = [student.prune_to_top_branches(settings.top_k) for student in best]
    agreements = compute_mean_agreements([student.predict(builder.matrix, validation_rows) for student in pruned])
    best_index = int(np.argmax(agreements))
    return TreeSelection(pruned[best_index], best[best_index], agreements, agreements[best_index], len(students))


def _draw_student_samples(pool_rows: Array, settings: SurrogateSettings, seed: int) -> list[tuple[Array, Array]]:
    """Return each student's (training rows, test rows).

    Dataset aggregation appends the same rows whatever a student predicts, so all samples can be drawn in advance.
    """
    size = int(len(pool_rows) * settings.sample_fraction)
    n_train = math.floor(size * STUDENT_TRAIN_FRACTION)
    if n_train < 2:
        raise InputError(
            f"sample_fraction={settings.sample_fraction} of {len(pool_rows):,} rows gives "
            f"{format_count(n_train, 'training row')} per student; at least 2 are required."
        )
    rng = create_rng(seed, "lessons")
    n_samples, filled = settings.inner * settings.outer, len(pool_rows)
    entries = np.concatenate([pool_rows, np.empty(n_samples * (size - n_train), pool_rows.dtype)])
    samples = []
    for _ in range(n_samples):
        train, test = np.split(entries[rng.choice(filled, size, replace=False)], [n_train])
        entries[filled : filled + len(test)] = test
        filled += len(test)
        samples.append((train, test))
    return samples


def select_steady_tree(
    builder: TreeBuilder, pool_rows: Array, groups: Array, settings: SurrogateSettings, seed: int
) -> TreeSelection:
    """Fit one tree to all `pool_rows`, and prune it to the size that cross-validation supports.

    `groups` has one group id for each of `pool_rows`. Each of the `settings.outer` folds holds out whole groups.
    """
    distinct, group = np.unique(groups, return_inverse=True)
    n_folds = min(max(2, settings.outer), len(distinct))
    folds = create_rng(seed, "folds").permutation(len(distinct))[group] % n_folds
    min_leaf = max(1, round(MIN_LEAF_FRACTION * len(pool_rows)))
    masks = [folds != fold for fold in range(n_folds + 1)]  # the last has every row
    # All folds share one seed, so that ties between identical columns are broken the same way.
    *students, full_tree = builder.fit_subsets(
        pool_rows, masks, derive_seed(seed, "ties"), settings.max_leaves, min_leaf
    )
    is_wrong = np.empty((settings.max_leaves, len(pool_rows)), bool)
    for fold, student in enumerate(students):
        rows = pool_rows[folds == fold]
        predictions = _predict_nodes_by_size(student, settings.max_leaves)[:, student.find_leaves(builder.matrix, rows)]
        is_wrong[:, folds == fold] = predictions != builder.predictions[rows]
    n_leaves = _select_leaf_count(is_wrong, builder.predictions[pool_rows])
    tree, *fold_trees = (
        student.prune_to_leaf_count(n_leaves).remove_redundant_splits() for student in (full_tree, *students)
    )
    tree = tree.raise_subtrees(builder.matrix, pool_rows, builder.predictions[pool_rows]).remove_redundant_splits()
    final_predictions, *fold_predictions = (
        student.predict(builder.matrix, pool_rows) for student in (tree, *fold_trees)
    )
    agreement = float(np.mean([compute_macro_f1(final_predictions, other) for other in fold_predictions]))
    return TreeSelection(tree, full_tree, compute_mean_agreements(fold_predictions), agreement, n_folds + 1)


def _predict_nodes_by_size(tree: Tree, max_leaves: int) -> Array:
    """Return (max_leaves, nodes): the class predicted for each node's rows by the tree pruned to 1, 2, ... leaves."""
    node_counts = 2 * np.arange(max_leaves) + 1
    classes = np.tile(tree.classes, (max_leaves, 1))
    for node in range(1, len(tree.parents)):
        classes[node >= node_counts, node] = classes[node >= node_counts, tree.parents[node]]
    return classes


def _select_leaf_count(is_wrong: Array, predictions: Array) -> int:
    """Return the fewest leaves whose loss is within STANDARD_ERRORS paired standard errors of the lowest loss.

    `is_wrong` is (sizes, rows), and `predictions` is (rows,). The loss is class-balanced; otherwise a model that rarely
    predicts malicious would be approximated by a tree that never does.
    """
    loss = is_wrong / np.bincount(predictions)[predictions]
    excess_loss = loss - loss[np.argmin(loss.sum(axis=1))]
    return int(np.argmax(excess_loss.sum(axis=1) <= STANDARD_ERRORS * np.linalg.norm(excess_loss, axis=1))) + 1
