"""Extraction of a file's raw EMBER record (one line of EMBER's JSONL) and of its vector.

Vectorisation needs Arrow and is imported lazily, because workers only extract records.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.features.ember.columns import list_column_names
from dehusk.features.ember.extraction import version2, version3
from dehusk.features.ember.extraction.strings import extract_v2_strings, extract_v3_strings
from dehusk.features.ember.hashing import format_hashing_note
from dehusk.features.ember.parser.full_parse import FullParse
from dehusk.features.ember.records import RECORD_TYPES
from dehusk.features.protocols import EncodedRow, EntryName, Extractor, TableDecoder
from dehusk.kernels.entropy import compute_entropy_from_counts, compute_entropy_windows, count_bytes
from dehusk.pe.image import Image, MalformedFileError, read_headers

if TYPE_CHECKING:
    from dehusk.core.dataset import BucketTokens
    from dehusk.features.ember.vectors import VectorBatch

VERSIONS = (2, 3)
START_BYTES = 4
_LIEF_NOTE = (
    "EMBER version 2 is defined by LIEF 0.9.0, and was extracted here without it, so its general, header, section, "
    "import and export columns may differ from those that a model was trained on."
)


def extract_record(file: Image | bytes, version: int) -> dict[str, Any]:
    """Return the raw record of `file`. An Image gives a complete record or raises MalformedFileError.

    Version 2 requires a valid PE file. For bytes, version 3 follows the reference: it accepts whatever pefile accepts,
    however malformed, and otherwise gives only the byte-level groups, with `is_pe` 0.
    """
    data = file.data if isinstance(file, Image) else file
    return {"sha256": hashlib.sha256(data).hexdigest(), **extract_feature_groups(file, version)}


def extract_feature_groups(file: Image | bytes, version: int) -> dict[str, Any]:
    """Return the record of `extract_record` without its `sha256` key."""
    check_version(version)
    data = file.data if isinstance(file, Image) else file
    if not data:
        raise MalformedFileError("not a PE file: it is empty")
    counts = count_bytes(np.frombuffer(data, np.uint8))
    if version == 2:
        groups = version2.extract_structure_groups(file if isinstance(file, Image) else Image(data))
    else:
        groups = _extract_v3_structure(file, counts)
        groups["general"] = {
            "size": len(data),
            "entropy": compute_entropy_from_counts(counts),
            "is_pe": int(bool(groups["header"])),
            "start_bytes": list(data[:START_BYTES].ljust(START_BYTES, b"\0")),
        }
    return {
        "histogram": counts.tolist(),
        "byteentropy": compute_entropy_windows(data).build_histogram().tolist(),
        "strings": extract_v2_strings(data) if version == 2 else extract_v3_strings(data),
        **groups,
    }


def check_version(version: int) -> None:
    if version not in VERSIONS:
        raise InputError(f"EMBER versions 2 and 3 can be extracted from files, not {version!r}.")


def _extract_v3_structure(file: Image | bytes, counts: Array) -> dict[str, Any]:
    if isinstance(file, Image):
        return version3.extract_structure_groups(FullParse(file.pe, counts))
    try:
        return version3.extract_structure_groups(FullParse(read_headers(file), counts))
    except MalformedFileError:
        return version3.create_empty_groups()


class ExtractedFile(NamedTuple):
    vector: Array  # (columns,) float32, in the order of `list_column_names`
    record: dict[str, Any]


def extract_file(file: Image | bytes, version: int, *, entry_name: EntryName = "original") -> ExtractedFile:
    """Return the vector and record of `file`, computed in this process without resource limits.

    `extract_record` describes the handling of bytes that are not a valid PE file, and `vectorise_records` describes
    `entry_name`.
    """
    from dehusk.features.ember.vectors import vectorise_records

    record = extract_record(file, version)
    return ExtractedFile(vectorise_records([record], version, entry_name=entry_name)[0], record)


class EmberExtractor(Extractor):
    """Encodes each row as its JSON record, and vectorises records in batches, which is much faster."""

    def __init__(self, version: int, entry_name: EntryName = "original") -> None:
        check_version(version)
        self.version, self.entry_name = version, entry_name
        self.cache_key = f"ember{version}"  # records do not depend on `entry_name`
        self.names = list_column_names(version)
        self.vectorise_rows([])  # rejects an invalid `entry_name` before any file is read
        self.notes = (_LIEF_NOTE, format_hashing_note(entry_name)) if version == 2 else ()

    def extract_row(self, image: Image) -> EncodedRow:
        return EncodedRow(msgspec.json.encode(extract_feature_groups(image, self.version)), [])

    def decode_columns(self, rows: Sequence[EncodedRow]) -> Iterator[tuple[list[str], Array]]:
        yield self.names, self.vectorise_rows(rows).values

    def create_table_decoder(self) -> TableDecoder:
        return _TokenCountingDecoder(self)

    def vectorise_rows(self, rows: Sequence[EncodedRow]) -> VectorBatch:
        from dehusk.features.ember.vectors import vectorise_validated_records

        records = (msgspec.json.decode(row.numbers, type=RECORD_TYPES[self.version]) for row in rows)
        return vectorise_validated_records(records, self.version, entry_name=self.entry_name)


class _TokenCountingDecoder(TableDecoder):
    _extractor: EmberExtractor

    def __init__(self, extractor: EmberExtractor) -> None:
        from dehusk.features.ember.token_counts import TokenCounter

        super().__init__(extractor)
        self._counter = TokenCounter(extractor.version)

    def decode_batch(self, rows: Sequence[EncodedRow], categories: Array) -> Iterator[tuple[list[str], Array]]:
        vectors = self._extractor.vectorise_rows(rows)
        self._counter.add_batch(vectors, categories)
        yield self._extractor.names, vectors.values

    def build_bucket_tokens(self) -> BucketTokens:
        return self._counter.build_bucket_tokens()
