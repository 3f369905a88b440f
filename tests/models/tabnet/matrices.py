"""Small synthetic matrices."""

import numpy as np

from dehusk.core.arrays import pack_bits
from dehusk.core.matrix import NO_LEVEL, Matrix, MatrixLayout


def build_matrix(flags, numbers):
    """Return a Matrix from `flags` and `numbers`, both (rows, columns)."""
    width = flags.shape[1] + numbers.shape[1]
    layout = MatrixLayout(np.arange(width), np.full(width, NO_LEVEL), flags.shape[1])
    return Matrix(layout, pack_bits(flags.T), np.ascontiguousarray(numbers.T))


def make_random_matrix(n_rows, n_flags, n_numbers, seed=0):
    rng = np.random.default_rng(seed)
    flags = rng.random((n_rows, n_flags)) < np.linspace(0.5, 0.01, n_flags)
    return build_matrix(flags, rng.normal(3, 2, (n_rows, n_numbers)).astype(np.float32))
