"""Evaluate the mitigations on the test rows, and build the documents that a result stores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.taxonomy import CATEGORIES, MIX_CATEGORIES, Concept, map_counts_to_categories
from dehusk.evaluation.audit import AuditEvaluation
from dehusk.evaluation.performance import compute_category_errors, compute_test_metrics, find_worst_category
from dehusk.evidence.column_classifier import group_columns_by_concept
from dehusk.mitigation import messages
from dehusk.mitigation.cross_validation import MitigationPlan
from dehusk.mitigation.metrics import (
    THRESHOLD,
    CategoryLosses,
    Strata,
    build_estimate,
    measure_decision_shares,
    measure_detection_rates,
    measure_reliance,
)
from dehusk.mitigation.selection import Selection
from dehusk.mitigation.shifts import ShiftResults
from dehusk.mitigation.strategies import DROP_LOOP, STATIC_ONLY
from dehusk.models.detector import Detector
from dehusk.runtime.progress import track_progress
from dehusk.schema.base import Estimate
from dehusk.schema.mitigation import (
    EliminationStep,
    MitigationResult,
    MitigationSummary,
    ValidationMetrics,
    WrapperErrors,
)
from dehusk.schema.summary import DecisionShares, PermutationScores


@dataclass(frozen=True)
class Candidate:
    """A trained mitigation, with what was measured outside the test rows."""

    name: str
    plan: MitigationPlan
    scores: Array  # (test rows,) calibrated so that THRESHOLD is the operating point
    detector: Detector | None  # None if its predictions need more than the model's columns
    validation: ValidationMetrics | None
    shifts: Mapping[str, Estimate] = field(default_factory=dict)
    wrapper_errors: Mapping[str, WrapperErrors] = field(default_factory=dict)


def list_candidates(selection: Selection, test_rows: Array, shifts: ShiftResults) -> list[Candidate]:
    """Return each plan of `selection` with its final model, the baseline first."""
    validator, candidates = selection.context.validator, []
    for name, plan in selection.plans.items():
        detector = validator.train_model(plan, validator.final_rows).detector
        validation = selection.compute_validation_metrics(plan) if name in selection.validated_names else None
        scores = detector.score(validator.dataset.table, test_rows)
        candidates.append(Candidate(name, plan, scores, detector, validation, shifts.metrics[name]))
    return candidates


def evaluate_candidates(
    candidates: Sequence[Candidate],
    selected_name: str,
    audit: AuditEvaluation,
    dataset: Dataset,
    test_rows: Array,
    seed: int,
) -> tuple[MitigationResult, ...]:
    """Return the result of each of `candidates`, of which the first is the baseline, on `test_rows`.

    `audit` is that of the selected model. It classifies the columns, and has measured that model on more rows.
    """
    evidence, results = audit.evidence, []
    concepts = evidence.concepts
    concept_columns = group_columns_by_concept(concepts, np.array(sorted(concepts)))
    for candidate in track_progress(candidates, "Testing mitigations", len(candidates)):
        is_selected, reliance, decisions = candidate.name == selected_name, None, None
        if is_selected:
            reliance, decisions = audit.document.summary.swaps, audit.document.summary.decisions
        elif detector := candidate.detector:
            reliance = measure_reliance(detector, dataset, test_rows, concept_columns, seed)
            decisions = measure_decision_shares(detector, dataset, test_rows, concepts, evidence, seed)
        results.append(
            _build_result(candidate, candidates[0], is_selected, reliance, decisions, dataset, test_rows, seed)
        )
    return tuple(results)


def _build_result(
    candidate: Candidate,
    baseline: Candidate,
    is_selected: bool,
    reliance: PermutationScores | None,
    decisions: DecisionShares | None,
    dataset: Dataset,
    test_rows: Array,
    seed: int,
) -> MitigationResult:
    def compute_errors(strata: Strata) -> list[CategoryLosses]:
        return [
            CategoryLosses.from_scores(model.scores, dataset, strata, test_rows, seed)
            for model in (candidate, baseline)
        ]

    errors = compute_category_errors(dataset, test_rows, candidate.scores >= THRESHOLD)
    losses, baseline_losses = compute_errors(Strata.from_categories(dataset))
    class_losses, baseline_class_losses = compute_errors(Strata(dataset.labels, ("benign", "malicious")))
    error_changes = dict(
        zip(class_losses.categories, (class_losses.means - baseline_class_losses.means).T, strict=True)
    )
    test_metrics = compute_test_metrics(dataset.labels[test_rows], candidate.scores, THRESHOLD)
    assert test_metrics.accuracy is not None  # the test rows are labelled
    detection_rates, undefined = measure_detection_rates(dataset, test_rows, candidate.scores)
    undefined |= {metric: reason for metric, reason in test_metrics.undefined.items() if metric == "auc"}
    undefined |= {f"errors in {name}": f"There are no {name} rows." for name in MIX_CATEGORIES if name not in errors}
    unattributed = None if candidate.detector else "A threshold for each wrapping tool cannot be audited as one model."
    if reliance is None:
        undefined["reliance"] = unattributed or "The test rows are too few, or their scores are nearly constant."
    if decisions is None:
        undefined["decisions"] = unattributed or "It gives the same prediction for nearly all test rows."
    if candidate.validation is None:
        undefined["validation"] = "It could not have been chosen even with no error on the remaining folds."
    concept_reliance = {name: score.reliance.value for name, score in reliance.concepts.items()} if reliance else {}
    worst_category, worst_error = find_worst_category(errors)
    return MitigationResult(
        name=candidate.name,
        chosen=is_selected,
        description=candidate.plan.description,
        errors=dict.fromkeys(MIX_CATEGORIES) | {category: rate.value for category, rate in errors.items()},
        error_intervals=errors,
        worst_category=worst_category,
        worst_error=worst_error,
        mean_accuracy=losses.mean_accuracy[0],
        worst_change=build_estimate(losses.worst - baseline_losses.worst),
        mean_accuracy_change=build_estimate(losses.mean_accuracy - baseline_losses.mean_accuracy),
        false_positive_change=build_estimate(error_changes["benign"]) if "benign" in error_changes else None,
        detection_change=build_estimate(0 - error_changes["malicious"]) if "malicious" in error_changes else None,
        wrapper_errors=dict(candidate.wrapper_errors),
        accuracy=test_metrics.accuracy,
        auc=test_metrics.auc,
        detection=detection_rates,
        decisions=decisions,
        artifact_reliance=reliance.wrapper.reliance if reliance else None,
        reliance=dict.fromkeys(Concept, 0.0) | concept_reliance if reliance else None,
        shifts=dict(candidate.shifts),
        validation=candidate.validation,
        dropped_concepts=candidate.plan.dropped_concepts,
        dropped_columns=len(candidate.plan.dropped_columns),
        undefined=undefined,
    )


def summarise_mitigations(
    selection: Selection,
    results: Sequence[MitigationResult],
    test_rows: Array,
    shifts: ShiftResults,
    file_descriptions: Mapping[str, str],
) -> MitigationSummary:
    """Summarise `results`, which `evaluate_candidates` returned. `file_descriptions` lists the exported files."""
    validator = selection.context.validator
    dataset, has_candidates = validator.dataset, len(results) > 1
    baseline, selected = results[0], next(result for result in results if result.chosen)
    best_accuracy = max(result.validation.mean_accuracy for result in results if result.validation)
    cohort_counts = count_categories(dataset, validator.cohort)
    missing_data = messages.describe_missing_data(cohort_counts, selection.context.concept_columns, best_accuracy)
    if selected is baseline and not missing_data:
        missing_data.append(messages.suggest_additional_data(baseline))
    explanation = messages.describe_selection(
        selected.name, selection.is_provisional, len(validator.validation_rows), len(validator.folds)
    )
    if validator.has_reduced_budget(validator.final_rows):
        explanation += messages.REDUCED_BUDGET_NOTE
    return MitigationSummary(
        chosen=selected.name,
        provisional=selection.is_provisional,
        sentence=messages.describe_outcome(
            baseline, selected, has_candidates=has_candidates, is_provisional=selection.is_provisional
        ),
        cost=messages.describe_cost(baseline, selected),
        choice=explanation if has_candidates else "There was nothing to choose between.",
        missing_data=tuple(missing_data),
        test_counts=count_categories(dataset, test_rows),
        validation_counts=count_categories(dataset, validator.validation_rows),
        shifts=shifts.descriptions,
        loop=tuple(_build_elimination_steps(selection)) if DROP_LOOP in selection.plans else (),
        static_only=STATIC_ONLY if STATIC_ONLY in selection.plans else None,
        not_tried=selection.skip_reasons | shifts.skip_reasons,
        saved=dict(file_descriptions),
    )


def count_categories(dataset: Dataset, rows: Array) -> dict[str, int]:
    return map_counts_to_categories(np.bincount(dataset.categories[rows], minlength=len(CATEGORIES)))


def _build_elimination_steps(selection: Selection) -> Iterator[EliminationStep]:
    validator, rounds = selection.context.validator, selection.context.elimination_rounds
    training_rows = [validator.get_training_rows(index) for index in range(len(validator.folds))]
    validator.train_concurrently((plan, rows) for plan, _ in rounds for rows in training_rows)
    for plan, shares in rounds:
        validation = selection.compute_validation_metrics(plan)
        leading_concept = next(iter(shares), None)
        yield EliminationStep(
            dropped=plan.dropped_concepts[-1] if plan.dropped_concepts else None,
            columns=len(plan.dropped_columns),
            turns_to=leading_concept,
            reliance=None if leading_concept is None else shares[leading_concept],
            worst_error=validation.worst_error,
            mean_accuracy=validation.mean_accuracy,
        )
