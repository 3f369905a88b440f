"""The attributes by which rows are sliced: any table or manifest column, toolchain, wrapper, signed and month."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.data.dates import compute_months, has_dates
from dehusk.data.labels import MISSING_VALUES, CodedColumn, encode_cells, normalise_value
from dehusk.data.loading import LoadedDataset
from dehusk.data.roles import resolve_column_name
from dehusk.features.bookkeeping import normalise_name
from dehusk.schema.slices import MONTH

UNKNOWN_VALUE = "(unknown)"
OTHER_VALUE = "(other)"
MAX_VALUES = 100
MAX_NUMERIC_VALUES = 20
QUANTILE_COUNT = 10
# The columns that supply each built-in attribute, by normalised name, in order of priority.
ATTRIBUTE_COLUMNS = {
    "toolchain": ("toolchain", "toolchainname", "compiler"),
    "wrapper": ("wrapper", "wrappername", "packername", "packertype"),
    "signed": ("signed", "attributesigned", "issigned"),
}


def read_slice_columns(loaded: LoadedDataset, names: Sequence[str]) -> list[CodedColumn]:
    """Return the attributes `names` of every row or, if `names` is empty, the built-in attributes that the data have.

    No code is -1: a row without a value has UNKNOWN_VALUE. Raise InputError for a name that the data cannot supply.
    """
    if names:
        return [_read_attribute(loaded, name) for name in dict.fromkeys(names)]
    columns = []
    for name in (*ATTRIBUTE_COLUMNS, MONTH):
        with suppress(InputError):  # the user did not ask for this attribute
            columns.append(_read_attribute(loaded, name))
    return [column for column in columns if len(column.values) > 1]


def _read_attribute(loaded: LoadedDataset, name: str) -> CodedColumn:
    dataset = loaded.dataset
    manifest_names = list(loaded.samples[0].cells) if loaded.extracted and loaded.samples else []
    available = list(dict.fromkeys([*manifest_names, *dataset.table.column_index]))
    if name.lower() == MONTH:
        if not has_dates(dataset):
            raise InputError("--by month needs a column of dates, such as 'date', 'first_seen' or 'appeared'.")
        return _finish_column(MONTH, *compute_months(dataset))
    if aliases := ATTRIBUTE_COLUMNS.get(name.lower()):
        name = name.lower()
        by_alias = {normalise_name(column): column for column in reversed(available) if "'" not in column}  # no n-grams
        if (source_name := next((by_alias[alias] for alias in aliases if alias in by_alias), None)) is None:
            raise InputError(f"--by {name} needs files, or a table with a column {name!r}.")
    else:
        name = source_name = resolve_column_name(available, name, "--by")
    if source_name in manifest_names:
        _, values, codes = _read_manifest_column(loaded, source_name)
    else:
        values, codes = dataset.table.factorize_column(dataset.table.column_index[source_name])
    if name == "signed":
        values = [
            {"0": "no", "1": "yes", "false": "no", "true": "yes"}.get(normalise_value(text), text) for text in values
        ]
    return _finish_column(name, *_limit_values(values, codes))


def _read_manifest_column(loaded: LoadedDataset, name: str) -> CodedColumn:
    dataset = loaded.dataset
    cells = {sample.name: sample.cells[name] for sample in loaded.samples or ()}
    paths, path_codes = dataset.table.factorize_column(dataset.table.column_index["path"])
    return encode_cells(name, [cells.get(paths[code]) for code in path_codes.tolist()])


def _limit_values(values: Sequence[str], codes: Array) -> tuple[Sequence[str], Array]:
    """Bin a numeric column with many values into quantiles, and pool the rarest values of any other."""
    if len(values) > MAX_NUMERIC_VALUES and (numbers := _parse_numbers(values)) is not None:
        row_numbers = numbers[codes[codes >= 0]]
        edges = np.quantile(row_numbers, np.linspace(0, 1, QUANTILE_COUNT + 1)[1:-1], method="lower")
        bins = np.unique(np.searchsorted(edges, numbers), return_inverse=True)[1]
        ranges = [
            f"{numbers[bins == index].min():.10g} to {numbers[bins == index].max():.10g}"
            for index in range(bins.max() + 1)
        ]
        return ranges, np.append(bins, -1)[codes]
    if len(values) > MAX_VALUES:
        frequent = set(np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[:MAX_VALUES].tolist())
        return [value if code in frequent else OTHER_VALUE for code, value in enumerate(values)], codes
    return values, codes


def _parse_numbers(values: Sequence[str]) -> Array | None:
    try:
        numbers = np.array(values, np.float64)
    except ValueError:
        return None
    return None if np.isnan(numbers).any() else numbers


def _finish_column(name: str, values: Sequence[str], codes: Array) -> CodedColumn:
    """Merge equal values, name the missing ones, and drop those that no row has."""
    texts = [UNKNOWN_VALUE if normalise_value(value) in MISSING_VALUES else value for value in (*values, "")]
    indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    present, codes = np.unique(np.array([indices[text] for text in texts])[codes], return_inverse=True)
    distinct = list(indices)
    return CodedColumn(name, [distinct[index] for index in present], codes)
