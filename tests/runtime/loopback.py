"""A Dask cluster on 127.0.0.1, without dashboards, whose workers are processes that a test can kill."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

WORKER_OPTIONS = [
    "--host",
    "127.0.0.1",
    "--dashboard-address",
    "127.0.0.1:0",
    "--no-dashboard",
    "--no-nanny",
    "--nthreads",
    "1",
]
NO_PROFILER = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}


def wait_until(condition, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "wait_until timed out"
        time.sleep(0.03)


@contextmanager
def start_loopback_cluster(directory, worker_count):
    distributed = pytest.importorskip("distributed")
    no_dashboard = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    logs = [directory / f"worker-{number}.log" for number in range(worker_count)]
    with ExitStack() as stack:
        cluster = distributed.LocalCluster(n_workers=0, host="127.0.0.1", scheduler_port=0, **no_dashboard)
        stack.enter_context(cluster)
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *WORKER_OPTIONS]
        workers = []
        for log in logs:
            log_file = stack.enter_context(log.open("wb"))
            worker = subprocess.Popen(
                [*command, "--local-directory", directory],
                stderr=log_file,
                cwd=Path(__file__).parents[2],
                env=os.environ | NO_PROFILER,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        wait_until(lambda: len(cluster.scheduler.workers) == worker_count)
        yield SimpleNamespace(
            address=cluster.scheduler_address,
            scheduler=cluster.scheduler,
            workers=workers,
            jobs_received=lambda: [log.read_text().count("Starting Worker plugin Client-dehusk") for log in logs],
        )
