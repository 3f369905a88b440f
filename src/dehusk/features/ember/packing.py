"""Inference of packing and signing from an EMBER record or vector, without labels or antivirus tags.

The indicators and their combination are those of `pe.packing`, as far as a record or vector preserves them.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN
from dehusk.features.ember.columns import get_column_indices, get_hash_blocks
from dehusk.features.ember.hashing import BlockKind
from dehusk.features.ember.records import Record
from dehusk.features.ember.vectors import VectorBatch
from dehusk.pe.packing import (
    LOADER_CALLS,
    MAX_STUB_IMPORTS,
    MIN_COMPRESSED_ENTROPY,
    MIN_PACKED_SIGNS,
    PAGE_BYTES,
    load_packers,
)

_LOADERS = tuple(f"kernel32.dll:{call}{suffix}" for call in LOADER_CALLS for suffix in ("", "A", "W"))
_MAY_BE_COMPRESSED = (".rsrc",)
_MAY_BE_UNFILLED = (".data", ".bss", ".textbss", ".ndata", "DATA", "BSS")
_STANDARD_ENTRY_NAMES = (".text", "CODE", ".itext", "INIT", "")


class _Indicators(NamedTuple):
    strong: Sequence[Array]  # any one of these rules out the result "unpacked"
    weak: Sequence[Array]

    def classify_rows(self, is_decidable: Array) -> Array:
        count = np.sum([*self.strong, *self.weak], axis=0)
        is_unpacked = (count <= 1) & ~np.any(self.strong, axis=0)
        return np.select([~is_decidable, count >= MIN_PACKED_SIGNS, is_unpacked], [UNKNOWN, 1, 0], UNKNOWN).astype(
            np.int8
        )


def infer_packing_from_records(vectors: VectorBatch) -> Array:
    """Return (rows,) int8 packing labels (1, 0 or UNKNOWN) from the section records and values of `vectors`."""
    values, version = vectors.values, vectors.version
    indicators = np.array(list(map(_compute_section_indicators, vectors.sections)), bool).reshape(-1, 5).T
    named, compressed, *structural = indicators
    strong = [named, compressed & ~_is_dotnet(values, version)]
    return _Indicators(strong, [*structural, has_stub_imports(values, version)]).classify_rows(
        _has_sections(values, version)
    )


def infer_packing_from_vectors(values: Array, version: int) -> Array:
    """Return (rows,) int8 packing labels (1, 0 or UNKNOWN) from `values` (rows, columns).

    A vector has no section names, so each hash bucket is treated as one section.
    """
    entropy = _drop_buckets(values, version, BlockKind.SECTION_ENTROPY, _MAY_BE_COMPRESSED)
    size, vsize = (
        _drop_buckets(values, version, kind, _MAY_BE_UNFILLED)
        for kind in (BlockKind.SECTION_SIZE, BlockKind.SECTION_VIRTUAL_SIZE)
    )
    compressed = ~_is_dotnet(values, version)
    compressed &= ((entropy >= MIN_COMPRESSED_ENTROPY) & (entropy <= 8)).any(axis=1)
    has_virtual_gap = np.count_nonzero(vsize - size >= np.maximum(PAGE_BYTES, size / 2), axis=1) > 0
    if version == 3:
        writable = values[:, get_column_indices(3)["warning_writable_and_executable_section"]] > 0
    else:
        writable = _has_any_token(values, version, BlockKind.ENTRY_FLAGS, ("MEM_WRITE",))
    entry = values[:, get_hash_blocks(version)[BlockKind.ENTRY_NAME].columns]
    has_unusual_entry = np.ones(len(values), bool)
    for standard in _hash_standard_entry_names(version):
        has_unusual_entry &= (entry != standard).any(axis=1)
    indicators = _Indicators(
        [compressed], [has_virtual_gap, writable, has_unusual_entry, has_stub_imports(values, version)]
    )
    return indicators.classify_rows(_has_sections(values, version) & is_unscaled(values, version))


def infer_signing_from_vectors(values: Array, version: int) -> Array:
    """Return (rows,) int8 (1, 0 or UNKNOWN): whether each file has a certificate table, valid or not."""
    indicator = values[
        :, get_column_indices(version)["directory_security_size" if version == 3 else "general_has_signature"]
    ]
    return np.where(_has_sections(values, version) & is_unscaled(values, version), indicator > 0, UNKNOWN).astype(
        np.int8
    )


def is_unscaled(values: Array, version: int) -> Array:
    """Return (rows,) bool: whether the byte histogram sums to 1, as it does in an unmodified EMBER vector."""
    start = get_column_indices(version)["histogram_0"]
    return np.abs(values[:, start : start + 256].sum(axis=1) - 1) < 0.01


def has_stub_imports(values: Array, version: int) -> Array:
    """Return (rows,) bool: whether there are few imports, including those that a stub resolves the others with."""
    functions = values[:, get_column_indices(version)["import_function_count" if version == 3 else "general_imports"]]
    libraries = np.abs(values[:, get_hash_blocks(version)[BlockKind.LIBRARIES].columns]).sum(axis=1)
    resolves = _has_any_token(values, version, BlockKind.FUNCTIONS, ("kernel32.dll:GetProcAddress",))
    if version == 2:  # of a stub's imports, LIEF 0.9.0 reads only the first from each library
        resolves |= functions <= libraries
    return (
        (functions - libraries <= MAX_STUB_IMPORTS)
        & resolves
        & _has_any_token(values, version, BlockKind.FUNCTIONS, _LOADERS)
    )


@cache
def get_packers_by_section() -> dict[str, str]:
    """Return the packer name for each lower-cased section name."""
    return {section.lower(): packer.name for packer in load_packers() for section in packer.sections}


def _compute_section_indicators(group: Record) -> tuple[bool, bool, bool, bool, bool]:
    """Return five flags: packer section name, compressed code, virtual size gap, writable entry, displaced entry."""
    entry = next((section for section in reversed(group.sections) if section.name == group.entry), None)
    code = [section for section in group.sections if section is entry or "MEM_EXECUTE" in section.props]
    code = [section for section in code if section.name != ".textbss"]
    return (
        not get_packers_by_section().keys().isdisjoint([section.name.lower() for section in group.sections]),
        bool(code) and max(code, key=lambda section: section.size).entropy >= MIN_COMPRESSED_ENTROPY,
        any(section.vsize - section.size >= max(PAGE_BYTES, section.size // 2) for section in code),
        entry is not None and "MEM_WRITE" in entry.props,
        entry is not None and bool(code) and entry.name != code[0].name,
    )


def _has_sections(values: Array, version: int) -> Array:
    return values[:, get_column_indices(version)["section_count"]] > 0


def _is_dotnet(values: Array, version: int) -> Array:
    if version > 1:
        return values[:, get_column_indices(version)["directory_com_descriptor_size"]] > 0
    return _has_any_token(values, version, BlockKind.FUNCTIONS, ("mscoree.dll:_CorExeMain", "mscoree.dll:_CorDllMain"))


@cache
def _hash_tokens(version: int, kind: BlockKind, tokens: tuple[str, ...]) -> tuple[Array, Array]:
    return get_hash_blocks(version)[kind].hash_tokens(tokens)


def _has_any_token(values: Array, version: int, kind: BlockKind, tokens: tuple[str, ...]) -> Array:
    """Return (rows,) bool: whether the bucket of any of `tokens` is non-zero, with that token's sign."""
    buckets, signs = _hash_tokens(version, kind, tokens)
    return np.count_nonzero(values[:, get_hash_blocks(version)[kind].start + buckets] * signs > 0, axis=1) > 0


def _normalise_section_names(names: tuple[str, ...], version: int) -> tuple[str, ...]:
    return tuple(map(str.lower, names)) if version == 3 else names


def _drop_buckets(values: Array, version: int, kind: BlockKind, names: tuple[str, ...]) -> Array:
    buckets, _ = _hash_tokens(version, kind, _normalise_section_names(names, version))
    return np.abs(np.delete(values[:, get_hash_blocks(version)[kind].columns], buckets, axis=1))


@cache
def _hash_standard_entry_names(version: int) -> list[Array]:
    """Return the entry-name block of each standard linker name, under both hashing variants."""
    block = get_hash_blocks(version)[BlockKind.ENTRY_NAME]
    names = _normalise_section_names(_STANDARD_ENTRY_NAMES, version)
    token_lists = [[name] for name in names] + ([list(name) for name in names] if version < 3 else [])
    return [np.bincount(*block.hash_tokens(tokens), minlength=block.width) for tokens in token_lists]
