"""Aggregate the completed runs on one dataset into cells and findings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dehusk.attribution.registry import measure_interventions
from dehusk.core.arrays import Array
from dehusk.core.sample import Sample
from dehusk.core.taxonomy import Concept, Verdict
from dehusk.evaluation.candidates import collect_candidates
from dehusk.evaluation.dataset_statistics import build_dataset_alerts, build_leak_alerts, compute_dataset_statistics
from dehusk.evaluation.importance import FindingIndex, classify_run, index_findings
from dehusk.evaluation.performance import compute_category_errors
from dehusk.evaluation.pooling import WorkflowMeasurements, build_intervention_input, pool_runs
from dehusk.evaluation.runs import RunContext
from dehusk.evaluation.summary import build_summary
from dehusk.evidence.column_classifier import group_columns_by_concept
from dehusk.evidence.findings import build_findings
from dehusk.experiments.paper import EXPERIMENTS
from dehusk.experiments.planning import StudyPlan
from dehusk.experiments.runner import CompletedRun, StudyRunner
from dehusk.schema.findings import Finding, NgramFamily
from dehusk.schema.result import DatasetStatistics
from dehusk.schema.runs import Run
from dehusk.schema.study import StudyCell
from dehusk.schema.summary import Measurements

# An attribution is stale if this share of the contributions was measured under a verdict other than its final one.
MAX_RECLASSIFIED_SHARE = 0.05
ATTRIBUTED_FIELDS = ("reliance", "swaps", "robustness", "decisions", "decisions.concepts")  # of Measurements


@dataclass(frozen=True)
class DatasetResults:
    cells: Sequence[StudyCell]
    runs: Sequence[Run]
    findings: Sequence[Finding]
    families: Sequence[NgramFamily]
    statistics: DatasetStatistics
    alerts: Sequence[str]


def aggregate_runs(
    runner: StudyRunner,
    plan: StudyPlan,
    completed_runs: Sequence[CompletedRun],
    samples: Sequence[Sample] | None,
    worker_count: int | None,
) -> DatasetResults:
    """Classify the features of `completed_runs` together, and summarise each (composition, model) cell.

    `samples` are the files behind the dataset's rows, if available, which up to `worker_count` workers search for
    byte evidence.
    """
    dataset = runner.classifier.dataset
    attributions = [completed.attribution for completed in completed_runs if completed.attribution]
    contributions = [attribution.contributions for attribution in attributions if attribution.contributions]
    candidates = collect_candidates(dataset, [completed.output for completed in completed_runs], contributions)
    evidence = build_findings(candidates, runner.classifier, samples, workers=worker_count)
    findings = index_findings(evidence.findings)
    concept_columns = group_columns_by_concept(evidence.concepts, dataset.inputs)
    compositions = {composition.name: composition for composition in plan.compositions}
    runs_by_cell: dict[tuple[str, str], list[CompletedRun]] = {}
    for completed in completed_runs:
        runs_by_cell.setdefault((completed.output.run.composition, completed.output.run.model), []).append(completed)
    cells, runs = [], []
    for (name, model), cell_runs in runs_by_cell.items():
        composition, outputs = compositions[name], [completed.output for completed in cell_runs]
        classified_runs = [classify_run(output.run, findings) for output in outputs]
        measurements = _pool_cell(runner.create_run_context(name), cell_runs, findings, concept_columns)
        flagged_rates = np.mean([output.common_scores >= output.threshold for output in outputs], axis=0)
        strata = dataset.compute_strata(composition.attribute)
        cell = StudyCell(
            dataset=dataset.source.name,
            model=model,
            composition=name,
            attribute=composition.attribute,
            asked=composition.requested_counts,
            achieved=composition.actual_counts,
            errors=compute_category_errors(dataset, plan.common_test, flagged_rates, strata),
            summary=build_summary(measurements, classified_runs, findings, has_files=samples is not None),
            stale_at_first=measurements.stale,
            experiment=EXPERIMENTS[name].name if name in EXPERIMENTS else None,
        )
        cells.append(cell)
        runs += classified_runs
    alerts = [*build_dataset_alerts(dataset, evidence.coverage), *build_leak_alerts(evidence.findings)]
    statistics = compute_dataset_statistics(dataset, concept_columns, runner.seed, evidence.coverage)
    return DatasetResults(cells, runs, evidence.findings, evidence.families, statistics, alerts)


def _pool_cell(
    context: RunContext,
    completed_runs: Sequence[CompletedRun],
    findings: FindingIndex,
    concept_columns: Mapping[Concept, Array],
) -> Measurements:
    outputs = [completed.output for completed in completed_runs]
    attributions = [completed.attribution for completed in completed_runs if completed.attribution]
    is_stale = _is_attribution_stale(context, completed_runs, findings)
    workflow = WorkflowMeasurements(
        interventions=measure_interventions(build_intervention_input(context, outputs)),
        undefined={} if len(context.common_test) else {"errors": "As in the paper, no common test set was reserved."},
        stale=ATTRIBUTED_FIELDS if is_stale else (),
        attributed_shares=_sum_by_attributed_verdict(completed_runs) if is_stale else None,
    )
    return pool_runs(context, outputs, attributions, findings, concept_columns, workflow)


def _is_attribution_stale(context: RunContext, completed_runs: Sequence[CompletedRun], findings: FindingIndex) -> bool:
    """Return whether the runs were attributed under verdicts that differ materially from those of `findings`.

    A task classifies features from the table and its own tree. The files, or all trees together, can change a verdict.
    """
    dataset, reclassified_share = context.dataset, 0.0
    for completed in completed_runs:
        if not completed.attribution:
            return False
        if contributions := completed.attribution.contributions:
            names = (dataset.table.columns[column].name for column in contributions.columns.tolist())
            weights = dict(zip(names, np.abs(contributions.shares).tolist(), strict=True))
        else:
            weights = {feature.name: feature.importance for feature in completed.output.run.features}
        reclassified_share += sum(
            weights.get(name, 0)
            for name, verdict in completed.attributed_verdicts.items()
            if (finding := findings.get((dataset.source.name, name))) and finding.verdict is not verdict
        )
    return reclassified_share / len(completed_runs) >= MAX_RECLASSIFIED_SHARE


def _sum_by_attributed_verdict(completed_runs: Sequence[CompletedRun]) -> dict[Verdict, float]:
    totals = dict.fromkeys(Verdict, 0.0)
    for completed in completed_runs:
        for feature in completed.output.run.features:
            totals[completed.attributed_verdicts[feature.name]] += feature.importance
    return totals
