"""Print LIEF 0.9.0's EMBER version 2 groups for each path on stdin, as JSON lines. Runs under Python 2.7."""

import json
import sys

import lief

VERSIONS = [
    end + "_" + part + "_version"
    for part in ("image", "linker", "operating_system", "subsystem")
    for end in ("major", "minor")
]


def get_enum_name(member):
    return str(member).split(".")[-1]


def list_enum_names(members):
    return [get_enum_name(member) for member in members]


def find_entry_section_name(binary):
    try:
        return binary.section_from_offset(binary.entrypoint).name
    except lief.not_found:
        return next(
            (entry.name for entry in binary.sections if "MEM_EXECUTE" in list_enum_names(entry.characteristics_lists)),
            "",
        )


def extract_groups(binary):
    coff, optional, imports = binary.header, binary.optional_header, {}
    for library in binary.imports:
        imports.setdefault(library.name, []).extend(
            "ordinal" + str(entry.ordinal) if entry.is_ordinal else entry.name for entry in library.entries
        )
    general = {
        "has_" + key: int(getattr(binary, "has_" + key))
        for key in ("debug", "relocations", "resources", "signature", "tls")
    }
    general.update(vsize=binary.virtual_size, symbols=len(binary.symbols))
    general.update(exports=len(binary.exported_functions), imports=len(binary.imported_functions))
    numbers = {key: getattr(optional, key) for key in VERSIONS}
    numbers.update({"sizeof_" + key: getattr(optional, "sizeof_" + key) for key in ("code", "headers", "heap_commit")})
    return {
        "general": general,
        "header": {
            "coff": {
                "timestamp": coff.time_date_stamps,
                "machine": get_enum_name(coff.machine),
                "characteristics": list_enum_names(coff.characteristics_list),
            },
            "optional": dict(
                numbers,
                subsystem=get_enum_name(optional.subsystem),
                magic=get_enum_name(optional.magic),
                dll_characteristics=list_enum_names(optional.dll_characteristics_lists),
            ),
        },
        "section": {
            "entry": find_entry_section_name(binary),
            "sections": [
                {
                    "name": entry.name,
                    "size": entry.size,
                    "entropy": entry.entropy,
                    "vsize": entry.virtual_size,
                    "props": list_enum_names(entry.characteristics_lists),
                }
                for entry in binary.sections
            ],
        },
        "imports": imports,
        "exports": list(binary.exported_functions),
        "datadirectories": [
            {"name": get_enum_name(entry.type), "size": entry.size, "virtual_address": entry.rva}
            for entry in binary.data_directories
        ],
    }


for line in sys.stdin:
    try:
        print(json.dumps(extract_groups(lief.PE.parse(line.rstrip("\n")))))
    except (lief.exception, RuntimeError, UnicodeError):
        print("null")
