"""Threads for kernels that release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

_single_threaded = ContextVar("single_threaded", default=False)


def get_thread_count() -> int:
    """Return NUMBA_NUM_THREADS (by default, the available cores), or 1 within `limit_to_one_thread`."""
    if _single_threaded.get():
        return 1
    configured = os.environ.get("NUMBA_NUM_THREADS", "")  # read here, because importing numba takes long
    return max(1, int(configured) if configured.isdecimal() else os.process_cpu_count() or 1)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit `map_in_threads`, BLAS and OpenMP to one thread within the block."""
    import scipy.linalg  # noqa: F401 (only a BLAS that is already loaded can be limited)
    from threadpoolctl import threadpool_limits

    token = _single_threaded.set(True)
    try:
        with threadpool_limits(1):
            yield
    finally:
        _single_threaded.reset(token)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function(item)` for each of `items`, in order, computed in `get_thread_count()` threads."""
    items = list(items)
    if min(get_thread_count(), len(items)) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(function, items))


def map_concurrently[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order. Calls run concurrently, each limited to one thread.

    For independent model fits this is faster than parallelism within one fit, and no OpenMP thread spins while idle.
    """
    thread_count = get_thread_count()
    if thread_count == 1 or len(items) <= 1:
        yield from map(function, items)
        return
    with (
        limit_to_one_thread(),
        ThreadPoolExecutor(thread_count, initializer=_single_threaded.set, initargs=(True,)) as pool,
    ):
        yield from pool.map(function, items)  # an exception cancels the calls that have not started
