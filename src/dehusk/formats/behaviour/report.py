"""The tool-independent `Report` type, and size-limited JSON decoding.

An `InputError` from a report reader holds a clause, which is stored as the reason for skipping the file.
"""

import gzip
import io
import json
import mmap
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dehusk.core.errors import InputError
from dehusk.core.text import truncate_text
from dehusk.formats.text_encoding import open_as_utf8

MAX_REPORT_BYTES = 1 << 30  # decompressed
MAX_LENIENT_BYTES = 64 << 20  # for non-standard JSON, which needs the `json` module and more memory
MAX_NAME_LENGTH = 200
MAX_OBSERVATIONS_PER_KIND = 2000  # in one report
DIGEST_PATTERN = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}|[0-9a-f]{32}")


class Report(NamedTuple):
    """One tool's observations of one sample."""

    tool: str  # "CAPE", "capa" or "dynamic capa"
    version: str
    digests: list[str]  # the sample's hashes, strongest algorithm first
    observed_columns: list[str]
    excluded_columns: list[str]  # matches that are, or may be, a detection label


class Hashes(msgspec.Struct):
    sha256: str | None = None
    sha1: str | None = None
    md5: str | None = None


def extract_digests(hashes: Hashes | None, file_name: str = "") -> list[str]:
    """Return the valid digests in `hashes`, strongest first, or else the stem of `file_name` if it is a digest."""
    declared = [(value or "").lower() for value in (hashes.sha256, hashes.sha1, hashes.md5)] if hashes else []
    for candidates in (declared, [file_name.split(".")[0].lower()]):
        if digests := [value for value in candidates if DIGEST_PATTERN.fullmatch(value)]:
            return digests
    raise InputError("it has no sha256, sha1 or md5 of the sample, and its file name is not a hash")


def build_column_names(prefix: str, values: Iterable[str]) -> list[str]:
    """Return up to MAX_OBSERVATIONS_PER_KIND unique names `prefix:value`, for the non-blank `values` in lower case."""
    names: dict[str, None] = {}
    for value in values:
        if value := value.strip().lower():
            names[truncate_text(f"{prefix}:{value}", MAX_NAME_LENGTH)] = None
            if len(names) == MAX_OBSERVATIONS_PER_KIND:
                break
    return list(names)


@contextmanager
def open_report(path: Path) -> Iterator[BufferedIOBase]:
    """Yield the content of `path` as a binary stream, decompressed if it has the gzip magic number."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_json[T](path: Path, struct_type: type[T]) -> T:
    """Decode the JSON file at `path` as `struct_type`. The text is memory-mapped, and undeclared fields are skipped."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_report(path))
        if isinstance(file, gzip.GzipFile):
            compressed, file = file, stack.enter_context(tempfile.TemporaryFile())
            while file.tell() <= MAX_REPORT_BYTES and (chunk := compressed.read(1 << 20)):
                file.write(chunk)
            file.flush()
        if not 0 < (size := file.seek(0, 2)) <= MAX_REPORT_BYTES:
            raise InputError(f"it is larger than {MAX_REPORT_BYTES >> 20:,} MiB" if size else "it is empty")
        return decode_json(stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), struct_type)


def decode_json[T](text: bytes | mmap.mmap, struct_type: type[T]) -> T:
    """Decode `text` as `struct_type`, falling back to the `json` module for non-standard JSON."""
    try:
        try:
            return msgspec.json.decode(text, type=struct_type)  # type: ignore[call-overload, unused-ignore]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or len(text) > MAX_LENIENT_BYTES:
                raise
        # Python writes NaN and lone surrogates, and PowerShell redirects output as UTF-16; none is strict JSON.
        return msgspec.convert(json.loads(open_as_utf8(io.BytesIO(text[:])).read().decode("utf-8-sig")), struct_type)
    except UnicodeError:
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252") from None
    except msgspec.ValidationError as error:
        raise InputError(f"it has an unexpected structure: {truncate_text(str(error), MAX_NAME_LENGTH)}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {truncate_text(str(error), MAX_NAME_LENGTH)}") from None
