"""Read in-memory tables: DataFrames, Arrow tables, arrays and sparse matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.errors import InputError
from dehusk.formats.builder import TableBuilder, check_column_count, check_row_count, deduplicate_names


def create_table_builder(data: Any, names: Sequence[str] | None = None) -> tuple[TableBuilder, list[str]]:
    """Copy an in-memory table into a new builder.

    Args:
        data: A (rows, columns) DataFrame, Arrow table, sparse matrix or array-like.
        names: The column names. By default those of `data`, or `f0`, `f1` and so on if it has none.

    Returns:
        The builder, and the column names after deduplication.
    """
    is_dataframe = hasattr(data, "iloc") and data.ndim == 2
    if not is_dataframe and hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        data = pa.table(data)
    elif not is_dataframe and not hasattr(data, "tocsc"):
        data = _convert_to_matrix(data)
    row_count, column_count = data.shape
    check_row_count(row_count)
    check_column_count(column_count)
    if names is None:
        names = data.columns if is_dataframe else getattr(data, "column_names", None)
    if names is None:
        names = [f"f{index}" for index in range(column_count)]
    if len(names) != column_count:
        raise InputError(f"There are {len(names):,} feature names for {column_count:,} columns.")
    names = deduplicate_names(names)
    builder = TableBuilder(names)
    if is_dataframe:
        _append_dataframe(builder, names, data)
    elif isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        builder.append_array(names, data)
    else:
        data = data.tocsc() if hasattr(data, "tocsc") else data
        for batch in split_into_batches(column_count, row_count * 8):
            if isinstance(data, pa.Table):
                builder.append_columns(names[batch], [data.column(index) for index in range(batch.start, batch.stop)])
            elif isinstance(data, np.ndarray):
                builder.append_columns(names[batch], list(data.T[batch]))
            else:
                builder.append_array(names[batch], data[:, batch].toarray())
    return builder, names


def _convert_to_matrix(data: Any) -> Array:
    if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf":
        data = np.ma.filled(data.astype(np.result_type(data.dtype, np.float32)), np.nan)
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError("The rows differ in length.") from None
    if array.ndim != 2:
        raise InputError(f"Expected rows and columns, but got {type(data).__name__} with {array.ndim} dimensions.")
    return array


def _append_dataframe(builder: TableBuilder, names: list[str], frame: Any) -> None:
    indices_by_dtype: dict[np.dtype[Any], list[int]] = {}
    for index, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            indices_by_dtype.setdefault(dtype, []).append(index)
        else:
            column = frame.iloc[:, index]
            builder.append_column(names[index], column.sparse.to_dense() if hasattr(column, "sparse") else column)
    for indices in indices_by_dtype.values():
        if len(indices) == len(names):  # to_numpy usually returns a view of a single-dtype frame
            builder.append_array(names, frame.to_numpy())
            continue
        for batch in split_into_batches(len(indices), len(frame) * 8):
            builder.append_array([names[index] for index in indices[batch]], frame.iloc[:, indices[batch]].to_numpy())
