"""Reading of user-supplied and packaged TOML files."""

import tomllib
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from dehusk.core.errors import InputError

MAX_TOML_BYTES = 64 << 20


def read_toml(path: Traversable) -> dict[str, Any]:
    """Parse the file at `path`. Raise InputError if it is unreadable, malformed or larger than MAX_TOML_BYTES."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_TOML_BYTES:
        raise InputError(f"{path.name} is over {MAX_TOML_BYTES >> 20} MiB, the limit for a TOML file.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path.name} is not TOML in UTF-8: {error}. Any backslashes need '''literal quotes'''."
        ) from None


def read_packaged_toml(name: str) -> dict[str, Any]:
    """Parse the TOML file at `name`, a path relative to the `dehusk` package."""
    return read_toml(files("dehusk").joinpath(name))
