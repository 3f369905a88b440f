"""How well some columns alone predict the label, or a model's score once the label is fixed."""

from collections.abc import Mapping

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import Concept, Verdict
from dehusk.schema.base import Estimate
from dehusk.stats.intervals import estimate_balanced_rate
from dehusk.stats.sampling import draw_fraction, subsample_rows
from dehusk.surrogate.builder import TreeBuilder

MAX_ROWS_PER_CLASS = 2500
MIN_ROWS_PER_CLASS = 20
MAX_LEAVES = 16


def measure_concept_bias(
    dataset: Dataset, columns_by_concept: Mapping[Concept, Array], seed: int
) -> dict[Concept, float]:
    """Return the held-out balanced accuracy of a small tree on each concept's columns alone, in descending order."""
    rng = create_rng(seed, "bias")
    rows_by_class = [np.flatnonzero(dataset.labels == label) for label in (0, 1)]
    size = min(MAX_ROWS_PER_CLASS, *map(len, rows_by_class))
    if size < MIN_ROWS_PER_CLASS:
        return {}
    rows = np.sort(
        np.concatenate([subsample_rows(members, dataset.categories[members], size, rng) for members in rows_by_class])
    )
    accuracies = _measure_tree_accuracies(dataset, rows, dataset.labels[rows], columns_by_concept, rng, seed)
    return dict(
        sorted(((concept, accuracy.value) for concept, accuracy in accuracies.items()), key=lambda item: -item[1])
    )


def measure_within_class_accuracy(
    dataset: Dataset, rows: Array, scores: Array, columns_by_concept: Mapping[Concept, Array], seed: int
) -> dict[Verdict, Estimate] | None:
    """Return, by verdict, the balanced accuracy with which its columns separate high from low scores in a class.

    `scores` is (rows,). Any column that predicts the label also predicts an accurate model; within a class, only the
    columns that the model reads should. Returns None unless both classes have MIN_ROWS_PER_CLASS rows.
    """
    classes = [np.flatnonzero(dataset.labels[rows] == label) for label in (0, 1)]
    if min(map(len, classes)) < MIN_ROWS_PER_CLASS:
        return None
    columns_by_verdict = {
        verdict: np.sort(np.concatenate(columns))
        for verdict in (Verdict.ARTIFACT, Verdict.BEHAVIOUR)
        if (columns := [members for concept, members in columns_by_concept.items() if concept.verdict is verdict])
    }
    rng, best = create_rng(seed, "within class"), dict[Verdict, Estimate]()
    for indices in classes:
        indices = subsample_rows(indices, indices * 0, MAX_ROWS_PER_CLASS, rng)
        median = np.median(scores[indices])
        is_high = min(scores[indices] > median, scores[indices] >= median, key=lambda split: abs(split.mean() - 0.5))
        if min(is_high.sum(), (~is_high).sum()) >= MIN_ROWS_PER_CLASS:
            for verdict, accuracy in _measure_tree_accuracies(
                dataset, rows[indices], is_high.astype(np.int8), columns_by_verdict, rng, seed
            ).items():
                best[verdict] = max(accuracy, best.get(verdict, accuracy), key=lambda estimate: estimate.low)
    return best


def _measure_tree_accuracies[K](
    dataset: Dataset, rows: Array, targets: Array, column_sets: Mapping[K, Array], rng: np.random.Generator, seed: int
) -> dict[K, Estimate]:
    groups = dataset.groups[rows]
    held_out = draw_fraction(targets, groups, 0.3, rng)
    if held_out.all():
        return {}
    accuracies = {}
    for key, columns in column_sets.items():
        matrix = dataset.table.build_matrix(dataset.table.build_layout(columns), rows)
        tree = TreeBuilder(matrix, targets).fit_tree(np.flatnonzero(~held_out), seed, max_leaves=MAX_LEAVES, min_leaf=5)
        is_correct = tree.predict(matrix, np.flatnonzero(held_out)) == targets[held_out]
        if accuracy := estimate_balanced_rate(is_correct, targets[held_out], groups[held_out]):
            accuracies[key] = accuracy
    return accuracies
