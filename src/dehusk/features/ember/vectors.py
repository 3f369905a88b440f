"""Vectorisation of raw EMBER records, including every quirk of the reference implementation."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.features.ember import columns
from dehusk.features.ember import constants as tables
from dehusk.features.ember.batch import (
    BlockTokens,
    InvalidListError,
    VectorBuilder,
    decode_count_lists,
    decode_name_lists,
    fill_hash_block,
)
from dehusk.features.ember.hashing import LETTER_SEPARATOR, BlockKind
from dehusk.features.ember.pefile_warnings import WARNINGS
from dehusk.features.ember.records import RECORD_TYPES, Record
from dehusk.features.protocols import EntryName

_MACHINE_CODES = {name: code for code, name in enumerate(tables.MACHINES)}
_SUBSYSTEM_CODES = {name: code for code, name in enumerate(tables.SUBSYSTEMS)}
_V2_STRINGS, _V2_GENERAL = attrgetter(*columns.V2_STRING_COUNTS), attrgetter("size", *columns.V2_GENERAL_FIELDS)
_V2_OPTIONAL, _OPTIONAL = attrgetter(*columns.V2_OPTIONAL_FIELDS), attrgetter(*columns.OPTIONAL_FIELDS)
_COFF, _DOS = attrgetter(*columns.COFF_FIELDS), attrgetter(*tables.DOS_FIELDS)
_SIGNATURE = attrgetter(*columns.SIGNATURE_FIELDS)
_LONG_LISTS = attrgetter(
    "sha256", "imports", "exports", "histogram", "byteentropy", "strings.printabledist", "strings.printables"
)


class VectorBatch(NamedTuple):
    version: int
    sections: Sequence[Record]  # the `section` group of each record
    values: Array  # (rows, columns) float32
    block_tokens: list[BlockTokens]


def vectorise_records(records: Sequence[dict[str, Any]], version: int, *, entry_name: EntryName = "original") -> Array:
    """Return the (rows, columns) float32 vectors of the parsed JSON `records`.

    `entry_name` applies to versions 1 and 2: "original" hashes each letter of the entry section's name, and "patched"
    hashes the whole name.
    """
    return vectorise_validated_records(validate_records(records, version), version, entry_name=entry_name).values


def validate_records(records: Sequence[dict[str, Any]], version: int) -> list[Record]:
    """Convert parsed JSON `records` to the record type of `version`. Raises InputError if one does not match."""
    columns.get_columns(version)
    try:
        return [msgspec.json.decode(msgspec.json.encode(record), type=RECORD_TYPES[version]) for record in records]
    except msgspec.ValidationError as error:
        raise InputError(f"This is not an EMBER version {version} record: {error}.") from None


def vectorise_validated_records(
    records: Iterable[Record], version: int, *, entry_name: EntryName = "original"
) -> VectorBatch:
    """Vectorise `records`, as `vectorise_records` does. This is fastest if `records` parses each one lazily."""
    if entry_name not in ("original", "patched"):
        raise InputError(f'The entry-name hashing is "original" or "patched", not {entry_name!r}.')
    builder, by_letter = VectorBuilder(version), version < 3 and entry_name == "original"
    sections, long_lists = [], []
    for record in records:
        strings = record.strings
        sections.append(record.section)
        long_lists.append(_LONG_LISTS(record))
        builder.put_values("strings_count", (strings.numstrings, strings.avlength, strings.printables))
        builder.put_values("strings_entropy", (strings.entropy,))
        _add_section_fields(builder, record.section, by_letter)
        libraries = list(dict.fromkeys(map(str.lower, record.imports)))
        builder.add_tokens(BlockKind.LIBRARIES, libraries)
        if version == 3:
            builder.put_values("import_library_count", (len(libraries),))
            _add_v3_fields(builder, record)
        else:
            _add_v2_fields(builder, record, version)
        builder.end_row()
    with np.errstate(over="ignore"):
        first_letter = partial(pc.utf8_slice_codeunits, start=0, stop=1)
        values, block_tokens = builder.build_vectors({BlockKind.ENTRY_NAME: first_letter} if by_letter else {})
        if long_lists:
            hashes, imports, exports, *counts = zip(*long_lists, strict=True)
            try:
                block_tokens += _fill_symbol_blocks(values, version, imports, exports)
                _fill_histograms(values, columns.get_column_indices(version), *counts)
            except InvalidListError as error:
                sha256 = f"{hashes[error.row]!r:.70}"
                raise InputError(f"The EMBER record with SHA-256 {sha256} is malformed: {error.problem}.") from None
    return VectorBatch(version, sections, values, block_tokens)


def _fill_histograms(values: Array, indices: dict[str, int], *counts: Sequence[Any]) -> None:
    histogram, byteentropy, characters, printables = counts
    for key, lists in (("histogram", histogram), ("byteentropy", byteentropy)):
        matrix = decode_count_lists(key, lists, 256).astype(np.float32)
        totals = matrix.sum(axis=1, keepdims=True)
        values[:, indices[f"{key}_0"] :][:, :256] = matrix / np.where(totals, totals, np.float32(1))
    totals = np.array(printables)[:, None]
    shares = decode_count_lists("printabledist", characters, 96) / np.where(totals > 0, totals, 1)
    values[:, indices["strings_character_0x20"] :][:, :96] = shares


def _fill_symbol_blocks(
    values: Array, version: int, imports: Sequence[dict[str, msgspec.Raw]], exports: Sequence[msgspec.Raw]
) -> list[BlockTokens]:
    blocks, indices, rows = (
        columns.get_hash_blocks(version),
        columns.get_column_indices(version),
        np.arange(len(values)),
    )
    importers = rows.repeat(list(map(len, imports)))
    prefixes = pa.array([f"{dll.lower()}:" for libraries in imports for dll in libraries], pa.large_string())
    list_indices, names = decode_name_lists(
        "imports", [names for libraries in imports for names in libraries.values()], importers
    )
    functions = pc.binary_join_element_wise(prefixes.take(list_indices), names, pa.scalar("", pa.large_string()))
    exporters, exported = decode_name_lists("exports", exports, rows)
    if version == 3:
        values[:, indices["import_function_count"]] = np.bincount(importers[list_indices], minlength=len(rows))
        values[exporters, indices["export_any"]] = blocks[BlockKind.EXPORTS].width
    return [
        fill_hash_block(values, blocks[BlockKind.FUNCTIONS], importers[list_indices], functions),
        fill_hash_block(values, blocks[BlockKind.EXPORTS], exporters, exported),
    ]


def _add_section_fields(builder: VectorBuilder, group: Record, by_letter: bool) -> None:
    sections, entry = group.sections, group.entry
    names, sizes = [section.name for section in sections], [section.size for section in sections]
    code = ["MEM_READ" in section.props and "MEM_EXECUTE" in section.props for section in sections]
    writable = ["MEM_WRITE" in section.props for section in sections]
    builder.put_values("section_count", (len(sections), sizes.count(0), names.count(""), sum(code), sum(writable)))
    builder.add_tokens(BlockKind.SECTION_SIZE, names, sizes)
    builder.add_tokens(BlockKind.SECTION_VIRTUAL_SIZE, names, [section.vsize for section in sections])
    builder.add_tokens(BlockKind.SECTION_ENTROPY, names, [section.entropy for section in sections])
    if by_letter:
        builder.add_tokens(BlockKind.ENTRY_NAME, [letter + LETTER_SEPARATOR + entry for letter in entry or ""])
    else:
        builder.add_tokens(BlockKind.ENTRY_NAME, () if entry is None else (entry,))


def _add_v2_fields(builder: VectorBuilder, record: Record, version: int) -> None:
    coff, optional, group = record.header.coff, record.header.optional, record.section
    builder.put_values("strings_paths", _V2_STRINGS(record.strings))
    builder.put_values("general_size", _V2_GENERAL(record.general))
    builder.put_values("header_timestamp", (coff.timestamp,))
    builder.put_values("header_major_image_version", _V2_OPTIONAL(optional))
    builder.add_tokens(
        BlockKind.ENTRY_FLAGS,
        [flag for section in group.sections if section.name == group.entry for flag in section.props],
    )
    builder.add_tokens(BlockKind.MACHINE, (coff.machine,))
    builder.add_tokens(BlockKind.SUBSYSTEM, (optional.subsystem,))
    builder.add_tokens(BlockKind.MAGIC, (str(optional.magic),))
    builder.add_tokens(BlockKind.FILE_FLAGS, coff.characteristics)
    builder.add_tokens(BlockKind.DLL_FLAGS, optional.dll_characteristics)
    if version == 2:
        directories = record.datadirectories[: len(tables.DIRECTORIES) - 1]
        _set_directory_cells(builder, zip(_index_record_keys(2).directories.values(), directories, strict=False))


def _add_v3_fields(builder: VectorBuilder, record: Record) -> None:
    general, coff, optional, indices = record.general, record.header.coff, record.header.optional, _index_record_keys(3)
    builder.put_values("general_size", (general.size, general.entropy, general.is_pe, *general.start_bytes))
    builder.put_values("header_timestamp", _COFF(coff))
    builder.put_values(
        "header_machine", (_MACHINE_CODES.get(coff.machine, 0), _SUBSYSTEM_CODES.get(optional.subsystem, 0))
    )
    builder.put_values("header_major_image_version", _OPTIONAL(optional))
    builder.put_values("dos_e_magic", _DOS(record.header.dos))
    builder.put_values("signature_num_certs", _SIGNATURE(record.authenticode))
    builder.put_values("warning_count", (len(record.pefilewarnings),))
    cells = {indices.patterns[key]: count for key, count in record.strings.string_counts.items()}
    for key_columns, keys in (
        (indices.file_flags, coff.characteristics),
        (indices.dll_flags, optional.dll_characteristics),
        (indices.warnings, record.pefilewarnings),
    ):
        cells |= {key_columns[key]: 1.0 for key in keys if key in key_columns}
    builder.set_cells(cells)

    sections, overlay = record.section.sections, record.section.overlay
    builder.add_tokens(
        BlockKind.SECTION_FLAGS, [f"{section.name}:{flag}" for section in sections for flag in section.props]
    )
    builder.put_values("overlay_size", (overlay.size, overlay.size_ratio, overlay.entropy))
    # The reference starts every extreme from 0, so the minima stay there, and counts the overlay as a section.
    builder.put_values("section_max_entropy", (max([overlay.entropy, *[section.entropy for section in sections]]),))
    builder.put_values(
        "section_max_size_ratio", (max([overlay.size_ratio, *[section.size_ratio for section in sections]]),)
    )
    builder.put_values("section_max_vsize_ratio", (max([0, *[section.vsize_ratio for section in sections]]),))

    # The first element holds two flags, and the reference never reads the last.
    directories, key_columns = record.datadirectories, indices.directories
    builder.put_values(
        "has_relocations", (directories[0].has_relocs, directories[0].has_dynamic_relocs) if directories else (0, 0)
    )
    _set_directory_cells(
        builder, [(key_columns[entry.name], entry) for entry in directories[1:-1] if entry.name in key_columns]
    )

    rich = record.richheader
    builder.put_values("rich_entry_count", (len(rich) // 2,))
    builder.add_tokens(BlockKind.RICH, list(map(str, rich[:-1:2])), list(rich[1::2]))


def _set_directory_cells(builder: VectorBuilder, indexed_directories: Iterable[tuple[int, Record]]) -> None:
    cells = {}
    for column, directory in indexed_directories:
        cells[column], cells[column + 1] = directory.size, directory.virtual_address
    builder.set_cells(cells)


class _ColumnIndices(NamedTuple):
    """The column index of each record key."""

    directories: dict[str, int]
    patterns: dict[str, int]
    file_flags: dict[str, int]
    dll_flags: dict[str, int]
    warnings: dict[str, int]


@cache
def _index_record_keys(version: int) -> _ColumnIndices:
    indices = columns.get_column_indices(version)

    def index_keys(first_column: str, keys: Iterable[str], step: int = 1) -> dict[str, int]:
        return (
            {key: indices[first_column] + step * position for position, key in enumerate(keys)}
            if first_column in indices
            else {}
        )

    return _ColumnIndices(
        index_keys("directory_export_size", tables.DIRECTORIES, 2),
        index_keys("strings_with_click", tables.PATTERN_KEYS),
        index_keys("header_file_flag_relocs_stripped", tables.FILE_FLAGS),
        index_keys("header_dll_flag_high_entropy_va", tables.DLL_FLAGS),
        index_keys(f"warning_{WARNINGS[0].name}", [warning.key for warning in WARNINGS]),
    )
