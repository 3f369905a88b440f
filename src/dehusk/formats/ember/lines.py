"""Find JSONL files and iterate over their lines, with support for compression, archives and directories."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import pyarrow as pa

from dehusk.core.errors import InputError
from dehusk.formats.text_encoding import open_as_utf8

MAX_LINE_BYTES = 64 << 20
BUFFER_BYTES = 1 << 20
_JSONL_NAME_PATTERN = re.compile(r"[^.].*\.(?:jsonl|ndjson)(?:\.(?:gz|bz2|xz|zst|lz4))?", re.IGNORECASE)
_TAR_NAME_PATTERN = re.compile(r".*\.(?:tgz|tar(?:\.(?:gz|bz2|xz))?)", re.IGNORECASE)
_SUBSET_PATTERN = re.compile(r"(?<![a-z])(train|test|challenge)(?:ing)?(?![a-z])")
_READ_ERRORS = (EOFError, OSError, RuntimeError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class Line(NamedTuple):
    file_name: str
    number: int  # 1-based
    text: bytes


def parse_subset_name(file_name: str) -> str | None:
    """Return "train", "test" or "challenge" if `file_name` contains that word, else None."""
    return next(iter(_SUBSET_PATTERN.findall(file_name.lower())), None)


def is_tar_archive(path: Path) -> bool:
    """Return whether `path` has a tar archive's suffix. The content is not read."""
    return bool(_TAR_NAME_PATTERN.fullmatch(path.name))


def find_record_files(path: Path) -> list[Path]:
    """Return the JSONL files at `path`, a file or a directory, in the sorted order in which EMBER reads them.

    Archives are returned only if there is no JSONL file, which is assumed to have been extracted from them.
    """
    files = sorted(child for child in path.iterdir() if child.is_file()) if path.is_dir() else [path]
    jsonl_files = [file for file in files if _JSONL_NAME_PATTERN.fullmatch(file.name)]
    return jsonl_files or list(filter(_is_record_archive, files))


def read_lines(paths: list[Path]) -> Iterator[Line]:
    """Yield the non-blank lines of the JSONL files or archives `paths`, without byte-order marks."""
    for path in paths:
        try:
            for file_name, content in _iter_streams(path):
                stream, line_number = open_as_utf8(content), 0
                while text := stream.readline(MAX_LINE_BYTES):
                    line_number += 1
                    if len(text) == MAX_LINE_BYTES:
                        raise InputError(
                            f"{file_name}, line {line_number:,} exceeds the limit of {MAX_LINE_BYTES >> 20} MiB."
                        )
                    if not text.isspace():
                        yield Line(file_name, line_number, text.removeprefix(b"\xef\xbb\xbf"))
        except (*_READ_ERRORS, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {path.name}: {error}") from error


def _is_record_archive(path: Path) -> bool:
    if path.suffix.lower() != ".zip":
        return is_tar_archive(path)  # listing its members would require reading all of it
    try:
        with zipfile.ZipFile(path) as archive:
            return any(map(_is_jsonl_member, archive.namelist()))
    except _READ_ERRORS:
        return False


def _is_jsonl_member(member_name: str) -> bool:
    base_name = PurePosixPath(member_name).name
    return member_name.lower().endswith(".jsonl") and bool(_JSONL_NAME_PATTERN.fullmatch(base_name))


def _iter_streams(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the base name and the decompressed content of each JSONL file that `path` is or contains."""
    stream: Any
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            for member_name in sorted(filter(_is_jsonl_member, archive.namelist())):
                stream = archive.open(member_name)
                with io.BufferedReader(stream, BUFFER_BYTES) as buffered:
                    yield PurePosixPath(member_name).name, buffered
    elif is_tar_archive(path):
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile() and _is_jsonl_member(member.name) and (stream := tar.extractfile(member)):
                    yield PurePosixPath(member.name).name, stream
    else:
        stream = lzma.open(path) if path.suffix.lower() == ".xz" else pa.input_stream(path)  # noqa: SIM115
        with io.BufferedReader(stream, BUFFER_BYTES) as buffered:
            yield path.name, buffered
