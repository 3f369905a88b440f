import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dehusk.core.errors import DehuskError, InputError
from dehusk.runtime import isolation
from dehusk.runtime.isolation import PENDING_ITEMS_PER_WORKER, Failure, map_isolated
from tests.runtime.faults import simulate_fault
from tests.runtime.loopback import wait_until

# No __main__ guard, and the caller is still holding the iterator when it is stopped.
SCRIPT = """
import pathlib, signal, sys, time
from dehusk.runtime.isolation import map_isolated
from tests.runtime.faults import simulate_fault
signal.signal(signal.SIGINT, signal.default_int_handler)
outcomes = map_isolated(simulate_fault, [1, pathlib.Path(sys.argv[1])], workers=1, timeout_seconds=600)
next(outcomes)
time.sleep(600)
"""


def test_map_isolated_isolates_failing_items(tmp_path):
    items = [1, "raise", "hang", 2, "allocate", "print", "die", "compile", ("die once", tmp_path / "note"), 3]
    outcomes = list(map_isolated(simulate_fault, items, workers=2, timeout_seconds=1, memory_limit_bytes=100 << 20))
    assert [item for item, _ in outcomes] == items
    assert {item: outcome for item, outcome in outcomes if outcome != item} == {
        "raise": Failure("KeyError: 'lost'"),
        "hang": Failure("timed out after 1 s"),
        "allocate": Failure("needed more than 100 MiB of memory"),
        "die": Failure("its worker died (Killed)"),
    }


def test_map_isolated_bounds_read_ahead_and_stops_workers_on_close():
    initial_children, items = set(psutil.Process().children()), itertools.count()
    outcomes = map_isolated(simulate_fault, items, workers=1)
    assert next(outcomes) == (0, 0)
    assert next(items) == PENDING_ITEMS_PER_WORKER
    assert set(psutil.Process().children()) - initial_children
    outcomes.close()
    assert not set(psutil.Process().children()) - initial_children


def test_idle_iterator_releases_workers_and_resumes(monkeypatch):
    monkeypatch.setattr(isolation, "IDLE_TIMEOUT_SECONDS", 0.2)
    initial_children, outcomes = (
        set(psutil.Process().children()),
        map_isolated(simulate_fault, range(2 * PENDING_ITEMS_PER_WORKER), workers=1),
    )
    next(outcomes)
    wait_until(lambda: not set(psutil.Process().children()) - initial_children)
    assert [outcome for _, outcome in outcomes] == list(range(1, 2 * PENDING_ITEMS_PER_WORKER))


def test_crash_during_compilation_raises_error():
    with pytest.raises(DehuskError, match="could not compile"):
        list(map_isolated(simulate_fault, ["die compiling"], workers=1))


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_parent_exit_terminates_worker(stop_signal, tmp_path):
    def has_worker_exited():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    pid_path = tmp_path / "pid"
    command = [sys.executable, "-c", SCRIPT, pid_path]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.DEVNULL) as script:
        try:
            wait_until(lambda: pid_path.exists() and pid_path.read_text())
            worker = psutil.Process(int(pid_path.read_text()))
            script.send_signal(stop_signal)
            assert script.wait(60) == -stop_signal
        finally:
            script.kill()
    wait_until(has_worker_exited)


def test_worker_startup_failure_raises_error(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(DehuskError, match="could not start"):
        list(map_isolated(abs, [1], workers=1))


def test_map_isolated_rejects_zero_workers():
    with pytest.raises(InputError, match="at least 1"):
        list(map_isolated(abs, [1], workers=0))


def test_timeout_excludes_suspended_time():
    script = (
        "import time\n"
        "from dehusk.runtime.isolation import map_isolated\n"
        "for _, outcome in map_isolated(time.sleep, [0, 1], workers=1, timeout_seconds=3):\n"
        "    print(outcome, flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as caller:
        assert caller.stdout.readline() == "None\n"
        processes = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children()]
        time.sleep(0.2)
        for process in processes:
            process.suspend()
        time.sleep(3.5)
        for process in processes:  # the caller first, so that it checks the deadline before the worker answers
            process.resume()
            time.sleep(0.2)
        assert caller.stdout.read() == "None\n"
