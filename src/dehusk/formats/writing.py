"""Write a `Source` in the registered format that the output path's suffix selects."""

from pathlib import Path

from dehusk.core.dataset import Source
from dehusk.core.errors import InputError
from dehusk.formats import registry
from dehusk.formats.dataset_file import DATASET_FILE_WRITER
from dehusk.formats.streams import COMPRESSION_SUFFIXES, get_inner_suffix
from dehusk.formats.table_format import TableWriter
from dehusk.runtime.output import check_replaceable, write_atomically


def check_destination(path: Path) -> None:
    """Raise `InputError` if `path` has a read-only format's suffix, or is a file that dehusk did not write."""
    _select_writer(path)
    check_replaceable(path, _is_dehusk_output)


def can_store_roles(path: Path) -> bool:
    """Return whether the format that `path` selects preserves `Source.roles`."""
    return _select_writer(path).stores_roles


def write_source(source: Source, path: Path) -> None:
    """Write every column of `source` to `path` atomically. An unregistered suffix selects the dataset file format."""
    check_destination(path)
    with write_atomically(path) as temporary_path:
        _select_writer(path).write(source, temporary_path)


def _list_writers() -> list[TableWriter]:
    return [table_format.writer for table_format in registry.TABLE_FORMATS if table_format.writer]


def _select_writer(path: Path) -> TableWriter:
    suffix = path.suffix.lower()
    is_compressed = suffix in COMPRESSION_SUFFIXES
    full_suffix = get_inner_suffix(path) + suffix if is_compressed else suffix
    writers = {writer_suffix: writer for writer in _list_writers() for writer_suffix in writer.suffixes}
    if full_suffix in writers:
        return writers[full_suffix]
    # A dataset file with such a suffix would be mistaken for another format.
    if is_compressed or any(suffix in table_format.reserved_suffixes for table_format in registry.TABLE_FORMATS):
        raise InputError(f"dehusk does not write {path.name}. Use one of the suffixes {', '.join(writers)}.")
    return DATASET_FILE_WRITER


def _is_dehusk_output(path: Path) -> bool:
    return any(writer.is_dehusk_output(path) for writer in _list_writers() if writer.is_dehusk_output)
