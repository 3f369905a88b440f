"""Build a `Table` incrementally, with memory use that does not depend on the table's size."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, KeysView, Sequence
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dehusk.core.arrays import BATCH_BYTES, Array, count_words, pack_bits, split_into_batches, unpack_bits
from dehusk.core.errors import InputError
from dehusk.core.table import BITS, Column, Table
from dehusk.formats.storage_types import find_narrowest_dtypes, pack_flags

MAX_COLUMNS = 500_000
MAX_ROWS = 50_000_000
TEXT_DTYPE = "text"
FIRST_TEXT_CODE = 2  # 0 is missing; skipping 1 keeps a text column from being stored as flags


class _Chunk(NamedTuple):
    """Consecutive rows of several vectors, written to the spool file with one storage type."""

    vector_ids: Array  # (vectors,)
    first_row: int
    row_count: int
    block_name: str
    spool_offset: int


class TableBuilder:
    """Accumulates column values in a temporary spool file, then copies them into the narrowest blocks.

    Every `append_*` call adds rows to the end of its columns. Columns are ordered by first mention, starting with
    `names`. A *vector* is one stored sequence: a column's values, or the mask of its missing values.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._spool: IO[bytes] = tempfile.SpooledTemporaryFile(BATCH_BYTES)  # noqa: SIM115 (closed by build_table)
        self.notes: list[str] = []  # the reader's sentences for the report
        self._chunks: list[_Chunk] = []
        self._vector_ids: dict[tuple[str, bool], int] = {}  # by (column name, is_mask)
        self._row_counts: dict[str, int] = dict.fromkeys(names, 0)
        self._source_dtypes: dict[str, frozenset[str]] = defaultdict(frozenset)
        self._text_codes: dict[str, dict[str, int]] = {}
        check_column_count(len(self._row_counts))

    def __del__(self) -> None:
        self._spool.close()

    @property
    def column_names(self) -> KeysView[str]:
        return self._row_counts.keys()

    def append_column(self, name: str, values: Any) -> None:
        """Append `values`, an Arrow array or anything convertible to one, to the column `name`. None is missing."""
        self.append_columns([name], [values])

    def append_columns(self, names: Sequence[str], columns: Sequence[Any]) -> None:
        """Append each of `columns` to the column at the same index of `names`, as `append_column` does."""
        groups: dict[tuple[np.dtype[Any], int, int], list[tuple[str, Array]]] = defaultdict(list)
        for name, column in zip(names, columns, strict=True):
            first_row = self._row_counts.setdefault(name, 0)
            if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
                values = column
            else:
                values = self._encode_column(name, _convert_to_arrow(name, column))
            groups[values.dtype, len(values), first_row].append((name, values))
        for group in groups.values():
            self.append_array([name for name, _ in group], np.array([values for _, values in group]).T)

    def append_array(self, names: Sequence[str], values: Array, source_dtype: str | None = None) -> None:
        """Append a matrix to columns that currently have equal row counts.

        Args:
            names: The name of each column of `values`.
            values: (rows, columns) numbers or booleans.
            source_dtype: The type to record as `Column.dtype`; by default that of `values`.
        """
        first_rows = {self._row_counts.setdefault(name, 0) for name in names}
        check_column_count(len(self._row_counts))
        if not first_rows:
            return
        (first_row,) = first_rows
        check_row_count(first_row + len(values))
        dtype = source_dtype or values.dtype.name
        self._row_counts.update(dict.fromkeys(names, first_row + len(values)))
        for name in names:
            self._source_dtypes[name] = _add_dtype(self._source_dtypes[name], dtype)
        self._write_chunks(np.array([self._register_vector(name) for name in names]), first_row, values)

    def build_table(self) -> Table:
        """Return the table and close the spool file. Raises `InputError` if the columns differ in length."""
        row_counts = set(self._row_counts.values()) or {0}
        if len(row_counts) > 1:
            raise InputError(f"The columns differ in length: from {min(row_counts):,} to {max(row_counts):,} rows.")
        (row_count,) = row_counts
        block_names, positions = self._assign_blocks()
        blocks = {
            str(block_name): _allocate_block(str(block_name), int(vector_count), row_count)
            for block_name, vector_count in zip(*np.unique(block_names, return_counts=True), strict=True)
        }
        for chunk in self._chunks:
            self._copy_chunk(chunk, blocks, block_names[chunk.vector_ids], positions[chunk.vector_ids])
        self._spool.close()
        block_name_list, position_list = block_names.tolist(), positions.tolist()
        columns = []
        for name in self._row_counts:
            vector_id, mask_id = self._vector_ids[name, False], self._vector_ids.get((name, True))
            block_name = block_name_list[vector_id]
            mask_position = None if mask_id is None else position_list[mask_id]
            dtype = _promote_dtypes(self._source_dtypes[name])
            if (dtype, block_name) == ("float64", "uint64"):  # numpy promotes int64 with uint64 to a lossy float64
                dtype = "uint64"
            column = Column(name, block_name, position_list[vector_id], dtype, None, mask_position)
            columns.append(self._sort_categories(column, blocks) if name in self._text_codes else column)
        return Table(columns, blocks, row_count)

    def _register_vector(self, name: str, is_mask: bool = False) -> int:
        """Return the vector's id, assigning one on first use."""
        return self._vector_ids.setdefault((name, is_mask), len(self._vector_ids))

    def _encode_column(self, name: str, column: pa.Array) -> Array:
        """Return (rows,) numbers without nulls. Text becomes codes; integer and boolean nulls go to a mask vector."""
        arrow_type = column.type
        if pa.types.is_decimal(arrow_type):
            return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if pa.types.is_floating(arrow_type):
            return column.to_numpy(zero_copy_only=False)
        if pa.types.is_null(arrow_type):
            column = column.cast(pa.bool_())
        elif not (pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)):
            return self._encode_text(name, column)
        if column.null_count:
            is_missing = column.is_null().to_numpy(zero_copy_only=False)
            mask_ids = np.array([self._register_vector(name, is_mask=True)])
            self._write_chunks(mask_ids, self._row_counts[name], is_missing[:, None])
            column = column.fill_null(pa.scalar(0).cast(column.type))
        return column.to_numpy(zero_copy_only=False)

    def _encode_text(self, name: str, column: pa.Array) -> Array:
        if is_text_list(column.type):  # `list_columns` expands the joined text
            column = pc.binary_join(column.cast(pa.list_(pa.string())), ", ")
        if pa.types.is_nested(column.type):
            raise InputError(f"Column {name!r} holds nested values ({column.type}); cells must be numbers or text.")
        if getattr(column.type, "unit", None) == "ns":  # Python's types end at microseconds
            is_duration = pa.types.is_duration(column.type)
            column = (
                column.cast(pa.duration("us"), safe=False)
                if is_duration
                else pc.floor_temporal(column, unit="microsecond")
            )
        encoded = column.dictionary_encode()
        codes = self._text_codes.setdefault(name, {})
        texts = (value.hex() if isinstance(value, bytes) else str(value) for value in encoded.dictionary.to_pylist())
        lookup = np.array([*(codes.setdefault(text, len(codes) + FIRST_TEXT_CODE) for text in texts), 0], np.int64)
        return lookup[encoded.indices.fill_null(-1).to_numpy()]

    def _write_chunks(self, vector_ids: Array, first_row: int, values: Array) -> None:
        """Write the (rows, vectors) `values` to the spool file, each vector in its narrowest storage type."""

        def write_chunk(selection: Array, block_name: str, content: Array) -> None:
            self._chunks.append(_Chunk(vector_ids[selection], first_row, len(values), block_name, self._spool.tell()))
            self._spool.write(np.ascontiguousarray(content).reshape(-1).view(np.uint8).data)

        bits, is_flag = pack_flags(values)
        write_chunk(is_flag, BITS, bits[is_flag])
        numeric_indices = np.flatnonzero(~is_flag)
        for batch in split_into_batches(len(numeric_indices), len(values) * values.itemsize):
            numbers = values.T[numeric_indices[batch]]
            dtypes = find_narrowest_dtypes(numbers)
            for dtype in np.unique(dtypes).tolist():
                selection = slice(None) if (dtypes == dtype).all() else dtypes == dtype  # a slice avoids a copy
                write_chunk(numeric_indices[batch][selection], dtype, numbers[selection].astype(dtype, copy=False))

    def _assign_blocks(self) -> tuple[Array, Array]:
        """Return, as two (vectors,) arrays, the narrowest block for all chunks of a vector and its position there."""
        text_vector_ids = [self._register_vector(name) for name in self._text_codes]
        for name in self._row_counts:
            self._register_vector(name)
        dtypes = sorted({chunk.block_name for chunk in self._chunks} - {BITS} | {"int32"})
        bitmasks = np.zeros(len(self._vector_ids), np.int64)  # bit i is set if the vector has a chunk of dtypes[i]
        for chunk in self._chunks:
            if chunk.block_name != BITS:
                bitmasks[chunk.vector_ids] |= 1 << dtypes.index(chunk.block_name)
        bitmasks[text_vector_ids] = 1 << dtypes.index("int32")
        distinct_bitmasks, inverse = np.unique(bitmasks, return_inverse=True)
        dtype_sets = [{dtype for bit, dtype in enumerate(dtypes) if mask >> bit & 1} for mask in distinct_bitmasks]
        promoted = [_promote_dtypes(frozenset(dtype_set)) if dtype_set else BITS for dtype_set in dtype_sets]
        block_names = np.array(promoted, str)[inverse]
        positions = np.zeros(len(block_names), np.int64)
        for block_name in np.unique(block_names):
            is_in_block = block_names == block_name
            positions[is_in_block] = np.arange(is_in_block.sum())
        return block_names, positions

    def _copy_chunk(self, chunk: _Chunk, blocks: dict[str, Array], block_names: Array, positions: Array) -> None:
        """Copy each vector of `chunk` from the spool file to its destination in `block_names` and `positions`."""
        dtype, length = _get_vector_layout(chunk.block_name, chunk.row_count)
        vector_bytes, is_packed = length * dtype.itemsize, chunk.block_name == BITS
        self._spool.seek(chunk.spool_offset)
        for batch in split_into_batches(len(block_names), vector_bytes * (8 if is_packed else 1)):
            vector_count = batch.stop - batch.start
            content = np.frombuffer(self._spool.read(vector_count * vector_bytes), dtype).reshape(vector_count, length)
            for block_name in np.unique(block_names[batch]):
                is_in_block = block_names[batch] == block_name
                values = content if is_in_block.all() else content[is_in_block]
                targets = positions[batch][is_in_block]
                if block_name == BITS:
                    first_word, bit_offset = divmod(chunk.first_row, 64)
                    if bit_offset:
                        values = pack_bits(np.pad(unpack_bits(values, chunk.row_count), ((0, 0), (bit_offset, 0))))
                    blocks[BITS][targets, first_word : first_word + values.shape[1]] |= values
                else:
                    values = unpack_bits(values, chunk.row_count) if is_packed else values
                    blocks[block_name][targets, chunk.first_row : chunk.first_row + chunk.row_count] = values

    def _sort_categories(self, column: Column, blocks: dict[str, Array]) -> Column:
        """Recode a text column in place by sorted category, so that codes do not depend on row or chunk order."""
        codes = self._text_codes[column.name]
        categories = tuple(sorted(codes))
        lookup = np.full(len(codes) + FIRST_TEXT_CODE, -1, np.int32)
        lookup[[codes[text] for text in categories]] = np.arange(len(categories))
        values = blocks[column.block][column.position]
        values[:] = lookup[values]
        return column._replace(dtype=TEXT_DTYPE, categories=categories, missing=None)


def check_column_count(column_count: int) -> None:
    """Raise `InputError` if `column_count` exceeds MAX_COLUMNS."""
    if column_count > MAX_COLUMNS:
        raise InputError(f"The table has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.")


def check_row_count(row_count: int) -> None:
    """Raise `InputError` if `row_count` exceeds MAX_ROWS."""
    if row_count > MAX_ROWS:
        raise InputError(f"The table exceeds the limit of {MAX_ROWS:,} rows. Use a sample of it.")


def is_text_list(arrow_type: pa.DataType) -> bool:
    """Return whether `arrow_type` is a list of strings, the only nested type that a builder accepts."""
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    return is_list and arrow_type.value_type in (pa.string(), pa.large_string())


def deduplicate_names(names: Iterable[object]) -> list[str]:
    """Return `names` as unique strings. Repeats become `name.1`, `name.2` and so on, as in pandas."""
    original_names = [str(name) for name in names]
    used_names, next_suffixes = set(original_names), Counter[str]()
    if len(used_names) == len(original_names):
        return original_names
    unique_names = []
    for name in original_names:
        candidate = name
        while next_suffixes[name] and candidate in used_names:
            candidate = f"{name}.{next_suffixes[name]}"
            next_suffixes[name] += candidate in used_names
        next_suffixes[name] += 1
        used_names.add(candidate)
        unique_names.append(candidate)
    return unique_names


def _convert_to_arrow(name: str, values: Any) -> pa.Array:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except pa.ArrowException, OverflowError:
            values = _convert_mixed_to_arrow(name, values)
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _convert_mixed_to_arrow(name: str, values: Any) -> pa.Array:
    """Convert values whose type Arrow cannot infer: to uint64 if possible, else to text."""
    try:
        return pa.array(values, pa.uint64(), from_pandas=True)  # Arrow never infers uint64
    except pa.ArrowException, OverflowError, TypeError:
        if np.ndim(values) != 1:
            raise InputError(f"Column {name!r} has {np.ndim(values)} dimensions; expected 1.") from None
        return pa.array([None if value is None or value != value else str(value) for value in values], pa.string())


@cache
def _add_dtype(dtypes: frozenset[str], dtype: str) -> frozenset[str]:
    """The result is cached, so that the columns of a wide table share a few sets."""
    return dtypes | {dtype}


@cache
def _promote_dtypes(dtypes: frozenset[str]) -> str:
    return next(iter(dtypes)) if len(dtypes) == 1 else np.result_type(bool, *dtypes).name


def _get_vector_layout(block_name: str, row_count: int) -> tuple[np.dtype[Any], int]:
    """Return the element type and element count of one vector in the block `block_name`."""
    return (np.dtype(np.uint64), count_words(row_count)) if block_name == BITS else (np.dtype(block_name), row_count)


def _allocate_block(block_name: str, vector_count: int, row_count: int) -> Array:
    """Return a zero-filled block, backed by a temporary file if it is large."""
    dtype, length = _get_vector_layout(block_name, row_count)
    block_bytes = vector_count * length * dtype.itemsize
    if block_bytes <= 4 * BATCH_BYTES:
        return np.zeros((vector_count, length), dtype)
    with tempfile.TemporaryFile() as file:  # the mapping stays valid after the file is closed
        # Writing zeros allocates disk space now, so a full disk raises OSError instead of faulting on a mapped page.
        for batch in split_into_batches(block_bytes, 1):
            file.write(bytes(batch.stop - batch.start))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=(vector_count, length))
