"""The one pool of workers of a command. This module imports little, so that they can start early."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from dehusk.runtime.isolation import share_workers
from dehusk.runtime.threads import get_thread_count

MAX_PRESTARTED_WORKERS = 4  # the others start when there are files for them


def start_file_workers(worker_count: int | None = None) -> AbstractContextManager[None]:
    """Share workers within the block. Up to `worker_count` of them at once import what reading PE files needs."""
    worker_count = get_thread_count() if worker_count is None else worker_count
    return share_workers(min(worker_count, MAX_PRESTARTED_WORKERS), _import_worker_modules)


def may_list_files(path: Path) -> bool:
    """Guess whether `path` is a directory of samples or a manifest, without the imports that a real test needs."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return b"path" in file.readline(200).lower()
        return path.is_dir()
    return False


def _import_worker_modules() -> None:
    import dehusk.data.extraction.worker
    import dehusk.evidence.located.excerpts  # noqa: F401
