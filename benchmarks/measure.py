"""Wall time and peak anonymous memory of a block of code, including its child processes."""

import itertools
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Cost:
    seconds: float = 0.0
    peak_gb: float = 0.0

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_gb:.2f} GB"


def read_anonymous_bytes(children: list[psutil.Process]) -> int:
    total = 0
    for process in (psutil.Process(), *children):
        with suppress(OSError, IndexError):  # the process has just exited
            total += 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0])
    return total


@contextmanager
def measure():
    """Yield a Cost that is filled in when the block exits. Requires Linux."""
    usage, finished = Cost(), threading.Event()

    def sample_memory() -> None:
        for index in itertools.count():
            if index % 5 == 0:  # listing the children reads every process's status
                children = psutil.Process().children(recursive=True)
            usage.peak_gb = max(usage.peak_gb, read_anonymous_bytes(children) / 1e9)
            if finished.wait(0.1):
                return

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    start = time.perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        finished.set()
        sampler.join()
