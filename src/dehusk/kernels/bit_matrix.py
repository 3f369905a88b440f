"""Counts, products and transposition of bit matrices, packed 64 flags to a uint64 word.

A row-packed matrix has shape (rows, words); a column-packed matrix has shape (columns, words). The products on
row-packed matrices visit 64 columns at a time, so the weights of those columns stay in the CPU cache for every row.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

ONE = np.uint64(1)

TILE_WORDS = 32  # words per row that are transposed together, so that every step is a vector operation


@intrinsic
def popcount(typing_context: Any, word: Any) -> Any:
    """Count the set bits of a uint64 with the CPU's instruction, which numba does not expose."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), generate_code


@intrinsic
def add_bits(typing_context: Any, counts: Any, index: Any, word: Any) -> Any:
    """Add bit i of the uint64 `word` to element 64 * `index` + i of the uint8 array `counts`, in vector registers."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), 64)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer = builder.gep(builder.bitcast(data, vector_type.as_pointer()), [arguments[1]])
        bits = builder.zext(builder.bitcast(arguments[2], ir.VectorType(ir.IntType(1), 64)), vector_type)
        builder.store(builder.add(builder.load(pointer, align=1), bits), pointer, align=1)
        return context.get_dummy_value()

    return types.void(counts, types.int64, types.uint64), generate_code


@compile_kernel
def count_column_bits(bits: Array, column_count: int) -> Array:
    """Return the (column_count,) int32 number of rows in which each flag of the row-packed `bits` is set."""
    counts = np.zeros((bits.shape[1], 64), np.int32)
    for word in range(bits.shape[1]):
        for row in range(len(bits)):
            flags = bits[row, word]
            if flags:
                for bit in range(64):
                    counts[word, bit] += (flags >> np.uint64(bit)) & ONE
    return counts.ravel()[:column_count]


@compile_kernel
def add_product(bits: Array, weights: Array, out: Array) -> None:
    """Add `flags @ weights` to `out` (rows, k). `bits` holds the flags, row-packed; `weights` is (columns, k)."""
    for word in range(bits.shape[1]):
        for row in range(len(bits)):
            remaining_bits = bits[row, word]
            while remaining_bits:
                column = np.uint64(word * 64) + trailing_zeros(remaining_bits)
                for k in range(out.shape[1]):
                    out[row, k] += weights[column, k]
                remaining_bits &= remaining_bits - ONE


@compile_kernel
def add_transposed_product(bits: Array, values: Array, out: Array) -> None:
    """Add `flags.T @ values` to `out` (columns, k). `bits` holds the flags, row-packed; `values` is (rows, k)."""
    for word in range(bits.shape[1]):
        for row in range(len(bits)):
            remaining_bits = bits[row, word]
            while remaining_bits:
                column = np.uint64(word * 64) + trailing_zeros(remaining_bits)
                for k in range(out.shape[1]):
                    out[column, k] += values[row, k]
                remaining_bits &= remaining_bits - ONE


@compile_kernel(_nrt=False)
def add_column_weights(bits: Array, positions: Array, weights: Array, totals: Array) -> None:
    """Add `weights[i]` to `totals` (rows,) for every row that is set in column `positions[i]` of the column-packed
    `bits`.
    """
    for index, position in enumerate(positions):
        weight = weights[index]
        for word in range(bits.shape[1]):
            remaining_bits = bits[position, word]
            while remaining_bits:
                decremented = remaining_bits - np.uint64(1)
                totals[64 * word + popcount(~remaining_bits & decremented)] += weight
                remaining_bits &= decremented


@compile_kernel
def count_masked_bits(bits: Array, masks: Array) -> Array:
    """Return the (columns, masks) number of rows that are set in both a column and a mask.

    `bits` is (columns, words) and `masks` is (masks, words).
    """
    counts = np.empty((len(bits), len(masks)), np.int64)
    for column in range(len(bits)):
        for mask in range(len(masks)):
            total = 0
            for word in range(bits.shape[1]):
                total += popcount(bits[column, word] & masks[mask, word])
            counts[column, mask] = total
    return counts


@compile_kernel
def sum_masked_values(bits: Array, values: Array) -> Array:
    """Return, for each column of `bits` (columns, words), the sum of `values` (rows,) over the rows that are set."""
    sums = np.zeros(len(bits))
    for column in range(len(bits)):
        total = 0.0
        for word in range(bits.shape[1]):
            remaining_bits = bits[column, word]
            while remaining_bits:
                decremented = remaining_bits - np.uint64(1)
                total += values[64 * word + popcount(~remaining_bits & decremented)]
                remaining_bits &= decremented
        sums[column] = total
    return sums


def gather_transposed_rows(bits: Array, rows: Array) -> Array:
    """Select `rows` from the row-packed `bits` (all rows, words) and transpose them.

    Returns a (ceil(len(rows) / 64), 64 * words) array: bit i of element [w, c] is bit c of row `rows[64 * w + i]`.
    """
    out = np.empty(((len(rows) + 63) // 64, 64 * bits.shape[1]), np.uint64)
    _gather_transposed_rows(bits, rows, np.empty((64, TILE_WORDS), np.uint64), out)
    return out


@compile_kernel(_nrt=False)
def _gather_transposed_rows(bits: Array, rows: Array, tile: Array, out: Array) -> None:
    word_count = bits.shape[1]
    for word in range(len(out)):
        count = min(64, len(rows) - 64 * word)
        for first in range(0, word_count, TILE_WORDS):
            width = min(TILE_WORDS, word_count - first)
            for i in range(count, 64):
                for j in range(TILE_WORDS):
                    tile[i, j] = 0
            for i in range(count):
                source = bits[rows[64 * word + i], first : first + width]
                for j in range(width):
                    tile[i, j] = source[j]
            _transpose_blocks(tile)
            target = out[word, 64 * first : 64 * (first + width)]
            for j in range(width):
                for i in range(64):
                    target[64 * j + i] = tile[i, j]


@compile_kernel(is_internal=True)
def _transpose_blocks(tile: Array) -> None:
    """Transpose each column of `tile`, a 64 x 64 bit block, in place: swap off-diagonal halves, then quarters, and so
    on.
    """
    span, mask = 32, np.uint64(0xFFFFFFFF)
    while span:
        shift = np.uint64(span)
        for i in range(64):
            if not i & span:
                upper, lower = tile[i], tile[i + span]
                for j in range(TILE_WORDS):
                    swapped = ((upper[j] >> shift) ^ lower[j]) & mask
                    lower[j] ^= swapped
                    upper[j] ^= swapped << shift
        span >>= 1
        mask ^= mask << np.uint64(span)
