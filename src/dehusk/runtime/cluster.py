"""Run jobs on a Dask cluster, in the same isolated worker processes as on one machine."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dehusk.core.errors import DehuskError, InputError, require_extra
from dehusk.runtime.isolation import (
    DEFAULT_MEMORY_LIMIT_BYTES,
    DEFAULT_TIMEOUT_SECONDS,
    NO_MEMORY_LIMIT,
    NO_TIMEOUT,
    Failure,
    Mapper,
    map_isolated,
    serialize_job,
)

CONNECT_TIMEOUT_SECONDS = 10
FIRST_WORKER_TIMEOUT_SECONDS = 60
FILES_PER_BATCH = 16
PENDING_BATCHES_PER_THREAD = 4


class Cluster:
    """The mapping functions of `runtime.isolation`, executed through the Dask `client`."""

    def __init__(self, client: Any) -> None:
        self._client, self._job_ids = client, itertools.count()

    def map_files[T, R](
        self, function: Callable[[T], R], items: Iterable[T], *, workers: int | None = None
    ) -> Iterator[tuple[T, R | Failure]]:
        """Like `map_isolated`, ignoring `workers`. Cluster workers read the files at the same absolute paths."""
        max_pending = PENDING_BATCHES_PER_THREAD * max(1, sum(self._client.nthreads().values()))
        remaining = iter(items)
        pending: deque[tuple[list[T], Any]] = deque()
        with self._register_job(function, DEFAULT_TIMEOUT_SECONDS, DEFAULT_MEMORY_LIMIT_BYTES) as submit_batch:
            while True:
                while len(pending) < max_pending and (batch := list(itertools.islice(remaining, FILES_PER_BATCH))):
                    pending.append((batch, submit_batch([_make_path_absolute(item) for item in batch])))
                if not pending:
                    return
                batch, future = pending.popleft()
                yield from zip(batch, future.result(), strict=True)
                future.release()

    def map_long_tasks[T, R](self, function: Callable[[T], R], tasks: Sequence[T]) -> Generator[tuple[T, R | Failure]]:
        """Yield (task, result or Failure) in order of completion, without time or memory limits."""
        from distributed import as_completed

        with self._register_job(function, NO_TIMEOUT, NO_MEMORY_LIMIT) as submit_batch:
            pending = {submit_batch([task]): task for task in tasks}
            for future in as_completed(pending, loop=self._client.loop):
                yield pending[future], future.result()[0]
                future.release()  # otherwise Dask recomputes the task when its worker is lost

    @contextmanager
    def _register_job[T, R](
        self, function: Callable[[T], R], timeout_seconds: float, memory_limit_bytes: int
    ) -> Iterator[Callable[[list[T]], Any]]:
        """Send `function` to every worker once, and yield a function that submits a batch and returns its future."""
        from distributed import KilledWorker

        from dehusk.runtime.cluster_plugins import JobWorkerPlugin, process_batch

        client, futures = self._client, []
        name = f"{client.id}-job-{next(self._job_ids)}"

        def submit_batch(items: list[T]) -> Any:
            futures.append(client.submit(process_batch, name, items, pure=False))
            return futures[-1]

        try:
            with suppress(OSError):  # a worker disconnected; the others still receive the plugin
                client.register_plugin(
                    JobWorkerPlugin(serialize_job(function, memory_limit_bytes), timeout_seconds, memory_limit_bytes),
                    name,
                )
            yield submit_batch
        except ImportError as error:
            raise DehuskError(f"A worker of the cluster lacks {error.name}. Install dehusk on them all.") from None
        except KilledWorker:
            raise DehuskError("Several workers of the cluster died on one task. Give them more memory.") from None
        except (CancelledError, OSError) as error:
            raise DehuskError(f"The connection to the cluster was lost ({error}). Rerun to resume.") from None
        finally:
            if client.status == "running":
                with suppress(OSError, ValueError):  # CleanupSchedulerPlugin removes whatever remains
                    client.cancel(futures)
                    client.unregister_worker_plugin(name)


@contextmanager
def connect_cluster(scheduler: str | None) -> Iterator[Cluster | None]:
    """Yield a Cluster connected to the address `scheduler` once it has a worker, or None if `scheduler` is None."""
    if scheduler is None:
        yield None
        return
    require_extra("--scheduler", "cluster", "distributed")
    from distributed import Client

    from dehusk.runtime.cluster_plugins import CleanupSchedulerPlugin

    if not scheduler.strip():  # given an empty address, Dask would start a local cluster
        raise InputError("--scheduler is empty. Give the scheduler's address, as tcp://HOST:8786.")
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False, name="dehusk")
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler!r} ({error}). Write it tcp://HOST:PORT.") from None
    with client:
        try:
            client.wait_for_workers(1, FIRST_WORKER_TIMEOUT_SECONDS)
            client.register_plugin(CleanupSchedulerPlugin(client.id))
        except TimeoutError:
            raise InputError(
                f"The cluster at {scheduler} has had no worker for {FIRST_WORKER_TIMEOUT_SECONDS} s. Start one."
            ) from None
        except ImportError:
            raise InputError(
                f"The scheduler at {scheduler} lacks dehusk. Install it there and on the workers."
            ) from None
        yield Cluster(client)


@contextmanager
def open_file_mapper(scheduler: str | None) -> Iterator[Mapper]:
    """Yield a Mapper that runs on the cluster at `scheduler`, or locally if `scheduler` is None."""
    with connect_cluster(scheduler) as cluster:
        yield cluster.map_files if cluster else map_isolated


def _make_path_absolute(item: Any) -> Any:
    return item.absolute() if isinstance(item, Path) else item
