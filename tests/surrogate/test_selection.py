import numpy as np
import pytest

from dehusk.surrogate.selection import _select_leaf_count


@pytest.mark.parametrize(
    ("fixed_count", "introduced_count", "expected"), [(30, 20, 1), (35, 15, 2), (5, 0, 2), (0, 0, 1)]
)
def test_larger_tree_requires_significant_error_reduction(fixed_count, introduced_count, expected):
    is_wrong = np.zeros((2, 1000), bool)
    is_wrong[0, :fixed_count] = is_wrong[1, 500 : 500 + introduced_count] = True
    assert _select_leaf_count(is_wrong, np.arange(1000) % 2) == expected
