"""From the executed runs of an audit to its result: findings, attribution, interventions and the conclusion."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dehusk.attribution.intervention import InterventionInput, UntestableError
from dehusk.attribution.occlusion import measure_occlusion
from dehusk.attribution.registry import measure_interventions
from dehusk.attribution.structure_ablation import edit_files
from dehusk.core.taxonomy import CATEGORIES, Verdict
from dehusk.data.loading import LoadedDataset
from dehusk.data.slice_columns import read_slice_columns
from dehusk.evaluation.column_subsets import measure_column_subsets
from dehusk.evaluation.dataset_statistics import (
    build_dataset_alerts,
    build_leak_alerts,
    build_provenance,
    compute_dataset_statistics,
)
from dehusk.evaluation.dynamic_gain import measure_dynamic_gain
from dehusk.evaluation.file_rows import PredictionCauses, explain_predictions
from dehusk.evaluation.importance import classify_run, index_findings
from dehusk.evaluation.limit import check_false_positive_limit, check_limit, has_valid_error_rates
from dehusk.evaluation.model_attribution import attribute_runs
from dehusk.evaluation.pooling import WorkflowMeasurements, build_intervention_input, pool_runs
from dehusk.evaluation.row_comparison import build_row_predictions
from dehusk.evaluation.runs import AuditContext, ExecutedRun
from dehusk.evaluation.settings import AuditSettings
from dehusk.evaluation.slices import SliceResults, measure_slices
from dehusk.evaluation.summary import build_summary
from dehusk.evidence.column_classifier import ColumnClassifier, group_columns_by_concept
from dehusk.evidence.findings import Evidence
from dehusk.runtime.background import run_in_background
from dehusk.schema.result import ResultDocument
from dehusk.schema.summary import OperatingPoint, ThresholdPoint
from dehusk.stats.intervals import estimate_rate

CURVE_POINT_COUNT = 40


class AuditEvaluation(NamedTuple):
    document: ResultDocument
    evidence: Evidence  # the final classification of the columns


def evaluate_audit(
    loaded: LoadedDataset,
    context: AuditContext,
    classifier: ColumnClassifier,
    settings: AuditSettings,
    *,
    compare_static: bool = True,
) -> AuditEvaluation:
    """Build the result of the runs in `context`.

    With `compare_static`, the model is also trained on subsets of the columns: the static ones if CAPE or capa
    columns were joined, the behaviour columns and the artifact columns.
    """
    dataset, slice_columns = loaded.dataset, read_slice_columns(loaded, settings.by)
    models = [ExecutedRun(*pair) for pair in zip(context.detectors, context.outputs, strict=False)]
    intervention_input = replace(
        build_intervention_input(context.run_context, context.outputs),
        detectors=context.detectors if settings.swaps else (),
        samples=loaded.samples,
        is_supplied=context.is_supplied,
        workers=settings.workers,
        entry_name=settings.entry_name,
    )
    with ExitStack() as stack:

        def start_editing_files() -> None:
            nonlocal intervention_input
            if loaded.samples and settings.swaps:
                edited_files = stack.enter_context(run_in_background(partial(edit_files, intervention_input)))
                intervention_input = replace(intervention_input, edited_files=edited_files)

        evidence, attributions = attribute_runs(
            context.run_context,
            models if settings.swaps else (),
            context.outputs,
            classifier,
            model_count=len(models),
            samples=loaded.samples,
            workers=settings.workers,
            is_supplied=context.is_supplied,
            after_findings=start_editing_files,
        )
        decisions = [attribution.decisions for attribution in attributions if attribution.decisions]
        slicing = measure_slices(context, slice_columns, evidence, decisions, settings)
        causes = explain_predictions(loaded, context, classifier, evidence, may_call_model=settings.swaps)
        workflow_measurements = _take_workflow_measurements(
            intervention_input, context, classifier, evidence, slicing, causes, settings, compare_static
        )
    findings = index_findings(evidence.findings)
    columns_by_concept = group_columns_by_concept(evidence.concepts, context.columns)
    measurements = pool_runs(
        context.run_context,
        context.outputs,
        attributions,
        findings,
        columns_by_concept,
        workflow_measurements,
    )
    runs = tuple(classify_run(output.run, findings) for output in context.outputs)
    summary = build_summary(measurements, runs, findings, has_files=loaded.samples is not None)
    limit = settings.max_artifact_reliance
    test_rows, false_positive_limit = context.run_context.common_test, None
    flagged_rates = np.mean([output.common_scores >= output.threshold for output in context.outputs], axis=0)
    if settings.max_false_positive_rate is not None:
        is_benign = dataset.labels[test_rows] == 0
        false_positive_limit = check_false_positive_limit(
            estimate_rate(flagged_rates[is_benign], dataset.groups[test_rows[is_benign]]) if is_benign.any() else None,
            settings.max_false_positive_rate,
            is_valid=has_valid_error_rates(summary, runs),
        )
    document = ResultDocument(
        kind="audit",
        summary=summary,
        runs=runs,
        findings=tuple(sorted(evidence.findings, key=lambda finding: finding.verdict is not Verdict.LEAK)),
        families=evidence.families,
        datasets=(compute_dataset_statistics(dataset, columns_by_concept, settings.seed, evidence.coverage),),
        files=causes.files,
        overrides=classifier.overrides.get_classifications(),
        idle_verdicts=classifier.overrides.find_unused_entries(dataset.table.column_index),
        limit=None if limit is None else check_limit(summary, limit),
        false_positive_limit=false_positive_limit,
        predictions=build_row_predictions(dataset, test_rows, flagged_rates >= 0.5),
        provenance=build_provenance(settings.seed, settings.dump_for_provenance()),
    )
    return AuditEvaluation(document, evidence)


def _take_workflow_measurements(
    intervention_input: InterventionInput,
    context: AuditContext,
    classifier: ColumnClassifier,
    evidence: Evidence,
    slicing: SliceResults,
    causes: PredictionCauses,
    settings: AuditSettings,
    compare_static: bool,
) -> WorkflowMeasurements:
    intervention_input = replace(intervention_input, evidence=evidence)
    dynamic_gain, undefined = None, {}
    try:
        dynamic_gain = measure_dynamic_gain(context, settings) if compare_static else None
    except UntestableError as error:
        undefined["dynamic"] = str(error)
    column_subsets = {}
    try:
        column_subsets = measure_column_subsets(context, evidence.concepts, settings) if compare_static else {}
    except UntestableError as error:
        undefined["column_subsets"] = str(error)
    reads_behaviour = any(evidence.concepts[column].verdict is Verdict.BEHAVIOUR for column in context.columns.tolist())
    return WorkflowMeasurements(
        slices=slicing.slices,
        worst_slices=slicing.worst_slices,
        over_time=slicing.over_time,
        interventions=measure_interventions(intervention_input),
        occlusion=measure_occlusion(intervention_input, classifier.rules),
        is_supplied=context.is_supplied,
        unsupported=context.unsupported,
        alerts=(
            *build_dataset_alerts(classifier.dataset, evidence.coverage),
            *context.alerts,
            *build_leak_alerts(evidence.findings),
        ),
        behaviour_unread=not reads_behaviour and classifier.has_behaviour_column(),
        operating_point=_build_operating_point(context, settings),
        false_positive_clusters=causes.false_positive_clusters,
        dynamic=dynamic_gain,
        column_subsets=column_subsets,
        undefined=undefined,
    )


def _build_operating_point(context: AuditContext, settings: AuditSettings) -> OperatingPoint:
    output, run_context = context.outputs[0], context.run_context
    scores, categories = output.common_scores, run_context.dataset.categories[run_context.common_test]
    finite_scores = scores[np.isfinite(scores)]
    low, high = min(0, finite_scores.min(initial=0)), max(1, finite_scores.max(initial=1))
    thresholds = np.unique([*np.linspace(low, high, CURVE_POINT_COUNT + 1), output.threshold])
    sorted_scores = {CATEGORIES[code]: np.sort(scores[categories == code]) for code in np.unique(categories)}
    curve = tuple(
        ThresholdPoint(
            threshold=threshold,
            flagged={
                category: 1 - np.searchsorted(values, threshold) / len(values)
                for category, values in sorted_scores.items()
            },
        )
        for threshold in thresholds
    )
    default_origin = output.run.settings.get("threshold_source", "assumed")
    return OperatingPoint(
        threshold=output.threshold,
        origin="false-positive rate" if settings.fpr else default_origin if settings.threshold is None else "given",
        curve=curve,
    )
