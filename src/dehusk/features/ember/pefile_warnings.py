"""The 87 kinds of pefile warning that have a column in EMBER version 3, in column order.

A kind is identified by a prefix or suffix of pefile's message. Records hold that text, with "..." for the rest.
"""

from collections.abc import Iterable
from typing import NamedTuple

_ELLIPSIS = "..."
_IMPORT_DIRECTORY, _IMPORT_TABLE = "Error parsing the import directory", "Error parsing the import table."
_RESOURCES = "Error parsing the resources directory"
_RESOURCE_NAME = f"{_RESOURCES}, attempting to read entry name."
_VERSION = "Error parsing the version information,"
_VERSION_READ = f"{_VERSION} attempting to read"
_RELOCATIONS = "Invalid relocation information."

_PREFIXES = {
    "entry_point_outside_sections": "AddressOfEntryPoint lies outside the sections' boundaries",
    "bad_relocation_address": "Bad RVA in relocation data",
    "one_byte_value_dominates": "Byte 0x",
    "corrupt_header": "Corrupt header",
    "damaged_import_table": "Damaged Import Table information",
    "load_config_of_unknown_format": "Don't know how to parse LOAD_CONFIG information for non-PE32",
    "too_many_imported_symbols": "Error, too many imported symbols",
    "bad_resource_data_entry": "Error parsing a resource directory data entry",
    "bad_export_directory": "Error parsing export directory at RVA",
    "bad_string_resource": "Error parsing resource of type RT_STRING at",
    "bad_file_info_block": "Error parsing StringFileInfo/VarFileInfo struct",
    "bad_delay_imports": "Error parsing the Delay import directory",
    "unreadable_delay_imports": "Error parsing the Delay import directory at RVA",
    "unreadable_import_directory": f"{_IMPORT_DIRECTORY} at RVA",
    "bad_import_descriptor": f"{_IMPORT_DIRECTORY}. Invalid Import data at RVA",
    "import_entries_out_of_bounds": f"{_IMPORT_TABLE} Entries go beyond bounds",
    "import_name_overlaps_thunks": f"{_IMPORT_TABLE} AddressOfData overlaps with THUNK_DATA for THUNK at RVA",
    "bad_import_thunk": f"{_IMPORT_TABLE} Invalid data at RVA",
    "resources_nested_too_deeply": f"{_RESOURCES}. Excessively nested table depth",
    "resource_directory_too_large": f"{_RESOURCES}. The directory contains",
    "too_many_resources": f"{_RESOURCES}. The file contains at least",
    "bad_resource_entry": f"{_RESOURCES}. Entry",
    "resource_names_overlap": f"{_RESOURCE_NAME} Entry names overlap",
    "unreadable_resource_name": f"{_RESOURCE_NAME} Can't read unicode string at offset",
    "unreadable_version_data": f"{_VERSION_READ} OffsetToData with RVA",
    "unreadable_version_title": f"{_VERSION_READ} VS_VERSION_INFO string",
    "unreadable_version_variable": f"{_VERSION_READ} VarFileInfo Var string",
    "unreadable_version_block_name": f"{_VERSION_READ} StringFileInfo string",
    "unreadable_version_table_name": f"{_VERSION_READ} StringTable string",
    "unreadable_version_key": f"{_VERSION_READ} StringTable Key string",
    "unreadable_version_value": f"{_VERSION} to read StringTable Value string",
    "excessive_imports": "Excessive number of imports",
    "repeated_exports": "Export directory contains more than 10 repeated entries",
    "unreadable_chained_unwind_entry": "Failed parsing FunctionEntry of UNWIND_INFO at",
    "unreadable_pascal_string": "Failed rendering pascal string, attempting to read from RVA 0x",
    "unreadable_unicode_string": "Failed rendering unicode string, attempting to read from RVA 0x",
    "directory_not_processed": "Failed to process directory",
    "dangling_chained_unwind_entry": "FunctionEntry of UNWIND_INFO at",
    "odd_section_alignment": "If SectionAlignment",
    "odd_file_alignment": "If FileAlignment > 0x200 it should be a power of 2. Value",
    "imports_typical_of_packers": "Imported symbols contain entries typical of packed executables",
    "bad_bdd_relocation": "Invalid bdd dynamic relocation",
    "bad_bdd_information": "Invalid bdd info",
    "bad_debug_directory": "Invalid debug information",
    "bad_function_override_header": "Invalid function override header",
    "bad_function_override": "Invalid function override info",
    "bad_dynamic_relocation_table": "Invalid IMAGE_DYNAMIC_RELOCATION_TABLE information",
    "bad_load_config": "Invalid LOAD_CONFIG information",
    "unreadable_relocations": f"{_RELOCATIONS} Can't read",
    "relocation_block_too_large": f"{_RELOCATIONS} SizeOfBlock too large",
    "relocation_outside_image": f"{_RELOCATIONS} VirtualAddress outside",
    "unreadable_resource_directory": "Invalid resources directory. Can't read",
    "bad_resource_directory": "Invalid resources directory. Can't parse directory data at RVA",
    "unreadable_tls": "Invalid TLS information. Can't read",
    "bad_optional_header_magic": "Invalid type 0x",
    "bad_version_block": "Invalid VS_VERSION_INFO block",
    "unsupported_dynamic_relocations": "No parsing available for IMAGE_DYNAMIC_RELOCATION_TABLE",
    "relocations_overlap": "Overlapping offsets in relocation data",
    "entry_point_outside_file": "Possibly corrupt file. AddressOfEntryPoint lies outside the file",
    "no_relocations_to_apply": (
        "Relocating image but PE does not have (or pefile cannot parse) a DIRECTORY_ENTRY_BASERELOC"
    ),
    "resource_larger_than_file": "Resource size",
    "malformed_rich_header": "Rich Header is malformed",
    "foreign_rich_header": "Rich Header is not in Microsoft format, possibly malformed",
    "bad_export_function_table": "RVA AddressOfFunctions in the export directory points to an invalid",
    "bad_export_name_table": "RVA AddressOfNames in the export directory points to an invalid",
    "bad_bound_import_address": "RVA of IMAGE_BOUND_IMPORT_DESCRIPTOR points",
    "entry_point_in_headers": "SizeOfHeaders is smaller than AddressOfEntryPoint",
    "writable_and_executable_section": "Suspicious flags set for section",
    "odd_directory_count": "Suspicious NumberOfRvaAndSizes in the Optional Header",
    "odd_section_value": "Suspicious value found parsing section",
    "bad_bound_imports": "The Bound Imports directory exists but can't be parsed",
    "too_many_section_faults": "Too many warnings parsing section. Aborting",
    "too_many_delay_import_faults": "Too many errors parsing the Delay import directory",
    "too_many_import_faults": "Too many errors parsing the import directory",
    "too_many_sections": "Too many sections",
    "unknown_unwind_code": "Unknown UNWIND_CODE at",
    "unsupported_unwind_version": "Unsupported version of UNWIND_INFO",
}
_SUFFIXES = {
    "section_header_of_zeros": "Contents are null-bytes.",
    "section_header_not_in_file": "No data in the file (is this corkami's virtsectblXP?).",
    "section_starts_beyond_file": "PointerToRawData points beyond the end of the file.",
    "misaligned_section": (
        "PointerToRawData should normally be a multiple of FileAlignment, this might imply the file is trying to "
        "confuse tools which parse this incorrectly."
    ),
    "section_larger_than_file": "SizeOfRawData is larger than file.",
    "huge_virtual_size": "VirtualSize is extremely large > 256MiB",
    "huge_virtual_address": "VirtualAddress is beyond 0x10000000",
    "too_many_exported_symbols": "symbol entries. Assuming corrupt.",
    "too_many_exported_ordinals": "ordinal entries. Assuming corrupt.",
    "assumed_corrupt": "Assuming corrupt.",
}


class WarningKind(NamedTuple):
    name: str
    key: str  # as written in a record


WARNINGS = (
    *(WarningKind(name, prefix + _ELLIPSIS) for name, prefix in _PREFIXES.items()),
    *(WarningKind(name, _ELLIPSIS + suffix) for name, suffix in _SUFFIXES.items()),
)


def get_warning_key(message: str) -> str | None:
    """Return the record key of `message`, or None.

    A suffix takes precedence over a prefix. If several match, the reference picks arbitrarily; this picks the longest.
    """
    if suffix := max(filter(message.endswith, _SUFFIXES.values()), key=len, default=None):
        return _ELLIPSIS + suffix
    prefix = max(filter(message.startswith, _PREFIXES.values()), key=len, default=None)
    return prefix and prefix + _ELLIPSIS


def list_warning_keys(messages: Iterable[str]) -> list[str]:
    """Return a record's `pefilewarnings` for pefile's `messages`, omitting those of no known kind."""
    return sorted(set(filter(None, map(get_warning_key, set(messages)))))
