"""The input matrix of a learner: binary columns packed as bits, followed by numeric columns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from dehusk.core.arrays import Array, count_bits, split_into_batches, take_bits, unpack_bits

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

NO_LEVEL = -1  # the level of a matrix column whose table column is not categorical


@dataclass(frozen=True)
class MatrixLayout:
    """Maps matrix columns to table columns. Flags come first; a text column is one-hot encoded, a flag per level."""

    sources: Array  # (columns,) index of the table column
    levels: Array  # (columns,) index into that column's categories, or NO_LEVEL
    n_flags: int

    def select_columns(self, columns: Array) -> MatrixLayout:
        """Return the layout of the matrix columns with the ascending indices `columns`."""
        return MatrixLayout(self.sources[columns], self.levels[columns], int(np.searchsorted(columns, self.n_flags)))


@dataclass(frozen=True)
class Matrix:
    """Column-major feature values, in the order of `layout`."""

    layout: MatrixLayout
    bits: Array  # (flags, words) uint64
    numbers: Array  # (numeric columns, rows) float32 or float64; NaN is missing, and infinities may occur

    @property
    def n_rows(self) -> int:
        return self.numbers.shape[1]

    @property
    def n_columns(self) -> int:
        return len(self.layout.sources)

    def get_column(self, index: int) -> Array:
        """Return matrix column `index` as (rows,) float64."""
        n_flags = self.layout.n_flags
        values = unpack_bits(self.bits[index], self.n_rows) if index < n_flags else self.numbers[index - n_flags]
        return values.astype(np.float64)

    def take_rows(self, rows: Array) -> Matrix:
        """Return a copy with the row indices `rows`, in that order."""
        bits = take_bits(self.bits, np.arange(len(self.bits)), rows)
        return Matrix(self.layout, bits, self.numbers.take(rows, axis=1))

    def select_columns(self, columns: Array) -> Matrix:
        """Return a copy with the matrix columns with the ascending indices `columns`."""
        layout = self.layout.select_columns(columns)
        flag_indices, numeric_indices = columns[: layout.n_flags], columns[layout.n_flags :] - self.layout.n_flags
        return Matrix(layout, self.bits[flag_indices], self.numbers[numeric_indices])

    def clip_numbers(self, dtype: DTypeLike = np.float32) -> Array:
        """Return `numbers` as `dtype`, clipped to a finite float32 range, as learners require. NaN is preserved."""
        limit = np.finfo(np.float32).max / 4  # so that the midpoint of two values cannot overflow
        return np.clip(self.numbers, -limit, limit).astype(dtype, copy=False)

    def to_dense(self) -> Array:
        """Return (rows, columns) float32, in which every value is finite or NaN."""
        dense = np.empty((self.n_rows, self.n_columns), np.float32)
        for batch in split_into_batches(len(self.bits), self.n_rows * 32):
            dense[:, batch] = unpack_bits(self.bits[batch], self.n_rows).T
        dense[:, len(self.bits) :] = self.clip_numbers().T
        return dense

    def to_sparse(self) -> csr_matrix:
        """Return (rows, columns) float32. Numeric zeros are stored explicitly, so only unset flags are absent."""
        from scipy.sparse import csc_matrix

        row_indices = [
            (np.flatnonzero(unpack_bits(self.bits[batch], self.n_rows).view(bool)) % self.n_rows).astype(np.int32)
            for batch in split_into_batches(len(self.bits), self.n_rows)
        ]
        values = np.concatenate([np.ones(sum(map(len, row_indices)), np.float32), self.clip_numbers().ravel()])
        row_indices.append(np.tile(np.arange(self.n_rows, dtype=np.int32), len(self.numbers)))
        offsets = np.cumsum(np.concatenate([[0], count_bits(self.bits), np.full(len(self.numbers), self.n_rows)]))
        return csc_matrix((values, np.concatenate(row_indices), offsets), shape=(self.n_rows, self.n_columns)).tocsr()
