"""The groups of a version 3 record that describe the PE structure, as pefile parses it."""

from typing import Any

import pefile

from dehusk.features.ember.extraction.headers import extract_v3_header, list_flag_names
from dehusk.features.ember.extraction.signatures import extract_signature_group
from dehusk.features.ember.parser.full_parse import FullParse
from dehusk.features.ember.pefile_warnings import list_warning_keys
from dehusk.kernels.entropy import compute_entropy
from dehusk.pe.image import EXECUTABLE

_SECTION_FLAGS = {name.removeprefix("IMAGE_SCN_"): bits for name, bits in pefile.section_characteristics}


def extract_structure_groups(parse: FullParse) -> dict[str, Any]:
    pe = parse.pe
    return {
        "header": extract_v3_header(pe),
        "section": _extract_section_group(pe),
        "imports": {
            dll: [resolve_ordinal_name(dll, symbol) if type(symbol) is int else symbol for symbol in functions]
            for dll, functions in parse.libraries
        },
        "exports": [symbol if isinstance(symbol, str) else f"ordinal{symbol}" for symbol in parse.exports],
        "datadirectories": [
            {"has_relocs": int(parse.has_relocations), "has_dynamic_relocs": int(pe.has_dynamic_relocs())},
            *map(_extract_directory, pe.OPTIONAL_HEADER.DATA_DIRECTORY),
        ],
        "richheader": parse.rich_values,
        "authenticode": extract_signature_group(pe),
        "pefilewarnings": list_warning_keys(parse.warnings),
    }


def create_empty_groups() -> dict[str, Any]:
    """Return the groups that the reference writes for a file that pefile rejects."""
    return {
        "header": {},
        "section": {},
        "imports": {},
        "exports": [],
        "datadirectories": [],
        "richheader": [],
        "authenticode": {},
        "pefilewarnings": [],
    }


def _extract_section_group(pe: pefile.PE) -> dict[str, Any]:
    data = memoryview(pe.__data__)
    sections = [_extract_section(header, data) for header in pe.sections]
    named = [(section["name"], header) for section, header in zip(sections, pe.sections, strict=True)]
    entry_names = [name for name, header in named if header.contains_rva(pe.OPTIONAL_HEADER.AddressOfEntryPoint)]
    candidates = entry_names[-1:] + [name for name, header in named if header.Characteristics & EXECUTABLE]
    start = pe.get_overlay_data_start_offset()
    overlay = b"" if start is None else memoryview(data)[start:]
    return {
        "entry": next(filter(None, candidates), ""),
        "sections": sections,
        "overlay": {"size": len(overlay), "size_ratio": len(overlay) / len(data), "entropy": compute_entropy(overlay)},
    }


def _extract_section(header: pefile.SectionStructure, data: memoryview) -> dict[str, Any]:
    start, size = header.get_PointerToRawData_adj(), header.SizeOfRawData
    return {
        "name": header.Name.strip(b"\0").decode(errors="ignore").lower(),
        "size": size,
        "entropy": compute_entropy(data[start : start + size]),
        "vsize": header.Misc_VirtualSize,
        "size_ratio": size / len(data),
        "vsize_ratio": size / max(header.Misc_VirtualSize, 1),
        "props": list_flag_names(header.Characteristics, _SECTION_FLAGS),
    }


def resolve_ordinal_name(dll: str, ordinal: int) -> str:
    """Return the name that pefile knows for `ordinal` of `dll`, or else "DLL:ordinalN"."""
    resolved = pefile.ordlookup.ordLookup(dll.encode(), ordinal)
    return resolved.decode() if resolved else f"{dll}:ordinal{ordinal}"


def _extract_directory(entry: pefile.Structure) -> dict[str, Any]:
    name = entry.name.removeprefix("IMAGE_DIRECTORY_ENTRY_")
    return {"name": name, "size": entry.Size, "virtual_address": entry.VirtualAddress}
