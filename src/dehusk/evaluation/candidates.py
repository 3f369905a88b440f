"""Choose the columns that become findings: those that the models use most, the surrogates' features, and leaks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.condition import SplitCondition
from dehusk.core.dataset import Dataset
from dehusk.core.table import BITS
from dehusk.evaluation.importance import average_importances
from dehusk.evaluation.runs import RunOutput
from dehusk.evidence.associations import choose_default_condition
from dehusk.evidence.findings import CandidateFeature
from dehusk.schema.base import Document, StoredArray

MAX_CONTRIBUTING_FEATURES = 20
MIN_SELECTION_WEIGHT = 0.005


class ModelContributions(Document):
    """One model's contributions by table column, over pairs of a flagged and an unflagged row."""

    is_exact: bool
    columns: StoredArray  # (columns,) those with any contribution
    shares: StoredArray  # (columns,) of the mean score gap; they sum to 1
    selection_weights: StoredArray  # (columns,) like `shares`, but independent of the scale of the scores
    flagged_rows: StoredArray  # (pairs,)
    unflagged_rows: StoredArray  # (pairs,)
    leading_columns: StoredArray  # (leading,) by descending weight
    raises_score: StoredArray  # (leading, pairs) bool: the column's contribution to the pair is positive


def collect_candidates(
    dataset: Dataset,
    outputs: Sequence[RunOutput],
    contributions: Sequence[ModelContributions] = (),
    leaks: Sequence[int] = (),
) -> list[CandidateFeature]:
    """Return one candidate for each column, the models' most used first and then by importance in the surrogates.

    `contributions` has one item for each model that could be called. `leaks` are leak columns that a model reads.
    The choice and the order do not depend on the scale of the scores, since they affect the concepts of columns.
    """
    candidates = {candidate.condition.column: candidate for candidate in _collect_surrogate_features(outputs)}
    for column in leaks:
        candidates.setdefault(column, CandidateFeature(choose_default_condition(dataset, column), 0.0))
    if not contributions:
        return list(candidates.values())
    shares, weights = np.zeros((2, len(dataset.table.columns)))
    for model in contributions:
        shares[model.columns] += model.shares / len(contributions)
        weights[model.columns] += model.selection_weights / len(contributions)
    for column in np.argsort(-weights, kind="stable")[:MAX_CONTRIBUTING_FEATURES].tolist():
        flagged_rows, unflagged_rows = _select_affected_pairs(contributions, column)
        if weights[column] < MIN_SELECTION_WEIGHT or not len(flagged_rows):
            continue
        condition = _choose_separating_condition(dataset, column, flagged_rows, unflagged_rows)
        flagged_rate, unflagged_rate = (
            condition.evaluate_rows(dataset.table, rows).mean() for rows in (flagged_rows, unflagged_rows)
        )
        candidates[column] = replace(
            candidates.get(column, CandidateFeature(condition, 0.0)),
            condition=condition,
            direction_score=float(flagged_rate - unflagged_rate),
            flagged_rows=flagged_rows,
            unflagged_rows=unflagged_rows,
        )
    ranked_columns = sorted(candidates, key=lambda column: -weights[column])
    return [replace(candidates[column], contribution=float(shares[column])) for column in ranked_columns]


def _collect_surrogate_features(outputs: Sequence[RunOutput]) -> list[CandidateFeature]:
    """Return each feature of any surrogate, in descending importance, with the condition of its strongest split."""
    importances = average_importances(
        [{feature.name: feature.importance for feature in output.run.features} for output in outputs]
    )
    run_counts = Counter(feature.name for output in outputs for feature in output.run.features)
    strongest_splits: dict[str | None, tuple[float, SplitCondition, float]] = {}
    for output in outputs:
        nodes = output.run.surrogate.nodes if output.run.surrogate else ()
        for index, condition in output.split_conditions.items():
            node = nodes[index]
            false_counts, true_counts = (nodes[child or 0].rows for child in (node.no, node.yes))
            split = node.importance, condition, true_counts[1] / sum(true_counts) - false_counts[1] / sum(false_counts)
            strongest_splits[node.feature] = max(split, strongest_splits.get(node.feature, split))
    return [
        CandidateFeature(strongest_splits[name][1], importance, run_counts[name], strongest_splits[name][2])
        for name, importance in importances.items()
    ]


def _select_affected_pairs(contributions: Sequence[ModelContributions], column: int) -> tuple[Array, Array]:
    """Return the flagged and the unflagged rows of the pairs in which `column` raises the score."""
    masks = [model.raises_score[model.leading_columns == column].any(axis=0) for model in contributions]
    return (
        np.concatenate([model.flagged_rows[mask] for model, mask in zip(contributions, masks, strict=True)]),
        np.concatenate([model.unflagged_rows[mask] for model, mask in zip(contributions, masks, strict=True)]),
    )


def _choose_separating_condition(
    dataset: Dataset, column: int, flagged_rows: Array, unflagged_rows: Array
) -> SplitCondition:
    """Return the condition on `column` whose rate differs most between `flagged_rows` and `unflagged_rows`."""
    description = dataset.table.columns[column]
    if description.block == BITS and description.missing is None:
        return SplitCondition(column)
    flagged, unflagged = (
        np.sort(dataset.table.read_numbers([column], rows)[0].astype(np.float64))  # NaN sorts last
        for rows in (flagged_rows, unflagged_rows)
    )
    values = np.unique(np.concatenate([flagged, unflagged]))
    values = values[~np.isnan(values)]
    if not len(values):
        return choose_default_condition(dataset, column)
    differences = np.searchsorted(flagged, values, "right") - np.searchsorted(unflagged, values, "right")
    if description.categories is not None:
        return SplitCondition(column, level=int(values[np.abs(np.diff(differences, prepend=0)).argmax()]))
    best = int(np.abs(differences).argmax())
    # After the largest value, only missing values remain.
    if best == len(values) - 1:
        return SplitCondition(column, threshold=np.inf, missing_is_false=False)
    return SplitCondition(
        column, threshold=float(values[best]), missing_is_false=not np.isnan([flagged[-1], unflagged[-1]]).any()
    )
