"""Parser for the resource tree, flattened to its leaves."""

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dehusk.pe.image import Image

MAX_ENTRIES = 32_768
MAX_NAME_CHARACTERS = 256
TREE_DEPTH = 3  # type, name, language
INDIRECT = 0x8000_0000  # flags a name that is a string, or an entry that is a subdirectory


class Resource(NamedTuple):
    type: int | str  # a number such as 16 (version) or 24 (manifest), or a name
    name: int | str
    offset: int
    size: int  # clipped to the file
    language: int | str


def read_resources(image: Image, root: int) -> Iterator[Resource]:
    """Yield the leaves of the resource tree at RVA `root`, visiting at most MAX_ENTRIES entries.

    Leaves whose data is not in the file, for example because a packer compressed it, are omitted.
    """
    for path, rva, size in _walk_leaves(image, root):
        if (offset := image.rva_to_offset(rva)) is not None:
            resource_type, name, language = (*path, 0, 0)[:TREE_DEPTH]
            yield Resource(resource_type, name, offset, min(size, len(image.data) - offset), language)


def read_unstored_sizes(image: Image, root: int) -> Iterator[int]:
    """Yield the declared size of each leaf under `root` that lies in a section but has no bytes in the file."""
    for _, rva, size in _walk_leaves(image, root):
        if image.rva_to_offset(rva) is None and image.find_section(rva):
            yield size


def _walk_leaves(image: Image, root: int) -> Iterator[tuple[tuple[int | str, ...], int, int]]:
    """Yield the path, data RVA and declared size of each leaf."""
    visited: set[int] = set()
    remaining_entries = MAX_ENTRIES

    def read_bytes(tree_offset: int, size: int) -> bytes:
        offset = image.rva_to_offset(root + tree_offset)
        return b"" if offset is None else image.data[offset : offset + size]

    def read_identifier(value: int) -> int | str:
        if not value & INDIRECT:
            return value
        length = min(int.from_bytes(read_bytes(value ^ INDIRECT, 2), "little"), MAX_NAME_CHARACTERS)
        return read_bytes((value ^ INDIRECT) + 2, 2 * length).decode("utf-16-le", "replace")

    pending: list[tuple[int, tuple[int | str, ...]]] = [(INDIRECT, ())]
    while pending:
        tree_offset, path = pending.pop()
        if not tree_offset & INDIRECT:
            if len(leaf := read_bytes(tree_offset, 8)) == 8:
                rva, size = struct.unpack("<II", leaf)
                if rva:
                    yield path, rva, size
        elif (
            len(path) < TREE_DEPTH
            and tree_offset not in visited
            and len(header := read_bytes(tree_offset ^ INDIRECT, 16)) == 16
        ):
            visited.add(tree_offset)
            table = read_bytes(
                (tree_offset ^ INDIRECT) + 16, 8 * min(sum(struct.unpack("<12xHH", header)), remaining_entries)
            )
            entries = list(struct.iter_unpack("<II", table[: len(table) // 8 * 8]))
            remaining_entries -= len(entries)
            pending += [(target, (*path, read_identifier(value))) for value, target in reversed(entries)]
