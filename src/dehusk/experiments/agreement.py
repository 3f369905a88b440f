"""The overlap between the importance distributions of two models or datasets, and its value under chance."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.taxonomy import Concept
from dehusk.evaluation.importance import (
    FindingIndex,
    average_importances,
    compute_importance_overlap,
    create_importance_getters,
    get_counted_shares,
    sum_weights_descending,
)
from dehusk.schema.findings import Finding
from dehusk.schema.runs import Run
from dehusk.schema.study import ImportanceAgreement
from dehusk.schema.summary import DecisionShares
from dehusk.stats.intervals import RESAMPLE_COUNT, Z_95, build_percentile_estimate

Granularity = Literal["column", "group", "concept"]
GRANULARITIES: tuple[Granularity, ...] = ("column", "group", "concept")


class RunSet(NamedTuple):
    """The runs of one cell that have a surrogate tree, and the number of input columns of each concept."""

    runs: Sequence[Run]
    column_counts: Mapping[Concept, int]
    decisions: DecisionShares | None = None  # if set, they replace the trees' importances by concept


@dataclass(frozen=True)
class _ImportanceDistribution:
    """The importances of one RunSet at one granularity. Keys are columns, proxy groups or concepts."""

    run_importances: Sequence[Mapping[str, float]]
    unit_importances: Array  # the indivisible importances that the null model assigns to random columns
    count_columns: Callable[[str], int]  # the number of input columns that belong to a key
    total_column_count: int
    standard_errors: Mapping[str, float] | None = None  # by key, if `run_importances` holds one pooled estimate

    @property
    def mean(self) -> dict[str, float]:
        return average_importances(self.run_importances)


def compute_agreement(
    pairs: Sequence[tuple[RunSet, RunSet]],
    granularity: Granularity,
    findings: FindingIndex,
    rng: np.random.Generator,
    *,
    names: tuple[str, str],
    within: str,
) -> ImportanceAgreement:
    """Return the mean importance overlap of `pairs`, which has one entry for each composition.

    `names` are the two models or datasets that are compared, and `within` is the dataset or model that they share.
    """
    feature_groups = _map_features_to_groups(findings, next((run.dataset for run in pairs[0][0].runs), ""))
    observed, resampled, null_samples, undetermined = [], [], [], []
    for pair in pairs:
        first, second = (_build_distribution(run_set, granularity, findings, feature_groups) for run_set in pair)
        keys = list(first.mean | second.mean)
        observed.append(compute_importance_overlap(first.mean, second.mean))
        resampled.append(np.minimum(_resample_runs(first, keys, rng), _resample_runs(second, keys, rng)).sum(axis=1))
        null_samples.append([_sample_null_overlap(first, second, rng), _sample_null_overlap(second, first, rng)])
        undetermined.append(_sum_incomparable_importance(first, second) + _sum_incomparable_importance(second, first))
    pair_indices = rng.integers(len(pairs), size=(len(pairs), RESAMPLE_COUNT))
    pooled = np.array(resampled)[pair_indices, np.arange(RESAMPLE_COUNT)].mean(axis=0).clip(0, 1)
    estimate = build_percentile_estimate(float(np.mean(observed)), pooled)
    # Compositions share rows and columns and are not independent, so their quantiles are averaged, not their samples.
    null_overlaps: Array = np.array(null_samples).reshape(len(pairs), -1)
    return ImportanceAgreement(
        first=names[0],
        second=names[1],
        within=within,
        grain=granularity,
        agreement=estimate,
        chance=null_overlaps.mean(),
        chance_high=np.quantile(null_overlaps, 0.95, axis=1).mean(),
        at_most=min(1.0, estimate.high + np.mean(undetermined)),
        compositions=len(pairs),
        basis="model" if granularity == "concept" and pairs[0][0].decisions else "surrogate",
    )


def _map_features_to_groups(findings: FindingIndex, dataset_name: str) -> dict[str, str]:
    """Return the proxy group of each feature and proxy of one dataset. Another dataset's features map to them too."""
    dataset_findings = [finding for finding in findings.values() if finding.dataset == dataset_name]
    proxy_groups = {
        proxy.feature: finding.group or finding.feature
        for finding in reversed(dataset_findings)
        for proxy in finding.stand_ins
    }
    return proxy_groups | {finding.feature: finding.group or finding.feature for finding in dataset_findings}


def _find_group(finding: Finding, feature_groups: Mapping[str, str]) -> str:
    names = (finding.feature, *(proxy.feature for proxy in finding.stand_ins))
    return next((feature_groups[name] for name in names if name in feature_groups), finding.group or finding.feature)


def _build_distribution(
    run_set: RunSet, granularity: Granularity, findings: FindingIndex, feature_groups: Mapping[str, str]
) -> _ImportanceDistribution:
    runs, column_counts, decisions = run_set
    if granularity == "concept" and decisions:
        return _build_decision_distribution(decisions, column_counts)
    by_column = [create_importance_getters(findings)["column"](run) for run in runs]
    total_column_count = sum(column_counts.values())
    if granularity == "column":
        unit_importances = _convert_to_array(average_importances(by_column))
        return _ImportanceDistribution(by_column, unit_importances, lambda _: 1, total_column_count)

    used_findings = {feature.name: findings[run.dataset, feature.name] for run in runs for feature in run.features}
    groups = {name: _find_group(finding, feature_groups) for name, finding in used_findings.items()}
    if granularity == "group":
        group_sizes: dict[str, int] = {}
        for finding in findings.values():
            group = _find_group(finding, feature_groups)
            group_sizes[group] = max(group_sizes.get(group, 0), 1 + finding.stand_in_count)
        by_group = [
            sum_weights_descending((groups[name], share) for name, share in importances.items())
            for importances in by_column
        ]
        unit_importances = _convert_to_array(average_importances(by_group))
        return _ImportanceDistribution(by_group, unit_importances, group_sizes.__getitem__, total_column_count)

    # Two unknown columns do not count as agreeing. The null model draws classified columns only: otherwise its overlap
    # would be near 0 in a table of mostly unknown columns.
    by_concept = [
        {str(concept): share for concept, share in run.concepts.items() if concept is not Concept.UNKNOWN}
        for run in runs
    ]
    classified_importances = sum_weights_descending(
        (groups[name], share * (1 - get_counted_shares(used_findings[name]).get(Concept.UNKNOWN, 0)))
        for name, share in average_importances(by_column).items()
    )
    return _ImportanceDistribution(
        by_concept,
        _convert_to_array(classified_importances),
        lambda key: column_counts.get(Concept(key), 0),
        total_column_count - column_counts.get(Concept.UNKNOWN, 0),
    )


def _build_decision_distribution(
    decisions: DecisionShares, column_counts: Mapping[Concept, int]
) -> _ImportanceDistribution:
    """Negative shares count as 0, and the others are rescaled to sum to 1. `unknown` agrees with nothing."""
    total = sum(max(0, share.value) for share in decisions.concepts.values())
    known = {
        str(concept): share
        for concept, share in decisions.concepts.items()
        if concept is not Concept.UNKNOWN and share.value > 0
    }
    shares = {concept: share.value / total for concept, share in known.items()}
    return _ImportanceDistribution(
        [shares],
        _convert_to_array(shares),
        lambda key: column_counts.get(Concept(key), 0),
        sum(column_counts.values()) - column_counts.get(Concept.UNKNOWN, 0),
        {concept: (share.high - share.low) / (2 * Z_95 * total) for concept, share in known.items()},
    )


def _convert_to_array(importances: Mapping[str, float]) -> Array:
    return np.array(list(importances.values()))


def _resample_runs(distribution: _ImportanceDistribution, keys: Sequence[str], rng: np.random.Generator) -> Array:
    """Return the (RESAMPLE_COUNT, keys) mean importances over bootstrap samples of the runs, or over normal errors."""
    if (errors := distribution.standard_errors) is not None:
        means, scales = ([values.get(key, 0.0) for key in keys] for values in (distribution.mean, errors))
        return rng.normal(means, scales, (RESAMPLE_COUNT, len(keys))).clip(0)
    run_count = len(distribution.run_importances)
    rows = [[importances.get(key, 0.0) for key in keys] for importances in distribution.run_importances]
    multiplicities = rng.multinomial(run_count, np.full(run_count, 1 / run_count), RESAMPLE_COUNT)
    return np.einsum("rn,nk->rk", multiplicities, np.array(rows).reshape(run_count, len(keys))) / run_count


def _sample_null_overlap(
    fixed: _ImportanceDistribution, randomised: _ImportanceDistribution, rng: np.random.Generator
) -> Array:
    """Return (RESAMPLE_COUNT,) overlaps with `fixed`, with the units of `randomised` on random table columns."""
    mean, units = fixed.mean, randomised.unit_importances
    boundaries, importances = np.cumsum([randomised.count_columns(key) for key in mean]), _convert_to_array(mean)
    column_count = max(randomised.total_column_count, len(units), *boundaries[-1:])
    overlaps = np.empty(RESAMPLE_COUNT)
    for index in range(RESAMPLE_COUNT):
        key_indices = np.searchsorted(boundaries, rng.choice(column_count, len(units), replace=False), "right")
        overlaps[index] = np.minimum(np.bincount(key_indices, units, len(mean))[: len(mean)], importances).sum()
    return overlaps


def _sum_incomparable_importance(distribution: _ImportanceDistribution, other: _ImportanceDistribution) -> float:
    """Return the importance in `distribution` that is unknown, or on a concept with no column in `other`."""
    return max(0.0, 1 - sum(share for key, share in distribution.mean.items() if other.count_columns(key)))
