"""Vectorised hashes: MurmurHash3 of byte strings, and layout-independent hashes of the rows of a float matrix."""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

UINT32_MASK = 0xFFFFFFFF

TILE_ROWS = 64  # rows per tile, so that their cache lines stay loaded across columns
CANONICAL_NAN_BITS = 0x7FF8 << 48


@compile_kernel(is_internal=True)
def _rotate_left(value: int, bits: int) -> int:
    return (value << bits | value >> (32 - bits)) & UINT32_MASK


@compile_kernel(is_internal=True)
def _mix_block(data: Array, start: int, stop: int) -> int:
    word = 0
    for index in range(start, stop):
        word |= int(np.int64(data[index])) << 8 * (index - start)
    return _rotate_left(word * 0xCC9E2D51 & UINT32_MASK, 15) * 0x1B873593 & UINT32_MASK


def compute_murmur_hashes(data: Array, offsets: Array) -> Array:
    """Return the MurmurHash3 (x86, 32-bit, seed 0) of each string, as (strings,) int64 holding signed 32-bit values.

    String i is `data[offsets[i] : offsets[i + 1]]`.
    """
    hashes = np.empty(len(offsets) - 1, np.int64)
    _hash_strings(data, offsets, hashes)
    return hashes


@compile_kernel(_nrt=False)
def _hash_strings(data: Array, offsets: Array, hashes: Array) -> None:
    for index in range(len(hashes)):
        start, stop = offsets[index], offsets[index + 1]
        tail, state = stop - (stop - start) % 4, 0
        for offset in range(start, tail, 4):
            state = (_rotate_left(state ^ _mix_block(data, offset, offset + 4), 13) * 5 + 0xE6546B64) & UINT32_MASK
        state ^= _mix_block(data, tail, stop) ^ (stop - start) & UINT32_MASK
        state = (state ^ state >> 16) * 0x85EBCA6B & UINT32_MASK
        state = (state ^ state >> 13) * 0xC2B2AE35 & UINT32_MASK
        state ^= state >> 16
        hashes[index] = state - (state >> 31 << 32)


@compile_kernel(_nrt=False)
def add_row_hashes(block: Array, positions: Array, weights: Array, totals: Array) -> None:
    """Add to `totals` (rows,) a hash term for each column `positions[i]` of `block` (columns, rows), keyed by
    `weights[i]`.

    0.0 and -0.0 have the same hash, and so do all NaNs.
    """
    for start in range(0, len(totals), TILE_ROWS):
        for index in range(len(positions)):
            column, weight = block[positions[index]], weights[index]
            for row in range(np.uint64(start), np.uint64(min(start + TILE_ROWS, len(totals)))):
                value = np.float64(column[row]) + 0.0
                float_bits = np.uint64(CANONICAL_NAN_BITS) if value != value else np.float64(value).view(np.uint64)
                # Round values differ only in their high bits, which the multiplication alone would discard.
                mixed = (float_bits ^ float_bits >> np.uint64(32)) * weight
                totals[row] += mixed ^ mixed >> np.uint64(29)
