"""Each bit-matrix kernel against the equivalent numpy expression."""

import numpy as np
import pytest

from dehusk.core.arrays import pack_bits, take_bits, unpack_bits
from dehusk.kernels.bit_matrix import (
    add_column_weights,
    add_product,
    add_transposed_product,
    count_column_bits,
    count_masked_bits,
    gather_transposed_rows,
    sum_masked_values,
)


@pytest.fixture(params=[(1, 1), (64, 64), (65, 130), (200, 63), (5, 0), (0, 5)], ids=str)
def row_flags(request):
    return np.random.default_rng(0).random(request.param) < 0.3


def test_count_column_bits_matches_column_sums(row_flags):
    np.testing.assert_array_equal(count_column_bits(pack_bits(row_flags), row_flags.shape[1]), row_flags.sum(0))


@pytest.mark.parametrize("width", [3, 64])
def test_products_accumulate_into_output(row_flags, width):
    rng = np.random.default_rng(1)
    by_row, by_column = (rng.standard_normal((count, width), np.float32) for count in row_flags.shape)

    out = by_row.copy()
    add_product(pack_bits(row_flags), by_column, out)
    np.testing.assert_allclose(out, by_row + row_flags @ by_column, atol=1e-4)

    out = by_column.copy()
    add_transposed_product(pack_bits(row_flags), by_row, out)
    np.testing.assert_allclose(out, by_column + row_flags.T @ by_row, atol=1e-4)


@pytest.fixture(params=[(1, 1), (63, 65), (130, 64), (70, 2200)])
def flags(request):
    return np.random.default_rng(request.param).random(request.param) < 0.3


def test_gather_transposed_rows_matches_numpy(flags):
    rows = np.random.default_rng(0).integers(len(flags), size=100)
    transposed = gather_transposed_rows(pack_bits(flags), rows)
    assert (unpack_bits(transposed.T, 100)[: flags.shape[1]] == flags[rows].T).all()


def test_bit_selection_matches_numpy(flags):
    rows, positions = np.random.default_rng(0).integers(flags.shape[1], size=77), np.arange(len(flags))[::-2]
    assert (take_bits(pack_bits(flags), positions, rows) == pack_bits(flags[positions][:, rows])).all()


def test_count_masked_bits_matches_numpy(flags):
    assert (count_masked_bits(pack_bits(flags), pack_bits(flags[:3])) == flags.astype(int) @ flags[:3].T).all()


def test_sum_masked_values_matches_numpy(flags):
    values = np.random.default_rng(0).normal(size=flags.shape[1])
    assert sum_masked_values(pack_bits(flags), values) == pytest.approx(flags @ values)


def test_add_column_weights_matches_numpy(flags):
    positions = np.arange(len(flags))[::2]
    weights, totals = (positions + 5).astype(np.uint64), np.zeros(flags.shape[1], np.uint64)
    add_column_weights(pack_bits(flags), positions, weights, totals)
    assert (totals == weights @ flags[positions]).all()
