"""Parser for the export table."""

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from dehusk.pe.imports import is_symbol

if TYPE_CHECKING:
    from dehusk.pe.image import Image

MAX_EXPORTS = 65_536
HEADER = struct.Struct("<16x6I")


class Export(NamedTuple):
    name: str
    ordinal: int
    rva: int
    name_offset: int


def read_exports(image: Image, start: int) -> Iterator[Export]:
    """Yield the named exports of the export directory at file offset `start`, at most MAX_EXPORTS."""
    if start + HEADER.size > len(image.data):
        return
    base, function_count, name_count, functions_rva, names_rva, indices_rva = HEADER.unpack_from(image.data, start)
    functions = _read_integers(image, functions_rva, function_count, "I")
    names, indices = (
        _read_integers(image, names_rva, name_count, "I"),
        _read_integers(image, indices_rva, name_count, "H"),
    )
    for name_rva, index in zip(names, indices, strict=False):
        offset = image.rva_to_offset(name_rva)
        if name_rva and offset is not None and index < len(functions) and is_symbol(name := image.read_name(offset)):
            yield Export(name, base + index, functions[index], offset)


def _read_integers(image: Image, rva: int, count: int, format_code: str) -> tuple[int, ...]:
    offset = image.rva_to_offset(rva)
    if not rva or offset is None:
        return ()
    count = min(count, MAX_EXPORTS, (len(image.data) - offset) // struct.calcsize(format_code))
    return struct.unpack_from(f"<{count}{format_code}", image.data, offset)
