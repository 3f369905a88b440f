"""EMBER's string statistics: character counts, and the number of strings that match each pattern or address type.

A string is a run of five or more bytes from 0x20 to 0x7f. Addresses are matched as permissively as in EMBER version 3.
"""

import string
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from dehusk.core.arrays import Array
from dehusk.kernels.byte_masks import MASK_BYTES, match_byte_range
from dehusk.kernels.compiling import compile_kernel

ADDRESS_TYPE_COUNT = 4
IPV4, IPV6, MAC, BITCOIN = range(ADDRESS_TYPE_COUNT)
WORD_CHARACTERS = string.ascii_letters + string.digits + "_"
BITCOIN_LENGTH = 26

_WORD, _HEX, _DIGIT, _BASE58, _DOT, _COLON, _HYPHEN = (1 << bit for bit in range(7))
_CLASS_MEMBERS = {
    _WORD: WORD_CHARACTERS,
    _HEX: string.hexdigits,
    _DIGIT: string.digits,
    _BASE58: "".join(set(WORD_CHARACTERS) - set("0OIl_")),
    _DOT: ".",
    _COLON: ":",
    _HYPHEN: "-",
}
_CHARACTER_CLASSES = np.array(
    [sum(kind for kind, members in _CLASS_MEMBERS.items() if chr(byte) in members) for byte in range(256)]
)

MIN_STRING_LENGTH = 5
FIRST_PRINTABLE, ALPHABET_SIZE = 0x20, 0x80
STRING_BOUNDARY = "\0"  # represents the start or end of a string
ANY_CHARACTER = STRING_BOUNDARY + "".join(map(chr, range(FIRST_PRINTABLE, ALPHABET_SIZE)))


@compile_kernel(is_internal=True)
def detect_address_types(text: Array) -> int:
    """Return a bit mask of the address types (IPV4, IPV6, MAC, BITCOIN) in the ASCII uint8 array `text`."""
    dot_count = colon_count = hyphen_count = bitcoin_prefix_count = 0
    for index in range(len(text)):
        dot_count += text[index] == 0x2E
        colon_count += text[index] == 0x3A
        hyphen_count += text[index] == 0x2D
        bitcoin_prefix_count += text[index] | 2 == 0x33
    type_mask = (
        _detect_network_addresses(text) if dot_count >= 3 or colon_count >= 2 or colon_count + hyphen_count >= 5 else 0
    )
    if bitcoin_prefix_count and len(text) >= BITCOIN_LENGTH and _has_bitcoin_address(text):
        type_mask |= 1 << BITCOIN
    return type_mask


@compile_kernel(is_internal=True)
def _detect_network_addresses(text: Array) -> int:
    """Return a bit mask of the IPv4, IPv6 and MAC addresses in `text`; each is a sequence of whole words.

    IPv6 matches any `hex::word` or `word:hex:hex`, such as `face::draw` or `12:30:00`.
    """
    type_mask = octet_count = pair_count = group_count = 0
    index, last_end, last_was_group = 0, -1, False
    while index < len(text):
        start, common_classes = index, _HEX | _DIGIT
        while index < len(text) and _CHARACTER_CLASSES[text[index]] & _WORD:
            common_classes &= _CHARACTER_CLASSES[text[index]]
            index += 1
        if index == start:
            index += 1
            continue
        length, separator_length = index - start, start - last_end if last_end >= 0 else 0
        separator = _CHARACTER_CLASSES[text[start - 1]] if separator_length == 1 else 0
        is_group = common_classes & _HEX != 0 and length <= 4
        is_octet = common_classes & _DIGIT != 0 and (
            length < 3 or (length == 3 and _parse_decimal(text[start:index]) <= 255)
        )
        octet_count = (octet_count if separator & _DOT else 0) + 1 if is_octet else 0
        pair_count = (pair_count if separator & (_COLON | _HYPHEN) else 0) + 1 if is_group and length == 2 else 0
        group_count = group_count + 1 if is_group and separator & _COLON else 0
        is_abbreviated = (
            last_was_group
            and separator_length == 2
            and _CHARACTER_CLASSES[text[start - 1]] & _CHARACTER_CLASSES[text[start - 2]] & _COLON != 0
        )
        type_mask |= (
            (octet_count >= 4) << IPV4 | (pair_count >= 6) << MAC | (group_count >= 2 or is_abbreviated) << IPV6
        )
        last_end, last_was_group = index, is_group
    return type_mask


@compile_kernel(is_internal=True)
def _parse_decimal(digits: Array) -> int:
    value = 0
    for digit in digits:
        value = 10 * value + digit - 0x30
    return value


@compile_kernel(is_internal=True)
def _has_bitcoin_address(text: Array) -> bool:
    """Return whether `text` contains a 1 or a 3 followed by at least 25 Base58 characters."""
    length = 0
    for character in text:
        if not _CHARACTER_CLASSES[character] & _BASE58:
            length = 0
        elif length or character | 2 == 0x33:
            length += 1
            if length == BITCOIN_LENGTH:
                return True
    return False


class PatternLiteral(NamedTuple):
    """One alternative of a pattern: `text`, preceded by a character in `before` and followed by one in `after`."""

    pattern: int
    text: str
    ignore_case: bool = False
    before: str = ANY_CHARACTER
    after: str = ANY_CHARACTER
    repeats_last: bool = False  # the last character of `text` may repeat before `after` applies


class Automaton(NamedTuple):
    """An Aho-Corasick automaton over lower-cased text. Matches are then verified for case and adjacent characters."""

    transitions: Array  # (states, ALPHABET_SIZE) uint16
    matches: Array  # (states, max matches + 1) indices of the literals that end in each state, padded with -1
    texts: Array  # (literals, max length) uint8
    attributes: Array  # (literals, 4) pattern, length, ignore_case, repeats_last
    allowed_adjacent: Array  # (literals, 2, ALPHABET_SIZE) bool: the characters allowed before and after


class StringStatistics(NamedTuple):
    string_count: int
    character_counts: Array  # (96,) counts, from 0x20
    pattern_counts: Array  # (patterns,) number of strings that match each pattern
    address_counts: Array  # (ADDRESS_TYPE_COUNT,) number of strings that contain each address type


def build_automaton(literals: Sequence[PatternLiteral]) -> Automaton:
    """Compile `literals` into the arrays that `compute_string_statistics` scans with."""
    children: list[dict[str, int]] = [{}]
    matches: list[list[int]] = [[]]
    texts = np.zeros((len(literals), max((len(literal.text) for literal in literals), default=0)), np.uint8)
    allowed_adjacent = np.zeros((len(literals), 2, ALPHABET_SIZE), bool)
    for index, literal in enumerate(literals):
        state = 0
        for character in literal.text.lower():
            state = children[state].setdefault(character, len(children))
            if state == len(children):
                children.append({})
                matches.append([])
        matches[state].append(index)
        texts[index, : len(literal.text)] = list(literal.text.encode())
        allowed_adjacent[index, 0, list(literal.before.encode())] = allowed_adjacent[
            index, 1, list(literal.after.encode())
        ] = True

    transitions, queue = np.zeros((len(children), ALPHABET_SIZE), np.uint16), deque([(0, 0)])
    while queue:
        state, failure_state = queue.popleft()
        transitions[state] = transitions[failure_state]
        matches[state] = matches[state] + matches[failure_state]
        for character, child in children[state].items():
            queue.append((child, transitions[state, ord(character)]))
            transitions[state, ord(character)] = transitions[state, ord(character.upper())] = child
    width = max(map(len, matches)) + 1
    attributes = [
        (literal.pattern, len(literal.text), literal.ignore_case, literal.repeats_last) for literal in literals
    ]
    padded = np.array([state_matches + [-1] * (width - len(state_matches)) for state_matches in matches], np.int16)
    return Automaton(transitions, padded, texts, np.array(attributes, np.int64).reshape(-1, 4), allowed_adjacent)


def compute_string_statistics(data: bytes, automaton: Automaton) -> StringStatistics:
    """Count the strings in `data`, their characters, and their matches of `automaton` and of each address type."""
    pattern_count = 1 + int(automaton.attributes[:, 0].max(initial=-1))
    bounds = find_string_bounds(data)
    character_counts, address_counts = np.zeros(ALPHABET_SIZE, np.int64), np.zeros(ADDRESS_TYPE_COUNT, np.int64)
    pattern_counts, last_strings = np.zeros(pattern_count, np.int64), np.full(pattern_count, -1)
    counts = character_counts, pattern_counts, address_counts
    _count_strings(np.frombuffer(data, np.uint8), bounds, *automaton, last_strings, *counts)
    return StringStatistics(len(bounds), character_counts[FIRST_PRINTABLE:], pattern_counts, address_counts)


def find_string_bounds(data: bytes) -> Array:
    """Return the (strings, 2) uint32 start and stop offsets of the strings in `data`."""
    # The buffer fits the worst case, but only the pages that are written take memory.
    edges, whole_bytes = np.empty(2 * (len(data) // (MIN_STRING_LENGTH + 1) + 1), np.uint32), len(data) & -MASK_BYTES
    tail = np.frombuffer(data[whole_bytes:].ljust(MASK_BYTES, b"\0"), np.uint8)
    return edges[: _find_edges(np.frombuffer(data, np.uint8), tail, edges)].reshape(-1, 2)


@compile_kernel(_nrt=False)
def _find_edges(data: Array, tail: Array, edges: Array) -> int:
    """Write the start and stop of each string, and return their number. `tail` is the last, partial block, padded."""
    one, edge_count = np.uint64(1), 0
    previous = was_inside = np.uint64(0)
    for offset in range(0, len(data) + 1, MASK_BYTES):
        if offset + MASK_BYTES <= len(data):
            is_printable = match_byte_range(data, offset, FIRST_PRINTABLE, ALPHABET_SIZE - FIRST_PRINTABLE)
        else:
            is_printable = match_byte_range(tail, 0, FIRST_PRINTABLE, ALPHABET_SIZE - FIRST_PRINTABLE)
        is_inside = is_printable  # from the last of a string's first MIN_STRING_LENGTH bytes
        for distance in range(1, MIN_STRING_LENGTH):
            is_inside &= is_printable << np.uint64(distance) | previous >> np.uint64(MASK_BYTES - distance)
        changes = is_inside ^ (is_inside << one | was_inside)
        previous, was_inside = is_printable, is_inside >> np.uint64(MASK_BYTES - 1)
        while changes:
            edges[edge_count] = (
                offset + np.int64(trailing_zeros(changes)) - (0 if edge_count & 1 else MIN_STRING_LENGTH - 1)
            )
            edge_count, changes = edge_count + 1, changes & changes - one
    return edge_count


@compile_kernel(_nrt=False)
def _count_strings(
    data: Array, bounds: Array, transitions: Array, matches: Array, texts: Array, attributes: Array,
    allowed_adjacent: Array, last_strings: Array, character_counts: Array, pattern_counts: Array, address_counts: Array,
) -> None:  # fmt: skip
    """Add to the last three arguments. `last_strings` is (patterns,): the index of the last string that matched."""
    for string_index in range(len(bounds)):
        text, state = data[bounds[string_index, 0] : bounds[string_index, 1]], np.uint16(0)
        for index in range(len(text)):
            character_counts[text[index]] += 1
            state = transitions[state, text[index]]
            match_index = 0
            while matches[state, match_index] >= 0:
                literal, match_index = matches[state, match_index], match_index + 1
                if _is_valid_match(text, index + 1, literal, texts, attributes, allowed_adjacent):
                    pattern = attributes[literal, 0]
                    pattern_counts[pattern] += last_strings[pattern] != string_index
                    last_strings[pattern] = string_index
        type_mask = detect_address_types(text)
        for address_type in range(ADDRESS_TYPE_COUNT):
            address_counts[address_type] += type_mask >> address_type & 1


@compile_kernel(_nrt=False)
def copy_strings(data: Array, bounds: Array, text: Array) -> None:
    """Copy the strings of `data` with `bounds` to the zeros in `text`, leaving one zero byte after each."""
    position = np.uint64(0)
    for index in range(len(bounds)):
        for offset in range(bounds[index, 0], bounds[index, 1]):
            text[position] = data[np.uint64(offset)]
            position += np.uint64(1)
        position += np.uint64(1)


@compile_kernel(is_internal=True)
def _is_valid_match(
    text: Array, end: int, literal: int, texts: Array, attributes: Array, allowed_adjacent: Array
) -> bool:
    """Verify the case and adjacent characters of a match that ends at index `end` of the string `text`."""
    length, ignore_case, repeats_last = attributes[literal, 1], attributes[literal, 2], attributes[literal, 3]
    start = end - length
    for index in range(0 if ignore_case else length):
        if text[start + index] != texts[literal, index]:
            return False
    while repeats_last and end < len(text) and text[end] == text[end - 1]:
        end += 1
    before, after = text[start - 1] if start else 0, text[end] if end < len(text) else 0
    return allowed_adjacent[literal, 0, np.int64(before)] and allowed_adjacent[literal, 1, np.int64(after)]
