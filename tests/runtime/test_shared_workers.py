import os
import sys
import time

import psutil

from dehusk.runtime.isolation import Failure, map_isolated, share_workers
from tests.runtime.faults import simulate_fault


def preload_module():
    import colorsys  # noqa: F401


def describe_process(_):
    return os.getpid(), "colorsys" in sys.modules


def query_worker(**options):
    [(_, result)] = map_isolated(describe_process, [0], workers=1, **options)
    return result


def test_share_workers_reuses_preloaded_process_until_block_ends():
    with share_workers(1, preload_module):
        first, second = query_worker(), query_worker()
    assert first == second == (first[0], True)
    assert not psutil.pid_exists(first[0])


def test_early_exit_keeps_worker_for_next_call():
    with share_workers():
        results = map_isolated(describe_process, range(1000), workers=1)
        _, (pid, _) = next(results)
        results.close()
        assert query_worker()[0] == pid


def test_early_exit_kills_worker_that_stays_busy():
    with share_workers():
        pid, _ = query_worker()
        results = map_isolated(time.sleep, [0, 60], workers=1)
        next(results)
        time.sleep(0.2)
        results.close()
        assert not psutil.pid_exists(pid)


def test_reused_worker_enforces_limits_of_its_new_job():
    with share_workers():
        pid, _ = query_worker()
        [(_, outcome)] = map_isolated(simulate_fault, ["hang"], workers=1, timeout_seconds=0.3)
        assert outcome == Failure("timed out after 0.3 s")
        assert not psutil.pid_exists(pid)
        assert query_worker()[0] != pid
