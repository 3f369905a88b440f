"""Run a study on loaded datasets: plan, execute and aggregate the runs on each, then answer the questions."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dehusk.core.dataset import Dataset
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Verdict
from dehusk.data.selection import select_usable_rows
from dehusk.evaluation.importance import index_findings
from dehusk.evidence.column_classifier import ColumnClassifier
from dehusk.evidence.overrides import Overrides
from dehusk.experiments.aggregation import DatasetResults, aggregate_runs
from dehusk.experiments.answers import answer_questions, summarise_study
from dehusk.experiments.planning import StudyPlan, plan_study
from dehusk.experiments.runner import CheckpointStore, RunTask, StudyRunner, execute_tasks
from dehusk.experiments.settings import DataEntry, StudySettings
from dehusk.rules.book import RuleBook
from dehusk.runtime.cluster import Cluster
from dehusk.schema.result import Provenance, ResultDocument
from dehusk.schema.study import Study

MIN_HASH_LENGTH = 32  # a shorter row id is not a file hash, and does not identify a file across datasets
# The options whose values the paper specifies.
PAPER_OPTIONS = (
    "runs",
    "rows",
    "mix",
    "sweep",
    "params",
    "split",
    "exclude",
    "method",
    "inner",
    "outer",
    "sample_fraction",
)


@dataclass(frozen=True)
class StudyDataset:
    dataset: Dataset  # its source name is unique within the study
    samples: Sequence[Sample] | None  # the files behind the rows
    entry: DataEntry  # with `name` and `digest` set


@dataclass(frozen=True)
class StudyRequest:
    """The validated options of one study."""

    settings: StudySettings
    rules: RuleBook
    overrides: Overrides
    provenance: Provenance
    recorded_versions: Mapping[str, str]  # of the software that wrote the configuration file, if any


def run_study(
    datasets: Sequence[StudyDataset], request: StudyRequest, output_directory: Path | None, cluster: Cluster | None
) -> ResultDocument:
    """Return the result of the study. Runs are checkpointed under `output_directory`, and restored from it."""
    settings, checkpoints = request.settings, CheckpointStore(output_directory)
    plans = [plan_study(source.dataset, settings) for source in datasets]  # rejects a bad mix before any training
    results = []
    for source, plan in zip(datasets, plans, strict=True):
        runner = _create_runner(source, plan, request)
        completed_runs = execute_tasks(runner, _list_tasks(plan, settings), checkpoints, cluster, settings.workers)
        results.append(aggregate_runs(runner, plan, completed_runs, source.samples, settings.workers))
    notes = (
        *(note for plan in plans for note in plan.notes),
        *_describe_shared_files(datasets),
        *_describe_paper_settings(settings),
        *_describe_version_changes(request.recorded_versions, request.provenance.versions),
    )
    return _build_document(results, _find_similar_datasets(datasets), notes, request)


def _create_runner(source: StudyDataset, plan: StudyPlan, request: StudyRequest) -> StudyRunner:
    settings = request.settings
    classifier = ColumnClassifier(source.dataset, source.dataset.inputs, request.rules, request.overrides)
    inputs = [
        source.entry.name,
        source.entry.digest,
        list(classifier.concepts.values()),  # also fills the classifier's cache before it is sent to the workers
        classifier.packing_inferred,
        settings.compute_file_digests(),
        request.provenance.versions,
    ]
    return StudyRunner(
        classifier,
        plan.common_test,
        settings.create_procedure(),
        settings.seed,
        settings.device,
        attributed_run_count=settings.runs if settings.swaps else 0,
        population=select_usable_rows(source.dataset, settings.exclude),
        input_digest=hashlib.sha256(json.dumps(inputs).encode()).hexdigest(),
    )


def _list_tasks(plan: StudyPlan, settings: StudySettings) -> list[RunTask]:
    """Interleave the models, so that an invalid parameter fails early and the time estimate converges quickly."""
    return [
        RunTask(model, settings.get_model_params(model), composition.name, number, cohort)
        for composition in plan.compositions
        for number, cohort in enumerate(composition.cohorts, 1)
        for model in settings.model
    ]


def _find_similar_datasets(datasets: Sequence[StudyDataset]) -> tuple[tuple[str, str], ...]:
    """Return the pairs of dataset names in which each dataset shares more than half of its columns with the other."""
    columns = {source.dataset.source.name: set(source.dataset.feature_names) for source in datasets}
    return tuple(
        (first, second)
        for first, second in itertools.combinations(columns, 2)
        if 2 * len(columns[first] & columns[second]) > max(len(columns[first]), len(columns[second]))
    )


def _describe_shared_files(datasets: Sequence[StudyDataset]) -> Iterator[str]:
    for first, second in itertools.combinations((source.dataset for source in datasets), 2):
        if shared_count := sum(len(row_id) >= MIN_HASH_LENGTH for row_id in set(first.ids) & set(second.ids)):
            yield (
                f"{first.source.name} and {second.source.name} have {shared_count:,} files in common, "
                "so they are not independent samples for RQ3."
            )


def _describe_paper_settings(settings: StudySettings) -> Iterator[str]:
    if not settings.paper:
        return
    yield (
        "As published, no common test set is reserved, no column is screened out and `similarity` is an input. "
        "The paper's metrics are from the packware data, and Table VIII from EMBER; other data need not match them."
    )
    published = StudySettings.from_options({"paper": True, "model": settings.model})
    if changed := [name for name in PAPER_OPTIONS if getattr(settings, name) != getattr(published, name)]:
        yield f"These settings depart from the paper: {', '.join(changed)}."


def _describe_version_changes(recorded: Mapping[str, str], current: Mapping[str, str]) -> Iterator[str]:
    changes = [
        f"{name} {recorded[name]}, now {version}"
        for name, version in current.items()
        if recorded.get(name, version) != version
    ]
    if changes:
        yield f"This repeats a study that ran on other software, so metrics may differ: {'; '.join(changes)}."


def _build_document(
    results: Sequence[DatasetResults],
    similar_datasets: tuple[tuple[str, str], ...],
    notes: tuple[str, ...],
    request: StudyRequest,
) -> ResultDocument:
    runs = tuple(run for result in results for run in result.runs)
    findings = [finding for result in results for finding in result.findings]
    finding_index = index_findings(findings)
    cells = tuple(cell for result in results for cell in result.cells)
    study = answer_questions(
        Study(cells=cells, alike_datasets=similar_datasets, notes=notes),
        runs,
        finding_index,
        request.settings.seed,
        paper=request.settings.paper,
    )
    alerts = [
        f"{result.statistics.name}: {alert}" if len(results) > 1 else alert
        for result in results
        for alert in result.alerts
    ]
    findings.sort(key=lambda finding: (finding.verdict is not Verdict.LEAK, -(finding.importance or 0)))
    return ResultDocument(
        kind="study",
        summary=summarise_study(study, runs, finding_index, alerts),
        runs=runs,
        findings=tuple(findings),
        families=tuple(family for result in results for family in result.families),
        datasets=tuple(result.statistics for result in results),
        study=study,
        provenance=request.provenance,
    )
