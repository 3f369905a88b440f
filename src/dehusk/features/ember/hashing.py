"""The column blocks into which EMBER hashes names, and the hash function."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.features.protocols import EntryName

LETTER_SEPARATOR = " in "  # the token "t in .text" is that letter of that entry name


class BlockKind(StrEnum):
    """The kind of token that a block holds. The value is part of its column names."""

    MACHINE = "header_machine"
    FILE_FLAGS = "header_file_flags"
    SUBSYSTEM = "header_subsystem"
    DLL_FLAGS = "header_dll_flags"
    MAGIC = "header_magic"
    SECTION_SIZE = "section_size"
    SECTION_VIRTUAL_SIZE = "section_vsize"
    SECTION_ENTROPY = "section_entropy"
    SECTION_FLAGS = "section_flags"
    ENTRY_NAME = "section_entry_name"
    ENTRY_FLAGS = "section_entry_flags"
    LIBRARIES = "import_libraries"
    FUNCTIONS = "import_functions"
    EXPORTS = "export_names"
    RICH = "rich_tools"


class HashBlock(NamedTuple):
    kind: BlockKind
    start: int  # index of the first column
    width: int
    signed: bool  # a token with a negative hash subtracts

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)

    def hash_tokens(self, tokens: Any) -> tuple[Array, Array]:
        """Return the (tokens,) buckets and signs of `tokens`, a list or Arrow array of strings."""
        hashes = _compute_hashes(tokens)
        return np.abs(hashes) % self.width, np.where(self.signed & (hashes < 0), -1.0, 1.0)


def format_hashing_note(entry_name: EntryName) -> str:
    """Return the report note that states how the entry section's name was hashed."""
    manner = "a letter at a time, as EMBER did" if entry_name == "original" else "whole, as patched copies of EMBER do"
    return f"The entry section's name was hashed {manner}. A model must have been trained the same way."


def _compute_hashes(tokens: Sequence[str] | Any) -> Array:
    from dehusk.kernels.hashing import compute_murmur_hashes

    if not len(tokens):
        return np.zeros(0, np.int64)
    if isinstance(tokens, Sequence):  # a worker's path, which avoids importing Arrow and pandas
        encoded = [token.encode() for token in tokens]
        data, bounds = b"".join(encoded), np.cumsum([0, *map(len, encoded)])
    else:
        texts = tokens.cast("large_string")
        _, offsets, buffer = texts.buffers()
        data = buffer.to_pybytes() if buffer else b""
        bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1].copy()
    return compute_murmur_hashes(np.frombuffer(data, np.uint8), bounds)
