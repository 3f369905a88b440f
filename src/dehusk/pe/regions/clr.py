"""Spans of the structures of a .NET assembly (ECMA-335, II.24 and II.25)."""

import struct
from collections.abc import Iterator

from dehusk.pe.image import CLR_HEADER, Image
from dehusk.pe.regions.spans import Region, Span

HEADER = struct.Struct("<8xIII4xIIII32x")  # metadata, flags, resources, strong name
IL_ONLY = 1
USER_STRINGS, NAMES, STRONG_NAME = "string literals", "names", "strong name"
STREAMS = {"#~": "tables", "#-": "tables", "#Strings": NAMES, "#US": USER_STRINGS, "#Blob": "blobs", "#GUID": "GUIDs"}
MAX_STREAMS = 16
ENTRY_JUMP_BYTES = 6


def is_managed_only(image: Image) -> bool:
    """Return whether `image` has a CLR header with the IL_ONLY flag."""
    header = _read_header(image)
    return header is not None and bool(header[1][2] & IL_ONLY)


def iter_clr_spans(image: Image) -> Iterator[Span]:
    """Yield the spans of the CLR header, metadata streams, managed resources, strong name and method bodies."""
    if (header := _read_header(image)) is None:
        return
    start, (metadata, metadata_size, _, resources, resources_size, strong_name, strong_name_size) = header
    yield Span(start, start + HEADER.size, Region.CLR_METADATA, "header")
    table_offsets = []
    for rva, size, region, detail in (
        (metadata, metadata_size, Region.CLR_METADATA, "header"),
        (resources, resources_size, Region.RESOURCE, "managed"),
        (strong_name, strong_name_size, Region.CLR_METADATA, STRONG_NAME),
    ):
        if rva and (offset := image.rva_to_offset(rva)) is not None:
            table_offsets += [offset] if offset > start + HEADER.size else []
            yield Span(offset, offset + size, region, detail)
            if rva == metadata:
                yield from _iter_stream_spans(image, offset)
    if is_managed_only(image):
        # Compilers put the method bodies between the header and the first of its tables.
        yield Span(start + HEADER.size, min(table_offsets, default=0), Region.MANAGED_CODE)
        if image.entry_rva and (entry := image.rva_to_offset(image.entry_rva)) is not None:
            yield Span(entry, entry + ENTRY_JUMP_BYTES, Region.CODE)


def _read_header(image: Image) -> tuple[int, tuple[int, ...]] | None:
    """Return the file offset and fields of the CLR header, or None if it is absent or truncated."""
    directory = image.get_directory(CLR_HEADER)
    if directory is None or directory.offset + HEADER.size > len(image.data):
        return None
    return directory.offset, HEADER.unpack_from(image.data, directory.offset)


def _iter_stream_spans(image: Image, root: int) -> Iterator[Span]:
    def read_integer(offset: int, size: int = 4) -> int:
        return int.from_bytes(image.data[offset : offset + size], "little")

    if image.data[root : root + 4] != b"BSJB":
        return
    position = root + 16 + read_integer(root + 12) + 4
    for _ in range(min(read_integer(position - 2, 2), MAX_STREAMS)):
        start, name = root + read_integer(position), image.read_name(position + 8)
        yield Span(start, start + read_integer(position + 4), Region.CLR_METADATA, STREAMS.get(name, "other stream"))
        position += 8 + len(name) // 4 * 4 + 4
