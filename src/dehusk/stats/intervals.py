"""95% confidence intervals for grouped rows. Duplicates and wrapped copies are not independent observations."""

import math
from functools import lru_cache

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.seeds import create_rng
from dehusk.schema.base import Estimate, Rate

Z_95 = 1.959964
RESAMPLE_COUNT = 400
GROUP_BIN_COUNT = 1024  # group ids are resampled modulo this count, which preserves the variance of a sum


def estimate_rate(values: Array, groups: Array) -> Rate:
    """Return the mean of `values` (rows,), each from 0 to 1, with a Wilson interval.

    `groups` (rows,) are group ids. The interval uses the effective sample size implied by the cluster-robust
    variance. Unlike a bootstrap interval, it does not have zero width after 0 errors in 10 rows.
    """
    mean = float(values.mean())
    group_indices = np.unique(groups, return_inverse=True)[1]
    variance = float(np.square(np.bincount(group_indices, values - mean)).sum()) / len(values) ** 2
    if variance > 1e-18:
        effective_size = min(len(values), mean * (1 - mean) / variance, int(group_indices.max()) + 1)
    else:  # assume that the rows of a group are perfectly correlated
        effective_size = len(values) ** 2 / float(np.square(np.bincount(group_indices)).sum())
    low, high = compute_wilson_bounds(mean, effective_size, Z_95)
    return Rate(value=mean, low=low, high=high, rows=len(values))


def compute_wilson_bounds(proportion: float, sample_size: float, quantile: float) -> tuple[float, float]:
    """Return the Wilson interval of `proportion` at `sample_size`; `quantile` is the normal or t quantile."""
    weight = quantile**2 / sample_size
    centre = (proportion + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(proportion, centre - half_width)), min(1.0, max(proportion, centre + half_width))


def estimate_balanced_rate(values: Array, classes: Array, groups: Array) -> Estimate | None:
    """Return the mean of the rates of `values` within `classes` 0 and 1, or None if either class is absent.

    `values`, `classes` and `groups` are all (rows,).
    """
    if not ((classes == 0).any() and (classes == 1).any()):
        return None
    negative, positive = (estimate_rate(values[classes == label], groups[classes == label]) for label in (0, 1))
    mean = (negative.value + positive.value) / 2
    lower_margin = math.hypot(negative.value - negative.low, positive.value - positive.low) / 2
    upper_margin = math.hypot(negative.high - negative.value, positive.high - positive.value) / 2
    return Estimate(value=mean, low=mean - lower_margin, high=mean + upper_margin)


def compute_bootstrap_sums(values: Array, groups: Array, seed: int) -> Array:
    """Sum `values` (rows, ...) under each Poisson bootstrap resample of `groups` (rows,).

    Return (RESAMPLE_COUNT, ...). A group's weights depend only on its id and `seed`, so the sums of runs that share
    rows are correlated as they should be.
    """
    bins, bin_indices = np.unique(groups % GROUP_BIN_COUNT, return_inverse=True)
    bin_sums = np.zeros((len(bins), *values.shape[1:]))
    np.add.at(bin_sums, bin_indices, values)
    weights = _draw_bootstrap_weights(seed).take(bins, axis=1)
    return np.einsum("rb,b...->r...", weights, bin_sums)  # not BLAS, whose rounding depends on its thread count


@lru_cache(4)
def _draw_bootstrap_weights(seed: int) -> Array:
    return create_rng(seed, "resampling").poisson(1, (RESAMPLE_COUNT, GROUP_BIN_COUNT)).astype(np.float64)


def build_percentile_estimate(value: float, resampled: Array) -> Estimate:
    """Return `value` with the 95% percentile interval of `resampled` (resamples,), widened to contain `value`."""
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Estimate(value=value, low=min(value, low), high=max(value, high))
