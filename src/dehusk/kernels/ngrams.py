"""64-bit keys for n-grams and strings of symbols (bytes or mnemonic codes), and a hash table of such keys.

A prefilter is a bitmap over buckets, which are a range of the high bits of a key. A scan keeps the keys whose bit is
set, so one loop serves for sampling, for counting selected buckets and for matching a vocabulary.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

MULTIPLIER = np.uint64(0xD1342543DE82EF95)
ABSENT = -1

# A string is defined as in GNU `strings`: a maximal run of four or more printable ASCII bytes or tabs.
MIN_STRING_LENGTH = 4
PRINTABLE = bytes([9, *range(0x20, 0x7F)])
_IS_PRINTABLE = np.isin(np.arange(256), list(PRINTABLE)).astype(np.int64)


class KeyPrefilter(NamedTuple):
    bitmap: Array  # (2 ** bits / 8,) uint8
    shift: np.uint64  # a key's bucket is the low `bits` bits of key >> shift

    @classmethod
    def from_buckets(cls, buckets: Array, bits: int, shift: int) -> KeyPrefilter:
        """Create a prefilter that accepts the keys whose bucket, the low `bits` bits of `key >> shift`, is in
        `buckets`.
        """
        bitmap = np.zeros(1 << (bits - 3), np.uint8)
        np.bitwise_or.at(bitmap, buckets >> 3, (1 << (buckets & 7)).astype(np.uint8))
        return cls(bitmap, np.uint64(shift))

    @classmethod
    @lru_cache(4)
    def from_fraction(cls, fraction: float) -> KeyPrefilter:
        """Create a prefilter that accepts about `fraction` of all keys: the lowest, so a smaller fraction accepts a
        subset.
        """
        return cls(np.packbits(np.arange(4096) < fraction * 4096, bitorder="little"), np.uint64(64 - 12))


class KeyTable:
    """An open-addressing hash table from distinct uint64 keys to their positions."""

    def __init__(self, keys: Array) -> None:
        self._bits = max(3, len(keys).bit_length())
        self._shift = np.uint64(63 - self._bits)
        self._keys = keys
        self._slots = _build_slots(keys, self._shift)

    @cached_property
    def prefilter(self) -> KeyPrefilter:
        """Accepts every key of the table, and few others."""
        return KeyPrefilter.from_buckets(self._keys >> np.uint64(58 - self._bits), self._bits + 6, 58 - self._bits)

    def find_positions(self, keys: Array) -> Array:
        """Return the (keys,) int32 position of each of `keys`, or ABSENT."""
        return _look_up_keys(self._keys, self._slots, self._shift, keys)


@compile_kernel(is_internal=True)
def extend_key(key: np.uint64, symbol: int) -> np.uint64:
    """Return the key of a sequence after appending `symbol`. The empty sequence has key 0."""
    return (key + np.uint64(symbol) + np.uint64(1)) * MULTIPLIER


@compile_kernel(is_internal=True)
def is_key_accepted(bitmap: Array, shift: np.uint64, key: np.uint64) -> np.uint64:
    """Return 1 if the prefilter (`bitmap`, `shift`) accepts `key`, otherwise 0."""
    bucket = key >> shift
    byte = bitmap[(bucket >> np.uint64(3)) & np.uint64(len(bitmap) - 1)]
    return (byte >> (bucket & np.uint64(7))) & np.uint64(1)


@compile_kernel
def compute_sequence_keys(symbols: Array, lengths: Array) -> Array:
    """Return the (sequences,) uint64 keys of the sequences of `lengths` that are concatenated in `symbols`."""
    keys = np.zeros(len(lengths), np.uint64)
    offset = 0
    for index in range(len(lengths)):
        for _ in range(lengths[index]):
            keys[index] = extend_key(keys[index], symbols[offset])
            offset += 1
    return keys


@compile_kernel
def scan_windows(symbols: Array, n: int, bitmap: Array, shift: np.uint64) -> tuple[Array, Array]:
    """Return the keys and start indices of the `n`-symbol windows that the prefilter (`bitmap`, `shift`) accepts."""
    window_count = max(0, len(symbols) - n + 1)
    keys, starts = np.empty(window_count, np.uint64), np.empty(window_count, np.int32)
    key, oldest_weight = np.uint64(0), MULTIPLIER
    for index in range(min(n - 1, len(symbols))):
        key = extend_key(key, symbols[index])
        oldest_weight *= MULTIPLIER
    count, newest = np.uint64(0), symbols[n - 1 :]
    for start in range(window_count):
        key = extend_key(key, newest[start])
        keys[count], starts[count] = key, start  # branch-free: the next key overwrites a rejected one
        count += is_key_accepted(bitmap, shift, key)
        key -= (np.uint64(symbols[start]) + np.uint64(1)) * oldest_weight
    return keys[:count], starts[:count]


@compile_kernel
def scan_strings(data: Array, begin: int, span: int, bitmap: Array, shift: np.uint64) -> tuple[Array, Array, Array]:
    """Return the keys, offsets and lengths of the strings in `data` that the prefilter (`bitmap`, `shift`) accepts.

    Only strings that start within `span` bytes from offset `begin` are scanned; they may end after that range.
    """
    chunk = data[begin : begin + span + MIN_STRING_LENGTH - 1]
    starts = np.empty(len(chunk) // MIN_STRING_LENGTH + 2, np.int64)
    # The initial value skips a string that starts before `begin`.
    run_length = MIN_STRING_LENGTH if begin and _IS_PRINTABLE[data[begin - 1]] else 0
    start_count = np.uint64(0)
    for index in range(len(chunk)):  # branch-free: branches are unpredictable in code and packed data
        run_length = (run_length + 1) & -_IS_PRINTABLE[chunk[index]]
        starts[start_count] = begin + index - (MIN_STRING_LENGTH - 1)
        start_count += np.uint64(run_length == MIN_STRING_LENGTH)

    keys, lengths = np.empty(start_count, np.uint64), np.empty(start_count, np.int64)
    count = 0
    for start in starts[:start_count]:
        key, end = np.uint64(0), start
        while end < len(data) and _IS_PRINTABLE[data[end]]:
            key = extend_key(key, data[end])
            end += 1
        keys[count], starts[count], lengths[count] = key, start, end - start
        count += int(is_key_accepted(bitmap, shift, key) != 0)
    return keys[:count], starts[:count], lengths[:count]


@compile_kernel
def mark_positions(found: Array, positions: Array) -> None:
    """Set `found[position]` for each of `positions` that is not ABSENT."""
    for position in positions:
        if position != ABSENT:
            found[position] = True


@compile_kernel
def _build_slots(keys: Array, shift: np.uint64) -> Array:
    # Extra slots after the last bucket hold the overflow, so linear probing never wraps around.
    slots = np.full((1 << (64 - np.int64(shift))) + len(keys) + 1, ABSENT, np.int32)
    for position in range(len(keys)):
        slot = np.int64(keys[position] >> shift)
        while slots[slot] != ABSENT:
            slot += 1
        slots[slot] = position
    return slots


@compile_kernel
def _look_up_keys(table_keys: Array, slots: Array, shift: np.uint64, keys: Array) -> Array:
    positions = np.empty(len(keys), np.int32)
    for index in range(len(keys)):
        slot = keys[index] >> shift
        while slots[slot] != ABSENT and table_keys[np.uint64(slots[slot])] != keys[index]:
            slot += np.uint64(1)
        positions[index] = slots[slot]
    return positions
