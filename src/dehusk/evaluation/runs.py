"""One run: train a classifier or take a supplied one, score it and explain it. `model_attribution` continues it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.condition import SplitCondition
from dehusk.core.dataset import Dataset
from dehusk.data.cohorts import Cohort
from dehusk.evaluation.importance import sum_weights_descending
from dehusk.evaluation.performance import (
    choose_imbalance_threshold,
    choose_threshold,
    compute_category_errors,
    compute_test_metrics,
)
from dehusk.evaluation.surrogate_fit import count_by_category, fit_surrogate
from dehusk.models.detector import Detector
from dehusk.models.registry import get_trainer
from dehusk.models.trainers import ConstantInputError, fit
from dehusk.models.training import TrainingInput
from dehusk.schema.base import Document, StoredArray
from dehusk.schema.runs import FeatureAblation, Run
from dehusk.surrogate.selection import SurrogateSettings

MAX_MODEL_IMPORTANCES = 20


@dataclass(frozen=True)
class RunContext:
    """What the runs on one dataset and one mix share."""

    dataset: Dataset
    common_test: Array  # (rows,) ascending; no run trains on them
    procedure: SurrogateSettings
    seed: int
    composition: str = "all"
    # The rows on which a trained model is attributed, less its training groups. None selects each run's test rows.
    population: Array | None = None


@dataclass(frozen=True)
class TrainingRequest:
    """A model for `execute_run` to train on `dataset.inputs`."""

    model: str
    params: Mapping[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    threshold: float | None = None
    false_positive_rate: float | None = None  # chooses the threshold on the validation rows
    ablation_count: int = 0  # top features to remove in turn, training again


class RunOutput(Document):
    """A finished run, with the values by row that summaries pool. It can be stored and sent between processes."""

    run: Run
    split_conditions: dict[int, SplitCondition]  # by node of the surrogate, in descending importance
    resampled_importances: StoredArray  # (RESAMPLE_COUNT, features)
    rows: StoredArray  # the cohort
    train: StoredArray
    test: StoredArray
    test_scores: StoredArray
    common_scores: StoredArray
    threshold: float


class ExecutedRun(NamedTuple):
    detector: Detector
    output: RunOutput


@dataclass(frozen=True)
class AuditContext:
    """The executed runs of one audit."""

    run_context: RunContext
    outputs: Sequence[RunOutput]
    detectors: Sequence[Detector]  # one for each run, or one for all runs
    columns: Array  # the table columns that the models received
    first_cohort: Cohort
    is_supplied: bool = False
    alerts: Sequence[str] = ()
    unsupported: str | None = None  # why no conclusion can be drawn, if that is known before pooling


def execute_run(context: RunContext, model: TrainingRequest | Detector, cohort: Cohort, number: int) -> ExecutedRun:
    """Train `model` on `cohort` unless it is a Detector, then score it and fit its surrogate.

    `number` counts from 1. A cohort without test rows is tested on `context.common_test`.
    """
    dataset = context.dataset
    if isinstance(model, Detector):
        detector, min_accuracy, ablation_input = model, None, None
    else:
        training_input = build_training_input(dataset, cohort, dataset.inputs, model.params, model.device)
        detector = fit(model.model, training_input).build_detector(dataset.table)
        detector = choose_operating_point(
            detector, dataset, cohort.validation, model.threshold, model.false_positive_rate
        )
        min_accuracy = get_trainer(model.model).min_accuracy
        ablation_input = (training_input, model.ablation_count) if model.ablation_count else None
        del training_input  # the matrices are as large as the surrogate's, so release them first

    rows, threshold = cohort.rows, detector.threshold
    scores, common_scores = detector.score(dataset.table, rows), detector.score(dataset.table, context.common_test)
    test, test_scores = context.common_test, common_scores
    if len(cohort.test):
        test, test_scores = cohort.test, scores[np.searchsorted(rows, cohort.test)]
    metrics = compute_test_metrics(dataset.labels[test], test_scores, threshold)
    errors = compute_category_errors(dataset, context.common_test, common_scores >= threshold)
    labelled_errors = [error.value for category, error in errors.items() if category != "U"]
    fitted = fit_surrogate(
        dataset, detector.columns, rows, scores >= threshold, context.procedure, cohort.seed, context.seed
    )
    surrogate = fitted.report
    if surrogate and fitted.features and ablation_input:
        ablations = _ablate_features(context, detector, cohort, fitted.features[0].name, *ablation_input)
        surrogate = surrogate.replace_fields(ablations=ablations)
    run = Run(
        dataset=dataset.source.name,
        model=detector.name,
        composition=context.composition,
        number=number,
        seed=cohort.seed,
        counts=count_by_category(dataset, rows),
        split={"train": len(cohort.train), "validation": len(cohort.validation), "test": len(test)},
        accuracy=metrics.accuracy,
        f1=metrics.f1,
        auc=metrics.auc,
        confusion=metrics.confusion,
        gate=min_accuracy,
        under_gate=min_accuracy is not None and (metrics.accuracy or 0) < min_accuracy,
        errors=errors,
        common_accuracy=1 - np.mean(labelled_errors) if labelled_errors else None,
        fidelity=surrogate.fidelity.value if surrogate else None,
        features=fitted.features,
        own_importances=dict(
            list(sum_weights_descending(detector.importances.items()).items())[:MAX_MODEL_IMPORTANCES]
        ),
        surrogate=surrogate,
        settings=dict(detector.settings),
        undefined=metrics.undefined | fitted.undefined,
    )
    output = RunOutput(
        run=run,
        split_conditions=fitted.split_conditions,
        resampled_importances=fitted.resampled_importances,
        rows=rows,
        train=cohort.train,
        test=test,
        test_scores=test_scores,
        common_scores=common_scores,
        threshold=threshold,
    )
    return ExecutedRun(detector, output)


def build_training_input(
    dataset: Dataset, cohort: Cohort, columns: Array, params: Mapping[str, Any], device: str
) -> TrainingInput:
    """Return the training and validation matrices of `cohort` for the table `columns`."""
    layout = dataset.table.build_layout(columns)
    train, validation = (dataset.table.build_matrix(layout, rows) for rows in (cohort.train, cohort.validation))
    train_labels, validation_labels = dataset.labels[cohort.train], dataset.labels[cohort.validation]
    return TrainingInput(train, train_labels, validation, validation_labels, cohort.seed, params, device)


def choose_operating_point(
    detector: Detector,
    dataset: Dataset,
    validation_rows: Array,
    threshold: float | None,
    false_positive_rate: float | None,
) -> Detector:
    """Return a `detector` that dehusk trained, with the user's operating point or else one that suits the classes."""
    if threshold is not None or false_positive_rate is not None:
        return apply_operating_point(detector, dataset, validation_rows, threshold, false_positive_rate)
    scores = detector.score(dataset.table, validation_rows)
    if (chosen := choose_imbalance_threshold(dataset.labels[validation_rows], scores, detector.threshold)) is None:
        return detector
    return replace(
        detector,
        threshold=chosen,
        settings={**detector.settings, "threshold": chosen, "threshold_source": "validation"},
    )


def apply_operating_point(
    detector: Detector,
    dataset: Dataset,
    calibration_rows: Array,
    threshold: float | None,
    false_positive_rate: float | None,
) -> Detector:
    """Return `detector` with `threshold`, or with the one that gives `false_positive_rate` on `calibration_rows`."""
    if false_positive_rate is not None:
        benign_rows = calibration_rows[dataset.labels[calibration_rows] == 0]
        threshold = choose_threshold(detector.score(dataset.table, benign_rows), false_positive_rate)
    return detector if threshold is None else replace(detector, threshold=threshold)


def _ablate_features(
    context: RunContext,
    original: Detector,
    cohort: Cohort,
    top_feature: str,
    training_input: TrainingInput,
    ablation_count: int,
) -> tuple[FeatureAblation, ...]:
    """TRUSTEE's last check: remove the top feature, train again, and record the feature that replaces it."""
    table, ablations = context.dataset.table, []
    for _ in range(ablation_count):
        kept = np.flatnonzero(training_input.train.layout.sources != table.column_index[top_feature])
        training_input = replace(
            training_input,
            train=training_input.train.select_columns(kept),
            validation=training_input.validation.select_columns(kept),
        )
        try:
            detector = fit(original.name, training_input).build_detector(table)
        except ConstantInputError:
            break
        run = execute_run(context, replace(detector, threshold=original.threshold), cohort, 1).output.run
        next_feature = run.features[0].name if run.features else None
        ablations.append(
            FeatureAblation(
                removed=top_feature, accuracy=run.accuracy, f1=run.f1, fidelity=run.fidelity, next_feature=next_feature
            )
        )
        if next_feature is None:
            break
        top_feature = next_feature
    return tuple(ablations)
