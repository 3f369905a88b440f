"""Fit a surrogate tree to one model's predictions, and list its features."""

from dataclasses import dataclass, field

import numpy as np

from dehusk.attribution.decision_shares import MIN_GROUPS_PER_PREDICTION
from dehusk.core.arrays import Array
from dehusk.core.condition import SplitCondition
from dehusk.core.dataset import Dataset
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CATEGORIES, map_counts_to_categories
from dehusk.evaluation.importance import sum_weights_descending
from dehusk.schema.runs import RunFeature, SurrogateReport
from dehusk.stats.intervals import RESAMPLE_COUNT, compute_bootstrap_sums
from dehusk.stats.sampling import subsample_rows
from dehusk.surrogate.explanation import Explanation, explain_matrix
from dehusk.surrogate.selection import SurrogateSettings
from dehusk.surrogate.trust_report import build_trust_report, get_split_conditions

MAX_EXPLAINED_ROWS = 20_000
MIN_MINORITY_ROWS = 2_000  # kept of the rarer prediction, however small its share


@dataclass(frozen=True)
class FittedSurrogate:
    """A surrogate, or with `report` None the reason in `undefined` that there is none."""

    report: SurrogateReport | None = None
    features: tuple[RunFeature, ...] = ()  # in descending importance
    split_conditions: dict[int, SplitCondition] = field(default_factory=dict)  # by node
    resampled_importances: Array = field(default_factory=lambda: np.zeros((RESAMPLE_COUNT, 0)))  # (resamples, features)
    undefined: dict[str, str] = field(default_factory=dict)


def fit_surrogate(
    dataset: Dataset,
    columns: Array,
    rows: Array,
    flagged: Array,
    procedure: SurrogateSettings,
    seed: int,
    resampling_seed: int,
) -> FittedSurrogate:
    """Fit a tree on the table `columns` to the predictions `flagged`, which is (rows,) bool.

    `columns` are those that the model receives: a tree that split on others would describe the data instead.
    Runs share `resampling_seed`, so that their importances vary together where they share rows.
    """
    table, predictions = dataset.table, flagged.astype(np.uint8)
    if min(len(np.unique(dataset.groups[rows[predictions == value]])) for value in (0, 1)) < MIN_GROUPS_PER_PREDICTION:
        reason = f"The model flags {flagged.sum():,} of {len(rows):,} rows: too few predictions of one kind to imitate."
        return FittedSurrogate(undefined={"fidelity": reason, "surrogate": reason})
    sample_indices = _draw_sample(dataset.categories[rows], predictions, seed)
    sample_rows = rows[sample_indices]
    groups = dataset.groups[sample_rows]
    matrix = table.build_matrix(table.build_layout(columns), sample_rows)
    explanation = explain_matrix(matrix, predictions[sample_indices], groups, procedure, seed)
    report = build_trust_report(explanation, table, groups, dataset.labels[sample_rows])

    conditions = get_split_conditions(explanation)
    importances = sum_weights_descending(
        (condition.column, report.nodes[node].importance) for node, condition in conditions.items()
    )
    used_columns = [column for column, importance in importances.items() if importance > 0]
    top_conditions = {condition.column: condition for condition in reversed(conditions.values())}
    features = tuple(
        RunFeature(
            name=table.columns[column].name,
            importance=importances[column],
            counts=count_by_category(dataset, rows, top_conditions[column].is_nonzero(table, rows)),
        )
        for column in used_columns
    )
    resampled_importances = _resample_importances(explanation, groups, used_columns, resampling_seed)
    return FittedSurrogate(report, features, conditions, resampled_importances)


def count_by_category(dataset: Dataset, rows: Array, row_mask: Array | None = None) -> dict[str, int]:
    """Count `rows` by category; with the (rows,) `row_mask`, only those where it is true."""
    return map_counts_to_categories(np.bincount(dataset.categories[rows], row_mask, minlength=len(CATEGORIES)))


def _draw_sample(categories: Array, predictions: Array, seed: int) -> Array:
    """Return ascending row indices, stratified by category within each prediction."""
    rng = create_rng(seed, "explained")
    minority, majority = sorted((np.flatnonzero(predictions == value) for value in (0, 1)), key=len)
    minority_count = max(MIN_MINORITY_ROWS, len(minority) * MAX_EXPLAINED_ROWS // len(predictions))
    minority = subsample_rows(minority, categories[minority], minority_count, rng)
    majority = subsample_rows(majority, categories[majority], MAX_EXPLAINED_ROWS - len(minority), rng)
    return np.sort(np.concatenate([minority, majority]))


def _resample_importances(explanation: Explanation, groups: Array, columns: list[int], seed: int) -> Array:
    """Return (RESAMPLE_COUNT, columns): the tree's importances under each bootstrap resample of the groups."""
    tree, builder, pool = explanation.selection.tree, explanation.builder, explanation.pool_rows
    leaf_counts = np.zeros((len(pool), tree.counts.size), np.uint8)
    leaf_counts[np.arange(len(pool)), 2 * tree.find_leaves(builder.matrix, pool) + builder.predictions[pool]] = 1
    gains = tree.compute_gains(compute_bootstrap_sums(leaf_counts, groups[pool], seed).reshape(RESAMPLE_COUNT, -1, 2))
    split_columns = builder.matrix.layout.sources[tree.columns[tree.splits]]
    column_gains = gains @ (split_columns[:, None] == np.array(columns, int))
    return column_gains / np.maximum(column_gains.sum(axis=1, keepdims=True), 1e-300)
