import numpy as np
import pytest

from dehusk.stats.sampling import draw_fraction, draw_latest_groups, subsample_rows


@pytest.mark.parametrize("seed", range(10))
def test_draw_fraction_stratifies_rows_without_splitting_groups(seed):
    rng = np.random.default_rng(seed)
    strata, groups = rng.integers(4, size=2000), rng.integers(1500, size=2000)
    is_drawn = draw_fraction(strata, groups, 0.2, rng)
    assert not set(groups[is_drawn]) & set(groups[~is_drawn])
    assert np.bincount(strata, is_drawn) / np.bincount(strata) == pytest.approx(0.2, abs=0.02)


def test_draw_latest_groups_excludes_group_with_earlier_row():
    dates, groups = np.arange(10), np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 0])
    assert np.flatnonzero(draw_latest_groups(dates, groups, 0.2)).tolist() == [7, 8]


def test_subsample_rows_preserves_stratum_proportions():
    rows = np.arange(1000)
    subsample = subsample_rows(rows, (rows >= 900) * 1, 50, np.random.default_rng(0))
    assert (len(set(subsample)), (subsample >= 900).sum()) == (50, 5)


@pytest.mark.parametrize("seed", range(5))
def test_draw_fraction_leaves_dominant_group_undrawn(seed):
    groups = np.maximum(np.arange(500), 149)
    is_drawn = draw_fraction(np.zeros(500, int), groups, 0.2, np.random.default_rng(seed))
    assert (is_drawn[:150].sum(), is_drawn.sum()) == (0, 70)


@pytest.mark.parametrize(("group_count", "expected"), [(1, 0), (3, 1), (8, 1)])
def test_draw_fraction_draws_from_stratum_of_large_groups(group_count, expected):
    groups = np.repeat(np.arange(group_count), 50)
    assert draw_fraction(groups * 0, groups, 0.2, np.random.default_rng(0)).sum() == 50 * expected
