"""The fast path for the import and delay-import directories."""

from typing import NamedTuple

import numpy as np
import pefile

from dehusk.core.arrays import Array
from dehusk.features.ember.parser.addresses import (
    MAX_NAME_BYTES,
    NEWLINE,
    ORDINAL_MARKER,
    UNRESOLVED,
    build_byte_mask,
    copy_name,
    read_integer,
    resolve_rva,
)
from dehusk.kernels.compiling import compile_kernel

MAX_THUNKS = pefile.MAX_IMPORT_SYMBOLS  # in total, over both tables of both directories
MAX_REPEATS = 15
THUNK_HASH_SLOTS = 1 << 13
MAX_SPREAD = 128 << 20
MIN_UNSUSPICIOUS_IMPORTS = 20
_LIBRARY_NAME_BYTES = build_byte_mask(pefile.allowed_filename + b"\\/")
_FUNCTION_NAME_BYTES = build_byte_mask(pefile.allowed_function_name + b"._?@$()<>")

Libraries = list[tuple[str, list[str | int]]]  # in file order; a function is a name or an ordinal


class DescriptorLayout(NamedTuple):
    """The size of an import descriptor, and the offsets of its RVA fields."""

    size: int
    lookup: int
    name: int
    slots: int


IMPORT, DELAY_IMPORT = DescriptorLayout(20, 0, 12, 16), DescriptorLayout(32, 16, 4, 12)


def read_imports(
    data: Array, spans: Array, rva: int, descriptor: DescriptorLayout, width: int, thunk_count: int
) -> tuple[Libraries, int] | None:
    """Return the libraries at `rva` and pefile's updated `thunk_count`, or None to fall back to pefile.

    `width` is the size of a thunk in bytes.
    """
    text = np.empty(len(data) + 2 * MAX_NAME_BYTES, np.uint8)
    ordinals, last_tables = np.empty(MAX_THUNKS, np.int64), np.zeros(THUNK_HASH_SLOTS, np.int64)
    end, thunk_count = _walk_imports(data, spans, rva, *descriptor, width, thunk_count, text, ordinals, last_tables)
    if end == UNRESOLVED:
        return None
    libraries: Libraries = []
    numbers = map(int, ordinals)
    for block in text[:end].tobytes().decode().split("\n\n")[:-1]:
        dll, *names = block.split("\n")
        libraries.append((dll, [next(numbers) if name == "#" else name for name in names]))
    return libraries, thunk_count


def list_import_warnings(libraries: Libraries) -> list[str]:
    """Return pefile's warning about packer-like imports, if `libraries` trigger it."""
    if sum(len(functions) for _, functions in libraries) >= MIN_UNSUSPICIOUS_IMPORTS:
        return []
    loaders = sum(str(name).startswith(("LoadLibrary", "GetProcAddress")) for _, names in libraries for name in names)
    return ["Imported symbols contain entries typical of packed executables."] if loaders == 2 else []


@compile_kernel(_nrt=False)
def _walk_imports(
    data: Array, spans: Array, rva: int, size: int, lookup: int, name: int, slots: int, width: int, thunk_count: int,
    text: Array, ordinals: Array, last_tables: Array,
) -> tuple[int, int]:  # fmt: skip
    """Write each library to `text`: its name, one line per function (`#` for an ordinal), and an empty line."""
    end = ordinal_count = 0
    while True:
        offset = resolve_rva(spans, rva, size)
        if offset == UNRESOLVED:
            break
        field_bits = 0
        for field in range(offset, offset + size, 4):
            field_bits |= read_integer(data, field, 4)
        if not field_bits:
            return end, thunk_count
        if lookup and not read_integer(data, offset, 4):  # an old delay descriptor, which may hold absolute addresses
            break
        rva += size
        lookup_rva, slots_rva = read_integer(data, offset + lookup, 4), read_integer(data, offset + slots, 4)
        max_table_bytes = rva - min(lookup_rva, slots_rva) if rva > min(lookup_rva, slots_rva) else len(data) - offset
        lookup_count = _count_thunks(data, spans, lookup_rva, width, max_table_bytes, last_tables)
        slot_count = _count_thunks(data, spans, slots_rva, width, max_table_bytes, last_tables)
        thunk_count += lookup_count + slot_count + (lookup_rva != 0) + (slots_rva != 0)
        if min(lookup_count, slot_count) == UNRESOLVED or lookup_count + slot_count == 0 or thunk_count > MAX_THUNKS:
            break
        end = copy_name(data, spans, read_integer(data, offset + name, 4), _LIBRARY_NAME_BYTES, text, end)
        table = resolve_rva(spans, lookup_rva if lookup_count else slots_rva, width)
        for index in range(lookup_count or slot_count):
            thunk = read_integer(data, table + index * width, width)
            if end == UNRESOLVED or end + 3 >= len(text):
                return UNRESOLVED, 0
            if not thunk >> (8 * width - 1):
                has_hint = resolve_rva(spans, thunk, 2) != UNRESOLVED
                end = copy_name(data, spans, thunk + 2, _FUNCTION_NAME_BYTES, text, end) if has_hint else UNRESOLVED
            elif thunk & 0xFFFF:
                ordinals[ordinal_count], text[end], text[end + 1] = thunk & 0xFFFF, ORDINAL_MARKER, NEWLINE
                ordinal_count, end = ordinal_count + 1, end + 2
            else:
                end = UNRESOLVED
        if end == UNRESOLVED or end >= len(text):
            break
        text[end] = NEWLINE
        end += 1
    return UNRESOLVED, 0


@compile_kernel(is_internal=True)
def _count_thunks(data: Array, spans: Array, rva: int, width: int, max_table_bytes: int, last_tables: Array) -> int:
    """Return the number of thunks before the terminator, or UNRESOLVED unless pefile accepts the table unchanged.

    `last_tables` holds, by a hash of a thunk, the RVA of the last table that had one, so that few need a search.
    """
    if not rva:
        return 0
    lowest, highest, repeat_count = 1 << 62, 0, 0
    for count in range(MAX_THUNKS):
        offset = resolve_rva(spans, rva, (count + 1) * width)
        if offset == UNRESOLVED or count * width >= max_table_bytes:
            break
        thunk = read_integer(data, offset + count * width, width)
        if rva <= thunk <= rva + count * width:
            break
        if not thunk:
            return UNRESOLVED if highest - lowest > MAX_SPREAD or repeat_count >= MAX_REPEATS else count
        if not thunk >> (8 * width - 1):
            slot = thunk >> 1 & THUNK_HASH_SLOTS - 1
            for index in range(count if last_tables[slot] == rva else 0):
                if read_integer(data, offset + index * width, width) == thunk:
                    repeat_count += 1
                    break
            lowest, highest, last_tables[slot] = min(lowest, thunk), max(highest, thunk), rva
        elif thunk & 0x7FFF_0000:
            break
    return UNRESOLVED
