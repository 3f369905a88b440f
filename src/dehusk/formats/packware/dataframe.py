"""Reconstruct the column names and blocks of a pickled DataFrame from parsed records. The row index is ignored."""

import math
import mmap
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.errors import InputError
from dehusk.formats.builder import check_column_count
from dehusk.formats.packware.pickle_parser import Call, parse_pickle

# The allow-list, from each qualified name to the tag that the patterns below match.
ALLOWED_GLOBALS = {
    "builtins.bytearray": "bytes",
    "numpy.dtype": "dtype",
    "numpy.ndarray": "ndarray",
    "numpy.core.multiarray._reconstruct": "array",
    "numpy._core.multiarray._reconstruct": "array",
    "numpy.core.numeric._frombuffer": "buffer array",
    "numpy._core.numeric._frombuffer": "buffer array",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy._core.multiarray.scalar": "scalar",
    "pandas.StringDtype": "text type",
    "pandas.core.arrays.string_.StringDtype": "text type",
    "pandas.arrays.ArrowStringArray": "text array",
    "pandas.core.arrays.string_arrow.ArrowStringArray": "text array",
    "pyarrow.lib._restore_array": "arrow array",
    "pyarrow.lib.py_buffer": "arrow buffer",
    "pyarrow.lib.type_for_alias": "arrow type",
    "builtins.slice": "slice",
    "pandas.DataFrame": "frame",
    "pandas.core.frame.DataFrame": "frame",
    "pandas.core.internals.BlockManager": "manager",
    "pandas.core.internals.managers.BlockManager": "manager",
    "pandas._libs.internals._unpickle_block": "block",
    "pandas.core.indexes.base._new_Index": "index",
    "pandas.Index": "index type",
    "pandas.RangeIndex": "index type",
    "pandas.core.indexes.base.Index": "index type",
    "pandas.core.indexes.range.RangeIndex": "index type",
    "pandas.core.indexes.numeric.Int64Index": "index type",
    "pandas.core.indexes.numeric.UInt64Index": "index type",
    "pandas.core.indexes.numeric.Float64Index": "index type",
}
ALLOWED_DTYPE_PATTERN = re.compile(r"b1|[iu][1248]|f[248]|O[48]|[US]\d{1,4}")
MAX_CHARACTERS_PER_BYTE = 128  # above 1, because a pickle repeats a string with a two-byte reference
CELL_TYPES = {str, bool, int, float, type(None)}


class ArrayReader:
    """Converts numpy and Arrow records to one- or two-dimensional arrays, within a total size budget.

    A valid file has at least one byte per cell. An untrusted one can reference an array many times, so the total
    cell count is limited to `file_size`.
    """

    def __init__(self, file_size: int) -> None:
        self._remaining_budget = file_size

    def read_array(self, record: Any) -> Array:
        """Return the array for `record`: a read-only view of numbers, or objects that are all of CELL_TYPES."""
        match record:
            case Call("array", _, (1, shape, dtype_record, bool(is_column_major), content)):
                return self._read_numpy_array(
                    shape, _parse_dtype(dtype_record), "F" if is_column_major else "C", content
                )
            case Call("buffer array", (content, dtype_record, shape, "C" | "F" as order)):
                return self._read_numpy_array(shape, _parse_dtype(dtype_record), order, content)
            case Call("text array", _, {"_pa_array": Call("arrow array", (parts,))}):
                return self._read_arrow_strings(parts)
        raise InputError("it holds an array of an unsupported type.")

    def _consume_budget(self, size: int) -> None:
        self._remaining_budget -= size
        if self._remaining_budget < 0:
            raise InputError("its arrays declare more data than the file holds.")

    def _read_numpy_array(self, shape: Any, dtype: np.dtype[Any], order: Any, content: Any) -> Array:
        if not (isinstance(shape, tuple) and len(shape) in (1, 2) and all(map(_is_valid_length, shape))):
            raise InputError("it holds an array whose shape is not one or two non-negative 32-bit integers.")
        cell_count = math.prod(shape)
        self._consume_budget(cell_count)
        if dtype.kind == "O" and isinstance(content, list) and len(content) == cell_count:
            return self._read_object_array(content).reshape(shape)  # the list is row-major for either `order`
        if (
            dtype.kind in "biuf"
            and isinstance(content, bytes | memoryview)
            and len(content) == cell_count * dtype.itemsize
        ):
            return np.frombuffer(content, dtype).reshape(shape, order=order)
        raise InputError("it holds an array whose contents do not match its type and shape.")

    def _read_object_array(self, cells: list[Any]) -> Array:
        if not CELL_TYPES.issuperset(map(type, cells)):
            cells_by_id = {id(cell): cell for cell in cells}
            converted = {object_id: _convert_cell(cell) for object_id, cell in cells_by_id.items()}
            cells = [converted[id(cell)] for cell in cells]
        self._consume_budget(sum(len(cell) for cell in cells if type(cell) is str) // MAX_CHARACTERS_PER_BYTE)
        return np.array(cells, object)

    def _read_arrow_strings(self, parts: Any) -> Array:
        import pyarrow as pa

        match parts:
            case (Call("arrow type", ("string" | "large_string" as alias,)), length, _, offset, [*buffers], [], None):
                if _is_valid_length(length) and _is_valid_length(offset) and len(buffers) == 3:
                    contents = [_read_arrow_buffer(buffer) for buffer in buffers]
                    self._consume_budget(length + len(contents[2] or b""))
                    arrow_buffers = [None if content is None else pa.py_buffer(bytes(content)) for content in contents]
                    try:
                        array = pa.Array.from_buffers(pa.type_for_alias(alias), length, arrow_buffers, offset=offset)
                        array.validate(full=True)
                    except pa.ArrowException as error:
                        raise InputError("it holds a malformed text column.") from error
                    return np.array(array.to_pylist(), object)
        raise InputError("it holds an Arrow array that is not a string array.")


def _is_valid_length(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def _parse_dtype(record: Any) -> np.dtype[Any]:
    match record:
        case Call("dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_)) if ALLOWED_DTYPE_PATTERN.fullmatch(
            code
        ):
            return np.dtype("O" if code.startswith("O") else order + code)
    raise InputError("it holds a column that is neither text, numbers nor booleans.")


def _convert_cell(value: Any) -> Any:
    match value:
        case Call("scalar", (dtype_record, bytes(raw))) if (dtype := _parse_dtype(dtype_record)).kind != "O":
            if 0 < len(raw) == dtype.itemsize:
                value = _decode_scalar(raw, dtype)
            elif dtype.kind in "US" and not raw.strip(b"\0"):
                value = ""
    if isinstance(value, bytes):
        return repr(value)  # matches how the table writes a section name that is not text
    if type(value) not in CELL_TYPES:
        raise InputError("it holds a cell that is neither text, a number nor a boolean.")
    return value


def _decode_scalar(raw: bytes, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "U":  # numpy does not validate code points
        return raw.decode("utf-32-be" if dtype.str.startswith(">") else "utf-32-le", "replace").rstrip("\0")
    return np.frombuffer(raw, dtype)[0].item()


def _read_arrow_buffer(record: Any) -> bytes | memoryview | None:
    match record:
        case None:
            return None
        case Call("arrow buffer", (content,)):
            return _read_bytes(content)
    raise InputError("it holds a malformed text column.")


def _read_bytes(record: Any) -> bytes | memoryview:
    match record:
        case Call("bytes", ()):
            return b""
        case (bytes() | memoryview() as content) | Call("bytes", (bytes() | memoryview() as content,)):
            return content
    raise InputError("it holds an array whose contents are not bytes.")


class Block(NamedTuple):
    column_indices: Array  # (columns,) indices into the frame's names
    values: Array  # (columns, rows)


@dataclass(frozen=True)
class PickledFrame:
    names: Sequence[str]  # unique
    blocks: Sequence[Block]  # each column is in exactly one block

    @property
    def row_count(self) -> int:
        return self.blocks[0].values.shape[1]

    def get_column(self, name: str) -> Array:
        """Return the (rows,) values of the column `name`."""
        index = self.names.index(name)
        return next(values[np.argmax(indices == index)] for indices, values in self.blocks if index in indices)


def read_frame(path: Path) -> PickledFrame:
    """Return the DataFrame pickled at `path`, with its numeric blocks memory-mapped.

    The message of an `InputError` is a clause that the caller prefixes with the file name.
    """
    with path.open("rb") as file:
        if not path.stat().st_size:
            raise InputError("it is empty.")
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    labels, records = _extract_frame_records(parse_pickle(content, ALLOWED_GLOBALS))
    reader = ArrayReader(len(content))
    names = _convert_labels(reader.read_array(labels))
    blocks = [_read_block(record, len(names), reader) for record in records]
    if not names or not blocks or not blocks[0].values.shape[1]:
        raise InputError("its table is empty.")
    column_indices = np.sort(np.concatenate([block.column_indices for block in blocks]))
    if len({block.values.shape[1] for block in blocks}) > 1 or not np.array_equal(
        column_indices, np.arange(len(names))
    ):
        raise InputError("its blocks differ in row count, or do not hold each column exactly once.")
    return PickledFrame(names, blocks)


def _extract_frame_records(root: Any) -> tuple[Any, Sequence[Any]]:
    """Return the record of the column names and the records of the blocks."""
    match root:
        case Call("frame", _, {"_data": manager} | {"_mgr": manager}):
            match manager:
                case Call("manager", _, (_, _, _, {"0.14.1": {"axes": [columns, _], "blocks": [*blocks]}})) | Call(
                    "manager", ([*blocks], [columns, _], *_)
                ):
                    match columns:
                        case Call("index", (_, {"data": labels})):
                            return labels, blocks
                    raise InputError("its columns have no names.")
    raise InputError("it does not hold a pandas DataFrame.")


def _convert_labels(labels: Array) -> list[str]:
    check_column_count(labels.size)
    names = [str(label) for label in labels.ravel().tolist()]
    duplicate = next((name for name, count in Counter(names).items() if count > 1), None)
    if duplicate is not None:
        raise InputError(f"it has more than one column named {duplicate[:100]!r}.")
    return names


def _read_block(record: Any, column_count: int, reader: ArrayReader) -> Block:
    match record:
        case {"values": content, "mgr_locs": placement} | Call("block", (content, placement, _)):
            values = np.atleast_2d(reader.read_array(content))
            indices = _read_placement(placement, column_count, reader)
            if len(indices) == len(values) and (values.size or not len(indices)):
                return Block(np.asarray(indices, np.int64), values)
    raise InputError("it holds a block of columns that is empty or malformed.")


def _read_placement(record: Any, column_count: int, reader: ArrayReader) -> range | Array:
    """Return the indices of the frame's columns that a block holds."""
    match record:
        case Call("slice", (int(start), int() | None as stop, int(step))) if step:
            return range(column_count)[start:stop:step]
    indices = reader.read_array(record)
    if indices.ndim != 1 or indices.dtype.kind != "i":
        raise InputError("it holds a block whose column indices are malformed.")
    return indices
