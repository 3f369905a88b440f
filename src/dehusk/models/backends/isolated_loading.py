"""Validate a model file in a worker process before loading it.

Native libraries trust their files, so a malformed one can crash the process that reads it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dehusk.core.errors import InputError
from dehusk.models.backends.protocol import ModelFile
from dehusk.models.supplied.model import SuppliedModel, reraise_as_input_error
from dehusk.runtime.cache import Cache
from dehusk.runtime.imports import block_imports, unblock_imports
from dehusk.runtime.isolation import Failure, map_isolated
from dehusk.runtime.source import compute_source_digest

VALIDATION_TIMEOUT_SECONDS = 120.0
BLOCKED_IMPORTS = ("dask", "matplotlib", "pandas", "sklearn")  # optional for the libraries, and slow to import

type ModelParser = Callable[[bytes], SuppliedModel]


def load_validated_model(
    file: ModelFile, parse_model: ModelParser, format_name: str, library_version: str | None = None
) -> SuppliedModel:
    """Return `parse_model(file.content)` once it has succeeded in a worker process.

    `parse_model` must be picklable. Raises InputError, naming `format_name`, if the worker reports an
    error, crashes, times out or exceeds its memory limit. With `library_version`, a success is cached by content hash,
    so the file must not refer to other files.
    """
    cache = Cache("validated-models")
    key = f"{file.sha256} {format_name} {library_version} {compute_source_digest('models/backends')}"
    if library_version and cache.get(key):
        return parse_model(file.content)
    [(_, error)] = map_isolated(
        partial(_validate_model, parse_model),
        [file.content],
        workers=1,
        timeout_seconds=VALIDATION_TIMEOUT_SECONDS,
        memory_limit_bytes=(2 << 30) + 40 * len(file.content),
    )
    if error is not None:
        reason = error.reason if isinstance(error, Failure) else error
        raise InputError(f"{file.name} cannot be used as a model in {format_name}'s format: {reason.rstrip('.')}.")
    if library_version:
        cache.put(key, b"valid")
    return parse_model(file.content)


def _validate_model(parse_model: ModelParser, content: bytes) -> str | None:
    """Parse `content` and traverse its trees, in the worker. Return the error message, or None."""
    block_imports(*BLOCKED_IMPORTS)
    try:
        with reraise_as_input_error("it is malformed, or has another format"):
            model = parse_model(content)
            if model.trees and model.width:
                for value in (0, 1e30, -1e30, np.nan):
                    model.predict(np.full((1, model.width), value, np.float32))
    except InputError as error:
        return str(error)
    finally:
        unblock_imports(*BLOCKED_IMPORTS)
    return None
