"""Execute a study's runs in worker processes or on a cluster, with a checkpoint for each completed run."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from dehusk.core.arrays import Array
from dehusk.core.errors import DehuskError, InputError
from dehusk.core.taxonomy import Verdict
from dehusk.data.cohorts import Cohort
from dehusk.evaluation.model_attribution import RunAttribution, attribute_runs
from dehusk.evaluation.runs import RunContext, RunOutput, TrainingRequest, execute_run
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.runtime.cluster import Cluster
from dehusk.runtime.isolation import Failure, map_long_tasks
from dehusk.runtime.output import write_atomically
from dehusk.runtime.progress import track_progress
from dehusk.runtime.threads import get_thread_count, limit_to_one_thread
from dehusk.schema.base import Document
from dehusk.surrogate.selection import SurrogateSettings

CHECKPOINT_DIRECTORY = ".dehusk-runs"
WORKER_BYTES = 1 << 30  # memory for the libraries and one run, excluding the table


@dataclass(frozen=True)
class RunTask:
    """The inputs that differ between the runs on one dataset. Its string form is unique within the dataset."""

    model: str
    params: dict[str, Any]
    composition: str
    number: int
    cohort: Cohort

    def __str__(self) -> str:
        return f"{self.model}, {self.composition}, run {self.number}"


class CompletedRun(Document):
    output: RunOutput
    attribution: RunAttribution | None  # None if permutation is disabled
    attributed_verdicts: dict[str, Verdict]  # by feature name: the verdicts under which `attribution` was measured


@dataclass(frozen=True)
class StudyRunner:
    """The inputs that all runs on one dataset share. It is built once and sent to each worker once."""

    classifier: ColumnClassifier  # holds the dataset
    common_test: Array
    surrogate_settings: SurrogateSettings
    seed: int
    device: str
    attributed_run_count: int  # the runs of a cell, which share a budget of rows; 0 disables attribution
    population: Array  # the rows on which a model is attributed, less its training groups
    input_digest: str  # of the data, rules, overrides and software versions

    def create_run_context(self, composition: str) -> RunContext:
        return RunContext(
            self.classifier.dataset, self.common_test, self.surrogate_settings, self.seed, composition, self.population
        )

    def compute_checkpoint_key(self, task: RunTask) -> str:
        """Return a digest of every input that the result of `task` depends on."""
        partitions = self.common_test, task.cohort.train, task.cohort.validation, task.cohort.test
        inputs = [self.input_digest, repr(self.surrogate_settings), self.seed, self.device, self.attributed_run_count]
        inputs += [str(task), task.params, task.cohort.seed, *(rows.tolist() for rows in partitions)]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    def __call__(self, task: RunTask) -> str | DehuskError:
        """Return a CompletedRun as JSON, so that a new run and a restored checkpoint are parsed identically.

        A DehuskError is returned instead of raised, so that its type and message survive the process boundary.
        """
        try:
            with limit_to_one_thread():  # fixes the order of floating-point sums on every machine
                return self._execute_task(task).model_dump_json()
        except DehuskError as error:
            return error

    def _execute_task(self, task: RunTask) -> CompletedRun:
        context = self.create_run_context(task.composition)
        request = TrainingRequest(task.model, task.params, self.device)
        executed = execute_run(context, request, task.cohort, task.number)
        if not self.attributed_run_count:
            return CompletedRun(output=executed.output, attribution=None, attributed_verdicts={})
        # The model is discarded with the task, so it is attributed now, with concepts from the table alone.
        evidence, (attribution,) = attribute_runs(
            context, [executed], [executed.output], self.classifier, model_count=self.attributed_run_count
        )
        return CompletedRun(
            output=executed.output,
            attribution=attribution,
            attributed_verdicts={finding.feature: finding.verdict for finding in evidence.findings},
        )


class CheckpointStore:
    """Completed runs under `output_directory`, by key. If `output_directory` is None, nothing is stored."""

    def __init__(self, output_directory: Path | None) -> None:
        self._directory = output_directory and output_directory / CHECKPOINT_DIRECTORY

    def read_run(self, key: str) -> CompletedRun | None:
        """Return the run, or None if its file is absent or corrupt. The gzip checksum detects corruption."""
        with suppress(OSError, EOFError, ValueError, zlib.error):
            if self._directory:
                compressed = (self._directory / f"{key}.json.gz").read_bytes()
                return CompletedRun.model_validate_json(gzip.decompress(compressed))
        return None

    def write_run(self, key: str, run_json: str) -> None:
        if self._directory:
            with write_atomically(self._directory / f"{key}.json.gz") as temporary_path:
                temporary_path.write_bytes(gzip.compress(run_json.encode(), 1))


def execute_tasks(
    runner: StudyRunner,
    tasks: Sequence[RunTask],
    checkpoints: CheckpointStore,
    cluster: Cluster | None,
    worker_count: int | None,
) -> list[CompletedRun]:
    """Execute the tasks that have no checkpoint, and return all runs in the order of `tasks`.

    Without a `cluster`, they run in `worker_count` local processes; None derives the count from cores and memory.
    """
    dataset_name = runner.classifier.dataset.source.name
    keys = {str(task): runner.compute_checkpoint_key(task) for task in tasks}
    completed = {label: run for label, key in keys.items() if (run := checkpoints.read_run(key))}
    if pending := [task for task in tasks if str(task) not in completed]:
        map_tasks = (
            cluster.map_long_tasks
            if cluster
            else partial(map_long_tasks, workers=worker_count or _choose_worker_count(runner))
        )
        description = f"Runs on {dataset_name}" + (f" ({len(completed)} restored)" if completed else "")
        with closing(map_tasks(runner, pending)) as results:
            for task, result in track_progress(results, description, len(pending)):
                if isinstance(result, Failure):
                    raise DehuskError(
                        f"{dataset_name}, {task} failed: {result.reason}. If memory ran out, use fewer --workers."
                    )
                if isinstance(result, InputError):
                    raise InputError(f"{dataset_name}, {task}: {result}")
                if isinstance(result, DehuskError):
                    raise result
                checkpoints.write_run(keys[str(task)], result)
                completed[str(task)] = CompletedRun.model_validate_json(result)
    return [completed[label] for label in keys]


def _choose_worker_count(runner: StudyRunner) -> int:
    """Return one worker for each core, limited by memory. A worker holds two copies of the table while unpickling."""
    if runner.device != "cpu":
        return 1
    table_bytes = sum(block.nbytes for block in runner.classifier.dataset.table.blocks.values())
    max_workers = (psutil.virtual_memory().available - table_bytes) // (WORKER_BYTES + 2 * table_bytes)
    return max(1, min(get_thread_count(), max_workers))
