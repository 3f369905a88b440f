"""SOREL-20M: labels and dates in the SQLite database `meta.db`, and EMBER version 2 vectors in an LMDB database."""

import sqlite3
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa

from dehusk.core.arrays import Array
from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.core.table import Column, Table
from dehusk.features.ember.columns import WIDTHS, list_column_names
from dehusk.formats.builder import TableBuilder, check_row_count
from dehusk.formats.ember.dat import MAPPED_BLOCK
from dehusk.formats.ember.metadata import format_packing_note, scan_vectors
from dehusk.formats.extra_columns import add_columns
from dehusk.formats.table_format import ReadRequest, TableFormat
from dehusk.runtime.progress import track_progress

METADATA_NAME, FEATURES_NAME = "meta.db", "ember_features"
EMBER_VERSION = 2
LAST_TRAINING_TIME, FIRST_TEST_TIME = 1_543_542_570, 1_547_279_640  # of `rl_fs_t`, in Unix time
# Derived from antivirus names, so benign rows lack them. `packed` is therefore not a packing label.
TAGS = (
    *("adware", "flooder", "ransomware", "dropper", "spyware", "packed"),
    *("crypto_miner", "file_infector", "installer", "worm", "downloader"),
)
BATCH_ROWS = 4096
MAX_VALUE_BYTES = 1 << 20  # decompressed; a vector takes at most 22 KB
SIGNED_LOG_NOTE = "SOREL's own models read sign(x) * log(1 + |x|): audit them with --model-transform signed-log."
_METADATA_TYPES = {
    "sha256": pa.string(),
    "label": pa.int8(),
    "date": pa.string(),
    "subset": pa.string(),
    "positives": pa.float64(),
    "behavior": pa.string(),
}


def read_sorel(metadata_path: Path) -> Source:
    """Return the rows of the database `metadata_path` that have a vector in the adjacent `ember_features`.

    The vectors are copied to a memory-mapped temporary file, in batches. Neither database is modified or locked.
    """
    builder, subset_counts, absent_count = TableBuilder(_METADATA_TYPES), Counter[str](), 0
    with _open_features(metadata_path.with_name(FEATURES_NAME)) as transaction, tempfile.TemporaryFile() as file:
        for records in track_progress(_iter_metadata(metadata_path), f"Reading {metadata_path.name}"):
            rows = [_convert_record(record) for record in records if _copy_vector(transaction, record["sha256"], file)]
            absent_count += len(records) - len(rows)
            subset_counts.update(row["subset"] or "undated" for row in rows)
            check_row_count(subset_counts.total())
            for name, arrow_type in _METADATA_TYPES.items() if rows else ():
                builder.append_column(name, pa.array([row[name] for row in rows], arrow_type))
        if not (row_count := subset_counts.total()):
            raise InputError(f"None of the {absent_count:,} rows of {metadata_path.name} is in {FEATURES_NAME}.")
        file.flush()
        vectors = np.asarray(np.memmap(file, np.float32, "r", shape=(row_count, WIDTHS[EMBER_VERSION])))

    table, vector_metadata = builder.build_table(), scan_vectors(vectors.__getitem__, row_count, EMBER_VERSION)
    columns = [
        Column(name, MAPPED_BLOCK, index, "float32") for index, name in enumerate(list_column_names(EMBER_VERSION))
    ]
    table = Table([*columns, *table.columns], {**table.blocks, MAPPED_BLOCK: vectors.T}, row_count)
    subsets = ", ".join(f"{count:,} {subset}" for subset, count in subset_counts.most_common())
    notes = [f"{metadata_path.name} was read as SOREL-20M, with untransformed EMBER version 2 vectors: {subsets}."]
    if absent_count:
        notes.append(f"{absent_count:,} rows have no vector in {FEATURES_NAME}, and were excluded.")
    if "train" in subset_counts and len(subset_counts) > 1:
        notes.append("A model that was trained on SOREL has seen the training rows: audit it on the test rows only.")
    notes += [SIGNED_LOG_NOTE, *vector_metadata.iter_notes(EMBER_VERSION)]
    notes.append(format_packing_note(vector_metadata.packed, "vector"))
    inferred = vector_metadata.build_columns()
    name = metadata_path.resolve().parent.name if metadata_path.name == METADATA_NAME else metadata_path.name
    return Source(name, add_columns(table, inferred), notes=tuple(notes), derived=tuple(inferred))


def _iter_metadata(path: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield batches of the rows of the table `meta`, each row by column name."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            # A view is not accepted, because its query could run indefinitely.
            if not connection.execute("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'meta'").fetchone():
                raise InputError(f"{path.name} has no table 'meta'. The only SQLite layout supported is SOREL-20M's.")
            cursor = connection.execute("SELECT * FROM meta")
            names = [description[0] for description in cursor.description]
            if absent_names := [name for name in ("sha256", "is_malware", "rl_fs_t") if name not in names]:
                raise InputError(f"The table 'meta' of {path.name} has no column {absent_names[0]!r}.")
            while rows := cursor.fetchmany(BATCH_ROWS):
                yield [dict(zip(names, row, strict=True)) for row in rows]
    except sqlite3.Error as error:
        raise InputError(f"Cannot read {path.name}: {error}.") from error


@contextmanager
def _open_features(directory: Path) -> Iterator[Any]:
    """Yield a read transaction on the LMDB database in `directory`."""
    import lmdb

    data_path = directory / "data.mdb"
    if not data_path.is_file():
        raise InputError(
            f"{data_path} does not exist. The only SQLite layout supported is SOREL-20M's, which needs it."
        )
    try:
        with lmdb.open(str(directory), readonly=True, lock=False, readahead=False) as environment:
            # LMDB maps the file without checking its size, and reading past the end would crash the process.
            expected_bytes = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
            if (actual_bytes := data_path.stat().st_size) < expected_bytes:
                raise InputError(f"{data_path} is truncated: it has {actual_bytes:,} of {expected_bytes:,} bytes.")
            with environment.begin() as transaction:
                yield transaction
    except lmdb.Error as error:
        raise InputError(f"Cannot read {data_path}: {error}.") from error


def _copy_vector(transaction: Any, sha256: object, file: IO[bytes]) -> bool:
    """Append the vector of `sha256` to `file`. Return False if the database has none."""
    if not isinstance(sha256, str) or not sha256 or (value := transaction.get(sha256.encode())) is None:
        return False
    file.write(_decode_vector(value, sha256).data)
    return True


def _decode_vector(value: bytes, sha256: str) -> Array:
    try:
        content = msgspec.msgpack.decode(zlib.decompressobj().decompress(value, MAX_VALUE_BYTES))
        with np.errstate(over="ignore"):
            vector = np.array(content[0], np.float32)
    except (zlib.error, msgspec.DecodeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"The vector of {sha256} in {FEATURES_NAME} is malformed: {error}.") from None
    if vector.shape != (WIDTHS[EMBER_VERSION],):
        raise InputError(f"The vector of {sha256} has shape {vector.shape}; expected ({WIDTHS[EMBER_VERSION]},).")
    return vector


def _convert_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the values of _METADATA_TYPES for one row of `meta`."""
    label, first_seen, positives = record["is_malware"], record["rl_fs_t"], record.get("rl_ls_const_positives")
    if label not in (0, 1, None):
        raise InputError(f"{record['sha256']} has is_malware = {label!r}; expected 0 or 1.")
    date = subset = None
    if first_seen is not None:
        if not isinstance(first_seen, int | float) or not 0 <= first_seen < 1 << 33:
            raise InputError(f"{record['sha256']} has rl_fs_t = {first_seen!r}; expected seconds since 1970.")
        date = time.strftime("%Y-%m-%d", time.gmtime(first_seen))
        subset = (
            "train" if first_seen <= LAST_TRAINING_TIME else "validation" if first_seen < FIRST_TEST_TIME else "test"
        )
    return {
        "sha256": record["sha256"],
        "label": None if label is None else int(label),
        "date": date,
        "subset": subset,
        "positives": positives if isinstance(positives, int | float) else None,
        "behavior": " ".join(tag for tag in TAGS if record.get(tag)) or None,
    }


def _is_sorel_directory(path: Path) -> bool:
    return (path / METADATA_NAME).is_file() and (path / FEATURES_NAME).is_dir()


def _read_request(request: ReadRequest) -> Source:
    return read_sorel(request.path / METADATA_NAME if request.path.is_dir() else request.path)


SOREL = TableFormat(
    matches=lambda request: request.file_header.startswith(b"SQLite format 3\0") or _is_sorel_directory(request.path),
    read=_read_request,
    reserved_suffixes=(".db", ".sqlite", ".mdb"),
    is_table_directory=_is_sorel_directory,
)
