"""The search for slices of rows with a raised error rate, controlling the family-wise error rate."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array

ALPHA = 0.05
MIN_RATE_RATIO = 1.5  # with many rows, a smaller excess is significant but not worth acting on


class SliceTest(NamedTuple):
    column: int
    value: int
    label: int
    adjusted_p: float
    excess_errors: float  # above what the other rows' rate would give


class _Counts(NamedTuple):
    value: int
    label: int
    errors: int
    size: int
    other_errors: int
    other_size: int


class _Test(NamedTuple):
    counts: _Counts  # of the label that the result names
    p_value: float
    min_p_value: float  # the smallest that the margins allow


def find_worst_slices(is_error: Array, labels: Array, groups: Array, columns: Sequence[Array]) -> list[SliceTest]:
    """Return the slices with significantly more errors than the other rows of the same label, most significant first.

    `is_error`, `labels`, `groups` and each of `columns` (integer codes) are (rows,). Each slice gets a one-sided Fisher
    test within each label, and one stratified by label, so that it is never claimed for its mix of classes. A group
    counts once inside the slice and once outside. ALPHA is divided equally among the columns, and within a column
    among the tests that have enough rows to be significant at all (Tarone's refinement of Bonferroni's correction).
    """
    tests_by_column = [list(_run_tests(_count_errors(is_error, labels, groups, codes))) for codes in columns]
    column_count = sum(map(bool, tests_by_column))
    results: dict[tuple[int, int, int], SliceTest] = {}
    for column, tests in enumerate(tests_by_column):
        if not tests:
            continue
        min_p_values = np.array([test.min_p_value for test in tests])
        test_count = next(
            count for count in range(1, len(tests) + 1) if (min_p_values <= ALPHA / column_count / count).sum() <= count
        )
        for counts, p_value, _ in sorted(tests, key=lambda test: test.p_value):
            adjusted_p = p_value * column_count * test_count
            expected_errors = counts.size * counts.other_errors / counts.other_size
            if adjusted_p <= ALPHA and counts.errors >= MIN_RATE_RATIO * expected_errors:
                result = SliceTest(column, counts.value, counts.label, adjusted_p, counts.errors - expected_errors)
                results.setdefault((column, counts.value, counts.label), result)
    return sorted(results.values(), key=lambda test: (test.adjusted_p, -test.excess_errors))


def _count_errors(is_error: Array, labels: Array, groups: Array, codes: Array) -> Iterator[_Counts]:
    for label in np.unique(labels).tolist():
        rows = np.flatnonzero(labels == label)
        rows = rows[np.argsort(groups[rows], kind="stable")]
        row_errors, row_groups, row_codes = is_error[rows], groups[rows], codes[rows]
        if len(values := np.unique(row_codes).tolist()) < 2:
            continue
        for value in values:
            inside, outside = (
                row_errors[mask][np.diff(row_groups[mask], prepend=-1) != 0]  # the first row of each group
                for mask in (row_codes == value, row_codes != value)
            )
            yield _Counts(value, label, int(inside.sum()), len(inside), int(outside.sum()), len(outside))


def _run_tests(all_counts: Iterable[_Counts]) -> Iterator[_Test]:
    """Yield each slice's test for each label, and their stratified test under the more significant label."""
    for _, slice_counts in groupby(sorted(all_counts), key=lambda counts: counts.value):
        tests, joint_pmf, joint_errors = [], np.ones(1), 0
        for counts in slice_counts:
            min_errors, pmf = _compute_null_distribution(counts)
            tests.append(_Test(counts, float(pmf[counts.errors - min_errors :].sum()), float(pmf[-1])))
            joint_pmf, joint_errors = np.convolve(joint_pmf, pmf), joint_errors + counts.errors - min_errors
        yield from tests
        if len(tests) > 1:
            counts = min(tests, key=lambda test: test.p_value).counts
            yield _Test(counts, float(joint_pmf[joint_errors:].sum()), float(joint_pmf[-1]))


def _compute_null_distribution(counts: _Counts) -> tuple[int, Array]:
    """Return the hypergeometric distribution of the slice's errors, as (smallest count, probabilities from there).

    Both tails are cut where they underflow, but never before the observed count.
    """
    from scipy.special import gammaln

    def compute_log_binomial(total: int, chosen: Array | int) -> Array:
        return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)

    total_errors = counts.errors + counts.other_errors
    support = np.arange(max(0, total_errors - counts.other_size), min(counts.size, total_errors) + 1)
    pmf = np.exp(
        compute_log_binomial(counts.size, support)
        + compute_log_binomial(counts.other_size, total_errors - support)
        - compute_log_binomial(counts.size + counts.other_size, total_errors)
    )
    first, last = np.flatnonzero((pmf > 0) | (support == counts.errors))[[0, -1]]
    return int(support[first]), pmf[first : last + 1]
