"""Common names by hash bucket, for datasets that do not record which names were hashed."""

from collections import defaultdict
from functools import cache
from typing import Any

from dehusk.core.toml_files import read_packaged_toml
from dehusk.features.ember import constants as tables
from dehusk.features.ember.columns import EmberColumn
from dehusk.features.ember.hashing import LETTER_SEPARATOR, BlockKind, HashBlock
from dehusk.features.ember.packing import get_packers_by_section
from dehusk.features.windows_api import load_api_groups
from dehusk.pe.packing import load_packers

_SECTION_FLAGS = ("CNT_CODE", "CNT_INITIALIZED_DATA", "CNT_UNINITIALIZED_DATA", "MEM_EXECUTE", "MEM_READ", "MEM_WRITE")
_CODE_FLAGS, _DATA_FLAGS = ("CNT_CODE", "MEM_EXECUTE", "MEM_READ"), ("CNT_INITIALIZED_DATA", "MEM_READ")
_HEADER_WORDS = {
    BlockKind.MACHINE: ("I386", "AMD64", "ARM64", "ARMNT"),
    BlockKind.SUBSYSTEM: ("WINDOWS_GUI", "WINDOWS_CUI", "NATIVE"),
    BlockKind.MAGIC: ("PE32", "PE32_PLUS"),
    BlockKind.DLL_FLAGS: tables.DLL_FLAGS,
    BlockKind.ENTRY_FLAGS: _SECTION_FLAGS,
    BlockKind.FILE_FLAGS: (
        *("EXECUTABLE_IMAGE", "CHARA_32BIT_MACHINE", "DLL", "LARGE_ADDRESS_AWARE", "RELOCS_STRIPPED"),
        *("LINE_NUMS_STRIPPED", "LOCAL_SYMS_STRIPPED", "DEBUG_STRIPPED", "BYTES_REVERSED_LO", "BYTES_REVERSED_HI"),
    ),
}


def get_common_tokens(column: EmberColumn) -> list[str]:
    """Return the common names that hash into `column`, most likely first; empty if it is no bucket."""
    if column.block is None or column.number is None:
        return []
    return _group_tokens_by_bucket(column.block, column.name.startswith("ember3")).get(column.number, [])


def list_function_libraries(function: str) -> list[str]:
    """Return the lower-cased DLLs from which programs commonly import `function`."""
    if libraries := _group_libraries_by_function().get(function):
        return libraries
    return ["kernel32.dll" if function[0].isupper() else "msvcrt.dll"]


@cache
def _group_libraries_by_function() -> dict[str, list[str]]:
    libraries = defaultdict(list)
    for library, names in _load_dictionary()["imports"].items():
        for name in names.split():
            libraries[name].append(library)
    return dict(libraries)


@cache
def _group_tokens_by_bucket(block: HashBlock, is_version_3: bool) -> dict[int, list[str]]:
    tokens = list(dict.fromkeys(_list_tokens(block.kind, is_version_3)))
    tokens_by_bucket = defaultdict(list)
    buckets, _ = block.hash_tokens([token.partition(LETTER_SEPARATOR)[0] for token in tokens])
    for token, bucket in zip(tokens, buckets.tolist(), strict=True):
        tokens_by_bucket[bucket].append(token)
    return tokens_by_bucket


def is_common_name(name: str) -> bool:
    """Return whether `name` is a library, function, export, section or flag of the dictionary, ignoring case."""
    return name.lower() in _collect_common_names()


@cache
def _collect_common_names() -> frozenset[str]:
    tokens = (token for kind in BlockKind for token in _list_tokens(kind, True))
    return frozenset(part for token in tokens for part in token.lower().split(":"))


def _list_tokens(kind: BlockKind, is_version_3: bool) -> list[str]:
    def normalise_sections(names: list[str]) -> list[str]:
        return [name.lower() for name in names] if is_version_3 else names

    names = _load_dictionary()
    match kind:
        case BlockKind.FUNCTIONS:
            return _list_functions()
        case BlockKind.LIBRARIES:
            return list(names["imports"])
        case BlockKind.EXPORTS:
            return names["exports"].split()
        case BlockKind.SECTION_SIZE | BlockKind.SECTION_VIRTUAL_SIZE | BlockKind.SECTION_ENTROPY:
            packers = [name for packer in load_packers() for name in sorted(packer.sections)]
            return normalise_sections(sorted(names["sections"].split() + packers, key=_is_rare_packer_section))
        case BlockKind.SECTION_FLAGS:
            default_flags: dict[str, tuple[str, ...]] = {".text": _CODE_FLAGS, ".data": (*_DATA_FLAGS, "MEM_WRITE")}
            default_flags |= dict.fromkeys((".rdata", ".rsrc", ".pdata"), _DATA_FLAGS)
            default_flags[".reloc"] = (*_DATA_FLAGS, "MEM_DISCARDABLE")
            default_flags["upx0"] = ("CNT_UNINITIALIZED_DATA", "MEM_EXECUTE", "MEM_READ", "MEM_WRITE")
            default_flags["upx1"] = (*_DATA_FLAGS, "MEM_EXECUTE", "MEM_WRITE")
            return [f"{name}:{flag}" for name, flags in default_flags.items() for flag in flags]
        case BlockKind.ENTRY_NAME:
            entry_names = normalise_sections(names["entry_sections"].split())
            return (
                entry_names
                if is_version_3
                else entry_names + [letter + LETTER_SEPARATOR + name for name in entry_names for letter in name]
            )
    return list(_HEADER_WORDS.get(kind, ()))


def _is_rare_packer_section(section: str) -> bool:
    return get_packers_by_section().get(section.lower(), "UPX") != "UPX" or section.startswith(".UPX")


def _list_functions() -> list[str]:
    """Return "library:function" tokens: unpacking stub imports first, then the rest by library."""
    stubs = {*load_api_groups()["stub_resolution"], *load_api_groups()["stub_memory"]}
    pairs = [(library, name) for library, names in _load_dictionary()["imports"].items() for name in names.split()]
    return [":".join(pair) for pair in sorted(pairs, key=lambda pair: pair[1] not in stubs)]


@cache
def _load_dictionary() -> dict[str, Any]:
    return read_packaged_toml("features/data/common_names.toml")
