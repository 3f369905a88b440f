"""The index, name and meaning of every column of the EMBER vectors.

A name starts with `ember_` if its meaning is the same in all versions, and otherwise with `ember2_` or `ember3_`.
Version 1 is the first 2,351 columns of version 2.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dehusk.core.errors import InputError
from dehusk.core.feature import Family, Feature
from dehusk.features.ember import constants as tables
from dehusk.features.ember.hashing import BlockKind, HashBlock
from dehusk.features.ember.pefile_warnings import WARNINGS

WIDTHS = {1: 2351, 2: 2381, 3: 2568}
HIGH_ENTROPY_ROW = 14  # of the byte-entropy grid: 7 bits a byte and more
H, S, D, G = Family.HEADER, Family.SECTION, Family.DIRECTORY, Family.GENERIC


class EmberColumn(NamedTuple):
    name: str
    family: Family
    token: str  # the canonical field that rules match
    title: str
    number: int | None = None  # of a bucket, cell or byte value
    block: HashBlock | None = None

    @property
    def feature(self) -> Feature:
        detail = "" if self.number is None else str(self.number)
        return Feature(self.name, self.family, token=self.token, detail=detail, title=self.title)


def get_version_by_width(column_count: int) -> int | None:
    """Return the EMBER version that has `column_count` columns, or None."""
    return next((version for version, width in WIDTHS.items() if width == column_count), None)


def list_column_names(version: int) -> list[str]:
    return [column.name for column in get_columns(version)]


def get_ember_column(name: str) -> EmberColumn | None:
    """Return the definition of the column `name` in any version, or None."""
    return _index_columns_by_name().get(name) if name.startswith("ember") else None


@cache
def get_columns(version: int) -> tuple[EmberColumn, ...]:
    """Return the columns of `version` in vector order. Raises InputError unless it is 1, 2 or 3."""
    if version not in WIDTHS:
        raise InputError(f"There is no EMBER version {version!r}; there are 1, 2 and 3.")
    columns: list[EmberColumn] = []
    for part in _define_v3_columns() if version == 3 else _define_v2_columns():
        if isinstance(part, EmberColumn):
            columns.append(part)
        else:
            columns += _define_bucket_columns(part._replace(start=len(columns)), max(version, 2))
    return tuple(columns[: WIDTHS[version]])


@cache
def get_column_indices(version: int) -> dict[str, int]:
    """Return the index of each column of `version`, by name without the `ember_` or `emberN_` prefix."""
    return {column.name.partition("_")[2]: index for index, column in enumerate(get_columns(version))}


@cache
def get_hash_blocks(version: int) -> dict[BlockKind, HashBlock]:
    return {column.block.kind: column.block for column in get_columns(version) if column.block}


@cache
def _index_columns_by_name() -> dict[str, EmberColumn]:
    return {column.name: column for version in (2, 3) for column in get_columns(version)}


_BUCKETS = {
    BlockKind.MACHINE: (H, "machine_hashed", "machine type"),
    BlockKind.FILE_FLAGS: (H, "file_flag", "file header flags"),
    BlockKind.SUBSYSTEM: (H, "subsystem", "subsystem"),
    BlockKind.DLL_FLAGS: (H, "dll_flag", "DLL characteristics"),
    BlockKind.MAGIC: (H, "magic", "PE format (magic)"),
    BlockKind.SECTION_SIZE: (S, "hashed_section_size", "raw size of sections, by name"),
    BlockKind.SECTION_VIRTUAL_SIZE: (S, "hashed_section_size", "virtual size of sections, by name"),
    BlockKind.SECTION_ENTROPY: (S, "hashed_section_entropy", "entropy of sections, by name"),
    BlockKind.SECTION_FLAGS: (S, "hashed_section_flags", "section names with their flags"),
    BlockKind.ENTRY_NAME: (S, "entry_section_name", "entry section name"),
    BlockKind.ENTRY_FLAGS: (S, "hashed_section_flags", "entry section flags"),
    BlockKind.LIBRARIES: (G, "import_list", "imported DLLs"),
    BlockKind.FUNCTIONS: (G, "import_list", "imported functions"),
    BlockKind.EXPORTS: (G, "export_list", "exported names"),
    BlockKind.RICH: (Family.RICH, "rich_header", "Rich header tools"),
}
_HEADER = {
    "timestamp": ("timestamp", "link timestamp"),
    "number_of_sections": ("section_count", "number of sections, as the header states it"),
    "number_of_symbols": ("symbol_count", "number of COFF symbols"),
    "sizeof_optional_header": ("optional_header_size", "size of the optional header"),
    "pointer_to_symbol_table": ("symbol_pointer", "COFF symbol table offset"),
    **{
        field: ("linker_version" if "linker" in field else "version_field", field.replace("_", " "))
        for field in tables.VERSION_FIELDS
    },
    "sizeof_code": ("code_size", "size of code"),
    "sizeof_headers": ("headers_size", "size of the headers"),
    "sizeof_image": ("image_size", "size of the image"),
    "sizeof_initialized_data": ("data_size", "size of initialised data"),
    "sizeof_uninitialized_data": ("uninitialised_size", "size of uninitialised data"),
    **{
        f"sizeof_{memory}_{kind}": ("memory_reserve", f"{memory} {kind} size")
        for memory in ("stack", "heap")
        for kind in ("reserve", "commit")
    },
    "address_of_entrypoint": ("entry_point", "entry point address"),
    "base_of_code": ("code_base", "base of code"),
    "image_base": ("image_base", "image base"),
    "section_alignment": ("alignment", "section alignment"),
    "checksum": ("checksum", "header checksum"),
    "number_of_rvas_and_sizes": ("directory_count", "number of data directories"),
}
COFF_FIELDS, OPTIONAL_FIELDS = tuple(_HEADER)[:5], tuple(_HEADER)[5:]
V2_OPTIONAL_FIELDS = (*tables.VERSION_FIELDS, "sizeof_code", "sizeof_headers", "sizeof_heap_commit")
V2_GENERAL_FIELDS = {
    "vsize": (H, "image_size", "size of the image"),
    "has_debug": (D, "debug_directory", "has a debug directory"),
    "exports": (G, "export_count", "number of exports"),
    "imports": (G, "import_count", "number of imports"),
    "has_relocations": (D, "has_directory", "has relocations"),
    "has_resources": (Family.RESOURCE, "resource_count", "has resources"),
    "has_signature": (D, "signature", "has an Authenticode signature"),
    "has_tls": (D, "has_directory", "has thread-local storage"),
    "symbols": (H, "symbol_count", "number of COFF symbols"),
}
V2_STRING_COUNTS = {
    "paths": ("path_count", 'occurrences of "c:\\"'),
    "urls": ("url_count", 'occurrences of "http://" or "https://"'),
    "registry": ("registry_count", 'occurrences of "HKEY_"'),
    "MZ": ("mz_count", 'occurrences of "MZ", most of them by chance'),
}
SIGNATURE_FIELDS = {
    "num_certs": "number of Authenticode signatures (not of certificates)",
    "self_signed": "signature holds a self-signed certificate",
    "empty_program_name": "signature names no program",
    "no_countersigner": "signature has no countersigner",
    "parse_error": "signature cannot be parsed",
    "chain_max_depth": "most certificates in one signature (not a chain's depth)",
    "latest_signing_time": "latest signing time",
    "signing_time_diff": "signing time less link timestamp",
}
_DIRECTORIES = {
    "IMPORT": ("import_directory", "import table"),
    "SECURITY": ("certificate_directory", "certificate table"),
    "BASERELOC": ("other_directory", "relocation table"),
    "DEBUG": ("debug_directory", "debug directory"),
    "TLS": ("other_directory", "thread-local storage directory"),
    "IAT": ("import_directory", "import address table"),
    "COM_DESCRIPTOR": ("clr_directory", ".NET header"),
}
_PATTERN_FIELDS = {
    "dos_message": "dos_message_count",
    **dict.fromkeys(("url", "http_url", "https_url"), "url_count"),
}
_NEVER_SET = " (always 0, by a bug in EMBER)"


def _define_block(kind: BlockKind, width: int, signed: bool = True) -> HashBlock:
    return HashBlock(kind, 0, width, signed)


def _define_v2_columns() -> Iterator[EmberColumn | HashBlock]:
    yield from _define_byte_and_string_columns()
    yield from (EmberColumn(f"ember2_strings_{key}", G, *definition) for key, definition in V2_STRING_COUNTS.items())
    yield EmberColumn("ember_general_size", G, "file_size", "file size")
    yield from (EmberColumn(f"ember2_general_{key}", *definition) for key, definition in V2_GENERAL_FIELDS.items())
    yield from _define_header_columns("timestamp")
    for kind in (BlockKind.MACHINE, BlockKind.FILE_FLAGS, BlockKind.SUBSYSTEM, BlockKind.DLL_FLAGS, BlockKind.MAGIC):
        yield _define_block(kind, 10)
    yield from _define_header_columns(*V2_OPTIONAL_FIELDS)
    yield from _define_section_count_columns()
    yield from (_define_block(kind, 50) for kind in (BlockKind.SECTION_SIZE, BlockKind.SECTION_ENTROPY))
    yield from (
        _define_block(kind, 50)
        for kind in (BlockKind.SECTION_VIRTUAL_SIZE, BlockKind.ENTRY_NAME, BlockKind.ENTRY_FLAGS)
    )
    yield from (
        _define_block(BlockKind.LIBRARIES, 256),
        _define_block(BlockKind.FUNCTIONS, 1024),
        _define_block(BlockKind.EXPORTS, 128),
    )
    yield from _define_directory_columns(tables.DIRECTORIES[:-1])


def _define_v3_columns() -> Iterator[EmberColumn | HashBlock]:
    yield EmberColumn("ember_general_size", G, "file_size", "file size")
    yield EmberColumn("ember3_general_entropy", G, "file_entropy", "file entropy")
    yield EmberColumn("ember3_general_is_pe", H, "magic", "can be parsed as a PE file")
    yield from (
        EmberColumn(f"ember3_general_start_byte_{offset}", H, "magic", f"byte {offset} of the file")
        for offset in range(4)
    )
    yield from _define_byte_and_string_columns()
    for name, counted in tables.PATTERNS.values():
        token = _PATTERN_FIELDS.get(name, f"keyword_{name}")
        yield EmberColumn(f"ember3_strings_with_{name}", G, token, f"strings that {counted}")

    yield from _define_header_columns(*COFF_FIELDS)
    yield EmberColumn("ember3_header_machine", H, "machine", "machine type (1 is x86, 32 x64, 34 ARM64)")
    yield EmberColumn("ember3_header_subsystem", H, "subsystem", "subsystem (1 is native, 2 windowed, 3 console)")
    yield from _define_header_columns(*OPTIONAL_FIELDS)
    for flag in tables.FILE_FLAGS:
        yield EmberColumn(f"ember3_header_file_flag_{flag.lower()}", H, "file_flag", f"file header flag {flag}")
    for flag in tables.DLL_FLAGS:
        yield EmberColumn(f"ember3_header_dll_flag_{flag.lower()}", H, "dll_flag", f"DLL characteristics flag {flag}")
    yield from (EmberColumn(f"ember3_dos_{key}", H, "dos_field", f"DOS header {key}") for key in tables.DOS_FIELDS)

    yield from _define_section_count_columns()
    for key, token, measure, scope in (
        ("entropy", "max_section_entropy", "entropy", "a section or the overlay"),
        ("size_ratio", "section_size_ratio", "share of the file", "a section or the overlay"),
        ("vsize_ratio", "section_size_ratio", "ratio of raw to virtual size", "a section"),
    ):
        yield EmberColumn(f"ember3_section_max_{key}", S, token, f"highest {measure} of {scope}")
        yield EmberColumn(f"ember3_section_min_{key}", S, "never_set", f"lowest {measure} of a section{_NEVER_SET}")
    yield from (_define_block(kind, 50) for kind in (BlockKind.SECTION_SIZE, BlockKind.SECTION_VIRTUAL_SIZE))
    yield from (
        _define_block(BlockKind.SECTION_ENTROPY, 50),
        _define_block(BlockKind.SECTION_FLAGS, 50),
        _define_block(BlockKind.ENTRY_NAME, 10),
    )
    for key, token, measure in (
        ("size", "overlay_size", "size"),
        ("size_ratio", "overlay_size", "share of the file"),
        ("entropy", "overlay_entropy", "entropy"),
    ):
        yield EmberColumn(f"ember3_overlay_{key}", G, token, f"overlay {measure} (the signature counts as overlay)")

    yield EmberColumn("ember3_import_function_count", G, "import_count", "number of imports")
    yield EmberColumn("ember3_import_library_count", G, "dll_count", "number of imported DLLs")
    yield from (
        _define_block(BlockKind.LIBRARIES, 256, signed=False),
        _define_block(BlockKind.FUNCTIONS, 1024, signed=False),
    )
    yield EmberColumn("ember3_export_any", G, "export_count", "has exports (128 is yes, 0 is no)")
    yield _define_block(BlockKind.EXPORTS, 128)
    yield from _define_directory_columns(tables.DIRECTORIES)
    yield EmberColumn("ember3_has_relocations", D, "has_directory", "has relocations")
    yield EmberColumn("ember3_has_dynamic_relocations", D, "has_directory", "has dynamic relocations")
    yield EmberColumn("ember3_rich_entry_count", Family.RICH, "rich_header", "number of Rich header entries")
    yield _define_block(BlockKind.RICH, 32)
    for key, title in SIGNATURE_FIELDS.items():
        yield EmberColumn(f"ember3_signature_{key}", D, "signature", title)
    for name, _ in WARNINGS:
        yield EmberColumn(f"ember3_warning_{name}", G, f"warning_{name}", f"parser warning: {name.replace('_', ' ')}")
    yield EmberColumn("ember3_warning_count", G, "warning_count", "number of kinds of parser warning")


def _define_byte_and_string_columns() -> Iterator[EmberColumn]:
    for byte in range(256):
        title = f"frequency of byte 0x{byte:02X}"
        yield EmberColumn(f"ember_histogram_{byte}", Family.HISTOGRAM, "byte_frequency", title, byte)
    for cell in range(256):
        row, nibble = divmod(cell, 16)
        token = "high_byte_entropy" if row >= HIGH_ENTROPY_ROW else "byte_entropy"
        title = (
            f"share of bytes 0x{nibble:X}0-0x{nibble:X}F in windows of entropy {row / 2:.1f}-{row / 2 + 0.5:.1f} of 8"
        )
        yield EmberColumn(f"ember_byteentropy_{cell}", Family.HISTOGRAM, token, title, cell)
    yield EmberColumn("ember_strings_count", G, "string_statistic", "number of strings")
    yield EmberColumn("ember_strings_mean_length", G, "string_statistic", "mean length of strings")
    yield EmberColumn("ember_strings_characters", G, "string_statistic", "number of characters in strings")
    for byte in range(0x20, 0x80):
        title = "frequency of " + {0x20: "spaces", 0x7F: "DEL"}.get(byte, f'"{chr(byte)}"') + " in strings"
        yield EmberColumn(f"ember_strings_character_0x{byte:02x}", Family.HISTOGRAM, "character_frequency", title, byte)
    yield EmberColumn("ember_strings_entropy", G, "string_statistic", "entropy of the characters in strings")


def _define_header_columns(*fields: str) -> Iterator[EmberColumn]:
    return (EmberColumn(f"ember_header_{field}", H, *_HEADER[field]) for field in fields)


def _define_section_count_columns() -> Iterator[EmberColumn]:
    for key, token, kind in (
        ("count", "section_count", "sections"),
        ("empty_count", "odd_section_count", "sections with no raw data"),
        ("unnamed_count", "odd_section_names", "sections with no name"),
        ("executable_count", "flagged_section_count", "readable and executable sections"),
        ("writable_count", "flagged_section_count", "writable sections"),
    ):
        yield EmberColumn(f"ember_section_{key}", S, token, f"number of {kind}")


def _define_directory_columns(names: tuple[str, ...]) -> Iterator[EmberColumn]:
    for name in names:
        token, title = _DIRECTORIES.get(name, ("other_directory", f"{name.lower().replace('_', ' ')} directory"))
        for part in ("size", "address"):
            column = EmberColumn(f"ember_directory_{name.lower()}_{part}", D, token, f"{title} {part}")
            if name == "RESERVED":
                column = column._replace(token="never_set", title=column.title + _NEVER_SET)
            yield column


def _define_bucket_columns(block: HashBlock, version: int) -> Iterator[EmberColumn]:
    family, token, title = _BUCKETS[block.kind]
    for bucket in range(block.width):
        name = f"ember{version}_{block.kind}_bucket_{bucket}"
        yield EmberColumn(name, family, token, f"{title}, hash bucket {bucket} of {block.width}", bucket, block)
