"""The causes of the first model's predictions: a row for each audited file, and clusters of false positives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dehusk.attribution.row_contributions import BATCH_PAIRS, PAIRS_PER_ROW, RowContributions, compute_row_contributions
from dehusk.attribution.wrapped_pairs import find_copy_pairs
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CATEGORIES, CONCEPTS, Concept
from dehusk.data.loading import LoadedDataset
from dehusk.evaluation.error_clusters import MAX_CLUSTERED_ROWS, MIN_CLUSTER_ROWS, cluster_false_positives
from dehusk.evaluation.row_causes import CauseFormatter
from dehusk.evaluation.runs import AuditContext
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.findings import Evidence
from dehusk.schema.causes import FalsePositiveCluster
from dehusk.schema.result import FilePrediction

MAX_CONCEPTS = 3
MAX_FEATURES = 5
MIN_RELATIVE_CONTRIBUTION = 0.1  # of the file's largest contribution


class PredictionCauses(NamedTuple):
    files: tuple[FilePrediction, ...] = ()
    false_positive_clusters: tuple[FalsePositiveCluster, ...] = ()


def explain_predictions(
    loaded: LoadedDataset,
    context: AuditContext,
    classifier: ColumnClassifier,
    evidence: Evidence,
    *,
    may_call_model: bool,
) -> PredictionCauses:
    """Explain every row if the table was extracted from files, and otherwise only false positives."""
    dataset, detector, seed = classifier.dataset, context.detectors[0], context.run_context.seed
    formatter, can_rescore = CauseFormatter(classifier), may_call_model and detector.can_rescore
    if loaded.extracted:
        rows = np.arange(len(dataset))
        scores = detector.score(dataset.table, rows)
    else:
        rows, scores = context.outputs[0].test, context.outputs[0].test_scores
    flagged, labels = scores >= detector.threshold, dataset.labels[rows]
    trained_on = np.isin(rows, context.first_cohort.train)
    is_false_positive = flagged & (labels == 0) & ~trained_on

    order = create_rng(seed, "explained rows").permutation(len(rows))
    if loaded.extracted:  # the errors come first, in case not every row can be explained
        order = order[np.argsort(labels[order] != 1 - flagged[order], kind="stable")]
        flagged_rows, unflagged_rows = rows[order[flagged[order]]], rows[order[~flagged[order]]]
    else:
        flagged_rows = rows[order[is_false_positive[order]]][:MAX_CLUSTERED_ROWS]
        unflagged_rows = rows[order[~flagged[order]]][: min(PAIRS_PER_ROW * len(flagged_rows), BATCH_PAIRS)]
        can_rescore &= len(flagged_rows) >= MIN_CLUSTER_ROWS
    contributions = {}
    if can_rescore:
        contributions = compute_row_contributions(detector, dataset.table, evidence, flagged_rows, unflagged_rows, seed)
    clusters = cluster_false_positives(rows[is_false_positive], contributions, formatter)
    if not loaded.extracted:
        return PredictionCauses((), clusters)

    by_concept = np.zeros((len(rows), len(CONCEPTS)))
    for row, row_contributions in contributions.items():
        by_concept[row] = row_contributions.by_concept
    if not can_rescore and detector.score_bytes is None:  # a byte model does not read the surrogate's columns
        by_concept = _compute_surrogate_contributions(dataset, context, evidence.concepts)
    originals = _find_originals(dataset)
    cells_by_name = {sample.name: dict(sample.cells) for sample in loaded.samples or ()}
    files = tuple(
        FilePrediction(
            file=formatter.get_row_name(row),
            sha256=dataset.ids[row],
            category=CATEGORIES[dataset.categories[row]],
            packer=formatter.get_text("packer_name", row),
            score=scores[row],
            flagged=flagged[row],
            trained_on=trained_on[row],
            manifest=cells_by_name.get(formatter.get_row_name(row), {}),
            original=formatter.get_row_name(originals[row]) if row in originals else None,
            concepts=_select_leading_concepts(by_concept[row] if flagged[row] else -by_concept[row]),
            **_describe_contributions(row, contributions.get(row), formatter),
        )
        for row in rows.tolist()
    )
    return PredictionCauses(files, clusters)


def _describe_contributions(
    row: int, contributions: RowContributions | None, formatter: CauseFormatter
) -> dict[str, Any]:
    """Return the fields of FilePrediction that need the model's contributions."""
    if contributions is None:
        return {}
    by_concept = contributions.by_concept
    leading = zip(
        contributions.columns[:MAX_FEATURES].tolist(), contributions.concept_indices, contributions.values, strict=False
    )
    return {
        "contributions": {
            CONCEPTS[index]: by_concept[index]
            for index in np.argsort(-np.abs(by_concept), kind="stable")
            if by_concept[index]
        },
        "absent_concepts": formatter.find_absent_concepts(row, contributions),
        "features": [formatter.build_cause(column, CONCEPTS[index], [row], value) for column, index, value in leading],
    }


def _find_originals(dataset: Dataset) -> dict[int, int]:
    """Return the table row of the original, for each row that is a wrapped or packed copy."""
    pairs = find_copy_pairs(dataset)
    return dict(zip(pairs.copies.tolist(), pairs.originals.tolist(), strict=True))


def _select_leading_concepts(by_concept: Array) -> tuple[Concept, ...]:
    """`by_concept` is (CONCEPTS,), and positive towards the row's prediction."""
    return tuple(
        CONCEPTS[index]
        for index in np.argsort(-by_concept)[:MAX_CONCEPTS]
        if by_concept[index] > max(0, MIN_RELATIVE_CONTRIBUTION * by_concept.max())
    )


def _compute_surrogate_contributions(dataset: Dataset, context: AuditContext, concepts: Mapping[int, Concept]) -> Array:
    """Return (rows, concepts): the change in malicious share at each concept's splits in the first surrogate."""
    output, contributions = context.outputs[0], np.zeros((len(dataset), len(CONCEPTS)))
    nodes = output.run.surrogate.nodes if output.run.surrogate else ()
    malicious = [node.rows[1] / sum(node.rows) for node in nodes]
    node_by_row = np.zeros(len(dataset), np.int64)
    for index, condition in sorted(output.split_conditions.items()):
        rows = np.flatnonzero(node_by_row == index)
        node_by_row[rows] = np.where(
            condition.evaluate_rows(dataset.table, rows), nodes[index].yes or 0, nodes[index].no or 0
        )
        contributions[rows, CONCEPTS.index(concepts[condition.column])] += (
            np.take(malicious, node_by_row[rows]) - malicious[index]
        )
    return contributions
