"""Parallel extraction of any feature set. Rows are cached by file content, and files that fail are skipped."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dehusk.core.arrays import BATCH_BYTES
from dehusk.core.dataset import UNKNOWN, Roles, Source
from dehusk.core.errors import InputError
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import CATEGORIES, get_category
from dehusk.data.extraction.worker import ExtractedRow, RowExtractor
from dehusk.features.protocols import EncodedRow, EntryName, ExtractionOptions, Extractor, TableDecoder
from dehusk.features.registry import get_feature_set
from dehusk.features.version import get_extractor_version
from dehusk.formats.builder import TableBuilder
from dehusk.pe.signatures import get_signatures_digest
from dehusk.runtime.cache import Cache
from dehusk.runtime.isolation import Failure, Mapper, map_isolated, share_workers
from dehusk.runtime.output import write_atomically
from dehusk.runtime.progress import track_progress

MAX_BATCH_ROWS = 2048
MAX_NAMES_IN_NOTE = 20
METADATA_COLUMNS = {
    "sha256": pa.string(),
    "path": pa.string(),
    "label": pa.int8(),
    "packed": pa.int8(),
    "packed_source": pa.string(),
    "packed_by_evidence": pa.int8(),
    "packer_name": pa.string(),
    "toolchain_name": pa.string(),
    "wrapper_name": pa.string(),
    "group": pa.string(),
    "wrapper": pa.string(),
    "attribute_signed": pa.int8(),
}


@share_workers()
def extract_table(
    samples: Sequence[Sample],
    features: str | None = None,
    *,
    name: str,
    vocabulary: Sequence[str] | None = None,
    entry_name: EntryName = "original",
    jsonl: Path | None = None,
    workers: int | None = None,
    mapper: Mapper = map_isolated,
) -> Source:
    """Extract the feature set `features` from `samples` into a table called `name`, one row per file, in order.

    `features` is a registered name, or None for the default. `vocabulary` and `entry_name` are those of
    `ExtractionOptions`. If `jsonl` is set, the raw records are also written to that path. `mapper` runs the per-file
    work on up to `workers` processes. Files that fail are listed in `Source.skipped`. Raise InputError if no file
    yields a row.
    """
    get_signatures_digest()  # rejects a malformed signature file once, instead of failing on every sample
    feature_set = get_feature_set(features)
    if vocabulary is not None:
        vocabulary = [column for column in vocabulary if column not in METADATA_COLUMNS]
    extractor = feature_set.create_extractor(ExtractionOptions(vocabulary, entry_name, samples, workers, mapper))
    if not extractor.names:
        raise InputError(
            f"The vocabulary names no {feature_set.name} feature"
            + (f" (it has {_format_names(extractor.rejected_names[:3])})" if extractor.rejected_names else "")
            + f". Supply a table with {feature_set.name}'s column names, or omit --vocabulary."
        )
    has_groups = any(sample.group is not None for sample in samples)
    is_listed = {"group": has_groups, "wrapper": any(map(_get_wrapper, samples))}
    metadata_columns = [column for column in METADATA_COLUMNS if is_listed.get(column, True)]
    builder, decoder = TableBuilder([*metadata_columns, *extractor.names]), extractor.create_table_decoder()
    # A multiple of 64 rows; otherwise the builder would have to unpack each batch's flags to realign them.
    batch_size = min(MAX_BATCH_ROWS, 64 * max(1, BATCH_BYTES // (64 * len(extractor.names))))
    skipped: dict[str, str] = {}
    with ExitStack() as stack:
        jsonl_file = jsonl and stack.enter_context(stack.enter_context(write_atomically(jsonl)).open("wb"))
        for batch in batched(_extract_rows(samples, extractor, mapper, workers, skipped), batch_size, strict=False):
            metadata = [_build_row_metadata(sample, row) for sample, row in batch]
            rows = [row.features for _, row in batch]
            _append_batch(builder, decoder, metadata_columns, rows, metadata)
            if jsonl_file:
                jsonl_file.writelines(map(_serialise_record, rows, metadata, strict=True))
    return Source(
        name,
        builder.build_table(),
        Roles(label="label", packed="packed", group="group" if has_groups else None),
        skipped=skipped,
        notes=(*extractor.notes, *_describe_rejected_names(extractor.rejected_names)),
        tokens=decoder.build_bucket_tokens(),
        feature_set=feature_set.name,
    )


def _extract_rows(
    samples: Sequence[Sample], extractor: Extractor, mapper: Mapper, workers: int | None, skipped: dict[str, str]
) -> Iterator[tuple[Sample, ExtractedRow]]:
    """Yield each sample that gives a row, and add the others to `skipped`. Raise InputError if none gives a row."""
    row_extractor, row_count = RowExtractor(extractor, Cache("rows"), get_extractor_version()), 0
    outcomes = track_progress(
        mapper(row_extractor, (sample.path for sample in samples), workers=workers), "Extracting", len(samples)
    )
    for sample, (_, outcome) in zip(samples, outcomes, strict=True):
        if isinstance(outcome, Failure):
            skipped[_escape_surrogates(sample.name)] = outcome.reason
        else:
            row_count += 1
            yield sample, ExtractedRow.from_bytes(outcome)
    if not row_count:
        raise InputError(_format_failure_message(skipped))


def _append_batch(
    builder: TableBuilder,
    decoder: TableDecoder,
    metadata_columns: list[str],
    rows: list[EncodedRow],
    metadata: list[dict[str, Any]],
) -> None:
    for column in metadata_columns:
        builder.append_column(column, pa.array([values[column] for values in metadata]).cast(METADATA_COLUMNS[column]))
    categories = np.array([CATEGORIES.index(get_category(values["label"], values["packed"])) for values in metadata])
    for names, values in decoder.decode_batch(rows, categories):
        if values.dtype != np.dtype(object):
            builder.append_array(names, values)
            continue
        for column, texts in zip(names, values.T, strict=True):
            builder.append_column(column, pa.array(texts, pa.string()))


def _serialise_record(row: EncodedRow, metadata: dict[str, Any]) -> bytes:
    """Return one JSONL line. It is ASCII, because EMBER's readers open the file in the system's encoding."""
    label = UNKNOWN if metadata["label"] is None else int(metadata["label"])
    record = {"sha256": metadata["sha256"], "path": metadata["path"], "label": label, **json.loads(row.numbers)}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _describe_rejected_names(names: Sequence[str]) -> Iterator[str]:
    if names:
        remainder = f", and {len(names) - MAX_NAMES_IN_NOTE:,} more" if len(names) > MAX_NAMES_IN_NOTE else ""
        yield (
            f"{len(names):,} of the vocabulary's columns cannot be extracted from a file, and are left out:"
            f" {_format_names(names[:MAX_NAMES_IN_NOTE])}{remainder}."
        )


def _build_row_metadata(sample: Sample, row: ExtractedRow) -> dict[str, str | bool | None]:
    return {
        "sha256": row.sha256,
        "path": _escape_surrogates(sample.name),
        "label": sample.malicious,
        "packed": row.packed if sample.packed is None else sample.packed,
        "packed_source": "inferred" if sample.packed is None else "given",
        "packed_by_evidence": row.packed,
        "packer_name": row.packer,
        "toolchain_name": row.toolchain,
        "wrapper_name": row.wrapper,
        "group": sample.group and _escape_surrogates(sample.group),
        "wrapper": _get_wrapper(sample),
        "attribute_signed": row.signed,
    }


def _get_wrapper(sample: Sample) -> str | None:
    """Return the manifest's `wrapper` cell, which names the wrapper of a copy and is "none" for an original."""
    return next((cell for name, cell in sample.cells.items() if name.strip().lower() == "wrapper"), None)


def _escape_surrogates(name: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8, which table text must be."""
    return name.encode(errors="backslashreplace").decode()


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _format_failure_message(skipped: dict[str, str]) -> str:
    if not skipped:
        return "There are no files to extract. Supply a directory or a manifest that lists PE files."
    ((reason, count),) = Counter(skipped.values()).most_common(1)
    example = next(name for name in skipped if skipped[name] == reason)
    return (
        f"None of the {len(skipped):,} files produced a row. The most frequent reason"
        f" ({count:,}, such as {example!r}) is: {reason}. Supply complete, uncompressed PE files."
    )
