"""The packware columns that hold a value, not a presence flag: headers, sections, resources, sizes and counts."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from dehusk.features.protocols import FieldValue
from dehusk.kernels.entropy import compute_entropy
from dehusk.pe.image import MAX_OVERLAP, Image, MalformedFileError, Section
from dehusk.pe.rich import RichHeader, read_rich_header

MAX_RICH_ENTRIES = 21
MAX_SECTIONS = 96  # later sections have no numbered columns
OPTIONAL_HEADER_FIELDS = (
    *("SizeOfHeaders", "AddressOfEntryPoint", "ImageBase", "SizeOfImage", "SizeOfCode", "SizeOfInitializedData"),
    *("SizeOfUninitializedData", "BaseOfCode", "BaseOfData", "SectionAlignment", "FileAlignment"),
)
SECTION_HEADER_FIELDS = {
    "size": "SizeOfRawData",
    "virtualSize": "Misc_VirtualSize",
    "virtualAddress": "VirtualAddress",
    "physicalAddress": "Misc_PhysicalAddress",
    "rawAddress(pointerToRawData)": "PointerToRawData",
    "pointerToRelocations": "PointerToRelocations",
    "numberOfRelocations": "NumberOfRelocations",
}
ABSENT_SECTION: dict[str, FieldValue] = {
    "name": "none",
    **{f"characteristics_bit{bit}": False for bit in range(32)},
    **dict.fromkeys(SECTION_HEADER_FIELDS, 0),
    "entropy": 0.0,
}
PROCESSED = "pesectionProcessed_"
ENTRY_SECTION = f"{PROCESSED}entrypointSection_"
EXPORT_COUNT = "api_export_nb"
_STATISTICS = ("Mean", "Min", "Max")
_HEADER_NAMES = [f"header_{field}" for field in (*OPTIONAL_HEADER_FIELDS, "NumberOfSections", "SizeOfOptionalHeader")]
_FLAG_NAMES = [f"header_characteristics_bit{bit}" for bit in range(16)]
_RICH_NAMES = ["rich_offset", "rich_csum_calc", "rich_csum_file"] + [
    f"rich_{part}_{index}" for index in range(MAX_RICH_ENTRIES) for part in ("cnt", "mcv", "pid")
]
_SECTION_COLUMN = re.compile(r"pesection_([1-9]\d?)_(.+)")


@cache
def _list_section_columns(prefix: str) -> list[str]:
    return [prefix + field for field in ABSENT_SECTION]


@cache
def _list_summary_columns(subject: str, quantity: str) -> list[str]:
    return [f"{PROCESSED}{subject}{statistic}{quantity}" for statistic in _STATISTICS]


def _build_summary_defaults(subject: str, *quantities: str) -> dict[str, FieldValue]:
    return {
        name: 0.0 if quantity == "Entropy" or statistic == "Mean" else 0
        for quantity in quantities
        for statistic, name in zip(_STATISTICS, _list_summary_columns(subject, quantity), strict=True)
    }


_DEFAULTS: dict[str, FieldValue] = {
    **dict.fromkeys(_HEADER_NAMES, 0),
    **dict.fromkeys(_FLAG_NAMES, False),
    **dict(zip(_list_section_columns(ENTRY_SECTION), ABSENT_SECTION.values(), strict=True)),
    **_build_summary_defaults("sections", "Entropy", "Size", "VirtualSize"),
    **_build_summary_defaults("resources", "Entropy", "Size"),
    **dict.fromkeys([f"{PROCESSED}resources_nb", *_RICH_NAMES, "api_import_nb", "dll_import_nb", EXPORT_COUNT], 0),
    "generic_fileSize": 0,
    "generic_fileEntropy": 0.0,
}


def list_field_names(section_count: int) -> list[str]:
    """Return the field columns of a new table with `section_count` numbered sections.

    The export count is omitted, as in the published table.
    """
    numbers = range(1, min(section_count, MAX_SECTIONS) + 1)
    sections = [name for number in numbers for name in _list_section_columns(f"pesection_{number}_")]
    return [name for name in _DEFAULTS if name != EXPORT_COUNT] + sections


def get_field_default(name: str) -> FieldValue | None:
    """Return the value, and thus the type, of `name` in a file that lacks the structure; None if it is no field."""
    if (match := _SECTION_COLUMN.fullmatch(name)) and int(match[1]) <= MAX_SECTIONS:
        return ABSENT_SECTION.get(match[2])
    return _DEFAULTS.get(name)


def extract_field_values(image: Image, *, count_exports: bool = True) -> dict[str, FieldValue]:
    """Return the field values of `image` by column name.

    Numbered sections that the file lacks are omitted; `get_field_default` gives their values. Without `count_exports`,
    the export table is not parsed and its count is 0.
    """
    values = (
        _DEFAULTS
        | dict(_extract_header_fields(image))
        | dict(_extract_all_section_fields(image))
        | dict(_extract_resource_fields(image))
    )
    # Upstream gives all zeros for a header that is too long for its columns.
    if (rich := read_rich_header(image)) and len(rich.entries) <= MAX_RICH_ENTRIES:
        values.update(zip(_RICH_NAMES, _extract_rich_fields(rich), strict=False))
    values["api_import_nb"] = len({entry.name.lower() for entry in image.imports if entry.name})
    values["dll_import_nb"] = len({library.name.lower() for library in image.libraries})
    values[EXPORT_COUNT] = len(image.exports) if count_exports else 0
    values["generic_fileSize"] = len(image.data)
    values["generic_fileEntropy"] = image.entropy
    return values


def _extract_header_fields(image: Image) -> Iterator[tuple[str, FieldValue]]:
    coff = image.pe.FILE_HEADER
    optional = [getattr(image.pe.OPTIONAL_HEADER, field, 0) for field in OPTIONAL_HEADER_FIELDS]  # PE32+: no BaseOfData
    yield from zip(_HEADER_NAMES, (*optional, coff.NumberOfSections, coff.SizeOfOptionalHeader), strict=True)
    yield from zip(_FLAG_NAMES, _unpack_flags(coff.Characteristics)[:16], strict=True)


def _unpack_flags(word: int) -> list[bool]:
    return [digit == "1" for digit in reversed(f"{word:032b}")]


def _extract_section_fields(prefix: str, section: Section) -> Iterator[tuple[str, FieldValue]]:
    header_values = [getattr(section.header, field) for field in SECTION_HEADER_FIELDS.values()]
    return zip(
        _list_section_columns(prefix),
        (section.name, *_unpack_flags(section.flags), *header_values, section.entropy),
        strict=True,
    )


def _extract_all_section_fields(image: Image) -> Iterator[tuple[str, FieldValue]]:
    for number, section in enumerate(image.sections[:MAX_SECTIONS], 1):
        yield from _extract_section_fields(f"pesection_{number}_", section)
    summarised = list(image.sections)
    if entry := image.entry_section:
        yield from _extract_section_fields(ENTRY_SECTION, entry)
        summarised.append(entry)  # upstream selects by name suffix, and so counts the entry section twice
    yield from _summarise_values("sections", "Entropy", [section.entropy for section in summarised])
    yield from _summarise_values("sections", "Size", [section.header.SizeOfRawData for section in summarised])
    yield from _summarise_values("sections", "VirtualSize", [section.virtual_size for section in summarised])


def _extract_resource_fields(image: Image) -> Iterator[tuple[str, FieldValue]]:
    spans = [(resource.offset, resource.size) for resource in image.resources]
    if sum(size for _, size in set(spans)) > MAX_OVERLAP * len(image.data):
        raise MalformedFileError(f"malformed: its resources cover the file more than {MAX_OVERLAP} times over")
    entropies = {
        (offset, size): compute_entropy(memoryview(image.data)[offset : offset + size]) for offset, size in set(spans)
    }
    # Upstream reads no bytes for a compressed resource, and so counts it with entropy 0 and its declared size.
    unstored_sizes = image.unstored_resource_sizes
    yield from _summarise_values(
        "resources", "Entropy", [*map(entropies.__getitem__, spans), *[0.0] * len(unstored_sizes)]
    )
    yield from _summarise_values("resources", "Size", [*(size for _, size in spans), *unstored_sizes])
    yield f"{PROCESSED}resources_nb", len(spans) + len(unstored_sizes)


def _summarise_values(subject: str, quantity: str, values: Sequence[float]) -> Iterator[tuple[str, FieldValue]]:
    if values:
        statistics = sum(values) / len(values), min(values), max(values)
        yield from zip(_list_summary_columns(subject, quantity), statistics, strict=True)


def _extract_rich_fields(rich: RichHeader) -> Iterator[int]:
    yield from (rich.offset, rich.computed_checksum, rich.stored_checksum)
    for entry in rich.entries:
        yield from (entry.uses, entry.build, entry.product)
