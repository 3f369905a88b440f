"""Control of the cost of importing libraries."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector within a block that creates many objects and few cycles, as an import does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _ImportBlocker:
    """A meta path finder. Cython modules ignore the other way to block an import, None in `sys.modules`."""

    def __init__(self) -> None:
        self.module_names: set[str] = set()

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.module_names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


_BLOCKER = _ImportBlocker()


def block_imports(*module_names: str) -> None:
    """Make the import of `module_names` fail, for libraries that merely probe for them. Loaded modules are kept."""
    if _BLOCKER not in sys.meta_path:
        sys.meta_path.insert(0, _BLOCKER)
    _BLOCKER.module_names.update(module_names)


def unblock_imports(*module_names: str) -> None:
    _BLOCKER.module_names.difference_update(module_names)
