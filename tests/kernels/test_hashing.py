import numpy as np

from dehusk.kernels.hashing import add_row_hashes


def test_row_hashes_match_only_for_equal_rows():
    rng = np.random.default_rng(0)
    block = rng.choice([0.0, -0.0, 1.0, 2.0, 2.0**40, np.nan], (3, 400))
    totals = np.zeros(400, np.uint64)
    add_row_hashes(block, np.arange(3), rng.integers(2**64, size=3, dtype=np.uint64) | np.uint64(1), totals)
    reference_rows = np.nan_to_num(block, nan=-1).T
    assert ((totals[:, None] == totals) == (reference_rows[:, None] == reference_rows).all(axis=2)).all()
