"""Parse JSON lists of counts or strings without creating a Python object for each item."""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

MAX_DIGITS = 18
ZERO, NINE, OPEN, CLOSE, COMMA, SPACE, QUOTE, BACKSLASH = b'09[], "\\'
UNPARSED = -1


@compile_kernel(_nrt=False)
def parse_count_lists(text: Array, counts: Array) -> int:
    """Fill `counts` (lists, values per list) from `text`, the uint8 bytes of concatenated valid JSON values.

    Parsing stops at the first value that is not a list of that many non-negative integers. Returns the number of lists
    parsed.
    """
    row = column = value = digit_count = 0
    last_column, is_open = counts.shape[1] - 1, False
    for byte in text:
        if ZERO <= byte <= NINE:
            value, digit_count = 10 * value + (int(np.int64(byte)) - ZERO), digit_count + 1
        elif byte == (CLOSE if column == last_column else COMMA) and 0 < digit_count <= MAX_DIGITS and is_open:
            counts[row, column] = value
            column, value, digit_count = column + 1, 0, 0
            if byte == CLOSE:
                row, column, is_open = row + 1, 0, False
        elif byte == OPEN and not (is_open or digit_count) and row < len(counts):
            is_open = True
        elif byte > SPACE:
            break
    return row


def parse_string_lists(text: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Parse concatenated valid JSON lists of strings; list i ends at offset `ends[i]` of the uint8 array `text`.

    Returns the concatenated string bytes, their (strings + 1,) offsets and the (lists,) string count of each list. Only
    unescaped ASCII strings are supported; any other value adds no string and has the count UNPARSED.
    """
    data, offsets, counts = np.empty(len(text), np.uint8), np.empty(len(text) // 2 + 1, np.int64), np.empty_like(ends)
    string_count = _parse_string_lists(text, ends, data, offsets, counts)
    return data[: offsets[string_count]], offsets[: string_count + 1], counts


@compile_kernel(_nrt=False)
def _parse_string_lists(text: Array, ends: Array, data: Array, offsets: Array, counts: Array) -> np.uint64:
    one = np.uint64(1)  # unsigned indices skip numba's negative-index check
    string_count = start = np.uint64(0)
    offsets[0] = 0
    for list_index in range(len(ends)):
        last, pending_count = np.uint64(ends[list_index] - 1), string_count
        offset, size = start + one, np.uint64(offsets[string_count])
        is_supported = text[start] == OPEN
        while is_supported and offset < last:
            if text[offset] == QUOTE:
                offset += one
                while text[offset] != QUOTE and text[offset] != BACKSLASH and text[offset] < 0x80:
                    data[size] = text[offset]
                    offset, size = offset + one, size + one
                is_supported, pending_count = text[offset] == QUOTE, pending_count + one
                offsets[pending_count] = size
            else:
                is_supported = text[offset] == COMMA or text[offset] <= SPACE
            offset += one
        counts[list_index], start = UNPARSED, last + one
        if is_supported:
            counts[list_index], string_count = pending_count - string_count, pending_count
    return string_count
