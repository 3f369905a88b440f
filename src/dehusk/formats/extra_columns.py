"""Add columns to an existing table or source."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.core.table import BITS, Table
from dehusk.formats.builder import TableBuilder


def add_columns(table: Table, columns: Mapping[str, Any]) -> Table:
    """Return `table` with `columns` appended, each (rows,). Only the blocks that gain a column are copied."""
    if not columns:
        return table
    builder = TableBuilder()
    builder.append_columns(list(columns), list(columns.values()))
    added = builder.build_table()
    if added.n_rows != table.n_rows:
        raise InputError(f"There are {added.n_rows:,} values of {next(iter(columns))!r} for {table.n_rows:,} rows.")
    offsets = {name: len(table.blocks.get(name, ())) for name in (BITS, *added.blocks)}
    added_columns = [
        column._replace(
            position=column.position + offsets[column.block],
            missing=None if column.missing is None else column.missing + offsets[BITS],
        )
        for column in added.columns
    ]
    blocks = dict(table.blocks)
    for name, block in added.blocks.items():
        blocks[name] = np.concatenate([blocks[name], block]) if name in blocks else block
    return Table([*table.columns, *added_columns], blocks, table.n_rows)


def add_supplied_columns(source: Source, columns: Mapping[str, Any]) -> Source:
    """Return `source` with the caller's `columns`, each (rows,).

    A supplied column replaces the column of that name in `source.derived`, together with its `_source` column.
    Any other name conflict raises `InputError`.
    """
    replaced_names = {name for name in source.derived if name.removesuffix("_source") in columns}
    table = source.table
    table = Table([column for column in table.columns if column.name not in replaced_names], table.blocks, table.n_rows)
    check_name_conflicts(columns, table.column_index)
    notes = source.notes
    if replaced_names:
        notes = (*notes, "The supplied packing label replaces the inferred one.")
    derived = tuple(name for name in source.derived if name not in replaced_names)
    return replace(source, table=add_columns(table, columns), notes=notes, derived=derived)


def check_name_conflicts(new_names: Iterable[str], existing_names: Container[str]) -> None:
    """Raise `InputError` if any of `new_names` is in `existing_names`."""
    for name in new_names:
        if name in existing_names:
            raise InputError(f"The table already has a column {name!r}; pass its name instead of values.")
