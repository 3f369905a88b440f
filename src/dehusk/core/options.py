"""Normalisation of option values that several packages accept."""

from pathlib import Path
from typing import Any


def wrap_in_list(value: Any) -> Any:
    """Return `[value]` for a string or path, and any other value unchanged, for options that take one or several."""
    return [value] if isinstance(value, str | Path) else value
