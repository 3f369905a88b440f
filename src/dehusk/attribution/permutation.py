"""Score reliance: how far a model's score moves when a row receives some columns of another row."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dehusk.attribution.mixed_rows import RowMixture, score_mixture
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import Concept, Verdict
from dehusk.models.detector import Detector
from dehusk.schema.base import Document, Estimate, Rate, StoredArray
from dehusk.schema.summary import PermutationScore, PermutationScores
from dehusk.stats.intervals import (
    estimate_balanced_rate,
)
from dehusk.stats.pair_intervals import PairGroups, estimate_pair_ratio
from dehusk.stats.sampling import subsample_rows

MIN_ROWS = 20
MIN_SCORE_VARIATION = 0.005  # reliance is None if its denominator, the mean score difference, is below this
WRAPPER_SET = "wrapper"  # artifacts and leaks together
MAX_PROXY_GROUPS = 6
NEAR_THRESHOLD_FRACTION = 0.1  # of the rows


class PermutedScores(Document):
    """One model's scores on permuted rows; each array is (rows,).

    Rows exchange columns in pairs, so a partner's permuted score is the row's with all other columns permuted.
    """

    rows: StoredArray
    partner_indices: StoredArray  # into `rows`
    same_class_indices: StoredArray  # into `rows`: a partner with the same label
    original_scores: StoredArray
    threshold: float
    column_counts: dict[str, int]  # by column set
    permuted_scores: dict[str, StoredArray]  # by column set
    within_class_scores: dict[str, StoredArray]  # by column set


def build_column_sets(
    columns_by_concept: Mapping[Concept, Array], proxy_groups: Mapping[str, Sequence[int]]
) -> dict[str, Array]:
    """Return the table columns to permute together: each concept, verdict and leading proxy group, and the wrapper."""

    def collect_columns(*verdicts: Verdict) -> Array:
        selected = [columns for concept, columns in columns_by_concept.items() if concept.verdict in verdicts]
        return np.concatenate([np.empty(0, np.int64), *selected])

    column_sets = {f"concept:{concept}": columns for concept, columns in columns_by_concept.items()}
    column_sets |= {f"verdict:{verdict}": collect_columns(verdict) for verdict in Verdict}
    column_sets[WRAPPER_SET] = collect_columns(Verdict.ARTIFACT, Verdict.LEAK)
    leading_groups = list(proxy_groups.items())[:MAX_PROXY_GROUPS]
    return column_sets | {f"group:{name}": np.unique(columns) for name, columns in leading_groups}


def score_permutations(
    detector: Detector, dataset: Dataset, held_out: Array, column_sets: Mapping[str, Array], max_rows: int, seed: int
) -> PermutedScores | None:
    """Score up to `max_rows` of the `held_out` rows with each of `column_sets` permuted.

    Returns None if the model cannot be called or there are fewer than MIN_ROWS rows.
    """
    rng = create_rng(seed, "swaps")
    rows = subsample_rows(held_out, dataset.categories[held_out], max_rows, rng)
    if len(rows) < MIN_ROWS or not detector.can_rescore:
        return None
    partner_indices = _draw_partners(np.zeros(len(rows)), rng)
    same_class_indices = _draw_partners(dataset.labels[rows], rng)
    # A variant is a distinct set of used columns, of which the first is empty. A group is in the same variants.
    used_columns = detector.used_columns
    memberships = [np.zeros(len(used_columns), bool), *(np.isin(used_columns, item) for item in column_sets.values())]
    variants = {membership.tobytes(): membership for membership in memberships}
    is_moved, used_groups = np.unique(list(variants.values()), axis=1, return_inverse=True)
    groups = np.zeros(len(dataset.table.columns), np.int64)
    groups[used_columns] = used_groups
    if not len(used_columns):
        is_moved = np.zeros((1, 1), bool)

    def score_column_sets(donor_indices: Array) -> list[Array]:
        mixture = RowMixture(rows, rows[donor_indices], groups, {}, is_moved[:, :, None].repeat(len(rows), axis=2))
        scores = dict(zip(variants, score_mixture(detector, dataset.table, mixture), strict=True))
        return [scores[membership.tobytes()] for membership in memberships]

    original_scores, *permuted_scores = score_column_sets(partner_indices)
    _, *within_class_scores = score_column_sets(same_class_indices)
    return PermutedScores(
        rows=rows,
        partner_indices=partner_indices,
        same_class_indices=same_class_indices,
        original_scores=original_scores,
        threshold=detector.threshold,
        column_counts={name: len(columns) for name, columns in column_sets.items()},
        permuted_scores=dict(zip(column_sets, permuted_scores, strict=True)),
        within_class_scores=dict(zip(column_sets, within_class_scores, strict=True)),
    )


def compute_reliance(runs: Sequence[PermutedScores], dataset: Dataset) -> PermutationScores | None:
    """Pool the permuted scores of `runs`. Returns None if scores vary by less than MIN_SCORE_VARIATION."""
    original_scores = np.concatenate([run.original_scores for run in runs])

    def compute_changes(scores: Sequence[Array]) -> Array:
        return np.abs(np.concatenate(scores) - original_scores)

    total_changes = compute_changes([run.original_scores[run.partner_indices] for run in runs])
    if total_changes.mean() < MIN_SCORE_VARIATION:
        return None
    total_within_class = compute_changes([run.original_scores[run.same_class_indices] for run in runs]).mean()
    pair_groups = PairGroups(
        first=np.concatenate([dataset.groups[run.rows] for run in runs]),
        second=np.concatenate([dataset.groups[run.rows[run.partner_indices]] for run in runs]),
        models=np.repeat(np.arange(len(runs)), [len(run.rows) for run in runs]),
    )

    def estimate_share(changes: Array) -> Estimate:
        share = estimate_pair_ratio(changes, total_changes, pair_groups, is_proportion=False)
        value, low, high = np.clip([share.value, share.low, share.high], 0 if (changes >= 0).all() else -1, 1)
        return Estimate(value=value, low=low, high=high)

    scores, leads = {}, {}
    for name, column_count in runs[0].column_counts.items():
        changes = compute_changes([run.permuted_scores[name] for run in runs])
        complement_changes = compute_changes([run.permuted_scores[name][run.partner_indices] for run in runs])
        within_class = compute_changes([run.within_class_scores[name] for run in runs]).mean()
        is_changed = np.concatenate(
            [(run.permuted_scores[name] >= run.threshold) != (run.original_scores >= run.threshold) for run in runs]
        )
        leads[name] = estimate_share(changes - complement_changes)
        scores[name] = PermutationScore(
            columns=column_count,
            reliance=estimate_share(changes),
            rest=estimate_share(complement_changes),
            within_class=min(1, within_class / total_within_class)
            if total_within_class >= MIN_SCORE_VARIATION
            else None,
            changed_decisions=Rate(
                **dict(estimate_pair_ratio(is_changed * 1.0, np.ones(len(is_changed)), pair_groups)),
                rows=len(is_changed),
            ),
        )

    def select_scores(kind: str) -> dict[str, PermutationScore]:
        selected = {name.partition(":")[2]: score for name, score in scores.items() if name.startswith(f"{kind}:")}
        return dict(sorted(selected.items(), key=lambda item: -item[1].reliance.value))

    return PermutationScores(
        rows=len(total_changes),
        concepts={
            Concept(name): score
            for name, score in select_scores("concept").items()
            if score.columns or score.reliance.value
        },
        verdicts={Verdict(name): score for name, score in select_scores("verdict").items()},
        wrapper=scores[WRAPPER_SET],
        groups=select_scores("group"),
        leads={verdict: leads[f"verdict:{verdict}"] for verdict in Verdict},
        near_threshold=_compute_near_threshold_shares(runs),
    )


def _compute_near_threshold_shares(runs: Sequence[PermutedScores]) -> dict[Concept, float]:
    """Attribute the score gap between the rows nearest the rarer prediction and their partners, in descending order.

    Among rows with one prediction, the model's main cause is mostly absent and varies little, so mean reliance
    understates it. A concept's credit is the mean of moving it first and moving it last.
    """
    totals, total_gap = dict.fromkeys(Concept, 0.0), 0.0
    for run in runs:
        direction = -1 if np.mean(run.original_scores >= run.threshold) > 0.5 else 1
        scores, partners = direction * run.original_scores, run.partner_indices
        nearest = np.argsort(-scores, kind="stable")[: math.ceil(NEAR_THRESHOLD_FRACTION * len(scores))]
        nearest = nearest[scores[nearest] > scores[partners[nearest]]]
        total_gap += float((scores - scores[partners])[nearest].sum())
        for concept in Concept:
            changes = direction * run.permuted_scores.get(f"concept:{concept}", run.original_scores) - scores
            totals[concept] += float((changes[partners] - changes)[nearest].sum()) / 2
    ranked = sorted(totals, key=lambda concept: -totals[concept])
    return {concept: totals[concept] / total_gap for concept in ranked if totals[concept]}


def compute_permuted_accuracy(runs: Sequence[PermutedScores], dataset: Dataset) -> Estimate | None:
    """Return the balanced accuracy when each row has another row's artifacts and leaks; None without both classes."""
    rows = np.concatenate([run.rows for run in runs])
    flagged = np.concatenate([run.permuted_scores[WRAPPER_SET] >= run.threshold for run in runs])
    return estimate_balanced_rate(flagged == dataset.labels[rows], dataset.labels[rows], dataset.groups[rows])


def _draw_partners(classes: Array, rng: np.random.Generator) -> Array:
    """Return (rows,) the index of each row's partner within its class. An unpaired row is its own partner."""
    partner_indices = np.arange(len(classes))
    for value in np.unique(classes):
        members = rng.permutation(np.flatnonzero(classes == value))
        first, second = members[: len(members) // 2 * 2].reshape(2, -1)
        partner_indices[first], partner_indices[second] = second, first
    return partner_indices
