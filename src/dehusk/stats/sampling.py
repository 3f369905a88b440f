"""Stratified and chronological sampling of rows."""

import numpy as np

from dehusk.core.arrays import Array

MIN_LARGE_GROUP_ROWS = 11
MAX_GROUP_SHARE = 0.5  # of the rows to draw from a group's strata; a larger group would dominate them


def draw_fraction(strata: Array, groups: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Return a (rows,) mask of about `fraction` of each stratum, which splits no group.

    `strata` (rows,) are integers from 0 to 62, and `groups` (rows,) are group ids. Groups so large that one would
    dominate the draw are counted as groups, not as rows: `fraction` of their number is drawn, rounded down, and the
    quotas of rows apply to the rest. If a stratum that has one would get nothing, its smallest group is drawn.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # A file and its packed copy are in different strata, so groups are stratified by the set of strata they contain.
    stratum_masks = np.zeros(len(group_sizes), np.int64)
    row_masks = 1 << strata.astype(np.int64)
    np.bitwise_or.at(stratum_masks, group_indices, row_masks)
    is_group_drawn, is_large = np.zeros(len(group_sizes), bool), np.zeros(len(group_sizes), bool)
    for stratum_mask in np.unique(stratum_masks[group_sizes > 1]):
        candidates = rng.permutation(np.flatnonzero((stratum_masks == stratum_mask) & (group_sizes > 1)))
        max_size = MAX_GROUP_SHARE * fraction * np.count_nonzero(row_masks & stratum_mask)
        is_large[candidates] = (group_sizes[candidates] >= MIN_LARGE_GROUP_ROWS) & (group_sizes[candidates] > max_size)
        large_groups, candidates = candidates[is_large[candidates]], candidates[~is_large[candidates]]
        is_group_drawn[large_groups[: int(fraction * len(large_groups))]] = True
        remaining_quota = fraction * float(group_sizes[candidates].sum())
        for candidate, size in zip(candidates.tolist(), group_sizes[candidates].tolist(), strict=True):
            if size <= 2 * remaining_quota:
                is_group_drawn[candidate] = True
                remaining_quota -= size
    is_drawn = is_group_drawn[group_indices]
    for stratum in np.unique(strata):
        in_quota = (strata == stratum) & ~is_large[group_indices]
        shortfall = max(0, round(fraction * in_quota.sum()) - is_drawn[in_quota].sum())
        is_drawn[rng.permutation(np.flatnonzero(in_quota & (group_sizes[group_indices] == 1)))[:shortfall]] = True
    for stratum in np.unique(strata[is_large[group_indices]]) if fraction else ():
        members = np.unique(group_indices[strata == stratum])
        if len(members) > 1 and not is_drawn[strata == stratum].any():
            is_drawn |= group_indices == members[group_sizes[members].argmin()]
    return is_drawn


def draw_latest_groups(dates: Array, groups: Array, fraction: float) -> Array:
    """Return a (rows,) mask of about the latest `fraction` of the rows, by `dates` (rows,).

    The date of a group in `groups` (rows,) is that of its earliest row. Groups with equal dates are never split.
    """
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_dates = np.full(group_indices.max() + 1, dates.max())
    np.minimum.at(group_dates, group_indices, dates)
    cutoffs, counts = np.unique(group_dates[group_indices], return_counts=True)
    counts_from_cutoff = np.cumsum(counts[::-1])[::-1]
    return group_dates[group_indices] >= cutoffs[np.argmin(np.abs(counts_from_cutoff - fraction * len(dates)))]


def subsample_rows(rows: Array, strata: Array, max_rows: int, rng: np.random.Generator) -> Array:
    """Return `rows` if there are at most `max_rows`, else a sorted, proportionally stratified sample of that size.

    `strata` is aligned with `rows`.
    """
    if len(rows) <= max_rows:
        return rows
    shuffled = rng.permutation(len(rows))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    return np.sort(rows[by_stratum[np.arange(max_rows) * len(rows) // max_rows]])
