"""Read EMBER's raw JSONL records and vectorise them."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from dehusk.core.dataset import UNKNOWN, Source, compute_category_indices
from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.features.ember.columns import list_column_names
from dehusk.features.ember.hashing import format_hashing_note
from dehusk.features.ember.packing import infer_packing_from_records, infer_signing_from_vectors
from dehusk.features.ember.records import RECORD_TYPES, Record, RecordMetadata, copy_metadata, detect_record_version
from dehusk.features.ember.token_counts import TokenCounter
from dehusk.features.ember.vectors import VectorBatch, vectorise_validated_records
from dehusk.features.protocols import EntryName
from dehusk.formats.builder import TableBuilder
from dehusk.formats.ember.lines import Line, parse_subset_name, read_lines
from dehusk.formats.ember.metadata import (
    build_inferred_columns,
    format_packing_note,
    iter_unlabelled_notes,
    mask_unknown,
)
from dehusk.runtime.imports import pause_garbage_collection
from dehusk.runtime.progress import track_progress

MAX_BATCH_ROWS = 1536
MAX_BATCH_TEXT_BYTES = 32 << 20
PE_FILE_TYPES = {"win32", "win64", "dot_net", "pe"}
# From column name to record field. `packer` and `group` are antivirus tags, so their columns avoid those role names.
_TEXT_FIELDS = {name: name for name in ("sha256", "sha1", "md5", "subset", "detection_ratio")}
_TEXT_FIELDS["attribute_type"] = "file_type"
_TAG_FIELDS = {name: name for name in ("behavior", "file_property", "exploit", "threat_group")}
_TAG_FIELDS["packer_name"] = "packer"


@pause_garbage_collection()
def read_records(name: str, paths: list[Path], entry_name: EntryName = "original") -> Source:
    """Vectorise EMBER records, excluding duplicates and non-PE files.

    Args:
        name: The name of the returned source, also used in messages.
        paths: JSONL files or archives of them. The first record determines the EMBER version.
        entry_name: How versions 1 and 2 hash the entry section's name.

    Returns:
        A source with the vector columns, the records' metadata, inferred packing and signing, and bucket tokens.
    """
    lines = read_lines(paths)
    if (first_line := next(lines, None)) is None:
        raise InputError(f"{name} holds no EMBER records.")
    version = detect_record_version(_decode_line(msgspec.json.Decoder(), first_line, "an EMBER record"))
    if version is None:
        raise InputError(f"{first_line.file_name} is JSON, but not EMBER records. Save a table as CSV or Parquet.")
    feature_names, record_filter = list_column_names(version), _RecordFilter(version)
    builder, token_counter = TableBuilder(feature_names), TokenCounter(version)
    batches = _iter_batches(record_filter.iter_records(chain([first_line], lines)), version, entry_name)
    label_batches, packed_batches, nonempty_names = [], [], set()
    for vectors, metadata in track_progress(batches, f"Reading {name}"):
        labels = np.array([UNKNOWN if record.label is None else record.label for record in metadata], np.int8)
        packed = infer_packing_from_records(vectors)
        label_batches.append(labels)
        packed_batches.append(packed)
        token_counter.add_batch(vectors, compute_category_indices(labels, packed))
        bookkeeping = {"label": mask_unknown(labels), **_build_metadata_columns(metadata)}
        bookkeeping |= build_inferred_columns(packed, infer_signing_from_vectors(vectors.values, version))
        nonempty_names |= {column for column, values in bookkeeping.items() if values.null_count < len(values)}
        builder.append_array(feature_names, vectors.values)
        builder.append_columns(list(bookkeeping), list(bookkeeping.values()))
    if not label_batches:
        raise InputError(
            f"{name} holds no PE files, only {_format_counts(record_filter.non_pe_counts)}. "
            "dehusk audits only PE files."
        )
    table = builder.build_table()
    columns = [column for column in table.columns if column.name in nonempty_names or column.name not in bookkeeping]
    notes = [f"{name} was read as EMBER version {version} records.", *record_filter.iter_notes()]
    if version < 3:
        notes.append(format_hashing_note(entry_name))
    notes += iter_unlabelled_notes(np.concatenate(label_batches))
    notes.append(format_packing_note(np.concatenate(packed_batches), "record"))
    derived = tuple(column for column in ("packed", "packed_source", "attribute_signed") if column in nonempty_names)
    table = Table(columns, table.blocks, table.n_rows)
    return Source(name, table, notes=tuple(notes), tokens=token_counter.build_bucket_tokens(), derived=derived)


def _iter_batches(
    records: Iterator[tuple[Record, int]], version: int, entry_name: EntryName
) -> Iterator[tuple[VectorBatch, list[RecordMetadata]]]:
    """Yield the vectors and the metadata of successive batches of (record, line length) pairs."""

    def take_batch(metadata: list[RecordMetadata]) -> Iterator[Record]:
        """Yield one batch lazily, so that only one record is alive at a time, and append to `metadata`."""
        text_bytes = 0
        for record, line_bytes in islice(records, MAX_BATCH_ROWS):
            metadata.append(copy_metadata(record))
            yield record
            text_bytes += line_bytes
            if text_bytes > MAX_BATCH_TEXT_BYTES:
                return

    while True:
        metadata: list[RecordMetadata] = []
        vectors = vectorise_validated_records(take_batch(metadata), version, entry_name=entry_name)
        if not metadata:
            return
        yield vectors, metadata


def _decode_line(decoder: Any, line: Line, expected: str) -> Any:
    try:
        return decoder.decode(line.text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(
            f"{line.file_name}, line {line.number:,} is not {expected}: {error}. "
            "Remove or correct the line; if it is the last, the file may be truncated."
        ) from None


class _RecordFilter:
    """Decodes lines, keeps the first record of each PE file, and counts the excluded records."""

    def __init__(self, version: int) -> None:
        self._version, self._decoder = version, msgspec.json.Decoder(RECORD_TYPES[version])
        self._seen_keys: set[int] = set()
        self._duplicate_count = 0
        self._subset_counts: Counter[str] = Counter()
        self.non_pe_counts: Counter[str] = Counter()  # by file type

    def iter_records(self, lines: Iterable[Line]) -> Iterator[tuple[Record, int]]:
        """Yield each kept record with its line's length in bytes."""
        expected, get_subset = f"an EMBER version {self._version} record like the first", cache(parse_subset_name)
        for line in lines:
            record = _decode_line(self._decoder, line, expected)
            if record.label not in (0, 1, UNKNOWN, None):
                raise InputError(
                    f"{line.file_name}, line {line.number:,} has the label {record.label}; expected 0, 1 or -1."
                )
            record.subset = record.subset or get_subset(line.file_name)
            if not self._is_pe(record):
                self.non_pe_counts[(record.file_type or "of no stated type")[:40]] += 1
            elif not self._register_record(record):
                self._duplicate_count += 1
            else:
                self._subset_counts[(record.subset or "of no subset")[:40]] += 1
                yield record, len(line.text)

    def iter_notes(self) -> Iterator[str]:
        """Yield notes on the excluded records, and on training records mixed with other subsets."""
        if self.non_pe_counts:
            yield f"Records of files that are not PE were excluded: {_format_counts(self.non_pe_counts)}."
        if self._duplicate_count:
            yield (
                f"{self._duplicate_count:,} records repeat an earlier one's SHA-256, label and subset, "
                "and were excluded."
            )
        if "train" in self._subset_counts and len(self._subset_counts) > 1:
            yield (
                f"The rows are {_format_counts(self._subset_counts)}. A model that was trained on EMBER has seen the "
                "training rows: to audit it, supply only the test records."
            )

    def _is_pe(self, record: Record) -> bool:
        """A PE file that EMBER's parser rejected still counts, because a detector must score it."""
        if record.file_type:
            return record.file_type.lower() in PE_FILE_TYPES
        return bool(self._version < 3 or record.general.is_pe or record.general.start_bytes[:2] == tuple(b"MZ"))

    def _register_record(self, record: Record) -> bool:
        """Return False if a record with the same SHA-256, label and subset was already registered."""
        if not record.sha256:
            return True
        key = hash((record.sha256, record.label, record.subset))  # 64 bits, to bound memory for millions of rows
        is_new = key not in self._seen_keys
        self._seen_keys.add(key)
        return is_new


def _build_metadata_columns(records: Sequence[RecordMetadata]) -> dict[str, pa.Array]:
    columns = {name: [getattr(record, field) or None for record in records] for name, field in _TEXT_FIELDS.items()}
    columns["date"] = [record.appeared or _format_date(record.first_submission_date) for record in records]
    columns["family"] = [record.family or record.avclass or None for record in records]
    for name, field in _TAG_FIELDS.items():
        columns[name] = [" ".join(getattr(record, field) or ()) or None for record in records]
    return {name: pa.array(values, pa.string()) for name, values in columns.items()}


def _format_date(unix_time: float | None) -> str | None:
    return time.strftime("%Y-%m-%d", time.gmtime(unix_time)) if unix_time else None


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common(8))
