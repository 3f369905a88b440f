"""Naive vectorisation of EMBER records: one at a time, with scikit-learn's FeatureHasher."""

import numpy as np
from sklearn.feature_extraction import FeatureHasher

from dehusk.features.ember import columns
from dehusk.features.ember import constants as tables
from dehusk.features.ember.pefile_warnings import WARNINGS


def hash_tokens(tokens, width, kind="string", signed=True):
    return FeatureHasher(width, input_type=kind, alternate_sign=signed).transform([tokens]).toarray()[0]


def normalise_counts(counts):
    counts = np.array(counts, np.float32)
    return counts / counts.sum()


def select_values(group, keys):
    return [group[key] for key in keys]


def vectorise_bytes_and_strings(record):
    strings = record["strings"]
    return [
        normalise_counts(record["histogram"]),
        normalise_counts(record["byteentropy"]),
        select_values(strings, ("numstrings", "avlength", "printables")),
        np.array(strings["printabledist"]) / (strings["printables"] or 1),
        strings["entropy"],
    ]


def count_sections(sections):
    return [
        len(sections),
        sum(section["size"] == 0 for section in sections),
        sum(section["name"] == "" for section in sections),
        sum("MEM_READ" in section["props"] and "MEM_EXECUTE" in section["props"] for section in sections),
        sum("MEM_WRITE" in section["props"] for section in sections),
    ]


def hash_section_values(sections, *keys):
    return [hash_tokens([(section["name"], section[key]) for section in sections], 50, "pair") for key in keys]


def list_imports(record):
    functions = [f"{dll.lower()}:{name}" for dll, names in record["imports"].items() for name in names]
    return list({dll.lower() for dll in record["imports"]}), functions


def vectorise_v2_record(record, by_letter=True):
    coff, optional = record["header"]["coff"], record["header"]["optional"]
    entry, sections = record["section"]["entry"], record["section"]["sections"]
    libraries, functions = list_imports(record)
    parts = [
        *vectorise_bytes_and_strings(record),
        select_values(record["strings"], columns.V2_STRING_COUNTS),
        select_values(record["general"], ("size", *columns.V2_GENERAL_FIELDS)),
        coff["timestamp"],
        hash_tokens([coff["machine"]], 10),
        hash_tokens(coff["characteristics"], 10),
        hash_tokens([optional["subsystem"]], 10),
        hash_tokens(optional["dll_characteristics"], 10),
        hash_tokens([optional["magic"]], 10),
        select_values(optional, columns.V2_OPTIONAL_FIELDS),
        count_sections(sections),
        *hash_section_values(sections, "size", "entropy", "vsize"),
        hash_tokens(list(entry) if by_letter else [entry], 50),
        hash_tokens([flag for section in sections if section["name"] == entry for flag in section["props"]], 50),
        hash_tokens(libraries, 256),
        hash_tokens(functions, 1024),
        hash_tokens(record["exports"], 128),
    ]
    if "datadirectories" in record:
        directories = [select_values(entry, ("size", "virtual_address")) for entry in record["datadirectories"][:15]]
        parts += directories + [[0, 0]] * (15 - len(directories))
    return np.hstack(parts).astype(np.float32)


def vectorise_v3_record(record):
    """Return the vector of a version 3 record of a file that pefile could parse."""
    coff, optional, dos = select_values(record["header"], ("coff", "optional", "dos"))
    sections, overlay = record["section"]["sections"], record["section"]["overlay"]
    libraries, functions = list_imports(record)
    flags, *directories = record["datadirectories"]
    directories = {entry["name"]: select_values(entry, ("size", "virtual_address")) for entry in directories[:-1]}
    rich = record["richheader"]
    parts = [
        select_values(record["general"], ("size", "entropy", "is_pe")),
        record["general"]["start_bytes"],
        *vectorise_bytes_and_strings(record),
        [record["strings"]["string_counts"].get(key, 0) for key in tables.PATTERN_KEYS],
        select_values(coff, columns.COFF_FIELDS),
        tables.MACHINES.index(coff["machine"]),
        tables.SUBSYSTEMS.index(optional["subsystem"]),
        select_values(optional, columns.OPTIONAL_FIELDS),
        [flag in coff["characteristics"] for flag in tables.FILE_FLAGS],
        [flag in optional["dll_characteristics"] for flag in tables.DLL_FLAGS],
        select_values(dos, tables.DOS_FIELDS),
        count_sections(sections),
        *(
            [max([overlay.get(key, 0), *(section[key] for section in sections)]), 0]
            for key in ("entropy", "size_ratio", "vsize_ratio")
        ),
        *hash_section_values(sections, "size", "vsize", "entropy"),
        hash_tokens([f"{section['name']}:{flag}" for section in sections for flag in section["props"]], 50),
        hash_tokens([record["section"]["entry"]], 10),
        select_values(overlay, ("size", "size_ratio", "entropy")),
        [len(functions), len(libraries)],
        hash_tokens(libraries, 256, signed=False),
        hash_tokens(functions, 1024, signed=False),
        128 * bool(record["exports"]),
        hash_tokens(record["exports"], 128),
        *(directories.get(name, [0, 0]) for name in tables.DIRECTORIES),
        select_values(flags, ("has_relocs", "has_dynamic_relocs")),
        len(rich) // 2,
        hash_tokens(list(zip(map(str, rich[::2]), rich[1::2], strict=False)), 32, "pair"),
        select_values(record["authenticode"], columns.SIGNATURE_FIELDS),
        [warning.key in record["pefilewarnings"] for warning in WARNINGS],
        len(record["pefilewarnings"]),
    ]
    return np.hstack(parts).astype(np.float32)


def vectorise_record(record):
    return vectorise_v3_record(record) if "richheader" in record else vectorise_v2_record(record)
