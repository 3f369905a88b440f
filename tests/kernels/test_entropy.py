import random

import numpy as np
import pytest

from benchmarks import naive_extraction
from dehusk.kernels.entropy import compute_entropy, compute_entropy_windows


@pytest.mark.parametrize("data", [b"", b"a" * 9, bytes(range(256)), random.Random(0).randbytes(1001)])
def test_entropy_matches_reference(data):
    assert compute_entropy(data) == pytest.approx(naive_extraction.compute_entropy(data))


def compute_reference_histogram(data):
    nibbles, cells = np.frombuffer(data, np.uint8) >> 4, np.zeros((16, 16), int)
    for start in range(0, max(1, len(data) - 2047), 1024):
        counts = np.bincount(nibbles[start : start + 2048], minlength=16)
        probabilities = counts[counts > 0].astype(np.float32) / 2048
        cells[min(15, int(4 * np.sum(-probabilities * np.log2(probabilities))))] += counts
    return cells.ravel()


@pytest.mark.parametrize("size", [0, 1, 1023, 1024, 2047, 2048, 2049, 3071, 3072, 200_000])
def test_histogram_matches_reference(size):
    rng = np.random.default_rng(size)
    upper_bounds = np.repeat(rng.integers(1, 257, size // 3000 + 1), 3000)[:size]
    data = rng.integers(0, upper_bounds).astype(np.uint8).tobytes()
    assert compute_entropy_windows(data).build_histogram().tolist() == compute_reference_histogram(data).tolist()


@pytest.mark.parametrize(("nibble_count", "expected_bin"), [(1, 0), (2, 4), (4, 8), (8, 12), (16, 15)])
def test_window_on_boundary_uses_upper_bin(nibble_count, expected_bin):
    data = bytes(range(0, 16 * nibble_count, 16)) * (2048 // nibble_count)
    assert compute_entropy_windows(data).entropy_bins.tolist() == [expected_bin]


def test_window_near_boundary_uses_float32_rounding():
    for extra in range(8):
        data = b"\0" * (1024 + extra) + b"\xd0" * (1024 - extra)
        assert compute_entropy_windows(data).build_histogram().tolist() == compute_reference_histogram(data).tolist()
