"""Shannon entropy of bytes, and EMBER's byte-entropy histogram: high-nibble counts binned by the entropy of their
window.
"""

import math
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.bit_matrix import popcount
from dehusk.kernels.byte_masks import MASK_BYTES, match_byte_range
from dehusk.kernels.compiling import compile_kernel

WINDOW_STEP = 1024
WINDOW_BYTES = 2 * WINDOW_STEP
BIN_COUNT = NIBBLE_COUNT = 16
BINS_PER_BIT = 4
BOUNDARY_TOLERANCE = 1e-4  # well above the float32 rounding error of a window's scaled entropy

_PROBABILITIES = np.arange(1, WINDOW_BYTES + 1) / WINDOW_BYTES
_SCALED_ENTROPY_BY_COUNT = np.concatenate([[0.0], -BINS_PER_BIT * _PROBABILITIES * np.log2(_PROBABILITIES)])


def count_bytes(data: Array) -> Array:
    """Return the (256,) int64 histogram of the (n,) uint8 array `data`."""
    lanes = np.zeros((4, 256), np.int64)  # four tables, so that a repeated byte does not serialise on one counter
    _count_bytes(data, lanes)
    return np.asarray(lanes[0])


@compile_kernel(_nrt=False)
def _count_bytes(data: Array, lanes: Array) -> None:
    for group in range(len(data) >> 2):
        for lane in range(4):
            lanes[lane, data[np.uint64(4 * group + lane)]] += 1
    for index in range(len(data) & ~3, len(data)):
        lanes[0, data[index]] += 1
    for byte in range(256):
        lanes[0, byte] += lanes[1, byte] + lanes[2, byte] + lanes[3, byte]


def compute_entropy(data: bytes | memoryview) -> float:
    """Return the entropy of `data` in bits per byte, from 0 to 8; 0 if `data` is empty."""
    return compute_entropy_from_counts(count_bytes(np.frombuffer(data, np.uint8)))


@compile_kernel(_nrt=False)
def compute_entropy_from_counts(counts: Array) -> float:
    """Return the entropy in bits of the int64 histogram `counts`; 0 if all counts are zero."""
    total, entropy = 0, 0.0
    for count in counts:
        total += count
    for count in counts:
        if count:
            entropy -= count / total * math.log2(count / total)
    return entropy


class EntropyWindows(NamedTuple):
    """Per-window statistics; window i is the WINDOW_BYTES bytes from offset i * WINDOW_STEP.

    A trailing partial step belongs to no window. A file shorter than WINDOW_BYTES is one window.
    """

    entropy_bins: Array  # (windows,) from 0 to 15
    counts: Array  # (windows, 16) of the high nibbles

    def build_histogram(self) -> Array:
        """Return the (256,) int64 histogram, indexed by 16 * entropy bin + nibble."""
        cells = np.zeros((BIN_COUNT, NIBBLE_COUNT), np.int64)
        _sum_counts_by_bin(self.entropy_bins, self.counts, cells)
        return cells.ravel()


def compute_entropy_windows(data: bytes | memoryview) -> EntropyWindows:
    """Return the entropy bin and the high-nibble counts of every window of `data`."""
    window_count = max(1, len(data) // WINDOW_STEP - 1)
    counts, bins = np.zeros((window_count, NIBBLE_COUNT), np.int32), np.empty(window_count, np.int64)
    is_near_boundary = np.empty(window_count, bool)
    _count_window_nibbles(np.frombuffer(data, np.uint8), counts, bins, is_near_boundary)
    for window in np.flatnonzero(is_near_boundary):  # there, EMBER's result depends on numpy's float32 rounding
        probabilities = counts[window][counts[window] > 0].astype(np.float32) / WINDOW_BYTES
        bins[window] = int(np.sum(-probabilities * np.log2(probabilities)) * BINS_PER_BIT)
    return EntropyWindows(bins, counts)


@compile_kernel(_nrt=False)
def _count_window_nibbles(data: Array, counts: Array, bins: Array, is_near_boundary: Array) -> None:
    """Add each window's nibbles to `counts`, and write its entropy bin and whether it is near a bin boundary."""
    window_count = len(counts)
    for step in range(window_count + 1):
        start = min(step * WINDOW_STEP, len(data))
        size = min(WINDOW_STEP, len(data) - start)
        for nibble in range(NIBBLE_COUNT):
            count = 0
            for block in range(size // MASK_BYTES):  # 16 vectorised passes are faster than one scatter pass
                count += popcount(match_byte_range(data, start + MASK_BYTES * block, nibble << 4, 16))
            for offset in range(start + size - size % MASK_BYTES, start + size):
                count += data[offset] >> 4 == nibble
            for window in range(max(0, step - 1), min(step + 1, window_count)):
                counts[window, nibble] += count

    for window in range(window_count):
        scaled_entropy = 0.0
        for nibble in range(NIBBLE_COUNT):
            scaled_entropy += _SCALED_ENTROPY_BY_COUNT[counts[window, nibble]]
        bins[window] = min(int(scaled_entropy), BIN_COUNT - 1)
        is_near_boundary[window] = (
            0 < round(scaled_entropy) < BIN_COUNT and abs(scaled_entropy - round(scaled_entropy)) < BOUNDARY_TOLERANCE
        )


@compile_kernel(_nrt=False)
def _sum_counts_by_bin(bins: Array, counts: Array, cells: Array) -> None:
    for window in range(len(bins)):
        for nibble in range(NIBBLE_COUNT):
            cells[bins[window], nibble] += counts[window, nibble]
