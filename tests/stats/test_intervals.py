import numpy as np
import pytest
from scipy.stats import binomtest

from dehusk.stats.intervals import (
    build_percentile_estimate,
    compute_bootstrap_sums,
    estimate_balanced_rate,
    estimate_rate,
)


@pytest.mark.parametrize(("positive_count", "row_count"), [(0, 10), (3, 10), (40, 500), (25, 25)])
def test_estimate_rate_matches_wilson_interval_for_independent_rows(positive_count, row_count):
    rate = estimate_rate((np.arange(row_count) < positive_count) * 1.0, np.arange(row_count))
    assert (rate.low, rate.high) == pytest.approx(
        binomtest(positive_count, row_count).proportion_ci(method="wilson"), abs=1e-6
    )


def test_estimate_rate_ignores_duplicates_within_groups():
    values, groups = (np.arange(40) < 9) * 1.0, np.arange(40)
    original, duplicated = estimate_rate(values, groups), estimate_rate(np.repeat(values, 7), np.repeat(groups, 7))
    assert (duplicated.low, duplicated.high) == pytest.approx((original.low, original.high))


def test_intervals_reach_95_percent_coverage_on_grouped_samples():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(150), 4)
    wilson_covered = bootstrap_covered = 0
    for _ in range(300):
        values = (rng.random(600) < rng.beta(0.6, 1.4, 150)[groups]) * 1.0
        wilson_estimate = estimate_rate(values, groups)
        bootstrap_estimate = build_percentile_estimate(
            values.mean(), compute_bootstrap_sums(values, groups, 0) / compute_bootstrap_sums(values * 0 + 1, groups, 0)
        )
        wilson_covered += wilson_estimate.low <= 0.3 <= wilson_estimate.high
        bootstrap_covered += bootstrap_estimate.low <= 0.3 <= bootstrap_estimate.high
    assert wilson_covered / 300 >= 0.95  # conservative: the effective size is at most the group count
    assert 0.91 <= bootstrap_covered / 300 <= 0.985


def test_balanced_rate_weights_classes_equally_and_requires_both():
    classes, groups = (np.arange(100) < 10) * 1, np.arange(100)
    assert estimate_balanced_rate(1.0 - classes, classes, groups).value == 0.5
    assert estimate_balanced_rate(1.0 - classes, classes * 0, groups) is None
