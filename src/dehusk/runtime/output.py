"""Write files so that an interruption, a full disk or a concurrent run corrupts nothing."""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dehusk.core.errors import InputError

LOCK_NAME = ".dehusk.lock"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block exits without an exception."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Not TemporaryDirectory: on Windows it has an owner-only ACL, which the file would inherit and keep.
        temporary_directory = path.parent / f".dehusk-{secrets.token_hex(6)}"
        temporary_directory.mkdir()
        try:
            yield temporary_directory / path.name
            (temporary_directory / path.name).replace(path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_replaceable(path: Path, is_dehusk_output: Callable[[Path], bool]) -> None:
    """Raise InputError if `path` exists, unless it is a file for which `is_dehusk_output` is true."""
    if path.exists() and not (path.is_file() and is_dehusk_output(path)):
        raise InputError(f"{path} exists, and is not known to be dehusk's own. Remove it, or choose another --out.")


def has_file_prefix(path: Path, prefix: bytes, max_offset: int = 0) -> bool:
    """Return whether the bytes `prefix` occur in the file `path` at an offset of at most `max_offset`."""
    with path.open("rb") as file:
        return prefix in file.read(len(prefix) + max_offset)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it for one run. Enter it before the work, so that an unusable path fails early."""
    lock = FileLock(directory / LOCK_NAME, timeout=0)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {directory}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the directory {directory}: {error.strerror or error}.") from error
    try:
        yield
    finally:
        lock.release()
