import threading

import pytest

from dehusk.runtime import threads


def test_concurrent_calls_overlap_on_one_thread_each(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    barrier = threading.Barrier(2, timeout=30)

    def report_thread_count(item):
        barrier.wait()
        return item, threads.get_thread_count()

    assert list(threads.map_concurrently(report_thread_count, range(4))) == [(item, 1) for item in range(4)]
    assert threads.get_thread_count() == 2


def test_concurrent_call_propagates_exception():
    with pytest.raises(ZeroDivisionError):
        list(threads.map_concurrently(lambda item: 1 / item, [1, 0, 2]))
