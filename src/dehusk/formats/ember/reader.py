"""Detect whether a file or directory holds EMBER's JSONL records or `.dat` vectors, and read it."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.formats.ember.dat import find_vector_files, read_vectors
from dehusk.formats.ember.jsonl import read_records
from dehusk.formats.ember.lines import find_record_files, is_tar_archive, read_lines
from dehusk.formats.table_format import ReadRequest, TableFormat


def _find_ember_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the record files and the vector files at `path`, a file or a directory."""
    try:
        return find_record_files(path), find_vector_files(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_ember(request: ReadRequest) -> Source:
    record_paths, vector_paths = _find_ember_files(request.path)
    if record_paths:  # preferred, because records also hold metadata and the names behind the hash buckets
        source, unread_paths = read_records(request.path.resolve().name, record_paths, request.entry_name), vector_paths
    else:
        source, unread_paths = read_vectors(vector_paths[0]), vector_paths[1:]
    if not unread_paths:
        return source
    unread_names = ", ".join(path.name for path in unread_paths)
    note = f"The directory also holds {unread_names}. To read one of these, give its path."
    return replace(source, notes=(*source.notes, note))


def _is_ember_directory(directory: Path) -> bool:
    """Return whether `directory` holds EMBER files, as opposed to an unrelated log or archive among PE files."""
    record_paths, vector_paths = _find_ember_files(directory)
    # Listing a tar archive requires reading all of it, so only its file name is tested.
    return bool(vector_paths) or any(
        "ember" in path.name.lower() if is_tar_archive(path) else _starts_with_record(path) for path in record_paths
    )


def _starts_with_record(path: Path) -> bool:
    try:
        return any(b'"histogram"' in line.text for line in islice(read_lines([path]), 1))
    except InputError:
        return False


EMBER = TableFormat(
    matches=lambda request: any(_find_ember_files(request.path)),
    read=_read_ember,
    reserved_suffixes=(".jsonl", ".ndjson", ".tar", ".tgz"),
    is_table_directory=_is_ember_directory,
)
