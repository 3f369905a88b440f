"""Cluster the false positives by their contributions, and describe each cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_matrix

from dehusk.attribution.row_contributions import RowContributions
from dehusk.core.arrays import Array
from dehusk.core.taxonomy import CONCEPTS
from dehusk.core.text import format_count
from dehusk.evaluation.row_causes import CauseFormatter
from dehusk.schema.causes import ABSENT_CONCEPT_NAMES, FalsePositiveCluster

MAX_CLUSTERED_ROWS = 2000  # the distance matrix is quadratic
MAX_COSINE_DISTANCE = 0.5  # the mean, between two clusters that are merged
MIN_CLUSTER_ROWS = 2
MAX_CLUSTERS = 8
MAX_CLUSTER_FEATURES, MAX_DESCRIBED_FEATURES = 5, 2
MIN_DESCRIBED_SHARE = 0.15  # for a concept or feature after the first
MIN_TRAIT_SHARE = 0.8  # of a cluster's rows, for a packer, wrapper or toolchain to be named
TRAIT_PHRASES = {"packer_name": "packed with", "wrapper_name": "wrapped in", "toolchain_name": "built with"}


def cluster_false_positives(
    false_positive_rows: Array, contributions: Mapping[int, RowContributions], formatter: CauseFormatter
) -> tuple[FalsePositiveCluster, ...]:
    """Return the largest clusters among the table rows `false_positive_rows` that have `contributions`.

    The clustering is by average linkage on the cosine distance between the rows' leading contributions.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    rows = [row for row in false_positive_rows.tolist() if row in contributions and len(contributions[row].columns)]
    rows = rows[:: -(-len(rows) // MAX_CLUSTERED_ROWS) or 1]
    if len(rows) < MIN_CLUSTER_ROWS:
        return ()
    members = [contributions[row] for row in rows]
    vectors = csr_matrix(
        (
            np.concatenate([member.values / np.linalg.norm(member.values) for member in members]),
            np.concatenate([member.columns for member in members]),
            np.cumsum([0, *(len(member.columns) for member in members)]),
        )
    )
    similarities = (vectors @ vectors.T).toarray()
    distances = (1 - similarities[np.triu_indices(len(rows), 1)]).clip(min=0)
    labels = fcluster(linkage(distances, "average"), MAX_COSINE_DISTANCE, "distance")
    clusters = []
    for label, size in Counter(labels.tolist()).most_common(MAX_CLUSTERS):
        if size >= MIN_CLUSTER_ROWS:
            indices = np.flatnonzero(labels == label)
            indices = indices[np.argsort(-similarities[np.ix_(indices, indices)].sum(axis=1).round(9), kind="stable")]
            clusters.append(
                _build_cluster([rows[index] for index in indices], size / len(rows), contributions, formatter)
            )
    return tuple(clusters)


def _build_cluster(
    rows: list[int], share: float, contributions: Mapping[int, RowContributions], formatter: CauseFormatter
) -> FalsePositiveCluster:
    members = [contributions[row] for row in rows]
    totals = np.sum([member.by_concept for member in members], axis=0).clip(min=0)
    concepts = {
        CONCEPTS[index]: float(totals[index] / totals.sum())
        for index in np.argsort(-totals, kind="stable")
        if totals[index]
    }
    weights = np.zeros((len(formatter.dataset.table.columns), len(CONCEPTS)))
    for member in members:
        weights[member.columns, member.concept_indices] += member.values
    column_weights = weights.sum(axis=1) / weights.sum()
    features = tuple(
        formatter.build_cause(column, CONCEPTS[weights[column].argmax()], rows, column_weights[column])
        for column in np.argsort(-column_weights, kind="stable")[:MAX_CLUSTER_FEATURES].tolist()
        if column_weights[column]
    )
    absent_counts = Counter(
        concept for row in rows for concept in formatter.find_absent_concepts(row, contributions[row])
    )
    causes = [
        f"{ABSENT_CONCEPT_NAMES[concept] if 2 * absent_counts[concept] > len(rows) else concept} ({concept_share:.0%})"
        for rank, (concept, concept_share) in enumerate(concepts.items())
        if rank == 0 or (rank < 3 and concept_share >= MIN_DESCRIBED_SHARE)
    ]
    leading = [
        cause.format_text()
        for rank, cause in enumerate(features[:MAX_DESCRIBED_FEATURES])
        if rank == 0 or cause.contribution >= MIN_DESCRIBED_SHARE / 3
    ]
    files = tuple(map(formatter.get_row_name, rows))
    description = (
        f"{format_count(len(rows), 'false positive')}{_describe_trait(rows, formatter)} are flagged for "
        f"{_join_phrases(causes)}. Top features: {'; '.join(leading)}."
    )
    return FalsePositiveCluster(
        rows=len(rows), share=share, concepts=concepts, features=features, files=files, description=description
    )


def _describe_trait(rows: list[int], formatter: CauseFormatter) -> str:
    """Name the packer, wrapper or toolchain that nearly all `rows` share, if any."""
    for column_name, phrase in TRAIT_PHRASES.items():
        name, count = Counter(formatter.get_text(column_name, row) for row in rows).most_common(1)[0]
        if name not in (None, "none", "unknown") and count >= MIN_TRAIT_SHARE * len(rows):
            return f" ({'all' if count == len(rows) else count} {phrase} {name})"
    return ""


def _join_phrases(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))
