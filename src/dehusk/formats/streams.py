"""Open a table file as a stream of delimited text, decompressing it and converting spreadsheets."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from dehusk.core.errors import InputError
from dehusk.formats.spreadsheets import SPREADSHEET_SUFFIXES, convert_to_tsv
from dehusk.formats.text_encoding import open_as_utf8

ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
COMPRESSION_SUFFIXES = (*ARROW_CODECS, ".xz", ".zip")
MAX_COMPRESSION_RATIO = 500
MIN_DECOMPRESSION_LIMIT_BYTES = 256 << 20  # output up to this size is accepted at any compression ratio


def get_inner_suffix(path: PurePath) -> str:
    """Return the lower-case suffix of `path`, ignoring a compression suffix: `.csv` for `table.CSV.gz`."""
    return (PurePath(path.stem) if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


@contextmanager
def open_table_stream(path: Path) -> Iterator[IO[bytes]]:
    """Yield the table at `path` as delimited UTF-8 text. Read errors are raised as `InputError`."""
    try:
        with _open_decompressed(path) as (stream, suffix):
            status = path.stat()
            file_version = status.st_ino, status.st_size, status.st_mtime_ns
            yield (
                io.BytesIO(_load_spreadsheet(path, file_version))
                if suffix in SPREADSHEET_SUFFIXES
                else open_as_utf8(stream)
            )
    except (EOFError, OSError, RuntimeError, UnicodeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path.name}: {error}") from error


@lru_cache(1)  # a table is opened once for its header and again for its rows
def _load_spreadsheet(path: Path, _file_version: tuple[int, ...]) -> bytes:
    """Return the spreadsheet at `path` as TSV. `_file_version` invalidates the cache when the file changes."""
    with _open_decompressed(path) as (stream, suffix):
        return convert_to_tsv(stream, suffix, path.name)


@contextmanager
def _open_decompressed(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the decompressed content of `path` and the content's lower-case suffix."""
    outer_suffix, inner_suffix = path.suffix.lower(), get_inner_suffix(path)
    with ExitStack() as stack:
        if outer_suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = [name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1:] != "/"]
            if len(members) != 1:
                raise InputError(f"{path.name} holds {len(members)} files; expected exactly 1, the table.")
            stream, inner_suffix = stack.enter_context(archive.open(members[0])), PurePath(members[0]).suffix.lower()
        elif outer_suffix == ".xz":
            stream = stack.enter_context(lzma.open(path))
        else:
            stream = stack.enter_context(pa.input_stream(path, ARROW_CODECS.get(outer_suffix)))
        yield io.BufferedReader(_SizeLimitedReader(stream, path)), inner_suffix


class _SizeLimitedReader(io.RawIOBase):
    """Guards against decompression bombs by limiting the bytes read relative to the size of the file at `path`."""

    def __init__(self, stream: Any, path: Path) -> None:
        self._stream, self._file_name = stream, path.name
        self._remaining_bytes = max(MIN_DECOMPRESSION_LIMIT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = self._stream.readinto(buffer)
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise InputError(
                f"{self._file_name} exceeds the compression ratio limit of {MAX_COMPRESSION_RATIO}. "
                "Decompress it first."
            )
        return byte_count
