"""Definitions of byte n-grams, strings and opcode n-grams, shared by vocabulary selection, extraction and location."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.feature import Family, Feature
from dehusk.kernels.ngrams import (
    MIN_STRING_LENGTH,
    PRINTABLE,
    KeyPrefilter,
    compute_sequence_keys,
    scan_strings,
    scan_windows,
)
from dehusk.pe.disassembly import INVALID_MNEMONIC, encode_mnemonic, sweep_image
from dehusk.pe.image import Image

CHUNK_SIZE = 1 << 16  # symbols per scan, so that the matches fit in the CPU cache for any file size
PREFIX_WORDS = frozenset({"lock", "rep", "repe", "repne", "repz", "repnz", "bnd", "notrack", "xacquire", "xrelease"})


class SequenceMatches(NamedTuple):
    """The sequences of one chunk that pass the prefilter; `keys` and `starts` have shape (matches,)."""

    keys: Array
    starts: Array  # in symbols, from `base`
    lengths: Array | int
    base: int = 0

    def get_bounds(self, selection: Array) -> tuple[Array, Array]:
        """Return the start and end symbol indices of the matches that `selection`, a mask or indices, selects."""
        starts = self.starts[selection].astype(np.int64) + self.base
        return starts, starts + (self.lengths if isinstance(self.lengths, int) else self.lengths[selection])


class SequenceFamily(ABC):
    """A family of features that are present when a sequence of symbols occurs in a file."""

    lengths: tuple[int, ...] = ()  # the sequence lengths that a new vocabulary selects from

    def read_symbols(self, image: Image) -> Array:
        """Return the (symbols,) array to scan."""
        return np.frombuffer(image.data, np.uint8)

    def get_pattern(self, feature: Feature) -> Sequence[int]:
        """Return the symbols of `feature`; empty if no file can have it."""
        return feature.payload

    def compute_keys(self, patterns: Sequence[Sequence[int]]) -> Array:
        """Return the (patterns,) hash keys that `scan_file` gives for `patterns`."""
        symbols = np.frombuffer(b"".join(map(bytes, patterns)), np.uint8)
        return compute_sequence_keys(symbols, np.array([len(pattern) for pattern in patterns], np.int64))

    def scan_file(self, image: Image, lengths: Iterable[int], prefilter: KeyPrefilter) -> Iterator[SequenceMatches]:
        """Yield, chunk by chunk, the sequences of each of `lengths` whose keys pass `prefilter`."""
        symbols = self.read_symbols(image)
        for length in lengths:
            for base in range(0, len(symbols) - length + 1, CHUNK_SIZE):
                keys, starts = scan_windows(symbols[base : base + CHUNK_SIZE + length - 1], length, *prefilter)
                yield SequenceMatches(keys, starts, length, base)

    def to_file_offsets(self, image: Image, starts: Array, ends: Array) -> tuple[Array, Array]:
        """Convert the symbol indices `starts` and `ends` to file offsets."""
        return starts, ends

    @abstractmethod
    def format_names(self, image: Image, starts: Array, ends: Array) -> list[str]:
        """Return the column name of each sequence from `starts` to `ends`; empty if it can be no column."""


class ByteNgrams(SequenceFamily):
    lengths = (6,)

    def format_names(self, image: Image, starts: Array, ends: Array) -> list[str]:
        return [f"ngram_{image.data[start:end]!r}" for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


class Strings(SequenceFamily):
    MAX_SELECTED_LENGTH = 256

    def get_pattern(self, feature: Feature) -> Sequence[int]:
        text = feature.payload
        return text if len(text) >= MIN_STRING_LENGTH and not text.translate(None, PRINTABLE) else b""

    def scan_file(self, image: Image, lengths: Iterable[int], prefilter: KeyPrefilter) -> Iterator[SequenceMatches]:
        data = self.read_symbols(image)
        for chunk_start in range(0, len(data), 4 * CHUNK_SIZE):
            yield SequenceMatches(*scan_strings(data, chunk_start, 4 * CHUNK_SIZE, *prefilter))

    def format_names(self, image: Image, starts: Array, ends: Array) -> list[str]:
        bounds = zip(starts.tolist(), ends.tolist(), strict=True)
        return [
            f"string_{image.data[start:end]!r}" if end - start <= self.MAX_SELECTED_LENGTH else ""
            for start, end in bounds
        ]


class OpcodeNgrams(SequenceFamily):
    lengths = (1, 2, 3, 4)

    def read_symbols(self, image: Image) -> Array:
        return sweep_image(image).codes

    def get_pattern(self, feature: Feature) -> Sequence[int]:
        """Join each prefix to the next word, because a name cannot mark "rep stosd" as one instruction."""
        mnemonics: list[str] = []
        for word in " ".join(feature.mnemonics).split():
            if mnemonics and _has_trailing_prefix(mnemonics[-1]):
                mnemonics[-1] += f" {word}"
            else:
                mnemonics.append(word)
        return [encode_mnemonic(mnemonic) for mnemonic in mnemonics]

    def compute_keys(self, patterns: Sequence[Sequence[int]]) -> Array:
        symbols = np.array([code for pattern in patterns for code in pattern], np.uint32)
        return compute_sequence_keys(symbols, np.array([len(pattern) for pattern in patterns], np.int64))

    def to_file_offsets(self, image: Image, starts: Array, ends: Array) -> tuple[Array, Array]:
        return sweep_image(image).offsets[starts].astype(np.int64), sweep_image(image).offsets[ends].astype(np.int64)

    def format_names(self, image: Image, starts: Array, ends: Array) -> list[str]:
        sequences = map(sweep_image(image).get_mnemonics, starts.tolist(), ends.tolist(), strict=True)
        # Capstone decodes a stray prefix as a separate instruction, which a name cannot distinguish from a prefix.
        return [
            ""
            if INVALID_MNEMONIC in sequence or any(map(_has_trailing_prefix, sequence))
            else "opcode_" + "_".join(sequence)
            for sequence in sequences
        ]


def _has_trailing_prefix(mnemonic: str) -> bool:
    return mnemonic.rpartition(" ")[2] in PREFIX_WORDS


SEQUENCE_FAMILIES: dict[Family, SequenceFamily] = {
    Family.NGRAM: ByteNgrams(),
    Family.STRING: Strings(),
    Family.OPCODE: OpcodeNgrams(),
}
