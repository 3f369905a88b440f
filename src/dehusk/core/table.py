"""A columnar table that keeps its source's precision, in one memory-mappable block per storage type."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dehusk.core.arrays import Array, count_words, pack_bits, split_into_batches, take_bits, unpack_bits
from dehusk.core.matrix import NO_LEVEL, Matrix, MatrixLayout

if TYPE_CHECKING:
    import pandas as pd

BITS = "bits"  # the name of the block of packed binary columns
MAX_LEVELS = 255  # one-hot flags per text column


class Column(NamedTuple):
    """The name, type and storage location of one table column."""

    name: str
    block: str  # BITS, or the name of a numpy type
    position: int  # index within the block
    dtype: str  # the source's type: a numpy type's name, or "text"
    categories: tuple[str, ...] | None = None  # a text column stores indices into these; -1 is missing
    missing: int | None = None  # for integers with missing values: the position of their mask in the BITS block

    @property
    def is_flag(self) -> bool:
        """Whether the column contains only 0 and 1, with no missing values."""
        return self.block == BITS and self.missing is None


@dataclass(frozen=True)
class Table:
    """In every method, `index` and `indices` refer to `columns`, and `rows` are row indices (None for all rows)."""

    columns: Sequence[Column]
    blocks: Mapping[str, Array]  # BITS is (columns, words) uint64; the others are (columns, rows)
    n_rows: int

    @cached_property
    def column_index(self) -> dict[str, int]:
        """The index of each column, by name."""
        return {column.name: index for index, column in enumerate(self.columns)}

    def get_stored_values(self, index: int) -> Array:
        """Return column `index` as (rows,) in its storage type: numbers, or category codes for text."""
        column = self.columns[index]
        values = np.asarray(self.blocks[column.block][column.position])
        return unpack_bits(values, self.n_rows) if column.block == BITS else values

    def get_missing_mask(self, index: int) -> Array:
        """Return (rows,) bool, true where column `index` has no value."""
        column = self.columns[index]
        if column.missing is not None:
            return unpack_bits(self.blocks[BITS][column.missing], self.n_rows).view(bool)
        values = self.get_stored_values(index)
        return values < 0 if column.categories is not None else np.isnan(values)

    def factorize_column(self, index: int) -> tuple[list[str], Array]:
        """Return the distinct values of column `index` as text, and (rows,) indices into them (-1 if missing)."""
        column = self.columns[index]
        if column.categories is not None:
            return list(column.categories), self.get_stored_values(index).astype(np.int64)
        has_value = ~self.get_missing_mask(index)
        codes = np.full(self.n_rows, -1)
        distinct_values, codes[has_value] = np.unique(self.get_stored_values(index)[has_value], return_inverse=True)
        return [str(value).removesuffix(".0") for value in distinct_values.tolist()], codes

    def read_numbers(self, indices: Sequence[int] | Array, rows: Array | None = None) -> Array:
        """Return the columns `indices` as (columns, rows): float32 if that is exact, else float64.

        Missing values are NaN. A text column gives its category codes.
        """
        output_indices_by_block: dict[str, list[int]] = defaultdict(list)
        columns = [self.columns[index] for index in indices]
        for output_index, column in enumerate(columns):
            output_indices_by_block[column.block].append(output_index)
        dtype = np.result_type(np.float32, *(block for block in output_indices_by_block if block != BITS))
        numbers = np.empty((len(columns), self.n_rows if rows is None else len(rows)), dtype)
        for block, output_indices in output_indices_by_block.items():
            for batch in split_into_batches(len(output_indices), numbers.shape[1] * 8):
                positions = np.array([columns[output_index].position for output_index in output_indices[batch]])
                numbers[output_indices[batch]] = self._read_block(block, positions, rows)
        for output_index, column in enumerate(columns):
            if column.missing is not None:
                is_missing = self._read_block(BITS, np.array([column.missing]), rows)[0].view(bool)
                numbers[output_index, is_missing] = np.nan
            elif column.categories is not None:
                numbers[output_index, numbers[output_index] < 0] = np.nan
        return numbers

    def to_dataframe(self, indices: Sequence[int] | Array, rows: Array | None = None) -> pd.DataFrame:
        """Return the columns `indices` with the source's values and types.

        An integer column with missing values becomes float64, as it does when pandas reads it.
        """
        import pandas as pd

        columns = [self.columns[index] for index in indices]
        output_indices_by_type: dict[tuple[str, str], list[int]] = defaultdict(list)
        frames = []
        for output_index, column in enumerate(columns):
            if column.categories is not None:
                codes = self._read_block(column.block, np.array([column.position]), rows)[0]
                frames.append(pd.DataFrame({output_index: np.array([*column.categories, np.nan], object)[codes]}))
            elif column.missing is not None:
                values = self.read_numbers([indices[output_index]], rows)[0]
                frames.append(pd.DataFrame({output_index: values.astype(np.float64)}))
            else:
                output_indices_by_type[column.block, column.dtype].append(output_index)
        for (block, dtype), output_indices in output_indices_by_type.items():
            positions = np.array([columns[output_index].position for output_index in output_indices])
            values = self._read_block(block, positions, rows)
            frames.append(pd.DataFrame(values.astype(dtype, copy=False).T, columns=output_indices, copy=False))
        frame = pd.concat(frames, axis=1)[list(range(len(columns)))]
        return frame.set_axis([column.name for column in columns], axis=1)

    def take_rows(self, rows: Array) -> Table:
        """Return an in-memory copy with the row indices `rows`, in that order."""
        blocks = {
            name: take_bits(np.asarray(block), np.arange(len(block)), rows)
            if name == BITS
            else np.asarray(block).take(rows, axis=1)
            if block.flags.c_contiguous
            else np.asarray(block)[:, rows]
            for name, block in self.blocks.items()
        }
        return Table(self.columns, blocks, len(rows))

    def replace_columns(self, donor: Table, indices: Array) -> Table:
        """Return a copy whose columns `indices` come from `donor`, which must have the same columns and row count."""
        positions_by_block: dict[str, list[int]] = defaultdict(list)
        for index in indices.tolist():
            column = self.columns[index]
            positions_by_block[column.block].append(column.position)
            if column.missing is not None:
                positions_by_block[BITS].append(column.missing)
        blocks = dict(self.blocks)
        for name, positions in positions_by_block.items():
            blocks[name] = blocks[name].copy()
            blocks[name][positions] = donor.blocks[name][positions]
        return Table(self.columns, blocks, self.n_rows)

    def build_layout(self, indices: Sequence[int] | Array) -> MatrixLayout:
        """Return the matrix layout of the columns `indices`.

        A text column gets a flag for each of its MAX_LEVELS most frequent values that occur at least twice. Labels
        are not used.
        """
        flag_entries, level_entries, numeric_entries = [], [], []
        for index in indices:
            column = self.columns[index]
            if column.categories is not None:
                counts = np.bincount(self.get_stored_values(index).astype(np.int64) + 1)[1:]
                levels = [level for level in np.argsort(-counts, kind="stable")[:MAX_LEVELS] if counts[level] > 1]
                level_entries += [(index, level) for level in sorted(levels)]
            elif column.is_flag:
                flag_entries.append((index, NO_LEVEL))
            else:
                numeric_entries.append((index, NO_LEVEL))
        entries = np.array(flag_entries + level_entries + numeric_entries, np.int64).reshape(-1, 2)
        return MatrixLayout(entries[:, 0], entries[:, 1], len(flag_entries) + len(level_entries))

    def build_matrix(self, layout: MatrixLayout, rows: Array | None = None) -> Matrix:
        """Return the learner input for `rows`, with the columns of `layout`."""
        sources, levels = layout.sources[: layout.n_flags], layout.levels[: layout.n_flags]
        bits = np.empty((layout.n_flags, count_words(self.n_rows if rows is None else len(rows))), np.uint64)
        is_stored_flag = levels == NO_LEVEL
        if is_stored_flag.any():
            positions = np.array([self.columns[source].position for source in sources[is_stored_flag].tolist()])
            block = np.asarray(self.blocks[BITS])
            bits[is_stored_flag] = block[positions] if rows is None else take_bits(block, positions, rows)
        for source in np.unique(sources[~is_stored_flag]):
            codes = self.get_stored_values(source) if rows is None else self.get_stored_values(source)[rows]
            bits[sources == source] = pack_bits(codes == levels[sources == source, None])
        return Matrix(layout, bits, self.read_numbers(layout.sources[layout.n_flags :], rows))

    def _read_block(self, block: str, positions: Array, rows: Array | None) -> Array:
        """Return (len(positions), rows) values of `block`, with bits unpacked."""
        values = np.asarray(self.blocks[block])
        if block != BITS:
            if rows is None or (len(rows) == self.n_rows and np.array_equal(rows, np.arange(self.n_rows))):
                return values[positions]
            if values.flags.c_contiguous and self.n_rows <= 4 * len(rows):
                return values[positions].take(rows, axis=1)
            return values[np.ix_(positions, rows)]
        if rows is None:
            return unpack_bits(values[positions], self.n_rows)
        return (values[positions].view(np.uint8).take(rows >> 3, axis=1) >> (rows & 7).astype(np.uint8)) & 1


def replace_numbers(table: Table, indices: Sequence[int], values: Array, *, keep_flags: bool) -> Table:
    """Return a copy of `table` whose columns `indices` contain `values`, of shape (len(indices), rows).

    A column whose storage type cannot represent its new values moves to the float64 block. With `keep_flags`, a
    binary column stays binary, as a model trained on its bits requires: values are thresholded at 0.5, which is how
    a tree would split them.
    """
    columns, blocks = list(table.columns), {name: np.array(block) for name, block in table.blocks.items()}
    block_names = np.array([columns[index].block if columns[index].missing is None else "" for index in indices])
    positions = np.array([columns[index].position for index in indices])
    is_representable = np.zeros(len(indices), bool)
    for name in blocks.keys() & set(block_names.tolist()):
        members = np.flatnonzero(block_names == name)
        with np.errstate(invalid="ignore", over="ignore"):
            converted = values[members] >= 0.5 if name == BITS else values[members].astype(blocks[name].dtype)
        is_float32 = np.array([columns[indices[member]].dtype == "float32" for member in members.tolist()])
        allows_rounding = keep_flags if name == BITS else is_float32
        is_representable[members] = (converted == values[members]).all(axis=1) | allows_rounding
        blocks[name][positions[members]] = pack_bits(converted) if name == BITS else converted
    if is_representable.all():
        return Table(table.columns, blocks, table.n_rows)
    float64_block = blocks.get("float64", np.empty((0, table.n_rows)))
    for position, member in enumerate(np.flatnonzero(~is_representable).tolist(), len(float64_block)):
        columns[indices[member]] = Column(columns[indices[member]].name, "float64", position, "float64")
    blocks["float64"] = np.concatenate([float64_block, values[~is_representable]])
    return Table(columns, blocks, table.n_rows)
