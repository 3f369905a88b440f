"""The byte range that stores the value of a header, section, directory or Rich header column."""

import re
from collections.abc import Sequence
from typing import Any

from dehusk.features.ember.constants import DIRECTORIES
from dehusk.features.ember.hashing import LETTER_SEPARATOR
from dehusk.features.packware.fields import ENTRY_SECTION, SECTION_HEADER_FIELDS
from dehusk.features.protocols import ByteRange
from dehusk.pe.image import CERTIFICATE_TABLE, SECTION_HEADER_BYTES, Image, Section
from dehusk.pe.regions.layout import get_section_table_span, iter_overlay_spans
from dehusk.pe.rich import read_rich_header

_FIELD_ALIASES = {
    "timestamp": "timedatestamp",
    "numberofrvasandsizes": "numberofrvaandsizes",
    "fileflag": "characteristics",
    "dllflag": "dllcharacteristics",
}
_HEADER = re.compile(r"(?:header|dos)_(?:(file_flag|dll_flag|characteristics|machine|subsystem|magic)s?_.+|(.+))")
_DIRECTORY = re.compile(r"directory_(.+)_(?:size|address)")
_SECTION = re.compile(rf"(?:pesection_(\d+)_|{ENTRY_SECTION})(.+)")
_SECTION_PREDICATES = {
    "warning_writable_and_executable_section": lambda section: section.is_writable and section.is_executable,
    "section_executable_count": lambda section: section.is_executable,
    "section_writable_count": lambda section: section.is_writable,
    "section_empty_count": lambda section: not section.size,
    "section_unnamed_count": lambda section: not section.name,
}


def locate_field(image: Image, name: str, tokens: Sequence[str] = ()) -> ByteRange | None:
    """Return the (offset, length) in `image` of the packware or EMBER column `name`.

    `tokens` are the names hashed into the column, if it is a bucket. Returns None if no single range stores the value.
    """
    name, pe = re.sub(r"^ember\d?_", "", name), image.pe
    if match := _HEADER.fullmatch(name):
        headers = pe.FILE_HEADER, pe.OPTIONAL_HEADER, pe.DOS_HEADER
        ranges = (_locate_header_field(header, match[1] or match[2]) for header in headers)
        return next(filter(None, ranges), None)
    if (match := _DIRECTORY.fullmatch(name)) and match[1].upper() in DIRECTORIES:
        return _locate_directory_entry(image, DIRECTORIES.index(match[1].upper()))
    if name.startswith("signature_") or name == "general_has_signature":
        return _locate_directory_entry(image, CERTIFICATE_TABLE)
    if name.startswith("rich_"):
        return (rich.offset, rich.size) if (rich := read_rich_header(image)) else None
    if name.startswith("overlay_"):
        start = next(iter_overlay_spans(image)).start
        return (start, len(image.data) - start) if start < len(image.data) else None
    if name == "section_count":
        return (table := get_section_table_span(image)).start, table.stop - table.start
    if match := _SECTION.fullmatch(name):
        return _locate_section_field(image, match[1], match[2])
    if name in _SECTION_PREDICATES:
        return _locate_first_section_header(
            [section for section in image.sections if _SECTION_PREDICATES[name](section)]
        )
    if name.startswith("section_") and tokens:
        names = [token.rpartition(LETTER_SEPARATOR)[2].partition(":")[0].lower() for token in tokens]
        return _locate_first_section_header(
            [section for section_name in names for section in image.sections if section.name.lower() == section_name]
        )
    return None


def _locate_header_field(header: Any, name: str) -> ByteRange | None:
    normalised = name.replace("_", "").lower()
    offsets = {key.replace("_", "").lower(): offset for key, offset in header.__field_offsets__.items()}
    if (start := offsets.get(_FIELD_ALIASES.get(normalised, normalised))) is None:
        return None
    stop = min((offset for offset in offsets.values() if offset > start), default=header.sizeof())
    return header.get_file_offset() + start, stop - start


def _locate_directory_entry(image: Image, index: int) -> ByteRange | None:
    entries = image.pe.OPTIONAL_HEADER.DATA_DIRECTORY
    return (entries[index].get_file_offset(), 8) if index < len(entries) else None


def _locate_section_field(image: Image, number: str | None, field: str) -> ByteRange | None:
    section = image.entry_section if number is None else next(iter(image.sections[int(number) - 1 :]), None)
    if section is None:
        return None
    if field == "entropy":
        return (section.offset, section.size) if section.size else None
    return _locate_header_field(section.header, SECTION_HEADER_FIELDS.get(field, field.partition("_bit")[0]))


def _locate_first_section_header(sections: Sequence[Section]) -> ByteRange | None:
    return (sections[0].header.get_file_offset(), SECTION_HEADER_BYTES) if sections else None
