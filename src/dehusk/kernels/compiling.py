"""`numba.njit` with an on-disk cache that is safe for concurrent processes and never fails a run.

Numba's public `cache` option numbers its data files and writes their index separately, without a lock. Two
processes that compile concurrently, or one that exits between the two writes, can leave the index pointing at code for
other argument types, which crashes when called. It also ignores changes to a callee in another file, and raises if no
directory is writable. Its only hook, NUMBA_CACHE_LOCATOR_CLASSES, is process-wide and does not control the index.

This module therefore overrides private parts of `numba.core.caching`. pyproject.toml caps numba at the tested minor
version, and tests/kernels/test_compiling.py checks the private interface; run it before raising the cap.
"""

import ast
import hashlib
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numba.cpython.hashing  # defines symbols that loaded code may use
import numba.extending
import numpy as np
from numba.core import caching, runtime, serialize


def compile_kernel(function: Callable[..., Any] | None = None, *, is_internal: bool = False, **options: Any) -> Any:
    """Decorate `function` as a cached numba kernel that releases the GIL.

    Use it as `@compile_kernel`, or as `@compile_kernel(**options)` to pass `options` to `numba.njit`. With
    `_nrt=False` a kernel compiles faster and counts no references, but cannot allocate: its caller passes buffers. A
    kernel that `is_internal` is also compiled only into other kernels, without a Python wrapper.
    """
    if function is None:
        return partial(compile_kernel, is_internal=is_internal, **options)
    if is_internal:
        return numba.extending.register_jitable(no_cfunc_wrapper=True, _nrt=False, **options)(function)
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
    with suppress(RuntimeError, OSError):  # no writable cache directory: each process compiles in memory
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def is_compilation_pending(kernel: Any) -> bool:
    """Return whether `kernel` has no code in its on-disk cache, although it could store some there."""
    return isinstance(kernel._cache, _KernelCache) and not kernel._cache._cache_file.has_entry()


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source = Path(inspect.getfile(function))
        source_digest = _hash_sources(source, source.parents[function.__module__.count(".")])
        self._cache_file = _CacheStore(Path(self.cache_path), f"{source.stem}.{function.__name__}", source_digest)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class calls context.refresh(), which imports the whole compiler and SciPy; loading needs neither.
        runtime.rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            self._save_overload(signature, result)


class _CacheStore:
    """Stores one file for each signature and CPU, replaced atomically.

    Each file starts with a SHA-256 checksum of the source digest, the file name and the payload, so a stale, truncated
    or renamed entry is a cache miss.
    """

    def __init__(self, directory: Path, name: str, source_digest: bytes) -> None:
        self._directory, self._name, self._source_digest = directory, name, source_digest

    def load(self, key: Any) -> Any:
        """Return the entry for numba's index `key`, or None on a cache miss."""
        payload = self._read_payload(self._get_entry_path(key))
        return payload and pickle.loads(payload)

    def has_entry(self) -> bool:
        """Return whether there is a valid entry for any signature."""
        return any(map(self._read_payload, self._directory.glob(f"{self._name}.*.nbc")))

    def save(self, key: Any, compiled: Any) -> None:
        """Write `compiled` as the entry for numba's index `key`."""
        path, payload = self._get_entry_path(key), serialize.dumps(compiled)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex[:16]}")
        try:
            temporary_path.write_bytes(self._compute_checksum(path, payload) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _read_payload(self, path: Path) -> bytes | None:
        with suppress(OSError), path.open("rb") as file:
            checksum, payload = file.read(32), file.read()
            if checksum == self._compute_checksum(path, payload):
                return payload
        return None

    def _get_entry_path(self, key: Any) -> Path:
        signature, processor, _ = key
        digest = hashlib.sha256(repr((signature, processor, sys.version)).encode()).hexdigest()
        return self._directory / f"{self._name}.{digest[:16]}.nbc"

    def _compute_checksum(self, path: Path, payload: bytes) -> bytes:
        return hashlib.sha256(self._source_digest + os.fsencode(path.name) + payload).digest()


@cache
def _hash_sources(source: Path, root: Path) -> bytes:
    """Hash `source` and its transitive imports from the package under `root`, whose callees and constants are compiled
    in.
    """
    digests, pending = {}, [source]
    while pending:
        if (path := pending.pop()) not in digests:
            digests[path], imported = _read_module(path, root)
            pending += imported
    return hashlib.sha256(f"{numba.__version__} {np.__version__} {sorted(digests.values())}".encode()).digest()


@cache
def _read_module(path: Path, root: Path) -> tuple[str, list[Path]]:
    """Return the SHA-256 of the module at `path`, and the paths of its `from` imports within the same package."""
    text, package = path.read_bytes(), path.relative_to(root).parts[0]
    imports = [node for node in ast.parse(text).body if isinstance(node, ast.ImportFrom)]
    names = [
        f"{node.module}{suffix}" for node in imports for suffix in ("", *(f".{alias.name}" for alias in node.names))
    ]
    paths = [root / f"{name.replace('.', '/')}.py" for name in names if name.partition(".")[0] == package]
    return hashlib.sha256(text).hexdigest(), [path for path in paths if path.is_file()]
