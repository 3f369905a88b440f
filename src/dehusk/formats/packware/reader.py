"""Read the packware table, `wild.pickle` or `wildlab.pickle`, as a `Source`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.formats.builder import TableBuilder
from dehusk.formats.packware.dataframe import PickledFrame, read_frame
from dehusk.formats.table_format import TableFormat

PICKLE_SUFFIXES = (".pickle", ".pkl")
WILD_SOURCES = ("wild", "wild-ember")
PUBLISHED_COUNTS = {"UB": 4_396, "PB": 12_647, "UM": 0, "PM": 33_681}


def read_packware_pickle(path: Path) -> Source:
    """Return every column of the rows whose `source` is in WILD_SOURCES, or of all rows if there are none.

    The row index is dropped, because it leaks each row's source.
    """
    try:
        frame = read_frame(path)
    except OSError as error:
        raise InputError(f"Cannot read {path.name}: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path.name}: {error}") from error
    rows, selection_notes = _select_wild_rows(frame)
    table = _build_table(frame, rows)
    return Source(path.stem, table, notes=(*selection_notes, *_compare_published_counts(table)))


def _select_wild_rows(frame: PickledFrame) -> tuple[Array | None, list[str]]:
    """Return the row indices to keep, or None for all rows, and notes on the selection."""
    if "source" not in frame.names:
        return None, []
    rows = np.flatnonzero([source in WILD_SOURCES for source in frame.get_column("source").tolist()])
    if len(rows) == frame.row_count:
        return None, []
    if not len(rows):
        return None, ["No row's source is wild or wild-ember, so all rows were kept."]
    return rows, [f"Only the {len(rows):,} of {frame.row_count:,} rows whose source is wild or wild-ember were kept."]


def _build_table(frame: PickledFrame, rows: Array | None) -> Table:
    builder = TableBuilder(frame.names)
    for block in frame.blocks:
        for batch in split_into_batches(len(block.column_indices), frame.row_count * block.values.itemsize):
            names = [frame.names[index] for index in block.column_indices[batch]]
            values = block.values[batch] if rows is None else block.values[batch].take(rows, axis=1)
            if values.dtype == object:
                builder.append_columns(names, [_convert_mixed_booleans(cells.tolist()) for cells in values])
            else:
                builder.append_array(names, values.astype(values.dtype.newbyteorder("="), copy=False).T)
    return builder.build_table()


def _convert_mixed_booleans(cells: list[object]) -> list[object]:
    """Convert booleans that are mixed with numbers to integers, so that the column is not stored as text.

    packware fills missing values with -1, so a flag column may hold True, False and -1.
    """
    cell_types = set(map(type, cells))
    if bool in cell_types and str not in cell_types and any(map(_is_number, cells)):
        return [int(cell) if isinstance(cell, bool) else cell for cell in cells]
    return cells


def _is_number(cell: object) -> bool:
    """Return whether `cell` is an int or a float, other than a boolean or NaN."""
    return type(cell) is int or (isinstance(cell, float) and not np.isnan(cell))


def _compare_published_counts(table: Table) -> Iterator[str]:
    """Yield a note unless the row count of every category equals PUBLISHED_COUNTS."""
    label_name = next((name for name in ("malicious", "benign") if name in table.column_index), None)
    if label_name is None or "packed" not in table.column_index:
        yield "The published row counts were not checked: that needs the columns packed and malicious (or benign)."
        return
    malicious, packed = table.read_numbers([table.column_index[label_name], table.column_index["packed"]])
    if label_name == "benign":
        malicious = 1 - malicious
    counts = {
        category: int(((packed == (category[0] == "P")) & (malicious == (category[1] == "M"))).sum())
        for category in PUBLISHED_COUNTS
    }
    if counts != PUBLISHED_COUNTS:
        yield (
            f"The table has {_format_counts(counts)} rows, but the published wild table has "
            f"{_format_counts(PUBLISHED_COUNTS)}."
        )


def _format_counts(counts: dict[str, int]) -> str:
    return " + ".join(f"{count:,} {category}" for category, count in counts.items() if count) or "no categorised"


PACKWARE_PICKLE = TableFormat(
    matches=lambda request: request.path.suffix.lower() in PICKLE_SUFFIXES,
    read=lambda request: read_packware_pickle(request.path),
    reserved_suffixes=PICKLE_SUFFIXES,
    has_fixed_columns=True,
)
