"""Process untrusted input in worker processes, with limits on time and memory."""

import atexit
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import psutil

from dehusk.core.errors import DehuskError, InputError
from dehusk.runtime.background import is_in_background, raise_if_cancelled
from dehusk.runtime.threads import get_thread_count
from dehusk.runtime.worker import Message, ResetRequest

DEFAULT_TIMEOUT_SECONDS = 60.0
DEFAULT_MEMORY_LIMIT_BYTES = 2 << 30
NO_TIMEOUT = math.inf
NO_MEMORY_LIMIT = 1 << 60
STARTUP_TIMEOUT_SECONDS = 600.0  # covers worker startup and numba compilation
MAX_ATTEMPTS = 2  # an external signal can kill a worker regardless of its item
IDLE_TIMEOUT_SECONDS = 10.0  # an interrupted notebook keeps its traceback, and so the iterator, indefinitely
MONITOR_INTERVAL_SECONDS = 0.05
MAX_TICK_SECONDS = 0.5  # a longer gap between two checks means that this process was suspended
PENDING_ITEMS_PER_WORKER = 32
RELEASE_TIMEOUT_SECONDS = 1.0  # for running items after an early exit; a new worker takes longer to start

# A fresh interpreter: unlike multiprocessing's, it never imports the caller's script, and nothing is forked.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from dehusk.runtime.worker import serve_requests; serve_requests(int(sys.argv[1]))"
)
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)

type _Process = subprocess.Popen[bytes]
_IDLE_PROCESSES: ContextVar[list[_Process] | None] = ContextVar("idle_processes", default=None)


@dataclass(frozen=True)
class Failure:
    """The outcome of an item that raised, exceeded a limit or crashed its worker."""

    reason: str
    is_transient: bool = field(default=False, compare=False)  # a limit or a crash: another attempt may succeed


class Mapper(Protocol):
    """A callable with the contract of `map_isolated`."""

    def __call__[T, R](
        self, function: Callable[[T], R], items: Iterable[T], *, workers: int | None = None
    ) -> Iterator[tuple[T, R | Failure]]: ...


def map_isolated[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    workers: int | None = None,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    memory_limit_bytes: int = DEFAULT_MEMORY_LIMIT_BYTES,
) -> Iterator[tuple[T, R | Failure]]:
    """Yield (item, `function(item)`) for each of `items`, in order, computed in `workers` processes.

    An item that raises, exceeds `timeout_seconds` or `memory_limit_bytes`, or crashes its worker yields a Failure.
    `memory_limit_bytes` excludes what a worker holds after startup. `function` is pickled once per worker, so it must
    come from an importable module. Workers exit when the iterator is exhausted, closed or garbage collected.
    Inside `share_workers` they are reused instead, so `function` must leave its process unchanged.
    """
    if workers is not None and workers < 1:
        raise InputError(f"The number of workers must be at least 1, not {workers}.")
    workers = workers or get_thread_count()
    if is_in_background():  # the main thread keeps a core
        workers = max(1, workers - 1)
    idle_processes = _IDLE_PROCESSES.get()
    job = serialize_job(function, memory_limit_bytes)
    pool = WorkerPool(job, workers, timeout_seconds, memory_limit_bytes, idle_processes)
    pending: deque[tuple[T, Future[Any]]] = deque()

    def wait_for_oldest() -> tuple[T, R | Failure]:
        oldest, future = pending.popleft()
        outcome = future.result()
        raise_if_cancelled()
        return oldest, outcome

    try:
        for item in items:
            pending.append((item, pool.submit(item)))
            if len(pending) >= workers * PENDING_ITEMS_PER_WORKER:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()
        pool.close(release_workers=idle_processes is not None)
    except GeneratorExit:
        running = [future for _, future in pending if not future.cancel()]
        if idle_processes is not None and _IDLE_PROCESSES.get() is idle_processes:
            pool.close(release_workers=not wait(running, RELEASE_TIMEOUT_SECONDS).not_done)
        raise
    finally:
        pool.close()


@contextmanager
def share_workers(prestart_count: int = 0, preload: Callable[[], None] | None = None) -> Iterator[None]:
    """Let successive `map_isolated` calls in this block reuse their worker processes, and so their imports.

    `prestart_count` workers start at once and call the module-level function `preload`, while the caller continues.
    A nested block uses the outer block's workers, and starts none.
    """
    if _IDLE_PROCESSES.get() is not None:
        yield
        return
    idle_processes: list[_Process] = []
    token = _IDLE_PROCESSES.set(idle_processes)
    try:
        with suppress(OSError):  # the first `map_isolated` call reports why a process cannot start
            for _ in range(prestart_count):
                idle_processes.append(_start_process())
                _send_reset(idle_processes[-1], preload)
        yield
    finally:
        stop_idle_workers()
        _IDLE_PROCESSES.reset(token)


def stop_idle_workers() -> None:
    """Free the memory of the idle workers of `share_workers`. A later `map_isolated` call starts new ones."""
    idle_processes = _IDLE_PROCESSES.get() or []
    while idle_processes:
        with suppress(IndexError, OSError), idle_processes.pop() as process:  # closes the pipes, and waits
            process.kill()


def map_long_tasks[T, R](
    function: Callable[[T], R], tasks: Sequence[T], *, workers: int
) -> Generator[tuple[T, R | Failure]]:
    """Yield (task, result or Failure) in order of completion, without time or memory limits.

    `function` is sent once to each of `workers` single-threaded processes. With one worker or one task, it runs in the
    calling process.
    """
    if min(workers, len(tasks)) == 1:
        yield from ((task, function(task)) for task in tasks)
        return
    with closing(
        WorkerPool(serialize_job(function, NO_MEMORY_LIMIT), min(workers, len(tasks)), NO_TIMEOUT, NO_MEMORY_LIMIT)
    ) as pool:
        pending = {pool.submit(task): task for task in tasks}
        for future in as_completed(pending):
            yield pending[future], future.result()


def serialize_job[T, R](function: Callable[[T], R], memory_limit_bytes: int) -> bytes:
    """Return the first request that a worker process expects: `function` and its memory limit, pickled."""
    return pickle.dumps((function, memory_limit_bytes), pickle.HIGHEST_PROTOCOL)


def _get_process_group_options() -> dict[str, Any]:
    """Return the Popen options for a new process group, so that only the parent receives Ctrl-C."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"process_group": 0}


def _start_process() -> _Process:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, str(os.getpid()), *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _SINGLE_THREAD_ENVIRONMENT,
        **_get_process_group_options(),
    )


def _send_reset(process: _Process, preload: Callable[[], None] | None = None) -> None:
    assert process.stdin
    pickle.dump(ResetRequest(pickle.dumps(preload)), process.stdin)
    process.stdin.flush()


class _ActiveClock:
    """Elapsed time that excludes suspension by Ctrl-Z, a debugger or sleep. Only `tick` advances it."""

    def __init__(self) -> None:
        self.seconds, self._last_tick = 0.0, time.monotonic()

    def tick(self) -> None:
        now = time.monotonic()
        self.seconds += min(now - self._last_tick, MAX_TICK_SECONDS)
        self._last_tick = now


class _Worker:
    """One worker process. One thread calls `send_request`; another calls `enforce_limits`."""

    def __init__(self, process: _Process, clock: _ActiveClock, timeout_seconds: float, memory_limit_bytes: int) -> None:
        self._clock = clock
        self._timeout_seconds, self._memory_limit_bytes = timeout_seconds, memory_limit_bytes
        self._process = process
        # The process that runs the job. In a Windows venv it is a child of `_process`, which is only a launcher.
        self._interpreter: psutil.Process | None = None
        self._lock = threading.Lock()
        self._limits: tuple[float, float] | None = None  # (deadline, maximum resident bytes); None when idle
        self._baseline_bytes = 0
        self._exceeded_limit: str | None = None
        self._is_killed = False
        self.has_died = False  # False if it was killed for exceeding a limit
        self.is_initializing = True

    def is_alive(self) -> bool:
        return not self._is_killed and self._process.poll() is None

    def send_request(self, request: bytes) -> Any:
        """Return the result of the pickled `request`, or a Failure. The first request, the job, returns None."""
        assert self._process.stdin and self._process.stdout
        out_of_memory = Failure(
            f"needed more than {self._memory_limit_bytes / 2**20:,.0f} MiB of memory", is_transient=True
        )
        remaining_seconds = self._timeout_seconds
        try:
            self._set_limits(remaining_seconds if self._baseline_bytes else None)
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            while True:
                wait_start = self._clock.seconds
                message, content = pickle.load(self._process.stdout)
                if message == Message.STARTED:
                    with suppress(psutil.Error):  # it has exited, which the next read reports
                        self._interpreter = psutil.Process(content)
                elif message == Message.COMPILING:
                    remaining_seconds -= self._clock.seconds - wait_start
                    self._set_limits(None)
                elif message == Message.COMPILED:
                    self._baseline_bytes += content if self._baseline_bytes else 0
                    self._set_limits(remaining_seconds if self._baseline_bytes else None)
                elif message == Message.READY:
                    self._baseline_bytes = content
                    return None
                elif message == Message.OUT_OF_MEMORY:
                    self.kill()
                    return out_of_memory
                else:
                    return pickle.loads(content) if message == Message.RESULT else Failure(content)
        except EOFError, OSError, pickle.UnpicklingError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            status = self._process.wait()
            if self._exceeded_limit == "memory":
                return out_of_memory
            if self._exceeded_limit == "time":
                return Failure(
                    f"timed out after {STARTUP_TIMEOUT_SECONDS if self.is_initializing else self._timeout_seconds:g} s",
                    is_transient=True,
                )
            self.has_died = True
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Failure(f"its worker died ({cause})", is_transient=True)
        finally:
            with self._lock:
                self._limits = None

    def enforce_limits(self) -> None:
        """Kill the process if it has exceeded its deadline or its resident memory limit."""
        with self._lock, suppress(psutil.Error):
            if self._limits and not self._is_killed:
                deadline, max_resident_bytes = self._limits
                if (timed_out := self._clock.seconds > deadline) or self._get_resident_bytes() > max_resident_bytes:
                    self._exceeded_limit = "time" if timed_out else "memory"
                    self.kill()

    def release(self) -> _Process:
        """Make the idle process expect a new job, and give up ownership of it."""
        _send_reset(self._process)
        self._is_killed = True
        return self._process

    def kill(self) -> None:
        self._is_killed = True
        if self._interpreter and self._interpreter.pid != self._process.pid:
            with suppress(psutil.Error):
                self._interpreter.kill()
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError), self._process:  # closes the pipes, and waits
            pass

    def _get_resident_bytes(self) -> int:
        return self._interpreter.memory_info().rss if self._interpreter else 0

    def _set_limits(self, timeout_seconds: float | None) -> None:
        """`timeout_seconds` is None during startup and compilation, which do not count against the item."""
        self.is_initializing = timeout_seconds is None
        if timeout_seconds is None:
            self._limits = self._clock.seconds + STARTUP_TIMEOUT_SECONDS, float("inf")
        else:
            self._limits = self._clock.seconds + timeout_seconds, self._baseline_bytes + self._memory_limit_bytes


class WorkerPool:
    """`worker_count` processes that run the pickled `job`, started on demand and restarted after a crash.

    Each has a serving thread, and one more thread enforces the limits. The threads are daemons: at exit Python would
    join an executor's threads, and so wait for every item that hangs.
    """

    def __init__(
        self,
        job: bytes,
        worker_count: int,
        timeout_seconds: float,
        memory_limit_bytes: int,
        idle_processes: list[_Process] | None = None,
    ) -> None:
        self._idle_processes = [] if idle_processes is None else idle_processes
        self._job, self._limits = job, (timeout_seconds, memory_limit_bytes)
        self._requests: SimpleQueue[tuple[bytes, Future[Any]] | None] = SimpleQueue()
        self._workers: list[_Worker | None] = [None] * worker_count
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._clock = _ActiveClock()
        self._threads = [
            threading.Thread(target=self._serve_requests, args=(worker_index,), daemon=True)
            for worker_index in range(worker_count)
        ]
        self._threads.append(threading.Thread(target=self._monitor_workers, daemon=True))
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)

    def submit(self, item: Any) -> Future[Any]:
        """Queue `item`, and return a future of its result or Failure."""
        future: Future[Any] = Future()
        self._requests.put((pickle.dumps(item, pickle.HIGHEST_PROTOCOL), future))
        return future

    def close(self, release_workers: bool = False) -> None:
        """Stop the workers. With `release_workers`, which requires that none is busy, they join `idle_processes`."""
        if self._closed.is_set():
            return
        with self._lock:
            self._closed.set()
            for worker_index, worker in enumerate(self._workers if release_workers else ()):
                if worker and worker.is_alive():
                    with suppress(OSError):
                        self._idle_processes.append(worker.release())
                        self._workers[worker_index] = None
        for worker in filter(None, self._workers):
            worker.kill()
        for _ in self._threads:
            self._requests.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector can close from any thread
                thread.join()
        atexit.unregister(self.close)

    def _serve_requests(self, worker_index: int) -> None:
        while (task := self._wait_for_request(worker_index)) and not self._closed.is_set():
            request, future = task
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(self._run_request(worker_index, request))
            except Exception as error:
                future.set_exception(error)
        self._stop_worker(worker_index)

    def _wait_for_request(self, worker_index: int) -> tuple[bytes, Future[Any]] | None:
        with suppress(Empty):
            return self._requests.get(timeout=IDLE_TIMEOUT_SECONDS)
        with self._lock:  # `close` may be releasing the worker
            self._stop_worker(worker_index)
        return self._requests.get()

    def _stop_worker(self, worker_index: int) -> None:
        if worker := self._workers[worker_index]:
            worker.close()

    def _run_request(self, worker_index: int, request: bytes) -> Any:
        for _ in range(MAX_ATTEMPTS):
            worker = self._ensure_worker_started(worker_index)
            outcome = worker.send_request(request)
            if not worker.has_died:
                break
        if worker.is_initializing:
            raise DehuskError(f"A worker process could not compile its code: {outcome.reason}. Try fewer --workers.")
        return outcome

    def _ensure_worker_started(self, worker_index: int) -> _Worker:
        worker, reason = self._workers[worker_index], "the run was stopped"
        if worker and worker.is_alive():
            return worker
        for _ in range(MAX_ATTEMPTS):
            with self._lock:
                if self._closed.is_set():
                    break
                self._stop_worker(worker_index)
                try:
                    process = self._take_idle_process() or _start_process()
                    worker = self._workers[worker_index] = _Worker(process, self._clock, *self._limits)
                except OSError as error:
                    reason = error.strerror or str(error)
                    break
            if (failure := worker.send_request(self._job)) is None:
                return worker
            worker.kill()
            reason = failure.reason
        raise DehuskError(f"A worker process could not start: {reason}.")

    def _take_idle_process(self) -> _Process | None:
        process = next((process for process in self._idle_processes if process.poll() is None), None)
        if process:
            self._idle_processes.remove(process)
        return process

    def _monitor_workers(self) -> None:
        while not self._closed.wait(MONITOR_INTERVAL_SECONDS):
            self._clock.tick()
            for worker in filter(None, self._workers):
                worker.enforce_limits()
