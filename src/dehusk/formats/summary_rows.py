"""Recognise the rows of a spreadsheet that are not samples: units below the header, and totals."""

import re
from collections.abc import Sequence

import numpy as np

from dehusk.core.errors import InputError
from dehusk.core.table import Table
from dehusk.formats.number_parsing import NUMERIC_MISSING_VALUES

type Row = Sequence[str | None]

MAX_SUMMARY_ROWS = 12  # at the end of a table
MAX_UNIT_LENGTH = 30
MIN_SUMMED_VALUES = 3  # non-zero values; the sum of fewer can equal a sample's value by chance
_CAPTION_PATTERN = re.compile(
    r"(?:(?:grand |sub-?)?totals?|sums?|average|avg|mean|median|count|min(?:imum)?|max(?:imum)?|std(?:ev)?"
    r"|(?:gesamt)?summe|gesamt(?:ergebnis)?|ergebnis|total général|somme|suma|soma|totale|totaal|итого|合计|合計)"
    r"(?: ?\([^()]*\))? ?:?",
    re.IGNORECASE,
)
_NUMBER_PATTERN = re.compile(
    r"[-+\u2212]?(?:[.,]?\d[\d.,'\s]*(?:e[-+]?\d+)?%?|0x[0-9a-f]+|inf(?:inity)?)", re.IGNORECASE
)
_BLANK_VALUES = frozenset(NUMERIC_MISSING_VALUES.to_pylist())


def is_totals_row(row: Row, sample_rows: Sequence[Row]) -> bool:
    """Return whether the only text in `row` is a caption, such as "Total", that its column in `sample_rows` lacks."""
    texts = [(index, cell.strip()) for index, cell in enumerate(row) if cell and _is_text(cell)]
    if len(texts) != 1 or not _CAPTION_PATTERN.fullmatch(texts[0][1]):
        return False
    return not any(_CAPTION_PATTERN.fullmatch(cell) for cell in _list_cells(sample_rows, texts[0][0]))


def is_units_row(row: Row, sample_rows: Sequence[Row]) -> bool:
    """Return whether `row` has only short captions, at least one of them above a column of numbers in `sample_rows`."""
    has_unit = len(row) > 1 and all(_is_blank(cell or "") for cell in row)  # dashes, where no column has a unit
    for index, cell in enumerate(row):
        if not cell or _is_blank(cell):
            continue
        text, column = cell.strip(), _list_cells(sample_rows, index)
        is_error_value = text.startswith("#") and len(text) > 1  # such as #DIV/0!
        if not _is_text(text) or len(text) > MAX_UNIT_LENGTH or is_error_value or text in column:
            return False
        has_unit |= bool(column) and all(map(_NUMBER_PATTERN.fullmatch, column))
    return has_unit


def reject_uncaptioned_totals(table: Table, name: str) -> None:
    """Raise `InputError` if every number in the last row of `table`, called `name`, is the sum of its column."""
    summed_count, has_blank = 0, False
    for index, column in enumerate(table.columns):
        if table.get_missing_mask(index)[-1]:
            has_blank = True
        elif column.categories is None and not column.name.startswith("Unnamed: "):
            values = table.read_numbers([index])[0].astype(np.float64)
            with np.errstate(invalid="ignore", over="ignore"):
                if not np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-6, atol=0):
                    return
            if np.isfinite(values[-1]) and np.count_nonzero(np.nan_to_num(values[:-1])) >= MIN_SUMMED_VALUES:
                summed_count += 1
    if summed_count >= (1 if has_blank else 2):
        raise InputError(f"The last row of {name} holds the sums of its columns, and is not a sample. Delete it.")


def _is_blank(cell: str) -> bool:
    return cell.strip().lower() in _BLANK_VALUES


def _is_text(cell: str) -> bool:
    return not _is_blank(cell) and not _NUMBER_PATTERN.fullmatch(cell.strip())


def _list_cells(rows: Sequence[Row], index: int) -> list[str]:
    """Return the non-blank cells of column `index`, stripped."""
    return [cell.strip() for row in rows if index < len(row) and (cell := row[index]) and not _is_blank(cell)]
