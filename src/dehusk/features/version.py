"""The version string that keys cached feature values."""

from functools import cache
from importlib.metadata import version

from dehusk.runtime.source import compute_source_digest

_SOURCE_PATHS = ("features", "kernels", "pe", "data/extraction")


@cache
def get_extractor_version() -> str:
    """Return the parser versions and a digest of the extraction code, so that any change invalidates cached rows."""
    return " ".join([*map(version, ("dehusk", "pefile", "capstone")), compute_source_digest(*_SOURCE_PATHS)])
