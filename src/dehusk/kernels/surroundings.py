"""What surrounds a byte of a file: padding, compressed data or a string. `data` is the file as uint8."""

import re

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

STRUCTURED, PADDING, COMPRESSED = range(3)
MIN_PADDING_LENGTH = 16
ENTROPY_WINDOW_BYTES = 1024
MIN_RANDOM_ENTROPY = 7.5  # 1,024 random bytes give 7.8; code and tables of numbers stay below

# Fields of an enclosing string. WIDTH is the bytes of one character: 1 for ASCII, 2 for UTF-16, or 0 without a string.
START, STOP, WIDTH, IS_READABLE = range(4)
STRING_SEARCH_BYTES = 256  # before and after a hit
MIN_UNDELIMITED_STRING_LENGTH = 8  # a shorter printable run is common in any data, unless zero bytes delimit it
MIN_TEXT_FRACTION = 0.6

_CLASS_PATTERNS = (
    r"[\t\n\r -~]",
    r"[\t\n\r -~\xa0-\xff\u0401\u0410-\u044f\u0451]",  # Latin and Cyrillic
    r"[\x00\x01\x04\t\n\r\x10-~\xa0-\xff]",  # each byte of such a character
    r"[a-z]",
    r"[\u0400-\u045f]",
    r"[^\W\d]",
    r"[_ \\.]",
    r"[^\W\d]|[ .\\/]",
)
_ASCII, _UTF16, _UTF16_BYTE, _LOWER_CASE, _CYRILLIC, _LETTER, _SEPARATOR, _TEXT = (1 << bit for bit in range(8))
_CODE_POINT_COUNT = 0x460
_COUNT_ENTROPIES = np.array([count * np.log2(max(count, 1)) for count in range(ENTROPY_WINDOW_BYTES + 1)])


def _build_class_table() -> Array:
    classes, characters = np.zeros(_CODE_POINT_COUNT, np.uint8), "".join(map(chr, range(_CODE_POINT_COUNT)))
    for bit, pattern in enumerate(_CLASS_PATTERNS):
        classes[[match.start() for match in re.finditer(pattern, characters)]] |= 1 << bit
    return classes


_CLASSES = _build_class_table()


def classify_bytes(data: bytes, ranges: Array) -> Array:
    """Return (n,) PADDING, COMPRESSED or STRUCTURED for the int64 `ranges`, (n, 3): a byte's offset, and the start and
    stop of its region.
    """
    kinds = np.empty(len(ranges), np.int64)
    _classify_bytes(np.frombuffer(data, np.uint8), ranges, np.empty(256, np.uint16), kinds)
    return kinds


@compile_kernel(_nrt=False, error_model="numpy")
def _classify_bytes(data: Array, ranges: Array, counts: Array, kinds: Array) -> None:
    for index in range(len(ranges)):
        offset = first = last = ranges[index, 0]
        byte = data[offset]
        while first > 0 and last - first < MIN_PADDING_LENGTH and data[first - 1] == byte:
            first -= 1
        while last + 1 < len(data) and last - first < MIN_PADDING_LENGTH and data[last + 1] == byte:
            last += 1
        is_filler = (byte == 0) | (byte == 0x90) | (byte == 0xCC) | (byte == 0xFF)
        if is_filler and last - first + 1 >= MIN_PADDING_LENGTH:
            kinds[index] = PADDING
            continue
        start = max(ranges[index, 1], min(offset - ENTROPY_WINDOW_BYTES // 2, ranges[index, 2] - ENTROPY_WINDOW_BYTES))
        size, total = min(ENTROPY_WINDOW_BYTES, ranges[index, 2] - start), 0.0
        for value in range(len(counts)):
            counts[value] = 0
        for step in range(size):
            counts[data[np.uint64(start + step)]] += 1
        for value in range(len(counts)):
            total += _COUNT_ENTROPIES[counts[value]]
        kinds[index] = COMPRESSED if _COUNT_ENTROPIES[size] - total >= MIN_RANDOM_ENTROPY * size else STRUCTURED


def find_enclosing_strings(data: bytes, offsets: Array, length: int) -> Array:
    """Return the (n, 4) fields of the string that encloses the `length` bytes at each of the int64 `offsets`.

    That is the ASCII or UTF-16 string with the most of those bytes that are not zero, if it has at least half of them.
    """
    strings = np.zeros((len(offsets), 4), np.int64)
    find_strings(np.frombuffer(data, np.uint8), offsets, length, strings)
    return strings


@compile_kernel(_nrt=False)
def find_strings(data: Array, offsets: Array, length: int, strings: Array) -> None:
    """The loop of `find_enclosing_strings`."""
    for index in range(len(offsets)):
        offset = offsets[index]
        stop = min(offset + length, len(data))
        best_overlap = max(length - _count_equal_bytes(data, offset, stop, 0) - 1, 0) >> 1
        high_stop = min(stop + 1, len(data))  # 0 and 4 are the high bytes of UTF-16 characters
        high_count = _count_equal_bytes(data, offset, high_stop, 0) + _count_equal_bytes(data, offset, high_stop, 4)
        for width in range(2 if high_count else 1, 0, -1):
            byte_class, character_class = (_ASCII, _ASCII) if width == 1 else (_UTF16_BYTE, _UTF16)
            start, limit = offset, min(stop + STRING_SEARCH_BYTES, len(data))
            while start > max(offset - STRING_SEARCH_BYTES, 0) and _CLASSES[data[start - 1]] & byte_class:
                start -= 1
            while start < stop:
                end = start
                while end + width <= limit and _CLASSES[_read_character(data, end, width)] & character_class:
                    end += width
                if end - start < 2 + 2 * width:  # four ASCII characters, or three of UTF-16
                    start += 1
                    continue
                first, last = max(start, offset), min(end, stop)
                overlap = last - first - _count_equal_bytes(data, first, last, 0)
                start = _validate_string(data, start, end, width) if overlap > best_overlap else -1
                if start >= 0:
                    best_overlap = overlap
                    strings[index, START], strings[index, STOP], strings[index, WIDTH] = start, end, width
                    strings[index, IS_READABLE] = _is_readable(data, start, end, width)
                start = end


@compile_kernel(_nrt=False)
def is_readable_string(data: Array, start: int, stop: int, width: int) -> bool:
    """Return the field IS_READABLE of the string from `start` to `stop`, whose characters have `width` bytes."""
    return bool(_is_readable(data, start, stop, width))


@compile_kernel(is_internal=True)
def _count_equal_bytes(data: Array, start: int, stop: int, byte: int) -> int:
    count = 0
    while start < stop:
        count += data[start] == byte
        start += 1
    return count


@compile_kernel(is_internal=True)
def _read_character(data: Array, offset: int, width: int) -> int:
    """Return the code point at `offset`, or 0 if it has no class."""
    code_point = np.int64(data[offset]) | (np.int64(data[offset + 1]) << 8 if width == 2 else 0)
    return code_point if code_point < _CODE_POINT_COUNT else 0  # type: ignore[return-value]


@compile_kernel(is_internal=True)
def _validate_string(data: Array, start: int, stop: int, width: int) -> int:
    """Return the start of the string in a run of characters, or -1 if such a run is common in binary data."""
    if width == 1:
        is_delimited = start > 0 and stop < len(data) and data[start - 1] == 0 and data[stop] == 0
        return start if is_delimited or stop - start >= MIN_UNDELIMITED_STRING_LENGTH else -1
    # The last character and the terminator of a preceding ASCII string also match as one UTF-16 character.
    if start >= 3:
        classes = _CLASSES[data[start - 3]] & _CLASSES[data[start - 2]] & _CLASSES[data[start - 1]]
        start += 2 * (classes & _CLASSES[data[start]] & _ASCII)
    previous = first_step = second_step = step_count = non_ascii_count = 0
    for offset in range(start, stop, 2):
        code_point = _read_character(data, offset, width)
        step, previous = code_point - previous, code_point
        if offset > start and (step_count == 0 or (step != first_step and step != second_step)):
            first_step, second_step, step_count = first_step if step_count else step, step, step_count + 1
        non_ascii_count += (code_point >= 0xA0) & (code_point <= 0xFF)
    is_counter_table = stop - start > 8 and step_count <= 2
    return -1 if is_counter_table or 6 * non_ascii_count > stop - start else start


@compile_kernel(is_internal=True)
def _is_readable(data: Array, start: int, stop: int, width: int) -> bool:
    """Machine code is often printable (SVWATAUAV, t$0H), but rarely has a word.

    A word is three lower-case or Cyrillic letters, or four letters, a separator and three letters.
    """
    history, text_count, has_word = 0, 0, False  # the classes of the last eight characters, one byte each
    two_words = _LETTER * 0x01_01_01_01_00_01_01_01 | _SEPARATOR << 24
    for offset in range(start, stop, width):
        history = history << 8 | np.int64(_CLASSES[_read_character(data, offset, width)])  # type: ignore[assignment]
        has_word |= history & history >> 8 & history >> 16 & (_LOWER_CASE | _CYRILLIC) != 0
        has_word |= history & two_words == two_words
        text_count += history & _TEXT != 0
    return has_word and text_count * width >= MIN_TEXT_FRACTION * (stop - start)
