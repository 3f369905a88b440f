"""The array type, bit packing and batching.

Packed bits have one layout: value i is bit i % 64 of word i // 64, and the last word is padded with zeros.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

BATCH_BYTES = 32 << 20


def count_words(n_bits: int) -> int:
    """Return the number of 64-bit words needed to store `n_bits` bits."""
    return (n_bits + 63) // 64


def pack_bits(flags: Array) -> Array:
    """Pack `flags` of shape (..., n_bits), where non-zero is true, into (..., words) uint64."""
    packed = np.zeros((*flags.shape[:-1], count_words(flags.shape[-1]) * 8), np.uint8)
    packed[..., : (flags.shape[-1] + 7) // 8] = np.packbits(flags, axis=-1, bitorder="little")
    return packed.view(np.uint64)


def unpack_bits(words: Array, n_bits: int) -> Array:
    """Unpack `words` of shape (..., words) uint64 into (..., n_bits) uint8."""
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, count=n_bits, bitorder="little")


def count_bits(words: Array) -> Array:
    """Count the set bits along the last axis of `words` (..., words) uint64. Return (...) int64."""
    return np.bitwise_count(words).sum(axis=-1, dtype=np.int64)


def take_bits(block: Array, positions: Array, rows: Array) -> Array:
    """Select the columns at `positions` and the `rows` of a packed `block` (columns, words).

    Return a repacked uint64 array of shape (len(positions), count_words(len(rows))).
    """
    selected = np.empty((len(positions), count_words(len(rows))), np.uint64)
    byte_indices, bit_masks = rows >> 3, (1 << (rows & 7)).astype(np.uint8)
    for batch in split_into_batches(len(positions), 8 * max(len(rows), block.shape[1] * 8)):
        selected[batch] = pack_bits(block[positions[batch]].view(np.uint8).take(byte_indices, axis=1) & bit_masks)
    return selected


def sort_unique(values: Array) -> Array:
    """Return the distinct integers of `values` (n,), ascending: several times faster than np.unique, which hashes."""
    values = np.sort(values)
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return values[is_first]


def split_into_batches(item_count: int, item_bytes: int, max_batch_bytes: int = BATCH_BYTES) -> list[slice]:
    """Return consecutive slices that cover `item_count` items of `item_bytes` bytes.

    A slice spans at most `max_batch_bytes`, but always at least one item.
    """
    batch_size = max(1, max_batch_bytes // max(1, item_bytes))
    return [slice(start, min(item_count, start + batch_size)) for start in range(0, item_count, batch_size)]
