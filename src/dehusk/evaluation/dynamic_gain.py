"""Compare a model of the static columns alone with one that also has the columns from CAPE and capa."""

import numpy as np

from dehusk.attribution.intervention import UntestableError
from dehusk.core.arrays import Array
from dehusk.core.dataset import Dataset
from dehusk.data.dynamic_features import find_dynamic_columns
from dehusk.evaluation.column_subsets import compute_subset_metrics, predict_from_columns
from dehusk.evaluation.runs import AuditContext
from dehusk.evaluation.settings import AuditSettings
from dehusk.schema.base import Estimate
from dehusk.schema.summary import DynamicGain
from dehusk.stats.intervals import build_percentile_estimate, compute_bootstrap_sums


def measure_dynamic_gain(context: AuditContext, settings: AuditSettings) -> DynamicGain | None:
    """Train the first run's model again on the same rows, without the joined columns.

    Returns None if no columns were joined. Raises UntestableError if the comparison is not possible.
    """
    dataset, rows = context.run_context.dataset, context.run_context.common_test
    static_columns = np.setdiff1d(dataset.inputs, find_dynamic_columns(dataset))
    if len(static_columns) == len(dataset.inputs):
        return None
    if context.is_supplied:
        raise UntestableError("A supplied model is never trained again. Audit without it to compare the two.")
    if not len(static_columns):
        raise UntestableError("The table has no static column to compare with.")
    first_output = context.outputs[0]
    if (static_flagged := predict_from_columns(context, static_columns, settings)) is None:
        raise UntestableError("No static column varies between the training rows.")
    joined_flagged = first_output.common_scores >= first_output.threshold
    return DynamicGain(
        static=compute_subset_metrics(dataset, rows, static_flagged, len(static_columns)),
        joined=compute_subset_metrics(dataset, rows, joined_flagged, len(dataset.inputs)),
        gain=_estimate_accuracy_gain(dataset, rows, static_flagged, joined_flagged, settings.seed),
    )


def _estimate_accuracy_gain(dataset: Dataset, rows: Array, before: Array, after: Array, seed: int) -> Estimate:
    """The difference is paired by row, since both models err on many of the same rows."""
    labels = dataset.labels[rows]
    weights = 0.5 / np.bincount(labels)[labels]
    changes = ((after == labels).astype(np.float64) - (before == labels)) * weights
    sums = compute_bootstrap_sums(np.column_stack([changes, weights]), dataset.groups[rows], seed)
    return build_percentile_estimate(changes.sum(), sums[:, 0] / np.maximum(sums[:, 1], 1e-300))
