"""Pool the runs of one model on one mix into Measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from dehusk.attribution.decision_shares import estimate_decision_shares
from dehusk.attribution.intervention import InterventionInput
from dehusk.attribution.occlusion import OcclusionResults
from dehusk.attribution.permutation import compute_permuted_accuracy, compute_reliance
from dehusk.attribution.registry import InterventionResults
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.seeds import create_rng
from dehusk.core.taxonomy import MIX_CATEGORIES, Concept, Verdict
from dehusk.data.cohorts import compute_mean_overlap
from dehusk.evaluation.conclusion import find_accuracy_problem, is_surrogate_misleading
from dehusk.evaluation.dataset_bias import measure_within_class_accuracy
from dehusk.evaluation.importance import (
    FindingIndex,
    average_importances,
    classify_run,
    compute_concept_importance,
    compute_share_by_count,
    compute_stability,
    get_counted_shares,
    sum_by_verdict,
)
from dehusk.evaluation.messages import (
    NOT_CALLED,
    TOO_NOISY,
    format_accuracy_problem,
    format_intervention_alerts,
    format_noise_alerts,
)
from dehusk.evaluation.model_attribution import RunAttribution
from dehusk.evaluation.performance import compute_category_errors, find_worst_category
from dehusk.evaluation.runs import RunContext, RunOutput
from dehusk.schema.base import Estimate, Rate
from dehusk.schema.causes import FalsePositiveCluster
from dehusk.schema.slices import Slice, TimeSummary, WorstSlice
from dehusk.schema.summary import (
    PACKED_PAIRS,
    STRUCTURE_ABLATION,
    WRAPPED_PAIRS,
    ColumnSubsetMetrics,
    DynamicGain,
    InterventionEffect,
    Measurements,
    OperatingPoint,
    PackedPairs,
    PredictionChanges,
    Robustness,
    StructureAblation,
)
from dehusk.stats.intervals import RESAMPLE_COUNT, build_percentile_estimate, estimate_balanced_rate


@dataclass(frozen=True)
class WorkflowMeasurements:
    """The part of Measurements that a workflow takes outside its runs."""

    interventions: InterventionResults
    occlusion: OcclusionResults | None = None
    is_supplied: bool = False
    unsupported: str | None = None
    alerts: Sequence[str] = ()
    behaviour_unread: bool = False
    operating_point: OperatingPoint | None = None
    false_positive_clusters: tuple[FalsePositiveCluster, ...] = ()
    dynamic: DynamicGain | None = None
    slices: Mapping[str, dict[str, Slice]] = field(default_factory=dict)
    worst_slices: Sequence[WorstSlice] = ()
    over_time: TimeSummary | None = None
    column_subsets: Mapping[str, ColumnSubsetMetrics] = field(default_factory=dict)
    undefined: Mapping[str, str] = field(default_factory=dict)
    stale: Sequence[str] = ()
    # The surrogates' shares under the verdicts by which the runs were attributed, if those differ from the findings'.
    attributed_shares: Mapping[Verdict, float] | None = None


def build_intervention_input(context: RunContext, outputs: Sequence[RunOutput]) -> InterventionInput:
    """Return the input for interventions that need only the stored scores of the common test rows."""
    return InterventionInput(
        dataset=context.dataset,
        rows=context.common_test,
        scores=np.array([output.common_scores for output in outputs]),
        thresholds=np.array([output.threshold for output in outputs]),
        seed=context.seed,
    )


def pool_runs(
    context: RunContext,
    outputs: Sequence[RunOutput],
    attributions: Sequence[RunAttribution],
    findings: FindingIndex,
    columns_by_concept: Mapping[Concept, Array],
    workflow: WorkflowMeasurements,
) -> Measurements:
    """Pool `outputs`, and the `attributions` of their distinct models, under the verdicts of `findings`."""
    dataset, common_test, seed = context.dataset, context.common_test, context.seed
    runs = [classify_run(output.run, findings) for output in outputs]
    flagged = np.array([output.common_scores >= output.threshold for output in outputs])
    errors = compute_category_errors(dataset, common_test, flagged.mean(axis=0))
    accuracy = _estimate_balanced_accuracy(dataset, outputs)
    surrogates = [run.surrogate for run in runs if run.surrogate]
    concepts = average_importances([run.concepts for run in runs])
    shares = sum_by_verdict(concepts)
    permuted = [attribution.permutations for attribution in attributions if attribution.permutations]
    permutations = compute_reliance(permuted, dataset) if permuted else None
    credits = [attribution.decisions for attribution in attributions if attribution.decisions]
    occlusion = workflow.occlusion
    decisions = occlusion.decisions if occlusion else estimate_decision_shares(credits, dataset.groups)
    is_exact = [attribution.contributions.is_exact for attribution in attributions if attribution.contributions]
    noisy_fraction = max((attribution.noisy_fraction for attribution in attributions), default=0.0)

    undefined, reliance, within_class = {}, None, None
    if permutations:
        measured = {concept: score.reliance.value for concept, score in permutations.concepts.items()}
        reliance = dict.fromkeys(Concept, 0.0) | measured
    elif noisy_fraction:
        undefined["reliance"] = "The model's scores differ between identical calls."
    else:
        undefined["reliance"] = "The model's scores barely vary between these rows." if permuted else NOT_CALLED
    if decisions is None:
        undefined["decisions"] = (occlusion and occlusion.no_decisions_reason) or (TOO_NOISY if credits else NOT_CALLED)
        within_class = measure_within_class_accuracy(
            dataset, common_test, outputs[0].common_scores, columns_by_concept, seed
        )
    if accuracy is None:
        undefined["balanced_accuracy"] = "The rows are not of both classes."
    unsupported = workflow.unsupported
    if not unsupported and accuracy and (problem := find_accuracy_problem(accuracy, workflow.is_supplied)):
        unsupported = format_accuracy_problem(problem, accuracy)
    if not unsupported and occlusion:  # a byte model reads none of the surrogates' columns, so they cannot stand in
        unsupported = occlusion.no_decisions_reason
    if not unsupported and credits and decisions is None:
        unsupported = TOO_NOISY
    if not (unsupported or surrogates or decisions):
        unsupported = runs[0].undefined["surrogate"]

    effects = workflow.interventions.effects
    packed_effect = next((effect for effect in effects if effect.intervention == PACKED_PAIRS), None)
    has_categories = bool(errors.keys() & MIX_CATEGORIES)
    return Measurements(
        decisions=decisions,
        contribution_method=None if not is_exact else "exact" if all(is_exact) else "sampled",
        share=shares,
        share_intervals=_estimate_shares(outputs, findings, seed),
        concepts=concepts,
        share_by_count=compute_share_by_count(runs, findings),
        reliance=reliance,
        swaps=permutations,
        trees_misled=is_surrogate_misleading(decisions, workflow.attributed_shares or shares),
        within_class=within_class,
        interventions=effects,
        twins=PackedPairs(pairs=packed_effect.pairs, **_select_changes(packed_effect)) if packed_effect else None,
        wrappers={effect.change: effect for effect in effects if effect.intervention == WRAPPED_PAIRS},
        parts={
            effect.change: StructureAblation(files=effect.pairs, **_select_changes(effect))
            for effect in effects
            if effect.intervention == STRUCTURE_ABLATION
        },
        false_positive_clusters=workflow.false_positive_clusters,
        structures=occlusion.structures if occlusion else {},
        dynamic=workflow.dynamic,
        slices=dict(workflow.slices),
        worst_slices=tuple(workflow.worst_slices),
        over_time=workflow.over_time,
        column_subsets=dict(workflow.column_subsets),
        unsupported=unsupported,
        offered={concept: len(columns) for concept, columns in columns_by_concept.items()},
        behaviour_unread=workflow.behaviour_unread,
        balanced_accuracy=accuracy,
        fidelity=fmean([surrogate.fidelity.value for surrogate in surrogates]) if surrogates else None,
        balanced_fidelity=fmean([surrogate.balanced_fidelity for surrogate in surrogates]) if surrogates else None,
        errors=errors,
        unseen=() if workflow.is_supplied else tuple(name for name in errors if not runs[0].counts.get(name)),
        untested=tuple(name for name in MIX_CATEGORIES if name not in errors and has_categories),
        robustness=_build_robustness(errors, compute_permuted_accuracy(permuted, dataset) if permuted else None),
        operating_point=workflow.operating_point,
        overlap=None if workflow.is_supplied else compute_mean_overlap([output.rows for output in outputs]),
        stability=compute_stability(runs, findings),
        alerts=(*workflow.alerts, *format_noise_alerts(noisy_fraction), *format_intervention_alerts(effects)),
        stale=tuple(workflow.stale),
        undefined=undefined | workflow.interventions.untestable_reasons | dict(workflow.undefined),
    )


def _select_changes(effect: InterventionEffect) -> dict[str, Any]:
    return {name: getattr(effect, name) for name in PredictionChanges.model_fields}


def _estimate_balanced_accuracy(dataset: Dataset, outputs: Sequence[RunOutput]) -> Estimate | None:
    """Over the test rows of all runs; a row that several runs share counts once."""
    rows, row_indices = np.unique(np.concatenate([output.test for output in outputs]), return_inverse=True)
    is_correct = np.concatenate(
        [(output.test_scores >= output.threshold) == dataset.labels[output.test] for output in outputs]
    )
    accuracy_by_row = np.bincount(row_indices, is_correct) / np.bincount(row_indices)
    return estimate_balanced_rate(accuracy_by_row, dataset.labels[rows], dataset.groups[rows])


def _estimate_shares(outputs: Sequence[RunOutput], findings: FindingIndex, seed: int) -> dict[Verdict, Estimate]:
    """Resample the groups and also the runs, whose trees differ by more than their rows explain."""
    resampled = np.zeros((len(outputs), RESAMPLE_COUNT, len(Verdict)))
    for index, output in enumerate(outputs):
        concept_shares = [
            get_counted_shares(findings[output.run.dataset, feature.name]) for feature in output.run.features
        ]
        verdict_shares = np.array([list(sum_by_verdict(shares).values()) for shares in concept_shares])
        resampled[index] = output.resampled_importances @ verdict_shares.reshape(-1, len(Verdict))
    resampled[..., list(Verdict).index(Verdict.UNKNOWN)] += (1 - resampled.sum(axis=2)).clip(0)
    run_indices = create_rng(seed, "runs").integers(len(outputs), size=(len(outputs), RESAMPLE_COUNT))
    pooled = resampled[run_indices, np.arange(RESAMPLE_COUNT)].mean(axis=0).clip(0, 1)
    observed = sum_by_verdict(
        average_importances([compute_concept_importance(output.run, findings) for output in outputs])
    )
    return {
        verdict: build_percentile_estimate(observed[verdict], pooled[:, index]) for index, verdict in enumerate(Verdict)
    }


def _build_robustness(errors: Mapping[str, Rate], permuted_accuracy: Estimate | None) -> Robustness:
    if not errors.keys() >= set(MIX_CATEGORIES):
        return Robustness(worst_category="untested", worst_error=None, swapped_accuracy=permuted_accuracy)
    category, error = find_worst_category({name: errors[name] for name in MIX_CATEGORIES})
    return Robustness(worst_category=category, worst_error=error, swapped_accuracy=permuted_accuracy)
