"""Spans of the data directories, including the names and records outside their declared sizes."""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from dehusk.pe.image import AMD64, ARM64, EXPORT_TABLE, IMPORT_TABLE, RESOURCE_TABLE, Directory, Image
from dehusk.pe.imports import MAX_IMPORTS, MAX_LIBRARIES
from dehusk.pe.regions.spans import Region, Span

EXCEPTION_TABLE, RELOCATION_TABLE, DEBUG_TABLE, TLS_TABLE, LOAD_CONFIG = 3, 5, 6, 9, 10
BOUND_IMPORTS, IMPORT_SLOTS, DELAY_IMPORTS = 11, 12, 13
IMPORT_DESCRIPTOR_BYTES = 20
DELAY_DESCRIPTOR = struct.Struct("<4xI8xI12x")  # the library's name and its table of names
DEBUG_ENTRY = struct.Struct("<16xI4xI")  # the record's size and file offset
MAX_DEBUG_ENTRIES = 32
MAX_LOAD_CONFIG_BYTES = 0x400
LAST_UNWIND_RECORD_BYTES = 8
RESOURCE_TYPES = {
    1: "cursor", 2: "bitmap", 3: "icon", 4: "menu", 5: "dialog", 6: "string table", 7: "font", 8: "font",
    9: "accelerators", 10: "raw data", 11: "message table", 12: "cursor", 14: "icon", 16: "version",
    21: "cursor", 22: "icon", 23: "HTML", 24: "manifest", "TYPELIB": "type library", "MUI": "language configuration",
}  # fmt: skip


def iter_table_spans(image: Image, payload: range) -> Iterator[Span]:
    """Yield the spans of every data directory of `image`.

    Pointers into `payload`, the file offsets of a packed payload, are stale and are not followed.
    """
    for index, (region, iter_content_spans) in _TABLES.items():
        directory = image.get_directory(index)
        if directory is not None and directory.offset not in payload:
            # The loader ignores the declared import size, so it is often wrong. Tables end with their section.
            size = 0 if index == IMPORT_TABLE else min(directory.size, _count_bytes_to_section_end(image, directory))
            yield Span(directory.offset, directory.offset + size, region)
            if iter_content_spans:
                yield from (span for span in iter_content_spans(image, directory) if span.start not in payload)


def _count_bytes_to_section_end(image: Image, directory: Directory) -> int:
    section = image.find_section(directory.rva)
    return section.offset + section.size - directory.offset if section else directory.size


def _iter_import_spans(image: Image, directory: Directory) -> Iterator[Span]:
    width = image.address_bytes
    descriptors = IMPORT_DESCRIPTOR_BYTES * (len(image.libraries) + 1)
    yield Span(directory.offset, directory.offset + descriptors, Region.IMPORTS)
    for library in image.libraries:
        yield Span(library.name_offset, library.name_offset + len(library.name) + 2, Region.IMPORTS)
        if library.imports:
            first, last = library.imports[0], library.imports[-1]
            length = last.thunk_offset - first.thunk_offset + 2 * width
            for start in (first.thunk_offset, image.rva_to_offset(first.slot_address - image.image_base)):
                if start is not None:
                    yield Span(start, start + length, Region.IMPORTS)
    names = sorted((entry.name_offset, len(entry.name)) for entry in image.imports if entry.name and entry.name_offset)
    run_start = run_stop = 0  # adjacent names share a span, as a file has hundreds
    for offset, length in names:  # a hint before each, and up to two zeros after
        if offset - 2 > run_stop:
            yield Span(run_start, run_stop, Region.IMPORTS)
            run_start = offset - 2
        run_stop = max(run_stop, offset + (length + 2) // 2 * 2)
    yield Span(run_start, run_stop, Region.IMPORTS)


def _iter_delay_import_spans(image: Image, directory: Directory) -> Iterator[Span]:
    def iter_name_span(rva: int, hint_bytes: int) -> Iterator[Span]:
        if rva and (offset := image.rva_to_offset(rva)) is not None:
            yield Span(offset, offset + hint_bytes + len(image.read_name(offset + hint_bytes)) + 1, Region.IMPORTS)

    width, remaining_imports = image.address_bytes, MAX_IMPORTS
    for name_rva, names_rva in _unpack_records(image, directory, DELAY_DESCRIPTOR, MAX_LIBRARIES):
        yield from iter_name_span(name_rva, 0)
        if names_rva and (start := image.rva_to_offset(names_rva)) is not None:
            position = start
            while remaining_imports and (thunk := int.from_bytes(image.data[position : position + width], "little")):
                yield from iter_name_span(thunk, 2)
                position, remaining_imports = position + width, remaining_imports - 1
            yield Span(start, position + width, Region.IMPORTS)


def _iter_resource_spans(image: Image, _: Directory) -> Iterator[Span]:
    for resource in image.resources:
        detail = RESOURCE_TYPES.get(resource.type, "other")
        yield Span(resource.offset, resource.offset + resource.size, Region.RESOURCE, detail)


def _iter_unwind_spans(image: Image, directory: Directory) -> Iterator[Span]:
    """Yield one span from the first unwind record to the last; linkers store them contiguously."""
    words_per_entry = {AMD64: 3, ARM64: 2}.get(image.machine)
    if words_per_entry is None:
        return
    count = directory.size // (4 * words_per_entry)
    rvas = np.frombuffer(image.data, "<u4", count * words_per_entry, directory.offset)[
        words_per_entry - 1 :: words_per_entry
    ]
    rvas = rvas[(rvas > 0) & (rvas % 4 == 0)]  # other values are packed into the entry itself
    if len(rvas):
        first, last = int(rvas.min()), int(rvas.max())
        section, start = image.find_section(first), image.rva_to_offset(first)
        if section and not section.is_executable and section is image.find_section(last) and start is not None:
            yield Span(start, start + last - first + LAST_UNWIND_RECORD_BYTES, Region.EXCEPTIONS)


def _iter_debug_spans(image: Image, directory: Directory) -> Iterator[Span]:
    for size, offset in _unpack_records(image, directory, DEBUG_ENTRY, MAX_DEBUG_ENTRIES):
        if offset:
            yield Span(offset, offset + size, Region.DEBUG)


def _iter_load_config_spans(image: Image, directory: Directory) -> Iterator[Span]:
    """Take the size from the structure's first field; the directory often declares 64 for Windows XP compatibility."""
    size = int.from_bytes(image.data[directory.offset : directory.offset + 4], "little")
    yield Span(directory.offset, directory.offset + min(size, MAX_LOAD_CONFIG_BYTES), Region.LOAD_CONFIG)


def _unpack_records(image: Image, directory: Directory, layout: struct.Struct, limit: int) -> Iterator[tuple[int, ...]]:
    count = min(directory.size // layout.size, limit)
    return layout.iter_unpack(image.data[directory.offset : directory.offset + count * layout.size])


_TABLES: dict[int, tuple[Region, Callable[[Image, Directory], Iterator[Span]] | None]] = {
    EXPORT_TABLE: (Region.EXPORTS, None),
    IMPORT_TABLE: (Region.IMPORTS, _iter_import_spans),
    RESOURCE_TABLE: (Region.RESOURCE_TREE, _iter_resource_spans),
    EXCEPTION_TABLE: (Region.EXCEPTIONS, _iter_unwind_spans),
    RELOCATION_TABLE: (Region.RELOCATIONS, None),
    DEBUG_TABLE: (Region.DEBUG, _iter_debug_spans),
    TLS_TABLE: (Region.TLS, None),
    LOAD_CONFIG: (Region.LOAD_CONFIG, _iter_load_config_spans),
    BOUND_IMPORTS: (Region.IMPORTS, None),
    IMPORT_SLOTS: (Region.IMPORTS, None),
    DELAY_IMPORTS: (Region.IMPORTS, _iter_delay_import_spans),
}
