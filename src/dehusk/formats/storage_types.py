"""Find the narrowest storage type that represents a column's values exactly."""

import numpy as np

from dehusk.core.arrays import Array, count_words, pack_bits, split_into_batches
from dehusk.runtime.threads import get_thread_count, map_in_threads

CPU_CACHE_BYTES = 4 << 20  # with smaller batches, threads wait for the GIL
INTEGER_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")  # in order of preference


def pack_flags(values: Array) -> tuple[Array, Array]:
    """Bit-pack the columns of the (rows, columns) array `values`.

    Returns:
        bits: (columns, words) uint64, with a bit set where the value is 1.
        is_flag: (columns,) bool, true where the column holds only 0 and 1.
    """
    row_count, column_count = values.shape
    is_flag = np.ones(column_count, bool)
    if abs(values.strides[0]) <= abs(values.strides[1]):  # column-major
        bits = np.empty((column_count, count_words(row_count)), np.uint64)
        for batch in split_into_batches(column_count, row_count * values.itemsize, CPU_CACHE_BYTES):
            is_one = values.T[batch] == 1
            is_flag[batch] = (is_one | (values.T[batch] == 0)).all(axis=1)
            bits[batch] = pack_bits(is_one)
        return bits, is_flag
    # numpy packs bits slowly along a strided axis, so every eight rows are merged into one row of bytes instead.
    packed_bytes = np.zeros((count_words(row_count) * 8, column_count), np.uint8)

    def pack_batches(batches: list[slice]) -> Array:
        is_binary = np.ones(column_count, bool)
        for batch in batches:
            rows = values[8 * batch.start : 8 * batch.stop]
            is_one = rows == 1
            is_binary &= (is_one | (rows == 0)).all(axis=0)
            for bit in range(8):
                bit_plane = is_one[bit::8].view(np.uint8)
                packed_bytes[batch.start : batch.start + len(bit_plane)] |= bit_plane * np.uint8(1 << bit)
        return is_binary

    batches = split_into_batches((row_count + 7) // 8, 8 * column_count * values.itemsize, CPU_CACHE_BYTES)
    thread_count = max(1, min(get_thread_count(), len(batches)))
    is_flag = np.all(
        map_in_threads(pack_batches, [batches[first::thread_count] for first in range(thread_count)]), axis=0
    )
    # Each word's bytes are joined first, because numpy transposes a large matrix of bytes slowly.
    words = np.ascontiguousarray(packed_bytes.reshape(-1, 8, column_count).transpose(0, 2, 1)).view(np.uint64)
    return np.ascontiguousarray(words[:, :, 0].T), is_flag


def find_narrowest_dtypes(numbers: Array) -> Array:
    """Return (columns,) names of the narrowest exact numpy type for the (columns, rows) array `numbers`."""
    if numbers.dtype.kind == "f":
        if numbers.itemsize <= 4:
            return np.full(len(numbers), "float32")
        with np.errstate(over="ignore"):
            is_exact = ((numbers.astype(np.float32) == numbers) | np.isnan(numbers)).all(axis=1)
        return np.where(is_exact, "float32", "float64")
    minima, maxima = numbers.min(axis=1), numbers.max(axis=1)
    is_in_range = [(minima >= np.iinfo(dtype).min) & (maxima <= np.iinfo(dtype).max) for dtype in INTEGER_DTYPES]
    return np.array(INTEGER_DTYPES)[np.argmax(is_in_range, axis=0)]
