"""Read a `Source` from a path in any registered format, or from an in-memory table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.features.protocols import EntryName
from dehusk.formats import registry
from dehusk.formats.builder import TableBuilder
from dehusk.formats.ember.column_naming import assign_ember_names
from dehusk.formats.extra_columns import add_supplied_columns, check_name_conflicts
from dehusk.formats.in_memory import create_table_builder
from dehusk.formats.list_columns import expand_list_columns
from dehusk.formats.summary_rows import reject_uncaptioned_totals
from dehusk.formats.table_format import FILE_HEADER_BYTES, ReadRequest, TableFormat


def read_source(
    data: Any,
    column_names: Sequence[str] | None = None,
    extra_columns: Mapping[str, Any] | None = None,
    *,
    entry_name: EntryName = "original",
) -> Source:
    """Read a table without assigning roles to its columns.

    Args:
        data: A path, a `Source`, or an in-memory table that `create_table_builder` accepts.
        column_names: The names of an in-memory table's columns.
        extra_columns: Columns to append, such as labels, each with one value per row.
        entry_name: How EMBER records of versions 1 and 2 hash the entry section's name.

    Returns:
        The table. Anonymous columns whose count equals an EMBER vector's width have EMBER's names, and
        lists of imports or calls have presence columns.
    """
    extra_columns = extra_columns or {}
    if not isinstance(data, Source | str | os.PathLike):
        builder, _ = create_table_builder(data, column_names)
        return _build_source("table in memory", builder, extra_columns)
    if column_names is not None:
        raise InputError("feature_names applies only to an in-memory table; a file or a dataset has column names.")
    if isinstance(data, Source):
        _reject_extra_columns(data, extra_columns)
        return data
    path = Path(data).expanduser()
    request = ReadRequest(path, _read_file_header(path), entry_name)
    table_format = _detect_format(request)
    try:
        content = table_format.read(request)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path.name}: {error}") from error
    if isinstance(content, TableBuilder):
        source = _build_source(path.name, content, extra_columns)
        reject_uncaptioned_totals(source.table, path.name)
        return source
    if table_format.has_fixed_columns:
        _reject_extra_columns(content, extra_columns)
        return content
    return assign_ember_names(add_supplied_columns(content, extra_columns))


def is_table_directory(path: Path) -> bool:
    """Return whether `path` is a directory that holds a table, such as EMBER's records, as opposed to PE files."""
    return path.is_dir() and any(
        table_format.is_table_directory(path)
        for table_format in registry.TABLE_FORMATS
        if table_format.is_table_directory
    )


def _read_file_header(path: Path) -> bytes:
    if path.is_dir():
        return b""
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    try:
        with path.open("rb") as file:
            return file.read(FILE_HEADER_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _detect_format(request: ReadRequest) -> TableFormat:
    is_file = request.path.is_file()
    for table_format in registry.TABLE_FORMATS:
        if (is_file or table_format.is_table_directory) and table_format.matches(request):
            return table_format
    raise InputError(f"{request.path} is a directory, not a table.")  # delimited text matches every file


def _build_source(name: str, builder: TableBuilder, extra_columns: Mapping[str, Any]) -> Source:
    check_name_conflicts(extra_columns, builder.column_names)
    for column_name, values in extra_columns.items():
        builder.append_column(column_name, values)
    table = builder.build_table()
    if not table.n_rows or not table.columns:
        raise InputError(f"{name} is empty: it has {table.n_rows} rows and {len(table.columns)} columns.")
    return expand_list_columns(assign_ember_names(Source(name, table, notes=tuple(builder.notes))))


def _reject_extra_columns(source: Source, extra_columns: Mapping[str, Any]) -> None:
    if extra_columns:
        raise InputError(
            f"Columns cannot be added to {source.name}; pass a column name, not values, for {', '.join(extra_columns)}."
        )
