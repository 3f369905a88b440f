"""Chronological ordering of date columns."""

import re
import warnings
from collections.abc import Sequence
from itertools import compress

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.data.labels import MISSING_VALUES, CodedColumn, normalise_value
from dehusk.data.selection import find_columns_of_kind
from dehusk.runtime.imports import unblock_imports

NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?")
YEAR_LAST_PATTERN = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d\d+)")
MISSING_DATE_VALUES = MISSING_VALUES | {"-1", "none", "nat"}
MIN_UNIX_SECONDS, MAX_UNIX_SECONDS = 315_532_800, 4_102_444_800  # 1980 and 2100


def rank_dates(column: str, values: Sequence[str]) -> Array:
    """Return the dense chronological rank of each of `values`, or -1 for a missing value such as "unknown".

    Raise InputError, naming `column`, if a date is invalid or ambiguous.
    """
    is_known = np.array([normalise_value(value) not in MISSING_DATE_VALUES for value in values], bool)
    ranks = np.full(len(values), -1)
    ranks[is_known] = np.unique(_parse_timestamps(column, list(compress(values, is_known))), return_inverse=True)[1]
    return ranks


def _parse_timestamps(column: str, values: Sequence[str]) -> Array:
    """Return a sortable number for each of `values`. Numeric values, such as week numbers, are used unchanged."""
    is_numeric = [bool(NUMBER_PATTERN.fullmatch(value)) for value in values]
    if all(is_numeric):
        return np.array(values, np.float64)
    if any(is_numeric):
        raise InputError(f"{column!r} mixes numbers with formatted dates. Write them all year first, as 2024-02-01.")
    unblock_imports("pandas")
    import pandas as pd

    day_first = _is_day_first(column, values)
    normalised_dates = [_convert_to_month_first(value, day_first) for value in values]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # unknown time zones shift a date by hours at most
        dates = pd.to_datetime(normalised_dates, format="mixed", utc=True, errors="coerce")
    if (is_invalid := dates.isna() | (dates.year < 1000)).any():  # "Feb-24" is parsed as year 1
        raise InputError(
            f"{column!r} contains the invalid date {values[is_invalid.argmax()]!r}. Use the format 2024-02-01."
        )
    return dates.as_unit("s").asi8


def _is_day_first(column: str, values: Sequence[str]) -> bool:
    """Infer the day and month order from all `values`, because a date such as 01/02/2024 is ambiguous."""
    parts = {value: tuple(map(int, match.groups())) for value in values if (match := YEAR_LAST_PATTERN.match(value))}
    if not parts:
        return False
    first, second, last = map(set, zip(*parts.values(), strict=True))
    day_first, month_first = max(first) > 12, max(second) > 12
    may_be_year_first = day_first and max(last) <= 31 and len(last) > len(first)
    ambiguous = [value for value, (left, middle, _) in parts.items() if left != middle]
    if ambiguous and (day_first == month_first or may_be_year_first):
        raise InputError(
            f"{column!r} contains dates such as {ambiguous[0]!r}, whose day and month order is ambiguous. "
            "Write them year first, as 2024-02-01."
        )
    return day_first


def _convert_to_month_first(value: str, day_first: bool) -> str:
    """Rewrite a year-last date as month/day/year, the order that pandas assumes. Other values are unchanged."""
    if not (match := YEAR_LAST_PATTERN.match(value)):
        return value
    month, day = match.group(1, 2)[:: -1 if day_first else 1]
    return f"{month}/{day}/{value[match.end(2) + 1 :]}"


def has_dates(dataset: Dataset) -> bool:
    return bool(find_columns_of_kind(dataset, "date"))


def compute_date_ranks(dataset: Dataset) -> Array:
    """Return (rows,) ranks of the dates on which samples were first seen; -1 if the date is unknown."""
    if not has_dates(dataset):
        raise InputError("A split by time needs a column of dates, such as 'date', 'first_seen' or 'appeared'.")
    name, values, codes = _read_date_column(dataset)
    return np.append(rank_dates(name, values), -1)[codes]


def compute_months(dataset: Dataset) -> tuple[list[str], Array]:
    """Return the distinct months as "YYYY-MM" in order, and (rows,) indices into them; -1 if the date is unknown.

    The dataset must have dates. Raise InputError if they are numbers that are not calendar dates, such as week numbers.
    """
    name, values, codes = _read_date_column(dataset)
    is_known = np.array([normalise_value(value) not in MISSING_DATE_VALUES for value in values], bool)
    known_values = list(compress(values, is_known))
    timestamps = _parse_timestamps(name, known_values)
    is_numeric = timestamps.dtype.kind == "f"
    months = _convert_numbers_to_months(name, timestamps) if is_numeric else timestamps.astype("datetime64[s]")
    month_codes = np.full(len(values) + 1, -1)
    distinct, month_codes[:-1][is_known] = np.unique(months.astype("datetime64[M]"), return_inverse=True)
    return distinct.astype(str).tolist(), month_codes[codes]


def _convert_numbers_to_months(column: str, numbers: Array) -> Array:
    """Read `numbers` as YYYYMM, YYYYMMDD, or Unix time in seconds or milliseconds. The whole column decides."""
    integers = np.minimum(numbers, 1e18).astype(np.int64)
    for divisor in (1, 100):
        years, months = np.divmod(integers // divisor, 100)
        if ((years >= 1980) & (years <= 2100) & (months >= 1) & (months <= 12)).all():
            return ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
    for divisor in (1, 1000):
        if ((integers // divisor >= MIN_UNIX_SECONDS) & (integers // divisor <= MAX_UNIX_SECONDS)).all():
            return (integers // divisor).astype("datetime64[s]")
    raise InputError(
        f"--by month needs calendar dates, and {column!r} contains numbers from {numbers.min():.12g} to "
        f"{numbers.max():.12g}. Write the dates as 2024-02-01, or slice by the column itself."
    )


def _read_date_column(dataset: Dataset) -> CodedColumn:
    """Prefer the date on which a sample was first seen, and a date to a week number."""
    name = min(find_columns_of_kind(dataset, "date"), key=lambda name: ("last" in name.lower(), "week" in name.lower()))
    return CodedColumn(name, *dataset.table.factorize_column(dataset.table.column_index[name]))
