"""The interface that a table format implements. `registry.TABLE_FORMATS` lists the implementations."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dehusk.core.dataset import Source
from dehusk.features.protocols import EntryName
from dehusk.formats.builder import TableBuilder

FILE_HEADER_BYTES = 64


@dataclass(frozen=True)
class ReadRequest:
    """A path to read, with the options that readers accept."""

    path: Path  # an existing regular file or directory
    file_header: bytes  # up to the first FILE_HEADER_BYTES bytes of the file; empty for a directory
    entry_name: EntryName  # how EMBER records of versions 1 and 2 hash the entry section's name


@dataclass(frozen=True)
class TableWriter:
    """The output half of a table format.

    Attributes:
        suffixes: The lower-case output suffixes that select this writer, including any compression suffix.
        write: Writes a source to a temporary path that has the destination's file name.
        is_dehusk_output: Tests whether this writer produced an existing file, which may then be overwritten.
            None if the format cannot record that.
        stores_roles: Whether the file preserves `Source.roles`.
    """

    suffixes: tuple[str, ...]
    write: Callable[[Source, Path], None]
    is_dehusk_output: Callable[[Path], bool] | None = None
    stores_roles: bool = False


@dataclass(frozen=True)
class TableFormat:
    """A file format that dehusk reads, and optionally writes.

    Attributes:
        matches: Tests whether a request's path is in this format.
        read: Reads a matching request. A format that holds only named columns returns its `TableBuilder`, so that
            the caller's extra columns are appended without copying blocks. Any other returns a `Source`.
        reserved_suffixes: The lower-case suffixes of this format. No dataset file is written with one of them.
        writer: None for a read-only format.
        is_table_directory: Tests whether a directory holds a table in this format, as opposed to PE files.
            If None, `matches` and `read` never receive a directory.
        has_fixed_columns: If true, extra columns are rejected and anonymous columns are never renamed.
    """

    matches: Callable[[ReadRequest], bool]
    read: Callable[[ReadRequest], Source | TableBuilder]
    reserved_suffixes: tuple[str, ...] = ()
    writer: TableWriter | None = None
    is_table_directory: Callable[[Path], bool] | None = None
    has_fixed_columns: bool = False
