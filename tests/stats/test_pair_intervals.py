import numpy as np
import pytest

from dehusk.stats.pair_intervals import PairGroups, _compute_variance_terms, estimate_pair_ratio


def test_variance_matches_sum_over_dependent_pairs():
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 12, (2, 80))
    residuals = rng.normal(size=12)[first] + rng.normal(size=12)[second]
    expected = sum(
        residuals[left] * residuals[right]
        for left in range(80)
        for right in range(80)
        if {first[left], second[left]} & {first[right], second[right]}
    )
    group_terms, counted_twice = _compute_variance_terms(residuals, PairGroups(first, second, first * 0))
    assert group_terms.sum() - counted_twice == pytest.approx(expected)


@pytest.mark.parametrize("group_count", [15, 30, 300])
def test_interval_covers_true_ratio(group_count):
    """The credit of a pair depends on the groups of both rows."""
    rng, covered_count = np.random.default_rng(group_count), 0
    for _ in range(400):
        effects = rng.random(2 * group_count)
        first, second = rng.permuted(np.resize(np.arange(group_count), (2, 900)), axis=1) + np.array(
            [[0], [group_count]]
        )
        credits = rng.random(900) < (effects[first] + effects[second]) / 2
        estimate = estimate_pair_ratio(credits * 1.0, np.ones(900), PairGroups(first, second, first * 0))
        covered_count += estimate.low <= 0.5 <= estimate.high
    assert 0.92 <= covered_count / 400 <= 0.98


def test_upper_bound_of_skewed_ratio_is_rarely_too_low():
    """Group effects are exponential with mean 1, so the expected ratio is 2."""
    rng, miss_count = np.random.default_rng(0), 0
    for _ in range(600):
        effects = rng.exponential(size=30)
        first, second = rng.integers(30, size=(2, 300))
        groups = PairGroups(first, second, first * 0)
        estimate = estimate_pair_ratio(effects[first] + effects[second], np.ones(300), groups, is_proportion=False)
        miss_count += estimate.high < 2
    assert miss_count / 600 <= 0.05


def test_credit_fixed_by_one_group_gives_the_binomial_interval():
    """Wilson's interval for 8 of 9 is 0.565 to 0.980."""
    first = np.arange(900) % 9
    groups = PairGroups(first, np.arange(900) % 140 + 9, first * 0)
    estimate = estimate_pair_ratio((first > 0) * 1.0, np.ones(900), groups)
    assert (estimate.low, estimate.high) == pytest.approx((0.565, 0.980), abs=0.001)


def test_unanimous_pairs_allow_for_one_unobserved_group():
    first = np.arange(800) % 8
    estimate = estimate_pair_ratio(np.ones(800), np.ones(800), PairGroups(first, np.arange(800) + 8, first * 0))
    assert (estimate.low, estimate.value, estimate.high) == pytest.approx((0.9, 1, 1))


def test_interval_includes_variance_between_models():
    rows, models = np.arange(800), np.arange(800) % 2
    estimate = estimate_pair_ratio(models * 1.0, np.ones(800), PairGroups(rows, rows + 800, models))
    assert estimate.low < 0.1 and estimate.high > 0.9
