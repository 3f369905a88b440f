"""Parquet and Feather files, read in batches of columns."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dehusk.core.arrays import split_into_batches
from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.formats.arrow_conversion import build_arrow_schema, iter_record_batches
from dehusk.formats.builder import TableBuilder, check_row_count, deduplicate_names, is_text_list
from dehusk.formats.table_format import TableFormat, TableWriter
from dehusk.runtime.progress import track_progress

READ_BATCH_BYTES = 512 << 20  # at 8 bytes per cell; large, because each read's overhead grows with the column count
PARQUET_METADATA_KEY = b"dehusk"  # marks the files that dehusk wrote


def read_parquet(path: Path) -> TableBuilder:
    """Return a builder that holds every column of the Parquet file at `path`."""
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        if nested_names := [
            field.name for field in schema if pa.types.is_nested(field.type) and not is_text_list(field.type)
        ]:
            raise InputError(
                f"Column {nested_names[0]!r} of {path.name} holds nested values; cells must be numbers or text."
            )
        # Columns are selected by index, because names may repeat.
        return _read_in_batches(path, schema.names, file.metadata.num_rows, file.reader.read_all)


def read_feather(path: Path) -> TableBuilder:
    """Return a builder that holds every column of the Feather 2 file at `path`."""
    with pa.memory_map(str(path)) as file:

        def read_columns(indices: list[int]) -> pa.Table:
            return pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=indices)).read_all()

        return _read_in_batches(path, pa.ipc.open_file(file).schema.names, len(read_columns([0])), read_columns)


def write_parquet(source: Source, path: Path) -> None:
    """Write the table of `source` to `path`, with PARQUET_METADATA_KEY in the schema's metadata."""
    schema = build_arrow_schema(source.table).with_metadata({PARQUET_METADATA_KEY: b"1"})
    with pq.ParquetWriter(path, schema, compression="zstd", write_statistics=False) as writer:
        for batch in iter_record_batches(source.table, schema):
            writer.write_batch(batch)


def _read_in_batches(
    path: Path, names: list[str], row_count: int, read_columns: Callable[[list[int]], pa.Table]
) -> TableBuilder:
    check_row_count(row_count)
    names = deduplicate_names(names)
    builder = TableBuilder(names)
    batches = split_into_batches(len(names), 8 * row_count, READ_BATCH_BYTES)
    for batch in track_progress(batches, f"Reading {path.name}", len(batches)):
        builder.append_columns(names[batch], read_columns(list(range(batch.start, batch.stop))).columns)
    pa.default_memory_pool().release_unused()
    return builder


def _is_dehusk_parquet(path: Path) -> bool:
    try:
        return PARQUET_METADATA_KEY in (pq.read_metadata(path).metadata or {})
    except pa.ArrowInvalid:
        return False


PARQUET = TableFormat(
    matches=lambda request: request.file_header.startswith(b"PAR1"),
    read=lambda request: read_parquet(request.path),
    writer=TableWriter((".parquet",), write_parquet, _is_dehusk_parquet),
)
FEATHER = TableFormat(
    matches=lambda request: request.file_header.startswith(b"ARROW1"),
    read=lambda request: read_feather(request.path),
    reserved_suffixes=(".feather", ".arrow"),
)
