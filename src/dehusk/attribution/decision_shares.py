"""Decision shares: which concepts turn a row that the model does not flag into one that it flags.

For a pair of rows, the unflagged row receives the flagged row's columns one concept at a time, in a random order that
keeps each verdict's concepts adjacent. Each change of prediction is credited to the concept just moved. The mean credit
is the concept's Owen value; summed by verdict it is a Shapley value. Only predictions enter, so the shares do not
depend on the scale of the scores or on how many rows are flagged.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dehusk.attribution.mixed_rows import RowMixture, score_mixture
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.table import Table
from dehusk.core.taxonomy import CONCEPTS, Concept, Verdict
from dehusk.models.detector import Detector
from dehusk.schema.base import Document, Estimate, StoredArray
from dehusk.schema.summary import DecisionShares
from dehusk.stats.pair_intervals import PairGroups, estimate_pair_ratio

UNREAD = len(CONCEPTS)  # the concept index of a column that the model does not use
VERDICT_INDEX_BY_CONCEPT = np.array([list(Verdict).index(concept.verdict) for concept in CONCEPTS])
MIN_GROUPS_PER_PREDICTION = 5
# A noisy model can score a pair differently when it is called again. Its shares need this fraction of pairs to differ.
MIN_REPRODUCED_FRACTION = 0.25


class RowPairs(NamedTuple):
    """Table rows, each (pairs,)."""

    flagged: Array
    unflagged: Array


class DecisionCredits(Document):
    """One model's changes of prediction by pair and concept."""

    flagged_rows: StoredArray  # (pairs,)
    unflagged_rows: StoredArray  # (pairs,)
    credits: StoredArray  # (pairs, CONCEPTS): -1, 0 or 1; a row sums to 1 unless the model is noisy


def draw_row_pairs(
    dataset: Dataset, rows: Array, flagged: Array, pair_count: int, rng: np.random.Generator
) -> RowPairs | None:
    """Pair flagged with unflagged `rows`, using the rows of each kind equally often.

    `flagged` is (rows,) bool. Returns None if either prediction occurs in fewer than MIN_GROUPS_PER_PREDICTION groups.
    """
    flagged_rows, unflagged_rows = rows[flagged], rows[~flagged]
    group_counts = [len(np.unique(dataset.groups[members])) for members in (flagged_rows, unflagged_rows)]
    if min(group_counts) < MIN_GROUPS_PER_PREDICTION:
        return None
    return RowPairs(
        *(
            rng.permutation(np.resize(rng.permutation(members), pair_count))
            for members in (flagged_rows, unflagged_rows)
        )
    )


def compute_decision_credits(
    detector: Detector,
    table: Table,
    pairs: RowPairs,
    concepts: Mapping[int, Concept],
    pair_concepts: Mapping[int, Array],
    rng: np.random.Generator,
) -> DecisionCredits:
    """Walk each of `pairs` once, in its own random order.

    `concepts` gives the concept of each of `detector.columns`. `pair_concepts` replaces it, for some table columns, by
    a (pairs,) array of indices into CONCEPTS.
    """
    concept_by_column = np.full(len(table.columns), UNREAD)
    used_columns = detector.used_columns
    concept_by_column[used_columns] = [CONCEPTS.index(concepts[column]) for column in used_columns.tolist()]
    pair_concepts = {column: values for column, values in pair_concepts.items() if concept_by_column[column] != UNREAD}
    moved_concepts = np.flatnonzero(
        np.bincount(np.concatenate([concept_by_column[used_columns], *pair_concepts.values()]))
    )
    pair_count = len(pairs.flagged)
    orders = draw_concept_orders(moved_concepts, pair_count, rng)
    pair_indices = np.arange(pair_count)[:, None]
    steps = np.full((pair_count, UNREAD + 1), len(moved_concepts))  # at which each concept is moved
    steps[pair_indices, orders] = np.arange(len(moved_concepts))
    # The first and the last row are scored again too: then a noisy model's noise has no mean credit.
    is_moved = np.arange(len(moved_concepts) + 1)[:, None, None] > steps.T
    mixture = RowMixture(pairs.unflagged, pairs.flagged, concept_by_column, pair_concepts, is_moved)
    is_flagged = score_mixture(detector, table, mixture) >= detector.threshold
    credits = np.zeros((pair_count, len(CONCEPTS)), np.int8)
    credits[pair_indices, orders] = np.diff(is_flagged.astype(np.int8), axis=0).T
    return DecisionCredits(flagged_rows=pairs.flagged, unflagged_rows=pairs.unflagged, credits=credits)


def draw_concept_orders(concept_indices: Array, pair_count: int, rng: np.random.Generator) -> Array:
    """Return (pair_count, concepts): random orders of `concept_indices` with each verdict's concepts adjacent."""
    verdict_ranks = rng.random((pair_count, len(Verdict))).argsort(axis=1)
    keys = verdict_ranks[:, VERDICT_INDEX_BY_CONCEPT] + rng.random((pair_count, len(CONCEPTS)))
    return concept_indices[keys[:, concept_indices].argsort(axis=1)]


def build_hierarchy(detector: Detector, concepts: Mapping[int, Concept]) -> Array:
    """Return (2, detector columns): the verdict index and the concept index of each column."""
    concept_indices = np.array([CONCEPTS.index(concepts[column]) for column in detector.columns.tolist()], np.int64)
    return np.stack([VERDICT_INDEX_BY_CONCEPT[concept_indices], concept_indices])


def estimate_decision_shares(models: Sequence[DecisionCredits], groups: Array) -> DecisionShares | None:
    """Pool the credits of `models`. `groups` is the group id of every table row.

    Returns None if there are no credits, or if noise leaves too few pairs with different predictions.
    """
    if not models:
        return None
    credits = np.concatenate([model.credits for model in models]).astype(np.float64)
    differences = credits.sum(axis=1)
    if differences.mean() < MIN_REPRODUCED_FRACTION:
        return None
    flagged_rows = np.concatenate([model.flagged_rows for model in models])
    unflagged_rows = np.concatenate([model.unflagged_rows for model in models])
    model_indices = np.repeat(np.arange(len(models)), [len(model.credits) for model in models])
    pair_groups = PairGroups(groups[flagged_rows], groups[unflagged_rows], model_indices)

    def estimate_share(*members: Concept) -> Estimate:
        summed = credits[:, [CONCEPTS.index(concept) for concept in members]].sum(axis=1)
        return estimate_pair_ratio(summed, differences, pair_groups)

    def estimate_verdicts(*verdicts: Verdict) -> Estimate:
        return estimate_share(*(concept for concept in CONCEPTS if concept.verdict in verdicts))

    concept_shares = {concept: estimate_share(concept) for concept in CONCEPTS}
    return DecisionShares(
        pairs=len(credits),
        flagged_rows=len(np.unique(flagged_rows)),
        unflagged_rows=len(np.unique(unflagged_rows)),
        verdicts={verdict: estimate_verdicts(verdict) for verdict in Verdict},
        concepts=dict(sorted(concept_shares.items(), key=lambda item: -item[1].value)),
        wrapper=estimate_verdicts(Verdict.ARTIFACT, Verdict.LEAK),
    )
