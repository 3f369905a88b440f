"""95% confidence intervals for a ratio of sums over pairs of rows, where both rows of a pair belong to groups."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from dehusk.core.arrays import Array
from dehusk.schema.base import Estimate
from dehusk.stats.intervals import Z_95, compute_wilson_bounds


class PairGroups(NamedTuple):
    """The dependence between pairs; each array is (pairs,)."""

    first: Array  # the group id of the first row
    second: Array
    models: Array  # from 0: the model that scored the pair


def estimate_pair_ratio(
    numerators: Array, denominators: Array, groups: PairGroups, *, is_proportion: bool = True
) -> Estimate:
    """Return sum(`numerators`) / sum(`denominators`), both (pairs,), with its interval.

    Two pairs are dependent if they share a group through either row. The variance is the one that resampling whole
    groups gives, without counting the noise of a single pair once for each of its rows (a dyadic cluster-robust
    variance), plus the variance between models. With `is_proportion` the interval is Wilson's, which suits a ratio
    near 0 or 1, and allows for one more group of a kind that was not observed. Otherwise, for non-negative
    `numerators`, the upper bound is computed on a logarithmic scale.
    """
    total = float(denominators.sum())
    ratio = float(numerators.sum()) / total
    residuals = (numerators - ratio * denominators) / total
    group_count = min(_count_effective_groups(groups.first), _count_effective_groups(groups.second))
    group_terms, cell_variance = _compute_variance_terms(residuals, groups)
    # The estimated ratio absorbs part of every group's deviation, and each pair has two groups.
    distinct_count = _count_effective_groups(np.concatenate([groups.first, groups.second]))
    group_variance = float(group_terms.sum()) * distinct_count / max(distinct_count - 2, 1.0)
    # In small samples the difference can fall below the variance of independent cells, which is then the floor.
    variance = max(group_variance - cell_variance, cell_variance)
    degrees_of_freedom = max(group_count - 1, 1.0)
    if not is_proportion and (spread := float(group_terms.var()) * len(group_terms)) > 0:
        # Satterthwaite's approximation: unbounded values let a few groups dominate the variance.
        degrees_of_freedom = min(degrees_of_freedom, max(2 * variance**2 / spread, 2.0))
    model_residuals = np.bincount(groups.models, residuals)
    if (model_count := len(np.unique(groups.models))) > 1:
        variance += float(np.square(model_residuals).sum()) * model_count / (model_count - 1)
    quantile = float(stdtrit(degrees_of_freedom, 0.975))
    low, high = ratio - quantile * math.sqrt(variance), ratio + quantile * math.sqrt(variance)
    if is_proportion:
        if 0 < ratio < 1 and variance > 0:
            low, high = compute_wilson_bounds(ratio, ratio * (1 - ratio) / variance, quantile)
            if model_count == 1:
                # Pairs are at worst copies of one pair for each group. That variance is a bound and
                # not an estimate, so it takes the normal quantile.
                max_variance = len(residuals) * float(np.square(residuals).sum()) / min(group_count, distinct_count / 2)
                min_low, max_high = compute_wilson_bounds(ratio, ratio * (1 - ratio) / max_variance, Z_95)
                low, high = max(low, min_low), min(high, max_high)
        unobserved_share = 1 / (group_count + 2)  # Laplace's rule of succession
        low = min(low, ratio * (1 - unobserved_share))
        high = max(high, ratio + (1 - ratio) * unobserved_share)
    elif ratio > 0 and (numerators >= 0).all():
        # A sample that lacks the largest values underestimates the ratio and its variance together.
        high = ratio * math.exp((high - ratio) / ratio)
    return Estimate(value=ratio, low=min(low, ratio), high=max(high, ratio))


def _count_effective_groups(group_ids: Array) -> float:
    """Return Kish's effective number of groups, which is lower where a few groups hold most pairs."""
    sizes = np.unique(group_ids, return_counts=True)[1].astype(np.float64)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _compute_variance_terms(residuals: Array, groups: PairGroups) -> tuple[Array, float]:
    """Return each group's squared sum of `residuals`, and the part of their total that two groups count twice.

    The total minus that part is the sum of residual products over all pairs of pairs that share a group.
    """
    ids, indices = np.unique(np.stack([groups.first, groups.second]), return_inverse=True)
    first, second = np.sort(indices.reshape(2, -1), axis=0)
    is_between = first != second
    group_sums = np.bincount(first, residuals, len(ids)) + np.bincount(second, residuals * is_between, len(ids))
    cells = np.unique(first * len(ids) + second, return_inverse=True)[1]
    return np.square(group_sums), float(np.square(np.bincount(cells, residuals * is_between)).sum())
