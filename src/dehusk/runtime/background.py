"""Start a pass over the files early, so that the workers are busy while the main thread computes."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

_CANCELLATION: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


@contextmanager
def run_in_background[R](function: Callable[[], R]) -> Iterator[Future[R]]:
    """Call `function` in a thread with this context, and yield its future.

    The block's end cancels an unfinished call at its next `raise_if_cancelled`, and does not wait for that.
    """
    future, cancellation = Future[R](), threading.Event()

    def run_function() -> None:
        _CANCELLATION.set(cancellation)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run_function,), daemon=True).start()
    try:
        yield future
    finally:
        cancellation.set()


def is_in_background() -> bool:
    return _CANCELLATION.get() is not None


def raise_if_cancelled() -> None:
    """Raise CancelledError in a background call whose block has ended."""
    if (cancellation := _CANCELLATION.get()) and cancellation.is_set():
        raise CancelledError
