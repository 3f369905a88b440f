"""The fast path for the resource tree and its version information."""

import numpy as np
import pefile

from dehusk.core.arrays import Array
from dehusk.features.ember.parser.addresses import UNRESOLVED, find_section, read_integer, resolve_rva
from dehusk.kernels.compiling import compile_kernel
from dehusk.pe.resources import INDIRECT, TREE_DEPTH

MAX_ENTRIES, MAX_ENTRIES_IN_DIRECTORY = pefile.MAX_RESOURCE_ENTRIES, 4096
STRING_TABLE, VERSION = 6, 16
NODE_BYTES = 6  # a version node's length, value length and type, which its key follows
FIRST_CHILD = 92  # after the root's key and the fixed information
FIRST_READ = 256  # pefile reads this many bytes of a UTF-16 string, and then the rest
_ROOT_KEY, _STRINGS_KEY, _VARIABLES_KEY = (
    np.frombuffer(key.encode("utf-16-le"), np.uint8) for key in ("VS_VERSION_INFO\0", "StringFileInfo", "VarFileInfo")
)


def has_regular_resources(data: Array, spans: Array, root: int) -> bool:
    """Return whether the tree at the RVA `root` has three levels, is fully stored, and is within pefile's limits."""
    return bool(walk_resources(data, spans, root, np.empty(3 * (MAX_ENTRIES + 1), np.int64)))


@compile_kernel(_nrt=False)
def walk_resources(data: Array, spans: Array, root: int, pending: Array) -> bool:
    """`pending` is a stack of directories: the address, the level, and the type of resource under it."""
    pending[0], pending[1], pending[2] = root, 1, 0
    top, entry_count, byte_count = 3, 0, 0
    while top:
        top -= 3
        rva, level, inherited = pending[top], pending[top + 1], pending[top + 2]
        offset = resolve_rva(spans, rva, 16)
        if offset == UNRESOLVED:
            return False
        count = read_integer(data, offset + 12, 2) + read_integer(data, offset + 14, 2)
        entry_count += count
        if (
            count > MAX_ENTRIES_IN_DIRECTORY
            or entry_count > MAX_ENTRIES
            or resolve_rva(spans, rva, 16 + 8 * count) == UNRESOLVED
        ):
            return False
        name_start = name_end = UNRESOLVED
        for entry in range(offset + 16, offset + 16 + 8 * count, 8):
            name, target = read_integer(data, entry, 4), read_integer(data, entry + 4, 4)
            kind = name & 0xFFFF if level == 1 else inherited  # pefile, too, takes a name's offset for a type
            if name & INDIRECT:
                name_rva = root + name - INDIRECT
                name_offset = resolve_rva(spans, name_rva, 2)
                if name_offset == UNRESOLVED or name_start < name_rva <= name_end:
                    return False
                length = read_integer(data, name_offset, 2)
                if resolve_rva(spans, name_rva, 2 + 2 * length) == UNRESOLVED:
                    return False
                name_start, name_end, byte_count = name_rva, name_rva + length, byte_count + length
            if bool(target & INDIRECT) != (level < TREE_DEPTH):
                return False
            if level < TREE_DEPTH:
                pending[top], pending[top + 1], pending[top + 2] = root + target - INDIRECT, level + 1, kind
                top += 3
                continue
            leaf = resolve_rva(spans, root + target, 16)
            if leaf == UNRESOLVED:
                return False
            content, size = read_integer(data, leaf, 4), read_integer(data, leaf + 4, 4)
            byte_count += size
            if byte_count > len(data) or (kind == STRING_TABLE and find_section(spans, content) == UNRESOLVED):
                return False
            if kind == VERSION and not _is_regular_version_block(data, spans, content, size):
                return False
    return byte_count <= len(data)


@compile_kernel(is_internal=True)
def _is_regular_version_block(data: Array, spans: Array, rva: int, size: int) -> bool:
    start = resolve_rva(spans, rva, size)
    if start == UNRESOLVED or rva % 4:
        return False
    block = data[start : start + size]
    if not _has_key_prefix(block, 0, _ROOT_KEY):
        return False
    node, node_budget = FIRST_CHILD, size
    while True:
        child = _find_value_offset(block, node)
        if child == UNRESOLVED:
            break
        length = read_integer(block, node, 2)
        if read_integer(block, node + 2, 2) == 0 and read_integer(block, node + 4, 2) <= 1:
            if _has_key_prefix(block, node, _STRINGS_KEY):
                node_budget = _walk_strings(block, spans, rva, child, length, node_budget)
            elif _has_key_prefix(block, node, _VARIABLES_KEY) and _find_value_offset(block, child) == UNRESOLVED:
                return False
        node = _align_offset(node + length)
        if node_budget < 0 or not length or node >= read_integer(block, 0, 2):
            return node_budget >= 0
    return False


@compile_kernel(is_internal=True)
def _walk_strings(block: Array, spans: Array, rva: int, table: int, limit: int, node_budget: int) -> int:
    """Return the remaining `node_budget`, which prevents quadratic time on overlapping tables, or UNRESOLVED."""
    while node_budget > 0:
        entry = _find_value_offset(block, table)
        if entry == UNRESOLVED:
            break
        end = table + read_integer(block, table, 2)
        while entry < end:
            value = _find_value_offset(block, entry)
            if value == UNRESOLVED or find_section(spans, rva + value) == UNRESOLVED:
                return UNRESOLVED
            if (
                2 * read_integer(block, entry + 2, 2) > FIRST_READ
                and find_section(spans, rva + value + FIRST_READ) == UNRESOLVED
            ):
                return UNRESOLVED
            length = read_integer(block, entry, 2)
            entry = _align_offset(entry + length) if length else end
            node_budget -= 1
        if end == table or _align_offset(end) >= limit:
            return node_budget
        table, node_budget = _align_offset(end), node_budget - 1
    return UNRESOLVED


@compile_kernel(is_internal=True)
def _find_value_offset(block: Array, node: int) -> int:
    """Return the offset of the value of `node`, or UNRESOLVED unless its key is short, ASCII and within `block`."""
    for offset in range(node + NODE_BYTES, min(node + NODE_BYTES + FIRST_READ, len(block) - 1), 2):
        character = read_integer(block, offset, 2)
        if not 0 < character < 128:
            return UNRESOLVED if character else _align_offset(offset + 2)
    return UNRESOLVED


@compile_kernel(is_internal=True)
def _has_key_prefix(block: Array, node: int, key: Array) -> bool:
    start, matched_count = node + NODE_BYTES, 0
    for index in range(min(len(key), len(block) - start)):
        matched_count += block[start + index] == key[index]
    return matched_count == len(key)


@compile_kernel(is_internal=True)
def _align_offset(offset: int) -> int:
    return (offset + 3) & ~3
