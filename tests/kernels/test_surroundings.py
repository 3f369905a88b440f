import math
import random
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from dehusk.kernels import surroundings

ASCII = re.compile(rb"[\t\n\r -~]{4,}")
UTF16 = re.compile(rb"(?:[\t\n\r -~\xa0-\xff]\x00|[\x01\x10-\x4f\x51]\x04){3,}")
WORD = re.compile(r"[a-z]{3}|[^\W\d]{4,}[_ \\.][^\W\d]{3}|[\u0400-\u045f]{3}")
TEXTS = (
    "open",
    "cannot open",
    "SVWATAUAV",
    "t$0H;D$(",
    "READ_ONLY",
    "HKEY.X",
    "ABCDEFG",
    "\xe9t\xe9 \xe9",
    "\u041e\u0448\u0438",
)


def is_readable_reference(text):
    return bool(WORD.search(text)) and len(re.findall(r"[^\W\d]|[ .\\/]", text)) >= 0.6 * len(text)


def decode_reference(data, start, stop, pattern):
    if pattern is ASCII:
        is_delimited = data[start - 1 : start] == data[stop : stop + 1] == b"\0"
        return data[start:stop].decode() if is_delimited or stop - start >= 8 else None
    start += 2 * bool(start >= 3 and ASCII.fullmatch(data, start - 3, start + 1))
    text = data[start:stop].decode("utf-16-le")
    is_counter_table = len(text) > 4 and len({ord(second) - ord(first) for first, second in pairwise(text)}) <= 2
    return None if is_counter_table or 3 * sum("\xa0" <= letter <= "\xff" for letter in text) > len(text) else text


def find_string_reference(data, offset, length):
    stop, best_text = offset + length, None
    best_overlap = max(length - data.count(0, offset, stop) - 1, 0) // 2
    for pattern in (UTF16, ASCII) if {0, 4} & set(data[offset : stop + 1]) else (ASCII,):
        for match in pattern.finditer(data, max(offset - 256, 0), stop + 256):
            overlap = sum(map(bool, data[max(match.start(), offset) : min(match.end(), stop)]))
            if overlap > best_overlap and (text := decode_reference(data, *match.span(), pattern)):
                best_text, best_overlap = text, overlap
    return best_text and (best_text, is_readable_reference(best_text))


@pytest.mark.parametrize("length", [1, 2, 6, 15])
def test_enclosing_strings_match_regular_expressions(length):
    rng = random.Random(length)
    pieces = [text.encode("utf-16-le") for text in TEXTS] + [text.encode() for text in TEXTS]
    pieces += [b"\0", b"\0", b"\0\0", b"\4", b"\x8b", b"\x01\x80", b"word " * 120]
    data = b"".join(rng.choices(pieces, k=150))
    strings = surroundings.find_enclosing_strings(data, np.arange(len(data)), length).tolist()
    actual = [
        (data[start:stop].decode("ascii" if width == 1 else "utf-16-le"), is_readable) if width else None
        for start, stop, width, is_readable in strings
    ]
    assert actual == [find_string_reference(data, offset, length) for offset in range(len(data))]
    assert {item and item[1] for item in actual} == {None, 0, 1}


@pytest.mark.parametrize("text", TEXTS)
def test_readability_matches_regular_expression(text):
    data = np.frombuffer(text.encode("utf-16-le"), np.uint8)
    assert surroundings.is_readable_string(data, 0, len(data), 2) == is_readable_reference(text)


def classify_byte_reference(data, offset, start, stop):
    if data[offset] in b"\0\x90\xcc\xff" and data[offset : offset + 1] * 16 in data[max(offset - 15, 0) : offset + 16]:
        return surroundings.PADDING
    start = max(start, min(offset - 512, stop - 1024))
    window = data[start : min(start + 1024, stop)]
    entropy = -sum(count / len(window) * math.log2(count / len(window)) for count in Counter(window).values())
    return surroundings.COMPRESSED if entropy >= 7.5 else surroundings.STRUCTURED


def test_byte_kinds_match_reference():
    rng = random.Random(0)
    runs = [bytes([byte]) * length for byte in (0, 0x90, 0xCC, 0xFF, 0x41) for length in (15, 16, 17)]
    data = bytes(16) + b"".join(run + rng.randbytes(rng.choice([3, 900])) for run in runs) + b"\xff" * 16
    ranges = [
        (offset, max(offset - rng.randrange(1500), 0), min(offset + rng.randrange(1, 1500), len(data)))
        for offset in range(len(data))
    ]
    expected = [classify_byte_reference(data, *bounds) for bounds in ranges]
    assert surroundings.classify_bytes(data, np.array(ranges)).tolist() == expected
    assert len(set(expected)) == 3
