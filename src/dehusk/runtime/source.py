"""Identify the installed source code more exactly than its version number does."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def compute_source_digest(*relative_paths: str) -> str:
    """Return the SHA-256 of the .py and .toml files under `relative_paths` in the package; by default, of all."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for root in [package / name for name in relative_paths] or [package]:
        for path in sorted([root, *root.rglob("*")], key=lambda path: path.parts):
            if path.suffix in (".py", ".toml"):
                digest.update(path.read_bytes().replace(b"\r\n", b"\n"))  # git may check out CRLF on Windows
    return digest.hexdigest()
