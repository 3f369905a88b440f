import numpy as np
import pytest
from scipy.stats import fisher_exact, hypergeom

from dehusk.stats.slice_search import find_worst_slices

ROW_COUNT = 1000
LABELS = np.arange(ROW_COUNT) % 2


def draw_columns(rng):
    return [rng.integers(0, value_count, ROW_COUNT) for value_count in (5, 4, 2, 36)]


def test_single_slice_p_value_matches_fisher_test():
    codes, is_error = (np.arange(100) < 20) * 1, np.isin(np.arange(100), [*range(9), 50, 60, 70])
    (test,) = find_worst_slices(is_error, np.zeros(100, int), np.arange(100), [codes])
    assert test.value == 1
    assert test.adjusted_p == pytest.approx(fisher_exact([[9, 11], [3, 77]], "greater").pvalue)


def test_stratified_test_combines_both_classes():
    codes, is_error = (np.arange(200) < 40) * 1, np.isin(np.arange(200), [*range(12), *range(100, 106)])
    labels, groups = np.arange(200) % 2, np.arange(200)
    test = find_worst_slices(is_error, labels, groups, [codes] * 2)[0]
    null_pmf = hypergeom.pmf(np.arange(10), 100, 9, 20)
    assert test.value == 1
    assert test.adjusted_p / np.convolve(null_pmf, null_pmf)[12:].sum() == pytest.approx(2 * 3)  # columns, tests


def test_search_finds_planted_slice_in_95_percent_of_seeds():
    found_count = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        columns = draw_columns(rng)
        is_error = rng.random(ROW_COUNT) < np.where(columns[0] == 3, 0.2, 0.04)
        tests = find_worst_slices(is_error, LABELS, np.arange(ROW_COUNT), columns)
        found_count += bool(tests) and (tests[0].column, tests[0].value) == (0, 3)
    assert found_count >= 57


@pytest.mark.parametrize("copy_count", [1, 10])
def test_search_rarely_claims_slice_without_cause(copy_count):
    claim_count, groups = 0, np.arange(ROW_COUNT) // copy_count
    for seed in range(100):
        rng = np.random.default_rng(seed)
        columns = [codes[groups] for codes in draw_columns(rng)]
        # The class mix differs by slice and the error rate by class, which is no excess within a class.
        labels = (rng.random(ROW_COUNT)[groups] < np.where(columns[0] == 0, 0.9, 0.3)) * 1
        is_error = rng.random(ROW_COUNT)[groups] < np.where(labels, 0.3, 0.03)
        claim_count += bool(find_worst_slices(is_error, labels, groups, columns))
    assert claim_count <= 5
