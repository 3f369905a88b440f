"""Classification metrics, overall and by category, and the threshold for a false-positive rate."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dehusk.core.arrays import Array
from dehusk.core.dataset import UNKNOWN, Dataset
from dehusk.core.errors import InputError
from dehusk.core.taxonomy import CATEGORIES
from dehusk.schema.base import Estimate, Rate
from dehusk.stats.intervals import estimate_rate
from dehusk.stats.metrics import compute_confusion_matrix

MAX_RARE_CLASS_SHARE = 0.25
MIN_THRESHOLD_GAIN = 0.02


class PredictionMetrics(NamedTuple):
    accuracy: float | None
    f1: float | None
    auc: float | None
    confusion: tuple[tuple[int, int], tuple[int, int]]  # [[TN, FP], [FN, TP]]
    undefined: dict[str, str]  # the reason for each metric that is None


def compute_test_metrics(labels: Array, scores: Array, threshold: float) -> PredictionMetrics:
    """Return the metrics of (rows,) `scores` at `threshold`. Unlabelled rows are ignored."""
    labels, scores = labels[labels != UNKNOWN], scores[labels != UNKNOWN]
    confusion = compute_confusion_matrix(labels, scores >= threshold)
    (true_negatives, false_positives), (false_negatives, true_positives) = confusion
    benign_count, malicious_count = true_negatives + false_positives, false_negatives + true_positives
    accuracy = (true_negatives + true_positives) / len(labels) if len(labels) else None
    f1 = 2 * true_positives / (2 * true_positives + false_negatives + false_positives) if malicious_count else None
    auc = _compute_auc(scores[labels == 0], scores[labels == 1]) if benign_count and malicious_count else None
    absent_class = "labelled" if not len(labels) else "benign" if malicious_count else "malicious"
    metrics = {"accuracy": accuracy, "f1": f1, "auc": auc}
    undefined = {name: f"There are no {absent_class} rows." for name, value in metrics.items() if value is None}
    return PredictionMetrics(accuracy, f1, auc, confusion, undefined)


def find_worst_category(errors: Mapping[str, Rate]) -> tuple[str, Estimate]:
    """Return the category with the highest of `errors`, and that error with an interval for the maximum."""
    category = max(errors, key=lambda name: errors[name].value)
    low, high = max(error.low for error in errors.values()), max(error.high for error in errors.values())
    return category, Estimate(value=errors[category].value, low=low, high=high)


def compute_category_errors(
    dataset: Dataset, rows: Array, flagged: Array, strata: Array | None = None
) -> dict[str, Rate]:
    """Return the error rate by category; for unlabelled rows, the share that is flagged.

    `flagged` is (rows,), the share of runs that flag each of `rows`. `strata` replaces `dataset.categories`.
    """
    errors = np.abs(flagged.astype(np.float64) - (dataset.labels[rows] == 1))
    categories, groups = (dataset.categories if strata is None else strata)[rows], dataset.groups[rows]
    return {
        CATEGORIES[code]: estimate_rate(errors[categories == code], groups[categories == code])
        for code in np.unique(categories)
    }


def choose_threshold(benign_scores: Array, false_positive_rate: float) -> float:
    """Return the lowest threshold that flags at most `false_positive_rate` of `benign_scores`."""
    max_false_positives = int(false_positive_rate * len(benign_scores))
    if max_false_positives < 1:
        raise InputError(
            f"--fpr {false_positive_rate:g} needs at least {int(np.ceil(1 / false_positive_rate)):,} benign rows set "
            f"apart to choose the threshold, and there are {len(benign_scores):,}. Raise it, or give --threshold."
        )
    return float(np.nextafter(np.sort(benign_scores.astype(np.float64))[-max_false_positives - 1], np.inf))


def choose_imbalance_threshold(labels: Array, scores: Array, default: float) -> float | None:
    """Return the threshold with equal error rates in both classes if `default` is useless, and otherwise None.

    `labels` and `scores` are (validation rows,). `default` is useless if one class is rare, most of that class is
    misclassified, and the new threshold gains MIN_THRESHOLD_GAIN in balanced accuracy. The equal-error point is used
    because, with few rows of one class, it varies less between samples than the point of highest balanced accuracy.
    """
    benign, malicious = np.sort(scores[labels == 0]), np.sort(scores[labels == 1])
    distinct = np.unique(scores)
    if not 0 < min(len(benign), len(malicious)) <= MAX_RARE_CLASS_SHARE * len(labels) or len(distinct) < 2:
        return None
    thresholds = np.append((distinct[:-1] + distinct[1:]) / 2, default)
    errors = np.array(
        [1 - np.searchsorted(benign, thresholds) / len(benign), np.searchsorted(malicious, thresholds) / len(malicious)]
    )
    best = np.lexsort((errors.sum(axis=0)[:-1], errors.max(axis=0)[:-1]))[0]
    rare_class_error = errors[int(len(malicious) < len(benign)), -1]
    is_useless = rare_class_error > 0.5 and errors[:, -1].mean() - errors[:, best].mean() >= MIN_THRESHOLD_GAIN
    return float(thresholds[best]) if is_useless else None


def _compute_auc(benign: Array, malicious: Array) -> float:
    ordered = np.sort(benign)
    rank_sums = np.searchsorted(ordered, malicious, "left") + np.searchsorted(ordered, malicious, "right")
    return float(rank_sums.mean() / (2 * len(benign)))
