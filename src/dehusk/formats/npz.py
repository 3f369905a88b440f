"""NumPy archives with a feature matrix `X` and labels `y`, as BODMAS publishes. No member is ever unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from dehusk.core.arrays import Array, split_into_batches
from dehusk.core.dataset import Roles, Source
from dehusk.core.errors import InputError
from dehusk.features.bookkeeping import get_bookkeeping_kind
from dehusk.formats.builder import TableBuilder, check_column_count
from dehusk.formats.delimited import read_text_columns
from dehusk.formats.table_format import TableFormat

# From a column of the metadata CSV to its name in the table.
_METADATA_COLUMNS = {"sha": "sha256", "sha256": "sha256", "timestamp": "date", "family": "family"}


class _ArrayHeader(NamedTuple):
    member_name: str
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype[Any]


def read_npz(path: Path) -> Source:
    """Read the archive at `path`, and the hashes, dates and families in `<stem>_metadata.csv` if that exists.

    The matrix's columns are named `f0`, `f1` and so on. Every other array with one value per row becomes a column
    that is not a model input.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(path, archive)
    except InputError:
        raise
    except (EOFError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path.name}: {error}") from error


def _read_archive(path: Path, archive: zipfile.ZipFile) -> Source:
    headers = {}
    for member_name in archive.namelist():
        if member_name.endswith(".npy"):
            with archive.open(member_name) as stream:
                headers[member_name.removesuffix(".npy")] = _read_array_header(member_name, stream)
    is_positional_pair = headers.keys() == {"arr_0", "arr_1"}  # numpy.savez(path, X, y), as SOREL-20M publishes
    matrix = headers.pop(_find_matrix_name(path, headers))
    row_count, column_count = matrix.shape
    check_column_count(column_count)
    if not row_count or not column_count:
        raise InputError(f"{path.name} is empty: it has {row_count} rows and {column_count} columns.")
    names = [f"f{index}" for index in range(column_count)]
    builder = TableBuilder(names)
    for batch, values in _iter_batches(archive, matrix):
        if matrix.is_column_major:
            builder.append_array(names[batch], values.T)
        else:
            builder.append_array(names, values)

    other_columns: dict[str, Any] = {}
    notes = []
    for name, header in headers.items():
        if header.dtype.hasobject:
            notes.append(f"The array {name!r} is pickled, and was not read.")
        elif header.shape in ((row_count,), (row_count, 1)) and header.dtype.kind in "biufUSM" and name not in names:
            values = np.concatenate([values.ravel() for _, values in _iter_batches(archive, header)])
            other_columns[name] = values.astype(str) if values.dtype.kind in "SM" else values
    if is_positional_pair and "arr_1" in other_columns and np.isin(other_columns["arr_1"], (0, 1)).all():
        other_columns = {"label": other_columns["arr_1"]}
        notes.append("The array 'arr_1' was read as the label, with 1 for malicious.")
    roles = Roles(drop=tuple(name for name in other_columns if not get_bookkeeping_kind(name)))
    if (metadata_path := path.with_name(f"{path.stem}_metadata.csv")).is_file():
        text_columns = read_text_columns(metadata_path)
        metadata = {_METADATA_COLUMNS[key]: cells for key, cells in text_columns.items() if key in _METADATA_COLUMNS}
        if metadata and all(len(cells) == row_count for cells in metadata.values()):
            other_columns = metadata | other_columns
            notes.append(f"The columns {', '.join(metadata)} are from {metadata_path.name}, row by row.")
        else:
            notes.append(f"{metadata_path.name} was not used: it does not give a hash, date or family for each row.")
    builder.append_columns(list(other_columns), list(other_columns.values()))
    return Source(path.name, builder.build_table(), roles, notes=tuple(notes))


def _find_matrix_name(path: Path, headers: dict[str, _ArrayHeader]) -> str:
    """Return the name of the feature matrix: the array `X`, or else the only array with several columns."""
    matrix_names = [name for name, header in headers.items() if len(header.shape) == 2 and header.shape[1] != 1]
    candidates = [name for name in headers if name.lower() == "x"] or matrix_names
    if len(candidates) != 1:
        listing = ", ".join(map(repr, list(headers)[:8])) or "no arrays"
        raise InputError(f"{path.name} must hold exactly one matrix, or one named X; it holds {listing}.")
    (name,) = candidates
    shape, dtype = headers[name].shape, headers[name].dtype
    if len(shape) != 2 or dtype.kind not in "biuf":
        problem = "pickled, and pickles can run code" if dtype.hasobject else f"{dtype} of shape {shape}"
        raise InputError(f"{name} in {path.name} is {problem}. Save it as a numeric matrix.")
    return name


def _read_array_header(member_name: str, stream: IO[bytes]) -> _ArrayHeader:
    """Parse a `.npy` header, leaving `stream` at the first value."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return _ArrayHeader(member_name, *read_header(stream))


def _iter_batches(archive: zipfile.ZipFile, header: _ArrayHeader) -> Iterator[tuple[slice, Array]]:
    """Yield index ranges with their (rows, columns) values, or with (columns, rows) values if column-major."""
    outer_length, inner_length = (*header.shape, 1)[:2][:: -1 if header.is_column_major else 1]
    stride_bytes = inner_length * header.dtype.itemsize
    if outer_length * stride_bytes > archive.getinfo(header.member_name).file_size:
        raise EOFError(f"{header.member_name} is shorter than its header declares")
    with archive.open(header.member_name) as stream:
        _read_array_header(header.member_name, stream)
        for batch in split_into_batches(outer_length, stride_bytes):
            batch_length = batch.stop - batch.start
            values = np.frombuffer(stream.read(batch_length * stride_bytes), header.dtype)
            yield batch, values.reshape(batch_length, inner_length).astype(header.dtype.newbyteorder("="), copy=False)


NPZ = TableFormat(
    matches=lambda request: request.path.suffix.lower() == ".npz",
    read=lambda request: read_npz(request.path),
    reserved_suffixes=(".npz",),
)
