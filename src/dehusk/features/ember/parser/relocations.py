"""The fast path for the base relocation directory."""

import numpy as np

from dehusk.core.arrays import Array
from dehusk.features.ember.parser.addresses import UNRESOLVED, find_section, read_integer, resolve_rva
from dehusk.kernels.compiling import compile_kernel

HEADER_BYTES = 8


def has_regular_relocations(data: Array, spans: Array, rva: int, size: int, image_size: int) -> bool:
    """Return whether every block is fully stored, lies within `image_size` and has no duplicate entry."""
    return bool(_walk_blocks(data, spans, rva, size, image_size, np.zeros(1 << 10, np.uint64)))


@compile_kernel(_nrt=False)
def _walk_blocks(data: Array, spans: Array, rva: int, size: int, image_size: int, seen: Array) -> bool:
    """`seen` is zeros, with a bit for each value of an entry."""
    end = rva + size
    while rva < end:
        block_offset = resolve_rva(spans, rva, HEADER_BYTES)
        if block_offset == UNRESOLVED:
            return False
        page, block_size = read_integer(data, block_offset, 4), read_integer(data, block_offset + 4, 4)
        if max(page, block_size) > image_size or block_size < HEADER_BYTES:
            return False
        if resolve_rva(spans, rva, block_size) == UNRESOLVED or find_section(spans, rva + HEADER_BYTES) == UNRESOLVED:
            return False
        entries = range(block_offset + HEADER_BYTES, block_offset + block_size - 1, 2)
        for offset in entries:
            entry = read_integer(data, offset, 2)
            bit = np.uint64(1) << np.uint64(entry & 63)
            if seen[entry >> 6] & bit:
                return False
            seen[entry >> 6] |= bit
        for offset in entries:
            seen[read_integer(data, offset, 2) >> 6] = 0
        rva += block_size
    return True
