import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from dehusk.models.tabnet.attention import MAX_MASK_COLUMNS, AttentiveTransformer, find_dense_support
from dehusk.models.tabnet.settings import TabNetSettings
from tests.kernels.sparsemax_reference import find_support_by_sorting, generate_support_case


@pytest.mark.parametrize("seed", range(30))
def test_dense_support_matches_sorting_reference(seed):
    *arrays, limit = generate_support_case(seed)
    assert find_dense_support(*map(torch.from_numpy, arrays), limit).tolist() == find_support_by_sorting(*arrays, limit)


def test_tied_scores_give_bounded_masks():
    attention = AttentiveTransformer(3 * MAX_MASK_COLUMNS, TabNetSettings(), np.random.default_rng(0))
    mask = attention(torch.ones(4, 16), [])
    assert mask.rows.bincount().tolist() == [MAX_MASK_COLUMNS] * 4
    torch.testing.assert_close(mask.values, torch.full_like(mask.values, 1 / MAX_MASK_COLUMNS))


def test_large_scores_give_normalized_masks():
    attention = AttentiveTransformer(50, TabNetSettings(), np.random.default_rng(0)).eval()
    mask = attention(torch.linspace(-1e12, 1e12, 64).reshape(4, 16), [])
    assert mask.values.tolist() == [1] * 4
