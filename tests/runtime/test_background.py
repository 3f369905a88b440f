import itertools
from concurrent.futures import CancelledError

import psutil
import pytest

from dehusk.runtime.background import run_in_background
from dehusk.runtime.isolation import map_isolated, share_workers, stop_idle_workers
from tests.runtime.loopback import wait_until


def test_background_pass_leaves_its_workers_to_the_next_pass():
    earlier = set(psutil.Process().children())
    with share_workers():
        with run_in_background(lambda: list(map_isolated(abs, [-1, -2], workers=2))) as future:
            assert future.result() == [(-1, 1), (-2, 2)]
        [worker] = set(psutil.Process().children()) - earlier  # the main thread keeps a core
        assert list(map_isolated(abs, [-3], workers=1)) == [(-3, 3)]
        assert set(psutil.Process().children()) - earlier == {worker}
        stop_idle_workers()
        assert not worker.is_running()


def test_end_of_block_cancels_pass_and_stops_its_workers():
    earlier, results = set(psutil.Process().children()), []
    with run_in_background(lambda: results.extend(map_isolated(abs, itertools.count(), workers=1))) as future:
        wait_until(lambda: results)
    with pytest.raises(CancelledError):
        future.result(timeout=30)
    assert set(psutil.Process().children()) <= earlier


def test_error_reaches_the_caller():
    with run_in_background(lambda: 1 / 0) as future, pytest.raises(ZeroDivisionError):
        future.result()
