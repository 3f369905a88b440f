"""What the table could support: the same model trained on only its behaviour or only its artifact columns."""

from collections.abc import Mapping

import numpy as np

from dehusk.attribution.intervention import UntestableError
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.core.taxonomy import Concept, Verdict
from dehusk.evaluation.performance import compute_category_errors
from dehusk.evaluation.runs import AuditContext, build_training_input, choose_operating_point
from dehusk.evaluation.settings import AuditSettings
from dehusk.models.trainers import ConstantInputError, fit, map_fits
from dehusk.schema.summary import ColumnSubsetMetrics
from dehusk.stats.intervals import estimate_balanced_rate

ALL_COLUMNS = "all"


def measure_column_subsets(
    context: AuditContext, concepts: Mapping[int, Concept], settings: AuditSettings
) -> dict[str, ColumnSubsetMetrics]:
    """Return the metrics of the first run's model ("all"), and of that model on "behaviour" or "artifact" columns only.

    `concepts` maps each table column to its concept. A verdict none of whose columns varies is omitted. Raises
    UntestableError if no model can be trained, or if no subset differs from the whole.
    """
    if context.is_supplied:
        raise UntestableError("A supplied model is never trained again. Audit without it to compare sets of columns.")
    if not settings.ablations:
        raise UntestableError("--ablations 0 turns off training on subsets of the columns.")
    dataset, rows, output = context.run_context.dataset, context.run_context.common_test, context.outputs[0]
    columns_by_verdict = {}
    for verdict in (Verdict.BEHAVIOUR, Verdict.ARTIFACT):
        columns = dataset.inputs[[concepts[column].verdict is verdict for column in dataset.inputs.tolist()]]
        if len(columns) == len(dataset.inputs):
            raise UntestableError(f"Every column has the verdict {verdict}.")
        if len(columns):
            columns_by_verdict[verdict.value] = columns
    predictions = map_fits(
        output.run.model,
        settings.device,
        lambda columns: predict_from_columns(context, columns, settings),
        list(columns_by_verdict.values()),
    )
    subsets = {
        name: compute_subset_metrics(dataset, rows, flagged, len(columns))
        for (name, columns), flagged in zip(columns_by_verdict.items(), predictions, strict=True)
        if flagged is not None
    }
    if not subsets:
        raise UntestableError("No behaviour or artifact column varies between the training rows.")
    flagged = output.common_scores >= output.threshold
    return {ALL_COLUMNS: compute_subset_metrics(dataset, rows, flagged, len(dataset.inputs)), **subsets}


def predict_from_columns(context: AuditContext, columns: Array, settings: AuditSettings) -> Array | None:
    """Train the first run's model on its rows and the table `columns`, and predict the common test set.

    Return (common test rows,) bool, or None if all of `columns` are constant.
    """
    dataset, cohort = context.run_context.dataset, context.first_cohort
    training_input = build_training_input(dataset, cohort, columns, settings.params, settings.device)
    try:
        detector = fit(context.outputs[0].run.model, training_input).build_detector(dataset.table)
    except ConstantInputError:
        return None
    detector = choose_operating_point(detector, dataset, cohort.validation, settings.threshold, settings.fpr)
    return np.asarray(detector.score(dataset.table, context.run_context.common_test) >= detector.threshold)


def compute_subset_metrics(dataset: Dataset, rows: Array, flagged: Array, column_count: int) -> ColumnSubsetMetrics:
    """Return the metrics of the (rows,) predictions `flagged` of a model that reads `column_count` columns."""
    labels = dataset.labels[rows]
    return ColumnSubsetMetrics(
        columns=column_count,
        balanced_accuracy=estimate_balanced_rate(flagged == labels, labels, dataset.groups[rows]),
        errors=compute_category_errors(dataset, rows, flagged),
    )
