"""Metrics of one mitigation: paired bootstrap losses by category, detection rates and reliance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dehusk.attribution.decision_shares import compute_decision_credits, draw_row_pairs, estimate_decision_shares
from dehusk.attribution.permutation import build_column_sets, compute_reliance, score_permutations
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import CATEGORIES, Concept
from dehusk.evaluation.performance import choose_threshold
from dehusk.evidence.findings import Evidence
from dehusk.models.detector import Detector
from dehusk.schema.base import Estimate, Rate
from dehusk.schema.summary import DecisionShares, PermutationScores
from dehusk.stats.intervals import build_percentile_estimate, compute_bootstrap_sums, estimate_rate

THRESHOLD = 0.5  # mitigations are compared at this score
PERMUTATION_ROWS = 600
DECISION_PAIRS = 400
FALSE_POSITIVE_RATES = {"1%": 0.01, "0.1%": 0.001}
MIN_FALSE_POSITIVES = 3  # expected, to estimate the threshold of a false-positive rate


class Strata(NamedTuple):
    """A partition of a dataset's rows."""

    codes: Array  # (dataset rows,) indices into `names`
    names: Sequence[str]

    @classmethod
    def from_categories(cls, dataset: Dataset) -> Strata:
        return cls(dataset.categories, CATEGORIES)


@dataclass(frozen=True)
class CategoryLosses:
    """The mean loss in each stratum. Row 0 of `means` is observed; the others are bootstrap samples of the groups.

    Instances built from the same rows and seed share their bootstrap samples, so their differences are paired.
    """

    categories: tuple[str, ...]
    means: Array  # (1 + RESAMPLE_COUNT, categories)

    @classmethod
    def from_losses(cls, losses: Array, dataset: Dataset, strata: Strata, rows: Array, seed: int) -> CategoryLosses:
        """Aggregate `losses`, which has one value for each row index in `rows`."""
        codes, groups = np.unique(strata.codes[rows]), dataset.groups[rows]
        membership = (strata.codes[rows, None] == codes).astype(np.float64)
        observed = losses @ membership / membership.sum(axis=0)
        sums = compute_bootstrap_sums(membership * losses[:, None], groups, seed)
        sizes = compute_bootstrap_sums(membership, groups, seed)
        resampled = np.where(sizes > 0, sums / np.maximum(sizes, 1), observed)
        return cls(tuple(strata.names[code] for code in codes), np.vstack([observed, resampled]))

    @classmethod
    def from_scores(cls, scores: Array, dataset: Dataset, strata: Strata, rows: Array, seed: int) -> CategoryLosses:
        """Aggregate the 0-1 loss at THRESHOLD of `scores`, which has one value for each row index in `rows`."""
        return cls.from_losses((scores >= THRESHOLD) != dataset.labels[rows], dataset, strata, rows, seed)

    @property
    def observed(self) -> dict[str, float]:
        return dict(zip(self.categories, self.means[0].tolist(), strict=True))

    @property
    def worst(self) -> Array:
        """(1 + RESAMPLE_COUNT,) the largest mean loss of any category."""
        return self.means.max(axis=1)

    @property
    def mean_accuracy(self) -> Array:
        """(1 + RESAMPLE_COUNT,) the accuracy averaged over categories; defined for the 0-1 loss."""
        return 1 - self.means.mean(axis=1)


def build_estimate(samples: Array) -> Estimate:
    """Return the estimate of a metric from `samples`: its observed value, followed by its bootstrap values."""
    return build_percentile_estimate(float(samples[0]), samples[1:])


def is_significantly_positive(samples: Array, z_score: float) -> bool:
    """Return whether `samples[0]` exceeds `z_score` standard deviations of the bootstrap values `samples[1:]`."""
    return bool(samples[0] > z_score * samples[1:].std() + 1e-12)


def measure_reliance(
    detector: Detector, dataset: Dataset, rows: Array, concept_columns: Mapping[Concept, Array], seed: int
) -> PermutationScores | None:
    """Return the permutation reliance of `detector` on each concept, on up to PERMUTATION_ROWS of `rows`.

    The result is None if the rows are too few or their scores are nearly constant.
    """
    scores = score_permutations(detector, dataset, rows, build_column_sets(concept_columns, {}), PERMUTATION_ROWS, seed)
    return compute_reliance([scores], dataset) if scores else None


def measure_decision_shares(
    detector: Detector,
    dataset: Dataset,
    rows: Array,
    concepts: Mapping[int, Concept],
    evidence: Evidence | None,
    seed: int,
) -> DecisionShares | None:
    """Return the decision shares of `detector` on pairs of `rows`, or None if it gives nearly all one prediction.

    `concepts` classifies the table's columns, and `evidence`, if any, refines that for each pair.
    """
    rng, is_flagged = create_rng(seed, "decision pairs"), detector.score(dataset.table, rows) >= detector.threshold
    if (pairs := draw_row_pairs(dataset, rows, is_flagged, DECISION_PAIRS, rng)) is None:
        return None
    pair_concepts = evidence.classify_pairs(*pairs, rng) if evidence else {}
    credits = compute_decision_credits(detector, dataset.table, pairs, concepts, pair_concepts, rng)
    return estimate_decision_shares([credits], dataset.groups)


def measure_detection_rates(
    dataset: Dataset, rows: Array, scores: Array
) -> tuple[dict[str, Rate | None], dict[str, str]]:
    """Return the detection rate at each of FALSE_POSITIVE_RATES, and the reason for each rate that is None.

    `scores` has one value for each row index in `rows`.
    """
    labels = dataset.labels[rows]
    benign_scores = scores[labels == 0]
    rates: dict[str, Rate | None] = dict.fromkeys(FALSE_POSITIVE_RATES)
    undefined = {}
    for name, false_positive_rate in FALSE_POSITIVE_RATES.items():
        required_count = math.ceil(MIN_FALSE_POSITIVES / false_positive_rate)
        if len(benign_scores) >= required_count and labels.any():
            is_detected = scores[labels == 1] >= choose_threshold(benign_scores, false_positive_rate)
            rates[name] = estimate_rate(is_detected, dataset.groups[rows[labels == 1]])
        else:
            undefined[f"detection at {name}"] = (
                f"It needs malicious test rows and {required_count:,} benign ones; "
                f"there are {len(benign_scores):,} benign."
            )
    return rates, undefined
