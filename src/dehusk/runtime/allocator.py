"""Keep glibc's allocator from holding memory that is free. With another C library these functions do nothing."""

import ctypes
import platform
from functools import cache

from dehusk.runtime.threads import get_thread_count

M_ARENA_MAX = -8
THREADS_PER_ARENA = 4


def limit_arenas() -> None:
    """Let threads share arenas. By default each has its own, and what one frees is of no use to the others."""
    if library := _load_glibc():
        library.mallopt(M_ARENA_MAX, -(-get_thread_count() // THREADS_PER_ARENA))


def release_free_memory() -> None:
    if library := _load_glibc():
        library.malloc_trim(0)


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
