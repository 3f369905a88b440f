"""Read a sample from disk. Only regular files of at most MAX_FILE_BYTES are opened."""

import hashlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from dehusk.pe.image import MalformedFileError

MAX_FILE_BYTES = 256 << 20


def read_file(path: Path) -> bytes:
    """Return the content of `path`.

    Raises MalformedFileError if it is unreadable, too large or not a regular file. The message omits the path.
    """
    try:
        _validate_file_status(path.stat())  # checked first: open() can block on a FIFO or trigger a device
        with open(path, "rb", opener=_open_without_blocking) as file:
            return file.read(_validate_file_status(os.fstat(file.fileno())))
    except (OSError, ValueError) as error:
        if isinstance(error, MalformedFileError):
            raise
        raise MalformedFileError(
            f"cannot be read: {getattr(error, 'strerror', 'its name is not a valid path')}"
        ) from error


def _open_without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _validate_file_status(status: os.stat_result) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise MalformedFileError("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise MalformedFileError(f"too large: {status.st_size:,} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB")
    return status.st_size


def compute_digests(data: bytes, algorithms: Iterable[str], known_sha256: str | None = None) -> tuple[str, ...]:
    """Return the hexadecimal digest of `data` for each of the hashlib `algorithms`."""
    return tuple(
        known_sha256
        if known_sha256 and name == "sha256"
        else hashlib.new(name, data, usedforsecurity=False).hexdigest()
        for name in algorithms
    )
