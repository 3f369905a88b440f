"""The fast path for the export directory."""

import numpy as np
import pefile

from dehusk.core.arrays import Array
from dehusk.features.ember.parser.addresses import (
    MAX_NAME_BYTES,
    UNRESOLVED,
    build_byte_mask,
    copy_name,
    find_section,
    read_integer,
    resolve_rva,
)
from dehusk.kernels.compiling import compile_kernel

HEADER_BYTES = 40
MAX_EXPORTS = pefile.MAX_SYMBOL_EXPORT_COUNT
MAX_ORDINALS_AT_ONE_ADDRESS = 120
ORDINAL_COUNT = 1 << 16
_NAME_BYTES = build_byte_mask(pefile.allowed_function_name + b"!\"#$%&'()*+,-./:<>?[\\]^_`{|}~@")


def read_exports(data: Array, spans: Array, rva: int, size: int) -> tuple[list[str | int], list[str]] | None:
    """Return the export names followed by the ordinals of unnamed exports, and pefile's limit warnings.

    Returns None if the directory at `rva` requires the fallback to pefile.
    """
    text = np.empty(len(data) + 2 * MAX_NAME_BYTES, np.uint8)
    unnamed = np.empty(ORDINAL_COUNT, np.uint32)
    end, base, function_count = _walk_exports(data, spans, rva, size, _NAME_BYTES, text, unnamed)
    if end == UNRESOLVED:
        return None
    names = text[:end].tobytes().decode().split("\n")[:-1]
    if len(set(names)) < len(names):
        return None
    exceeded_limits = ["symbol"] * (len(names) > MAX_EXPORTS)
    (indices,) = unnamed[:function_count].nonzero()
    if len(indices) > MAX_ORDINALS_AT_ONE_ADDRESS:
        _, first_indices, repeats = np.unique(unnamed[indices], return_index=True, return_counts=True)
        if repeats.max() > MAX_ORDINALS_AT_ONE_ADDRESS:
            return None
        if len(first_indices) > MAX_EXPORTS:
            indices, exceeded_limits = indices[: np.sort(first_indices)[MAX_EXPORTS]], [*exceeded_limits, "ordinal"]
    return [*names[:MAX_EXPORTS], *(base + indices).tolist()], [
        f"Export directory contains more than {MAX_EXPORTS} {kind} entries. Assuming corrupt."
        for kind in exceeded_limits
    ]


@compile_kernel(_nrt=False)
def _walk_exports(
    data: Array, spans: Array, rva: int, size: int, allowed: Array, text: Array, unnamed: Array
) -> tuple[int, int, int]:
    """Write one line per name to `text`, and the addresses to `unnamed`, with the named ones zeroed.

    Returns the end of `text`, the ordinal base and the number of addresses.
    """
    unresolved = UNRESOLVED, 0, 0
    offset = resolve_rva(spans, rva, HEADER_BYTES)
    if offset == UNRESOLVED:
        return unresolved
    function_count, name_count = read_integer(data, offset + 20, 4), read_integer(data, offset + 24, 4)
    functions = _resolve_table(data, spans, read_integer(data, offset + 28, 4), 4 * function_count)
    names = _resolve_table(data, spans, read_integer(data, offset + 32, 4), 4 * name_count)
    indices = _resolve_table(data, spans, read_integer(data, offset + 36, 4), 2 * name_count)
    if min(functions, names, indices) == UNRESOLVED or function_count > ORDINAL_COUNT:
        return unresolved
    end = written_count = 0
    for index in range(function_count):
        unnamed[index] = read_integer(data, functions + 4 * index, 4)
    for position in range(name_count):
        index = read_integer(data, indices + 2 * position, 2)
        if index >= function_count:
            return unresolved
        address = read_integer(data, functions + 4 * index, 4)
        if address:
            end = copy_name(data, spans, read_integer(data, names + 4 * position, 4), allowed, text, end)
            is_forwarded = rva <= address < rva + size
            if end == UNRESOLVED or (is_forwarded and find_section(spans, address) == UNRESOLVED):
                return unresolved
            written_count += 1
            if written_count > MAX_EXPORTS:  # pefile reads one name too many, and drops it
                break
            unnamed[index] = 0
    return end, read_integer(data, offset + 16, 4), function_count


@compile_kernel(is_internal=True)
def _resolve_table(data: Array, spans: Array, rva: int, size: int) -> int:
    return 0 if not size and rva < len(data) else resolve_rva(spans, rva, size)
