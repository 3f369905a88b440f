"""Expand lists of imports, DLLs or API calls into presence columns.

A list is either the text of one cell, or a sequence that is spread over numbered columns, one name per cell.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array, count_words
from dehusk.core.dataset import Source
from dehusk.core.table import BITS, Column, Table
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.features.windows_api import is_api_column
from dehusk.formats.builder import MAX_COLUMNS

MAX_COLUMNS_PER_LIST = 8192
MIN_ROW_FRACTION = 0.001  # of the rows must hold a name
MAX_SMALL_TABLE_ROWS = 20  # up to here one row suffices; above, a name needs at least two
MAX_COUNTED_NAMES = 1_000_000
MAX_NAME_LENGTH = 120
MIN_SEQUENCE_COLUMNS = 3
SAMPLE_CELLS, SAMPLE_CELL_LENGTH = 50, 4000  # examined to decide whether a column holds lists
MIN_RECOGNISED_FRACTION = 0.3  # of the sampled names must be DLLs or catalogued functions
MIN_REPEATED_FRACTION = 0.2  # of the sampled names repeat within their cell in a trace, and almost none in imports

_NAME_PATTERN = re.compile(r"""[^\s,;|'"\[\]{}()]+""")
_LIBRARY_PATTERN = re.compile(r"(.+?\.(?:dll|drv|ocx|sys|exe|bpl|cpl))(?:[:!.]+(.*))?")
_NUMBERED_COLUMN_PATTERN = re.compile(r"(\D*)\d+")
_IMPORT_WORD_PATTERN = re.compile(r"import|(?<![a-z])(?:imps?|iat)(?![a-z])")
_TRACE_WORD_PATTERN = re.compile(r"call|seq|trace|dynamic")


class _Origin(Enum):
    """Where a list's functions were observed. The value is the prefix of their presence columns."""

    IMPORT_TABLE = "imp_"
    TRACE = "cape_api:"


class _ListColumns(NamedTuple):
    indices: list[int]  # the table's columns that together hold one list per row
    origin: _Origin


def expand_list_columns(source: Source) -> Source:
    """Return `source` with a flag column for each frequent name in its lists, or unchanged if it has no list.

    Names are selected by frequency alone. The list columns stay in the table, and are named in `Source.expanded`.
    """
    for list_columns in list(_find_list_columns(source.table)):
        table = source.table
        row_counts = _count_rows_by_name(table, list_columns)
        min_row_count = max(1 + (table.n_rows > MAX_SMALL_TABLE_ROWS), MIN_ROW_FRACTION * table.n_rows)
        frequent = [name for name, count in row_counts.items() if count >= min_row_count]
        max_count = min(MAX_COLUMNS_PER_LIST, MAX_COLUMNS - len(table.columns))
        selected = sorted(sorted(frequent, key=lambda name: (-row_counts[name], name))[:max_count])
        # A table that `convert` wrote already has the presence columns.
        new_names = [name for name in selected if name not in table.column_index]
        list_names = [table.columns[index].name for index in list_columns.indices]
        source = replace(
            source,
            table=_append_flags(table, new_names, _build_flags(table, list_columns, new_names)),
            derived=(*source.derived, *new_names),
            expanded=(*source.expanded, *list_names),
            notes=(*source.notes, _format_note(list_names, list_columns.origin, selected, len(row_counts))),
        )
    return source


def _find_list_columns(table: Table) -> Iterator[_ListColumns]:
    numbered: dict[str, list[int]] = defaultdict(list)  # by the name without its number
    for index, column in enumerate(table.columns):
        if not column.categories or get_bookkeeping_kind(column.name) or "export" in column.name.lower():
            continue
        cells = _sample_cells(column.categories)
        names = [name for cell in cells for name in cell]
        if sum(map(_is_recognised_name, names)) < max(1, MIN_RECOGNISED_FRACTION * len(names)):
            continue
        if 2 * sum(len(cell) > 1 for cell in cells) >= len(cells):
            repeat_count = sum(len(cell) - len(set(cell)) for cell in cells)
            yield _ListColumns([index], _infer_origin(column.name, repeat_count >= MIN_REPEATED_FRACTION * len(names)))
        elif match := _NUMBERED_COLUMN_PATTERN.fullmatch(column.name):
            numbered[match[1]].append(index)
    for prefix, indices in numbered.items():
        if len(indices) >= MIN_SEQUENCE_COLUMNS:
            # A position that few rows reach may hold no recognised name, and still belongs to the sequence.
            members = [
                index
                for index, column in enumerate(table.columns)
                if (match := _NUMBERED_COLUMN_PATTERN.fullmatch(column.name))
                and match[1] == prefix
                and (column.categories or table.get_missing_mask(index).all())
            ]
            has_functions = any(
                not _LIBRARY_PATTERN.fullmatch(name)
                for cell in _sample_cells(table.columns[indices[0]].categories or ())
                for name in cell
            )
            yield _ListColumns(members, _infer_origin(prefix, is_sequence=has_functions))


def _sample_cells(categories: Sequence[str]) -> list[list[str]]:
    """Return the lower-case names in each of about SAMPLE_CELLS evenly spaced `categories`."""
    step = max(1, len(categories) // SAMPLE_CELLS)
    return [_NAME_PATTERN.findall(text[:SAMPLE_CELL_LENGTH].lower()) for text in categories[::step]]


def _is_recognised_name(name: str) -> bool:
    if match := _LIBRARY_PATTERN.fullmatch(name):
        return bool(match[2]) or not match[1].endswith(".exe")  # a bare program name is more often a process
    return is_api_column(name)


def _infer_origin(column_name: str, is_sequence: bool) -> _Origin:
    lowered = column_name.lower()
    if _IMPORT_WORD_PATTERN.search(lowered):
        return _Origin.IMPORT_TABLE
    return _Origin.TRACE if is_sequence or _TRACE_WORD_PATTERN.search(lowered) else _Origin.IMPORT_TABLE


def _parse_cell(text: str, origin: _Origin) -> set[str]:
    """Return the names of the presence columns that the list `text` sets."""
    column_names = set()
    for name in set(_NAME_PATTERN.findall(text.lower())):
        if match := _LIBRARY_PATTERN.fullmatch(name):
            library, name = match[1], match[2] or ""
            if origin is _Origin.IMPORT_TABLE:
                column_names.add(f"dll_{library}")
            elif not name:
                column_names.add(f"cape_file_read:{library}")
        if any(map(str.isalpha, name)):  # a bare number is an ordinal, a count or padding
            column_names.add(origin.value + name)
    return {name for name in column_names if len(name) <= MAX_NAME_LENGTH}


def _iter_row_names(table: Table, list_columns: _ListColumns) -> Iterator[set[str]]:
    """Yield the presence columns that each row sets."""
    indices = [index for index in list_columns.indices if table.columns[index].categories]
    codes = [table.get_stored_values(index) for index in indices]
    categories = [table.columns[index].categories or () for index in indices]
    for start in range(0, table.n_rows, 1024):
        for row_codes in zip(*(column[start : start + 1024].tolist() for column in codes), strict=True):
            cells = {texts[code] for texts, code in zip(categories, row_codes, strict=True) if code >= 0}
            yield _parse_cell(" ".join(cells), list_columns.origin)


def _count_rows_by_name(table: Table, list_columns: _ListColumns) -> Counter[str]:
    row_counts = Counter[str]()
    for names in _iter_row_names(table, list_columns):
        row_counts.update(sorted(names))  # sorted, so that pruning does not depend on the hash seed
        if len(row_counts) > MAX_COUNTED_NAMES:
            row_counts = Counter(dict(row_counts.most_common(MAX_COUNTED_NAMES // 2)))
    return row_counts


def _build_flags(table: Table, list_columns: _ListColumns, names: Sequence[str]) -> Array:
    """Return the presence of `names` as (names, words) uint64 bits."""
    positions = {name: position for position, name in enumerate(names)}
    bits = np.zeros((len(names), count_words(table.n_rows)), np.uint64)
    for row, row_names in enumerate(_iter_row_names(table, list_columns) if names else ()):
        bits[[positions[name] for name in row_names if name in positions], row >> 6] |= np.uint64(1 << (row & 63))
    return bits


def _append_flags(table: Table, names: Sequence[str], bits: Array) -> Table:
    if not names:
        return table
    existing = np.asarray(table.blocks.get(BITS, bits[:0]))
    columns = [Column(name, BITS, position, "uint8") for position, name in enumerate(names, len(existing))]
    return Table([*table.columns, *columns], {**table.blocks, BITS: np.concatenate([existing, bits])}, table.n_rows)


def _format_note(list_names: Sequence[str], origin: _Origin, selected: Sequence[str], name_count: int) -> str:
    subject = f"The column {list_names[0]!r} was"
    if len(list_names) > 1:
        subject = f"The {len(list_names):,} columns {list_names[0]!r} to {list_names[-1]!r} were"
    content = "imports" if origin is _Origin.IMPORT_TABLE else "calls traced at run time, without their order"
    return (
        f"{subject} read as lists of {content}. The {len(selected):,} most frequent of {name_count:,} names became "
        "presence columns."
    )
