"""Recursive listing of a user's directory that loses no entry silently."""

import os
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path


def list_files(root: Path, get_scope: Callable[[Path], Hashable] = lambda _: None) -> list[Path]:
    """Return the sorted paths of all non-directories under `root`, following symbolic links.

    A directory that cannot be listed, or a link to a directory above `root`, is returned like a file, so that the
    caller's attempt to read it reports it. A directory that several paths reach is listed once for each value of
    `get_scope(path)`, by a path without links if there is one.
    """
    ancestors = {_get_identity(parent) for parent in root.resolve().parents}
    root_identity = _get_identity(root)
    visited: set[tuple[tuple[int, int], Hashable]] = set()
    paths, pending = [], deque([root])
    while pending:
        directory = pending.popleft()
        try:
            identity = _get_identity(directory)
            key = identity, get_scope(directory)
            if identity in ancestors:
                paths.append(directory)
                continue
            if key in visited or (identity == root_identity and directory != root):
                continue
            visited.add(key)
            with os.scandir(directory) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError:
            paths.append(directory)
            continue
        for entry in entries:
            path = directory / entry.name
            if not _is_directory(entry):
                paths.append(path)
            elif entry.is_symlink() or entry.is_junction():
                pending.append(path)
            else:
                pending.appendleft(path)
    return sorted(paths)


def _get_identity(directory: Path) -> tuple[int, int]:
    status = directory.stat()
    return status.st_dev, status.st_ino


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that loops, or whose target is inaccessible
        return False
