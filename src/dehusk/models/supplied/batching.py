"""Convert table rows to batches in a model's input form."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.dataset import Dataset
from dehusk.core.errors import InputError
from dehusk.core.table import Column, Table
from dehusk.models.supplied.columns import ColumnMatch, get_original_names
from dehusk.models.supplied.model import InputForm, SuppliedModel
from dehusk.runtime.imports import unblock_imports

MAX_BATCH_BYTES = 64 << 20


class InputBatcher:
    """Builds the input of `model` from the matched columns of `dataset`. `notes` lists its assumptions."""

    def __init__(self, model: SuppliedModel, dataset: Dataset, match: ColumnMatch) -> None:
        self._form, self._indices, self._options = model.form, match.columns, model.options
        self._columns = columns = [dataset.table.columns[index] for index in match.columns.tolist()]
        self.notes: list[str] = []
        if not columns:
            raise InputError(f"{dataset.source.name} has no column left to give to {model.name}.")
        names = get_original_names(dataset)
        self._names = model.stored_names or [names[index] for index in match.columns.tolist()]
        text_indices = [index for index, column in enumerate(columns) if column.categories is not None]
        self._categories: Mapping[int, Sequence[Any]] = (
            model.get_categories(text_indices) if model.get_categories else {}
        )
        unmapped = [columns[index].name for index in text_indices if index not in self._categories]
        if unmapped and model.form in (InputForm.ARRAY, InputForm.EXACT):
            if match.method == "name":
                raise InputError(
                    f"{model.name} takes {unmapped[0]!r} as a number, but it is text in the table, and the model does "
                    "not record how it was encoded. Wrap it in a function that encodes it as in training."
                )
            self.notes.append(
                f"The text column {unmapped[0]!r} is given as each value's index in sorted order, as in `to_numpy`. "
                "If it was encoded otherwise in training, wrap the model in a function."
            )
        self._is_numeric = np.array([column.categories is None for column in columns])
        self._is_numeric[list(self._categories)] = False
        dtypes = {
            "float64" if column.dtype == "text" or column.missing is not None else column.dtype for column in columns
        }
        self._source_dtype = np.result_type(*dtypes)
        self._is_single_block = (
            len({column.block for column in columns}) == 1
            and not text_indices
            and all(column.missing is None for column in columns)
        )
        self._dataset_columns = dataset.table.columns  # a table of recomputed values may have another storage layout
        self._positions = np.array([column.position for column in columns])

    def plan_batches(self, n_rows: int) -> list[slice]:
        """Return slices that partition `n_rows` rows into batches of at most MAX_BATCH_BYTES."""
        return split_into_batches(n_rows, 8 * len(self._columns), MAX_BATCH_BYTES)

    def build_batch(self, table: Table, rows: Array, sparse: bool = False) -> Any:
        """Return `rows` of `table` as a DataFrame, an array (rows, inputs) or, if `sparse`, a CSR matrix.

        The result is a copy, which the model may overwrite.
        """
        if self._form in (InputForm.TABLE, InputForm.FRAME) and not sparse:
            return self._build_frame(table, rows).set_axis(self._names, axis=1)
        numbers = self._read_numbers(table, rows)
        if self._form is not InputForm.EXACT or self._options.transform == "signed-log":
            numbers = numbers.astype(self._source_dtype if self._source_dtype.kind == "f" else np.float64, copy=False)
        for index, categories in self._categories.items():
            numbers[:, index] = _encode_categories(self._columns[index], numbers[:, index], categories)
        if self._has_preprocessing:
            numbers[:, self._is_numeric] = self._preprocess(numbers[:, self._is_numeric])
        if not sparse:
            return numbers
        from scipy.sparse import csr_matrix

        return csr_matrix(numbers)

    @property
    def _has_preprocessing(self) -> bool:
        missing = self._options.missing
        return self._options.transform == "signed-log" or (missing is not None and not np.isnan(missing))

    def _preprocess(self, numbers: Array) -> Array:
        """Apply --missing, and then --model-transform."""
        if self._options.missing is not None:
            numbers = np.where(numbers == self._options.missing, np.nan, numbers)
        if self._options.transform == "signed-log":  # rounded as for the owner, who computes in the source's precision
            is_float32 = self._source_dtype == np.float32
            numbers = apply_signed_log(numbers.astype(np.float32 if is_float32 else np.float64, copy=False))
        return numbers

    def _build_frame(self, table: Table, rows: Array) -> Any:
        unblock_imports("pandas")
        import pandas as pd

        frame = table.to_dataframe(self._indices, rows)
        if self._has_preprocessing:
            numbers = self._preprocess(table.read_numbers(self._indices[self._is_numeric], rows).T)
            numeric = pd.DataFrame(numbers.astype(np.float64), columns=frame.columns[self._is_numeric])
            frame = pd.concat([numeric, frame.loc[:, ~self._is_numeric]], axis=1)[frame.columns]
        for index, categories in self._categories.items():
            codes = _encode_categories(
                self._columns[index], table.read_numbers(self._indices[[index]], rows)[0], categories
            )
            frame.isetitem(index, pd.Categorical.from_codes(np.nan_to_num(codes, nan=-1).astype(int), categories))
        return frame

    def _read_numbers(self, table: Table, rows: Array) -> Array:
        block = np.asarray(table.blocks[self._columns[0].block]).T
        is_single_block = self._is_single_block and table.columns is self._dataset_columns
        if is_single_block and block.dtype.kind == "f" and block.flags.c_contiguous:  # row-major, as in a .dat file
            is_whole_block = np.array_equal(self._positions, np.arange(block.shape[1]))
            return block[rows] if is_whole_block else block[np.ix_(rows, self._positions)]
        return table.read_numbers(self._indices, rows).T


def apply_signed_log(values: Array) -> Array:
    """Return sign(x) * log(1 + |x|) for each of `values`, the scaling of SOREL-20M's EMBER features."""
    return np.sign(values) * np.log1p(np.abs(values))


def _encode_categories(column: Column, values: Array, model_categories: Sequence[Any]) -> Array:
    """Return (rows,): the index in `model_categories` of each of `values`; NaN for an unseen value, as in pandas."""
    is_present = ~np.isnan(values)
    distinct, inverse = np.unique(values[is_present], return_inverse=True)
    # A reader may have parsed "1" as a number or formatted a date as text, so categories are compared as strings.
    code_by_text = {_format_category(category): code for code, category in enumerate(model_categories)}
    categories = [column.categories[int(index)] for index in distinct] if column.categories else distinct.tolist()
    if column.dtype == "bool":
        categories = [bool(category) for category in categories]
    distinct_codes = np.array([code_by_text.get(_format_category(category), np.nan) for category in categories], float)
    codes = np.full(len(values), np.nan)
    codes[is_present] = distinct_codes[inverse]
    return codes


def _format_category(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
