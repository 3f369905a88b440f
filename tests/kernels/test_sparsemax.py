import numpy as np
import pytest

from dehusk.kernels.sparsemax import find_sparsemax_support
from tests.kernels.sparsemax_reference import find_support_by_sorting, generate_support_case


@pytest.mark.parametrize("seed", range(60))
def test_support_matches_sorting_reference(seed):
    case = generate_support_case(seed)
    assert find_sparsemax_support(*case).tolist() == find_support_by_sorting(*case)


def find_row_support(scores, limit=1024):
    scores = np.array(scores, np.float32)
    zeros = np.zeros((len(scores), 1), np.float32)
    no_factors = np.empty(0, np.int64), np.empty(0, np.float32)
    return find_sparsemax_support(zeros[:1], zeros, np.ones_like(scores), scores, *no_factors, limit).tolist()


def test_limit_keeps_first_columns_on_ties():
    assert find_row_support([2.0] * 1000, limit=200) == list(range(200))


def test_support_handles_scores_beyond_float_precision():
    assert find_row_support([1e30, 3e30, 2e30]) == [1]


@pytest.mark.parametrize("scores", [[np.nan] * 300, [-np.inf] * 3, [np.inf, 0.0]])
def test_support_keeps_one_column_for_non_finite_scores(scores):
    assert find_row_support(scores) == [0]
