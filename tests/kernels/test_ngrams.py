import re

import numpy as np
import pytest

from dehusk.kernels.ngrams import (
    ABSENT,
    MULTIPLIER,
    KeyPrefilter,
    KeyTable,
    compute_sequence_keys,
    scan_strings,
    scan_windows,
)

ACCEPT_ALL = KeyPrefilter.from_fraction(1)


def compute_reference_key(sequence):
    key = 0
    for symbol in sequence:
        key = (key + symbol + 1) * int(MULTIPLIER) % 2**64
    return key


def to_symbols(data):
    return np.frombuffer(data, np.uint8)


@pytest.mark.parametrize("n", [1, 6, 41, 500, 501])
def test_scan_windows_matches_reference_keys(n):
    data = np.random.default_rng(n).bytes(500)
    windows = [data[start : start + n] for start in range(len(data) - n + 1)]
    keys, starts = scan_windows(to_symbols(data), n, *ACCEPT_ALL)
    assert keys.tolist() == [compute_reference_key(window) for window in windows]
    assert keys.tolist() == compute_sequence_keys(to_symbols(b"".join(windows)), np.full(len(windows), n)).tolist()
    assert starts.tolist() == list(range(len(windows)))


def test_prefilter_accepts_only_selected_buckets():
    data = to_symbols(np.random.default_rng(0).bytes(3000))
    keys = scan_windows(data, 6, *ACCEPT_ALL)[0].tolist()
    assert scan_windows(data, 6, *KeyPrefilter.from_fraction(0.25))[0].tolist() == [key for key in keys if key < 2**62]
    accepted = scan_windows(data, 6, *KeyPrefilter.from_buckets(np.array([3, 9]), 4, 27))[0]
    assert accepted.tolist() == [key for key in keys if key >> 27 & 15 in (3, 9)]


@pytest.mark.parametrize("span", [1, 5, 64, 5000])
def test_scan_strings_finds_each_string_once_for_any_chunk_size(span):
    data = bytes(np.random.default_rng(span).choice(list(b"abc ~\t\n\0\x7f"), 2000).tolist()) + b"\0last"
    batches = [scan_strings(to_symbols(data), begin, span, *ACCEPT_ALL) for begin in range(0, len(data), span)]
    found = [hit for batch in batches for hit in zip(*(part.tolist() for part in batch), strict=True)]
    assert found == [
        (compute_reference_key(match[0]), match.start(), len(match[0])) for match in re.finditer(rb"[\t -~]{4,}", data)
    ]


def test_key_table_finds_keys_that_collide_in_last_slot():
    keys = np.array([0, 5, *range(2**64 - 40, 2**64)], np.uint64)
    queries = np.array([*keys.tolist(), 1, 2**64 - 41], np.uint64)
    assert KeyTable(keys).find_positions(queries).tolist() == [*range(len(keys)), ABSENT, ABSENT]
