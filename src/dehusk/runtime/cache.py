"""A private, size-bounded key-value cache on disk, shared between processes. I/O errors count as cache misses."""

import hashlib
import os
import re
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 2 << 30
SHARD_COUNT = 64
BLOCK_BYTES = 4096  # minimum disk allocation of a file
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}|entry-\w+\.part")


def get_cache_directory() -> Path:
    """Return $DEHUSK_CACHE, or else `dehusk` in the platform's user cache directory."""
    if configured := os.environ.get("DEHUSK_CACHE"):
        return Path(configured).expanduser().absolute()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or "~/.cache").expanduser() / "dehusk"


class Cache:
    """The cache subdirectory `name`. Each shard is an LRU cache of `max_bytes / SHARD_COUNT` bytes."""

    def __init__(self, name: str, *, max_bytes: int = MAX_BYTES) -> None:
        self._shard_bytes = max_bytes // SHARD_COUNT
        self._free_bytes: dict[Path, int] = {}  # bytes this process may add to a shard before rescanning it
        self._directory: Path | None = None
        with suppress(OSError, RuntimeError):  # RuntimeError: the home directory is unknown
            directory = get_cache_directory() / name
            directory.parent.mkdir(0o700, parents=True, exist_ok=True)
            directory.mkdir(0o700, exist_ok=True)
            if sys.platform == "win32" or (directory.stat().st_uid == os.getuid() and not directory.is_symlink()):
                directory.chmod(0o700)
                self._directory = directory

    def get(self, key: str) -> bytes | None:
        """Return the content stored under `key`, or None if the entry is absent or corrupt."""
        if path := self._get_entry_path(key):
            with suppress(OSError, zlib.error):
                with path.open("rb") as file:
                    checksum, compressed = (
                        file.read(32),
                        file.read(min(os.fstat(file.fileno()).st_size, self._shard_bytes)),
                    )
                if checksum == _compute_checksum(path, compressed):
                    os.utime(path)
                    return zlib.decompress(compressed)
        return None

    def put(self, key: str, content: bytes) -> None:
        """Store `content` under `key`. Does nothing if it exceeds a shard's capacity or cannot be written."""
        compressed = zlib.compress(content, 1)
        size = _round_to_blocks(32 + len(compressed))
        if not (path := self._get_entry_path(key)) or size > self._shard_bytes:
            return
        with suppress(OSError):
            if self._free_bytes.get(path.parent, 0) < size:
                self._evict_entries(path.parent, max(size, self._shard_bytes // 16))
            self._free_bytes[path.parent] -= size
            descriptor, temporary_path = tempfile.mkstemp(".part", "entry-", path.parent)
            with os.fdopen(descriptor, "wb") as file:
                file.write(_compute_checksum(path, compressed) + compressed)
            Path(temporary_path).replace(path)

    def _get_entry_path(self, key: str) -> Path | None:
        digest = hashlib.sha256(key.encode()).digest()
        return self._directory and self._directory / f"{digest[0] % SHARD_COUNT:02}" / digest.hex()

    def _evict_entries(self, shard: Path, required_bytes: int) -> None:
        shard.mkdir(0o700, exist_ok=True)
        entries = []
        for path in shard.iterdir():
            with suppress(FileNotFoundError):  # another process is evicting concurrently
                if _ENTRY_NAME.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, _round_to_blocks(status.st_size), path))
        used_bytes = required_bytes
        for _, size, path in sorted(entries, reverse=True):
            used_bytes += size
            if used_bytes > self._shard_bytes:
                path.unlink(missing_ok=True)
        self._free_bytes[shard] = required_bytes


def _compute_checksum(path: Path, compressed: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + compressed).digest()


def _round_to_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES
