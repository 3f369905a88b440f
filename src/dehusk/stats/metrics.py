"""Classification metrics on arrays of binary labels."""

import numpy as np

from dehusk.core.arrays import Array


def compute_confusion_matrix(truth: Array, predicted: Array) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the counts ((TN, FP), (FN, TP)) for `truth` and `predicted`, both (rows,) of 0 and 1."""
    counts = np.bincount(2 * truth + predicted, minlength=4).tolist()
    true_negatives, false_positives, false_negatives, true_positives = counts
    return (true_negatives, false_positives), (false_negatives, true_positives)
