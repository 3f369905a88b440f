"""The Dask worker and scheduler plugins that `Cluster` registers."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

from distributed import Reschedule, SchedulerPlugin, WorkerPlugin, get_worker

from dehusk.core.errors import DehuskError
from dehusk.runtime.isolation import WorkerPool
from dehusk.runtime.source import compute_source_digest

POLL_INTERVAL_SECONDS = 0.2
JOB_ARRIVAL_TIMEOUT_SECONDS = 600


class JobWorkerPlugin(WorkerPlugin):  # type: ignore[misc]
    """Delivers one pickled `job` to a Dask worker and runs it in isolated processes, one per worker thread.

    Unlike scattered data, a plugin survives the loss of any worker and reaches workers that join later.
    """

    def __init__(self, job: bytes, timeout_seconds: float, memory_limit_bytes: int) -> None:
        self._job, self._limits, self._source_digest = (
            job,
            (timeout_seconds, memory_limit_bytes),
            compute_source_digest(),
        )

    def setup(self, worker: Any) -> None:
        self._pool, self._closed = WorkerPool(self._job, worker.state.nthreads, *self._limits), threading.Event()

    def teardown(self, worker: Any) -> None:
        self._closed.set()
        self._pool.close()

    def process_item(self, item: Any) -> Any:
        """Return the job's result for `item`, or a Failure."""
        if self._source_digest != compute_source_digest():
            raise DehuskError("A worker of the cluster has another version of dehusk. Install this one on them all.")
        future = self._pool.submit(item)
        while not (wait([future], POLL_INTERVAL_SECONDS).done or self._closed.is_set()):
            pass
        if self._closed.is_set():  # the worker is shutting down; the item did not fail
            raise Reschedule
        return future.result()


def process_batch(plugin_name: str, items: Sequence[Any]) -> list[Any]:
    """Wait for the JobWorkerPlugin `plugin_name` to reach this worker, and return its result for each of `items`."""
    plugins, deadline = get_worker().plugins, time.monotonic() + JOB_ARRIVAL_TIMEOUT_SECONDS
    while (plugin := plugins.get(plugin_name)) is None:
        if get_worker().status.name.startswith("clos"):
            raise Reschedule
        if time.monotonic() > deadline:
            raise DehuskError("A worker of the cluster was never sent its data. Run the command again.")
        time.sleep(POLL_INTERVAL_SECONDS)
    return [plugin.process_item(item) for item in items]


class CleanupSchedulerPlugin(SchedulerPlugin):  # type: ignore[misc]
    """Unregisters the worker plugins of `client_id` when that client disconnects, even if it was killed."""

    def __init__(self, client_id: str) -> None:
        self.name = self._client_id = client_id

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client_id:
            scheduler.remove_plugin(self.name)
            scheduler.loop.add_callback(self._unregister_worker_plugins, scheduler)

    async def _unregister_worker_plugins(self, scheduler: Any) -> None:
        for name in [name for name in scheduler.worker_plugins if name.startswith(self._client_id)]:
            with suppress(OSError, ValueError):  # the worker or the plugin was just removed
                await scheduler.unregister_worker_plugin(None, name)
