"""Convert a `Table` to Arrow record batches, for the writers that use Arrow."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dehusk.core.arrays import split_into_batches
from dehusk.core.table import Column, Table

WRITE_BATCH_BYTES = 512 << 20
ESTIMATED_TEXT_BYTES = 32  # per cell


def build_arrow_schema(table: Table) -> pa.Schema:
    """Return the schema of `table`, with each column's source type."""
    return pa.schema([(column.name, _get_arrow_type(column)) for column in table.columns])


def iter_record_batches(table: Table, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `table` in batches of about WRITE_BATCH_BYTES, with missing values as nulls."""
    row_bytes = sum(
        ESTIMATED_TEXT_BYTES if column.categories is not None else np.dtype(column.dtype).itemsize
        for column in table.columns
    )
    for rows in split_into_batches(table.n_rows, row_bytes, WRITE_BATCH_BYTES):
        arrays = [_convert_column(table, index, rows) for index in range(len(table.columns))]
        yield pa.record_batch(arrays, schema=schema)


def _get_arrow_type(column: Column) -> pa.DataType:
    return pa.string() if column.categories is not None else pa.from_numpy_dtype(np.dtype(column.dtype))


def _convert_column(table: Table, index: int, rows: slice) -> pa.Array:
    column, values = table.columns[index], table.get_stored_values(index)[rows]
    if column.categories is not None:
        return pa.array(column.categories, pa.string()).take(pa.array(values, mask=values < 0))
    is_nullable = column.missing is not None or values.dtype.kind == "f"
    return pa.array(values.astype(column.dtype), mask=table.get_missing_mask(index)[rows] if is_nullable else None)
