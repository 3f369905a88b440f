"""RVA resolution that matches pefile's, restricted to the unambiguous cases."""

from itertools import pairwise

import numpy as np
import pefile

from dehusk.core.arrays import Array
from dehusk.kernels.compiling import compile_kernel

UNRESOLVED = -1
MAX_NAME_BYTES = 512
NEWLINE, ORDINAL_MARKER = b"\n#"
FIRST_RVA, END_RVA, FIRST_OFFSET, STORED_BYTES = range(4)


def compute_section_spans(pe: pefile.PE) -> Array | None:
    """Return a (sections, 4) int64 array sorted by RVA, with the columns FIRST_RVA to STORED_BYTES.

    Returns None if sections overlap, because pefile's result then depends on its previous lookup.
    """
    spans = []
    for section in pe.sections:
        section.contains_rva(0)  # computes section_min_addr and section_max_addr
        first, end, offset = section.section_min_addr, section.section_max_addr, section.get_PointerToRawData_adj()
        if first < end:
            spans.append((first, end, offset, min(section.SizeOfRawData, len(pe.__data__) - offset, end - first)))
    if any(before[END_RVA] > after[FIRST_RVA] for before, after in pairwise(spans)):
        return None
    return np.array(spans, np.int64).reshape(-1, 4)


def build_byte_mask(characters: bytes) -> Array:
    """Return a (256,) bool array that is true at each of `characters`."""
    return np.isin(np.arange(256), list(characters))


@compile_kernel(is_internal=True)
def find_section(spans: Array, rva: int) -> int:
    """Return the index of the row of `spans` that contains `rva`, or UNRESOLVED."""
    low, high = 0, len(spans)
    while low < high:
        middle = (low + high) // 2
        if rva >= spans[middle, END_RVA]:
            low = middle + 1
        else:
            high = middle
    return low if low < len(spans) and rva >= spans[low, FIRST_RVA] else UNRESOLVED


@compile_kernel(is_internal=True)
def resolve_rva(spans: Array, rva: int, size: int) -> int:
    """Return the file offset of the `size` bytes at `rva`, or UNRESOLVED unless one section stores them all."""
    section = find_section(spans, rva)
    if section == UNRESOLVED or rva - spans[section, FIRST_RVA] + size > spans[section, STORED_BYTES]:
        return UNRESOLVED
    return spans[section, FIRST_OFFSET] + rva - spans[section, FIRST_RVA]


@compile_kernel(is_internal=True)
def read_integer(data: Array, offset: int, width: int) -> int:
    """Return the little-endian integer of `width` bytes at `offset`. Only `width=8` can give a negative value."""
    value = 0
    for index in range(width):
        value |= np.int64(data[offset + index]) << (8 * index)  # type: ignore[assignment]
    return value


@compile_kernel(is_internal=True)
def copy_name(data: Array, spans: Array, rva: int, allowed: Array, text: Array, end: int) -> int:
    """Append the NUL-terminated name at `rva` and a newline to `text[:end]`, and return the new end.

    Returns UNRESOLVED if the name is empty, is not stored, does not fit, or has a byte outside the mask `allowed`.
    """
    start = resolve_rva(spans, rva, 1)
    if start == UNRESOLVED or end + MAX_NAME_BYTES >= len(text):
        return UNRESOLVED
    length, longest = 0, min(MAX_NAME_BYTES, len(data) - start)
    while length < longest and data[start + length]:
        if not allowed[data[start + length]]:
            return UNRESOLVED
        text[end + length] = data[start + length]
        length += 1
    if not length or resolve_rva(spans, rva, length) == UNRESOLVED:
        return UNRESOLVED
    text[end + length] = NEWLINE
    return end + length + 1
