import numpy as np
import pytest

from dehusk.kernels.cart import encode_sort_keys, score_numeric_columns


def test_numeric_score_equals_squared_phi_of_best_cut():
    rng = np.random.default_rng(0)
    numbers, labels = rng.integers(-5, 5, (6, 90)).astype(np.float32), rng.integers(2, size=90).astype(np.uint8)
    keys = np.sort(encode_sort_keys(numbers, np.arange(90), labels * 0), axis=1)
    expected = [
        max(np.corrcoef(column > cut, labels)[0, 1] ** 2 for cut in np.unique(column)[:-1]) for column in numbers
    ]
    assert score_numeric_columns(keys, labels, 1) / (int(labels.sum()) * int((1 - labels).sum())) == pytest.approx(
        expected
    )
