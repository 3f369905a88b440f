"""The groups of a version 2 record that describe the PE structure, computed as LIEF 0.9.0 computes them."""

from typing import Any

import pefile

from dehusk.features.ember.extraction.headers import extract_v2_header, list_flag_names
from dehusk.kernels.entropy import compute_entropy
from dehusk.pe.image import CERTIFICATE_TABLE, EXECUTABLE, RESOURCE_TABLE, Image

RELOCATION_TABLE, DEBUG_TABLE, TLS_TABLE = 5, 6, 9
SYMBOL_BYTES, BLOCK_HEADER_BYTES = 18, 8
_DIRECTORIES = (
    "EXPORT_TABLE IMPORT_TABLE RESOURCE_TABLE EXCEPTION_TABLE CERTIFICATE_TABLE BASE_RELOCATION_TABLE DEBUG "
    "ARCHITECTURE GLOBAL_PTR TLS_TABLE LOAD_CONFIG_TABLE BOUND_IMPORT IAT DELAY_IMPORT_DESCRIPTOR CLR_RUNTIME_HEADER"
)
_UNKNOWN_TO_LIEF = (
    "TYPE_REG TYPE_DSECT TYPE_NOLOAD TYPE_GROUP TYPE_COPY LNK_OVER MEM_PROTECTED NO_DEFER_SPEC_EXC MEM_FARDATA "
    "MEM_SYSHEAP MEM_PURGEABLE ALIGN_MASK"
)
_SECTION_FLAGS = {
    short: bits
    for name, bits in pefile.section_characteristics
    if (short := name.removeprefix("IMAGE_SCN_")) not in _UNKNOWN_TO_LIEF.split()
}


def extract_structure_groups(image: Image) -> dict[str, Any]:
    pe = image.pe
    headers = sorted(pe.sections, key=lambda header: header.get_file_offset())
    imports: dict[str, list[str]] = {}
    named_count = 0
    for library in image.libraries:
        visible_imports = library.imports if library.has_lookup_table else library.imports[:1]  # LIEF stops there
        named_count += sum(symbol.name is not None for symbol in visible_imports)
        imports.setdefault(library.name, []).extend(
            (symbol.name or "") if symbol.ordinal is None else f"ordinal{symbol.ordinal}" for symbol in visible_imports
        )
    exports = [symbol.name for symbol in sorted(image.exports, key=lambda symbol: symbol.ordinal)]
    return {
        "general": {
            "size": len(image.data),
            "vsize": _compute_virtual_size(pe),
            "has_debug": int(image.get_directory(DEBUG_TABLE) is not None),
            "exports": len(exports),
            "imports": named_count,
            "has_relocations": int(_has_relocations(image)),
            "has_resources": int(image.get_directory(RESOURCE_TABLE) is not None),
            "has_signature": int(image.get_directory(CERTIFICATE_TABLE) is not None),
            "has_tls": int(image.get_directory(TLS_TABLE) is not None),
            "symbols": _count_symbols(image),
        },
        "header": extract_v2_header(pe),
        "section": {
            "entry": _find_entry_section_name(image, headers),
            "sections": [_extract_section(image, header) for header in headers],
        },
        "imports": imports,
        "exports": exports,
        "datadirectories": [
            {"name": name, "size": entry.Size, "virtual_address": entry.VirtualAddress}
            for name, entry in zip(_DIRECTORIES.split(), pe.OPTIONAL_HEADER.DATA_DIRECTORY, strict=False)
        ],
    }


def _has_relocations(image: Image) -> bool:
    """LIEF reads one block header past the table, and reports no relocations if the file ends before it."""
    table = image.get_directory(RELOCATION_TABLE)
    return table is not None and table.offset + table.size + BLOCK_HEADER_BYTES <= len(image.data)


def _compute_virtual_size(pe: pefile.PE) -> int:
    ends = [header.VirtualAddress + header.Misc_VirtualSize for header in pe.sections]
    end = max(ends, default=pe.OPTIONAL_HEADER.SizeOfHeaders)
    return end + -end % max(1, pe.OPTIONAL_HEADER.SectionAlignment)


def _count_symbols(image: Image) -> int:
    """Return the number of COFF symbols, excluding auxiliary records."""
    start, count = image.pe.FILE_HEADER.PointerToSymbolTable, 0
    end = min(len(image.data), start + SYMBOL_BYTES * image.pe.FILE_HEADER.NumberOfSymbols)
    while 0 < start <= end - SYMBOL_BYTES:
        start, count = start + SYMBOL_BYTES * (1 + image.data[start + SYMBOL_BYTES - 1]), count + 1
    return count


def _find_entry_section_name(image: Image, headers: list[pefile.SectionStructure]) -> str:
    """The reference treats the entry address as a file offset, so it usually falls back to the first code section."""
    address = image.image_base + image.entry_rva
    candidates = [header for header in headers if 0 <= address - header.PointerToRawData < header.SizeOfRawData]
    candidates += [header for header in headers if header.Characteristics & EXECUTABLE]
    return _decode_section_name(candidates[0]) if candidates else ""


def _extract_section(image: Image, header: pefile.SectionStructure) -> dict[str, Any]:
    start, loaded_size = (
        header.PointerToRawData,
        min(header.SizeOfRawData, header.Misc_VirtualSize or header.SizeOfRawData),
    )
    return {
        "name": _decode_section_name(header),
        "size": header.SizeOfRawData,
        "entropy": compute_entropy(memoryview(image.data)[start : start + loaded_size]),
        "vsize": header.Misc_VirtualSize,
        "props": list_flag_names(header.Characteristics, _SECTION_FLAGS),
    }


def _decode_section_name(header: pefile.SectionStructure) -> str:
    return header.Name.partition(b"\0")[0].decode(errors="backslashreplace")
